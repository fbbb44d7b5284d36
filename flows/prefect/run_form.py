"""What stands between the UI's forms and the embedded server: a check of a new run, and patience."""

import asyncio
import base64
import hmac
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from qedflow.core.config.loading import preset_names
from qedflow.core.durations import parse_duration
from qedflow.core.errors import QedflowError
from qedflow.flows.prefect.api import BUSY_WAITS

_FORMS = re.compile(
    r"/api/(deployments/[^/]+/(create_flow_run|schedules)|flow_runs/[-0-9a-f]{36}(/set_state|/resume)?)"
)
_LATER_HEADER = "x-qedflow-later"
# The form sends the same request for Now as for Later with no date, so the page has to tell them apart.
_TELL_OF_LATER = f"""<script>{{
const send = window.fetch;
window.fetch = (request, ...rest) => {{
  if (request.url?.endsWith("/create_flow_run") && document.querySelector("[for=start-date-time-picker]"))
    request.headers.set("{_LATER_HEADER}", "1");
  return send(request, ...rest);
}};
}}</script>""".encode()
_NO_DATE = "Nothing was scheduled. Under Start, choose a date for Later, or choose Now"


def refusal(parameters: Mapping[str, object]) -> str | None:
    """Why a run with these fields would fail as it starts."""
    checks: dict[str, Callable[[str], object]] = {
        "input": _require_input,
        "config": _require_path,
        "deadline": parse_duration,
        "strategy": _require_strategy,
        "preset": _require_preset,
    }
    for name, check in checks.items():
        text = parameters.get(name)
        if isinstance(text, str) and (text.strip() or name == "input"):
            try:
                check(text.strip())
            except (QedflowError, ValueError, OSError) as error:
                return f"Nothing was scheduled. In the field {name}: {str(error).rstrip('.')}"
    return None


def _require_input(text: str) -> None:
    if not text:
        raise ValueError("Give the problems' path.")
    if not text.startswith("s3://"):
        _require_path(text)


def _require_path(text: str) -> None:
    if not Path(text).exists():
        raise ValueError(f"{Path(text).absolute()} does not exist on the machine where qedflow runs.")


def _require_strategy(name: str) -> None:
    from qedflow.flows.strategies.registry import find_strategy  # Slow to load, and seldom needed here.

    find_strategy(name)


def _require_preset(name: str) -> None:
    if name not in preset_names():
        raise ValueError(f"No preset is named {name!r}. The presets are: {', '.join(preset_names())}.")


def _refusal_of(body: bytes, later: bool) -> str | None:
    """The body is one run, or a list of schedules. Prefect itself refuses any other shape."""
    try:
        sent = json.loads(body)
    except ValueError:
        return None
    match sent:
        case {"state": {"state_details": {"scheduled_time": str()}}}:
            pass
        case _ if later:
            return _NO_DATE
    for item in sent if isinstance(sent, list) else [sent]:
        # A run with a key is a command's own, which has read its input already.
        from_form = isinstance(item, dict) and not item.get("idempotency_key")
        if from_form and isinstance(item.get("parameters"), dict) and (why := refusal(item["parameters"])):
            return why
    return None


def _wants_page(scope: Scope) -> bool:
    return scope["path"].startswith("/v2") and "text/html" in Headers(scope=scope).get("accept", "")


class CheckedForms:
    def __init__(self, app: ASGIApp, password: str) -> None:
        self._app = app
        self._login = b"Basic " + base64.b64encode(password.encode()) if password else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["method"] == "GET" and _wants_page(scope):
            return await self._serve_page(scope, receive, send)
        is_form = (
            scope["type"] == "http"
            and scope["method"] in ("POST", "DELETE")
            and _FORMS.fullmatch(scope["path"])
        )
        # A stranger must not learn which paths exist, so Prefect turns them away first.
        if not is_form or not self._logged_in(scope):
            return await self._app(scope, receive, send)
        try:
            body = await Request(scope, receive).body()
        except ClientDisconnect:
            return None
        later = _LATER_HEADER in Headers(scope=scope)
        if "/deployments/" in scope["path"] and (why := await asyncio.to_thread(_refusal_of, body, later)):
            return await JSONResponse({"detail": why}, 422)(scope, receive, send)
        # Prefect answers 503 when another writer has its database, and its UI does not ask again.
        for wait in (*BUSY_WAITS, None):
            reply = await self._ask(scope, body, receive)
            if wait is None or not reply or reply[0]["status"] != 503:
                break
            await asyncio.sleep(wait)
        for message in reply:
            await send(message)
        return None

    async def _serve_page(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Any page of the UI can lead to the form without another being loaded."""
        asked = MutableHeaders(scope=scope)
        for name in ("accept-encoding", "if-none-match", "if-modified-since", "range"):
            del asked[name]
        start, *parts = await self._ask(scope, None, receive)
        headers, page = MutableHeaders(scope=start), b"".join(part.get("body", b"") for part in parts)
        if headers.get("content-type", "").startswith("text/html"):
            page = page.replace(b"<head>", b"<head>" + _TELL_OF_LATER, 1)
            headers["content-length"] = str(len(page))
        await send(start)
        await send({"type": "http.response.body", "body": page})

    def _logged_in(self, scope: Scope) -> bool:
        given = dict(scope["headers"]).get(b"authorization", b"")
        return self._login is None or hmac.compare_digest(given, self._login)

    async def _ask(self, scope: Scope, body: bytes | None, receive: Receive) -> list[Message]:
        """``body`` is None if it has not been read."""
        unread: list[Message] = [] if body is None else [{"type": "http.request", "body": body}]
        reply: list[Message] = []

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        async def keep(message: Message) -> None:
            reply.append(message)

        try:
            await self._app(dict(scope), replay, keep)
        except Exception:
            if not reply or reply[0]["status"] != 503:  # Starlette raises again what it has answered.
                raise
        return reply
