"""Requests to a model and what comes back, independent of the wire protocol."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

from pydantic import Field, JsonValue

from qedflow.core.frozen import Frozen

CHARACTERS_PER_TOKEN = 3
"""For estimates only. LaTeX is denser than prose, and too high a count is the safe error."""
_TOKENS_PER_IMAGE = 3000


class ToolCall(Frozen):
    id: str
    name: str
    arguments: str
    """Exactly as generated: serialising them again would change the prompt and lose the cache."""
    extra_fields: dict[str, JsonValue] | None = Field(default=None, repr=False)
    """What else the server put on the call, such as a thought signature. It goes back unchanged."""


class ToolSpec(Frozen):
    name: str
    description: str
    parameters: dict[str, JsonValue]
    strict: bool | None = None


class NamedTool(Frozen):
    name: str


class Image(Frozen):
    media_type: str
    sha256: str
    """The hash of ``data``, which a journal stores once, apart from the messages that show it."""
    data: str = Field(default="", exclude=True, repr=False)
    """In base64."""

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class Message(Frozen):
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    reasoning: str = ""
    reasoning_field: str = "reasoning_content"
    """The wire field that the reasoning arrived in, which is the one it goes back in."""
    reasoning_items: tuple[dict[str, JsonValue], ...] = ()
    """Signed or encrypted reasoning that a hosted API wants back unchanged."""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    extra_fields: dict[str, JsonValue] | None = Field(default=None, repr=False)
    """What else the server put on the message, or gave in a shape of its own. It goes back unchanged."""
    images: tuple[Image, ...] = ()
    """A user's. They are sent ahead of the text."""

    @property
    def estimated_tokens(self) -> int:
        arguments = sum(len(call.arguments) for call in self.tool_calls)
        text = (len(self.content) + len(self.reasoning) + arguments) // CHARACTERS_PER_TOKEN
        return text + _TOKENS_PER_IMAGE * len(self.images) + 8


class Request(Frozen):
    problem: str
    task: str
    """The call's key in the journal: the same on a retry or a resume."""
    role: str
    messages: tuple[Message, ...]
    max_tokens: int
    temperature: float | None = None
    top_p: float | None = None
    reasoning_effort: str | None = None
    tools: tuple[ToolSpec, ...] = ()
    tool_choice: Literal["none", "required"] | NamedTool | None = None
    parallel_tool_calls: bool | None = None
    reply_format: dict[str, JsonValue] | None = None
    """JSON, or JSON of a schema, worded as the Responses protocol's ``text.format``."""

    @property
    def estimated_tokens(self) -> int:
        return sum(message.estimated_tokens for message in self.messages)


class Usage(Frozen):
    """Token counts as the endpoint reported them. Unknown is None, never 0."""

    input_tokens: int | None = None
    """Includes the tokens read from the cache and those written to it."""
    cached_tokens: int | None = None
    output_tokens: int | None = None
    """Includes the reasoning tokens."""
    reasoning_tokens: int | None = None
    cache_write_tokens: int | None = None
    hour_cache_write_tokens: int | None = Field(default=None, exclude=True)
    """Those of them that are kept for an hour, at a higher price. Only the price is stored."""
    billed_usd: float | None = Field(default=None, exclude=True)
    """Where the provider names the price itself."""


class Outcome(StrEnum):
    """How one attempt at a call ended."""

    OK = "ok"
    # The model answered, but the reply is not whole.
    LENGTH = "length"
    EMPTY = "empty"
    REPETITION = "repetition"
    LEAKED_MARKERS = "leaked_markers"
    FILTERED = "filtered"
    UNPARSEABLE = "unparseable"
    TOTAL_TIMEOUT = "total_timeout"
    # The endpoint is down, busy or broke off.
    UNREACHABLE = "unreachable"
    FIRST_TOKEN_TIMEOUT = "first_token_timeout"
    IDLE_TIMEOUT = "idle_timeout"
    RATE_LIMITED = "rate_limited"
    SERVER_ERROR = "server_error"
    SERVER_INTERRUPTED = "server_interrupted"
    NO_FINISH_REASON = "no_finish_reason"
    # The endpoint refused the request, and would again.
    CONTEXT_OVERFLOW = "context_overflow"
    CAP_TOO_HIGH = "cap_too_high"
    """The model, or the account's balance, allows no reply as long as ``max_tokens``."""
    PROMPT_TRUNCATED = "prompt_truncated"
    """The server answered, but its usage shows that the model was given only part of the request."""
    NO_CREDIT = "no_credit"
    UNAUTHORIZED = "unauthorized"
    NOT_FOUND = "not_found"
    REJECTED = "rejected"
    # Our side ended it.
    CANCELLED = "cancelled"
    LOST = "lost"
    """The process was killed while the attempt was in flight."""


class Exchange(Frozen):
    """One attempt, as the transport saw it."""

    outcome: Outcome
    message: Message | None = None
    """The reply when the outcome is ``ok``; otherwise whatever text arrived, for the record."""
    usage: Usage = Usage()
    detail: str = ""
    """The cause in plain words, free of secrets."""
    retry_after: float | None = None
    context_limit: int | None = None
    """On overflow, the context length that the server named."""
    prompt_tokens: int | None = None
    """On overflow, the prompt length that the server counted. Never a mere lower bound."""
    output_limit: int | None = None
    """On ``cap_too_high``, the longest reply that the server named."""
    limit_is_temporary: bool = False
    """``output_limit`` comes from the account's balance or allowance, so it holds for this call only."""


Channel = Literal["reasoning", "content"]
OnText = Callable[[Channel, str], None]


@dataclass
class StreamProgress:
    """Updated by the transport while a reply streams, so that it survives a cancellation."""

    first_token_at: float | None = None
    characters: int = 0
    simulated: bool = False
    """The endpoint declared that its replies are simulated."""
    on_first_token: Callable[[], None] = lambda: None
    on_text: OnText | None = None

    def first_token(self, at: float) -> None:
        """The server has taken the request up, and its prompt is in the cache."""
        self.first_token_at = at
        self.on_first_token()


class Load(Frozen):
    """How hard a replica is pressed, by its own account."""

    running: int = 0
    queued: int = 0
    kv_usage: float = 0.0
    """The share of its cache pool that running requests hold."""


class ReplicaInfo(Frozen):
    """What a replica says about itself, without being asked to generate anything."""

    outcome: Outcome
    detail: str = ""
    models: tuple[str, ...] = ()
    context_limit: int | None = None
    slots: int | None = None
    """The request cap in force, where the server tells."""
    kv_tokens: int | None = None
    states: int | None = None
    """SGLang's pools, of tokens and of a hybrid model's recurrent states."""
    sglang: bool = False
    simulated: bool = False


SIMULATOR_NAME = "qedflow-simulator"
"""A simulated endpoint gives this as ``owned_by`` in its model list and as ``system_fingerprint``."""
