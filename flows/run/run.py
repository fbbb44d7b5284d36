"""A run: a folder of journals in the hands of one command."""

import asyncio
import itertools
import json
import logging
import os
import time
from collections.abc import AsyncIterator, Coroutine, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, closing, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, Self

from qedflow.core.clock import Clock, SystemClock
from qedflow.core.config.settings import Settings
from qedflow.core.errors import ConfigError, DiskFullError, InputError
from qedflow.core.gate.screening import SCREENING
from qedflow.core.journal.database import Journal
from qedflow.core.journal.recorder import Recorder
from qedflow.core.journal.records import Attempt, Opening, Status, Stop
from qedflow.core.output.files import make_folder, writing_to
from qedflow.core.output.folder import OutputFolder
from qedflow.core.output.manifest import ASKED_VARIABLE, Manifest
from qedflow.core.output.store import owning
from qedflow.core.ports import Executor, Store
from qedflow.core.problems.problem import Problem
from qedflow.core.scheduling.broker import SharedBroker
from qedflow.core.scheduling.budget import total_spend
from qedflow.core.scheduling.overlapping import open_broker
from qedflow.core.steering.inbox import FolderInbox
from qedflow.flows.backends.children import on_stop_signals
from qedflow.flows.prefect.host import PARENT_VARIABLE
from qedflow.flows.problem.formalising import is_worth_a_spare_place
from qedflow.flows.problem.lean import require_statements
from qedflow.flows.problem.wiring import DeskFactory, real_desks
from qedflow.flows.run.closing import close_problems, keep_disk_reserve, release_disk_reserve
from qedflow.flows.run.context import describe, gather_context, give_context
from qedflow.flows.run.drawing import ReportPages
from qedflow.flows.run.notices import announce, steered_budget_notices, with_gate_notices
from qedflow.flows.run.opening import ClaimedFolder, start_journals
from qedflow.flows.run.probing import probe_endpoints, refuse_mixing
from qedflow.flows.run.queue import ProblemQueue
from qedflow.flows.run.stops import DEADLINE
from qedflow.flows.steering.following import RunSteering, has_more_to_do
from qedflow.flows.strategies.registry import find_strategy, require_strategy
from qedflow.prompts.library import Prompts
from qedflow.reports.data.tokens import token_row
from qedflow.reports.data.view import ProblemView, RunView
from qedflow.reports.files import ReportFiles
from qedflow.serving.client.live_settings import LiveSettings
from qedflow.serving.client.preflight import Probe, fatal_fault
from qedflow.serving.transport.http import HttpTransport
from qedflow.tasks.desk import Desk, PlainExecutor
from qedflow.tasks.export import Exporter
from qedflow.tools.context_files import RunContext
from qedflow.tools.latex.compiler import require_tex
from qedflow.tools.lean.judge import SandboxedLean

if TYPE_CHECKING:
    from qedflow.flows.run.mirroring import Mirroring

log = logging.getLogger(__name__)

_LAST_PAGES_SECONDS = 2


class Watcher(Protocol):
    """Whoever shows the run to a person."""

    def ui_starting(self) -> None: ...

    def ui_ready(self, folder: OutputFolder, url: str) -> None: ...

    def update(self, view: RunView) -> None: ...


class _NoExport(Exporter):
    async def publish_if_possible(self) -> None:
        """Someone else's manuscript is no answer of ours to ship."""


