"""What is asked of a model, and how long its reply may be."""

from collections.abc import Callable
from dataclasses import dataclass

from qedflow.core.chat import Exchange, Message, OnText, Request
from qedflow.core.errors import ContextOverflowError
from qedflow.core.records import Attempt
from qedflow.core.slots import SMALLEST_USEFUL_REPLY, Priority


@dataclass(frozen=True)
class Call:
    request: Request
    endpoint: str
    priority: Priority
    validate: Callable[[Message], object]
    """Raises ``UnparseableError`` for a reply that is whole but of no use."""
    cached_on: str | None = None
    """The replica that holds this conversation's earlier turns."""
    prompt_tokens: int | None = None
    """The prompt's length, where earlier usage tells it better than an estimate."""
    shares: str | None = None
    """A name for a long prefix that other calls have too."""
    on_text: OnText | None = None
    """Hears the reply as it streams."""
    stands: Callable[[Attempt], bool] = lambda _: False
    """Whether a failed attempt goes to the caller as it is, in place of another try."""

    @property
    def continues(self) -> bool:
        """It carries earlier turns, so a fresh context would be shorter."""
        return any(message.role == "assistant" for message in self.request.messages)


def room_for(call: Call, limit: int | None, factor: int, ceiling: int | None) -> int:
    """The cap for the next attempt: doubled after a cut-off reply, and inside the context."""
    request = call.request
    wanted = request.max_tokens * factor
    prompt = call.prompt_tokens or request.estimated_tokens
    room = min(wanted, wanted if ceiling is None else ceiling, limit - prompt if limit else wanted)
    needed = min(request.max_tokens, SMALLEST_USEFUL_REPLY)
    if call.continues:
        # A fresh context would have more room, so don't settle for a sliver.
        needed = max(needed, least_room(request.max_tokens, limit))
    elif room < needed and ceiling is None:
        return needed  # The estimate errs high. Let the server count.
    if room < needed:
        raise ContextOverflowError(f"a prompt of about {prompt:,} tokens leaves no room for a reply")
    return room


def least_room(max_tokens: int, context_limit: int | None) -> int:
    """For the reply. A conversation that leaves less counts as too long."""
    return min(max_tokens, context_limit or max_tokens) // 4


def after_overflow(exchange: Exchange, tried: int) -> int:
    """A cap that may fit, from the server's own counts if it named them. It always shrinks."""
    if exchange.context_limit and exchange.prompt_tokens:
        room = exchange.context_limit - exchange.prompt_tokens - 16
        if room < tried:
            return room
    return min(tried, exchange.context_limit or tried) // 2
