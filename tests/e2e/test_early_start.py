"""Problems work while Prefect starts, and it shows all that they did."""

import pytest
from faults import answers, calls, kill, process_of
from prefect_ui import cancel, listed, reaches
from running import LIGHT_GATE, Command, results, wait_for, write_problems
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
