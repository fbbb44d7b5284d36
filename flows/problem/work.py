"""Working on one problem until it stops. The same code runs with Prefect, without it, and in virtual time."""

import asyncio
import logging
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from qedflow.core.clock import Deadline
from qedflow.core.errors import (
    BudgetSpentError,
    CannotStartError,
    DiskFullError,
    FolderBusyError,
    OutOfTimeError,
    QedflowError,
    ShareUsedError,
)
from qedflow.core.journal.outages import Outage
from qedflow.core.journal.problem_state import latest_outages
from qedflow.core.journal.records import Status, Stop
from qedflow.flows.problem import formalising
from qedflow.flows.problem.guided import GuidedSearch
from qedflow.flows.problem.lean import by_automation, prepare
from qedflow.flows.problem.partial import clear_partial, has_material, submit_partial, time_for_partial
from qedflow.flows.problem.steering import InboxReader
from qedflow.flows.run.stops import DEADLINE, PAUSED, REPLACED, RESUME, SHARE, on_pool
from qedflow.flows.strategies.registry import find_strategy
from qedflow.tasks.desk import Desk
from qedflow.tasks.export import Exported

log = logging.getLogger(__name__)

LAST_COMPILE_SECONDS = 3.0
_LOOK_AGAIN_SECONDS = 1.0
_SHARE_OVERRUN = 1.5
"""A call in flight may finish past the share, within reason."""
_MOOT_ONCE_ACCEPTED = (Stop.DEADLINE, Stop.SHARE, Stop.BUDGET, Stop.EXHAUSTED, Stop.PAUSED)


@dataclass
class Cutoff:
    """When work ends: at the deadline, which a person may move, or when the problem's share is overrun."""

    work_ends_at: float
    share_overrun_at: float = math.inf
    on_move: Callable[[float], float] = lambda ends_at: ends_at
    """Is given the run's new deadline, and says when work then ends."""

    @property
    def at(self) -> float:
        return min(self.work_ends_at, self.share_overrun_at)

    @property
    def status(self) -> Status:
        return DEADLINE if self.work_ends_at <= self.share_overrun_at else SHARE


async def work_for_share(
    desk: Desk,
    deadline: Deadline,
    share: float,
    problems: int,
    halt: "asyncio.Future[Status] | None" = None,
    on_move: Callable[[Deadline], None] = lambda _: None,
    *,
    pooled: bool = False,
) -> Status:
    """``share`` is the seconds from now that it may take, as one of ``problems`` in the run."""

    def move(ends_at: float) -> float:
        on_move(moved := deadline.moved_to(ends_at))
        return moved.work_ends_at

    now = desk.clock.now()
    desk = replace(desk, share_ends_at=now + share, problems=problems)
    cutoff = Cutoff(deadline.work_ends_at, now + share * _SHARE_OVERRUN, move)
    return await work_on(desk, cutoff, halt, pooled=pooled)


async def work_on(
    desk: Desk, cutoff: Cutoff, halt: "asyncio.Future[Status] | None" = None, *, pooled: bool = False
) -> Status:
    """Run the strategy until it ends, the cutoff comes, a person pauses it or ``halt`` gives a reason.

    Then export.
    """
    status = await _until_stopped(desk, cutoff, halt or asyncio.get_running_loop().create_future())
    accepted = desk.recorder.state.accepted
    if accepted is not None and status.stop in _MOOT_ONCE_ACCEPTED:
        status = Status(stop=Stop.ACCEPTED, reason=desk.recorder.state.rulings[accepted.sha256].reason)
    elif status.stop in (Stop.DEADLINE, Stop.SHARE) and (outage := outage_at(desk)):
        status = _cut_short_by(outage, status)
    if pooled:
        status = on_pool(status)
    if status.stop is not Stop.SHARE:  # Otherwise it has another turn.
        desk.client.keep_reserve(False)
    status = status.model_copy(update={"at": desk.clock.now(), "settings_digest": desk.settings.digest})
    with suppress(DiskFullError, FolderBusyError):  # The supervisor makes up for either.
        desk.recorder.commit_now([status])
        await _export(desk)
    return status


def outage_at(desk: Desk) -> Outage | None:
    """One that this problem or the screening has met, and that is not over."""
    outages = latest_outages([desk.recorder.state, desk.screening_state()])
    in_use = desk.settings.endpoints_in_use
    return next((outage for outage in outages if not outage.over and outage.endpoint in in_use), None)


def _cut_short_by(outage: Outage, status: Status) -> Status:
    if status.stop is Stop.SHARE:  # It may be back by the problem's next turn.
        return Status(stop=Stop.SHARE, reason=f"{outage} {status.reason}")
    advice = f"The time ran out meanwhile. Correct that, then: {RESUME} --extend 2h."
    return Status(stop=Stop.ERROR, reason=f"{outage} {advice}")


