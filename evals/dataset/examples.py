"""Training examples from one journal: proofs with a reward, critiques, and repairs that worked."""

from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

from qedflow.core.chat import Message, Outcome
from qedflow.core.gate.checks import Check, Ruling, Verdict
from qedflow.core.gate.findings import Finding
from qedflow.core.journal.database import Journal
from qedflow.core.journal.problem_state import ProblemState
from qedflow.core.journal.records import AttemptStart, step_of
from qedflow.core.search.drafts import Draft, Purpose, Written
from qedflow.prompts.library import Prompts

_VERIFIERS = ("review", "referee")
_BEST = Verdict.NO_ERRORS.score
PLAIN_TURN: dict[str, object] = {
    "siblings": None,
    "outline": "",
    "lemmas": (),
    "notebook": {},
    "mechanical": False,
    "replan": False,
}
"""What the prompt ``solve`` is given for a turn that owes nothing to the rest of a search."""


class ExampleKind(StrEnum):
    PROOFS = "proofs"
    CRITIQUES = "critiques"
    REPAIRS = "repairs"


class Example(NamedTuple):
    kind: ExampleKind
    proof: str
    """The hash of the manuscript that it writes, or for a critique reads."""
    parent: str | None
    """For a repair, the hash of the flawed one."""
    score: int
    """The proof's, or for a critique its own verdict's."""
    verifications: int
    model: str
    messages: Sequence[Message]
    human_input: bool = False
    """A person's help reached its problem, though its messages may not show that."""
    findings: Sequence[Finding] = ()
    """For a proof, those of its most pessimistic critique."""


class ExampleExtractor:
    def __init__(self, journal: Journal, state: ProblemState, prompts: Prompts, max_pages: int) -> None:
        assert state.opening is not None
        self._journal, self._state, self._prompts = journal, state, prompts
        self._shared = {"problem": state.opening.problem.latex, "max_pages": max_pages}
        self._steps = {step.key: step for step in state.steps}
        self._last_calls = {step_of(a.task): a for a in state.attempts if a.outcome is Outcome.OK}

    def examples(self) -> Iterator[Example]:
        for draft in self._state.solutions:
            score, critiques = lowest_score(self._state, draft), self._critiques(draft)
            if score is None:
                continue
            name, count = draft.sha256, len(critiques)
            talk, found = self._writing(draft, None, ()), critiques[0].findings if critiques else ()
            yield Example(ExampleKind.PROOFS, name, None, score, count, draft.author, talk, findings=found)
            if critiques and (worst := critiques[0]).verdict and (talk := self._conversation(worst.key)):
                yield Example(
                    ExampleKind.CRITIQUES, name, None, worst.verdict.score, count, worst.model, talk
                )
            parent = self._state.drafts.get(draft.parent or "")
            if (
                score == _BEST
                and parent
                and parent is not draft
                and (findings := self._repaired(draft, parent))
            ):
                talk = self._writing(draft, self._journal.text(parent.sha256), findings)
                yield Example(ExampleKind.REPAIRS, name, parent.sha256, score, count, draft.author, talk)

    def _critiques(self, draft: Draft) -> list[Check]:
        """The most pessimistic first: the worst verdict, then the most faults found."""
        checks = self._state.checks.get(draft.sha256, [])
        whole = filter(_is_verification, checks)
        return sorted(whole, key=lambda check: (check.verdict and check.verdict.score, -len(check.findings)))

    def _repaired(self, draft: Draft, parent: Draft) -> Sequence[Finding]:
        """The findings that the worker was shown, or else the most pessimistic ones."""
        written = self._written(draft)
        shown = [self._steps.get(key) for key in written.after] if written else []
        judged = [step for step in shown if isinstance(step, Check | Ruling) and step.sha256 == parent.sha256]
        return next((step.findings for step in (*judged, *self._critiques(parent)) if step.findings), ())

    def _written(self, draft: Draft) -> Written | None:
        return next((step for key in draft.after if isinstance(step := self._steps.get(key), Written)), None)

    def _writing(self, draft: Draft, flawed: str | None, findings: Sequence[Finding]) -> list[Message]:
        """One turn that stands alone, whatever conversation the manuscript came from."""
        task = self._prompts.render(
            "solve", **self._shared, **PLAIN_TURN, manuscript=flawed, findings=findings
        )
        prompt = [
            Message(role="system", content=self._prompts.render("worker", **self._shared)),
            Message(role="user", content=task),
        ]
        written = self._written(draft)
        real = self._conversation(written.key) if written else []
        content = (
            f"<manuscript>\n{self._journal.text(draft.sha256).strip()}\n</manuscript>\n"
            f"<status>{'complete' if draft.complete else 'partial'}</status>\n"
            f"<approach>{draft.approach}</approach>"
        )
        # Reasoning from any other prompt would speak of things that this one does not show.
        reasoning = real[-1].reasoning if real[:-1] == prompt else ""
        return [*prompt, Message(role="assistant", content=content, reasoning=reasoning)]

    def _conversation(self, step: str) -> list[Message]:
        attempt = self._last_calls.get(step)
        start = self._journal.find(AttemptStart, attempt.key) if attempt else None
        if attempt is None or start is None or attempt.reply is None:
            return []
        return [self._journal.message(name) for name in (*start.prompt, attempt.reply)]


def _is_verification(check: Check) -> bool:
    return check.role in _VERIFIERS and check.verdict not in (None, Verdict.COULD_NOT_TELL)


def lowest_score(state: ProblemState, draft: Draft) -> int | None:
    """From 0 to 3. None if nobody could say, or it is no attempt at the whole problem."""
    checks = state.checks.get(draft.sha256, [])
    scores = [check.verdict.score for check in checks if check.verdict and _is_verification(check)]
    if not scores or draft.purpose is not Purpose.SOLUTION:
        return None
    objected = any(check.objects for check in checks) or state.ledger.tainted(draft.sha256)
    score = min(*scores, Verdict.HAS_ERRORS.score if objected or not draft.complete else _BEST)
    return None if score > Verdict.HAS_ERRORS.score and _left_in_doubt(state, draft) else score


def _left_in_doubt(state: ProblemState, draft: Draft) -> bool:
    """A check could not tell, here or in the edit that went to the gate, and no acceptance settled that."""
    edits = (it for it in state.drafts.values() if (it.purpose, it.parent) == (Purpose.EDIT, draft.sha256))
    for name in (draft.sha256, *(edit.sha256 for edit in edits)):
        ruling = state.rulings.get(name)
        settled = ruling is not None and ruling.accepted and not ruling.partial
        if not settled and any(it.verdict is Verdict.COULD_NOT_TELL for it in state.checks.get(name, ())):
            return True
    return False
