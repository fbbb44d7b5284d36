"""The scripts that a manuscript carries, and what running them again gave.

A script is a ``filecontents`` block, so it is among the bytes that are checked and shipped.
"""

import re
from collections.abc import Mapping
from enum import StrEnum
from pathlib import PurePosixPath

from qedflow.core.frozen import Frozen, sha256
from qedflow.core.journal.records import StepResult
from qedflow.core.projects.syntax import SCRIPT_SYSTEMS
from qedflow.core.wording import listed, plural

FAILED_SCRIPT = "failed_script"
"""The kind of objection that a run confirmed, so that no adjudicator can dismiss it."""
LEFT_OUT = "qedflow left this file out: it is too large, or is not plain text."
"""What stands in a manuscript for such a file of a paper."""
MOST_SCRIPTS = 20

_BLOCK = re.compile(
    r"^(?P<before>[^%\n]{0,500}?)\\begin\s{0,9}\{(?P<environment>filecontents\*?)\}\s{0,9}(?:\[[^\]\n]{0,99}\])?"
    r"\s{0,9}\{(?P<name>[^{}\n]{1,200})\}[^\n]*\n(?P<body>.*?)(?:\\end\{(?P=environment)\}|\Z)",
    re.DOTALL | re.MULTILINE,
)
_PLAIN_PATH = re.compile(r"(?:\w[\w.+-]{0,59}/){0,5}\w[\w.+-]{0,99}", re.ASCII)


class Ending(StrEnum):
    FINISHED = "finished"
    FAILED = "failed"
    NOT_RUN = "not_run"
    """Its system or a library is missing, or it met a limit. That says nothing of the mathematics."""


class ScriptRun(Frozen):
    name: str
    ending: Ending
    output: str = ""
    fault: str = ""

    def __str__(self) -> str:
        words = {Ending.FINISHED: "ran to its end", Ending.FAILED: "failed", Ending.NOT_RUN: "is not checked"}
        return f"The script {self.name} {words[self.ending]}. {self.fault}".strip()


class Rerun(StepResult):
    """The gate's own run of each script of a manuscript."""

    row_kind = "step:rerun"

    files: str
    """The digest of the scripts and their data, which other versions of the manuscript may share."""
    runs: tuple[ScriptRun, ...]

    @property
    def unfinished(self) -> list[ScriptRun]:
        return [run for run in self.runs if run.ending is not Ending.FINISHED]

    def headline(self) -> str:
        if self.unfinished:
            return " ".join(map(str, self.unfinished))
        return f"ran {plural(len(self.runs), 'script')} again: {listed(run.name for run in self.runs)}"


def system_of(name: str) -> str | None:
    """The system that runs a file of this name, or None if it is no script."""
    return SCRIPT_SYSTEMS.get(PurePosixPath(name).suffix.lower())


def is_plain(name: str) -> bool:
    """It stays inside a folder, and is fit for any file system."""
    return _PLAIN_PATH.fullmatch(name) is not None


def carried_files(tex: str) -> dict[str, str]:
    """By name, a manuscript's scripts and the other files of it that they name."""
    blocks: dict[str, str] = {}
    for found in _BLOCK.finditer(tex) if "filecontents" in tex else ():
        name = found["name"].strip().removeprefix("./")
        # Two scripts of one name must both be run, since a reader sees both.
        while name in blocks and system_of(name):
            name = str(PurePosixPath(name).with_stem(f"{PurePosixPath(name).stem}+"))
        blocks[name] = found["body"].rstrip() + "\n"
    code = "".join(body for name, body in blocks.items() if system_of(name))
    return {name: body for name, body in blocks.items() if system_of(name) or mentions(code, name)}


def shipped_files(tex: str) -> dict[str, str]:
    files = {name: body for name, body in carried_files(tex).items() if is_plain(name)}
    return {name: body for name, body in files.items() if not any(it.startswith(f"{name}/") for it in files)}


def digest(files: Mapping[str, str]) -> str:
    return sha256(repr(sorted(files.items())))


def mentions(text: str, name: str) -> bool:
    """The text has the file's name, perhaps without its folder or with TeX's underscores."""
    base = re.escape(name.rpartition("/")[2])
    return bool(base) and re.search(rf"(?<![\w.-]){base}(?!\w)", text.replace(r"\_", "_")) is not None


def is_named(tex: str, name: str) -> bool:
    """The manuscript's own text speaks of that script."""
    return mentions(_BLOCK.sub(r"\g<before>", tex), name)