class Run(AsyncExitStack):
    """``open`` gives one to supervise, and ``open_for_review`` one whose journals the caller works on."""

    # Only ``open`` sets these.
    view: RunView
    queue: ProblemQueue
    steering: RunSteering
    reports: ReportFiles
    pages: ReportPages
    drawing: "asyncio.Task[None]"
    watcher: Watcher
    asked_at: float
    """When a person last asked for the run. A later Cancel holds."""

    transport_type: type[HttpTransport] = HttpTransport
    transport: HttpTransport
    """The desks' own, once there is a desk."""

    def __init__(self, folder: OutputFolder, settings: Settings, live: LiveSettings | None = None) -> None:
        super().__init__()
        self.folder, self.settings, self._live = folder, settings, live
        self.clock: Clock = SystemClock()
        self.executor: Executor = PlainExecutor()
        self.background: list[asyncio.Task[None]] = []
        self.interrupted = asyncio.Event()
        self.context = RunContext()
        self.queued_too_late: set[str] = set()
        """Given work while the run was closing. Nothing will resume it for them, so it is still over."""
        self.signal: int | None = None
        """The one that ended it early."""
        self.signalled_at: float | None = None
        """On the monotonic clock."""
        self._tools: tuple[SharedBroker, DeskFactory] | None = None
        self._probing: asyncio.Task[list[Probe]] | None = None
        self._positions = itertools.count()

    @classmethod
    @asynccontextmanager
    async def open(
        cls, claimed: ClaimedFolder, watcher: Watcher, mirroring: "Mirroring | None" = None
    ) -> AsyncIterator[Self]:
        """Try what the work needs, start the journals, and queue the problems that are not finished."""
        spec = claimed.spec
        async with cls(spec.folder, spec.settings) as run:
            run.context = await gather_context(spec.settings, spec.context, claimed.problems, spec.folder)
            manifest = await run._check(claimed)
            for line in describe(run.context):
                log.warning("%s", line)
            # On a pool, a journal that is there already may have a worker, so it waits for its lease.
            ours = [
                p
                for p in claimed.problems
                if not (spec.pool_address and spec.folder.journal(p.stem).exists())
            ]
            await asyncio.to_thread(start_journals, spec, claimed.problems, manifest, run.clock.now())
            await asyncio.to_thread(give_context, run.context, spec.folder, ours, run.clock.now())
            if mirroring is not None:
                mirroring.start()
            on_stop_signals(run._interrupt)
            run.view = view = RunView(spec.folder)
            run.watcher, run.reports = watcher, ReportFiles(view, run.clock)
            run.asked_at = float(os.environ.get(ASKED_VARIABLE, run.clock.now()))
            asked = [view.problems[problem.stem] for problem in claimed.problems]
            left = [problem for problem in asked if not _is_concluded(problem, view.settings)]
            stems = [p.stem for p in left] if spec.pool_address else await run._bring_up_to_date(asked, left)
            run.queue = ProblemQueue(view.problems, stems, view.settings.run, manifest.deadline)
            run.queue.wants_spare_place = partial(is_worth_a_spare_place, settings=view.settings)
            pooled = spec.pool_address is not None
            run.steering = RunSteering(view, run.queue, run.clock, [p.stem for p in asked], pooled=pooled)
            run.in_background(run._keep_reporting())
            run.pages = ReportPages(view)
            run.drawing = run.in_background(run._keep_drawing())
            yield run
            if not pooled and run.steering.has_news():  # Given while the run was being closed.
                before = set(run.queue.unfinished)
                await run.steering.follow()
                run.queued_too_late = set(run.queue.unfinished) - before
                run.write_last_reports()
                log.warning("An instruction came as the run ended. qedflow resume goes on from it.")

    @classmethod
    @asynccontextmanager
    async def open_for_review(
        cls,
        folder: OutputFolder,
        settings: Settings,
        executor: Executor | None = None,
        live: LiveSettings | None = None,
    ) -> AsyncIterator[Self]:
        """For ``review``, ``grade``, ``calibrate`` and ``bridge``. It ends by writing the token log."""
        with writing_to(folder.root):
            folder.refuse_foreign_state()
            make_folder(folder.state)
        if folder.manifest.exists():
            raise InputError(f"{folder.root} is a run's output folder. Choose another --out.")
        Prompts(settings.run.prompts)
        async with cls(folder, settings, live) as run:
            run.executor = executor or run.executor
            run.enter_context(folder.run_lock())
            run.callback(run.write_token_log)
            yield run

    @asynccontextmanager
    async def problem(self, problem: Problem) -> AsyncIterator[Desk]:
        """Own a problem's journal, which is made if it is new, for steps that ship no answer."""
        path = self.folder.journal(problem.stem)
        if not path.exists():
            with self.folder.problem_lock(problem.stem):  # Processes that score rollouts share a folder.
                if not path.exists():
                    Journal.create(path, Opening(problem=problem, strategy="review", at=self.clock.now()))
        with owning(self.folder, problem.stem) as store:
            store.journal.verify()
            recorder = Recorder(store.journal, self.clock)
            opening = recorder.state.opening
            if opening is None or opening.problem.latex.split() != problem.latex.split():
                raise InputError(
                    f"The statement of {problem.id!r} has changed since its review in {self.folder.root} "
                    "began. Undo the change, or choose another --out."
                )
            desk = await self.desk(store, recorder, next(self._positions))
            yield replace(
                desk,
                exporter=_NoExport(problem, recorder.state, store, desk.compiler, desk.settings.run, False),
            )

    async def desk(self, store: Store, recorder: Recorder, position: int, simulated: bool = False) -> Desk:
        """For a journal that the caller owns. Desks share the transport, broker, literature and screening."""
        if self._tools is None:
            folder, settings, clock = self.folder, self.settings, self.clock
            broker = self.enter_context(closing(open_broker(folder.broker, clock)))
            self.transport = transport = self.transport_type(settings.timeouts, clock)
            await self.enter_async_context(aclosing(transport))
            desks = real_desks(folder, settings, clock, broker, transport, self._live, simulated=simulated)
            self._tools = broker, await self.enter_async_context(desks)
        broker, make_desk = self._tools
        broker.enrol(recorder.account, recorder.state.spend)
        return replace(make_desk(store, recorder, position), executor=self.executor)

    def retire(self, desk: Desk, attempts: Iterable[Attempt]) -> None:
        """For problems without number: the broker forgets this one, but counts these against the budget."""
        assert self._tools is not None
        self._tools[0].retire(desk.recorder.account, total_spend([attempt.charge for attempt in attempts]))

    async def require_endpoints(self) -> None:
        """A call would wait out a mistyped address as an outage."""
        self._probing = self._probing or asyncio.create_task(self._probe(self.folder.root))
        if fault := fatal_fault(await asyncio.shield(self._probing)):
            raise ConfigError(fault)

    def attempts(self) -> Iterator[tuple[str, Attempt]]:
        """With each one's problem, a journal at a time and the screening first."""
        others = (*self.folder.state.glob("journals/*.db"), *self.folder.set_aside.glob("*/*.db"))
        for path in (self.folder.screening, *sorted(others)):
            view = ProblemView(SCREENING, path.stem, path)
            view.refresh()
            if view.state.opening is not None:
                yield from ((view.state.opening.problem.id, attempt) for attempt in view.attempts)

    def screening_attempts(self) -> list[Attempt]:
        view = ProblemView(SCREENING, SCREENING, self.folder.screening)
        view.refresh()
        return sorted(view.attempts, key=lambda attempt: attempt.at)

    def write_token_log(self) -> None:
        attempts = sorted(self.attempts(), key=lambda pair: pair[1].at)
        if rows := [json.dumps(token_row(problem, attempt)) + "\n" for problem, attempt in attempts]:
            with suppress(DiskFullError):  # The journals have it all, and the next start writes it.
                self.folder.files.write(self.folder.token_log, "".join(rows).encode())

    def in_background(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        self.background.append(task := asyncio.create_task(work))
        return task

    def note(self, *notes: str) -> None:
        """For readers of the results. One that a full disk refuses is saved with the next, or at the end."""
        all_notes = tuple(dict.fromkeys((*self.view.manifest.notes, *notes)))
        self.view.manifest = self.view.manifest.model_copy(update={"notes": all_notes})
        if all_notes:
            with suppress(DiskFullError):
                self.folder.write_manifest(self.view.manifest)

    async def draw_last_pages(self) -> None:
        """What is not drawn in this time shows as source, until ``qedflow report`` is run."""
        self.drawing.cancel()
        left = self.view.manifest.deadline.ends_at - self.clock.now()
        if not self.view.simulated and left > 10 * _LAST_PAGES_SECONDS:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LAST_PAGES_SECONDS):
                    self.view.refresh()
                    await self.pages.draw()

    def write_last_reports(self) -> None:
        self.note()
        self.reports.write_all(running=False)
        self.watcher.update(self.view)

    async def _check(self, claimed: ClaimedFolder) -> Manifest:
        """A run that will only export needs no endpoint, which may be long gone."""
        spec, manifest, settings = claimed.spec, claimed.manifest, self.settings
        here, left = not spec.pool_address, manifest.deadline.work_ends_at - self.clock.now()
        find_strategy(settings.run.strategy)
        Prompts(settings.run.prompts)
        if PARENT_VARIABLE in os.environ:
            manifest = manifest.model_copy(update={"served_supervisor": os.getpid()})
        has_work = (left > 0 or not self.folder.manifest.exists()) and any(
            problem.id in spec.restart or not self._was_concluded(problem) for problem in claimed.problems
        )
        in_latex = any(not problem.in_lean for problem in claimed.problems)
        if in_latex and (has_work or not here):
            require_tex()
        if has_work and here:
            require_strategy(settings)
            await self._require_lean(claimed)
        probes: list[Probe] = []
        if has_work or manifest.simulated:
            with suppress(TimeoutError):  # A pool's endpoints may answer only its workers.
                async with asyncio.timeout(left if has_work and here else 5):
                    probes = await self._probe(spec.pool_address or self.folder.root, manifest.simulated)
        if any(probe.fault is None for probe in probes):
            manifest = manifest.model_copy(update={"simulated": any(p.info.simulated for p in probes)})
        if has_work and here:
            announce(probes, settings, len(claimed.problems))
            for notice in steered_budget_notices(FolderInbox(self.folder).read()):
                log.warning("%s", notice)
            keep_disk_reserve(self.folder, required=not settings.run.contest)
            self.callback(release_disk_reserve, self.folder)
        return with_gate_notices(manifest, settings) if has_work and in_latex else manifest

    async def _require_lean(self, claimed: ClaimedFolder) -> None:
        """In a contest nobody is there to mend it, so each problem that it concerns fails alone."""
        restart = claimed.spec.restart
        left = [p for p in claimed.problems if p.in_lean and (p.id in restart or not self._was_concluded(p))]
        if not left:
            return
        try:
            lean = SandboxedLean(self.settings.lean, self.folder.state)
        except ConfigError as error:
            if not self.settings.run.contest:
                raise ConfigError(f"{left[0].id!r} is a Lean problem. {error}") from error
            log.warning("The Lean problems will fail. %s", error)
        else:
            new = [p for p in left if p.id in restart or not self.folder.journal(p.stem).exists()]
            await require_statements(lean, [] if self.settings.run.contest else new)

    def _was_concluded(self, problem: Problem) -> bool:
        seen = ProblemView(problem.id, problem.stem, self.folder.journal(problem.stem))
        seen.refresh()
        return _is_concluded(seen, self.settings)

    async def _probe(self, place: object, label: bool | None = None) -> list[Probe]:
        probes = await probe_endpoints(self.settings)
        refuse_mixing(place, (attempt for _, attempt in self.attempts()), probes, label)
        return probes

    async def _bring_up_to_date(self, asked: Sequence[ProblemView], left: Sequence[ProblemView]) -> list[str]:
        """Export what earlier starts put in the journals, and return the problems that need a process."""
        view, stems, wanted = self.view, [p.stem for p in left], {p.stem for p in asked}
        seconds = view.manifest.deadline.work_ends_at - self.clock.now()
        idle = [p for p in view.problems.values() if not p.live and (p.stem in wanted or p.damage)]
        cause = None if seconds > 0 else DEADLINE
        close = partial(close_problems, view, idle, self.clock, cause=cause, stopped=stems)
        exporting = asyncio.create_task(close(patience=None if cause else min(seconds, 60)))
        signalled = asyncio.create_task(self.interrupted.wait())
        await asyncio.wait([exporting, signalled], return_when=asyncio.FIRST_COMPLETED)
        signalled.cancel()
        if exporting.cancel():
            await asyncio.wait([exporting])
            await close(patience=1.5)
        else:
            exporting.result()
        if cause:
            if stems:
                log.warning("Unfinished: %s. %s", ", ".join(stems[:20]), DEADLINE.reason)
            return []
        last = {p.stem: p.state.status or Status() for p in left if p.damage is None}
        if kept := [s for s in last if last[s].stop is Stop.CANCELLED and last[s].at > self.asked_at]:
            log.warning(
                "Cancelled, and not started again: %s. Retry or qedflow resume does that.", ", ".join(kept)
            )
        return [stem for stem in last if stem not in kept]

    def _interrupt(self, number: int) -> None:
        if self.signal is None:
            self.signal, self.signalled_at = number, time.monotonic()
        self.interrupted.set()

    async def _keep_drawing(self) -> None:
        while not self.view.simulated:
            await self.clock.sleep(20)
            await self.pages.draw(finished_only=True)

    async def _keep_reporting(self) -> None:
        while True:
            try:
                self.view.refresh()
                self.reports.keep_fresh()
                self.watcher.update(self.view)
            except OSError as error:
                log.info("Could not refresh the reports: %s", error)
            await self.clock.sleep(0.5)


def _is_concluded(problem: ProblemView, settings: Settings) -> bool:
    status = problem.state.status or Status()
    exhausted = status.stop is Stop.EXHAUSTED and status.settings_digest == settings.digest
    more = has_more_to_do(problem.state) or problem.state.asked_to_formalise
    return (exhausted or status.stop is Stop.ACCEPTED) and not more
