"""The token log: one row per attempt at a call."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TypeVar

from qedflow.core.chat import Outcome
from qedflow.core.journal.records import Attempt
from qedflow.core.wording import plural

_Amount = TypeVar("_Amount", int, float)
TokenRow = dict[str, str | int | float | bool | None]


def timestamp(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def token_row(problem: str, attempt: Attempt) -> TokenRow:
    known_end = attempt.outcome is not Outcome.LOST
    first, speed = attempt.first_token_at, attempt.tokens_per_second
    return {
        "problem": problem,
        "task": attempt.task,
        "attempt": attempt.number,
        "role": attempt.role,
        "model": attempt.model,
        "endpoint": attempt.replica,
        "outcome": attempt.outcome.value,
        **attempt.usage.model_dump(),
        "started_at": timestamp(attempt.started_at),
        "ended_at": timestamp(attempt.at) if known_end else None,
        "seconds": round(attempt.at - attempt.started_at, 3) if known_end else None,
        "first_token_seconds": None if first is None else round(first - attempt.started_at, 3),
        "tokens_per_s": None if speed is None else round(speed, 1),
        "usd": None if attempt.usd is None else round(attempt.usd, 8),
        "detail": attempt.detail,
        "simulated": attempt.simulated,
    }


@dataclass(frozen=True)
class Totals:
    """Sums of what was reported. A sum is None when no attempt reported that figure."""

    attempts: int
    failed: int
    unreported: int
    """Attempts whose endpoint gave no token counts."""
    input_tokens: int | None
    cached_tokens: int | None
    output_tokens: int | None
    reasoning_tokens: int | None
    usd: float | None
    tokens_per_s: float | None
    estimated_usd: float | None = None
    """The part of ``usd`` that is an estimate, for attempts without token counts."""
    unpriced: int = 0
    """Attempts with counts but no price, which ``usd`` leaves out."""

    @classmethod
    def of(cls, attempts: Iterable[Attempt]) -> "Totals":
        """In one pass, since a long run's attempts are slow to go through."""
        inputs, cached, outputs, reasoning, costs, estimates = [], [], [], [], [], []
        failed, unpriced, seconds, ok = 0, 0, 0.0, Outcome.OK
        for attempt in attempts:
            usage, usd = attempt.usage, attempt.usd
            inputs.append(usage.input_tokens)
            cached.append(usage.cached_tokens)
            outputs.append(written := usage.output_tokens)
            reasoning.append(usage.reasoning_tokens)
            costs.append(usd)
            failed += attempt.outcome is not ok
            if written is not None:
                seconds += attempt.at - attempt.started_at
            if usd is None:
                if estimate := attempt.estimated_usd:
                    estimates.append(estimate)
                elif written is not None:
                    unpriced += 1
        output = known_sum(outputs)
        return cls(
            attempts=len(outputs),
            failed=failed,
            unreported=outputs.count(None),
            input_tokens=known_sum(inputs),
            cached_tokens=known_sum(cached),
            output_tokens=output,
            reasoning_tokens=known_sum(reasoning),
            usd=known_sum([*costs, *estimates]),
            estimated_usd=sum(estimates) or None,
            unpriced=unpriced,
            tokens_per_s=output / seconds if output is not None and seconds > 0 else None,
        )

    @property
    def cache_share(self) -> float | None:
        if self.cached_tokens is None or not self.input_tokens:
            return None
        return min(1.0, self.cached_tokens / self.input_tokens)

    def __str__(self) -> str:
        return f"{self.counts} Cost: {cost_text(self.usd, self.estimated_usd, self.unpriced)}."

    @property
    def counts(self) -> str:
        return (
            f"{plural(self.attempts, 'model call')} ({self.failed:,} failed or cancelled). "
            f"Tokens: {count_text(self.input_tokens)} input ({count_text(self.cached_tokens)} cached), "
            f"{count_text(self.output_tokens)} output ({count_text(self.reasoning_tokens)} reasoning)."
        )


def known_sum(amounts: Iterable[_Amount | None]) -> _Amount | None:
    """None, never 0, when none of them is known."""
    known = [amount for amount in amounts if amount is not None]
    return sum(known) if known else None


def count_text(count: float | None) -> str:
    return "unknown" if count is None else f"{count:,.0f}"


def usd_text(usd: float | None) -> str:
    if usd is None:
        return "unpriced"
    return f"${usd:,.4f}" if 0 < usd < 1 else f"${usd:,.2f}"


def sum_text(usd: float | None, unpriced: float | None) -> str:
    """A sum that leaves out attempts with no price must not read as the whole cost."""
    return ("at least " if unpriced and usd is not None else "") + usd_text(usd)


def cost_text(usd: float | None, estimated_usd: float | None, unpriced: float | None) -> str:
    return sum_text(usd, unpriced) + (
        f", of which {usd_text(estimated_usd)} is estimated" if estimated_usd else ""
    )
