"""A run's folder in S3: its files under their own names, and its journals as segments.

A journal's segments are named for its first row, not its path, so one that is set aside is not sent again.
The catalogue says which journal belongs at which path. Each version of it is written only if absent, too.
"""

import hashlib
import json
import os
import re
import time
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from pathlib import Path

from qedflow.core.errors import InputError, JournalError
from qedflow.core.journal.database import Journal
from qedflow.core.output.blank import is_blank
from qedflow.core.output.files import make_folder, write_atomically
from qedflow.core.output.folder import OutputFolder
from qedflow.core.output.manifest import Manifest
from qedflow.core.output.own_files import COPY_NAME, KEPT
from qedflow.core.output.scratch import scratch_folder
from qedflow.infra.s3.bucket import Bucket, S3Location, path_within, side_by_side
from qedflow.infra.s3.inbox import S3Inbox
from qedflow.infra.s3.segments import ForkError, Segments

_MANIFEST, _RESULTS = "state/run.json", "results.json"
_DATED = ("state/alerts.json", "state/on-end.json")
"""They change after the last journal row, so each says itself when it was saved."""
_GROWING = ("report.html", "token_usage.jsonl")
# Only what is named here travels, in either direction.
_FILE = re.compile(
    r"(drafts/(partial/)?|state/set-aside/[^/]+/)[^/]+\.(tex|lean|pdf|txt)|[^/]+\.(tex|lean|pdf)"
    r"|lean/[^/]+\.lean|state/run\.json|results\.json|progress\.json|report\.html|token_usage\.jsonl"
    rf"|state/(alerts|on-end)\.json|{KEPT}/{COPY_NAME}"
    r"|[^/]+\.scripts/\w[\w.+-]*"
)
_JOURNAL = re.compile(r"state/(screening|journals/[^/]+|set-aside/[^/]+/[^/]+)\.db")
_PLACES = (
    "",
    "drafts/",
    "drafts/partial/",
    "state/",
    "state/journals/",
    "state/set-aside/*/",
    f"{KEPT}/",
    "*.scripts/",
    "lean/",
)
_CATALOGUE, _ROWS = "state/mirror/catalogue/", "state/mirror/rows/"
_GROWING_BYTES_PER_SECOND = 200_000


def fetch(location: S3Location, folder: Path) -> None:
    """Download a run, finished or not, or bring an earlier download up to date."""
    mirror = Mirror(Bucket(location), OutputFolder(folder.absolute()))
    mirror.folder.refuse_foreign_state()
    with mirror.folder.run_lock(wait=1):
        mirror.pull_run()


