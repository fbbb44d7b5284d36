"""Run a program under a profile."""

import asyncio
import functools
import marshal
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

from qedflow.core.output.scratch import scratch_folder
from qedflow.tools.sandbox import landlock, seccomp
from qedflow.tools.sandbox.profile import LIBRARIES, SYSTEM, Profile

LimitKind = Literal["time", "clock", "memory", "processes", "output", "disk"]

# The keeper starts in a few milliseconds because it loads neither site-packages nor qedflow's __init__.
_KEEPER = (
    "import sys; package = sys.modules['qedflow'] = type(sys)('qedflow'); package.__path__ = sys.argv[1:]; "
    "from qedflow.tools.sandbox.keeper import main; main()"
)
_PACKAGE = str(Path(__file__).parents[2])
_PROBE = 'echo > own && (chmod 600 own) || exit; if (: < "$0") 2> /dev/null; then echo no effect; exit 1; fi'


class SandboxError(OSError):
    """The program was not run, or its sandbox failed. The fault is the machine's, not the program's."""


@dataclass(frozen=True)
class Limit:
    kind: LimitKind
    words: str
    """A sentence for a model or a person."""

    def __str__(self) -> str:
        return self.words

    @property
    def is_time(self) -> bool:
        return self.kind in ("time", "clock")


@dataclass(frozen=True)
class Finished:
    output: bytes
    errors: bytes
    exit_code: int
    """Minus the signal's number, if one ended it."""
    limit_met: Limit | None
    """If there is one, the output is incomplete, whatever the exit code."""


async def run(
    profile: Profile,
    command: Sequence[str | Path],
    folder: str | Path,
    *,
    stdin: bytes = b"",
    log: Path | None = None,
) -> Finished:
    """Run ``command`` in ``folder``, which it may change. Raises ``SandboxError`` if it cannot be started.

    No process of it outlives this call, a cancellation, or qedflow. With ``log``, the output is added to
    that file as it is printed, and is not returned.
    """
    if not profile.fallback and (why := _why_unsupported()):
        raise SandboxError(why)
    with ExitStack() as files:
        given = files.enter_context(_for_reading(stdin))
        output = files.enter_context(log.open("ab")) if log else files.enter_context(tempfile.TemporaryFile())
        errors = output if profile.merge_errors else files.enter_context(tempfile.TemporaryFile())
        streams = [file.fileno() for file in (given, output, errors)]
        exit_code, kind = await _keep(_job(profile, command, Path(folder).resolve(), streams))
        return Finished(
            output=b"" if log else _all_of(output),
            errors=b"" if errors is output else _all_of(errors),
            exit_code=exit_code,
            limit_met=Limit(kind, _in_words(kind, profile)) if kind else None,
        )


@functools.cache
def why_unavailable() -> str | None:
    """Why programs cannot be confined on this machine, or None if they can. It tries the sandbox once."""
    return self_test(Profile(name="The self-test", read=SYSTEM), ["/bin/sh", "-c", _PROBE, "/proc/version"])


def self_test(profile: Profile, command: Sequence[str], stdin: bytes = b"") -> str | None:
    """Why a command that should succeed does not, or None. It blocks, and may be called in an event loop."""
    if why := _why_unsupported():
        return why
    try:
        with scratch_folder("probe") as folder, ThreadPoolExecutor(1) as thread:
            done = thread.submit(asyncio.run, run(profile, command, folder, stdin=stdin)).result()
    except OSError as error:
        cause = str(error)
    else:
        if not (done.exit_code or done.limit_met):
            return None
        printed = " ".join((done.output + done.errors)[-400:].decode(errors="replace").split())
        cause = str(done.limit_met or printed or f"exit code {done.exit_code}")
    return f"The sandbox failed its self-test ({cause}). See docs/troubleshooting.md for what it needs."


