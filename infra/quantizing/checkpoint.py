"""What a model is, from its configuration and its files' sizes, and whether it can be quantised."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from qedflow.core.errors import InputError
from qedflow.core.frozen import Frozen
from qedflow.core.text import read_text
from qedflow.core.wording import listed

GROUP = 128
"""Weights to a scale. SGLang's kernel takes no other number."""
ARCHITECTURES = ("deepseek_v3", "glm4_moe", "qwen2_moe", "qwen3_moe")
"""Values of ``model_type`` that transformers has code for, and whose files the opt-in check has checked."""
_EXPERT_COUNTS = ("num_experts", "n_routed_experts", "num_local_experts", "moe_num_experts")
_FILES = ["*.json", "*.safetensors", "*.txt", "*.jinja", "*.model"]
_CONFIG_BYTES = 64 << 20


class Checkpoint(Frozen):
    name: str
    """A folder, or a name on the hub."""
    hidden: int
    expert_width: int
    experts: int
    """Routed ones, in each layer that has any."""
    expert_layers: int
    vocabulary: int
    shares_experts: bool
    parameters: int
    download_bytes: int = 0

    @property
    def expert_parameters(self) -> int:
        return 3 * self.hidden * self.expert_width * self.experts * self.expert_layers


class _Listing(NamedTuple):
    sizes: dict[str, int]
    download_bytes: int = 0


def read_checkpoint(name: str) -> Checkpoint:
    """No weights are read or downloaded."""
    local = os.path.isdir(name)  # noqa: PTH112 - Path's raises on a name that is too long.
    path = Path(name, "config.json") if local else _hub_config(name)
    try:
        config = json.loads(read_text(path, _CONFIG_BYTES))
    except (ValueError, RecursionError):
        config = None
    if not isinstance(config, dict):
        raise InputError(f"{path} is not a model's configuration in JSON. Download it again.")
    _check_kind(name, config)
    listing = _local_listing(Path(name)) if local else _hub_listing(name)
    if "hf_quant_config.json" in listing.sizes:
        raise _already_quantized(name, "modelopt")
    return _describe(name, config, listing)


def fetch(checkpoint: Checkpoint) -> Path:
    if Path(checkpoint.name).is_dir():
        return Path(checkpoint.name)
    with _hub(checkpoint.name) as hub:
        return Path(hub.snapshot_download(checkpoint.name, allow_patterns=_FILES))


def hub_cache() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def _check_kind(name: str, config: Mapping[str, Any]) -> None:
    kind, inner = config.get("model_type"), config.get("text_config")
    parts = [config, inner] if isinstance(inner, dict) else [config]
    if kind == "kimi_k3":
        raise InputError(
            f"{name} is Kimi K3, which this command cannot quantise: its experts are already MXFP4, and "
            "SGLang 1.0.1's W4A8 kernel does not take their activation function. On Hopper, see the profile "
            "gh200, which uses a published checkpoint and a patched SGLang."
        )
    for part in parts:
        if found := part.get("quantization_config") or part.get("compression_config"):
            how = found.get("format") or found.get("quant_method") if isinstance(found, dict) else None
            raise _already_quantized(name, str(how or "in an unknown form"))
    if not any(part.get(key) for part in parts for key in _EXPERT_COUNTS):
        raise InputError(
            f"{name} is a dense model: its configuration names no experts, and only experts are quantised. "
            "Give a mixture-of-experts model."
        )
    if kind not in ARCHITECTURES:
        raise InputError(
            f"{name} has the architecture {kind!r}, which this command cannot handle. "
            f"It takes {listed(ARCHITECTURES)}, and never runs a model's own code."
        )
    if (activation := config.get("hidden_act", "silu")) != "silu":
        raise InputError(f"{name} uses {activation!r}, and SGLang's W4A8 kernel takes only 'silu'.")


def _already_quantized(name: str, how: str) -> InputError:
    return InputError(
        f"{name} is already quantised ({how}), and this command cannot read that. Give its BF16 weights."
    )


def _describe(name: str, config: Mapping[str, Any], listing: _Listing) -> Checkpoint:
    def number(key: str, default: int | None = None, least: int = 1) -> int:
        value = config.get(key, default)
        if type(value) is not int or not least <= value <= 10**7:
            raise InputError(f"The config.json of {name} has no usable {key}. Download it again.")
        return value

    for key in ("hidden_size", "moe_intermediate_size"):
        if number(key) % GROUP:
            raise InputError(
                f"{name} has a {key} of {number(key)}, and SGLang's W4A8 kernel needs a multiple of {GROUP}. "
                "Serve this model as it is."
            )
    stored = sum(size for file, size in listing.sizes.items() if file.endswith(".safetensors"))
    if not stored:
        raise InputError(f"{name} has no safetensors weights, and no other kind is read. Download those.")
    first, step = number("first_k_dense_replace", 0, least=0), number("decoder_sparse_step", 1)
    dense = config.get("mlp_only_layers")
    layers = [
        layer
        for layer in range(first, number("num_hidden_layers"))
        if (layer + 1) % step == 0 and not (isinstance(dense, list) and layer in dense)
    ]
    if not layers:
        raise InputError(f"{name} is a dense model: none of its layers has experts. Give another model.")
    checkpoint = Checkpoint(
        name=name,
        hidden=number("hidden_size"),
        expert_width=number("moe_intermediate_size"),
        experts=number(next((key for key in _EXPERT_COUNTS if config.get(key)), "num_experts")),
        expert_layers=len(layers),
        vocabulary=number("vocab_size"),
        shares_experts=bool(config.get("n_shared_experts") or config.get("shared_expert_intermediate_size")),
        parameters=stored // (4 if (config.get("dtype") or config.get("torch_dtype")) == "float32" else 2),
        download_bytes=listing.download_bytes,
    )
    if checkpoint.parameters < checkpoint.expert_parameters:
        raise InputError(
            f"The weights of {name} are smaller than its configuration says. Finish the download, or give "
            "weights that are not quantised."
        )
    return checkpoint


def _local_listing(folder: Path) -> _Listing:
    return _Listing({path.name: path.stat().st_size for path in folder.iterdir() if path.is_file()})


def _hub_config(name: str) -> Path:
    if name.count("/") != 1 or name.startswith(("/", ".", "~")):
        raise InputError(f"{name} is not a folder. Give a model's folder, or its name on the hub: ORG/MODEL.")
    with _hub(name) as hub:
        return Path(hub.hf_hub_download(name, "config.json"))


def _hub_listing(name: str) -> _Listing:
    with _hub(name) as hub:
        files = hub.snapshot_download(name, allow_patterns=_FILES, dry_run=True)
    sizes = {file.filename: file.file_size for file in files if "/" not in file.filename}
    return _Listing(sizes, sum(file.file_size for file in files if file.will_download))


@contextmanager
def _hub(name: str) -> Iterator[Any]:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        import huggingface_hub
    except ImportError:
        raise InputError(
            f"{name} is not a folder, and reading the hub needs qedflow's extra 'quantize'. "
            "In a checkout and a new virtual environment, run pip install '.[quantize]'."
        ) from None
    try:
        yield huggingface_hub
    except Exception as error:  # The hub's errors, its HTTP client's and its downloader's share no base.
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise InputError(
            f"{name} is not a folder, and the hub did not give it: {reason}. "
            "Check the name, the network and HF_TOKEN."
        ) from error
