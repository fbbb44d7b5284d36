import json
import os
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from prefect_ui import cancel, listed, reaches, retry
from recorded import Recorded
from running import (
    LIGHT_GATE,
    WITHOUT_PREFECT,
    Command,
    assert_complete,
    qedflow,
    results,
    wait_for,
    write_problems,
)
from simulation import Simulator
from typer.testing import CliRunner

from qedflow.cli.main import make_app
from qedflow.core.clock import SystemClock
from qedflow.core.errors import ConfigError, InputError
from qedflow.core.output.folder import OutputFolder
from qedflow.core.output.login import host_lock
from qedflow.flows.prefect.schedules import find_zone, next_firing, parse_start
from qedflow.flows.prefect.served import ServeProcess, announce, wait_for_served
from qedflow.flows.prefect.unsupervised import UnsupervisedRuns

ZURICH, KATHMANDU = ZoneInfo("Europe/Zurich"), ZoneInfo("Asia/Kathmandu")
NOW = datetime(2027, 1, 1, tzinfo=UTC)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.timeout(900)
def test_scheduled_runs_fire_by_themselves_and_outlast_a_restart(tmp_path, migrated):
    served, named = tmp_path / "served", tmp_path / "served" / "named"
    problems = write_problems(tmp_path, "plain", "interrupted", "cancelled", "once", "repeated")

    def schedule(*arguments):
        code, output = qedflow(tmp_path, "schedule", "--out", served, "--json", *arguments, env=environment)
        assert code == 0, output
        return json.loads(output)

    def folder_of(made):
        return wait_for(lambda: next(served.glob(f"*-{made['id'][-6:]}"), None), "the run's folder")

    def soon(seconds):
        return (datetime.now(UTC) + timedelta(seconds=seconds)).isoformat(timespec="seconds")

    def hung():
        return {row["problem"] for row in simulator.served() if row["outcome"] == "hang"}

    def fill_in_form(**fields):
        body = {"parameters": fields, "state": {"type": "SCHEDULED"}}
        made = api.post(f"{deployment}/create_flow_run", json=body)
        assert made.is_success, made.text
        return made.json()

    with Simulator(latency=0, fates={"*": {"solved_in": 1}}) as simulator:
        environment = simulator.env | LIGHT_GATE
        simulator.add_fault("rejected", problem="plain", role="review", count=1)
        simulator.add_fault("hang", problem="interrupted", role="review", count=1)
        simulator.add_fault("hang", problem="cancelled", role="review", count=1)
        plain = ("run", problems, "--only", "plain", "--out", served)
        assert qedflow(tmp_path, *plain, env=environment | WITHOUT_PREFECT)[0] == 1
        simulator.add_fault("hang", problem="plain", role="review", count=1)

        migrated(served)
        with Command(tmp_path, "serve", served, env=environment) as serve, serve.prefect() as api:
            retry(api, reaches(api, "plain", "Failed"))
            found = api.get("/deployments/name/qedflow-benchmark/start-a-run").json()
            deployment = f"/deployments/{found['id']}"
            refused = api.post(f"{deployment}/create_flow_run", json={"parameters": {"input": "absent"}})
            assert refused.status_code == 422 and "absent does not exist" in refused.json()["detail"]
            both = ["interrupted", "cancelled"]
            unwanted = schedule(problems, "--at", soon(3600))
            kept = schedule(problems, "--at", soon(7200))
            assert schedule("--cancel", unwanted["id"][-8:])["id"] == unwanted["id"]
            interrupted = fill_in_form(input=str(problems), only=both, contest=True, out="named")
            wait_for(lambda: hung() == {"plain", *both}, "the hung calls")
            # The problem that was retried and the new run's two count their slots together.
            with closing(sqlite3.connect(OutputFolder(served).served_slots)) as slots:
                assert slots.execute("SELECT count(*) FROM tickets WHERE granted NOT NULL").fetchone()[0] >= 3
            cancel(api, reaches(api, "cancelled", "Running"))
            used = fill_in_form(input=str(problems), only=["once"], out="named")
            assert "holds another run" in reaches(api, used["id"], "Failed")["state"]["message"]
            reaches(api, "cancelled", "Cancelled")
            switched_off = [{"schedule": {"cron": "0 0 1 1 *"}, "active": False}]  # As the UI makes them.
            (off,) = api.post(f"{deployment}/schedules", json=switched_off).raise_for_status().json()
            # Read as UTC, these hours would never come during the test.
            hour = datetime.now(KATHMANDU).hour
            cron = f"* {hour},{(hour + 1) % 24} * * *"
            repeating = schedule(problems, "--only", "repeated", "--cron", cron, "--tz", "Asia/Kathmandu")
            once = schedule(problems, "--only", "once", "--deadline", "1h", "--at", soon(15))
            api.post(f"{deployment}/pause_deployment").raise_for_status()
            serve.process.terminate()
            assert serve.finish() == 0 and serve.leaves_nothing_behind()
        assert results(named)["interrupted"]["state"] == "pending"
        deadline = OutputFolder(named).read_manifest().deadline
        stopped_at = time.time()

        with Command(tmp_path, "serve", served, env=environment) as serve, serve.prefect() as api:
            assert {kept["id"], repeating["id"], off["id"]} <= {item["id"] for item in schedule("--list")}
            reaches(api, "plain", "Proved")
            reaches(api, "problems (simulated)", "1 of 1 accepted")
            assert api.get(deployment).json()["paused"]
            api.delete(f"{deployment}/schedules/{off['id']}").raise_for_status()
            api.post(f"{deployment}/resume_deployment").raise_for_status()
            (firing, *_) = wait_for(
                lambda: [r for r in listed(api, "flow_runs") if r["auto_scheduled"] and r["run_count"]],
                "a firing",
            )
            schedule("--cancel", repeating["id"])
            for run in (interrupted, once, firing):
                reaches(api, run["id"], "Completed")
            reaches(api, "cancelled", "Cancelled")
            assert [row["problem"] for row in simulator.served()].count("cancelled") == 2
            retry(api, reaches(api, interrupted["id"], "Completed"))
            reaches(api, "cancelled", "Completed")
            assert [item["id"] for item in schedule("--list")] == [kept["id"]]
            assert not [
                r for r in listed(api, "flow_runs") if r["auto_scheduled"] and r["state_type"] == "SCHEDULED"
            ]

    assert {name: e["answer"] for name, e in results(named).items()} == dict.fromkeys(both, "accepted")
    for made, problem in ((once, "once"), (firing, "repeated")):
        assert {name: e["answer"] for name, e in results(folder_of(made)).items()} == {problem: "accepted"}
    assert_complete(folder_of(once))
    assert results(served)["plain"]["answer"] == "accepted"
    assert OutputFolder(named).read_manifest().deadline == deadline
    solves = [row["problem"] for row in simulator.served() if row["task"] == "r1/solve"]
    assert solves.count("interrupted") == solves.count("plain") == 1
    clock = OutputFolder(folder_of(once)).read_manifest().deadline
    assert clock.started_at >= max(stopped_at, datetime.fromisoformat(once["next_start"]).timestamp())
    assert clock.ends_at - clock.started_at == pytest.approx(3600)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "gpu-node.invalid", ""])
