"""``run.on_end``. A process of its own runs it and records how it went, so it outlasts the supervisor."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from pydantic import ValidationError

from qedflow.core.clock import SystemClock, wait_until
from qedflow.core.durations import format_duration
from qedflow.core.errors import DiskFullError
from qedflow.core.frozen import Frozen
from qedflow.core.output.files import write_atomically
from qedflow.flows.backends.children import open_log

SKIP_VARIABLE = "_QEDFLOW_SKIP_ON_END"
"""Set for a demo, and for each run of a comparison: the nodes are still needed after those."""
_MOST_STARTS = 2
"""A command that ends its own machine is never seen to finish."""
_GRACE_SECONDS = 5


class OnEnd(Frozen):
    """``state/on-end.json``: the command's latest start."""

    command: tuple[str, ...]
    timeout: float
    calls: int
    """How many the run had made. A later one is new work."""
    starts: int = 1
    finished: bool = False
    fault: str | None = None
    saved_at: float = 0.0

    def save(self, path: Path) -> None:
        """A full disk is no reason to leave the bill running."""
        with suppress(OSError, DiskFullError):
            write_atomically(
                path, self.model_copy(update={"saved_at": time.time()}).model_dump_json().encode()
            )

    def following(self, last: "OnEnd | None") -> "OnEnd | None":
        """The start to make, if any: after new work, after a kill, or once a failed command is changed."""
        if last is None or last.calls != self.calls:
            return self
        cut_short = not last.finished and last.starts < _MOST_STARTS
        changed = (last.fault or not last.finished) and last.command != self.command
        return self.model_copy(update={"starts": last.starts + 1}) if cut_short or changed else None


def read_on_end(path: Path) -> OnEnd | None:
    with suppress(OSError, ValidationError):
        return OnEnd.model_validate_json(path.read_bytes())
    return None


def working_folder(config: Path | None) -> Path:
    """That of the configuration file, so that a resume from elsewhere finds the same files."""
    return config.parent if config is not None and config.parent.is_dir() else Path.cwd()


def missing_program(command: tuple[str, ...], folder: Path, environ: Mapping[str, str]) -> str | None:
    if not command:
        return None
    program = command[0]
    if "/" in program and (folder / program).is_file() and not os.access(folder / program, os.X_OK):
        return f"run.on_end names {folder / program}, which is not executable. Run chmod +x on it."
    if shutil.which(folder / program if "/" in program else program, path=environ.get("PATH")):
        return None
    where = f"at {folder / program}" if "/" in program else "on the PATH"
    return (
        f"run.on_end names the program {program!r}, which is not {where}. "
        "Give the program and each argument as items of their own; no shell expands them."
    )


async def carry_out(
    start: OnEnd, record: Path, log: Path, folder: Path, environ: Mapping[str, str], lock: int | None
) -> OnEnd:
    """Cancelling this does not stop the command. Its process keeps the descriptor ``lock`` open."""
    with open_log(log) as output:
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(record), start.model_dump_json()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=output,
            cwd=folder,
            env=environ,
            pass_fds=[] if lock is None else [lock],
            start_new_session=True,
        )
    assert child.stdout is not None
    with child.stdout:
        await wait_until(SystemClock(), lambda: child.poll() is not None, every=0.05)
        with suppress(ValueError):  # Not from the record, which a full disk may have refused.
            return start.model_copy(update={"finished": True, "fault": json.loads(child.stdout.read())})
    return start


def _fault_of(start: OnEnd) -> str | None:
    print(f"{time.strftime('%F %T %Z')} Starting run.on_end.", file=sys.stderr, flush=True)
    try:
        process = subprocess.Popen(start.command, stdout=sys.stderr, process_group=0)
    except OSError as error:
        return f"could not be started ({error.strerror})"
    try:
        code = process.wait(start.timeout)
    except subprocess.TimeoutExpired:
        with ExitStack() as stack:
            stack.enter_context(suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired))
            stack.callback(os.killpg, process.pid, signal.SIGKILL)
            os.killpg(process.pid, signal.SIGTERM)
            process.wait(_GRACE_SECONDS)
        return f"was killed after {format_duration(start.timeout)} (run.on_end_timeout)"
    return f"was ended by signal {-code}" if code < 0 else f"exited with status {code}" if code else None


if __name__ == "__main__":
    begun = OnEnd.model_validate_json(sys.argv[2])
    ended = begun.model_copy(update={"finished": True, "fault": _fault_of(begun)})
    if Path(sys.argv[1]).parent.is_dir():  # A pool's scratch folder goes with its coordinator.
        ended.save(Path(sys.argv[1]))
    with suppress(OSError):
        print(f"{time.strftime('%F %T %Z')} run.on_end {ended.fault or 'succeeded'}.", file=sys.stderr)
    with suppress(OSError):
        os.write(1, json.dumps(ended.fault).encode())
