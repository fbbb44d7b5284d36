"""Stating an informal result in Lean, and having fresh contexts check that statement."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from qedflow.core.chat import Message
from qedflow.core.config.roles import Role
from qedflow.core.errors import CallFailedError, UnparseableError
from qedflow.core.gate.checks import Check, Verdict
from qedflow.core.gate.findings import Finding, Severity
from qedflow.core.gate.ledger import identified
from qedflow.core.gate.quotations import located
from qedflow.core.journal.records import StepResult
from qedflow.core.lean.formalising import (
    COUNTEREXAMPLE,
    Formalisation,
    Stated,
    StatementReading,
    Target,
    Translation,
)
from qedflow.core.lean.proposition import Proposition
from qedflow.core.search.drafts import Draft
from qedflow.tasks.check.reading import NO_ANSWER
from qedflow.tasks.conversation import converse, make_call
from qedflow.tasks.desk import Desk, step
from qedflow.tasks.replies import answer_part, choice, last_text, objects, word

T = TypeVar("T")

_FENCE = re.compile(r"^\s*```\w*[ \t]*$", re.MULTILINE)
_LONGEST_PROOF_SHOWN = 12_000


class Subject(NamedTuple):
    """What is to be stated in Lean."""

    draft: Draft
    target: Target
    original: str
    quote: str
    """The manuscript's words where it stands."""
    library: str
    """``mathlib``, ``project`` or ``core``."""
    note: str


class Refusal(NamedTuple):
    """An earlier statement, and what was wrong with it."""

    statement: str
    reason: str


@step("Lean statement", void_on=NO_ANSWER)
async def state_in_lean(
    desk: Desk, key: str, subject: Subject, refused: Sequence[Refusal], after: StepResult
) -> Stated:
    def parse(content: str) -> Stated:
        definitions, binders, conclusion = (
            _FENCE.sub("", last_text(content, tag)) for tag in ("definitions", "binders", "conclusion")
        )
        if word(conclusion):
            return Stated(proposition=Proposition.written(definitions, binders, conclusion))
        if reason := last_text(content, "cannot"):
            return Stated(fault=reason, declined=True)
        raise UnparseableError("the reply has no <conclusion>")

    stated = await _ask(desk, key, "formalise", parse, refused=refused, **_shown(desk, subject))
    if stated.proposition is None:
        return stated
    fault = stated.proposition.fault or await _why_it_does_not_compile(desk, stated.proposition)
    return stated.model_copy(update={"fault": fault})


async def _why_it_does_not_compile(desk: Desk, proposition: Proposition) -> str:
    assert desk.lean is not None
    if (trial := await desk.lean.feedback(proposition.trial)).compiles:
        return ""
    alone = await desk.lean.feedback(proposition.statement)
    if not (trial.ran and alone.ran):
        raise CallFailedError(f"Lean could not run: {trial.fault or alone.fault}")
    if not alone.compiles:
        return alone.in_words()
    return (
        "It compiles, but its negation cannot be formed as `Not (∀ binders, conclusion)`. Give every binder "
        f"in brackets with its type, and use `Type` with no universe level. {trial.in_words(2000)}"
    )


@step("translation back", void_on=NO_ANSWER)
async def translate_back(desk: Desk, key: str, stated: Stated) -> Translation:
    """Its context has the Lean statement and nothing else."""

    def parse(content: str) -> Translation:
        if not (text := last_text(content, "statement")):
            raise UnparseableError("the reply has no <statement>")
        return Translation(text=text)

    assert stated.proposition is not None
    return await _ask(desk, key, "back_translate", parse, lean=stated.proposition.statement)


@step("comparison with the original", void_on=NO_ANSWER)
async def compare_statements(
    desk: Desk, key: str, subject: Subject, translation: Translation
) -> StatementReading:
    read = _reader("faithful", "unfaithful")
    return await _ask(desk, key, "faithful", read, translation=translation.text, **_shown(desk, subject))


@step("search for vacuity", void_on=NO_ANSWER)
async def look_for_vacuity(desk: Desk, key: str, subject: Subject, stated: Stated) -> StatementReading:
    assert stated.proposition is not None
    shown = {"lean": stated.proposition.statement, "original": subject.original}
    return await _ask(desk, key, "vacuity", _reader("sound", "vacuous"), **shown)


@step("Lean counterexample")
async def raise_counterexample(
    desk: Desk, key: str, subject: Subject, translation: Translation, statement: str, proof: str
) -> Check:
    """It enters the ledger as an objection like any other, and so changes nothing until it is confirmed."""
    shown = proof if len(proof) <= _LONGEST_PROOF_SHOWN else f"{proof[:_LONGEST_PROOF_SHOWN]}\n[...]"
    message = (
        f"Lean verified the negation of a model's formal statement of this claim: {subject.original}\n\n"
        f"The formal statement:\n{statement}\nIn words: {translation.text}\n\n"
        f"The verified proof of its negation:\n{shown}"
    )
    finding = Finding(kind=COUNTEREXAMPLE, severity=Severity.MAJOR, message=message, quote=subject.quote)
    findings = identified([located(finding, desk.journal.text(subject.draft.sha256))], key, "")
    return Check(
        sha256=subject.draft.sha256,
        role=COUNTEREXAMPLE,
        model="Lean",
        verdict=Verdict.HAS_ERRORS,
        findings=findings,
    )


@step("formalisation")
async def conclude(desk: Desk, key: str, result: Formalisation, after: StepResult) -> Formalisation:
    """The texts are stored by hash too, so that a copy of the run knows the shipped files for its own."""
    await desk.recorder.commit([], [result.statement, result.proof])
    return result


def _shown(desk: Desk, subject: Subject) -> dict[str, object]:
    return {
        "manuscript": desk.journal.text(subject.draft.sha256),
        "original": subject.original,
        "target": subject.target,
        "library": subject.library,
        "note": subject.note,
    }


def _reader(passing: str, failing: str) -> Callable[[str], StatementReading]:
    """Only a pass must be well formed, or asking again would give a bad statement a second chance."""

    def read(content: str) -> StatementReading:
        options = (passing, failing, Verdict.COULD_NOT_TELL.value)
        passed = not objects(content, options[1:]) and choice(content, "verdict", options) == passing
        assessment = last_text(content, "assessment") or answer_part(content).strip()
        return StatementReading(passed=passed, assessment=assessment)

    return read


async def _ask(desk: Desk, key: str, role: Role, parse: Callable[[str], T], **values: object) -> T:
    messages = (
        Message(role="system", content=desk.prompt("formaliser")),
        Message(role="user", content=desk.prompt(role, **values)),
    )
    return (await converse(desk, make_call(desk, key, role, messages), parse))[0]
