"""Planting flaws in copies of a proof, and showing the copies to referees as ordinary requests."""

from collections.abc import Sequence

from qedflow.core.errors import UnparseableError
from qedflow.core.frozen import sha256
from qedflow.core.gate.checks import Check
from qedflow.core.gate.findings import Finding
from qedflow.core.gate.planting import LEAD, Measurement, PlantedFlaw, Planting
from qedflow.core.gate.quotations import locate
from qedflow.core.gate.terms import GateTerms
from qedflow.core.journal.records import StepResult
from qedflow.core.search.drafts import Draft
from qedflow.tasks.check.reading import NO_ANSWER
from qedflow.tasks.check.review import RefereeBrief, read_as_referee
from qedflow.tasks.conversation import converse, fresh_call
from qedflow.tasks.desk import Desk, step
from qedflow.tasks.replies import elements, last_text

_FLAWS_IN_A_REPLY = LEAD + 1
_NEAR = 400
"""Characters. An objection this close to a planted flaw is taken to be about it."""


@step("plant flaws", void_on=NO_ANSWER)
async def plant(
    desk: Desk, key: str, draft: Draft, earlier: Sequence[PlantedFlaw], after: StepResult
) -> Planting:
    text = desk.journal.text(draft.sha256)

    def parse(content: str) -> dict[str, PlantedFlaw]:
        copies = dict(filter(None, (_copy(text, flaw.text) for flaw in elements(content, "flaw"))))
        if not copies:
            raise UnparseableError("no <flaw> changes a passage that is in the manuscript")
        return copies

    call = fresh_call(desk, key, "plant", draft, count=_FLAWS_IN_A_REPLY, earlier=earlier)
    copies, _ = await converse(desk, call, parse)
    await desk.recorder.commit([], list(copies))
    return Planting(flaws=tuple(copies.values()))


def _copy(text: str, flaw: str) -> tuple[str, PlantedFlaw] | None:
    original, replacement = (last_text(flaw, tag).replace("&lt;", "<") for tag in ("original", "replacement"))
    start = text.find(original)
    if not original or start < 0 or original.split() == replacement.split():
        return None
    copy = text[:start] + replacement + text[start + len(original) :]
    return copy, PlantedFlaw(copy_sha256=sha256(copy), start=start, replacement=replacement)


@step("planted flaw")
async def read_copy(
    desk: Desk,
    key: str,
    draft: Draft,
    flaw: PlantedFlaw,
    terms: GateTerms,
    brief: RefereeBrief,
    after: Planting,
) -> Check:
    check = await read_as_referee(
        desk, key, draft.model_copy(update={"sha256": flaw.copy_sha256}), terms, brief
    )
    copy = desk.journal.text(flaw.copy_sha256)
    caught = any(_is_about(finding, flaw, copy) for finding in check.findings)
    return check.model_copy(update={"role": "planted", "caught": caught or (False if check.passed else None)})


def other_objections(reading: Check, flaw: PlantedFlaw, copy: str) -> list[Finding]:
    """Those that quote text away from the planted passage, which the copy shares with the proof."""
    return [it for it in reading.findings if it.blocking and not _is_about(it, flaw, copy)]


def _is_about(finding: Finding, flaw: PlantedFlaw, copy: str) -> bool:
    if not (finding.blocking or finding.repair):
        return False  # A slip is never looked at again, so the flaw would have shipped.
    if (span := locate(finding.quote, copy)) is None:
        return finding.blocking
    margin = _NEAR * finding.blocking
    return span.start - margin <= flaw.start + len(flaw.replacement) and flaw.start <= span.end + margin


@step("measurement")
async def measurement(desk: Desk, key: str, family: str, readings: Sequence[Check]) -> Measurement:
    return tally(family, readings)


def tally(family: str, readings: Sequence[Check]) -> Measurement:
    results = [reading.caught for reading in readings]
    return Measurement(
        family=family,
        models=tuple(dict.fromkeys(reading.model for reading in readings if reading.model)),
        shown=len(results),
        caught=results.count(True),
        missed=results.count(False),
    )
