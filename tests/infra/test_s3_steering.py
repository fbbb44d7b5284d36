"""Steering a run in S3: mirrored, stopped and on a pool, against moto and real PostgreSQL."""

import asyncio
import json
import subprocess
import sys
import time
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import boto3
import pytest
from faults import BRISK, ENDLESS
from moto_server import moto  # noqa: F401
from postgres import Postgres
from recorded import answer, command
from running import WITHOUT_PREFECT, Command, wait_for, write_problems
from simulation import Simulator
from stopped_run import PROOF, Stopped

from qedflow.cli.run import read_spec
from qedflow.core.errors import JournalError
from qedflow.core.output.folder import OutputFolder
from qedflow.core.problems.problem import Problem
from qedflow.core.steering.instructions import Instruction
from qedflow.flows.backends.pool.coordinator import run_on_pool
from qedflow.flows.prefect.api import Shown
from qedflow.infra.s3.bucket import Bucket, S3Location
from qedflow.infra.s3.inbox import S3Inbox
from qedflow.infra.s3.mirror import Mirror, fetch
from qedflow.reports.data.view import RunView

pytestmark = pytest.mark.slow

OUT = "s3://proofs/one"
WORKER = """
import asyncio, sys
from qedflow.flows.backends.pool.worker import PoolAssignment, work_on_pool
from qedflow.tasks.desk import PlainExecutor
asyncio.run(work_on_pool(PoolAssignment(*sys.argv[1:], "worker", 60), lambda _: PlainExecutor(), None))
"""


@pytest.fixture
def bucket(moto, monkeypatch, tmp_path):  # noqa: F811
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    boto3.client("s3").create_bucket(Bucket="proofs")
    return Bucket(S3Location.parse(OUT))


@pytest.fixture
def simulator():
    with Simulator(latency=0.2, fates={"*": {"solved_in": 1}, "hard": ENDLESS}) as simulator:
        yield simulator


def entry(bucket, name):
    entries = json.loads(bucket.get("results.json") or '{"problems": []}')["problems"]
    return next((entry for entry in entries if entry["id"] == name), {})


def accepted(bucket, name):
    return (entry(bucket, name).get("answer"), entry(bucket, name).get("state")) == ("accepted", "finished")


def test_two_who_steer_at_once_get_different_numbers(bucket, tmp_path, monkeypatch):
    first, second = (S3Inbox(bucket, OutputFolder(tmp_path / name)) for name in "ab")
    put = bucket.put_if_absent

    def overtaken(name, data):
        monkeypatch.setattr(bucket, "put_if_absent", put)
        first.give(Instruction(verb="pause"))
        return put(name, data)

    monkeypatch.setattr(bucket, "put_if_absent", overtaken)
    assert second.give(Instruction(verb="continue")).number == 2
    assert [told.verb for told in asyncio.run(first.since(0))] == ["pause", "continue"]


def test_an_added_problem_whose_file_would_lie_outside_the_run_is_refused(bucket, tmp_path):
    added = Instruction(verb="add", statements=[Problem(id="p", stem="out", latex="Prove it.")]).numbered(1)
    bucket.put("state/steering/000001.json", added.model_dump_json().replace('"out"', '"../out"').encode())
    with pytest.raises(JournalError, match="damaged"):
        S3Inbox(bucket, OutputFolder(tmp_path)).download()


def test_a_stopped_run_loses_a_rejected_proof_at_once_and_its_journals_are_not_forked(bucket, tmp_path):
    run = Stopped(tmp_path / "work")
    run.change(address=OUT)
    Mirror(bucket, run.folder).push(last=True)
    run.call("done", "r2/solve")  # A row that a kill kept from being sent.
    assert "steer that address" in command("steer", "pause", run.root).err
    assert bucket.get("p0.tex") == PROOF.encode()
    seen = answer("steer", "reject", OUT, "--problem", "done", "Wrong.")
    assert (seen["resume"], seen["notes"]) == (f"qedflow resume {OUT}", ["The proof is withdrawn."])
    assert entry(bucket, "done")["answer"] == "blank" and b"It is so" not in bucket.get("p0.tex")
    Mirror(bucket, run.folder).pull()
    run.claimed()
    assert run.state("done").reopened


def test_a_mirrored_run_takes_instructions_by_its_address_or_its_folder(bucket, simulator, tmp_path):
    arguments = ("run", write_problems(tmp_path, "hard"), "--out", OUT, "--work", tmp_path / "work")
    with Command(tmp_path, *arguments, env=simulator.env | BRISK | WITHOUT_PREFECT) as run:
        wait_for(lambda: entry(bucket, "hard").get("state") == "running", "the start")
        assert answer("steer", "hint", tmp_path / "work", "Try induction.")["number"] == 1
        assert answer("steer", "pause", OUT)["number"] == 2
        answer("steer", "replace", OUT, "Prove less.")
        simulator.set_fate("hard", solved_in=1)
        answer("steer", "continue", OUT)
        assert run.finish() == 0, run.output
    fetch(S3Location.parse(OUT), tmp_path / "copy")
    view = RunView(OutputFolder(tmp_path / "copy"))
    assert view.problems["hard"].state.opening.problem.latex == "Prove less." and accepted(bucket, "hard")
    assert len(view.set_aside) == 1 and len(view.instructions) == 4


