"""``qedflow serve``: Prefect's UI and runner for a folder, so that runs can be scheduled and retried."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from qedflow.core.clock import Clock, SystemClock
from qedflow.core.errors import ConfigError, QedflowError
from qedflow.core.output.folder import OutputFolder
from qedflow.core.output.login import PASSWORD_VARIABLE, choose_password, host_lock, keeping_login
from qedflow.core.scheduling.overlapping import SLOTS_VARIABLE
from qedflow.flows.backends.children import Children, on_stop_signals
from qedflow.flows.prefect.api import EMBEDDED_DEPLOYMENT, PrefectUnavailableError
from qedflow.flows.prefect.deployments import remove_deployments
from qedflow.flows.prefect.host import (
    Address,
    PrefectHost,
    embedded_environment,
    own_deployment,
    place_id,
)
from qedflow.flows.prefect.recovery import recover
from qedflow.flows.prefect.served import ServeProcess, announce
from qedflow.flows.prefect.unsupervised import UnsupervisedRuns
from qedflow.serving.same_site import ANY_ADDRESS, is_loopback

log = logging.getLogger(__name__)

_MOST_FAILED_STARTS = 3


async def serve_folder(
    folder: OutputFolder,
    address: Address,
    config: Path | None,
    adopted: Path | None,
    ready: Callable[[str], None],
    names: Sequence[str] = (),
) -> None:
    """Until SIGTERM or Ctrl-C. Scheduled runs that this interrupts resume at the next start.

    ``config`` is the file for new runs. ``adopted`` replaces that of the run in the folder itself.
    ``names`` are further host names to answer to. The caller has passed ``require_password``.
    """
    clock, stop = SystemClock(), asyncio.Event()
    environ = dict(os.environ) | ({"QEDFLOW_CONFIG": str(config)} if config else {})
    environ[SLOTS_VARIABLE] = str(folder.served_slots)
    with ExitStack() as stack:
        lock = stack.enter_context(host_lock(folder, wait=5))
        children = stack.enter_context(Children())
        if environ.get("PREFECT_API_URL"):
            place = place_id(folder)
            name = own_deployment(folder.read_manifest().run_id if folder.manifest.exists() else place)
            host = PrefectHost(folder, children, clock, environ, name)
        else:
            listener = _listen(address)
            bound = Address(*listener.getsockname()[:2])
            if not is_loopback(address.host):
                names = (*names, ANY_ADDRESS, address.host, *_own_names())
            environ = embedded_environment(folder, bound, environ, [name.lower() for name in names])
            stack.enter_context(keeping_login(folder, bound.url, environ["PREFECT_API_AUTH_STRING"]))
            host = PrefectHost(
                folder, children, clock, environ, EMBEDDED_DEPLOYMENT, listener, lock.descriptor
            )
        if adopted is not None and folder.manifest.exists() and folder.read_manifest().config != adopted:
            with folder.run_lock():
                update = {"config": adopted, "had_config": True}
                folder.write_manifest(folder.read_manifest().model_copy(update=update))
        on_stop_signals(lambda _: stop.set())
        runs = UnsupervisedRuns(folder, clock)
        work = [
            asyncio.create_task(job)
            for job in (host.keep_up(), _follow_runs(folder, host, runs, clock, ready), stop.wait())
        ]
        try:
            done, _ = await asyncio.wait(work, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            for task in work:
                task.cancel()
            host.stop_runner()
            await runs.stop_own_runs()
            await host.stop(patience=1)
            await remove_deployments(folder, patience=3)


def require_password(address: Address, environ: Mapping[str, str]) -> None:
    choose_password(environ)
    if is_loopback(address.host):
        return
    if not environ.get(PASSWORD_VARIABLE, "").strip():
        raise ConfigError(
            f"Listening on {address.host} opens the UI, which can run code, to the network. "
            f"Set a password in {PASSWORD_VARIABLE}, or keep to loopback and use an SSH tunnel."
        )
    log.warning("The password crosses the network as plain HTTP. Put TLS in front, or use a tunnel.")


def _own_names() -> tuple[str, ...]:
    short = socket.gethostname().partition(".")[0]
    return short, f"{short}.local", socket.gethostname(), socket.getfqdn()


def _listen(address: Address) -> socket.socket:
    try:
        return address.listen()
    except OSError as error:
        raise ConfigError(
            f"Cannot listen on {address.url}: {error.strerror}. Choose another --port."
        ) from error


async def _follow_runs(
    folder: OutputFolder,
    host: PrefectHost,
    runs: UnsupervisedRuns,
    clock: Clock,
    ready: Callable[[str], None],
) -> None:
    booted_at = clock.now()
    while True:
        with suppress(PrefectUnavailableError):
            await recover(folder, host.api, host.deployment, booted_at)
            break
        if host.server_deaths >= _MOST_FAILED_STARTS:
            raise QedflowError(
                f"The Prefect server does not start; see {folder.log('prefect-server')}. If its database is "
                f"damaged, delete {folder.prefect}: runs are kept, and schedules must be made again."
            )
        await clock.sleep(0.5)
    announce(folder, ServeProcess(pid=os.getpid(), api_url=host.api.url, deployment=host.deployment))
    ready(host.api.ui_url)
    while True:
        await runs.update()
        await clock.sleep(1)
