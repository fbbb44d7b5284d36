"""Comparing what a replica says about itself with the settings, and the advice for each kind of server."""

import asyncio
import difflib
from contextlib import aclosing, suppress
from dataclasses import dataclass
from enum import Enum, auto
from urllib.parse import urlsplit

from qedflow.core.chat import Outcome
from qedflow.core.config.settings import DEFAULT_ENDPOINT, Endpoint
from qedflow.core.diagnosis import Diagnosis, failure, ok, warning
from qedflow.serving.client.preflight import Probe
from qedflow.serving.client.replicas import DEFAULT_SLOTS
from qedflow.serving.sglang.capacity import KV_CURE, STATES_CURE, TOKENS_PER_SLOT
from qedflow.serving.sglang.profile_checks import STATES_NEEDED
from qedflow.serving.transport.connections import (
    NETWORK_ERRORS,
    Connections,
    is_local,
    presentable,
)
from qedflow.serving.transport.discovery import LISTING_SECONDS
from qedflow.serving.transport.http_errors import parse_json


class ServerKind(Enum):
    SGLANG = auto()
    VLLM = auto()
    LLAMA_CPP = auto()
    OLLAMA = auto()
    HOSTED = auto()
    UNKNOWN = auto()


_OWNERS = {
    "vllm": ServerKind.VLLM,
    "llamacpp": ServerKind.LLAMA_CPP,
    "library": ServerKind.OLLAMA,
    "ollama": ServerKind.OLLAMA,
}
"""What each gives as ``owned_by`` in its list of models."""
_CONTEXT = {
    ServerKind.SGLANG: "Start SGLang with --context-length {:d} or more",
    ServerKind.VLLM: "Start vLLM with --max-model-len {:d} or more",
    ServerKind.LLAMA_CPP: "Start llama.cpp with --ctx-size {:d} or more for each of its --parallel slots",
    ServerKind.OLLAMA: "Start Ollama with OLLAMA_CONTEXT_LENGTH={:d} or more",
    ServerKind.HOSTED: "Choose a model with a context of {:,} tokens or more",
    ServerKind.UNKNOWN: "Raise the server's context length to {:,} tokens or more",
}
_TOOL_CALLS = {
    ServerKind.SGLANG: "start SGLang with the model's --tool-call-parser",
    ServerKind.VLLM: "start vLLM with --enable-auto-tool-choice and the model's --tool-call-parser",
    ServerKind.LLAMA_CPP: "start llama.cpp with --jinja",
    ServerKind.UNKNOWN: "turn tool calls on in the server",
}
_PARSERS = {
    ServerKind.SGLANG: "Check SGLang's --reasoning-parser and --tool-call-parser, and its log.",
    ServerKind.VLLM: "Check vLLM's --reasoning-parser and --tool-call-parser, and its log.",
    ServerKind.LLAMA_CPP: "Check llama.cpp's --jinja and --reasoning-format, and its log.",
    ServerKind.HOSTED: "Try again, and if it lasts, choose another model.",
}
_CACHE_REPORT = {
    ServerKind.SGLANG: "Start SGLang with --enable-cache-report.",
    ServerKind.VLLM: "Start vLLM with --enable-prompt-tokens-details.",
}
_CACHE_MISS = {
    ServerKind.SGLANG: "Name each replica in base_url, not a load balancer. Start SGLang without "
    "--disable-radix-cache; for Kimi K3, try --hybrid-cache-checkpoints-level 3 and a larger "
    "--max-mamba-cache-size.",
    ServerKind.HOSTED: "Some providers cache only longer prompts. Watch the cached tokens in qedflow cost.",
}


async def identify_server(probe: Probe, endpoint: Endpoint) -> ServerKind:
    if endpoint.provider:
        return ServerKind.OLLAMA if endpoint.provider == "ollama" else ServerKind.HOSTED
    if probe.info.sglang:
        return ServerKind.SGLANG
    with suppress(*NETWORK_ERRORS, KeyError, TypeError):
        async with aclosing(Connections(LISTING_SECONDS)) as connections, asyncio.timeout(LISTING_SECONDS):
            answer = await connections.ask(endpoint, probe.replica, f"{probe.replica}/models")
            for card in parse_json(answer.body)["data"]:
                if card["owned_by"] in _OWNERS:
                    return _OWNERS[card["owned_by"]]
    return ServerKind.UNKNOWN


