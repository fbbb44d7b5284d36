"""Checking addresses and sending to them. Each returns its fault, which never quotes the address."""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import suppress
from urllib.parse import urlsplit

from pydantic import SecretStr

from qedflow.core.clock import SystemClock, wait_until
from qedflow.core.config.settings import NotifySettings
from qedflow.core.errors import ConfigError
from qedflow.flows.alerts.messages import Message

LAST_SECONDS = 8.0
"""The longest that a stopping run waits for its notifiers."""
_NO_ANSWER = "it did not answer in time"


def name_of(position: int) -> str:
    return f"address {position + 1} of notify.urls"


async def bad_addresses(notify: NotifySettings) -> list[str]:
    """Nothing is sent."""
    faults = await asyncio.gather(*(_ask_child(url) for url in notify.urls))
    return [
        f"Cannot use {name_of(position)}: {fault}."
        for position, fault in enumerate(faults)
        if fault not in (None, _NO_ANSWER)
    ]


def require_addresses(notify: NotifySettings) -> None:
    """For a run that starts later, while someone is here to read the cause."""
    if notify.urls and (faults := asyncio.run(bad_addresses(notify))):
        raise ConfigError("\n".join(faults))


async def send(url: SecretStr, message: Message) -> str | None:
    return await _ask_child(url, message)


async def ping(url: SecretStr, *, failed: bool = False) -> str | None:
    """Healthchecks takes ``/fail`` after a check's address as news of a failure."""
    parts = urlsplit(url.get_secret_value())
    failure = parts._replace(path=f"{parts.path.rstrip('/')}/fail").geturl()
    return await _ask_child(SecretStr(failure) if failed else url, ping=True)


async def _ask_child(url: SecretStr, message: Message | None = None, *, ping: bool = False) -> str | None:
    """The address goes through a pipe, since anyone can read a process's arguments."""
    job = {"url": url.get_secret_value(), "ping": ping, "parent": os.getpid()}
    try:
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "qedflow.flows.alerts.send_process"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            process_group=0,  # Away from the terminal's Ctrl-C.
        )
    except OSError:
        return _NO_ANSWER
    with child:
        assert child.stdin is not None and child.stdout is not None
        try:
            with suppress(BrokenPipeError), child.stdin:
                child.stdin.write(json.dumps(job | {"message": message and message.model_dump()}).encode())
            await wait_until(SystemClock(), lambda: child.poll() is not None, every=0.02)
        finally:
            child.kill()
        return child.stdout.read().decode().strip() or None if child.returncode == 0 else _NO_ANSWER
