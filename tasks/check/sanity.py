"""The sanity check: contexts that have not seen the proof test its statements, and prove one again."""

import re
from collections.abc import Sequence
from functools import partial

from qedflow.core.errors import UnparseableError
from qedflow.core.gate.checks import Check, Verdict
from qedflow.core.gate.findings import Finding
from qedflow.core.gate.quotations import located
from qedflow.core.gate.scope import Claimed
from qedflow.core.journal.records import StepResult
from qedflow.core.search.drafts import Draft
from qedflow.tasks.check.reading import NO_ANSWER, judge
from qedflow.tasks.computing import algebra_tools
from qedflow.tasks.conversation import converse, fresh_call
from qedflow.tasks.desk import Desk, step
from qedflow.tasks.replies import last_text, read_judgement, read_report, texts_of, without

_MOST_LEMMAS = 8
_LEMMAS_IN_A_TEST = 4
_SUBJECT = 200
_REPROVED = {"proved": Verdict.NO_ERRORS, "disproved": Verdict.HAS_ERRORS}


@step("claim", void_on=NO_ANSWER)
async def state_claim(desk: Desk, key: str, draft: Draft, after: StepResult) -> Claimed:
    def parse(content: str) -> Claimed:
        claims, lemmas, hardest = (_statements(content, tag) for tag in ("claim", "lemma", "hardest"))
        if not claims:
            raise UnparseableError("the reply has no <claim>")
        return Claimed(
            statement=[*claims][-1],
            lemmas=tuple(lemmas)[:_MOST_LEMMAS],
            hardest="".join([*hardest][-1:]),
            places=claims | lemmas | hardest,
        )

    return (await converse(desk, fresh_call(desk, key, "claim", draft), parse))[0]


def _statements(content: str, tag: str) -> dict[str, str]:
    """Each with its quotation."""
    quoted = {without(text, "quote"): last_text(text, "quote") for text in texts_of(content, tag)}
    return {statement: quote for statement, quote in quoted.items() if statement}


def tests_of(claimed: Claimed) -> list[Sequence[str]]:
    """The statements for each tester. Lemmas have their own, or the main claim takes all the care."""
    starts = range(0, len(claimed.lemmas), _LEMMAS_IN_A_TEST)
    return [(), *(claimed.lemmas[start : start + _LEMMAS_IN_A_TEST] for start in starts)]


@step("sanity check")
async def sanity_check(desk: Desk, key: str, draft: Draft, claimed: Claimed, lemmas: Sequence[str]) -> Check:
    """Of these lemmas, or with none of the main claim."""
    has_tools = desk.settings.endpoints[desk.settings.endpoint_for("sanity")].tools
    systems = [tool.name for tool in algebra_tools(desk) if has_tools]
    check = await judge(
        desk,
        key,
        "sanity",
        draft,
        read_report,
        claim=claimed.statement,
        lemmas=lemmas,
        manuscript="",
        systems=systems,
    )
    return _about(desk, check, claimed, lemmas or [claimed.statement])


@step("second proof")
async def reprove(desk: Desk, key: str, draft: Draft, claimed: Claimed) -> Check:
    hardest = claimed.hardest or claimed.statement
    read = partial(read_judgement, kind="mathematics", verdicts=_REPROVED)
    check = await judge(desk, key, "reprove", draft, read, claim=hardest, manuscript="")
    return _about(desk, check, claimed, [hardest])


def _about(desk: Desk, check: Check, claimed: Claimed, statements: Sequence[str]) -> Check:
    """A tester has not seen the manuscript, so its findings are placed where their statements stand."""

    def placed(finding: Finding) -> Finding:
        numbered = dict(enumerate(statements, 1))
        named = re.search(r"[0-9]{1,2}", finding.location) if len(statements) > 1 else None
        statement = numbered.get(int(named[0]) if named else len(statements) == 1, "")
        quote = claimed.places.get(statement) or finding.quote
        return located(finding.model_copy(update={"quote": quote}), desk.journal.text(check.sha256))

    brief = (" ".join(text.split()) for text in statements)
    subject = " / ".join(text if len(text) <= _SUBJECT else f"{text[:_SUBJECT]} [...]" for text in brief)
    return check.model_copy(update={"subject": subject, "findings": tuple(map(placed, check.findings))})
