"""What may be said of an accepted manuscript: its outcome, its conditions, and what went unchecked."""

from collections import Counter
from collections.abc import Iterator, Sequence

from qedflow.core.gate.checks import ANSWER_CHECK, CHECK_NAMES, LEAN_CHECK, Check, Ruling, Verdict
from qedflow.core.gate.citations import CitationStatus
from qedflow.core.gate.ledger import Disposition, Ledger
from qedflow.core.gate.outcomes import LeanStatus, ProblemOutcome, Stance
from qedflow.core.gate.planting import Measurement
from qedflow.core.gate.terms import GateTerms
from qedflow.core.search.drafts import Draft
from qedflow.core.wording import listed, plural

_ACCEPTED_AS = {
    ProblemOutcome.PROVED: "a proof",
    ProblemOutcome.REFUTED: "a disproof",
    ProblemOutcome.CONDITIONAL: "a conditional result",
    ProblemOutcome.PARTIAL: "a partial result",
}
_ANSWERS = {Stance.YES: ", with the answer yes", Stance.NO: ", with the answer no"}
_MOST_NAMED = 8
_LONGEST_ANSWER = 200


def accepted(
    ruling: Ruling,
    draft: Draft,
    terms: GateTerms,
    own: Sequence[Check],
    measured: Sequence[Measurement],
    ledger: Ledger,
    premises: Sequence[str] = (),
) -> Ruling:
    """The ruling, as an acceptance. ``own`` are the checks of its try, and ``premises`` all ever granted."""
    failed = {it.family for it in measured if not it.trusted}
    judging = "referee" if terms.seats else "review"
    readings = [check for check in own if check.role == judging and check.seat not in failed]
    passes = [check for check in readings if check.passed]
    cited = [citation for check in own for citation in check.citations]
    unread = [citation for citation in cited if citation.unread]
    assumed = next((check.assumes for check in own if check.assumes), ())
    agreed = bool(assumed) and all(it.assumes for it in own if it.role == "scope" and it.verdict)
    # Without a citation check, nobody has said that a premise went unused.
    used = [it.statement for it in cited if it.status is CitationStatus.GRANTED]
    granted = dict.fromkeys(used if "citations" in terms.checks else premises)
    outcome = _outcome(own, partial=ruling.partial, assumes=agreed, unread=bool(unread or granted))
    ruling = ruling.model_copy(
        update={
            "accepted": True,
            "partial": outcome in (ProblemOutcome.PARTIAL, ProblemOutcome.CONDITIONAL),
            "outcome": outcome,
            "conditions": (
                *_readings_guessed(own),  # First, since the notice on page one is cut short.
                *(f"It assumes, as granted: {premise}" for premise in granted),
                *(f"It assumes: {assumption}" for assumption in assumed),
                *dict.fromkeys(f"Nobody could check {it.label}: {it.statement}" for it in unread),
            ),
            "only_granted": bool(granted) and not (unread or ruling.partial),
            "sources_exist": bool(unread or granted)
            and not ruling.partial
            and all(it.exists for it in unread),
            "unchecked": tuple(could_not_tell(own)),
            "checked_by": tuple(dict.fromkeys(check.model for check in passes)),
            "own_family_only": all(check.family == draft.family for check in passes),
            "unchecked_citations": tuple(
                dict.fromkeys(
                    it.label
                    for it in cited
                    if it.status is CitationStatus.COULD_NOT_CHECK or (it.essential and it.status.unconfirmed)
                )
            ),
        }
    )
    reviews = f"{plural(len(passes), 'review')} by {listed(ruling.checked_by)}"
    sentences = [
        f"Accepted as {_ACCEPTED_AS[outcome]}{_ANSWERS.get(stance_of(own), '')}: it passed {reviews}.",
        *_dissent(readings, ledger.having(draft.sha256, Disposition.REPAIR_CHECKED)),
        *(f"{it.headline()}." for it in measured),
        *_kinship(ruling, draft, len(terms.seats) - len(failed)),
        *_other_checks(ruling, terms, own, len(unread)),
        *([f"It rests on {plural(len(granted), 'granted premise')}."] if granted else ()),
    ]
    return ruling.model_copy(update={"reason": " ".join(sentences)})


