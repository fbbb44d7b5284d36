"""Desks with the real TeX, Python sandbox, literature, agent and screening."""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager

from qedflow.core.clock import Clock
from qedflow.core.config.settings import Settings
from qedflow.core.journal.recorder import Recorder
from qedflow.core.output.folder import OutputFolder
from qedflow.core.ports import Broker, Store, Transport
from qedflow.core.steering.inbox import FolderInbox
from qedflow.flows.problem.screening import SharedScreening
from qedflow.serving.client.limits import LearntLimits
from qedflow.serving.client.live_settings import LiveSettings
from qedflow.serving.client.model_client import ModelClient
from qedflow.tasks.desk import Desk
from qedflow.tools.agent.runner import ConfinedAgent
from qedflow.tools.algebra.workbench import Workbench, why_off
from qedflow.tools.latex.compiler import PdfLatex
from qedflow.tools.lean.judge import lean_if_there
from qedflow.tools.literature.library import Library
from qedflow.tools.python.sandbox import PythonSandbox, why_unavailable

DeskFactory = Callable[[Store, Recorder, int], Desk]
"""Takes a problem's store, its recorder and its position in the run."""


@asynccontextmanager
async def real_desks(
    folder: OutputFolder,
    settings: Settings,
    clock: Clock,
    broker: Broker,
    transport: Transport,
    live: LiveSettings | None = None,
    *,
    simulated: bool = False,
) -> AsyncIterator[DeskFactory]:
    """The desks made in one block share their tools."""
    live = live or LiveSettings(settings)
    screening = SharedScreening(folder, settings, clock, live)
    compiler, limits = PdfLatex(settings.latex, folder.state), LearntLimits(folder.limits)
    has_python = settings.tools.python and why_unavailable() is None
    workbench = Workbench(settings, folder.state)
    library = Library(
        settings.literature, folder.state, clock, offline=settings.run.offline, environ=os.environ
    )
    tools = {
        "sandbox": PythonSandbox(settings.tools, folder.state) if has_python else None,
        "lean": lean_if_there(settings.lean, folder.state),
        "algebra": workbench if workbench.systems and not why_off(settings) else None,
        "literature": library,
        "agent": ConfinedAgent(settings.agent, folder.workspaces),
        "inbox": FolderInbox(folder),
        "screenings": screening.screener(),
        "screening_state": screening.state,
    }

    def make_desk(store: Store, recorder: Recorder, position: int) -> Desk:
        client = ModelClient(settings, position, transport, broker, recorder, clock, limits, live)
        return Desk.create(client, store, compiler, simulated=simulated, **tools)

    async with aclosing(library):
        yield make_desk
