"""A call: as many attempts as it takes, each one journaled, until a reply is whole."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from qedflow.core.budget import Spend
from qedflow.core.chat import (
    CHARACTERS_PER_TOKEN,
    Exchange,
    Message,
    OnText,
    Outcome,
    Request,
    StreamProgress,
    Usage,
)
from qedflow.core.clock import Clock
from qedflow.core.durations import format_duration
from qedflow.core.errors import (
    BudgetSpentError,
    CallFailedError,
    ContextOverflowError,
    DiskFullError,
    NoUsableReplyError,
    OutOfTimeError,
    UnparseableError,
)
from qedflow.core.frozen import sha256
from qedflow.core.journal import message_text
from qedflow.core.pace import Pace
from qedflow.core.ports import Broker, Transport
from qedflow.core.recorder import Recorder
from qedflow.core.records import Attempt, AttemptStart, attempt_key
from qedflow.core.settings import Settings
from qedflow.core.slots import SMALLEST_USEFUL_REPLY, Claim, Priority, on_uptake
from qedflow.serving.pool import LONGEST_BACK_OFF, ReplicaPool
from qedflow.serving.prefixes import Prefixes, Turn

log = logging.getLogger(__name__)

UNUSABLE = {Outcome.LENGTH, Outcome.FILTERED, Outcome.UNPARSEABLE, Outcome.TOTAL_TIMEOUT}
"""The model's own failures. Enough of them make a step void."""
JUNK = {Outcome.EMPTY, Outcome.REPETITION, Outcome.LEAKED_MARKERS}
"""Signs of a sick replica or too long a context, which must not be counted against the mathematics."""
REFUSALS = {
    Outcome.UNAUTHORIZED: "Correct the API key",
    Outcome.NOT_FOUND: "Correct the base URL or the model name",
    Outcome.REJECTED: "Correct the endpoint's settings",
}
_MOST_BROKEN_STREAMS = 6
"""A request that keeps breaking off in mid-reply may be what crashes the server, and each try is paid."""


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


