"""What a reader asks first: what needs them, and for each problem its outcome and how far to trust it."""

import re
from dataclasses import dataclass
from functools import lru_cache

from qedflow.core.gate.outcomes import ProblemOutcome
from qedflow.core.journal.records import Phase
from qedflow.core.output.results import Answer, Entry
from qedflow.core.problems.problem import Language
from qedflow.core.wording import listed, plural
from qedflow.reports.data.results import Result
from qedflow.reports.data.status import ProblemStatus, RunStatus
from qedflow.reports.data.summary import AnyRun, ProblemSummary, RunSummary
from qedflow.reports.data.view import RunView
from qedflow.reports.page.macros import body_of, take_setup

_LONGEST_TITLE = 130
_TITLE = re.compile(
    r"(?:\\title\s*\{|\\begin\{(?:problem|question|theorem|lemma|conjecture)\*?\}\[)"
    r"((?:\$[^$]*\$|\\\(.*?\\\)|[^{}\[\]]|\{[^{}]*\})++)[}\]]|\A\s*#+ +(.+)"
)
_NOT_WORDS = re.compile(
    r"\\(?:begin|end)\{(?i:prob|ques|th|lem|conj|document|center)[a-z]*\*?\}"
    r"|\\(?:label|author|date)(?:\[[^\]]*\])?\{[^{}]*\}|\\(?:maketitle|noindent)\b"
)
_STYLED = re.compile(r"\\(?:emph|textbf|textit|(?:sub)*section\*?|paragraph)\{([^{}]*)\}")
_LEAD = re.compile(r"\A\s*(?:\{\\bf +)?problem(?: statement\b[:.]?|[:.])\}?", re.IGNORECASE)
_DISPLAY = re.compile(r"\\begin\{(?:equation|align|gather|multline|eqnarray|itemize|enumerate)")
_WORD = re.compile(r"(?:\$\$.*?\$\$|\$(?:\\.|[^$\\])*\$|\\\(.*?\\\)|\\\[.*?\\\]|\S)+")


@dataclass(frozen=True)
class OverviewRow:
    problem: ProblemSummary
    status: ProblemStatus
    title: str
    result: Result
    reason: str
    trust: str
    unchecked: tuple[str, ...]
    shipped: str | None
    """The hash of the answer, unless that is a blank."""


def overview_rows(view: RunSummary, status: RunStatus) -> list[OverviewRow]:
    rows = []
    for problem, standing in zip(view.problems.values(), status.problems, strict=True):
        entry, opening = view.entries.get(problem.id), problem.opening
        row = OverviewRow(
            problem=problem,
            status=standing,
            title=(title_of(opening.problem.latex) if opening and not opening.problem.in_lean else "")
            or problem.id,
            result=problem.result,
            reason=reason_for(problem, entry),
            trust=trust_in(entry),
            unchecked=entry.unchecked if entry else (),
            shipped=problem.shipped,
        )
        rows.append(row)
    return rows


@lru_cache(maxsize=1024)
def title_of(latex: str) -> str:
    """The statement's title, or else its first words. It is never cut inside a formula."""
    text = take_setup(latex[:50_000])[1]
    named = _TITLE.search(text)
    # A later lemma's name is not the problem's.
    if named and named[0].startswith("\\begin") and _words(named.string[: named.start()]):
        named = None
    words, title = _words((named[1] or named[2]) if named else body_of(text)), ""
    for word in words:
        if len(title) + len(word) > _LONGEST_TITLE or _DISPLAY.search(word):
            return f"{title}…" if title else ""
        title += f"{word} "
    return title.strip()


def _words(latex: str) -> list[str]:
    text = _STYLED.sub(r"\1", _NOT_WORDS.sub(" ", latex[:20_000]))
    return _WORD.findall(" ".join(_LEAD.sub("", text).split())[:2000])


def trust_in(entry: Entry | None) -> str:
    """Empty for a blank, which claims nothing."""
    if entry is None or entry.answer is Answer.BLANK:
        return ""
    if entry.answer is Answer.DRAFT:
        return "Do not rely on it: this draft has not passed the checks."
    if entry.language is Language.LEAN:
        return "Lean's kernel checked it. It proves exactly what the Lean statement says."
    if entry.simulated:
        return "Do not rely on it: the proof and its checks were simulated."
    says = [f"Checked by {listed(entry.checked_by) or 'models'}, which can miss a flaw."]
    if entry.own_family_only:
        says = ["Read it with care: only the family of models that wrote it has checked it."]
    if entry.outcome is ProblemOutcome.CONDITIONAL:
        says.append(f"It holds only under {plural(len(entry.conditions), 'condition')}.")
    elif entry.answer is Answer.PARTIAL:
        says.append("It settles only a part of the problem.")
    if entry.unchecked or entry.unchecked_citations:
        says.append("Some of it could not be checked.")
    return " ".join(says)


def reason_for(problem: ProblemSummary, entry: Entry | None) -> str:
    """``results.json`` is behind the journal while a problem works, and stays so after a kill."""
    if problem.damage is not None:
        return problem.damage
    if entry is None:
        return "results.json does not list this problem. Run again on this folder to export it."
    if entry.answer is Answer.BLANK and Phase.RUNNING in (
        entry.state,
        problem.status and problem.status.phase,
    ):
        if problem.phase is Phase.PENDING:
            return "Its process ended in mid-work. Run again on this folder to resume it."
        if entry.state is Phase.PENDING:
            return problem.explanation
    return entry.reason or problem.explanation


def has_work_left(view: RunView) -> bool:
    """A problem whose turn never came before the deadline has none, which only ``results.json`` records."""
    closed = {it.id for it in view.folder.read_results().problems if it.state is Phase.FINISHED}
    waiting = (problem for problem in view.problems.values() if problem.phase is Phase.PENDING)
    return any(problem.state.status is not None or problem.id not in closed for problem in waiting)


def resume_command(view: AnyRun, now: float) -> str:
    place = view.manifest.address or str(view.folder.root.absolute())
    return view.manifest.resume_command(place, extend=now >= view.manifest.deadline.work_ends_at)
