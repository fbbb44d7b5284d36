"""The gate's decisions. ``ruling`` is the only step that accepts a proof, by ``core.gate.acceptance.rule``.

They are journaled, so new settings never rewrite the past.
"""

from collections.abc import Sequence

from qedflow.core.gate.acceptance import rule
from qedflow.core.gate.checks import Ruling
from qedflow.core.gate.screening import Screening
from qedflow.core.gate.scripts import carried_files
from qedflow.core.gate.terms import GateTerms, Occasion, admit
from qedflow.core.journal.records import StepResult
from qedflow.core.search.drafts import Draft
from qedflow.tasks.desk import Desk, step


@step("admission")
async def admission(desk: Desk, key: str, draft: Draft, occasion: Occasion, after: StepResult) -> GateTerms:
    return terms_now(desk, draft, occasion, await desk.screened())


def terms_now(
    desk: Desk, draft: Draft, occasion: Occasion = Occasion.RUN, screenings: Sequence[Screening] = ()
) -> GateTerms:
    state = desk.recorder.state
    terms = admit(
        draft,
        state.admissions,
        state.ledger,
        desk.settings,
        screenings,
        state.measurements,
        occasion,
        state.tries_before_guidance,
    )
    if not terms.refusal and carried_files(desk.journal.text(draft.sha256)):
        terms = terms.model_copy(update={"checks": ("computation", *terms.checks)})
    closed_under = desk.circumstances if terms.closed_under else ""
    return terms.model_copy(update={"hurried": desk.time_budget.hurried, "closed_under": closed_under})


@step("ruling")
async def ruling(desk: Desk, key: str, draft: Draft, terms: GateTerms, after: Sequence[StepResult]) -> Ruling:
    state = desk.recorder.state
    checks, premises = state.checks.get(draft.sha256, ()), tuple(state.context.ever_granted)
    return rule(draft, terms, checks, state.ledger, state.measurements, premises)
