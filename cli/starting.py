"""Carrying out what ``run`` or ``resume`` asks for, from the blanks to the exit code."""

import os
import shlex
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from qedflow.core.errors import DiskFullError, InputError

if TYPE_CHECKING:
    from qedflow.flows.run.mirroring import Mirroring
    from qedflow.flows.run.opening import RunSpec


_BLANKS_SECONDS = 5


class EarlySignals:
    """SIGTERM and Ctrl-C until the supervisor takes over. They wait for the blanks, though not for long.

    As PID 1, a process with no handler would ignore them.
    """

    def __init__(self, contest: bool) -> None:
        self.contest = contest
        self._received: int | None = None
        self._obeying = False
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._receive)

    def obey(self, *_: object) -> None:
        self._obeying = True
        if self._received is not None:
            os._exit(0 if self.contest else 128 + self._received)

    def _receive(self, number: int, _: object) -> None:
        again, self._received = self._received is not None, number
        if self._obeying or again:
            self.obey()
        signal.signal(signal.SIGALRM, self.obey)
        signal.alarm(_BLANKS_SECONDS)


@contextmanager
def _full_disk_is_bad_input(root: Path) -> Iterator[None]:
    try:
        yield
    except DiskFullError as error:
        raise InputError(
            f"The disk of {root} is full. {error} Free some space, or choose another --out."
        ) from error


def carry_out(
    spec: "RunSpec",
    warnings: Sequence[str],
    json: bool,
    signals: EarlySignals,
    mirroring: "Mirroring | None",
) -> None:
    from qedflow.flows.run.opening import claim_folder

    signals.contest = spec.settings.run.contest
    spec = replace(spec, mirror_address=str(mirroring.location)) if mirroring else spec
    with _full_disk_is_bad_input(spec.folder.root), claim_folder(spec) as claimed, ExitStack() as stack:
        # The blanks are on disk. Only now is there time for the slower imports.
        signals.obey()
        from qedflow.cli.terminal import TerminalWatcher, make_console, print_results, say
        from qedflow.cli.ui import console_beside

        console = make_console(stderr=json)
        config = spec.own_config
        had_console = stack.enter_context(console_beside(spec.folder, spec.settings, config, console))

        import asyncio

        from qedflow.core.journal.records import Phase
        from qedflow.flows.backends.prefect import local_backend, retry_advice
        from qedflow.flows.run.closing import restart_command
        from qedflow.flows.run.ending import RunEnd
        from qedflow.flows.run.run import Run
        from qedflow.flows.run.supervisor import supervise

        async def work() -> Run:
            async with run_end, Run.open(claimed, watcher, mirroring) as run:
                run_end.watch(run)
                async with local_backend(run) as backend:
                    run_end.cause = await supervise(run, backend, run.steering)
            return run

        for warning in warnings:
            say(make_console(stderr=True), warning, "yellow")
        watcher = TerminalWatcher(console)
        if mirroring is not None:
            say(console, f"Working in {spec.folder.root}, mirrored to {mirroring.location}.")
        with watcher.showing():
            run_end = RunEnd(spec, mirroring)
            end = asyncio.run(work())
    print_results(console, end.view)
    if had_console:
        say(console, f"To open the console again: {shlex.join(['qedflow', 'ui', str(spec.folder.root)])}")
    # A problem's own process has only a log to tell.
    unseen = (it for problem in end.view.problems.values() for it in problem.state.context.unseen.values())
    for notice in dict.fromkeys(it.notice for it in unseen):
        say(console, notice, "yellow")
    for copy in sorted(spec.folder.files.copies() - claimed.earlier_copies):
        say(console, f"A file that was not as qedflow wrote it is kept as {copy}", "yellow")
    if damaged := [problem.id for problem in end.view.problems.values() if problem.damage is not None]:
        # The table folds its reasons, and a command must be on one line to be copied.
        command = restart_command(end.view, damaged, time.time())
        if mirroring is not None:
            local = shlex.quote(str(spec.folder.root))
            command = command.replace(local, f"{shlex.quote(str(mirroring.location))} --work {local}", 1)
        say(console, f"To start the damaged problems again: {command}")
    for line in retry_advice(end):
        say(console, line, "yellow")
    if json:
        print(spec.folder.read_results().model_dump_json(indent=1))
    if not spec.settings.run.contest:
        failed = any(end.view.problems[problem.stem].phase is Phase.FAILED for problem in claimed.problems)
        failed |= bool(damaged) or not run_end.succeeded
        raise typer.Exit(128 + end.signal if end.signal else int(failed))
