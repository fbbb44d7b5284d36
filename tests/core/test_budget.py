import asyncio

import pytest
from running import LIGHT_GATE, PLAIN, assert_complete, qedflow, results, token_log, write_problems
from simulation import Simulator
from workbench import Workbench

PRICED = {"default": {"prices": "deepinfra-kimi-k3"}}


@pytest.fixture
def simulator():
    with Simulator(latency=0, fates={"*": {"solved_in": 3}}) as simulator:
        yield simulator


def served(simulator, measure):
    """By the server's count, not the journal's."""
    usages = [row["usage"] for row in simulator.served()]
    read, cached, written = (
        sum(u[f"{n}_tokens"] or 0 for u in usages) for n in ("input", "cached", "output")
    )
    usd = ((read - cached) * 2.85 + cached * 0.285 + written * 14.25) / 1e6
    return {"tokens": read + written, "output_tokens": written, "usd": usd}[measure]


@pytest.mark.slow
@pytest.mark.parametrize("scope", ["problem", "run"])
@pytest.mark.parametrize(("measure", "amount"), [("tokens", 6000), ("output_tokens", 1300), ("usd", 0.025)])
def test_a_limit_ends_work_holds_on_resume_and_can_be_raised(tmp_path, simulator, scope, measure, amount):
    bench = Workbench(
        tmp_path, simulator.env | LIGHT_GATE, endpoints=PRICED, budget={scope: {measure: amount}}
    )
    asyncio.run(bench.work())
    assert (bench.entry.state, bench.entry.answer) == ("finished", "blank")
    assert f"budget.{scope}.{measure}" in bench.entry.reason
    assert amount / 2 < served(simulator, measure) <= amount

    calls = len(simulator.served())
    asyncio.run(bench.work())
    assert len(simulator.served()) == calls and bench.state.status.stop == "budget"

    bench.configure(budget={scope: {measure: amount * 100}})
    asyncio.run(bench.work())
    assert bench.entry.answer == "accepted" and bench.outcomes("r1/solve") == ["ok"]


@pytest.mark.parametrize(("rented", "cap"), [(False, 2_000_000), (True, 3_000_000)])
def test_only_a_metered_endpoint_is_capped_by_default(tmp_path, simulator, rented, cap):
    simulator.configure(context_length=10_000_000)
    simulator.add_fault("unauthorized")
    endpoints = {"default": {"rented": rented, "sampling": {"max_tokens": 3_000_000}}}
    bench = Workbench(tmp_path, simulator.env, endpoints=endpoints)
    asyncio.run(bench.work())
    assert bench.requests[0].max_tokens == cap


@pytest.mark.slow
def test_two_processes_share_a_run_limit_across_resumes(tmp_path, simulator):
    problems, out = write_problems(tmp_path, "a", "b"), tmp_path / "out"

    def run(**settings):
        env = simulator.env | PLAIN | settings
        code, output = qedflow(tmp_path, "run", problems, "--out", out, env=env)
        assert code == 0, output
        return output

    assert "Budget: 2,500 output tokens per run" in run(QEDFLOW_BUDGET__RUN__OUTPUT_TOKENS="2500")
    # How much of the reserve stays unspent depends on which process asks first.
    assert 2500 / 2 < served(simulator, "output_tokens") <= 2500
    assert all("budget.run.output_tokens" in entry["reason"] for entry in results(out).values())
    assert_complete(out)

    before = token_log(out)
    run(QEDFLOW_BUDGET__RUN__OUTPUT_TOKENS="2500")
    # A resume may use what was left of the reserve, but no more.
    assert all(row in token_log(out) for row in before)
    assert served(simulator, "output_tokens") <= 2500

    assert "Budget: 2,000,000 metered output tokens per problem" in run()
    assert [entry["answer"] for entry in results(out).values()] == ["accepted"] * 2
