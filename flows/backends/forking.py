"""Processes forked from one that has done their imports, so that they start at once and share its memory.

``multiprocessing``'s fork server cannot be given its own environment, log or process group.
"""

import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from qedflow.core.imports import uncollected
from qedflow.flows.backends.children import Children

_RECEIVED, _RETURNED = b"+", b"."


class Forked:
    """The starter's end of a socket, whose other end the process holds for as long as it lives."""

    def __init__(self) -> None:
        self.returned = False
        """Its ``main`` came to its end."""
        ours, self._in_transit = socket.socketpair()
        self._channel: socket.socket | None = ours
        self._server: subprocess.Popen[bytes] | None = None

    def ask(self, server: "subprocess.Popen[bytes]", requests: socket.socket) -> None:
        """We hold the other end until the server has it, since macOS may break one that nobody holds."""
        socket.send_fds(requests, [b"."], [self._in_transit.fileno()])
        self._server = server

    def tell(self, line: str) -> None:
        if self._channel is not None:
            with suppress(OSError):  # It has ended.
                self._channel.sendall(f"{line}\n".encode())

    def is_alive(self) -> bool:
        if self._channel is None:
            return False
        if self._server is None or self._server.poll() is not None:
            self._in_transit.close()
        try:
            while (said := self._channel.recv(1, socket.MSG_DONTWAIT)) == _RECEIVED:
                self._in_transit.close()
            self.returned = said == _RETURNED
        except BlockingIOError:
            return True
        except OSError:
            pass
        self.close()
        return False

    def close(self) -> None:
        self._in_transit.close()
        if self._channel is not None:
            self._channel.close()
            self._channel = None


class ForkServer:
    """Each of its processes runs ``main(channel, *arguments)`` of one module, and inherits its log."""

    def __init__(self, children: Children, module: str, environ: Mapping[str, str], log: Path) -> None:
        self._children, self._module, self._environ, self._log = children, module, environ, log
        self._server: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def fork(self, *arguments: str) -> Forked:
        """It does not wait. If the server dies first, the process seems to have died."""
        forked = Forked()
        with suppress(OSError):
            forked.ask(*self._running_server())
        forked.tell(json.dumps(arguments))
        return forked

    def close(self) -> None:
        """The server ends, and its processes go on."""
        if self._server is not None:
            self._server[1].close()
            self._server = None

    def _running_server(self) -> tuple["subprocess.Popen[bytes]", socket.socket]:
        if self._server is None or self._server[0].poll() is not None:
            self.close()
            ours, theirs = socket.socketpair()
            with theirs:
                number = theirs.fileno()
                process = self._children.start(
                    __name__, self._module, str(number), env=self._environ, log=self._log, pass_fds=[number]
                )
            self._server = process, ours
        return self._server


def _reap(*_: object) -> None:
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _run(module: str, descriptor: int) -> NoReturn:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.set_inheritable(descriptor, False)
    channel = socket.socket(fileno=descriptor)
    with channel.makefile("rb", buffering=0) as unbuffered:  # What follows the first line is for main.
        arguments = json.loads(unbuffered.readline())
    sys.modules[module].main(channel.dup(), *arguments)
    with suppress(OSError):
        channel.sendall(_RETURNED)
    sys.exit()


def _serve(module: str, descriptor: str) -> None:
    with uncollected():  # A collection would leave gaps in the shared pages, which each process would fill.
        import_module(module)  # It must start no thread, since a fork copies only one.
    signal.signal(signal.SIGCHLD, _reap)
    requests = socket.socket(fileno=int(descriptor))
    while channels := socket.recv_fds(requests, 1, 1)[1]:
        with suppress(OSError):  # The starter has lost interest.
            os.write(channels[0], _RECEIVED)
        if os.fork() == 0:
            requests.close()
            _run(module, channels[0])
        os.close(channels[0])


if __name__ == "__main__":
    _serve(*sys.argv[1:])
