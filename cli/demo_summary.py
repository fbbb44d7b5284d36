"""What the demo's small model wrote, in full, since it is short enough for a terminal."""

import shutil
import textwrap
from collections.abc import Iterator
from contextlib import closing

from qedflow.core.journal.database import Journal
from qedflow.core.journal.problem_state import in_full
from qedflow.core.output.folder import OutputFolder
from qedflow.core.wording import printable
from qedflow.reports.data.view import ProblemView, RunView
from qedflow.tools.latex.source import BEGIN_DOCUMENT, END_DOCUMENT


def summary(folder: OutputFolder) -> Iterator[str]:
    """A paragraph for each problem."""
    results = {entry.id: entry for entry in folder.read_results().problems}
    for problem in RunView(folder).problems.values():
        if problem.state.opening and (entry := results.get(problem.id)):
            rows = [
                ("Problem", problem.state.opening.problem.latex),
                *_best_draft(problem),
                ("Answer", f"{entry.answer.capitalize()}. {entry.reason}"),
            ]
            yield "\n".join(_row(label, printable(text)) for label, text in rows)


def _best_draft(problem: ProblemView) -> Iterator[tuple[str, str]]:
    if (draft := problem.state.best_draft) is None:
        return
    with closing(Journal.open(problem.journal)) as journal:
        tex = journal.text(draft.sha256)
        checks = in_full(journal, problem.state.checks.get(draft.sha256, ()))
    yield "Draft", END_DOCUMENT.split(BEGIN_DOCUMENT.split(tex)[-1])[0]
    yield "TeX", "It compiled." if draft.compiles else "It did not compile."
    for check in (check for check in checks if check.role == "review"):
        words = f' It wrote: "{check.assessment}"' if check.assessment else ""
        yield "Review", f"The same model {check.headline()}.{words}"


def _row(label: str, text: str) -> str:
    width = min(shutil.get_terminal_size().columns, 110)
    return textwrap.fill(text.strip(), width, initial_indent=f"{label:9}", subsequent_indent=" " * 9)
