"""Splitting a Lean theorem into lemmas. Lean checks that they suffice, and the judge verifies each."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from itertools import count
from typing import TypeVar

from qedflow.core.chat import Message
from qedflow.core.errors import UnparseableError
from qedflow.core.frozen import sha256
from qedflow.core.gate.checks import Check
from qedflow.core.journal.records import Attempt, AttemptStart, StepResult
from qedflow.core.lean.automation import with_tactic
from qedflow.core.lean.commands import commands_of, has_sorry
from qedflow.core.lean.sketches import assembled, block_of, lemma_file, plan_of
from qedflow.core.search.drafts import Written
from qedflow.core.search.plans import Lemma, LemmaOutcome, LemmaProof, Plan, with_premises
from qedflow.serving.client.call import Call
from qedflow.tasks.conversation import converse, fresh_call, make_call
from qedflow.tasks.desk import Desk
from qedflow.tasks.lean.automation import closing_tactic
from qedflow.tasks.lean.files import as_written, feedback_on, findings_in, lean_in, with_imports
from qedflow.tasks.lean.judging import as_check, verdict_on
from qedflow.tasks.replies import last_text, last_word

T = TypeVar("T")


async def _with_repairs(desk: Desk, call: Call, examine: Callable[[str], Awaitable[tuple[T, str]]]) -> T:
    """``examine`` gives what a reply amounts to, and its faults, which go back a bounded number of times."""

    def parse(content: str) -> str:
        if last_word(content, "status") not in ("false", "stuck"):
            lean_in(content)
        return content

    key, role = call.request.task, call.request.role
    for repair in count(1):
        content, attempt = await converse(desk, call, parse)
        result, faults = await examine(content)
        if not faults or repair > desk.settings.rlcr.compile_repairs:
            break
        start = desk.journal.find(AttemptStart, attempt.key)
        assert start is not None and attempt.reply is not None and role in ("plan", "lemma")
        turn = Message(role="user", content=desk.prompt("lean_mend", faults=faults))
        history = [*map(desk.journal.message, (*start.prompt, attempt.reply)), turn]
        if sum(it.estimated_tokens for it in history) > desk.settings.context.history_tokens:
            break
        call = make_call(desk, f"{key}#mend{repair}", "plan" if role == "plan" else "lemma", history)
        call = replace(call, cached_on=attempt.replica)
    return result


async def _errors_in(desk: Desk, source: str) -> str:
    findings = findings_in(source, await feedback_on(desk, source))
    return "\n\n".join(str(finding) for finding in findings if finding.blocking)


async def sketch(desk: Desk, key: str, before: Plan | None, outcomes: Sequence[LemmaOutcome]) -> Plan:
    if not desk.journal.starting_with(Attempt, f"{key}@"):
        desk.require_time_for_attempt()
    limits, statement = desk.settings.decompose, desk.problem.latex
    goal = next(it.name for it in commands_of(statement) if it.is_open)

    async def examine(content: str) -> tuple[Plan, str]:
        try:
            source = with_imports(statement, lean_in(content))
            if goal not in (it.name for it in commands_of(source)):
                raise UnparseableError(f"the sketch does not have the theorem {goal}")
            plan = plan_of(statement, source, limits.max_lemmas, limits.max_depth)
        except UnparseableError as error:
            return Plan(fault=str(error)), str(error)
        errors = await _errors_in(desk, source)
        return Plan(fault="its sketch does not compile") if errors else plan, errors

    notebook = desk.recorder.state.notebook.pages()
    call = fresh_call(desk, key, "plan", before=before, outcomes=outcomes, notebook=notebook, limits=limits)
    return await _with_repairs(desk, call, examine)


def _proved_blocks(desk: Desk, premises: Sequence[Lemma]) -> list[str]:
    outcomes = with_premises(tuple(premises), desk.recorder.state.notebook.lemmas)
    return [desk.journal.text(it.proof) for it in outcomes if it.proof is not None]


async def prove_lemma(
    desk: Desk,
    key: str,
    lemma: Lemma,
    premises: Sequence[Lemma],
    earlier: LemmaProof | None,
    critique: Check | None,
    after: StepResult,
) -> LemmaProof:
    """A lemma that its worker calls false is only stuck, since Lean has not checked that."""
    known = _proved_blocks(desk, premises)
    stated, text = lemma_file(lemma, *known, lemma.statement), earlier.text if earlier else None

    async def kept(block: str, approach: str) -> LemmaProof:
        await desk.recorder.commit([], [block])
        return LemmaProof(text=sha256(block), approach=approach)

    async def examine(content: str) -> tuple[LemmaProof, str]:
        approach = last_text(content, "approach")[:1000]
        if (status := last_word(content, "status")) in ("false", "stuck"):
            said = "the worker is stuck" if status == "stuck" else "the worker takes it to be false"
            return LemmaProof(fault=said, approach=f"{said.capitalize()}. {approach}"), ""
        block = block_of(lemma, lean_in(content), known)
        faults = await _errors_in(desk, lemma_file(lemma, *known, block))
        return await kept(block, approach), faults or "`sorry` is left." * has_sorry(block)

    is_first = not (earlier and earlier.key)
    if is_first and (tactic := await closing_tactic(desk, stated)):
        return await kept(with_tactic(lemma.statement, tactic), f"The tactic `{tactic}`.")
    call = fresh_call(
        desk,
        key,
        "lemma",
        lemma=lemma,
        file=stated,
        earlier=desk.journal.text(text) if text else None,
        findings=critique.findings if critique else (),
    )
    return await _with_repairs(desk, call, examine)


async def judge_lemma(
    desk: Desk, key: str, lemma: Lemma, premises: Sequence[Lemma], proof: LemmaProof
) -> Check:
    assert proof.text is not None
    source = lemma_file(lemma, *_proved_blocks(desk, premises), desk.journal.text(proof.text))
    verdict = await verdict_on(desk, lemma_file(lemma, lemma.statement), source)
    return as_check(key, proof.text, "lemma_review", verdict)


async def assemble(desk: Desk, plan: Plan, outcomes: Sequence[LemmaOutcome]) -> Written:
    written = await as_written(desk, assembled(plan, outcomes, desk.journal.text), "its lemmas' authors")
    names = ", ".join(lemma.name for lemma in plan.lemmas)
    return written.model_copy(update={"approach": f"From the lemmas {names}."})
