"""Problems as child processes of the supervisor. A problem's lock says whether one is working on it."""

import logging
import os
import signal
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, suppress

from qedflow.core.clock import wait_until
from qedflow.core.errors import DiskFullError, FolderBusyError
from qedflow.core.journal.records import Phase, Status
from qedflow.core.problems.problem import Language
from qedflow.flows.backends.children import Children
from qedflow.flows.backends.forking import Forked, ForkServer
from qedflow.flows.problem.screening import SharedScreening
from qedflow.flows.run.closing import (
    SharedSpending,
    close_problem,
    close_problems,
    disk_is_full,
    release_disk_reserve,
)
from qedflow.flows.run.queue import KEEPS_DYING, WorkerState
from qedflow.flows.run.run import Run
from qedflow.flows.run.stops import DEADLINE, INTERRUPTED
from qedflow.reports.data.view import ProblemView

log = logging.getLogger(__name__)

_START_SECONDS = 120
"""A process that has not taken its problem by now is given up on."""
_MOST_LOADING = 2 * (os.cpu_count() or 1)
"""A process that Prefect's runner starts loads for seconds. If all did at once, the first would be slow."""
_LOADING_SECONDS = 15
_LOADING = (WorkerState.WAITING, WorkerState.STARTED)
_COMMIT_SECONDS = 1.2
"""A problem that holds a reply for want of space tries again every second."""
DISK_WAS_FULL = "The disk was full for part of the run, and work waited for space."


