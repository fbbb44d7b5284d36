"""Keeping the run-wide files of the output folder level with the journals."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from qedflow.core.clock import Clock
from qedflow.core.errors import DiskFullError
from qedflow.reports.data.progress import progress
from qedflow.reports.data.summary_files import RENEWED_SECONDS, SummaryWriter
from qedflow.reports.data.tokens import token_row
from qedflow.reports.data.view import RunView
from qedflow.reports.page.report import render_report

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 20
_MOST_TIME_SHARE = 0.02
"""A file that is slow to make is made less often."""


@dataclass
class _DerivedFile:
    path: Path
    make: Callable[[bool], str]
    shortest_gap: float
    longest_gap: float = float("inf")
    version: int = -1
    written_at: float = float("-inf")
    took: float = 0.0


def token_log(view: RunView) -> str:
    return "".join(json.dumps(token_row(p.id, attempt)) + "\n" for p, attempt in view.attempts())


class ReportFiles:
    """Each file is made whole from the journals, so any process may write it."""

    def __init__(self, view: RunView, clock: Clock) -> None:
        self.ui_url: str | None = None
        self._view = view
        self._clock = clock
        self._summaries, self._summaries_due = SummaryWriter(view.folder, view.settings), float("-inf")
        self._files = [
            _DerivedFile(view.folder.token_log, lambda _: token_log(view), 1),
            _DerivedFile(view.folder.progress, self._progress, 1, _HEARTBEAT_SECONDS),
            _DerivedFile(
                view.folder.report, lambda running: render_report(view, clock.now(), running=running), 10, 300
            ),
        ]

    def keep_fresh(self) -> None:
        if (began := self._clock.now()) >= self._summaries_due:
            self._summaries.write_idle(self._view)
            self._summaries_due = began + max(RENEWED_SECONDS, (self._clock.now() - began) / _MOST_TIME_SHARE)
        for file in self._files:
            age = self._clock.now() - file.written_at
            due = age >= max(file.shortest_gap, file.took / _MOST_TIME_SHARE)
            if (due and file.version != self._view.version) or age >= file.longest_gap:
                self._write(file, running=True)

    def write_all(self, *, running: bool) -> None:
        for file in self._files:
            self._write(file, running=running)
        self._summaries.write_idle(self._view, again=True)

    def _write(self, file: _DerivedFile, *, running: bool) -> None:
        began = self._clock.now()
        try:
            self._view.folder.files.write(file.path, file.make(running).encode(), durable=not running)
            file.version = self._view.version
        except DiskFullError as error:
            log.info("%s", error)
        except Exception:
            # A report is never worth a run.
            log.exception("Could not write %s.", file.path.name)
        file.written_at = self._clock.now()
        file.took = file.written_at - began

    def _progress(self, running: bool) -> str:
        beat = progress(
            self._view, self._clock.now(), running=running, ui_url=self.ui_url if running else None
        )
        return json.dumps(beat, indent=1) + "\n"
