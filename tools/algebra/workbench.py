"""Run a script in an algebra system, in the sandbox, and say truly how it ended."""

import re
import signal
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from qedflow.core.config.settings import Settings
from qedflow.core.output.scratch import scratch_folder
from qedflow.core.ports import Execution, Job
from qedflow.tools.algebra.systems import HALF_MEMORY, SCRIPT, Installed, System, find_systems
from qedflow.tools.jobs import JobQueue, cut, put_files, sandbox_failed, stopped_at, with_files_left
from qedflow.tools.sandbox.profile import SYSTEM, Profile
from qedflow.tools.sandbox.running import Finished, run, why_unavailable

_SYSTEM_DATA = ("/var/lib/gap", "/etc/alternatives")
_DEBIAN_PREFIX = "nauty-"


class Workbench:
    """Implements ``Algebra``. Whatever goes wrong comes back as a fault, and cancelling a run kills it."""

    def __init__(self, settings: Settings, shared: Path | None = None) -> None:
        self.installed = find_systems(settings)
        self._read, self._tools = settings.algebra.read, settings.tools
        self._queue = JobQueue(settings.tools, shared)

    @cached_property
    def systems(self) -> Mapping[str, str]:
        return {name: found.description for name, found in self.installed.items()}

    async def run(self, system: str, code: str, job: Job) -> Execution:
        found = self.installed[system]
        async with self._queue.turn(job):
            try:
                with scratch_folder("algebra") as scratch:
                    # What a system leaves in its home is none of the worker's files.
                    work, home = Path(scratch, "work"), Path(scratch, "home")
                    work.mkdir()
                    home.mkdir()
                    put_files(work, job.files)
                    finished = await self._start(found, code, job, work, home)
                    output = finished.output.replace(bytes(home) + b"/", b"")
                    if found.system.noise:
                        output = re.sub(found.system.noise, b"", output)
                    finished = replace(finished, output=output)
                    ran = _judge(found.system, finished, self._tools.output_characters)
                    return with_files_left(ran, work, self._tools.files_bytes)
            except OSError as error:
                return sandbox_failed(error)

    async def _start(self, found: Installed, code: str, job: Job, work: Path, home: Path) -> Finished:
        system, source = found.system, f"{code}\n".encode(errors="replace")
        script = home / f"script{system.suffix}"
        script.write_bytes(source)
        values = {SCRIPT: str(script), HALF_MEMORY: str(self._tools.memory_mb // 2)}
        arguments = [re.sub(r"\{\w+\}", lambda name: values[name[0]], word) for word in system.arguments]
        program: str | Path = found.program
        if system.name == "nauty":
            program = "bash"
            for path in found.program.parent.glob(f"{_DEBIAN_PREFIX}*"):
                (home / path.name.removeprefix(_DEBIAN_PREFIX)).symlink_to(path)
        profile = Profile(
            name=system.title,
            read=(*SYSTEM, *_SYSTEM_DATA, *found.folders, *self._read),
            write=(home,),
            variables={
                "HOME": str(home),
                "TMPDIR": str(home),
                "PATH": f"{found.program.parent}:/usr/local/bin:/usr/bin:/bin:{home}",
                "OPENBLAS_NUM_THREADS": "1",
            },
            seconds=job.seconds or self._tools.timeout,
            latest=job.latest,
            memory_mb=self._tools.memory_mb,
            processes=32,
            output_bytes=16 * 2**20,
            merge_errors=True,
        )
        stdin = b"" if SCRIPT in system.arguments else source
        return await run(profile, [program, *arguments], work, stdin=stdin)


def why_off(settings: Settings) -> str | None:
    """Why the systems that are installed cannot be used, or None."""
    return why_unavailable() if find_systems(settings) else None


def _judge(system: System, finished: Finished, size: int) -> Execution:
    text, output = finished.output.decode(errors="replace"), cut(finished.output, size)
    if finished.limit_met:
        return stopped_at(finished.limit_met, output)
    if finished.exit_code < 0:
        fault = f"{system.title} crashed ({signal.strsignal(-finished.exit_code)})."
        return Execution(output=output, fault=fault, undecided=True)
    if error := system.error and re.search(rf"^(?:{system.error}).*", text, re.MULTILINE):
        fault = f"{system.title} reported an error, so trust nothing after it: {error[0].strip()[-300:]}"
    elif finished.exit_code:
        fault = f"{system.title} stopped at an error, with exit code {finished.exit_code}."
    else:
        return Execution(output=output)
    if system.lacks and re.search(system.lacks, text):
        return Execution(
            output=output,
            fault=f"{fault} It needs a file, or something that is not installed.",
            undecided=True,
        )
    return Execution(output=output, fault=fault, undecided="the PARI stack overflows" in text)
