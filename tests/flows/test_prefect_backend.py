"""The local Prefect backend without a server. test_early_start.py tries it with one."""

import contextvars
import gc
import os
import weakref
from contextlib import aclosing, closing
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock, patch

import pytest

from qedflow.core.clock import SystemClock
from qedflow.core.journal.records import StepResult
from qedflow.core.output.folder import OutputFolder
from qedflow.core.output.login import host_lock
from qedflow.core.scheduling.broker import SharedBroker
from qedflow.core.scheduling.overlapping import open_broker
from qedflow.core.scheduling.slots import Claim, Priority
from qedflow.flows.backends.prefect import PrefectBackend, _choose_server
from qedflow.flows.prefect.early_steps import EarlyExecutor
from qedflow.flows.prefect.executor import MOST_REPLAYS_SHOWN
from qedflow.flows.prefect.served import ServeProcess, announce
from qedflow.flows.run.queue import WorkerState


async def test_a_long_replay_is_not_kept_and_nothing_is_once_prefect_is_up():
    early, results, shown = EarlyExecutor(), [], []

    async def body():
        results.append(weakref.ref(result := StepResult(key="k")))
        return result

    async def show(name, key, after, body, *, replayed):
        if not replayed:  # As Prefect's executor treats a long journal.
            await body()
            shown.append(key)

    def kept():
        return sum(result() is not None for result in results)

    gc.disable()  # The flow freezes all that is alive when it starts, so no cycle is ever collected.
    try:
        for number in range(1000):
            await early.run("solve", f"r{number}", (), body, replayed=True)
        await early.run("solve", "new", (), body, replayed=False)
        assert kept() <= MOST_REPLAYS_SHOWN + 2
        early.show_with(SimpleNamespace(run=show), contextvars.Context())
        await early.caught_up()
        assert (shown, kept()) == (["new"], 0)
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("state", "queued", "shows_end", "workers"),
    [
        (WorkerState.STARTED, True, True, {}),
        (WorkerState.CANCELLED, False, True, {}),
        (WorkerState.CANCELLED, True, False, {"p": WorkerState.WAITING}),
        (WorkerState.WAITING, False, False, {}),
    ],
)
async def test_showing_the_end_of_a_process_undoes_no_cancel_or_retry(state, queued, shows_end, workers):
    async def states(stems):
        return dict.fromkeys(stems, state)

    run = Mock(clock=Mock(now=lambda: 0.0), view=Mock(problems={"p": Mock(live=False)}))
    run.queue.waiting = {"p": 0.0} if queued else {}
    flow_runs = AsyncMock(states=states, pause_clicks={})
    backend = PrefectBackend(run, None, flow_runs, None)
    backend._listened_at, backend._why_hopeless = 0.0, lambda: None
    backend._processes["p"] = Mock(is_alive=lambda: False, returned=False)
    assert await backend.poll([]) == workers
    assert flow_runs.show_stopped.called == shows_end


async def test_a_command_on_a_served_folder_counts_its_own_calls_with_the_other_runs(tmp_path):
    folder, clock = OutputFolder(tmp_path), SystemClock()
    claim = Claim(problem="p", priority=Priority.WRITE, replicas={"a": 1, "b": 1}, max_tokens=1, hold_for=60)
    with host_lock(folder), patch.dict(os.environ):
        announce(folder, ServeProcess(pid=os.getpid(), api_url="http://127.0.0.1:9", deployment="local"))
        flow_runs, _ = _choose_server(None, Mock(folder=folder), None)
        ours, theirs = open_broker(folder.broker, clock), SharedBroker(folder.served_slots, clock)
    with closing(ours), closing(theirs):
        async with aclosing(flow_runs.api), theirs.hold(claim) as first, ours.hold(claim) as second:
            assert {first.replica, second.replica} == {"a", "b"}
