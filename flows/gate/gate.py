"""The gate, as strategies see it: what stands between any candidate and acceptance."""

import logging
from collections.abc import Sequence

from qedflow.core.gate.checks import Ruling
from qedflow.core.gate.findings import Finding
from qedflow.core.gate.ledger import Disposition
from qedflow.core.gate.outcomes import ProblemOutcome
from qedflow.core.gate.prose import keeps_stated_reading
from qedflow.core.gate.terms import GateTerms
from qedflow.core.journal.records import StepResult
from qedflow.core.search.drafts import Draft, Purpose
from qedflow.flows.branches import SET_ASIDE
from qedflow.flows.gate.stages import try_gate
from qedflow.tasks.check.adjudicate import adjudicate, hear_person
from qedflow.tasks.check.editing import exposition_check, fidelity_check
from qedflow.tasks.check.ruling import terms_now
from qedflow.tasks.desk import Desk
from qedflow.tasks.write.draft import compile_draft
from qedflow.tasks.write.solve import polish

log = logging.getLogger(__name__)


async def gate(
    desk: Desk, lineage: str, draft: Draft, after: StepResult, *, as_it_is: bool = False
) -> Ruling:
    """Edit a candidate, and try it. It goes back for checked repairs, and once for unread results."""
    edited = draft if as_it_is or draft.in_lean else await _edited_for_gate(desk, lineage, draft, after)
    first = await try_gate(desk, lineage, edited.model_copy(update={"purpose": draft.purpose}), after)
    rulings = [first]
    for number in range(1, desk.settings.gate.mends + 1):
        last, asked_before = rulings[-1], any(map(_is_conditional, rulings[:-1]))
        if not (last.mendable or (_is_conditional(last) and not asked_before)):
            break
        branch, source = f"{lineage}/mend{number}", desk.recorder.state.drafts[last.sha256]
        if mended := await _edit(desk, branch, source, last.findings, last):
            rulings.append(await try_gate(desk, branch, mended, mended))
        elif last.accepted:
            break
    verdict = await _still_standing(desk, lineage, rulings)
    return verdict.model_copy(update={"closed_under": verdict.closed_under or first.closed_under})


def is_closed(desk: Desk, verdict: Ruling) -> bool:
    """No further candidate can get a try, so searching on is of no use."""
    return verdict.closed_under == desk.circumstances


def _is_conditional(ruling: Ruling) -> bool:
    """On something that the user did not grant."""
    return ruling.outcome is ProblemOutcome.CONDITIONAL and not ruling.only_granted


async def _edited_for_gate(desk: Desk, lineage: str, draft: Draft, after: StepResult) -> Draft:
    """With its writing and its reviewers' comments seen to, so that the referees read it only once."""
    state, settings = desk.recorder.state, desk.settings.gate
    if (submitted := desk.journal.find(GateTerms, f"{lineage}/gate/admission")) is not None:
        return state.drafts[submitted.sha256]
    terms = terms_now(desk, draft)
    if terms.refusal or terms.hurried or not settings.polishes:
        return draft
    try:
        if settings.exposition:
            after = await exposition_check(desk, f"{lineage}/exposition", draft, after)
        faults = state.ledger.having(draft.sha256, Disposition.REPAIR_OFFERED, Disposition.MINOR)
        for number in range(1, settings.polishes + 1 if faults else 0):
            if edited := await _edit(desk, f"{lineage}/polish{number}", draft, faults, after):
                return edited
    except SET_ASIDE as error:
        log.warning("The proof goes to the referees as it is, since it could not be edited: %s", error)
    return draft


async def _edit(
    desk: Desk, branch: str, draft: Draft, faults: Sequence[Finding], after: StepResult
) -> Draft | None:
    """None unless the worker changed it, and kept its mathematics."""
    written = await polish(desk, f"{branch}/write", draft, faults, after)
    _, edited = await compile_draft(desk, branch, written, draft.sha256, Purpose.EDIT)
    if edited is None or not edited.shippable or not edited.complete or edited.sha256 == draft.sha256:
        return None
    if not keeps_stated_reading(desk.journal.text(edited.sha256), desk.journal.text(draft.sha256)):
        return None
    return edited if (await fidelity_check(desk, f"{branch}/fidelity", edited, draft)).passed else None


async def _still_standing(desk: Desk, lineage: str, rulings: Sequence[Ruling]) -> Ruling:
    """The last acceptance, if a flaw in an edit of it is not its own too. Otherwise a refusal."""
    ledger, drafts = desk.recorder.state.ledger, desk.recorder.state.drafts
    passed = next((ruling for ruling in reversed(rulings) if ruling.accepted), None)
    if passed is None:
        return rulings[-1]
    for finding in ledger.having(passed.sha256, Disposition.CARRIED):
        if not finding.from_person:
            key = f"{lineage}/original-{finding.id}"
            await adjudicate(desk, key, drafts[passed.sha256], finding, rulings[-1])
        elif not ledger.having(passed.sha256, Disposition.CONFIRMED):
            await hear_person(desk, passed, finding)
    if ledger.tainted(passed.sha256):
        reason = "Not accepted: its acceptance was revoked when a flaw was confirmed."
    elif _is_conditional(passed) and desk.settings.run.contest and not passed.sources_exist:
        reason = "Not accepted for a contest: it rests on a source that is not known to exist."
    else:
        return passed
    findings = tuple(ledger.to_repair(passed.sha256))
    return passed.model_copy(update={"accepted": False, "reason": reason, "findings": findings})
