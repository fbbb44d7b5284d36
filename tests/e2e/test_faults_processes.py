"""Kills and signals, with and without Prefect."""

import json
import random
import signal
import time

import psutil
import pytest
from faults import (
    BRISK,
    ENDLESS,
    Ledger,
    answers,
    await_accepted,
    await_call,
    calls,
    holder,
    kill,
    process_of,
    repeats,
    stop,
)
from prefect_ui import reaches
from running import (
    LIGHT_GATE,
    PLAIN,
    WITHOUT_PREFECT,
    Command,
    assert_complete,
    qedflow,
    results,
    token_log,
    wait_for,
    write_problems,
)
from simulation import Simulator

pytestmark = pytest.mark.slow

SAYS_SO = "the run went on without it"


@pytest.fixture
def simulator():
    with Simulator(latency=0.2, fates={"*": ENDLESS, "easy": {"solved_in": 1}}) as simulator:
        yield simulator


def keep_killing(run, name, until):
    def done():
        kill(run.processes(name))
        return until()

    wait_for(done, f"the run to give up on {name}")


@pytest.mark.long
def test_sigkill_at_random_moments_and_during_resumes_loses_nothing(tmp_path, simulator):
    dice, out = random.Random(1), tmp_path / "out"
    arguments = ("run", write_problems(tmp_path, "easy", "long"), "--out", out)
    environment, ledger = simulator.env | BRISK | WITHOUT_PREFECT, Ledger(out, simulator)
    with Command(tmp_path, *arguments, env=environment) as run:
        for _ in range(2):
            await_call(simulator, "long")
            time.sleep(dice.uniform(0, 1))
            kill(process_of(run, out, "long"))
            ledger.note()
        await_call(simulator, "long")
        run.process.kill()
        assert run.leaves_nothing_behind()
        ledger.note(all_dead=True)
    for working in (False, True, False, True):
        with Command(tmp_path, *arguments, env=environment) as run:
            if working:
                await_call(simulator, "long")
            else:
                wait_for(lambda: (out / "state/ballast").exists() and run.processes("/bin/sh"), "the resume")
            time.sleep(dice.uniform(0, 1))
        ledger.note(all_dead=True)
    simulator.set_fate("long", solved_in=1)
    assert qedflow(tmp_path, *arguments, env=environment)[0] == 0
    assert answers(out) == {"easy": "accepted", "long": "accepted"}
    ledger.assert_nothing_lost()
    assert_complete(out)
    assert not list(out.rglob("*.partial")) and not (out / "state/ballast").exists()


@pytest.mark.timeout(900)
@pytest.mark.long
def test_a_run_outlives_each_part_of_prefect_and_then_prefect_itself(tmp_path, simulator, migrated):
    simulator.configure(latency=2)
    simulator.add_fault("hang", problem="stuck")
    dice, out = random.Random(2), tmp_path / "out"
    arguments = ("run", write_problems(tmp_path, "long", "stuck"), "--out", out)
    migrated(out)
    ledger = Ledger(out, simulator)
    with Command(tmp_path, *arguments, env=simulator.env | BRISK) as run:
        await_call(simulator, "long", "stuck")
        time.sleep(dice.uniform(2, 4))
    ledger.note(all_dead=True)
    with Command(tmp_path, *arguments, env=simulator.env | BRISK) as run, run.prefect() as api:
        wait_for(lambda: len(calls(simulator, "stuck")) == 2 and holder(out, "long"), "both to resume")
        for name in ("long", "stuck"):
            reaches(api, name, "Running")
        listed = api.post("/flow_runs/filter").json()
        flows = {flow["name"]: flow["id"] for flow in listed}
        assert len(listed) == 3
        stuck = holder(out, "stuck")
        time.sleep(dice.uniform(0, 2))
        psutil.Process(stuck).parent().kill()  # The fork server.
        run.processes("prefect.runner")[0].terminate()
        wait_for(lambda: "runner stopped" in run.output, "a new runner")

        # No runner knows this process, so only the supervisor can pass the Cancel on.
        assert holder(out, "stuck") == stuck
        api.post(f"/flow_runs/{flows['stuck']}/set_state", json={"state": {"type": "CANCELLING"}})
        wait_for(lambda: "Cancelled" in results(out)["stuck"]["reason"], "the Cancel")

        time.sleep(dice.uniform(0, 2))
        kill(run.processes("prefect.server") + process_of(run, out, "long"))
        ledger.note()
        await_call(simulator, "long")
        assert SAYS_SO not in run.output

        survivor = holder(out, "long")
        keep_killing(run, "prefect.server", until=lambda: SAYS_SO in run.output)
        await_call(simulator, "long")
        assert holder(out, "long") == survivor
        kill(process_of(run, out, "long"))
        ledger.note()
        simulator.configure(latency=0.05)
        simulator.set_fate("long", solved_in=1)
        assert run.finish() == 0 and run.leaves_nothing_behind()
    assert answers(out) == {"long": "accepted", "stuck": "blank"} and len(calls(simulator, "stuck")) == 2
    assert SAYS_SO in (out / "report.html").read_text()
    ledger.assert_nothing_lost()
    assert_complete(out)


