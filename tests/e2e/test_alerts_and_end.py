"""Alerts and ``run.on_end`` around real runs."""

import json
import signal

import pytest
from faults import BRISK, ENDLESS, await_call, stop
from recorded import command
from running import WITHOUT_PREFECT, Command, qedflow, wait_for, write_problems
from simulation import Simulator
from webhook import SECRET, Webhook

from qedflow.core.errors import QedflowError
from qedflow.core.output.folder import OutputFolder
from qedflow.core.problems.problem import Problem
from qedflow.flows.alerts.refusals import alerting_refusal
from qedflow.flows.run.run import Run
from qedflow.flows.steering import verbs
from qedflow.flows.steering.places import FolderPlace

pytestmark = pytest.mark.slow

NOTE_END = 'echo "$QEDFLOW_END_REASON $(grep -c accepted "$QEDFLOW_END_FOLDER/results.json")" >>ends'


def on_end(script):
    return {"QEDFLOW_RUN__ON_END": json.dumps(["sh", "-c", script])}


def ends(folder):
    return (folder / "ends").read_text().splitlines() if (folder / "ends").exists() else []


def test_on_end_waits_out_an_interruption_and_nothing_is_told_or_run_twice(tmp_path):
    out = tmp_path / "out"
    with Simulator(latency=0.05, fates={"*": ENDLESS}) as simulator, Webhook(status=None) as hook:
        env = simulator.env | BRISK | WITHOUT_PREFECT | hook.env
        start = ("run", write_problems(tmp_path, "a"), "--out", out)
        with Command(tmp_path, *start, env=env | on_end(f"{NOTE_END}; env")) as run:
            await_call(simulator, "a")
            wait_for(lambda: hook.pings, "a heartbeat")
            assert stop(run, signal.SIGTERM) == 143 and not ends(tmp_path)
        hook.status = 200
        simulator.set_fate("*", solved_in=1)
        code, output = qedflow(tmp_path, "resume", out, env=env)
        assert code == 0 and qedflow(tmp_path, "resume", out, env=env)[0] == 0
    assert [line.split()[0] for line in ends(tmp_path)] == ["finished"] and ends(tmp_path) != ["finished 0"]
    assert hook.text.count("a: Accepted, with the outcome proved") == hook.text.count("has finished") == 1
    assert "has been resumed" in hook.text and "waits to be resumed" not in hook.text
    assert all(message["title"].startswith("SIMULATED") for message in hook.messages)
    assert "QEDFLOW_END_SIMULATED=true" in OutputFolder(out).log("on-end").read_text()
    written = b"".join(path.read_bytes() for path in out.rglob("*") if path.is_file())
    assert SECRET.encode() not in written and SECRET not in output + run.output + hook.text


def test_a_passed_deadline_runs_on_end_and_a_kill_or_a_time_limit_in_it_is_loud(tmp_path):
    out = tmp_path / "out"
    with Simulator(latency=0.05, fates={"*": ENDLESS}) as simulator, Webhook() as hook:
        env = (
            simulator.env | BRISK | WITHOUT_PREFECT | hook.env | on_end(f"{NOTE_END}; echo stuck; sleep 300")
        )
        with Command(tmp_path, "run", write_problems(tmp_path, "a"), "--out", out, env=env):
            await_call(simulator, "a")
        manifest = OutputFolder(out).read_manifest()
        passed = manifest.deadline.model_copy(update={"ends_at": manifest.deadline.started_at})
        OutputFolder(out).write_manifest(manifest.model_copy(update={"deadline": passed}))
        with Command(tmp_path, "resume", out, env=env):
            wait_for(lambda: ends(tmp_path), "the command")
            assert "reached its deadline" in hook.text
        code, output = qedflow(tmp_path, "resume", out, env=env | {"QEDFLOW_RUN__ON_END_TIMEOUT": "0.5s"})
    assert (
        code == 1 and "stuck" in output and [line.split()[0] for line in ends(tmp_path)] == ["deadline"] * 2
    )
    assert "was cut short" in hook.text and "was killed after" in hook.text
    assert hook.text.count("reached its deadline") == 1 and hook.pings[-1] == "/fail"


def test_a_refused_run_alerts_once_and_runs_nothing(tmp_path):
    start = ("run", write_problems(tmp_path, "a"), "--out", tmp_path / "out")
    with Webhook() as hook:
        env = hook.env | on_end(NOTE_END) | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
        for _ in range(2):
            assert qedflow(tmp_path, *start, env=env | {"QEDFLOW_GATE__PASSSES": "1"})[0] == 2
        assert len(hook.messages) == 1 and "PASSSES is not a setting" in hook.text and hook.pings == ["/fail"]
        code, output = qedflow(tmp_path, *start, env=env | {"QEDFLOW_NOTIFY__URLS": f"slak://{SECRET}"})
    assert code == 2 and "no service named slak" in output and SECRET not in output and not ends(tmp_path)


def test_a_refusal_that_is_not_quoted_is_not_blamed_on_the_input(tmp_path, monkeypatch):
    @alerting_refusal
    def start(out):
        raise QedflowError("PostgreSQL failed")

    with Webhook() as hook:
        for name, value in (hook.env | {"XDG_CACHE_HOME": str(tmp_path / "cache")}).items():
            monkeypatch.setenv(name, value)
        with pytest.raises(QedflowError):
            start(str(tmp_path))
    assert "output says why" in hook.text and "PostgreSQL" not in hook.text


def test_a_late_instruction_does_not_hold_on_end_back_and_another_user_does_not_run_it(tmp_path, monkeypatch):
    out, closing = tmp_path / "out", Run.write_last_reports

    def add_while_closing(run):
        verbs.add(FolderPlace(run.folder, run.clock), [Problem(id="b", latex="Prove more.", stem="b")])
        closing(run)

    with Simulator(fates={"*": {"solved_in": 1}}) as simulator, monkeypatch.context() as patch:
        env = simulator.env | BRISK | WITHOUT_PREFECT
        for name, value in (env | on_end(NOTE_END)).items():
            patch.setenv(name, value)
        patch.chdir(tmp_path)
        patch.setattr(Run, "write_last_reports", add_while_closing)
        patch.setattr(signal, "signal", lambda *_: None)  # The command's handlers would outlast the test.
        assert command("run", write_problems(tmp_path, "a"), "--out", out).code == 0
        assert [line.split()[0] for line in ends(tmp_path)] == ["finished"]
        patch.undo()
        code, output = qedflow(tmp_path, "resume", out, env=env | {"XDG_STATE_HOME": str(tmp_path / "other")})
    assert code == 0 and "run.on_end will not run" in output and len(ends(tmp_path)) == 1
    assert OutputFolder(out).read_results().entry("b").answer == "accepted"
