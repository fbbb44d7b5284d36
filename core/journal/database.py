"""The journal: one append-only SQLite file per problem, from which all else is derived."""

import os
import sqlite3
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from json import JSONDecodeError
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

from pydantic import ValidationError

from qedflow.core.chat import Message
from qedflow.core.errors import JournalError
from qedflow.core.frozen import sha256
from qedflow.core.journal.records import TEXT_KIND, Opening, Record
from qedflow.core.output.files import naming_full_disk, write_atomically

FORMAT = 1
_APPLICATION_ID = 0x51454446  # "QEDF"
_SCHEMA = f"""
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT};
CREATE TABLE rows (seq INTEGER PRIMARY KEY, kind TEXT NOT NULL, key TEXT, body BLOB NOT NULL);
CREATE UNIQUE INDEX rows_by_key ON rows (kind, key);
CREATE TRIGGER no_update BEFORE UPDATE ON rows BEGIN SELECT RAISE(ABORT, 'append only'); END;
CREATE TRIGGER no_delete BEFORE DELETE ON rows BEGIN SELECT RAISE(ABORT, 'append only'); END;
"""

R = TypeVar("R", bound=Record)


class JournalRow(NamedTuple):
    """A row as it is stored, for copying a journal without reading it."""

    seq: int
    kind: str
    key: str | None
    body: bytes


def message_text(message: Message) -> str:
    """A message as it is stored. Its hash is how rows refer to it."""
    return message.model_dump_json(exclude_defaults=True)


