"""Filling in a hosted endpoint from ``PROVIDER:NAME``: its address, key, prices and context window."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from qedflow.core.config.given import FLAGS, Given, place_of
from qedflow.core.config.providers import PROVIDERS, ProviderName, split_model
from qedflow.core.config.schema import suggest
from qedflow.core.config.values import clean_url, split_list
from qedflow.core.config.variables import SHORTHANDS, read_variable
from qedflow.core.errors import ConfigError
from qedflow.core.scheduling.prices import FREE, look_up, price_list_at

_OLLAMA_PORT = 11434
_REGION = re.compile(r"(?<=\.)[a-z]{2}(?:-[a-z]+)+-\d+(?=\.)")


def with_provider(
    values: list[Given], endpoint: str, environ: Mapping[str, str], earlier: Mapping[str, Any]
) -> list[Given]:
    """The values, with all that this endpoint's provider implies beneath them.

    ``earlier`` is the endpoint as the run last started with it.
    """
    table = ("endpoints", endpoint)
    others = [value for value in values if value.key[:2] != table]
    own = _without_replaced([value for value in values if value.key[:2] == table])
    stated = {value.key[2]: value for value in own if len(value.key) > 2}
    if (model := stated.get("model")) is None:
        return values
    provider = next((name for name in PROVIDERS if name == _value(stated, "provider")), None)
    if "base_url" not in stated and "provider" not in stated and ":" in str(model.value):
        provider, name = _provider_named_by(model)
        stated["model"] = model._replace(value=name)
        own += [stated["model"], Given(model.source, (*table, "provider"), provider)]
    implied: list[tuple[str, str, object]] = []
    if provider and (variable := _key_variable(provider, stated, environ)):
        implied.append((model.source, "api_key_env", variable))
        stated["api_key_env"] = model._replace(value=variable)
        own = [value for value in own if value.source != "QEDFLOW_API_KEY"]
    if provider and "base_url" not in stated:
        source, address = _address(provider, stated, environ, earlier)
        implied.append((source or model.source, "base_url", address))
    implied += _listed(provider, stated)
    return [*others, *(Given(source, (*table, key), value) for source, key, value in implied), *own]


def _value(stated: Mapping[str, Given], key: str) -> object:
    return stated[key].value if key in stated else None


def _without_replaced(own: list[Given]) -> list[Given]:
    """A flag that names a provider replaces another endpoint whole, so that its key goes nowhere new."""
    flagged = next((v for v in own if v.source == FLAGS and v.key[2:] == ("model",)), None)
    named = flagged and split_model(flagged.value)
    if not flagged or not named or any(v.source == FLAGS and v.key[2:] == ("base_url",) for v in own):
        return own
    kept = [value for value in own if value.source.partition(",")[0] not in SHORTHANDS]
    below = {value.key[2:]: value.value for value in kept if value.source != FLAGS}
    elsewhere = ("base_url",) in below and below.get(("provider",)) != named[0]
    model = below.get(("model",), flagged.value)
    if elsewhere or named != (split_model(model) or (below.get(("provider",)), model)):
        return [value for value in kept if value.source == FLAGS]
    return [*kept, flagged._replace(value=named[1])] if ("provider",) in below else kept


def _provider_named_by(model: Given) -> tuple[ProviderName, str]:
    if named := split_model(model.value):
        return named
    prefix = str(model.value).partition(":")[0].strip()
    if prefix.lower() in PROVIDERS:
        raise ConfigError(f"{place_of(model)}: the model's name is missing. Write it after {prefix}:")
    raise ConfigError(
        f"{place_of(model)}: no provider is named {prefix!r}. {suggest(prefix, list(PROVIDERS))} "
        "Any other server needs a base_url."
    )


def _address(
    name: ProviderName, stated: Mapping[str, Given], environ: Mapping[str, str], earlier: Mapping[str, Any]
) -> tuple[str | None, object]:
    """With the variable that gave it."""
    provider = PROVIDERS[name]
    for variable in provider.address_variables:
        if address := read_variable(environ, variable):
            return variable, _ollama_address(address) if variable == "OLLAMA_HOST" else address
    # A gateway is kept from a shell that does not name it, but is never handed another key.
    if (earlier.get("provider"), earlier.get("api_key_env")) == (name, _value(stated, "api_key_env")):
        return None, earlier["base_url"]
    return None, provider.address.format(region=aws_region(environ) if name == "bedrock" else "")


def is_providers_address(name: ProviderName, address: str, environ: Mapping[str, str]) -> bool:
    """Its public one, or the one that its usual variable gives."""
    provider, region = PROVIDERS[name], _REGION.search(address)
    known = {clean_url(provider.address.format(region=region[0] if region else "us-east-1"))}
    for variable in provider.address_variables:
        if given := read_variable(environ, variable):
            with suppress(ValueError):
                known.add(clean_url(_ollama_address(given) if variable == "OLLAMA_HOST" else given))
    return address in known


def _key_variable(name: ProviderName, stated: Mapping[str, Given], environ: Mapping[str, str]) -> str | None:
    """The provider's usual one, unless the endpoint has a key of its own."""
    provider, key = PROVIDERS[name], stated.get("api_key") or stated.get("api_key_env")
    paired = "base_url" in stated and stated["base_url"].source.startswith("QEDFLOW_BASE_URL")
    if key and (paired or key.source != "QEDFLOW_API_KEY"):
        return None
    variable = next((v for v in provider.key_variables if read_variable(environ, v)), None)
    if provider.needs_key and not (variable or key):
        model = stated["model"].value
        raise ConfigError(f"{name}:{model} needs a key, and {provider.key_variables[-1]} is not set. Set it.")
    return variable


def _ollama_address(host: str) -> str:
    """Ollama's own variable may leave out the scheme and the port."""
    if "://" in host:
        return host
    return f"http://{host}" if host.rpartition(":")[2].isdigit() else f"http://{host}:{_OLLAMA_PORT}"


def aws_region(environ: Mapping[str, str]) -> str:
    if region := read_variable(environ, "AWS_REGION") or read_variable(environ, "AWS_DEFAULT_REGION"):
        return region
    from botocore.exceptions import BotoCoreError
    from botocore.session import Session

    try:
        region = Session().get_config_variable("region")
    except BotoCoreError as error:
        raise ConfigError(f"Bedrock needs a region, and the AWS profile gives none: {error}.") from None
    if not region:
        raise ConfigError("Bedrock needs a region. Set AWS_REGION, such as us-east-1.")
    return str(region)


def _listed(provider: ProviderName | None, stated: Mapping[str, Given]) -> Iterator[tuple[str, str, object]]:
    """An endpoint with a ``base_url`` is priced too, if that is a known provider's."""
    addresses = split_list(_value(stated, "base_url"))
    address = str(addresses[0]) if isinstance(addresses, list | tuple) and addresses else ""
    if provider:
        price_list = PROVIDERS[provider].price_list
    else:
        price_list = price_list_at(address) if address.startswith("https://") else None
    prices, window = look_up(price_list, str(stated["model"].value)) if price_list else (None, None)
    if provider and not price_list:
        prices = FREE
    if prices and "prices" not in stated:
        yield "the price list", "prices", prices
    if window:
        yield "the price list", "context_tokens", window
