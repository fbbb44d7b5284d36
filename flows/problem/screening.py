"""Screening a run's referees once, whichever of its processes asks first."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import ExitStack, aclosing, closing, suppress
from dataclasses import dataclass
from functools import partial

from qedflow.core.clock import Clock
from qedflow.core.config.reloading import current_settings
from qedflow.core.config.settings import Settings
from qedflow.core.errors import DiskFullError, FolderBusyError, JournalError
from qedflow.core.gate.screening import SCREENING, SCREENING_STEM, Screening
from qedflow.core.journal.database import Journal
from qedflow.core.journal.outages import OUTAGE_LOG, Outage
from qedflow.core.journal.problem_state import ProblemState, latest_outages
from qedflow.core.journal.recorder import Recorder
from qedflow.core.journal.records import Opening, Status
from qedflow.core.output.folder import OutputFolder
from qedflow.core.problems.problem import Problem
from qedflow.core.scheduling.overlapping import open_broker
from qedflow.reports.data.view import ProblemView
from qedflow.serving.client.limits import LearntLimits
from qedflow.serving.client.live_settings import LiveSettings
from qedflow.serving.client.model_client import ModelClient
from qedflow.serving.client.retry import outlasted
from qedflow.serving.transport.http import HttpTransport
from qedflow.tasks.check.screening import screen_referees
from qedflow.tasks.desk import Screener, unscreened

log = logging.getLogger(__name__)

OPENING = Opening(problem=Problem(id=SCREENING, latex="", stem=SCREENING_STEM), strategy="screening")


def screened_once(
    settings: Settings, clock: Clock, attempt: Callable[[], Awaitable[Sequence[Screening] | None]]
) -> Screener:
    """``attempt`` gives None while it has to wait. Its first result is kept for the whole process."""
    found: Sequence[Screening] | None = None
    one_at_a_time = asyncio.Lock()

    async def screenings() -> Sequence[Screening]:
        nonlocal found
        async with one_at_a_time:
            while found is None:
                if (found := await attempt()) is None:
                    await clock.sleep(1)
            return found

    return screenings if settings.gate.screening else unscreened


@dataclass
class SharedScreening:
    """Its calls are in a journal of their own, so the others replay them."""

    folder: OutputFolder
    settings: Settings
    clock: Clock
    live: LiveSettings | None = None
    """None in the supervisor, which screens ahead of need and reads the run's settings file for itself."""

    def __post_init__(self) -> None:
        self._view = ProblemView(SCREENING, SCREENING_STEM, self.folder.screening)
        self._awaited: dict[str, float] = {}
        """When each outage was first seen in another process's screening."""

    def screener(self) -> Screener:
        attempt = self._try_ahead if self.live is None else partial(self._try_in_need, self.live)
        return screened_once(self.settings, self.clock, attempt)

    def state(self) -> ProblemState:
        if self.folder.screening.exists():
            self._view.refresh()
        return self._view.state

    async def _try_ahead(self) -> Sequence[Screening] | None:
        """It outlasts any outage, so that the run goes on showing whether its referees are there."""
        manifest = self.folder.read_manifest()
        live = LiveSettings(self.settings, manifest.config, lambda: current_settings(manifest, os.environ))
        found = None
        with suppress(FolderBusyError, DiskFullError), self.folder.screening_lock():
            found = await live.run(lambda _: self._screen(live))
        self.settings = live.settings
        if found is not None and self._outages(self.settings.judges):
            await self.clock.sleep(self.settings.retries.longest_wait)
            return None
        return found

    async def _try_in_need(self, live: LiveSettings) -> Sequence[Screening] | None:
        """Raises once a referee's outage has lasted too long. Or the gate would wait as long again."""
        patience, began = live.settings.retries.outage, self.clock.now()
        with suppress(FolderBusyError, DiskFullError), self.folder.screening_lock():
            for outage in self._outages(self._awaited):
                if outage.at - outage.since >= patience:  # The process that we waited for has given up.
                    raise outlasted(outage)
            self._pass_on_outages(live)
            found = await self._screen(live)
            for outage in self._outages(live.settings.judges):
                if outage.at - began >= patience:
                    raise outlasted(outage)
            return found
        self._pass_on_outages(live)
        return None

    def _outages(self, endpoints: Collection[str]) -> list[Outage]:
        return [it for it in latest_outages([self.state()]) if not it.over and it.endpoint in endpoints]

    def _pass_on_outages(self, live: LiveSettings) -> None:
        """To wait for another process's screening is to wait for its endpoints."""
        for outage in latest_outages([self.state()]):
            name, now = outage.endpoint, self.clock.now()
            if outage.over and self._awaited.pop(name, None) is not None:
                logging.getLogger(OUTAGE_LOG).warning("%s", outage.notice)
            elif not outage.over and name in live.settings.judges:
                live.endpoint(name)  # A mend holds for this process too.
                if name not in self._awaited:
                    logging.getLogger(OUTAGE_LOG).warning("%s", outage.notice)
                if now - self._awaited.setdefault(name, now) > live.settings.retries.outage:
                    raise outlasted(outage)

    async def _screen(self, live: LiveSettings) -> Sequence[Screening]:
        settings = live.settings
        with ExitStack() as stack:
            recorder = Recorder(stack.enter_context(closing(self._open())), self.clock)
            if recorder.state.in_flight:  # A status turns what a kill cut short into lost attempts.
                recorder.commit_now([Status(at=self.clock.now())])
            broker = stack.enter_context(closing(open_broker(self.folder.broker, self.clock)))
            broker.enrol(recorder.account, recorder.state.spend)
            async with aclosing(HttpTransport(settings.timeouts, self.clock)) as transport:
                limits = LearntLimits(self.folder.limits)
                client = ModelClient(settings, 0, transport, broker, recorder, self.clock, limits, live)
                return await screen_referees(client)

    def _open(self) -> Journal:
        path = self.folder.screening
        if path.exists():
            try:
                with closing(Journal.open(path)) as journal:
                    journal.verify()
            except JournalError as error:
                log.warning("%s It is kept, and the referees are screened again.", error)
                for file in path.parent.glob(f"{path.name}*"):
                    file.replace(file.with_name(f"damaged-{file.name}"))
        if not path.exists():
            Journal.create(path, OPENING)
        return Journal.open(path)
