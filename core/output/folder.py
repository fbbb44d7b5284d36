"""The output folder: where each file is, and how the shared ones are read and replaced."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from qedflow.core.errors import InputError
from qedflow.core.lean.formalising import FILE_NAMES, formal_file
from qedflow.core.output.authorship import Authorship
from qedflow.core.output.files import PARTIAL_SUFFIX, write_atomically
from qedflow.core.output.locks import Lock
from qedflow.core.output.manifest import FORMAT, Manifest
from qedflow.core.output.own_files import OwnFiles
from qedflow.core.output.results import Entry, Results
from qedflow.core.problems.problem import Language

SCRIPTS = ".scripts"


@dataclass(frozen=True)
class OutputFolder:
    root: Path

    @property
    def state(self) -> Path:
        return self.root / "state"

    @property
    def files(self) -> OwnFiles:
        """The way to write or delete anything outside ``state/``, in a run's folder or any other."""
        if self._state_is_ours():
            return OwnFiles(self.root, self.state / "written", Authorship(self), self.state / "replaced")
        return self.files_in(self.root)

    def files_in(self, other: Path) -> OwnFiles:
        """For a folder with no ``state/`` of ours. Its records are in the user's cache."""
        return OwnFiles(other, user_cache() / "written", Authorship(self))

    def holds_rehearsal(self) -> bool:
        """The folder of a real run may have a file of the user's by that name."""
        return self.rehearsal.exists() and self.manifest.exists() and self.read_manifest().simulated

    def refuse_rehearsal(self) -> None:
        """A run would take its virtual clock and simulated results for its own."""
        if self.holds_rehearsal():
            raise InputError(
                f"{self.root} holds a rehearsal, which cannot be continued. Start a run with another --out."
            )

    def refuse_foreign_state(self) -> None:
        """Call it before the first write, which is the run's lock."""
        if not self._state_is_ours():
            # These are only ever added to, and may be made before the lock is.
            names = {path.name for path in self.state.glob("*")} - {"logs", "prefect", "local-model.log"}
            if any(not name.endswith(".lock") or (self.state / name).stat().st_size > 12 for name in names):
                raise InputError(
                    f"{self.state} holds files that are not qedflow's, and qedflow keeps its own there. "
                    "Choose another folder, or move that one."
                )

    def _state_is_ours(self) -> bool:
        with suppress(OSError):
            if re.fullmatch(rb"[ \d]{12}|", (self.state / "run.lock").read_bytes()):
                return True
        with suppress(OSError, InputError):
            return bool(self.read_manifest())
        return any(self.state.glob("journals/*.lock"))

    @property
    def manifest(self) -> Path:
        return self.state / "run.json"

    @property
    def results(self) -> Path:
        return self.root / "results.json"

    @property
    def token_log(self) -> Path:
        return self.root / "token_usage.jsonl"

    @property
    def progress(self) -> Path:
        return self.root / "progress.json"

    @property
    def report(self) -> Path:
        return self.root / "report.html"

    @property
    def rehearsal(self) -> Path:
        return self.root / "rehearsal.json"

    @property
    def broker(self) -> Path:
        return self.state / "broker.db"

    @property
    def served_slots(self) -> Path:
        return self.prefect / "slots.db"

    @property
    def limits(self) -> Path:
        return self.state / "limits.json"

    @property
    def screening(self) -> Path:
        return self.state / "screening.db"

    @property
    def prefect(self) -> Path:
        return self.state / "prefect"

    @property
    def workspaces(self) -> Path:
        return self.state / "workspaces"

    @property
    def set_aside(self) -> Path:
        return self.state / "set-aside"

    @property
    def steering(self) -> Path:
        return self.state / "steering"

    @property
    def alerts(self) -> Path:
        return self.state / "alerts.json"

    @property
    def on_end(self) -> Path:
        return self.state / "on-end.json"

    @property
    def uploaded(self) -> Path:
        """There only while S3 holds all of a stopped run. An EC2 instance's boot script looks for it."""
        return self.state / "uploaded"

    @property
    def disk_reserve(self) -> Path:
        return self.state / "ballast"

    def log(self, name: str) -> Path:
        return self.state / "logs" / f"{name}.log"

    def answer(self, stem: str, language: Language) -> Path:
        return self.root / f"{stem}{language.suffix}"

    def tex(self, stem: str) -> Path:
        return self.answer(stem, Language.LATEX)

    def pdf(self, stem: str) -> Path:
        return self.root / f"{stem}.pdf"

    def scripts(self, stem: str) -> Path:
        return self.root / f"{stem}{SCRIPTS}"

    def draft(self, stem: str, language: Language = Language.LATEX) -> Path:
        return self.root / "drafts" / f"{stem}{language.suffix}"

    def draft_findings(self, stem: str) -> Path:
        return self.root / "drafts" / f"{stem}.findings.txt"

    def partial(self, stem: str) -> Path:
        return self.root / "drafts" / "partial" / f"{stem}.tex"

    def files_of(self, stem: str, language: Language) -> list[Path]:
        """All that a problem may have outside ``state/``."""
        return list(self.names_when_set_aside(stem, language))

    def names_when_set_aside(self, stem: str, language: Language) -> dict[Path, str]:
        answer, drafts = self.answer(stem, language), (self.draft(stem, language), self.draft_findings(stem))
        names = {answer: answer.name}
        if language is Language.LATEX:
            names |= {self.pdf(stem): f"{stem}.pdf", self.partial(stem): f"partial-{stem}.tex"}
            names |= {path: path.name for path in (self.formalisation(stem, it) for it in FILE_NAMES)}
        return names | {path: f"draft-{path.name}" for path in drafts}

    def formalisation(self, stem: str, name: str) -> Path:
        return self.root / formal_file(stem, name)

    def journal(self, stem: str) -> Path:
        return self.state / "journals" / f"{stem}.db"

    def run_lock(self, wait: float = 0.0) -> Lock:
        message = f"Another qedflow run is using {self.root}. Wait for it, or choose another --out."
        return Lock(self.state / "run.lock", message, wait=wait)

    def closing_lock(self) -> Lock:
        """Held while a run is being stopped, so that a process that was still starting does no work."""
        return Lock(self.state / "closing.lock")

    def steering_lock(self) -> Lock:
        return Lock(self.state / "steering.lock", f"Another command is steering {self.root}.", wait=10)

    def screening_lock(self) -> Lock:
        return Lock(self.state / "screening.lock")

    def retry_request(self, stem: str) -> Path:
        """Made to ask a live run to try a failed problem again. Its supervisor removes it."""
        return self.state / "journals" / f"{stem}.retry"

    def problem_lock(self, stem: str, wait: float = 0.0) -> Lock:
        message = f"Another process is working on {stem} in {self.root}."
        return Lock(self.state / "journals" / f"{stem}.lock", message, wait=wait)

    def remove_unrenamed(self) -> None:
        """Files that a kill left half written. Only while no problem is live."""
        for place in ("", "drafts/", "drafts/partial/", "lean/", "state/", "state/journals/"):
            for path in self.root.glob(f"{place}.*{PARTIAL_SUFFIX}"):
                if re.fullmatch(rf"\..+\.\d+{re.escape(PARTIAL_SUFFIX)}", path.name):
                    path.unlink(missing_ok=True)

    def read_manifest(self) -> Manifest:
        try:
            manifest = Manifest.model_validate_json(self.manifest.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            hint = "Give a run's --out or, for a run in S3, its local folder."
            if inner := sorted(self.root.glob("*/state/run.json")):
                hint = f"Name a run inside it, such as {inner[-1].parents[1]}."
            raise InputError(
                f"{self.root} is not a run's output folder: it has no state/run.json. {hint}"
            ) from None
        except ValidationError:
            raise InputError(
                f"{self.manifest} is damaged. Delete it and run again: the journals are kept, "
                "and the deadline starts anew."
            ) from None
        if manifest.format > FORMAT:
            raise InputError(f"{self.root} was written by a newer qedflow. Upgrade qedflow.")
        return manifest

    def write_manifest(self, manifest: Manifest) -> None:
        write_atomically(self.manifest, manifest.model_dump_json(indent=1).encode())

    def read_results(self) -> Results:
        """Empty if the file is missing or damaged: it is derived, and the next export mends it."""
        try:
            return Results.model_validate_json(self.results.read_bytes())
        except (FileNotFoundError, ValidationError):
            return Results()

    def update_results(self, changed: Iterable[Entry]) -> None:
        """Replace these problems' entries, and keep the others, which have other owners."""
        with Lock(self.state / "results.lock", wait=3):
            before = self.read_results()
            entries = {entry.id: entry for entry in (*before.problems, *changed)}.values()
            after = Results(simulated=any(entry.simulated for entry in entries), problems=tuple(entries))
            if after != before:
                self.files.write(self.results, after.model_dump_json(indent=1).encode() + b"\n")


def write_output(path: Path, data: bytes) -> None:
    """Write one file where the user points."""
    OutputFolder(path.parent).files.write(path, data)


def user_cache() -> Path:
    """Unlike ``Path.home``, this does not raise for a user who has no home."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "qedflow"  # noqa: PTH111
