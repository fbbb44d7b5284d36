"""What the keeper's child gives up before it becomes the program."""

import ctypes
import os
import resource
import struct
import sys

from qedflow.tools.sandbox import landlock, seccomp
from qedflow.tools.sandbox.job import Job
from qedflow.tools.sandbox.kernel import call, prctl

_PR_SET_PDEATHSIG, _PR_SET_NO_NEW_PRIVS, _SIGKILL = 1, 38, 9
_CAPABILITIES_VERSION = 0x20080522
_MOST_DESCRIPTORS = 4096
_ALWAYS_READ = (
    *("/dev/zero", "/dev/urandom", "/dev/random", "/dev/stdin"),
    *(f"/proc/self/{name}" for name in ("maps", "stat", "statm", "status")),
)


def confine(job: Job, keeper: int) -> int | None:
    """Gives the descriptor on which the keeper must answer, if there is one."""
    os.nice(job.niceness)
    _limit_resources(job)
    if sys.platform != "linux":
        return None
    prctl(_PR_SET_PDEATHSIG, _SIGKILL)
    if os.getppid() != keeper:
        raise OSError("its keeper has ended")
    try:
        with open("/proc/self/oom_score_adj", "w") as score:
            score.write("1000")  # Short of memory, lose this before the run.
    except OSError:
        pass
    prctl(_PR_SET_NO_NEW_PRIVS, 1)
    if job.landlock:
        read, write = [*job.read, *_ALWAYS_READ], [*job.write, os.devnull]
        landlock.restrict(job.landlock, read, write, run_written=job.run_written)
    try:
        return _restrict_calls(job)
    except OSError:
        if job.fallback:
            return None
        raise


def _restrict_calls(job: Job) -> int | None:
    if not seccomp.is_supported():
        raise OSError("there is no system call filter for this processor")
    # In a container the process is root, whose privileges would get it round the rest.
    call("capset", ctypes.create_string_buffer(struct.pack("=Ii", _CAPABILITIES_VERSION, 0)), bytes(24))
    rules = seccomp.rules(
        version=job.landlock, alone=job.alone, connects=bool(job.connect), network=job.network
    )
    listener = seccomp.install(rules, listen=not job.alone)
    return None if job.alone else listener


def _limit_resources(job: Job) -> None:
    """The kernel's own limits are for one process, so the keeper's count is what holds a tree."""
    limits = {
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_FSIZE: job.disk_mb * 2**20 + 1,
        resource.RLIMIT_NOFILE: 64 if job.alone else _MOST_DESCRIPTORS,
    }
    if job.alone:
        limits[resource.RLIMIT_CPU] = int(job.clock_seconds) + 2  # Never before the keeper, which says why.
        if sys.platform != "darwin":  # macOS refuses this limit.
            limits[resource.RLIMIT_AS] = job.memory_mb * 2**20
    for kind, wanted in limits.items():
        hard = resource.getrlimit(kind)[1]
        most = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(kind, (most, most))
