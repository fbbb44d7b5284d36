"""Groups of steps as task runs that run nothing. Prefect's graph folds the steps into them.

They are reported as Prefect's own engine reports a task, by events, so no step ever waits for one.
"""

import asyncio
import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from uuid import UUID, uuid5

from prefect.client.schemas.objects import State, StateDetails, StateType, TaskRun, TaskRunResult
from prefect.utilities.engine import emit_task_run_state_change_event, link_state_to_task_run_result

from qedflow.core.journal.records import StepResult
from qedflow.flows.prefect.grouping import Group, Grouping

log = logging.getLogger(__name__)

_REPORT_SECONDS = 2
"""So the moment between two steps is not reported as an end and a new start."""


@dataclass
class GroupHandle:
    """A task that is given one is drawn inside that group."""

    id: UUID


@dataclass
class _Bar:
    group: Group
    handle: GroupHandle
    parent: "_Bar | None"
    started_at: float
    ended_at: float = 0
    running: int = 0
    failed: set[str] = field(default_factory=set)
    newest: "_Bar | None" = None
    reported: tuple[str, StateType, float] | None = None
    has_ended: bool = False

    @property
    def state(self) -> StateType:
        """A batch goes by its newest member, or one failed call would turn a day's work red."""
        if self.running:
            return StateType.RUNNING
        if self.newest is not None:
            return self.newest.state
        return StateType.FAILED if self.failed else StateType.COMPLETED


class GroupTasks:
    def __init__(self, flow_run: UUID, finished: Iterable[StepResult], *, shown_before: bool) -> None:
        """Ids and numbers follow from the journal, so a Retry goes on in the same groups."""
        self._flow_run, self._grouping = flow_run, Grouping()
        self._bars: dict[Group, _Bar] = {}
        self._changed: set[Group] = set()
        self._timer: asyncio.TimerHandle | None = None
        for step in finished:
            if not shown_before:
                self._grouping.place(step.key)
                continue
            for bar in self._around(step.key):
                bar.started_at, bar.has_ended = min(bar.started_at, step.started_at or step.at), True

    @contextmanager
    def holding(self, key: str) -> Iterator[GroupHandle | None]:
        """While a step runs. An error that passes through marks its group as failed."""
        bars = self._around(key)
        for bar in bars:
            bar.running += 1
            bar.failed.discard(key)
            if bar.reported is None:  # Or its steps would show outside it at first.
                self._report(bar)
        self._report_soon(bars)
        try:
            yield bars[-1].handle if bars else None
        except Exception:
            for bar in bars[-1:]:
                bar.failed.add(key)
            raise
        finally:
            for bar in bars:
                bar.running, bar.ended_at = bar.running - 1, time.time()
            self._report_soon(bars)

    def flush(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        changed, self._changed, self._timer = self._changed, set(), None
        for group in changed:
            self._report(self._bars[group])

    def _around(self, key: str) -> list[_Bar]:
        bars: list[_Bar] = []
        for group in self._grouping.place(key):
            parent = bars[-1] if bars else None
            if group not in self._bars:
                handle = GroupHandle(uuid5(self._flow_run, repr(tuple(group))))
                # Prefect takes a task that is given a running task's result to be part of that task.
                link_state_to_task_run_result(self._state(handle, StateType.RUNNING), handle)
                bar = self._bars[group] = _Bar(group, handle, parent, time.time())
                if parent and (parent.newest is None or parent.newest.group < group):
                    parent.newest = bar
            bars.append(self._bars[group])
        return bars

    def _report_soon(self, bars: Iterable[_Bar]) -> None:
        self._changed.update(bar.group for bar in bars)
        self._timer = self._timer or asyncio.get_running_loop().call_later(_REPORT_SECONDS, self.flush)

    def _report(self, bar: _Bar) -> None:
        label = self._grouping.label(bar.group, outermost=bar.parent is None)
        bar.has_ended |= not bar.running
        # Prefect cannot forget an end, so that of a group that runs again is moved along.
        end = (time.time() if bar.running else bar.ended_at) if bar.has_ended else 0
        if bar.reported == (label, bar.state, end):
            return
        bar.reported, start = (label, bar.state, end), datetime.fromtimestamp(bar.started_at, UTC)
        try:
            run = TaskRun(
                id=bar.handle.id,
                name=label,
                flow_run_id=self._flow_run,
                task_key="group",
                dynamic_key=str(bar.handle.id),
                task_inputs={"__parents__": [TaskRunResult(id=bar.parent.handle.id)]} if bar.parent else {},
                run_count=1,
                expected_start_time=start,
                start_time=start,
                end_time=datetime.fromtimestamp(end, UTC) if end else None,
                total_run_time=datetime.fromtimestamp(end or bar.started_at, UTC) - start,
            )
            emit_task_run_state_change_event(run, None, self._state(bar.handle, bar.state))
        except Exception:
            log.exception("Prefect could not show %s; going on without it.", label)

    def _state(self, handle: GroupHandle, kind: StateType) -> State[None]:
        return State(type=kind, state_details=StateDetails(task_run_id=handle.id, flow_run_id=self._flow_run))
