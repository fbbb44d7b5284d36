"""Problems as Prefect's deployment runs on this machine, or as plain processes once Prefect has failed.

The supervisor forks them, and does not wait for Prefect to start. Under ``qedflow serve`` it asks the runner
instead, so that they outlive a supervisor whom nobody is there to start again.
"""

import asyncio
import logging
import math
import os
import shlex
import signal
from collections.abc import AsyncIterator, Collection, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress

from qedflow.core.clock import wait_until
from qedflow.core.journal.records import Phase, Status, Stop
from qedflow.core.scheduling.overlapping import SLOTS_VARIABLE
from qedflow.flows.backends.children import Children
from qedflow.flows.backends.forking import ForkServer
from qedflow.flows.backends.processes import SubprocessBackend
from qedflow.flows.prefect.api import (
    PAUSED,
    RUN_PAUSED,
    RUNNING,
    PrefectApi,
    PrefectRateLimitError,
    PrefectUnavailableError,
    Shown,
)
from qedflow.flows.prefect.deployments import remove_deployments
from qedflow.flows.prefect.flow_runs import FlowRuns, shown_finished
from qedflow.flows.prefect.host import (
    DEPLOYMENT_VARIABLE,
    PARENT_VARIABLE,
    PrefectHost,
    host_for,
    served_root,
)
from qedflow.flows.prefect.pausing import PauseSwitch
from qedflow.flows.prefect.served import find_served
from qedflow.flows.prefect.status_card import CARD_SECONDS
from qedflow.flows.run.queue import WorkerState
from qedflow.flows.run.run import Run
from qedflow.flows.run.stops import CANCELLED, DEADLINE, INTERRUPTED
from qedflow.flows.run.supervisor import Backend, RunCancelledError
from qedflow.reports.data.view import ProblemView

log = logging.getLogger(__name__)

WITHOUT_PREFECT = "Prefect could not be kept up, so the run went on without it. Its UI is incomplete."
_SHORTEST_RUN = 30.0
_LISTEN_SECONDS = 3
"""How often to look for a Cancel. A runner passes one on at once, but only to processes that it started."""
_OBEY_SECONDS = 30
_MOST_DEATHS = 3
_LONGEST_RATE_LIMIT = 900


@asynccontextmanager
async def local_backend(run: Run) -> AsyncIterator[Backend]:
    """Prefect if it is wanted and there is time to start it, and plain processes otherwise."""
    deadline, stems, enabled = run.queue.deadline, list(run.queue.waiting), run.settings.prefect.enabled

    async def leave_prefect() -> None:
        left = deadline.ends_at - run.clock.now()
        await remove_deployments(run.folder, patience=3 if run.signal else max(3, min(20, left - 2)))

    async with AsyncExitStack() as stack:
        if enabled:
            stack.push_async_callback(leave_prefect)
        children = stack.enter_context(Children())
        backend = SubprocessBackend(run, children)
        if enabled and stems and not run.interrupted.is_set():
            if deadline.work_ends_at - run.clock.now() < _SHORTEST_RUN:
                log.warning("There is too little time to start Prefect, so this run has no UI.")
            else:
                backend = PrefectBackend(run, children, *_choose_server(stack, run, children))
                run.watcher.ui_starting()
        backend.watch_folder(stems)
        yield backend


def retry_advice(run: Run) -> list[str]:
    """For the end of a run whose UI has closed with it, while a problem there still says to retry."""
    failed = any(it.phase is Phase.FAILED and not it.damage for it in run.view.problems.values())
    if not failed or not run.reports.ui_url or os.environ.get("PREFECT_API_URL") or find_served(run.folder):
        return []
    address = run.view.manifest.address
    place = shlex.quote(address or str(run.folder.root))
    lines = [
        "Prefect's UI has closed with the run, so a tab that is still open is out of date.",
        f"Mend the cause, then retry the failed problems with: qedflow resume {place}",
    ]
    return lines if address else [*lines, f"Or reopen the UI and choose Retry: qedflow serve {place}"]


