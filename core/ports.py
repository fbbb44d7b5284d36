"""The outside world, as the rest of qedflow sees it. ``flows`` wires in the implementations."""

import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol, TypeVar

from qedflow.core.agent import Assignment, Delivery
from qedflow.core.chat import Exchange, Load, ReplicaInfo, Request, StreamProgress
from qedflow.core.config.settings import Endpoint
from qedflow.core.frozen import Frozen
from qedflow.core.gate.findings import Typeset
from qedflow.core.gate.sources import Lookup, Paper, PaperText, Reference
from qedflow.core.journal.database import Journal
from qedflow.core.journal.records import StepResult
from qedflow.core.lean.results import LeanFeedback, LeanVerdict
from qedflow.core.output.results import Entry
from qedflow.core.scheduling.budget import Spend
from qedflow.core.scheduling.slots import Claim, Grant
from qedflow.core.steering.instructions import Instruction

S = TypeVar("S", bound=StepResult)


class Transport(Protocol):
    """Makes single attempts. It never retries, and reports faults as outcomes, not exceptions."""

    async def send(
        self, endpoint: Endpoint, replica: str, request: Request, progress: StreamProgress
    ) -> Exchange: ...

    async def describe(self, endpoint: Endpoint, replica: str) -> ReplicaInfo: ...

    async def load(self, endpoint: Endpoint, replica: str) -> Load | None:
        """None if the replica does not say."""
        ...


class Compiler(Protocol):
    async def check(self, reply: str) -> Typeset:
        """Take the manuscript out of a reply, normalise it, compile it and report its faults."""
        ...

    async def render(self, tex: str) -> Typeset:
        """Compile exactly these bytes."""
        ...


class Job(Frozen):
    """How a model's code is to be run."""

    files: Mapping[str, bytes] = {}
    """All that its folder holds at the start, by relative path."""
    seconds: float | None = None
    """Of processor time. By default, ``tools.timeout``."""
    latest: float = math.inf
    """Seconds on the clock after which it is stopped, however little of the processor it has had."""
    long: bool = False
    """It waits its turn among the long jobs, so that it never holds up a short one."""


class Execution(Frozen):
    """What running a model's code gave."""

    output: str
    """Standard output and error together, cut to the limit."""
    fault: str = ""
    """Why it did not end normally, in words for the model: an exit code, or the limit that it met."""
    undecided: bool = False
    """The fault is this machine's, such as a limit or a missing library, and not an error in the code."""
    out_of_time: bool = False
    files: Mapping[str, bytes] | None = None
    """What its folder held at the end. None if it never started."""
    dropped: tuple[str, ...] = ()
    """The names in its folder that are not among those files."""


class Sandbox(Protocol):
    async def run(self, code: str, job: Job) -> Execution:
        """Run untrusted Python with no network, no secrets and none of the run's files."""
        ...


class Algebra(Protocol):
    @property
    def systems(self) -> Mapping[str, str]:
        """By name, one line that tells a model how to use each system that is here."""
        ...

    async def run(self, system: str, code: str, job: Job) -> Execution:
        """As ``Sandbox.run``. An error in the code always gives a fault."""
        ...


class Lean(Protocol):
    """Both run untrusted text in a sandbox, and report faults in their results, not as exceptions."""

    async def feedback(self, source: str) -> LeanFeedback: ...

    async def judge(self, statement: str, proof: str) -> LeanVerdict:
        """``statement`` is trusted, and has theorems that end in ``sorry``. ``proof`` is a whole file."""
        ...


class Agent(Protocol):
    async def run(self, assignment: Assignment) -> Delivery:
        """However this ends, none of the agent's processes is left."""
        ...


class Literature(Protocol):
    async def search(self, query: str) -> list[Paper]:
        """Raises ``LiteratureUnavailableError`` if no catalogue answers."""
        ...

    async def resolve(self, reference: Reference) -> Lookup: ...

    async def own_papers(self) -> list[Paper]:
        """What is in the user's folder, notes first. Raises ``LiteratureUnavailableError``."""
        ...

    async def read(self, paper_id: str) -> PaperText:
        """Raises ``LiteratureUnavailableError`` if there is no text to be had."""
        ...


class Inbox(Protocol):
    async def since(self, number: int) -> Sequence[Instruction]:
        """The run's instructions after that one, in order. An outage gives none."""
        ...


class Broker(Protocol):
    """Hands out slots and budget reservations to all of a run's calls."""

    def hold(self, claim: Claim) -> AbstractAsyncContextManager[Grant]:
        """Wait for a slot, and keep it until the block ends."""
        ...

    def record(self, problem: str, spent: Spend) -> None:
        """State a problem's total spending, before releasing the reservation that it replaces.

        An ``Account`` also states its claim on what is left.
        """
        ...


class Executor(Protocol):
    """Runs a step, and may show it. It never decides whether a step is finished."""

    async def run(
        self, name: str, key: str, after: Sequence[str], body: Callable[[], Awaitable[S]], *, replayed: bool
    ) -> S: ...


class Store(Protocol):
    """A problem's journal and exports, in the hands of their one owner."""

    journal: Journal

    def shipped(self, problem_id: str) -> Entry | None:
        """The problem's entry in the results, if its files are there and match it."""
        ...

    def ship(self, entry: Entry, tex: str, pdf: bytes | None) -> None: ...

    def describe(self, entry: Entry) -> None:
        """Change the entry of the answer that is already shipped."""
        ...

    def keep_draft(self, tex: str, findings: str) -> str:
        """Keep the best draft for the user, and say where."""
        ...

    def keep_formalisation(self, files: Mapping[str, str]) -> None:
        """These Lean files beside the answer, and no others."""

    def keep_partial(self, tex: str | None) -> str | None:
        """Keep a checked partial result that does not ship, and say where. None removes it."""
        ...
