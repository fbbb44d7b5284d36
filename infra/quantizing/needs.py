"""The memory and disk that quantising takes, and whether this machine has them."""

import shutil
from contextlib import suppress
from pathlib import Path

import psutil

from qedflow.core.frozen import Frozen
from qedflow.infra.quantizing.checkpoint import GROUP, Checkpoint, hub_cache

LOGIT_ROWS = 256
"""Positions whose whole distributions are in memory at once."""
CGROUP = Path("/sys/fs/cgroup")
_LIBRARY_BYTES = 2 * 10**9
_DISK_MARGIN = 1.05


class Need(Frozen):
    what: str
    needed: int
    free: int

    @property
    def short(self) -> bool:
        return self.needed > self.free

    def __str__(self) -> str:
        return f"{self.what}: about {self.needed / 1e9:,.2f} GB needed, {self.free / 1e9:,.2f} GB free"


def output_bytes(checkpoint: Checkpoint) -> int:
    """Half a byte for each expert weight and two for each scale. The rest stays at 16 bits."""
    experts = checkpoint.expert_parameters
    return experts // 2 + 2 * experts // GROUP + 2 * (checkpoint.parameters - experts)


def memory_bytes(checkpoint: Checkpoint, tokens: int) -> int:
    """The model at 16 bits beside its packed form, and a layer's input and output for every token."""
    weights = 2 * checkpoint.parameters + output_bytes(checkpoint)
    return weights + 2 * 2 * tokens * checkpoint.hidden + working_bytes(checkpoint)


def working_bytes(checkpoint: Checkpoint) -> int:
    """What a GPU holds, if there is one: a layer and a copy of it, the head, and some logits."""
    layer = 2 * checkpoint.expert_parameters // checkpoint.expert_layers
    head = checkpoint.vocabulary * (2 * checkpoint.hidden + 6 * 4 * LOGIT_ROWS)
    return 2 * layer + head + _LIBRARY_BYTES


def machine_needs(checkpoint: Checkpoint, tokens: int, out: Path) -> list[Need]:
    needs = [Need(what="Memory", needed=memory_bytes(checkpoint, tokens), free=free_memory())]
    # Plain rounding's files are removed before the real ones are written.
    disks = {_existing(out): output_bytes(checkpoint)}
    if checkpoint.download_bytes:
        cache = _existing(hub_cache())
        place = next((other for other in disks if other.stat().st_dev == cache.stat().st_dev), cache)
        disks[place] = disks.get(place, 0) + checkpoint.download_bytes
    return needs + [
        Need(what=f"Disk at {place}", needed=int(size * _DISK_MARGIN), free=shutil.disk_usage(place).free)
        for place, size in disks.items()
    ]


def free_memory() -> int:
    """In a container, the host's figure is not the limit."""
    free = int(psutil.virtual_memory().available)
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            free = min(free, int((CGROUP / limit).read_text()))
    return free


def _existing(path: Path) -> Path:
    return next(place for place in (path, *path.absolute().parents) if place.exists())
