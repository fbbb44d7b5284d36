"""What takes the place of the disk, TeX and Python when only the search and the gate are measured."""

from collections.abc import Mapping
from dataclasses import dataclass

from qedflow.core.clock import Clock
from qedflow.core.gate.findings import Finding, Severity, Typeset
from qedflow.core.journal.database import Journal
from qedflow.core.output.results import Entry
from qedflow.core.ports import Execution, Job
from qedflow.tools.latex.extract import extract

TOOL_SECONDS = 10.0
_SLIP = r"\simulatedUndefinedMacro"


class MemoryStore:
    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self._entry: Entry | None = None

    def shipped(self, problem_id: str) -> Entry | None:
        return self._entry

    def ship(self, entry: Entry, tex: str, pdf: bytes | None) -> None:
        self._entry = entry

    def describe(self, entry: Entry) -> None:
        self._entry = entry

    def keep_draft(self, tex: str, findings: str) -> str:
        return "nowhere"

    def keep_formalisation(self, files: Mapping[str, str]) -> None:
        pass

    def keep_partial(self, tex: str | None) -> str | None:
        return None


class NoTex:
    """Everything compiles at once to one page, but for the simulated author's own slip."""

    async def check(self, reply: str) -> Typeset:
        return await self.render(extract(reply))

    async def render(self, tex: str) -> Typeset:
        if _SLIP not in tex:
            return Typeset(tex=tex, compiles=True, pages=1)
        message = f"Undefined control sequence {_SLIP}."
        finding = Finding(kind="compile_error", severity=Severity.MAJOR, message=message)
        return Typeset(tex=tex, compiles=False, pages=None, findings=(finding,))


@dataclass(frozen=True)
class NoPython:
    clock: Clock

    async def run(self, code: str, job: Job) -> Execution:
        await self.clock.sleep(TOOL_SECONDS)
        return Execution(output="Simulated output. Nothing was run.")
