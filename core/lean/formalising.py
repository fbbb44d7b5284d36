"""Formalising an accepted proof: its journal rows, and what they amount to."""

from dataclasses import dataclass, field
from enum import StrEnum

from qedflow.core.frozen import Frozen, sha256
from qedflow.core.gate.outcomes import LeanStatus
from qedflow.core.journal.records import Record, Status, StepResult
from qedflow.core.lean.proposition import Proposition
from qedflow.core.steering.instructions import Instruction, Verb

LINEAGE = "formal-"
"""How its keys begin."""
COUNTEREXAMPLE = "lean_counterexample"
"""The kind of its objection, and the role of the check that raises it."""


class Target(StrEnum):
    THEOREM = "theorem"
    LEMMA = "lemma"
    """The hardest step, with the earlier results that it uses as hypotheses."""

    @property
    def in_words(self) -> str:
        return "the theorem" if self is Target.THEOREM else "the hardest lemma"


class FormalOutcome(StrEnum):
    VERIFIED = "verified"
    REFUTED = "refuted"
    """The negation was verified, and the adjudicators did not put that down to the Lean statement."""
    UNPROVED = "unproved"
    UNSTATED = "unstated"


class Stated(StepResult):
    row_kind = "step:formal-statement"

    proposition: Proposition | None = None
    fault: str = ""
    declined: bool = False
    """Its author sees no way to state it with the libraries at hand."""

    def headline(self) -> str:
        return f"no Lean statement: {self.fault[:200]}" if self.fault else "a Lean statement that compiles"


class Translation(StepResult):
    row_kind = "step:formal-translation"

    text: str = ""
    fault: str = ""

    def headline(self) -> str:
        return f"no usable reply: {self.fault}" if self.fault else "the Lean statement, in words"


class StatementReading(StepResult):
    """One fresh context's opinion of a Lean statement."""

    row_kind = "step:formal-reading"

    passed: bool = False
    assessment: str = ""
    fault: str = ""

    def headline(self) -> str:
        if self.fault:
            return f"no usable reply: {self.fault}"
        return "found no fault in the Lean statement" if self.passed else "objected to the Lean statement"


class Formalisation(StepResult):
    """What came of one target in one accepted manuscript."""

    row_kind = "step:formalisation"

    sha256: str
    target: Target
    outcome: FormalOutcome
    original: str = ""
    statement: str = ""
    translation: str = ""
    proof: str = ""
    """Of the statement, or if that is refuted of its negation."""
    detail: str = ""
    ends: bool = True
    """No other target is tried after it."""
    note: str = ""
    """A person's note on the statement, as it was when the try began."""

    @property
    def statement_sha256(self) -> str:
        return sha256(self.statement)

    @property
    def approval(self) -> str:
        """What an approval is about: these bytes, as a statement of this target in this manuscript."""
        return f"{self.sha256}/{self.target}/{self.statement_sha256}"

    def headline(self) -> str:
        what = self.target.in_words
        match self.outcome:
            case FormalOutcome.VERIFIED if self.target is Target.THEOREM:
                return "Lean verified a formal statement of the theorem"
            case FormalOutcome.VERIFIED:
                return "Lean verified a formal statement of one lemma, and not the theorem"
            case FormalOutcome.REFUTED:
                return f"Lean verified the negation of a formal statement of {what}"
            case FormalOutcome.UNPROVED:
                return f"{what} was stated in Lean, and neither proved nor refuted there"
        return f"{what} could not be stated in Lean"


class FormalisingStopped(Record):
    """It was cut short, as by the budget, and can go on."""

    row_kind = "formalising-stopped"

    reason: str


class FormalEntry(Frozen):
    """A formalisation, as ``results.json`` lists it."""

    target: Target
    outcome: FormalOutcome
    approved: bool
    says: str
    statement_sha256: str | None = None
    files: tuple[str, ...] = ()


FILE_NAMES = tuple(f"{target}-{part}" for target in Target for part in ("statement", "proof"))


def formal_file(stem: str, name: str) -> str:
    """Its path in the output folder."""
    return f"lean/{stem}.{name}.lean"


@dataclass
class Formalising:
    """Everything belongs to a manuscript's bytes, so it lapses with that manuscript's acceptance."""

    results: list[Formalisation] = field(default_factory=list)
    requests: dict[str, Instruction] = field(default_factory=dict)
    """Those that no finished try has answered, by manuscript."""
    approvals: set[str] = field(default_factory=set)
    stopped: FormalisingStopped | None = None
    """Until work on the problem starts again."""

    def note(self, record: Record) -> None:
        if isinstance(record, Formalisation):
            self.results.append(record)
            request = self.requests.get(record.sha256)
            if record.ends and request is not None and request.text in ("", record.note):
                del self.requests[record.sha256]
        elif isinstance(record, FormalisingStopped):
            self.stopped = record
        elif isinstance(record, Status) and record.stop is None:
            self.stopped = None
        elif isinstance(record, Instruction) and record.verb is Verb.FORMALISE:
            self.requests[record.about] = record
        elif isinstance(record, Instruction) and record.verb is Verb.APPROVE:
            self.approvals.add(record.about)

    def tries(self, manuscript: str) -> int:
        """The finished ones."""
        return sum(it.ends for it in self.results if it.sha256 == manuscript)

    def is_approved(self, result: Formalisation) -> bool:
        return result.approval in self.approvals

    def standing(self, manuscript: str) -> list[Formalisation]:
        """For each target its latest verified result, or else its latest. The theorem comes first."""
        standing = []
        for target in Target:
            own = [it for it in self.results if (it.sha256, it.target) == (manuscript, target)]
            standing += ([it for it in own if it.outcome is FormalOutcome.VERIFIED] or own)[-1:]
        return standing

    def verified(self, manuscript: str) -> list[Formalisation]:
        return [it for it in self.standing(manuscript) if it.outcome is FormalOutcome.VERIFIED]

    def status(self, manuscript: str) -> LeanStatus | None:
        """A lemma gives none."""
        for result in self.verified(manuscript):
            if result.target is Target.THEOREM:
                return LeanStatus.VERIFIED if self.is_approved(result) else LeanStatus.VERIFIED_UNAPPROVED
        return None

    def in_words(self, result: Formalisation) -> str:
        said = result.headline()
        said = f"{said[0].upper()}{said[1:]}."
        if result.outcome is FormalOutcome.VERIFIED:
            who = "a person approved it" if self.is_approved(result) else "no person has approved it"
            return f"{said} A model wrote that statement, and {who}."
        if result.outcome is FormalOutcome.REFUTED:
            return f"{said} {result.detail}"
        return f"{said} That says nothing against the proof."


def is_background(task: str) -> bool:
    """The call may have only slots and budget that nothing else wants. Hearing an objection is not such."""
    return task.startswith(LINEAGE) and "/adjudicate" not in task
