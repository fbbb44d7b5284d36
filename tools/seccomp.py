"""Building and installing seccomp filters.

The sandboxed interpreter loads this file: import only the standard library.
"""

import ctypes
import errno
import os
import struct
from collections.abc import Mapping, Sequence

MACHINES = ("x86_64", "aarch64")
_AUDIT_ARCH = (0xC000003E, 0xC00000B7)

LOAD, AND, JUMP_IF_EQUAL, RETURN = 0x20, 0x54, 0x15, 0x06
_NUMBER_OFFSET, _ARCH_OFFSET, ARGUMENTS_OFFSET = 0, 4, 16
ALLOW, REFUSE, _KILL = 0x7FFF0000, 0x00050000 | errno.EPERM, 0x80000000
_PR_SET_SECCOMP, _MODE_FILTER = 22, 2

Condition = tuple[int, int, tuple[int, ...]]
"""An argument's index, a mask, and the values that the masked argument may have."""


def step(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("=HBBI", code, skip_if_true, skip_if_false, value)


def opening(machine: str) -> list[bytes]:
    """It leaves the call's number loaded."""
    return [
        step(LOAD, _ARCH_OFFSET),
        step(JUMP_IF_EQUAL, _AUDIT_ARCH[MACHINES.index(machine)], 1),
        step(RETURN, _KILL),  # The 32-bit entry numbers its calls differently.
        step(LOAD, _NUMBER_OFFSET),
    ]


def only_if(index: int, mask: int, values: tuple[int, ...]) -> list[bytes]:
    """Refuse the call unless this argument, under the mask, has one of the values."""
    return [
        step(LOAD, ARGUMENTS_OFFSET + 8 * index),
        step(AND, mask),
        *(step(JUMP_IF_EQUAL, value, len(values) - at) for at, value in enumerate(values)),
        step(RETURN, REFUSE),
    ]


def for_call(number: int, check: list[bytes], result: int = ALLOW) -> list[bytes]:
    return [step(JUMP_IF_EQUAL, number, 0, len(check) + 1), *check, step(RETURN, result)]


def allow_only(calls: Mapping[str, Sequence[int | None]], conditions: Mapping[str, Condition]) -> None:
    """For good, refuse this thread every other system call. It must have set no_new_privs."""
    machine = os.uname().machine
    column, steps = MACHINES.index(machine), opening(machine)
    for name, numbers in calls.items():
        if (number := numbers[column]) is not None:
            steps += for_call(number, only_if(*conditions[name]) if name in conditions else [])
    install([*steps, step(RETURN, REFUSE)])


def install(steps: list[bytes]) -> None:
    code = ctypes.create_string_buffer(b"".join(steps))
    header = struct.pack("HP", len(steps), ctypes.addressof(code))
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.prctl(_PR_SET_SECCOMP, ctypes.c_ulong(_MODE_FILTER), header, None, None):
        raise OSError(ctypes.get_errno(), f"seccomp refused the filter: {os.strerror(ctypes.get_errno())}")
