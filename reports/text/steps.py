"""Steps' keys and names in a reader's words: ``r2/gate/referee3`` is "round 2, referee 3"."""

import re

from qedflow.core.gate.checks import CHECK_NAMES, Ruling
from qedflow.core.journal.records import StepResult
from qedflow.reports.data.results import condition_lines

_WORDS = CHECK_NAMES | {
    "adjudicate": "second opinion on",
    "adjudication": "second opinion",
    "admission": "submission",
    "again": "repeat",
    "mend": "revision",
    "measurement": "test of the referees",
    "plant": "planting flaws",
    "polish": "edit",
    "recall": "recalling what is cited",
    "repairs": "check of the repairs",
    "breaker": "progress",
    "c": "candidate",
    "circuit breaker": "progress",
    "claim": "main result",
    "clauses": "reading the question",
    "compile": "compiling",
    "final": "shortlist",
    "fix": "repair to compile",
    "formal": "formalising",
    "false": "contradiction in the hypotheses",
    "s": "statement",
    "state": "writing it in Lean",
    "translate": "translation back",
    "fresh": "",
    "gate": "",
    "list": "what is cited",
    "oneshot": "single attempt",
    "original": "second opinion on",
    "patch": "repair",
    "r": "round",
    "ruling": "decision",
    "scripts": "running the scripts",
    "solve": "writing",
    "try": "attempt",
}
_PLAIN = ("referee", "review", "plan", "source", "result", "turn")
_NUMBERED = re.compile(r"([a-z_]+)(\d*)(?:-(.+))?")


def step_name(name: str) -> str:
    return _WORDS.get(name.removesuffix(" check"), name)


def key_in_words(key: str) -> str:
    """A part that is not known, such as one from a user's own strategy, stays as it is."""
    return ", ".join(filter(None, map(_part, re.split("[/#]", key))))


def _part(part: str) -> str:
    if (match := _NUMBERED.fullmatch(part)) is None or match[1] not in (*_WORDS, *_PLAIN):
        return part
    return " ".join(filter(None, (_WORDS.get(word, word) for word in match.groups())))


def step_line(step: StepResult) -> str:
    conditions = condition_lines(step.conditions if isinstance(step, Ruling) else ())
    return " ".join((f"{key_in_words(step.key)}: {step.headline()}", *conditions))


def activity_in_words(activity: str) -> str:
    """An activity, as ``status --json`` gives it, starts with a key."""
    return re.sub(r"^[^\s:]+", lambda key: key_in_words(key[0]), activity)