class SubprocessBackend:
    def __init__(self, run: Run, children: Children) -> None:
        self._run, self._view, self._clock = run, run.view, run.clock
        self._forks = ForkServer(
            children, "qedflow.flows.problem.process", os.environ, run.folder.log("problems")
        )
        self._processes: dict[str, Forked] = {}
        self._seen: dict[str, tuple[WorkerState, float]] = {}
        """Each process's state, and since when it has been in it."""
        self._touched: set[str] = set()
        """The problems that have had a process."""
        self._disk_full = self._exports_behind = False

    def watch_folder(self, stems: Collection[str]) -> None:
        """Start the background work that problems on this machine need."""
        self._run.in_background(self._watch_disk())
        self._run.in_background(self._keep_sharing(SharedSpending(self._view, self._clock, stems)))
        if stems:
            self._run.in_background(self._screen_referees())

    async def start(self, stem: str, share: float | None) -> bool:
        now, manifest = self._clock.now(), self._view.manifest
        loading = [at for state, at in self._seen.values() if state in _LOADING]
        if self._disk_full or sum(now - at < _LOADING_SECONDS for at in loading) >= _MOST_LOADING:
            return False
        shares = {other: seconds for other, seconds in (manifest.shares | {stem: share}).items() if seconds}
        if shares != manifest.shares:
            try:
                self._view.folder.write_manifest(manifest := manifest.model_copy(update={"shares": shares}))
            except DiskFullError:
                return False
            self._view.manifest = manifest
        await self._spawn(stem)
        self._seen[stem] = WorkerState.STARTED, now
        self._touched.add(stem)
        return True

    async def poll(self, started: Collection[str]) -> Mapping[str, WorkerState]:
        self._touched.update(started)
        self._queue_retries(started)
        if self._exports_behind:  # A problem that ended on a full disk has no process left to export it.
            self._exports_behind = False
            ended = self._touched - {*started, *self._working()}
            await close_problems(self._view, self._problems(ended), self._clock, patience=20)
        workers = await self._observe([stem for stem in started if not self._view.problems[stem].live])
        working, now = self._working(), self._clock.now()
        self._seen = {
            stem: self._seen[stem] if state in self._seen.get(stem, ()) else (state, now)
            for stem, state in (workers | working).items()
        }
        for stem, (state, since) in self._seen.items():
            if state is WorkerState.STARTED and now - since > _START_SECONDS:
                workers[stem] = WorkerState.ENDED
        # On a full disk no process can work, so no death counts against a problem.
        return working if self._disk_full else workers | working

    async def stop(self, stem: str, cause: Status) -> bool:
        problem = self._view.problems[stem]
        if cause is KEEPS_DYING:
            cause = cause.model_copy(update={"reason": f"{cause.reason} See state/logs."})
        try:
            status = None if cause is INTERRUPTED else cause
            await close_problem(self._view, problem, self._clock, status, patience=20)
        except (FolderBusyError, DiskFullError):
            return False
        if problem.damage is not None:
            log.warning("%s The other problems go on.", problem.damage)
        self._view.refresh()  # The reports may have taken our own lock for a live process.
        return True

    async def wait(self, seconds: float | None) -> None:
        await self._clock.sleep(0.5)

    async def finish(self, cause: Status | None, unfinished: Collection[str]) -> None:
        """Answers first, then reports. Every part is bounded: after a signal, by 8 s in all."""
        view, folder = self._view, self._view.folder
        holding_replies = cause is not DEADLINE and self._working() and disk_is_full(folder)
        release_disk_reserve(folder)
        with ExitStack() as stack:
            if cause is not None:
                with suppress(DiskFullError, FolderBusyError):
                    stack.enter_context(folder.closing_lock())
            if holding_replies:
                await self._clock.sleep(_COMMIT_SECONDS)
            for how, seconds in ((signal.SIGTERM, 0 if cause is DEADLINE else 2), (signal.SIGKILL, 0.5)):
                for stem in view.problems:
                    folder.problem_lock(stem).signal_holder(how)
                await wait_until(self._clock, lambda: not self._working(), every=0.05, timeout=seconds)
            problems = self._problems({*self._touched, *unfinished})
            left = view.manifest.deadline.ends_at - self._clock.now()
            patience = max(1.5, min(20, left / 3)) if cause in (None, DEADLINE) else 1.5
            await close_problems(
                view, problems, self._clock, cause=cause, stopped=unfinished, patience=patience
            )
            if not any(problem.live for problem in view.problems.values()):
                folder.remove_unrenamed()
            if cause is None:
                await self._run.draw_last_pages()
            self._run.write_last_reports()
            await self._show_the_end(problems, cause)
        self._forks.close()
        for process in self._processes.values():
            process.close()

    async def _spawn(self, stem: str) -> None:
        if stem in self._processes:
            self._processes[stem].close()
        self._processes[stem] = self._forks.fork(str(self._view.folder.root), stem)

    async def _observe(self, stems: Collection[str]) -> dict[str, WorkerState]:
        """The processes of problems whose locks are free."""
        alive = {stem for stem, process in self._processes.items() if process.is_alive()}
        return {stem: WorkerState.STARTED if stem in alive else WorkerState.ENDED for stem in stems}

    async def _show_the_end(self, problems: Sequence[ProblemView], cause: Status | None) -> None:
        """Plain processes have no UI to tell."""

    def _queue_retries(self, started: Collection[str]) -> None:
        for stem, problem in self._view.problems.items():
            if problem.phase is Phase.FAILED and stem not in started:
                with suppress(FileNotFoundError):
                    self._view.folder.retry_request(stem).unlink()
                    self._run.queue.waiting[stem] = 0.0

    def _working(self) -> dict[str, WorkerState]:
        self._view.refresh()
        return {stem: WorkerState.WORKING for stem, problem in self._view.problems.items() if problem.live}

    def _problems(self, stems: Collection[str]) -> list[ProblemView]:
        return [problem for stem, problem in self._view.problems.items() if stem in stems]

    async def _keep_sharing(self, spending: SharedSpending) -> None:
        while True:
            await self._clock.sleep(0.5)
            spending.keep_fresh()

    async def _screen_referees(self) -> None:
        """At the start, so that the user hears of an unfit one hours before a proof needs it."""
        if all(problem.language is Language.LEAN for problem in self._view.problems.values()):
            return
        screenings = SharedScreening(self._view.folder, self._run.settings, self._clock).screener()
        for screening in await screenings():
            if screening.barred:
                log.warning("%s Name another model in gate.referees, and resume.", screening)
                self._run.note(str(screening))

    async def _watch_disk(self) -> None:
        folder = self._view.folder
        while True:
            was_full, self._disk_full = self._disk_full, disk_is_full(folder)
            if self._disk_full and not was_full:
                log.warning("The disk of %s is full. Replies are held until you free space.", folder.root)
                self._run.note(DISK_WAS_FULL)
            elif was_full and not self._disk_full:
                log.warning("There is space on the disk again.")
                self._exports_behind = True
            if self._clock.now() >= self._view.manifest.deadline.work_ends_at - 1 - _COMMIT_SECONDS:
                release_disk_reserve(folder)  # While the problems are still there to commit what they hold.
            await self._clock.sleep(1)
