"""A ``Transport`` to virtual nodes, with the same timeouts and outcomes as the one over HTTP."""

import asyncio
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from qedflow.core.chat import (
    CHARACTERS_PER_TOKEN,
    Exchange,
    Load,
    Message,
    Outcome,
    ReplicaInfo,
    Request,
    StreamProgress,
    Usage,
)
from qedflow.core.clock import Clock
from qedflow.core.config.settings import Endpoint, Timeouts
from qedflow.simulator.calls import seeded_rng
from qedflow.simulator.options import Options
from qedflow.simulator.virtual.full_size import Replies, pieces_of, reasoning_tokens, reply_to, size_of
from qedflow.simulator.virtual.kv_pool import Piece
from qedflow.simulator.virtual.node import Hardware, VirtualNode, VirtualRequest

HOSTED_API = Hardware(
    slots=10**9, kv_tokens=10**12, fixed_ms=20, per_token_ms=0, accepted_per_step=1, prefill_per_s=1e12
)
_REFUSED = "the connection was refused"


@dataclass
class Traffic:
    """What the replies' own token counts cannot tell."""

    earlier_turns: int = 0
    """Tokens of the earlier turns that continuing conversations sent again."""
    earlier_turns_cached: int = 0
    abandoned_tokens: int = 0
    """Output of calls that never ended."""


class VirtualTransport:
    def __init__(
        self,
        nodes: Mapping[str, VirtualNode],
        options: Options,
        replies: Replies,
        timeouts: Timeouts,
        clock: Clock,
    ) -> None:
        self.traffic = Traffic()
        self._nodes = nodes
        self._options = options
        self._replies = replies
        self._tries = Counter[tuple[str, str]]()
        self._timeouts = timeouts
        self._clock = clock

    async def describe(self, endpoint: Endpoint, replica: str) -> ReplicaInfo:
        node = self._nodes[replica]
        if not node.up:
            return ReplicaInfo(outcome=Outcome.UNREACHABLE, detail=_REFUSED, simulated=True)
        rented = node.hardware is not HOSTED_API
        return ReplicaInfo(
            outcome=Outcome.OK,
            models=(endpoint.model,),
            context_limit=self._context_limit(node),
            slots=node.hardware.slots if rented else None,
            sglang=rented,
            simulated=True,
        )

    async def load(self, endpoint: Endpoint, replica: str) -> Load | None:
        node = self._nodes[replica]
        if not node.up or node.hardware is HOSTED_API or not node.hardware.shows_load:
            return None
        return Load(running=node.running, queued=len(node.queue), kv_usage=node.kv_usage)

    async def send(
        self, endpoint: Endpoint, replica: str, request: Request, progress: StreamProgress
    ) -> Exchange:
        node, progress.simulated = self._nodes[replica], True
        if not node.up:
            await self._clock.sleep(0.01)
            return Exchange(outcome=Outcome.UNREACHABLE, detail=_REFUSED)
        sent = request.messages
        if not endpoint.send_reasoning:
            sent = tuple(message.model_copy(update={"reasoning": ""}) for message in sent)
        reply = reply_to(self._options, endpoint.model, request, self._replies.length_factor)
        tools = "".join(tool.model_dump_json(exclude_none=True) for tool in request.tools)
        *prompt, whole = pieces_of(f"{tools} {request.reasoning_effort}", [*sent, reply])
        length, limit = sum(piece.tokens for piece in prompt), self._context_limit(node)
        if length + request.max_tokens > limit:
            return Exchange(
                outcome=Outcome.CONTEXT_OVERFLOW,
                detail=f"the context holds {limit:,} tokens",
                context_limit=limit,
                prompt_tokens=length,
            )
        outcome, written = self._ending(request, whole)
        job = VirtualRequest(prompt, written)
        if fault := await self._stream(node, job, progress):
            return fault
        self._count_earlier_turns(sent, length, job.cached_tokens or 0)
        if outcome is Outcome.REPETITION:  # The client hangs up, so it is told no token counts.
            self.traffic.abandoned_tokens += written.tokens
            return Exchange(outcome=outcome, detail="the reasoning repeats without end")
        usage = Usage(
            input_tokens=length,
            cached_tokens=job.cached_tokens,
            output_tokens=job.reply.tokens,
            reasoning_tokens=min(reasoning_tokens(reply), job.reply.tokens),
        )
        if outcome is Outcome.LENGTH:
            return Exchange(outcome=Outcome.LENGTH, usage=usage, detail="the reply reached max_tokens")
        return Exchange(outcome=Outcome.OK, message=reply, usage=usage)

    def _ending(self, request: Request, whole: Piece) -> tuple[Outcome, Piece]:
        """How this attempt ends if nothing interrupts it, and what it has written by then."""
        call = request.problem, request.task
        self._tries[call] += 1
        rng = seeded_rng(self._options.seed, "ending", *call, str(self._tries[call]))
        if rng.random() < self._replies.loop_rate:
            tokens = rng.randint(1, min(whole.tokens, request.max_tokens))
            return Outcome.REPETITION, Piece(b"loop%d" % tokens + whole.name, tokens)
        if rng.random() < self._replies.cut_off_rate or whole.tokens > request.max_tokens:
            return Outcome.LENGTH, Piece(b"cut" + whole.name, request.max_tokens)
        return Outcome.OK, whole

    async def _stream(
        self, node: VirtualNode, job: VirtualRequest, progress: StreamProgress
    ) -> Exchange | None:
        """The fault, if the reply does not reach its end."""
        loop, limits = asyncio.get_running_loop(), self._timeouts
        ends_at = loop.time() + limits.total
        timer = asyncio.timeout(min(limits.first_token, limits.total))

        def on_flow(flowing: bool) -> None:
            if progress.first_token_at is None:
                progress.first_token(self._clock.now())
            if not timer.expired():
                timer.reschedule(ends_at if flowing else min(ends_at, loop.time() + limits.idle))

        job.on_flow, whole = on_flow, False
        try:
            async with timer:
                node.submit(job)
                whole = await job.done
        except TimeoutError:
            if progress.first_token_at is None:
                return Exchange(outcome=Outcome.FIRST_TOKEN_TIMEOUT, detail="it waited in the node's queue")
            if timer.when() == ends_at:
                return Exchange(outcome=Outcome.TOTAL_TIMEOUT, detail=f"no end after {limits.total:g} s")
            return Exchange(outcome=Outcome.IDLE_TIMEOUT, detail="the node's KV pool was full")
        finally:
            node.withdraw(job)
            progress.characters = int(job.written) * CHARACTERS_PER_TOKEN
            self.traffic.abandoned_tokens += 0 if whole else int(job.written)
        return None if whole else Exchange(outcome=Outcome.NO_FINISH_REASON, detail="the node went down")

    def _context_limit(self, node: VirtualNode) -> int:
        return min(self._options.context_length, node.hardware.kv_tokens)

    def _count_earlier_turns(self, sent: Sequence[Message], length: int, cached: int) -> None:
        if replies := [n for n, message in enumerate(sent) if message.role == "assistant"]:
            earlier = length - sum(map(size_of, sent[replies[-1] + 1 :]))
            self.traffic.earlier_turns += earlier
            self.traffic.earlier_turns_cached += min(cached, earlier)
