"""Whether a manuscript gets a try at the gate, and what that try demands."""

import math
from collections.abc import Sequence
from enum import StrEnum

from qedflow.core.config.roles import Role
from qedflow.core.config.settings import GateSettings, Settings
from qedflow.core.frozen import Frozen
from qedflow.core.gate.checks import LEAN_CHECK
from qedflow.core.gate.findings import Finding
from qedflow.core.gate.ledger import Disposition, Ledger
from qedflow.core.gate.planting import Measurement
from qedflow.core.gate.screening import Screening
from qedflow.core.journal.records import StepResult
from qedflow.core.search.drafts import Draft, Purpose
from qedflow.core.wording import listed, plural

ANSWER_CHECKS = 2


class Occasion(StrEnum):
    """Why a manuscript is at the gate."""

    RUN = "run"
    """To ship. A repair that it needs must be in its text."""
    VERDICT = "verdict"
    """It is someone else's, so a repair that it needs has only to hold."""
    REPORT = "report"
    """As for a verdict, but its author wants every flaw, so checking does not stop at the first."""


class PanelQuota(Frozen):
    family: str
    passes: int
    wide: bool = False
    """Its endpoints are rented, so asking all its referees at once costs nothing more."""


class GateTerms(StepResult):
    """The terms of one try. They are fixed here, so a change of settings cannot ease a try under way."""

    row_kind = "step:admission"

    sha256: str
    purpose: Purpose = Purpose.SOLUTION
    refusal: str = ""
    number: int = 0
    """Among the problem's tries."""
    checks: tuple[str, ...] = ()
    """The roles that must clear it, each as often as it is listed, beside the panel."""
    seats: tuple[PanelQuota, ...] = ()
    refutation_passes: int = 0
    occasion: Occasion = Occasion.RUN
    checks_repairs: bool = False
    plants_flaws: bool = False
    other_family: bool = False
    objections: tuple[Finding, ...] = ()
    """What already stands against it, and needs an adjudicator."""
    hurried: bool = False
    """The deadline is near, so its checks run side by side."""
    closed_under: str = ""
    answer_checks: int = 0
    """In Lean, the fresh readings that must each find a filled-in answer explicit."""

    @property
    def lineage(self) -> str:
        """The prefix of the keys of this try's checks. No other check counts toward it."""
        return self.key.rpartition("/")[0] + "/"

    @property
    def reviews_needed(self) -> str:
        """In words."""
        if LEAN_CHECK in self.checks:
            return "Lean's judge"
        each = (f"{plural(quota.passes, 'review')} by {quota.family} models" for quota in self.seats)
        return listed(each) or "1 review"

    def headline(self) -> str:
        if self.refusal:
            return f"not sent to the referees: {self.refusal}"
        return f"number {self.number} for this problem, which must pass {self.reviews_needed}"


