"""What a problem keeps back from its search, to check and write up what it has."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from qedflow.core.chat import Outcome, Usage
from qedflow.core.config.settings import Role, Settings
from qedflow.core.gate.planting import LEAD, Measurement
from qedflow.core.gate.screening import SPECIMENS
from qedflow.core.gate.terms import ANSWER_CHECKS, passes_needed, required_checks
from qedflow.core.journal.problem_state import ProblemState
from qedflow.core.journal.records import Attempt
from qedflow.core.lean.commands import commands_of
from qedflow.core.scheduling.budget import Account, Reserve, Spend, total_spend

_RECENT = 300
_ENOUGH_SAMPLES = 3
_WRITING = ("solve", "plan", "lemma")
_OBJECTIONS_PER_CHECK = 0.3
"""Calls to hear mistaken objections and ask again: about three, after one check in ten."""
_UNMEASURED = Measurement(family="", shown=LEAD + 2, caught=LEAD + 1, missed=1)
"""Until a problem's referees are measured, they are allowed one miss."""
_MARGIN = 1.35
"""Replies vary in length, and a try that is one call short is worth nothing."""
_TURN = re.compile(r"[.#]turn[0-9]+$")


def is_search(role: str, task: str) -> bool:
    """The call makes, sifts or polishes candidates. Repairing or checking one that exists is no search."""
    if re.search(r"/fix[0-9]+(#|$)", task):
        return False
    return role in (*_WRITING, "compare", "exposition") or bool(
        re.search(r"/vet[0-9-][^/]*$|/polish[0-9]+/[wf]", task)
    )


def account_with_reserve(settings: Settings, state: ProblemState) -> Account:
    """For a problem that is being worked on."""
    spent = state.spend.model_dump()
    if not settings.limits_with(state.budget) or state.accepted is not None:
        return Account(**spent)
    recent = state.attempts[-_RECENT:]
    wrote = any(it.outcome is Outcome.OK and it.role == "solve" for it in recent)
    if not (wrote or state.drafts or state.notebook.lemmas):  # There is nothing to write up yet.
        return Account(**spent, waiting=True)
    last = max((n for n, it in enumerate(recent) if is_search(it.role, it.task)), default=-1)
    costs, gate = _Costs.measured(settings, recent), settings.gate
    if state.opening is not None and state.in_lean:  # Only an answer is checked by a model.
        asks = any(command.asks_for_answer for command in commands_of(state.opening.problem.latex))
        reserve = Reserve(
            needed=Spend().plus(costs.of("lean_answer"), asks * ANSWER_CHECKS * _MARGIN),
            spare=Spend(),
            review=Spend(),
            screening=Spend(),
            used=total_spend(it.charge for it in recent[last + 1 :] if it.role == "lean_answer"),
            usual_reply=int(costs.of("solve").output_tokens),
        )
        return Account(**spent, reserve=reserve)
    number = 1 + max((terms.number for terms in state.admissions), default=0)
    first_checks, whole_try = costs.of_try(number, state.measurements)
    needed = whole_try.plus(costs.of("partial"), gate.partial)
    failed_try = first_checks.plus(costs.of("referee"), gate.panel).plus(costs.of("adjudicate"), 2)
    reserve = Reserve(
        needed=Spend().plus(needed, _MARGIN),
        spare=Spend().plus(failed_try, gate.partial),
        used=total_spend(attempt.charge for attempt in recent[last + 1 :]),
        review=costs.of("review"),
        screening=total_spend(
            Spend().plus(costs.of("referee", judge), SPECIMENS * gate.screening) for judge in settings.judges
        ),
        usual_reply=int(costs.of("solve").output_tokens),
    )
    return Account(**spent, reserve=reserve)


@dataclass(frozen=True)
class _Costs:
    settings: Settings
    answers: dict[tuple[str, str], list[Spend]]
    """By role and endpoint. Each has its tool turns and its failed attempts in it."""

    @classmethod
    def measured(cls, settings: Settings, attempts: Sequence[Attempt]) -> "_Costs":
        calls = defaultdict[tuple[str, str, str], list[Attempt]](list)
        for attempt in attempts:
            calls[attempt.role, attempt.endpoint_name, _TURN.sub("", attempt.task)].append(attempt)
        answers = defaultdict[tuple[str, str], list[Spend]](list)
        for (role, endpoint, _), tries in calls.items():
            if any(attempt.outcome is Outcome.OK for attempt in tries):
                answers[role, endpoint].append(total_spend(attempt.charge for attempt in tries))
        return cls(settings, dict(answers))

    def of(self, role: Role, name: str | None = None) -> Spend:
        """One answer, as long as the likest that were measured, at its own endpoint's prices."""
        name = name or self.settings.endpoint_for(role)
        alike = self.answers.get((role, name), [])
        if len(alike) < _ENOUGH_SAMPLES:
            stand_in = "solve" if role in ("solve", "partial") else "review"
            alike = alike + self.answers.get((stand_in, name), [])
        alike = alike or [answer for answers in self.answers.values() for answer in answers]
        mean = Spend().plus(total_spend(alike), 1 / max(1, len(alike)))
        usage = Usage(
            input_tokens=round(mean.tokens - mean.output_tokens), output_tokens=round(mean.output_tokens)
        )
        endpoint = self.settings.endpoints[name]
        return Spend.of(usage, endpoint.prices, metered=not endpoint.rented)

    def of_try(self, number: int, measurements: Sequence[Measurement]) -> tuple[Spend, Spend]:
        """The checks before the panel, and the whole try."""
        settings, gate = self.settings, self.settings.gate
        counts = required_checks(gate)
        counts |= {"clauses": gate.scope and number == 1, "claim": gate.sanity}
        counts |= {"sanity": 2 * gate.sanity, "recall": 2 * gate.citations, "match": gate.citations}
        first = total_spend(Spend().plus(self.of(role), count) for role, count in counts.items())
        families = defaultdict[str, list[str]](list)
        for name in settings.judges if gate.panel else ():
            families[settings.endpoints[name].model_family].append(name)
        planted = gate.panel and gate.screening
        latest = {it.family: it for it in measurements if it.trusted}
        whole, checks, copies = first, counts["scope"], 0
        for family, members in families.items():
            miss_rate = max(settings.endpoints[name].miss_rate or gate.miss_rate for name in members)
            passes = passes_needed(number, miss_rate, gate)
            checks += passes
            if planted:
                measured = latest.get(family, _UNMEASURED)
                passes += measured.shown + measured.further_passes
                copies = max(copies, measured.shown)
            for name in members:
                whole = whole.plus(self.of("referee", name), passes / len(members))
        whole = whole.plus(self.of("plant"), math.ceil(copies / (LEAD + 1)))
        ruling = max(self.of("adjudicate"), self.of("referee"), key=lambda cost: (cost.usd, cost.tokens))
        return first, whole.plus(ruling, checks * _OBJECTIONS_PER_CHECK)
