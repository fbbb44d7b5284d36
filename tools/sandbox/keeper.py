"""The process that starts a sandboxed program, holds it to its limits, and ends all of it.

It reads a job from standard input, which closes when the caller gives up or dies, and writes how the
program ended to standard output. It and its imports use only the quickest parts of the standard library.
"""

import _signal as signal  # type: ignore[import-not-found]
import _socket
import marshal
import os
import select
import sys
import time

from qedflow.tools.sandbox.confinement import confine
from qedflow.tools.sandbox.job import Job
from qedflow.tools.sandbox.landlock import SCOPES_SIGNALS
from qedflow.tools.sandbox.output import Output
from qedflow.tools.sandbox.tree import Tree
from qedflow.tools.sandbox.usage import Usage, processor_seconds

_POLL_SECONDS = 0.05
_CALLER = 0


def main() -> None:
    job = Job(marshal.loads(sys.stdin.buffer.read(int.from_bytes(sys.stdin.buffer.read(4)))))
    try:
        report = marshal.dumps(_keep(job))
    except OSError as error:
        report = marshal.dumps({"errno": error.errno, "cause": error.strerror or str(error)})
    os.write(1, report)
    os._exit(0)


def _keep(job: Job) -> tuple[int | None, str | None]:
    usage, keeper = Usage(job), os.getpid()
    ours, theirs = _socket.socketpair()
    output = Output(job)
    if (first := os.fork()) == 0:
        ours.close()
        _become_program(job, keeper, theirs, output)
    theirs.close()
    tree = Tree(job, first)
    try:
        wakeups = _wake_on_children()
        if not job.alone:
            tree.trace()
        ours.send(b"go")
        limit = _watch(job, tree, usage, output, ours, wakeups)
    finally:
        tree.end()
    for outlet in output.outlets:
        while output.copy(outlet):
            pass
    at_end = usage.limit_met({}, last=True)
    return tree.exit_code, limit or ("output" if output.too_much else at_end)


def _become_program(job: Job, keeper: int, channel: _socket.socket, output: Output) -> None:
    """The channel closes when the program starts. Until then it carries the listener, or a failure."""
    try:
        if not channel.recv(2):
            return
        for standard, stream in enumerate([job.streams[0], *output.inlets]):
            os.dup2(stream, standard)
        for stream in set(job.streams):
            os.close(stream)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        if not job.alone and job.landlock < SCOPES_SIGNALS:
            os.setsid()
        os.chdir(job.folder)
        if (listener := confine(job, keeper)) is not None:
            rights = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, listener.to_bytes(4, sys.byteorder))
            channel.sendmsg([b"listener"], [rights])
        os.execve(job.command[0], job.command, job.variables)
    except (OSError, ValueError, MemoryError) as error:
        os.write(channel.fileno(), f"{job.command[0]} could not be started: {error}".encode(errors="replace"))
    finally:
        os._exit(1)


def _wake_on_children() -> int:
    wakeups, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    return wakeups


def _watch(
    job: Job, tree: Tree, usage: Usage, output: Output, channel: _socket.socket, wakeups: int
) -> str | None:
    """Until the first process ends, the caller goes, or a limit is met, which it names."""
    began = checked = time.monotonic()
    waiting = select.poll()
    for source in (_CALLER, wakeups, channel.fileno(), *output.outlets):
        waiting.register(source, select.POLLIN)
    while True:
        for source, events in waiting.poll(max(0, checked + _POLL_SECONDS - time.monotonic()) * 1000):
            if source == _CALLER:
                return None
            if source == wakeups:
                os.read(wakeups, 4096)
            elif source in output.outlets:
                output.copy(source)
            elif source == channel.fileno():
                if (listener := _receive(channel)) is None:
                    waiting.unregister(source)
                else:
                    waiting.register(listener, select.POLLIN)
            elif events & select.POLLIN:
                from qedflow.tools.sandbox.referrals import answer  # Slow, and seldom needed.

                answer(source, job, tree.tasks)
            else:
                waiting.unregister(source)
        tree.follow()
        if output.too_much:
            return "output"
        if tree.too_many:
            return "processes"
        if tree.exit_code is not None:
            while _receive(channel) is not None:
                pass
            return None
        if (now := time.monotonic()) >= began + job.clock_seconds:
            return "clock" if job.clock_seconds > job.seconds else "time"
        if now >= checked + _POLL_SECONDS:
            if now >= began + job.seconds and processor_seconds(tree.tasks) >= job.seconds:
                return "time"
            if limit := usage.limit_met(tree.tasks):
                return limit
            checked = time.monotonic()


def _receive(channel: _socket.socket) -> int | None:
    """The listener, or None if the program has started. Raises ``OSError`` if it could not."""
    text, rights, _, _ = channel.recvmsg(4096, _socket.CMSG_SPACE(4))
    if rights:
        return int.from_bytes(rights[0][2], sys.byteorder)
    if text:
        raise OSError(text.decode(errors="replace"))
    return None
