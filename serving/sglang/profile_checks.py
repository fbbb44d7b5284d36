"""The known ways in which a launch fails, or runs slowly without saying so. No I/O."""

from collections.abc import Iterator

from pydantic import PositiveInt

from qedflow.core.frozen import Frozen
from qedflow.serving.sglang.flags import names_flag
from qedflow.serving.sglang.profiles import Profile

SPECULATIVE_CAP = 48
"""What SGLang makes the request cap when speculation is on and the flag is unset."""
STATES_NEEDED = 5
"""Recurrent states that one running request reserves, with the prefix cache and the overlap scheduler."""
_STATE_RATIO = 0.9
_MEMORY_FRACTION = 0.85
"""SGLang works its own default out on the node. This stands in for it."""
_COSTLY_FLAGS = {
    "--disable-radix-cache": "every turn of a conversation is prefilled again",
    "--disable-cuda-graph": "decoding runs outside CUDA graphs, and is slower",
    "--disable-decode-cuda-graph": "decoding runs outside CUDA graphs, and is slower",
    "--cuda-graph-backend-decode": "it can take decoding out of CUDA graphs, which is slower",
    "--speculative-accept-threshold-single": "below 1, speculation changes the model's output",
    "--speculative-accept-threshold-acc": "below 1, speculation changes the model's output",
    "--speculative-num-draft-tokens": "it must agree with speculative_dspark_block_size under DSPARK",
} | dict.fromkeys(
    ("--dp-size", "--data-parallel-size", "--attn-dp-size", "--attention-data-parallel-size"),
    "the checks of memory and of the request cap do not allow for it",
)


class Demand(Frozen):
    """What a run asks of each replica."""

    slots: PositiveInt | None = None
    context_tokens: PositiveInt | None = None


class GpuMemory(Frozen):
    """An estimate for one GPU. The server's own figures are in ``/server_info``."""

    usable_gb: float
    weights_gb: float
    """With what else is taken before the pools are made."""
    states: int | None
    states_gb: float
    kv_tokens: int | None
    most_requests: int | None
    """What the pool of recurrent states admits."""


def request_cap(profile: Profile) -> int | None:
    return profile.max_running_requests or (SPECULATIVE_CAP if profile.speculative_algorithm else None)


def state_pool(profile: Profile) -> int | None:
    """The number of recurrent states to ask for, unless a ratio divides the memory."""
    cap = request_cap(profile)
    if cap and profile.states_per_request and profile.mamba_full_memory_ratio is None:
        return cap * profile.states_per_request
    return None


def token_bytes(profile: Profile) -> float | None:
    """What one token of context takes on each GPU."""
    if not profile.kv_bytes_per_token:
        return None
    narrow = (profile.kv_cache_dtype or "").startswith("fp8")
    each = (
        profile.kv_bytes_per_token / (2 if narrow else 1) / (profile.pp_size or 1) / (profile.dcp_size or 1)
    )
    return each + (profile.draft_kv_bytes_per_token if profile.speculative_algorithm else 0)


def estimate_memory(profile: Profile) -> GpuMemory | None:
    if profile.gpu_memory_gb is None or profile.weights_gb is None:
        return None
    stages = profile.pp_size or 1
    gpus = profile.tp_size * stages
    usable = profile.gpu_memory_gb * (profile.mem_fraction_static or _MEMORY_FRACTION)
    weights = profile.weights_gb / gpus + profile.overhead_gb
    free = max(usable - weights, 0.0)
    states, states_gb, most_requests = None, 0.0, None
    if profile.state_mb:
        one = profile.state_mb / 1000 / gpus
        ratio = profile.mamba_full_memory_ratio or _STATE_RATIO
        states = state_pool(profile) or int(free * ratio / (1 + ratio) / one)
        states_gb, most_requests = states * one, states // STATES_NEEDED
    tokens = profile.max_total_tokens
    if each := token_bytes(profile):
        fitting = int(max(free - states_gb, 0) * 1e9 / each)
        tokens = min(fitting, tokens or fitting)
    return GpuMemory(
        usable_gb=usable,
        weights_gb=weights,
        states=states,
        states_gb=states_gb,
        kv_tokens=tokens,
        most_requests=most_requests,
    )


