"""The broker: slots and budget reservations, shared by a run's processes through one SQLite file."""

import asyncio
import itertools
import logging
import os
import sqlite3
import uuid
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext, suppress
from functools import lru_cache
from pathlib import Path

import psutil
from pydantic import ValidationError

from qedflow.core.clock import Clock
from qedflow.core.errors import DiskFullError, FolderBusyError
from qedflow.core.output.locks import Lock
from qedflow.core.scheduling.budget import Account, Spend, total_spend
from qedflow.core.scheduling.slots import Claim, Grant, Ticket, dispatch

log = logging.getLogger(__name__)

_SCHEMA = """
CREATE TABLE IF NOT EXISTS tickets (
    number INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT UNIQUE, pid INTEGER, problem TEXT,
    claim TEXT, granted TEXT, expires_at REAL
);
CREATE TABLE IF NOT EXISTS spent (problem TEXT PRIMARY KEY, spend TEXT);
"""
_POLL_SECONDS = 0.05
_POLLS_PER_SWEEP = 20
_read_grant = lru_cache(maxsize=1024)(lambda text: Grant.model_validate_json(text))
_read_account = lru_cache(maxsize=1024)(lambda text: Account.model_validate_json(text))


def file_identity(path: Path | None) -> int | None:
    """It changes when the file is made anew."""
    try:
        return path.stat().st_ino if path else None
    except FileNotFoundError:
        return None


