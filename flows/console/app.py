"""The console as an ASGI application: its routes, and what guards them."""

import threading
from contextlib import ExitStack
from pathlib import Path

from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from qedflow.core.errors import QedflowError
from qedflow.flows.console import actions, calls, formalising, history, overview, paper, starting
from qedflow.flows.console.access import LoginRequired
from qedflow.flows.console.runs import Runs
from qedflow.reports.page.assets import bundle
from qedflow.reports.page.environment import environment
from qedflow.reports.page.formulas import typesetter
from qedflow.serving.same_site import SameSiteOnly

PARTS = [
    paper,
    calls,
    overview,
    history,
    formalising,
    actions,
    starting,
]
"""Each has its ``ROUTES``."""

_HEADERS = {
    "content-security-policy": "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; "
    "img-src 'self' data:; font-src 'self' data:; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}


def make_app(root: Path, secret: str, config: Path | None = None, *, read_ahead: bool = False) -> ASGIApp:
    """``root`` is a run's folder, or a folder of runs. ``config`` is the settings' file for new runs."""
    routes = [route for part in PARTS for route in part.ROUTES]
    routes += [Route("/assets/console.css", _styles), Route("/assets/console.js", _scripts)]
    routes += [Route("/assets/typesetter.js", _typesetter)]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _error, QedflowError: _error})
    app.state.runs, app.state.config = Runs(root), config
    if read_ahead:
        threading.Thread(target=app.state.runs.read_ahead, daemon=True).start()
    guarded = SameSiteOnly(LoginRequired(app, secret))

    async def console(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        with ExitStack() as held:
            await guarded({**scope, "state": {"held": held}}, receive, send_with_headers)

    return console


def _styles(_: Request) -> Response:
    return Response(bundle("css", "console"), media_type="text/css")


def _scripts(_: Request) -> Response:
    return Response(bundle("js", "console"), media_type="text/javascript")


def _typesetter(_: Request) -> Response:
    return FileResponse(
        typesetter(), media_type="text/javascript", headers={"cache-control": "max-age=86400"}
    )


def _error(request: Request, error: Exception) -> Response:
    status, text = (
        (error.status_code, error.detail) if isinstance(error, HTTPException) else (400, str(error))
    )
    if request.method != "GET":
        return PlainTextResponse(text.encode(errors="replace"), status)
    frame = {"view": None, "problem": None, "base": "", "version": "", "path": "", "running": False}
    page = environment().get_template("error.html.j2").render(frame, message=text)
    return HTMLResponse(page.encode(errors="replace"), status)