def _choose_server(
    stack: AsyncExitStack, run: Run, children: Children
) -> tuple[FlowRuns, PrefectHost | None]:
    """That of the flow that started us, that of a ``qedflow serve``, the user's, or the run's own."""
    environ, manifest, place, host = os.environ, run.view.manifest, ".", None
    if parent := environ.get(PARENT_VARIABLE):
        api, deployment = PrefectApi(environ["PREFECT_API_URL"], environ), environ[DEPLOYMENT_VARIABLE]
        place = os.path.relpath(run.folder.root, served_root())
    elif (served := find_served(run.folder)) is not None:
        log.warning("qedflow serve is up on this folder, so problems run with its environment variables.")
        api, deployment = served.api(run.folder, environ), served.deployment
        environ[SLOTS_VARIABLE] = str(run.folder.served_slots)  # For the screening, which runs here.
    else:
        host = host_for(stack, run.folder, manifest.run_id, run.settings.prefect, children, run.clock)
        api, deployment = host.api, host.deployment
    return FlowRuns(api, deployment, place, manifest, parent or None, run.asked_at), host


class PrefectBackend(SubprocessBackend):
    def __init__(self, run: Run, children: Children, flow_runs: FlowRuns, host: PrefectHost | None) -> None:
        """``host`` is None when another process keeps both the server and the runner up."""
        super().__init__(run, children)
        self._flow_runs, self._api, self._host = flow_runs, flow_runs.api, host
        self._keeping_up = run.in_background(host.keep_up()) if host else None
        self._plain_forks = self._forks
        if host is not None:
            module = "qedflow.flows.prefect.problem_process"
            self._forks = ForkServer(children, module, host.environ, run.folder.log("problems"))
        self._untold: set[str] = set()
        """Their processes work, and have yet to hear which flow run shows them."""
        self._connected = self._given_up = False
        self._failed = False
        """A request has failed since the last poll began."""
        self._failing_since: float | None = None
        self._limited_since: float | None = None
        self._listened_at = self._card_shown_at = -math.inf
        self._pause = PauseSwitch(run.folder, None, RUN_PAUSED)
        self._dropped: set[str] = set()
        """Cancelled or deleted while queued. The queue hears of a Cancel only for one that has started."""
        self._runners = 1
        self._cancelled_at: dict[str, float] = {}

    async def start(self, stem: str, share: float | None) -> bool:
        with self._noting_failure():
            return not self._failed and await super().start(stem, share)
        return False

    async def poll(self, started: Collection[str]) -> Mapping[str, WorkerState]:
        if not self._failed and not self._is_out_of_reach():
            self._failing_since = self._limited_since = None
        if not self._given_up and (why := self._why_hopeless()):
            log.warning("%s %s", WITHOUT_PREFECT, why)
            self._given_up, self._run.reports.ui_url = True, None
            self._run.note(WITHOUT_PREFECT)
            self._tell_nothing_is_shown(self._processes)
            self._forks.close()
            self._forks = self._plain_forks  # The fault may be that Prefect cannot even be imported.
            await self._close(patience=0)
        troubled, self._failed = self._failed, False
        if self._is_out_of_reach():
            self._failing_since = self._failing_since or self._clock.now()
            return await super().poll(started)
        self._cancelled_at = {stem: at for stem, at in self._cancelled_at.items() if stem in started}
        with self._noting_failure():
            if troubled or self._clock.now() - self._listened_at >= _LISTEN_SECONDS:
                await self._listen()
            await self._follow_processes(started)
            retries = {} if started else await self._retries()
            workers = {**retries, **await super().poll(started)}
            dropped, self._dropped = self._dropped, set()
            return dict.fromkeys(dropped, WorkerState.WAITING) | workers
        return self._working()

    async def finish(self, cause: Status | None, unfinished: Collection[str]) -> None:
        if self._host is not None:
            self._host.stop_runner()
        self._tell_nothing_is_shown(self._untold)
        await super().finish(cause, unfinished)
        if not self._given_up:
            await self._close(patience=3 if cause is None else 1)

    def _is_out_of_reach(self) -> bool:
        return self._given_up or (self._host is not None and not self._host.has_answered)

    async def _spawn(self, stem: str) -> None:
        if self._given_up:
            await super()._spawn(stem)
        elif self._view.folder.problem_lock(stem).holder() is not None:
            return  # A Resume has just started it.
        elif self._host is None:
            await self._flow_runs.schedule(stem)
        elif not self._connected:
            await super()._spawn(stem)
            self._untold.add(stem)
        elif flow_run := await self._flow_runs.claim(stem):
            await super()._spawn(stem)
            self._processes[stem].tell(flow_run)

    def _tell_nothing_is_shown(self, stems: Collection[str]) -> None:
        for stem in stems:
            self._processes[stem].tell("")

    async def _follow_processes(self, started: Collection[str]) -> None:
        """Give each its flow run. Show the end of one that could not, as a runner does for its own."""
        for stem, process in list(self._processes.items()):
            if stem in self._untold:
                process.tell(await self._flow_runs.claim(stem) or "")
                self._untold.remove(stem)
            if process.is_alive() or (stem in started and not process.returned):
                continue
            if not process.returned and not (problem := self._view.problems[stem]).live:
                state = (await self._flow_runs.states([stem]))[stem]
                if state is WorkerState.CANCELLED and stem in self._run.queue.waiting:
                    self._dropped.add(stem)  # It stopped for another reason just as the Cancel came.
                    continue
                if state is not WorkerState.WAITING:  # Or a Retry would be undone.
                    await self._flow_runs.show_stopped(problem, self._view.settings.run)
            del self._processes[stem]

    async def _observe(self, stems: Collection[str]) -> dict[str, WorkerState]:
        own = await super()._observe([stem for stem in stems if stem in self._processes])
        if self._is_out_of_reach():
            return dict.fromkeys(stems, WorkerState.ENDED) | own
        runners = self._host.runners_started if self._host else self._runners
        workers = await self._flow_runs.states(stems)
        for stem, clicked in self._flow_runs.pause_clicks.items():  # Before its process could hear of it.
            switch = PauseSwitch(self._view.folder, self._view.problems[stem].id, PAUSED)
            await switch.follow(self._api, clicked)
        for stem, state in workers.items():
            if stem in own and state in (WorkerState.STARTED, WorkerState.ENDED):
                workers[stem] = own[stem]
            elif state is WorkerState.STARTED and runners > self._runners:  # The runner that took it died.
                workers[stem] = WorkerState.ENDED
            if workers[stem] is WorkerState.ENDED and stem in self._cancelled_at:
                workers[stem] = WorkerState.CANCELLED
        self._runners = runners
        return workers

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        began = self._clock.now()
        try:
            yield
        except PrefectRateLimitError:
            self._failed, self._failing_since, self._limited_since = True, None, self._limited_since or began
        except PrefectUnavailableError as error:
            log.info("%s", error)
            self._failed, self._failing_since = True, self._failing_since or began

    async def _listen(self) -> None:
        """Keep the parent run showing, and pass on the operator's Cancels and its Pause."""
        now, parent = self._clock.now(), await self._flow_runs.parent_run()
        if self._connected and parent is None:  # Deleted in the UI, or lost with a damaged database.
            self._flow_runs.parent, self._connected = None, False
        if not self._connected:
            await self._flow_runs.connect(RUNNING)
            await self._flow_runs.show_parent(RUNNING)
            parent, self._connected = await self._flow_runs.parent_run(), True
            self._run.reports.ui_url = self._api.ui_url
            self._run.watcher.ui_ready(self._view.folder, self._api.ui_url)
        if parent is not None and parent.cancelled_by_operator:
            raise RunCancelledError
        if parent is not None and parent.state.type == "CRASHED":
            await self._flow_runs.show_parent(RUNNING)  # Its flow's process died, and we did not.
        if parent is not None:
            await self._pause.follow(self._api, parent)
        working, queue = self._working(), self._run.queue
        paused = queue.held & queue.waiting.keys()
        for stem, state in (await self._flow_runs.states({*working, *paused})).items():
            if state is WorkerState.CANCELLED and stem not in working:
                self._dropped.add(stem)
            elif state is WorkerState.CANCELLED:
                late = now - self._cancelled_at.setdefault(stem, now) > _OBEY_SECONDS
                self._view.folder.problem_lock(stem).signal_holder(signal.SIGKILL if late else signal.SIGTERM)
        self._listened_at = now
        if now - self._card_shown_at >= CARD_SECONDS:
            self._card_shown_at = now
            await self._flow_runs.show_card(self._view, now, running=True)

    async def _retries(self) -> dict[str, WorkerState]:
        """A Retry that was clicked a moment ago has no process yet, and must not be left behind."""
        stops = {
            stem: (problem.state.status or Status()).stop for stem, problem in self._view.problems.items()
        }
        states = await self._flow_runs.states([s for s in stops if stops[s] in (Stop.ERROR, Stop.CANCELLED)])
        return {stem: state for stem, state in states.items() if state is WorkerState.WAITING}

    def _why_hopeless(self) -> str | None:
        deadline, host, now = self._view.manifest.deadline, self._host, self._clock.now()
        if self._limited_since is not None and self._failing_since is None:
            affordable = min(_LONGEST_RATE_LIMIT, (deadline.work_ends_at - self._limited_since) / 2)
            too_long = self._api.limited_until - self._limited_since > affordable
            return "Its rate limit would hold the problems up for too long." if too_long else None
        patience = min(
            self._view.settings.prefect.patience, (deadline.work_ends_at - deadline.started_at) / 2
        )
        if host is not None and host.server_deaths >= _MOST_DEATHS:
            return "Its server keeps stopping; see state/logs/prefect-server.log."
        if host is not None and host.runner_deaths >= _MOST_DEATHS:
            if os.environ.get("PREFECT_API_URL") and not host.has_answered:
                return "The server in PREFECT_API_URL does not answer."
            return "Its runner keeps stopping; see state/logs/prefect-runner.log."
        if self._failing_since is not None:
            return "It does not answer; see state/logs." if now - self._failing_since > patience else None
        waiting_since = min((at for s, at in self._seen.values() if s is WorkerState.WAITING), default=now)
        if now - max(waiting_since, self._api.limited_until) > patience:  # A runner shares our rate limit.
            return "No runner takes up the problems; see state/logs."
        return None

    async def _close(self, patience: float) -> None:
        if self._keeping_up is not None:
            self._keeping_up.cancel()
        await (self._host.stop(patience) if self._host else self._api.aclose())

    async def _show_the_end(self, problems: Sequence[ProblemView], cause: Status | None) -> None:
        if self._given_up or not self._connected:
            return
        view, flow_runs = self._view, self._flow_runs
        shown = shown_finished(view, self._clock.now())
        failed = any(problem.phase is Phase.FAILED for problem in view.problems.values())
        kind = {INTERRUPTED: "Crashed", CANCELLED: "Cancelled"}.get(cause or DEADLINE)
        if kind := kind or ("Failed" if failed else None):
            shown = Shown(kind.upper(), kind, shown.message)

        async def flows_ended() -> bool:
            return WorkerState.STARTED not in (await flow_runs.states([p.stem for p in problems])).values()

        left = view.manifest.deadline.ends_at - self._clock.now()
        with suppress(PrefectUnavailableError, TimeoutError):
            async with asyncio.timeout(min(20, left - 5) if cause is None else 1.5):
                if cause is None:  # Let each flow send its last task, log lines and state.
                    await wait_until(self._clock, flows_ended, every=0.2, timeout=8)
                    await self._clock.sleep(2)
                await flow_runs.show_parent(shown)
                for problem in problems:
                    # Prefect shows that already, or else a Retry that has had no process yet.
                    known = cause is INTERRUPTED and (problem.state.status or Status()).stop is Stop.CANCELLED
                    if problem.damage or (flow_runs.knows(problem.stem) and not known):
                        await flow_runs.show_stopped(problem, view.settings.run)
                await flow_runs.show_card(view, self._clock.now(), running=False)
