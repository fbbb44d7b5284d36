"""Settings from their layers: defaults, preset, endpoint shorthands, file, variables, flags."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.resources import as_file, files
from pathlib import Path
from types import MappingProxyType
from typing import Any

from pydantic import JsonValue, ValidationError
from pydantic_core import to_jsonable_python

from qedflow.core.config.given import (
    DEFAULT_KEY,
    FLAGS,
    SECRET_ADDRESSES,
    Given,
    dotted,
    explain,
    key_of,
    place_of,
    redacted,
    unknown_key,
)
from qedflow.core.config.hosted import with_provider
from qedflow.core.config.schema import Key, is_table, kind_at, suggest
from qedflow.core.config.settings import (
    DEFAULT_ENDPOINT,
    BudgetSettings,
    Endpoint,
    InputSettings,
    NotifySettings,
    Settings,
)
from qedflow.core.config.toml_file import read_toml
from qedflow.core.config.variables import SHORTHANDS, nested_variables, read_variable
from qedflow.core.errors import ConfigError, InputError
from qedflow.core.output.manifest import Variable
from qedflow.core.text import read_text

CONFIG_NAME = "qedflow.toml"

_PRESETS = files("qedflow.core.config") / "presets"
_KEPT = ", kept from an earlier start"
_DEEPEST = 20
_LONGEST_KEY = 2**20
_VARIABLE_NAME = re.compile(r"[A-Z_][A-Z0-9]{0,15}(?:_[A-Z0-9]{1,15})*")


def preset_names() -> list[str]:
    return sorted(
        file.name.removesuffix(".toml") for file in _PRESETS.iterdir() if file.name.endswith(".toml")
    )


def named_config(explicit: Path | None, environ: Mapping[str, str]) -> Path | None:
    """The file that the user named, never one that only lies in the working folder."""
    return find_config(explicit, environ) if explicit or read_variable(environ, "QEDFLOW_CONFIG") else None


def find_config(explicit: Path | None, environ: Mapping[str, str]) -> Path | None:
    """The file named by the flag, else by ``QEDFLOW_CONFIG``, else ``./qedflow.toml`` if it exists."""
    named = explicit or read_variable(environ, "QEDFLOW_CONFIG")
    path = _absolute(named or CONFIG_NAME, Path.cwd())
    if os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises on a name that is too long.
        return path
    if named is None:
        return None
    source = "--config" if explicit else "QEDFLOW_CONFIG"
    raise ConfigError(f"{source} names {path}, which is not a file. Give the path of a TOML file.")


def load_settings(
    path: Path | None,
    environ: Mapping[str, str],
    overrides: Mapping[str, Any] = MappingProxyType({}),
    kept: Sequence[Variable] = (),
    earlier: Mapping[str, Any] | None = None,
) -> Settings:
    """``overrides`` is nested like the file; a None in it is a flag that was not given."""
    values = list(_shorthands(environ))
    try:
        _add_layers(values, path, environ, overrides, kept)
        values = _without_lone_key(values)
        for name in _endpoint_names(values):
            values = with_provider(values, name, environ, (earlier or {}).get(name, {}))
        values = [*_from_preset(values), *values]
        values = _with_keys_resolved(values, environ)
        return _validate(values)
    except ConfigError as error:
        raise ConfigError(redacted(str(error), values)) from None


def load_input_settings(
    path: Path | None, environ: Mapping[str, str], overrides: Mapping[str, Any]
) -> InputSettings:
    """``[input]`` alone, since reading problems needs no endpoint and no key."""
    return load_keys(path, environ, [("input",)], overrides).input


def load_keys(
    path: Path | None,
    environ: Mapping[str, str],
    keys: Sequence[Key],
    overrides: Mapping[str, Any] = MappingProxyType({}),
    kept: Sequence[Variable] = (),
) -> Settings:
    """What is given under ``keys``, and defaults for the rest."""
    values = list(_shorthands(environ))
    _add_layers(values, path, environ, overrides, kept)
    return _validate([value for value in values if any(value.key[: len(key)] == key for key in keys)])


def load_stated(path: Path | None, environ: Mapping[str, str]) -> dict[str, Any]:
    """What the file and the variables say, nested and as typed. It need not make whole settings."""
    values = list(_shorthands(environ))
    _add_layers(values, path, environ, {}, ())
    return _nested(values)


def load_addresses(path: Path | None, environ: Mapping[str, str]) -> NotifySettings:
    """Each of ``[notify]``'s addresses that can be read, however wrong the other settings are."""
    given: dict[str, object] = {}
    with suppress(ConfigError):
        if path is not None and isinstance(table := read_toml(path).get("notify"), dict):
            given |= table
    with suppress(ConfigError):
        own = {name: text for name, text in environ.items() if name.startswith("QEDFLOW_NOTIFY")}
        for _, key, value in nested_variables(own, ()):
            given |= value if isinstance(value, dict) else {key[-1]: value}
    sound = {}
    for _, name in SECRET_ADDRESSES:
        with suppress(KeyError, ValidationError):
            sound[name] = getattr(NotifySettings.model_validate({name: given[name]}), name)
    return NotifySettings().model_copy(update=sound)


