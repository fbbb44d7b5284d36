"""Which settings reach outside a run: those that name an address, a variable, a path or a program.

Every setting that holds free text counts unless it is listed here, so a new one cannot be forgotten.
"""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic import BaseModel, SecretStr, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from qedflow.core.config.hosted import is_providers_address
from qedflow.core.config.providers import PROVIDERS, split_model
from qedflow.core.config.schema import Key, bare, choices
from qedflow.core.config.sections import (
    AgentSettings,
    Endpoint,
    GateSettings,
    GivenSettings,
    InputSettings,
    LiteratureSettings,
    RewardSettings,
    RoleSettings,
    RunSettings,
    Sampling,
)
from qedflow.core.config.settings import DEFAULT_ENDPOINT, Settings
from qedflow.core.config.variables import read_variable
from qedflow.core.context.sources import ContextSource, Use
from qedflow.core.scheduling.prices import Prices

_ONLY_WORDS: dict[type, set[str]] = {
    Settings: {"preset"},
    RunSettings: {"strategy"},
    InputSettings: {"statement_key", "id_key"},
    Endpoint: {"model", "family"},
    Sampling: {"reasoning_effort"},
    RoleSettings: {"endpoint"},
    GateSettings: {"referees"},
    RewardSettings: {"judges"},
    GivenSettings: {"premises"},
    LiteratureSettings: {"email"},
    Prices: {"listed_as"},
}
_CHECKED_APART: dict[type, set[str]] = {
    RunSettings: {"on_end"},
    GivenSettings: {"files", "papers", "premise_files"},
}
_LOOSENING_SWITCHES: dict[type, set[str]] = {AgentSettings: {"network"}}


class Reach(NamedTuple):
    """One setting that reaches outside the run, with its value."""

    key: Key
    value: object
    field: FieldInfo | None = None
    unused: bool = False
    """It names only files that will not be read, since they are not here or not needed."""

    def text(self, *, with_secrets: bool = False) -> str:
        def plain(value: object) -> str:
            return value.get_secret_value() if with_secrets and isinstance(value, SecretStr) else str(value)

        return json.dumps(self.value, default=plain, sort_keys=True)

    def is_in(self, stated: Mapping[str, Any]) -> bool:
        """``stated`` is nested like the file, with its values as they were typed."""
        with suppress(ValidationError):
            if self.field is not None and (typed := _at(stated, self.key)) is not None:
                return bool(TypeAdapter(self.field.rebuild_annotation()).validate_python(typed) == self.value)
        return False


def reaches(section: BaseModel, prefix: Key = ()) -> Iterator[Reach]:
    """Those that are neither empty nor at their defaults."""
    for name, field in type(section).model_fields.items():
        key, value = (*prefix, name), getattr(section, name)
        if not value or value == field.default or _listed(section, name, _ONLY_WORDS, _CHECKED_APART):
            continue
        if isinstance(value, BaseModel):
            yield from reaches(value, key)
        elif isinstance(value, dict) and all(isinstance(it, BaseModel) for it in value.values()):
            for table, inner in value.items():
                yield from reaches(inner, (*key, table))
        elif key == ("input", "figures"):
            paths = (path for paths in value.values() for path in paths)
            yield Reach(key, value, field, unused=not any(map(os.path.lexists, paths)))
        elif _listed(section, name, _LOOSENING_SWITCHES) or not (
            isinstance(value, int | float) or choices(bare(field.annotation))
        ):
            yield Reach(key, value, field)


def context_reaches(sources: Iterable[ContextSource]) -> list[Reach]:
    """Files that are not on this machine are no matter, since the journals have their text."""
    paths = dict.fromkeys(it.value for it in sources if it.use is not Use.PREMISE)
    return [Reach(("context",), path, unused=not os.path.lexists(path)) for path in paths]


def keys_from_variables(settings: Settings, environ: Mapping[str, str]) -> Iterator[Key]:
    """For these the variable's name is what counts, and not the key that it holds today."""
    for name, endpoint in settings.endpoints.items():
        variable = endpoint.api_key_env or ("QEDFLOW_API_KEY" if name == DEFAULT_ENDPOINT else "")
        if endpoint.api_key.get_secret_value() == read_variable(environ, variable):
            yield "endpoints", name, "api_key"


def usual_for_providers(
    settings: Settings, stated: Mapping[str, Any], environ: Mapping[str, str]
) -> Iterator[Key]:
    """A provider's own address with its usual key, and what follows from a provider that the user names."""
    for name, endpoint in settings.endpoints.items():
        table = ("endpoints", name)
        named = split_model(_at(stated, (*table, "model")))
        chosen = _at(stated, (*table, "provider")) or (named and named[0])
        for provider, facts in PROVIDERS.items():
            at_home = endpoint.provider in (None, provider) and all(
                is_providers_address(provider, address, environ) for address in endpoint.base_url
            )
            usual_keys = {"", *(read_variable(environ, variable) for variable in facts.key_variables)}
            implied = chosen == provider and _at(stated, (*table, "base_url")) is None
            if at_home and (implied or endpoint.api_key.get_secret_value() in usual_keys):
                yield (*table, "base_url")
            if (at_home or chosen == provider) and endpoint.api_key_env in facts.key_variables:
                yield (*table, "api_key_env")


def _listed(section: BaseModel, name: str, *lists: Mapping[type, set[str]]) -> bool:
    return any(isinstance(section, kind) and name in names for it in lists for kind, names in it.items())


def _at(tree: object, key: Key) -> object:
    for name in key:
        tree = tree.get(name) if isinstance(tree, Mapping) else None
    return tree
