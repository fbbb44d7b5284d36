"""What Lean has said of a problem's accepted proof, in the same words for every output."""

from qedflow.core.gate.ledger import Disposition
from qedflow.core.journal.problem_state import ProblemState
from qedflow.core.journal.records import Phase
from qedflow.core.lean.formalising import (
    COUNTEREXAMPLE,
    FormalEntry,
    Formalisation,
    FormalOutcome,
    formal_file,
)


def standing(state: ProblemState) -> list[Formalisation]:
    accepted = state.accepted if state.formalising.results else None
    return state.formalising.standing(accepted.sha256) if accepted else []


def lean_files(state: ProblemState) -> dict[str, str]:
    """By their names in ``FILE_NAMES``. Only what was verified ships."""
    return {
        f"{result.target}-{part}": text
        for result in standing(state)
        if result.outcome is FormalOutcome.VERIFIED
        for part, text in (("statement", result.statement), ("proof", result.proof))
    }


def formal_entries(state: ProblemState, stem: str) -> list[FormalEntry]:
    files = lean_files(state)
    return [
        FormalEntry(
            target=result.target,
            outcome=result.outcome,
            approved=state.formalising.is_approved(result) and result.outcome is FormalOutcome.VERIFIED,
            says=state.formalising.in_words(result),
            statement_sha256=result.statement_sha256 if result.statement else None,
            files=tuple(formal_file(stem, name) for name in files if name.startswith(result.target)),
        )
        for result in standing(state)
    ]


def undecided_counterexample(state: ProblemState) -> list[str]:
    accepted = state.accepted
    undecided = state.ledger.having(accepted.sha256, Disposition.OPEN) if accepted else []
    return [
        f"Lean refuted a model's formal statement of a claim in this proof (finding {finding.id}). Nobody "
        "has decided whether the proof or that statement is at fault."
        for finding in undecided
        if finding.kind == COUNTEREXAMPLE
    ]


def lean_lines(state: ProblemState) -> list[str]:
    """For a person. Empty if nobody has tried to formalise it."""
    formalising = state.formalising
    lines = [formalising.in_words(result) for result in standing(state)]
    if formalising.stopped is not None and state.accepted is not None:
        lines.append(f"Formalising stopped: {formalising.stopped.reason}")
    elif state.asked_to_formalise:
        waits = " It goes on when the run is resumed." * (state.phase is Phase.FINISHED)
        lines.append(f"Formalising was asked for, and is not finished.{waits}")
    return lines
