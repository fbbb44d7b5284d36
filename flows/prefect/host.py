"""Keeping a Prefect server and runner up as child processes."""

import asyncio
import logging
import os
import socket
import sqlite3
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from qedflow.core.clock import Clock, wait_until
from qedflow.core.config.settings import PrefectSettings
from qedflow.core.frozen import sha256
from qedflow.core.output.files import share_in_container
from qedflow.core.output.folder import OutputFolder
from qedflow.core.output.login import choose_password, host_lock, is_generated, keeping_login
from qedflow.flows.backends.children import Children
from qedflow.flows.prefect.api import EMBEDDED_DEPLOYMENT, PrefectApi
from qedflow.serving.same_site import ANY_PROXY

log = logging.getLogger(__name__)

ROOT_VARIABLE = "_QEDFLOW_ROOT"
"""Flow parameters name folders relative to this one, so a copied folder's runs can be retried."""
DEPLOYMENT_VARIABLE = "_QEDFLOW_DEPLOYMENT"
"""Set below a runner: the name of the deployments that it serves."""
PARENT_VARIABLE = "_QEDFLOW_PARENT"
"""Set for a supervisor that a benchmark flow started: that flow run's id."""
NAMES_VARIABLE = "_QEDFLOW_NAMES"
"""The host names that the server answers to, besides loopback's."""
_UNRESPONSIVE_SECONDS = 90
_HEALTH_SECONDS = 10
_SETTLED_SECONDS = 120
"""A runner that lived this long did start."""

_NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
}
_TUNING = {
    # With the default of 5, the runner gives up on a restarting server and takes healthy runs with it.
    "PREFECT_CLIENT_MAX_RETRIES": "12",
    "PREFECT_CLIENT_CSRF_SUPPORT_ENABLED": "false",
    "PREFECT_CLIENT_SERVER_VERSION_CHECK_ENABLED": "false",
    "PREFECT_LOGGING_COLORS": "false",
    # One write per event locks SQLite up.
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "200",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_BATCH_SIZE": "200",
    # The UI's event feed would repeat each task's states, at two thirds of the database.
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_ENABLED": "false",
    "PREFECT_SERVER_SERVICES_CLEANUP_RECONCILER_ENABLED": "false",
    "PREFECT_SERVER_SERVICES_PAUSE_EXPIRATIONS_ENABLED": "false",
    "PREFECT_SERVER_DATABASE_TIMEOUT": "30",
    # It would cancel a retried problem whose parent was once cancelled.
    "PREFECT_SERVER_SERVICES_CANCELLATION_CLEANUP_ENABLED": "false",
    "PREFECT_SERVER_SERVICES_REPOSSESSOR_ENABLED": "false",
    "PREFECT_SERVER_SERVICES_TRIGGERS_ENABLED": "false",
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
}


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @property
    def url(self) -> str:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"

    def listen(self) -> socket.socket:
        """We bind, and the server inherits: two runs can never take each other's server for their own."""
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        return socket.create_server((self.host, self.port), family=family, backlog=512)


def embedded_environment(
    folder: OutputFolder, address: Address, environ: Mapping[str, str], names: Sequence[str] = ()
) -> dict[str, str]:
    """The user's own Prefect profile and database stay out of it."""
    inherited = {
        name: value for name, value in environ.items() if name in _TUNING or not name.startswith("PREFECT_")
    }
    no_proxy = ",".join(
        filter(None, (environ.get("no_proxy") or environ.get("NO_PROXY"), "127.0.0.1", "::1"))
    )
    password = choose_password(environ)
    return inherited | {
        "PREFECT_API_AUTH_STRING": password,
        "PREFECT_SERVER_API_AUTH_STRING": password,
        # Whoever puts TLS in front has chosen a password.
        NAMES_VARIABLE: " ".join(names if is_generated(password) else (*names, ANY_PROXY)),
        "PREFECT_HOME": str(folder.prefect),
        "PREFECT_API_URL": f"{address.url}/api",
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": address.url,
        "no_proxy": no_proxy,
        "NO_PROXY": no_proxy,
    }


