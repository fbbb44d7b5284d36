"""A run as someone who steers it reaches it: by its folder, or in S3."""

import asyncio
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Protocol

from qedflow.core.clock import Clock, SystemClock
from qedflow.core.errors import FolderBusyError, InputError
from qedflow.core.output.files import writing_to
from qedflow.core.output.folder import OutputFolder
from qedflow.core.output.scratch import scratch_folder
from qedflow.core.output.store import FolderStore
from qedflow.core.steering.inbox import FolderInbox
from qedflow.core.steering.instructions import Instruction, Verb
from qedflow.flows.run.closing import close_problem, export_from_journal
from qedflow.flows.steering.applying import apply_to_problems, apply_to_run, preview
from qedflow.infra.s3.bucket import Bucket, S3Location, is_s3
from qedflow.infra.s3.inbox import S3Inbox
from qedflow.infra.s3.mirror import Mirror
from qedflow.reports.data.view import RunView
from qedflow.reports.files import ReportFiles

_COMPILE_SECONDS = 20
_SILENT_SECONDS = 90
"""A run in S3 whose heartbeat is older has stopped."""


class Place(Protocol):
    address: str
    clock: Clock
    patience: float
    """Seconds in which a live run usually takes an instruction."""

    def look(self, problem_id: str | None = None) -> RunView:
        """The run as it is now. Of the journals, only that problem's is sure to be there."""

    def is_live(self) -> bool: ...

    def store(self, instruction: Instruction) -> Instruction: ...

    def apply_if_stopped(self, instruction: Instruction) -> bool:
        """Do what needs no run. False if one is live."""


@contextmanager
def reach(address: str | Path, clock: Clock | None = None) -> Iterator[Place]:
    if is_s3(address):
        with scratch_folder("steer") as scratch:
            yield S3Place(S3Location.parse(str(address)), Path(scratch), clock or SystemClock())
    else:
        yield FolderPlace(OutputFolder(Path(address).absolute()), clock or SystemClock())


class FolderPlace:
    patience = 10.0

    def __init__(self, folder: OutputFolder, clock: Clock) -> None:
        self.address, self.clock = str(folder.root), clock
        self._folder, self._view = folder, RunView(folder)
        self._inbox: FolderInbox | S3Inbox = FolderInbox(folder)
        if (home := self._view.manifest.address) is not None:
            if not self.is_live():
                raise InputError(
                    f"{folder.root} is a copy of the run in {home}, so steer that address. To go on here "
                    "without S3, first give this folder to qedflow resume."
                )
            self._inbox = S3Inbox(Bucket(S3Location.parse(home)), folder)

    def look(self, problem_id: str | None = None) -> RunView:
        self._view.refresh()
        return self._view

    def is_live(self) -> bool:
        return self._folder.run_lock().holder() is not None

    def store(self, instruction: Instruction) -> Instruction:
        with writing_to(self._folder.root):
            return self._inbox.give(instruction)

    def apply_if_stopped(self, instruction: Instruction) -> bool:
        with ExitStack() as stack:
            try:
                stack.enter_context(self._folder.run_lock())
            except FolderBusyError:
                return False
            view, instructions = self.look(), FolderInbox(self._folder).read()
            apply_to_run(view, instructions, self.clock)
            apply_to_problems(view, instructions, self.clock)
            addressed = {told.problem for told in instructions}
            for problem in view.problems.values():
                if problem.id in addressed and not problem.live:
                    with suppress(FolderBusyError):  # A Retry has just begun, and exports by itself.
                        asyncio.run(
                            close_problem(view, problem, self.clock, patience=_COMPILE_SECONDS, verify=False)
                        )
            view.refresh()
            ReportFiles(view, self.clock).write_all(running=False)
        return True


class S3Place:
    """It adds no row to a journal: the machine that ran it last may hold rows that it has not sent."""

    patience = 20.0

    def __init__(self, location: S3Location, scratch: Path, clock: Clock) -> None:
        self.address, self.clock = str(location), clock
        self._bucket, self._scratch = Bucket(location), scratch
        self._mirror = Mirror(self._bucket, OutputFolder(scratch / "parts"))

    def look(self, problem_id: str | None = None) -> RunView:
        self._mirror.pull_one(problem_id)
        return RunView(self._mirror.folder)

    def is_live(self) -> bool:
        with suppress(ValueError, KeyError, TypeError):
            beat = json.loads(self._bucket.get("progress.json") or b"")
            age = self.clock.now() - datetime.fromisoformat(beat["timestamp"]).timestamp()
            return bool(beat["running"]) and age < _SILENT_SECONDS
        return False

    def store(self, instruction: Instruction) -> Instruction:
        return self._mirror.inbox.give(instruction)

    def apply_if_stopped(self, instruction: Instruction) -> bool:
        if self.is_live():
            return False
        if instruction.verb in (Verb.REJECT, Verb.REPLACE, Verb.ANSWER, Verb.APPROVE):
            self._withdraw_answer(instruction)
        return True

    def _withdraw_answer(self, instruction: Instruction) -> None:
        mirror = Mirror(self._bucket, folder := OutputFolder(self._scratch / "whole"))
        with folder.run_lock():
            mirror.pull_run()
            view, instructions = RunView(folder), FolderInbox(folder).read()
            addressed = {told.problem for told in instructions}
            for problem in (p for p in view.problems.values() if p.id in addressed and p.damage is None):
                with preview(problem, instructions, self.clock) as recorder:
                    store = FolderStore(folder, problem.stem, recorder.journal)
                    asyncio.run(export_from_journal(store, view.manifest, self.clock, None, _COMPILE_SECONDS))
                    problem.state = recorder.state
            ReportFiles(view, self.clock).write_all(running=False)
            mirror.push(last=True)
