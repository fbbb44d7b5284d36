"""The models at hand that the demo can offer, each with a budget and what that can cost."""

import asyncio
import math
from collections.abc import Iterator, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qedflow.cli.options import overrides
from qedflow.core.config.loading import load_settings
from qedflow.core.config.providers import PROVIDERS, ProviderName
from qedflow.core.config.settings import DEFAULT_ENDPOINT, BudgetSettings, Endpoint, Settings
from qedflow.core.config.variables import read_variable
from qedflow.core.errors import ConfigError
from qedflow.core.scheduling.estimates import most_token_usd
from qedflow.core.wording import listed, printable
from qedflow.serving.transport.connections import NETWORK_ERRORS, Connections
from qedflow.serving.transport.discovery import Discovery, server_root
from qedflow.serving.transport.frames import as_table
from qedflow.serving.transport.http_errors import parse_json

# Bedrock is left out, since its models' names depend on the account's region.
MODELS: dict[ProviderName, str] = {
    "anthropic": "claude-sonnet-5",
    "openai": "gpt-6-sol",
    "gemini": "gemini-3.5-flash",
    "openrouter": "anthropic/claude-sonnet-5",
    "deepseek": "deepseek-v4-pro",
}
BUDGET_TOKENS = 500_000
"""A proof, the gate and the screening take about 50 calls. In dollars, this many output tokens."""
_LONGEST_REPLY = 32_000
"""Each call reserves its longest reply, so with a provider's own limit a small budget runs them singly."""
_OLLAMA_SECONDS = 3


@dataclass(frozen=True)
class Offer:
    models: str
    cost: str
    variables: Mapping[str, str]
    """The settings that hold a run to that cost."""


def configured(config: Path | None, environ: Mapping[str, str]) -> bool:
    return bool(load_settings(config, environ).endpoints)


def models_at_hand(environ: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """``PROVIDER:NAME`` and how it was found. Ollama is asked only if the key's model is not taken."""
    for name, model in MODELS.items():
        if key := next((it for it in PROVIDERS[name].key_variables if read_variable(environ, it)), None):
            yield f"{name}:{model}", f"{key} is set."
            break
    with suppress(ConfigError):
        address = {it: environ[it] for it in PROVIDERS["ollama"].address_variables if it in environ}
        ollama = load_settings(None, address, overrides(model="ollama:any")).endpoints[DEFAULT_ENDPOINT]
        # Over HTTPS it is a hosted service, which may charge.
        if ollama.base_url[0].startswith("http:") and (found := asyncio.run(_ollama_model(ollama))):
            advice = "It needs a long context, such as OLLAMA_CONTEXT_LENGTH=131072."
            yield f"ollama:{found}", f"Ollama is running at {server_root(ollama.base_url[0])}. {advice}"


async def _ollama_model(endpoint: Endpoint) -> str | None:
    """The first that writes text on the server's own machine."""
    replica = endpoint.base_url[0]
    with suppress(*NETWORK_ERRORS):
        async with asyncio.timeout(_OLLAMA_SECONDS), aclosing(Connections(_OLLAMA_SECONDS)) as connections:
            for name in (await Discovery(connections, endpoint, replica).listing()).models:
                show = f"{server_root(replica)}/api/show"
                answer = await connections.ask(endpoint, replica, show, {"model": name})
                card = as_table(parse_json(answer.body))
                writes = "completion" in str(card.get("capabilities", "completion"))
                remote = card.get("remote_host") or name.endswith((":cloud", "-cloud"))
                if answer.status == 200 and writes and not remote and name.isprintable():
                    return name
    return None


def make_offer(config: Path | None, environ: Mapping[str, str], flags: Mapping[str, Any]) -> Offer:
    variables = _limits(load_settings(config, environ, flags))
    # What is said comes from the settings as the run will load them.
    settings = load_settings(config, {**environ, **variables}, flags)
    in_use = [settings.endpoints[name] for name in settings.endpoints_in_use]
    metered = [endpoint for endpoint in in_use if not endpoint.rented]
    run_budget = BudgetSettings(run=settings.budget.run)
    if not metered or not all(endpoint.prices for endpoint in metered):
        cost = f"It will use at most {settings.budget.run.tokens:,} tokens, at a price that is not known."
    else:
        most = most_token_usd(settings.model_copy(update={"budget": run_budget}), accounts=1)
        cost = f"It will cost at most ${most:,.2f}." if most else "Its tokens are free."
    if len(metered) < len(in_use):
        cost += " The rent of your nodes is not counted."
    return Offer(printable(listed(dict.fromkeys(endpoint.model for endpoint in in_use))), cost, variables)


def _limits(settings: Settings) -> dict[str, str]:
    """The user's own limit holds where it is lower."""
    own, variables = settings.budget.run, {}
    if settings.sampling.max_tokens is None:
        variables["QEDFLOW_SAMPLING__MAX_TOKENS"] = str(_LONGEST_REPLY)
    in_use = [settings.endpoints[name] for name in settings.endpoints_in_use]
    dearest = max((it.prices.output for it in in_use if it.prices and not it.rented), default=0)
    if dearest and all(it.prices or it.rented for it in settings.endpoints.values()):
        usd = min(math.ceil(dearest * BUDGET_TOKENS / 1e6), own.usd or math.inf)
        return variables | {"QEDFLOW_BUDGET__RUN__USD": str(usd)}
    return variables | {"QEDFLOW_BUDGET__RUN__TOKENS": str(min(BUDGET_TOKENS, own.tokens or BUDGET_TOKENS))}