def test_serving_beyond_loopback_is_refused_without_a_password(tmp_path, monkeypatch, host):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it tried to listen"))
    monkeypatch.setenv("QEDFLOW_PASSWORD", " ")
    refusal = CliRunner().invoke(make_app(), ["serve", "served", "--host", host]).exception
    assert isinstance(refusal, ConfigError) and "QEDFLOW_PASSWORD" in str(refusal)
    assert not (tmp_path / "served").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("own_file", "arguments", "environ", "adopts"),
    [
        ("there", [], {}, False),
        ("never", [], {}, False),
        ("gone", [], {}, True),
        ("there", ["--config", "qedflow.toml"], {}, True),
        ("there", [], {"QEDFLOW_CONFIG": "qedflow.toml"}, True),
    ],
)
def test_serve_gives_a_run_another_file_only_if_named_or_gone_and_once_it_listens(
    tmp_path, monkeypatch, own_file, arguments, environ, adopts
):
    async def end_at_once(*_):
        pass

    monkeypatch.setattr("qedflow.flows.prefect.host.PrefectHost.keep_up", end_at_once)
    monkeypatch.setattr("qedflow.flows.prefect.serve._follow_runs", end_at_once)
    folder, own, local = Recorded(tmp_path / "out").folder, tmp_path / "own.toml", tmp_path / "qedflow.toml"
    update = {"config": own, "had_config": own_file != "never"}
    folder.write_manifest(folder.read_manifest().model_copy(update=update))
    for path in (local, own) if own_file == "there" else (local,):
        path.touch()

    def serve(port):
        return (
            CliRunner()
            .invoke(make_app(), ["serve", "out", "--port", str(port), *arguments], env=environ)
            .exception
        )

    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Cannot listen" in str(serve(taken.getsockname()[1]))
    assert folder.read_manifest().config == own
    assert serve(0) is None
    assert folder.read_manifest().config == (local if adopts else own)


