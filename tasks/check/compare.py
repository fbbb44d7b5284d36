"""A tournament's steps."""

from collections.abc import Sequence
from functools import partial

from qedflow.core.errors import NoUsableReplyError
from qedflow.core.search.drafts import Draft
from qedflow.core.search.population import Candidate, Preference, Selection
from qedflow.tasks.conversation import converse, fresh_call
from qedflow.tasks.desk import Desk, step
from qedflow.tasks.lean.judging import prefer_neither
from qedflow.tasks.replies import choice


@step("compare", in_lean=prefer_neither)
async def compare(desk: Desk, key: str, first: Draft, second: Draft) -> Preference:
    winners = {"first": first.sha256, "second": second.sha256, "neither": None}
    parse = partial(choice, tag="verdict", options=winners)
    call = fresh_call(desk, key, "compare", first, rival=desk.journal.text(second.sha256))
    try:
        verdict, _ = await converse(desk, call, parse)
    except NoUsableReplyError:
        return Preference()
    return Preference(winner=winners[verdict])


@step("selection")
async def selection(
    desk: Desk, key: str, best: Candidate, chosen: Candidate, after: Sequence[Preference | Draft]
) -> Selection:
    return Selection(
        best=best.draft.sha256, chosen=chosen.draft.sha256, best_score=best.mean, chosen_score=chosen.mean
    )