async def _until_stopped(desk: Desk, cutoff: Cutoff, halt: "asyncio.Future[Status]") -> Status:
    state, guided, timer = desk.recorder.state, GuidedSearch(desk, _strategy), None

    def keep_to_cutoff() -> None:
        # What a share cuts short is finished in the problem's next turn.
        desk.time_budget.ends_at = cutoff.at if cutoff.status is DEADLINE else math.inf
        if timer is not None and not timer.expired():
            timer.reschedule(asyncio.get_running_loop().time() + cutoff.at - desk.clock.now())

    def move_deadline(ends_at: float) -> None:
        cutoff.work_ends_at = cutoff.on_move(ends_at)
        keep_to_cutoff()

    keep_to_cutoff()
    reader = InboxReader(desk, move_deadline, guided.notify)
    await reader.take()
    if state.held:
        return REPLACED if state.replaced else PAUSED
    if cutoff.at <= desk.clock.now():
        return cutoff.status
    desk.client.keep_reserve(True)
    search = asyncio.create_task(_search(desk, cutoff, guided))
    reading = asyncio.create_task(reader.until_paused(search.done) if desk.inbox else asyncio.Event().wait())
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(cutoff.at - desk.clock.now()) as timer:
                ends: list[asyncio.Future[Any]] = [search, reading, halt]
                await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    finally:
        search.cancel()
        reading.cancel()
        await asyncio.wait([search, reading], timeout=2)
    if state.replaced:
        return REPLACED
    if search.done() and not search.cancelled():
        return search.result()
    if reading.done() and not reading.cancelled():
        reading.result()
        return PAUSED
    return halt.result() if halt.done() else cutoff.status


async def _strategy(desk: Desk) -> str:
    opening = desk.recorder.state.opening
    assert opening is not None
    return await by_automation(desk) or await find_strategy(opening.strategy)(desk)


async def _search(desk: Desk, cutoff: Cutoff, guided: GuidedSearch) -> Status:
    """Again, if an instruction came just as it ended, or if formalising withdrew the acceptance."""
    state = desk.recorder.state
    while True:
        if formalising.is_due(desk):
            await formalising.formalise_while_accepted(desk, guided.news)
            if state.accepted is not None:
                return Status(stop=Stop.EXHAUSTED)
        status = await _search_once(desk, cutoff, guided)
        if status.stop is Stop.ERROR or not (guided.has_news or state.asked_to_formalise):
            return status


async def _search_once(desk: Desk, cutoff: Cutoff, guided: GuidedSearch) -> Status:
    try:
        await desk.recorder.commit([Status(at=desk.clock.now(), limits=desk.settings.limits)])
        await desk.exporter.publish_if_possible()
        await prepare(desk)
        reason = await _run_strategy(desk, cutoff, guided)
    except ShareUsedError:
        return SHARE
    except OutOfTimeError as error:
        return Status(stop=Stop.DEADLINE, reason=f"{error} Add --extend to go on.")
    except BudgetSpentError as error:
        return Status(stop=Stop.BUDGET, reason=str(error))
    except QedflowError as error:
        return Status(stop=Stop.ERROR, reason=str(error), lasting=isinstance(error, CannotStartError))
    except Exception as error:
        # A fault of ours or of a user's strategy fails this problem alone, and its answer still ships.
        log.exception("Unexpected error in %s", desk.problem.stem)
        return Status(stop=Stop.ERROR, reason=f"Unexpected {type(error).__name__}: {error}. See state/logs.")
    return Status(stop=Stop.EXHAUSTED, reason=reason)


async def _run_strategy(desk: Desk, cutoff: Cutoff, guided: GuidedSearch) -> str:
    """The partial result is written when the strategy gives up, or beside it when the end is near."""
    state = desk.recorder.state
    strategy = asyncio.ensure_future(guided.run())

    async def partial_in_time() -> None:
        while not strategy.done() and (wait := time_for_partial(desk, cutoff.at) - desk.clock.now()) > 0:
            if not desk.inbox or wait <= _LOOK_AGAIN_SECONDS:
                await asyncio.wait([strategy], timeout=wait)
                break
            await asyncio.wait([strategy], timeout=_LOOK_AGAIN_SECONDS)  # A person may move the deadline.
        interval = max(1.0, (cutoff.at - time_for_partial(desk, cutoff.at)) / 50)
        while not strategy.done() and not has_material(state):
            await asyncio.wait([strategy], timeout=interval)
        if not strategy.done() or isinstance(
            strategy.exception(), ShareUsedError | OutOfTimeError | BudgetSpentError | None
        ):
            await submit_partial(desk)
            while not strategy.done():
                await clear_partial(desk)
                await asyncio.wait([strategy], timeout=interval)
            await clear_partial(desk)

    writing_up = asyncio.create_task(partial_in_time())
    news: asyncio.Task[None] | None = None
    try:
        await asyncio.wait([strategy])
        while state.accepted is None:
            news = asyncio.create_task(guided.news())
            await asyncio.wait([writing_up, news], return_when=asyncio.FIRST_COMPLETED)
            if writing_up.done():
                writing_up.result()
                break
            strategy.exception()  # It is tried again, beside the writing up.
            await asyncio.wait([strategy := asyncio.ensure_future(guided.run())])
        return strategy.result()
    finally:
        tasks = [strategy, writing_up, *filter(None, [news])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _export(desk: Desk) -> None:
    entry = await desk.exporter.publish(LAST_COMPILE_SECONDS)  # First, in case the executor is slow.

    async def shown() -> Exported:
        return Exported(key="export", step="export", entry=entry)

    after = [result.key for result in desk.recorder.state.steps[-1:]]
    await desk.executor.run("export", "export", after, shown, replayed=False)
