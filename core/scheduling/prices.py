"""List prices, and what tokens cost at them."""

import time
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from pydantic import ConfigDict, NonNegativeFloat

from qedflow.core.chat import Usage
from qedflow.core.frozen import Frozen

if TYPE_CHECKING:
    from genai_prices.types import PriceCalculation


class Prices(Frozen):
    """US dollars per million tokens."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    input: NonNegativeFloat
    cached: NonNegativeFloat | None = None
    """The price of a cache hit; the input price when there is no discount."""
    cache_write: NonNegativeFloat | None = None
    output: NonNegativeFloat
    listed_as: tuple[str, str] | None = None
    """The provider and model in genai-prices, which then prices each call by its length and hour too."""

    def cost(self, usage: Usage, at: float | None = None) -> float | None:
        """Now, unless ``at`` is given."""
        if usage.input_tokens is None or usage.output_tokens is None:
            return None
        # SGLang's K3 wire leaves stub tokens out of the prompt count, so hits can exceed it.
        cached = min(usage.cached_tokens or 0, usage.input_tokens)
        written = min(usage.cache_write_tokens or 0, usage.input_tokens - cached)
        if self.listed_as and usage.billed_usd is not None:
            return usage.billed_usd
        if self.listed_as and (
            listed := _listed_cost(
                *self.listed_as,
                at,
                input_tokens=usage.input_tokens,
                cache_read_tokens=cached,
                cache_write_tokens=written,
                cache_write_1h_tokens=min(usage.hour_cache_write_tokens or 0, written),
                output_tokens=usage.output_tokens,
            )
        ):
            return float(listed.total_price)
        return (
            (usage.input_tokens - cached - written) * self.input
            + cached * (self.input if self.cached is None else self.cached)
            + written * (self.input if self.cache_write is None else self.cache_write)
            + usage.output_tokens * self.output
        ) / 1e6

    @property
    def dearest(self) -> float:
        """The most that a million tokens of any kind cost, for long prompts and at peak hours too."""
        at = _dearest_hour(*self.listed_as) if self.listed_as else None

        def cost(**tokens: int) -> float:
            usage = Usage.model_validate({"input_tokens": 10**6, "output_tokens": 0} | tokens)
            return self.cost(usage, at) or 0

        written = cost(cache_write_tokens=10**6, hour_cache_write_tokens=10**6)
        output = round(cost(output_tokens=10**6) - cost(), 9)
        return max(cost(), cost(cached_tokens=10**6), written, output, self.output)


FREE = Prices(input=0, output=0)

TOKEN_PRICES = {"deepinfra-kimi-k3": Prices(input=2.85, cached=0.285, output=14.25)}
"""DeepInfra's list prices at the time of First Proof Batch 3."""

GPU_HOUR_PRICES = {"b300": 5.89, "b200": 4.89}
"""US dollars per GPU-hour, from the same list."""


def price_list_at(address: str) -> str | None:
    """The provider in genai-prices whose API this is."""
    from genai_prices.data_snapshot import get_snapshot

    try:
        return get_snapshot().find_provider(None, None, address).id
    except LookupError:
        return None


def look_up(price_list: str, model: str) -> tuple[Prices | None, int | None]:
    """A model's prices for a short prompt at peak hours, and its context window, if genai-prices has them."""
    at = _dearest_hour(price_list, model)

    def per_million(**tokens: int) -> float:
        found = _listed_cost(price_list, model, at, **tokens)
        return float(found.total_price * 1_000_000) if found else 0

    entry = _listed_cost(price_list, model, at, output_tokens=1)
    if entry is None:
        return None, None
    prices = Prices(
        input=per_million(input_tokens=1),
        cached=per_million(input_tokens=1, cache_read_tokens=1),
        cache_write=per_million(input_tokens=1, cache_write_tokens=1, cache_write_1h_tokens=1),
        output=per_million(output_tokens=1),
        listed_as=(price_list, model),
    )
    return prices, entry.model.context_window


def _dearest_hour(price_list: str, model: str) -> float:
    """Of the coming day, since a run that starts at a cheap hour goes on through the others."""

    def cost(at: float) -> float:
        found = _listed_cost(price_list, model, at, input_tokens=1, output_tokens=1)
        return float(found.total_price) if found else 0

    now = time.time()
    return max((now + 3600 * hours for hours in range(24)), key=cost)


def _listed_cost(price_list: str, model: str, at: float | None, **tokens: int) -> "PriceCalculation | None":
    import genai_prices  # It takes a moment to load, and most commands price nothing.

    usage, moment = genai_prices.Usage(**tokens), datetime.fromtimestamp(at or time.time(), UTC)
    try:
        return genai_prices.calc_price(usage, model, provider_id=price_list, genai_request_timestamp=moment)
    except LookupError:
        return None
