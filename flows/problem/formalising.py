"""Formalising an accepted proof: state it in Lean, check that statement, then prove or refute it.

Nothing here can harm the answer but a counterexample that the adjudicators confirm.
"""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any

from qedflow.core.config.settings import Settings
from qedflow.core.errors import QedflowError
from qedflow.core.gate.ledger import Adjudication, Disposition
from qedflow.core.gate.scope import Claimed
from qedflow.core.journal.problem_state import ProblemState
from qedflow.core.journal.records import Decision, Status, StepResult, Stop
from qedflow.core.lean.formalising import (
    LINEAGE,
    Formalisation,
    FormalisingStopped,
    FormalOutcome,
    Stated,
    Target,
    Translation,
)
from qedflow.core.search.drafts import Draft
from qedflow.tasks.check.adjudicate import adjudicate
from qedflow.tasks.check.reading import without_fault
from qedflow.tasks.check.sanity import state_claim
from qedflow.tasks.desk import Desk, all_of
from qedflow.tasks.lean.formalise import (
    Refusal,
    Subject,
    compare_statements,
    conclude,
    look_for_vacuity,
    raise_counterexample,
    state_in_lean,
    translate_back,
)
from qedflow.tasks.lean.prove_statement import prove_statement

log = logging.getLogger(__name__)

_COMPILER_ROUNDS = 4
"""Tries at one statement that compiles."""


def is_worth_a_spare_place(state: ProblemState, settings: Settings) -> bool:
    """Unasked, and so only where no token is paid for."""
    lean, accepted = settings.lean, state.accepted
    return (
        (lean.project is not None if lean.formalise is None else lean.formalise)
        and accepted is not None
        and not accepted.in_lean
        and not state.formalising.tries(accepted.sha256)
        and all(settings.endpoints[name].rented for name in settings.endpoints_in_use)
    )


def is_due(desk: Desk) -> bool:
    """Unasked, it waits for a later start of the problem, so that the acceptance is first delivered."""
    state = desk.recorder.state
    return state.asked_to_formalise or (
        is_worth_a_spare_place(state, desk.settings)
        and any(status.stop is Stop.ACCEPTED for status in state.statuses)
    )


