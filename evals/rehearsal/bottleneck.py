"""What held a rehearsal's rented nodes back, and what to change."""

from typing import Literal

from qedflow.core.frozen import Frozen
from qedflow.evals.rehearsal.scenario import Scenario
from qedflow.serving.sglang.capacity import KV_CURE, STATES_CURE
from qedflow.serving.sglang.profile_checks import request_cap

SLOT_USE_TARGET = 0.9
CACHED_TURNS_TARGET = 0.9
_FULL_POOL = 0.65
"""A mean over the whole run, with its start and end. New calls wait once 85% is held."""


class Bottleneck(Frozen):
    name: Literal["slots", "recurrent_states", "kv_pool", "prefix_cache", "work", "decoding"]
    evidence: str
    cure: str


def find_bottleneck(scenario: Scenario, slot_use: float, kv_use: float, turns: float | None) -> Bottleneck:
    """``turns`` is the share of earlier turns that was cached."""
    node, settings = scenario.hardware, scenario.settings
    busy, idle = f"{slot_use:.0%} of the slots were busy", slot_use < SLOT_USE_TARGET
    if not node.prefix_cache:
        evidence = "The prefix cache is off, so every turn is prefilled again."
        return Bottleneck(name="prefix_cache", evidence=evidence, cure="Remove --disable-radix-cache.")
    if idle and kv_use >= _FULL_POOL:
        evidence = (
            f"Running requests held {kv_use:.0%} of the KV pool's {node.kv_tokens:,} tokens, and {busy}."
        )
        blind = (
            "" if node.shows_load else " Set enable_metrics, so that the run sees when to hold calls back."
        )
        return Bottleneck(name="kv_pool", evidence=evidence, cure=KV_CURE + blind)
    if node.slots < (cap := request_cap(scenario.profile) or 0):
        evidence = f"{node.states} recurrent states admit {node.slots} requests, below the cap of {cap}."
        return Bottleneck(name="recurrent_states", evidence=evidence, cure=STATES_CURE)
    for name in settings.endpoints_in_use:
        endpoint = settings.endpoints[name]
        if idle and endpoint.rented and (endpoint.slots or node.slots) < node.slots:
            evidence = f"The run sends {endpoint.slots} calls at once to a server that runs {node.slots}."
            return Bottleneck(
                name="slots", evidence=evidence, cure=f"Set endpoints.{name}.slots = {node.slots}."
            )
    if turns is not None and turns < CACHED_TURNS_TARGET:
        evidence = f"Only {turns:.0%} of earlier turns were still cached"
        if kv_use >= _FULL_POOL or node.states is None:
            evidence += f", as running requests held {kv_use:.0%} of the KV pool."
            return Bottleneck(name="kv_pool", evidence=evidence, cure=KV_CURE)
        evidence += f", with {node.states} recurrent states for {node.slots} slots."
        return Bottleneck(name="recurrent_states", evidence=evidence, cure=STATES_CURE)
    if idle:
        other = "" if settings.run.strategy == "portfolio" else "Use the strategy portfolio. "
        return Bottleneck(
            name="work",
            evidence=f"The run had too few calls to make: {busy}, with memory to spare.",
            cure=f"{other}Give the run a longer deadline or more problems, or rent fewer nodes.",
        )
    return Bottleneck(
        name="decoding", evidence=f"The nodes were full: {busy}.", cure="For more tokens, add nodes."
    )
