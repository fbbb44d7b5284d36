"""The inbox of a run in S3: one object for each instruction, written only if its number is free."""

import logging
import math
import re
import time

from pydantic import ValidationError

from qedflow.core.errors import JournalError
from qedflow.core.output.files import write_atomically
from qedflow.core.output.folder import OutputFolder
from qedflow.core.steering.inbox import FolderInbox
from qedflow.core.steering.instructions import Instruction
from qedflow.core.threads import in_thread
from qedflow.infra.s3.bucket import Bucket, S3Error
from qedflow.infra.s3.segments import ForkError

log = logging.getLogger(__name__)

_UNDER = "state/steering/"
_NAME = re.compile(r"[0-9]{6}\.json(\.old)?")
_LOOK_SECONDS = 2.0


class S3Inbox:
    """It keeps a copy in a folder's inbox, which is where the run reads it."""

    def __init__(self, bucket: Bucket, folder: OutputFolder) -> None:
        self._bucket, self._folder = bucket, folder
        self._looked_at = -math.inf

    def give(self, instruction: Instruction) -> Instruction:
        while True:
            number = 1 + max((int(name[:6]) for name in self.download()), default=0)
            stored = instruction.numbered(number)
            name, data = f"{stored.key}.json", stored.model_dump_json(indent=1).encode()
            # It is ours after all if the reply to the write was lost.
            if self._bucket.put_if_absent(_UNDER + name, data) or self._bucket.get(_UNDER + name) == data:
                write_atomically(self._folder.steering / name, data)
                return stored

    def download(self) -> list[str]:
        """Copy the new ones, in order. Returns the names of all, damaged ones included."""
        listed = (name.removeprefix(_UNDER) for name in self._bucket.list(_UNDER))
        names = [name for name in listed if _NAME.fullmatch(name)]
        for name in (name for name in names if name.endswith(".json")):
            if not (self._folder.steering / name).exists() and (data := self._bucket.get(_UNDER + name)):
                try:
                    Instruction.model_validate_json(data)
                except ValidationError as error:
                    where = self._bucket.location / (_UNDER + name)
                    raise JournalError(
                        f"The instruction {where} is damaged. Add .old to its name."
                    ) from error
                write_atomically(self._folder.steering / name, data)
        return names

    def upload(self) -> None:
        """Those that the folder was given while it ran without S3."""
        for path in sorted(self._folder.steering.glob("*.json")):
            name, data = _UNDER + path.name, path.read_bytes()
            if not (self._bucket.get(name) == data or self._bucket.put_if_absent(name, data)):
                raise ForkError(f"{self._bucket.location / name} is another instruction than {path}.")

    async def since(self, number: int) -> list[Instruction]:
        if time.monotonic() - self._looked_at >= _LOOK_SECONDS:
            try:
                await in_thread(self.download)
            except (S3Error, JournalError) as error:
                log.info("%s", error)
            self._looked_at = time.monotonic()
        return FolderInbox(self._folder).read(number)
