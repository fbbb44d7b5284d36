"""Each problem's summary, kept beside its journal. One that cannot be trusted is made from the journal."""

import json
import logging
import os
import time
import zlib
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from pydantic import ValidationError

from qedflow.core.config.settings import Settings
from qedflow.core.errors import DiskFullError, JournalError
from qedflow.core.frozen import Frozen
from qedflow.core.journal.database import Journal
from qedflow.core.journal.problem_state import latest_outages
from qedflow.core.journal.records import Opening
from qedflow.core.output.files import write_atomically
from qedflow.core.output.folder import OutputFolder
from qedflow.core.output.results import Entry
from qedflow.reports.data.summary import ProblemSummary, RunSummary, summarise
from qedflow.reports.data.view import ProblemView, RunView, outages_to_show

log = logging.getLogger(__name__)

FORMAT = 1
"""Raise it when the same journal would be summarised differently."""
RENEWED_SECONDS = 3.0
_TRUSTED_SECONDS = 3 * RENEWED_SECONDS


class _Stamped(Frozen):
    last_row: int
    basis: str
    summary: ProblemSummary


class SummaryWriter:
    """Files are stamped and replaced whole, so two writers can at worst leave one that is not used."""

    def __init__(self, folder: OutputFolder, settings: Settings) -> None:
        """``settings`` are the manifest's, which readers have too."""
        self._folder, self._settings = folder, settings
        self._written: dict[Path, object] = {}

    def write(self, *problems: ProblemView, again: bool = False) -> None:
        """Of one that has not changed, it only renews the file's time, unless ``again``."""
        entries = _entries(self._folder) if problems else {}
        for problem in problems:
            state, path, entry = problem.state, problem.summary_file, entries.get(problem.id)
            basis = _basis(problem, self._settings, entry)
            stamp = state.opening, state.seq, basis
            try:
                if again or self._written.get(path) != stamp:
                    summary = summarise(problem, self._settings, entry)
                    text = _Stamped(last_row=state.seq, basis=basis, summary=summary).model_dump_json()
                    write_atomically(path, zlib.compress(text.encode(), 1), durable=False)
                    self._written[path] = stamp
                elif problem.live:
                    os.utime(path)
            except Exception:  # A summary is never worth a run.
                self._written.pop(path, None)
                log.info("Could not write %s.", path, exc_info=True)

    def write_idle(self, view: RunView, *, again: bool = False) -> None:
        """For the journals that no process holds, however their last owner ended."""
        idle = (it for it in (view.screening, *view.problems.values()) if not it.live and it.damage is None)
        self.write(*(it for it in idle if it.opening is not None), again=again)


def read_summary(folder: OutputFolder) -> RunSummary:
    """Exact for a problem at rest. That of a live one may be a few seconds old."""
    view = RunView(folder, read_journals=False)

    def read(problem: ProblemView, settings: Settings, entry: Entry | None) -> ProblemSummary:
        if (stored := _stored(problem, settings, entry)) is not None:
            return stored
        if problem is not view.screening or problem.journal.exists():
            problem.refresh()
        return summarise(problem, settings, entry)

    return summary_of(view, read)


def summary_of(
    view: RunView, make: Callable[[ProblemView, Settings, Entry | None], ProblemSummary] = summarise
) -> RunSummary:
    """For a reader that has the journals already."""
    entries = _entries(view.folder)
    problems = {stem: make(it, view.settings, entries.get(it.id)) for stem, it in view.problems.items()}
    screening = make(view.screening, view.settings, None)
    awaited = [name for problem in problems.values() for name in problem.awaited]
    return RunSummary(
        folder=view.folder,
        manifest=view.manifest,
        settings=view.settings,
        next_budget=view.next_budget,
        instructions=list(view.instructions),
        entries=entries,
        problems=problems,
        set_aside=[summarise(old, view.settings) for old in view.set_aside],
        screening=screening,
        outages=outages_to_show(view, latest_outages([screening, *problems.values()]), awaited),
    )


def _stored(problem: ProblemView, settings: Settings, entry: Entry | None) -> ProblemSummary | None:
    path = problem.summary_file
    with suppress(OSError, zlib.error, ValidationError, JournalError, DiskFullError):
        written_at = path.stat().st_mtime
        stored = _Stamped.model_validate_json(zlib.decompress(path.read_bytes()))
        with closing(Journal.open(problem.journal)) as journal:
            last_row, openings = journal.last_row(), journal.of_kind(Opening)
        if problem.live:
            current = stored.last_row <= last_row and abs(time.time() - written_at) < _TRUSTED_SECONDS
        else:  # A journal that has changed without growing may be damaged.
            current = stored.last_row == last_row and problem.journal.stat().st_mtime <= written_at
        ours = openings[-1:] == [stored.summary.opening]
        if current and ours and stored.basis == _basis(problem, settings, entry):
            return stored.summary.model_copy(update={"journal": problem.journal})
    return None


def _basis(problem: ProblemView, settings: Settings, entry: Entry | None) -> str:
    """All that a summary depends on beside its journal."""
    listed = (entry.answer, entry.sha256, entry.outcome, entry.conditions) if entry else None
    policy = settings.run.export, settings.run.contest
    return json.dumps([FORMAT, problem.id, problem.live, listed, settings.digest, policy])


def _entries(folder: OutputFolder) -> dict[str, Entry]:
    return {entry.id: entry for entry in folder.read_results().problems}
