"""Run a model's Python in a fresh interpreter, in the sandbox."""

import functools
import importlib.util
import re
import signal
import sys
import sysconfig
from dataclasses import replace
from pathlib import Path

from qedflow.core.config.settings import ToolSettings
from qedflow.core.output.scratch import scratch_folder
from qedflow.core.ports import Execution, Job
from qedflow.tools.jobs import JobQueue, cut, put_files, sandbox_failed, stopped_at, with_files_left
from qedflow.tools.python import interpreter
from qedflow.tools.sandbox.profile import Profile
from qedflow.tools.sandbox.running import Finished, run, self_test

PACKAGES = {"sympy": "sympy", "mpmath": "mpmath", "flint": "python-flint", "z3": "z3-solver"}
"""What the code can import besides the standard library, and the distribution of each."""

_LACKS = re.compile(
    rb"ModuleNotFoundError|FileNotFoundError|PermissionError|can't start new thread"
    rb"|the following arguments are required"
)
"""How code ends that may be sound, and needs what the sandbox does not have."""

# FLINT's quadratic sieve ignores TMPDIR, and /tmp can hold anything, so it stays closed.
_SIEVE_ERROR = b"mkstemp failed"
_SIEVE_ADVICE = (
    "FLINT's quadratic sieve cannot run in the sandbox. To factor a large integer, use sympy.factorint(n), "
    "or flint.fmpz(n).factor_smooth(bits), whose last factor may be composite."
)
# Both guards must be seen to refuse something, and the packages must be within reach.
_PROBE = f"""
import importlib.util, os
for name in {list(PACKAGES)}:
    open(importlib.util.find_spec(name).origin).close()
for guard, attempt in ("Landlock", lambda: os.listdir("..")), ("seccomp", lambda: os.memfd_create("")):
    try:
        attempt()
    except PermissionError:
        continue
    exit(guard + " has no effect")
"""


class PythonSandbox:
    """Implements ``Sandbox``. Whatever goes wrong comes back as a fault, and cancelling a run kills it."""

    def __init__(self, settings: ToolSettings, shared: Path | None = None) -> None:
        self._settings = settings
        self._unavailable = why_unavailable()
        self._queue = JobQueue(settings, shared)

    async def run(self, code: str, job: Job | None = None) -> Execution:
        if self._unavailable:
            return Execution(output="", fault=f"The code was not run. {self._unavailable}", undecided=True)
        job = job or Job()
        profile = replace(
            _profile(self._settings), seconds=job.seconds or self._settings.timeout, latest=job.latest
        )
        async with self._queue.turn(job):
            try:
                with scratch_folder("python") as scratch:
                    put_files(Path(scratch), job.files)
                    done = await run(profile, _command(), scratch, stdin=code.encode(errors="replace"))
                    return with_files_left(self._judge(done), Path(scratch), self._settings.files_bytes)
            except OSError as error:
                return sandbox_failed(error)

    def _judge(self, done: Finished) -> Execution:
        output = cut(done.output, self._settings.output_characters)
        if done.limit_met:
            return stopped_at(done.limit_met, output)
        fault = _describe(done.exit_code, self._settings)
        if fault and done.output.rstrip().endswith(_SIEVE_ERROR):
            fault = _SIEVE_ADVICE
        stopped = done.exit_code < 0 or done.exit_code == interpreter.OUT_OF_MEMORY
        undecided = bool(stopped or (fault and _LACKS.search(done.output[-2000:])))
        return Execution(output=output, fault=fault, undecided=undecided)


@functools.cache
def why_unavailable() -> str | None:
    """Why code cannot be confined on this machine, or None if it can. It tries the real sandbox once."""
    if missing := [name for module, name in PACKAGES.items() if module not in _package_folders()]:
        return f"The Python sandbox needs {' and '.join(missing)}. Run: pip install {' '.join(missing)}"
    return self_test(_profile(ToolSettings()), _command(), _PROBE.encode())


@functools.cache
def _package_folders() -> dict[str, Path]:
    specs = filter(None, map(importlib.util.find_spec, PACKAGES))
    # A stray flint.py is no package, and its folder must not become readable.
    return {
        spec.name: Path(spec.origin).parent
        for spec in specs
        if spec.origin and spec.submodule_search_locations
    }


def _command() -> list[str]:
    options = ["-I", "-S", "-B", "-u", "-X", "utf8", "-X", "int_max_str_digits=0"]
    return [sys.executable, *options, interpreter.__file__, *map(str, _package_folders().values())]


def _profile(settings: ToolSettings) -> Profile:
    return Profile(
        name="The code",
        read=_readable(),
        seconds=settings.timeout,
        memory_mb=settings.memory_mb,
        threads=1,
        output_bytes=16 * 2**20,
        disk_mb=64,
        files=256,
        merge_errors=True,
    )


@functools.cache
def _readable() -> tuple[Path, ...]:
    """Python and the packages, but not the virtual environment, which may be the user's project."""
    packages = _package_folders().values()
    return (
        Path(interpreter.__file__),
        Path(sys.prefix, "pyvenv.cfg"),
        Path(sysconfig.get_path("stdlib")),
        *(Path(base, name) for base in {sys.base_prefix, sys.base_exec_prefix} for name in ("lib", "lib64")),
        *packages,
        # Wheels keep their shared libraries beside the package.
        *(path for package in packages for path in package.parent.glob(f"*{package.name}.libs")),
    )


def _describe(ending: int, settings: ToolSettings) -> str:
    memory = f"the memory limit of {settings.memory_mb} MB"
    if ending < 0:
        # FLINT and GMP abort when they cannot allocate.
        return f"The code crashed ({signal.strsignal(-ending)}), perhaps at {memory}."
    return {
        0: "",
        interpreter.RAISED: "The code raised an exception.",
        interpreter.OUT_OF_MEMORY: f"The code met {memory}.",
    }.get(ending, f"The code ended with exit code {ending}.")
