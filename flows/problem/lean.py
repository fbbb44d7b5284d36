"""What comes before the strategy for a Lean problem: the check of its statement, and automation."""

import logging
from collections.abc import Sequence

from qedflow.core.errors import ConfigError, InputError
from qedflow.core.lean.commands import imports_of
from qedflow.core.lean.statements import STATEMENT_KEY
from qedflow.core.ports import Lean
from qedflow.core.problems.problem import Problem
from qedflow.core.wording import plural
from qedflow.flows.gate.gate import gate
from qedflow.tasks.desk import Desk, all_of
from qedflow.tasks.lean.automation import automate
from qedflow.tasks.lean.judging import check_statement
from qedflow.tasks.write.draft import typeset

log = logging.getLogger(__name__)

_BATCH = 8
"""So that a fault that they all share, such as a missing library, is reported at once."""


async def require_statements(lean: Lean, problems: Sequence[Problem]) -> None:
    """Raise unless each compiles."""
    if len(problems) > _BATCH:
        log.warning("Compiling %s before any call.", plural(len(problems), "Lean statement"))
    for start in range(0, len(problems), _BATCH):
        batch = problems[start : start + _BATCH]
        for problem, feedback in zip(batch, await all_of(lean.feedback(p.latex) for p in batch), strict=True):
            if not feedback.ran:
                raise ConfigError(f"Lean could not run: {feedback.fault}")
            if feedback.compiles:
                continue
            cause = feedback.fault or str(feedback.errors[0])[:1000]
            lacks_library = imports_of(problem.latex) and "unknown module" in cause
            advice = "Set lean.project to a built Lake project that has it" if lacks_library else "Correct it"
            raise InputError(
                f"The statement of {problem.id!r} does not compile (qedflow problems --json shows it as it "
                f"was read): {cause}\n{advice}, or leave the problem out with --only."
            )


async def prepare(desk: Desk) -> None:
    if desk.problem.in_lean:
        await check_statement(desk, STATEMENT_KEY)


async def by_automation(desk: Desk) -> str | None:
    """Why it was accepted, if a tactic alone proves it."""
    if not (desk.problem.in_lean and desk.settings.lean.automation):
        return None
    written = await automate(desk, "automation/tactics")
    if written.reply is None:
        return None
    draft = await typeset(desk, "automation/compile", written)
    ruling = await gate(desk, "automation", draft, draft)
    return ruling.reason if ruling.accepted else None
