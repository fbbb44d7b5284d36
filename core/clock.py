"""The one source of time, the ways to wait, and the deadline that bounds every wait."""

import math
import time
from collections.abc import Awaitable, Callable
from typing import Protocol, TypeVar

from qedflow.core.frozen import Frozen

T = TypeVar("T")

LAST_UPLOAD_SECONDS = 60.0


class Clock(Protocol):
    """Waits use asyncio's own timers, which a virtual event loop drives along with its clock."""

    def now(self) -> float:
        """Seconds since the epoch."""
        ...

    async def sleep(self, seconds: float) -> None: ...


class SystemClock:
    def now(self) -> float:
        return time.time()

    async def sleep(self, seconds: float) -> None:
        import asyncio  # Commands that only read a deadline start sooner without it.

        await asyncio.sleep(seconds)


async def wait_until(
    clock: Clock, done: Callable[[], object], *, every: float, timeout: float = math.inf
) -> bool:
    """Asks ``done``, which may be async, until it says yes. False if ``timeout`` seconds pass first."""
    give_up_at = clock.now() + timeout
    while not (await answer if isinstance(answer := done(), Awaitable) else answer):
        if clock.now() >= give_up_at:
            return False
        await clock.sleep(every)
    return True


def block_until(done: Callable[[], object], *, every: float, timeout: float = math.inf) -> bool:
    """``wait_until`` for code without an event loop, in real time."""
    give_up_at, is_late = time.monotonic() + timeout, timeout <= 0
    while not done():
        if is_late:
            return False
        time.sleep(every)
        is_late = time.monotonic() >= give_up_at  # Before asking, so that a starved process asks again.
    return True


def retry(
    call: Callable[[], T],
    when: Callable[[BaseException], bool],
    attempts: int | None,
    waits: tuple[float, float],
) -> T:
    """Call it again after each error that ``when`` accepts. ``waits`` double from first to longest."""
    import stamina

    stamina.instrumentation.set_on_retry_hooks([])  # Its log lines would mean nothing to a user.
    first, longest = waits
    return stamina.retry(
        on=when, attempts=attempts, timeout=None, wait_initial=first, wait_max=longest, wait_jitter=0
    )(call)()


def default_reserve(duration: float) -> float:
    """Time kept to export and shut down: 15 s of a 3-minute trial, about 7 minutes of 24 hours."""
    return min(duration / 2, 14 + duration / 200, 600)


class Deadline(Frozen):
    started_at: float
    ends_at: float
    reserve: float

    @classmethod
    def starting(cls, now: float, duration: float, reserve: float | None = None) -> "Deadline":
        kept = default_reserve(duration) if reserve is None else min(reserve, duration / 2)
        return cls(started_at=now, ends_at=now + duration, reserve=kept)

    def moved_to(self, ends_at: float) -> "Deadline":
        return self.model_copy(update={"ends_at": ends_at})

    @property
    def work_ends_at(self) -> float:
        """Calls in flight are dropped, and each problem exports what it has."""
        return self.ends_at - self.reserve

    @property
    def kill_at(self) -> float:
        """A problem that has not stopped by itself is killed, and exported from its journal."""
        return self.ends_at - self.reserve * 0.7

    def time_to_upload(self, now: float) -> float:
        """It leaves a moment to exit. Once the deadline is missed, saving the work matters more."""
        left = self.ends_at - now
        return max(left - 2, left / 2, 1) if left > 0 else LAST_UPLOAD_SECONDS
