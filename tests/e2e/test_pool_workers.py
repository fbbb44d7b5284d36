"""A whole run on a work pool: real PostgreSQL, a real Prefect server, two process workers, and moto."""

from collections import Counter
from contextlib import ExitStack, suppress
from itertools import pairwise

import boto3
import psutil
import pytest
from moto_server import moto  # noqa: F401
from postgres import Postgres, free_port
from running import (
    LIGHT_GATE,
    Command,
    assert_complete,
    qedflow,
    results,
    token_log,
    wait_for,
    write_problems,
)
from simulation import Simulator
from work_pool import Prefect, healthy

from qedflow.infra.s3.bucket import S3Location
from qedflow.infra.s3.mirror import fetch

PROBLEMS = [f"p{number:02d}" for number in range(30)]
KEY, SLOTS, OUT = "sk-for-workers-only", 3, "s3://runs/pool"


@pytest.mark.optin
@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.usefixtures("moto")
def test_thirty_problems_finish_with_one_owner_each_although_a_worker_is_killed(tmp_path):
    boto3.client("s3").create_bucket(Bucket="runs")
    with ExitStack() as stack:
        postgres, port = stack.enter_context(Postgres()), free_port()
        simulator = stack.enter_context(Simulator(latency=1, api_key=KEY, fates={"*": {"solved_in": 1}}))
        postgres.query("CREATE DATABASE prefect")
        url = f"http://127.0.0.1:{port}/api"
        shared = postgres.env | {
            "PREFECT_API_URL": url,
            "PREFECT_HOME": str(tmp_path / "home"),
            "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
            "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
            "PREFECT_WORKER_QUERY_SECONDS": "1",
        }
        backing = {
            "PREFECT_SERVER_DATABASE_CONNECTION_URL": postgres.url("prefect").replace(":", "+asyncpg:", 1)
        }
        listening = ("--host", "127.0.0.1", "--port", port, "--no-ui")
        stack.enter_context(Prefect(tmp_path / "server", "server", "start", *listening, env=shared | backing))
        wait_for(lambda: healthy(url), "the Prefect server")
        workers = {}
        for name in ("doomed", "survivor"):
            options = ("--pool", "provers", "--type", "process", "--name", name, "--limit", 3)
            worker = Prefect(
                tmp_path / name, "worker", "start", *options, env=shared | {"QEDFLOW_API_KEY": KEY}
            )
            workers[name] = stack.enter_context(worker)
            wait_for(lambda: "started" in worker.output, "a worker")  # noqa: B023
        code, output = qedflow(tmp_path, "pool", "deploy", "--pool", "provers", env=shared)
        assert code == 0, output

        settings = simulator.env | LIGHT_GATE | shared
        settings |= {"QEDFLOW_RUN__MAX_LIVE": "8", "QEDFLOW_ENDPOINTS__DEFAULT__SLOTS": str(SLOTS)}
        settings["QEDFLOW_GATE__SCREENING"] = "true"
        problems = write_problems(tmp_path, *PROBLEMS)
        arguments = ("pool", "run", problems, "--out", OUT, "--pool", "provers", "--lease", "20s")
        run = stack.enter_context(Command(tmp_path, *arguments, env=settings))

        def doomed_in_mid_call():
            assert run.process.poll() is None, run.output
            rows = simulator.served()
            calling = {row["problem"] for row in rows if row["ended_at"] is None}
            finished = Counter(row["problem"] for row in rows if row["delivered"])
            if not (ripe := [name for name in PROBLEMS if name in calling and finished[name] >= 2]):
                return None
            query = "SELECT name FROM qedflow_leases WHERE owner LIKE %s AND name = ANY(%s)"
            return postgres.query(query, "doomed%", ripe)

        (victim,), *_ = wait_for(doomed_in_mid_call, "a call by the doomed worker", 400)
        for process in workers["doomed"].processes():  # Frozen first, so that none reports another's death.
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        workers["doomed"].kill_all()
        assert run.finish(900) == 0, run.output

        served = simulator.served()
        code, output = qedflow(tmp_path, *arguments, env=settings)
        assert code == 0 and simulator.served() == served, output
        leases = postgres.query(
            """SELECT name, owner, extract(epoch FROM taken_at)::float, extract(epoch FROM expires_at)::float
            FROM qedflow_leases ORDER BY epoch"""
        )
        assert postgres.query("SELECT 1 FROM pg_stat_activity WHERE datname = 'prefect'")

    out = tmp_path / "out"
    fetch(S3Location.parse(OUT), out)
    assert {name: entry["answer"] for name, entry in results(out).items()} == dict.fromkeys(
        PROBLEMS, "accepted"
    )
    assert_complete(out)
    assert not [path for path in out.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]
    terms = {name: [lease[1:] for lease in leases if lease[0] == name] for name in PROBLEMS}
    assert [owner.partition(",")[0] for owner, _, _ in terms[victim]] == ["doomed", "survivor"]
    for name in PROBLEMS:
        assert all(earlier[2] <= later[1] for earlier, later in pairwise(terms[name]))
        for row in (row for row in served if row["problem"] == name):
            assert any(
                taken <= row["started_at"] and row["ended_at"] <= ended for _, taken, ended in terms[name]
            )
    assert simulator.peak_concurrency() == SLOTS
    delivered = Counter((row["problem"], row["task"]) for row in served if row["delivered"])
    moved = {name for name in PROBLEMS if len(terms[name]) > 1}
    repeated = {call for call, times in delivered.items() if times > 1}
    assert {name for name, _ in repeated} <= moved | {"(screening)"}
    assert {(row["problem"], row["task"]) for row in token_log(out)} == delivered.keys()
    print(f"{len(served)} calls, {len(moved)} problems moved, {len(repeated)} finished calls repeated")
