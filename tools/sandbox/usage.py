"""How much memory, disk and processor time a program's tree has taken."""

import os
import stat
import time

from qedflow.tools.sandbox.job import Job
from qedflow.tools.sandbox.kernel import process_fields

_UNKNOWN = 2**62
_GONE = (FileNotFoundError, NotADirectoryError, ProcessLookupError)
_PAUSE_PER_SECOND_OF_COUNTING = 20
_DEEPEST, _LONGEST_PATH = 100, 2000
_OWN_AND_CHILDRENS_TICKS = slice(11, 15)


class Usage:
    """Make it before the program starts."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._folders = [
            path for path in job.write if not any(path.startswith(f"{other}/") for other in job.write)
        ]
        size, files = self._in_folders(mend=True)
        self._most_bytes = max(job.disk_mb * 2**20, size if size < _UNKNOWN else 0)
        self._most_files = max(job.files, files)
        self._next_disk_count = 0.0
        self._was_over_memory = False

    def limit_met(self, tasks: dict[int, int], *, last: bool = False) -> str | None:
        # Twice running, since a child that is about to start a program seems to hold its parent's memory.
        over = not self._job.alone and self._is_over_memory(tasks)
        if over and self._was_over_memory:
            return "memory"
        self._was_over_memory = over
        if last or time.monotonic() >= self._next_disk_count:
            began = time.process_time()
            size, files = self._in_folders(mend=last)
            if size + self._in_removed_files(tasks) > self._most_bytes or files > self._most_files:
                return "disk"
            pause = (time.process_time() - began) * _PAUSE_PER_SECOND_OF_COUNTING
            self._next_disk_count = time.monotonic() + pause
        return None

    def _is_over_memory(self, tasks: dict[int, int]) -> bool:
        most = self._job.memory_mb * 1024
        # Through any live thread, since a process whose first thread has ended shows no memory.
        held: dict[int, tuple[int, dict[bytes, bytes]]] = {}
        for task, process in tasks.items():
            if process not in held and b"RssAnon" in (fields := process_fields(task)):
                held[process] = task, fields
        if sum(_kilobytes(fields, b"RssAnon", b"VmSwap", b"VmPTE") for _, fields in held.values()) <= most:
            return False
        # That counted pages once for each process that shares them. This is exact, but slower.
        try:
            return most < sum(
                _kilobytes(fields, b"VmPTE")
                + _kilobytes(process_fields(task, "smaps_rollup"), b"Pss_Anon", b"SwapPss")
                for task, fields in held.values()
            )
        except PermissionError:
            return True

    def _in_folders(self, *, mend: bool = False) -> tuple[int, int]:
        """Bytes and files. A folder that cannot be listed could hold any amount."""
        size = files = 0
        waiting = list(self._folders)
        while waiting:
            try:
                with os.scandir(waiting.pop()) as entries:
                    for entry in entries:
                        try:
                            found = entry.stat(follow_symlinks=False)
                        except _GONE:
                            continue
                        files += 1
                        size += _bytes(found)
                        if stat.S_ISDIR(found.st_mode):
                            waiting.append(self._mended(entry.path, found) if mend else entry.path)
            except _GONE:
                continue
            except OSError:
                size = _UNKNOWN
        return size, files

    def _mended(self, folder: str, found: os.stat_result) -> str:
        """Unlock it, and move it up if it is too deep, or the caller could not copy or remove it."""
        too_deep = folder.count("/") > _DEEPEST or len(os.fsencode(folder)) > _LONGEST_PATH
        if not (too_deep or ~found.st_mode & stat.S_IRWXU):
            return folder
        # By descriptor, since another program in the same folder could put a link in its place.
        handle = os.open(folder, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            held = f"/proc/self/fd/{handle}"
            if not self._job.may_write(os.readlink(held)):
                return folder
            os.chmod(held, os.fstat(handle).st_mode | stat.S_IRWXU)
            if not too_deep:
                return folder
            root = next(root for root in self._folders if folder.startswith(f"{root}/"))
            moved = f"{root}/too-deep-{os.urandom(4).hex()}"
            os.rename(f"{held}/../{os.path.basename(folder)}", moved)
            return moved
        finally:
            os.close(handle)

    def _in_removed_files(self, tasks: dict[int, int]) -> int:
        """A file with no name takes disk for as long as it is open."""
        sizes = {}
        # The filter gives all the threads of a process the same descriptors.
        for task in {process: task for task, process in tasks.items()}.values():
            try:
                names = os.listdir(f"/proc/{task}/fd")
            except OSError:
                continue
            for name in names:
                try:
                    found = os.stat(f"/proc/{task}/fd/{name}")
                except OSError:
                    continue
                if stat.S_ISREG(found.st_mode) and not found.st_nlink:
                    sizes[found.st_dev, found.st_ino] = _bytes(found)
        given = os.fstat(self._job.streams[0])
        sizes.pop((given.st_dev, given.st_ino), None)
        return sum(sizes.values())


def processor_seconds(tasks: dict[int, int]) -> float:
    """Of the live processes, and of the ended ones that they or the keeper have waited for."""
    ticks = 0
    for process in set(tasks.values()):
        try:
            with open(f"/proc/{process}/stat", "rb") as line:
                ticks += sum(map(int, line.read().rpartition(b")")[2].split()[_OWN_AND_CHILDRENS_TICKS]))
        except _GONE:
            continue
    keeper = os.times()
    return ticks / os.sysconf("SC_CLK_TCK") + keeper.children_user + keeper.children_system


def _kilobytes(fields: dict[bytes, bytes], *names: bytes) -> int:
    return sum(int(fields.get(name, 0)) for name in names)


def _bytes(found: os.stat_result) -> int:
    return max(found.st_size, found.st_blocks * 512)
