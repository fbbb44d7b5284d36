import shutil
import time

import httpx
import pytest
from browser import chromium_page
from prefect_ui import PASSWORD, click_in_menu, listed, logged_in, open_run, reaches, retry
from running import (
    LIGHT_GATE,
    TOKENS,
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
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from qedflow.core.clock import Deadline
from qedflow.core.output.folder import OutputFolder
from qedflow.simulator import model

HOSTILE = '\n````\n# Forged\n<img src=forged onerror="window.forged=1"> ![forged](forged) [forged](forged)\n'


@pytest.fixture
def simulator(monkeypatch):
    review = model.ROLES["review"]

    def hostile_review(*arguments):
        content, truth = review(*arguments)
        finding = f'<finding severity="minor" location="Lemma 1">A typo.{HOSTILE}</finding>'
        return content.replace("</assessment>", f"{HOSTILE}</assessment>{finding}"), truth

    monkeypatch.setitem(model.ROLES, "review", hostile_review)
    with Simulator(latency=0.05, api_key="sk-first", fates={"*": {"solved_in": 1}}) as simulator:
        yield simulator


def configure(project, simulator):
    key, model = simulator.env["QEDFLOW_API_KEY"], simulator.env["QEDFLOW_MODEL"]
    (project / "qedflow.toml").write_text(
        f'[endpoints.default]\nbase_url = "{simulator.url}"\nmodel = "{model}"\napi_key = "{key}"\n'
        'prices = "deepinfra-kimi-k3"\n'
    )


def calls(simulator, problem):
    return [(row["task"], row["outcome"]) for row in simulator.served() if row["problem"] == problem]


def tasks_of(api, run, name, count):
    def all_there():
        filters = {"flow_runs": {"id": {"any_": [run["id"]]}}, "task_runs": {"name": {"any_": [name]}}}
        tasks = listed(api, "task_runs", sort="EXPECTED_START_TIME_ASC", **filters)
        return tasks if len(tasks) == count else None

    return wait_for(all_there, f"{count} of {name}")


def open_artifact(page, api, url, task):
    filters = {"task_run_id": {"any_": [task["id"]]}}
    (artifact,) = wait_for(lambda: listed(api, "artifacts", artifacts=filters), "the artifact")
    page.goto(f"{url}/v2/artifacts/artifact/{artifact['id']}")


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.timeout(900)
def test_problems_are_retried_and_cancelled_in_the_ui_during_a_run_and_in_a_copy(
    tmp_path, simulator, migrated
):
    project, copy = tmp_path / "project", tmp_path / "another place"
    project.mkdir()
    configure(project, simulator)
    problems = write_problems(project, "easy", "broken", "slow")
    migrated(project / "out")
    simulator.add_fault("rejected", problem="broken", role="scope", count=1)
    simulator.add_fault("hang", problem="slow", role="review", count=1)

    with chromium_page() as page:
        page.set_default_timeout(90_000)
        with Command(project, "run", problems, "--out", "out", env=LIGHT_GATE) as run, run.prefect() as api:
            keep_strangers_out(run, project / "out", tmp_path)
            page.goto(run.login_page, wait_until="commit")
            page.get_by_role("link", name="Deployments").wait_for()
            page.goto("about:blank")
            retry_with_a_new_key(page, api, run.ui_url, project, simulator)
            read_the_tasks(page, api, run.ui_url, simulator)
            open_run(page, run.ui_url, reaches(api, "slow", "Running"))
            click_in_menu(page, "Cancel")
            assert run.finish() == 0 and run.leaves_nothing_behind()
        assert "Cancelled" in results(project / "out")["slow"]["reason"]
        assert calls(simulator, "slow") == [("r1/solve", "ok"), ("r1/review", "hang")]
        assert OutputFolder(project / "out").draft("slow").exists()
        assert_complete(project / "out")
        files = [path for path in project.rglob("*") if path.is_file()]
        assert not [path for path in files if run.password.encode() in path.read_bytes()]

        shutil.copytree(project, copy)
        shutil.rmtree(project)
        with (
            Command(
                copy, "serve", "out", "--config", "qedflow.toml", env={"QEDFLOW_PASSWORD": PASSWORD}
            ) as serve,
            serve.prefect() as api,
        ):
            log_in(page, api, serve.ui_url)
            submit_later_with_no_date(page, api, serve.ui_url)
            retry_past_the_deadline(page, api, serve.ui_url, OutputFolder(copy / "out"), simulator)
            retry_in_time(page, api, serve.ui_url, copy / "out", simulator)
            serve.process.terminate()
            assert serve.finish() == 0 and serve.leaves_nothing_behind()
    assert not project.exists()
    assert_log_equals_served(copy / "out", simulator)


def keep_strangers_out(run, out, elsewhere):
    with httpx.Client(base_url=run.ui_url, trust_env=False, timeout=60) as stranger:
        assert stranger.post("/api/flow_runs/filter").status_code == 401
        assert stranger.get("/api/health", headers={"Host": "other.invalid"}).status_code == 403
    events = run.ui_url.replace("http", "ws") + "/api/events/out"
    with pytest.raises(InvalidStatus, match="403"):
        connect(events, origin="http://other.invalid", subprotocols=["prefect"], open_timeout=60)
    with connect(events, origin=run.ui_url, subprotocols=["prefect"], open_timeout=60) as socket:
        socket.send('{"type": "auth", "token": "a guess"}')
        with pytest.raises(ConnectionClosed):
            assert "auth_failure" in socket.recv(60)
            socket.recv(60)
    assert not run.processes(run.password)
    assert f"{run.ui_url}/enter#{run.password}" in qedflow(elsewhere, "status", out)[1]


def retry_with_a_new_key(page, api, url, project, simulator):
    reaches(api, "easy", "Proved")
    failed = reaches(api, "broken", "Failed")
    wait_for(lambda: len(calls(simulator, "slow")) == 2, "the slow call")
    open_run(page, url, failed)
    page.get_by_text("Correct the endpoint's settings, then retry.").wait_for()
    simulator.configure(api_key="sk-second")
    configure(project, simulator)
    before = calls(simulator, "broken")
    click_in_menu(page, "Retry")
    reaches(api, "broken", "Completed")
    open_run(page, url, failed)
    page.get_by_text("Accepted as a proof: it passed ").wait_for()
    again = calls(simulator, "broken")[len(before) :]
    assert {task for task, _ in again} & {task for task, _ in before} == {"r1/gate/scope"}
    assert {outcome for _, outcome in again} == {"ok"}
    assert results(project / "out")["broken"]["answer"] == "accepted"


def read_the_tasks(page, api, url, simulator):
    run = reaches(api, "broken", "Completed")
    usage = next(
        r["usage"] for r in simulator.served() if (r["problem"], r["task"]) == ("broken", "r1/solve")
    )
    counts = " · ".join(f"{name.removesuffix('_tokens')} {usage[name]:,}" for name in TOKENS)
    tasks_of(api, run, "export", 2)
    (task,) = tasks_of(api, run, "r1/solve", 1)  # The Retry has not listed it again.
    page.goto(f"{url}/v2/runs/task-run/{task['id']}")
    line = page.get_by_role("listitem").filter(has_text="Tokens: ").inner_text()
    assert counts in line and "tokens/s · $0." in line and simulator.url in line
    open_artifact(page, api, url, task)
    page.locator("pre", has_text=r"\begin{document}").wait_for()
    open_artifact(page, api, url, tasks_of(api, run, "r1/review", 1)[0])
    assert page.locator("pre", has_text="A typo.").inner_text().split("A typo.")[1].split() == HOSTILE.split()
    assert page.locator("img[src=forged], a[href$=forged], h1:text('Forged')").count() == 0


def log_in(page, api, url):
    assert api.post("/flow_runs/filter").status_code == 401
    logged_in(api)
    page.goto(url)
    page.locator("input[type=password]").fill(PASSWORD)
    page.keyboard.press("Enter")
    page.get_by_role("link", name="Deployments").wait_for()


def submit_later_with_no_date(page, api, url):
    path = "/deployments/name/qedflow-benchmark/start-a-run"
    page.goto(f"{url}/v2/deployments/deployment/{api.get(path).json()['id']}/run")
    page.locator("textarea").first.fill("absent.json")
    for start, refusal in (("Later", "choose a date"), ("Now", "absent.json does not exist")):
        page.get_by_role("tab", name=start).click()
        page.get_by_role("button", name="Submit").press("Enter")  # The last refusal covers it.
        page.get_by_text(refusal).wait_for()


def retry_past_the_deadline(page, api, url, folder, simulator):
    manifest, served = folder.read_manifest(), len(simulator.served())
    past = Deadline.starting(time.time() - 7200, 3600)
    folder.write_manifest(manifest.model_copy(update={"deadline": past}))
    folder.tex("slow").unlink()
    cancelled = reaches(api, "slow", "Cancelled")
    open_run(page, url, cancelled)
    click_in_menu(page, "Retry")
    assert "--extend" in reaches(api, "slow", "Blank", after=cancelled)["state"]["message"]
    assert folder.tex("slow").exists() and len(simulator.served()) == served
    folder.write_manifest(manifest)


def retry_in_time(page, api, url, out, simulator):
    before, report = reaches(api, "slow", "Completed"), (out / "report.html").read_text()
    open_run(page, url, before)
    click_in_menu(page, "Retry")
    reaches(api, "slow", "Completed", after=before)
    assert results(out)["slow"]["answer"] == "accepted"
    assert calls(simulator, "slow").count(("r1/solve", "ok")) == 1
    wait_for(lambda: len(token_log(out)) == len(simulator.served()), "the token log")
    wait_for(
        lambda: (out / "report.html").read_text().count("Accepted") > report.count("Accepted"), "the report"
    )

    runs, served = {run["id"] for run in listed(api, "flow_runs")}, len(simulator.served())
    parent = reaches(api, "problems (simulated)", "Completed")
    retry(api, parent)
    reaches(api, parent["id"], "Completed", after=parent)
    assert {run["id"] for run in listed(api, "flow_runs")} == runs and len(runs) == 4
    assert len(simulator.served()) == served
