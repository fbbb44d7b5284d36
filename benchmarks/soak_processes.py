"""The processes of ``soak.py``: a run that it can harm, and the simulators that serve it."""

import os
import shutil
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

QEDFLOW = (sys.executable, "-m", "qedflow")


def wait_for(condition: Callable[[], object], seconds: float, glance: float = 0.1) -> bool:
    give_up_at = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > give_up_at:
            return False
        time.sleep(glance)
    return True


def send(processes: Iterable[psutil.Process], how: signal.Signals) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(how)


def is_still(process: psutil.Process) -> bool:
    """Stopped or dead."""
    with suppress(psutil.NoSuchProcess):
        return process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
    return True


@contextmanager
def simulator(options: Sequence[str]) -> Iterator[httpx.Client]:
    with subprocess.Popen([*QEDFLOW, "simulate", "--port", "0", *options], stdout=subprocess.PIPE) as process:
        try:
            said = next(line for line in process.stdout if b"BASE_URL=" in line).decode()
            url = said.split("BASE_URL=")[1].split()[0].removesuffix("/v1")
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                yield client
        finally:
            process.kill()


class Run:
    """One command, started as often as need be. All that it starts carry a mark, so orphans are found too."""

    def __init__(self, folder: Path, arguments: Sequence[str], settings: Mapping[str, str]) -> None:
        self.out = folder / "out"
        self.log = folder / "terminal.txt"
        self._folder = folder
        self._command = [*QEDFLOW, "run", *arguments, "--out", "out"]
        self._mark = uuid.uuid4().hex
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("QEDFLOW_", "PREFECT_"))}
        scratch = folder / "tmp"  # A killed process cannot remove its temporary files.
        scratch.mkdir()
        self._environment = {**inherited, **settings, "TMPDIR": str(scratch), "SOAK_MARK": self._mark}
        self.start()

    def start(self) -> None:
        with self.log.open("ab") as log:
            self.supervisor = subprocess.Popen(
                self._command, env=self._environment, cwd=self._folder, stdout=log, stderr=log
            )

    def processes(self, containing: str = "") -> list[psutil.Process]:
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                ours = process.environ().get("SOAK_MARK") == self._mark
                if ours and containing in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def kill(self) -> None:
        while processes := self.processes():
            send(processes, signal.SIGKILL)
        self.supervisor.wait()

    def snapshot(self) -> Path:
        """The folder at one instant: whatever still lives is held still while it is copied."""
        copy, held = self._folder / "snapshot", self.processes()
        shutil.rmtree(copy, ignore_errors=True)
        send(held, signal.SIGSTOP)
        try:
            wait_for(lambda: all(map(is_still, held)), 2, glance=0.005)
            return shutil.copytree(self.out, copy, ignore=shutil.ignore_patterns("prefect", "*-shm"))
        finally:
            send(held, signal.SIGCONT)