@pytest.mark.slow
async def test_stopping_serve_stops_only_the_supervisors_that_it_started(tmp_path):
    holding = "import fcntl, os, sys; f = open(sys.argv[1], 'w'); fcntl.flock(f, fcntl.LOCK_EX); "
    holding += "print(os.getpid(), file=f, flush=True); print(flush=True); sys.stdin.read()"
    supervisors = {}
    with ExitStack() as stack:
        for name in ("scheduled", "by-hand", "resumed-by-hand"):
            folder = Recorded(tmp_path / name).folder
            command = [sys.executable, "-c", holding, folder.state / "run.lock"]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            supervisors[name] = stack.enter_context(process)
            process.stdout.readline()
            mark = {"scheduled": process.pid, "resumed-by-hand": os.getpid()}.get(name)
            folder.write_manifest(folder.read_manifest().model_copy(update={"served_supervisor": mark}))
        await UnsupervisedRuns(OutputFolder(tmp_path), SystemClock()).stop_own_runs()
    assert [name for name, process in supervisors.items() if process.returncode] == ["scheduled"]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["problems.json"], "one of --at"),
        (["problems.json", "--at", "2999-01-05 18:00", "--cron", "0 18 * * *"], "one of --at"),
        (["--at", "2999-01-05 18:00"], "Name the problems"),
        (["missing.json", "--at", "2999-01-05 18:00"], "missing.json"),
        (["problems.json", "--at", "2999-01-05 18:00", "--only", "absent"], "absent"),
        (["problems.json", "--at", "2999-01-05 18:00", "--deadline", "soon"], "deadline"),
        (["problems.json", "--at", "2999-01-05 18:00"], "Start qedflow serve"),
    ],
)
def test_what_would_fail_at_the_start_is_refused_when_it_is_scheduled(tmp_path, arguments, named):
    write_problems(tmp_path, "p")
    refusal = CliRunner().invoke(make_app(), ["schedule", "--tz", "UTC", *arguments]).exception
    assert isinstance(refusal, InputError | ConfigError) and named in str(refusal)


def test_scheduling_waits_for_a_serve_that_is_starting_and_not_for_a_run(tmp_path):
    folder, served = OutputFolder(tmp_path), ServeProcess(pid=os.getpid(), api_url="", deployment="")
    with host_lock(folder):
        with folder.run_lock():
            assert wait_for_served(folder, lambda: pytest.fail("it waited for a run")) is None
        assert wait_for_served(folder, lambda: announce(folder, served)) == served


@pytest.mark.parametrize(
    "text",
    [
        "2027-01-05 18:00",
        " 2027-1-5  18:00:00 ",
        "2027/01/05, 6pm",
        "2027-01-05 6:00 PM",
        "2027-01-05T18:00",
        "2027-01-05T17:00:00.000Z",
        "2027-01-05 17:00 utc",
        "2027-01-05 12:00 -05:00",
        "2027-01-05 9:00-08",
        "2027-01-05 22:45+0545",
    ],
)
def test_times_are_read_as_people_type_them(text):
    assert parse_start(text, ZURICH, NOW) == datetime(2027, 1, 5, 17, tzinfo=UTC)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        *(
            (text, "Write it like")
            for text in ("", "18:00", "2027-01-05", "2027-01-05 6", "01/05/2027 18:00")
        ),
        *((f"2027-{rest}", "Write it like") for rest in ("02-30 18:00", "01-05+01:00", "01-05 18:00 EST")),
        ("2026-12-31 18:00", "has passed"),
        ("2027-03-28 02:30", "clocks change"),
        ("2027-10-31 02:30", "clocks change"),
    ],
)
def test_a_time_that_is_past_or_would_be_a_guess_is_refused(text, named):
    with pytest.raises(InputError, match=named):
        parse_start(text, ZURICH, NOW)


def test_an_offset_chooses_between_the_two_times_of_a_fold():
    first, second = (parse_start(f"2027-10-31 02:30+0{n}:00", ZURICH, NOW) for n in (2, 1))
    assert second - first == timedelta(hours=1)


def test_cron_keeps_to_the_wall_clock_of_its_zone():
    winter, summer = (next_firing("0 18 * * fri", ZURICH, NOW.replace(month=month)) for month in (1, 7))
    assert (winter.astimezone(UTC).hour, summer.astimezone(UTC).hour, summer.weekday()) == (17, 16, 4)


@pytest.mark.parametrize("cron", ["", "daily", "0 18 * *", "* * * * * *", "61 * * * *", "0 0 30 2 *"])
def test_a_cron_that_never_fires_is_refused(cron):
    with pytest.raises(InputError, match="never fires"):
        next_firing(cron, ZURICH, NOW)


def test_a_zone_is_found_in_any_case_or_by_its_city():
    assert [find_zone(name).key for name in ("utc", "new york")] == ["UTC", "America/New_York"]
    for name in ("Europe", "Mars/Olympus", "../UTC", ""):
        with pytest.raises(InputError, match="not a time zone"):
            find_zone(name)
