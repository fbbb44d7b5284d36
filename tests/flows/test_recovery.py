"""What a restart makes of Cancels and Retries that were under way. test_schedule.py restarts for real."""

import time
from contextlib import aclosing
from datetime import UTC, datetime

import pytest
from recorded import Recorded

from qedflow.flows.prefect.api import BENCHMARK_FLOW, PROBLEM_FLOW, PrefectApi, Shown, shown_as
from qedflow.flows.prefect.flow_runs import FlowRuns
from qedflow.flows.prefect.recovery import recover
from qedflow.flows.run.stops import INTERRUPTED


class Remembered(PrefectApi):
    """One run and its one problem. A history is like "SCHEDULED@1 RUNNING@2", in seconds from now."""

    def __init__(self, out, parent, problem):
        super().__init__("http://127.0.0.1:9", {})
        self.began = time.time()
        self.parameters = {BENCHMARK_FLOW: {"out": out}, PROBLEM_FLOW: {"run": out, "problem": "p0"}}
        self.states = {BENCHMARK_FLOW: self._read(parent), PROBLEM_FLOW: self._read(problem)}

    def _read(self, history):
        steps = (step.split("@") for step in history.split())
        return [{"type": kind, "message": None, "timestamp": self._at(int(at))} for kind, at in steps]

    def _at(self, seconds):
        return datetime.fromtimestamp(self.began + seconds, UTC).isoformat()

    def _run(self, flow):
        ids = dict.fromkeys(("id", "name", "deployment_id", "parent_task_run_id"), flow)
        return ids | {"state": self.states[flow][-1], "parameters": self.parameters[flow]}

    def ends(self):
        return " ".join(states[-1]["type"] for states in self.states.values())

    async def request(self, method, path, body=None):
        flow = PROBLEM_FLOW if PROBLEM_FLOW in f"{path} {(body or {}).get('deployments')}" else BENCHMARK_FLOW
        if path.startswith("/flow_run_states"):
            return self.states[flow]
        if path.endswith("/set_state"):
            return self.states[flow].append(body["state"] | {"timestamp": self._at(101)})
        if path.endswith("/filter"):
            kind = self.states[flow][-1]["type"]
            wanted = body["flow_runs"]["state"]["type"]["any_"] if "deployments" in body else [kind]
            return [self._run(flow)] if kind in wanted else []
        return self._run(flow)


@pytest.mark.parametrize(
    ("out", "parent", "problem", "afterwards"),
    [
        ("sub", "SCHEDULED@1 RUNNING@2", "SCHEDULED@3 RUNNING@4", "SCHEDULED RUNNING"),
        ("sub", "SCHEDULED@1 RUNNING@2", "SCHEDULED@3 CANCELLING@4", "SCHEDULED CANCELLED"),
        ("sub", "SCHEDULED@1 CANCELLING@5", "SCHEDULED@3", "CANCELLED CANCELLED"),
        ("sub", "SCHEDULED@1 CANCELLED@5", "SCHEDULED@3 CRASHED@6", "CANCELLED CANCELLED"),
        ("sub", "SCHEDULED@1 CANCELLED@5", "SCHEDULED@6 RUNNING@7", "CANCELLED SCHEDULED"),
        ("sub", "SCHEDULED@1 FAILED@5", "SCHEDULED@6 PENDING@7", "FAILED SCHEDULED"),
        (".", "RUNNING@1", "SCHEDULED@3 RUNNING@4", "CRASHED CRASHED"),
        (".", "RUNNING@1 CRASHED@5", "SCHEDULED@3 CRASHED@6", "CRASHED CRASHED"),
        (".", "RUNNING@1 FAILED@5", "SCHEDULED@6", "FAILED SCHEDULED"),
        (".", "RUNNING@1 FAILED@5", "SCHEDULED@6 CANCELLING@7", "CRASHED CANCELLED"),
        (".", "RUNNING@1 FAILED@5 SCHEDULED@6 PENDING@7", "SCHEDULED@3 FAILED@4", "SCHEDULED FAILED"),
    ],
)
async def test_a_restart_takes_up_what_was_asked_for_and_nothing_else(
    tmp_path, out, parent, problem, afterwards
):
    folder = Recorded(tmp_path / out, "p").folder
    async with aclosing(Remembered(out, parent, problem)) as api:
        await recover(type(folder)(tmp_path), api, "local", api.began + 100)
    assert api.ends() == afterwards


@pytest.mark.parametrize(("asked", "afterwards"), [(1, "CANCELLING CANCELLING"), (9, "RUNNING SCHEDULED")])
async def test_only_a_later_request_overrules_a_cancel_that_no_journal_has(tmp_path, asked, afterwards):
    manifest = Recorded(tmp_path, "p").folder.read_manifest()
    async with aclosing(Remembered(".", "CANCELLING@5", "CANCELLING@5")) as api:
        flow_runs = FlowRuns(api, "local", ".", manifest, None, api.began + asked)
        await flow_runs.connect(Shown("RUNNING", "Running"))
        await flow_runs.show_parent(Shown("CRASHED", "Crashed"))
        await flow_runs.show("p0", shown_as(INTERRUPTED))
        await flow_runs.show_parent(Shown("RUNNING", "Running"))
        await flow_runs.schedule("p0")
    assert api.ends() == afterwards
