"""Trying Lean's own tactics, before any model is asked."""

from qedflow.core.lean.automation import AUTOMATION, trial_of, with_tactic
from qedflow.core.search.drafts import Written
from qedflow.tasks.desk import Desk, step
from qedflow.tasks.lean.files import as_written, feedback_on

_MOST_CONFIRMED = 3


async def closing_tactic(desk: Desk, statement: str) -> str | None:
    """One that proves the statement's open theorem, in a file of its own too."""
    if not desk.settings.lean.automation or (trial := trial_of(statement)) is None:
        return None
    for tactic in trial.closing(await feedback_on(desk, trial.source))[:_MOST_CONFIRMED]:
        feedback = await feedback_on(desk, with_tactic(statement, tactic))
        if feedback.compiles and not feedback.has_sorry:
            return tactic
    return None


@step("automation")
async def automate(desk: Desk, key: str) -> Written:
    if (tactic := await closing_tactic(desk, desk.problem.latex)) is None:
        return Written(author=AUTOMATION, fault="no tactic proves it alone")
    written = await as_written(desk, with_tactic(desk.problem.latex, tactic), AUTOMATION)
    return written.model_copy(update={"approach": f"The tactic `{tactic}`."})
