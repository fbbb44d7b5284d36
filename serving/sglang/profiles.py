"""Launch profiles: a model, its hardware and SGLang's settings. ``docs/formats.md`` is the reference."""

import json
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from importlib.resources import as_file, files
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    StringConstraints,
    ValidationError,
    field_validator,
)

from qedflow.core.config.schema import bare, closest, suggest
from qedflow.core.config.settings import Section
from qedflow.core.config.toml_file import read_toml
from qedflow.core.errors import ConfigError
from qedflow.serving.sglang.flags import check_environment, check_extra_flags

_BUILT_IN = files("qedflow.serving.sglang") / "profile_data"
UNSET = "none"
"""TOML has no null. This word, or an empty value, takes back what an extended profile set."""


def _one_argument(text: str) -> str:
    if not text or text.startswith("-") or not text.isprintable() or " " in text:
        raise ValueError("it should be one word that does not start with a dash")
    if re.search(r"://[^/]*@", text):
        raise ValueError("it holds a login, which a plan would print")
    return text


Word = Annotated[str, StringConstraints(strip_whitespace=True), AfterValidator(_one_argument)]
Count = Annotated[int, Field(ge=1, le=10**9)]
Port = Annotated[int, Field(ge=1, le=65535)]


class ServerFlags(Section):
    """Each field is the SGLang flag of the same name. One that is unset or false is not passed."""

    trust_remote_code: bool = False
    model_path: Word | None = None
    served_model_name: Word | None = None
    tp_size: Count = 1
    pp_size: Count | None = None
    ep_size: Count | None = None
    dcp_size: Count | None = None
    mem_fraction_static: Annotated[float, Field(gt=0, lt=1)] | None = None
    context_length: Count | None = None
    max_total_tokens: Count | None = None
    kv_cache_dtype: Word | None = None
    max_running_requests: Count | None = None
    cuda_graph_max_bs_decode: Count | None = None
    chunked_prefill_size: Count | None = None
    max_prefill_tokens: Count | None = None
    reasoning_parser: Word | None = None
    tool_call_parser: Word | None = None
    speculative_algorithm: Annotated[Word, AfterValidator(str.upper)] | None = None
    speculative_draft_model_path: Word | None = None
    speculative_dspark_block_size: Count | None = None
    enable_linear_replayssm_spec: bool = False
    hybrid_cache_checkpoints_level: Annotated[int, Field(ge=2, le=3)] | None = None
    mamba_full_memory_ratio: PositiveFloat | None = None
    enable_metrics: bool = True
    enable_cache_report: bool = False
    port: Port = 30000


class Profile(ServerFlags):
    name: str = "custom"
    image: Word | None = None
    """None where the user has to supply one."""
    gpus_per_node: Annotated[int, Field(ge=1, le=1024)] = 1
    nodes_per_replica: Annotated[int, Field(ge=1, le=1024)] = 1
    interconnect: Literal["ethernet", "infiniband", "slingshot", "nvlink"] = "ethernet"
    """Between nodes."""
    network_interface: Word | None = None
    dist_port: Port = 20000
    gpu_memory_gb: PositiveFloat | None = None
    weights_gb: PositiveFloat | None = None
    overhead_gb: Annotated[float, Field(ge=0, le=10**6)] = 0
    """What else is taken on each GPU before the pools are made."""
    kv_bytes_per_token: Count | None = None
    """On each GPU, at 16 bits, before pipeline or context parallelism divides it."""
    draft_kv_bytes_per_token: NonNegativeInt = 0
    state_mb: PositiveFloat | None = None
    """One recurrent state of a hybrid model, summed over the GPUs."""
    states_per_request: Count | None = None
    """Sizes the pool of recurrent states from the request cap, so that the two change together."""
    extra_flags: tuple[str, ...] = ()
    env: dict[str, Annotated[str, Field(coerce_numbers_to_str=True)]] = {}

    @field_validator("extra_flags")
    @classmethod
    def _flags_bypass_no_check(cls, flags: tuple[str, ...]) -> tuple[str, ...]:
        check_extra_flags(flags, ServerFlags.model_fields)
        return flags

    @field_validator("env")
    @classmethod
    def _variables_can_be_printed(cls, env: dict[str, str]) -> dict[str, str]:
        check_environment(env)
        return env

    @property
    def model_name(self) -> str:
        """What a client asks for."""
        return self.served_model_name or self.model_path or ""

    @property
    def gpus_per_replica(self) -> int:
        return self.gpus_per_node * self.nodes_per_replica


def profile_names() -> list[str]:
    return sorted(f.name.removesuffix(".toml") for f in _BUILT_IN.iterdir() if f.name.endswith(".toml"))


