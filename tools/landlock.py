"""Confine a program's files with Landlock, and its resources with rlimits.

``confined`` gives a command line that runs this file as a script, which restricts itself and then becomes
the program. Unlike ``preexec_fn``, that is safe in a parent with threads. Import only the standard library.
"""

import ctypes
import os
import resource
import struct
import sys
from collections.abc import Iterable, Mapping, Sequence

# These three have the same numbers on x86-64 and ARM.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_PR_SET_PDEATHSIG, _PR_SET_NO_NEW_PRIVS, _SIGKILL = 1, 38, 9
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR, _TRUNCATE = 1, 2, 4, 8, 1 << 14
_MAKE_DEVICE = 1 << 6 | 1 << 11
_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
_TCP_CONNECT, _TCP_BIND_AND_CONNECT = 2, 3
_SIGNALS_AND_ABSTRACT_SOCKETS = 3
_CAPABILITIES_VERSION = 0x20080522

LAUNCH_FAILED = 125
"""The exit code when the program could not be confined or started. The cause is on stderr."""


def _syscall(number: int, *arguments: int | bytes | None) -> int:
    libc = ctypes.CDLL(None, use_errno=True)
    words = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    result: int = libc.syscall(ctypes.c_long(number), *words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def drop_capabilities() -> None:
    """In a container the process is root, whose privileges would get it round the rest."""
    header = ctypes.create_string_buffer(struct.pack("=Ii", _CAPABILITIES_VERSION, 0))
    if ctypes.CDLL(None, use_errno=True).capset(header, bytes(24)):
        raise OSError(ctypes.get_errno(), "its privileges could not be dropped")


def lower_limit(kind: int, most: int) -> None:
    """For good, and never above the hard limit that is already there."""
    hard = resource.getrlimit(kind)[1]
    most = most if hard == resource.RLIM_INFINITY else min(most, hard)
    resource.setrlimit(kind, (most, most))


def abi_version() -> int:
    """The kernel's Landlock version, or 0 where there is none."""
    if sys.platform != "linux":
        return 0
    try:
        return _syscall(_CREATE_RULESET, None, 0, 1)
    except OSError:
        return 0


def restrict(
    read: Iterable[str],
    write: Iterable[str],
    listed: Iterable[str] = (),
    ports: Iterable[int] | None = (),
    run_written: bool = False,
) -> None:
    """For good, let this thread and its children read and run only ``read``, and change only ``write``.

    Under ``listed`` they see names only. Missing paths are skipped. From Landlock 4 on, TCP is refused
    except to ``ports`` (None allows all), and from 6 on, so are signals to other processes.
    """
    version = abi_version()
    handled = (1 << {1: 13, 2: 14}.get(version, 15)) - 1
    tcp = _TCP_BIND_AND_CONNECT if version >= 4 and ports is not None else 0
    attributes = struct.pack("=QQQ", handled, tcp, _SIGNALS_AND_ABSTRACT_SOCKETS if version >= 6 else 0)
    ruleset = _syscall(_CREATE_RULESET, attributes, len(attributes), 0)
    for port in ports if ports and tcp else ():
        _syscall(_ADD_RULE, ruleset, 2, struct.pack("=QQ", _TCP_CONNECT, port), 0)
    grants = [(path, _EXECUTE | _READ_FILE | _READ_DIR) for path in read]
    grants += [(path, handled & ~_MAKE_DEVICE & ~(0 if run_written else _EXECUTE)) for path in write]
    grants += [(path, _READ_DIR) for path in listed]
    for path, rights in grants:
        try:
            handle = os.open(path, getattr(os, "O_PATH", os.O_RDONLY))
        except OSError:
            continue
        allowed = rights if os.path.isdir(path) else rights & _FILE_RIGHTS  # noqa: PTH112 (starts sooner)
        _syscall(_ADD_RULE, ruleset, 1, struct.pack("=Qi", allowed, handle), 0)
        os.close(handle)
    prctl(_PR_SET_NO_NEW_PRIVS, 1)
    _syscall(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def confined(
    command: Sequence[str], *, read: Iterable[str], write: Iterable[str], limits: Mapping[int, int]
) -> list[str]:
    """A command line that runs ``command`` (an absolute path first) under Landlock, where there is one.

    ``limits`` maps ``resource.RLIMIT_*`` to values. On Linux the program dies with the thread that starts it.
    """
    options = [f"parent={os.getpid()}", *(f"limit={kind}:{value}" for kind, value in limits.items())]
    if abi_version():
        options += [*(f"read={path}" for path in read), *(f"write={path}" for path in write)]
    return [sys.executable, "-I", "-S", __file__, *options, "--", *command]


def _launch(arguments: list[str]) -> None:
    split = arguments.index("--")
    options: dict[str, list[str]] = {"parent": [], "limit": [], "read": [], "write": []}
    for option in arguments[:split]:
        name, _, value = option.partition("=")
        options[name].append(value)
    if sys.platform == "linux":
        prctl(_PR_SET_PDEATHSIG, _SIGKILL)
    if os.getppid() != int(options["parent"][0]):
        raise OSError("the parent process has ended")
    for limit in options["limit"]:
        kind, most = map(int, limit.split(":"))
        if kind == resource.RLIMIT_AS and sys.platform == "darwin":
            continue  # macOS refuses this limit.
        lower_limit(kind, most)
    if options["read"] or options["write"]:
        restrict(options["read"], options["write"])
    os.execv(arguments[split + 1], arguments[split + 1 :])


if __name__ == "__main__":
    try:
        _launch(sys.argv[1:])
    except OSError as error:
        sys.stderr.write(f"{error}\n")
        sys.exit(LAUNCH_FAILED)
