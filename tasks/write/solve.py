"""The worker's turns: solve the problem or revise a draft, edit a proof, or write up a partial result."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from qedflow.core.chat import Message
from qedflow.core.errors import ContextOverflowError, NoUsableReplyError, UnparseableError
from qedflow.core.gate.checks import Check, Ruling
from qedflow.core.gate.findings import Finding
from qedflow.core.journal.records import Attempt, AttemptStart, StepResult
from qedflow.core.search.breaker import Action, Breaker
from qedflow.core.search.drafts import Draft, Written
from qedflow.core.search.plans import LemmaOutcome, Plan, with_premises
from qedflow.serving.client.call import Call
from qedflow.tasks.conversation import converse, fresh_call, make_call, tokens_after, with_guidance
from qedflow.tasks.desk import Desk, step
from qedflow.tasks.lean.files import lean_in
from qedflow.tasks.lean.lemmas import assemble
from qedflow.tasks.replies import answer_part, claims_complete, last_text, texts_of, without, word
from qedflow.tasks.workspace import Workspace
from qedflow.tools.latex.extract import has_manuscript

_MOST_LEMMAS = 6


class Brief(NamedTuple):
    """What a worker starts from. With nothing set, that is the problem alone."""

    written: Written | None = None
    """The conversation to continue."""
    draft: Draft | None = None
    judged: Check | Ruling | None = None
    """The latest word on the mathematics."""
    breaker: Breaker | None = None
    mechanical: bool = False
    """Only the typesetting is to be repaired."""
    siblings: tuple[str, ...] | None = None
    """Rewrite the draft by a new route, unlike these."""
    plan: Plan | None = None
    lemmas: tuple[LemmaOutcome, ...] = ()
    """Assemble these, by the plan."""
    notebook: bool = False
    tools: bool = True
    along: str = ""
    """A person's hint, which this attempt is to follow."""

    @property
    def findings(self) -> tuple[Finding, ...]:
        judged = self.judged.findings if self.judged and not self.mechanical else ()
        return (*judged, *(self.draft.findings if self.draft else ()))

    @property
    def files(self) -> str:
        return (self.written and self.written.files) or (self.draft.files if self.draft else "")

    @property
    def replan(self) -> bool:
        return self.breaker is not None and self.breaker.action is Action.REPLAN

    @property
    def stays_open(self) -> bool:
        """Repairing the typesetting of an incomplete draft cannot complete it."""
        return self.mechanical and self.draft is not None and not self.draft.complete


@step("solve", void_on=NoUsableReplyError)
async def solve(desk: Desk, key: str, brief: Brief) -> Written:
    """Continue the conversation while it is short enough; else start afresh from the whole draft."""
    if desk.problem.in_lean and brief.plan and brief.written is None:
        return await assemble(desk, brief.plan, brief.lemmas)
    # A turn that a resume finds under way may be finished already, so only a new one needs the time.
    if not brief.mechanical and not desk.journal.starting_with(Attempt, f"{key}@"):
        desk.require_time_for_attempt()
    written = await _take_turn(desk, key, brief)
    return written.model_copy(update={"complete": False}) if brief.stays_open else written


async def _take_turn(desk: Desk, key: str, brief: Brief) -> Written:
    values: dict[str, Any] = {
        "findings": brief.findings,
        "mechanical": brief.mechanical,
        "replan": brief.replan,
    }
    earlier = brief.written
    fresh_key = f"{key}#fresh"
    if desk.journal.starting_with(AttemptStart, f"{fresh_key}@"):
        key = fresh_key  # An earlier process met the overflow, and may have finished this call.
    elif earlier is not None and earlier.history:
        turn = Message(role="user", content=with_guidance(desk, desk.prompt("revise", **values), brief.along))
        size = earlier.history_tokens + turn.estimated_tokens
        if size <= desk.settings.context.history_tokens:
            call = make_call(desk, key, "solve", [*map(desk.journal.message, earlier.history), turn])
            with suppress(ContextOverflowError):
                call = replace(call, cached_on=earlier.replica, prompt_tokens=size)
                return await _write(desk, call, brief.files)
            key = fresh_key
    call = fresh_call(
        desk,
        key,
        "solve",
        manuscript=desk.journal.text(brief.draft.sha256) if brief.draft else None,
        along=brief.along,
        siblings=brief.siblings,
        outline=brief.plan.outline if brief.plan else "",
        lemmas=_lemma_texts(desk, brief.lemmas),
        notebook=desk.recorder.state.notebook.pages() if brief.notebook else {},
        **values,
    )
    if not brief.tools:
        call = replace(call, request=call.request.model_copy(update={"tools": ()}))
    return await _write(desk, call, brief.files)


@step("polish", void_on=NoUsableReplyError)
async def polish(
    desk: Desk, key: str, draft: Draft, findings: Sequence[Finding], after: StepResult
) -> Written:
    call = fresh_call(desk, key, "polish", draft, findings=findings)
    return await _write(desk, call, draft.files, may_decline=True)


@step("partial result", void_on=NoUsableReplyError)
async def write_partial(desk: Desk, key: str, source: Draft | None, after: StepResult | None) -> Written:
    """Only what is established: from a draft, and from the checked lemmas."""
    state = desk.recorder.state
    latest = tuple(outcome.lemma for outcome in state.notebook.lemmas.values())[-_MOST_LEMMAS:]
    text, findings = (desk.journal.text(source.sha256), state.open_findings(source)) if source else (None, ())
    lemmas = _lemma_texts(desk, with_premises(latest, state.notebook.lemmas))
    call = fresh_call(desk, key, "partial", manuscript=text, findings=findings, lemmas=lemmas)
    written = await _write(desk, call, source.files if source else "", may_decline=True)
    return written.model_copy(update={"complete": False})


def _lemma_texts(desk: Desk, outcomes: Iterable[LemmaOutcome]) -> list[tuple[str, str]]:
    """Each one's statement and proof."""
    return [(it.lemma.statement, desk.journal.text(it.proof)) for it in outcomes if it.proof is not None]


async def _write(desk: Desk, call: Call, files: str, *, may_decline: bool = False) -> Written:
    def declined(content: str) -> bool:
        answer = answer_part(content)
        if may_decline and word(last_text(answer, "status")) == "nothing":
            return True
        if desk.problem.in_lean:
            lean_in(content)
        elif not answer.strip() or not (desk.settings.latex.plain_replies or has_manuscript(answer)):
            raise UnparseableError("the reply holds no manuscript")
        return False

    workspace = Workspace(files)
    nothing, attempt = await converse(desk, call, declined, workspace)
    if nothing:
        return Written(fault="the worker has nothing to offer")
    start = desk.journal.find(AttemptStart, attempt.key)
    assert start is not None and attempt.reply is not None
    reply = desk.journal.message(attempt.reply)
    remarks = without(answer_part(reply.content), "manuscript")
    return Written(
        reply=attempt.reply,
        complete=claims_complete(reply.content),
        author=attempt.model,
        family=desk.family(attempt.endpoint_name),
        approach=last_text(reply.content, "approach")[:1000],
        question=" ".join(texts_of(remarks, "question"))[:1000],
        reading=last_text(remarks, "meanwhile")[:1000],
        history=(*start.prompt, attempt.reply),
        history_tokens=tokens_after(desk, call, attempt, reply),
        replica=attempt.replica,
        files=workspace.listing,
    )
