"""What there is still time for, judging by how long this problem's calls have taken."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

from qedflow.core.chat import Outcome
from qedflow.core.clock import Clock
from qedflow.core.config.settings import GateSettings
from qedflow.core.journal.problem_state import ProblemState
from qedflow.core.journal.records import Attempt

_RECENT = 200
_WRITING = ("solve", "lemma", "polish", "partial")
_UNHURRIED_READINGS = 10
"""Scoring, then each of the gate's checks after the other."""


@dataclass
class TimeBudget:
    """With nothing measured yet, there is time for anything."""

    state: ProblemState
    clock: Clock
    ends_at: float = math.inf

    @property
    def left(self) -> float:
        return self.ends_at - self.clock.now()

    def worked_since(self, moment: float) -> float:
        """Seconds, leaving out those between a problem's last call and its next start."""
        idle = 0.0
        for start in (it.at for it in self.state.statuses if it.stop is None and it.at > moment):
            idle += start - max([moment, *(it.at for it in self.state.attempts if it.at <= start)])
        return self.clock.now() - moment - idle

    def allows_call(self, role: str, endpoint: str) -> bool:
        """False when three quarters of such calls took longer than is left."""
        alike = self._recent(lambda attempt: (attempt.role, attempt.endpoint_name) == (role, endpoint))
        seconds = sorted(attempt.at - attempt.started_at for attempt in alike)
        return len(seconds) < 4 or seconds[len(seconds) // 4] <= self.left

    def allows_attempt(self, gate: GateSettings) -> bool:
        """There is time to write a proof, review it, and put it through a hurried gate."""
        readings = 0 if self.state.in_lean else 1 + (4 if gate.panel else gate.scope)
        return self._typical(writing=True) + readings * self._typical(writing=False) <= self.left

    @property
    def hurried(self) -> bool:
        """Checks should run side by side, though an early failure then saves nothing."""
        return self.left < _UNHURRIED_READINGS * self._typical(writing=False)

    def _typical(self, *, writing: bool) -> float:
        """Seconds for one answer, with its tool turns."""
        alike = self._recent(lambda attempt: (attempt.role in _WRITING) == writing) or self._recent(bool)
        answers = sum("turn" not in attempt.task.partition("#")[2] for attempt in alike)
        return sum(attempt.at - attempt.started_at for attempt in alike) / max(1, answers)

    def _recent(self, wanted: Callable[[Attempt], bool]) -> list[Attempt]:
        recent = islice(reversed(self.state.attempts), _RECENT)
        return [attempt for attempt in recent if attempt.outcome is Outcome.OK and wanted(attempt)]
