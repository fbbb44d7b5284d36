"""An inference server in virtual time. It wakes only when a prefill or a reply ends, or its pool fills."""

import asyncio
import itertools
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from qedflow.simulator.virtual.kv_pool import DECODE_GRID, PREFILL_GRID, KvPool, Piece

_OWN_STATES = 3
"""A running request's live recurrent state, and the two that SGLang's overlap scheduler tracks it in."""
_PREFILL_CHUNK = 16_384
_ADMISSION_HEADROOM = 2048
"""Tokens of room that each running request must have for another to be let in."""
_RETRACTION_HEADROOM = 64
_CRUMB = 1e-3
"""Less than this of a token is rounding."""


@dataclass(frozen=True)
class Hardware:
    """By default, the speeds of Kimi K3 on 8 B300s with short prompts, and memory without end."""

    slots: int = 64
    kv_tokens: int = 10**12
    fixed_ms: float = 25.6
    per_token_ms: float = 0.089
    block: int = 3
    accepted_per_step: float = 2.3
    prefill_per_s: float = 16_000
    per_context_token_ms: float = 0.0
    """What each token that a running request holds adds to a step."""
    states: int | None = None
    """The pool of recurrent states, which running requests and the prefix cache share."""
    prefix_cache: bool = True
    saves_every_chunk: bool = False
    """SGLang's checkpoint level 3."""
    shows_load: bool = True
    """At ``/metrics``, by which a run holds new calls back."""

    def speed(self, running: int, context: float = 0) -> float:
        """Output tokens a second for each of this many requests, which hold ``context`` tokens in all."""
        step_ms = self.fixed_ms + self.per_token_ms * (self.block + 1) * running
        return 1000 * self.accepted_per_step / (step_ms + self.per_context_token_ms * context)

    def seconds_for(self, tokens: float, running: int, context: float) -> float:
        """Until each request has written this many more. Steps lengthen evenly, so the middle one counts."""
        return tokens / self.speed(running, context + running * tokens / 2)

    def tokens_in(self, seconds: float, running: int, context: float) -> float:
        """The inverse of ``seconds_for``."""
        first = 1 / self.speed(running, context)
        growth = self.per_context_token_ms * running / (1000 * self.accepted_per_step)
        return 2 * seconds / (first + math.sqrt(first**2 + 2 * growth * seconds))


@dataclass(eq=False)
class VirtualRequest:
    prompt: Sequence[Piece]
    reply: Piece
    on_flow: Callable[[bool], None] = lambda flowing: None
    """Told when tokens start to flow, and when a retraction stops them."""
    done: "asyncio.Future[bool]" = field(default_factory=lambda: asyncio.get_running_loop().create_future())
    """False if the node went down."""
    cached_tokens: int | None = None
    written: float = 0.0
    held: int = 0
    """How many of the prompt's pieces it has pinned."""
    branch: int = 0
    unfilled: int = 0
    """Prompt tokens that it has room for, and that are not in the tree yet."""
    to_prefill: float = 0.0
    state: bytes | None = None
    """The piece whose saved state it keeps from eviction."""
    prompt_tokens: int = field(init=False)

    def __post_init__(self) -> None:
        self.prompt_tokens = _length(self.prompt)


@dataclass
class Meter:
    """What a node did while it was up and ``on``."""

    on: bool = True
    seconds: float = 0.0
    busy_slot_seconds: float = 0.0
    held_token_seconds: float = 0.0
    """Of the KV pool, by running requests."""
    prefill_seconds: float = 0.0
    output_tokens: float = 0.0
    retractions: int = 0
    most_requests: int = 0


