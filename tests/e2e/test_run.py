import json
import re
import signal
import subprocess
import sys
import time
from datetime import datetime
from itertools import pairwise

import httpx
import pytest
from faults import process_of
from prefect_ui import listed, pause, reaches, resume, status_card
from pypdf import PdfReader
from running import (
    LIGHT_GATE,
    PLAIN,
    WITHOUT_PREFECT,
    Command,
    assert_complete,
    assert_log_equals_served,
    qedflow,
    results,
    token_log,
    wait_for,
    write_problems,
)
from simulation import Simulator

from qedflow.core.clock import Deadline
from qedflow.core.config.settings import LatexSettings
from qedflow.core.output.blank import blank_pdf, blank_tex
from qedflow.core.output.folder import OutputFolder
from qedflow.core.output.login import find_console
from qedflow.core.steering.inbox import FolderInbox
from qedflow.flows.console.access import SECRET_HEADER
from qedflow.flows.run.queue import share_of
from qedflow.simulator.manuscripts import Truth, read_truth
from qedflow.tools.latex.compiler import PdfLatex

SMALL_BUDGET = {"QEDFLOW_BUDGET__PROBLEM__OUTPUT_TOKENS": "20000"}
"""The default strategy stops at nothing else on a problem that is never solved."""


@pytest.fixture
def simulator():
    with Simulator(latency=0.05, api_key="sk-right", fates={"*": {"solved_in": 1}, "hard": {}}) as simulator:
        yield simulator


@pytest.mark.slow
@pytest.mark.parametrize(
    ("problems", "settings"),
    [
        ("batch-3/input.json", SMALL_BUDGET | WITHOUT_PREFECT),
        ("batch-2/batch-2-raw-outputs/Batch2Problems/problems.json", PLAIN),
    ],
    ids=["defaults", "plain"],
)
@pytest.mark.long
def test_the_real_problems_run_to_a_full_output_folder(tmp_path, public_data, problems, settings):
    with Simulator(latency=0.2) as simulator:
        environment = simulator.env | settings
        code, output = qedflow(tmp_path, "run", public_data / problems, "--out", "out", env=environment)
    out = tmp_path / "out"
    assert code == 0 and "Prefect UI" not in output and "SIMULATED" in output
    assert "Starting Prefect" not in output
    assert [entry["state"] for entry in results(out).values()] == ["finished"] * 10
    answers = {entry["answer"] for entry in results(out).values()}
    assert answers == {"accepted", "blank"} | (set() if settings == PLAIN else {"partial"})
    for entry in results(out).values():
        truth = {"accepted": Truth.SOUND, "partial": Truth.OUT_OF_SCOPE}.get(entry["answer"])
        assert truth in (None, read_truth((out / entry["file"]).read_text()))
    assert_complete(out)
    assert_log_equals_served(out, simulator)


