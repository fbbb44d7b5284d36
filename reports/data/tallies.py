"""A journal's calls to each endpoint, as sums that can be added to another journal's."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from qedflow.core.chat import Usage
from qedflow.core.frozen import Frozen
from qedflow.core.journal.records import Attempt
from qedflow.core.scheduling.prices import Prices
from qedflow.reports.data.tokens import Totals, known_sum


class Tally(Frozen):
    totals: Totals
    seconds: float
    """Of the attempts whose output was counted."""
    counted: int
    """Attempts with counts of both input and output."""
    priced: int
    usd: float | None
    estimated_usd: float | None
    """For the attempts that ``usd`` leaves out."""
    ended_at: float


def tally_by_endpoint(attempts: Iterable[Attempt], prices: Prices | None = None) -> dict[str, Tally]:
    """``prices`` replace those that the attempts were charged at."""
    groups = defaultdict(list)
    for attempt in attempts:
        groups[attempt.endpoint_name].append(attempt)
    return {name: _tally(own, prices) for name, own in groups.items()}


def totals_of(tallies: Sequence[Tally]) -> Totals:
    parts = [tally.totals for tally in tallies]
    output, seconds = known_sum(it.output_tokens for it in parts), sum(it.seconds for it in tallies)
    return Totals(
        attempts=sum(it.attempts for it in parts),
        failed=sum(it.failed for it in parts),
        unreported=sum(it.unreported for it in parts),
        input_tokens=known_sum(it.input_tokens for it in parts),
        cached_tokens=known_sum(it.cached_tokens for it in parts),
        output_tokens=output,
        reasoning_tokens=known_sum(it.reasoning_tokens for it in parts),
        usd=known_sum(it.usd for it in parts),
        estimated_usd=known_sum(it.estimated_usd for it in parts),
        unpriced=sum(it.unpriced for it in parts),
        tokens_per_s=output / seconds if output is not None and seconds > 0 else None,
    )


def _tally(attempts: list[Attempt], prices: Prices | None) -> Tally:
    costs = [prices.cost(it.usage) if prices else it.usd for it in attempts]
    with_output = [it for it in attempts if it.usage.output_tokens is not None]
    return Tally(
        totals=Totals.of(attempts),
        seconds=sum(it.at - it.started_at for it in with_output),
        counted=sum(it.usage.input_tokens is not None for it in with_output),
        priced=len(costs) - costs.count(None),
        usd=known_sum(costs),
        estimated_usd=known_sum(_estimate(it, prices) for it in attempts),
        ended_at=max(it.at for it in attempts),
    )


def _estimate(attempt: Attempt, prices: Prices | None) -> float | None:
    if prices is None:
        return attempt.estimated_usd
    tokens, output = int(attempt.charge.tokens), int(attempt.charge.output_tokens)
    if not tokens or prices.cost(attempt.usage) is not None:
        return None
    return prices.cost(Usage(input_tokens=tokens - output, output_tokens=output))
