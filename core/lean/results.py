"""What Lean says of a file, and what the judge says of a proof."""

from enum import StrEnum
from typing import Literal

from qedflow.core.frozen import Frozen

STANDARD_AXIOMS = ("propext", "Classical.choice", "Quot.sound")


class LeanMessage(Frozen):
    severity: Literal["error", "warning", "information"]
    line: int
    """From 1."""
    column: int
    """From 0, in characters."""
    text: str
    goals: tuple[str, ...] = ()
    """The goals that the text shows, each with its hypotheses."""

    def __str__(self) -> str:
        return f"line {self.line}, column {self.column}: {self.severity}: {self.text}"


class LeanFeedback(Frozen):
    """Help for whoever writes the file. A file can print what it likes, so this never shows a proof right."""

    compiles: bool
    """Lean ended with no error. A file with ``sorry`` compiles."""
    messages: tuple[LeanMessage, ...] = ()
    fault: str = ""
    """Why Lean did not finish: a limit that the file met, a crash, or that it could not start."""
    ran: bool = True
    """False if Lean could not start, which says nothing about the file."""

    @property
    def errors(self) -> tuple[LeanMessage, ...]:
        return tuple(message for message in self.messages if message.severity == "error")

    @property
    def has_sorry(self) -> bool:
        return any(
            it.severity == "warning" and it.text.startswith("declaration uses") and "sorry" in it.text
            for it in self.messages
        )

    def in_words(self, limit: int = 12_000) -> str:
        """For a model, in at most ``limit`` characters. Errors come first, so a cut spares them."""
        if self.fault:
            summary = self.fault
        elif not self.compiles:
            summary = "The file does not compile."
        else:
            summary = "The file compiles, but uses `sorry`." if self.has_sorry else "The file compiles."
        ordered = sorted(self.messages, key=lambda message: message.severity != "error")
        text = "\n\n".join([summary, *map(str, ordered)])
        cut = "\n[The rest is left out.]"
        return text if len(text) <= limit else (text[: max(limit - len(cut), 0)] + cut)[:limit]


class LeanOutcome(StrEnum):
    VERIFIED = "verified"
    REJECTED = "rejected"
    """The proof is wrong or incomplete, proves something else, or met a limit."""
    BAD_STATEMENT = "bad_statement"
    """No proof could be verified against this statement."""
    NOT_RUN = "not_run"
    """The judge could not run, which says nothing about the proof."""


class LeanAnswer(Frozen):
    """What a proof put where the statement's definition had ``sorry``."""

    name: str
    text: str
    """The checked value as the judge prints it, with those of the proof's own definitions that it uses."""


class LeanVerdict(Frozen):
    outcome: LeanOutcome
    reason: str
    """In words, for a person or a model."""
    axioms: tuple[str, ...] = ()
    """Those that the proof rests on, where the judge got that far."""
    theorems: tuple[str, ...] = ()
    """The full names of what the statement asks to be proved or filled in."""
    faults: dict[str, str] = {}
    """What is wrong with each declaration, by its name, if the proof reached the kernel."""
    answers: tuple[LeanAnswer, ...] = ()
    feedback: LeanFeedback | None = None
    """From compiling the proof, or the statement if that does not compile."""
    version: str = ""
    """Of Lean."""

    @property
    def verified(self) -> bool:
        return self.outcome is LeanOutcome.VERIFIED
