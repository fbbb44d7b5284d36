"""What a simulation can be told: its speed, its error rates, how each problem goes, and faults."""

from enum import StrEnum
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from qedflow.core.frozen import Frozen

Rate = Annotated[float, Field(ge=0, le=1)]
Size = Annotated[int, Field(ge=0, le=2_000_000)]
Progress = Literal["advanced", "stalled", "regressed"]


class Strict(Frozen):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Fault(StrEnum):
    # An HTTP error.
    RATE_LIMITED = "rate_limited"
    SERVER_ERROR = "server_error"
    UNAUTHORIZED = "unauthorized"
    NOT_FOUND = "not_found"
    REJECTED = "rejected"
    CONTEXT_OVERFLOW = "context_overflow"
    # A broken stream.
    DOWN = "down"
    HANG = "hang"
    STALL = "stall"
    TRICKLE = "trickle"
    CUT = "cut"
    ERROR_FRAME = "error_frame"
    QUEUE_FULL = "queue_full"
    SERVER_INTERRUPTED = "server_interrupted"
    NO_FINISH_REASON = "no_finish_reason"
    # A reply that is of no use.
    LENGTH = "length"
    EMPTY = "empty"
    REPETITION = "repetition"
    LEAKED_MARKERS = "leaked_markers"
    FILTERED = "filtered"
    GARBAGE = "garbage"


class FaultRule(Strict):
    """``problem``, ``role`` and ``task`` are shell patterns."""

    kind: Fault
    problem: str = "*"
    role: str = "*"
    task: str = "*"
    rate: Rate = 1.0
    count: PositiveInt | None = None
    """How many times it applies. Unset is for ever, except that a timed outage happens once."""
    after: NonNegativeInt = 0
    """Matching requests to let through first."""
    seconds: NonNegativeFloat | None = None
    """The length of an outage, hang or stall (unset: no end), or the Retry-After of an HTTP error."""


class ProblemScript(Strict):
    """How a problem goes, round by round."""

    solved_in: PositiveInt | None = None
    """The first round with a sound proof. Unset is never."""
    out_of_scope_in: tuple[PositiveInt, ...] = ()
    compile_errors_in: tuple[PositiveInt, ...] = ()
    failed_fixes: NonNegativeInt = 0
    """Repairs of a compile error that do not compile either."""
    progress: tuple[Progress, ...] = ()
    """The reviewer's label for each round; the last one holds from there on."""
    admits_gaps: bool = False
    """A flawed draft has the status ``partial``."""
    partial: bool = False
    """Something sound can be written up as a partial result."""
    cites: Annotated[str, Field(pattern=r"^[0-9]{4}\.[0-9]{4,5}$")] | None = None
    """The arXiv id of an invented paper that its manuscripts rest on. Unset, nothing needs looking up."""
    lean_answer: str = "0"
    """What it fills in where a Lean problem asks for an answer."""


class Options(Strict):
    seed: int = 0
    latency: NonNegativeFloat = 1.0
    solve_rate: Rate = 0.6
    difficulty: bool = False
    """Each solvable problem has its own chance per attempt, in place of a round in which it is solved."""
    compile_error_rate: Rate = 0.1
    scope_failure_rate: Rate = 0.3
    miss_rate: Rate = 0.0
    """Of a real flaw of middling difficulty."""
    flaw_spread: NonNegativeFloat = 0.0
    """How much flaws differ: the standard deviation of the log-odds that one is missed."""
    planted_ease: NonNegativeFloat = 0.5
    """How much lower those log-odds are for a planted flaw. The value is a guess."""
    false_alarm_rate: Rate = 0.0
    adjudicator_error: Rate = 0.0
    blind_rate: Rate = 0.0
    """The share of flaws that the models matching ``blind_models`` never see."""
    blind_models: str = "*"
    editing_rate: Rate = 0.25
    partial_rate: Rate = 0.3
    draft_size: Size = 2_000
    review_size: Size = 400
    reasoning_size: Size = 600
    context_length: PositiveInt = 1_048_576
    slots: PositiveInt | None = None
    """Requests that the HTTP server answers at once; the rest queue. Unset is no limit."""
    api_key: str | None = None
    faults: tuple[FaultRule, ...] = ()
    fates: dict[str, ProblemScript] = {}
    """By problem id; ``*`` stands for every other problem."""
