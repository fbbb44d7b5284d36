"""The keeper's answers to the system calls that a filter cannot judge.

Another thread could change a path or an address after it was checked. So the keeper makes those calls
itself, from its own copy, and the program's never reaches the kernel.
"""

import ctypes
import errno
import os
import socket
import stat
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from qedflow.tools.sandbox import seccomp
from qedflow.tools.sandbox.job import Job
from qedflow.tools.sandbox.kernel import call, process_fields

_RECEIVE, _SEND, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40182103
_REQUEST = struct.Struct("=QIIiIQ6Q")
_LET_THROUGH, _REPLACE = 1, 1
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW = -100, 0x100
_LONGEST_PATH = 4096
_CONNECT_SECONDS = 5


def answer(listener: int, job: Job, tasks: dict[int, int]) -> None:
    request = ctypes.create_string_buffer(_REQUEST.size)
    try:
        call("ioctl", listener, _RECEIVE, request)
    except OSError:  # The caller has died, or was interrupted and will ask again.
        return
    ticket, task, _, number, _, _, *arguments = _REQUEST.unpack(request.raw)
    name = next(name for name, known in seccomp.numbers()[1].items() if known == number)
    error = flags = 0
    try:
        if name in seccomp.SIGNALS:
            _require_own(_signed(arguments[0]), tasks)
            flags = _LET_THROUGH
        elif name == "connect":
            _connect(listener, ticket, task, job, arguments)
        elif name == "utimensat":
            _set_times(task, job, arguments)
        else:
            _set_mode(task, job, name, arguments)
    except OSError as refusal:
        error = refusal.errno or errno.ETIMEDOUT
    except (ValueError, OverflowError, struct.error):
        error = errno.EINVAL
    with suppress(OSError):
        call("ioctl", listener, _SEND, struct.pack("=QqiI", ticket, 0, -error, flags))


def _signed(argument: int) -> int:
    return ctypes.c_int(argument).value


def _read(task: int, address: int, most: int) -> bytes:
    with open(f"/proc/{task}/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), most, address)


def _require_own(target: int, tasks: dict[int, int]) -> None:
    """The program has a session of its own, so a group that holds one of its processes holds no others."""
    if target == 0:
        return
    fields = process_fields(abs(target))
    if target != -1 and int(fields.get(b"TracerPid", 0)) == os.getpid():
        return
    for task in tasks if target < -1 else ():
        with suppress(ProcessLookupError):
            if os.getpgid(task) == -target:
                return
    raise OSError(errno.ESRCH if fields.get(b"State", b"Z") == b"Z" else errno.EPERM, "not its own")


def _connect(listener: int, ticket: int, task: int, job: Job, arguments: Sequence[int]) -> None:
    """Put a socket that the keeper connected in the place of the program's."""
    descriptor, address = _signed(arguments[0]), _read(task, arguments[1], 24)
    family, port = struct.unpack_from("=H", address)[0], int.from_bytes(address[2:4])
    if family == socket.AF_INET:
        host = socket.inet_ntop(family, address[4:8])
    elif family == socket.AF_INET6:
        host = socket.inet_ntop(family, address[8:24]).removeprefix("::ffff:")
    else:
        host = ""
    if (host, port) != job.connect:
        raise OSError(errno.EACCES, "not the permitted address")
    flags = int(process_fields(task, f"fdinfo/{descriptor}").get(b"flags", b""), 8)
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as connection:
        connection.settimeout(_CONNECT_SECONDS)
        connection.connect((host, port))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setblocking(not flags & os.O_NONBLOCK)
        order = struct.pack("=QIIII", ticket, _REPLACE, connection.fileno(), descriptor, flags & os.O_CLOEXEC)
        call("ioctl", listener, _ADD_DESCRIPTOR, order)


def _set_mode(task: int, job: Job, name: str, arguments: Sequence[int]) -> None:
    if name == "chmod":
        start, path, mode = _AT_FDCWD, arguments[0], arguments[1]
    elif name == "fchmod":
        start, path, mode = arguments[0], 0, arguments[1]
    else:
        start, path, mode = arguments[:3]
    with _own_file(task, job, start, path) as file:
        # Never set-user-ID, and never a folder that the count of its disk could not look into.
        os.chmod(file, mode & 0o777 | (stat.S_IRWXU if os.path.isdir(file) else 0))


def _set_times(task: int, job: Job, arguments: Sequence[int]) -> None:
    start, path, times, flags = arguments[:4]
    with _own_file(task, job, start, path, follow=not flags & _AT_SYMLINK_NOFOLLOW) as file:
        call("utimensat", _AT_FDCWD, file.encode(), _read(task, times, 32).ljust(32) if times else None, 0)


@contextmanager
def _own_file(task: int, job: Job, start: int, address: int, *, follow: bool = True) -> Iterator[str]:
    """A name for the file that the program means, which no rename or link can turn to another file."""
    path = f"/proc/{task}/cwd" if _signed(start) == _AT_FDCWD else f"/proc/{task}/fd/{_signed(start)}"
    if address:
        given = os.fsdecode(_read(task, address, _LONGEST_PATH).partition(b"\0")[0])
        if given.startswith("/proc/self/"):
            given = given.replace("self", str(task), 1)
        path = os.path.join(path, given)
    handle = os.open(path, os.O_PATH | (0 if follow else os.O_NOFOLLOW))
    try:
        held = f"/proc/self/fd/{handle}"
        if not job.may_write(os.readlink(held)) or stat.S_ISCHR(os.fstat(handle).st_mode):
            raise OSError(errno.EPERM, "not its own")
        yield held
    finally:
        os.close(handle)