@dataclass(frozen=True)
class Advice:
    name: str
    endpoint: Endpoint
    server: ServerKind

    def setting(self, key: str) -> str:
        return f"endpoints.{self.name}.{key}"

    def for_outcome(self, outcome: Outcome) -> str:
        match outcome:
            case Outcome.UNAUTHORIZED:
                return self._key()
            case Outcome.NO_CREDIT:
                return "Add credit to the account, or raise its spending limit."
            case Outcome.NOT_FOUND if self.server is ServerKind.HOSTED:
                return "Check the model's name, and that the account may use it."
            case Outcome.NOT_FOUND:
                return "Check the model's name and the address."
            case Outcome.REJECTED:
                return f"Remove what it refuses from the sampling settings or {self.setting('extra_body')}."
            case Outcome.CAP_TOO_HIGH:
                return f"Lower {self.setting('sampling.max_tokens')}, and any cap in extra_body."
            case Outcome.CONTEXT_OVERFLOW | Outcome.PROMPT_TRUNCATED:
                return f"{self.longer_context(65_536)}."
            case Outcome.RATE_LIMITED:
                return "Try again, and if it lasts, raise the account's rate limit."
            case Outcome.EMPTY | Outcome.LEAKED_MARKERS | Outcome.REPETITION:
                return self.parsers()
            case Outcome.FILTERED:
                return "The provider's filter stopped a harmless prompt. Try again, or choose another model."
            case Outcome.FIRST_TOKEN_TIMEOUT | Outcome.IDLE_TIMEOUT | Outcome.TOTAL_TIMEOUT:
                return (
                    "If the model thinks in silence or the server is slow, set a longer timeouts.first_token "
                    "and timeouts.idle, and the doctor waits as long. Otherwise check the server."
                )
        if self.server is ServerKind.HOSTED:
            return "Check the network and the provider's status page, then try again."
        return "Check the server's load and its log, then try again."

    def longer_context(self, tokens: int) -> str:
        """The start of a sentence. A configured limit binds whatever the server holds."""
        tokens = 1 << (tokens - 1).bit_length()
        remedy = _CONTEXT[self.server].format(tokens)
        if (configured := self.endpoint.context_tokens) and configured < tokens:
            return f"{remedy}, and raise {self.setting('context_tokens')} to match"
        return remedy

    def tools(self) -> str:
        remedy = _TOOL_CALLS.get(self.server, "choose a model that can call tools")
        return f"Set {self.setting('tools')} = false, or {remedy}."

    def parsers(self) -> str:
        return _PARSERS.get(self.server, "Check the server's chat template and its log.")

    def cache_report(self) -> str:
        return _CACHE_REPORT.get(self.server, "Turn the report on, if the server or the provider has one.")

    def cache_miss(self) -> str:
        usual = "Name each replica in base_url, not a load balancer, and turn the server's prefix cache on."
        return _CACHE_MISS.get(self.server, usual)

    def _key(self) -> str:
        if self.endpoint.provider == "bedrock" and not self.endpoint.api_key:
            return "Check the AWS login, and that it may invoke this model in this region."
        setting = self.setting("api_key")
        usual = f"QEDFLOW_API_KEY or {setting}" if self.name == DEFAULT_ENDPOINT else setting
        return f"Check the key in {self.endpoint.key_variable or usual}."


def judge_access(probe: Probe, endpoint: Endpoint) -> list[Diagnosis]:
    """The address, the key, and the way that the key travels."""
    if probe.info.outcome is Outcome.NO_CREDIT:
        fix = Advice(probe.endpoint, endpoint, ServerKind.UNKNOWN).for_outcome(Outcome.NO_CREDIT)
        found = [failure("credit", f"The account has no credit ({probe.info.detail.rstrip('.')}).", fix)]
    elif probe.fault:
        found = [failure("key" if probe.info.outcome is Outcome.UNAUTHORIZED else "reachable", probe.fault)]
    else:
        server = "a SIMULATED endpoint" if probe.info.simulated else "SGLang" if probe.info.sglang else ""
        key = "The key is accepted." if endpoint.api_key else "No key is set, and none was asked for."
        if endpoint.provider == "bedrock":
            key = "There is an AWS login. The exchange shows if it is accepted."
        found = [ok("reachable", f"It answers as {server or 'a model endpoint'}."), ok("key", key)]
    address = urlsplit(probe.replica)
    if endpoint.api_key and address.scheme == "http" and not is_local(address.hostname or ""):
        message = "The key and the problems cross the network as plain HTTP."
        found.append(warning("encryption", message, "Use https, an SSH tunnel or a private network."))
    return found


