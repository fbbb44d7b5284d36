"""``results.json``, and the export policy that decides what it lists."""

from collections import Counter
from collections.abc import Iterator
from enum import StrEnum

from pydantic import model_validator

from qedflow.core.config.sections import ExportPolicy, RunSettings
from qedflow.core.frozen import Frozen
from qedflow.core.gate.findings import REJECTION
from qedflow.core.gate.ledger import Disposition, Ledger
from qedflow.core.gate.outcomes import LeanStatus, ProblemOutcome
from qedflow.core.journal.problem_state import ProblemState
from qedflow.core.journal.records import Phase, Stop
from qedflow.core.lean.formalising import FormalEntry
from qedflow.core.problems.problem import Language
from qedflow.core.search.drafts import Draft
from qedflow.core.steering.instructions import Verb
from qedflow.core.wording import listed, plural

_HELP = {Verb.HINT: "hint", Verb.REJECT: "rejection", Verb.ANSWER: "answer"}


class Answer(StrEnum):
    ACCEPTED = "accepted"
    PARTIAL = "partial"
    DRAFT = "draft"
    BLANK = "blank"


class Entry(Frozen):
    id: str
    file: str
    state: Phase
    answer: Answer
    reason: str
    sha256: str
    pages: int | None
    outcome: ProblemOutcome = ProblemOutcome.NONE
    conditions: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()
    scripts: tuple[str, ...] = ()
    """The answer's scripts and their data, as files beside it."""
    best_draft: str | None = None
    partial_result: str | None = None
    """A checked partial result that does not ship."""
    checked_by: tuple[str, ...] = ()
    own_family_only: bool | None = None
    unchecked_citations: tuple[str, ...] = ()
    human_input: bool = False
    lean: LeanStatus | None = None
    formalisations: tuple[FormalEntry, ...] = ()
    simulated: bool = False

    @property
    def language(self) -> Language:
        return Language.LEAN if self.file.endswith(Language.LEAN.suffix) else Language.LATEX

    @model_validator(mode="before")
    @classmethod
    def _outcome_from_answer(cls, values: object) -> object:
        """The first release wrote none."""
        usual = {"accepted": ProblemOutcome.PROVED, "partial": ProblemOutcome.PARTIAL}
        if isinstance(values, dict):
            return {"outcome": usual.get(str(values.get("answer")), ProblemOutcome.NONE), **values}
        return values


class Results(Frozen):
    format: int = 1
    simulated: bool = False
    problems: tuple[Entry, ...] = ()

    def entry(self, problem_id: str) -> Entry | None:
        return next((entry for entry in self.problems if entry.id == problem_id), None)


def shipping_order(state: ProblemState, run: RunSettings) -> Iterator[tuple[Answer, Draft]]:
    """What may ship, best first. When nothing does, the blank ships."""
    if state.accepted is not None:
        yield Answer.ACCEPTED, state.accepted
    if state.partial is not None:
        # A contest's referees can look up what we could not, so long as the source is real.
        fit_for_contest = run.contest and state.rulings[state.partial.sha256].sources_exist
        if run.export is not ExportPolicy.ACCEPTED or fit_for_contest:
            yield Answer.PARTIAL, state.partial
    if run.export is ExportPolicy.DRAFT and not state.replaced:
        for draft in reversed(state.solutions):
            rejected = any(it.from_person for it in state.ledger.flaws_in(draft.sha256))
            # Lean has said for certain that such a file is no proof.
            no_proof = draft.in_lean and (not draft.complete or state.ledger.to_repair(draft.sha256))
            if draft.shippable and not rejected and not no_proof:
                yield Answer.DRAFT, draft


def _why_withdrawn(ledger: Ledger, name: str) -> str:
    gravest = ledger.having(name, Disposition.CONFIRMED, Disposition.CARRIED)[0]
    if not gravest.from_person:
        return "that was revoked when a flaw was confirmed in it"
    if gravest not in ledger.having(name, Disposition.CONFIRMED):
        return "it is withheld until it is cleared of what a person said"
    return (
        "a person rejected it"
        if gravest.kind == REJECTION
        else "it reads the statement otherwise than its author"
    )


def explain(state: ProblemState, answer: Answer) -> str:
    """Why this answer shipped, or why none did."""
    given = Counter(_HELP[told.verb] for told in state.instructions if told.verb.is_help)
    helped = f" A person contributed {listed(plural(n, word) for word, n in given.items())}." if given else ""
    return _explain(state, answer) + helped


def _explain(state: ProblemState, answer: Answer) -> str:
    status = state.status
    if state.accepted is not None and answer is Answer.ACCEPTED:
        return state.rulings[state.accepted.sha256].reason
    why = status.reason if status and status.reason else "Working." if status else "Not started."
    if state.replaced:
        return "The statement was replaced, so no earlier result answers it."
    if state.reopened or (status and status.stop is Stop.ACCEPTED):
        why = "Paused." if state.paused else "It has more to do."
    if state.partial is not None and answer is Answer.PARTIAL:
        reason = state.rulings[state.partial.sha256].reason
        return reason if reason in why else f"{why} {reason}"
    withdrawn = (
        name for name, it in reversed(state.rulings.items()) if it.accepted and state.ledger.tainted(name)
    )
    if name := next(withdrawn, None):
        why += f" A proof was accepted, but {_why_withdrawn(state.ledger, name)}."
    if state.partial is not None:
        how = "qedflow export DIR --policy partial makes it the answer"
        return f"{why} A checked {state.outcome_of(state.partial)} result is in the folder drafts; {how}."
    if answer is Answer.DRAFT:
        return f"{why} The answer is the latest draft that compiles. It is not accepted, and says so."
    untold = state.drafts and status and name is None
    return f"{why} No draft has been accepted, so the answer is blank." if untold else why
