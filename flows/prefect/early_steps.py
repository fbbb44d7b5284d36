"""Steps that begin while Prefect is still starting, and become its tasks afterwards."""

import asyncio
import contextvars
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from prefect import get_run_logger
from prefect.context import FlowRunContext

from qedflow.core.journal.outages import OUTAGE_LOG
from qedflow.core.journal.records import StepResult
from qedflow.core.ports import Executor, S
from qedflow.flows.prefect.executor import MOST_REPLAYS_SHOWN


@dataclass
class _EarlyStep:
    name: str
    key: str
    after: Sequence[str]
    replayed: bool
    news: "asyncio.Queue[logging.LogRecord | StepResult | BaseException]" = field(
        default_factory=asyncio.Queue
    )
    """What it logged, and then how it ended."""
    ended: bool = False
    showing: "asyncio.Task[None] | None" = None

    async def act_out(self) -> StepResult:
        while isinstance(news := await self.news.get(), logging.LogRecord):
            get_run_logger().log(news.levelno, "%s", news.getMessage())
        if isinstance(news, BaseException):
            raise news
        return news


_step: contextvars.ContextVar[_EarlyStep] = contextvars.ContextVar("early_step")


class _ToEarlyStep(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if (step := _step.get(None)) is not None and FlowRunContext.get() is None:
            step.news.put_nowait(record)


_TO_EARLY_STEP = _ToEarlyStep()


class EarlyExecutor:
    """Runs steps at once. From ``show_with`` on, another executor shows those and runs the rest."""

    def __init__(self) -> None:
        logging.getLogger(OUTAGE_LOG).addHandler(_TO_EARLY_STEP)
        self._steps: list[_EarlyStep] | None = []
        self._executor: Executor | None = None
        self._flow_context = contextvars.Context()
        self._catching_up: asyncio.Task[None] | None = None

    def show_with(self, executor: Executor, flow_context: contextvars.Context) -> None:
        steps, self._steps = self._steps or [], None
        self._executor, self._flow_context = executor, flow_context
        self._catching_up = asyncio.create_task(self._show(steps, executor), context=flow_context.copy())

    def never_show(self) -> None:
        self._steps = None

    async def caught_up(self) -> None:
        if self._catching_up is not None:
            await asyncio.shield(self._catching_up)

    async def run(
        self, name: str, key: str, after: Sequence[str], body: Callable[[], Awaitable[S]], *, replayed: bool
    ) -> S:
        if self._executor is not None:
            await self.caught_up()  # Or its edges would have nothing to start from.
            if FlowRunContext.get() is None:  # This asyncio task is older than the flow.
                for variable, value in self._flow_context.items():
                    variable.set(value)
            return await self._executor.run(name, key, after, body, replayed=replayed)
        if self._steps is None or (replayed and len(self._steps) > MOST_REPLAYS_SHOWN):
            return await body()
        self._steps.append(step := _EarlyStep(name, key, after, replayed))
        token = _step.set(step)
        try:
            step.news.put_nowait(result := await body())
        except (Exception, asyncio.CancelledError) as error:
            step.news.put_nowait(error)
            raise
        finally:
            _step.reset(token)
            step.ended = True
            if step.showing is not None:
                await asyncio.wait([step.showing])
        return result

    async def _show(self, steps: Sequence[_EarlyStep], executor: Executor) -> None:
        async def show(step: _EarlyStep) -> None:
            with suppress(Exception, asyncio.CancelledError):  # Its caller has had the error.
                await executor.run(step.name, step.key, step.after, step.act_out, replayed=step.replayed)

        for step in steps:
            step.showing = asyncio.create_task(show(step))
            if step.ended:
                await step.showing
