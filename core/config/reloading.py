"""The settings of a run that is already under way."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from qedflow.core.config.loading import load_budget, load_settings
from qedflow.core.config.own_start import require_own, with_own_command
from qedflow.core.config.settings import DEFAULT_ENDPOINT, BudgetSettings, Settings
from qedflow.core.config.variables import read_variable
from qedflow.core.errors import ConfigError, UsageError
from qedflow.core.output.manifest import Manifest


def current_settings(manifest: Manifest, environ: Mapping[str, str]) -> Settings:
    """Refused if they reach outside the run on the folder's word alone."""
    settings = unchecked_settings(manifest, environ)
    require_own(manifest, settings, environ)
    return settings


def unchecked_settings(manifest: Manifest, environ: Mapping[str, str]) -> Settings:
    """The configuration as it is now, so that a retry sees the operator's fix. ``require_own`` comes next.

    A copied folder may have left its file and variables behind. What they said then still holds, or a
    retry would run with the default gate and no budget.
    """
    has_file = manifest.config.is_file()
    started: dict[str, Any] = manifest.settings
    earlier = started["endpoints"]
    if has_file:
        loaded = load_settings(manifest.config, environ, manifest.overrides, manifest.variables, earlier)
    else:
        # Applied a second time, a preset would beat what the file and the variables had put over it.
        preset = manifest.overrides.get("preset") or read_variable(environ, "QEDFLOW_PRESET")
        applied = {"preset": ""} if preset == started["preset"] else {}
        loaded = load_settings(None, environ, manifest.overrides | applied, earlier=earlier)
    stated = loaded.model_dump(mode="json", exclude_unset=True, exclude=None if loaded.preset else {"preset"})
    # What is deleted from the file goes, since it may be what the endpoint refused. A limit never just goes.
    limits = {"budget": started["budget"], "run": {"offline": started["run"]["offline"]}}
    same = {n: old for n, old in started["endpoints"].items() if not _replaces(stated, n, old)}
    values = merged(limits if has_file else started | {"endpoints": same}, stated)
    # The supervisor exports too, so the policy stays the one that it started with.
    values = merged(values, {"run": {name: started["run"][name] for name in ("export", "strategy")}})
    endpoints = {}
    for name, endpoint in (values.get("endpoints") or started["endpoints"]).items():
        variable = endpoint.get("api_key_env") or ("QEDFLOW_API_KEY" if name == DEFAULT_ENDPOINT else "")
        key = loaded.endpoints[name].api_key if name in loaded.endpoints else read_variable(environ, variable)
        endpoints[name] = endpoint | {"api_key": key or ""}
    addresses = {"urls": loaded.notify.urls, "heartbeat_url": loaded.notify.heartbeat_url}
    values = merged(values, {"notify": addresses})
    try:
        settings = Settings.model_validate(values | {"endpoints": endpoints})
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"]))
        cause = (f"{place}: " if place else "") + fault["msg"].removeprefix("Value error, ")
        source = manifest.config if has_file else "The variables"
        kept = "its budget" if has_file else "its settings"
        raise ConfigError(f"{source}: the run keeps {kept} from an earlier start, and {cause}.") from None
    return with_own_command(settings, manifest, environ)


def current_budget(manifest: Manifest) -> BudgetSettings:
    """That of ``current_settings``, for a reader of the folder. A pool's workers never read the file."""
    started: dict[str, Any] = manifest.settings
    stated = {}
    if not manifest.pooled:
        with suppress(UsageError, OSError):  # The problem that reads it next will say what is wrong.
            budget = load_budget(manifest.config, manifest.overrides, manifest.variables)
            stated = budget.model_dump(exclude_unset=True)
    return BudgetSettings.model_validate(merged(started.get("budget", {}), stated))


def _replaces(stated: Mapping[str, Any], name: str, old: Mapping[str, Any]) -> bool:
    """A hosted endpoint is given whole, and inherits no address, key or price from another."""
    new = stated.get("endpoints", {}).get(name)
    return new is not None and bool(new.get("provider") or old.get("provider"))


def merged(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    both = dict(under)
    for name, value in over.items():
        both_tables = isinstance(value, dict) and isinstance(under.get(name), dict)
        both[name] = merged(under[name], value) if both_tables else value
    return both