async def formalise_while_accepted(desk: Desk, withdrawal: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """``withdrawal`` returns when a person has taken the acceptance away."""
    state = desk.recorder.state
    await desk.recorder.commit([Status(at=desk.clock.now(), limits=desk.settings.limits)])

    async def work() -> None:
        while (accepted := state.accepted) is not None and is_due(desk):
            await formalise(desk, accepted)

    async def stopped(reason: str) -> None:
        await desk.recorder.commit([FormalisingStopped(at=desk.clock.now(), reason=reason)])

    working, withdrawn = asyncio.create_task(work()), asyncio.create_task(withdrawal())
    try:
        await asyncio.wait([working, withdrawn], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            working.result()
    except QedflowError as error:
        log.warning("Formalising %s stopped: %s", desk.problem.id, error)
        await stopped(str(error))
    except Exception as error:
        log.exception("Unexpected error in formalising %s", desk.problem.id)
        await stopped(f"Unexpected {type(error).__name__}: {error}. See state/logs.")
    finally:
        working.cancel()
        withdrawn.cancel()
        await asyncio.gather(working, withdrawn, return_exceptions=True)


async def formalise(desk: Desk, draft: Draft) -> None:
    """The theorem, or else its hardest lemma."""
    state = desk.recorder.state
    lineage = f"{LINEAGE}{draft.sha256[:8]}-{state.formalising.tries(draft.sha256) + 1}"
    library = await _library(desk, f"{lineage}/library")
    request = state.formalising.requests.get(draft.sha256)
    note = await desk.recorder.decide(f"{lineage}/note", request.text if request else "")
    claimed = await without_fault(
        desk,
        f"{lineage}/claim",
        "claim",
        Claimed,
        lambda key: state_claim(desk, key, draft, state.rulings[draft.sha256]),
    )
    originals = {Target.THEOREM: claimed.statement}
    if claimed.hardest not in ("", claimed.statement):
        originals[Target.LEMMA] = claimed.hardest
    for target, original in originals.items():
        subject = Subject(draft, target, original, claimed.places.get(original, ""), library, note)
        result = await _settle(desk, f"{lineage}/{target}", subject, claimed)
        settled = result.outcome in (FormalOutcome.VERIFIED, FormalOutcome.REFUTED)
        result = result.model_copy(update={"ends": settled or target is [*originals][-1]})
        if (await conclude(desk, f"{lineage}/{target}/result", result, state.steps[-1])).ends:
            return


async def _settle(desk: Desk, lineage: str, subject: Subject, after: StepResult) -> Formalisation:
    """A statement that is unfaithful or vacuous, or refuted through its own fault, is written again."""
    refused: list[Refusal] = []

    def result(outcome: FormalOutcome, **more: Any) -> Formalisation:
        about = {"sha256": subject.draft.sha256, "original": subject.original, "note": subject.note}
        return Formalisation(target=subject.target, outcome=outcome, **about, **more)

    for number in range(1, desk.settings.lean.statements + 1):
        key = f"{lineage}/s{number}"
        stated = after = await _statement_that_compiles(desk, key, subject, refused, after)
        if stated.fault or stated.proposition is None:
            return result(FormalOutcome.UNSTATED, detail=stated.fault)
        statement = stated.proposition.statement
        translation = await translate_back(desk, f"{key}/translate", stated)
        if objection := await _objection_to(desk, key, subject, stated, translation):
            refused.append(Refusal(statement, objection))
            continue
        shown = {"statement": statement, "translation": translation.text}
        if proof := await _prove(desk, key, "prove", statement, subject, stated):
            return result(FormalOutcome.VERIFIED, proof=proof, **shown)
        proof = await _prove(desk, key, "refute", stated.proposition.negation, subject, stated)
        if proof is None:
            return result(FormalOutcome.UNPROVED, **shown)
        check = await raise_counterexample(desk, f"{key}/objection", subject, translation, statement, proof)
        heard = await adjudicate(desk, f"{key}/adjudicate", subject.draft, check.findings[0], check)
        if heard.disposition is not Disposition.MISTAKEN:
            return result(FormalOutcome.REFUTED, proof=proof, detail=_in_words(heard), **shown)
        reasons = "\n".join(vote.reason for vote in heard.votes if vote.disposition is heard.disposition)
        refused.append(Refusal(statement, f"Lean verified its negation, and yet the claim stands. {reasons}"))
    return result(FormalOutcome.UNSTATED, detail=refused[-1].reason)


async def _statement_that_compiles(
    desk: Desk, lineage: str, subject: Subject, refused: list[Refusal], after: StepResult
) -> Stated:
    failed: list[Refusal] = []
    for number in range(1, _COMPILER_ROUNDS + 1):
        stated = await state_in_lean(desk, f"{lineage}/state{number}", subject, [*refused, *failed], after)
        if not stated.fault or stated.declined:
            break
        failed += [Refusal(stated.proposition.statement, stated.fault)] if stated.proposition else []
        after = stated
    return stated


async def _objection_to(desk: Desk, key: str, subject: Subject, stated: Stated, said: Translation) -> str:
    """Empty only if every check of the statement passed."""
    assert stated.proposition is not None
    if said.fault:
        return "No reader could put it into words. Write it more plainly."
    compared, examined = await all_of(
        (
            compare_statements(desk, f"{key}/compare", subject, said),
            look_for_vacuity(desk, f"{key}/vacuity", subject, stated),
        )
    )
    if not compared.passed:
        return (
            f"A reader put it into words as: {said.text}\n\nAnother did not find that faithful to the "
            f"claim: {compared.assessment or compared.fault}"
        )
    if not examined.passed:
        return f"A reader could not rule out that it is vacuous: {examined.assessment or examined.fault}"
    contradiction = stated.proposition.contradiction
    if contradiction and (proof := await _prove(desk, key, "false", contradiction, subject, stated)):
        return f"It is vacuous, since Lean derived False from its binders:\n{proof}"
    return ""


async def _prove(
    desk: Desk, lineage: str, goal: str, statement: str, subject: Subject, after: Stated
) -> str | None:
    """The negation and the contradiction are usually false, so they get fewer attempts."""
    most, manuscript = desk.settings.lean.attempts, desk.journal.text(subject.draft.sha256)
    attempts = {"prove": most, "refute": (most + 1) // 2, "false": 1}[goal]
    guide = desk.prompt("formal_guide", goal=goal, original=subject.original, manuscript=manuscript)
    return await prove_statement(desk, f"{lineage}/{goal}", statement, guide, attempts, after)


def _in_words(heard: Adjudication) -> str:
    if heard.disposition is Disposition.CONFIRMED:
        return "The adjudicators confirmed a flaw in the manuscript."
    if heard.dismissed:
        return "The adjudicators found that the result does not depend on that fault."
    return "The adjudicators could not tell whether the manuscript or that statement is at fault."


async def _library(desk: Desk, key: str) -> str:
    if desk.lean is None:
        raise QedflowError("Lean is not available. qedflow doctor says how to install it.")
    if (known := desk.journal.find(Decision, key)) is not None:
        return known.value
    has_project = desk.settings.lean.project is not None
    feedback = await desk.lean.feedback("import Mathlib\n" if has_project else "example : True := trivial\n")
    if not feedback.ran:
        raise QedflowError(f"Lean could not run: {feedback.fault}")
    found = "core" if not has_project else "mathlib" if feedback.compiles else "project"
    return await desk.recorder.decide(key, found)
