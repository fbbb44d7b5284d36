"""All that ``status`` and the console's overview show of a journal, whether it was read now or earlier."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import Field

from qedflow.core.config.sections import BudgetSettings, Ceilings
from qedflow.core.config.settings import Settings
from qedflow.core.frozen import Frozen
from qedflow.core.journal.outages import Outage
from qedflow.core.journal.records import Opening, Phase, Status
from qedflow.core.output.folder import OutputFolder
from qedflow.core.output.manifest import Manifest
from qedflow.core.output.results import Answer, Entry, explain
from qedflow.core.scheduling.budget import Limit, Spend
from qedflow.core.steering.instructions import Instruction
from qedflow.core.steering.questions import Question
from qedflow.reports.data.results import Result, listed_result
from qedflow.reports.data.tallies import Tally
from qedflow.reports.data.triage import Closeness, closeness
from qedflow.reports.data.view import ProblemView, RunView


class ProblemSummary(Frozen):
    """A field with the name of one of ``ProblemView`` has its meaning. Nothing is accepted on its word."""

    id: str
    stem: str
    journal: Path = Field(Path(), exclude=True)
    """Not stored, since a folder may be moved."""
    live: bool
    damage: str | None
    opening: Opening | None
    status: Status | None
    phase: Phase
    paused: bool
    rounds: int
    activity: str
    calls_in_flight: int
    last_step_at: float
    newest_drafts: tuple[str, ...]
    closeness: Closeness
    unanswered: tuple[Question, ...]
    taken: dict[int, float]
    result: Result
    explanation: str
    shipped: str | None
    """The hash of the answer, unless that is a blank. It and the two above are of the listed answer."""
    simulated: bool
    tallies: dict[str, Tally]
    spend: Spend
    ceilings: Ceilings | None
    limits_at_start: tuple[Limit, ...] | None
    outages: dict[str, Outage]
    served_at: dict[str, float]
    awaited: tuple[str, ...]


@dataclass(frozen=True)
class RunSummary:
    """Its names are those of ``RunView``."""

    folder: OutputFolder
    manifest: Manifest
    settings: Settings
    next_budget: BudgetSettings
    instructions: list[Instruction]
    entries: dict[str, Entry]
    """``results.json``, by problem id."""
    problems: dict[str, ProblemSummary]
    set_aside: list[ProblemSummary]
    screening: ProblemSummary
    outages: list[Outage]

    @property
    def simulated(self) -> bool:
        return self.manifest.simulated or any(problem.simulated for problem in self.problems.values())

    @property
    def spenders(self) -> tuple[ProblemSummary, ...]:
        return (self.screening, *self.set_aside, *self.problems.values())


AnyRun = RunView | RunSummary
AnyProblem = ProblemView | ProblemSummary


def summarise(problem: ProblemView, settings: Settings, entry: Entry | None = None) -> ProblemSummary:
    state = problem.state
    return ProblemSummary(
        id=problem.id,
        stem=problem.stem,
        journal=problem.journal,
        live=problem.live,
        damage=problem.damage,
        opening=state.opening,
        status=state.status,
        phase=problem.phase,
        paused=state.paused,
        rounds=state.rounds,
        activity=problem.activity,
        calls_in_flight=len(state.in_flight) if problem.live else 0,
        last_step_at=problem.last_step_at,
        newest_drafts=problem.newest_drafts,
        closeness=closeness(problem, settings),
        unanswered=problem.unanswered,
        taken=problem.taken,
        result=listed_result(entry, state),
        explanation=explain(state, entry.answer if entry else Answer.BLANK),
        shipped=entry.sha256 if entry and entry.sha256 in state.drafts else None,
        simulated=state.simulated,
        tallies=problem.tallies,
        spend=problem.spend,
        ceilings=problem.ceilings,
        limits_at_start=problem.limits_at_start,
        outages=state.outages,
        served_at=state.served_at,
        awaited=tuple(problem.awaited),
    )
