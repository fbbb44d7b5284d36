"""What a worker wrote, before and after it was typeset."""

from enum import StrEnum

from pydantic import Field

from qedflow.core.gate.findings import Finding
from qedflow.core.journal.records import StepResult
from qedflow.core.problems.problem import Language, StoredLanguage
from qedflow.core.wording import plural


class Purpose(StrEnum):
    SOLUTION = "solution"
    EDIT = "edit"
    """The same proof, with its wording or its small gaps mended."""
    POLISH = "polish"
    """An edit after acceptance, in the first release's journals."""
    PARTIAL = "partial"
    """Only what is established, labelled as such."""


class Written(StepResult):
    """A worker's turn."""

    row_kind = "step:written"

    reply: str | None = None
    """The hash of the worker's message; None if no try gave a usable one."""
    fault: str = ""
    complete: bool = False
    """The worker's own claim that nothing is left open."""
    author: str = ""
    family: str = ""
    approach: str = ""
    """The worker's own summary, for other workers. No check sees it."""
    question: str = ""
    """For a person, about an ambiguous statement."""
    reading: str = ""
    """How the worker read the statement meanwhile."""
    history: tuple[str, ...] = ()
    """The hashes of the conversation so far, this reply included."""
    history_tokens: int = 0
    replica: str | None = None
    """Where that conversation is cached."""
    files: str = ""
    """The listing of the worker's files, which its next turn starts with."""

    def headline(self) -> str:
        if self.reply is None:
            if self.author:  # No model was asked.
                return self.fault
            return f"no usable reply: {self.fault}"
        return "wrote a draft" if self.complete else "wrote a draft that leaves part of the problem open"


class Draft(StepResult):
    """A normalised manuscript. Its bytes are in the journal under ``sha256``."""

    row_kind = "step:draft"

    sha256: str
    compiles: bool
    pages: int | None
    findings: tuple[Finding, ...] = ()
    complete: bool = True
    author: str = ""
    family: str = ""
    approach: str = ""
    purpose: Purpose = Purpose.SOLUTION
    parent: str | None = None
    """The hash of the manuscript that it revises, whose findings it inherits."""
    files: str = ""
    """The listing of its author's files, for the worker who revises it. No check gets them."""
    language: StoredLanguage = Language.LATEX
    proved: tuple[str, ...] = Field(default=(), exclude_if=lambda proved: not proved)
    """In Lean, the source of each helper lemma that compiled, whatever became of the rest."""

    @property
    def in_lean(self) -> bool:
        return self.language is Language.LEAN

    @property
    def reviewable(self) -> bool:
        """Lean's errors are mathematics, so a draft that has some is still one to build on."""
        return self.shippable or self.in_lean

    @property
    def shippable(self) -> bool:
        return self.compiles and not any(finding.blocking for finding in self.findings)

    def headline(self) -> str:
        if not self.compiles:
            return "does not compile"
        if self.in_lean:
            return "compiles" if self.complete else "compiles, with sorry left"
        size = plural(self.pages or 0, "page")
        return size if self.shippable else f"{size}, with faults to repair"
