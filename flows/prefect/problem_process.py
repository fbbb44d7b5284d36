"""A problem's process that the supervisor forked. It works at once, and joins its flow run when told which.

The supervisor sends one line: the flow run's id. An empty line, then or later, says that Prefect is given up.
"""

import asyncio
import logging
import socket
import sys
from contextlib import nullcontext
from pathlib import Path
from uuid import UUID

import prefect.task_engine  # Or each process would import these at its first step.
import prefect.utilities.visualization  # noqa: F401
from prefect import flow_engine, get_client
from prefect.client.schemas.objects import State
from prefect.exceptions import Abort, Pause
from prefect.states import Pending

from qedflow.core.output.folder import OutputFolder
from qedflow.flows.prefect.api import STARTING
from qedflow.flows.prefect.pausing import PauseSwitch
from qedflow.flows.prefect.problem_flow import problem
from qedflow.flows.prefect.problem_work import ProblemWork, begun

log = logging.getLogger(__name__)

_LAST_STATE_SECONDS = 10


def main(channel: socket.socket, root: str, stem: str) -> None:
    # The engine would take SIGTERM away from the work, and could then stop it between a reply and its commit.
    vars(flow_engine)["capture_sigterm"] = nullcontext
    if not asyncio.run(_work(channel, OutputFolder(Path(root)), stem)):
        sys.exit(1)  # So the supervisor shows how it ended.


async def _work(channel: socket.socket, folder: OutputFolder, stem: str) -> bool:
    """Whether its flow run shows how it ended."""
    lines, _keep_open = await asyncio.open_unix_connection(sock=channel)
    begun.set(work := ProblemWork(folder, stem))
    flow = asyncio.create_task(_run_flow((await lines.readline()).decode().strip(), work, folder, stem))
    await asyncio.wait([flow, asyncio.create_task(lines.readline())], return_when=asyncio.FIRST_COMPLETED)
    work.go_on_unshown()
    await work.status
    await asyncio.wait([flow], timeout=_LAST_STATE_SECONDS)
    return work.is_shown and flow.done() and flow.result()


async def _run_flow(flow_run_id: str, work: ProblemWork, folder: OutputFolder, stem: str) -> bool:
    """Whether Prefect took its last state. After a Cancel, it takes only Cancelled."""
    try:
        while flow_run_id:
            async with get_client() as client:
                run = await client.read_flow_run(UUID(flow_run_id))
            try:
                state = await flow_engine.run_flow_async(problem, run, run.parameters, return_type="state")
                return isinstance(state, State) and state.is_final()
            except Pause:
                if work.is_shown:
                    return True
            # The engine met a Pause before the flow could. The work has begun, and must still hear of it.
            name = next(listed.id for listed in folder.read_manifest().problems if listed.stem == stem)
            await asyncio.to_thread(PauseSwitch(folder, name).give, pause=True)
            async with get_client() as client:
                await client.set_flow_run_state(run.id, Pending(name=STARTING.name), force=True)
    except (Exception, Abort):
        log.exception("Prefect could not show this problem; going on without it.")
    return False
