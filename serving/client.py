"""A call: as many attempts as it takes, each one journaled, until a reply is whole."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from qedflow.core.budget import Spend
from qedflow.core.chat import CHARACTERS_PER_TOKEN, Exchange, Message, Outcome, Request, StreamProgress, Usage
from qedflow.core.clock import Clock
from qedflow.core.errors import (
    BudgetSpentError,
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
from qedflow.core.slots import Claim, Priority, on_uptake
from qedflow.serving.call import Call, after_overflow, room_for
from qedflow.serving.giving_up import JUNK, REFUSALS, UNUSABLE, give_up_if_hopeless, give_up_on_junk
from qedflow.serving.pool import LONGEST_BACK_OFF, ReplicaPool
from qedflow.serving.prefixes import Prefixes, Turn

log = logging.getLogger(__name__)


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
        pool, retries = self._pools[call.endpoint], self._settings.retries
        unusable = [attempt for attempt in earlier if attempt.outcome in UNUSABLE]
        ceiling: int | None = None
        down_since: float | None = None
        broken_streams = junk = 0
        # A hosted API may refuse a doubled cap, which is no reason to fail the problem.
        may_double = not any(attempt.outcome is Outcome.REJECTED for attempt in earlier)
        while len(unusable) < retries.replies:
            doubled = may_double and any(attempt.outcome is Outcome.LENGTH for attempt in unusable)
            shared = f"{call.endpoint} {call.shares}" if call.shares and pool.endpoint.rented else None
            async with self._prefixes.turn(shared) as turn:
                replicas = await pool.candidates(call.cached_on or turn.replica)
                max_tokens = room_for(call, pool.context_limit, 2 if doubled else 1, ceiling)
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
                ceiling = after_overflow(exchange, max_tokens)
            elif attempt.outcome is Outcome.REJECTED and doubled:
                may_double = False
            else:
                took = attempt.at - attempt.started_at
                pool.failed(attempt.replica, exchange, took, refused=attempt.outcome in REFUSALS)
                if attempt.outcome in JUNK:
                    junk += 1
                    give_up_on_junk(retries, call, attempt, junk)
                    continue
                broken_streams += attempt.first_token_at is not None
                down_since = attempt.at if down_since is None or attempt.first_token_at else down_since
                give_up_if_hopeless(retries, attempt, pool, attempt.at - down_since, broken_streams)
        last = unusable[-1]
        raise NoUsableReplyError(f"{len(unusable)} tries, the last ending in {last.outcome} ({last.detail})")

    async def _attempt(
        self, call: Call, replicas: dict[str, int], max_tokens: int, turn: Turn
    ) -> tuple[Attempt, Exchange]:
        endpoint = self._settings.endpoints[call.endpoint]
        claim = Claim(
            problem=self._recorder.account,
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
                self._broker.record(self._recorder.account, self._recorder.standing.spend)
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
