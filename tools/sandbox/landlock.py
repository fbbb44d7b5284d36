"""Confine a process's files with Landlock."""

import os
import struct
import sys

from qedflow.tools.sandbox.kernel import call

SCOPES_SIGNALS, SEES_TRUNCATION = 6, 3
"""The versions from which Landlock does this. Before them, the system call filter does."""

# These three have the same numbers on x86-64 and ARM.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR, _TRUNCATE = 1, 2, 4, 8, 1 << 14
_MAKE_DEVICE = 1 << 6 | 1 << 11
_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
_SIGNALS_AND_ABSTRACT_SOCKETS = 3


def abi_version() -> int:
    """The kernel's Landlock version, or 0 where there is none."""
    if sys.platform != "linux":
        return 0
    try:
        return call("syscall", _CREATE_RULESET, None, 0, 1)
    except OSError:
        return 0


def restrict(version: int, read: list[str], write: list[str], *, run_written: bool) -> None:
    """For good, let this thread and its children read and run only ``read``, and change only ``write``.

    Missing paths are skipped. The thread must have set no_new_privs.
    """
    handled = (1 << {1: 13, 2: 14}.get(version, 15)) - 1
    scopes = _SIGNALS_AND_ABSTRACT_SOCKETS if version >= SCOPES_SIGNALS else 0
    attributes = struct.pack("=QQQ", handled, 0, scopes)
    ruleset = call("syscall", _CREATE_RULESET, attributes, len(attributes), 0)
    grants = [(path, _EXECUTE | _READ_FILE | _READ_DIR) for path in read]
    grants += [(path, handled & ~_MAKE_DEVICE & ~(0 if run_written else _EXECUTE)) for path in write]
    for path, rights in grants:
        try:
            handle = os.open(path, os.O_PATH)
        except OSError:
            continue
        allowed = rights if os.path.isdir(path) else rights & _FILE_RIGHTS
        call("syscall", _ADD_RULE, ruleset, 1, struct.pack("=Qi", allowed, handle), 0)
        os.close(handle)
    call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
