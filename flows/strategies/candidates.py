"""A candidate's way: written, scored, chosen among the finalists, vetted, and sent to the gate."""

from array import array
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from qedflow.core.errors import BudgetSpentError
from qedflow.core.frozen import Frozen
from qedflow.core.gate.checks import Check, Ruling
from qedflow.core.journal.records import Decision
from qedflow.core.scheduling.estimates import fills_slots
from qedflow.core.search.drafts import Draft
from qedflow.core.search.population import Candidate, Preference
from qedflow.core.search.similarity import sketch
from qedflow.flows.gate.gate import gate
from qedflow.tasks.check.adjudicate import adjudicate
from qedflow.tasks.check.compare import compare, selection
from qedflow.tasks.check.review import review
from qedflow.tasks.desk import Desk, all_of
from qedflow.tasks.write.draft import write_draft
from qedflow.tasks.write.solve import Brief

T = TypeVar("T")

_MOST_VETTING = 8


class GateResult(NamedTuple):
    candidate: str
    verdict: Check | Ruling


class _FirstWriter(Frozen):
    """The candidate that first wrote a text. The text's reviews are under its name, whoever asks for them."""

    name: str
    repairs: str = ""
    """The key of the check or ruling whose findings it was asked to repair."""


async def write_and_score(
    desk: Desk, name: str, brief: Brief, reviews: Callable[[], int]
) -> Candidate | None:
    """``reviews`` says how many a candidate needs by now. A text that is written twice is reviewed once."""
    _, draft = await write_draft(desk, name, brief)
    if draft is None or not draft.reviewable:
        return None
    earlier, key = brief.judged if brief.siblings is None else None, f"written/{draft.sha256}"
    first = _FirstWriter(name=name, repairs=earlier.key if earlier else "")
    if desk.journal.find(Decision, f"{name}/hurried") is None:  # Else it has begun reviews of its own.
        first = _FirstWriter.model_validate_json(await desk.recorder.decide(key, first.model_dump_json()))
    if first.name != name:
        earlier = desk.journal.find(Check, first.repairs) or desk.journal.find(Ruling, first.repairs)
    async with desk.key_locks[key]:
        checks = await _score(desk, first.name, draft, earlier, reviews)
    kept = tuple(check.in_brief() for check in checks)
    # Every candidate stays in memory, and a set would take twenty times the room.
    hashes = array("I", sketch(desk.journal.text(draft.sha256)))
    return Candidate(name, draft, kept, hashes, is_copy=first.name != name)


async def _score(
    desk: Desk, name: str, draft: Draft, earlier: Check | Ruling | None, reviews: Callable[[], int]
) -> list[Check]:
    """One review goes first. If it objects, the minimum is known to fail, and the rest are saved."""

    async def ask(first: int, last: int) -> list[Check]:
        return await all_of(
            review(desk, f"{name}/review{n}", draft, earlier if n == 1 else None)
            for n in range(first, last + 1)
        )

    most = desk.settings.population.verifications
    if await _is_hurried(desk, name) and draft.complete:
        return await ask(1, most)  # There may be time for only one try at the gate.
    checks = await ask(1, 1)
    if not draft.complete or checks[0].objects:
        return checks
    wanted = await desk.recorder.decide(f"{name}/reviews", str(reviews() if checks[0].passed else most))
    return checks + await ask(2, int(wanted))


async def select_and_gate(
    desk: Desk, key: str, finalists: Sequence[Candidate], tries: int, reviews: int
) -> GateResult:
    """``tries`` is how many the search has had at the gate, and ``reviews`` what a candidate needs by now."""
    hurried = await _is_hurried(desk, key)
    knock_out = partial(_tournament, desk, key, finalists[:1] if hurried else finalists)
    chosen, comparisons = await _if_affordable(desk, f"{key}/tournament", knock_out) or (finalists[0], [])
    picked = await selection(desk, f"{key}/selection", finalists[0], chosen, comparisons or [chosen.draft])
    vetting = partial(_vet, desk, chosen, tries, reviews)
    if not hurried and (objection := await _if_affordable(desk, f"{key}/vetting", vetting)):
        return GateResult(chosen.name, objection)
    return GateResult(chosen.name, await gate(desk, chosen.name, chosen.draft, picked))


async def _if_affordable(desk: Desk, key: str, work: Callable[[], Awaitable[T]]) -> T | None:
    """When only the reserve is left, the best-scored finalist goes straight to the gate."""
    if desk.journal.find(Decision, f"{key}/skipped") is None:
        try:
            return await work()
        except BudgetSpentError as error:
            await desk.recorder.decide(f"{key}/skipped", str(error))
    return None


async def _is_hurried(desk: Desk, key: str) -> bool:
    return await desk.recorder.decide(f"{key}/hurried", str(desk.time_budget.hurried)) == "True"


async def _tournament(
    desk: Desk, key: str, finalists: Sequence[Candidate]
) -> tuple[Candidate, list[Preference | Draft]]:
    """A knock-out, judged in both orders. A tie goes to the better seed, which is the earlier entrant."""
    if len(finalists) == 1:
        return finalists[0], []
    halves = await all_of(_tournament(desk, key, finalists[start::2]) for start in (0, 1))
    seeded, other = sorted((winner for winner, _ in halves), key=list(finalists).index)
    rounds, votes, lead = desk.settings.population.votes, list[Preference](), 0
    for numbers in _batches(desk, rounds):
        votes += await all_of(
            compare(desk, f"{key}/{first.name}-{second.name}-{n}", first.draft, second.draft)
            for first, second in ((seeded, other), (other, seeded))
            for n in numbers
        )
        winners, left = [vote.winner for vote in votes], 2 * rounds - len(votes)
        lead = winners.count(seeded.draft.sha256) - winners.count(other.draft.sha256)
        if lead >= left or lead < -left:
            break  # The other votes could not change the winner.
    return other if lead < 0 else seeded, [*votes]


async def _vet(desk: Desk, chosen: Candidate, tries: int, reviews: int) -> Check | None:
    """Where tries are capped, each one used raises the bar. Of many wrong proofs, some score well by luck."""
    settings = desk.settings
    capped = settings.gate.max_tries and len({desk.family(name) for name in settings.judges}) == 1
    if not capped or not tries:
        return None
    owed = max(0, reviews - len(chosen.checks))  # It was scored when a candidate needed fewer.
    for numbers in _batches(desk, owed + min(2 * tries, _MOST_VETTING)):
        for check in await all_of(review(desk, f"{chosen.name}/vet{n}", chosen.draft, None) for n in numbers):
            for finding in (finding for finding in check.findings if finding.blocking):
                key = f"{chosen.name}/vet-{finding.id}"
                if not (await adjudicate(desk, key, chosen.draft, finding, check)).dismissed:
                    return check
    return None


def _batches(desk: Desk, count: int) -> Iterator[range]:
    """The numbers 1 to ``count``. Where each call is paid for, one goes first, then two, then four."""
    first, size = 1, count if fills_slots(desk.settings) else 1
    while first <= count:
        yield range(first, min(first + size, count + 1))
        first, size = first + size, 2 * size