def passes_needed(number: int, miss_rate: float, gate: GateSettings) -> int:
    """Try ``t`` may spend ``1 / (t (t + 1))`` of the budget, so all tries together spend less than it.

    A flawed proof gets past a referee who misses the flaw, or whose objection is wrongly dismissed.
    """
    if gate.passes is not None:
        return gate.passes
    voters, error = gate.adjudicators, gate.adjudicator_error
    dismissed = sum(
        math.comb(voters, wrong) * error**wrong * (1 - error) ** (voters - wrong)
        for wrong in range(voters // 2 + 1, voters + 1)
    )
    advances = miss_rate + (1 - miss_rate) * dismissed
    return math.ceil(math.log(gate.false_acceptance / (number * (number + 1))) / math.log(advances))


def fit_judges(settings: Settings, screenings: Sequence[Screening]) -> list[str]:
    """The endpoints whose passes count."""
    barred = {screening.endpoint for screening in screenings if screening.barred}
    return [name for name in settings.judges if name not in barred]


def required_checks(gate: GateSettings) -> dict[Role, int]:
    """The checks before the panel, in order, and how often each must pass. A new check is added here."""
    return {
        "review": not gate.panel,
        "scope": gate.scope * gate.scope_passes,
        "citations": gate.citations,
        "sanity": gate.sanity,
        "reprove": gate.sanity,
    }


SPECIAL_CHECKS = tuple(role for role in required_checks(GateSettings()) if role != "review")
"""Those that put another question than whether the proof is right."""


def admit(
    draft: Draft,
    earlier: Sequence[GateTerms],
    ledger: Ledger,
    settings: Settings,
    screenings: Sequence[Screening] = (),
    measurements: Sequence[Measurement] = (),
    occasion: Occasion = Occasion.RUN,
    uncounted: int = 0,
) -> GateTerms:
    """The first ``uncounted`` tries do not count toward ``gate.max_tries``."""
    gate, tries = settings.gate, [admission for admission in earlier if not admission.refusal]
    if draft.in_lean:
        return _lean_terms(draft, tries, ledger)
    failed = [measurement for measurement in measurements if gate.screening and not measurement.trusted]
    judges = [settings.endpoints[name] for name in fit_judges(settings, screenings)]
    judges = [judge for judge in judges if all(judge.model not in it.models for it in failed)]
    families = list(dict.fromkeys(judge.model_family for judge in judges))
    capped = draft.purpose is Purpose.SOLUTION and len(families) == 1 and gate.max_tries > 0
    used = sum(t.purpose is Purpose.SOLUTION and not 0 < t.number <= uncounted for t in tries)
    left = gate.max_tries - used if capped else math.inf

    def refused(why: str, *, for_good: bool = False) -> GateTerms:
        closed = settings.digest if for_good else ""
        return GateTerms(sha256=draft.sha256, purpose=draft.purpose, refusal=why, closed_under=closed)

    if not judges or (gate.other_family and families == [draft.family]):
        told = " ".join(
            (*(str(it) for it in screenings if it.barred), *(f"{it.headline()}." for it in failed))
        )
        why = told or "gate.other_family is set, and every referee is related to the model that wrote it."
        return refused(f"{why} Name another model in gate.referees.", for_good=True)
    if left <= 0:
        return refused(
            f"the referees read at most {plural(gate.max_tries, 'draft')} of a problem (gate.max_tries).",
            for_good=True,
        )
    if not draft.shippable:
        return refused("it does not compile, or breaks a rule on length or layout.")
    if not draft.complete and draft.purpose is not Purpose.PARTIAL:
        return refused("its author left part of the problem open.")
    if any(admission.sha256 == draft.sha256 for admission in tries):
        return refused("the referees have already read exactly this text.")

    number = 1 + max((admission.number for admission in tries), default=0)

    def quota(family: str) -> PanelQuota:
        members = [judge for judge in judges if judge.model_family == family]
        miss_rate = max(member.miss_rate or gate.miss_rate for member in members)
        passes = passes_needed(number, miss_rate, gate)
        return PanelQuota(family=family, passes=passes, wide=all(member.rented for member in members))

    return GateTerms(
        sha256=draft.sha256,
        purpose=draft.purpose,
        number=number,
        checks=tuple(role for role, count in required_checks(gate).items() for _ in range(count)),
        seats=tuple(map(quota, families)) if gate.panel else (),
        refutation_passes=gate.refutation_passes,
        occasion=occasion,
        checks_repairs=gate.panel,
        plants_flaws=gate.panel and gate.screening,
        other_family=gate.other_family,
        objections=tuple(ledger.having(draft.sha256, Disposition.CARRIED, Disposition.OPEN)),
        closed_under=settings.digest if left == 1 else "",
    )


def _lean_terms(draft: Draft, tries: Sequence[GateTerms], ledger: Ledger) -> GateTerms:
    """No setting eases them. Tries have no cap, since a kernel does not pass a wrong proof by luck."""
    if not (draft.shippable and draft.complete):
        why = "it still has sorry." if draft.shippable else "it does not compile."
        return GateTerms(sha256=draft.sha256, refusal=why)
    if any(admission.sha256 == draft.sha256 for admission in tries):
        return GateTerms(sha256=draft.sha256, refusal="exactly this text has been judged already.")
    return GateTerms(
        sha256=draft.sha256,
        number=1 + len(tries),
        checks=(LEAN_CHECK,),
        answer_checks=ANSWER_CHECKS,
        objections=tuple(it for it in ledger.having(draft.sha256, Disposition.CARRIED) if it.from_person),
    )