class VirtualNode:
    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self.meter = Meter()
        self.queue: deque[VirtualRequest] = deque()
        self._prefilling: deque[VirtualRequest] = deque()
        self._decoding: list[VirtualRequest] = []
        self._pool = KvPool()
        self._outages = 0
        self._numbers = itertools.count()
        self._loop = asyncio.get_running_loop()
        self._as_of = self._loop.time()
        self._timer: asyncio.TimerHandle | None = None

    @property
    def up(self) -> bool:
        return not self._outages

    @property
    def running(self) -> int:
        return len(self._prefilling) + len(self._decoding)

    @property
    def kv_usage(self) -> float:
        """As SGLang reports it: without what could be evicted."""
        self._advance()
        return min(1.0, 1 - self._room() / self.hardware.kv_tokens)

    def submit(self, job: VirtualRequest) -> None:
        self._advance()
        if not self.hardware.prefix_cache:  # Then running requests share no tokens either.
            job.prompt = [Piece(b"%d" % next(self._numbers), job.prompt_tokens)]
        self.queue.append(job)
        self.meter.most_requests = max(self.meter.most_requests, self.running + len(self.queue))
        self._schedule()

    def withdraw(self, job: VirtualRequest) -> None:
        """The client has hung up, perhaps after the end."""
        self._advance()
        for jobs in (self.queue, self._prefilling, self._decoding):
            if job in jobs:
                jobs.remove(job)
                self._release(job)
                self._schedule()

    def measure(self, on: bool) -> None:
        self._advance()
        self.meter.on = on

    def go_down(self) -> None:
        self._advance()
        self._outages += 1
        for jobs in (self.queue, self._prefilling, self._decoding):
            for job in jobs:
                _end(job, whole=False)
            jobs.clear()
        self._pool = KvPool()
        self._schedule()

    def come_back(self) -> None:
        self._advance()
        self._outages -= 1

    def _advance(self) -> None:
        """Nothing has changed since the last event but the progress of the work in hand."""
        now = self._loop.time()
        seconds, self._as_of = now - self._as_of, now
        if not seconds:
            return
        written, held = 0.0, self.hardware.kv_tokens - self._room()
        if self._prefilling:
            self._prefilling[0].to_prefill -= seconds * self.hardware.prefill_per_s
        else:
            written = self.hardware.tokens_in(seconds, len(self._decoding), self._context())
            for job in self._decoding:
                job.written += written
        if self.meter.on and self.up:
            self.meter.seconds += seconds
            self.meter.busy_slot_seconds += seconds * self.running
            self.meter.held_token_seconds += seconds * (held + written * len(self._decoding) / 2)
            self.meter.prefill_seconds += seconds * bool(self._prefilling)
            self.meter.output_tokens += written * len(self._decoding)

    def _wake(self) -> None:
        self._advance()
        self._schedule()

    def _schedule(self) -> None:
        self._evict()
        for job in [job for job in self._decoding if job.written >= job.reply.tokens - _CRUMB]:
            self._finish(job)
        if self._prefilling and self._prefilling[0].to_prefill < _CRUMB:
            self._start_decoding(self._prefilling.popleft())
        if self._room() < 1:
            self._retract()
        while self.queue and self._fits(self.queue[0]):
            self._admit(self.queue.popleft())
        if self._timer is not None:
            self._timer.cancel()
        if (wait := self._time_to_next_event()) < math.inf:
            self._timer = self._loop.call_later(max(wait, 0.0), self._wake)

    def _time_to_next_event(self) -> float:
        if self._prefilling:
            return self._prefilling[0].to_prefill / self.hardware.prefill_per_s
        if not (count := len(self._decoding)):
            return math.inf
        tokens = min(job.reply.tokens - job.written for job in self._decoding)
        tokens = min(tokens, self._room() / count) if count > 1 else tokens
        return self.hardware.seconds_for(tokens, count, self._context())

    def _context(self) -> float:
        return sum(job.prompt_tokens + job.written for job in self._decoding)

    def _outside_tree(self) -> float:
        return sum(job.unfilled + job.written for job in (*self._prefilling, *self._decoding))

    def _room(self) -> float:
        return self.hardware.kv_tokens - self._pool.pinned - self._outside_tree()

    def _evict(self) -> None:
        self._pool.evict_to(self.hardware.kv_tokens - self._outside_tree())
        if self.hardware.states is not None:
            in_use = {job.state for job in (*self._prefilling, *self._decoding) if job.state}
            self._pool.evict_states_to(self.hardware.states - _OWN_STATES * self.running, in_use)

    def _fits(self, job: VirtualRequest) -> bool:
        if self.running >= self.hardware.slots:
            return False
        hit = self._pool.match(job.prompt).hit
        needed = self._pool.unpinned(job.prompt[:hit]) + _length(job.prompt[hit:]) + job.written
        return not self.running or needed + _ADMISSION_HEADROOM * (self.running + 1) <= self._room()

    def _admit(self, job: VirtualRequest) -> None:
        cached, job.held, job.branch = self._pool.match(job.prompt)
        self._pool.pin(job.prompt[: job.held])
        self._pool.use_state(job.prompt[: job.held])
        job.state = job.prompt[job.held - 1].name if job.held else None
        job.unfilled = _length(job.prompt[job.held :])
        job.to_prefill = _length(job.prompt) - cached + job.written
        if job.cached_tokens is None:
            job.cached_tokens = cached
        self._prefilling.append(job)
        self._evict()

    def _start_decoding(self, job: VirtualRequest) -> None:
        self._pool.pin(job.prompt[job.held :])
        if job.branch > job.held:
            self._save_state(job, job.prompt[: job.branch], PREFILL_GRID)
        if self.hardware.saves_every_chunk:
            for end in range(job.held + 1, len(job.prompt)):
                if _length(job.prompt[:end]) % _PREFILL_CHUNK < job.prompt[end - 1].tokens:
                    self._save_state(job, job.prompt[:end], _PREFILL_CHUNK)
            self._save_state(job, job.prompt, PREFILL_GRID)
        job.held, job.unfilled = len(job.prompt), 0
        self._decoding.append(job)
        job.on_flow(True)

    def _save_state(self, job: VirtualRequest, prefix: Sequence[Piece], grid: int) -> None:
        if self.hardware.prefix_cache:
            self._pool.save_state(prefix, grid)
            job.state = prefix[-1].name

    def _finish(self, job: VirtualRequest) -> None:
        conversation = [*job.prompt, job.reply]
        self._decoding.remove(job)
        self._pool.pin([job.reply])
        self._save_state(job, conversation, DECODE_GRID)
        self._pool.unpin(conversation)
        _end(job, whole=True)

    def _retract(self) -> None:
        """The requests that have written least go back to the queue, and are prefilled again."""
        while len(self._decoding) > 1 and self._room() < _RETRACTION_HEADROOM * self.running:
            job = min(self._decoding, key=lambda job: job.written)
            self._decoding.remove(job)
            self._release(job)
            self.queue.append(job)
            self.meter.retractions += 1
            job.on_flow(False)

    def _release(self, job: VirtualRequest) -> None:
        self._pool.unpin(job.prompt[: job.held])
        job.held = job.unfilled = 0


def _length(pieces: Sequence[Piece]) -> int:
    return sum(piece.tokens for piece in pieces)


def _end(job: VirtualRequest, *, whole: bool) -> None:
    if not job.done.done():
        job.done.set_result(whole)
