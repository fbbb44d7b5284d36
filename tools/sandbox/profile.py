"""What a sandboxed program may do."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

# Named one by one, since /etc and /proc hold secrets too.
LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/etc/ld.so.cache", "/nix/store")
"""What any program needs in order to start. Every profile may read them."""

SYSTEM = (
    *(
        f"{root}/{name}"
        for root in ("", "/usr", "/usr/local")
        for name in ("bin", "sbin", "lib", "lib64", "libexec", "include", "share")
    ),
    *(f"/etc/{name}" for name in ("passwd", "group", "nsswitch.conf", "localtime", "os-release", "fonts")),
    *("/proc/cpuinfo", "/proc/meminfo", "/proc/stat", "/sys/devices/system/cpu"),
)
"""The system's programs and their data, for a profile's ``read``."""

PATIENCE = 5
"""A program that gets little of the processor may go on for this many times its ``seconds``."""


@dataclass(frozen=True, kw_only=True)
class Profile:
    """Each limit is for the program and all that it starts, together."""

    name: str
    """As a message begins with it, such as "GAP" or "The code"."""
    read: tuple[str | Path, ...] = ()
    """Files and folders to read and run, besides the program and ``LIBRARIES``. Missing ones are skipped."""
    write: tuple[str | Path, ...] = ()
    """Folders to change, besides the one that it starts in."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """They lie over a plain PATH and LANG, and a HOME and TMPDIR that name its folder."""
    seconds: float = 60
    """It is stopped once these have passed both on the clock and in processor time."""
    latest: float = math.inf
    """Seconds on the clock after which it is stopped anyway, if that is sooner than ``PATIENCE`` allows."""
    memory_mb: int = 2048
    """Memory in use. Reserved addresses and mapped files are free, unless ``threads`` is 1."""
    processes: int = 16
    threads: int = 1024
    """With 1, it can start no process or thread, nor change a file's mode or times."""
    output_bytes: int = 2**20
    disk_mb: int = 256
    files: int = 10_000
    """Folders that are over this or ``disk_mb`` at the start may shrink, but not grow."""
    merge_errors: bool = False
    """Standard error goes into the output, in the order printed."""
    run_written: bool = False
    """It may start programs from the folders that it writes."""
    niceness: int = 10
    connect: tuple[str, int] | None = None
    """The one IP address and port that it may open TCP connections to."""
    network: bool = False
    """It may use TCP and UDP freely. Local sockets stay closed."""
    fallback: bool = False
    """Where the sandbox is unavailable, run it with what limits there are. It must have its own guards."""

    @property
    def clock_seconds(self) -> float:
        return min(self.latest, PATIENCE * self.seconds)
