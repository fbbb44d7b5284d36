"""The queue of a run's problems: who starts next, for how long, and what follows an end. It does no I/O."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum, auto
from typing import NamedTuple

from qedflow.core.clock import Deadline
from qedflow.core.config.settings import RunSettings
from qedflow.core.journal.problem_state import ProblemState
from qedflow.core.journal.records import Status, Stop
from qedflow.flows.run.stops import CANCELLED, INTERRUPTED
from qedflow.reports.data.view import ProblemView

_MOST_DEATHS = 8
_SHORTEST_SHARE = 20.0
KEEPS_DYING = Status(
    stop=Stop.ERROR, reason=f"Its process died {_MOST_DEATHS} times without finishing a step."
)


class WorkerState(Enum):
    """What a backend sees of a problem's process. Only the journal says how the problem itself stands."""

    WAITING = auto()
    """Asked for, and not yet given a process."""
    STARTED = auto()
    """It has a process, which does not hold the problem."""
    WORKING = auto()
    ENDED = auto()
    CANCELLED = auto()


class _Start(NamedTuple):
    """How many statuses and steps the journal had, so that later ones are known to be this start's."""

    statuses: int
    steps: int
    ours: bool


def share_of(time_left: float, queued: int, places: int) -> float | None:
    """The time for the first of ``queued`` problems, or None if no other will need its place."""
    per_place = math.ceil(queued / places)
    return max(time_left / per_place, _SHORTEST_SHARE) if per_place > 1 else None


def wait_after_failure(failures: int) -> float:
    return min(2.0 * 2.0 ** min(failures, 6), 120)


class ProblemQueue:
    """Problems go by their stems. Whoever holds ``problems`` keeps them up to date."""

    def __init__(
        self, problems: Mapping[str, ProblemView], stems: Iterable[str], run: RunSettings, deadline: Deadline
    ) -> None:
        self.waiting = dict.fromkeys(stems, 0.0)
        """In order, each with the time before which it must not start."""
        self.started: dict[str, _Start] = {}
        self.held: set[str] = set()
        """They wait, and do not start: a person has paused them, or is replacing their statements."""
        self.priorities: dict[str, int] = {}
        self.deadline = deadline
        self.wait_after_death: Callable[[int], float] = float
        """Seconds, by the number of deaths in a row."""
        self.wants_spare_place: Callable[[ProblemState], bool] = lambda _: False
        """Asked of each accepted problem. It then starts once more, when no other is waiting."""
        self.rounds = 0
        """It grows while the supervisor is alive, and not hung."""
        self._problems = problems
        self._run = run
        self._spare: dict[str, bool] = {}
        """Those that wanted a spare place, and whether each still waits for it."""
        self._deaths: Counter[str] = Counter()
        self._failures: Counter[str] = Counter()
        self._shares_used: Counter[str] = Counter()

    @property
    def unfinished(self) -> set[str]:
        return {*self.waiting, *self.started}

    def add(self, stem: str) -> None:
        """A new problem, or one that has work again."""
        if stem not in self.started:
            self.waiting.setdefault(stem, 0.0)

    def due(self, now: float) -> Iterator[tuple[str, float | None]]:
        """Those to start, with their shares of the time. Call ``begin`` for each before taking the next."""
        left = self.deadline.work_ends_at - now
        ready = [stem for stem, at in self.waiting.items() if at <= now and stem not in self.held]
        for stem in sorted(ready, key=self._rank):
            if left <= 0 or len(self.started) >= self._run.max_live:
                return
            # Those that have had a share more than this one get only what it and its peers leave.
            others = self.waiting.keys() - self.held
            peers = sum(self._shares_used[other] <= self._shares_used[stem] for other in others)
            yield stem, share_of(left, peers, self._run.max_live)
        for stem in [stem for stem, waits in self._spare.items() if waits and stem not in self.held]:
            if left <= 0 or len(self.started) >= self._run.max_live or self.waiting.keys() - self.held:
                return
            yield stem, None

    def seconds_until_due(self, now: float) -> float | None:
        moments = (*self.waiting.values(), self.deadline.work_ends_at)
        return min((at - now for at in moments if at > now), default=None)

    def begin(self, stem: str, found: WorkerState | None = None) -> None:
        """``found`` is given for a process that someone else started: a Retry, or an earlier supervisor."""
        state = self._problems[stem].state
        underway = found is WorkerState.WORKING and state.status is not None and state.status.stop is None
        self.started[stem] = _Start(len(state.statuses) - underway, len(state.steps), ours=found is None)
        self.waiting.pop(stem, None)
        if stem in self._spare:
            self._spare[stem] = False

    def observe(self, workers: Mapping[str, WorkerState], now: float) -> dict[str, Status]:
        """Returns those that ended without saying why, with the cause. Each stays until it is settled."""
        self.rounds += 1
        for stem, found in workers.items():
            if stem not in self.started and found in (WorkerState.WAITING, WorkerState.WORKING):
                self.begin(stem, found)
        lost = {}
        for stem, start in list(self.started.items()):
            worker, problem = workers.get(stem), self._problems[stem]
            status = problem.state.status if len(problem.state.statuses) > start.statuses else None
            if worker is WorkerState.WORKING:
                continue
            if problem.damage is not None:
                lost[stem] = INTERRUPTED
            elif status is not None and status.stop not in (None, Stop.INTERRUPTED):
                self.settle(stem, status, now)
            elif worker is WorkerState.CANCELLED:
                lost[stem] = CANCELLED
            elif worker is WorkerState.ENDED or (worker is WorkerState.STARTED and status is not None):
                lost[stem] = KEEPS_DYING if self._deaths_with_this(stem) >= _MOST_DEATHS else INTERRUPTED
        return lost

    def starts_again(self, status: Status) -> bool:
        return status.stop in (Stop.SHARE, Stop.INTERRUPTED, Stop.PAUSED) or (
            status.stop is Stop.ERROR and self._run.contest and not status.lasting
        )

    def settle(self, stem: str, status: Status, now: float) -> None:
        """A start has ended for this reason."""
        self._deaths[stem] = self._deaths_with_this(stem) if status.stop is Stop.INTERRUPTED else 0
        # Someone else's process may have read the deadline before an --extend.
        early = not self.started.pop(stem).ours and status.stop is Stop.DEADLINE
        if status.stop is Stop.ACCEPTED and self.wants_spare_place(self._problems[stem].state):
            self._spare.setdefault(stem, True)
        if self._problems[stem].damage is not None or not (self.starts_again(status) or early):
            return
        if status.stop is Stop.INTERRUPTED:
            self.waiting = {stem: now + self.wait_after_death(self._deaths[stem]), **self.waiting}
        elif status.stop is Stop.ERROR:
            self._failures[stem] += 1
            self.waiting[stem] = now + wait_after_failure(self._failures[stem])
        else:
            self._shares_used[stem] += status.stop is Stop.SHARE
            self.waiting[stem] = 0.0

    def _rank(self, stem: str) -> tuple[int, int]:
        """Priority decides among those that have had as many shares, so that it starves no problem."""
        return (self._shares_used[stem], -self.priorities.get(stem, 0)) if self.priorities else (0, 0)

    def _deaths_with_this(self, stem: str) -> int:
        progressed = len(self._problems[stem].state.steps) > self.started[stem].steps
        return 0 if progressed else self._deaths[stem] + 1
