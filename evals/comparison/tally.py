"""One run and its grades, reduced to what a comparison needs."""

from dataclasses import dataclass, field
from pathlib import Path

from qedflow.core.chat import Outcome
from qedflow.core.errors import InputError
from qedflow.core.gate.grades import GradedAnswer, Grades
from qedflow.core.gate.outcomes import ProblemOutcome
from qedflow.core.journal.records import Stop
from qedflow.core.output.folder import OutputFolder
from qedflow.core.problems.problem import Problem
from qedflow.evals.comparison.traits import BARE, Traits
from qedflow.flows.run.series import SeriesTimings, has_ended
from qedflow.reports.data.cost import run_cost
from qedflow.reports.data.results import listed_results
from qedflow.reports.data.tokens import Totals
from qedflow.reports.data.view import RunView

_TURNED_AWAY = (Outcome.UNREACHABLE, Outcome.RATE_LIMITED, Outcome.SERVER_ERROR, Outcome.FIRST_TOKEN_TIMEOUT)


@dataclass(frozen=True)
class Tally:
    root: Path
    traits: Traits
    grades: Grades | None
    answers: dict[str, GradedAnswer | None]
    """By problem id. None if it is unfinished or ungraded."""
    usd: float | None
    uncounted: int
    """Metered calls with no token counts, which ``usd`` leaves out."""
    output_tokens: int | None
    untypeset: int
    """Bare replies that became blanks."""
    outages: int
    """Calls that an endpoint turned away, in problems that then ran out of time."""
    families: frozenset[str]
    calls: dict[str, list[tuple[float, float]]]
    """When each call started and ended, by replica. A priced API with no slots is taken to have room."""
    simulated: bool
    outcomes: dict[str, ProblemOutcome] = field(default_factory=dict)
    """By problem id."""
    helped: tuple[str, ...] = ()
    """The problems to which a person contributed."""
    in_lean: int = 0
    """How many are Lean problems, which are never graded."""


def statements(view: RunView) -> list[Problem]:
    return [p.state.opening.problem for p in view.problems.values() if p.state.opening]


def tally(root: Path, grades: Grades | None) -> Tally:
    # An experiment's run has had its deadline moved only by the time that the experiment was down.
    timing = SeriesTimings.read(OutputFolder(root.resolve().parent.parent)).runs.get(root.resolve().name)
    view = RunView(OutputFolder(root))
    settings, deadline = view.settings, view.manifest.deadline
    if not settings.endpoints:
        raise InputError(f"{root} names no model, so there is nothing to compare. Leave it out.")
    allowed = deadline.ends_at - deadline.started_at
    marked = {answer.problem: answer for answer in (grades.answers if grades else ()) if answer.marks}
    attempts = [attempt for _, attempt in view.attempts()]
    cost = run_cost(view, deadline.ends_at, running=False)
    metered = [line for line in cost.endpoints if not line.rented]
    usd = cost.billed_usd
    if usd is not None and cost.hours and timing:
        rent = sum(line.gpu_usd or 0 for line in cost.endpoints if line.rented)
        usd -= rent * max(0.0, 1 - timing.seconds / 3600 / cost.hours)
    calls: dict[str, list[tuple[float, float]]] = {}
    for attempt in attempts:
        if (endpoint := settings.endpoints.get(attempt.endpoint_name)) and (
            endpoint.rented or endpoint.slots or not endpoint.prices
        ):
            calls.setdefault(attempt.replica, []).append((attempt.started_at, attempt.at))
    drafts = [draft for problem in view.problems.values() for draft in problem.state.solutions]
    stops = (Stop.DEADLINE, Stop.SHARE)
    late = [p for p in view.problems.values() if p.state.status and p.state.status.stop in stops]
    return Tally(
        root=root,
        traits=Traits.of(settings, statements(view), settings.run.deadline if timing else allowed),
        grades=grades,
        answers={p.id: marked.get(p.id) if has_ended(p) else None for p in view.problems.values()},
        outcomes={name: result.outcome for name, result in listed_results(view).items()},
        helped=tuple(p.id for p in view.problems.values() if p.state.human_input),
        in_lean=sum(problem.in_lean for problem in statements(view)),
        usd=usd,
        uncounted=sum(line.unreported for line in metered),
        output_tokens=Totals.of(attempts).output_tokens,
        untypeset=sum(not draft.shippable for draft in drafts) if settings.run.strategy == BARE else 0,
        outages=sum(attempt.outcome in _TURNED_AWAY for problem in late for attempt in problem.attempts),
        families=settings.families_in_use,
        calls=calls,
        simulated=view.simulated or bool(grades and grades.simulated),
    )
