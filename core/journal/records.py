"""The rows of a journal. ``docs/architecture.md`` describes the format."""

from enum import StrEnum
from typing import Any, ClassVar

from qedflow.core.chat import Outcome, Usage
from qedflow.core.frozen import Frozen
from qedflow.core.problems.problem import Problem
from qedflow.core.scheduling.budget import Limit, RequestRate, Spend

TEXT_KIND = "text"
_KIND_OWNERS = {TEXT_KIND: "the journal's texts"}


class Record(Frozen):
    row_kind: ClassVar[str]
    """Its name in journals: this class's alone, and never changed once released."""

    key: str = ""
    """Unique within the row's kind, or empty for an event that may repeat."""
    at: float = 0.0

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        name = f"{cls.__module__}.{cls.__qualname__}"
        if "row_kind" not in cls.__dict__:
            raise TypeError(f"{name} needs a row_kind of its own, or its rows would be read as another's.")
        if owner := _KIND_OWNERS.get(cls.row_kind):
            raise TypeError(f"{name} and {owner} both have the row_kind {cls.row_kind!r}. Change one.")
        _KIND_OWNERS[cls.row_kind] = name


class Opening(Record):
    """The first row: what this journal is the record of."""

    row_kind = "opening"

    key: str = "opening"
    problem: Problem
    strategy: str


class Phase(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    FINISHED = "finished"
    FAILED = "failed"


class Stop(StrEnum):
    """Why work on a problem ended."""

    ACCEPTED = "accepted"
    EXHAUSTED = "exhausted"
    """The strategy has nothing left to try."""
    DEADLINE = "deadline"
    SHARE = "share"
    """Its share of the clock ran out while other problems queued."""
    BUDGET = "budget"
    CANCELLED = "cancelled"
    INTERRUPTED = "interrupted"
    PAUSED = "paused"
    """By a person, or because its statement was replaced."""
    ERROR = "error"


class Status(Record):
    """Work on the problem started (no ``stop``) or ended."""

    row_kind = "status"

    stop: Stop | None = None
    reason: str = ""
    settings_digest: str = ""
    limits: tuple[Limit, ...] | None = None
    """At a start, the budget that the settings gave. Earlier releases recorded none."""
    lasting: bool = False
    """Another start would meet the same error."""

    @property
    def phase(self) -> Phase:
        if self.stop is None:
            return Phase.RUNNING
        if self.stop in (Stop.INTERRUPTED, Stop.PAUSED):
            return Phase.PENDING
        return Phase.FAILED if self.stop is Stop.ERROR else Phase.FINISHED


class AttemptStart(Record):
    """Written before a request is sent, so that an attempt cut short by a kill is still logged."""

    row_kind = "attempt-start"

    task: str
    number: int
    role: str
    model: str
    endpoint_name: str
    replica: str
    max_tokens: int
    prompt: tuple[str, ...]
    """The hashes of the request's messages."""
    rate: RequestRate = RequestRate()
    """For the charge, if the attempt is lost."""


class Attempt(Record):
    """One attempt at a call, ended. The call is finished once an attempt's outcome is ``ok``."""

    row_kind = "attempt"

    task: str
    number: int
    role: str
    model: str
    endpoint_name: str
    replica: str
    started_at: float
    first_token_at: float | None = None
    outcome: Outcome
    detail: str = ""
    usage: Usage = Usage()
    usd: float | None = None
    charge: Spend = Spend()
    """What budgets count: the usage, or an estimate where the endpoint reported none."""
    reply: str | None = None
    """The hash of the assistant's message, whole or not."""
    simulated: bool = False

    @property
    def estimated_usd(self) -> float | None:
        """What it is thought to have cost, if the endpoint did not report its usage."""
        return self.charge.usd if self.usd is None and self.charge.usd else None

    @property
    def tokens_per_second(self) -> float | None:
        """Output speed as a user feels it, queueing and prefill included."""
        seconds = self.at - self.started_at
        if self.usage.output_tokens is None or seconds <= 0:
            return None
        return self.usage.output_tokens / seconds


def attempt_key(task: str, number: int) -> str:
    return f"{task}@{number:04d}"


def step_of(task: str) -> str:
    """The key of the step that made a call. A step's further calls are ``<step>#<name>``."""
    return task.partition("#")[0]


class ToolResult(Record):
    """The answer to one of a model's tool calls."""

    row_kind = "tool-result"

    tool: str
    paper: str | None = None
    """The one that it read."""
    started_at: float
    message: str
    """Its hash."""
    files: str = ""
    """The hash of the listing of the files that its conversation then had."""
    stored: int = 0
    """How many bytes of files it added to the journal."""


class Decision(Record):
    """A choice that depended on time, load or chance, which a replay must make again."""

    row_kind = "decision"

    value: str


class StepResult(Record):
    """What a step returned. Kinds begin ``step``, and readers take an unknown one as this."""

    row_kind = "step"

    step: str = ""
    started_at: float = 0.0
    after: tuple[str, ...] = ()
    """The keys of the results that the step was given: its edges in the graph."""

    def headline(self) -> str:
        """The result in one line, for a person."""
        return "done"
