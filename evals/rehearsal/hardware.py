"""The virtual node that a launch profile gives. ``docs/simulator.md`` has the source of each constant."""

from qedflow.core.errors import InputError
from qedflow.infra.tuning.options import draft_block
from qedflow.serving.sglang.flags import names_flag
from qedflow.serving.sglang.profile_checks import estimate_memory, refusals, request_cap, token_bytes
from qedflow.serving.sglang.profiles import Profile
from qedflow.simulator.virtual.node import Hardware

DEFAULT_PROFILE = "b300-wide"
ATTENTION_EFFICIENCY = 0.5
"""A guess: the share of a GPU's peak that attention reaches."""
_BYTES_PER_MS = 8e9
_OPERATIONS_PER_MS = 2.25e12
"""A B300's peaks: its memory, and dense arithmetic at 16 bits."""
_OPERATIONS_PER_PAIR = 24 * 96 * 2 * (576 + 512)
"""For a verified token and a token of its context: Kimi K3's attention layers, heads, keys and values."""
_DRAFT_CHANCE = 0.637
"""That the next draft token is accepted. A block of 3 then gives the measured 2.3 tokens a step."""


def hardware_of(profile: Profile, kv_tokens: int | None, efficiency: float) -> Hardware:
    """``kv_tokens`` replaces the estimate of the KV pool."""
    if refusal := next(refusals(profile), None):
        raise InputError(f"The profile {profile.name} would not start. {refusal}")
    memory = estimate_memory(profile)
    if (block := draft_block(profile)) is None:
        block = Hardware.block
    if not (kv_tokens := kv_tokens or (memory.kv_tokens if memory else profile.max_total_tokens)):
        raise InputError(
            f"The profile {profile.name} does not tell the size of its KV pool. Give --kv-tokens, or set "
            "its gpu_memory_gb, weights_gb and kv_bytes_per_token."
        )
    if memory and memory.most_requests == 0:
        raise InputError(f"The profile {profile.name} has too few recurrent states for one request.")
    caps = request_cap(profile), memory.most_requests if memory else None
    reading = (token_bytes(profile) or 0) / _BYTES_PER_MS
    computing = _OPERATIONS_PER_PAIR * (block + 1) / profile.gpus_per_replica / _OPERATIONS_PER_MS
    return Hardware(
        slots=min(filter(None, caps), default=Hardware.slots),
        kv_tokens=kv_tokens,
        block=block,
        accepted_per_step=sum(_DRAFT_CHANCE**n for n in range(block + 1)),
        per_context_token_ms=max(reading, computing) / efficiency,
        states=memory.states if memory else None,
        prefix_cache=not any(names_flag(word, "--disable-radix-cache") for word in profile.extra_flags),
        saves_every_chunk=profile.hybrid_cache_checkpoints_level == 3,
        shows_load=profile.enable_metrics,
    )
