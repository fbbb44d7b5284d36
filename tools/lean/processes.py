"""Lean's processes: their sandbox, their turns, and what they print."""

import asyncio
import json
import math
import os
import re
import stat
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from qedflow.core.config.settings import LeanSettings
from qedflow.core.lean.results import LeanFeedback, LeanMessage
from qedflow.core.output.locks import one_of
from qedflow.core.output.scratch import scratch_folder
from qedflow.tools.lean.installation import Installation
from qedflow.tools.sandbox.profile import SYSTEM, Profile
from qedflow.tools.sandbox.running import Finished, run

_DISK_MB = 1024
_MOST_MESSAGES = 200


@dataclass(frozen=True)
class Ran:
    finished: Finished
    files: dict[str, bytes]
    """Those of the wanted files that it left."""

    @property
    def fault(self) -> str:
        """Why it did not end well, or nothing."""
        if self.finished.limit_met:
            return str(self.finished.limit_met)
        if not self.finished.exit_code:
            return ""
        said = self.finished.errors.decode(errors="replace").strip().removeprefix("uncaught exception: ")
        return said[:1000] or f"Lean ended with exit code {self.finished.exit_code}."


class LeanProcesses:
    """Each gets a new folder and sandbox. Only bytes pass from one to the next, once the first has ended."""

    def __init__(self, installation: Installation, settings: LeanSettings, shared: Path | None) -> None:
        self.installation = installation
        self._settings = settings
        self._shared = shared
        self._turns = asyncio.Semaphore(settings.processes)

    async def run(
        self,
        arguments: Sequence[str],
        given: Mapping[str, bytes],
        wanted: Sequence[str] = (),
        *,
        modules: Path | None = None,
        seconds: float | None = None,
    ) -> Ran:
        """``modules`` holds compiled modules besides the libraries. Raises ``OSError`` if Lean cannot run."""
        prefix = self.installation.prefix
        libraries = (*([modules] if modules else []), *self.installation.libraries)
        profile = Profile(
            name="Lean",
            read=(*SYSTEM, prefix / "bin", prefix / "lib", *libraries),
            variables={"LEAN_PATH": os.pathsep.join(map(str, libraries))} if libraries else {},
            seconds=seconds or self._settings.timeout,
            memory_mb=self._settings.memory_mb,
            processes=8,
            output_bytes=8 * 2**20,
            disk_mb=_DISK_MB,
        )
        places = self._settings.processes
        turn = one_of(places, self._shared / "lean", math.inf) if self._shared else nullcontext()
        async with self._turns, turn:
            with scratch_folder("lean") as scratch:
                for name, data in given.items():
                    Path(scratch, name).write_bytes(data)
                finished = await run(profile, [self.installation.program, "--threads=4", *arguments], scratch)
                left = {name: _plain_file(Path(scratch, name)) for name in wanted}
        return Ran(finished, {name: data for name, data in left.items() if data is not None})


def _plain_file(path: Path) -> bytes | None:
    """A link would be followed with qedflow's own rights, a pipe never ends, and a sparse file is huge."""
    with suppress(OSError):
        found = path.lstat()
        if stat.S_ISREG(found.st_mode) and found.st_size <= _DISK_MB * 2**20:
            return path.read_bytes()
    return None


def feedback_from(ran: Ran) -> LeanFeedback:
    """From ``lean --json``. The file may have printed other lines, or forged some."""
    messages = []
    for line in ran.finished.output.splitlines():
        with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
            it = json.loads(line)
            text = it["data"].encode(errors="replace").decode().replace("\0", "\ufffd").strip()
            place = {name: it["pos"][name] for name in ("line", "column")}
            messages.append(LeanMessage(severity=it["severity"], text=text, goals=_goals(text), **place))
    has_errors = any(it.severity == "error" for it in messages)
    if len(messages) > _MOST_MESSAGES:
        messages = sorted(messages, key=lambda it: it.severity != "error")[:_MOST_MESSAGES]
    explained = has_errors and ran.finished.exit_code == 1 and not ran.finished.limit_met
    return LeanFeedback(
        compiles=not (has_errors or ran.fault), messages=tuple(messages), fault="" if explained else ran.fault
    )


def _goals(text: str) -> tuple[str, ...]:
    blocks = text.removeprefix("unsolved goals\n").split("\n\n")
    return tuple(block for block in blocks if re.search("^⊢ ", block, re.MULTILINE))
