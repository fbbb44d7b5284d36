"""The processes and threads of a program.

The keeper traces them, only to learn of each new one before it runs. No double fork or new session gets
away from that, and the kernel kills them all if the keeper dies.
"""

import ctypes
import os
import sys

from qedflow.tools.sandbox.job import Job
from qedflow.tools.sandbox.kernel import call, prctl, process_fields

_PR_SET_CHILD_SUBREAPER = 36
_CONTINUE, _GET_EVENT, _SEIZE, _LISTEN = 7, 0x4201, 0x4206, 0x4208
_FORKS_THREADS_EXECS_AND_KILL_ON_EXIT = 0x10001E
_EVENT_EXEC, _EVENT_STOP = 4, 128
_SIGTRAP, _SIGKILL = 5, 9
_THREADS_TOO = 0x40000000 if sys.platform == "linux" else 0


class Tree:
    def __init__(self, job: Job, first: int) -> None:
        self._job = job
        self._first = first
        self._unreaped: set[int] = set()
        self.tasks = {first: first}
        """Each live thread, and its process."""
        self.exit_code: int | None = None
        """The first process's."""
        self.too_many = False

    def trace(self) -> None:
        prctl(_PR_SET_CHILD_SUBREAPER, 1)
        call("ptrace", _SEIZE, self._first, 0, _FORKS_THREADS_EXECS_AND_KILL_ON_EXIT)

    def follow(self) -> None:
        """Note what has started and ended, and let it go on if the limits allow."""
        stopped = []
        while self.exit_code is None and (event := os.waitpid(-1, os.WNOHANG | _THREADS_TOO))[0]:
            task, status = event
            if not os.WIFSTOPPED(status):
                self._ended(task, status)
                continue
            stopped.append(event)
            if task not in self.tasks:
                self.tasks[task] = int(process_fields(task).get(b"Tgid", task))
                self.too_many = self.too_many or self._is_over()
        for task, status in () if self.too_many else stopped:
            try:
                self._resume(task, status)
            except ProcessLookupError:
                continue

    def end(self) -> None:
        """Orphans become our children, so when there is no child there is no descendant."""
        for process in set(self.tasks.values()):
            _kill(process)
        while True:
            try:
                task, status = os.waitpid(-1, _THREADS_TOO)
            except ChildProcessError:
                return
            if os.WIFSTOPPED(status):
                _kill(task)
            else:
                self._ended(task, status)

    def _ended(self, task: int, status: int) -> None:
        if self.tasks.pop(task, None) == task:
            self._unreaped.add(task)
        if task == self._first and self.exit_code is None:
            self.exit_code = os.waitstatus_to_exitcode(status)

    def _is_over(self) -> bool:
        """A process that has ended keeps its number until its parent waits for it, so it counts."""
        self._unreaped = {it for it in self._unreaped if process_fields(it).get(b"State") == b"Z"}
        processes = len({*self.tasks.values(), *self._unreaped})
        return processes > self._job.processes or len(self.tasks) > self._job.threads

    def _resume(self, task: int, status: int) -> None:
        event, signal = status >> 16, os.WSTOPSIG(status)
        if event == _EVENT_EXEC:
            # A thread that starts a program takes its process's number, and its own goes unannounced.
            former = ctypes.c_ulong()
            call("ptrace", _GET_EVENT, task, 0, ctypes.byref(former))
            if former.value != task:
                self.tasks.pop(former.value, None)
        if event == _EVENT_STOP and signal != _SIGTRAP:
            call("ptrace", _LISTEN, task, 0, 0)  # It was told to stop, and stays so until SIGCONT.
        else:
            call("ptrace", _CONTINUE, task, 0, 0 if event else signal)


def _kill(process: int) -> None:
    try:
        os.kill(process, _SIGKILL)
    except ProcessLookupError:
        return
