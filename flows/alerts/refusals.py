"""Alerting of a run that is refused at its start, when it may have no settings and no folder."""

import inspect
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import ParamSpec

from qedflow.core.errors import ConfigError, FolderBusyError, InputError, QedflowError

_QUIET_SECONDS = 3600
"""A service manager may start a refused run again every few seconds."""


P = ParamSpec("P")


def alerting_refusal(command: Callable[P, None]) -> Callable[P, None]:
    """For a command with ``config``, and ``out`` or ``folder``. A busy folder's run is alive."""

    @wraps(command)
    def alerting(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            command(*args, **kwargs)
        except QedflowError as error:
            if not isinstance(error, FolderBusyError) and not (
                error.alerted or getattr(error.__cause__, "alerted", False)
            ):
                given = inspect.signature(command).bind(*args, **kwargs).arguments
                out = given["folder"] if "folder" in given else given["out"]
                with suppress(OSError, ValueError, QedflowError):
                    _tell(out, _config_file(out, given.get("config"), resuming="folder" in given), error)
            raise

    return alerting


def _config_file(out: str, config: Path | None, resuming: bool) -> Path | None:
    from qedflow.core.config.loading import find_config, named_config
    from qedflow.core.config.own_start import own_start
    from qedflow.core.output.folder import OutputFolder

    with suppress(ConfigError, InputError, OSError):
        if resuming and named_config(config, os.environ) is None:
            return own_start(OutputFolder(Path(out)).read_manifest().run_id).config
    with suppress(ConfigError):
        return find_config(config, os.environ)
    return None


def _tell(out: str, config: Path | None, error: QedflowError) -> None:
    import asyncio

    from qedflow.core.config.loading import load_addresses
    from qedflow.core.frozen import sha256
    from qedflow.core.output.files import write_atomically
    from qedflow.core.output.folder import user_cache
    from qedflow.flows.alerts import sending
    from qedflow.flows.alerts.messages import Alert, Kind, Level, compose, plain

    notify = load_addresses(config, os.environ)
    place = out if out.startswith("s3://") else str(Path(out).absolute())
    stamp = user_cache() / "refusals" / sha256(ascii((place, str(error))))[:16]
    if not (notify.urls or notify.heartbeat_url):
        return
    if stamp.exists() and time.time() - stamp.stat().st_mtime < _QUIET_SECONDS:
        return
    # A fault in the input may quote a statement.
    cause = plain(error, 500) if isinstance(error, ConfigError) else "The command's output says why."
    text = f"The run was refused at its start, so any run.on_end has not run. {cause}"
    alert = Alert(key="refused", kind=Kind.REFUSED, level=Level.FAILURE, at=time.time(), text=text)
    message = compose([alert], place, simulated=False)

    async def tell() -> bool:
        work = [sending.send(url, message) for url in notify.urls]
        work += [sending.ping(notify.heartbeat_url, failed=True)] if notify.heartbeat_url else []
        done, _ = await asyncio.wait(map(asyncio.ensure_future, work), timeout=sending.LAST_SECONDS)
        return any(task.result() is None for task in done)

    if asyncio.run(tell()):
        write_atomically(stamp, b"")
