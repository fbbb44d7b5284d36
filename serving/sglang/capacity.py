"""What a server's two memory pools must hold to keep its slots busy, and the cure when they do not."""

from qedflow.serving.sglang.profile_checks import STATES_NEEDED

TOKENS_PER_SLOT = 40_000
"""A running request holds about 30,000 in a rehearsal of the default strategy, and needs room to grow."""

KV_CURE = (
    "Launch the profile b300-wide, which shards the pool with dcp_size. If it is sharded already, raise "
    "mem_fraction_static or lower max_running_requests."
)
STATES_CURE = (
    f"Unset the profile's mamba_full_memory_ratio, and raise states_per_request, to {STATES_NEEDED} at least."
)
