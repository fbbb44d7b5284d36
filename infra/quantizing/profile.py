"""The launch profile of a quantised checkpoint. No I/O beyond reading the built-in profile."""

from collections.abc import Sequence
from pathlib import Path

from qedflow.core.errors import ConfigError
from qedflow.infra.quantizing.checkpoint import GROUP, Checkpoint
from qedflow.serving.sglang.profile_checks import refusals
from qedflow.serving.sglang.profiles import Profile, load_profile

GPU_GB = 80
"""An H100's, the smallest of the Hopper GPUs."""
_WEIGHTS_SHARE = 0.7


def make_profile(checkpoint: Checkpoint, out: Path, size: int, overrides: Sequence[str] = ()) -> Profile:
    """For the fewest GPUs of one node that leave room for a KV cache, unless ``overrides`` say otherwise."""
    path, weights_gb = str(out.absolute()), size / 1e9
    if not any(text.replace("-", "_").strip().startswith("model_path") for text in overrides):
        if " " in path or not path.isprintable():
            raise ConfigError(f"A profile cannot name {path!r}. Choose an --out with no spaces in its path.")
        overrides = [f"model_path={path}", *overrides]
    gpus = next((count for count in (1, 2, 4) if weights_gb <= _WEIGHTS_SHARE * GPU_GB * count), 8)
    settings = [
        "name=w4a8",
        f"gpus_per_node={gpus}",
        f"tp_size={gpus}",
        f"gpu_memory_gb={GPU_GB}",
        f"weights_gb={weights_gb:.4g}",
        "reasoning_parser=auto",
        "tool_call_parser=auto",
        # SGLang would load GLM's 16-bit shared expert into the 4-bit experts' buffers.
        *["extra_flags=--disable-shared-experts-fusion"] * checkpoint.shares_experts,
    ]
    profile = load_profile("generic", [*settings, *overrides])
    if profile.ep_size is None and _splits_groups(checkpoint, profile):
        profile = profile.model_copy(update={"ep_size": profile.tp_size})
    faults = list(refusals(profile))
    if not faults and (_splits_groups(checkpoint, profile) or checkpoint.experts % (profile.ep_size or 1)):
        faults.append(
            f"{checkpoint.experts} experts of width {checkpoint.expert_width} cannot be shared out in whole "
            f"groups of {GROUP} with tp_size={profile.tp_size} and ep_size={profile.ep_size}."
        )
    if faults:
        raise ConfigError(f"The profile would not start. {' '.join(faults)} Change it with --set KEY=VALUE.")
    return profile


def _splits_groups(checkpoint: Checkpoint, profile: Profile) -> bool:
    """Each GPU's slice of an expert has to be whole groups."""
    slices = max(1, profile.tp_size // (profile.ep_size or 1))
    return checkpoint.expert_width % (slices * GROUP) != 0
