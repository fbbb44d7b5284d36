"""Planning a proof as lemmas, and proving and checking one."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from qedflow.core.config.settings import DecomposeSettings
from qedflow.core.errors import NoUsableReplyError, UnparseableError
from qedflow.core.frozen import sha256
from qedflow.core.gate.checks import Check
from qedflow.core.gate.ledger import identified
from qedflow.core.journal.records import Attempt, StepResult
from qedflow.core.search.plans import Lemma, LemmaOutcome, LemmaProof, LemmaState, Plan
from qedflow.tasks.conversation import converse, fresh_call
from qedflow.tasks.desk import Desk, step
from qedflow.tasks.lean.lemmas import judge_lemma, prove_lemma, sketch
from qedflow.tasks.replies import choice, elements, last_text, read_report
from qedflow.tasks.workspace import Workspace

_BETWEEN = re.compile(r"[,;]|\band\b|(?<=[0-9])\s+(?=[A-Za-z])")


def read_plan(limits: DecomposeSettings, content: str) -> Plan:
    lemmas, depths = [], dict[str, int]()
    for attributes, statement in elements(content, "lemma"):
        name = "".join(attributes.get("name", "").split())[:40]
        uses = list(
            filter(None, ("".join(part.split()) for part in _BETWEEN.split(attributes.get("uses", ""))))
        )
        if not name or name in depths or not statement:
            raise UnparseableError("a lemma has no statement, or no name of its own")
        if unknown := [other for other in uses if other not in depths and other.lower() != "none"]:
            raise UnparseableError(f"{name} uses {unknown[0][:40]}, which is not an earlier lemma")
        depths[name] = 1 + max((depths.get(other, 0) for other in uses), default=0)
        lemmas.append(Lemma(name=name, statement=statement, uses=tuple(uses)))
    if not 0 < len(lemmas) <= limits.max_lemmas or max(depths.values()) > limits.max_depth:
        raise UnparseableError(f"a plan has 1 to {limits.max_lemmas} lemmas, at most {limits.max_depth} deep")
    if len({lemma.id for lemma in lemmas}) < len(lemmas):
        raise UnparseableError("two lemmas have the same statement")
    if not (outline := last_text(content, "outline")):
        raise UnparseableError("the reply has no <outline>")
    return Plan(lemmas=tuple(lemmas), outline=outline)


@step("plan", void_on=NoUsableReplyError, in_lean=sketch)
async def plan(desk: Desk, key: str, before: Plan | None, outcomes: Sequence[LemmaOutcome]) -> Plan:
    if not desk.journal.starting_with(Attempt, f"{key}@"):
        desk.require_time_for_attempt()
    limits = desk.settings.decompose
    notebook = desk.recorder.state.notebook.pages()
    call = fresh_call(desk, key, "plan", before=before, outcomes=outcomes, notebook=notebook, limits=limits)
    return (await converse(desk, call, partial(read_plan, limits)))[0]


@step("prove lemma", void_on=NoUsableReplyError, in_lean=prove_lemma)
async def prove(
    desk: Desk,
    key: str,
    lemma: Lemma,
    premises: Sequence[Lemma],
    earlier: LemmaProof | None,
    critique: Check | None,
    after: StepResult,
) -> LemmaProof:
    def parse(content: str) -> tuple[str, str, str]:
        status, proof = choice(content, "status", ("proved", "false", "stuck")), last_text(content, "proof")
        if status != "stuck" and not proof:
            raise UnparseableError("the reply has no <proof>")
        return status, proof, last_text(content, "approach")[:1000]

    text = desk.journal.text(earlier.text) if earlier and earlier.text else None
    findings = critique.findings if critique else ()
    call = fresh_call(desk, key, "lemma", lemma=lemma, premises=premises, earlier=text, findings=findings)
    workspace = Workspace(earlier.files if earlier else "")
    (status, proof, approach), _ = await converse(desk, call, parse, workspace)
    if status == "stuck":
        return LemmaProof(fault="the worker is stuck", approach=approach, files=workspace.listing)
    await desk.recorder.commit([], [proof])
    return LemmaProof(
        text=sha256(proof), refutes=status == "false", approach=approach, files=workspace.listing
    )


@step("review lemma", in_lean=judge_lemma)
async def review_lemma(
    desk: Desk, key: str, lemma: Lemma, premises: Sequence[Lemma], proof: LemmaProof
) -> Check:
    assert proof.text is not None
    shown: dict[str, Any] = {"manuscript": desk.journal.text(proof.text), "refutes": proof.refutes}
    call = fresh_call(desk, key, "lemma_review", lemma=lemma, premises=premises, **shown)
    try:
        reading, attempt = await converse(desk, call, read_report)
    except NoUsableReplyError as error:
        return Check(sha256=proof.text, role="lemma_review", fault=str(error))
    reading = reading._replace(findings=identified(reading.findings, key, desk.family(attempt.endpoint_name)))
    return Check(sha256=proof.text, role="lemma_review", model=attempt.model, **reading._asdict())


@step("lemma")
async def conclude(
    desk: Desk, key: str, lemma: Lemma, premises: Sequence[Lemma], proof: LemmaProof, checks: Sequence[Check]
) -> LemmaOutcome:
    if checks and all(check.passed for check in checks):
        state = LemmaState.FALSE if proof.refutes else LemmaState.CHECKED
        return LemmaOutcome(
            lemma=lemma,
            state=state,
            proof=proof.text,
            premises=tuple(premises),
            note=proof.approach,
            source=desk.journal.text(proof.text) if desk.problem.in_lean and proof.text else "",
        )
    obstacles = [finding.message for check in checks for finding in check.findings if finding.blocking]
    return LemmaOutcome(lemma=lemma, state=LemmaState.STUCK, note=" ".join(obstacles[:2]) or proof.approach)