def load_profile(name_or_path: str, overrides: Sequence[str] = ()) -> Profile:
    """A built-in profile or a TOML file, under ``key=value`` overrides."""
    layers = [*_layers(name_or_path, Path.cwd(), ()), *(("--set", _override(text)) for text in overrides)]
    values: dict[str, Any] = {}
    sources: dict[str, str] = {}
    for source, layer in layers:
        for spelled, value in layer.items():
            key = _field_named(spelled, source)
            sources[key] = source
            if key == "env" and isinstance(value, dict):
                values[key] = {n: v for n, v in (values.get(key, {}) | value).items() if v != ""}
            elif isinstance(value, str) and value.strip().lower() in ("", UNSET):
                values.pop(key, None)
            elif key == "env":
                raise ConfigError(f"{source}: env is a table. Write env.NAME=value.")
            elif isinstance(value, bool) and bare(Profile.model_fields[key].annotation) is not bool:
                raise ConfigError(f'{source}: {key} is not true or false. Give a value, or "{UNSET}".')
            elif key == "extra_flags":
                values[key] = [*values.get(key, ()), *_words(value, source)]
            else:
                values[key] = value
    try:
        return Profile.model_validate(values)
    except ValidationError as error:
        # The value is never quoted: it may be a key in the wrong place.
        lines = (
            f"{sources[str(fault['loc'][0])]}: {'.'.join(map(str, fault['loc']))}: "
            f"{fault['msg'].removeprefix('Value error, ')}."
            for fault in error.errors()
        )
        raise ConfigError("\n".join(lines)) from None


def profile_toml(profile: Profile) -> str:
    """A file that loads as the same profile, and extends nothing."""
    values: dict[str, Any] = {"name": profile.name} | profile.model_dump(mode="json", exclude_defaults=True)
    env = {f"env.{name}": value for name, value in values.pop("env", {}).items()}
    return "".join(f"{k} = {json.dumps(v, ensure_ascii=False)}\n" for k, v in (values | env).items())


def _layers(name: str, folder: Path, seen: tuple[Path, ...]) -> list[tuple[str, Mapping[str, Any]]]:
    """The profile's values with their source, after those of what it extends."""
    if name in profile_names():
        with as_file(_BUILT_IN / f"{name}.toml") as path:
            source, values = f"the profile {name}", read_toml(path)
    else:
        path = Path(os.path.realpath(folder / os.path.expanduser(name)))  # noqa: PTH111 - Path's raises.
        if not os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises on a name that is too long.
            where = f"{seen[-1]}: extends: " if seen else ""
            raise ConfigError(f"{where}{name!r} is not a profile or a file. {suggest(name, profile_names())}")
        if path in seen:
            raise ConfigError(f"{path} extends itself. End the chain at a built-in profile.")
        source, values = str(path), read_toml(path)
    parent = values.pop("extends", None)
    if parent is not None and not (isinstance(parent, str) and parent.isprintable()):
        raise ConfigError(f'{source}: extends should name one profile, like extends = "b300".')
    below = _layers(parent.strip(), path.parent, (*seen, path)) if parent else []
    return [*below, (source, {"name": path.stem} | values)]


def _override(text: str) -> dict[str, Any]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise ConfigError("--set needs key=value, like --set max_running_requests=64.")
    return {"env": {key.removeprefix("env."): value}} if key.startswith("env.") else {key: value}


def _field_named(spelled: str, source: str) -> str:
    key = spelled.lstrip("-").replace("-", "_")
    if key in Profile.model_fields:
        return key
    if key.endswith("api_key"):
        raise ConfigError(f"{source}: a profile holds no keys; `qedflow nodes up` makes them. Remove {key}.")
    best = closest(key, [*Profile.model_fields, "extends"])
    hint = f"Did you mean {best!r}? " if best and best != key else ""
    raise ConfigError(
        f"{source}: a profile has no setting {spelled[:60]!r}. {hint}Other SGLang flags go in extra_flags."
    )


def _words(flags: object, source: str) -> list[str]:
    """Arguments, from a line as a shell would split it or from a list."""
    try:
        if not isinstance(flags, list):
            return shlex.split(str(flags))
        # "--flag value" in one item is a slip that SGLang would report only on the node.
        split = (
            shlex.split(item) if re.match(r"\s*--[\w-]+\s", item) else [item] for item in map(str, flags)
        )
        return [word for words in split for word in words]
    except ValueError:
        raise ConfigError(f"{source}: extra_flags has a quote or a backslash left open. Close it.") from None
