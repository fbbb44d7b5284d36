"""The limits that are in force, and how near each is. Whatever shows a budget takes it from here."""

from collections import defaultdict

from qedflow.core.config.sections import BudgetSettings
from qedflow.core.journal.records import Phase, Stop
from qedflow.core.scheduling.budget import Limit, total_spend
from qedflow.core.wording import listed
from qedflow.reports.data.summary import AnyProblem, AnyRun
from qedflow.reports.data.tokens import count_text, usd_text


class BudgetUse(Limit):
    used: float
    problem: str | None = None
    """For a limit per problem, the problem that has used the most."""
    problems: tuple[str, ...] = ()
    """Those that it holds for. Empty is all."""

    @property
    def share(self) -> float:
        return self.used / self.amount

    @property
    def used_in_words(self) -> str:
        return f"{usd_text(self.used) if self.in_dollars else count_text(self.used)} ({self.share:.0%})"


def limits_in_force(view: AnyRun, problem: AnyProblem) -> tuple[Limit, ...]:
    """A problem keeps the limits that it read when it started. One that waits will read them afresh."""
    if not view.settings.endpoints:
        return ()
    own, at_start = problem.ceilings, problem.limits_at_start
    if problem.phase is Phase.PENDING:
        return view.settings.model_copy(update={"budget": view.next_budget}).limits_with(own)
    if at_start is None:
        return view.settings.limits_with(own)
    if own is None:
        return at_start
    return view.settings.model_copy(update={"budget": _stated(at_start)}).limits_with(own)


def problem_uses(view: AnyRun, problem: AnyProblem) -> tuple[BudgetUse, ...]:
    """Of the limits that it has to itself."""
    return tuple(_use(view, it, [problem]) for it in limits_in_force(view, problem) if it.scope == "problem")


def budget_uses(view: AnyRun) -> tuple[BudgetUse, ...]:
    """One for each limit. There are several of a kind after ``steer set``, or an edit during the run."""
    problems: list[AnyProblem] = [*view.problems.values()]
    # An old limit on the run says nothing about a problem that ended for another reason.
    bound = [p for p in problems if _needs_budget(p)] or problems
    stems = {problem.stem for problem in bound}
    holders: dict[Limit, list[AnyProblem]] = defaultdict(list)
    for problem in problems:
        for limit in limits_in_force(view, problem):
            if limit.scope == "problem" or problem.stem in stems:
                holders[limit].append(problem)
    uses = []
    for limit, group in sorted(holders.items(), key=lambda pair: pair[0].scope):
        everyone = len(group) == len(bound if limit.scope == "run" else problems)
        names = () if everyone else tuple(problem.id for problem in group)
        uses.append(_use(view, limit, group).model_copy(update={"problems": names}))
    return tuple(uses)


def edit_notice(view: AnyRun) -> str | None:
    """That the settings now give another budget than a problem with work left has."""
    if not view.settings.endpoints:
        return None
    then = view.settings.model_copy(update={"budget": view.next_budget})
    for problem in filter(_needs_budget, view.problems.values()):
        # Not the default limits, which follow from prices that only the problem's process looks up.
        if _stated(limits_in_force(view, problem)) != _stated(then.limits_with(problem.ceilings)):
            return (
                f"The settings now give {listed(map(str, then.limits)) or 'no limit'}. "
                "A problem takes that up when it next starts. "
                "`qedflow steer set` changes one problem's budget at once."
            )
    return None


def _needs_budget(problem: AnyProblem) -> bool:
    status = problem.status
    return problem.phase is not Phase.FINISHED or (status is not None and status.stop is Stop.BUDGET)


def _stated(limits: tuple[Limit, ...]) -> BudgetSettings:
    ceilings: dict[str, dict[str, float]] = defaultdict(dict)
    for limit in limits:
        if limit.setting == f"budget.{limit.scope}.{limit.measure}":
            ceilings[limit.scope][limit.measure] = limit.amount
    return BudgetSettings.model_validate(ceilings)


def _use(view: AnyRun, limit: Limit, problems: list[AnyProblem]) -> BudgetUse:
    if limit.scope == "run":
        spend = total_spend(p.spend for p in view.spenders)
        return BudgetUse(**limit.model_dump(), used=spend.amount(limit.measure))
    used, problem = max((p.spend.amount(limit.measure), p.id) for p in problems)
    return BudgetUse(**limit.model_dump(), used=used, problem=problem if used else None)
