"""A problem's work as its flow run shows it. The work may begin before that flow run does."""

import asyncio
import contextvars
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from qedflow.core.errors import QedflowError
from qedflow.core.journal.recorder import Recorder
from qedflow.core.journal.records import Status, Stop
from qedflow.core.output.folder import OutputFolder
from qedflow.core.ports import Executor
from qedflow.flows.prefect.api import Shown
from qedflow.flows.prefect.early_steps import EarlyExecutor
from qedflow.flows.prefect.executor import PrefectExecutor
from qedflow.flows.prefect.problem_page import ProblemPage
from qedflow.flows.problem.process import interrupted, run_problem

begun: contextvars.ContextVar["ProblemWork"] = contextvars.ContextVar("begun")
"""Set in a process that did not wait for its flow run."""


class ProblemWork:
    def __init__(self, folder: OutputFolder, stem: str) -> None:
        self.why_terminated: Callable[[], Awaitable[Status]] = interrupted
        self._early = EarlyExecutor()
        self._executor: PrefectExecutor | None = None
        self._recorder: Recorder | None = None
        self._flow: tuple[ProblemPage, contextvars.Context] | None = None
        self._decided = asyncio.Event()
        """Whether it will be shown is known."""
        self.status = asyncio.create_task(self._run(folder, stem))

    @property
    def is_shown(self) -> bool:
        return self._flow is not None

    async def show_on(self, page: ProblemPage) -> Shown:
        """Call inside the flow. It returns the state to end in."""
        self._flow = page, contextvars.copy_context()
        self._begin_showing()
        self._decided.set()
        try:
            status = await self.status
        finally:
            page.stop_following()
        flushing = [self._executor.flush(patience=3)] if self._executor else []
        ending = asyncio.create_task(page.end(status))
        await asyncio.gather(ending, *flushing)
        return ending.result()

    def go_on_unshown(self) -> None:
        self._early.never_show()
        self._decided.set()

    async def _run(self, folder: OutputFolder, stem: str) -> Status:
        try:
            return await run_problem(folder, stem, self._executor_for, lambda: self.why_terminated())
        except QedflowError as error:
            return Status(stop=Stop.ERROR, reason=str(error))

    @asynccontextmanager
    async def _executor_for(self, recorder: Recorder) -> AsyncIterator[Executor]:
        self._recorder = recorder
        self._begin_showing()
        yield self._early
        await self._decided.wait()  # The answer is exported, but showing a step needs the open journal.
        await self._early.caught_up()

    def _begin_showing(self) -> None:
        if self._flow is not None and self._recorder is not None:
            page, context = self._flow
            page.begin(self._recorder)
            self._executor = context.run(PrefectExecutor, self._recorder, shown_before=page.has_tasks)
            self._early.show_with(self._executor, context)