def _why_unsupported() -> str | None:
    if not seccomp.is_supported():
        return "The sandbox needs Linux on x86-64 or 64-bit ARM. Run qedflow in its container."
    if not landlock.abi_version():
        return (
            "The sandbox needs Landlock, which this kernel or container does not offer. "
            "Use Linux 5.13 or newer with Landlock enabled, and a container profile that allows it."
        )
    return None


def _loader_path() -> dict[str, str]:
    """The one variable that a sandbox inherits. Some Python builds cannot start without it."""
    return {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}


def _job(profile: Profile, command: Sequence[str | Path], folder: Path, streams: list[int]) -> dict[str, Any]:
    """The profile as plain data, with what the keeper needs besides."""
    variables = {"PATH": "/usr/local/bin:/usr/bin:/bin", "LANG": "C.UTF-8"}
    variables |= {"HOME": str(folder), "TMPDIR": str(folder), **_loader_path(), **profile.variables}
    words = [os.fspath(word) for word in command]
    program = str(folder / words[0]) if "/" in words[0] else shutil.which(words[0], path=variables["PATH"])
    if program is None:
        raise SandboxError(f"{words[0]} is not on the sandbox's PATH, {variables['PATH']}")
    write = list(dict.fromkeys([str(folder), *(os.path.realpath(path) for path in profile.write)]))
    # A link that an earlier program left in its folder must not make its target readable.
    own = any(Path(program).is_relative_to(path) for path in write)
    return vars(profile) | {
        "command": [program, *words[1:]],
        "folder": str(folder),
        "variables": variables,
        "read": [*LIBRARIES, *map(str, profile.read), *([] if own else [program])],
        "write": write,
        "streams": streams,
        "clock_seconds": profile.clock_seconds,
        "landlock": landlock.abi_version(),
    }


async def _keep(job: dict[str, Any]) -> tuple[int, LimitKind | None]:
    message = marshal.dumps(job)
    keeper = await asyncio.create_subprocess_exec(
        *(sys.executable, "-I", "-S", "-X", "utf8", "-c", _KEEPER, _PACKAGE),
        env=_loader_path(),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        pass_fds=job["streams"],
        # Ctrl-C in the terminal must not look like a fault in the program. Not a new session, since
        # Linux would give that as much of the processor as the whole run.
        process_group=0,
    )
    assert keeper.stdin is not None and keeper.stdout is not None
    try:
        keeper.stdin.write(len(message).to_bytes(4) + message)
        report = await keeper.stdout.read()
    finally:
        keeper.stdin.close()  # The keeper ends everything when this closes, as it does when qedflow dies.
        await keeper.wait()
    if keeper.returncode:
        cause = report.decode(errors="replace").strip()[-500:]
        raise SandboxError(cause or f"the sandbox's keeper ended with exit code {keeper.returncode}")
    result: tuple[int, LimitKind | None] | dict[str, Any] = marshal.loads(report)
    if isinstance(result, dict):
        error = SandboxError(result["cause"])
        error.errno = result["errno"]
        raise error
    return result


def _for_reading(data: bytes) -> IO[bytes]:
    """A nameless file that the program cannot fill, since it holds it only for reading."""
    with tempfile.NamedTemporaryFile(prefix="qedflow-input-") as file:
        file.write(data)
        file.flush()
        return Path(file.name).open("rb")


def _all_of(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read()


def _in_words(kind: LimitKind, profile: Profile) -> str:
    most = profile.output_bytes
    printed = f"{most >> 20} MB" if most % 2**20 == 0 else f"{most:,} bytes"
    limit = {
        "time": f"the time limit of {profile.seconds:g} s.",
        "clock": f"the time limit of {profile.clock_seconds:g} s on the clock.",
        "memory": f"the memory limit of {profile.memory_mb} MB.",
        "processes": f"the limit of {profile.processes} processes or {profile.threads} threads.",
        "output": f"the output limit of {printed}. Print less.",
        "disk": f"the disk limit of {profile.disk_mb} MB or {profile.files:,} files.",
    }[kind]
    return f"{profile.name} was stopped at {limit}"
