"""A problem's page in Prefect's UI, as the problem's own process obeys it and keeps it up to date.

The process does this itself because a problem that is retried under ``qedflow serve`` has no supervisor.
"""

import asyncio
import logging
import math
import os
import signal
import time
from contextlib import suppress

from qedflow.core.config.settings import Settings
from qedflow.core.errors import QedflowError
from qedflow.core.journal.recorder import Recorder
from qedflow.core.journal.records import Phase, Status, Stop
from qedflow.core.output.folder import OutputFolder
from qedflow.flows.prefect.api import (
    PAUSED,
    RUNNING,
    STARTING,
    PrefectApi,
    PrefectUnavailableError,
    Shown,
    shown_as,
)
from qedflow.flows.prefect.flow_runs import shown_finished, shown_problem
from qedflow.flows.prefect.pausing import PauseSwitch
from qedflow.flows.prefect.status_card import CARD_SECONDS, StatusCard
from qedflow.reports.data.view import ProblemView, RunView
from qedflow.reports.text.cards import Card, problem_card, run_card

log = logging.getLogger(__name__)

_LISTEN_SECONDS = 10
_PAUSING_SECONDS = 2


class ProblemPage:
    def __init__(
        self, api: PrefectApi, run_id: str, deployment_id: str, folder: OutputFolder, stem: str
    ) -> None:
        self.deleted = False
        self.has_tasks = False
        """An earlier start has shown its steps here."""
        self.clicked = asyncio.Event()
        """Set it to have the page read at once."""
        self._api, self._run_id, self._deployment_id = api, run_id, deployment_id
        self._folder, self._stem = folder, stem
        self._card = StatusCard(api, run_id, stem)
        self._resumed = False
        self._problem: ProblemView | None = None
        self._following: asyncio.Task[None] | None = None

    async def read_history(self) -> None:
        with suppress(PrefectUnavailableError, TimeoutError):
            async with asyncio.timeout(20):
                states = await self._api.history(self._run_id)
                starts = [s["name"] for s in states if s["type"] == "SCHEDULED" or s["name"] == STARTING.name]
                self._resumed = starts[-1:] == ["Resuming"]
                if len(starts) > 1:
                    ours = {"flow_runs": {"id": {"any_": [self._run_id]}}}
                    self.has_tasks = bool(await self._api.request("POST", "/task_runs/count", ours))

    def begin(self, recorder: Recorder) -> None:
        """Call with the problem's lock held, or a supervisor would hear of a Resume and start it too."""
        assert recorder.state.opening is not None
        name = recorder.state.opening.problem.id
        self._problem = ProblemView(name, self._stem, self._folder.journal(self._stem), recorder.state, True)
        switch = PauseSwitch(self._folder, name)
        if self._resumed:
            switch.give(pause=False)
        self._following = asyncio.create_task(self._follow(switch))

    def stop_following(self) -> None:
        if self._following is not None:
            self._following.cancel()

    async def end(self, status: Status) -> Shown:
        """The state to end in. Prefect has been given it already if it is Paused."""
        if self._problem is None or self.deleted or status.stop is Stop.INTERRUPTED:
            return shown_as(status)
        self._problem.live = False
        shown = shown_problem(status, self._problem.state, self._settings().run)
        with suppress(QedflowError, OSError, TimeoutError):
            async with asyncio.timeout(5):
                if shown == PAUSED:
                    await self._api.force_state(self._run_id, shown)
                await self._card.show(self._current_card())
                if self._folder.run_lock().holder() is None:
                    await self._update_parent()
        return shown

    async def _follow(self, switch: PauseSwitch) -> None:
        shown_at = -math.inf
        while True:
            self.clicked.clear()
            try:
                if runs := await self._api.runs_by_id([self._run_id]):
                    await switch.follow(self._api, runs[0])
                    if runs[0].state.type in ("COMPLETED", "FAILED", "CRASHED") or runs[0].state == PAUSED:
                        await self._api.force_state(self._run_id, RUNNING)  # Another process's last word.
                elif await self._api.has_deployment(self._deployment_id):
                    self.deleted = True
                    os.kill(os.getpid(), signal.SIGTERM)  # As a Cancel arrives.
                    return
                if runs and time.monotonic() - shown_at >= CARD_SECONDS:
                    shown_at = time.monotonic()
                    await self._card.show(self._current_card())
            except (QedflowError, OSError) as error:
                log.info("%s", error)
            with suppress(TimeoutError):
                async with asyncio.timeout(_PAUSING_SECONDS if switch.shows_pause else _LISTEN_SECONDS):
                    await self.clicked.wait()

    def _settings(self) -> Settings:
        return Settings.model_validate(self._folder.read_manifest().settings)

    def _current_card(self) -> Card:
        assert self._problem is not None
        deadline = self._folder.read_manifest().deadline
        return problem_card(self._problem, self._settings(), deadline.ends_at - time.time())

    async def _update_parent(self) -> None:
        """A Retry may have mended the last failure of a run that has ended."""
        for run in await self._api.runs_by_id([self._run_id]):
            if (parent := await self._api.parent_of(run)) is not None:
                view = await asyncio.to_thread(RunView, self._folder)
                finished = all(problem.phase is Phase.FINISHED for problem in view.problems.values())
                if finished and parent.state.type in ("FAILED", "CRASHED", "COMPLETED"):
                    await self._api.force_state(parent.id, shown_finished(view, time.time()))
                card = run_card(view, time.time(), running=False)
                await StatusCard(self._api, parent.id, parent.name).show(card)
