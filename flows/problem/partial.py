"""With no full proof near the end: write up what is established, and put that through the gate."""

from qedflow.core.gate.checks import Ruling
from qedflow.core.gate.ledger import Disposition
from qedflow.core.journal.problem_state import ProblemState
from qedflow.core.journal.records import Stop
from qedflow.core.search.drafts import Purpose
from qedflow.flows.gate.gate import is_closed
from qedflow.flows.gate.stages import try_gate
from qedflow.tasks.check.adjudicate import adjudicate
from qedflow.tasks.desk import Desk
from qedflow.tasks.write.draft import compile_draft
from qedflow.tasks.write.solve import write_partial

_SHARE = 0.12
"""Of a problem's time, kept for this: about three of 24 hours, or a dozen long calls in a row."""
_TRIES = 2
_ENDINGS = (Stop.EXHAUSTED, Stop.DEADLINE, Stop.SHARE, Stop.BUDGET)


def time_for_partial(desk: Desk, ends_at: float) -> float:
    """When to start: the last share of the time since work began, or began again after it had ended."""
    began_at = None
    for status in desk.recorder.state.statuses:
        began_at = None if status.stop in _ENDINGS else began_at or status.at
    return ends_at - _SHARE * min(ends_at - (began_at or desk.clock.now()), desk.settings.run.deadline)


async def clear_partial(desk: Desk) -> None:
    """A flaw confirmed in its source withholds an accepted partial result until adjudicated there too."""
    state = desk.recorder.state
    for ruling in [ruling for ruling in state.rulings.values() if ruling.accepted and ruling.partial]:
        for finding in state.ledger.having(ruling.sha256, Disposition.CARRIED):
            if not finding.from_person:  # ``GuidedSearch`` has those heard.
                key = f"{ruling.key}-{finding.id}"
                await adjudicate(desk, key, state.drafts[ruling.sha256], finding, ruling)


def has_material(state: ProblemState) -> bool:
    return (
        not state.in_lean  # A file with sorry is no result.
        and state.accepted is None
        and state.conditional is None
        and bool(state.best_draft or state.notebook.lemmas)
    )


async def submit_partial(desk: Desk) -> None:
    state = desk.recorder.state
    if not desk.settings.gate.partial or not has_material(state):
        return
    # The search may go on meanwhile, so a resumed run must be told which draft was the best.
    endings, best = sum(status.stop in _ENDINGS for status in state.statuses), state.best_draft
    name = await desk.recorder.decide(f"partial{endings}/source", best.sha256 if best else "lemmas")
    source, lineage = state.drafts.get(name), f"partial-{name[:6]}"
    verdict: Ruling | None = None
    for number in range(1, _TRIES + len(state.guidance) + 1):
        branch = f"{lineage}/try{number}"
        written = await write_partial(desk, f"{branch}/write", source, verdict)
        _, draft = await compile_draft(
            desk, branch, written, source.sha256 if source else None, Purpose.PARTIAL
        )
        if draft is None or not draft.shippable:
            return
        verdict = await try_gate(desk, branch, draft, draft)
        overruled = any(it.from_person for it in state.ledger.having(draft.sha256, Disposition.CONFIRMED))
        if (verdict.accepted and not overruled) or is_closed(desk, verdict):
            return
        source = draft
