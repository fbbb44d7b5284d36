"""The reward over HTTP, in the form that slime posts."""

import asyncio
import base64
import hmac
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

import uvicorn
from pydantic import JsonValue, StrictBool, ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from qedflow.core.errors import InputError
from qedflow.core.frozen import Frozen
from qedflow.evals.reward.rollouts import Rollout, as_reference
from qedflow.evals.reward.scoring import Scorer

TOKEN_VARIABLE = "QEDFLOW_REWARD_TOKEN"
LARGEST_BODY = 8 * 2**20
_BODY_SECONDS = 30
_FINDING_FIELDS = {"kind", "severity", "location", "message", "quote"}
_QUEUED_FOR_EACH_PLACE = 8
_KEEP_ALIVE_SECONDS = 120
"""Longer than clients keep an idle connection, so that none sends into one that is closing."""


class _Body(Frozen):
    prompt: str | list[dict[str, JsonValue]]
    response: str | list[dict[str, JsonValue]]
    reference: JsonValue = None
    label: JsonValue = None
    """slime's name for the reference."""
    truncated: StrictBool = False


class _RefusalError(Exception):
    def __init__(self, status: int, message: str) -> None:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 405: {"Allow": "POST"}, 503: {"Retry-After": "5"}}
        body: dict[str, object] = {"reward": None, "verdict": None, "findings": [], "error": message}
        self.response = JSONResponse(body, status, headers.get(status))


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The command takes them, so that the journals are closed."""
        yield


@asynccontextmanager
async def serving(scorer: Scorer, listener: socket.socket, token: str, at_once: int) -> AsyncIterator[None]:
    """When the block ends, clients that still wait get a status that they can retry."""
    app = _RewardApp(scorer, token, at_once * _QUEUED_FOR_EACH_PLACE)
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=1,
    )
    server = _Server(config)
    running = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.should_exit = True
        app.stopping.set_result(None)
        await running


class _RewardApp:
    def __init__(self, scorer: Scorer, token: str, most_open: int) -> None:
        self.stopping: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._scorer, self._token, self._most_open = scorer, token.encode(), most_open
        self._open = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        with suppress(ClientDisconnect):
            try:
                self._admit(request)
                self._open += 1
                try:
                    response = await self._score(await _read(request), receive)
                finally:
                    self._open -= 1
            except _RefusalError as refusal:
                response = refusal.response
            await response(scope, receive, send)

    def _admit(self, request: Request) -> None:
        if not hmac.compare_digest(_token_in(request), self._token):
            raise _RefusalError(401, "Send the server's token as a bearer token, or as the URL's password.")
        if request.scope["path"].rstrip("/") != "/reward":
            raise _RefusalError(404, "This server has only POST /reward.")
        if request.method != "POST":
            raise _RefusalError(405, "This server has only POST /reward.")
        if request.headers.get("content-encoding", "identity") != "identity":
            raise _RefusalError(415, "Send the body uncompressed.")
        if max(self._open, self._scorer.pending) >= self._most_open:
            raise _RefusalError(503, "Too many rollouts are waiting. Ask again, or raise reward.at_once.")

    async def _score(self, rollout: Rollout, receive: Receive) -> Response:
        scoring, leaving = asyncio.create_task(self._scorer.score(rollout)), asyncio.ensure_future(receive())
        try:
            ends: list[asyncio.Future[Any]] = [scoring, leaving, self.stopping]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if not scoring.done():
                raise _RefusalError(503, "The server is stopping. Ask again when it is back.")
            reward = scoring.result()
        except InputError as error:
            raise _RefusalError(422, str(error)) from None
        finally:
            scoring.cancel()  # The judges go on, for when the client asks again.
            leaving.cancel()
        if reward.reward is None:
            raise _RefusalError(503, reward.fault)
        findings = [it.model_dump(mode="json", include=_FINDING_FIELDS) for it in reward.findings]
        told = reward.model_dump(mode="json", include={"reward", "verdict", "simulated"})
        return JSONResponse(told | {"findings": findings})


def _token_in(request: Request) -> bytes:
    """slime sets no header, but its client sends the password in a URL as basic authentication."""
    scheme, _, given = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
    with suppress(ValueError):
        if scheme.lower() == b"basic":
            return base64.b64decode(given).partition(b":")[2]
    return given.strip() if scheme.lower() == b"bearer" else b""


async def _read(request: Request) -> Rollout:
    too_large = _RefusalError(413, f"The body is over {LARGEST_BODY >> 20} MB.")
    if int(request.headers.get("content-length", 0)) > LARGEST_BODY:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                data += chunk
                if len(data) > LARGEST_BODY:
                    raise too_large
        body = _Body.model_validate_json(data)
    except TimeoutError:
        raise _RefusalError(408, f"The body did not arrive in {_BODY_SECONDS} s.") from None
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = first["loc"][0] if first["loc"] else "The body"
        advice = 'Send a JSON object with "prompt" and "response", each a text or a list of messages.'
        raise _RefusalError(400, f"{place}: {first['msg']}. {advice}") from None
    return Rollout(body.prompt, body.response, as_reference(body.reference, body.label), body.truncated)