@pytest.mark.slow
@pytest.mark.long
def test_each_problem_is_a_deployment_run_of_named_tasks_with_edges(tmp_path, simulator, migrated):
    simulator.add_fault("hang", problem="hard")
    simulator.add_fault("hang", problem="deleted")
    simulator.add_fault("rejected", problem="easy", role="scope", count=1)
    problems, environment = write_problems(tmp_path, "easy", "hard", "deleted"), simulator.env | LIGHT_GATE
    environment |= {"QEDFLOW_CONSOLE__ENABLED": "true", "QEDFLOW_CONSOLE__PORT": "0"}
    migrated(tmp_path / "out")
    with Command(tmp_path, "run", problems, "--out", "out", env=environment) as run, run.prefect() as api:

        def finished_tasks():
            runs = {flow["name"]: flow for flow in api.post("/flow_runs/filter").json()}
            if runs.get("easy", {}).get("state_type") == "COMPLETED":
                assert runs["easy"]["deployment_id"] and runs["easy"]["parent_task_run_id"]
                tasks = api.post(
                    "/task_runs/filter", json={"flow_runs": {"id": {"any_": [runs["easy"]["id"]]}}}
                )
                by_id = {task["id"]: task for task in tasks.json()}
                return by_id if sum(task["name"] == "export" for task in by_id.values()) == 2 else None
            return None

        def instructions():
            return [(told.verb, told.problem) for told in FolderInbox(OutputFolder(tmp_path / "out")).read()]

        wait_for(lambda: {"hard", "deleted"} <= {row["problem"] for row in simulator.served()}, "hung calls")
        api.delete(f"/flow_runs/{reaches(api, 'deleted', 'Running')['id']}").raise_for_status()
        pause(api, reaches(api, "hard", "Running"))
        resume(api, reaches(api, "hard", "Pausing"))
        wait_for(lambda: instructions() == [("pause", "hard"), ("continue", "hard")], "both clicks")
        failed, console = reaches(api, "easy", "Failed"), find_console(OutputFolder(tmp_path / "out"))
        with httpx.Client(
            headers={SECRET_HEADER: console.password, "Origin": console.url}, timeout=90
        ) as web:
            assert web.post(f"{console.url}/r/out/retry", json={"stem": "easy"}).status_code == 200
        reaches(api, "easy", "Proved", after=failed)
        tasks = wait_for(finished_tasks, "the tasks of the finished problem")
        card = status_card(api, reaches(api, "easy", "Proved"))
        assert "answer: proved" in card["description"] and "| scope check | 1 |" in card["data"]
        assert "| `easy` |" in status_card(api, reaches(api, "problems (simulated)", "Running"))["data"]
        wait_for(lambda: "deleted it" in results(tmp_path / "out")["deleted"]["reason"], "its end")
        assert not listed(api, "task_runs", task_runs={"state": {"type": {"any_": ["CRASHED"]}}})
        wait_for(lambda: outer_bars(api, failed) == FOLDED, "the same groups as before the retry", 30)
        hung = {"flow_run_id": {"any_": [reaches(api, "hard", "Running")["id"]]}}
        assert any("Its calls in the console" in line["message"] for line in listed(api, "logs", logs=hung))
        solve = next(name for name, task in tasks.items() if task["name"] == "r1/solve")
        follow_the_links_to_the_console_and_back(run, api, solve, tmp_path / "out")
        run.process.send_signal(signal.SIGTERM)
        assert run.finish() == 143 and run.leaves_nothing_behind()
    edges = {
        (tasks[source["id"]]["name"], task["name"])
        for task in tasks.values()
        for source in task["task_inputs"].get("after", ())
    }
    chain = [f"r1/{name}" for name in ("solve", "compile", "review", "breaker")]
    chain += [f"r1/gate/{name}" for name in ("admission", "referee1", "scope", "ruling")]
    before_retry = {("r1/compile", "r1/gate/scope"), *pairwise(chain[:-1])}
    assert before_retry | set(pairwise([*chain[-2:], "export"])) <= edges


FOLDED = [
    (label, "COMPLETED")
    for label in (
        "export",
        "export",
        "gate 1 (r1): scope check, referees",
        "round 1: solve, review, circuit breaker",
    )
]


def outer_bars(api, run):
    """Prefect's UI folds a task into the one other that encapsulates it."""
    time.sleep(0.3)
    nodes = [node for _, node in api.get(f"/flow_runs/{run['id']}/graph-v2").json()["nodes"]]
    outer = (node for node in nodes if len(node["encapsulating"]) != 1 and node["label"] != "clauses")
    return sorted((node["label"], node["state_type"]) for node in outer)


def follow_the_links_to_the_console_and_back(run, api, task, out):
    filters = {"task_run_id": {"any_": [task]}}
    (card,) = wait_for(lambda: listed(api, "artifacts", artifacts=filters), "the task's card")
    secret = find_console(OutputFolder(out)).password
    link = re.match(r"\[Its calls in the console\]\((\S+)\)", card["data"])[1]
    assert secret not in card["data"]
    with httpx.Client(
        base_url=link.partition("/r/")[0], headers={SECRET_HEADER: secret}, timeout=60
    ) as console:
        (call,) = re.findall(r'<th scope="row"><a href="([^"]+)"', console.get(link).text)
        page = console.get(call).text
        assert run.password not in page
        back = console.get(re.search('id="in-prefect" href="([^"]+)"', page)[1])
    assert back.headers["location"] == f"{run.ui_url}/enter?task={task}#{run.password}"


