"""A worker's Lean file: out of its reply, through the compiler, and into a draft."""

import re

from qedflow.core.chat import Message
from qedflow.core.errors import CannotStartError, ConfigError, UnparseableError
from qedflow.core.frozen import sha256
from qedflow.core.gate.findings import Finding, Severity
from qedflow.core.journal.database import message_text
from qedflow.core.lean.commands import commands_of, has_sorry, joined
from qedflow.core.lean.results import LeanFeedback
from qedflow.core.lean.sketches import proved_helpers
from qedflow.core.ports import Lean
from qedflow.core.problems.problem import Language
from qedflow.core.search.drafts import Draft, Purpose, Written
from qedflow.tasks.desk import Desk
from qedflow.tasks.replies import answer_part, last_text

_FENCED = re.compile(r"^[ \t]*(`{3,})[^\n`]*\n(.*?)^[ \t]*\1", re.MULTILINE | re.DOTALL)
_MOST_ERRORS = 10
_LONGEST_MESSAGE = 3000


def lean_of(desk: Desk) -> Lean:
    if desk.lean is None:
        raise CannotStartError("This is a Lean problem, and Lean cannot run here. qedflow doctor says why.")
    return desk.lean


async def feedback_on(desk: Desk, source: str) -> LeanFeedback:
    """That Lean could not start fails the problem, so that a retry asks again."""
    feedback = await lean_of(desk).feedback(source)
    if not feedback.ran:
        raise ConfigError(f"Lean could not run: {feedback.fault} Correct that, then retry.")
    return feedback


def lean_in(reply: str) -> str:
    """The last block of code that has a theorem. Raises ``UnparseableError``."""
    answer = answer_part(reply)
    answer = last_text(answer, "manuscript") or answer
    blocks = [found[2] for found in _FENCED.finditer(answer)] or [
        re.split(r"<(?:status|approach)>", answer)[0]
    ]
    for block in reversed(blocks):
        if any(command.is_theorem for command in commands_of(block)):
            return joined([block.replace("\r\n", "\n")])
    raise UnparseableError("the reply holds no Lean theorem")


def with_imports(statement: str, source: str) -> str:
    """Models often leave them out, as their tools do not."""
    if any(command.kind == "import" for command in commands_of(source)):
        return source
    imports = [" ".join(it.code.split()) for it in commands_of(statement) if it.kind == "import"]
    return joined([*imports, f"\n{source}"])


def findings_in(source: str, feedback: LeanFeedback) -> tuple[Finding, ...]:
    """Errors block. Each ``sorry`` that is left is noted."""
    lines = source.split("\n")

    def finding(kind: str, severity: Severity, message: str, line: int) -> Finding:
        quote = "".join(lines[line - 1 : line]).strip()[:300]
        return Finding(
            kind=kind, severity=severity, location=f"line {line}", message=message, quote=quote, line=line
        )

    found = [
        finding("compile_error", Severity.MAJOR, error.text[:_LONGEST_MESSAGE], error.line)
        for error in feedback.errors[:_MOST_ERRORS]
    ]
    if feedback.fault:
        found.append(Finding(kind="compile_error", severity=Severity.MAJOR, message=feedback.fault))
    unproved = (it for it in commands_of(source) if it.has_sorry)
    found += (
        finding("sorry", Severity.MINOR, f"{it.name or it.kind} still has `sorry`.", it.line)
        for it in unproved
    )
    return tuple(found)


async def as_written(desk: Desk, source: str, author: str) -> Written:
    """A file that no model wrote, as a worker would have replied."""
    reply = message_text(Message(role="assistant", content=f"````lean\n{source}````"))
    await desk.recorder.commit([], [reply])
    return Written(reply=sha256(reply), complete=True, author=author)


async def compile_file(
    desk: Desk, key: str, written: Written, parent: str | None = None, purpose: Purpose = Purpose.SOLUTION
) -> Draft:
    """It is complete if it has no ``sorry``, whatever its author says."""
    assert written.reply is not None
    reply, statement = desk.journal.message(written.reply).content, desk.problem.latex
    try:
        source = with_imports(statement, lean_in(reply))
        feedback = await feedback_on(desk, source)
    except UnparseableError:  # An agent's file, or a person's, may hold anything.
        source, feedback = reply, LeanFeedback(compiles=False, fault="The file holds no Lean theorem.")
    await desk.recorder.commit([], [source])
    return Draft(
        sha256=sha256(source),
        compiles=feedback.compiles,
        pages=None,
        findings=findings_in(source, feedback),
        complete=not (has_sorry(source) or feedback.has_sorry),
        author=written.author,
        family=written.family,
        approach=written.approach,
        parent=parent,
        files=written.files,
        language=Language.LEAN,
        proved=proved_helpers(statement, source, feedback),
    )
