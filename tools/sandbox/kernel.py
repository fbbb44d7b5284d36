"""System calls that Python has no function for."""

import ctypes
import os

_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.syscall.restype = ctypes.c_long


def call(function: str, *arguments: object) -> int:
    """A function of the C library, with integers passed as whole words. Raises ``OSError`` if it fails."""
    words = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    result: int = getattr(_LIBC, function)(*words)
    if result < 0:
        number = ctypes.get_errno()
        name = f"system call {arguments[0]}" if function == "syscall" else function
        raise OSError(number, f"{name}: {os.strerror(number)}")
    return result


def prctl(option: int, value: int) -> None:
    call("prctl", option, value, 0, 0, 0)


def process_fields(task: int, file: str = "status") -> dict[bytes, bytes]:
    """The first word of each field in a file under /proc. Empty once the task has gone."""
    try:
        with open(f"/proc/{task}/{file}", "rb") as lines:
            return {words[0].rstrip(b":"): words[1] for line in lines if len(words := line.split()) > 1}
    except (FileNotFoundError, ProcessLookupError):
        return {}
