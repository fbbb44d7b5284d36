"""The doctor's checks on the gate: its panel, its tools and the screening of its referees."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from pathlib import Path

from qedflow.core.chat import Outcome
from qedflow.core.clock import SystemClock
from qedflow.core.config.settings import Settings
from qedflow.core.diagnosis import Diagnosis, Health, RequestCost, failure, ok, warning
from qedflow.core.gate.ledger import Ledger
from qedflow.core.gate.planting import LEAD
from qedflow.core.gate.screening import Screening
from qedflow.core.gate.terms import GateTerms, admit
from qedflow.core.journal.records import Attempt
from qedflow.core.output.scratch import scratch_folder
from qedflow.core.search.drafts import Draft
from qedflow.flows.problem.screening import OPENING
from qedflow.serving.smoke_test.client import throwaway_client
from qedflow.serving.transport.http import HttpTransport
from qedflow.tasks.check.screening import endpoints_to_screen, screen
from qedflow.tools.literature.library import Library
from qedflow.tools.python.sandbox import PythonSandbox, why_unavailable

_SUM = "import flint, mpmath, sympy, z3; print(sympy.prime(100) + flint.fmpz(6) ** 2 + int(mpmath.sqrt(9)))"
_CATALOGUE_SECONDS = 90
_ANOTHER = "Name another model in gate.referees."


def _first_try(settings: Settings, screenings: Sequence[Screening] = ()) -> GateTerms:
    author = settings.endpoints[settings.endpoint_for("solve")].model_family
    return admit(Draft(sha256="", compiles=True, pages=1, family=author), (), Ledger(), settings, screenings)


def try_panel(settings: Settings) -> Diagnosis:
    if not settings.gate.panel:
        return warning(
            "panel", "One favourable review is enough to accept a proof.", "Set gate.panel = true."
        )
    terms = _first_try(settings)
    message = f"The first proof submitted must pass {terms.reviews_needed}."
    if terms.plants_flaws:
        copies = LEAD * len(terms.seats)
        message += f" Referees then read at least {copies} copies of it with planted flaws (gate.screening)."
    if len(terms.seats) > 1:
        return ok("panel", message)
    cap = f" They read at most {settings.gate.max_tries} drafts of a problem." * bool(settings.gate.max_tries)
    return warning(
        "panel",
        f"{message} Related models can all miss the same flaw.{cap}",
        "Add an unrelated model to gate.referees if you can.",
    )


async def try_sandbox(settings: Settings) -> Diagnosis:
    if not settings.tools.python:
        return ok("sandbox", "The Python tool is switched off.")
    if why := await asyncio.to_thread(why_unavailable):
        return warning("sandbox", "The Python tool will be off, so no check can compute.", why)
    ran = await PythonSandbox(settings.tools).run(_SUM)
    if not ran.fault and ran.output.strip() == "580":
        return ok("sandbox", "Confined Python computes with SymPy, mpmath, python-flint and z3.")
    return failure(
        "sandbox",
        f"A short computation failed. {ran.fault} {ran.output[-300:]}".strip(),
        "Check tools.memory_mb and tools.timeout, or set tools.python = false.",
    )


async def try_literature(settings: Settings, environ: Mapping[str, str]) -> list[Diagnosis]:
    papers = settings.literature.papers
    if not settings.gate.citations and not settings.tools.literature:
        return [ok("literature", "Citation checks and the literature tools are switched off.")]
    if papers is not None and not papers.is_dir():
        return [failure("literature", f"{papers} is not a folder.", "Correct literature.papers.")]
    unchecked = f"citations go unchecked{f' beyond the folder {papers}' if papers else ''}"
    if settings.run.offline:
        fix = "" if papers else "Put the papers that matter in a folder, and name it in literature.papers."
        return [warning("literature", f"Offline: no catalogue is asked, so {unchecked}.", fix)]
    # A new cache, so that no earlier answer can stand in for a catalogue.
    with scratch_folder("doctor") as state:
        library = Library(settings.literature, Path(state), SystemClock(), offline=False, environ=environ)
        try:
            async with aclosing(library), asyncio.timeout(_CATALOGUE_SECONDS):
                tried = await library.diagnose()
        except TimeoutError:
            tried = [("", f"The catalogues did not all answer in {_CATALOGUE_SECONDS} s.")]
    fix = (
        "While that lasts, citations may go unchecked. Check the network and [literature], or run --offline."
    )
    return [
        warning("literature", why, fix) if why else ok("literature", f"{name} answers.")
        for name, why in tried
    ] or [warning("literature", f"Every catalogue is switched off, so {unchecked}.", "See [literature].")]


async def try_screening(settings: Settings, found: Sequence[Diagnosis]) -> list[Diagnosis]:
    """As a run would, with its timeouts and caps, on the replicas that ``found`` shows to be working."""
    if not settings.gate.screening:
        return [ok("screening", "It is switched off (gate.screening).")]
    working = [d for d in found if d.check == "exchange" and d.status is not Health.FAILURE]
    replicas = {
        name: urls
        for name in settings.endpoints
        if (urls := tuple(d.replica for d in working if d.endpoint == name and d.replica))
    }
    wanted = endpoints_to_screen(settings)
    async with aclosing(HttpTransport(settings.timeouts, SystemClock())) as transport:
        with throwaway_client(settings, replicas, transport, OPENING) as client:
            screenings = await asyncio.gather(*(screen(client, name) for name in wanted if name in replicas))
    usable = not _first_try(settings, screenings).refusal
    return [
        *(_judge(screening, client.recorder.state.attempts, usable) for screening in screenings),
        *(
            warning("screening", f"{name} was not screened: no replica of it works.", "Correct that first.")
            for name in wanted
            if name not in replicas
        ),
    ]


def _judge(screening: Screening, attempts: Sequence[Attempt], gate_usable: bool) -> Diagnosis:
    own = [attempt for attempt in attempts if attempt.endpoint_name == screening.endpoint]
    if screening.barred:
        diagnosis = (warning if gate_usable else failure)("screening", str(screening), _ANOTHER)
    elif screening.unanswered:
        faults = [attempt for attempt in own if attempt.outcome is not Outcome.OK]
        cause = (
            f" The last fault was {faults[-1].outcome} ({faults[-1].detail.rstrip('.')})." if faults else ""
        )
        fix = "That does not count against it. Check the server, the budget and roles.referee.max_tokens."
        diagnosis = warning("screening", f"{screening}{cause}", fix)
    else:
        diagnosis = ok("screening", str(screening))
    return diagnosis.model_copy(
        update={
            "endpoint": screening.endpoint,
            "simulated": any(attempt.simulated for attempt in own),
            "costs": tuple(RequestCost(usage=attempt.usage, usd=attempt.usd) for attempt in own),
        }
    )
