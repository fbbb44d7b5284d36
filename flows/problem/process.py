"""One problem's process: it takes the lock, sets up a desk, and works."""

import asyncio
import logging
import math
import os
import signal
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext
from pathlib import Path

from qedflow.core.clock import Deadline, SystemClock
from qedflow.core.config.own_start import require_own
from qedflow.core.config.reloading import current_settings
from qedflow.core.config.settings import Settings
from qedflow.core.errors import ConfigError, InputError
from qedflow.core.journal.recorder import Recorder
from qedflow.core.journal.records import Status, Stop
from qedflow.core.output.folder import OutputFolder
from qedflow.core.output.store import owning
from qedflow.core.ports import Executor
from qedflow.flows.backends.children import send_output_to
from qedflow.flows.problem.work import work_for_share
from qedflow.flows.run.closing import export_from_journal
from qedflow.flows.run.run import Run
from qedflow.flows.run.stops import INTERRUPTED
from qedflow.prompts.library import Prompts
from qedflow.reports.data.summary_files import RENEWED_SECONDS, SummaryWriter
from qedflow.reports.data.view import ProblemView
from qedflow.serving.client.live_settings import LiveSettings
from qedflow.tasks.desk import PlainExecutor
from qedflow.tools.latex.pdf import load_pypdf

load_pypdf()  # Before the fork, so that the problems share it.


async def run_problem(
    folder: OutputFolder,
    stem: str,
    executor_for: Callable[[Recorder], AbstractAsyncContextManager[Executor]],
    why_terminated: Callable[[], Awaitable[Status]],
) -> Status:
    clock, manifest = SystemClock(), folder.read_manifest()
    stems = [listed.stem for listed in manifest.problems]
    if stem not in stems:
        raise InputError(f"The run in {folder.root} has no problem {stem!r}.")
    send_output_to(folder.log("problems"))
    if folder.closing_lock().holder() is not None:
        return INTERRUPTED
    with owning(folder, stem, wait=3) as store:
        store.journal.verify()
        try:
            if clock.now() >= manifest.deadline.work_ends_at:
                settings = Settings.model_validate(manifest.settings)  # Only to export.
                settings = settings.model_copy(
                    update={"run": settings.run.model_copy(update={"prompts": None})}
                )
                require_own(manifest, settings, os.environ)  # The inbox may yet move the deadline.
            else:
                settings = current_settings(manifest, os.environ)
                Prompts(settings.run.prompts)
        except ConfigError as error:
            failure = Status(stop=Stop.ERROR, reason=str(error))
            await export_from_journal(store, manifest, clock, failure)
            return failure
        recorder = Recorder(store.journal, clock)
        deadline = manifest.deadline

        def keep_to(moved: Deadline) -> None:
            """The kernel ends a process that hangs past the deadline, even with no supervisor to do it."""
            nonlocal deadline
            deadline = moved
            signal.setitimer(signal.ITIMER_REAL, moved.kill_at - min(clock.now(), moved.work_ends_at))

        if deadline.work_ends_at > clock.now():
            keep_to(deadline)
        live = LiveSettings(settings, manifest.config, lambda: current_settings(manifest, os.environ))
        share_ends_at = clock.now() + manifest.shares.get(stem, math.inf)

        async def work(settings: Settings) -> Status:
            async with Run(folder, settings, live) as run:
                run.executor = executor
                desk = await run.desk(store, recorder, stems.index(stem), manifest.simulated)
                share = share_ends_at - clock.now()
                return await work_for_share(desk, deadline, share, len(stems), halt, keep_to)

        name = manifest.problems[stems.index(stem)].id
        own = ProblemView(name, stem, folder.journal(stem), recorder.state, live=True)
        writer = SummaryWriter(folder, Settings.model_validate(manifest.settings))
        with halting_on_sigterm(why_terminated) as halt, _keeping_summary(writer, own):
            async with executor_for(recorder) as executor:
                return await live.run(work)


@contextmanager
def _keeping_summary(writer: SummaryWriter, problem: ProblemView) -> Iterator[None]:
    """While it is live. The supervisor writes the last one, which it can do after a kill too."""

    async def renew() -> None:
        while True:
            writer.write(problem)
            await asyncio.sleep(RENEWED_SECONDS)

    renewing = asyncio.create_task(renew())
    try:
        yield
    finally:
        renewing.cancel()


@contextmanager
def halting_on_sigterm(why: Callable[[], Awaitable[Status]]) -> Iterator["asyncio.Task[Status]"]:
    """Take it between steps of the event loop, never between a reply and its commit.

    A second one, as when both the runner and the supervisor pass on a Cancel, does not cut the export short.
    """
    received = asyncio.Event()
    loop = asyncio.get_running_loop()
    before = signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(received.set))

    async def terminated() -> Status:
        await received.wait()
        return await why()

    halt = asyncio.create_task(terminated())
    try:
        yield halt
    finally:
        halt.cancel()
        signal.signal(signal.SIGTERM, before)


async def interrupted() -> Status:
    return INTERRUPTED


def main(channel: socket.socket, root: str, stem: str) -> None:
    """The form that runs without Prefect, and so has nothing to hear from its supervisor."""
    channel.close()
    logging.basicConfig(format=f"%(asctime)s {stem.replace('%', '%%')} %(levelname)s %(message)s")
    asyncio.run(
        run_problem(OutputFolder(Path(root)), stem, lambda _: nullcontext(PlainExecutor()), interrupted)
    )