@pytest.mark.slow
def test_awkward_ids_queue_and_resume_and_a_finished_run_needs_no_endpoint(tmp_path, simulator):
    ids = ["../x", "a/b", "results", "A", "a"]
    simulator.add_fault("rejected", problem="a", role="scope", count=1)
    arguments = ("run", write_problems(tmp_path, *ids), "--out", "out")
    environment, out = simulator.env | PLAIN | {"QEDFLOW_RUN__MAX_LIVE": "2"}, tmp_path / "out"
    assert qedflow(tmp_path, *arguments, env=environment)[0] == 1
    assert [entry["state"] for entry in results(out).values()] == ["finished"] * 4 + ["failed"]
    assert qedflow(tmp_path, *arguments, env=environment)[0] == 0
    assert list(results(out)) == ids and simulator.peak_concurrency() <= 2
    assert len({entry["sha256"] for entry in results(out).values()}) == len(ids)
    assert_complete(out)
    assert_log_equals_served(out, simulator)
    finished = [(row["problem"], row["task"]) for row in token_log(out) if row["outcome"] == "ok"]
    assert len(finished) == len(set(finished))
    simulator.stop()
    before = results(out)
    assert qedflow(tmp_path, *arguments, env=environment)[0] == 0
    assert results(out) == before


@pytest.mark.slow
@pytest.mark.long
def test_the_run_ends_before_its_deadline_though_a_problem_is_frozen(tmp_path, simulator):
    simulator.add_fault("hang", problem="hard")
    problems, out = write_problems(tmp_path, "easy", "hard"), tmp_path / "out"
    environment = simulator.env | PLAIN
    with Command(tmp_path, "run", problems, "--out", out, "--deadline", "40s", env=environment) as run:
        wait_for(lambda: any(row["problem"] == "hard" for row in simulator.served()), "the hung call")
        process_of(run, out, "hard")[0].suspend()
        assert run.finish() == 0 and run.leaves_nothing_behind()
    beat = json.loads((out / "progress.json").read_text())
    assert datetime.fromisoformat(beat["timestamp"]) < datetime.fromisoformat(beat["deadline"])
    assert [(e["state"], e["answer"]) for e in results(out).values()] == [
        ("finished", "accepted"),
        ("finished", "blank"),
    ]
    assert [row["outcome"] for row in token_log(out) if row["problem"] == "hard"] == ["lost"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wrong", "named"),
    [
        ({"QEDFLOW_API_KEY": "sk-wrong"}, "QEDFLOW_API_KEY"),
        ({"QEDFLOW_BASE_URL": "http://127.0.0.1:1/v1"}, "QEDFLOW_BASE_URL"),
    ],
)
def test_a_wrong_key_or_url_is_one_message_and_does_not_start_the_clock(tmp_path, simulator, wrong, named):
    problems = write_problems(tmp_path, "a", "b")
    code, output = qedflow(tmp_path, "run", problems, "--out", "out", env=simulator.env | wrong)
    assert code == 2 and len(output.splitlines()) == 1 and named in output and "sk-wrong" not in output
    assert not (tmp_path / "out/state/run.json").exists() and (tmp_path / "out/a.tex").exists()


@pytest.mark.slow
def test_an_answer_never_replaces_a_file_of_the_users(tmp_path, simulator):
    (tmp_path / "mine.tex").write_text("Prove that $1 < 2$.")
    code, output = qedflow(tmp_path, "run", "mine.tex", "--out", ".", env=simulator.env)
    assert code == 2 and "mine.tex" in output
    assert (tmp_path / "mine.tex").read_text() == "Prove that $1 < 2$."


@pytest.mark.slow
def test_blanks_are_written_without_importing_anything_slow():
    program = "import sys, qedflow.cli.main, qedflow.flows.run.opening; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert not {"prefect", "httpx", "jinja2", "pylatexenc"} & set(imported.stdout.split())


@pytest.mark.slow
async def test_a_blank_compiles_whatever_the_id(tmp_path):
    awkward = "\\input{x} $%#_^~& (é) 题\n"
    typeset = await PdfLatex(LatexSettings()).render(blank_tex(awkward, simulated=True))
    assert typeset.shippable and typeset.pages == 1
    (tmp_path / "blank.pdf").write_bytes(blank_pdf(awkward))
    assert (
        "No solution is submitted" in PdfReader(tmp_path / "blank.pdf", strict=True).pages[0].extract_text()
    )


@pytest.mark.parametrize(("duration", "least", "most"), [(10, 2, 5), (180, 10, 30), (86400, 300, 900)])
def test_the_reserve_scales_with_the_deadline(duration, least, most):
    deadline = Deadline.starting(0, duration)
    assert least <= deadline.reserve <= most
    assert deadline.work_ends_at < deadline.kill_at < deadline.ends_at


def test_queued_problems_share_the_clock():
    assert [share_of(1000, queued, 20) for queued in (100, 81, 80, 21, 20)] == [200, 200, 250, 500, None]
