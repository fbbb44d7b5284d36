"""Runs that overlap under one ``qedflow serve`` share their endpoints' slots, and keep their own budgets."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from qedflow.core.clock import Clock
from qedflow.core.scheduling.broker import SharedBroker
from qedflow.core.scheduling.slots import Claim, Grant

SLOTS_VARIABLE = "_QEDFLOW_SLOTS"
"""The file in which they count slots. ``serve`` sets it for every process that it starts."""


def open_broker(path: Path, clock: Clock) -> SharedBroker:
    common = os.environ.get(SLOTS_VARIABLE)
    return _OverlappingBroker(path, Path(common), clock) if common else SharedBroker(path, clock)


class _OverlappingBroker(SharedBroker):
    """A call takes its budget from its run, and then its slot from the file that all the runs use."""

    def __init__(self, path: Path, common: Path, clock: Clock) -> None:
        super().__init__(path, clock)
        self._common = SharedBroker(common, clock)

    @asynccontextmanager
    async def hold(self, claim: Claim) -> AsyncIterator[Grant]:
        async with super().hold(claim) as grant:
            if grant.replica is None:
                yield grant
                return
            only_a_slot = {"problem": f"{self._path} {claim.problem}", "limits": ()}
            async with self._common.hold(claim.model_copy(update=only_a_slot)) as slot:
                yield grant.model_copy(update={"replica": slot.replica})

    def close(self) -> None:
        self._common.close()
        super().close()
