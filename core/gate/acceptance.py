"""The rule that decides whether a manuscript is accepted. ``docs/how-it-works.md`` gives its reasons."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from qedflow.core.gate.checks import ANSWER_CHECK, CHECK_NAMES, LEAN_CHECK, Check, Lens, Ruling, Verdict
from qedflow.core.gate.claims import accepted, verified
from qedflow.core.gate.findings import READING, REJECTION, Finding
from qedflow.core.gate.ledger import Disposition, Ledger
from qedflow.core.gate.planting import Measurement
from qedflow.core.gate.quotations import same_passage
from qedflow.core.gate.scripts import FAILED_SCRIPT
from qedflow.core.gate.terms import GateTerms, Occasion, PanelQuota
from qedflow.core.search.drafts import Draft, Purpose

_FLAWS = {
    "scope": "its result does not match the question",
    "citation": "a citation that it depends on does not hold",
    "unsourced": "it depends on a result that it neither proves nor cites",
    FAILED_SCRIPT: "a script that it rests on fails",
    REJECTION: "it has the fault for which a person rejected a proof",
    READING: "it does not settle the problem as its author means it",
}
_MAY_NOT_TELL = ("citations", "sanity", "reprove")
"""Not every statement can be looked up, tested or proved again. The ruling says so, and referees make up."""
_REPEATS = 3
_FOR_ALL_TRIES = ("review", LEAN_CHECK)


class PassKind(NamedTuple):
    """A kind of pass: from which family, and with which special lens, if any."""

    quota: PanelQuota
    lens: Lens | None = None

    def filled_by(self, check: Check) -> bool:
        return (check.role, check.seat, check.lens.special) == ("referee", self.quota.family, self.lens)


def passes_needed(
    terms: GateTerms, checks: Sequence[Check], measurements: Iterable[Measurement] = ()
) -> dict[PassKind, int]:
    """The passes needed of each kind, given what the other checks and the planted flaws showed."""
    further = {it.family: it.further_passes for it in measurements if it.trusted}
    special = {
        Lens.REFUTATION: terms.refutation_passes * any(check.refutes for check in checks),
        Lens.UNREAD: any(citation.unread for check in checks for citation in check.citations),
        Lens.HARDEST: any(check.left_unproved for check in checks),
    }
    needed = {PassKind(quota): quota.passes + further.get(quota.family, 0) for quota in terms.seats}
    return needed | {
        PassKind(quota, lens): int(n) for quota in terms.seats for lens, n in special.items() if n
    }


def repeated_objection(checks: Iterable[Check]) -> Finding | None:
    """One that three referees raised, and a third of those who read. That outweighs its dismissal."""
    referees = [check for check in checks if check.role == "referee" and not check.fault]
    objections = [[finding for finding in check.findings if finding.blocking] for check in referees]
    for finding in (finding for raised in objections for finding in raised):
        count = sum(any(same_passage(finding, other) for other in raised) for raised in objections)
        if count >= max(_REPEATS, len(referees) / 3):
            return finding
    return None


def rule(
    draft: Draft,
    terms: GateTerms,
    checks: Iterable[Check],
    ledger: Ledger,
    measurements: Iterable[Measurement] = (),
    premises: Sequence[str] = (),
) -> Ruling:
    """Accept only bytes that cleared every check of their one try, and against which nothing stands."""
    own = [
        check
        for check in checks
        if check.sha256 == draft.sha256
        and (check.key.startswith(terms.lineage) or check.role in _FOR_ALL_TRIES)
    ]
    measured = [it for it in measurements if it.key.startswith(terms.lineage)]
    repeated = repeated_objection(own)
    findings = {it.id: it for it in (*ledger.to_repair(draft.sha256), *filter(None, [repeated]))}
    ruling = Ruling(
        sha256=draft.sha256,
        accepted=False,
        reason="",
        findings=tuple(findings.values()),
        partial=draft.purpose is Purpose.PARTIAL,
        closed_under=terms.closed_under,
    )

    def refused(why: str, *, mendable: bool = False) -> Ruling:
        return ruling.model_copy(update={"reason": f"Not accepted: {why}", "mendable": mendable})

    if draft.in_lean:
        why = terms.refusal or _unverified(terms, own) or _objection(draft, terms, ledger, repeated)
        return refused(why) if why else verified(ruling, own)
    if why := _objection(draft, terms, ledger, repeated):
        return refused(why)
    if terms.occasion is Occasion.RUN and (gaps := ledger.having(draft.sha256, Disposition.REPAIR_CHECKED)):
        return refused(
            f"it needs a repair that is not yet in its text (objection {gaps[0].id}).", mendable=True
        )
    if why := _missing_check(draft, terms, own, ledger) or _missing_pass(draft, terms, own, measured):
        return refused(why)
    return accepted(ruling, draft, terms, own, measured, ledger, premises)


def _unverified(terms: GateTerms, own: Sequence[Check]) -> str | None:
    """Only a pass counts: no adjudicator can dismiss what Lean says, or an objection to an answer."""
    judged = [check for check in own if check.role == LEAN_CHECK]
    if not judged or not all(check.passed for check in judged):
        said = (finding.message for check in judged for finding in check.findings)
        return " ".join(("Lean did not verify it.", *said))
    readings = [check for check in own if check.role == ANSWER_CHECK]
    needed = max(1, terms.answer_checks) if any(check.subject for check in judged) else 0
    if any(check.objects for check in readings) or sum(check.passed for check in readings) < needed:
        return "Lean verified it, but its answer may only restate the question."
    return None


def _objection(draft: Draft, terms: GateTerms, ledger: Ledger, repeated: Finding | None) -> str | None:
    if terms.refusal or terms.sha256 != draft.sha256:
        return terms.refusal or "this version was not submitted to the referees."
    if confirmed := ledger.having(draft.sha256, Disposition.CONFIRMED):
        return f"{_FLAWS.get(confirmed[0].kind, 'a flaw was confirmed')} (objection {confirmed[0].id})."
    if standing := ledger.having(draft.sha256, Disposition.CARRIED, Disposition.OPEN):
        return f"objection {standing[0].id} has not been answered."
    if repeated is not None:
        return f"several referees objected to the same passage, each on their own (objection {repeated.id})."
    return None


def _missing_check(draft: Draft, terms: GateTerms, own: Sequence[Check], ledger: Ledger) -> str | None:
    def cleared(check: Check) -> bool:
        """An objection that got this far was dismissed. That clears a check, but passes no review."""
        if check.verdict is Verdict.COULD_NOT_TELL:
            return check.role in _MAY_NOT_TELL
        return check.passed or (check.role != "review" and check.verdict is not None and check.objects)

    for role, needed in Counter(terms.checks).items():
        if sum(cleared(check) for check in own if check.role == role) < needed:
            undecided = any((it.role, it.verdict) == (role, Verdict.COULD_NOT_TELL) for it in own)
            name = CHECK_NAMES.get(role, role)
            why = "".join(f" {text}" for it in own if it.role == role for text in it.unfinished_scripts)
            return (f"the {name} could not tell." if undecided else f"it did not pass the {name}.") + why
    if terms.checks_repairs and (gaps := ledger.having(draft.sha256, Disposition.REPAIR_OFFERED)):
        return f"it depends on a repair that nobody checked (objection {gaps[0].id})."
    return None


def _missing_pass(
    draft: Draft, terms: GateTerms, own: Sequence[Check], measured: Sequence[Measurement]
) -> str | None:
    for kind, needed in passes_needed(terms, own, measured).items():
        if (given := sum(check.passed and kind.filled_by(check) for check in own)) < needed:
            what = f"further reviews ({kind.lens})" if kind.lens else "reviews"
            return f"it passed {given} of the {needed} {what} that it needs by {kind.quota.family} models."
    trusted = {it.family for it in measured if it.trusted} - ({draft.family} if terms.other_family else set())
    if terms.plants_flaws and not trusted:
        failed = "; ".join(it.headline() for it in measured if not it.trusted)
        return (
            f"{failed}. Name another model in gate.referees." if failed else "its referees were not tested."
        )
    return None
