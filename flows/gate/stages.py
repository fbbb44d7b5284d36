"""The order of one try at the gate: a first referee, the other checks, the panel, and planted flaws."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from itertools import starmap

from qedflow.core.gate.checks import LEAN_CHECK, Check, Ruling, Verdict
from qedflow.core.gate.ledger import Disposition
from qedflow.core.gate.scope import Claimed
from qedflow.core.gate.scripts import Rerun
from qedflow.core.gate.terms import Occasion
from qedflow.core.journal.records import StepResult
from qedflow.core.search.drafts import Draft
from qedflow.flows.gate.attempt import GateAttempt
from qedflow.flows.gate.panel import Panel
from qedflow.tasks.check.citations import check_citations
from qedflow.tasks.check.computations import check_computations, rerun
from qedflow.tasks.check.reading import replacement, replacing_void, without_fault
from qedflow.tasks.check.review import review_once
from qedflow.tasks.check.ruling import admission, ruling
from qedflow.tasks.check.sanity import reprove, sanity_check, state_claim, tests_of
from qedflow.tasks.check.scope import scope_check, split_problem
from qedflow.tasks.desk import Desk, all_of
from qedflow.tasks.lean.judging import check_answer, judge_draft

Stage = Callable[[], Awaitable[bool]]
"""Says whether the try goes on. Only the ruling accepts."""


async def try_gate(
    desk: Desk, lineage: str, draft: Draft, after: StepResult, occasion: Occasion = Occasion.RUN
) -> Ruling:
    terms = await admission(desk, f"{lineage}/gate/admission", draft, occasion, after)
    if terms.refusal and terms.closed_under not in ("", desk.circumstances):
        return await try_gate(desk, f"{lineage}/again", draft, terms, occasion)  # New settings may let it in.
    attempt, key = GateAttempt(desk, draft, terms), f"{lineage}/gate/ruling"
    if not terms.refusal and desk.journal.find(Ruling, key) is None:
        await _run_checks(attempt)
    return await ruling(desk, key, draft, terms, attempt.results)


async def _run_checks(attempt: GateAttempt) -> None:
    async def in_turn(stages: Iterable[Stage]) -> bool:
        for stage in stages:
            if not await stage() and not attempt.wants_every_flaw:
                return False
        return True

    async def side_by_side() -> bool:
        return all(await all_of(stage() for stage in (panel.read, panel.measure, earlier, *checks)))

    async def measure_if_passed() -> bool:
        return await panel.read() and await repairs() and await panel.measure()

    panel, repairs = Panel(attempt), attempt.repairs_hold
    earlier: Stage = partial(attempt.dismisses, attempt.terms.objections, attempt.terms, mild_too=True)
    checks: list[Stage] = [partial(CHECKS[role], attempt) for role in dict.fromkeys(attempt.terms.checks)]
    unhurried: list[Stage] = [earlier, panel.first_reading, repairs, *checks, measure_if_passed]
    # The planted flaws, or a check that ran beside the panel, may have called for further passes.
    closing: list[Stage] = [panel.read, partial(_raised_meanwhile, attempt), repairs]
    if "computation" in attempt.terms.checks:  # First, since every reader is shown the output.
        ran = await rerun(attempt.desk, f"{attempt.terms.lineage}scripts", attempt.draft, attempt.terms)
        attempt.results.append(ran)
        if ran.unfinished and attempt.terms.occasion is Occasion.RUN:
            await _computation(attempt)
            return
    await in_turn([side_by_side, *closing] if attempt.terms.hurried else [*unhurried, *closing])


async def _review(attempt: GateAttempt) -> bool:
    desk, draft, prefix = attempt.desk, attempt.draft, attempt.terms.lineage
    earlier = desk.recorder.state.checks.get(draft.sha256, ())
    reviews = [check for check in earlier if check.role == "review" and not check.key.startswith(prefix)]
    if judged := next((check for check in reviews if check.verdict or check.objects), None):
        return attempt.note(judged)
    return attempt.note(
        await attempt.verdict_from("review", lambda key, _: review_once(desk, key, draft, None))
    )


def _numbered(name: str, index: int) -> str:
    return f"{name}{index + 1 if index else ''}"


async def _scope(attempt: GateAttempt) -> bool:
    desk, terms, after = attempt.desk, attempt.terms, attempt.last
    asked = await split_problem(desk, "clauses")
    checks = await all_of(
        attempt.verdict_from(
            _numbered("scope", n), lambda key, _: scope_check(desk, key, attempt.draft, asked, after)
        )
        for n in range(terms.checks.count("scope"))
    )
    return await attempt.clears_all(checks) and all(it.verdict is not Verdict.COULD_NOT_TELL for it in checks)


async def _citations(attempt: GateAttempt) -> bool:
    def check(key: str, _: int) -> Awaitable[Check]:
        return check_citations(attempt.desk, key.rpartition("/")[0], attempt.draft, attempt.last)

    return await attempt.clears("citations", check)


async def _computation(attempt: GateAttempt) -> bool:
    desk, draft, terms = attempt.desk, attempt.draft, attempt.terms
    ran = next(result for result in attempt.results if isinstance(result, Rerun))
    check = await attempt.verdict_from(
        "computation", lambda key, _: check_computations(desk, key, draft, terms, ran)
    )
    return await attempt.clears_all([check]) and check.verdict is not Verdict.COULD_NOT_TELL


async def _claimed(attempt: GateAttempt) -> Claimed:
    ask = partial(state_claim, attempt.desk, draft=attempt.draft, after=attempt.last)
    return await without_fault(attempt.desk, f"{attempt.terms.lineage}claim", "claim", Claimed, ask)


async def _sanity(attempt: GateAttempt) -> bool:
    claimed = await _claimed(attempt)

    def test(index: int, lemmas: Sequence[str]) -> Awaitable[Check]:
        return attempt.verdict_from(
            _numbered("sanity", index),
            lambda key, _: sanity_check(attempt.desk, key, attempt.draft, claimed, lemmas),
        )

    return await attempt.clears_all(await all_of(starmap(test, enumerate(tests_of(claimed)))))


async def _reprove(attempt: GateAttempt) -> bool:
    claimed = await _claimed(attempt)
    return await attempt.clears("reprove", lambda key, _: reprove(attempt.desk, key, attempt.draft, claimed))


async def _lean(attempt: GateAttempt) -> bool:
    """The judge, and then readers of any answer that it found. Their objections are not adjudicated."""
    desk, draft = attempt.desk, attempt.draft
    if not attempt.note(judged := await judge_draft(desk, draft)):
        return False

    async def has_verdict(check: Check) -> bool:
        return check.verdict is not None

    async def read(key: str) -> Check:
        return await replacing_void(
            desk, key, lambda n: check_answer(desk, replacement(key, n), draft, judged), has_verdict
        )

    for index in range(attempt.terms.answer_checks if judged.subject else 0):
        if not attempt.note(await read(attempt.terms.lineage + _numbered("answer", index))):
            return False
    return True


CHECKS: dict[str, Callable[[GateAttempt], Awaitable[bool]]] = {
    "review": _review,
    "scope": _scope,
    "citations": _citations,
    "computation": _computation,
    "sanity": _sanity,
    "reprove": _reprove,
    LEAN_CHECK: _lean,
}
"""By role. ``core.gate.terms.required_checks`` says which of them a try needs, and in what order."""


async def _raised_meanwhile(attempt: GateAttempt) -> bool:
    """Hear the flaws that another branch confirmed in an earlier version while this try was under way."""
    late = [] if attempt.having(Disposition.CONFIRMED) else attempt.having(Disposition.CARRIED)
    findings = await attempt.as_first_seen("late", late)
    return await attempt.dismisses(findings, attempt.last, mild_too=True)