class PrefectHost:
    """Restarts what dies. With no ``listener``, the server is someone else's and only the runner is ours."""

    def __init__(
        self,
        folder: OutputFolder,
        children: Children,
        clock: Clock,
        environ: Mapping[str, str],
        deployment: str,
        listener: socket.socket | None = None,
        lock: int | None = None,
    ) -> None:
        self.deployment = deployment
        self.api = PrefectApi(environ["PREFECT_API_URL"], environ, clock)
        self.has_answered = False
        self.runners_started = 0
        self.server_deaths = 0
        """In a row, without an answer in between."""
        self.runner_deaths = 0
        """In a row, each soon after its start."""
        self._folder = folder
        self._children = children
        self._clock = clock
        ours = {ROOT_VARIABLE: str(folder.root), DEPLOYMENT_VARIABLE: deployment}
        self.environ = {**_TUNING, **environ, **_NO_TELEMETRY, **ours}
        self._listener = listener
        self._address = Address(*listener.getsockname()[:2]) if listener else None
        self._lock = lock
        self._server: subprocess.Popen[bytes] | None = None
        self._runner: subprocess.Popen[bytes] | None = None
        self._answered_at: float | None = None
        self._runner_started_at = 0.0

    async def keep_up(self) -> None:
        while True:
            if self._address is not None and (self._server is None or self._server.poll() is not None):
                if await asyncio.to_thread(_set_aside_if_damaged, self._folder.prefect):
                    self.stop_runner()  # Only a new one registers the deployments again.
                self._start_server(self._address)
            if self._runner is None or self._runner.poll() is not None:
                self._start_runner()
            if self._answered_at is None or self._clock.now() - self._answered_at > _HEALTH_SECONDS:
                await self._check_server()
            await self._clock.sleep(1)

    async def _check_server(self) -> None:
        if await self.api.healthy():
            self._answered_at, self.server_deaths, self.has_answered = self._clock.now(), 0, True
        elif (
            self._server
            and self._answered_at
            and self._clock.now() - self._answered_at > _UNRESPONSIVE_SECONDS
        ):
            self._server.kill()

    def _start_server(self, address: Address) -> None:
        if self._server is not None:
            log.warning("The Prefect server stopped; starting it again.")
            self.server_deaths += 1
        self._answered_at = None
        listener, self._listener = self._listener, None
        try:
            listener = listener or address.listen()
        except OSError as error:
            log.warning("Cannot listen on %s: %s", address.url, error)
            return
        with listener:
            # The server holds the lock too, so its database is not opened again while it lingers.
            held = [listener.fileno(), *([self._lock] if self._lock is not None else [])]
            self._server = self._start("server", str(listener.fileno()), pass_fds=held)

    def _start_runner(self) -> None:
        if self._runner is not None:
            log.warning("The Prefect runner stopped; starting it again.")
            settled = self._clock.now() - self._runner_started_at > _SETTLED_SECONDS
            self.runner_deaths = 1 if settled else self.runner_deaths + 1
        self._runner_started_at = self._clock.now()
        self.runners_started += 1
        self._runner = self._start("runner")

    def _start(
        self, name: str, *arguments: str, pass_fds: list[int] | None = None
    ) -> "subprocess.Popen[bytes]":
        log_path = self._folder.log(f"prefect-{name}")
        module = f"qedflow.flows.prefect.{name}"
        return self._children.start(
            module, *arguments, env=self.environ, log=log_path, pass_fds=pass_fds or ()
        )

    def stop_runner(self) -> None:
        """By SIGKILL, because on SIGTERM it would cancel the problems that it started."""
        if self._runner is not None:
            self._runner.kill()

    async def stop(self, patience: float) -> None:
        """Call after cancelling ``keep_up``."""
        self.stop_runner()
        await self.api.aclose()
        if self._listener is not None:
            self._listener.close()
        if self._server is not None:
            self._server.terminate()
            server = self._server
            await wait_until(self._clock, lambda: server.poll() is not None, every=0.05, timeout=patience)
            self._server.kill()
            share_in_container(self._folder.prefect)


def host_for(
    stack: AsyncExitStack,
    folder: OutputFolder,
    run_id: str,
    settings: PrefectSettings,
    children: Children,
    clock: Clock,
) -> PrefectHost:
    """A runner for the user's server, or else a server of the folder's own too."""
    if os.environ.get("PREFECT_API_URL"):
        return PrefectHost(folder, children, clock, os.environ, own_deployment(run_id))
    lock = stack.enter_context(host_lock(folder, wait=5))
    try:
        listener = Address("127.0.0.1", settings.port).listen()
    except OSError:
        listener = Address("127.0.0.1", 0).listen()
    address = Address(*listener.getsockname())
    environ = embedded_environment(folder, address, os.environ)
    stack.enter_context(keeping_login(folder, address.url, environ["PREFECT_API_AUTH_STRING"]))
    return PrefectHost(folder, children, clock, environ, EMBEDDED_DEPLOYMENT, listener, lock.descriptor)


def _set_aside_if_damaged(home: Path) -> bool:
    """Prefect's database only shows what the journals hold, so it is never repaired."""
    if not (database := home / "prefect.db").is_file():
        return False
    try:
        with closing(sqlite3.connect(database)) as db:
            if db.execute("PRAGMA quick_check(1)").fetchone() == ("ok",):
                return False
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode & 0xFF not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            return False  # A full disk or a busy file, which a new database would not mend.
    target = home / f"damaged-{1 + len(list(home.glob('damaged-*'))):03d}"
    try:
        target.mkdir(exist_ok=True)
        # The database goes last, so that a new one never meets the old one's write-ahead log.
        for path in sorted(home.glob("prefect.db*"), reverse=True):
            path.rename(target / path.name)
    except OSError:
        return False  # The server will stop, and the next start tries again.
    log.warning(
        "Prefect's database was damaged, and is now in %s. The UI starts afresh and no answer is lost, "
        "but any schedule must be made again.",
        target,
    )
    return True


def own_deployment(run_id: str) -> str:
    """On the user's server, so that no other machine's runner takes problems whose files are here."""
    return f"run-{run_id[:8]}"


def place_id(folder: OutputFolder) -> str:
    """In place of a run's id, for a folder that only holds other runs."""
    return sha256(f"{socket.gethostname()} {folder.root}")


def served_root() -> Path:
    return Path(os.environ[ROOT_VARIABLE])
