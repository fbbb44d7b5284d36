"""A call: as many attempts as it takes, each one journaled, until a reply is whole."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from qedflow.core.chat import Exchange, Message, Outcome, Request, StreamProgress, Usage
from qedflow.core.clock import Clock
from qedflow.core.config.settings import Endpoint, Settings
from qedflow.core.errors import (
    BudgetSpentError,
    DiskFullError,
    OutOfTimeError,
    UnparseableError,
)
from qedflow.core.frozen import sha256
from qedflow.core.journal.database import message_text
from qedflow.core.journal.recorder import Recorder
from qedflow.core.journal.records import Attempt, AttemptStart, attempt_key
from qedflow.core.lean.formalising import is_background
from qedflow.core.ports import Broker, Transport
from qedflow.core.scheduling.budget import RequestRate, Spend
from qedflow.core.scheduling.reserve import account_with_reserve, is_search
from qedflow.core.scheduling.slots import Claim, Grant, Priority, on_claim, on_uptake
from qedflow.core.scheduling.time_budget import TimeBudget
from qedflow.serving.client.call import Call, charged_usage
from qedflow.serving.client.images import ImageFallback
from qedflow.serving.client.limits import LearntLimits
from qedflow.serving.client.live_settings import LiveSettings
from qedflow.serving.client.outages import EndpointWatch, Waiter
from qedflow.serving.client.prefixes import Prefixes, PrefixTurn
from qedflow.serving.client.replicas import LONGEST_BACK_OFF, ReplicaPool
from qedflow.serving.client.reply_cap import note_full_window
from qedflow.serving.client.retry import RetryPolicy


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
        limits: LearntLimits | None = None,
        live: LiveSettings | None = None,
    ) -> None:
        self.settings = settings
        self._transport = transport
        self._broker = broker
        self.recorder = recorder
        self.clock = clock
        self.time_budget = TimeBudget(recorder.state, clock)
        self._prefixes = Prefixes()
        self._shared_spend = recorder.state.spend
        self._keeps_reserve = False
        self._waits: set[asyncio.Timeout] = set()
        """Of the calls that have yet to start."""

        def pool(endpoint: Endpoint) -> ReplicaPool:
            return ReplicaPool(endpoint, position, transport, settings.retries, clock, limits)

        self._watches = {
            name: EndpointWatch(name, endpoint, pool, transport, recorder, clock, live)
            for name, endpoint in settings.endpoints.items()
        }

    async def call(self, call: Call) -> Attempt:
        """The attempt that finished the call, from the journal if one already has."""
        earlier = self.recorder.journal.starting_with(Attempt, f"{call.request.task}@")
        if finished := next((a for a in earlier if a.outcome is Outcome.OK), None):
            return finished
        watch = self._watches[call.endpoint]
        retry = RetryPolicy(call, earlier, self.settings.retries, watch, self.recorder.state)
        images = ImageFallback(call, self.recorder)
        with watch.waiting() as waiter:
            while True:
                retry.before_attempt()
                shared = (
                    f"{call.endpoint} {call.shares}" if call.shares and retry.pool.endpoint.rented else None
                )
                ended = None
                async with waiter.interruptible(), self._prefixes.turn(shared) as turn:
                    ended = await self._attempt(images.call_for(retry.pool), retry, turn, waiter)
                if ended is None:  # The watch interrupted it: the replica hangs, or was replaced.
                    retry.give_up_if_overdue(self.clock.now())
                elif await images.tries_without(retry.pool, ended[0]):
                    continue
                elif (wait := retry.after_attempt(*ended)) is None:
                    return ended[0]
                elif wait:
                    await self.clock.sleep(wait)

    async def _attempt(
        self, call: Call, retry: RetryPolicy, turn: PrefixTurn, waiter: Waiter
    ) -> tuple[Attempt, Exchange]:
        """Get a slot and a budget, journal the start, send the request, journal how it ended."""
        pool, tell_branch = retry.pool, on_uptake.get()
        async with self._slot(call, retry, turn) as (claim, grant):
            if (replica := grant.replica) is None:
                raise _spent(grant)
            self._require_time(call, claim)  # The wait for a slot may have used it up.
            request = call.request.model_copy(update={"max_tokens": grant.max_tokens})
            start = await self._record_start(call, request, replica, claim)

            def on_first_token() -> None:
                retry.watch.reply_began()
                turn.prefilled(replica)
                tell_branch()

            progress = StreamProgress(on_first_token=on_first_token, on_text=call.on_text)
            waiter.sending(replica, progress, self.clock.now())
            try:
                exchange = await self._transport.send(pool.endpoint, replica, request, progress)
            except asyncio.CancelledError:
                why = "the replica hung or was replaced" if waiter.interrupted else "the problem was stopped"
                stopped = Exchange(outcome=Outcome.CANCELLED, detail=why)
                with suppress(DiskFullError):
                    self.recorder.commit_now([self._ended(call, start, stopped, progress)])
                raise
            else:
                exchange = note_full_window(pool, _validated(exchange, call.validate), request.max_tokens)
                attempt = self._ended(call, start, exchange, progress)
                texts = [message_text(exchange.message)] if exchange.message else []
                waiter.replied()
                await self.recorder.commit([attempt], texts)
            finally:
                self._share_spend()
        if grant.binding is not None and attempt.outcome is Outcome.LENGTH:
            raise _spent(grant)
        return attempt, exchange

    @asynccontextmanager
    async def _slot(
        self, call: Call, retry: RetryPolicy, turn: PrefixTurn
    ) -> AsyncIterator[tuple[Claim, Grant]]:
        """None is given while the problem is paused. A new budget or priority means a new claim."""
        pool, state = retry.pool, self.recorder.state
        while True:
            async with AsyncExitStack() as held:
                terms, wait = self._terms(), asyncio.timeout(None)
                try:
                    async with wait:
                        self._waits.add(wait)
                        if state.held:
                            await asyncio.Event().wait()
                        replicas = await pool.candidates(
                            call.cached_on or turn.replica, avoid=retry.refused_by
                        )
                        claim = self._claim(call, replicas, retry.max_tokens())
                        on_claim.get()()
                        grant = await held.enter_async_context(self._broker.hold(claim))
                        if grant.replica and pool.endpoint.rented and claim.priority > Priority.CONTINUE:
                            await pool.back_off(grant.replica)
                except TimeoutError:
                    if not wait.expired():
                        raise
                    continue
                finally:
                    self._waits.discard(wait)
                if terms == self._terms():
                    yield claim, grant
                    return

    def _terms(self) -> object:
        state = self.recorder.state
        return state.held, state.budget, state.priority

    def reconsider(self) -> None:
        """After a person's instruction: calls that wait ask again. Those in flight are left alone."""
        self._share_spend(anew=True)
        while self._waits:
            self._waits.pop().reschedule(asyncio.get_running_loop().time())

    def _claim(self, call: Call, replicas: dict[str, int], max_tokens: int) -> Claim:
        self._share_spend()  # What a kill cut short is charged when work starts again.
        priority = min(call.priority, Priority.CONTINUE) if call.continues else call.priority
        spare = is_background(call.request.task)
        return Claim(
            problem=self.recorder.account,
            priority=Priority.SPARE if spare else priority,
            problem_priority=self.recorder.state.priority,
            replicas=replicas,
            max_tokens=max_tokens,
            prompt=self._dearest_prompt(call),
            per_token=self._spend(call, Usage(input_tokens=0, output_tokens=1)),
            limits=self.settings.limits_with(self.recorder.state.budget),
            searches=spare or (self._keeps_reserve and is_search(call.request.role, call.request.task)),
            continues=call.request.messages[-1].role == "tool",
            hold_for=self.settings.timeouts.total + LONGEST_BACK_OFF + 120,
        )

    def _require_time(self, call: Call, claim: Claim) -> None:
        in_vain = claim.priority == Priority.WRITE and not self.time_budget.allows_attempt(self.settings.gate)
        if in_vain or not self.time_budget.allows_call(call.request.role, call.endpoint):
            raise OutOfTimeError(
                f"{call.request.task} could not be finished and checked before the deadline."
            )

    async def _record_start(self, call: Call, request: Request, replica: str, claim: Claim) -> AttemptStart:
        texts = [message_text(message) for message in request.messages]
        number = len(self.recorder.journal.starting_with(AttemptStart, f"{request.task}@")) + 1
        start = AttemptStart(
            key=attempt_key(request.task, number),
            at=self.clock.now(),
            task=request.task,
            number=number,
            role=request.role,
            model=self.settings.endpoints[call.endpoint].model,
            endpoint_name=call.endpoint,
            replica=replica,
            max_tokens=request.max_tokens,
            prompt=tuple(sha256(text) for text in texts),
            rate=RequestRate(prompt=claim.prompt, per_token=claim.per_token),
        )
        images = [image.data for message in request.messages for image in message.images]
        await self.recorder.commit([start], [*texts, *images])
        return start

    def _ended(
        self, call: Call, start: AttemptStart, exchange: Exchange, progress: StreamProgress
    ) -> Attempt:
        endpoint, now = self.settings.endpoints[call.endpoint], self.clock.now()
        usage, prices = exchange.usage, endpoint.prices
        # Our own servers show all that they write, and one that hangs writes nothing.
        may_hide = not endpoint.rented and not self._watches[call.endpoint].is_silent(start.replica)
        charged = charged_usage(call, start, exchange, progress, now, may_think_unseen=may_hide)
        return Attempt(
            **start.model_dump(exclude={"at", "max_tokens", "prompt", "rate"}),
            at=now,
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

    def _dearest_prompt(self, call: Call) -> Spend:
        """Writing it to the provider's cache may cost more than reading it."""
        tokens = call.request.estimated_tokens
        plain = Usage(input_tokens=tokens, output_tokens=0)
        written = plain.model_copy(update={"cache_write_tokens": tokens, "hour_cache_write_tokens": tokens})
        return max(self._spend(call, plain), self._spend(call, written), key=lambda spend: spend.usd)

    def _spend(self, call: Call, usage: Usage) -> Spend:
        endpoint = self.settings.endpoints[call.endpoint]
        return Spend.of(usage, endpoint.prices, metered=not endpoint.rented)

    def context_limit(self, endpoint: str) -> int | None:
        return self._watches[endpoint].pool.context_limit

    async def capacity(self, endpoint: str) -> int:
        """Its slots, over all replicas."""
        return await self._watches[endpoint].pool.capacity()

    def keep_reserve(self, keep: bool) -> None:
        """Whether the budget holds back enough for this problem to check and write up what it has."""
        self._keeps_reserve = keep
        self._share_spend(anew=True)

    def _share_spend(self, *, anew: bool = False) -> None:
        state = self.recorder.state
        if anew or state.spend is not self._shared_spend:
            self._shared_spend = state.spend
            account = account_with_reserve(self.settings, state) if self._keeps_reserve else state.spend
            self._broker.record(self.recorder.account, account)


def _spent(grant: Grant) -> BudgetSpentError:
    kept = ", but for what is kept for the referees" if grant.kept_back else ""
    return BudgetSpentError(f"The budget of {grant.binding} is spent{kept}.")


def _validated(exchange: Exchange, validate: Callable[[Message], object]) -> Exchange:
    if exchange.outcome is Outcome.OK and exchange.message is not None:
        try:
            validate(exchange.message)
        except UnparseableError as error:
            return exchange.model_copy(update={"outcome": Outcome.UNPARSEABLE, "detail": str(error)})
    return exchange
