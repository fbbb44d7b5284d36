"""Problems as a file gives them, before they are checked, and the faults met on the way."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from qedflow.core.errors import InputError
from qedflow.core.problems.problem import Language

if TYPE_CHECKING:
    from qedflow.core.projects.source import Source

MOST_BYTES = 20 * 1024 * 1024
MOST_PROBLEMS = 1000
MOST_CHARACTERS = 200_000


@dataclass(frozen=True)
class RawProblem:
    """Not a Pydantic model, because its text may still hold what Pydantic refuses."""

    place: str
    id: str | None
    latex: str
    from_json: bool = False
    invalid_escape: str | None = None
    from_record: bool = False
    """Otherwise it is a whole file, which may be a sheet of several problems."""
    origin: "Path | Source | None" = None
    """The file beside which its includes are looked for, or the project that it was read from."""
    language: Language = Language.LATEX


@dataclass
class InputFaults:
    """Stops at the first fault or, when repairing, turns each into a warning."""

    repair: bool
    warnings: list[str] = field(default_factory=list)

    def report(self, fault: str, *, fix: str, repair: str) -> None:
        if not self.repair:
            raise InputError(f"{fault}. {fix}.")
        self.warnings.append(f"{fault}. {repair}.")


def check_count(count: int, where: str) -> None:
    if count > MOST_PROBLEMS:
        raise InputError(f"{where} holds more than the limit of {MOST_PROBLEMS:,} problems. Split it.")


def quote(text: str) -> str:
    """Someone's text, short and inert enough for a message."""
    return repr(text if len(text) <= 60 else text[:57] + "...")
