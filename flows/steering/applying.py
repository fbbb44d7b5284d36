"""Carrying out instructions where no problem's process will. The caller holds the run's lock.

Each step can be made again from the inbox alone, so a kill at any point loses nothing.
"""

import logging
import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

from qedflow.core.clock import Clock
from qedflow.core.context.documents import Rows
from qedflow.core.context.earlier import for_follow_up, for_new_problem, for_replacement
from qedflow.core.errors import FolderBusyError, JournalError
from qedflow.core.journal.database import Journal
from qedflow.core.journal.problem_state import ProblemState
from qedflow.core.journal.recorder import Recorder
from qedflow.core.journal.records import Opening
from qedflow.core.output.manifest import ListedProblem
from qedflow.core.output.store import owning
from qedflow.core.problems.problem import Problem
from qedflow.core.steering.instructions import Instruction, Verb
from qedflow.core.steering.statements import replacements
from qedflow.flows.problem.steering import take_instructions
from qedflow.flows.run.blanks import write_blanks
from qedflow.flows.run.opening import with_settled_stems
from qedflow.reports.data.view import ProblemView, RunView

log = logging.getLogger(__name__)


def untaken(problem: ProblemView, instructions: Sequence[Instruction]) -> list[Instruction]:
    taken = {told.number for told in problem.state.instructions}
    return [told for told in instructions if told.number not in taken and told.concerns(problem.id)]


@contextmanager
def preview(problem: ProblemView, instructions: Sequence[Instruction], clock: Clock) -> Iterator[Recorder]:
    """Its journal as it will be once it has taken them, for those who do not own it. Only to be read."""
    with closing(Journal.open(problem.journal)) as journal:
        if not (waiting := untaken(problem, instructions)):
            yield Recorder(journal, clock)
            return
        with closing(journal.copy_in_memory()) as copy:
            recorder = Recorder(copy, clock)
            take_instructions(recorder, waiting, clock.now())
            yield recorder


def previewed_state(problem: ProblemView, instructions: Sequence[Instruction], clock: Clock) -> ProblemState:
    if problem.damage is not None or not untaken(problem, instructions):
        return problem.state
    with preview(problem, instructions, clock) as recorder:
        return recorder.state


def apply_to_run(
    view: RunView, instructions: Sequence[Instruction], clock: Clock, latest_end: float | None = None
) -> None:
    """Add problems and move the deadline, which needs no journal that another process may own."""
    for told in instructions:
        if told.number in view.manifest.applied or told.problem is not None:
            continue
        changes = _add(view, told, instructions, clock) if told.verb is Verb.ADD else {}
        before = view.manifest.deadline
        # One from before the clock started belongs to a manifest that was deleted.
        if told.ends_at is not None and told.given_at >= before.started_at:
            changes["deadline"] = before.model_copy(
                update={"ends_at": min(told.ends_at, latest_end or math.inf)}
            )
        mark_applied(view, [told], clock, **changes)


def apply_to_problems(
    view: RunView,
    instructions: Sequence[Instruction],
    clock: Clock,
    busy: Collection[str] = (),
    *,
    add_rows: bool = True,
) -> None:
    """To those that are neither live nor ``busy``. A pool's coordinator must not ``add_rows``."""
    for problem in list(view.problems.values()):
        if problem.live or problem.stem in busy or problem.damage is not None:
            continue
        changes = replacements(instructions, problem.id)
        try:
            if any(told.number not in view.manifest.applied for told in changes):
                _replace(view, problem, changes[-1], instructions, clock)
                mark_applied(view, changes, clock)
            if add_rows and (waiting := untaken(problem, instructions)):
                with owning(view.folder, problem.stem) as store:
                    take_instructions(Recorder(store.journal, clock), waiting, clock.now())
                problem.refresh()
                view.version += 1
        except FolderBusyError:
            pass  # A Retry has just begun, and takes them itself.
        except JournalError as error:
            problem.damage = str(error)


def mark_applied(view: RunView, instructions: Sequence[Instruction], clock: Clock, **changes: object) -> None:
    applied = dict.fromkeys((told.number for told in instructions), clock.now()) | view.manifest.applied
    view.folder.write_manifest(view.manifest.model_copy(update={"applied": applied, **changes}))
    view.refresh()


def _add(
    view: RunView, told: Instruction, instructions: Sequence[Instruction], clock: Clock
) -> dict[str, object]:
    """Returns the changes to the manifest, which is written last."""
    folder, manifest = view.folder, view.manifest
    ids = {problem.id: problem for problem in view.problems.values()}
    new = with_settled_stems([p for p in told.statements if p.id not in ids], manifest)
    write_blanks(folder, new, simulated=manifest.simulated)
    # Any problem's journal has the context that was given for the whole run.
    sound = [problem for problem in ids.values() if problem.damage is None]
    source = next((problem for problem in sound if problem.id == told.follows), None)
    inherit = for_new_problem if source is None else for_follow_up
    inherited = Rows([], [])
    if told.follows is not None and source is None:
        log.warning("The journal of %s is damaged, so its follow-up inherits nothing.", told.follows)
    if source := source or next(iter(sound), None):
        with preview(source, [it for it in instructions if it.number < told.number], clock) as earlier:
            inherited = inherit(earlier.state, earlier.journal, clock.now())
    for problem in new:
        if folder.journal(problem.stem).exists():
            continue
        # Each journal gets its own statement, and not the thousand that came with it.
        own = told.model_copy(update={"statements": (problem,)})
        so_far = [own if other is told else other for other in instructions if other.number <= told.number]
        with closing(_new_journal(view, problem, clock)) as journal:
            recorder = Recorder(journal, clock)
            recorder.commit_now(*inherited)
            take_instructions(recorder, so_far, clock.now())
            with folder.problem_lock(problem.stem, wait=3):
                journal.save(folder.journal(problem.stem))
    return {
        "problems": (*manifest.problems, *map(ListedProblem.of, new)),
        "only": (*manifest.only, *(p.id for p in new)) if manifest.only else (),
    }


def _replace(
    view: RunView, old: ProblemView, told: Instruction, instructions: Sequence[Instruction], clock: Clock
) -> None:
    """The old journal is copied and then written over, so there is no moment without one."""
    folder, stem = view.folder, old.stem
    problem = told.statements[0].model_copy(update={"stem": stem})
    assert old.state.opening is not None
    if old.state.opening.problem.latex == problem.latex:  # A kill came just before the manifest's turn.
        return
    target = folder.set_aside / f"replaced-{told.key}-{stem}"
    with folder.problem_lock(stem), closing(_new_journal(view, problem, clock)) as journal:
        recorder = Recorder(journal, clock)
        with preview(old, [other for other in instructions if other.number < told.number], clock) as earlier:
            # As it stood before it was told of the new statement.
            state = replace(earlier.state, replaced=False)
            recorder.commit_now(*for_replacement(state, earlier.journal, clock.now()))
        take_instructions(recorder, instructions, clock.now())
        with closing(Journal.open(old.journal)) as kept:
            Journal.restore(target / old.journal.name, kept.rows_after(0))
        for path, name in folder.names_when_set_aside(stem, problem.language).items():
            with suppress(FileNotFoundError):
                if not (target / name).exists():
                    path.rename(target / name)
            if path.exists():
                folder.files.remove(path)
        write_blanks(folder, [problem], simulated=view.manifest.simulated)
        Journal.restore(old.journal, journal.rows_after(0))


def _new_journal(view: RunView, problem: Problem, clock: Clock) -> Journal:
    return Journal.in_memory(Opening(problem=problem, strategy=view.settings.run.strategy, at=clock.now()))
