"""From a worker's reply to a draft: normalise it, compile it, and send compile errors back."""

from collections.abc import Awaitable, Callable

from qedflow.core.chat import Message
from qedflow.core.frozen import sha256
from qedflow.core.gate.findings import Typeset
from qedflow.core.journal.database import message_text
from qedflow.core.search.drafts import Draft, Purpose, Written
from qedflow.tasks.desk import Desk, step
from qedflow.tasks.lean.files import compile_file
from qedflow.tasks.replies import answer_part
from qedflow.tasks.write.solve import Brief, solve
from qedflow.tools.latex.notice import with_notice
from qedflow.tools.latex.omissions import with_same_omissions

PARTIAL = "Partial result: this paper does not solve the whole problem."
Worker = Callable[[Desk, str, Brief], Awaitable[Written]]


@step("compile", in_lean=compile_file)
async def typeset(
    desk: Desk, key: str, written: Written, parent: str | None = None, purpose: Purpose = Purpose.SOLUTION
) -> Draft:
    assert written.reply is not None
    reply = answer_part(desk.journal.message(written.reply).content)
    result = await desk.recorder.waiting_for_space(lambda: _compile(desk, reply, purpose))
    await desk.recorder.commit([], [result.tex])
    return Draft(
        sha256=sha256(result.tex),
        compiles=result.compiles,
        pages=result.pages,
        findings=result.findings,
        complete=written.complete,
        author=written.author,
        family=written.family,
        approach=written.approach,
        purpose=purpose,
        parent=parent,
        files=written.files,
    )


async def _compile(desk: Desk, reply: str, purpose: Purpose) -> Typeset:
    result = await desk.compiler.check(reply)
    if purpose is Purpose.PARTIAL and result.shippable and PARTIAL not in result.tex:
        labelled = await desk.compiler.render(with_notice(result.tex, PARTIAL))  # The label is checked too.
        return with_same_omissions(labelled, result)
    return result


@step("person's draft")
async def given_by_person(desk: Desk, key: str, manuscript: str) -> Written:
    """As a worker would have replied, so that it is normalised and compiled like any other."""
    reply = message_text(Message(role="assistant", content=f"<manuscript>\n{manuscript}\n</manuscript>"))
    await desk.recorder.commit([], [reply])
    return Written(reply=sha256(reply), complete=PARTIAL not in manuscript, author="a person")


async def write_draft(
    desk: Desk, lineage: str, brief: Brief, worker: Worker = solve
) -> tuple[Written, Draft | None]:
    written = await worker(desk, f"{lineage}/solve", brief)
    return await compile_draft(
        desk, lineage, written, brief.draft.sha256 if brief.draft else None, worker=worker
    )


async def compile_draft(
    desk: Desk,
    lineage: str,
    written: Written,
    parent: str | None,
    purpose: Purpose = Purpose.SOLUTION,
    worker: Worker = solve,
) -> tuple[Written, Draft | None]:
    """Compile errors go back to the worker a bounded number of times."""
    if written.reply is None:
        return written, None
    draft = await typeset(desk, f"{lineage}/compile", written, parent, purpose)
    for repair in range(1, desk.settings.rlcr.compile_repairs + 1):
        if draft.shippable:
            break
        written = await worker(desk, f"{lineage}/fix{repair}", Brief(written, draft, mechanical=True))
        if written.reply is None:
            break
        draft = await typeset(desk, f"{lineage}/compile{repair}", written, parent, purpose)
    return written, draft
