"""The runs that one console shows, each read once and then kept level with its journals."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from qedflow.core.errors import QedflowError
from qedflow.core.imports import uncollected
from qedflow.core.output.folder import OutputFolder
from qedflow.reports.data.status import runs_within
from qedflow.reports.data.summary import RunSummary
from qedflow.reports.data.summary_files import read_summary, summary_of
from qedflow.reports.data.view import RunView


def run_name(root: Path) -> str:
    """In the console's addresses. Bytes of a folder's name that are not text become question marks."""
    return root.resolve().name.encode(errors="replace").decode() or "run"


def run_path(name: str) -> str:
    return f"/r/{quote(name, safe='')}"


@dataclass
class _Kept:
    lock: threading.Lock = field(default_factory=threading.Lock)
    view: RunView | None = None
    readers: int = 0
    manifest_as_of: int = 0


class Runs:
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.refusals: dict[OutputFolder, str] = {}
        """Why the latest start that this console made of a run ended in an error."""
        self._kept: dict[OutputFolder, _Kept] = {}

    def folders(self) -> dict[str, OutputFolder]:
        """By name: the folder's own run, and those in its sub-folders."""
        own = OutputFolder(self.root)
        found: dict[str, OutputFolder] = {}
        for folder in [own] * own.manifest.exists() + runs_within(self.root):
            name = run_name(folder.root)
            while name in found:
                name += "~"
            found[name] = folder
        return found

    def read_ahead(self) -> None:
        """While the reader is still on the way. A page that needs an unreadable run names the fault."""
        with suppress(OSError):
            for folder in self.folders().values():
                with suppress(QedflowError), self.reading(folder):
                    pass

    def has_read(self, folder: OutputFolder) -> bool:
        return folder in self._kept and self._kept[folder].view is not None

    def summary(self, folder: OutputFolder) -> RunSummary:
        """From the stored summaries, until the journals have been read for another page."""
        if not self.has_read(folder):
            return read_summary(folder)
        with self.reading(folder) as view:
            return summary_of(view)

    @contextmanager
    def reading(self, folder: OutputFolder) -> Iterator[RunView]:
        """Pages are made in threads, so a view is refreshed only while no other page reads it."""
        kept = self._kept.setdefault(folder, _Kept())
        with kept.lock:
            if kept.view is None or not kept.readers:
                kept.view = _refreshed(kept, folder)
            view, kept.readers = kept.view, kept.readers + 1
        try:
            yield view
        finally:
            with kept.lock:
                kept.readers -= 1


def _refreshed(kept: _Kept, folder: OutputFolder) -> RunView:
    as_of, view = folder.manifest.stat().st_mtime_ns, kept.view
    if view is not None and as_of != kept.manifest_as_of:
        # A view follows steering, but not a new start with other settings or restarted problems.
        view.refresh()
        steady = {"shares", "served_supervisor"}
        same = folder.read_manifest().model_dump(exclude=steady) == view.manifest.model_dump(exclude=steady)
        view = view if same and len(view.set_aside) == len(list(folder.set_aside.glob("*/*.db"))) else None
    kept.manifest_as_of = as_of
    if view is None:
        with uncollected():
            view = RunView(folder)
        view.version += kept.view.version + 1 if kept.view else 0
    else:
        view.refresh()
    return view
