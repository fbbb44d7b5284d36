"""What a run cost, in two ways: by the token, and by the GPU-hour."""

import re
from collections.abc import Iterator
from decimal import Decimal

from qedflow.core.frozen import Frozen
from qedflow.core.scheduling.prices import Prices
from qedflow.reports.data.summary import AnyRun
from qedflow.reports.data.tallies import Tally, tally_by_endpoint, totals_of
from qedflow.reports.data.tokens import known_sum, timestamp
from qedflow.reports.data.view import RunView

_COUNT = re.compile(r"((?:\d{1,3}(?:,\d{3})+|\d+(?:_\d+)*)(?:\.\d+)?(?:e\+?\d{1,2})?) ?([kmbg]?)", re.ASCII)
_SCALES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9}
_LARGEST_COUNT = 10**18


def parse_count(text: str) -> int:
    """``715.554M``, ``48,700,000`` or ``1e6``. A decimal comma is refused, not read as thousands."""
    match = _COUNT.fullmatch(text.strip().lower())
    count = Decimal(match[1].replace(",", "")) * _SCALES[match[2]] if match else None
    if count is None or count > _LARGEST_COUNT or count % 1:
        raise ValueError(
            f"{text!r} is not a whole number of tokens; write it like 715.554M, 48,700,000 or 1e6"
        )
    return int(count)


class EndpointCost(Frozen):
    endpoint: str
    rented: bool
    attempts: int
    unreported: int
    """Attempts without token counts."""
    unpriced: int
    """Attempts with counts, but no price."""
    input_tokens: int | None
    cached_tokens: int | None
    output_tokens: int | None
    token_usd: float | None
    estimated_usd: float | None
    """The part of ``token_usd`` that is an estimate, for attempts without token counts."""
    gpus: int | None
    """Over all its replicas."""
    gpu_hours: float | None
    gpu_hour_usd: float | None
    gpu_usd: float | None


class RunCost(Frozen):
    usd: float | None
    """The token cost; without one, the GPU-hour cost."""
    token_usd: float | None
    estimated_usd: float | None
    gpu_usd: float | None
    gpu_hours: float | None
    billed_usd: float | None
    """GPU-hours on rented endpoints and tokens on the others. None if any of those is unknown."""
    hours: float
    counted_from: str
    counted_to: str
    unreported: int
    unpriced: int
    simulated: bool
    endpoints: tuple[EndpointCost, ...]


def run_cost(
    view: RunView,
    now: float,
    *,
    running: bool,
    prices: Prices | None = None,
    gpu_hour_usd: float | None = None,
) -> RunCost:
    """``prices`` and ``gpu_hour_usd`` replace the configured ones."""
    tallies = [tally_by_endpoint(spender.attempts, prices) for spender in view.spenders]
    return cost_of(view, tallies, now, running=running, gpu_hour_usd=gpu_hour_usd)


def cost_of(
    view: AnyRun,
    tallies: list[dict[str, Tally]],
    now: float,
    *,
    running: bool,
    gpu_hour_usd: float | None = None,
) -> RunCost:
    start = view.manifest.deadline.started_at
    # Not the statuses: an export may write one days after the nodes were given back.
    steps = [problem.last_step_at for problem in view.problems.values()]
    calls = [tally.ended_at for own in tallies for tally in own.values()]
    end = max(start, now) if running else max([start, *steps, *calls])
    hours = (end - start) / 3600
    lines = tuple(_by_endpoint(view, tallies, hours, gpu_hour_usd))
    token_usd, gpu_usd = (
        known_sum(line.token_usd for line in lines),
        known_sum(line.gpu_usd for line in lines),
    )
    bills = [
        line.gpu_usd if line.rented else None if line.unpriced else line.token_usd
        for line in lines
        if line.rented or line.attempts
    ]
    return RunCost(
        usd=gpu_usd if token_usd is None else token_usd,
        token_usd=token_usd,
        estimated_usd=known_sum(line.estimated_usd for line in lines),
        gpu_usd=gpu_usd,
        gpu_hours=known_sum(line.gpu_hours for line in lines),
        billed_usd=None if None in bills else known_sum(bills),
        hours=hours,
        counted_from=timestamp(start),
        counted_to=timestamp(end),
        unreported=sum(line.unreported for line in lines),
        unpriced=sum(line.unpriced for line in lines),
        simulated=view.simulated,
        endpoints=lines,
    )


def _by_endpoint(
    view: AnyRun, tallies: list[dict[str, Tally]], hours: float, gpu_hour_usd: float | None
) -> Iterator[EndpointCost]:
    configured = view.settings.endpoints
    names = [
        *(view.settings.endpoints_in_use if configured else ()),
        *(name for it in tallies for name in it),
    ]
    counted: set[str] = set()
    for name in dict.fromkeys(names):
        endpoint, own = configured.get(name), [it[name] for it in tallies if name in it]
        reported, estimated = sum(it.counted for it in own), known_sum(it.estimated_usd for it in own)
        gpus = None
        if endpoint is not None and endpoint.gpus is not None:
            # Two endpoints may name one server, which is rented once.
            gpus = endpoint.gpus * len(set(endpoint.base_url) - counted)
            counted.update(endpoint.base_url)
        rate = gpu_hour_usd or (endpoint.gpu_hour_usd if endpoint else None)
        totals = totals_of(own)
        yield EndpointCost(
            endpoint=name,
            rented=endpoint is not None and endpoint.rented,
            attempts=totals.attempts,
            unreported=totals.attempts - reported,
            unpriced=reported - sum(it.priced for it in own),
            input_tokens=totals.input_tokens,
            cached_tokens=totals.cached_tokens,
            output_tokens=totals.output_tokens,
            token_usd=known_sum([*(it.usd for it in own), estimated]),
            estimated_usd=estimated,
            gpus=gpus,
            gpu_hours=None if gpus is None else gpus * hours,
            gpu_hour_usd=rate,
            gpu_usd=None if gpus is None or rate is None else gpus * hours * rate,
        )
