"""Fresh contexts decide whether an objection is a real flaw, and whether a repair holds."""

from collections.abc import Callable, Sequence

from qedflow.core.config.settings import Role
from qedflow.core.gate.checks import Ruling, Verdict
from qedflow.core.gate.findings import Finding
from qedflow.core.gate.ledger import Adjudication, Disposition, RepairCheck, Vote, majority
from qedflow.core.journal.records import Attempt, StepResult
from qedflow.core.search.drafts import Draft, Purpose
from qedflow.tasks.check.reading import NO_ANSWER, no_verdict
from qedflow.tasks.check.review import judges_of
from qedflow.tasks.conversation import converse, fresh_call
from qedflow.tasks.desk import Desk, all_of, step
from qedflow.tasks.replies import choice, last_text, numbered, objects

_ON_OBJECTION = {
    "confirmed": Disposition.CONFIRMED,
    "minor": Disposition.REPAIR_OFFERED,
    "slip": Disposition.MINOR,
    "resolved": Disposition.RESOLVED,
    "mistaken": Disposition.MISTAKEN,
}
_ON_REPAIR = {
    "fails": Disposition.CONFIRMED,
    "holds": Disposition.REPAIR_CHECKED,
    "unneeded": Disposition.MINOR,
}


@step("adjudication")
async def adjudicate(
    desk: Desk, key: str, draft: Draft, finding: Finding, after: StepResult, *, beside_planted: bool = False
) -> Adjudication:
    """The objector's own family decides, since another might share the blind spot that hid the flaw.

    An objection raised ``beside_planted`` flaws may only follow from them. Every copy can bring one, so the
    adjudicators' errors would add up against a sound proof. It counts only if two hearings uphold it.
    """
    state = desk.recorder.state
    raised_here = any(it.id == finding.id for it in state.ledger.having(draft.sha256, Disposition.OPEN))
    if finding.admitted and raised_here and draft.purpose is not Purpose.PARTIAL:
        return Adjudication(sha256=draft.sha256, finding=finding, disposition=Disposition.CONFIRMED)
    ruling = state.rulings.get(draft.sha256)
    ruled_out = {
        "minor": ruling is not None and ruling.accepted,  # It is too late to write a repair in.
        "resolved": raised_here,
        "mistaken": finding.kind in ("citation", "unsourced"),  # It rests on a look-up.
    }
    if finding.from_person:
        ruled_out = dict.fromkeys(("minor", "slip", "mistaken"), True)
    options = {name: meaning for name, meaning in _ON_OBJECTION.items() if not ruled_out.get(name)}

    def parse(content: str) -> list[Vote]:
        vote = _vote(content, options)
        repair = last_text(content, "repair") or vote.reason or finding.repair or finding.message
        return [vote.model_copy(update={"repair": repair * (vote.disposition is Disposition.REPAIR_OFFERED)})]

    async def hear(key: str) -> Adjudication:
        values = {"finding": finding, "options": list(options), "beside_planted": beside_planted}
        return (await _poll(desk, key, "adjudicate", draft, [finding], parse, **values))[0]

    result = await hear(key)
    if beside_planted and (not result.dismissed or result.disposition is Disposition.REPAIR_OFFERED):
        mildness = [None, *Disposition].index
        result = max(result, await hear(f"{key}-again"), key=lambda it: mildness(it.disposition))
    if result.disposition is Disposition.REPAIR_OFFERED:
        repair = next(vote.repair for vote in result.votes if vote.repair)
        return result.model_copy(update={"finding": finding.model_copy(update={"repair": repair})})
    return result


async def hear_person(desk: Desk, accepted: Ruling, finding: Finding) -> Adjudication:
    """On a text that was accepted before they spoke. It is heard once, whoever asks."""
    key = f"withheld-{accepted.sha256[:12]}/adjudicate-{finding.id}"
    return await adjudicate(desk, key, desk.recorder.state.drafts[accepted.sha256], finding, accepted)


@step("repair check")
async def check_repairs(
    desk: Desk, key: str, draft: Draft, findings: Sequence[Finding], after: StepResult
) -> RepairCheck:
    """A repair that a reader supplied is a claim like any other."""

    def parse(content: str) -> list[Vote]:
        return [_vote(text, _ON_REPAIR) for text in numbered(content, "result", len(findings))]

    return RepairCheck(
        results=await _poll(desk, key, "repair_check", draft, findings, parse, findings=findings)
    )


def _vote(content: str, options: dict[str, Disposition]) -> Vote:
    """The first option is against the proof. Only the others must be well formed."""
    options, against = options | {Verdict.COULD_NOT_TELL: Disposition.OPEN}, next(iter(options))
    said = against if objects(content, (against,)) else choice(content, "verdict", options)
    return Vote(disposition=options[said], reason=last_text(content, "assessment"))


async def _poll(
    desk: Desk,
    key: str,
    role: Role,
    draft: Draft,
    questions: Sequence[Finding],
    parse: Callable[[str], list[Vote]],
    /,
    **values: object,
) -> tuple[Adjudication, ...]:
    """Ask readers until each of the questions has its majority. A reader votes on all of them."""
    endpoint, voters = await _endpoint_for(desk, role, questions[0]), desk.settings.gate.adjudicators
    template = "adjudicate_person" if questions[0].from_person else None
    unanswered: list[str] = []

    async def ballot(number: int) -> list[Vote]:
        asked_before = desk.journal.starting_with(Attempt, f"{key}#{number}@")
        call = fresh_call(
            desk, f"{key}#{number}", role, draft, template=template, endpoint=endpoint, **values
        )
        try:
            return (await converse(desk, call, parse))[0]
        except NO_ANSWER as error:
            unanswered.extend([] if asked_before else [str(error)])
            return [Vote(disposition=None, reason=str(error))] * len(questions)

    ballots = await all_of(map(ballot, range(1, voters // 2 + 2)))
    while any(majority(votes, voters) is None for votes in zip(*ballots, strict=True)):
        if len(unanswered) > voters:
            raise no_verdict(desk, key, endpoint, unanswered[-1])
        ballots.append(await ballot(len(ballots) + 1))
    return tuple(
        Adjudication(sha256=draft.sha256, finding=finding, votes=votes, disposition=majority(votes, voters))
        for finding, votes in zip(questions, zip(*ballots, strict=True), strict=True)
    )


async def _endpoint_for(desk: Desk, role: Role, finding: Finding) -> str:
    named = desk.settings.roles.get(role) or desk.settings.roles.get("adjudicate")
    barred = {screening.endpoint for screening in await desk.screened() if screening.barred}
    if named is not None and named.endpoint is not None and named.endpoint not in barred:
        return named.endpoint
    return (await judges_of(desk, finding.family))[0]
