"""Reading a proof for flaws: the loop's reviewer, and the panel's referees."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from qedflow.core.errors import ConfigError
from qedflow.core.gate.checks import Check, Lens, Ruling
from qedflow.core.gate.citations import Citation
from qedflow.core.gate.terms import GateTerms, PanelQuota, fit_judges
from qedflow.core.journal.records import Attempt, StepResult
from qedflow.core.search.drafts import Draft
from qedflow.serving.client.retry import JUNK
from qedflow.tasks.check.reading import MOST_UNANSWERED, judge, replacement, replacing_void
from qedflow.tasks.desk import Desk, step
from qedflow.tasks.lean.judging import review_file
from qedflow.tasks.replies import read_report, read_review


async def review(desk: Desk, key: str, draft: Draft, previous: Check | Ruling | None) -> Check:
    """The loop's reviewer, who also says whether the round advanced on the previous findings.

    A review that is cut off or unreadable is void. It is replaced if the server is to blame, or if void
    reviews keep coming, since they would spend the whole search.
    """
    replayed = desk.journal.find(Check, key) is not None
    check = await review_once(desk, key, draft, previous)
    begun = desk.journal.find(Check, replacement(key, 1)) is not None
    if not check.fault or not (begun if replayed else _got_junk(desk, key) or _all_void(desk)):
        return check

    async def answered(check: Check) -> bool:
        return not check.fault

    return await replacing_void(
        desk, key, lambda number: review_once(desk, replacement(key, number), draft, previous), answered
    )


def _got_junk(desk: Desk, key: str) -> bool:
    return any(attempt.outcome in JUNK for attempt in desk.journal.starting_with(Attempt, f"{key}@")[-1:])


def _all_void(desk: Desk) -> bool:
    checks = (step for step in reversed(desk.recorder.state.steps) if isinstance(step, Check))
    latest = islice((check for check in checks if check.role == "review"), MOST_UNANSWERED)
    return sum(bool(check.fault) for check in latest) == MOST_UNANSWERED


@step("review", in_lean=review_file)
async def review_once(desk: Desk, key: str, draft: Draft, previous: Check | Ruling | None) -> Check:
    # What a person said is for workers and adjudicators alone.
    earlier = [it for it in previous.findings if not it.from_person] if previous else []
    return await judge(desk, key, "review", draft, read_review, earlier=earlier)


class RefereeBrief(NamedTuple):
    """Who reads, how, and what the other checks could not settle."""

    quota: PanelQuota
    number: int
    """Chooses among the family's endpoints."""
    lens: Lens
    unread: Sequence[Citation] = ()
    hardest: str = ""


@step("referee")
async def referee(
    desk: Desk, key: str, draft: Draft, terms: GateTerms, brief: RefereeBrief, after: StepResult
) -> Check:
    return await read_as_referee(desk, key, draft, terms, brief)


async def read_as_referee(desk: Desk, key: str, draft: Draft, terms: GateTerms, brief: RefereeBrief) -> Check:
    quota, number, lens, unread, hardest = brief
    # If the quota's family has left the settings since, only one with no part in this try may stand in.
    taken = {other.family for other in terms.seats} | (
        {draft.family} if desk.settings.gate.other_family else set()
    )
    endpoints = [
        name
        for name in await judges_of(desk, quota.family)
        if desk.family(name) == quota.family or desk.family(name) not in taken
    ]
    check = Check(sha256=draft.sha256, role="referee", fault=f"no {quota.family} model is fit to referee")
    if endpoints:
        endpoint = endpoints[(number - 1) % len(endpoints)]
        check = await judge(
            desk,
            key,
            "referee",
            draft,
            read_report,
            endpoint=endpoint,
            lens=lens,
            unread=unread,
            hardest=hardest,
        )
    return check.model_copy(update={"seat": quota.family, "lens": lens})


async def judges_of(desk: Desk, family: str) -> list[str]:
    """The fit endpoints of that family, or all fit ones if the settings now have none of it."""
    fit = fit_judges(desk.settings, await desk.screened())
    if not fit:
        raise ConfigError("Every referee model passed blatantly wrong proofs. Name another in gate.referees.")
    return [name for name in fit if desk.family(name) == family] or fit