class Journal:
    """Rows are numbered in the order they were committed. Bodies are zlib, whose checksum shows damage."""

    def __init__(self, connection: sqlite3.Connection, where: str) -> None:
        self._db = connection
        self._where = where

    @classmethod
    def in_memory(cls, opening: Opening) -> Self:
        connection = sqlite3.connect(":memory:")
        connection.executescript(_SCHEMA)
        journal = cls(connection, "in memory")
        journal.append([opening])
        return journal

    @classmethod
    def create(cls, path: Path, opening: Opening) -> None:
        """The file appears whole, so an empty or headless one is known to be damaged, not new."""
        with closing(cls.in_memory(opening)) as journal:
            journal.save(path)

    @classmethod
    def restore(cls, path: Path, rows: Iterable[JournalRow]) -> None:
        """Create a journal from another's rows. A write-ahead log left at this path is not its own."""
        connection = sqlite3.connect(":memory:")
        connection.executescript(_SCHEMA)
        with closing(cls(connection, str(path))) as journal:
            journal.append_rows(rows)
            for suffix in ("-wal", "-shm"):
                Path(f"{path}{suffix}").unlink(missing_ok=True)
            journal.save(path)

    @classmethod
    def open(cls, path: Path) -> Self:
        if not path.is_file():
            raise JournalError(f"The journal {path} is missing.")
        if path.stat().st_size == 0:  # SQLite would delete its write-ahead log, which may hold every row.
            raise JournalError(f"The journal {path} is damaged (it is empty).")
        options = "mode=rw"
        if not os.access(path.parent, os.W_OK):  # An archived run, or another user's.
            options = "mode=ro" if Path(f"{path}-wal").exists() else "immutable=1"
        journal = cls(
            sqlite3.connect(f"{path.absolute().as_uri()}?{options}", timeout=20, uri=True), str(path)
        )
        try:
            journal._check_header()
        except BaseException:
            journal.close()
            raise
        return journal

    def copy_in_memory(self) -> "Journal":
        connection = sqlite3.connect(":memory:")
        with self._translating_errors():
            self._db.backup(connection)
        return Journal(connection, self._where)

    def save(self, path: Path) -> None:
        """Write a journal that is in memory to a file."""
        image = bytearray(self._db.serialize())
        image[18:20] = b"\x02\x02"  # The header's mark for write-ahead logging: readers never block.
        write_atomically(path, bytes(image))

    def close(self) -> None:
        self._db.close()

    def verify(self) -> None:
        """Read every row, so that damage is found before work is built on it."""
        with self._translating_errors():
            (result,) = self._db.execute("PRAGMA integrity_check(1)").fetchone()
            if result != "ok":
                raise self._damaged(result)
            for (body,) in self._db.execute("SELECT body FROM rows"):
                zlib.decompress(body)

    def append(self, records: Iterable[Record], texts: Iterable[str] = ()) -> None:
        """Commit all or nothing. A text that is already stored is not stored again."""
        insert = "INSERT INTO rows (kind, key, body) VALUES (?, ?, ?)"
        with self._translating_errors(), self._db:
            for text in texts:
                name = sha256(text)
                known = "SELECT 1 FROM rows WHERE kind = ? AND key = ?"
                if self._db.execute(known, (TEXT_KIND, name)).fetchone() is None:
                    self._db.execute(insert, (TEXT_KIND, name, zlib.compress(text.encode(), 3)))
            for record in records:
                body = zlib.compress(record.model_dump_json().encode(), 3)
                self._db.execute(insert, (record.row_kind, record.key or None, body))

    def append_rows(self, rows: Iterable[JournalRow]) -> None:
        with self._translating_errors(), self._db:
            self._db.executemany("INSERT INTO rows (seq, kind, key, body) VALUES (?, ?, ?, ?)", rows)

    def rows_after(self, seq: int) -> list[JournalRow]:
        """They end where a commit ended."""
        query = "SELECT seq, kind, key, body FROM rows WHERE seq > ? ORDER BY seq"
        with self._translating_errors():
            return [JournalRow(*row) for row in self._db.execute(query, (seq,))]

    def first_records(self, count: int) -> list[JournalRow]:
        query = "SELECT seq, kind, key, body FROM rows WHERE kind != ? ORDER BY seq LIMIT ?"
        with self._translating_errors():
            return [JournalRow(*row) for row in self._db.execute(query, (TEXT_KIND, count))]

    def last_row(self) -> int:
        with self._translating_errors():
            return int(self._db.execute("SELECT coalesce(max(seq), 0) FROM rows").fetchone()[0])

    def find(self, kind: type[R], key: str) -> R | None:
        return next(iter(self._between(kind, key, key)), None)

    def starting_with(self, kind: type[R], prefix: str) -> list[R]:
        return self._between(kind, prefix, prefix + "\U0010ffff")

    def of_kind(self, kind: type[R]) -> list[R]:
        """In the order they were committed."""
        query = "SELECT body FROM rows WHERE kind = ? ORDER BY seq"
        with self._translating_errors():
            rows = self._db.execute(query, (kind.row_kind,))
            return [kind.model_validate_json(zlib.decompress(body)) for (body,) in rows]

    def _between(self, kind: type[R], first: str, last: str) -> list[R]:
        from qedflow.core.journal.record_types import FORMER_KINDS, true_kind

        query = "SELECT kind, body FROM rows WHERE kind IN (?, ?) AND key BETWEEN ? AND ? ORDER BY key"
        with self._translating_errors():
            rows = self._db.execute(query, (kind.row_kind, FORMER_KINDS.get(kind.row_kind), first, last))
            bodies = ((stored, zlib.decompress(body)) for stored, body in rows)
            return [
                kind.model_validate_json(body)
                for stored, body in bodies
                if true_kind(stored, body) == kind.row_kind
            ]

    def since(self, seq: int) -> list[tuple[int, Record]]:
        """The records committed after row ``seq``, in order, without the texts."""
        from qedflow.core.journal.record_types import read_record  # Slow to load, and status may need none.

        query = "SELECT seq, kind, body FROM rows WHERE seq > ? AND kind != ? ORDER BY seq"
        records = []
        with self._translating_errors():
            for number, kind, body in self._db.execute(query, (seq, TEXT_KIND)):
                if (record := read_record(kind, zlib.decompress(body))) is not None:
                    records.append((number, record))
        return records

    def text(self, name: str) -> str:
        with self._translating_errors():
            body = self._body(TEXT_KIND, name)
        if body is None:
            raise self._damaged(f"the text {name[:12]} is missing")
        return body.decode()

    def message(self, name: str) -> Message:
        return Message.model_validate_json(self.text(name))

    def _body(self, kind: str, key: str) -> bytes | None:
        row = self._db.execute("SELECT body FROM rows WHERE kind = ? AND key = ?", (kind, key)).fetchone()
        return None if row is None else zlib.decompress(row[0])

    def _check_header(self) -> None:
        with self._translating_errors():
            (application,) = self._db.execute("PRAGMA application_id").fetchone()
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
            self._db.execute("PRAGMA synchronous = FULL")
        if application != _APPLICATION_ID:
            raise self._damaged("it is empty or is not a journal")
        if version > FORMAT:
            raise JournalError(
                f"The journal {self._where} has format {version}, and this qedflow reads up to "
                f"{FORMAT}. Upgrade qedflow."
            )

    def _damaged(self, cause: object) -> JournalError:
        return JournalError(f"The journal {self._where} is damaged ({cause}).")

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            with naming_full_disk(self._where):
                yield
        except sqlite3.IntegrityError:
            raise  # A key used twice is a fault in the caller, not in the file.
        except sqlite3.DatabaseError as error:
            raise self._damaged(error) from error
        except (zlib.error, ValidationError, JSONDecodeError, TypeError) as error:
            raise self._damaged("a row cannot be read") from error
