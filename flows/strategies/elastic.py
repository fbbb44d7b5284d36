"""How wide a search is: until the slots are full, or as far as the budget allows."""

import asyncio
import math
from collections.abc import Coroutine
from dataclasses import replace
from typing import Any, TypeVar

from qedflow.core.config.settings import DecomposeSettings, PopulationSettings, PortfolioSettings
from qedflow.core.errors import CallFailedError
from qedflow.core.frozen import Frozen
from qedflow.core.scheduling.estimates import fills_slots, metered_width
from qedflow.core.scheduling.slots import on_claim, on_uptake
from qedflow.flows.branches import SET_ASIDE, Branches
from qedflow.tasks.desk import Desk

T = TypeVar("T")

_MOST_FAILURES_IN_A_ROW = 3
_NARROW_SHARE = 0.1
"""Of a problem's time, the most that it spends below its full width."""


def fixed_width(desk: Desk) -> int | None:
    """Attempts at once, unless the free slots decide that."""
    settings = desk.settings
    return settings.population.width or (
        None if fills_slots(settings) else metered_width(settings, desk.problems)
    )


class ElasticBranches(Branches[T]):
    """On rented nodes it keeps a few branches waiting for a slot, and starts another as each is taken up.

    So no problem needs to know of the others: the broker shares the slots among those that wait. A branch
    that waits for its reviews counts too, or a server that is short of memory would be sent ever more.
    """

    def __init__(self, desk: Desk, key: str) -> None:
        super().__init__(desk.recorder, key)
        self._desk = desk
        self._waiting: set[str] = set()
        self._vital: set[str] = set()
        self._changed = asyncio.Event()
        self._failures_in_a_row = 0
        self._closed = False
        now, ends_at = desk.clock.now(), min(desk.time_budget.ends_at, desk.share_ends_at)
        self._narrow_until = (
            -math.inf if fills_slots(desk.settings) else now + _NARROW_SHARE * (ends_at - now)
        )

    def start(self, name: str, work: Coroutine[Any, Any, T], *, vital: bool = False) -> None:
        """If a ``vital`` branch fails, further attempts would be of no use."""

        def waits() -> None:
            if not vital and not task.done():
                self._waiting.add(name)

        def taken_up(*_: object) -> None:
            self._waiting.discard(name)
            self._changed.set()

        claim, uptake = on_claim.set(waits), on_uptake.set(taken_up)
        super().start(name, work)
        on_claim.reset(claim)
        on_uptake.reset(uptake)
        task = self._tasks[name]
        task.add_done_callback(taken_up)
        (self._vital if vital else self._waiting).add(name)

    def take(self, name: str) -> T:
        self._failures_in_a_row = 0
        return super().take(name)

    async def vacancy(self, enough: float) -> bool:
        """A signal: another attempt should start. While there is time to spare, ``enough`` run at once."""
        desk, width = self._desk, fixed_width(self._desk)
        # Compiling holds no slot, so a slow machine would otherwise pile up drafts without end.
        most = width or 2 + await desk.client.capacity(desk.settings.endpoint_for("solve")) * 3 // 2
        while not self._closed and self._failures_in_a_row < _MOST_FAILURES_IN_A_ROW:
            self._changed.clear()
            has_room = len(self) < most and (width is not None or len(self._waiting) < 2 + len(self) // 8)
            delay = self._narrow_until - desk.clock.now()
            held_back = has_room and len(self) >= enough and delay > 0 and not desk.time_budget.hurried
            if has_room and not held_back and desk.recorder.state.accepted is None:
                return self._has_time_for_attempt()
            if not self._tasks:
                break
            try:
                async with asyncio.timeout(delay if held_back and delay < math.inf else None):
                    await self._changed.wait()
            except TimeoutError:
                self._narrow_until = -math.inf
        return False

    async def deadline_is_near(self) -> bool:
        """A signal: the deadline is near, or nothing is left to wait for."""
        while self._tasks and not self._desk.time_budget.hurried:
            self._changed.clear()
            await self._changed.wait()
        return True

    def _has_time_for_attempt(self) -> bool:
        try:
            self._desk.require_time_for_attempt()
        except SET_ASIDE as error:
            self._set_aside("", error)
        return not self._closed

    def _set_aside(self, name: str, error: BaseException) -> None:
        self._failures_in_a_row += 1
        if not self._closed and (name in self._vital or not isinstance(error, CallFailedError)):
            self._closed = True
            self._failures.insert(0, error)  # This is why the search ends, whatever else failed.
        else:
            self._failures.append(error)
        self._changed.set()


class _PathSettings(Frozen):
    population: PopulationSettings
    portfolio: PortfolioSettings
    decompose: DecomposeSettings


async def with_first_settings(desk: Desk) -> Desk:
    """The settings that decide a search's path stay as they first were, so that a resume retraces it."""
    now, width = desk.settings, fixed_width(desk)

    def scaled(count: int, waves: int) -> int:
        """A narrow search cannot afford a wide one's counts."""
        return count if width is None else min(count, waves * width)

    sizes = {"size": scaled(now.population.size, 2), "patience": scaled(now.population.patience, 1)}
    counts = {
        "oneshots": scaled(now.portfolio.oneshots, 1),
        "stall_after": scaled(now.portfolio.stall_after, 3),
    }
    if desk.problem.in_lean:  # Lean says the same each time that it is asked.
        sizes["verifications"] = 1
        now = now.model_copy(update={"decompose": now.decompose.model_copy(update={"reviews": 1})})
    wanted = _PathSettings(
        population=now.population.model_copy(update=sizes),
        portfolio=now.portfolio.model_copy(update=counts),
        decompose=now.decompose,
    )
    first = _PathSettings.model_validate_json(await desk.recorder.decide("shape", wanted.model_dump_json()))
    # A search that the first release began has no such setting, and started at full width.
    start_small = first.portfolio.start_small and "start_small" in first.portfolio.model_fields_set
    sections = {
        "population": first.population.model_copy(
            update=now.population.model_dump(include={"width", "rounds"})
        ),
        "portfolio": first.portfolio.model_copy(update={"start_small": start_small}),
        "decompose": first.decompose.model_copy(
            update=now.decompose.model_dump(include={"replans", "repairs"})
        ),
    }
    return replace(desk, settings=now.model_copy(update=sections))
