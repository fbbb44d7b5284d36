"""The flow of one problem. It is a deployment, because only a deployment's runs have Retry in the UI."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

from prefect import flow
from prefect.client.schemas.objects import FlowRun, State, StateType
from prefect.context import FlowRunContext
from prefect.exceptions import Pause
from prefect.settings import get_current_settings

from qedflow.core.errors import QedflowError
from qedflow.core.imports import loading
from qedflow.core.journal.recorder import Recorder
from qedflow.core.journal.records import Status, Stop
from qedflow.core.output.folder import OutputFolder
from qedflow.flows.prefect.api import PROBLEM_FLOW, PrefectApi, PrefectUnavailableError, Shown, shown_as
from qedflow.flows.prefect.host import served_root
from qedflow.flows.run.stops import CANCELLED, DELETED, INTERRUPTED


@flow(name=PROBLEM_FLOW, persist_result=False)
async def problem(run: str, problem: str) -> State[Any]:
    """One problem of a run. Retry replays its journal, and repeats no finished call.

    Args:
        run: The run's output folder, relative to the served folder.
        problem: The problem's file name, without `.tex`.
    """
    # Here, so that the runner, which only registers this flow, does not hold it too.
    with loading():
        from qedflow.flows.prefect.problem_page import ProblemPage
        from qedflow.flows.prefect.problem_work import ProblemWork, begun

    folder, flow_run = OutputFolder(served_root() / run), this_run()

    async def why_terminated() -> Status:
        return DELETED if page.deleted else await termination_cause(flow_run)

    async with aclosing(PrefectApi(str(get_current_settings().api.url), os.environ)) as api:
        page = ProblemPage(api, str(flow_run.id), str(flow_run.deployment_id), folder, problem)
        take_over_pause(page.clicked.set)
        await page.read_history()
        work = begun.get(None) or ProblemWork(folder, problem)
        work.why_terminated = why_terminated
        shown = await work.show_on(page)
    if shown.type == "PAUSED":  # As Prefect's own suspend_flow_run ends a process.
        raise Pause(state=State(type=StateType.PAUSED, name=shown.name))
    return final_state(shown)


def take_over_pause(on_click: Callable[[], None]) -> None:
    """Prefect would end the process at its next task, and so lose the calls in flight, which are paid for."""
    loop = asyncio.get_running_loop()
    if (request := getattr(FlowRunContext.get(), "flow_run_suspension_request", None)) is not None:
        request.mark_requested = lambda _: loop.call_soon_threadsafe(on_click)


async def shown_in_prefect(work: Callable[..., Awaitable[Status]]) -> State[Any]:
    """``work`` is given a maker of executors, and a way to ask why it was told to stop."""
    with loading():
        from qedflow.flows.prefect.executor import PrefectExecutor

    executors: list[PrefectExecutor] = []

    def make_executor(recorder: Recorder) -> PrefectExecutor:
        executors.append(PrefectExecutor(recorder))
        return executors[0]

    try:
        status = await work(make_executor, partial(termination_cause, this_run()))
    except QedflowError as error:
        status = Status(stop=Stop.ERROR, reason=str(error))
    for executor in executors:
        await executor.flush(patience=3)
    return final_state(shown_as(status))


def this_run() -> FlowRun:
    context = FlowRunContext.get()
    assert context is not None and context.flow_run is not None
    return context.flow_run


def final_state(shown: Shown) -> State[Any]:
    # Prefect wants an exception with a state that is not Completed.
    data = None if shown.type == "COMPLETED" else QedflowError(shown.message)
    return State(type=StateType(shown.type), name=shown.name, message=shown.message, data=data)


async def termination_cause(run: FlowRun) -> Status:
    """Cancel in the UI, of this problem or of its parent, and a shutdown all arrive as SIGTERM."""
    with suppress(PrefectUnavailableError, TimeoutError):
        api = PrefectApi(str(get_current_settings().api.url), os.environ)
        async with aclosing(api), asyncio.timeout(1):
            found = await api.runs_by_id([str(run.id)])
            if any(seen.cancelled_by_operator for seen in found):
                return CANCELLED
            if not found and await api.has_deployment(str(run.deployment_id)):
                return DELETED
            if run.parent_task_run_id and run.state:
                parents = await api.runs(task_runs={"id": {"any_": [str(run.parent_task_run_id)]}})
                # A Retry overrules a Cancel that came before it.
                if any(
                    p.cancelled_by_operator and p.changed_at > run.state.timestamp.timestamp()
                    for p in parents
                ):
                    return CANCELLED
    return INTERRUPTED
