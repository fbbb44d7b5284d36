"""Means with 95% intervals, where only different problems are independent."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

from qedflow.core.frozen import Frozen
from qedflow.evals.intervals import student_t

Scores = Mapping[str, Sequence[float]]
"""Each problem's scores, from -1 to 1, one for each repeat that was graded."""


class Estimate(Frozen):
    value: float
    low: float
    high: float
    problems: int

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0

    def __str__(self) -> str:
        return f"{self.value:+.2f} ({self.low:+.2f} to {self.high:+.2f})"


def mean_score(scores: Scores) -> Estimate | None:
    return _estimate([fmean(repeats) for repeats in scores.values() if repeats], bound=1)


def paired_difference(first: Scores, second: Scores) -> Estimate | None:
    """The second less the first, on the problems that both have scores for."""
    shared = [name for name in first if first[name] and second.get(name)]
    return _estimate([fmean(second[name]) - fmean(first[name]) for name in shared], bound=2)


def _estimate(values: Sequence[float], bound: float) -> Estimate | None:
    """Student's interval, with the scatter of one more problem that went the other way.

    Without it, ten ties would give an interval of no width, though the next problem may well differ.
    """
    if not values:
        return None
    count, mean = len(values), fmean(values)
    half = math.inf
    if count > 1:
        scatter = math.fsum((value - mean) ** 2 for value in values) + min(2, bound + abs(mean)) ** 2
        half = student_t(min(count - 1, 200)) * math.sqrt(scatter / (count - 1) / count)
    return Estimate(value=mean, low=max(-bound, mean - half), high=min(bound, mean + half), problems=count)
