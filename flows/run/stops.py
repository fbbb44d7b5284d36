"""The reasons for which a problem is stopped from outside."""

from qedflow.core.journal.records import Status, Stop
from qedflow.core.output.manifest import POOL_RESUME

RESUME = "qedflow resume DIR"
EXTEND = f"To go on, move it: {RESUME} --extend 2h."
DEADLINE = Status(stop=Stop.DEADLINE, reason=f"The deadline was reached. {EXTEND}")
SHARE = Status(stop=Stop.SHARE, reason="It has used its share of the time, and other problems were waiting.")
PAUSED = Status(stop=Stop.PAUSED, reason="Paused. To go on: qedflow steer continue DIR.")
REPLACED = Status(stop=Stop.PAUSED, reason="Its statement was replaced.")
CANCELLED = Status(stop=Stop.CANCELLED, reason="Cancelled by the operator.")
DELETED = Status(stop=Stop.CANCELLED, reason="Cancelled by the operator, who deleted it in Prefect's UI.")
INTERRUPTED = Status(stop=Stop.INTERRUPTED, reason="Interrupted. Run the same command to resume.")


def on_pool(status: Status) -> Status:
    """With the command that resumes a pool's run."""
    return status.model_copy(update={"reason": status.reason.replace(RESUME, " ".join(POOL_RESUME))})
