"""The system call filter: it closes what Landlock leaves open, and refers some calls to the keeper."""

import ctypes
import errno
import os
import struct
import sys

from qedflow.tools.sandbox import landlock, system_calls
from qedflow.tools.sandbox.kernel import call

MACHINES = ("x86_64", "aarch64")
SIGNALS = ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo")
"""Each has its target as its first argument."""

_AUDIT_ARCH = (0xC000003E, 0xC00000B7)
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER_OFFSET, _ARCH_OFFSET, _ARGUMENTS_OFFSET = 0, 4, 16
_SET_FILTER, _NEW_LISTENER, _WAIT_KILLABLE = 1, 8, 32
_FIRST_RECENT_CALL = 434

_WHOLE = 0xFFFFFFFF
_UNIX, _INET, _INET6, _TCP = 1, 2, 10, 6
_SOCKET_TYPE, _STREAM, _SEQPACKET, _FAST_OPEN = 0xF, 1, 5, 0x20000000
_SHARED_ANONYMOUS = 0x21
_UNTRACED_OR_NEW_NAMESPACE, _THREAD, _SHARES_DESCRIPTORS = 0x7E820000, 0x10000, 0x400
_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE = 1, 4
# Duplicates, flags and locks. F_SETOWN and leases would signal or block other processes.
_FCNTLS = (0, 1, 2, 3, 4, 5, 6, 7, 36, 37, 38, 1030, 1032)
# Terminal settings and size, FIONREAD, FIONBIO, FIONCLEX, FIOCLEX, and making a pseudo-terminal.
_IOCTLS = (*range(0x5401, 0x5405), 0x540B, 0x540E, 0x540F, 0x5410, 0x5413, 0x5414, 0x541B, 0x5421, 0x5450)
_IOCTLS += (0x5451, 0x5441, 0x802C542A, 0x402C542B, 0x402C542C, 0x402C542D, 0x80045430, 0x40045431)


