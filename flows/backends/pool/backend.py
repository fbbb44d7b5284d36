"""Problems on a Prefect work pool. Workers write only journals, and every other file is derived here.

Leases and journals are the truth, and Prefect's states only a hint.
"""

import asyncio
import itertools
import logging
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from qedflow.core.clock import Clock, wait_until
from qedflow.core.errors import JournalError
from qedflow.core.frozen import sha256
from qedflow.core.gate.screening import SCREENING
from qedflow.core.journal.database import Journal
from qedflow.core.journal.records import Phase, Status, Stop
from qedflow.core.output.folder import OutputFolder
from qedflow.core.output.store import FolderStore
from qedflow.core.problems.problem import Language
from qedflow.core.steering.instructions import Instruction
from qedflow.core.threads import in_thread
from qedflow.flows.backends.pool.journal import LeaseLostError
from qedflow.flows.backends.pool.waiting import StalledError, within
from qedflow.flows.prefect.api import (
    FINAL_STATES,
    FlowRun,
    PrefectApi,
    PrefectRateLimitError,
    PrefectUnavailableError,
    Shown,
)
from qedflow.flows.prefect.flow_runs import worker_state
from qedflow.flows.problem.screening import OPENING
from qedflow.flows.run.closing import export_from_journal, idle_spending
from qedflow.flows.run.queue import KEEPS_DYING, WorkerState
from qedflow.flows.run.run import Run
from qedflow.flows.run.stops import DEADLINE, INTERRUPTED, on_pool
from qedflow.flows.steering.applying import preview
from qedflow.infra.pool.broker import declare_spending
from qedflow.infra.pool.leases import DatabaseUnavailableError, Holder, Lease, read_holders
from qedflow.infra.s3.bucket import S3Error, S3OutageError, side_by_side
from qedflow.infra.s3.mirror import Mirror
from qedflow.infra.s3.segments import ForkError

log = logging.getLogger(__name__)

_AFTER_DAMAGE = "Nothing was deleted. Restore it and run the same command, or give the problem another --out."
_LEASES_TO_START = 5
"""A worker that took a flow run and has no lease after this many lease lengths is given up on."""


def start_screening(folder: OutputFolder, clock: Clock) -> None:
    with closing(Journal.in_memory(OPENING)) as journal:
        journal.append([Status(at=clock.now())])  # The mirror knows it by its first two records.
        journal.save(folder.screening)


@dataclass
class _QueuedFlowRun:
    flow_run: FlowRun
    epoch: int
    """The problem's epoch when it was asked for, so that a later one is known to have started."""
    last_waiting_at: float


