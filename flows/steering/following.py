"""The supervisor's side of steering: it reads the inbox, and keeps the queue in step with it."""

import logging
import shlex
from collections.abc import Collection
from dataclasses import replace

from qedflow.core.clock import Clock
from qedflow.core.errors import DiskFullError, FolderBusyError, JournalError
from qedflow.core.journal.problem_state import ProblemState
from qedflow.core.journal.records import Stop
from qedflow.core.steering.inbox import FolderInbox
from qedflow.core.steering.instructions import Instruction, Verb
from qedflow.core.steering.statements import replacements
from qedflow.flows.run.closing import close_problem
from qedflow.flows.run.queue import ProblemQueue
from qedflow.flows.steering.applying import (
    apply_to_problems,
    apply_to_run,
    mark_applied,
    previewed_state,
    untaken,
)
from qedflow.reports.data.view import ProblemView, RunView

log = logging.getLogger(__name__)

_COMPILE_SECONDS = 5


def has_more_to_do(state: ProblemState) -> bool:
    """An instruction has given it work since it stopped, which it will do when it is not paused."""
    return replace(state, paused=False).reopened


class RunSteering:
    def __init__(
        self, view: RunView, queue: ProblemQueue, clock: Clock, asked: Collection[str], *, pooled: bool
    ) -> None:
        """Problems that were not ``asked`` for, as with ``--only``, take instructions and do not start."""
        self.instructions: list[Instruction] = []
        self._view, self._queue, self._clock, self._pooled = view, queue, clock, pooled
        self._left_out = view.problems.keys() - set(asked)
        self._known = set(view.problems)
        self._settled: dict[str, object] = {}
        """The number of instructions, and the journal, when each problem was last looked at while idle."""
        self._extended: set[str] = set()
        """Those that have not been idle since the deadline moved later."""
        self._faults: set[str] = set()

    def read(self) -> list[Instruction]:
        """All so far. A damaged one holds up those after it, and not the run."""
        last = self.instructions[-1].number if self.instructions else 0
        try:
            self.instructions += FolderInbox(self._view.folder).read(last)
        except (JournalError, OSError) as error:
            self._warn_once(error)
        return self.instructions

    def has_news(self) -> bool:
        return len(self.instructions) < len(self.read())

    async def follow(self) -> None:
        if not self.read():
            return
        view, queue, clock = self._view, self._queue, self._clock
        # First, so that nothing that is paused or replaced starts if the rest fails.
        self._hold_and_rank()
        try:
            apply_to_run(view, self.instructions, clock, view.manifest.latest_end)
            if view.manifest.deadline.work_ends_at > queue.deadline.work_ends_at:
                self._extended = set(view.problems)
            queue.deadline = view.manifest.deadline
            for stem in [stem for stem in view.problems if stem not in self._known]:
                self._known.add(stem)
                queue.add(stem)
            apply_to_problems(view, self.instructions, clock, queue.started, add_rows=not self._pooled)
            for problem in list(view.problems.values()):
                await self._settle(problem)
        except (DiskFullError, FolderBusyError, JournalError, OSError) as error:
            self._warn_once(error)
        self._hold_and_rank()

    async def _settle(self, problem: ProblemView) -> None:
        """Export an idle problem that a person has addressed, and queue it if it has work again."""
        view, stem, seen = self._view, problem.stem, (len(self.instructions), problem.state.opening)
        idle = not (problem.live or problem.damage or stem in self._queue.started)
        if not idle or self._settled.get(stem) == seen:
            return
        state = previewed_state(problem, self.instructions, self._clock)
        own = [told for told in self.instructions if told.problem == problem.id]
        if own and not self._pooled:  # A pool's backend exports by itself.
            await close_problem(view, problem, self._clock, patience=_COMPILE_SECONDS, verify=False)
            view.refresh()  # The reports may have taken our own lock for a live process.
        if stem not in self._left_out and self._has_work(stem, state, own):
            self._queue.add(stem)
        # No worker is started only to write these down.
        waiting = untaken(problem, own) if self._pooled else []
        if done := [
            told
            for told in waiting
            if told.verb not in (Verb.HINT, Verb.ANSWER, Verb.REPLACE, Verb.FORMALISE)
        ]:
            mark_applied(view, done, self._clock)
        self._settled[stem] = seen
        self._extended.discard(stem)

    def _has_work(self, stem: str, state: ProblemState, own: list[Instruction]) -> bool:
        stop = state.status.stop if state.status else None
        # It may have stopped just before it saw the new deadline.
        too_soon = stop is Stop.DEADLINE and stem in self._extended
        is_new = state.status is None and any(told.verb is Verb.REPLACE for told in own)
        return is_new or too_soon or has_more_to_do(state)

    def _hold_and_rank(self) -> None:
        """From the inbox, since a journal may be behind it."""
        view, queue, paused, replacing = self._view, self._queue, set(), set()
        for stem, problem in view.problems.items():
            for told in (told for told in self.instructions if told.problem in (None, problem.id)):
                if told.verb is Verb.PAUSE:
                    paused.add(stem)
                elif told.verb is Verb.CONTINUE:
                    paused.discard(stem)
                elif told.priority is not None:
                    queue.priorities[stem] = told.priority
            changes = replacements(self.instructions, problem.id)
            if changes and changes[-1].number not in view.manifest.applied and problem.damage is None:
                replacing.add(stem)
        if newly := sorted((paused - queue.held) & queue.unfinished):
            command = shlex.join(
                ["qedflow", "steer", "continue", view.manifest.address or str(view.folder.root)]
            )
            log.warning(
                "Paused: %s. The run waits until its deadline for: %s", ", ".join(newly[:20]), command
            )
        queue.held = paused | replacing

    def _warn_once(self, error: Exception) -> None:
        if str(error) not in self._faults:
            self._faults.add(str(error))
            log.warning("Instructions have to wait: %s", error)
