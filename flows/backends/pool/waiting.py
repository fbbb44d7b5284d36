"""Bounds on a pool's requests. A client's own timeouts know no deadline, and a trickle never trips them."""

import asyncio
import time
from collections.abc import Awaitable
from typing import TypeVar

from qedflow.core.clock import LAST_UPLOAD_SECONDS, Clock, Deadline, wait_until
from qedflow.core.errors import QedflowError
from qedflow.flows.run.mirroring import AFTER_SIGNAL_SECONDS
from qedflow.flows.run.run import Run
from qedflow.infra.s3.bucket import Bucket

T = TypeVar("T")


class StalledError(QedflowError):
    """A request was still under way when the time for it ran out."""

    def __init__(self, server: str) -> None:
        super().__init__(f"{server} did not answer in time. Run the same command when it does.")


async def within(seconds: float, work: Awaitable[T], server: str, run: Run | None = None) -> T:
    """Or less, once ``run`` has had a signal."""
    task, give_up_at = asyncio.ensure_future(work), time.monotonic() + seconds
    try:
        while not (await asyncio.wait([task], timeout=0.25))[0]:
            if run is not None and run.signalled_at is not None:
                give_up_at = min(give_up_at, run.signalled_at + AFTER_SIGNAL_SECONDS)
            if time.monotonic() >= give_up_at:
                raise StalledError(server)
        return task.result()
    finally:
        task.cancel()


async def while_answering(bucket: Bucket, work: Awaitable[T], deadline: Deadline, clock: Clock) -> T:
    """For reading that takes as long as the run is large. Only a stall ends it, by the deadline at latest."""
    task, seen = asyncio.ensure_future(work), bucket.progress

    def moved() -> bool:
        return task.done() or bucket.progress != seen

    try:
        while not task.done():
            seen, patience = bucket.progress, min(deadline.time_to_upload(clock.now()), LAST_UPLOAD_SECONDS)
            if not await wait_until(clock, moved, every=0.05, timeout=patience):
                raise StalledError("S3")
        return task.result()
    finally:
        task.cancel()
