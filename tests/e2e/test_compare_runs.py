"""``qedflow compare`` as real processes, against the simulator."""

import json
import shutil
from collections import Counter
from pathlib import Path

import httpx
import pytest
from browser import chromium_page
from running import PLAIN, Command, qedflow, token_log, wait_for, write_problems
from simulation import Simulator

from qedflow.core.config.settings import Settings
from qedflow.core.output.folder import OutputFolder
from qedflow.evals.comparison.running import compare_runs
from qedflow.flows.run.series import Series

EXAMPLES = Path(__file__).parents[2] / "examples"
RENTED = "[endpoints.default]\nrented = true\ngpus = 1\ngpu_hour_usd = 1\n"


def kill_in_the_second_run(simulator, command, out):
    """While a call hangs, after others of that run have finished."""
    wait_for(lambda: "(2 of" in command.output or command.process.poll() is not None, "the second run", 300)
    assert command.process.poll() is None, command.output
    before = len(simulator.served())
    wait_for(lambda: any(row["role"] == "scope" for row in simulator.served()[before:]), "a scope check", 300)
    command.kill_all()
    assert not (out / "comparison.json").exists()


def assert_nothing_was_paid_twice(simulator, out):
    """Each reply that was delivered is in one token log, unless the kill came before it was journaled."""
    logs = [token_log(path.parent) for path in out.glob("runs/**/token_usage.jsonl")]
    for rows in logs:
        assert max(Counter((r["problem"], r["task"]) for r in rows if r["outcome"] == "ok").values()) == 1
    logged = Counter((r["problem"], r["task"]) for rows in logs for r in rows)
    assert not Counter((r["problem"], r["task"]) for r in simulator.served() if r["delivered"]) - logged


@pytest.mark.slow
def test_a_killed_experiment_resumes_with_the_time_it_had_left_and_pays_for_nothing_twice(tmp_path):
    write_problems(tmp_path, "p")
    file, out = tmp_path / "trial.toml", tmp_path / "out" / "trial"
    file.write_text('[experiment]\nproblems = "problems.json"\nstrategies = ["bare", "rlcr"]\n' + RENTED)
    with Simulator(latency=0, fates={"p": {"solved_in": 1}}) as simulator:
        env = simulator.env | PLAIN | {"QEDFLOW_RUN__ON_END": "sh -c 'echo $QEDFLOW_END_REASON >>ends'"}
        simulator.add_fault("hang", role="scope")
        with Command(tmp_path, "compare", file, env=env) as command:
            kill_in_the_second_run(simulator, command, out)
        simulator.clear_faults()
        bare, harness = (out / "runs" / f"default-{name}.1" for name in ("bare", "rlcr"))
        assert [row["task"] for row in token_log(bare)] == ["bare/solve"]
        finished = (bare / "state" / "run.json").read_bytes()
        manifest = json.loads((harness / "state" / "run.json").read_text())
        assert manifest["deadline"]["started_at"] > (bare / "results.json").stat().st_mtime
        for moment in ("started_at", "ends_at"):  # As if the resume came two days later.
            manifest["deadline"][moment] -= 48 * 3600
        (harness / "state" / "run.json").write_text(json.dumps(manifest))

        code, said = qedflow(tmp_path, "compare", file, env=env | {"QEDFLOW_DEADLINE": "2h"})
        assert code == 2 and "run.deadline (24h 00m against 2h 00m)" in said
        code, said = qedflow(tmp_path, "compare", file, env=env)
        assert code == 0 and "SIMULATED" in said and "Model-graded" in said, said
        assert (bare / "state" / "run.json").read_bytes() == finished
        assert [row["role"] for row in simulator.served()].count("solve") == 2
        assert_nothing_was_paid_twice(simulator, out)
    assert (tmp_path / "ends").read_text() == "finished\n", "run.on_end follows the experiment, not each run"
    result = json.loads((out / "comparison.json").read_text())
    assert [(c["correct"], c["accepted"]) for c in result["cells"]] == [(1, 0), (1, 1)]
    assert all(0 < c["usd"] < 1 for c in result["cells"])  # The two days are not charged to the cell.
    assert [(c["factors"], c["also_differs"]) for c in result["contrasts"]] == [(["strategy"], [])]

    alone = compare_runs([bare, harness], Settings, None, False, print)  # No endpoint: both have grades.
    assert [cell.usd for cell in alone.cells] == [cell["usd"] for cell in result["cells"]]
    assert not alone.contrasts[0].also_differs


async def test_a_run_that_starts_on_a_busy_replica_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr("qedflow.flows.run.series._DRAIN_SECONDS", 0)
    series = Series(OutputFolder(tmp_path), print)
    with Simulator() as simulator:
        settings = Settings(endpoints={"default": simulator.endpoint})
        assert await series._wait_for_quiet(settings) == []
        simulator.add_fault("stall")
        request = {"model": "any", "stream": True, "messages": [{"role": "user", "content": "Hello."}]}
        with httpx.stream("POST", f"{simulator.url}/chat/completions", json=request, trust_env=False):
            assert await series._wait_for_quiet(settings) == [simulator.url]


@pytest.mark.optin
@pytest.mark.timeout(1500)
@pytest.mark.parametrize(("name", "cells"), [("model-or-harness", 6), ("who-reviews", 2)])
def test_an_example_survives_a_kill_under_prefect_and_its_report_opens(tmp_path, name, cells):
    shutil.copytree(EXAMPLES, tmp_path / "examples")
    file, out = tmp_path / "examples" / "experiments" / f"{name}.toml", tmp_path / "out" / name
    fates = {"prob-001": {"solved_in": 1}, "prob-002": {"solved_in": 3}, "prob-003": {}}
    blind = {"blind_rate": 0.5, "blind_models": "open-*"} if name == "who-reviews" else {}
    with Simulator(latency=0.05, fates=fates, **blind) as simulator:
        file.write_text(file.read_text().replace("http://127.0.0.1:30000/v1", simulator.url))
        with Command(tmp_path, "compare", file) as command:
            kill_in_the_second_run(simulator, command, out)
        with Command(tmp_path, "compare", file) as command:
            with command.prefect() as api:
                wait_for(lambda: "(3 of" in command.output, "the third run", 300)
                flows = [run["name"] for run in api.post("/flow_runs/filter", json={}).json()]
            assert command.finish(1200) == 0, command.output
            assert command.leaves_nothing_behind()
        assert "(1 of" not in command.output and "Resuming" in command.output
        assert flows.count("prob-001") >= 2 and len([flow for flow in flows if flow.startswith("open-")]) == 3
        assert_nothing_was_paid_twice(simulator, out)
    assert not list(out.glob("runs/*/state/prefect"))
    result = json.loads((out / "comparison.json").read_text())
    assert result["simulated"] and result["complete"]
    assert all(len(pair["factors"]) == 1 and not pair["also_differs"] for pair in result["contrasts"])
    with chromium_page() as page:
        complaints = []
        page.on("console", lambda message: complaints.append(message.text))
        page.goto((out / "comparison.html").as_uri())
        assert page.locator(".scatter circle").count() == cells and not complaints
        assert page.locator(".simulated").is_visible()
        page.screenshot(path=tmp_path / "comparison.png", full_page=True)
