"""The figures of a rehearsal."""

from collections import Counter

from qedflow.core.chat import Outcome
from qedflow.core.config.settings import Settings
from qedflow.core.frozen import Frozen
from qedflow.core.gate.outcomes import ProblemOutcome
from qedflow.core.journal.records import Attempt, Phase, Stop
from qedflow.core.output.results import Answer, explain
from qedflow.evals.rehearsal.bottleneck import Bottleneck, find_bottleneck
from qedflow.evals.rehearsal.run import Rehearsal, RehearsedProblem
from qedflow.reports.data.results import current_result
from qedflow.simulator.manuscripts import Truth, read_truth
from qedflow.simulator.virtual.node import VirtualNode


class NodeUse(Frozen):
    """Over the time that it was up while any problem was open."""

    replica: str
    slots: int
    hours: float
    slot_use: float
    kv_tokens: int
    kv_use: float
    """The share of the KV pool that running requests held, on average."""
    states: int | None
    prefill_share: float
    """Of its time."""
    tokens_per_s: float
    most_requests: int
    retractions: int


class ProblemForecast(Frozen):
    id: str
    state: Phase
    stop: Stop | None
    answer: Answer
    outcome: ProblemOutcome
    conditions: tuple[str, ...]
    truth: Truth | None
    """Of the accepted manuscript."""
    hours_to_acceptance: float | None
    output_tokens: int
    reason: str


class Forecast(Frozen):
    simulated: bool = True
    slot_use: float
    node_tokens_per_s: float
    """Of the slowest node."""
    cache_share: float
    uncached_per_output: float
    accepted: int
    wrongly_accepted: int
    failed: int
    earlier_turns_cached: float | None
    """None if no conversation continued."""
    bottleneck: Bottleneck | None
    """None without a rented node."""
    profile: str
    strategy: str
    hours: float
    attempts: dict[Outcome, int]
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    abandoned_tokens: int
    """Output of calls that never ended. The nodes' speed includes it, and ``output_tokens`` does not."""
    token_usd: float | None
    gpu_hours: float | None
    gpu_usd: float | None
    nodes: tuple[NodeUse, ...]
    problems: tuple[ProblemForecast, ...]
    assumptions: tuple[str, ...]


def forecast(rehearsal: Rehearsal) -> Forecast:
    settings, traffic = rehearsal.scenario.settings, rehearsal.transport.traffic
    attempts = [attempt for recorder in rehearsal.recorders for attempt in recorder.state.attempts]
    read = sum(attempt.usage.input_tokens or 0 for attempt in attempts)
    cached = sum(attempt.usage.cached_tokens or 0 for attempt in attempts)
    written = _output_tokens(attempts)
    priced = [attempt.usd for attempt in attempts if attempt.usd is not None]
    nodes = tuple(_node_use(url, node) for url, node in rehearsal.nodes.items())
    problems = tuple(_outcome(rehearsed, rehearsal) for rehearsed in rehearsal.problems)
    hours = (rehearsal.ended_at - rehearsal.deadline.started_at) / 3600
    gpu_hours, gpu_usd = _rent(settings, hours)
    slot_use = _ratio(
        sum(node.meter.busy_slot_seconds for node in rehearsal.nodes.values()),
        sum(node.meter.seconds * node.hardware.slots for node in rehearsal.nodes.values()),
    )
    kv_use = max((node.kv_use for node in nodes), default=0)
    turns = _ratio(traffic.earlier_turns_cached, traffic.earlier_turns) if traffic.earlier_turns else None
    return Forecast(
        slot_use=slot_use,
        node_tokens_per_s=min((node.tokens_per_s for node in nodes), default=0),
        cache_share=_ratio(cached, read),
        uncached_per_output=_ratio(read - cached, written),
        accepted=sum(problem.answer is Answer.ACCEPTED for problem in problems),
        wrongly_accepted=sum(problem.truth not in (None, Truth.SOUND) for problem in problems),
        failed=sum(problem.state is Phase.FAILED for problem in problems),
        earlier_turns_cached=turns,
        bottleneck=find_bottleneck(rehearsal.scenario, slot_use, kv_use, turns) if nodes else None,
        profile=rehearsal.scenario.profile.name,
        strategy=settings.run.strategy,
        hours=round(hours, 3),
        attempts=dict(Counter(attempt.outcome for attempt in attempts).most_common()),
        input_tokens=read,
        cached_tokens=cached,
        output_tokens=written,
        abandoned_tokens=traffic.abandoned_tokens,
        token_usd=round(sum(priced), 2) if priced else None,
        gpu_hours=gpu_hours,
        gpu_usd=gpu_usd,
        nodes=nodes,
        problems=problems,
        assumptions=rehearsal.scenario.assumptions,
    )


def _node_use(url: str, node: VirtualNode) -> NodeUse:
    meter = node.meter
    return NodeUse(
        replica=url,
        slots=node.hardware.slots,
        hours=_ratio(meter.seconds, 3600),
        slot_use=_ratio(meter.busy_slot_seconds, meter.seconds * node.hardware.slots),
        kv_tokens=node.hardware.kv_tokens,
        kv_use=_ratio(meter.held_token_seconds, meter.seconds * node.hardware.kv_tokens),
        states=node.hardware.states,
        prefill_share=_ratio(meter.prefill_seconds, meter.seconds),
        tokens_per_s=round(_ratio(meter.output_tokens, meter.seconds), 1),
        most_requests=meter.most_requests,
        retractions=meter.retractions,
    )


def _outcome(rehearsed: RehearsedProblem, rehearsal: Rehearsal) -> ProblemForecast:
    state, run = rehearsed.recorder.state, rehearsal.scenario.settings.run
    answer, outcome, conditions, _ = current_result(state, run)
    truth = read_truth(rehearsed.recorder.journal.text(state.accepted.sha256)) if state.accepted else None
    took = rehearsed.accepted_at and _ratio(rehearsed.accepted_at - rehearsal.deadline.started_at, 3600)
    return ProblemForecast(
        id=rehearsed.problem.id,
        state=state.phase,
        stop=state.status.stop if state.status else None,
        answer=answer,
        outcome=outcome,
        conditions=conditions,
        truth=truth,
        hours_to_acceptance=took,
        output_tokens=_output_tokens(state.attempts),
        reason=explain(state, answer),
    )


def _rent(settings: Settings, hours: float) -> tuple[float | None, float | None]:
    """GPU-hours and their price. A node is paid for while it is down, too."""
    endpoints = [settings.endpoints[name] for name in settings.endpoints_in_use]
    rented = {url: endpoint for endpoint in endpoints if endpoint.gpus for url in endpoint.base_url}.values()
    gpu_hours = sum(hours * (endpoint.gpus or 0) for endpoint in rented)
    usd = sum(hours * (endpoint.gpus or 0) * (endpoint.gpu_hour_usd or 0) for endpoint in rented)
    return round(gpu_hours, 2) if gpu_hours else None, round(usd, 2) if usd else None


def _output_tokens(attempts: list[Attempt]) -> int:
    return sum(attempt.usage.output_tokens or 0 for attempt in attempts)


def _ratio(part: float, whole: float) -> float:
    return round(part / whole, 4) if whole else 0.0
