"""Problems work while Prefect starts, and it shows all that they did."""

import pytest
from faults import BRISK, ENDLESS, answers, calls, kill, process_of, repeats
from prefect_ui import cancel, listed, pause, reaches, resume, retry
from running import LIGHT_GATE, Command, qedflow, results, wait_for, write_problems
from simulation import Simulator


def tasks_of(api, run):
    return {task["name"]: task for task in listed(api, "task_runs", flow_runs={"id": {"any_": [run["id"]]}})}


def logged(api, task):
    return "\n".join(
        line["message"] for line in listed(api, "logs", logs={"task_run_id": {"any_": [task["id"]]}})
    )


@pytest.mark.slow
@pytest.mark.long
def test_steps_taken_before_prefect_is_up_are_shown_with_their_tokens_and_edges(tmp_path, migrated):
    problems, out = write_problems(tmp_path, "easy", "broken", "slow"), tmp_path / "out"
    migrated(out)
    with Simulator(latency=0.05, fates={"*": {"solved_in": 1}}) as simulator:
        simulator.add_fault("rejected", problem="broken", role="review")
        simulator.add_fault("hang", problem="slow", role="review")
        with Command(tmp_path, "run", problems, "--out", out, env=simulator.env | LIGHT_GATE) as run:
            (server,) = wait_for(lambda: run.processes("prefect.server"), "Prefect to be starting")
            server.suspend()
            wait_for(
                lambda: answers(out)["easy"] == "accepted" and len(calls(simulator, "slow")) == 2, "work"
            )
            assert "Prefect UI" not in run.output
            server.resume()
            with run.prefect() as api:
                easy, broken = reaches(api, "easy", "Proved"), reaches(api, "broken", "Failed")
                slow = reaches(api, "slow", "Running")
                for flow, name, state in (
                    (easy, "export", "Completed"),
                    (broken, "r1/review", "Failed"),
                    (slow, "r1/review", "Running"),
                ):
                    wait_for(
                        lambda f=flow, n=name, s=state: tasks_of(api, f).get(n, {}).get("state_name") == s,
                        name,
                    )
                tasks = tasks_of(api, easy)
                wait_for(lambda: "Tokens: input" in logged(api, tasks["r1/solve"]), "the token line")
                assert tasks["r1/compile"]["id"] in str(tasks["r1/review"]["task_inputs"])
                assert len(calls(simulator, "slow")) == 2

                kill(process_of(run, out, "slow"))
                cancel(api, reaches(api, "slow", "Running", after=slow))
                assert run.finish() == 1 and run.leaves_nothing_behind()
    assert "Cancelled" in results(out)["slow"]["reason"]


@pytest.mark.slow
@pytest.mark.long
def test_a_click_holds_when_it_comes_before_the_process_has_entered_its_flow_run(tmp_path, migrated):
    problems, out = write_problems(tmp_path, "cancelled", "paused"), tmp_path / "out"
    migrated(out)
    with Simulator(latency=0.05, fates={"*": ENDLESS}) as simulator:
        simulator.add_fault("hang", problem="cancelled", count=1)
        simulator.add_fault("hang", problem="paused", count=1)
        with Command(tmp_path, "run", problems, "--out", out, env=simulator.env | BRISK) as run:
            (server,) = wait_for(lambda: run.processes("prefect.server"), "Prefect to be starting")
            server.suspend()
            wait_for(lambda: len(simulator.served()) == 2, "both calls")
            processes = [*process_of(run, out, "cancelled"), *process_of(run, out, "paused")]
            for process in processes:
                process.suspend()
            server.resume()
            with run.prefect() as api:
                cancel(api, reaches(api, "cancelled", "Starting"))
                pause(api, reaches(api, "paused", "Starting"))
                for process in processes:
                    process.resume()
                cancelled = reaches(api, "cancelled", "Cancelled")
                reaches(api, "paused", "Running")
                simulator.stop()  # This ends the call in flight.
                paused = reaches(api, "paused", "Paused")
                assert len(simulator.served()) == 2
                simulator.start()
                for name in ("cancelled", "paused"):
                    simulator.set_fate(name, solved_in=1)
                retry(api, cancelled)
                reaches(api, "cancelled", "Proved")
                resume(api, paused)
                assert run.finish() == 0 and run.leaves_nothing_behind()
    assert set(answers(out).values()) == {"accepted"} and not repeats(simulator)


@pytest.mark.slow
@pytest.mark.long
def test_a_run_goes_on_when_prefect_cannot_be_imported(tmp_path):
    with Simulator(latency=0, fates={"*": {"solved_in": 1}}) as simulator:
        environment = simulator.env | LIGHT_GATE | {"PREFECT_CLIENT_MAX_RETRIES": "many"}
        code, output = qedflow(
            tmp_path, "run", write_problems(tmp_path, "p"), "--out", "out", env=environment
        )
    assert code == 0 and "the run went on without it" in output, output
    assert answers(tmp_path / "out") == {"p": "accepted"}