def load_budget(path: Path, overrides: Mapping[str, Any], kept: Sequence[Variable]) -> BudgetSettings:
    """``[budget]`` alone, as a run's own processes would read it. It needs no key."""
    return load_keys(path, {}, [("budget",)], overrides, kept).budget


def variables_in_force(
    path: Path | None, environ: Mapping[str, str], overrides: Mapping[str, Any], kept: Sequence[Variable] = ()
) -> tuple[Variable, ...]:
    """What to keep, once the settings have loaded. A value that lost was not checked, and may be a secret."""
    values = list(_shorthands(environ))
    _add_layers(values, path, environ, overrides, kept)
    return tuple(
        Variable(name=source.removesuffix(_KEPT), key=key, value=to_jsonable_python(value))
        for source, key, value in {value.key: value for value in values}.values()
        if source not in (str(path), FLAGS) and key[2:3] != ("api_key",) and key[:2] not in SECRET_ADDRESSES
    )


def _add_layers(
    values: list[Given],
    path: Path | None,
    environ: Mapping[str, str],
    overrides: Mapping[str, Any],
    kept: Sequence[Variable],
) -> None:
    """Add to the shorthands. A kept variable has its old rank, but yields to any that is set now."""
    set_now = {value.key for value in values}
    values += _from_file(path)
    for old in kept:
        if old.key not in set_now:
            place = 0 if old.name in SHORTHANDS else len(values)
            values[place:place] = _flatten(old.name + _KEPT, old.key, old.value, Path.cwd())
    for name, key, value in nested_variables(environ, _endpoint_names(values)):
        values += _flatten(name, key, value, Path.cwd())
    values += _flatten(FLAGS, (), overrides, Path.cwd())


def shadowed(path: Path | None, environ: Mapping[str, str]) -> list[str]:
    """A warning for each endpoint shorthand that the file overrides with a different value."""
    in_file = {value.key: value.value for value in _from_file(path)}
    warnings = []
    for shorthand in _shorthands(environ):
        key, rival = shorthand.key, in_file.get(shorthand.key)
        if key[-1] == "api_key" and (variable := in_file.get((*DEFAULT_KEY, "api_key_env"))):
            key, rival = (*DEFAULT_KEY, "api_key_env"), read_variable(environ, str(variable)) or ""
        if rival is not None and _meaning(key, rival) != _meaning(key, shorthand.value):
            warnings.append(f"{shorthand.source} is ignored, because {path} sets {dotted(key)}.")
    return warnings


def _meaning(key: Key, value: object) -> object:
    if key[-1] != "base_url":
        return str(value).strip()
    try:
        return set(Endpoint.model_validate({"base_url": value, "model": "any"}).base_url)
    except ValidationError:
        return value


def _shorthands(environ: Mapping[str, str]) -> Iterator[Given]:
    for name, field in SHORTHANDS.items():
        if text := read_variable(environ, name):
            yield Given(name, (*DEFAULT_KEY, field), text)


def _from_file(path: Path | None) -> list[Given]:
    return list(_flatten(str(path), (), read_toml(path), path.absolute().parent)) if path else []


def _from_preset(values: list[Given]) -> Iterator[Given]:
    chosen = next((value for value in reversed(values) if value.key == ("preset",)), None)
    if chosen is None or chosen.value == "":
        return
    if chosen.value not in preset_names():
        name = str(chosen.value)
        raise ConfigError(f"{place_of(chosen)}: no preset is named {name!r}. {suggest(name, preset_names())}")
    with as_file(_PRESETS / f"{chosen.value}.toml") as path:
        preset = read_toml(path)
    # A preset describes the main endpoint, whatever it is called, and never brings one into being.
    described = preset.pop("endpoints", {}).get(DEFAULT_ENDPOINT, {})
    names = _endpoint_names(values)
    main = names[0] if len(names) == 1 else DEFAULT_ENDPOINT
    given = {value.key for value in values}
    # A provider's model is not the server that the preset has in mind, and is never paid by the hour.
    if main in names and ("endpoints", main, "provider") not in given:
        preset["endpoints"] = {main: described}
    # An endpoint's sampling beats the run's, but a preset must never beat the user.
    for value in _flatten(f"the preset {chosen.value}", (), preset, path.parent):
        if not (value.key[0] == "endpoints" and value.key[2:] in given):
            yield value


