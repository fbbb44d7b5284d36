"""Faults on a work pool, with real PostgreSQL, and moto for S3."""

import json
import time
from contextlib import ExitStack

import boto3
import httpx
import pytest
from faults import BRISK, answers, calls, kill, repeats
from moto_server import moto, s3_faults  # noqa: F401
from postgres import Postgres, free_port
from prefect_ui import cancel, retry
from running import Command, Insistent, assert_complete, qedflow, results, wait_for, write_problems
from simulation import Simulator
from work_pool import Prefect, healthy

from qedflow.core.output.folder import OutputFolder
from qedflow.flows.prefect.api import POOL_FLOW
from qedflow.infra.s3.bucket import Bucket, S3Location
from qedflow.infra.s3.mirror import fetch

pytestmark = pytest.mark.slow

OUT = "s3://runs/pool"
POOL = ("--out", OUT, "--pool", "provers")


@pytest.fixture
def bucket(moto):  # noqa: F811
    boto3.client("s3").create_bucket(Bucket="runs")
    return Bucket(S3Location.parse(OUT))


@pytest.fixture
def simulator():
    with Simulator(latency=0, fates={"*": {"solved_in": 1}}) as simulator:
        yield simulator


@pytest.fixture
def postgres():
    with Postgres() as postgres:
        yield postgres


@pytest.fixture
def settings(simulator, postgres):
    return simulator.env | BRISK | postgres.env


def entry(bucket, problem):
    entries = json.loads(bucket.get("results.json") or '{"problems": []}')["problems"]
    return next((entry for entry in entries if entry["id"] == problem), {"answer": None, "reason": ""})


def segments(bucket, journal):
    catalogue = json.loads(bucket.get(bucket.list("state/mirror/catalogue/")[-1]))
    return bucket.list(f"state/mirror/rows/{catalogue[f'state/{journal}.db']}/")


@pytest.mark.long
@pytest.mark.timeout(900)
def test_a_pool_outlives_a_cancel_a_kill_an_outage_and_damage_and_ends_at_its_deadline(
    tmp_path,
    bucket,
    simulator,
    settings,
    postgres,
    s3_faults,  # noqa: F811
    migrated,
):
    for problem in ("retried", "killed"):
        simulator.add_fault("hang", problem=problem, role="scope", count=1)
    simulator.add_fault("hang", problem="damaged")
    simulator.add_fault("hang", problem="late")
    port = free_port()
    url = f"http://127.0.0.1:{port}/api"
    settings |= {
        "PREFECT_API_URL": url,
        "PREFECT_HOME": str(tmp_path / "home"),
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
        "PREFECT_WORKER_QUERY_SECONDS": "2",
    }
    migrated(tmp_path / "server")
    with ExitStack() as stack:
        listening = ("--host", "127.0.0.1", "--port", port, "--no-ui", "--no-services")
        home = OutputFolder(tmp_path / "server").prefect
        stack.enter_context(Prefect(home, "server", "start", *listening, env=settings))
        wait_for(lambda: healthy(url), "the Prefect server")
        api = stack.enter_context(httpx.Client(base_url=url, transport=Insistent(), timeout=60))
        options = ("--pool", "provers", "--type", "process")
        worker = stack.enter_context(Prefect(tmp_path / "worker", "worker", "start", *options, env=settings))
        wait_for(lambda: "started" in worker.output, "the worker")
        code, output = qedflow(tmp_path, "pool", "deploy", "--pool", "provers", env=settings)
        assert code == 0, output
        problems = write_problems(tmp_path, "retried", "killed", "damaged", "late")
        arguments = ("pool", "run", problems, *POOL, "--lease", "30s", "--deadline", "1h")
        run = stack.enter_context(Command(tmp_path, *arguments, env=settings))

        def until(condition, what):
            def met():
                time.sleep(0.5)  # Each look costs moto CPU.
                assert run.process.poll() is None, run.output
                return condition()

            return wait_for(met, what, 300)

        def process_of(name):
            query = "SELECT owner FROM qedflow_leases WHERE name = %s ORDER BY epoch DESC"
            pid = int(postgres.query(query, name)[0][0].split()[-1])
            return [process for process in worker.processes() if process.pid == pid]

        def sent(problem, task):
            rows = map(json.loads, (bucket.get("token_usage.jsonl") or b"").splitlines())
            return any((row["problem"], row["task"]) == (problem, task) for row in rows)

        until(lambda: all(calls(simulator, p, role="scope") for p in ("retried", "killed")), "the gates")
        until(lambda: calls(simulator, "damaged") and calls(simulator, "late"), "the other calls")
        until(lambda: sent("killed", "r1/review"), "the rows that the next owner needs")
        bucket.put(segments(bucket, "journals/damaged")[0], b"rubbish")
        kill([*process_of("damaged"), *process_of("killed")])
        flow_run = {"id": process_of("retried")[0].environ()["PREFECT__FLOW_RUN_ID"]}
        cancel(api, flow_run)
        until(lambda: "Cancelled" in entry(bucket, "retried")["reason"], "the Cancel")
        # Prefect's worker sets the state once more when the process has gone, which would undo a Retry.
        until(lambda: "Cancelled flow run 'retried'" in worker.output, "the worker to finish the Cancel")
        assert len(calls(simulator, "retried", role="scope")) == 1

        s3_faults.down = True
        until(lambda: "S3 answered 503" in run.output, "the outage")
        s3_faults.down = False
        retry(api, flow_run)
        for problem in ("retried", "killed"):
            until(lambda: entry(bucket, problem)["answer"] == "accepted", problem)  # noqa: B023
        until(lambda: "is damaged" in run.output, "the damage")

        code, output = qedflow(tmp_path, "steer", "set", OUT, "--deadline", "45s", env=settings)
        assert code == 0, output
        assert run.finish() == 1 and "Traceback" not in run.output, run.output
        wait_for(lambda: not worker.processes("prefect.engine"), "the last problem's process to end")
    assert entry(bucket, "damaged")["state"] == "failed"
    assert "is damaged" in entry(bucket, "damaged")["reason"]
    assert "qedflow pool run ... --extend" in entry(bucket, "late")["reason"]
    assert [entry(bucket, problem)["state"] for problem in ("retried", "killed")] == ["finished"] * 2
    assert len(calls(simulator, "damaged")) == 1 and not repeats(simulator)