def refusals(profile: Profile) -> Iterator[str]:
    """Why the server would not start, or would be useless."""
    tp, pp = profile.tp_size, profile.pp_size or 1
    if profile.model_path is None:
        yield "It names no model. Add --set model_path=ORG/MODEL."
    if profile.speculative_algorithm == "DSPARK" and pp > 1:
        yield (
            f"DSPARK does not work with pipeline parallelism (pp_size is {pp}). "
            "Set pp_size=1, or speculative_algorithm=none."
        )
    if tp > profile.gpus_per_node and profile.interconnect == "ethernet":
        yield (
            f"Tensor parallelism over {tp} GPUs would cross Ethernet, as a node has {profile.gpus_per_node}, "
            "and every layer would wait for the network. Run one replica on each node, "
            "or set interconnect if the nodes have a faster one."
        )
    if tp * pp != profile.gpus_per_replica:
        yield (
            f"tp_size x pp_size is {tp * pp}, but gpus_per_node x nodes_per_replica is "
            f"{profile.gpus_per_replica}. Make them equal."
        )
    for name, size in (("ep_size", profile.ep_size), ("dcp_size", profile.dcp_size)):
        if size and tp % size:
            yield f"{name} is {size}, which does not divide tp_size, {tp}. Choose a divisor."
    if profile.nodes_per_replica > 1 and profile.dist_port == profile.port:
        yield f"port and dist_port are both {profile.port}. Change one."
    memory = estimate_memory(profile)
    if memory and memory.weights_gb >= memory.usable_gb:
        yield (
            f"There is too little memory for the weights: they take {memory.weights_gb:,.0f} GB of each GPU, "
            f"and {memory.usable_gb:,.0f} GB is usable. Use more GPUs, or raise mem_fraction_static."
        )
    elif memory and memory.weights_gb + memory.states_gb >= memory.usable_gb:
        yield (
            f"There is too little memory for {request_cap(profile)} requests: their recurrent states take "
            f"{memory.states_gb:,.0f} GB of each GPU, and the weights leave "
            f"{memory.usable_gb - memory.weights_gb:,.0f} GB. Lower max_running_requests."
        )


def warnings(profile: Profile, demand: Demand) -> Iterator[str]:
    """Why the server would start, and then do less than it was rented for."""
    cap, graph = request_cap(profile), profile.cuda_graph_max_bs_decode
    if profile.image is None:
        yield (
            "This profile needs a patched SGLang image that you supply. "
            "`qedflow nodes up` refuses until you add --set image=NAME."
        )
    if profile.nodes_per_replica > 1 and not (
        profile.network_interface or "GLOO_SOCKET_IFNAME" in profile.env
    ):
        yield (
            "network_interface is unset, so NCCL and Gloo may choose an interface on which the nodes cannot "
            "meet, and hang. Set it to the private network's, as `ip address` names it on a node."
        )
    if profile.nodes_per_replica > 1 and profile.interconnect == "slingshot":
        yield (
            "`qedflow nodes up` passes no Slingshot devices to the container, so NCCL would use TCP. "
            "Start the commands from `qedflow nodes plan` with your site's own launcher."
        )
    if profile.speculative_algorithm and profile.max_running_requests is None:
        yield (
            f"With speculation and no request cap, SGLang runs at most {SPECULATIVE_CAP} requests and queues "
            "the rest. Set max_running_requests."
        )
    if cap and graph and graph < cap:
        yield (
            f"The decode graph batch, {graph}, is below the request cap, {cap}: larger batches run outside "
            f"a CUDA graph, and are slower. Set cuda_graph_max_bs_decode={cap}."
        )
    if cap and demand.slots and demand.slots > cap:
        yield (
            f"The run's {demand.slots} slots exceed the request cap, {cap}, so the rest would queue. "
            "Raise max_running_requests, or lower the endpoint's slots."
        )
    if profile.context_length and (demand.context_tokens or 0) > profile.context_length:
        yield (
            f"The run's context of {demand.context_tokens:,} tokens exceeds context_length, "
            f"{profile.context_length:,}. Raise it, or lower the run's context."
        )
    for flag, cost in _COSTLY_FLAGS.items():
        if any(names_flag(word, flag) for word in profile.extra_flags):
            yield f"extra_flags has {flag}: {cost}."
    yield from _memory_warnings(profile, demand)


def _memory_warnings(profile: Profile, demand: Demand) -> Iterator[str]:
    memory, cap = estimate_memory(profile), request_cap(profile)
    if memory is None or memory.kv_tokens is None:
        unset = [n for n in ("gpu_memory_gb", "weights_gb", "kv_bytes_per_token") if not getattr(profile, n)]
        yield f"Memory was not fully checked. Set {', '.join(unset)}."
        return
    if cap and memory.most_requests is not None and memory.most_requests < cap:
        yield (
            f"The pool of recurrent states admits about {memory.most_requests} requests, below the cap of "
            f"{cap}. Set states_per_request={STATES_NEEDED} and mamba_full_memory_ratio=none."
        )
    running = min(filter(None, (demand.slots, cap)), default=None)
    if running and demand.context_tokens and running * demand.context_tokens > memory.kv_tokens:
        shardable = profile.nodes_per_replica == 1 < profile.tp_size and not profile.dcp_size
        shard = f", or shard it with dcp_size={profile.tp_size}, as b300-wide does" if shardable else ""
        yield (
            f"There is too little memory for {running} slots at {demand.context_tokens:,} tokens of context: "
            f"the KV cache holds about {round(memory.kv_tokens // running, -2):,} tokens for each, or "
            f"{memory.kv_tokens // demand.context_tokens} such requests. Use fewer slots{shard}."
        )