def verified(ruling: Ruling, own: Sequence[Check]) -> Ruling:
    """The ruling, as the acceptance of a Lean file."""
    judged = next(check for check in own if check.role == LEAN_CHECK)
    readers = [check.model for check in own if check.role == ANSWER_CHECK and check.passed]
    reason = f"Proved. {judged.model} verified it against the given statement, with only the standard axioms."
    if readers:
        answer, models = " ".join(judged.subject.split()), listed(dict.fromkeys(readers))
        shown = answer if len(answer) <= _LONGEST_ANSWER else f"{answer[:_LONGEST_ANSWER]}..."
        reason += f" {plural(len(readers), 'check')} by {models} found its answer explicit: {shown}"
    return ruling.model_copy(
        update={
            "accepted": True,
            "reason": reason,
            "outcome": ProblemOutcome.PROVED,
            "checked_by": tuple(dict.fromkeys((judged.model, *readers))),
            "lean": LeanStatus.VERIFIED,
        }
    )


def _readings_guessed(own: Sequence[Check]) -> Iterator[str]:
    """The scope check's readers say the same in different words, so one speaks for each kind of change."""
    speakers: dict[str, Check] = {}
    for check in own:
        for condition in check.conditions:
            if speakers.setdefault(condition.partition(":")[0], check) is check:
                yield condition


def could_not_tell(checks: Sequence[Check]) -> Iterator[str]:
    for check in checks:
        yield from check.unfinished_scripts
        undecided = check.role in ("sanity", "computation") and check.verdict is Verdict.COULD_NOT_TELL
        if check.left_unproved or (undecided and not check.unfinished_scripts):
            about = f": {check.subject}" if check.subject else "."
            yield f"The {CHECK_NAMES[check.role]} could not tell{about}"


def _outcome(own: Sequence[Check], *, partial: bool, assumes: bool, unread: bool) -> ProblemOutcome:
    if partial and not assumes:
        return ProblemOutcome.PARTIAL
    if assumes or unread:
        return ProblemOutcome.CONDITIONAL
    return ProblemOutcome.REFUTED if stance_of(own) is Stance.REFUTES else ProblemOutcome.PROVED


def stance_of(own: Sequence[Check]) -> Stance:
    """What most readings of the scope saw. A tie goes to a refutation."""
    seen = Counter(check.stance for check in own if check.stance)
    return max(seen, key=lambda stance: (seen[stance], stance is Stance.REFUTES), default=Stance.NEITHER)


def _dissent(readings: Sequence[Check], repairs: Sequence[object]) -> Iterator[str]:
    if objected := sum(check.objects for check in readings):
        yield f"{plural(objected, 'other review')} objected, and second opinions found no serious flaw there."
    if undecided := sum(check.verdict is Verdict.COULD_NOT_TELL for check in readings):
        yield f"{plural(undecided, 'other review')} could not tell."
    if repairs:
        yield f"Its text needs {plural(len(repairs), 'small repair')}, which further readers checked."


def _kinship(ruling: Ruling, draft: Draft, families: int) -> Iterator[str]:
    if ruling.own_family_only:
        author = "The same model" if ruling.checked_by == (draft.author,) else "A related model"
        yield f"{author} wrote it, so a mistake may have gone unnoticed."
    elif families == 1:
        yield "Related models can all miss the same flaw."


def _other_checks(ruling: Ruling, terms: GateTerms, own: Sequence[Check], unread: int) -> Iterator[str]:
    roles = [role for role in dict.fromkeys(terms.checks) if role != "review"]
    undecided = {
        check.role for check in own if check.verdict is Verdict.COULD_NOT_TELL or check.left_unproved
    }
    if any(it.essential and it.status.unconfirmed for check in own for it in check.citations):
        undecided.add("citations")
    if passed := [f"a {CHECK_NAMES.get(role, role)}" for role in roles if role not in undecided]:
        yield f"It also passed {listed(passed)}."
    if names := [f"the {CHECK_NAMES[role]}" for role in roles if role in undecided - {"citations"}]:
        yield f"{listed(names).capitalize()} could not tell."
    if unread:
        yield f"It rests on {plural(unread, 'outside result')} that nobody could check."
    if named := ruling.unchecked_citations[:_MOST_NAMED]:
        more = " and others" if named != ruling.unchecked_citations else ""
        which = "These citations" if unread else "These citations, on which nothing depends,"
        yield f"{which} could not be checked: {'; '.join(named)}{more}."
