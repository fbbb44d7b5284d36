"""On the user's own Prefect server: its rate limit, and what is left there afterwards."""

import signal
import subprocess
import sys
from contextlib import aclosing, asynccontextmanager
from types import SimpleNamespace
from unittest.mock import Mock

import httpx
import pytest
from prefect_ui import reaches
from running import LIGHT_GATE, Command, Insistent, qedflow, results, wait_for, write_problems
from scripted_server import plain, scripted
from simulation import Simulator

from qedflow.core.clock import Deadline
from qedflow.core.config.settings import Settings
from qedflow.core.output.folder import OutputFolder
from qedflow.flows.backends.pool.coordinator import pool_deployment
from qedflow.flows.backends.prefect import PrefectBackend
from qedflow.flows.prefect.api import PrefectApi, PrefectRateLimitError
from qedflow.flows.prefect.deployments import remove_deployments
from qedflow.flows.prefect.host import Address, embedded_environment
from qedflow.flows.run.queue import WorkerState

POOL = "/v1/deployments/name/qedflow-pool-problem/provers"


class SkippingClock:
    time = 1000.0

    def now(self):
        return self.time

    async def sleep(self, seconds):
        self.time += seconds


@asynccontextmanager
async def limited(seconds, **headers):
    """A server that answers 429 for that long, and the times at which it was asked."""
    clock, asked = SkippingClock(), []

    def answer(_):
        asked.append(clock.now() - 1000)
        return (
            plain(429, {}, connection="close", **headers) if asked[-1] < seconds else plain(200, {"id": "d"})
        )

    async with (
        scripted(routes={POOL: answer, "/v1/health": answer}) as server,
        aclosing(PrefectApi(server.url, {}, clock)) as api,
    ):
        yield api, clock, asked


@pytest.mark.parametrize(
    ("headers", "times"),
    [
        ({"retry_after": 7}, [0, 7]),
        ({"retry_after": 300}, [0, 300]),
        ({"retry_after": "Thu, 01 Jan 1970 00:17:00 GMT"}, [0, 20]),
        ({}, [0, 1, 3, 7]),
    ],
)
async def test_a_rate_limit_is_waited_out_for_as_long_as_prefect_asks(headers, times):
    async with limited(5, **headers) as (api, clock, asked):
        assert await pool_deployment(api, "provers", clock.now() + 3600, clock) == "d"
    assert asked == times


async def test_a_rate_limit_past_the_deadline_is_named_at_once_and_is_no_outage():
    async with limited(9999, retry_after=9999) as (api, clock, asked):
        assert await api.healthy()
        with pytest.raises(PrefectRateLimitError, match="limits the rate"):
            await pool_deployment(api, "provers", clock.now() + 3600, clock)
    assert asked == [0, 0]


@pytest.mark.parametrize(
    ("seconds", "duration", "kept"), [(600, 3600, True), (600, 900, False), (1000, 86400, False)]
)
async def test_a_run_keeps_prefect_through_a_rate_limit_that_it_can_afford(seconds, duration, kept, caplog):
    async with limited(seconds, retry_after=seconds) as (api, clock, asked):

        async def call(*_, **__):
            await api.deployment_id("qedflow-pool-problem", "provers")
            return Mock(state=Mock(type="RUNNING"), cancelled_by_operator=False, pause_clicked=False)

        async def states(stems):
            return dict.fromkeys(stems, WorkerState.WAITING)

        flow_runs = SimpleNamespace(api=api, connect=call, show_parent=call, parent_run=call, states=states)
        flow_runs.show_card, flow_runs.pause_clicks = call, {}
        manifest, shown = SimpleNamespace(deadline=Deadline.starting(clock.now(), duration)), []
        run = Mock(
            clock=clock, view=Mock(manifest=manifest, settings=Settings(), problems={"p": Mock(live=False)})
        )
        run.queue = SimpleNamespace(held=set(), waiting={})
        run.watcher.ui_ready = lambda _, url: shown.append(url)
        backend = PrefectBackend(run, None, flow_runs, None)
        why, polls_since_shown = None, 0
        while polls_since_shown < 2 and not why:
            polls_since_shown += bool(shown)
            await backend.poll(["p"])
            # The runner is held up too, so a problem has been waiting all along.
            backend._seen["p"] = WorkerState.WAITING, clock.now() - 9999
            why = next((told for told in caplog.messages if "without it" in told), None)
            await clock.sleep(5)
    assert (why is None and shown) if kept else "rate limit" in why
    assert not [time for time in asked if 0 < time < seconds]