class ModelClient:
    """One problem's calls, to any of the run's endpoints."""

    def __init__(
        self,
        settings: Settings,
        position: int,
        transport: Transport,
        broker: Broker,
        recorder: Recorder,
        clock: Clock,
    ) -> None:
        self._settings = settings
        self._transport = transport
        self._broker = broker
        self._recorder = recorder
        self._clock = clock
        self.pace = Pace(recorder.standing, clock)
        self._prefixes = Prefixes()
        self._pools = {
            name: ReplicaPool(endpoint, position, transport, settings.retries, clock)
            for name, endpoint in settings.endpoints.items()
        }

    def context_limit(self, endpoint: str) -> int | None:
        return self._pools[endpoint].context_limit

    async def capacity(self, endpoint: str) -> int:
        """Its slots, over all replicas."""
        return await self._pools[endpoint].capacity()

    async def call(self, call: Call) -> Attempt:
        """The attempt that finished the call, from the journal if one already has."""
        earlier = self._recorder.journal.starting_with(Attempt, f"{call.request.task}@")
        if finished := next((a for a in earlier if a.outcome is Outcome.OK), None):
            return finished
        pool = self._pools[call.endpoint]
        unusable = [attempt for attempt in earlier if attempt.outcome in UNUSABLE]
        ceiling: int | None = None
        down_since: float | None = None
        broken_streams = junk = 0
        # A hosted API may refuse a doubled cap, which is no reason to fail the problem.
        may_double = not any(attempt.outcome is Outcome.REJECTED for attempt in earlier)
        while len(unusable) < self._settings.retries.replies:
            doubled = may_double and any(attempt.outcome is Outcome.LENGTH for attempt in unusable)
            shared = f"{call.endpoint} {call.shares}" if call.shares and pool.endpoint.rented else None
            async with self._prefixes.turn(shared) as turn:
                replicas = await pool.candidates(call.cached_on or turn.replica)
                max_tokens = self._room(call, pool, 2 if doubled else 1, ceiling)
                attempt, exchange = await self._attempt(call, replicas, max_tokens, turn)
            if attempt.outcome is Outcome.OK:
                pool.succeeded(attempt.replica)
                return attempt
            log.warning("%s: %s (%s)", attempt.key, attempt.outcome, attempt.detail)
            if call.stands(attempt):
                if attempt.outcome not in (*UNUSABLE, Outcome.REJECTED):
                    pool.failed(attempt.replica, exchange, attempt.at - attempt.started_at, refused=False)
                return attempt
            if attempt.outcome in UNUSABLE:
                pool.succeeded(attempt.replica)
                unusable.append(attempt)
                down_since = None
            elif attempt.outcome is Outcome.CONTEXT_OVERFLOW:
                pool.overflowed(exchange)
                ceiling = _after_overflow(exchange, max_tokens)
            elif attempt.outcome is Outcome.REJECTED and doubled:
                may_double = False
            else:
                took = attempt.at - attempt.started_at
                pool.failed(attempt.replica, exchange, took, refused=attempt.outcome in REFUSALS)
                if attempt.outcome in JUNK:
                    junk += 1
                    self._give_up_on_junk(call, attempt, junk)
                    continue
                broken_streams += attempt.first_token_at is not None
                down_since = attempt.at if down_since is None or attempt.first_token_at else down_since
                self._give_up_if_hopeless(attempt, pool, attempt.at - down_since, broken_streams)
        last = unusable[-1]
        raise NoUsableReplyError(f"{len(unusable)} tries, the last ending in {last.outcome} ({last.detail})")

    def _give_up_on_junk(self, call: Call, last: Attempt, count: int) -> None:
        if count < self._settings.retries.replies:
            return
        if call.continues:
            raise ContextOverflowError(f"the conversation keeps ending in {last.outcome}")
        raise CallFailedError(
            f"{last.task}: {last.replica} gave {count} replies that were no answer at all ({last.detail}). "
            "Check the server, then retry."
        )

    def _room(self, call: Call, pool: ReplicaPool, factor: int, ceiling: int | None) -> int:
        """The cap for the next attempt: doubled after a cut-off reply, and inside the context."""
        request, limit = call.request, pool.context_limit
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

    def _give_up_if_hopeless(self, last: Attempt, pool: ReplicaPool, down_for: float, broken: int) -> None:
        where = f"{last.task}: {last.replica}"
        if pool.all_refuse:
            raise CallFailedError(
                f"{where} refused the call ({last.detail}). {REFUSALS[last.outcome]}, then retry."
            )
        if broken >= _MOST_BROKEN_STREAMS:
            raise CallFailedError(
                f"{where} broke off {broken} replies ({last.detail}). Check the server's log, then retry."
            )
        if down_for >= self._settings.retries.outage:
            raise CallFailedError(
                f"{where} has failed for {format_duration(down_for)} ({last.detail}). "
                "Bring it back or name another endpoint, then retry."
            )

    async def _attempt(
        self, call: Call, replicas: dict[str, int], max_tokens: int, turn: Turn
    ) -> tuple[Attempt, Exchange]:
        endpoint = self._settings.endpoints[call.endpoint]
        claim = Claim(
            problem=call.request.problem,
            priority=min(call.priority, Priority.CONTINUE) if call.continues else call.priority,
            replicas=replicas,
            max_tokens=max_tokens,
            prompt=self._spend(call, Usage(input_tokens=call.request.estimated_tokens, output_tokens=0)),
            per_token=self._spend(call, Usage(input_tokens=0, output_tokens=1)),
            limits=self._settings.limits,
            hold_for=self._settings.timeouts.total + LONGEST_BACK_OFF + 120,
        )
        async with self._broker.hold(claim) as grant:
            if grant.replica is None:
                raise BudgetSpentError(f"The budget of {grant.binding} is spent.")
            if endpoint.rented and claim.priority > Priority.CONTINUE:
                await self._pools[call.endpoint].back_off(grant.replica)
            # The wait for a slot may have used up the time that there was.
            in_vain = claim.priority == Priority.WRITE and not self.pace.allows_attempt(self._settings.gate)
            if in_vain or not self.pace.allows_call(call.request.role, call.endpoint):
                raise OutOfTimeError(
                    f"{call.request.task} could not be finished and checked before the deadline."
                )
            request = call.request.model_copy(update={"max_tokens": grant.max_tokens})
            start = await self._open(call, request, grant.replica)
            taken_up = partial(_taken_up, turn, grant.replica, on_uptake.get())
            progress = StreamProgress(on_first_token=taken_up, on_text=call.on_text)
            try:
                exchange = await self._transport.send(endpoint, grant.replica, request, progress)
            except asyncio.CancelledError:
                stopped = Exchange(outcome=Outcome.CANCELLED, detail="the problem was stopped")
                with suppress(DiskFullError):
                    self._recorder.commit_now([self._ended(call, start, stopped, progress)])
                raise
            else:
                exchange = _validated(exchange, call.validate)
                attempt = self._ended(call, start, exchange, progress)
                texts = [message_text(exchange.message)] if exchange.message else []
                await self._recorder.commit([attempt], texts)
            finally:
                self._broker.record(request.problem, self._recorder.standing.spend)
        if grant.binding is not None and attempt.outcome is Outcome.LENGTH:
            raise BudgetSpentError(f"The budget of {grant.binding} is spent.")
        return attempt, exchange

    async def _open(self, call: Call, request: Request, replica: str) -> AttemptStart:
        texts = [message_text(message) for message in request.messages]
        number = len(self._recorder.journal.starting_with(AttemptStart, f"{request.task}@")) + 1
        start = AttemptStart(
            key=attempt_key(request.task, number),
            at=self._clock.now(),
            task=request.task,
            number=number,
            role=request.role,
            model=self._settings.endpoints[call.endpoint].model,
            endpoint_name=call.endpoint,
            replica=replica,
            max_tokens=request.max_tokens,
            prompt=tuple(sha256(text) for text in texts),
        )
        await self._recorder.commit([start], texts)
        return start

    def _ended(
        self, call: Call, start: AttemptStart, exchange: Exchange, progress: StreamProgress
    ) -> Attempt:
        usage, prices = exchange.usage, self._settings.endpoints[call.endpoint].prices
        charged = usage
        if usage.output_tokens is None and progress.characters:
            output = progress.characters // CHARACTERS_PER_TOKEN
            charged = Usage(input_tokens=call.request.estimated_tokens, output_tokens=output)
        return Attempt(
            **start.model_dump(exclude={"at", "max_tokens", "prompt"}),
            at=self._clock.now(),
            started_at=start.at,
            first_token_at=progress.first_token_at,
            outcome=exchange.outcome,
            detail=exchange.detail,
            usage=usage,
            usd=prices.cost(usage) if prices else None,
            charge=self._spend(call, charged),
            reply=sha256(message_text(exchange.message)) if exchange.message else None,
            simulated=progress.simulated,
        )

    def _spend(self, call: Call, usage: Usage) -> Spend:
        endpoint = self._settings.endpoints[call.endpoint]
        return Spend.of(usage, endpoint.prices, metered=not endpoint.rented)


def least_room(max_tokens: int, context_limit: int | None) -> int:
    """For the reply. A conversation that leaves less counts as too long."""
    return min(max_tokens, context_limit or max_tokens) // 4


def _taken_up(turn: Turn, replica: str, tell_branch: Callable[[], None]) -> None:
    turn.prefilled(replica)
    tell_branch()


def _validated(exchange: Exchange, validate: Callable[[Message], object]) -> Exchange:
    if exchange.outcome is Outcome.OK and exchange.message is not None:
        try:
            validate(exchange.message)
        except UnparseableError as error:
            return exchange.model_copy(update={"outcome": Outcome.UNPARSEABLE, "detail": str(error)})
    return exchange


def _after_overflow(exchange: Exchange, tried: int) -> int:
    """A cap that may fit, from the server's own counts if it named them. It always shrinks."""
    if exchange.context_limit and exchange.prompt_tokens:
        room = exchange.context_limit - exchange.prompt_tokens - 16
        if room < tried:
            return room
    return min(tried, exchange.context_limit or tried) // 2