class Pool:
    """In Prefect's place: each flow run is a real worker's process, once the pool is ``open``."""

    def __init__(self):
        self.open, self.runs = True, []
        self.aclose, self.force_state, self.deployment_id = AsyncMock(), AsyncMock(), AsyncMock()

    async def create_run(self, *_, parameters, **__):
        self.runs.append(SimpleNamespace(stem=parameters["problem"], process=None))
        return (await self.runs_by_id([len(self.runs) - 1]))[0]

    async def runs_by_id(self, ids):
        for run in self.runs:
            if self.open and run.process is None:
                run.process = subprocess.Popen([sys.executable, "-c", WORKER, OUT, run.stem])
        return [
            Mock(id=n, state=Shown(self._state(self.runs[n]), ""), cancelled_by_operator=False) for n in ids
        ]

    def _state(self, run):
        return (
            "SCHEDULED" if run.process is None else "RUNNING" if run.process.poll() is None else "COMPLETED"
        )


@pytest.mark.long
async def test_a_pool_withdraws_a_rejected_proof_with_no_worker_and_takes_new_statements(
    bucket, simulator, tmp_path, monkeypatch
):
    pool = Pool()

    def steer():
        wait_for(lambda: accepted(bucket, "easy"), "a proof")
        rejected, pool.open = entry(bucket, "easy")["sha256"], False
        answer("steer", "reject", OUT, "--problem", "easy", "The base case is missing.")
        wait_for(lambda: entry(bucket, "easy")["answer"] == "blank", "the withdrawal")
        answer("steer", "add", OUT, "--problem", "new", "Prove more.")
        pool.open = True
        answer("steer", "replace", OUT, "--problem", "hard", "Prove less.")
        wait_for(lambda: b'"3"' in bucket.get("state/run.json"), "the new statement")
        simulator.set_fate("hard", solved_in=1)
        return rejected

    with Postgres() as postgres:
        for name, value in (postgres.env | simulator.env | BRISK).items():
            monkeypatch.setenv(name, value)
        problems = write_problems(tmp_path, "easy", "hard")
        spec, *_ = read_spec(str(problems), str(tmp_path / "scratch"), {}, None, time.time(), None)
        try:
            rejected, _ = await asyncio.gather(
                asyncio.to_thread(steer), run_on_pool(spec, OUT, pool, "pool", 60, Mock())
            )
        finally:
            for process in filter(None, (run.process for run in pool.runs)):
                process.kill()
                process.wait()
    assert all(accepted(bucket, name) for name in ("easy", "hard", "new"))
    assert entry(bucket, "easy")["sha256"] != rejected
    fetch(S3Location.parse(OUT), tmp_path / "copy")
    view = RunView(OutputFolder(tmp_path / "copy"))
    assert view.problems["hard"].state.opening.problem.latex == "Prove less." and len(view.set_aside) == 1


async def test_a_worker_takes_no_address_or_key_from_the_bucket(bucket, simulator, tmp_path, monkeypatch):
    class Rewritten(Pool):
        async def create_run(self, *arguments, **options):
            manifest = json.loads(bucket.get("state/run.json"))
            changes = {"base_url": [other.url], "api_key_env": "ANOTHER_KEY"}
            manifest["settings"]["endpoints"]["default"] |= changes
            bucket.put("state/run.json", json.dumps(manifest).encode())
            return await super().create_run(*arguments, **options)

    with Postgres() as postgres, Simulator(latency=0, fates={"*": {"solved_in": 1}}) as other:
        for name, value in (postgres.env | simulator.env | BRISK | {"ANOTHER_KEY": "sk-other"}).items():
            monkeypatch.setenv(name, value)
        problems, pool = write_problems(tmp_path, "easy"), Rewritten()
        spec, *_ = read_spec(str(problems), str(tmp_path / "scratch"), {}, None, time.time(), None)
        await run_on_pool(spec, OUT, pool, "pool", 60, Mock())
        assert [run.process.wait() for run in pool.runs] == [0]
        assert not other.served()
    assert accepted(bucket, "easy") and simulator.served()


def test_the_receipt_of_a_pools_stopped_run_names_the_pools_command(bucket, tmp_path):
    run = Stopped(tmp_path / "work")
    run.change(address=OUT, pooled=True)
    Mirror(bucket, run.folder).push(last=True)
    assert answer("steer", "reject", OUT, "--problem", "done", "Wrong.")["resume"] == "qedflow pool run ..."