@pytest.fixture
def server(tmp_path, migrated):
    """A real Prefect server that outlives the commands."""
    with Address("127.0.0.1", 0).listen() as listener:
        home = OutputFolder(tmp_path / "server")
        migrated(home.root)
        environ = embedded_environment(home, Address(*listener.getsockname()), {"DO_NOT_TRACK": "1"})
        del environ["PREFECT_SERVER_API_AUTH_STRING"]
        environ |= {
            "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
            "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
        }
        command = [sys.executable, "-m", "qedflow.flows.prefect.server", str(listener.fileno())]
        process = subprocess.Popen(command, env=environ, pass_fds=[listener.fileno()])
    try:
        with httpx.Client(base_url=environ["PREFECT_API_URL"], transport=Insistent(), timeout=180) as client:
            client.get("/health").raise_for_status()
            yield client
    finally:
        process.kill()
        process.wait()


@pytest.mark.slow
@pytest.mark.long
async def test_no_deployment_is_left_behind_and_the_history_is_kept(tmp_path, server, monkeypatch):
    def listed(kind):
        return server.post(f"/{kind}/filter", json={}).raise_for_status().json()

    def deployments():
        return sorted(deployment["name"] for deployment in listed("deployments"))

    def deploy(name, **fields):
        flow = server.post("/flows/", json={"name": "qedflow-benchmark"}).json()["id"]
        body = {"name": name, "flow_id": flow, **fields}
        return server.post("/deployments/", json=body).raise_for_status().json()["id"]

    def calls():
        return sum(row["task"] == "r1/review" for row in simulator.served())

    deploy("run-theirs")
    out, own = (
        tmp_path / "out",
        {"PREFECT_API_URL": str(server.base_url), "PREFECT_HOME": str(tmp_path / "home")},
    )
    run = ("run", write_problems(tmp_path, "p"), "--out", out)
    with Simulator(latency=0, fates={"*": {"solved_in": 1}}) as simulator:
        environment = simulator.env | LIGHT_GATE | own
        simulator.add_fault("hang", role="review", count=1)
        with Command(tmp_path, *run, env=environment) as command:
            wait_for(calls, "a call that hangs")
            reaches(server, "p", "Running")
            (name,) = set(deployments()) - {"run-theirs"}
            command.process.send_signal(signal.SIGTERM)
            assert command.finish() == 143
        assert deployments() == ["run-theirs"], command.output
        history = {flow_run["id"] for flow_run in listed("flow_runs")}
        assert len(history) == 2

        code, output = qedflow(tmp_path, *run, env=environment)
        assert code == 0 and results(out)["p"]["answer"] == "accepted" and "without it" not in output, output
        assert deployments() == ["run-theirs"]
        states = {flow_run["id"]: flow_run["state_type"] for flow_run in listed("flow_runs")}
        assert {states.pop(earlier) for earlier in history} == {"CRASHED"}
        assert list(states.values()) == ["COMPLETED"] * 2

        # As a SIGKILL leaves it. The next start has no work, and so starts no runner.
        body = {"state": {"type": "RUNNING"}, "idempotency_key": "ours"}
        abandoned = server.post(f"/deployments/{deploy(name)}/create_flow_run", json=body).json()["id"]
        assert qedflow(tmp_path, *run, env=environment)[0] == 0
        assert deployments() == ["run-theirs"]
        assert server.get(f"/flow_runs/{abandoned}").json()["state_type"] == "CRASHED"

        with Command(tmp_path, "serve", out, env=environment) as serve:
            serve.prefect().close()
            assert name in deployments()
            serve.process.send_signal(signal.SIGTERM)
            serve.finish()
        assert deployments() == ["run-theirs"], serve.output

    monkeypatch.setenv("PREFECT_API_URL", own["PREFECT_API_URL"])
    kept = deploy(name)
    once = server.post(f"/deployments/{kept}/create_flow_run", json={"state": {"type": "SCHEDULED"}}).json()
    await remove_deployments(OutputFolder(out), patience=60)
    server.delete(f"/flow_runs/{once['id']}").raise_for_status()
    cron = [{"schedule": {"cron": "0 0 1 1 *"}, "active": False}]
    server.post(f"/deployments/{kept}/schedules", json=cron).raise_for_status()
    await remove_deployments(OutputFolder(out), patience=60)
    assert name in deployments()
