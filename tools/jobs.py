"""What Python's and the algebra systems' jobs share: their turns, their files and their output."""

import asyncio
import math
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, nullcontext, suppress
from pathlib import Path

from qedflow.core.config.settings import ToolSettings
from qedflow.core.gate.scripts import is_plain
from qedflow.core.output.locks import one_of
from qedflow.core.ports import Execution, Job
from qedflow.tools.sandbox.running import Limit

MOST_SHORT_JOBS = 4
MOST_KEPT_FILES = 64


class JobQueue:
    """Queues that name the same ``shared`` folder have ``tools.long_jobs`` places between them."""

    def __init__(self, settings: ToolSettings, shared: Path | None = None) -> None:
        self._short = asyncio.Semaphore(min(MOST_SHORT_JOBS, os.cpu_count() or 1))
        self._places = settings.long_jobs or max(1, (os.cpu_count() or 1) // 2)
        self._long = asyncio.Semaphore(self._places)
        self._shared = shared

    @asynccontextmanager
    async def turn(self, job: Job) -> AsyncIterator[None]:
        place = self._shared / "long-job" if job.long and self._shared else None
        async with (
            self._long if job.long else self._short,
            one_of(self._places, place, math.inf) if place else nullcontext(),
        ):
            yield


def sandbox_failed(error: OSError) -> Execution:
    fault = f"The sandbox failed, through no fault of the code: {error}."
    return Execution(output="", fault=fault, undecided=True)


def stopped_at(limit: Limit, output: str) -> Execution:
    return Execution(output=output, fault=str(limit), undecided=True, out_of_time=limit.is_time)


def put_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, data in files.items():
        if is_plain(name):  # A journal from elsewhere could name anything.
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)


def with_files_left(ran: Execution, folder: Path, room: int) -> Execution:
    """The smallest are kept first. No link is followed, and the job's processes must have ended."""
    files, names = dict[str, bytes](), list[str]()
    with suppress(OSError), os.scandir(folder) as found:
        entries = sorted(found, key=lambda it: (it.stat(follow_symlinks=False).st_size, it.name))
        names = [ascii(entry.name)[1:-1][:100] for entry in entries]
        for entry in entries:
            plain = is_plain(entry.name) and entry.is_file(follow_symlinks=False)
            if plain and len(files) < MOST_KEPT_FILES and entry.stat().st_size <= room:
                with suppress(OSError):
                    files[entry.name] = Path(entry).read_bytes()
                    room -= len(files[entry.name])
    dropped = tuple(name for name in names if name not in files)
    return ran.model_copy(update={"files": dict(sorted(files.items())), "dropped": dropped})


def cut(output: bytes, limit: int) -> str:
    """Valid text of at most ``limit`` characters. The end is kept too: results and errors are there."""
    text = output.decode(errors="replace").replace("\0", "\ufffd")
    if len(text) <= limit:
        return text
    gap = f"\n[... cut from {len(text):,} characters ...]\n"
    half = (limit - len(gap)) // 2
    return f"{text[:half]}{gap}{text[-half:]}" if half > 0 else text[:limit]
