"""What reviewers said about a manuscript, and what the gate made of it."""

from collections.abc import Iterable
from enum import StrEnum
from typing import Final

from qedflow.core.frozen import compact
from qedflow.core.gate.citations import Citation, CitationStatus
from qedflow.core.gate.findings import Finding, Severity
from qedflow.core.gate.outcomes import LeanStatus, ProblemOutcome, Stance
from qedflow.core.journal.records import StepResult
from qedflow.core.wording import plural

LEAN_CHECK: Final = "lean"
ANSWER_CHECK: Final = "lean_answer"
CHECK_NAMES = {
    "scope": "comparison with the question",
    "citations": "citation check",
    "sanity": "search for a counterexample",
    "reprove": "second proof of the hardest step",
    "computation": "check of the computations",
    "planted": "reading of a copy with a planted flaw",
    "exposition": "check of the writing",
    "fidelity": "comparison with the original",
    "lemma_review": "review of a lemma",
    LEAN_CHECK: "kernel check",
    ANSWER_CHECK: "check of the answer",
    "lean_counterexample": "counterexample in Lean",
}
"""What users call the check of each role, where that is not the role itself."""


class Verdict(StrEnum):
    """From best to worst."""

    NO_ERRORS = "no_errors"
    MINOR_GAPS = "minor_gaps"
    COULD_NOT_TELL = "could_not_tell"
    """Never a pass, and no objection either."""
    HAS_ERRORS = "has_errors"
    FUNDAMENTALLY_WRONG = "fundamentally_wrong"

    @property
    def passes(self) -> bool:
        return self in (Verdict.NO_ERRORS, Verdict.MINOR_GAPS)

    @property
    def score(self) -> int:
        """3 for no errors, down to 0."""
        return _SCORES[self]


_SCORES = dict(zip(Verdict, (3, 2, 1, 1, 0), strict=True))

_VERDICTS = {
    Verdict.NO_ERRORS: "found no error",
    Verdict.MINOR_GAPS: "found only minor gaps",
    Verdict.COULD_NOT_TELL: "could not tell",
    Verdict.HAS_ERRORS: "found errors",
    Verdict.FUNDAMENTALLY_WRONG: "found it fundamentally wrong",
}


_CATCHES = {
    True: "found the planted flaw",
    False: "missed the planted flaw",
    None: "objected to something else",
}


def verdict_of(findings: Iterable[Finding]) -> Verdict:
    """The verdict that follows from a list of findings."""
    severities = {finding.severity for finding in findings}
    if Severity.FATAL in severities:
        return Verdict.FUNDAMENTALLY_WRONG
    if Severity.MAJOR in severities:
        return Verdict.HAS_ERRORS
    return Verdict.MINOR_GAPS if severities else Verdict.NO_ERRORS


class Progress(StrEnum):
    ADVANCED = "advanced"
    STALLED = "stalled"
    REGRESSED = "regressed"


_SETBACKS = {
    Progress.STALLED: "it sees no progress",
    Progress.REGRESSED: "it sees a step back",
}


class Lens(StrEnum):
    """How a referee is asked to read."""

    WHOLE = "whole"
    LEMMAS = "lemmas"
    REFUTATION = "refutation"
    """For a counterexample to what the problem says to prove."""
    UNREAD = "unread"
    """For outside results that nobody could confirm."""
    HARDEST = "hardest"
    """For a step that a second prover could not prove."""

    @property
    def special(self) -> "Lens | None":
        """A reading of this kind is needed on top of the ordinary ones."""
        return None if self in (Lens.WHOLE, Lens.LEMMAS) else self


class Check(StepResult):
    """One model's reading of one manuscript."""

    row_kind = "step:check"

    sha256: str
    role: str
    model: str = ""
    family: str = ""
    endpoint: str = ""
    verdict: Verdict | None = None
    """None without an explicit verdict that fits its findings. Such a check is void: it never counts."""
    fault: str = ""
    assessment: str = ""
    findings: tuple[Finding, ...] = ()
    progress: Progress | None = None
    resolves: tuple[str, ...] = ()
    """The earlier findings that it was shown and did not raise again."""
    seat: str = ""
    """The family whose passes a referee's verdict counts toward."""
    lens: Lens = Lens.WHOLE
    refutes: bool = False
    """The scope check saw a refutation of a problem that says "prove" or "construct"."""
    stance: Stance | None = None
    conditions: tuple[str, ...] = ()
    """How the scope check saw the statement read or corrected."""
    assumes: tuple[str, ...] = ()
    """The open assumptions under which a partial result settles the whole problem."""
    subject: str = ""
    """What it tested, where that is not the whole manuscript."""
    citations: tuple[Citation, ...] = ()
    unfinished_scripts: tuple[str, ...] = ()
    """A sentence for each script that failed or could not be run."""
    caught: bool | None = None
    """Whether it found the flaw that was planted in this copy. None if it only objected elsewhere."""

    @property
    def passed(self) -> bool:
        return self.verdict is not None and self.verdict.passes

    @property
    def objects(self) -> bool:
        return any(finding.blocking for finding in self.findings)

    @property
    def left_unproved(self) -> bool:
        """A second prover gave no proof. A counterexample that is dismissed is none either."""
        return self.role == "reprove" and self.verdict is not None and not self.passed

    def in_brief(self) -> "Check":
        """For keeping in memory. Assessments are most of a long run's bulk, and only people read them."""
        brief = self.model_copy(update={"assessment": ""})
        compact(brief, *brief.findings)
        return brief

    def headline(self) -> str:
        if self.verdict is None:
            return f"gave no usable verdict ({self.fault or 'it does not follow from the objections'})"
        if self.role == "planted":
            return _CATCHES[self.caught]
        unchecked = sum(citation.status is CitationStatus.COULD_NOT_CHECK for citation in self.citations)
        parts = [
            _VERDICTS[self.verdict] + (f" ({plural(len(self.findings), 'comment')})" * bool(self.findings))
        ]
        parts += [f"{plural(unchecked, 'citation')} could not be checked"] if unchecked else []
        parts += [_SETBACKS[self.progress]] if self.progress in _SETBACKS and not self.passed else []
        return "; ".join(parts)


class Ruling(StepResult):
    """The gate's decision on one manuscript's exact bytes."""

    row_kind = "step:ruling"

    sha256: str
    accepted: bool
    reason: str
    findings: tuple[Finding, ...] = ()
    """What the worker should repair."""
    partial: bool = False
    """It does not settle the problem outright. A conditional result is partial too."""
    outcome: ProblemOutcome | None = None
    """None in a refusal, and in the first release's rulings."""
    conditions: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()
    """What a check could not tell, in sentences."""
    sources_exist: bool = False
    """Each condition is granted, or is an unread result from a source that nothing shows to be invented."""
    only_granted: bool = False
    """It is conditional only on premises that the user granted, so the worker has nothing to mend."""
    mendable: bool = False
    """Nothing stands against it but repairs that were checked, and are not yet in the text."""
    checked_by: tuple[str, ...] = ()
    """The models whose passes accepted it."""
    own_family_only: bool = False
    unchecked_citations: tuple[str, ...] = ()
    voids: str = ""
    """The key of an admission that does not count as a try, since its checks were all void."""
    closed_under: str = ""
    """The digest of settings under which the problem gets no further try."""
    lean: LeanStatus | None = None

    def headline(self) -> str:
        return self.reason
