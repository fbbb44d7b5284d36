"""A draft's page in the console, with its pictures, PDF and source."""

import asyncio
import threading
import time
from contextlib import closing

from markupsafe import Markup
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.routing import Route

from qedflow.core.journal.database import Journal
from qedflow.flows.console.pages import problem_of, render, run_of
from qedflow.flows.run.drawing import draw_draft, why_no_pages
from qedflow.reports.page.drafts import checks_html, shown_draft
from qedflow.reports.page.drawings import PDF, NotDrawnError, drawing_of, read_pages
from qedflow.reports.page.family import versions
from qedflow.reports.page.formulas import problem_macros
from qedflow.reports.page.paper import lay_out

_RETRY_SECONDS = 120
_ONE_TEX = threading.Lock()
"""However many tabs are open, the console takes one core from the run at most."""
_failures: dict[str, tuple[float, str]] = {}


def _name(request: Request) -> str:
    name: str = request.path_params["sha"]
    if name not in problem_of(request).state.drafts:
        raise HTTPException(404, f"This problem has no draft {name!r}.")
    return name


def _tex(request: Request) -> str:
    with closing(Journal.open(problem_of(request).journal)) as journal:
        return journal.text(_name(request))


def _failure(name: str) -> str:
    until, cause = _failures.get(name, (0, ""))
    return cause if time.monotonic() < until else ""


def _draw(request: Request) -> str:
    """Why it has no pages, if it has none."""
    if drawing_of(name := _name(request)):
        return ""
    if cause := why_no_pages(problem_of(request).state.drafts[name]):
        return cause
    with _ONE_TEX:
        if cause := _failure(name):
            return cause
        try:
            asyncio.run(draw_draft(run_of(request), problem_of(request), name))
        except NotDrawnError as error:
            _failures[name] = time.monotonic() + _RETRY_SECONDS, str(error)
            return str(error)
    return ""


def draft(request: Request) -> Response:
    """TeX takes seconds, so a draft without pages shows as its source, which asks again with ``?typeset``."""
    problem, name = problem_of(request), _name(request)
    shown = problem.state.drafts[name]
    waits = "typeset" in request.query_params or not shown.compiles or shown.in_lean
    not_drawn = _draw(request) if waits else _failure(name)
    item, drawing = shown_draft(problem, name), drawing_of(name)
    pages = read_pages(drawing) if drawing else []
    return render(
        request,
        "draft.html.j2",
        item=item,
        in_family=versions(problem.state)[name],
        checks=Markup(checks_html(item, with_formulas=True)),
        paper=lay_out(_tex(request), list(item.ledger.values()), pages),
        pictures=[f"{name}/page/{number}.png" for number in range(1, len(pages) + 1)],
        prefix="draft",
        macros=problem_macros(problem, name),
        not_drawn="" if pages else not_drawn,
        typesetting=not (pages or not_drawn or waits),
    )


def _drawn_file(request: Request, file: str) -> Response:
    cause, drawing = _draw(request), drawing_of(_name(request))
    if drawing is None or not (drawing / file).is_file():
        raise HTTPException(404, f"This draft has no such page{cause and ', since '}{cause}.")
    download = f"{problem_of(request).stem}-{drawing.name[:12]}.pdf" if file == PDF else None
    return FileResponse(drawing / file, filename=download, headers={"cache-control": "private, max-age=3600"})


def picture(request: Request) -> Response:
    return _drawn_file(request, f"{request.path_params['number']}.png")


def pdf(request: Request) -> Response:
    return _drawn_file(request, PDF)


def source(request: Request) -> Response:
    return PlainTextResponse(_tex(request).encode(errors="replace"))


_DRAFT = "/r/{run}/p/{stem}/draft/{sha}"
ROUTES = [
    Route(_DRAFT, draft),
    Route(_DRAFT + "/page/{number:int}.png", picture),
    Route(_DRAFT + "/pdf", pdf),
    Route(_DRAFT + "/tex", source),
]