class SharedBroker:
    """It holds nothing that matters after a run: spending is read back from the journals.

    Changes queue in memory until a transaction takes them, so a full disk delays calls and loses nothing.
    A damaged file is made anew, and each process tells the new one what it has spent, holds and waits for.
    """

    def __init__(self, path: Path | None, clock: Clock) -> None:
        self._path = path
        self._clock = clock
        self._db: sqlite3.Connection | None = None
        self._changes: list[tuple[str, tuple[object, ...]]] = []
        self._identity: int | None = None
        self._spent: dict[str, Spend] = {}
        self._retired = f"retired/{uuid.uuid4().hex}"
        self._claims: dict[str, Claim] = {}
        self._waiting: dict[str, asyncio.Future[Grant]] = {}
        self._tickets: dict[str, Ticket] = {}
        """As last read, since every dispatch needs all of them and few have changed."""
        self._poller: asyncio.Task[None] | None = None

    def enrol(self, problem: str, spent: Spend) -> None:
        """A problem's new owner drops what the last one held."""
        self._changes.append(("DELETE FROM tickets WHERE problem = ?", (problem,)))
        self.record(problem, spent)
        self._settle()

    def record(self, problem: str, spent: Spend) -> None:
        """The problem's total so far. It is shared along with the next release."""
        self._spent[problem] = spent
        self._changes.append(("REPLACE INTO spent VALUES (?, ?)", (problem, spent.model_dump_json())))

    def retire(self, problem: str, spent: Spend) -> None:
        """Drop its account, and add ``spent`` to one for all that this broker has dropped."""
        self._spent.pop(problem, None)
        self._changes.append(("DELETE FROM spent WHERE problem = ?", (problem,)))
        self.record(self._retired, total_spend([self._spent.get(self._retired, Spend()), spent]))
        self._settle()

    @asynccontextmanager
    async def hold(self, claim: Claim) -> AsyncIterator[Grant]:
        name = uuid.uuid4().hex
        granted = self._waiting[name] = asyncio.get_running_loop().create_future()
        self._claims[name] = claim
        self._queue_ticket(name)
        try:
            self._settle()
            self._keep_polling()
            yield await granted
        finally:
            del self._waiting[name], self._claims[name]
            self._changes.append(("DELETE FROM tickets WHERE name = ?", (name,)))
            self._settle()
            self._keep_polling()

    def close(self) -> None:
        if self._poller is not None:
            self._poller.cancel()
        if self._changes:
            self._settle()
        if self._db is not None:
            self._db.close()
            self._db = None

    def _queue_ticket(self, name: str) -> None:
        claim, future = self._claims[name], self._waiting[name]
        held: tuple[object, ...] = (None, None)
        if future.done() and not future.cancelled():
            held = (future.result().model_dump_json(), self._clock.now() + claim.hold_for)
        insert = "REPLACE INTO tickets (name, pid, problem, claim, granted, expires_at) VALUES (?,?,?,?,?,?)"
        self._changes.append((insert, (name, os.getpid(), claim.problem, claim.model_dump_json(), *held)))

    def _unsettled(self) -> bool:
        return bool(self._changes) or any(not future.done() for future in self._waiting.values())

    def _keep_polling(self) -> None:
        if self._path is not None and self._unsettled() and (self._poller is None or self._poller.done()):
            self._poller = asyncio.create_task(self._poll())

    async def _poll(self) -> None:
        """Whoever frees a slot hands it on, so a waiter mostly needs only to read."""
        for turn in itertools.count(1):
            await self._clock.sleep(_POLL_SECONDS)
            if not self._unsettled():
                return
            if turn % _POLLS_PER_SWEEP == 0:
                self._settle(sweep=True)
            elif self._db is not None:
                with suppress(sqlite3.DatabaseError, ValidationError):
                    self._deliver(self._db)

    def _file_lock(self) -> AbstractContextManager[object]:
        """So that nobody opens the file while another replaces it, or replaces it a second time."""
        return Lock(self._path.with_suffix(".lock"), wait=2) if self._path else nullcontext()

    def _connect(self) -> sqlite3.Connection:
        if self._db is not None and file_identity(self._path) != self._identity:
            self._start_over()
        if self._db is None:
            with self._file_lock():
                db = sqlite3.connect(self._path or ":memory:", timeout=2, isolation_level=None)
                self._identity = file_identity(self._path)
                try:
                    db.executescript(f"PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF; {_SCHEMA}")
                except sqlite3.Error:
                    db.close()
                    raise
            self._db = db
        return self._db

    def _start_over(self) -> None:
        if self._db is not None:
            self._db.close()
            self._db = None
        self._changes.clear()
        for problem, spent in self._spent.items():
            self.record(problem, spent)
        for name in self._claims:
            self._queue_ticket(name)

    def _discard_file(self) -> None:
        with self._file_lock():
            if self._path is not None and self._path.exists() and file_identity(self._path) == self._identity:
                log.warning("%s is damaged, and is made anew.", self._path)
                for suffix in ("-wal", "-shm"):
                    Path(f"{self._path}{suffix}").unlink(missing_ok=True)
                # Renamed, so that the new file cannot be given the same identity.
                self._path.replace(f"{self._path}.damaged")
        self._start_over()

    def _settle(self, *, sweep: bool = False) -> None:
        try:
            try:
                self._transact(sweep)
            except sqlite3.OperationalError:
                raise  # Busy or full, not damaged.
            except (sqlite3.DatabaseError, ValidationError):
                self._discard_file()
                self._transact(sweep)
        except (sqlite3.DatabaseError, DiskFullError, FolderBusyError, OSError) as error:
            log.warning("The broker cannot write now, and will try again: %s", error)

    def _transact(self, sweep: bool) -> None:
        db = self._connect()
        with db:
            db.execute("BEGIN IMMEDIATE")
            for statement, values in self._changes:
                db.execute(statement, values)
            db.execute("DELETE FROM tickets WHERE expires_at < ?", (self._clock.now(),))
            if sweep:
                self._drop_the_dead(db)
            self._dispatch(db)
        self._changes.clear()
        self._deliver(db)

    @staticmethod
    def _drop_the_dead(db: sqlite3.Connection) -> None:
        for (pid,) in db.execute("SELECT DISTINCT pid FROM tickets").fetchall():
            with suppress(psutil.NoSuchProcess):
                if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                    continue
            db.execute("DELETE FROM tickets WHERE pid = ?", (pid,))

    def _dispatch(self, db: sqlite3.Connection) -> None:
        rows = db.execute("SELECT name, number, granted FROM tickets").fetchall()
        if all(granted for _, _, granted in rows):
            return
        known, self._tickets = self._tickets, {}
        for name, number, granted in rows:
            if (ticket := known.get(name)) is None:
                (claim,) = db.execute("SELECT claim FROM tickets WHERE number = ?", (number,)).fetchone()
                ticket = Ticket(number, Claim.model_validate_json(claim))
            ticket.number, ticket.grant = number, _read_grant(granted) if granted else None
            self._tickets[name] = ticket
        tickets = list(self._tickets.values())
        limited = any(ticket.claim.limits for ticket in tickets)
        totals = db.execute("SELECT problem, spend FROM spent") if limited else ()
        for ticket in dispatch(tickets, {name: _read_account(spend) for name, spend in totals}):
            assert ticket.grant is not None
            db.execute(
                "UPDATE tickets SET granted = ?, expires_at = ? WHERE number = ?",
                (ticket.grant.model_dump_json(), self._clock.now() + ticket.claim.hold_for, ticket.number),
            )

    def _deliver(self, db: sqlite3.Connection) -> None:
        names = [name for name, future in self._waiting.items() if not future.done()]
        query = f"SELECT name, granted FROM tickets WHERE name IN ({','.join('?' * len(names))})"
        for name, granted in db.execute(f"{query} AND granted IS NOT NULL ORDER BY number", names).fetchall():
            self._waiting[name].set_result(Grant.model_validate_json(granted))
