"""What is scored, and what it earns."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Final, Literal

from qedflow.core.frozen import Frozen
from qedflow.core.gate.checks import Verdict
from qedflow.core.gate.findings import Finding

Chat = Sequence[Mapping[str, object]]
"""Messages, each with a ``role`` and a ``content``."""

GUARDED: Final = "guarded"
"""The verdict where a guard gave 0, and no judge was asked."""
REFERENCE_KEYS = ("reference", "solution", "marking_scheme", "rubric")
"""The columns in which trainers' data may have a reference solution or a marking scheme."""


@dataclass(frozen=True)
class Rollout:
    prompt: str | Chat
    """The bare problem, the prompt that a run renders, or a chat."""
    response: str | Chat
    reference: str | None = None
    """A reference solution or a marking scheme."""
    truncated: bool = False
    """The sampler stopped it at its limit, which the text alone may not show."""


class Reward(Frozen):
    reward: float | None
    """From 0 to 1. None if a judge failed, which is neither a zero nor a pass."""
    verdict: Verdict | Literal["guarded"] | None
    findings: tuple[Finding, ...] = ()
    """The harshest judge's, or the guard's, whose ``kind`` names it."""
    assessment: str = ""
    """The harshest judge's."""
    proof: str = ""
    """The text that the judges were shown."""
    fault: str = ""
    """Why there is no reward."""
    simulated: bool = False


def as_reference(*given: object) -> str | None:
    """Data sets hold a text, a number, a list of points or nothing. A table fills a gap with NaN."""
    present = (it for it in given if it is not None and not (isinstance(it, float) and it != it))
    texts = (it if isinstance(it, str) else json.dumps(it, ensure_ascii=False, default=str) for it in present)
    return (
        "\n\n".join(dict.fromkeys(it.strip() for it in texts if it.strip() not in ("", "[]", "{}"))) or None
    )
