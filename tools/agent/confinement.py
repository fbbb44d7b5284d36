"""What an agent's process gives up before it becomes the agent."""

import os
import resource
import socket
import sys

from qedflow.tools import landlock, seccomp

MAX_FILE_BYTES = 2**30

_NEEDED_LANDLOCK = 4
_JUMP_IF_AT_LEAST, _X32_CALLS = 0x35, 0x40000000
_WHOLE, _SOCKET_TYPE, _FAST_OPEN = 0xFFFFFFFF, 0xF, 0x20000000
# A number for each of seccomp.MACHINES.
_SOCKET, _IO_URING_SETUP = (41, 198), 425
_SENDS_AND_THEIR_FLAGS = {(44, 206): 3, (46, 211): 2, (307, 269): 3}


def why_unconfinable() -> str | None:
    if sys.platform != "linux" or os.uname().machine not in seccomp.MACHINES:
        return "An agent can be confined only on Linux, on x86-64 or 64-bit ARM. Use qedflow's container."
    if (version := landlock.abi_version()) < _NEEDED_LANDLOCK:
        return (
            f"Confining an agent needs Landlock {_NEEDED_LANDLOCK}, and this kernel or container offers "
            f"{version or 'none'}. Use Linux 6.7 or newer, with Landlock enabled."
        )
    return None


def confine(read: list[str], write: list[str], ports: list[int] | None) -> None:
    landlock.lower_limit(resource.RLIMIT_CORE, 0)
    landlock.lower_limit(resource.RLIMIT_FSIZE, MAX_FILE_BYTES)
    landlock.restrict(read, write, ports=ports, run_written=True)
    landlock.drop_capabilities()
    seccomp.install(_socket_filter(tcp_only=ports is not None))


def _socket_filter(*, tcp_only: bool) -> list[bytes]:
    """Landlock sees only plain TCP connections. A local socket could be Docker's or an SSH agent's."""
    machine = os.uname().machine
    column = seccomp.MACHINES.index(machine)
    refuse = seccomp.step(seccomp.RETURN, seccomp.REFUSE)
    steps = [*seccomp.opening(machine), seccomp.step(_JUMP_IF_AT_LEAST, _X32_CALLS, 0, 1), refuse]
    steps += seccomp.for_call(_IO_URING_SETUP, [], seccomp.REFUSE)
    kinds = seccomp.only_if(0, _WHOLE, (socket.AF_INET, socket.AF_INET6))
    if tcp_only:
        kinds += seccomp.only_if(1, _SOCKET_TYPE, (socket.SOCK_STREAM,))
        kinds += seccomp.only_if(2, _WHOLE, (0, socket.IPPROTO_TCP))
        for numbers, flags in _SENDS_AND_THEIR_FLAGS.items():
            steps += seccomp.for_call(numbers[column], seccomp.only_if(flags, _FAST_OPEN, (0,)))
    return [*steps, *seccomp.for_call(_SOCKET[column], kinds), seccomp.step(seccomp.RETURN, seccomp.ALLOW)]
