"""Trying the endpoints before any work rests on them."""

from collections.abc import Iterable, Sequence
from contextlib import aclosing
from typing import TYPE_CHECKING

from qedflow.core.chat import Outcome
from qedflow.core.clock import SystemClock
from qedflow.core.config.settings import Settings
from qedflow.core.errors import InputError
from qedflow.core.journal.records import Attempt
from qedflow.serving.client.preflight import Probe, probe_replicas
from qedflow.serving.transport.http import HttpTransport

if TYPE_CHECKING:
    pass


async def probe_endpoints(settings: Settings) -> list[Probe]:
    async with aclosing(HttpTransport(settings.timeouts, SystemClock())) as transport:
        return await probe_replicas(settings, transport) if settings.endpoints else []


def refuse_mixing(
    place: object, earlier: Iterable[Attempt], probes: Sequence[Probe], label: bool | None
) -> None:
    """A run never turns from simulated to real, or back. One simulated endpoint makes it all simulated.

    ``label`` is whether it is known to be simulated, which spares reading its journals.
    """
    simulated = any(probe.info.simulated for probe in probes)
    if simulated == label or all(probe.fault for probe in probes):
        return
    kinds = {attempt.simulated for attempt in earlier if attempt.outcome is Outcome.OK}
    if kinds and any(kinds) != simulated:
        was, now = ("real", "simulated") if simulated else ("simulated", "real")
        raise InputError(
            f"{place} holds a {was} run, and this endpoint is {now}. To go on would mix real and simulated "
            "replies. Choose another --out."
        )
