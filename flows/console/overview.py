"""The list of runs, a run's overview and a problem's page."""

import time
from functools import partial

from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route

from qedflow.core.errors import QedflowError
from qedflow.flows.console.pages import folder_of, problem_of, render, render_for, run_of, runs_of, version_of
from qedflow.flows.console.runs import run_path
from qedflow.reports.data.instructions import in_words, took_effect_at
from qedflow.reports.data.results import outcomes_in_words
from qedflow.reports.data.status import run_status
from qedflow.reports.data.summary import RunSummary
from qedflow.reports.data.summary_files import summary_of
from qedflow.reports.data.tokens import sum_text
from qedflow.reports.page.formulas import lean_source, statement
from qedflow.reports.page.overview import overview_rows, resume_command
from qedflow.reports.page.timeline import timeline

_MOST_BARS = 600
_LIST_SECONDS = 10


def runs(request: Request) -> Response:
    folders = runs_of(request).folders()
    if len(folders) == 1 and "all" not in request.query_params:
        return RedirectResponse(run_path(next(iter(folders))) + "/")
    rows, unreadable = [], []
    for name, folder in folders.items():
        try:
            rows.append((name, run_path(name), run_status(runs_of(request).summary(folder), time.time())))
        except (QedflowError, OSError) as error:
            unreadable.append(str(error))
    rows.sort(key=lambda row: row[2].started_at, reverse=True)
    values = {"rows": rows, "unreadable": unreadable, "root": runs_of(request).root, "sum_text": sum_text}
    return render(request, "runs.html.j2", version=_list_version(request), **values)


def _list_version(request: Request) -> str:
    return f"{len(runs_of(request).folders())}-{int(time.time() // _LIST_SECONDS)}"


def overview(request: Request) -> Response:
    runs, folder = runs_of(request), folder_of(request)
    # No version is "stored", so an open page is made again once the journals have been read.
    version = version_of(run_of(request)) if runs.has_read(folder) else "stored"
    summary = runs.summary(folder)
    return render_for(request, summary, "overview.html.j2", version=version, **_standing(request, summary))


def problem(request: Request) -> Response:
    view, shown = run_of(request), problem_of(request)
    bars = timeline(shown, view.manifest.deadline.started_at, time.time(), _MOST_BARS)
    stated = ""
    if opening := shown.state.opening:
        stated = (lean_source if opening.problem.in_lean else statement)(opening.problem.latex)
    section = {"anchor": "p", "timeline": bars, "statement": stated}
    return render(request, "summary.html.j2", section=section, **_standing(request, summary_of(view)))


def _standing(request: Request, view: RunSummary) -> dict[str, object]:
    now = time.time()
    status = run_status(view, now)
    return {
        "status": status,
        "summaries": overview_rows(view, status),
        "outcomes": outcomes_in_words(problem.outcome for problem in status.problems),
        "spent": sum_text(status.spending.usd, len(status.spending.unpriced)),
        "resume": resume_command(view, now),
        "refusal": runs_of(request).refusals.get(view.folder),
        "in_words": in_words,
        "took_effect_at": partial(took_effect_at, view),
    }


ROUTES = [
    Route("/", runs),
    Route("/version", lambda request: PlainTextResponse(_list_version(request))),
    Route("/r/{run}/", overview),
    Route("/r/{run}/version", lambda request: PlainTextResponse(version_of(run_of(request)))),
    Route("/r/{run}/p/{stem}/", problem),
]