@pytest.mark.parametrize("part", ["server", "runner"])
@pytest.mark.long
def test_a_run_finishes_and_says_so_when_prefect_never_starts(tmp_path, simulator, part, migrated):
    arguments, out = ("run", write_problems(tmp_path, "easy"), "--out", "out"), tmp_path / "out"
    migrated(out)
    with Command(tmp_path, *arguments, env=simulator.env | LIGHT_GATE) as run:
        keep_killing(run, f"prefect.{part}", until=lambda: SAYS_SO in run.output)
        assert run.finish() == 0 and run.leaves_nothing_behind()
    assert f"prefect-{part}.log" in run.output
    assert answers(out) == {"easy": "accepted"} and not repeats(simulator)
    code, output = qedflow(tmp_path, *arguments, env=simulator.env | LIGHT_GATE)
    assert code == 0 and SAYS_SO in output
    assert SAYS_SO in json.loads((out / "progress.json").read_text())["notes"][-1]


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_at_any_stage_leaves_answers_on_disk_and_a_run_to_resume(tmp_path, simulator, how):
    out, problems = tmp_path / "out", write_problems(tmp_path, "easy", "long")
    arguments, environment = ("run", problems, "--out", out), simulator.env | PLAIN
    with Command(tmp_path, *arguments, env=simulator.env | LIGHT_GATE) as run:
        wait_for((out / "state").exists, "the folder")
        assert stop(run, how) == 128 + how
    assert answers(out) == {"easy": "blank", "long": "blank"} and (out / "long.pdf").exists()
    with Command(tmp_path, *arguments, env=simulator.env | LIGHT_GATE) as run:
        wait_for(lambda: run.processes("prefect.server"), "Prefect to be starting")
        assert stop(run, how) == 128 + how
    assert_complete(out)

    simulator.add_fault("hang", problem="long", task="r2/*", count=1)
    with Command(tmp_path, *arguments, env=environment) as run:
        await_accepted(out, "easy")
        wait_for(lambda: calls(simulator, "long", outcome="hang"), "the hung call")
        (out / "drafts/partial").mkdir(exist_ok=True)
        (out / "drafts/partial/.long.tex.1.partial").touch()  # As a killed problem's process leaves it.
        assert stop(run, how) == 128 + how
    assert not list(out.rglob("*.partial"))
    assert [(e["state"], e["answer"]) for e in results(out).values()] == [
        ("finished", "accepted"),
        ("pending", "blank"),
    ]
    assert (out / "drafts/long.tex").exists() and len(token_log(out)) == len(simulator.served())
    assert_complete(out)
    simulator.set_fate("long", solved_in=2)
    assert qedflow(tmp_path, "resume", out, env=environment)[0] == 0
    assert answers(out) == {"easy": "accepted", "long": "accepted"} and not repeats(simulator)
