"""Blocking calls on daemon threads. Unlike an executor's, these never hold up Ctrl-C or the exit."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from contextvars import copy_context
from functools import partial
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_background(call: Callable[[], Result]) -> Future[Result]:
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:  # noqa: BLE001 - result() raises it again.
            future.set_exception(error)

    threading.Thread(target=copy_context().run, args=(run,), daemon=True).start()
    return future


async def in_thread(call: Callable[..., Result], *arguments: object) -> Result:
    """``asyncio.to_thread``, for a call that may never return. Cancelling leaves it behind."""
    import asyncio  # Commands without an event loop start sooner without it.

    return await asyncio.wrap_future(in_background(partial(call, *arguments)))


def in_parallel(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Like ``map``. An error is raised only once every item has ended."""
    futures = [in_background(partial(work, item)) for item in items]
    wait(futures)
    return [future.result() for future in futures]
