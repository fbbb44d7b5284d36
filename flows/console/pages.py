"""What each page of the console starts from: its run, its problem and the frame.

Write a page as a plain ``def``. Starlette runs it in a thread, so a slow page holds up no other.
"""

import time
from contextlib import ExitStack, suppress

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from qedflow.core.output.folder import OutputFolder
from qedflow.flows.console.runs import Runs, run_path
from qedflow.reports.data.status import is_running
from qedflow.reports.data.summary import AnyRun
from qedflow.reports.data.view import ProblemView, RunView
from qedflow.reports.page.environment import environment

_CLOCK_SECONDS = 30
"""How often a live run's page is made again for its clocks alone."""


def runs_of(request: Request) -> Runs:
    runs: Runs = request.app.state.runs
    return runs


def folder_of(request: Request) -> OutputFolder:
    runs, name = runs_of(request), request.path_params["run"]
    if (folder := runs.folders().get(name)) is None:
        raise HTTPException(404, f"There is no run {name!r} in {runs.root}.")
    return folder


def run_of(request: Request) -> RunView:
    """The run that the address names as ``{run}``. It does not change until the response is sent."""
    if not hasattr(request.state, "view"):
        held: ExitStack = request.state.held
        request.state.view = held.enter_context(runs_of(request).reading(folder_of(request)))
    view: RunView = request.state.view
    return view


def problem_of(request: Request) -> ProblemView:
    """The problem that the address names as ``{stem}``."""
    stem = request.path_params["stem"]
    if (problem := run_of(request).problems.get(stem)) is None:
        raise HTTPException(404, f"This run has no problem {stem!r}.")
    return problem


def version_of(view: RunView) -> str:
    """It differs whenever a page of the run would."""
    exported = 0
    with suppress(OSError):
        exported = view.folder.results.stat().st_mtime_ns
    return f"{view.version}-{exported}-{int(time.time() // _CLOCK_SECONDS) if is_running(view) else 0}"


def render(request: Request, template: str, **values: object) -> Response:
    """Templates also get ``view``, ``base``, ``run_name``, ``problem``, ``running``, ``now`` and ``path``."""
    view = run_of(request) if "run" in request.path_params else None
    return render_for(request, view, template, **{"version": version_of(view) if view else ""} | values)


def render_for(request: Request, view: AnyRun | None, template: str, /, **values: object) -> Response:
    """For a page that gives its own ``version``, and so need not wait for the journals."""
    name = request.path_params.get("run")
    frame = {
        "view": view,
        "run_name": name,
        "base": "" if name is None else run_path(name),
        "problem": view.problems.get(request.path_params.get("stem", "")) if view else None,
        "running": view is not None and is_running(view),
        "now": time.time(),
        "path": request.scope["path"],
    }
    page = environment().get_template(template).render(frame | values)
    return HTMLResponse(page.encode(errors="replace"))
