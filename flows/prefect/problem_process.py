"""A problem's process that the supervisor forked. It works at once, and joins its flow run when told which.

The supervisor sends one line: the flow run's id. An empty line, then or later, says that Prefect is given up.
"""

import asyncio
import logging
import socket
from contextlib import nullcontext, suppress
from pathlib import Path
from uuid import UUID

import prefect.task_engine  # Or each process would import these at its first step.
import prefect.utilities.visualization  # noqa: F401
from prefect import flow_engine, get_client
from prefect.exceptions import Abort, Pause

from qedflow.core.output.folder import OutputFolder
from qedflow.flows.prefect.problem_flow import problem
from qedflow.flows.prefect.problem_work import ProblemWork, begun

log = logging.getLogger(__name__)

_LAST_STATE_SECONDS = 10


def main(channel: socket.socket, root: str, stem: str) -> None:
    # The engine would take SIGTERM away from the work, and could then stop it between a reply and its commit.
    vars(flow_engine)["capture_sigterm"] = nullcontext
    asyncio.run(_work(channel, OutputFolder(Path(root)), stem))


async def _work(channel: socket.socket, folder: OutputFolder, stem: str) -> None:
    lines, _keep_open = await asyncio.open_unix_connection(sock=channel)
    begun.set(work := ProblemWork(folder, stem))
    flow = asyncio.create_task(_run_flow((await lines.readline()).decode().strip()))
    await asyncio.wait([flow, asyncio.create_task(lines.readline())], return_when=asyncio.FIRST_COMPLETED)
    work.go_on_unshown()
    await work.status
    await asyncio.wait([flow], timeout=_LAST_STATE_SECONDS)


async def _run_flow(flow_run_id: str) -> None:
    if not flow_run_id:
        return
    try:
        async with get_client() as client:
            flow_run = await client.read_flow_run(UUID(flow_run_id))
        with suppress(Pause, Abort):
            await flow_engine.run_flow_async(problem, flow_run, flow_run.parameters, return_type="state")
    except Exception:
        log.exception("Prefect could not show this problem; going on without it.")
