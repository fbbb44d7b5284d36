"""Trying everything that a run needs, before its clock starts. A new check is one more row in ``CHECKS``."""

import asyncio
import difflib
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, get_args

import jinja2

from qedflow.core.chat import Outcome, Request
from qedflow.core.clock import SystemClock
from qedflow.core.config.loading import find_config, load_settings, shadowed
from qedflow.core.config.settings import Role, Settings
from qedflow.core.diagnosis import Diagnosis, failure, ok, warning
from qedflow.core.errors import ConfigError, InputError, QedflowError
from qedflow.core.ports import Transport
from qedflow.core.problems.reader import read_problems
from qedflow.flows.doctor import alerts, algebra, gate, lean, machine
from qedflow.flows.run.notices import budget_notices
from qedflow.flows.strategies.registry import require_strategy
from qedflow.prompts.library import TEMPLATES, Prompts
from qedflow.serving.client.preflight import Probe
from qedflow.serving.smoke_test.call_checks import SmokeTest
from qedflow.serving.smoke_test.client import DOCTOR, open_smoke_client
from qedflow.serving.smoke_test.endpoint_checks import (
    Advice,
    identify_server,
    judge_access,
    judge_capacity,
    judge_context,
    judge_model,
    judge_slots,
)
from qedflow.serving.smoke_test.prompts import referee_characters
from qedflow.serving.transport.http import HttpTransport
from qedflow.tasks.desk import make_request
from qedflow.tasks.toolbox import offered

CONFIGURATION = "configuration"
Diagnoses = Diagnosis | list[Diagnosis]
_NEEDED_VARIABLES = {
    "sanity.j2": {"lemmas": "no lemma is tested"},
    "referee.j2": {
        "unread": "referees are not told which outside results went unread",
        "hardest": "referees are not told which step a second prover could not prove",
    },
}


@dataclass(frozen=True)
class DoctorContext:
    """The run that the user means to start."""

    settings: Settings
    environ: Mapping[str, str]
    out: Path
    problems: int | None
    transport: Transport
    config: Path | None = None
    test_alerts: bool = False


class DoctorCheck(NamedTuple):
    name: str
    run: Callable[[DoctorContext], Diagnoses | Awaitable[Diagnoses]]
    needs_settings: bool = True
    """Otherwise it is still worth trying, on the defaults, when the configuration does not load."""


async def _strategy(context: DoctorContext) -> list[Diagnosis]:
    require_strategy(context.settings)
    return [ok("strategy", f"The strategy is {context.settings.run.strategy}.")]


async def _prompts(context: DoctorContext) -> list[Diagnosis]:
    folder = context.settings.run.prompts
    prompts = Prompts(folder)
    if folder is None:
        return [ok("prompts", "The built-in prompts are used.")]
    if not (paths := sorted(folder.glob("[!.]*.j2"))):
        return [warning("prompts", f"{folder} holds no .j2 file.", "Correct or remove run.prompts.")]
    known = sorted({name for path in TEMPLATES.glob("*.j2") for name in Prompts().variables(path.name)})
    return [
        failure(
            "prompts",
            f"{path} uses the variable {name}, which no built-in prompt has.",
            f"Did you mean {difflib.get_close_matches(name, known, 1, 0)[0]}?",
        )
        for path in paths
        for name in sorted(prompts.variables(path.name).difference(known))
    ] or [
        *_left_out(prompts, paths),
        ok("prompts", f"{folder} replaces {', '.join(path.name for path in paths)}."),
    ]


def _left_out(prompts: Prompts, paths: Sequence[Path]) -> Iterator[Diagnosis]:
    """Such a prompt renders, and the check then quietly does less than the results say."""
    for path in paths:
        for name, loss in _NEEDED_VARIABLES.get(path.name, {}).items():
            if name not in prompts.variables(path.name):
                fix = f"Compare it with {TEMPLATES / path.name}."
                yield warning("prompts", f"{path} does not use the variable {name}, so {loss}.", fix)


async def _budget(context: DoctorContext) -> list[Diagnosis]:
    notices = " ".join(budget_notices(context.settings, context.problems or 1)).replace("Budget: ", "")
    return [ok("budget", notices or "None is set, and every endpoint is rented.")]


async def _replicas(context: DoctorContext) -> list[Diagnosis]:
    settings = context.settings
    each = [
        _contained("replica", examine_replica, settings, context.transport, name, url)
        for name in settings.endpoints_in_use
        for url in settings.endpoints[name].base_url
    ]
    return [diagnosis for found in await asyncio.gather(*each) for diagnosis in found]


CHECKS = (
    DoctorCheck("strategy", _strategy),
    DoctorCheck("prompts", _prompts),
    DoctorCheck("budget", _budget),
    DoctorCheck("tex", lambda it: machine.try_tex(it.settings.latex), needs_settings=False),
    # Its self-test blocks, and the endpoints' time limits are running meanwhile.
    DoctorCheck("landlock", lambda _: asyncio.to_thread(machine.try_landlock), needs_settings=False),
    DoctorCheck("disk", lambda it: machine.try_disk(it.out), needs_settings=False),
    DoctorCheck("memory", lambda it: machine.try_memory(it.settings, it.problems), needs_settings=False),
    DoctorCheck("prefect", lambda it: machine.try_prefect(it.settings, it.environ), needs_settings=False),
    DoctorCheck("panel", lambda it: gate.try_panel(it.settings)),
    DoctorCheck("sandbox", lambda it: gate.try_sandbox(it.settings), needs_settings=False),
    DoctorCheck("lean", lambda it: lean.try_lean(it.settings.lean), needs_settings=False),
    DoctorCheck("algebra", lambda it: algebra.try_algebra(it.settings)),
    DoctorCheck("literature", lambda it: gate.try_literature(it.settings, it.environ)),
    DoctorCheck("alerts", lambda it: alerts.try_alerts(it.settings.notify, it.out, send=it.test_alerts)),
    DoctorCheck("on_end", lambda it: alerts.try_on_end(it.settings.run.on_end, it.config, it.environ)),
    DoctorCheck("replica", _replicas),
)


