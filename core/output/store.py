"""One problem's files, written only by the process that holds its lock."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path

from qedflow.core.errors import JournalError
from qedflow.core.gate.checks import Ruling
from qedflow.core.gate.scripts import shipped_files
from qedflow.core.journal.database import Journal
from qedflow.core.journal.records import Opening
from qedflow.core.lean.formalising import FILE_NAMES
from qedflow.core.output.files import make_folder
from qedflow.core.output.folder import OutputFolder
from qedflow.core.output.own_files import OwnFiles
from qedflow.core.output.results import Answer, Entry
from qedflow.core.problems.problem import Language


class FolderStore:
    def __init__(self, folder: OutputFolder, stem: str, journal: Journal) -> None:
        self.journal = journal
        self._folder = folder
        self._stem = stem

    @cached_property
    def _language(self) -> Language:
        opening = self.journal.find(Opening, "opening")
        return opening.problem.language if opening else Language.LATEX

    def shipped(self, problem_id: str) -> Entry | None:
        entry = self._folder.read_results().entry(problem_id)
        return entry if entry is not None and holds(self._folder, self._stem, entry) else None

    def ship(self, entry: Entry, tex: str, pdf: bytes | None) -> None:
        if pdf is not None:
            self._folder.files.write(self._folder.pdf(self._stem), pdf)
        elif self._language is Language.LATEX:
            self._folder.files.remove(self._folder.pdf(self._stem))
        if self._language is Language.LATEX:
            write_scripts(self._folder.files, self._folder.scripts(self._stem), tex)
        self._folder.files.write(self._folder.answer(self._stem, self._language), tex.encode())
        self.describe(entry)

    def describe(self, entry: Entry) -> None:
        self._folder.update_results([entry])

    def keep_draft(self, tex: str, findings: str) -> str:
        path = self._folder.draft(self._stem, self._language)
        for target, text in ((path, tex), (self._folder.draft_findings(self._stem), findings)):
            if _read(target) != text.encode():
                self._folder.files.write(target, text.encode())
        return path.relative_to(self._folder.root).as_posix()

    def keep_formalisation(self, files: Mapping[str, str]) -> None:
        for name in FILE_NAMES:
            path = self._folder.formalisation(self._stem, name)
            if name not in files:
                self._folder.files.remove(path)
            elif _read(path) != files[name].encode():
                self._folder.files.write(path, files[name].encode())

    def keep_partial(self, tex: str | None) -> str | None:
        path = self._folder.partial(self._stem)
        if tex is None:
            if path.exists():
                self._folder.files.remove(path)
            return None
        if _read(path) != tex.encode():
            self._folder.files.write(path, tex.encode())
        return path.relative_to(self._folder.root).as_posix()


def write_scripts(files: OwnFiles, place: Path, tex: str) -> None:
    """Make the folder hold the answer's scripts, and none that qedflow wrote for an earlier answer."""
    wanted = {place / name: body for name, body in shipped_files(tex).items()}
    for path in (*sorted(place.rglob("*"), reverse=True), place):
        if path.is_dir():
            with suppress(OSError):
                path.rmdir()
        elif path.exists() and path not in wanted and not files.is_foreign(path):
            files.remove(path)
    for path, body in wanted.items():
        make_folder(path.parent)
        files.write(path, body.encode())


def holds(folder: OutputFolder, stem: str, entry: Entry) -> bool:
    """The answer, its PDF and its scripts are on disk, and the answer is the one that the entry names."""
    if entry.language is Language.LEAN:
        return holds_answer(folder, stem, entry)
    if not holds_answer(folder, stem, entry) or not folder.pdf(stem).exists():
        return False
    scripts = shipped_files(folder.tex(stem).read_text("utf-8", "replace")) if entry.scripts else {}
    return all(_read(folder.scripts(stem) / name) == body.encode() for name, body in scripts.items())


def holds_answer(folder: OutputFolder, stem: str, entry: Entry) -> bool:
    on_disk = _read(folder.answer(stem, entry.language))
    return on_disk is not None and hashlib.sha256(on_disk).hexdigest() == entry.sha256


def _read(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None


@contextmanager
def owning(folder: OutputFolder, stem: str, wait: float = 0.0) -> Iterator[FolderStore]:
    """Become a problem's one owner, or raise ``FolderBusyError``."""
    with folder.problem_lock(stem, wait), closing(Journal.open(folder.journal(stem))) as journal:
        _refuse_lost_rows(folder, stem, journal)
        yield FolderStore(folder, stem, journal)


def _refuse_lost_rows(folder: OutputFolder, stem: str, journal: Journal) -> None:
    """Without its write-ahead log a journal is sound but old, and would export a blank over the answer."""
    for entry in folder.read_results().problems:
        if (
            entry.file == folder.answer(stem, entry.language).name
            and entry.answer in (Answer.ACCEPTED, Answer.PARTIAL)
            and holds_answer(folder, stem, entry)
            and not any(r.accepted and r.sha256 == entry.sha256 for r in journal.starting_with(Ruling, ""))
        ):
            raise JournalError(
                f"The journal {folder.journal(stem)} is damaged (it has lost the decision on {entry.file})."
            )