class Mirror:
    """``pull`` comes first, and raises if S3 cannot be read, so nothing is sent over what was not seen."""

    def __init__(self, bucket: Bucket, folder: OutputFolder) -> None:
        self.bucket, self.folder = bucket, folder
        self.inbox = S3Inbox(bucket, folder)
        self.unreadable: dict[str, JournalError] = {}
        """The journals that the last ``push`` had to leave out."""
        self.damaged: dict[Path, str] = {}
        """The journals that ``pull`` passed over, each with the cause."""
        self._abandoned: set[str] = set()
        self._version = 0
        self._catalogue: dict[str, str] = {}
        self._last_rows: dict[str, int] = {}
        self._digests: dict[str, bytes] = {}
        self._stamps: dict[str, tuple[int, int, int]] = {}
        self._due_at: dict[str, float] = {}

    def pull_run(self, restart: Collection[str] = ()) -> None:
        if not self.pull(restart):
            raise InputError(f"{self.bucket.location} holds no run: it has no {_MANIFEST}.")

    def pull(self, restart: Collection[str] = (), *, past_damage: bool = False) -> bool:
        """Returns whether S3 holds a run. Files are read before journals, which then cover them."""
        root = self.folder.root
        names = [name for name in self.bucket.list() if _FILE.fullmatch(name) and path_within(root, name)]
        found = zip(names, side_by_side(self.bucket.get, names), strict=True)
        files = {name: data for name, data in found if data is not None}
        listed = self._checked(files[_MANIFEST]).problems if _MANIFEST in files else ()
        restarting = {self.folder.journal(p.stem) for p in listed if p.id in restart}
        ahead = self._pull_journals(restarting, past_damage)
        # A blank here gives way in any case, unless its problem was restarted here.
        shared = self._identify().items() & self._catalogue.items()
        stems = {Path(name).stem for name, _ in shared if name.startswith("state/journals/")}
        blanks = {f"{s}{end}" for s in stems if _is_blank(self.folder.tex(s)) for end in (".tex", ".pdf")}
        blanks |= {f"{s}.lean" for s in stems if _is_blank(root / f"{s}.lean")}
        own = self.folder.files
        for name, data in files.items():
            if name in _DATED:
                if not (root / name).exists() or _saved_at(data) > _saved_at((root / name).read_bytes()):
                    write_atomically(root / name, data)
            elif not ahead or name in blanks or not (root / name).exists():
                # Where there is no run, the files are the user's, and get no record.
                if name == _MANIFEST or not (_MANIFEST in files or os.path.lexists(root / name)):
                    write_atomically(root / name, data)
                else:
                    own.write(root / name, data, fetched=True)
            self._digests[name] = hashlib.sha256(data).digest()
        self.inbox.download()
        return _MANIFEST in files

    def pull_one(self, problem_id: str | None) -> None:
        """Only the manifest, the results, the inbox and that problem's journal, for a passing look."""
        if (data := self.bucket.get(_MANIFEST)) is None:
            raise InputError(f"{self.bucket.location} holds no run: it has no {_MANIFEST}.")
        stems = [listed.stem for listed in self._checked(data).problems if listed.id == problem_id]
        write_atomically(self.folder.manifest, data)
        write_atomically(self.folder.results, self.bucket.get(_RESULTS) or b"")
        self.inbox.download()
        for journal in map(self.folder.journal, stems):
            before = self._identity_of(journal)
            self._read_catalogue()
            if self._identity_of(journal) != before:  # Its statement has been replaced.
                _move(journal, self.folder.set_aside / before / journal.name)
            self.follow(journal)

    def push(self, *, last: bool = False) -> None:
        """Files are read before the journals are sent, so no answer arrives ahead of its ruling."""
        present = set(self._local(_FILE))
        changed = {name: seen for name in present if (seen := self._read_if_changed(name, last))}
        self._push_journals()

        def send(name: str) -> None:
            stamp, data = changed[name]
            if self._digests.get(name) != (digest := hashlib.sha256(data).digest()):
                self._digests[name] = b""  # A write that seems to fail may have arrived.
                self.bucket.put(name, data)
            self._digests[name], self._stamps[name] = digest, stamp
            if name in _GROWING:  # They are sent whole, so less often as they grow.
                self._due_at[name] = time.monotonic() + min(60, len(data) / _GROWING_BYTES_PER_SECOND)

        unfounded = {Path(name).stem for name in self.unreadable if name.startswith("state/journals/")}
        answers = {f"{stem}{suffix}" for stem in unfounded for suffix in (".tex", ".lean", ".pdf")}
        summaries = {_RESULTS, *_GROWING}
        side_by_side(send, changed.keys() & {_MANIFEST})
        side_by_side(send, changed.keys() - {_MANIFEST} - summaries - answers)
        side_by_side(send, changed.keys() & summaries)
        # A withdrawn draft or a stale PDF goes. An answer is only ever replaced.
        for name in self._digests.keys() - present:
            if (
                name.startswith(("drafts/", "lean/"))
                or ".scripts/" in name
                or (name.endswith(".pdf") and f"{name[:-4]}.tex" in present)
            ):
                self.bucket.delete(name)
                del self._digests[name]
                self._stamps.pop(name, None)

    def segments_of(self, journal: Path) -> Segments:
        """For a pool's worker, which continues that journal itself."""
        return self._segments(self._identity_of(journal))

    def follow(self, journal: Path) -> None:
        """Add the rows that its owner has sent, which ``push`` then has no need to send."""
        self._last_rows[self._identity_of(journal)] = self.segments_of(journal).receive(journal)

    def verify(self, journal: Path) -> None:
        """Read all of it from S3, as its next owner will."""
        with scratch_folder("journal") as scratch:
            self.segments_of(journal).receive(copy := Path(scratch, journal.name))
            with closing(Journal.open(copy)) as rebuilt:
                rebuilt.verify()

    def _identity_of(self, journal: Path) -> str:
        name = journal.relative_to(self.folder.root).as_posix()
        if name not in self._catalogue:
            self._read_catalogue()
        if name not in self._catalogue:
            raise JournalError(
                f"{self.bucket.location} has no journal {name}. Start it with qedflow pool run."
            )
        return self._catalogue[name]

    def _checked(self, data: bytes) -> Manifest:
        manifest = None
        with suppress(ValueError):
            manifest = Manifest.model_validate_json(data)
        if manifest is None:
            raise InputError(
                f"{self.bucket.location / _MANIFEST} is damaged. Delete it and run again: "
                "the journals are kept, and the deadline starts anew."
            )
        if self.folder.manifest.exists() and self.folder.read_manifest().run_id != manifest.run_id:
            raise InputError(
                f"{self.folder.root} and {self.bucket.location} hold different runs. Use an empty folder."
            )
        return manifest

    def _pull_journals(self, restarting: Collection[Path], past_damage: bool) -> bool:
        """Returns whether the folder is ahead of S3, so that its files are the newer ones."""
        self._read_catalogue()
        root, behind = self.folder.root, False
        local = self._identify()
        places = {identity: name for name, identity in self._catalogue.items()}
        for name, identity in local.items():
            if name.startswith("state/journals/") and places.get(identity, name) != name:
                _move(root / name, root / places[identity])  # Restarted on another machine.
        ours = {identity: name for name, identity in self._identify().items()}
        for identity, name in places.items():
            path = root / ours.get(identity, name)
            if identity not in ours and path.exists():
                if name not in self.unreadable:
                    raise ForkError(f"{path} is not the journal that {self.bucket.location} holds.")
                _move(path, path.with_name(f"{path.name}.damaged"))
            try:
                before = _last_row(path) if path.exists() else 0
                self._last_rows[identity] = self._segments(identity).receive(path)
                if not self._last_rows[identity] and not before:
                    raise JournalError("Its rows are gone.")
            except JournalError as error:
                if path in restarting:
                    self._abandoned.add(identity)
                    continue
                if past_damage:
                    self.damaged[path], self._last_rows[identity] = str(error), 0
                    continue
                raise JournalError(f"Cannot bring {name} from {self.bucket.location}. {error}") from error
            behind |= self._last_rows[identity] > before
        return not behind and any(
            _last_row(root / name) > self._last_rows.get(identity, 0) for identity, name in ours.items()
        )

    def _read_catalogue(self) -> None:
        versions = [
            name for name in self.bucket.list(_CATALOGUE) if name.removeprefix(_CATALOGUE).isdecimal()
        ]
        if not versions:
            return
        try:
            entries = dict(json.loads(self.bucket.get(versions[-1]) or b""))
            sound = all(
                _JOURNAL.fullmatch(name) and path_within(self.folder.root, name) and identity.isalnum()
                for name, identity in entries.items()
            )
        except (ValueError, TypeError, AttributeError):
            sound = False
        if not sound:
            raise JournalError(f"{self.bucket.location / versions[-1]} is damaged.")
        self._version, self._catalogue = int(versions[-1].removeprefix(_CATALOGUE)), entries

    def _push_journals(self) -> None:
        local = {
            name: identity for name, identity in self._identify().items() if identity not in self._abandoned
        }

        def send(name: str) -> None:
            identity = local[name]
            try:
                with closing(Journal.open(self.folder.root / name)) as journal:
                    if self._identity(name, journal) != identity:  # Its statement has just been replaced.
                        return
                    after = self._last_rows.get(identity, 0)
                    self._last_rows[identity] = self._segments(identity).send(journal, after)
            except JournalError as error:
                self.unreadable[name] = error

        side_by_side(send, local)
        sent = {name: identity for name, identity in local.items() if self._last_rows.get(identity)}
        identities = set(sent.values())
        kept = {name: identity for name, identity in self._catalogue.items() if identity not in identities}
        if (catalogue := kept | sent) != self._catalogue:
            name = f"{_CATALOGUE}{self._version + 1:06d}"
            if not self.bucket.put_if_absent(name, json.dumps(catalogue).encode()):
                self._read_catalogue()  # Ours, if the reply to an earlier write was lost.
                if not set(self._catalogue.values()) <= self._last_rows.keys():
                    raise ForkError(f"Another machine has started journals in {self.bucket.location}.")
                return self._push_journals()
            self._version, self._catalogue = self._version + 1, catalogue
        return None

    def _identify(self) -> dict[str, str]:
        found, self.unreadable = {}, {}
        for name in self._local(_JOURNAL):
            try:
                with closing(Journal.open(self.folder.root / name)) as journal:
                    if identity := self._identity(name, journal):
                        found[name] = identity
            except JournalError as error:
                self.unreadable[name] = error
        # For a moment, a journal whose statement is being replaced has a copy.
        current = {identity for name, identity in found.items() if "/set-aside/" not in name}
        return {name: it for name, it in found.items() if "/set-aside/" not in name or it not in current}

    def _identity(self, name: str, journal: Journal) -> str | None:
        # Every screening opens alike, so it is known by its first call too.
        needed = 2 if self.folder.root / name == self.folder.screening else 1
        if len(rows := journal.first_records(needed)) < needed:
            return None
        return hashlib.sha256(b"".join(row.body for row in rows)).hexdigest()[:24]

    def _segments(self, identity: str) -> Segments:
        return Segments(self.bucket, _ROWS + identity)

    def _local(self, pattern: re.Pattern[str]) -> Iterator[str]:
        for place in _PLACES:
            for path in self.folder.root.glob(f"{place}*"):
                name = path.relative_to(self.folder.root).as_posix()
                if pattern.fullmatch(name) and path.is_file() and not path.is_symlink():
                    yield name

    def _read_if_changed(self, name: str, last: bool) -> tuple[tuple[int, int, int], bytes] | None:
        if not last and time.monotonic() < self._due_at.get(name, 0):
            return None
        path = self.folder.root / name
        with suppress(FileNotFoundError):
            status = path.stat()
            stamp = (status.st_ino, status.st_mtime_ns, status.st_size)
            if self._stamps.get(name) != stamp:
                return stamp, path.read_bytes()
        return None


def _is_blank(answer: Path) -> bool:
    return answer.is_file() and is_blank(answer)


def _saved_at(data: bytes) -> float:
    with suppress(ValueError, TypeError, KeyError):
        return float(json.loads(data)["saved_at"])
    return 0.0


def _last_row(path: Path) -> int:
    with closing(Journal.open(path)) as journal:
        return journal.last_row()


def _move(journal: Path, target: Path) -> None:
    make_folder(target.parent)
    for suffix in ("", "-wal"):
        with suppress(FileNotFoundError):
            Path(f"{journal}{suffix}").rename(f"{target}{suffix}")
    Path(f"{journal}-shm").unlink(missing_ok=True)
