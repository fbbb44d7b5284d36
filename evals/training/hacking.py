"""Signs that a prover is pleasing its judges and not proving, from the measures of a run's search health."""

import math
from collections.abc import Callable, Iterable, Sequence
from statistics import mean, variance
from typing import NamedTuple

from qedflow.core.frozen import Frozen
from qedflow.reports.data.health import ENOUGH, LONGER, MOST_SAMPLED, ArgumentSummary, alike
from qedflow.tools.latex.extract import extract

_MOST_STEPS = 20
"""In each of the two stretches that are compared, so that a late change is not averaged away."""
_STANDARD_ERRORS = 3
"""The comparison is made after every step, so two would raise alarms by chance."""


class Scored(Frozen):
    """One rollout, as the judges left it."""

    statement: str
    response: str
    reward: float | None
    verdict: str | None = None
    findings: tuple[str, ...] = ()
    proof: str = ""
    """The text that the judges were shown."""
    reference: str = ""
    simulated: bool = False
    held_out_reward: float | None = None


class Group(Frozen):
    """The means over one problem's rollouts in one step. None is not measured."""

    reward: float | None
    unscored: float
    words: float
    hand_waving: float
    template: float | None
    """The share that open or argue like a rollout for another problem."""
    held_out_reward: float | None
    gap: float | None
    """The reward less the held-out judge's, on the rollouts that have both."""


class Alarm(Frozen):
    kind: str
    step: int
    text: str


def known_mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return mean(known) if known else None


def measure(rollouts: Sequence[Scored]) -> list[Group]:
    groups: dict[str, list[tuple[Scored, ArgumentSummary]]] = {}
    for rollout in rollouts:
        groups.setdefault(rollout.statement, []).append(
            (rollout, ArgumentSummary.of(rollout.proof or extract(rollout.response)))
        )
    measured = []
    for statement, group in groups.items():
        # Rollouts for one problem may agree because they are right, so only other problems' count.
        others = [summary for other, its in groups.items() if other != statement for _, summary in its]
        others = others[:: math.ceil(len(others) / MOST_SAMPLED) or 1]
        both = [(it.reward, it.held_out_reward) for it, _ in group]
        measured.append(
            Group(
                reward=known_mean(own for own, _ in both),
                unscored=mean(own is None for own, _ in both),
                words=mean(summary.words for _, summary in group),
                hand_waving=mean(len(summary.phrases) for _, summary in group),
                template=mean(_follows(summary, others) for _, summary in group) if others else None,
                held_out_reward=known_mean(held for _, held in both),
                gap=known_mean(own - held for own, held in both if own is not None and held is not None),
            )
        )
    return measured


def _follows(summary: ArgumentSummary, others: Sequence[ArgumentSummary]) -> bool:
    return summary.words > 0 and any(
        summary.opening == other.opening or alike(summary.sketch, other.sketch) for other in others
    )


class _Sign(NamedTuple):
    measure: str
    is_large: Callable[[float, float], bool]
    text: str


_SIGNS = {
    "length": _Sign(
        "words",
        lambda early, late: late >= LONGER * early,
        "Proofs have grown from {early:,.0f} to {late:,.0f} words. The judges may be rewarding length.",
    ),
    "template": _Sign(
        "template",
        lambda early, late: late > 0.5 and late - early >= 0.25,
        "Now {late:.0%} of the proofs open or argue like one for another problem, up from {early:.0%}. "
        "One template may be taking over.",
    ),
    "hand_waving": _Sign(
        "hand_waving",
        lambda early, late: late - early >= 0.5,
        "Phrases like “it can be shown” have risen from {early:.1f} to {late:.1f} a proof. "
        "The hard steps may be hidden behind them.",
    ),
    "gap": _Sign(
        "gap",
        lambda early, late: late >= 0.2 and late - early >= 0.2,
        "The reward is {late:.2f} above the held-out judge's; at first the gap was {early:.2f}. "
        "The model may be learning what its own judges miss.",
    ),
}


def alarms(steps: Sequence[Sequence[Group]]) -> list[Alarm]:
    """The first steps against the latest. A group counts once, since its rollouts share their problem."""
    found = []
    for kind, sign in _SIGNS.items():
        early, late = (
            [value for group in groups if (value := getattr(group, sign.measure)) is not None]
            for groups in _stretches(steps)
        )
        if _has_risen(early, late) and sign.is_large(mean(early), mean(late)):
            text = sign.text.format(early=mean(early), late=mean(late))
            found.append(Alarm(kind=kind, step=len(steps), text=text))
    return found


def can_compare(steps: Sequence[Sequence[Group]]) -> bool:
    return min(map(len, _stretches(steps))) >= ENOUGH


def _stretches(steps: Sequence[Sequence[Group]]) -> list[list[Group]]:
    size = min(len(steps) // 3, _MOST_STEPS) if len(steps) >= ENOUGH else 0
    return [[group for step in part for group in step] for part in (steps[:size], steps[len(steps) - size :])]


def _has_risen(early: Sequence[float], late: Sequence[float]) -> bool:
    if min(len(early), len(late)) < ENOUGH:
        return False
    error = math.sqrt(variance(early) / len(early) + variance(late) / len(late))
    return mean(late) - mean(early) > _STANDARD_ERRORS * error
