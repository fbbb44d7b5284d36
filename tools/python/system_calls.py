"""The system calls that let a process compute and use files, and nothing else.

It lists what is allowed, so sockets, io_uring, ptrace, new processes, threads, and whatever later kernels add
all fail with EPERM. The sandboxed interpreter loads this file: import only the standard library.
"""

# A number for each of seccomp.MACHINES, from the kernel's asm/unistd_64.h and asm-generic/unistd.h.
# Nothing here removes or renames a file or makes a folder, so one listing shows all the disk that is in use.
ALLOWED: dict[str, tuple[int, int | None]] = {
    "read": (0, 63),
    "write": (1, 64),
    "readv": (19, 65),
    "writev": (20, 66),
    "pread64": (17, 67),
    "pwrite64": (18, 68),
    "lseek": (8, 62),
    "close": (3, 57),
    "open": (2, None),
    "openat": (257, 56),
    "dup": (32, 23),
    "dup2": (33, None),
    "dup3": (292, 24),
    "fcntl": (72, 25),
    "ioctl": (16, 29),
    "ftruncate": (77, 46),
    "fsync": (74, 82),
    "stat": (4, None),
    "lstat": (6, None),
    "fstat": (5, 80),
    "newfstatat": (262, 79),
    "statx": (332, 291),
    "access": (21, None),
    "faccessat": (269, 48),
    "faccessat2": (439, 439),
    "readlink": (89, None),
    "readlinkat": (267, 78),
    "getdents64": (217, 61),
    "getcwd": (79, 17),
    "chdir": (80, 49),
    "brk": (12, 214),
    "mmap": (9, 222),
    "munmap": (11, 215),
    "mremap": (25, 216),
    "mprotect": (10, 226),
    "madvise": (28, 233),
    "futex": (202, 98),
    "getrandom": (318, 278),
    "clock_gettime": (228, 113),
    "clock_getres": (229, 114),
    "gettimeofday": (96, 169),
    "nanosleep": (35, 101),
    "clock_nanosleep": (230, 115),
    "pselect6": (270, 72),
    "times": (100, 153),
    "getrusage": (98, 165),
    "alarm": (37, None),
    "setitimer": (38, 103),
    "getitimer": (36, 102),
    "rt_sigaction": (13, 134),
    "rt_sigprocmask": (14, 135),
    "rt_sigreturn": (15, 139),
    "sigaltstack": (131, 132),
    "restart_syscall": (219, 128),
    "kill": (62, 129),
    "tgkill": (234, 131),
    "tkill": (200, 130),
    "getpid": (39, 172),
    "gettid": (186, 178),
    "getuid": (102, 174),
    "geteuid": (107, 175),
    "getgid": (104, 176),
    "getegid": (108, 177),
    "getpriority": (140, 141),
    "prlimit64": (302, 261),
    "sched_getaffinity": (204, 123),
    "sched_yield": (24, 124),
    "sysinfo": (99, 179),
    "uname": (63, 160),
    "exit": (60, 93),
    "exit_group": (231, 94),
}

_WHOLE = 0xFFFFFFFF
_O_ACCMODE, _O_TRUNC, _O_TMPFILE = 3, 0o1000, 0o20000000
_MAP_SHARED = 1


def conditions(pid: int) -> dict[str, tuple[int, int, tuple[int, ...]]]:
    """Calls allowed only if an argument (its index), under a mask, has one of some values."""
    # A nameless file would hide disk use. Before version 3, Landlock misses truncation without write access.
    opening = (_O_ACCMODE | _O_TRUNC | _O_TMPFILE, (0, 1, 2, _O_TRUNC | 1, _O_TRUNC | 2))
    return {
        "open": (1, *opening),
        "openat": (2, *opening),
        "mmap": (3, _MAP_SHARED, (0,)),  # Shared memory outlives its mapping, and so escapes RLIMIT_AS.
        "fcntl": (1, _WHOLE, (0, 1, 2, 3, 4, 1030)),  # Flags and duplicates. F_SETOWN could send a signal.
        "ioctl": (1, _WHOLE, (0x5401, 0x5450, 0x5451)),  # TCGETS, FIONCLEX, FIOCLEX
        "prlimit64": (0, _WHOLE, (0,)),
        **dict.fromkeys(("kill", "tkill", "tgkill"), (0, _WHOLE, (pid,))),
    }
