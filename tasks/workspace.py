"""The files that one line of work keeps between its tool calls. They exist only in the journal."""

import json
from base64 import b64decode, b64encode
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from qedflow.core.frozen import sha256
from qedflow.core.journal.database import Journal
from qedflow.core.journal.records import ToolResult

REWRITES = 50
"""A problem's journal takes this many times ``tools.files_mb``, since it keeps every version."""


class Change(NamedTuple):
    """What a tool call's record needs, to keep the files that the call left."""

    listing: str
    texts: tuple[str, ...] = ()
    stored: int = 0


@dataclass
class Workspace:
    """A conversation starts with none of anyone's files, unless it is handed its predecessor's listing."""

    listing: str = ""
    """The hash of a JSON object that gives each file's hash by its name."""

    def read(self, journal: Journal) -> dict[str, bytes]:
        return {name: b64decode(journal.text(text)) for name, text in self._hashes(journal).items()}

    def change(self, journal: Journal, files: Mapping[str, bytes], limit: int) -> Change | None:
        """None if the journal has no more room for files. ``limit`` is in bytes, for one workspace."""
        texts = {name: b64encode(data).decode() for name, data in sorted(files.items())}
        hashes, known = {name: sha256(text) for name, text in texts.items()}, self._hashes(journal)
        if hashes == known:
            return Change(self.listing)
        new = [name for name in texts if hashes[name] not in known.values()]
        stored = sum(len(files[name]) for name in new)
        if stored and stored + sum(it.stored for it in journal.of_kind(ToolResult)) > REWRITES * limit:
            return None
        listing = json.dumps(hashes)
        return Change(sha256(listing), (listing, *(texts[name] for name in new)), stored)

    def _hashes(self, journal: Journal) -> dict[str, str]:
        return dict(json.loads(journal.text(self.listing))) if self.listing else {}