class PoolBackend:
    """It never adds a row to its copies of the journals, which would fork them."""

    def __init__(
        self, run: Run, mirror: Mirror, api: PrefectApi, deployment: str, lease: Lease, lease_seconds: float
    ) -> None:
        self._run, self._view, self._clock = run, run.view, run.clock
        self._mirror, self._api, self._deployment = mirror, api, deployment
        self._lease, self._lease_seconds = lease, lease_seconds
        self._holders: Mapping[str, Holder] = {}
        self._shown_live = run.enter_context(ExitStack())
        self._requests: dict[str, _QueuedFlowRun] = {}
        self._exported: dict[str, tuple[int, ...]] = {}
        self._sent = dict(run.view.manifest.applied)
        """The instructions whose effects S3 is known to hold. No worker starts before it has them."""
        self._set_aside = len(run.view.set_aside)
        self._ended: dict[str, Status] = {}
        """Those that ended for a reason that no worker could write in the journal."""
        self._instructions: Sequence[Instruction] = ()
        self._in_touch = False
        """The last poll reached S3, PostgreSQL and Prefect."""
        self._one_transfer = threading.Lock()

    async def start(self, stem: str, share: float | None) -> bool:
        epoch, run_id = self._epoch(stem), self._view.manifest.run_id
        if self._sent != self._view.manifest.applied:
            return False
        parameters = {"out": self._lease.run, "problem": stem, "lease": self._lease_seconds, "share": share}
        with _outlasting_outages():
            # The keys are the same after a resume, which so finds the flow run that is already waiting.
            for number in itertools.count() if self._in_touch and self._lease.held else ():
                flow_run = await self._api.create_run(
                    self._deployment,
                    Shown("SCHEDULED", "Scheduled"),
                    name=stem,
                    parameters=parameters,
                    idempotency_key=sha256(f"{self._deployment} {run_id} {stem} {epoch} {number}"),
                )
                if flow_run.state.type not in FINAL_STATES:
                    self._requests[stem] = _QueuedFlowRun(flow_run, epoch, self._clock.now())
                    return True
        return False

    async def poll(self, started: Collection[str]) -> Mapping[str, WorkerState]:
        self._refuse_if_taken_over()
        self._requests = {stem: request for stem, request in self._requests.items() if stem in started}
        self._ended = {stem: status for stem, status in self._ended.items() if stem not in started}
        self._in_touch, workers = False, {}
        with _outlasting_outages():
            await self._follow(await read_holders(self._lease.database, self._view.manifest.run_id))
            await self._read_inbox()
            await self._export(self._behind())
            if self._lease.held:
                await self._transfer(self._mirror.push)
                await self._declare_set_aside()
                self._sent = self._view.manifest.applied
                if self._clock.now() < self._view.manifest.deadline.work_ends_at:
                    workers = await self._observe([s for s in started if not self._view.problems[s].live])
                    self._in_touch = True
        return workers | {
            s: WorkerState.WORKING for s, problem in self._view.problems.items() if problem.live
        }

    async def stop(self, stem: str, cause: Status) -> bool:
        request = self._requests.get(stem)
        why = "It did not start." if request and request.epoch == self._epoch(stem) else "Its lease ran out."
        with _outlasting_outages():
            if request is not None and request.flow_run.state.type in FINAL_STATES:
                why = request.flow_run.state.message or why
            elif request is not None:
                await self._api.force_state(request.flow_run.id, Shown("CRASHED", "Crashed", why))
            if cause is INTERRUPTED:
                log.warning("%s: %s", stem, why)
                # A segment that was sound when it was read here may not be now.
                await self._transfer(partial(self._read_journal, self._mirror.verify, stem))
            else:
                reason = f"{cause.reason} {why}" if cause is KEEPS_DYING else cause.reason
                self._ended[stem] = cause.model_copy(update={"reason": reason})
            return True
        return False

    async def wait(self, seconds: float | None) -> None:
        await self._clock.sleep(2)

    async def finish(self, cause: Status | None, unfinished: Collection[str]) -> None:
        """After a signal, the workers carry on."""
        self._refuse_if_taken_over()
        view, clock, deadline = self._view, self._clock, self._view.manifest.deadline
        # A last look at those under way, which no longer count as live.
        live = (name for name, holder in self._holders.items() if holder.live and name in unfinished)
        holders = {**self._holders, **dict.fromkeys((*self._requests, *live), Holder(epoch=-1))}
        give_up_at = clock.now() + deadline.time_to_upload(clock.now())

        async def look() -> None:
            await self._follow(holders)
            await self._read_inbox()

        with suppress(S3Error, StalledError):
            await within((give_up_at - clock.now()) / 3, look(), "S3", self._run)
        typeset = (s for s in self._exported if view.problems[s].language is Language.LATEX)
        await self._export({*self._behind(), *(s for s in typeset if not view.folder.pdf(s).exists())})
        ended = self._ended
        if clock.now() >= deadline.work_ends_at:
            open_phases = (Phase.PENDING, Phase.RUNNING)
            unended = (p.stem for p in view.problems.values() if p.phase in open_phases)
            ended = dict.fromkeys(unended, on_pool(DEADLINE)) | ended
        self._show_ended(ended)
        self._run.write_last_reports()
        if clock.now() >= deadline.ends_at:
            give_up_at = max(give_up_at, clock.now() + deadline.time_to_upload(clock.now()))
        uploading = self._upload(clock.now() if cause is INTERRUPTED else give_up_at)
        await within(give_up_at - clock.now(), uploading, "S3", self._run)
        with suppress(PrefectUnavailableError, StalledError):
            await within(min(give_up_at - clock.now(), 30), self._withdraw(), "Prefect", self._run)

    def _show_ended(self, ended: Mapping[str, Status]) -> None:
        results = self._view.folder.read_results()
        self._view.folder.update_results(
            entry.model_copy(update={"state": status.phase, "reason": status.reason})
            for stem, status in ended.items()
            if (entry := results.entry(self._view.problems[stem].id)) is not None
        )

    async def _upload(self, give_up_at: float) -> None:
        clock, lease = self._clock, self._lease
        stops = (lease.lost, self._run.interrupted)
        await wait_until(
            clock,
            lambda: lease.held or any(s.is_set() for s in stops),
            every=0.1,
            timeout=give_up_at - clock.now() - 0.5,  # So that the error names the lease, and not S3.
        )
        if not lease.held:
            raise LeaseLostError("The run's lease could not be renewed. Run the same command to export.")

        async def pushed() -> bool:
            try:
                await self._transfer(lambda: self._mirror.push(last=True))
            except S3OutageError as error:
                if clock.now() >= give_up_at or not lease.held or self._run.interrupted.is_set():
                    raise
                log.warning("%s Trying again.", error)
                return False
            return True

        await wait_until(clock, pushed, every=2)

    async def _withdraw(self) -> None:
        """So that a worker that comes later finds nothing to start."""
        for flow_run in await self._api.runs_by_id([each.flow_run.id for each in self._requests.values()]):
            if flow_run.state.type == "SCHEDULED":
                await self._api.force_state(
                    flow_run.id, Shown("CANCELLED", "Cancelled", "The run has ended.")
                )

    async def _observe(self, stems: Collection[str]) -> dict[str, WorkerState]:
        """The flow runs of problems that have no live lease."""
        asked = {self._requests[stem].flow_run.id: stem for stem in stems if stem in self._requests}
        workers, now = dict.fromkeys(stems, WorkerState.ENDED), self._clock.now()
        for flow_run in await self._api.runs_by_id(list(asked)):
            stem, state = asked[flow_run.id], worker_state(flow_run)
            request = self._requests[stem]
            request.flow_run = flow_run
            if state is WorkerState.WAITING:
                request.last_waiting_at = now
            overdue = now - request.last_waiting_at >= self._lease_seconds * _LEASES_TO_START
            if state is WorkerState.CANCELLED or not (overdue or self._epoch(stem) > request.epoch):
                workers[stem] = state
        return workers

    def _refuse_if_taken_over(self) -> None:
        if self._lease.lost.is_set():
            raise LeaseLostError(f"Another qedflow pool run has taken over {self._lease.run}.")

    def _epoch(self, stem: str) -> int:
        return self._holders.get(stem, Holder()).epoch

    async def _transfer(self, work: Callable[[], object]) -> None:
        """One at a time, since a thread goes on when the poll that waited for it is cancelled."""

        def alone() -> None:
            with self._one_transfer:
                work()

        await in_thread(alone)

    async def _follow(self, holders: Mapping[str, Holder]) -> None:
        folder = self._view.folder
        changed = [
            name for name, holder in holders.items() if holder.live or holder != self._holders.get(name)
        ]
        await self._transfer(lambda: side_by_side(partial(self._read_journal, self._mirror.follow), changed))
        if SCREENING in changed and not holders[SCREENING].live:  # Its last owner may have met damage.
            await self._transfer(partial(self._read_journal, self._mirror.verify, SCREENING))
        self._holders = holders
        self._shown_live.close()
        for name in (name for name, holder in holders.items() if holder.live):
            # A view takes a held lock to mean that the problem is at work.
            self._shown_live.enter_context(
                folder.screening_lock() if name == SCREENING else folder.problem_lock(name)
            )
        self._view.refresh()

    def _read_journal(self, read: Callable[[Path], None], name: str) -> None:
        """Damage fails that problem alone. The screening has no answer to lose, and starts again."""
        seen = self._view.screening if name == SCREENING else self._view.problems[name]
        try:
            if seen.damage is None or name == SCREENING:
                read(seen.journal)
        except (JournalError, ForkError) as error:
            log.warning("%s: %s", name, error)
            if name == SCREENING:
                start_screening(self._view.folder, self._clock)
            else:
                seen.damage = str(error)

    async def _read_inbox(self) -> None:
        try:
            await self._transfer(self._mirror.inbox.download)
        except JournalError as error:
            log.warning("%s", error)
        self._instructions = self._run.steering.read()

    async def _declare_set_aside(self) -> None:
        """What was spent on a statement that has been replaced still counts."""
        if (count := len(self._view.set_aside)) != self._set_aside:
            spent = idle_spending(self._view, self._run.queue.waiting)
            await declare_spending(self._lease.database, self._view.manifest.run_id, spent)
            self._set_aside = count

    def _behind(self) -> list[str]:
        return [s for s in self._view.problems if self._progress(s) != self._exported.get(s, (0, 0, 0, 0))]

    def _progress(self, stem: str) -> tuple[int, ...]:
        problem = self._view.problems[stem]
        addressed = sum(told.problem == problem.id for told in self._instructions)
        return len(problem.state.statuses), len(problem.state.steps), addressed, bool(problem.damage)

    async def _export(self, stems: Iterable[str]) -> None:
        folder, manifest = self._view.folder, self._view.manifest
        patience = max(1.5, min(20, (manifest.deadline.ends_at - self._clock.now()) / 3))

        async def export(stem: str) -> None:
            problem = self._view.problems[stem]
            try:
                if problem.damage is None:
                    # A rejected proof is withdrawn even while no worker is there to journal that.
                    with preview(problem, self._instructions, self._clock) as recorder:
                        store = FolderStore(folder, stem, recorder.journal)
                        await export_from_journal(store, manifest, self._clock, None, patience)
            except JournalError as error:
                problem.damage = str(error)
            if problem.damage is not None:
                cause = self._mirror.damaged.get(problem.journal, problem.damage)
                self._show_ended({stem: Status(stop=Stop.ERROR, reason=f"{cause} {_AFTER_DAMAGE}")})
            self._exported[stem] = self._progress(stem)

        await asyncio.gather(*map(export, stems))


@contextmanager
def _outlasting_outages() -> Iterator[None]:
    try:
        yield
    except PrefectRateLimitError:
        pass  # The client has said so.
    except (S3Error, DatabaseUnavailableError, PrefectUnavailableError) as error:
        log.warning("%s Trying again.", error)
