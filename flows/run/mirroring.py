"""A run whose input or output is in S3. It works in a local folder, and a thread keeps S3 up to date."""

import gc
import logging
import shutil
import signal
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from qedflow.core.clock import LAST_UPLOAD_SECONDS, Deadline, SystemClock, block_until, wait_until
from qedflow.core.errors import InputError, JournalError, QedflowError
from qedflow.core.frozen import sha256
from qedflow.core.output.files import write_atomically
from qedflow.core.output.folder import OutputFolder, user_cache
from qedflow.infra.s3.bucket import Bucket, S3Error, S3Location, S3OutageError, path_within, side_by_side
from qedflow.infra.s3.mirror import Mirror
from qedflow.infra.s3.segments import ForkError

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 2.0
_CONTEST_START_SECONDS = 600.0
AFTER_SIGNAL_SECONDS = 4.5
"""Of the 8 that a stop may take. On a busy machine the exit itself needs the rest."""

T = TypeVar("T")


def outlasting_outage(read: Callable[[], T], contest: bool) -> T:
    """At the start. In a contest nobody is there to run the command again."""
    give_up_at, told = time.monotonic() + _CONTEST_START_SECONDS, False
    while True:
        try:
            return read()
        except S3OutageError as error:
            if not contest or time.monotonic() > give_up_at:
                raise
            if not told:
                log.warning("%s The run waits for it.", error)
            told = True
        time.sleep(_PAUSE_SECONDS)


def working_folder(location: S3Location) -> Path:
    """The same for the same address, so that a second start on this machine finds unsent work."""
    return user_cache() / "runs" / f"{location.bucket}-{sha256(str(location))[:12]}"


def download_input(address: str, folder: OutputFolder) -> Path:
    """One object, or the objects directly under a prefix as a folder of problems."""
    location = S3Location.parse(address)
    bucket, place = Bucket(location), folder.state / "input"
    path = path_within(place, location.key.rpartition("/")[2]) or place / "problems"
    data = bucket.get("") if location.key and not address.endswith("/") else None
    if data is not None:
        files = {path: data}
    else:
        names = [name for name in bucket.list() if "/" not in name and path_within(path, name)]
        found = zip(names, side_by_side(bucket.get, names), strict=True)
        files = {path / name: body for name, body in found if body is not None}
    if not files:
        raise InputError(f"There is nothing at {location}. Check the address.")
    folder.refuse_foreign_state()
    with folder.run_lock(wait=1):
        shutil.rmtree(place, ignore_errors=True)
        for file, body in files.items():
            write_atomically(file, body)
    return path


class Mirroring:
    """The run never waits for it, until the last upload."""

    def __init__(self, address: str, work: Path | None) -> None:
        self.location = S3Location.parse(address)
        self.folder = OutputFolder((work or working_folder(self.location)).absolute())
        self._mirror = Mirror(Bucket(self.location), self.folder)
        self._thread = threading.Thread(target=self._keep_up, daemon=True)
        self._ending = threading.Event()
        self._complete = False
        self._fault: str | None = None
        self._give_up_at = 0.0

    def pull(self, restart: Collection[str], *, must_exist: bool, contest: bool) -> None:
        self.folder.refuse_foreign_state()
        try:
            with self.folder.run_lock(wait=1):
                self.folder.uploaded.unlink(missing_ok=True)
                pull = self._mirror.pull_run if must_exist else self._mirror.pull
                outlasting_outage(lambda: pull(restart), contest)
                outlasting_outage(self._mirror.inbox.upload, contest)
        except ForkError as error:
            raise InputError(
                f"{error} {self.folder.root} went another way. To resume from S3, use an empty --work."
            ) from error
        except JournalError as error:
            raise InputError(
                f"{error} Nothing was started. If the damage is local, use an empty --work. "
                "If it is in S3, --restart that problem."
            ) from error
        except S3Error as error:
            raise InputError(f"{error} Nothing was started, since a run may be there.") from error
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.folder.root}: {error.strerror}. Choose another --work."
            ) from error

    def start(self) -> None:
        """Once the journals are in their places."""
        self._thread.start()

    def finish(self, signalled_at: float | None, deadline: Deadline | None) -> bool:
        """Returns whether S3 holds all that the folder does. ``signalled_at`` is on the monotonic clock."""
        if self._thread.ident is None:
            return True
        left = deadline.time_to_upload(time.time()) if deadline else LAST_UPLOAD_SECONDS
        self._give_up_at = time.monotonic() + min(left, LAST_UPLOAD_SECONDS)
        if signalled_at is not None:
            hurried = max(signalled_at + AFTER_SIGNAL_SECONDS, time.monotonic() + 0.5)
            self._give_up_at = min(self._give_up_at, hurried)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._hurry)
        self._ending.set()
        gc.freeze()  # Or the exit spends seconds of a busy machine on collecting what boto3 loaded.
        block_until(lambda: not self._thread.is_alive() or time.monotonic() >= self._give_up_at, every=0.05)
        if self._complete:
            with suppress(OSError):
                self.folder.uploaded.touch()
        else:
            log.error(
                "The last upload failed, so %s is incomplete. %s Everything is in %s.",
                self.location,
                self._fault or "S3 did not answer in time.",
                self.folder.root,
            )
        return self._complete

    async def send_records(self) -> None:
        """What has been written since ``finish``. The caller bounds the wait."""

        def push() -> None:
            with suppress(QedflowError, OSError):
                self._mirror.push(last=True)

        if self._complete and not self._thread.is_alive():
            self._thread = threading.Thread(target=push, daemon=True)
            self._thread.start()
            await wait_until(SystemClock(), lambda: not self._thread.is_alive(), every=0.05)

    def _hurry(self, *_: object) -> None:
        self._give_up_at = min(self._give_up_at, time.monotonic() + AFTER_SIGNAL_SECONDS)

    def _keep_up(self) -> None:
        while True:
            last = self._ending.is_set()
            try:
                self._mirror.push(last=last)
                if not last:
                    self._mirror.inbox.download()
            except ForkError as error:
                self._fault = str(error)
                log.warning("%s This one sends no more, and goes on in %s.", error, self.folder.root)
                return
            except (QedflowError, OSError) as error:
                if self._fault is None and not last:
                    log.warning("%s The run goes on in %s, and S3 will catch up.", error, self.folder.root)
                self._fault = str(error)
            else:
                if last:
                    self._fault = " ".join(
                        str(error)
                        for name, error in self._mirror.unreadable.items()
                        if "/set-aside/" not in name
                    )
                    self._complete = not self._fault
                    return
                if self._fault is not None:
                    log.warning("%s has caught up.", self.location)
                self._fault = None
            if last:
                time.sleep(0.5)
            else:
                self._ending.wait(_PAUSE_SECONDS)
