"""What a rehearsal assumes: the user's settings, with made-up values for what they lack, and the servers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from qedflow.core.config.loading import load_settings, variables_in_force
from qedflow.core.config.providers import split_model
from qedflow.core.config.reloading import merged
from qedflow.core.config.settings import DEFAULT_ENDPOINT, Settings
from qedflow.core.config.toml_file import read_toml
from qedflow.core.durations import format_duration, parse_duration
from qedflow.core.errors import InputError
from qedflow.evals.rehearsal.hardware import ATTENTION_EFFICIENCY, DEFAULT_PROFILE, hardware_of
from qedflow.flows.strategies.registry import find_strategy
from qedflow.flows.strategies.rlcr import agent
from qedflow.serving.sglang.profiles import Profile, load_profile
from qedflow.simulator.options import Options
from qedflow.simulator.virtual import full_size
from qedflow.simulator.virtual.node import Hardware
from qedflow.simulator.virtual.transport import HOSTED_API

DEFAULT_PRESET = "b300-pair"
MODEL = Options(miss_rate=0.4, false_alarm_rate=0.1, adjudicator_error=0.1, difficulty=True, reasoning_size=0)


@dataclass(frozen=True)
class NodeOutage:
    node: int
    """From 1, in the order of the rented replicas in the settings."""
    after: float
    lasts: float | None = None

    @classmethod
    def parse(cls, text: str) -> "NodeOutage":
        node, _, when = text.partition("@")
        after, ends, lasts = when.partition("+")
        try:
            return cls(int(node), parse_duration(after), parse_duration(lasts) if ends else None)
        except ValueError:
            raise InputError(
                f"--outage {text!r} cannot be read. Give a node's number, a time and perhaps a length, "
                "like 2@6h or 1@90m+15m."
            ) from None

    def __str__(self) -> str:
        length = "for good" if self.lasts is None else f"for {format_duration(self.lasts)}"
        return f"Node {self.node} goes down after {format_duration(self.after)}, {length}."


@dataclass(frozen=True)
class Scenario:
    settings: Settings
    model: Options = MODEL
    profile: Profile = field(default_factory=lambda: load_profile(DEFAULT_PROFILE))
    kv_tokens: int | None = None
    """In place of the profile's estimate."""
    outages: tuple[NodeOutage, ...] = ()
    replies: full_size.Replies = field(default_factory=full_size.Replies)
    attention_efficiency: float = ATTENTION_EFFICIENCY

    def __post_init__(self) -> None:
        if find_strategy(self.settings.run.strategy) is agent:
            raise InputError("An agent runs in real time. Try it against qedflow simulate instead.")
        nodes = self.nodes  # A profile that would not start is refused here.
        for outage in self.outages:
            if not 1 <= outage.node <= len(nodes):
                raise InputError(
                    f"--outage names node {outage.node}, and the settings have {len(nodes)} rented "
                    "replicas. They are numbered from 1."
                )

    @cached_property
    def hardware(self) -> Hardware:
        return hardware_of(self.profile, self.kv_tokens, self.attention_efficiency)

    @property
    def nodes(self) -> dict[str, Hardware]:
        """The rented replicas, by address. Two endpoints may name one."""
        endpoints = [self.settings.endpoints[name] for name in self.settings.endpoints_in_use]
        return {url: self.hardware for endpoint in endpoints if endpoint.rented for url in endpoint.base_url}

    @property
    def assumptions(self) -> tuple[str, ...]:
        node, model, (least, most) = self.hardware, self.model, full_size.ATTEMPT_TOKENS
        rented = (
            f"A rented replica runs the profile {self.profile.name}: {node.slots} slots, a KV pool of "
            f"{node.kv_tokens:,} tokens and {node.states or 'no limit on'} recurrent states.",
            f"Its speeds are those of Kimi K3 on 8 B300s. A step takes {node.fixed_ms} ms, "
            f"{node.per_token_ms} ms per verified token and, as a guess, "
            f"{node.per_context_token_ms * 1e6:.1f} ms per million tokens of context. It accepts "
            f"{node.accepted_per_step:.1f} tokens. Prefill runs at {node.prefill_per_s:,.0f} tokens/s, and "
            "holds up decoding.",
        )
        hosted = f"A metered endpoint has no queue, and writes {HOSTED_API.speed(1):.0f} tokens/s a call."
        metered = any(not self.settings.endpoints[name].rented for name in self.settings.endpoints_in_use)
        return (
            *(rented if self.nodes else ()),
            *([hosted] if metered else []),
            "A cache hit needs the same prefix, and a state saved at a request's end or a known branch.",
            f"An attempt at a proof takes {least:,} to {most:,} output tokens. As guesses: checks take "
            f"fewer, a manuscript counts as {full_size.MANUSCRIPT_TOKENS:,}, {full_size.TOOL_USE:.0%} of "
            f"answers use Python if it is offered, {self.replies.cut_off_rate:.0%} of replies are cut off "
            f"and {self.replies.loop_rate:.0%} loop.",
            f"A problem is solvable with a chance of {model.solve_rate:.0%}. Referees miss "
            f"{model.miss_rate:.0%} of flaws and object to {model.false_alarm_rate:.0%} of sound proofs, "
            f"independently. Adjudicators err {model.adjudicator_error:.0%} of the time. Seed {model.seed}.",
            *map(str, self.outages),
        )


def rehearsal_settings(path: Path | None, environ: Mapping[str, str], flags: Mapping[str, Any]) -> Settings:
    """As a run would load them, except that no address, model or key is needed."""
    given = {variable.key: variable.value for variable in variables_in_force(path, environ, flags)}
    file = read_toml(path) if path else {}
    for name, table in (*file.get("endpoints", {}).items(), *flags.get("endpoints", {}).items()):
        given |= {("endpoints", name, key): value for key, value in table.items()}
    names = sorted({key[1] for key in given if key[0] == "endpoints" and len(key) > 2}) or [DEFAULT_ENDPOINT]
    endpoints = {}
    for number, name in enumerate(names):
        replicas = [f"http://node{2 * number + n}.invalid/v1" for n in (1, 2)]
        defaults = {"base_url": replicas, "model": "simulated-kimi-k3"}
        endpoints[name] = {f: value for f, value in defaults.items() if ("endpoints", name, f) not in given}
        if split_model(given.get(("endpoints", name, "model"))):
            endpoints[name] = {}
        endpoints[name]["api_key"] = "a-rehearsal-sends-no-key"
    chosen = "preset" in file or ("preset",) in given or any(key[2:] == ("base_url",) for key in given)
    preset = {} if chosen else {"preset": DEFAULT_PRESET}
    return load_settings(
        path, environ, merged({**preset, **flags}, {"endpoints": endpoints, "run": {"on_end": []}})
    )
