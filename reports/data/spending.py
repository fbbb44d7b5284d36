"""What a run is spending, on tokens and on rented GPUs, and which of those GPUs stand idle."""

from qedflow.core.durations import format_duration
from qedflow.core.frozen import Frozen
from qedflow.reports.data.cost import cost_of
from qedflow.reports.data.summary import AnyRun
from qedflow.reports.data.tokens import known_sum, sum_text, usd_text
from qedflow.reports.data.view import RunView


class Spending(Frozen):
    usd: float | None
    """The two below, as far as their prices are known."""
    token_usd: float | None
    """On metered endpoints. A rented endpoint's tokens cost nothing more."""
    gpu_usd: float | None
    """On rented endpoints, busy or not."""
    gpu_hours: float | None
    counted_from: str
    counted_to: str
    """GPU-hours count from the run's first start to now, or to its last work once it has stopped."""
    seconds: float
    running: bool
    unpriced: tuple[str, ...]
    """The endpoints that ``usd`` leaves out, in whole or in part."""
    unpriced_calls: int
    """Those that ``token_usd`` leaves out."""

    def __str__(self) -> str:
        text = f"Spent: {sum_text(self.usd, len(self.unpriced))}"
        if self.gpu_hours is not None:
            span = f"the {format_duration(self.seconds)} from the run's start to "
            hours = f"{self.gpu_hours:,.1f} GPU-hours in {span}{'now' if self.running else 'its last work'}"
            if self.token_usd is None:
                text = f"Spent: {hours}" if self.gpu_usd is None else f"{text} on {hours}"
            else:
                price = "" if self.gpu_usd is None else f"{usd_text(self.gpu_usd)} on "
                text += f" ({sum_text(self.token_usd, self.unpriced_calls)} on tokens, and {price}{hours})"
        return f"{text}." + (f" No price is known for: {', '.join(self.unpriced)}." if self.unpriced else "")


class IdleNode(Frozen):
    """A rented replica with no call of this run in flight."""

    endpoint: str
    address: str
    since: float
    """The end of its last call, or else the run's first start."""
    usd_per_hour: float | None


def spending(view: AnyRun, now: float, *, running: bool) -> Spending:
    """It reads every attempt of a view, so ask now and then. ``budget_uses`` says how near a budget is."""
    cost = cost_of(view, [spender.tallies for spender in view.spenders], now, running=running)
    rented = [line for line in cost.endpoints if line.rented]
    metered = [line for line in cost.endpoints if not line.rented]
    token_usd = known_sum(line.token_usd for line in metered)
    gpu_usd = known_sum(line.gpu_usd for line in rented)
    return Spending(
        usd=known_sum([token_usd, gpu_usd]),
        token_usd=token_usd,
        gpu_usd=gpu_usd,
        gpu_hours=known_sum(line.gpu_hours for line in rented),
        counted_from=cost.counted_from,
        counted_to=cost.counted_to,
        seconds=round(cost.hours * 3600, 1),
        running=running,
        unpriced_calls=sum(line.unpriced for line in metered),
        unpriced=tuple(
            line.endpoint
            for line in cost.endpoints
            if (line.gpu_usd is None if line.rented else line.unpriced)
        ),
    )


def idle_nodes(view: RunView) -> list[IdleNode]:
    """Each address once. One is idle between any two calls, so look at ``since`` before you tell anyone."""
    endpoints = view.settings.endpoints
    rented = [
        name for name in (view.settings.endpoints_in_use if endpoints else ()) if endpoints[name].rented
    ]
    used_until: dict[tuple[str, str], float] = {}
    for problem in view.spenders if rented else ():
        calls = [(attempt.endpoint_name, attempt.replica, attempt.at) for attempt in problem.attempts]
        if problem.live:
            calls += [(it.endpoint_name, it.replica, float("inf")) for it in problem.state.in_flight.values()]
        for name, replica, at in calls:
            used_until[name, replica] = max(at, used_until.get((name, replica), at))
    idle: dict[str, IdleNode] = {}
    for name in rented:
        endpoint = endpoints[name]
        for address in endpoint.base_url:
            # An address that was mended during the run is not in its settings, and may replace any of them.
            ends = (
                at
                for (called, replica), at in used_until.items()
                if replica == address or (called == name and replica not in endpoint.base_url)
            )
            if (since := max([view.manifest.deadline.started_at, *ends])) != float("inf"):
                rate = (endpoint.gpus or 0) * (endpoint.gpu_hour_usd or 0) or None
                idle.setdefault(
                    address, IdleNode(endpoint=name, address=address, since=since, usd_per_hour=rate)
                )
    return list(idle.values())