async def examine_replica(settings: Settings, transport: Transport, name: str, url: str) -> list[Diagnosis]:
    endpoint = settings.endpoints[name]
    probe = Probe(name, url, await transport.describe(endpoint, url), endpoint)
    found, simulated = judge_access(probe, endpoint), probe.info.simulated
    if probe.info.outcome is Outcome.OK:
        advice = Advice(name, endpoint, await identify_server(probe, endpoint))
        requests = _requests(settings, name)
        worker = _requests(settings, settings.endpoint_for("solve"))["solve"]
        long_prompt = referee_characters(settings.latex.max_pages, worker.max_tokens)
        tools = offered(settings, name, python=True, literature=True)
        with open_smoke_client(settings, transport, probe) as client:
            tried = await SmokeTest(client, requests, advice).run(tools, long_prompt)
            simulated |= any(attempt.simulated for attempt in client.attempts)
        max_tokens = max(request.max_tokens for request in requests.values())
        history = settings.context.history_tokens if "solve" in requests else 0
        found += [
            judge_model(probe, endpoint),
            judge_context(client.context_limit, advice, max_tokens, history),
            judge_slots(probe, endpoint),
            *judge_capacity(probe, endpoint),
            *tried,
        ]
    place = {"endpoint": name, "replica": url, "simulated": simulated}
    return [diagnosis.model_copy(update=place) for diagnosis in found]


def _requests(settings: Settings, name: str) -> dict[str, Request]:
    """What a run, which grades nothing, sends the endpoint in each of its roles."""
    roles = [role for role in get_args(Role) if role != "grade" and settings.endpoint_for(role) == name]
    if name in settings.gate.referees:
        roles += ["referee", "adjudicate", "repair_check"]
    return {
        role: make_request(settings, DOCTOR, "", role, name, ()).model_copy(update={"role": DOCTOR})
        for role in roles
    }


async def examine(
    input: Path | None,
    out: Path,
    config: Path | None,
    environ: Mapping[str, str],
    flags: Mapping[str, Any],
    *,
    screening: bool = True,
    test_alerts: bool = False,
) -> list[Diagnosis]:
    """Every check at once, then the screening. The results about single replicas come last."""
    loaded, found = _configuration(config, environ, flags)
    settings = loaded or Settings()
    problems, about_input = _input(input, settings) if input else (None, [])
    async with aclosing(HttpTransport(settings.timeouts, SystemClock())) as transport:
        path = find_config(config, environ) if loaded else None
        context = DoctorContext(settings, environ, out, problems, transport, path, test_alerts)
        checks = [check for check in CHECKS if loaded or not check.needs_settings]
        results = await asyncio.gather(*(_contained(check.name, check.run, context) for check in checks))
    found += [*about_input, *(diagnosis for result in results for diagnosis in result)]
    if loaded and screening:  # It waits long, so it goes only to the replicas that have just answered.
        found += await _contained("screening", gate.try_screening, settings, found)
    return sorted(found, key=lambda diagnosis: diagnosis.replica is not None)


def _configuration(
    config: Path | None, environ: Mapping[str, str], flags: Mapping[str, Any]
) -> tuple[Settings | None, list[Diagnosis]]:
    try:
        path = find_config(config, environ)
        settings = load_settings(path, environ, flags)
        in_use = settings.endpoints_in_use
    except ConfigError as error:
        return None, [failure(CONFIGURATION, str(error), "The endpoints are tried once this is corrected.")]
    source = f"{path or 'The environment'}{f', over the preset {settings.preset}' if settings.preset else ''}"
    return settings, [
        ok(CONFIGURATION, f"{source}. Endpoints in use: {', '.join(in_use)}."),
        *(warning(CONFIGURATION, text, "Remove one of the two.") for text in shadowed(path, environ)),
        *(
            warning(CONFIGURATION, f"No role uses the endpoint {name}.", "Name it in roles.ROLE.endpoint.")
            for name in settings.endpoints
            if name not in in_use
        ),
    ]


def _input(path: Path, settings: Settings) -> tuple[int | None, list[Diagnosis]]:
    try:
        problem_set = read_problems(path, settings.input, repair=settings.run.contest)
    except InputError as error:
        return None, [failure("input", str(error))]
    count = len(problem_set.problems)
    read = ok("input", f"{path} holds {count:,} problem{'' if count == 1 else 's'}.")
    return count, [read, *(warning("input", text) for text in problem_set.warnings)]


async def _contained(
    name: str, check: Callable[..., Diagnoses | Awaitable[Diagnoses]], *args: object
) -> list[Diagnosis]:
    try:
        found = await result if isinstance(result := check(*args), Awaitable) else result
        return found if isinstance(found, list) else [found]
    except (QedflowError, jinja2.TemplateError, OSError) as error:
        return [failure(name, str(error))]
    except Exception as error:  # noqa: BLE001 - One broken check must not hide the others.
        # Only the type: an unforeseen error's text could quote a request, and so a key.
        return [failure(name, f"The check itself broke ({type(error).__name__}).", "Report this as a bug.")]
