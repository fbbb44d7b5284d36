"""The judges' readings of one proof, and the reward that follows from the harshest."""

import itertools
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from qedflow.core.errors import CallFailedError, InputError
from qedflow.core.frozen import sha256
from qedflow.core.gate.checks import ANSWER_CHECK, LEAN_CHECK, Check, Lens, Verdict, verdict_of
from qedflow.core.lean.results import LeanOutcome
from qedflow.core.search.drafts import Draft
from qedflow.evals.reward.rollouts import Reward
from qedflow.tasks.check.reading import judge, replacement
from qedflow.tasks.desk import Desk, all_of, step
from qedflow.tasks.lean.judging import as_check, check_answer, verdict_on
from qedflow.tasks.replies import read_report

REWARDS = {Verdict.NO_ERRORS: 1.0, Verdict.MINOR_GAPS: 0.5}
"""Any other verdict earns what a blank does, so neither a bluff nor obscurity pays."""
_LENSES = (Lens.WHOLE, Lens.LEMMAS)
_ANSWER_CHECKS = 2


def harshest(checks: Sequence[Check], proof: str, simulated: bool) -> Reward:
    worst = max(checks, key=lambda check: (list(Verdict).index(_verdict(check)), len(check.findings)))
    return Reward(
        reward=REWARDS.get(_verdict(worst), 0.0),
        verdict=_verdict(worst),
        findings=worst.findings,
        assessment=worst.assessment,
        proof=proof,
        simulated=simulated,
    )


def _verdict(check: Check) -> Verdict:
    """An objection stands even if its verdict was garbled."""
    return check.verdict or verdict_of(check.findings)


async def read_by_judges(desk: Desk, draft: Draft, judges: Sequence[str], reference: str) -> list[Check]:
    def reading(endpoint: str, number: int) -> Awaitable[Check]:
        template = "reward" if reference else "referee"
        values = {"lens": _LENSES[number % len(_LENSES)], "reference": reference}
        asked = desk.prompt(template, manuscript="", partial=False, **values)
        key = f"{_judge_name(desk, endpoint, asked)}/reading{number + 1}"
        return _answered(desk, key, lambda key: _read(desk, key, draft, endpoint, template, values))

    samples = range(desk.settings.reward.samples)
    return await all_of(reading(endpoint, number) for endpoint in judges for number in samples)


def _judge_name(desk: Desk, endpoint: str, asked: str) -> str:
    """Another model, sampling or prompt is another judge. Another address is not."""
    model, sampling = desk.settings.endpoints[endpoint].model, desk.settings.sampling_for("referee", endpoint)
    sampled = sampling.model_dump_json(exclude={"max_tokens"})
    return sha256(repr((endpoint, model, sampled, desk.prompt("reader"), asked)))[:16]


@step("referee")
async def _read(
    desk: Desk, key: str, draft: Draft, endpoint: str, template: str, values: dict[str, str]
) -> Check:
    lens, reference = values["lens"], values["reference"]
    return await judge(
        desk,
        key,
        "referee",
        draft,
        read_report,
        template=template,
        endpoint=endpoint,
        lens=lens,
        reference=reference,
    )


async def _answered(desk: Desk, key: str, ask: Callable[[str], Awaitable[Check]]) -> Check:
    """A reading that failed earlier is asked for again, once each time that the rollout is scored."""
    for number in itertools.count():
        replayed = desk.journal.find(Check, replacement(key, number)) is not None
        check = await ask(replacement(key, number))
        if not check.fault:
            return check
        if not replayed:
            break
    raise CallFailedError(f"The judge {check.endpoint!r} gave no usable verdict: {check.fault}")


async def check_in_lean(desk: Desk, draft: Draft) -> Check:
    limits = desk.settings.lean.model_dump_json(include={"project", "timeout", "memory_mb"})
    return await _lean(desk, f"lean-{sha256(limits)[:16]}", draft)


@step("lean")
async def _lean(desk: Desk, key: str, draft: Draft) -> Check:
    verdict = await verdict_on(desk, desk.problem.latex, desk.journal.text(draft.sha256))
    if verdict.outcome is LeanOutcome.BAD_STATEMENT:
        raise InputError(f"{verdict.reason} Correct the problem, or lean.project.")
    return as_check(key, draft.sha256, LEAN_CHECK, verdict)


async def read_answer(desk: Desk, draft: Draft, judged: Check) -> list[Check]:
    """Lean accepts an answer that only restates the question, so models read it, as in a run."""
    name = _judge_name(desk, desk.settings.endpoint_for(ANSWER_CHECK), ANSWER_CHECK)
    ask = partial(check_answer, desk, draft=draft, judged=judged)
    return await all_of(_answered(desk, f"{name}/answer{n + 1}", ask) for n in range(_ANSWER_CHECKS))
