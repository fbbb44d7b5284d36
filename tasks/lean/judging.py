"""The checks of a Lean problem: its statement, the judge's verdict on a draft, and a filled-in answer."""

from collections.abc import Sequence

from qedflow.core.errors import CannotStartError, ConfigError
from qedflow.core.gate.checks import ANSWER_CHECK, LEAN_CHECK, Check, Progress, Ruling, Verdict
from qedflow.core.gate.findings import Finding, Severity
from qedflow.core.gate.ledger import identified
from qedflow.core.journal.records import StepResult
from qedflow.core.lean.results import LeanOutcome, LeanVerdict
from qedflow.core.lean.statements import StatementCheck
from qedflow.core.search.drafts import Draft
from qedflow.core.search.population import Preference
from qedflow.core.wording import plural
from qedflow.tasks.check.reading import judge
from qedflow.tasks.desk import Desk, step
from qedflow.tasks.lean.files import lean_of
from qedflow.tasks.replies import Reading, read_judgement

_NO_PROOF = "no proof"
"""The judge reads the statement first, and is then done with this at once."""
_ON_ANSWER = {"explicit": Verdict.NO_ERRORS, "restates": Verdict.HAS_ERRORS}


async def verdict_on(desk: Desk, statement: str, proof: str) -> LeanVerdict:
    """That the judge could not run fails the problem, and is never held against a proof."""
    verdict = await lean_of(desk).judge(statement, proof)
    if verdict.outcome is LeanOutcome.NOT_RUN:
        raise ConfigError(f"Lean's judge could not run: {verdict.reason} Correct that, then retry.")
    return verdict


def as_check(key: str, name: str, role: str, verdict: LeanVerdict) -> Check:
    """``name`` is the hash of what was judged."""
    objection = Finding(kind=LEAN_CHECK, severity=Severity.MAJOR, message=verdict.reason)
    return Check(
        sha256=name,
        role=role,
        model=f"Lean {verdict.version}".strip(),
        verdict=Verdict.NO_ERRORS if verdict.verified else Verdict.HAS_ERRORS,
        assessment=verdict.reason,
        findings=() if verdict.verified else identified([objection], key, ""),
        subject="\n".join(f"{answer.name} := {answer.text}" for answer in verdict.answers),
    )


@step("statement")
async def check_statement(desk: Desk, key: str) -> StatementCheck:
    verdict = await verdict_on(desk, desk.problem.latex, _NO_PROOF)
    if verdict.outcome is LeanOutcome.BAD_STATEMENT:
        raise CannotStartError(f"{verdict.reason} Correct it (qedflow steer replace), or lean.project.")
    return StatementCheck(version=verdict.version)


@step("lean")
async def _judge_once(desk: Desk, key: str, draft: Draft) -> Check:
    verdict = await verdict_on(desk, desk.problem.latex, desk.journal.text(draft.sha256))
    return as_check(key, draft.sha256, LEAN_CHECK, verdict)


async def judge_draft(desk: Desk, draft: Draft) -> Check:
    """The same bytes get the same verdict, so the reviewer and the gate share one."""
    return await _judge_once(desk, f"lean-{draft.sha256[:16]}", draft)


async def review_file(desk: Desk, key: str, draft: Draft, previous: Check | Ruling | None) -> Check:
    """In a reviewer's place. A round advances if it leaves less open, or proves another helper lemma."""
    parent = desk.recorder.state.drafts.get(draft.parent or "")
    advanced = parent is None or _faults(draft) < _faults(parent) or len(draft.proved) > len(parent.proved)
    progress = Progress.ADVANCED if advanced else Progress.STALLED
    if draft.shippable and draft.complete:
        judged = await judge_draft(desk, draft)
        return judged.model_copy(update={"role": "review", "progress": progress, "subject": ""})
    errors = sum(finding.blocking for finding in draft.findings)
    said = f"Lean reports {plural(errors, 'error')}." if errors else "The file compiles, but `sorry` is left."
    findings = identified([Finding(kind=LEAN_CHECK, severity=Severity.MAJOR, message=said)], key, "")
    return Check(
        sha256=draft.sha256,
        role="review",
        model="Lean",
        verdict=Verdict.HAS_ERRORS,
        findings=findings,
        progress=progress,
    )


def _faults(draft: Draft) -> tuple[int, int]:
    return sum(finding.blocking for finding in draft.findings), len(draft.findings)


async def prefer_neither(desk: Desk, key: str, first: Draft, second: Draft) -> Preference:
    """Lean has verified both finalists."""
    return Preference()


@step("answer check")
async def check_answer(desk: Desk, key: str, draft: Draft, judged: Check) -> Check:
    """A fresh context sees the statement and the answer, and no proof.

    An answer that was refused stays refused, or each new proof of it would be another throw of the dice.
    """
    if refusal := _refusal_of(judged.subject, desk.recorder.state.steps):
        return refusal.model_copy(update={"sha256": draft.sha256})

    def read(content: str) -> Reading:
        reading = read_judgement(content, ANSWER_CHECK, _ON_ANSWER)
        if reading.verdict is Verdict.COULD_NOT_TELL or any(it.blocking for it in reading.findings):
            why = " ".join(it.message for it in reading.findings) or reading.assessment
            message = f"The answer was not found to be explicit. Give the value itself. {why}"
            objection = Finding(kind=ANSWER_CHECK, severity=Severity.MAJOR, message=message)
            return Reading(Verdict.HAS_ERRORS, reading.assessment, (objection,))
        return reading._replace(findings=())

    check = await judge(desk, key, ANSWER_CHECK, draft, read, answer=judged.subject)
    return check.model_copy(update={"subject": judged.subject})


def _refusal_of(answer: str, steps: Sequence[StepResult]) -> Check | None:
    checks = (it for it in steps if isinstance(it, Check) and it.role == ANSWER_CHECK)
    return next((check for check in checks if check.subject == answer and check.objects), None)
