"""The flow runs through which Prefect shows one run and its problems."""

import math
from collections.abc import Collection

from qedflow.core.config.settings import RunSettings
from qedflow.core.frozen import sha256
from qedflow.core.journal.problem_state import ProblemState
from qedflow.core.journal.records import Status, Stop
from qedflow.core.output.manifest import Manifest
from qedflow.flows.prefect.api import (
    BENCHMARK_FLOW,
    FINAL_STATES,
    PAUSED,
    PROBLEM_FLOW,
    STARTING,
    FlowRun,
    PrefectApi,
    Shown,
    completed_run,
    shown_as,
)
from qedflow.flows.prefect.status_card import StatusCard
from qedflow.flows.run.queue import WorkerState
from qedflow.flows.run.stops import INTERRUPTED
from qedflow.reports.data.progress import progress
from qedflow.reports.data.results import current_result
from qedflow.reports.data.view import ProblemView, RunView
from qedflow.reports.text.cards import run_card


class FlowRuns:
    """One flow run for the run and one per problem, found again by key, so a resume creates none twice."""

    def __init__(
        self,
        api: PrefectApi,
        deployment: str,
        run: str,
        manifest: Manifest,
        parent: str | None,
        asked_at: float = math.inf,
    ) -> None:
        """A Cancel that came after ``asked_at`` holds. An earlier one is overruled."""
        self._asked_at = asked_at
        self.parent = parent
        self.api = api
        self._deployment = deployment
        self._run = run
        self._manifest = manifest
        self._problem_deployment: str | None = None
        self._made: dict[str, FlowRun] = {}
        self._card: StatusCard | None = None
        self.pause_clicks: dict[str, FlowRun] = {}
        """Those among the problems that ``states`` last read."""

    async def connect(self, state: Shown) -> None:
        """Find or create the parent run. ``state`` is the one it is created in."""
        deployment = await self.api.deployment_id(PROBLEM_FLOW, self._deployment)
        if self.parent is None:
            parent = await self.api.create_run(
                await self.api.deployment_id(BENCHMARK_FLOW, self._deployment),
                state,
                name=self._manifest.input.stem + (" (simulated)" if self._manifest.simulated else ""),
                parameters={"input": str(self._manifest.input), "out": self._run},
                idempotency_key=self._key(""),
            )
            self.parent = parent.id
        self._problem_deployment = deployment

    async def parent_run(self) -> FlowRun | None:
        return next(iter(await self.api.runs_by_id([self.parent] if self.parent else [])), None)

    async def show_parent(self, state: Shown) -> None:
        run = await self.parent_run()
        if run is not None and run.state != state and not self._stays_cancelled(run, state):
            await self.api.force_state(run.id, state)

    async def show_card(self, view: RunView, now: float, *, running: bool) -> None:
        if self.parent is not None:
            if self._card is None or self._card.run_id != self.parent:
                self._card = StatusCard(self.api, self.parent, self._manifest.input.stem)
            await self._card.show(run_card(view, now, running=running))

    async def claim(self, stem: str) -> str | None:
        """Its flow run's id, for a process of the supervisor's own. None if a Cancel holds."""
        run = await self._problem_run(stem, STARTING)
        if run.cancelled_since(self._asked_at):
            return None
        if run.state != STARTING:
            await self.api.force_state(run.id, STARTING)
        return run.id

    async def schedule(self, stem: str) -> None:
        """Ask the runner for a process."""
        run = await self._problem_run(stem, Shown("SCHEDULED", "Scheduled"))
        if run.state.type != "SCHEDULED" and not run.cancelled_since(self._asked_at):
            await self.api.force_state(run.id, Shown("SCHEDULED", "AwaitingRetry"))

    async def states(self, stems: Collection[str]) -> dict[str, WorkerState]:
        """A problem that was deleted counts as cancelled."""
        made = {stem: self._made[stem] for stem in stems if stem in self._made}
        found = await self.api.runs_by_id([run.id for run in made.values()])
        runs = {str(run.parameters.get("problem")): run for run in found}
        self.pause_clicks = {stem: run for stem, run in runs.items() if run.pause_clicked}
        seen = {stem: worker_state(run) for stem, run in runs.items()}
        for stem in made.keys() - runs.keys():
            if await self.api.has_deployment(str(made[stem].deployment_id)):
                seen[stem] = WorkerState.CANCELLED
        return {stem: seen.get(stem, WorkerState.ENDED) for stem in stems}

    def knows(self, stem: str) -> bool:
        return stem in self._made

    async def show(self, stem: str, state: Shown) -> None:
        """Make Prefect agree with the journal about a problem that no process is working on."""
        run = await self._problem_run(stem, state)
        renamed = state.type in ("COMPLETED", "PAUSED") and run.state.name != state.name
        if (run.state.type != state.type or renamed) and not self._stays_cancelled(run, state):
            await self.api.force_state(run.id, state)

    async def show_stopped(self, problem: ProblemView, settings: RunSettings) -> None:
        status = Status(stop=Stop.ERROR, reason=problem.damage) if problem.damage else problem.state.status
        status = status if status and status.stop else INTERRUPTED
        await self.show(problem.stem, shown_problem(status, problem.state, settings))

    def _stays_cancelled(self, run: FlowRun, state: Shown) -> bool:
        """Prefect's may be the only record of a Cancel that came just before an interruption or a start."""
        if state.type in ("CRASHED", "PAUSED"):
            return run.cancelled_by_operator
        return state.type == "RUNNING" and run.cancelled_since(self._asked_at)

    async def _problem_run(self, stem: str, state: Shown) -> FlowRun:
        assert self.parent is not None and self._problem_deployment is not None
        run = await self.api.create_run(
            self._problem_deployment,
            state,
            name=stem,
            parameters={"run": self._run, "problem": stem},
            idempotency_key=self._key(stem),
            parent_task_run_id=await self.api.create_link(self.parent, stem),
            tags=["simulated"] if self._manifest.simulated else [],
        )
        self._made[stem] = run
        return run

    def _key(self, stem: str) -> str:
        return sha256("\n".join((self._deployment, self._run, self._manifest.run_id, stem)))


def shown_problem(status: Status, state: ProblemState, settings: RunSettings) -> Shown:
    """A finished problem's state is named for its outcome, such as Proved or Blank."""
    if status.stop is Stop.PAUSED and state.paused:
        return PAUSED
    if status.stop in (Stop.SHARE, Stop.PAUSED):
        return shown_as(status, "Queued again")
    return shown_as(status, current_result(state, settings).label.capitalize())


def shown_finished(view: RunView, now: float) -> Shown:
    accepted = sum(problem.state.accepted is not None for problem in view.problems.values())
    return completed_run(accepted, len(view.problems), str(progress(view, now, running=False)["status"]))


def worker_state(run: FlowRun) -> WorkerState:
    if run.cancelled_by_operator:
        return WorkerState.CANCELLED
    if run.state.type in FINAL_STATES or run.state == PAUSED:
        return WorkerState.ENDED
    return WorkerState.WAITING if run.state.type == "SCHEDULED" else WorkerState.STARTED
