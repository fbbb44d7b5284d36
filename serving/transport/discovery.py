"""Asks a replica about itself, without making it generate anything."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from qedflow.core.chat import SIMULATOR_NAME, Load, Outcome, ReplicaInfo
from qedflow.core.config.settings import Endpoint
from qedflow.serving.transport.connections import (
    NETWORK_ERRORS,
    Connections,
    HttpAnswer,
    plain_cause,
)
from qedflow.serving.transport.dialect import PATHS
from qedflow.serving.transport.frames import as_table
from qedflow.serving.transport.http_errors import is_page, parse_json, quote_body, read_status
from qedflow.serving.transport.metrics import read_load
from qedflow.serving.transport.reply import mend

LISTING_SECONDS = 6.0
FOLLOW_UP_SECONDS = 4.0
CONTEXT_FIELDS = ("max_model_len", "context_length", "context_window", "max_context_length", "n_ctx")
ACCOUNT_FAULTS = (Outcome.UNAUTHORIZED, Outcome.NO_CREDIT)
HINT = "check the address, which usually ends in /v1"


def server_root(replica: str) -> str:
    """SGLang's own routes stand beside /v1, not under it."""
    return replica.removesuffix("/v1")


class Discovery:
    def __init__(self, connections: Connections, endpoint: Endpoint, replica: str) -> None:
        self._ask = partial(connections.ask, endpoint, replica)
        self._endpoint = endpoint
        self._replica = replica
        self._llama_cpp = False

    async def describe(self) -> ReplicaInfo:
        info = await self.listing()
        unlisted = info.outcome in (Outcome.NOT_FOUND, Outcome.REJECTED, Outcome.SERVER_ERROR)
        hosted = self._replica.startswith("https:") and info.outcome in (Outcome.OK, Outcome.UNAUTHORIZED)
        # A failed follow-up leaves what the listing said.
        with suppress(*NETWORK_ERRORS):
            async with asyncio.timeout(FOLLOW_UP_SECONDS):
                if self._llama_cpp:
                    info = await self._with_properties(info)
                elif info.sglang or (self._endpoint.rented and info.outcome is Outcome.OK):
                    info = info.model_copy(update=await self._capacity())
                if unlisted or hosted:
                    info = await self._try_route(info)
        return info

    async def reach(self, url: str) -> HttpAnswer | ReplicaInfo:
        """The answer, or why there is none."""
        try:
            async with asyncio.timeout(LISTING_SECONDS):
                answer = await self._ask(url)
        except TimeoutError:
            detail = f"no answer in {LISTING_SECONDS:g} s; check the address and any firewall"
            return ReplicaInfo(outcome=Outcome.UNREACHABLE, detail=detail)
        except NETWORK_ERRORS as error:
            return ReplicaInfo(outcome=Outcome.UNREACHABLE, detail=plain_cause(error))
        return ReplicaInfo(outcome=Outcome.NOT_FOUND, detail=answer.redirect) if answer.redirect else answer

    async def listing(self) -> ReplicaInfo:
        if isinstance(answer := await self.reach(f"{self._replica}/models"), ReplicaInfo):
            return answer
        if answer.status >= 400 and answer.status not in (404, 405, 501):
            refusal = read_status(answer.status, answer.body)
            return ReplicaInfo(outcome=refusal.outcome, detail=refusal.detail)
        body = parse_json(answer.body)
        cards = body.get("data") if isinstance(body, dict) else body
        if answer.status >= 400 or not isinstance(cards, list):
            detail = (
                f"/models gave HTTP {answer.status} and no model list ({quote_body(answer.body)}); {HINT}"
            )
            return ReplicaInfo(outcome=Outcome.NOT_FOUND, detail=detail)
        return self._read_cards([c for c in cards if isinstance(c, dict) and isinstance(c.get("id"), str)])

    async def load(self) -> Load | None:
        with suppress(*NETWORK_ERRORS):
            async with asyncio.timeout(FOLLOW_UP_SECONDS):
                answer = await self._ask(f"{server_root(self._replica)}/metrics")
                return read_load(answer.body.decode(errors="replace"))
        return None

    def _read_cards(self, cards: list[dict[str, Any]]) -> ReplicaInfo:
        owners = [card.get("owned_by") for card in cards]
        # A server of one model answers to any name.
        ours = cards if len(cards) == 1 else [card for card in cards if card["id"] == self._endpoint.model]
        places = [as_table(it) for card in ours for it in (card, card.get("metadata"), card.get("meta"))]
        self._llama_cpp = "llamacpp" in owners
        return ReplicaInfo(
            outcome=Outcome.OK,
            models=tuple(mend(card["id"]) for card in cards),
            context_limit=next(iter(_counts(p.get(name) for p in places for name in CONTEXT_FIELDS)), None),
            sglang="sglang" in owners,
            simulated=SIMULATOR_NAME in owners,
        )

    async def _with_properties(self, info: ReplicaInfo) -> ReplicaInfo:
        """llama.cpp's slots, and the context that each of them has."""
        answer = await self._ask(f"{server_root(self._replica)}/props")
        if answer.status in (401, 403):  # Its model list needs no key. A proxy may bar this route alone.
            return await self._try_route(info)
        body = as_table(parse_json(answer.body))
        windows = _counts(
            [as_table(body.get("default_generation_settings")).get("n_ctx"), info.context_limit]
        )
        slots = sum(_counts([body.get("total_slots")])) or None
        return info.model_copy(update={"slots": slots, "context_limit": min(windows, default=None)})

    async def _capacity(self) -> dict[str, int | None]:
        body = parse_json((await self._ask(f"{server_root(self._replica)}/server_info")).body)
        if not isinstance(body, dict):
            return {}
        states = body.get("internal_states")
        ranks = [state for state in states if isinstance(state, dict)] if isinstance(states, list) else []
        in_force = sum(_counts(rank.get("effective_max_running_requests_per_dp") for rank in ranks))
        return {
            "slots": in_force or sum(_counts([body.get("max_running_requests")])) or None,
            "kv_tokens": sum(_counts([body.get("max_total_num_tokens")])) * max(len(ranks), 1) or None,
            "states": sum(_counts([body.get("max_mamba_cache_size")])) or None,
        }

    async def _try_route(self, info: ReplicaInfo) -> ReplicaInfo:
        """An empty body is refused for the key, for the path, or, if both are right, for being empty."""
        answer = await self._ask(self._replica + PATHS[self._endpoint.protocol], {})
        refusal = read_status(answer.status, answer.body)
        if answer.redirect:
            return ReplicaInfo(outcome=Outcome.NOT_FOUND, detail=answer.redirect)
        if _route_exists(answer) and refusal.outcome not in ACCOUNT_FAULTS:
            # Some APIs read the body before the key, so a refused key stays refused, unless it only
            # lacks the scope to list models.
            bad_key = info.outcome is Outcome.UNAUTHORIZED and "missing scopes" not in info.detail.lower()
            return info if bad_key or info.outcome is Outcome.OK else ReplicaInfo(outcome=Outcome.OK)
        if refusal.outcome in (*ACCOUNT_FAULTS, Outcome.NOT_FOUND):
            agrees = refusal.outcome is info.outcome
            return info if agrees else ReplicaInfo(outcome=refusal.outcome, detail=refusal.detail)
        return info


def _route_exists(answer: HttpAnswer) -> bool:
    # Some APIs look the model up first, and answer 404 because the body names none.
    names_no_model = answer.status == 404 and "model" in quote_body(answer.body).lower()
    return not is_page(answer.body) and (answer.status in (400, 422) or names_no_model)


def _counts(values: Iterable[object]) -> list[int]:
    return [value for value in values if type(value) is int and value > 0]
