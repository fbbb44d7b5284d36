"""One problem in this process: the real strategy, client and journal, over HTTP to a simulator."""

import asyncio
from contextlib import aclosing, asynccontextmanager, closing

from qedflow.core.clock import SystemClock
from qedflow.core.config.loading import load_settings
from qedflow.core.gate.findings import Typeset
from qedflow.core.journal.database import Journal
from qedflow.core.journal.recorder import Recorder
from qedflow.core.journal.records import Opening
from qedflow.core.output.folder import OutputFolder
from qedflow.core.output.store import owning
from qedflow.core.problems.problem import Problem
from qedflow.core.scheduling.broker import SharedBroker
from qedflow.flows.problem.work import Cutoff, work_on
from qedflow.serving.client.model_client import ModelClient
from qedflow.serving.transport.http import HttpTransport
from qedflow.tasks.desk import Desk
from qedflow.tools.latex.compiler import PdfLatex

STATEMENT = r"Show that $\sqrt{2} \notin \Q$. end{Ques}"


class NoTex:
    """For the quick tests that are not about typesetting."""

    async def check(self, reply):
        return await self.render(reply.partition("<manuscript>")[2].partition("</manuscript>")[0].strip())

    async def render(self, tex):
        return Typeset(tex=tex, compiles=True, pages=1, pdf=b"%PDF-")


class Listening:
    """A transport that remembers what it was asked to send."""

    def __init__(self, transport, requests):
        self._transport, self._requests = transport, requests
        self.describe, self.load = transport.describe, transport.load

    async def send(self, endpoint, replica, request, progress):
        self._requests.append(request)
        return await self._transport.send(endpoint, replica, request, progress)


class Workbench:
    def __init__(
        self, root, environment, *, tex=False, position=0, statement=STATEMENT, language="latex", **settings
    ):
        self.folder = OutputFolder(root / "out")
        self.environment = environment
        self.overrides = {
            "run": {"strategy": "rlcr"},
            "retries": {"first_wait": "0.01s", "longest_wait": "0.02s"},
        }
        self.configure(**settings)
        self.requests = []
        self.transport = None
        self.ports = {}
        self._tex, self._position = tex, position
        problem = Problem(id="p", latex=statement, stem="p", language=language)
        Journal.create(
            self.folder.journal("p"), Opening(problem=problem, strategy=self.settings.run.strategy)
        )

    def configure(self, **sections):
        for name, values in sections.items():
            self.overrides[name] = (
                self.overrides.get(name, {}) | values if isinstance(values, dict) else values
            )
        self.settings = load_settings(None, self.environment, self.overrides)

    @asynccontextmanager
    async def desk(self):
        clock = SystemClock()
        with owning(self.folder, "p") as store, closing(SharedBroker(None, clock)) as broker:
            async with aclosing(HttpTransport(self.settings.timeouts, clock)) as transport:
                compiler = PdfLatex(self.settings.latex) if self._tex else NoTex()
                listening = Listening(self.transport or transport, self.requests)
                recorder = Recorder(store.journal, clock)
                broker.enrol("p", recorder.state.spend)
                self.state = recorder.state
                client = ModelClient(self.settings, self._position, listening, broker, recorder, clock)
                yield Desk.create(client, store, compiler, simulated=False, **self.ports)

    async def work(self, seconds=60, halt=None):
        async with self.desk() as desk:
            halting = asyncio.ensure_future(halt) if halt else None
            return await work_on(desk, Cutoff(desk.clock.now() + seconds), halting)

    @property
    def entry(self):
        return self.folder.read_results().entry("p")

    @property
    def answer(self):
        return (self.folder.root / self.entry.file).read_text()

    @property
    def steps(self):
        return [step.key for step in self.state.steps]

    def outcomes(self, task):
        return [attempt.outcome.value for attempt in self.state.attempts if attempt.task == task]

    def request(self, task):
        return next(request for request in reversed(self.requests) if request.task == task)
