"""The parent of an agent's whole process tree, which it ends when the agent or qedflow does.

It reads one line of JSON from standard input. That pipe closes when the round is over or qedflow dies.
"""

import json
import os
import select
import signal
import sys
from contextlib import suppress
from typing import Any, NoReturn

import psutil

from qedflow.tools import landlock
from qedflow.tools.agent.confinement import confine

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def _become_agent(job: dict[str, Any]) -> NoReturn:
    try:
        os.setsid()
        landlock.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        os.dup2(os.open(job["stdin"], os.O_RDONLY), 0)
        os.chdir(job["cwd"])
        confine(job["read"], job["write"], job["ports"])
        os.execve(job["command"][0], job["command"], job["env"])
    except (OSError, ValueError) as error:
        print(f"{job['command'][0]} could not be started: {error}", file=sys.stderr, flush=True)
    finally:
        os._exit(landlock.LAUNCH_FAILED)


def _await_end(agent: int, signals: int) -> int:
    while True:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == agent:
                code = os.waitstatus_to_exitcode(ended[1])
                return code if code >= 0 else 128 - code
        ready = select.select([0, signals], [], [])[0]
        if 0 in ready or signal.SIGTERM in os.read(signals, 4096):
            return 128 + signal.SIGKILL


def _end_all() -> None:
    """Orphans become our children, so when there is no child there is no descendant."""
    with suppress(ChildProcessError):
        while True:
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    process.kill()
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def main() -> int:
    job = json.loads(sys.stdin.buffer.readline())
    landlock.prctl(_PR_SET_CHILD_SUBREAPER, 1)
    signals, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    if (agent := os.fork()) == 0:
        _become_agent(job)
    try:
        return _await_end(agent, signals)
    finally:
        _end_all()


if __name__ == "__main__":
    sys.exit(main())
