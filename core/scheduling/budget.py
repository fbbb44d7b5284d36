"""What calls consume, and how much of it a limit still allows."""

from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal

from qedflow.core.chat import CHARACTERS_PER_TOKEN, Usage
from qedflow.core.frozen import Frozen
from qedflow.core.scheduling.prices import Prices

Measure = Literal["tokens", "output_tokens", "metered_output_tokens", "usd", "metered_usd"]

TOKENS_PER_SECOND = 50
"""For estimates only: about the speed of a large hosted model."""
_MOST_RESERVED = 0.8
"""Of a problem's share, so that one long reply at the start does not end its search."""


class Spend(Frozen):
    tokens: float = 0
    output_tokens: float = 0
    metered_output_tokens: float = 0
    usd: float = 0
    metered_usd: float = 0

    @classmethod
    def of(cls, usage: Usage, prices: Prices | None, *, metered: bool) -> "Spend":
        output, usd = usage.output_tokens or 0, (prices.cost(usage) if prices else None) or 0
        return cls(
            tokens=(usage.input_tokens or 0) + output,
            output_tokens=output,
            metered_output_tokens=output if metered else 0,
            usd=usd,
            metered_usd=usd if metered else 0,
        )

    def plus(self, other: "Spend", times: float = 1) -> "Spend":
        return Spend(
            tokens=self.tokens + other.tokens * times,
            output_tokens=self.output_tokens + other.output_tokens * times,
            metered_output_tokens=self.metered_output_tokens + other.metered_output_tokens * times,
            usd=self.usd + other.usd * times,
            metered_usd=self.metered_usd + other.metered_usd * times,
        )

    def amount(self, measure: Measure) -> float:
        value: float = getattr(self, measure)
        return value


class RequestRate(Frozen):
    """What one request costs."""

    prompt: Spend = Spend()
    per_token: Spend = Spend()

    def charge(self, output_tokens: int) -> Spend:
        return self.prompt.plus(self.per_token, output_tokens)


def unreported_output(characters: int, seconds: float, max_tokens: int) -> int:
    """The tokens of a reply that nobody counted. A provider bills thinking that it never showed."""
    return min(max_tokens, max(characters // CHARACTERS_PER_TOKEN, int(seconds * TOKENS_PER_SECOND)))


def total_spend(spends: Iterable[Spend]) -> Spend:
    spends = list(spends)
    return Spend(**{name: sum(map(attrgetter(name), spends)) for name in Spend.model_fields})


class Reserve(Frozen):
    """What a problem's search must leave, at what its calls have cost so far."""

    needed: Spend
    """For one whole try at the gate, and for writing a partial result."""
    spare: Spend
    """For a candidate's try that fails before that."""
    used: Spend
    """Since the search's last call."""
    review: Spend
    """Of one more attempt."""
    screening: Spend
    usual_reply: int
    """The output tokens of an attempt."""

    def size(self, measure: Measure, share: float) -> float:
        """``share`` is the problem's part of a limit. One far too small for the gate keeps nothing."""
        needed = self.needed.amount(measure)
        if needed > 2 * share:
            return 0
        with_spare = min(needed + self.spare.amount(measure), share / 2)
        return min(max(needed, with_spare), _MOST_RESERVED * share)

    def unused(self, measure: Measure, share: float) -> float:
        return max(0, self.size(measure, share) - self.used.amount(measure))


class Account(Spend):
    """What a problem has spent, and its claim on the rest. One that has stopped claims nothing."""

    reserve: Reserve | None = None
    waiting: bool = False
    """It has yet to write anything, so other searches leave it an equal share."""


class Limit(Frozen):
    scope: Literal["problem", "run"]
    measure: Measure
    amount: float
    setting: str
    """The setting that raises it."""

    @property
    def in_dollars(self) -> bool:
        return self.measure in ("usd", "metered_usd")

    def __str__(self) -> str:
        size = f"${self.amount:,.2f}" if self.in_dollars else f"{self.amount:,.0f}"
        unit = "" if self.in_dollars else " " + self.measure.replace("_", " ")
        return f"{size}{unit} per {self.scope} ({self.setting})"


@dataclass(frozen=True)
class TokenAllowance:
    output_tokens: int
    binding: Limit | None
    """The limit that cut the allowance below what was asked for."""


def allowance(
    wanted: int, prompt: Spend, per_token: Spend, left: Iterable[tuple[Limit, float]]
) -> TokenAllowance:
    """How many of the wanted output tokens fit in what is left of every limit, after the prompt."""
    allowed = TokenAllowance(wanted, None)
    for limit, amount in left:
        price, rate = prompt.amount(limit.measure), per_token.amount(limit.measure)
        if price == 0 and rate == 0:
            continue
        fits = 0 if amount < price else wanted if rate == 0 else int((amount - price) / rate)
        if fits < allowed.output_tokens:
            allowed = TokenAllowance(fits, limit)
    return allowed
