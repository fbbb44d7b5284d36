"""Which bars of a problem's graph a step goes inside, so that the graph has a dozen rows after a day too."""

import re
from collections import defaultdict
from typing import NamedTuple

_GATE = re.compile(r"(.+?)/(?:gate/|again/|exposition|polish\d|mend\d|vet[-\d]|original-)")
_NUMBERED = {
    "attempt": re.compile(r"(c(\d{1,9})-[a-z]+)/"),
    "round": re.compile(r"(r(\d{1,9}))/"),
    "choice": re.compile(r"(final(\d{1,9}))/"),
}
_TITLES = {
    "attempt": "solve, review, circuit breaker",
    "round": "solve, review, circuit breaker",
    "choice": "pick a finalist",
    "gate": "scope check, referees",
    "branch": "other work",
}


class Group(NamedTuple):
    """The members of a series from ``first`` to ``last``, such as the attempts 11 to 100."""

    series: str
    first: int
    last: int


class Grouping:
    def __init__(self) -> None:
        self._numbers: defaultdict[str, dict[str, int]] = defaultdict(dict)
        self._lineages: dict[Group, str] = {}
        self._highest: dict[Group, int] = {}

    def place(self, key: str) -> list[Group]:
        """The groups around a step, outermost first. None holds more than ten others."""
        if "/" not in key:
            return []
        series, lineage, number = self._member(key)
        groups = [Group(series, number, number)]
        self._lineages[groups[0]] = lineage
        size = 10
        while size < number:
            first = (number - 1) // size * size + 1
            groups.insert(0, Group(series, first, first + size - 1))
            size *= 10
        if number > 1:
            groups.insert(0, Group(series, size // 10 + 1, size))
        for group in groups:
            self._highest[group] = max(number, self._highest.get(group, 0))
        return groups

    def label(self, group: Group, *, outermost: bool) -> str:
        series, first, last = group.series, group.first, self._highest[group]
        name = (
            f"{series} {first}" if first == last else f"{series}{'e' * (series == 'branch')}s {first}-{last}"
        )
        if group in self._lineages and series in ("attempt", "gate", "branch"):
            name += f" ({self._lineages[group]})"
        return f"{name}: {_TITLES[series]}" if outermost else name

    def _member(self, key: str) -> tuple[str, str, int]:
        if at_gate := _GATE.match(key):
            series, lineage = "gate", at_gate[1]
        else:
            for series, pattern in _NUMBERED.items():
                if found := pattern.match(key):
                    return series, found[1], int(found[2])
            series, lineage = "branch", key.partition("/")[0]
        known = self._numbers[series]
        return series, lineage, known.setdefault(lineage, len(known) + 1)