def judge_model(probe: Probe, endpoint: Endpoint) -> Diagnosis:
    served, wanted = probe.info.models, presentable(endpoint.model, endpoint)
    if endpoint.model in served:
        return ok("model", f"It serves {wanted}.")
    if probe.info.simulated:
        return ok("model", "The simulator answers to any name.")
    if not served and endpoint.provider:
        return ok(
            "model", f"The provider was not asked for a list, so the exchange shows if it has {wanted}."
        )
    if not served:
        return warning("model", "It lists no models.", f"Make sure yourself that it serves {wanted}.")
    nearest = presentable(", ".join(difflib.get_close_matches(endpoint.model, served, 3, 0)), endpoint)
    message = f"It does not list {wanted}. The nearest that it lists: {nearest}."
    fix = f"Correct endpoints.{probe.endpoint}.model, or the address."
    if probe.info.sglang:
        return failure("model", f"{message} SGLang answers to any name, so a run would not notice.", fix)
    # Hosted APIs have aliases that they do not list. The exchange shows whether this is one.
    return warning("model", message, fix)


def judge_context(limit: int | None, advice: Advice, max_tokens: int, history: int) -> Diagnosis:
    """``history`` is 0 for an endpoint that keeps no conversations."""
    endpoint, setting = advice.endpoint, advice.setting("context_tokens")
    if limit is None:
        return warning("context", "It does not tell its context length.", f"Set {setting}.")
    needs = f"max_tokens ({max_tokens:,})" + (f" and context.history_tokens ({history:,})" if history else "")
    if max_tokens + history >= limit:
        return warning(
            "context",
            f"Its context of {limit:,} tokens has no room for {needs}, so replies may be cut short.",
            f"{advice.longer_context(max_tokens + history + 1)}. Or lower the settings to fit.",
        )
    if endpoint.context_tokens and endpoint.context_tokens > limit:
        message = f"Its context is {limit:,} tokens, and {setting} says {endpoint.context_tokens:,}."
        return warning("context", message, f"Set {setting} = {limit}.")
    return ok("context", f"Its context of {limit:,} tokens holds {needs}.")


def judge_slots(probe: Probe, endpoint: Endpoint) -> Diagnosis:
    cap, setting = probe.info.slots, f"endpoints.{probe.endpoint}.slots"
    slots = endpoint.slots or cap or DEFAULT_SLOTS
    if cap is None:
        return ok("slots", f"Up to {slots} calls at once ({setting}). The server tells no cap of its own.")
    message = f"Up to {slots} calls at once, and the server runs {cap}."
    if slots > cap:
        flag = f", or start SGLang with --max-running-requests {slots}" if probe.info.sglang else ""
        fix = f"Set {setting} = {cap}{flag}."
        return warning("slots", f"{message} The rest would queue in silence.", fix)
    if slots < cap and endpoint.rented:
        return warning("slots", f"{message} Rented slots would stand idle.", f"Set {setting} = {cap}.")
    return ok("slots", message)


def judge_capacity(probe: Probe, endpoint: Endpoint) -> list[Diagnosis]:
    """Whether a rented server's memory can keep its slots busy. Nothing, if it does not tell."""
    tokens, states = probe.info.kv_tokens, probe.info.states
    if not (endpoint.rented and tokens):
        return []
    slots = min(filter(None, (endpoint.slots, probe.info.slots)), default=DEFAULT_SLOTS)
    each = min(TOKENS_PER_SLOT, probe.info.context_limit or TOKENS_PER_SLOT)
    if (fitting := tokens // each) < slots:
        message = (
            f"The KV pool is the bottleneck: its {tokens:,} tokens hold about {fitting} requests of "
            f"{each:,} tokens, so the rest of the {slots} slots would stand idle."
        )
        return [warning("capacity", message, f"{KV_CURE} Try it first with qedflow rehearse --kv-tokens.")]
    if states and (admitted := states // STATES_NEEDED) == slots < (endpoint.slots or 0):
        message = (
            f"Recurrent states are the bottleneck: its {states} admit {admitted} requests, and the run has "
            f"{endpoint.slots} slots."
        )
        return [warning("capacity", message, STATES_CURE)]
    return [ok("capacity", f"Its KV pool holds {tokens // slots:,} tokens for each of {slots} slots.")]
