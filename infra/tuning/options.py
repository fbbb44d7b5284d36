"""What a tuning may change, what it refuses to try, and what the step-time line expects of it."""

import math
from collections.abc import Callable, Sequence
from functools import cache

from qedflow.core.errors import ConfigError
from qedflow.infra.tuning.search import Change, Knob
from qedflow.serving.sglang.launch import plan_launch
from qedflow.serving.sglang.profile_checks import STATES_NEEDED, estimate_memory, request_cap
from qedflow.serving.sglang.profiles import Profile, load_profile
from qedflow.serving.sglang.step_time import StepTime

_BLOCKS = (1, 2, 3, 4, 5, 7)
_CAP_STEP = 16


def default_knobs(profile: Profile, users: int) -> list[Knob]:
    """Only settings that leave the model's output as it is."""
    enough = _CAP_STEP * math.ceil(users / _CAP_STEP)
    caps = [cap for cap in (enough // 2, enough * 3 // 4) if cap < users and cap != request_cap(profile)]
    # All caps that admit every user measure alike, so one of them is enough.
    if min(request_cap(profile) or users, profile.cuda_graph_max_bs_decode or users) < users:
        caps.append(enough)
    knobs: list[Knob] = [tuple(_cap_change(profile, cap) for cap in caps)]
    if profile.speculative_algorithm == "DSPARK":
        knobs.append(tuple((f"speculative_dspark_block_size={block}",) for block in _BLOCKS))
    if profile.speculative_algorithm:
        knobs.append((("speculative_algorithm=none",),))
    return [knob for knob in knobs if knob]


def _cap_change(profile: Profile, cap: int) -> Change:
    """SGLang clips a cap that the recurrent states do not admit, so they grow with it."""
    change = (f"max_running_requests={cap}", f"cuda_graph_max_bs_decode={cap}")
    memory = estimate_memory(profile)
    if memory and not profile.states_per_request and (memory.most_requests or cap) < cap:
        return (*change, f"states_per_request={STATES_NEEDED}", "mamba_full_memory_ratio=none")
    return change


def parse_knob(text: str, source: str, overrides: Sequence[str]) -> Knob:
    """``key=1,2,3``, or ``key+key=1,2`` for settings that move together."""
    names, _, listed = text.partition("=")
    keys = [key.strip().lstrip("-") for key in names.split("+")]
    keys = [key if key.startswith("env.") else key.replace("-", "_") for key in keys]
    values = [value.strip() for value in listed.split(",") if value.strip()]
    if not values or not all(keys):
        raise ConfigError("--try needs key=values, like --try speculative_dspark_block_size=2,3,4.")
    if fixed := {"port", "nodes_per_replica", "name"} & set(keys):
        raise ConfigError(f"--try cannot vary {fixed.pop()}. Tune once for each value, with --set.")
    knob = tuple(tuple(f"{key}={value}" for key in keys) for value in values)
    for change in knob:
        try:
            load_profile(source, [*overrides, *change])
        except ConfigError as error:
            raise ConfigError(str(error).replace("--set", "--try")) from None
    return knob


def builder(source: str, overrides: Sequence[str], hosts: Sequence[str]) -> Callable[[Change], Profile]:
    """It refuses what the plan refuses, and a change that brings a new warning: a bench may not feel it."""
    known = plan_launch(load_profile(source, overrides), hosts).warnings

    @cache
    def build(change: Change) -> Profile:
        profile = load_profile(source, [*overrides, *change])
        if new := [warning for warning in plan_launch(profile, hosts).warnings if warning not in known]:
            raise ConfigError(" ".join(new))
        return profile

    return build


def draft_block(profile: Profile) -> int | None:
    """0 without speculation, and None where the profile does not say."""
    if profile.speculative_algorithm is None:
        return 0
    return profile.speculative_dspark_block_size if profile.speculative_algorithm == "DSPARK" else None


def predictor(line: StepTime | None, start: Profile, users: int) -> Callable[[Profile], float | None]:
    """The line holds for the profile that it was fitted on, at any request cap and draft block."""

    def predict(profile: Profile) -> float | None:
        block = draft_block(profile)
        if line is None or block is None or profile.speculative_algorithm != start.speculative_algorithm:
            return None
        running = min(users, request_cap(profile) or users)
        # Beyond the cap, users take turns.
        return line.speed(running, block) * running / users

    return predict
