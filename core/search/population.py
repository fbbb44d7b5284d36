"""A population search's candidates, and the choices that follow from their scores."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from statistics import fmean

from qedflow.core.config.settings import PopulationSettings
from qedflow.core.gate.checks import Check, Ruling, Verdict
from qedflow.core.journal.records import StepResult
from qedflow.core.search.breaker import Action, Breaker
from qedflow.core.search.drafts import Draft
from qedflow.core.search.similarity import similarity

_MOST_ROUNDS_AS_PARENT = 3
_CLEARLY_LOWER = 0.5
"""In mean score, on the verdicts' scale of 0 to 3."""


@dataclass(frozen=True)
class Candidate:
    name: str
    draft: Draft
    checks: tuple[Check, ...]
    sketch: Collection[int]
    refusal: Check | Ruling | None = None
    """What stopped it after it had been chosen."""
    is_copy: bool = False
    """Another candidate wrote the same text first, and these are its reviews."""

    @property
    def scores(self) -> list[int]:
        """A void verdict scores as an objection if it made one, and otherwise not at all."""
        verdicts = [
            check.verdict or Verdict.HAS_ERRORS for check in self.checks if check.verdict or check.objects
        ]
        return [verdict.score for verdict in verdicts + [Verdict.HAS_ERRORS] * bool(self.refusal)]

    @property
    def fitness(self) -> int:
        return min(self.scores, default=0)

    @property
    def mean(self) -> float:
        return fmean(self.scores or [0])

    @property
    def passes(self) -> bool:
        return self.draft.complete and self.fitness >= Verdict.MINOR_GAPS.score

    @property
    def critique(self) -> Check | Ruling:
        """The most pessimistic word on it."""
        return self.refusal or min(
            self.checks, key=lambda check: (not check.objects, check.verdict.score if check.verdict else 4)
        )


@dataclass
class Population:
    """It keeps everything. A patch continues its parent's approach; anything else starts a new one."""

    settings: PopulationSettings
    candidates: dict[str, Candidate] = field(default_factory=dict)
    breakers: dict[str, Breaker] = field(default_factory=dict)
    """By approach."""
    since_best: int = 0
    """Candidates since one last beat all the earlier ones."""
    _approaches: dict[str, str] = field(default_factory=dict)
    _ranks: dict[str, tuple[int, float]] = field(default_factory=dict)
    _best: tuple[int, float] = (-1, 0)
    _waiting: dict[str, int] = field(default_factory=dict)
    """Finalists not yet tried, each with the number of candidates that there were when it came."""
    _hashes: set[str] = field(default_factory=set)
    _uses: Counter[str] = field(default_factory=Counter)

    def add(self, candidate: Candidate, patches: str | None = None) -> None:
        name = candidate.name
        self._approaches[name] = self._approaches[patches] if patches else name
        self.since_best += 1
        if candidate.draft.sha256 in self._hashes:
            return  # The same bytes are not a second opinion, and get no second try.
        self._hashes.add(candidate.draft.sha256)
        self._keep(candidate)
        if self._ranks[name] > self._best:
            self._best, self.since_best = self._ranks[name], 0
        if candidate.passes:
            self._waiting[name] = len(self.candidates)

    def refuse(self, name: str, why: Check | Ruling) -> None:
        self._waiting.pop(name, None)
        self._keep(replace(self.candidates[name], refusal=why))

    def _keep(self, candidate: Candidate) -> None:
        self.candidates[candidate.name] = candidate
        self._ranks[candidate.name] = candidate.fitness, candidate.mean

    def approach_of(self, name: str) -> str:
        return self._approaches[name]

    def breaker_of(self, name: str) -> Breaker:
        return self.breakers.get(self._approaches[name]) or Breaker()

    def is_retired(self, name: str) -> bool:
        breaker = self.breakers.get(self._approaches[name])
        return breaker is not None and breaker.action is Action.TRIP

    def parents(self) -> list[Candidate]:
        """The fittest that are not near-duplicates of each other. Among equals, the least used and newest."""
        usable = [
            name
            for name in reversed(self.candidates)
            if self._uses[name] < _MOST_ROUNDS_AS_PARENT and not self.is_retired(name)
        ]
        chosen: list[Candidate] = []
        for name in sorted(usable, key=lambda name: (self._ranks[name], -self._uses[name]), reverse=True):
            candidate = self.candidates[name]
            if all(
                similarity(candidate.sketch, other.sketch) < self.settings.near_duplicate for other in chosen
            ):
                chosen.append(candidate)
            if len(chosen) == self.settings.parents:
                break
        return chosen

    def breed(self) -> list[Candidate]:
        """The next round's parents."""
        parents = self.parents()
        self._uses.update(parent.name for parent in parents)
        return parents

    def finalists(self) -> list[Candidate]:
        """Best first, without any that scored clearly lower, so that no tournament can promote one."""
        ranked = sorted(self._waiting, key=self._ranks.__getitem__, reverse=True)[: self.settings.finalists]
        finalists = [self.candidates[name] for name in ranked]
        return [other for other in finalists if finalists[0].mean - other.mean < _CLEARLY_LOWER]

    def is_ready_for_gate(self, patience: int) -> bool:
        """Two have the top score, or a finalist has waited through ``patience`` candidates."""
        tops = sum(self._ranks[name][0] == Verdict.NO_ERRORS.score for name in self._waiting)
        return tops >= 2 or any(len(self.candidates) - came >= patience for came in self._waiting.values())


class Preference(StepResult):
    row_kind = "step:comparison"

    winner: str | None = None
    """A hash. None for a tie, or no usable reply."""

    def headline(self) -> str:
        return f"prefers draft {self.winner[:8]}" if self.winner else "prefers neither"


class Selection(StepResult):
    """The best-scored finalist beside the one that the tournament chose."""

    row_kind = "step:selection"

    best: str
    chosen: str
    best_score: float
    chosen_score: float

    def headline(self) -> str:
        if self.best == self.chosen:
            return f"chose the best-scored ({self.best_score:.2f})"
        return f"chose one that scored {self.chosen_score:.2f}; the best scored {self.best_score:.2f}"
