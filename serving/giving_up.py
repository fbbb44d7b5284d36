"""The kinds of failed attempt, and when a call stops trying."""

from qedflow.core.chat import Outcome
from qedflow.core.durations import format_duration
from qedflow.core.errors import CallFailedError, ContextOverflowError
from qedflow.core.records import Attempt
from qedflow.core.settings import Retries
from qedflow.serving.call import Call
from qedflow.serving.pool import ReplicaPool

UNUSABLE = {Outcome.LENGTH, Outcome.FILTERED, Outcome.UNPARSEABLE, Outcome.TOTAL_TIMEOUT}
"""The model's own failures. Enough of them make a step void."""
JUNK = {Outcome.EMPTY, Outcome.REPETITION, Outcome.LEAKED_MARKERS}
"""Signs of a sick replica or too long a context, which must not be counted against the mathematics."""
REFUSALS = {
    Outcome.UNAUTHORIZED: "Correct the API key",
    Outcome.NOT_FOUND: "Correct the base URL or the model name",
    Outcome.REJECTED: "Correct the endpoint's settings",
}
_MOST_BROKEN_STREAMS = 6
"""A request that keeps breaking off in mid-reply may be what crashes the server, and each try is paid."""


def give_up_on_junk(retries: Retries, call: Call, last: Attempt, count: int) -> None:
    if count < retries.replies:
        return
    if call.continues:
        raise ContextOverflowError(f"the conversation keeps ending in {last.outcome}")
    raise CallFailedError(
        f"{last.task}: {last.replica} gave {count} replies that were no answer at all ({last.detail}). "
        "Check the server, then retry."
    )


def give_up_if_hopeless(
    retries: Retries, last: Attempt, pool: ReplicaPool, down_for: float, broken: int
) -> None:
    where = f"{last.task}: {last.replica}"
    if pool.all_refuse:
        raise CallFailedError(
            f"{where} refused the call ({last.detail}). {REFUSALS[last.outcome]}, then retry."
        )
    if broken >= _MOST_BROKEN_STREAMS:
        raise CallFailedError(
            f"{where} broke off {broken} replies ({last.detail}). Check the server's log, then retry."
        )
    if down_for >= retries.outage:
        raise CallFailedError(
            f"{where} has failed for {format_duration(down_for)} ({last.detail}). "
            "Bring it back or name another endpoint, then retry."
        )
