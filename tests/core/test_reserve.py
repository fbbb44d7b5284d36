"""Every kind of limit keeps back enough to check and write up what exists. All in virtual time."""

import pytest
from scripted_model import scripted_bench

from qedflow.core.gate.planting import LEAD, Measurement
from qedflow.core.problems.problem import Problem
from qedflow.core.scheduling.budget import Account, Limit, Reserve, Spend
from qedflow.core.scheduling.reserve import account_with_reserve
from qedflow.core.scheduling.slots import Claim, Ticket, dispatch
from qedflow.evals.rehearsal.run import rehearse
from qedflow.evals.rehearsal.scenario import Scenario, rehearsal_settings
from qedflow.simulator.options import Options

WORKER = {"base_url": "https://worker.invalid/v1", "model": "worker", "prices": "deepinfra-kimi-k3"}
DEAR = {"base_url": "https://dear.invalid/v1", "model": "dear", "prices": {"input": 15, "output": 75}}
OPEN = {"partial": True}
slow = pytest.mark.slow


def play(fates, *, endpoints=(), run=(), **sections):
    """Each problem's answer and spending."""
    flags = {"endpoints": {"default": WORKER, **dict(endpoints)}, "run": {"deadline": "400h", **dict(run)}}
    settings = rehearsal_settings(None, {}, flags | sections)
    model = Options(fates={f"p{n}": fate for n, fate in enumerate(fates)}, reasoning_size=0, editing_rate=0)
    problems = [Problem(id=name, latex=f"Prove {name}.", stem=name) for name in model.fates]
    with rehearse(problems, Scenario(settings, model)) as rehearsal:
        states = [rehearsed.recorder.state for rehearsed in rehearsal.problems]
        for limit in settings.limits:
            spent = [recorder.state.spend.amount(limit.measure) for recorder in rehearsal.recorders]
            assert (sum if limit.scope == "run" else max)(spent) <= limit.amount * 1.01
    answers = ["accepted" if it.accepted else "partial" if it.partial else "blank" for it in states]
    return answers, [state.spend for state in states]


@pytest.mark.parametrize("budget", [{"run": {"usd": 80}}, {"problem": {"usd": 40}}])
def test_two_open_problems_get_checked_partial_results_for_eighty_dollars(budget):
    answers, spends = play([OPEN] * 2, budget=budget)
    assert answers == ["partial"] * 2 and sum(spend.usd for spend in spends) > 48


@slow
@pytest.mark.parametrize(
    "budget",
    [
        {},
        {"run": {"tokens": 10_000_000}},
        {"run": {"output_tokens": 6_000_000}},
        {"problem": {"tokens": 4_000_000}},
        {"problem": {"output_tokens": 3_000_000}},
        {"run": {"usd": 70, "tokens": 50_000_000}, "problem": {"usd": 45, "output_tokens": 9_000_000}},
    ],
)
def test_every_kind_of_limit_leaves_enough_for_a_partial_result(budget):
    assert play([OPEN] * 2, budget=budget)[0] == ["partial"] * 2


@slow
@pytest.mark.parametrize("strategy", ["rlcr", "population", "oneshot"])
def test_every_strategy_leaves_enough_for_a_partial_result(strategy):
    endless = OPEN | {"progress": ["advanced"]}
    assert play([endless] * 2, run={"strategy": strategy}, budget={"run": {"usd": 70}})[0] == ["partial"] * 2


@slow
def test_a_decomposition_leaves_enough_to_write_up_its_checked_lemmas():
    assert play([OPEN], run={"strategy": "decompose"}, budget={"run": {"usd": 45}})[0] == ["partial"]


@slow
def test_a_wide_search_leaves_enough_though_its_calls_are_in_flight():
    assert play([OPEN] * 2, population={"width": 40}, budget={"run": {"usd": 80}})[0] == ["partial"] * 2


@slow
def test_a_dear_referee_is_reserved_for_at_its_own_prices():
    terms = {"endpoints": {"dear": DEAR}, "gate": {"referees": ["dear"]}}
    assert play([OPEN], budget={"run": {"usd": 110}}, **terms)[0] == ["partial"]


@slow
def test_queued_problems_keep_their_shares_and_get_what_a_solved_one_leaves():
    fates = [{"solved_in": 1}, OPEN, OPEN]
    answers, spends = play(fates, run={"max_live": 1}, budget={"run": {"usd": 135}})
    assert answers == ["accepted", "partial", "partial"]
    _, apart = play(fates, run={"max_live": 1}, budget={"problem": {"usd": 45}})
    assert sum(spend.usd for spend in spends[1:]) > sum(spend.usd for spend in apart[1:])


def tokens(count):
    return Spend(output_tokens=count)


def account(spent, used=0):
    costs = {"spare": tokens(0), "review": tokens(0), "screening": tokens(0), "usual_reply": 500}
    return Account(output_tokens=spent, reserve=Reserve(needed=tokens(2000), used=tokens(used), **costs))


@pytest.mark.parametrize(
    ("searches", "other", "granted"),
    [
        (True, account(2000), 2000),  # It leaves both reserves.
        (False, account(2000), 4000),  # It may use its own.
        (False, account(2000, used=1500), 5500),
        (False, Account(output_tokens=2000), 6000),  # The other has stopped.
        (False, account(5500), 2000),  # Too little for both, so whoever asks may still use its own.
        (True, account(3600), 0),  # Less than a usual reply.
        (True, Account(waiting=True), 1000),  # The other has yet to start, and keeps its half.
    ],
)
def test_a_call_leaves_the_reserves_that_are_not_its_to_use(searches, other, granted):
    limit = Limit(scope="run", measure="output_tokens", amount=10_000, setting="budget.run.output_tokens")
    terms = {"max_tokens": 9000, "per_token": tokens(1), "limits": (limit,), "hold_for": 1}
    ticket = Ticket(1, Claim(problem="own", priority=0, replicas={"a": 1}, searches=searches, **terms))
    dispatch([ticket], {"own": account(2000), "other": other})
    assert ticket.grant.max_tokens == granted
    assert ticket.grant.kept_back == (other.reserve is not None or other.waiting)


async def test_the_reserve_follows_the_latest_measurement_of_the_referees(tmp_path):
    bench = scripted_bench(tmp_path, options={"fates": {"*": OPEN}}, rlcr={"max_rounds": 1})
    await bench.work()

    state = bench.state

    def needed(*misses):
        state.measurements[:] = (
            Measurement(family=state.solutions[0].family, shown=LEAD + 2 * n, caught=LEAD + n, missed=n)
            for n in misses
        )
        return account_with_reserve(rehearsal_settings(None, {}, flags), state).reserve.needed.tokens

    flags = {"endpoints": {"default": WORKER | {"model": "kimi-k3"}}, "budget": {"run": {"usd": 80}}}
    assert needed(0) == needed(9, 0) < needed() < needed(9)
