"""Ownership across machines: leases in PostgreSQL, which expire by the database's clock alone."""

import asyncio
import logging
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import psycopg
from psycopg.conninfo import conninfo_to_dict

from qedflow.core.clock import Clock, wait_until
from qedflow.core.config.variables import read_variable
from qedflow.core.errors import ConfigError, QedflowError
from qedflow.core.threads import in_thread

log = logging.getLogger(__name__)

T = TypeVar("T")
Connection = psycopg.Connection[tuple[Any, ...]]

DATABASE_VARIABLE = "QEDFLOW_DATABASE_URL"
_SCHEMA = """
CREATE TABLE IF NOT EXISTS qedflow_leases (
    run text, name text, epoch integer, owner text NOT NULL,
    taken_at timestamptz NOT NULL, expires_at timestamptz NOT NULL, PRIMARY KEY (run, name, epoch)
);
CREATE TABLE IF NOT EXISTS qedflow_tickets (
    number bigserial, id text PRIMARY KEY, run text NOT NULL, name text NOT NULL, epoch integer NOT NULL,
    claim text NOT NULL, granted text, expires_at timestamptz
);
CREATE TABLE IF NOT EXISTS qedflow_spent (run text, problem text, spend text, PRIMARY KEY (run, problem));
CREATE TABLE IF NOT EXISTS qedflow_settings (address text PRIMARY KEY, settings text NOT NULL);
"""
# A worker that freezes inside a transaction must not keep its lock from the others.
_TIMEOUTS = "SET statement_timeout = '15s'; SET idle_in_transaction_session_timeout = '10s'"
_BOUNDED = {"connect_timeout": 5, "tcp_user_timeout": 10_000, "keepalives_idle": 5, "keepalives_interval": 2}
_TRUSTED_SHARE = 0.8
"""An owner stops trusting its lease this far in, which allows for clocks that run at different rates."""


class DatabaseUnavailableError(QedflowError):
    """PostgreSQL did not answer, or refused."""


