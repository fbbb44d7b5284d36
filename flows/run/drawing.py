"""Typesetting drafts again and drawing their pages, for the console and the report to show."""

import asyncio
from contextlib import closing, suppress

from qedflow.core.errors import QedflowError
from qedflow.core.frozen import sha256
from qedflow.core.journal.database import Journal
from qedflow.core.journal.records import Phase
from qedflow.core.search.drafts import Draft
from qedflow.reports.data.view import ProblemView, RunView
from qedflow.reports.page.drafts import leading_draft
from qedflow.reports.page.drawings import NotDrawnError, draw, drawing_of
from qedflow.tools.latex.compiler import PdfLatex

_DRAWING_SECONDS = 60
_MOST_PROBLEMS = 20
"""The report has room for the pages of fewer."""


def why_no_pages(draft: Draft) -> str:
    """Empty if TeX can set it."""
    return "it is a Lean file" if draft.in_lean else "" if draft.compiles else "it does not compile"


async def draw_draft(view: RunView, problem: ProblemView, name: str) -> None:
    """Raises NotDrawnError, with the cause."""
    if drawing_of(name):
        return
    if cause := why_no_pages(problem.state.drafts[name]):
        raise NotDrawnError(cause)
    try:
        pdf = _shipped_pdf(view, problem, name) or await _compiled(view, problem, name)
        async with asyncio.timeout(_DRAWING_SECONDS):
            await draw(name, pdf)
    except TimeoutError:
        raise NotDrawnError(f"drawing its pages took over {_DRAWING_SECONDS} s") from None
    except (QedflowError, OSError) as error:
        raise NotDrawnError(f"it could not be typeset here: {str(error).rstrip('.')}") from error


def _shipped_pdf(view: RunView, problem: ProblemView, name: str) -> bytes | None:
    """It needs no TeX. A live problem may be between writing its two files."""
    with suppress(OSError, UnicodeError):
        if not problem.live and sha256(view.folder.tex(problem.stem).read_text("utf-8")) == name:
            return view.folder.pdf(problem.stem).read_bytes()
    return None


async def _compiled(view: RunView, problem: ProblemView, name: str) -> bytes:
    with closing(Journal.open(problem.journal)) as journal:
        tex = journal.text(name)
    typeset = await PdfLatex(view.settings.latex).render(tex)
    if not typeset.pdf:
        raise NotDrawnError(f"it does not compile here: {typeset.findings[0].message.rstrip('.')}")
    return typeset.pdf


class ReportPages:
    """Draws each problem's answer or best draft, one at a time, and tries each only once."""

    def __init__(self, view: RunView) -> None:
        self._view = view
        self._tried: set[str] = set()

    async def draw(self, *, finished_only: bool = False) -> None:
        view = self._view
        try:
            entries = {entry.id: entry for entry in view.folder.read_results().problems}
        except (QedflowError, OSError):
            return  # Pages are never worth a run, and the report names the fault.
        for problem in list(view.problems.values())[:_MOST_PROBLEMS]:
            if finished_only and problem.phase is not Phase.FINISHED:
                continue
            draft = leading_draft(problem, entries.get(problem.id))
            if draft and draft.sha256 not in self._tried:
                with suppress(NotDrawnError):  # The report shows its source.
                    await draw_draft(view, problem, draft.sha256)
                self._tried.add(draft.sha256)
