"""What ``pool run`` reads from S3 before it starts."""

import asyncio
import logging
from contextlib import suppress

from qedflow.core.clock import Clock, Deadline
from qedflow.core.output.files import write_atomically
from qedflow.core.output.manifest import Manifest
from qedflow.core.threads import in_thread
from qedflow.flows.backends.pool.waiting import while_answering
from qedflow.flows.run.opening import RunSpec
from qedflow.infra.s3.bucket import Bucket
from qedflow.infra.s3.mirror import Mirror

log = logging.getLogger(__name__)

_ANNOUNCE_SECONDS = 10


async def deadline_in_force(spec: RunSpec, bucket: Bucket, clock: Clock) -> Deadline:
    """A run that is already there keeps its own, whatever ``--deadline`` says."""
    deadline = Deadline.starting(spec.started_at, spec.settings.run.deadline)
    found = await while_answering(bucket, in_thread(bucket.get, "state/run.json"), deadline, clock)
    with suppress(ValueError):  # The download says what to do about damage.
        deadline = Manifest.model_validate_json(found or b"").deadline
    if spec.extend is None:
        return deadline
    return deadline.moved_to(max(deadline.ends_at, spec.started_at) + spec.extend)


async def download(mirror: Mirror, deadline: Deadline, clock: Clock) -> None:
    notice = asyncio.get_running_loop().call_later(
        _ANNOUNCE_SECONDS, log.warning, "Still reading the run from %s.", mirror.bucket.location
    )
    try:
        await while_answering(mirror.bucket, in_thread(_pull, mirror), deadline, clock)
    finally:
        notice.cancel()


def _pull(mirror: Mirror) -> None:
    mirror.pull(past_damage=True)
    for path, cause in mirror.damaged.items():
        log.warning("%s", cause)
        if path != mirror.folder.screening:  # That one is simply made again.
            write_atomically(path, b"")  # It reads as damaged. A missing one would start its problem anew.