def test_a_resume_passes_over_damaged_segments(tmp_path, moto, bucket, settings):  # noqa: F811
    given = write_problems(tmp_path, "damaged", "sound")
    settings |= {"QEDFLOW_PREFECT__ENABLED": "false", "QEDFLOW_GATE__SCREENING": "true"}
    code, output = qedflow(tmp_path, "run", given, "--out", OUT, "--work", "work", env=settings)
    assert code == 0, output
    broken = segments(bucket, "journals/damaged")[-1]
    kept, proof = bucket.get(broken), bucket.get("damaged.tex")
    for name in (broken, segments(bucket, "screening")[0]):
        bucket.put(name, b"rubbish")
    # With nothing to start, all that Prefect is asked for is the deployment, so a file can stand in for it.
    deployment = {"Bucket": "runs", "Key": f"deployments/name/{POOL_FLOW}/provers", "ACL": "public-read"}
    boto3.client("s3").put_object(Body=b'{"id": "any"}', **deployment)
    settings["PREFECT_API_URL"] = f"{moto}/runs"
    code, output = qedflow(tmp_path, "pool", "run", given, *POOL, env=settings)
    assert code == 1 and "Traceback" not in output, output
    assert entry(bucket, "sound")["state"] == "finished"
    assert entry(bucket, "damaged")["state"] == "failed" and broken in entry(bucket, "damaged")["reason"]
    assert bucket.get("damaged.tex") == proof
    bucket.put(broken, kept)
    code, output = qedflow(tmp_path, "pool", "run", given, *POOL, env=settings)
    assert code == 0 and f"are in {OUT}" in output, output
    fetch(bucket.location, out := tmp_path / "out")
    assert answers(out) == {"damaged": "accepted", "sound": "accepted"}
    assert results(out)["damaged"]["state"] == "finished"
    assert_complete(out)


def test_requests_that_never_end_do_not_hold_the_run(tmp_path, moto, bucket, settings, s3_faults):  # noqa: F811
    settings |= {"PREFECT_API_URL": f"{moto}/api", "QEDFLOW_RUN__RESERVE": "5s"}
    s3_faults.stalled, given = "/api", write_problems(tmp_path, "p")
    for seconds in (15, 30, 60, 120):  # On a busy machine the deadline may come before the first request.
        place = ("--out", f"{OUT}-{seconds}", "--pool", "provers", "--deadline", f"{seconds}s")
        with Command(tmp_path, "pool", "run", given, *place, env=settings) as run:
            wait_for(lambda: s3_faults.met or run.process.poll() is not None, "a request to Prefect")
            if s3_faults.met:
                s3_faults.stalled = "/"
                assert run.finish() == 1 and "S3 did not answer in time" in run.output, run.output
                assert "Traceback" not in run.output
                return
    pytest.fail(f"Prefect was never asked:\n{run.output}")