def _flatten(source: str, key: Key, value: object, folder: Path) -> Iterator[Given]:
    """The settings under a key, checked against the models, with paths taken from ``folder``."""
    if value is None:
        return
    kind = kind_at(Settings, key)
    if kind is None:
        raise ConfigError(unknown_key(source, key))
    if len(key) > _DEEPEST:
        raise ConfigError(f"{source}: {dotted(key[:4])} is nested too deeply. Flatten it.")
    if isinstance(value, Mapping) and (is_table(kind) or kind is JsonValue):
        if not value and key and not is_table(kind):
            yield Given(source, key, {})
        for name, inner in value.items():
            yield from _flatten(source, (*key, name), inner, folder)
    elif kind is Path and isinstance(value, str | Path):
        given = Given(source, key, _path(Given(source, key, value), folder))
        yield _key_from_file(given) if key[-1] == "api_key_file" else given
    elif kind == tuple[Path, ...] and isinstance(value, str | list | tuple):
        paths = [value] if isinstance(value, str) else value
        yield Given(source, key, [_path(Given(source, key, it), folder) for it in paths])
    elif kind in (int, float) and isinstance(value, bool):
        raise ConfigError(f"{source}: {dotted(key)}: it should be a number, not true or false.")
    elif len(key) == 2 and key[0] == "endpoints":
        raise ConfigError(f"{source}: {dotted(key)} is not a table. Put it under [{dotted(DEFAULT_KEY)}].")
    else:
        yield Given(source, key, value)


def _path(given: Given, folder: Path) -> Path:
    if not isinstance(given.value, str | Path):
        raise ConfigError(f"{place_of(given)}: a path should be text, in quotes.")
    if not str(given.value).isprintable() or given.value == "":
        raise ConfigError(
            f"{place_of(given)}: the path is empty or holds a control character. "
            "A backslash in double quotes is an escape: use / or 'single quotes'."
        )
    return _absolute(given.value, folder)


def _key_from_file(given: Given) -> Given:
    try:
        secret = read_text(Path(str(given.value)), _LONGEST_KEY).strip()
    except InputError:
        secret = ""
    if not secret:
        # The value is not quoted, since it may be the key itself.
        raise ConfigError(f"{place_of(given)}: the file is missing, empty or unreadable. Put the key in it.")
    return Given(given.source, (*given.key[:-1], "api_key"), secret)


def _absolute(path: str | Path, folder: Path) -> Path:
    return folder / os.path.expanduser(path)  # noqa: PTH111 - Path.expanduser raises on an unknown user.


def _endpoint_names(values: list[Given]) -> list[str]:
    return list(dict.fromkeys(v.key[1] for v in values if v.key[0] == "endpoints" and len(v.key) > 2))


def _without_lone_key(values: list[Given]) -> list[Given]:
    """A key alone defines no endpoint: it may be there for another's ``api_key_env``."""
    default = [value for value in values if value.key[:2] == DEFAULT_KEY]
    if [value.source for value in default] == ["QEDFLOW_API_KEY"]:
        return [value for value in values if value is not default[0]]
    return values


def _with_keys_resolved(values: list[Given], environ: Mapping[str, str]) -> list[Given]:
    """Of ``api_key`` and ``api_key_env``, the one from the higher layer gives an endpoint its key."""
    resolved = []
    for name in _endpoint_names(values):
        key, key_env = ("endpoints", name, "api_key"), ("endpoints", name, "api_key_env")
        given = [value for value in values if value.key in (key, key_env)]
        if len(given) > 1 and given[-1].source == given[-2].source:
            both = "api_key_file" if given[-1].key == given[-2].key else "api_key_env"
            raise ConfigError(f"{place_of(given[-1])}: both api_key and {both} are set. Keep one.")
        if not given or given[-1].key == key:
            continue
        variable = str(given[-1].value)
        secret = read_variable(environ, variable)
        if secret is None and _VARIABLE_NAME.fullmatch(variable):
            raise ConfigError(f"{place_of(given[-1])}: the variable {variable} is not set, or empty. Set it.")
        if secret is None:
            raise ConfigError(
                f"{place_of(given[-1])}: no variable of that name is set. "
                "Give the name of a variable, like JUDGE_API_KEY, with no $, and not the key itself."
            )
        resolved.append(Given(variable, key, secret))
    return [*values, *resolved]


def as_overrides(path: Path, table: Mapping[str, Any]) -> dict[str, Any]:
    """Settings from another kind of file, with their keys checked and their paths taken from its folder."""
    return _nested(list(_flatten(str(path), (), table, path.absolute().parent)))


def _nested(values: list[Given]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for _, key, value in values:
        table = tree
        for name in key[:-1]:
            if not isinstance(table.get(name), dict):
                table[name] = {}
            table = table[name]
        table[key[-1]] = value
    return tree


def _validate(values: list[Given]) -> Settings:
    try:
        return Settings.model_validate(_nested(values))
    except ValidationError as error:
        # One fault in a list also reports the list as too short.
        faults = {key_of(fault): fault for fault in reversed(error.errors(include_url=False))}
        raise ConfigError("\n".join(explain(f, values) for f in reversed(faults.values()))) from None
