"""Compiling the judge's own Lean source, in ``checker/``, once for each toolchain."""

import hashlib
import math
import os
import shutil
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

from qedflow.core.output.files import write_atomically
from qedflow.core.output.locks import one_of
from qedflow.core.output.private import is_private, private_places
from qedflow.tools.lean.processes import LeanProcesses, feedback_from

MODULES = ("QedflowFormat", "QedflowStatement", "QedflowCompare", "QedflowAnswers", "QedflowJudge")
"""Each imports the one before."""
_SECONDS = 600


class CheckerError(OSError):
    """The judge cannot be compiled or kept."""


async def built_checker(lean: LeanProcesses, version: str) -> Path:
    """The folder of its modules. It is the user's own, never a run's, which may have come from anyone."""
    source = files("qedflow.tools.lean") / "checker"
    sources = {name: (source / f"{name}.lean").read_bytes() for name in MODULES}
    key = hashlib.sha256(repr((str(lean.installation.prefix), version, sources)).encode()).hexdigest()[:32]
    folder = _private_place() / key
    async with one_of(1, folder, math.inf):
        if all((folder / f"{name}.olean").is_file() for name in MODULES):
            return folder
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        for name, text in sources.items():
            compiled = f"{name}.olean"
            arguments = ["--json", "-o", compiled, f"{name}.lean"]
            ran = await lean.run(
                arguments, {f"{name}.lean": text}, [compiled], modules=folder, seconds=_SECONDS
            )
            if ran.fault or compiled not in ran.files:
                feedback = feedback_from(ran)
                raise CheckerError(
                    f"its module {name} does not compile with this Lean. It is tested with Lean 4.33. "
                    + (feedback.fault or "".join(map(str, feedback.errors[:1]))[:500])
                )
            write_atomically(folder / compiled, ran.files[compiled])
    return folder


def _private_place() -> Path:
    for place in private_places("lean"):
        with suppress(OSError):
            place.mkdir(0o700, parents=True, exist_ok=True)
            if is_private(place) and os.access(place, os.W_OK) and os.pathsep not in str(place):
                return place
    raise CheckerError("there is nowhere private to keep it. Set XDG_STATE_HOME to such a folder")
