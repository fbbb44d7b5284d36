"""What a user should know about a run's endpoints, cost and gate, before it starts."""

import logging
from collections.abc import Iterable

from qedflow.core.config.settings import Settings
from qedflow.core.errors import ConfigError
from qedflow.core.output.manifest import Manifest
from qedflow.core.scheduling.estimates import most_token_usd
from qedflow.core.steering.instructions import Instruction
from qedflow.core.wording import listed
from qedflow.serving.client.preflight import Probe, fatal_fault
from qedflow.tools.algebra.workbench import why_off
from qedflow.tools.lean.judge import SandboxedLean
from qedflow.tools.python.sandbox import why_unavailable

log = logging.getLogger(__name__)


def announce(probes: list[Probe], settings: Settings, problems: int) -> None:
    """Refuse a wrong key or address once, not once per problem."""
    if (fault := fatal_fault(probes)) and not settings.run.contest:
        raise ConfigError(fault)
    for probe in probes:
        model, served = settings.endpoints[probe.endpoint].model, probe.info.models
        if probe.fault:
            log.warning("%s The run goes on, and will keep trying it.", probe.fault)
        elif served and model not in served and not probe.info.simulated:
            log.warning(
                "%s does not list the model %r. It lists %s.", probe.replica, model, ", ".join(served[:5])
            )
    for notice in budget_notices(settings, problems):
        log.warning("%s", notice)


def budget_notices(settings: Settings, problems: int) -> list[str]:
    notices = [f"Budget: {limit}." for limit in settings.limits]
    in_use = {name: settings.endpoints[name] for name in settings.endpoints_in_use}
    unpriced = [name for name, endpoint in in_use.items() if not endpoint.prices and not endpoint.rented]
    most = most_token_usd(settings, problems + settings.gate.screening)
    if most is None:
        notices.append(
            "No limit counts input tokens, so the cost has no bound. Set budget.run.usd to give it one."
        )
    elif most:
        what = f"{problems:,} problem{'s' * (problems != 1)}"
        what += " and the screening of the referees" if settings.gate.screening else ""
        notices.append(f"At most ${most:,.2f} will be spent on tokens, for {what}.")
    return notices + [
        f"The price of {in_use[name].model} is not known, so its tokens are not counted in dollars. "
        f"Set endpoints.{name}.prices."
        for name in unpriced
    ]


def steered_budget_notices(instructions: Iterable[Instruction]) -> list[str]:
    """To follow ``budget_notices``, which knows only the settings."""
    names = dict.fromkeys(told.problem or "every problem" for told in instructions if told.budget is not None)
    return [f"qedflow steer set gave {listed(names)} another budget, which qedflow status shows."] * bool(
        names
    )


def gate_notices(settings: Settings) -> list[str]:
    notices = []
    families = {settings.endpoints[name].model_family for name in settings.judges}
    if settings.gate.panel and len(families) == 1:
        notices.append(
            f"All referees are of one family of models ({families.pop()}), so they can miss the same flaw. "
            "To use two families, give --referee twice or set gate.referees."
        )
    if settings.gate.citations and settings.run.offline:
        folder = f" beyond the folder {settings.literature.papers}" if settings.literature.papers else ""
        notices.append(f"Offline: citations are not looked up{folder}. A proof may then be only conditional.")
    if settings.tools.python and (why := why_unavailable()):
        notices.append(f"The Python tool is off. {why}")
    if why := why_off(settings):
        notices.append(f"The algebra systems are off. {why}")
    if settings.lean.project:
        try:
            SandboxedLean(settings.lean)
        except ConfigError as error:
            notices.append(f"Lean is off. {error}")
    return notices


def with_gate_notices(manifest: Manifest, settings: Settings) -> Manifest:
    """They are also logged, for whoever starts the run."""
    for notice in (notices := gate_notices(settings)):
        log.warning("%s", notice)
    return manifest.model_copy(update={"notes": tuple(dict.fromkeys((*manifest.notes, *notices)))})