def _step(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("=HBBI", code, skip_if_true, skip_if_false, value)


def _fail(number: int) -> bytes:
    return _step(_RETURN, 0x00050000 | number)


_ALLOW, _ASK_KEEPER, _KILL = (_step(_RETURN, action) for action in (0x7FFF0000, 0x7FC00000, 0x80000000))
_REFUSE, _PRETEND = _fail(errno.EPERM), _fail(0)


def _argument(index: int, mask: int) -> bytes:
    return _step(_LOAD, _ARGUMENTS_OFFSET + 8 * index) + _step(_AND, mask)


def _require(index: int, *values: int, mask: int = _WHOLE) -> bytes:
    """Refuse the call unless this argument, under the mask, has one of the values."""
    tests = (_step(_IF_EQUAL, value, len(values) - at) for at, value in enumerate(values))
    return _argument(index, mask) + b"".join(tests) + _REFUSE


def _when(index: int, value: int, action: bytes, mask: int = _WHOLE) -> bytes:
    return _argument(index, mask) + _step(_IF_EQUAL, value, 0, 1) + action


def is_supported() -> bool:
    return sys.platform == "linux" and os.uname().machine in MACHINES


def numbers() -> tuple[list[int], dict[str, int]]:
    return system_calls.numbers(MACHINES.index(os.uname().machine))


def rules(*, version: int, alone: bool, connects: bool, network: bool) -> dict[str, bytes]:
    """For this process, under this version of Landlock. A call that is given no rule is refused."""
    unsupported = [
        f"{how}{verb}xattr" for how in ("", "l", "f") for verb in ("get", "list", "set", "remove")
    ] + ["fallocate"]  # It can take disk beyond the limit on a file's size.
    # It must stay dumpable, or the keeper could not see what it holds.
    prctl = _when(0, _PR_SET_DUMPABLE, _PRETEND) + (_when(0, _PR_SET_PDEATHSIG, _REFUSE) if alone else b"")
    found = {
        **dict.fromkeys(unsupported, _fail(errno.EOPNOTSUPP)),
        "open": _truncates_only_for_writing(1),
        "openat": _truncates_only_for_writing(2),
        "truncate": _ALLOW if version >= landlock.SEES_TRUNCATION else _REFUSE,
        "fcntl": _require(1, *_FCNTLS) + _ALLOW,
        "ioctl": _require(1, *_IOCTLS) + _ALLOW,
        # Shared memory outlives its mapping, and so escapes the count.
        "mmap": _when(3, _SHARED_ANONYMOUS, _REFUSE, _SHARED_ANONYMOUS) + _ALLOW,
        "prctl": prctl + _ALLOW,
        "prlimit64": _require(0, 0) + _ALLOW,
        "sched_setaffinity": _require(0, 0) + _ALLOW,
        "setpriority": _require(0, os.PRIO_PROCESS) + _require(1, 0) + _ALLOW,
    }
    if alone:
        return found | dict.fromkeys(SIGNALS, _require(0, os.getpid()) + _ALLOW)
    return found | {
        "clone": _require(0, 0, mask=_UNTRACED_OR_NEW_NAMESPACE)
        + _when(0, _THREAD, _REFUSE, _THREAD | _SHARES_DESCRIPTORS)
        + _ALLOW,
        **dict.fromkeys(("fork", "vfork", "setsid", "setpgid"), _ALLOW),
        **dict.fromkeys(SIGNALS, _ALLOW if version >= landlock.SCOPES_SIGNALS else _ASK_KEEPER),
        **dict.fromkeys(("chmod", "fchmod", "fchmodat", "utimensat"), _ASK_KEEPER),
        **_socket_rules(connects=connects, network=network),
    }


def _truncates_only_for_writing(flags: int) -> bytes:
    """Early versions of Landlock miss truncation without write access."""
    writing = (os.O_TRUNC | os.O_WRONLY, os.O_TRUNC | os.O_RDWR)
    return (
        _require(flags, os.O_RDONLY, os.O_WRONLY, os.O_RDWR, *writing, mask=os.O_ACCMODE | os.O_TRUNC)
        + _ALLOW
    )


def _socket_rules(*, connects: bool, network: bool) -> dict[str, bytes]:
    """Never a local socket with an address, which could be Docker's or an SSH agent's."""
    # One end of a pair of datagram sockets could send to any address.
    found = {"socketpair": _require(0, _UNIX) + _require(1, _STREAM, _SEQPACKET, mask=_SOCKET_TYPE) + _ALLOW}
    # Sending with this flag would connect.
    for name, flags in ("sendto", 3), ("sendmsg", 2), ("sendmmsg", 3):
        found[name] = _require(flags, 0, mask=_FAST_OPEN) + _ALLOW
    internet = _require(0, _INET, _INET6)
    if network:
        found["socket"] = internet + _ALLOW
        found |= dict.fromkeys(("connect", "bind", "listen", "accept", "accept4"), _ALLOW)
    elif connects:
        found["socket"] = internet + _require(1, _STREAM, mask=_SOCKET_TYPE) + _require(2, 0, _TCP) + _ALLOW
        found["connect"] = _ASK_KEEPER
    return found


def install(by_name: dict[str, bytes], *, listen: bool) -> int:
    """For good. With ``listen``, it gives the descriptor on which the referred calls arrive."""
    free, ruled = numbers()
    steps = [
        _step(_LOAD, _ARCH_OFFSET),
        _step(_IF_EQUAL, _AUDIT_ARCH[MACHINES.index(os.uname().machine)], 1),
        _KILL,  # The 32-bit entry numbers its calls differently.
        _step(_LOAD, _NUMBER_OFFSET),
        *(_step(_IF_EQUAL, number, len(free) - at) for at, number in enumerate(free[:-1], 1)),
        _step(_IF_EQUAL, free[-1], 0, 1) + _ALLOW,
    ]
    for name, rule in by_name.items():
        if name in ruled:
            steps.append(_step(_IF_EQUAL, ruled[name], 0, len(rule) // 8) + rule)
    # Told that a recent call does not exist, the C library uses an older one whose arguments can be checked.
    steps.append(_step(_IF_AT_LEAST, _FIRST_RECENT_CALL, 0, 1) + _fail(errno.ENOSYS) + _REFUSE)
    code = b"".join(steps)
    held = ctypes.create_string_buffer(code)
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(held))
    if not listen:
        return call("syscall", ruled["seccomp"], _SET_FILTER, 0, program)
    try:
        return call("syscall", ruled["seccomp"], _SET_FILTER, _NEW_LISTENER | _WAIT_KILLABLE, program)
    except OSError:  # Before Linux 5.19.
        return call("syscall", ruled["seccomp"], _SET_FILTER, _NEW_LISTENER, program)
