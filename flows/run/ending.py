"""What surrounds a supervised run: alerts while it works, then the last upload, alert and ``run.on_end``."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

from qedflow.core.errors import QedflowError, UsageError
from qedflow.core.journal.records import Status, Stop
from qedflow.flows.alerts.alerter import Alerter, Upload
from qedflow.flows.alerts.events import Ending, ending_of
from qedflow.flows.alerts.sending import LAST_SECONDS
from qedflow.flows.backends.children import on_stop_signals
from qedflow.flows.run.opening import RunSpec
from qedflow.flows.run.run import Run

if TYPE_CHECKING:
    from qedflow.flows.run.mirroring import Mirroring

log = logging.getLogger(__name__)

_AFTER_SIGNAL_SECONDS = 6.0
"""Of the 8 that a stop may take."""
_BRIEF_SECONDS = 3.0


class RunEnd:
    """Enter it before ``Run.open``, and give it the run and then what ``supervise`` returns."""

    def __init__(self, spec: RunSpec, mirroring: "Mirroring | None" = None) -> None:
        place = spec.pool_address or (str(mirroring.location) if mirroring else None)
        self._alerter = Alerter(spec.folder, spec.settings, spec.own_config, place)
        self._mirroring = mirroring
        self._outlives_crash = spec.settings.run.contest or spec.pool_address is not None
        """Docker and EC2 start a contest again, and a pool's workers carry on. Both need their nodes."""
        self.run: Run | None = None
        self.cause: Status | None = None
        self.upload: Upload | None = None
        """Sends the records of alerts and of ``run.on_end`` to S3, after the last upload."""
        self.taken_over: Callable[[], bool] = lambda: False
        self.succeeded = True
        """Neither the last upload nor ``run.on_end`` failed."""

    def watch(self, run: Run) -> None:
        self.run = run
        self._watching = run.in_background(self._alerter.watch(run.view, lambda: run.queue.rounds))

    async def __aenter__(self) -> Self:
        await self._alerter.check()
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        run, mirroring = self.run, self._mirroring
        if run is not None:
            self._watching.cancel()
        uploaded = None if self.upload is None else error is None
        if mirroring is not None:
            limits = (run.signalled_at, run.view.manifest.deadline) if run else (None, None)
            self.succeeded = uploaded = mirroring.finish(*limits)
            self.upload = mirroring.send_records
        if run is None or (isinstance(error, UsageError) and not run.queue.rounds):
            return  # It was refused, and whoever started it will mend that and start it again.
        if isinstance(error, QedflowError):
            error.alerted = True
        if not self._alerter.is_wanted or self.taken_over():
            return
        notes = []
        if error is not None:
            name = "an error" if isinstance(error, QedflowError) else f"an unexpected {type(error).__name__}"
            notes.append(f"Its supervisor met {name}; see its output.")
        if run.queued_too_late:
            notes.append("An instruction came as it ended, and waits for qedflow resume.")
        ending, patience = self._ending(run, error), _patience(run)
        finishing = asyncio.create_task(
            self._alerter.finish(
                run.view, ending, notes=notes, uploaded=uploaded, upload=self.upload, patience=patience
            )
        )

        def stop_waiting(_: int) -> None:
            finishing.cancel()

        on_stop_signals(stop_waiting)
        await asyncio.wait([finishing])
        if finishing.cancelled() and ending is not Ending.INTERRUPTED and run.settings.run.on_end:
            log.warning("If run.on_end has begun, it goes on. A resume says how it went, or starts it.")
        self.succeeded &= not finishing.cancelled() and finishing.result()

    def _ending(self, run: Run, error: BaseException | None) -> Ending:
        unfinished = set(run.queue.unfinished) - run.queued_too_late
        left_over = (self.cause.stop if self.cause else Stop.INTERRUPTED) if unfinished else None
        ending = ending_of(run.view, run.clock.now(), left_over, ignoring=run.queued_too_late)
        if error is None:
            return ending
        return ending if ending is Ending.INTERRUPTED and self._outlives_crash else Ending.FAILED


def _patience(run: Run) -> float:
    if run.signalled_at is not None:
        return max(0.5, min(_BRIEF_SECONDS, run.signalled_at + _AFTER_SIGNAL_SECONDS - time.monotonic()))
    left = run.view.manifest.deadline.ends_at - run.clock.now()
    return LAST_SECONDS if left < 0 else max(_BRIEF_SECONDS, min(LAST_SECONDS, left - 2))
