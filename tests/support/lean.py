"""Lean for tests. Those that need the real one are marked ``@needs_lean``."""

from collections.abc import Callable
from dataclasses import dataclass, field

import pytest

from qedflow.core.lean.results import LeanFeedback, LeanMessage, LeanOutcome, LeanVerdict


def needs_lean(test):
    return pytest.mark.lean(pytest.mark.slow(test))


def feedback_by_words(source: str) -> LeanFeedback:
    """Each line with ``wrong`` is an error, and each with ``sorry`` a warning."""
    messages = []
    for number, line in enumerate(source.splitlines(), 1):
        if "wrong" in line:
            text, goals = "unsolved goals\n⊢ False", ("⊢ False",)
            messages.append(LeanMessage(severity="error", line=number, column=0, text=text, goals=goals))
        elif "sorry" in line:
            text = "declaration uses `sorry`"
            messages.append(LeanMessage(severity="warning", line=number, column=0, text=text))
    return LeanFeedback(compiles="wrong" not in source, messages=tuple(messages))


def verdict_by_words(statement: str, proof: str) -> LeanVerdict:
    """Verifies only a proof that says ``honest``, and neither ``wrong`` nor ``sorry``."""
    feedback = feedback_by_words(proof)
    if "wrong" in statement:
        return LeanVerdict(outcome=LeanOutcome.BAD_STATEMENT, reason="The statement does not compile.")
    if "honest" in proof and not feedback.messages:
        return LeanVerdict(outcome=LeanOutcome.VERIFIED, reason="Verified by a script.", feedback=feedback)
    return LeanVerdict(outcome=LeanOutcome.REJECTED, reason="Rejected by a script.", feedback=feedback)


@dataclass
class ScriptedLean:
    """Implements ``Lean`` with two functions, and keeps what it was asked."""

    on_feedback: Callable[[str], LeanFeedback] = feedback_by_words
    on_judge: Callable[[str, str], LeanVerdict] = verdict_by_words
    compiled: list[str] = field(default_factory=list)
    judged: list[tuple[str, str]] = field(default_factory=list)

    async def feedback(self, source: str) -> LeanFeedback:
        self.compiled.append(source)
        return self.on_feedback(source)

    async def judge(self, statement: str, proof: str) -> LeanVerdict:
        self.judged.append((statement, proof))
        return self.on_judge(statement, proof)