class Database:
    """One connection, made again after any fault, and used off the event loop."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        url = read_variable(environ, DATABASE_VARIABLE)
        form = "postgresql://USER:PASSWORD@HOST/DATABASE"
        if url is None:
            raise ConfigError(f"{DATABASE_VARIABLE} is not set. Set it to {form}.")
        try:
            given = conninfo_to_dict(url.replace("postgresql+asyncpg://", "postgresql://", 1))
        except psycopg.Error:  # Its message may quote the password.
            raise ConfigError(f"{DATABASE_VARIABLE} cannot be read. Its form is {form}.") from None
        if any("@" in str(given.get(part, "")) for part in ("host", "port", "dbname")):
            raise ConfigError(f"{DATABASE_VARIABLE} cannot be read. In a password, @ is %40 and / is %2F.")
        self._options: dict[str, Any] = {**_BOUNDED, **given}
        self._connection: Connection | None = None
        self._one_at_a_time = threading.Lock()

    async def transact(self, body: Callable[[Connection], T], lock: str | None = None) -> T:
        """Transactions that name the same ``lock`` run one after another, on whatever machine."""
        return await in_thread(self._transact, body, lock)

    async def create_tables(self) -> None:
        await self.transact(lambda db: db.execute(_SCHEMA), lock="qedflow tables")

    def close(self) -> None:
        """A transaction that hangs keeps the connection until the process ends."""
        if self._one_at_a_time.acquire(timeout=0.5):
            self._disconnect()
            self._one_at_a_time.release()

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _transact(self, body: Callable[[Connection], T], lock: str | None) -> T:
        with self._one_at_a_time:
            try:
                if self._connection is None:
                    self._connection = psycopg.connect(autocommit=True, **self._options)
                    self._connection.execute(_TIMEOUTS)
                with self._connection.transaction():
                    if lock is not None:
                        self._connection.execute(
                            "SELECT pg_advisory_xact_lock(hashtextextended(%s, 0))", [lock]
                        )
                    return body(self._connection)
            except psycopg.Error as error:
                self._disconnect()
                cause = str(error).partition("\n")[0]
                raise DatabaseUnavailableError(
                    f"PostgreSQL failed ({cause}). Check the server and {DATABASE_VARIABLE}."
                ) from None


@dataclass(frozen=True)
class Holder:
    """The latest lease on a name."""

    epoch: int = 0
    live: bool = False


async def read_holders(database: Database, run: str) -> dict[str, Holder]:
    query = """SELECT DISTINCT ON (name) name, epoch, expires_at > clock_timestamp()
        FROM qedflow_leases WHERE run = %s ORDER BY name, epoch DESC"""
    rows = await database.transact(lambda db: db.execute(query, [run]).fetchall())
    return {name: Holder(epoch, live) for name, epoch, live in rows}


class Lease:
    """One owner's hold on a name. Every change of owner is a new row with the next epoch."""

    def __init__(self, database: Database, run: str, name: str, seconds: float, clock: Clock) -> None:
        self.database = database
        self.run = run
        self.name = name
        self.epoch = 0
        self.lost = asyncio.Event()
        """Set for good once another owner is known to have taken over."""
        self._seconds = seconds
        self._clock = clock
        self._trusted_until = 0.0
        self._lock = f"qedflow lease {run} {name}"

    @property
    def held(self) -> bool:
        return not self.lost.is_set() and self._clock.now() < self._trusted_until

    async def until_held(self) -> None:
        """The pause. After a loss it never returns, and whoever waits on ``lost`` ends the work."""
        await wait_until(self._clock, lambda: self.held, every=0.1)

    async def take(self, owner: str) -> bool:
        """False if someone else holds it."""

        def insert(db: Connection) -> int | None:
            row = db.execute(
                """INSERT INTO qedflow_leases
                SELECT %(run)s, %(name)s, coalesce(max(epoch), 0) + 1, %(owner)s,
                    clock_timestamp(), clock_timestamp() + make_interval(secs => %(seconds)s)
                FROM qedflow_leases WHERE run = %(run)s AND name = %(name)s
                HAVING NOT coalesce(bool_or(expires_at > clock_timestamp()), false) RETURNING epoch""",
                self._terms() | {"owner": owner},
            ).fetchone()
            return None if row is None else int(row[0])

        asked_at = self._clock.now()
        if (epoch := await self.database.transact(insert, self._lock)) is not None:
            self.epoch, self._trusted_until = epoch, asked_at + self._seconds * _TRUSTED_SHARE
        return epoch is not None

    async def renew(self) -> None:
        """It works after the expiry too, so long as nobody has taken over."""
        update = """UPDATE qedflow_leases
            SET expires_at = clock_timestamp() + make_interval(secs => %(seconds)s)
            WHERE run = %(run)s AND name = %(name)s AND epoch = %(epoch)s
            AND epoch = (SELECT max(epoch) FROM qedflow_leases WHERE run = %(run)s AND name = %(name)s)"""
        asked_at = self._clock.now()
        if await self.database.transact(lambda db: db.execute(update, self._terms()).rowcount, self._lock):
            self._trusted_until = asked_at + self._seconds * _TRUSTED_SHARE
        else:
            self.lost.set()

    async def keep_renewed(self) -> None:
        while not self.lost.is_set():
            await self._clock.sleep(self._seconds / 6)
            try:
                await self.renew()
            except DatabaseUnavailableError as error:
                log.warning("%s %s", error, "Trying again." if self.held else f"{self.name} is paused.")

    async def release(self) -> None:
        """If this fails, the lease runs out by itself."""
        update = """UPDATE qedflow_leases SET expires_at = least(expires_at, clock_timestamp())
            WHERE run = %(run)s AND name = %(name)s AND epoch = %(epoch)s"""
        self._trusted_until = 0.0
        with suppress(DatabaseUnavailableError):
            await self.database.transact(lambda db: db.execute(update, self._terms()), self._lock)

    def _terms(self) -> dict[str, object]:
        return {"run": self.run, "name": self.name, "epoch": self.epoch, "seconds": float(self._seconds)}
