"""Where a run stands, from its summaries and locks."""

import json
from pathlib import Path

from qedflow.core.frozen import Frozen
from qedflow.core.gate.outcomes import ProblemOutcome
from qedflow.core.journal.records import Phase
from qedflow.core.output.folder import OutputFolder
from qedflow.core.output.results import Answer, Entry
from qedflow.reports.data.budgets import BudgetUse, budget_uses, edit_notice, problem_uses
from qedflow.reports.data.progress import OutageRow, outage_rows
from qedflow.reports.data.spending import Spending, spending
from qedflow.reports.data.summary import AnyRun, ProblemSummary, RunSummary
from qedflow.reports.data.tallies import totals_of
from qedflow.reports.data.tokens import Totals, timestamp
from qedflow.reports.data.triage import Triage, with_instructions


class ProblemStatus(Triage):
    id: str
    state: Phase
    answer: Answer | None
    """None if ``results.json`` does not list it."""
    outcome: ProblemOutcome
    conditions: tuple[str, ...]
    reason: str
    rounds: int
    """Only strategies that revise one draft have rounds."""
    activity: str
    live: bool
    calls_in_flight: int
    tokens: Totals
    budget: tuple[BudgetUse, ...]


class RunStatus(Frozen):
    folder: str
    state: str
    """``running``, ``stopped`` with work left, ``failed`` if any problem did, or ``finished``."""
    running: bool
    supervisor_alive: bool
    supervisor_pid: int | None
    ui: str | None
    simulated: bool
    rehearsal: bool
    started_at: str
    deadline: str
    seconds_left: float
    accepted: int
    human_input: bool
    tokens: Totals
    spending: Spending
    budget: tuple[BudgetUse, ...]
    notes: tuple[str, ...]
    outages: tuple[OutageRow, ...]
    recoveries: tuple[OutageRow, ...]
    problems: tuple[ProblemStatus, ...]


def is_running(view: AnyRun) -> bool:
    """By the locks, which end with their processes. A killed run's heartbeat still says it runs."""
    return view.folder.run_lock().holder() is not None or any(p.live for p in view.problems.values())


def runs_within(root: Path) -> list[OutputFolder]:
    """The runs in a folder's sub-folders, as ``qedflow serve`` keeps them."""
    folders = (OutputFolder(path.parent.parent) for path in sorted(root.glob("*/state/run.json")))
    return list(folders)


def run_status(view: RunSummary, now: float) -> RunStatus:
    supervisor, running = view.folder.run_lock().holder(), is_running(view)
    problems = tuple(_problem_status(view, p, view.entries.get(p.id)) for p in view.problems.values())
    states = {problem.state for problem in problems}
    at_rest = "stopped" if Phase.PENDING in states else "failed" if Phase.FAILED in states else "finished"
    deadline = view.manifest.deadline
    return RunStatus(
        folder=str(view.folder.root),
        rehearsal=view.folder.holds_rehearsal(),
        state="running" if running else at_rest,
        running=running,
        supervisor_alive=supervisor is not None,
        supervisor_pid=supervisor or None,
        ui=None if supervisor is None else _ui_address(view.folder),
        simulated=view.simulated,
        started_at=timestamp(deadline.started_at),
        deadline=timestamp(deadline.ends_at),
        seconds_left=round(max(0.0, deadline.ends_at - now), 1),
        accepted=sum(problem.answer is Answer.ACCEPTED for problem in problems),
        human_input=any(problem.human_input for problem in problems),
        tokens=totals_of([tally for spender in view.spenders for tally in spender.tallies.values()]),
        spending=spending(view, now, running=running),
        budget=budget_uses(view),
        notes=(*view.manifest.notes, *filter(None, [edit_notice(view)])),
        outages=outage_rows(view, over=False),
        recoveries=outage_rows(view, over=True),
        problems=problems,
    )


def _problem_status(view: RunSummary, problem: ProblemSummary, entry: Entry | None) -> ProblemStatus:
    state, reason = (
        problem.phase,
        entry.reason if entry else "results.json does not list it. Run qedflow export.",
    )
    if problem.damage is not None:
        reason = problem.damage
    elif problem.status is not None and problem.status.phase is Phase.RUNNING and not problem.live:
        reason = "Its process ended in mid-work."
    elif problem.status is None and entry is not None and entry.state is Phase.FINISHED:
        state = entry.state  # The deadline came before its turn, which only results.json records.
    result = problem.result
    return ProblemStatus(
        **dict(with_instructions(view, problem, problem.closeness)) | {"says_no": result.says_no},
        id=problem.id,
        state=state,
        answer=entry.answer if entry else None,
        outcome=result.outcome,
        conditions=result.conditions,
        reason=reason,
        rounds=problem.rounds,
        activity=problem.activity,
        live=problem.live,
        calls_in_flight=problem.calls_in_flight,
        tokens=totals_of(list(problem.tallies.values())),
        budget=problem_uses(view, problem),
    )


def _ui_address(folder: OutputFolder) -> str | None:
    try:
        address = json.loads(folder.progress.read_bytes())["ui"]
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return address if isinstance(address, str) else None
