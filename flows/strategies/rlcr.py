"""``rlcr``: one worker revises one proof against a reviewer, under a circuit breaker."""

from qedflow.core.search.breaker import Action, Breaker
from qedflow.flows.gate.gate import gate, is_closed
from qedflow.tasks.check.review import review
from qedflow.tasks.circuit_breaker import circuit_breaker
from qedflow.tasks.desk import Desk
from qedflow.tasks.write.agent import solve_by_agent
from qedflow.tasks.write.draft import Worker, write_draft
from qedflow.tasks.write.solve import Brief, solve


async def rlcr(desk: Desk) -> str:
    return await review_and_repair(desk, Brief(), desk.settings.rlcr.max_rounds)


async def review_and_repair(
    desk: Desk, brief: Brief, rounds: int, worker: Worker = solve, *, under: str = ""
) -> str:
    """``under`` begins its keys."""
    breaker, last = Breaker(), ""
    for number in range(1, rounds + 1):
        lineage = f"{under}r{number}"
        written, draft = await write_draft(desk, lineage, brief, worker)
        check = None
        if draft is not None and draft.reviewable:
            check = await review(desk, f"{lineage}/review", draft, brief.judged)
        outcome = check or draft or written
        breaker = await circuit_breaker(desk, f"{lineage}/breaker", breaker, outcome, brief.judged)
        judged = check if check is not None and not check.fault else brief.judged
        last = f"{'The last review' if check else 'The last round:'} {outcome.headline()}."
        if draft is not None and draft.complete and check is not None and check.passed:
            judged = await gate(desk, lineage, draft, breaker)
            if judged.accepted:
                return judged.reason
            last = judged.reason
            if is_closed(desk, judged):
                return f"No further draft can go to the referees. {last}"
        if breaker.action is Action.TRIP:
            return f"Gave up after {breaker.stalls} rounds in a row without progress. {last}"
        brief = brief._replace(written=written, draft=draft or brief.draft, judged=judged, breaker=breaker)
    return f"Stopped at the limit of {rounds} rounds. {last}"


async def agent(desk: Desk) -> str:
    """The same loop, with an outside program as the worker."""
    return await review_and_repair(desk, Brief(), desk.settings.rlcr.max_rounds, solve_by_agent)
