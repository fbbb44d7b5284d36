"""The page on which a person asks for a formalisation, and reads and approves its statement."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from qedflow.flows.console.pages import problem_of, render
from qedflow.reports.data.formalising import lean_lines, standing, undecided_counterexample
from qedflow.reports.page.formulas import problem_macros


def lean(request: Request) -> Response:
    problem = problem_of(request)
    state = problem.state
    return render(
        request,
        "lean.html.j2",
        results=standing(state),
        lines=[*lean_lines(state), *undecided_counterexample(state)],
        macros=problem_macros(problem, state.accepted.sha256) if state.accepted else None,
    )


ROUTES = [Route("/r/{run}/p/{stem}/lean", lean)]
