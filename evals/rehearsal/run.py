"""A whole run in virtual time: the real strategies, scheduler and gate against virtual nodes."""

import asyncio
import logging
import math
import random
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from qedflow.core.clock import Clock, Deadline
from qedflow.core.journal.database import Journal
from qedflow.core.journal.recorder import Recorder
from qedflow.core.journal.records import Opening, Record, Status
from qedflow.core.ports import S
from qedflow.core.problems.problem import Problem
from qedflow.core.scheduling.broker import SharedBroker
from qedflow.core.scheduling.budget import Account
from qedflow.evals.rehearsal.fakes import MemoryStore, NoPython, NoTex
from qedflow.evals.rehearsal.scenario import Scenario
from qedflow.evals.rehearsal.virtual_time import EPOCH, VirtualClock, run_in_virtual_time
from qedflow.flows.backends.in_process import InProcessBackend
from qedflow.flows.problem.screening import OPENING, screened_once
from qedflow.flows.problem.work import work_for_share
from qedflow.flows.run.queue import ProblemQueue
from qedflow.flows.run.stops import DEADLINE, EXTEND
from qedflow.flows.run.supervisor import supervise
from qedflow.prompts.library import Prompts
from qedflow.reports.data.view import ProblemView
from qedflow.serving.client.model_client import ModelClient
from qedflow.simulator.virtual.node import VirtualNode
from qedflow.simulator.virtual.transport import HOSTED_API, VirtualTransport
from qedflow.tasks.check.screening import screen_referees
from qedflow.tasks.desk import Desk


@dataclass
class RehearsedProblem:
    problem: Problem
    position: int
    recorder: Recorder
    accepted_at: float | None = None
    stopped: bool = False


@dataclass(frozen=True)
class _WatchingExecutor:
    after_step: Callable[[], None]

    async def run(
        self, name: str, key: str, after: Sequence[str], body: Callable[[], Awaitable[S]], *, replayed: bool
    ) -> S:
        result = await body()
        self.after_step()
        return result


class _RehearsalRecorder(Recorder):
    """A rehearsal cannot be resumed, so no reason for a stop says how."""

    def commit_now(self, records: Sequence[Record], texts: Iterable[str] = ()) -> None:
        super().commit_now([_without_advice(it) if isinstance(it, Status) else it for it in records], texts)


def _without_advice(status: Status) -> Status:
    return status.model_copy(update={"reason": status.reason.replace(f" {EXTEND}", "")})


class Rehearsal:
    """It takes the place of a ``Run``. Afterwards it holds the journals and the nodes' meters."""

    def __init__(self, problems: Sequence[Problem], scenario: Scenario) -> None:
        run = scenario.settings.run
        self.scenario = scenario
        self.deadline = Deadline.starting(EPOCH, run.deadline, run.reserve)
        self.ended_at = EPOCH
        self.clock: Clock = VirtualClock()
        self._settings = scenario.settings
        self._prompts = Prompts(run.prompts)
        self._broker = SharedBroker(None, self.clock)
        self.nodes = {url: VirtualNode(hardware) for url, hardware in scenario.nodes.items()}
        urls = [url for endpoint in self._settings.endpoints.values() for url in endpoint.base_url]
        servers = {url: self.nodes.get(url) or VirtualNode(HOSTED_API) for url in urls}
        self.transport = VirtualTransport(
            servers, scenario.model, scenario.replies, self._settings.timeouts, self.clock
        )
        self.screening = self._record(OPENING)
        self.problems = [
            RehearsedProblem(
                problem, n, self._record(Opening(problem=problem, strategy=run.strategy, at=EPOCH))
            )
            for n, problem in enumerate(problems)
        ]
        for rehearsed in self.problems:
            self._broker.record(rehearsed.recorder.account, Account(waiting=True))
        self._open = set(range(len(problems)))
        self._by_stem = {rehearsed.problem.stem: rehearsed for rehearsed in self.problems}
        views = {s: ProblemView(e.problem.id, s, Path(), e.recorder.state) for s, e in self._by_stem.items()}
        self.queue = ProblemQueue(views, views, run, self.deadline)
        self.interrupted = asyncio.Event()
        self.background: list[asyncio.Task[None]] = []
        self._screenings = screened_once(
            self._settings, self.clock, lambda: screen_referees(self._client(self.screening, 0))
        )

    @property
    def recorders(self) -> list[Recorder]:
        return [self.screening, *(rehearsed.recorder for rehearsed in self.problems)]

    def close(self) -> None:
        for recorder in self.recorders:
            recorder.journal.close()

    async def play(self) -> None:
        loop, nodes = asyncio.get_running_loop(), list(self.nodes.values())
        for outage in self.scenario.outages:
            loop.call_later(outage.after, nodes[outage.node - 1].go_down)
            if outage.lasts is not None:
                loop.call_later(outage.after + outage.lasts, nodes[outage.node - 1].come_back)
        await supervise(self, InProcessBackend(self._work))
        for rehearsed in self.problems:
            if rehearsed.recorder.state.status is None:
                rehearsed.recorder.commit_now([DEADLINE.model_copy(update={"at": self.clock.now()})])
            rehearsed.stopped = True
            self._watch(rehearsed)
        self.ended_at = self.clock.now()
        self._broker.close()  # It needs the virtual clock.

    def _client(self, recorder: Recorder, position: int) -> ModelClient:
        return ModelClient(self._settings, position, self.transport, self._broker, recorder, self.clock)

    async def _work(self, stem: str, share: float | None) -> None:
        rehearsed = self._by_stem[stem]
        desk = Desk.create(
            self._client(rehearsed.recorder, rehearsed.position),
            MemoryStore(rehearsed.recorder.journal),
            NoTex(),
            simulated=True,
            executor=_WatchingExecutor(lambda: self._watch(rehearsed)),
            sandbox=NoPython(self.clock),
            screenings=self._screenings,
        )
        desk = replace(desk, prompts=self._prompts)
        status = await work_for_share(desk, self.deadline, share or math.inf, len(self.problems))
        rehearsed.stopped = not self.queue.starts_again(status)
        self._watch(rehearsed)

    def _watch(self, rehearsed: RehearsedProblem) -> None:
        """The nodes are measured while any problem has neither an accepted answer nor stopped."""
        accepted, was_open = rehearsed.recorder.state.accepted is not None, bool(self._open)
        rehearsed.accepted_at = (rehearsed.accepted_at or self.clock.now()) if accepted else None
        if accepted or rehearsed.stopped:
            self._open.discard(rehearsed.position)
        else:
            self._open.add(rehearsed.position)
        if bool(self._open) != was_open:
            for node in self.nodes.values():
                node.measure(not was_open)

    def _record(self, opening: Opening) -> Recorder:
        return _RehearsalRecorder(Journal.in_memory(opening), self.clock)


@contextmanager
def rehearse(problems: Sequence[Problem], scenario: Scenario) -> Iterator[Rehearsal]:
    """The same problems and scenario give the same rehearsal."""

    async def play() -> Rehearsal:
        rehearsal = Rehearsal(problems, scenario)
        await rehearsal.play()
        return rehearsal

    log = logging.getLogger("qedflow")
    before, level = random.getstate(), log.level
    log.setLevel(logging.ERROR)  # Each failed attempt is a warning. The figures count them.
    random.seed(scenario.model.seed)  # The client's retries wait for a random time.
    try:
        rehearsal = run_in_virtual_time(play())
    finally:
        random.setstate(before)
        log.setLevel(level)
    with closing(rehearsal):
        yield rehearsal
