"""``report.html``: one file that needs nothing else. Each section is a template of its own."""

import math
import os
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from urllib.parse import quote

from markupsafe import Markup

from qedflow.core.frozen import sha256
from qedflow.core.problems.problem import Language
from qedflow.reports.data.cost import run_cost
from qedflow.reports.data.health import Figure, health, read_sample, searched
from qedflow.reports.data.results import Result, contribution_note, outcomes_in_words
from qedflow.reports.data.summary import summarise
from qedflow.reports.data.tokens import Totals
from qedflow.reports.data.view import ProblemView, RunView
from qedflow.reports.page.assets import bundle, inlined
from qedflow.reports.page.charts import Axis, breakdown, over_time
from qedflow.reports.page.drafts import ShownDraft, drafts_to_show
from qedflow.reports.page.environment import TEMPLATES, environment
from qedflow.reports.page.formulas import lean_source, packed_typesetter, source, statement
from qedflow.reports.page.history import History, Links, history
from qedflow.reports.page.limits import Absent, ConversionCache, PageLimits, RefreshBudget
from qedflow.reports.page.overview import has_work_left, reason_for, resume_command
from qedflow.reports.page.timeline import Timeline, timeline

REFRESH = PageLimits(work=60_000)
CLOSING = PageLimits(work=300_000)
"""A run's last report may take longer, but not so long that it delays the exit."""
WHOLE = PageLimits(work=math.inf)

_MEMORY = ConversionCache(32_000_000)


@dataclass(frozen=True)
class ProblemSection:
    """One problem's part of the page."""

    problem: ProblemView
    anchor: str
    result: Result
    reason: str
    stuck_on: str
    pages: int | None
    links: dict[str, str]
    totals: Totals
    statement: str | Absent
    timeline: Timeline | None
    drafts: list[ShownDraft]
    history: History
    health: list[Figure] | Absent

    @property
    def warnings(self) -> list[Figure]:
        return [] if isinstance(self.health, Absent) else [f for f in self.health if f.warning]


def render_report(
    view: RunView, now: float, *, running: bool, limits: PageLimits | None = None, beside: Path | None = None
) -> str:
    """``beside`` is the folder that the page will be in, if that is not the run's own."""
    budget = RefreshBudget(limits or (REFRESH if running else CLOSING), _MEMORY)
    sections = _sections(view, now, budget, beside or view.folder.root)
    pairs = view.attempts()
    attempts = [attempt for _, attempt in pairs]
    deadline = view.manifest.deadline
    ends = [section.timeline.axis.end for section in sections if section.timeline]
    ends += [p.state.status.at for p in view.problems.values() if p.state.status]
    ended = now if running else max([deadline.started_at, *ends, *(a.at for a in attempts[-1:])])
    axis = Axis(deadline.started_at, deadline.started_at, ended)
    style, style_hash = inlined(bundle("css", "report"))
    script, script_hash = inlined(bundle("js", "report"))
    typesetter, typesetter_hash = packed_typesetter()
    page = environment().get_template("report.html.j2")
    return page.render(
        view=view,
        now=now,
        running=running,
        interrupted=not running and has_work_left(view),
        resume=resume_command(view, now),
        deadline=deadline,
        axis=axis,
        sections=sections,
        answers=Counter(section.result.answer.value for section in sections),
        words=Counter(section.result.word for section in sections),
        outcomes=outcomes_in_words(section.result.outcome for section in sections),
        states=Counter(section.problem.phase.value for section in sections),
        helped=contribution_note(p.id for p in view.problems.values() if p.state.human_input),
        totals=Totals.of(attempts),
        cost=run_cost(view, now, running=running),
        unpriced=sum(a.usd is None and a.usage.output_tokens is not None for a in attempts),
        charts=over_time(attempts, axis),
        by_problem=breakdown((problem.id, attempt) for problem, attempt in pairs),
        by_role=breakdown((attempt.role, attempt) for attempt in attempts),
        most_steps=min(200, budget.limits.steps // max(1, len(sections))),
        deferred=budget.deferred,
        style=style,
        script=script,
        typesetter=typesetter,
        policy=f"default-src 'none'; style-src '{style_hash}'; script-src '{script_hash}' "
        f"'{typesetter_hash}'; "
        "img-src data:; base-uri 'none'; form-action 'none'",
    )


def _sections(view: RunView, now: float, budget: RefreshBudget, beside: Path) -> list[ProblemSection]:
    problems = list(view.problems.values())
    entries = {entry.id: entry for entry in view.folder.read_results().problems}
    statements = [_statement(problem, budget) for problem in problems]
    healths = _healths(problems, budget)
    drafts = drafts_to_show(problems, entries, budget)
    most_bars = min(600, budget.limits.bars // max(1, sum(bool(p.state.steps) for p in problems)))
    most = min(200, budget.limits.steps // max(1, len(problems)))
    sections = []
    for number, (problem, stated) in enumerate(zip(problems, statements, strict=True), 1):
        entry = entries.get(problem.id)
        summary = summarise(problem, view.settings, entry)
        answer = view.folder.answer(problem.stem, problem.language)
        files = {answer.suffix[1:]: answer, "pdf": view.folder.pdf(problem.stem)}
        links = Links(f"p{number}", listed={shown.draft.sha256 for shown in drafts[problem.stem]})
        past = history(view, problem, links, drafts=most, events=(most + 3) // 4, lemmas=(most + 3) // 4)
        past.pack_details(budget)
        section = ProblemSection(
            problem=problem,
            anchor=f"p{number}",
            result=summary.result,
            reason=reason_for(summary, entry),
            stuck_on=summary.closeness.stuck_on,
            pages=entry.pages if entry else None,
            links={kind: _link(path, beside) for kind, path in files.items() if path.exists()},
            totals=Totals.of(problem.attempts),
            statement=stated,
            timeline=timeline(problem, view.manifest.deadline.started_at, now, most_bars),
            drafts=drafts[problem.stem],
            history=past,
            health=healths.get(problem.stem, []),
        )
        sections.append(section)
    return sections


def _healths(problems: list[ProblemView], budget: RefreshBudget) -> dict[str, list[Figure] | Absent]:
    """By stem. One draft is no search."""
    # Work of its own, so that neither it nor the shipped proofs wait for the other.
    own = RefreshBudget(budget.limits, _MEMORY)
    healths: dict[str, list[Figure] | Absent] = {}
    for problem in problems:
        if len(drafts := searched(problem.state)) > 1:
            has_room = len(healths) < own.limits.health
            healths[problem.stem] = (
                health(problem.state, read_sample(problem, drafts, own)) if has_room else Absent.NO_ROOM
            )
    budget.deferred += own.deferred
    return healths


def _statement(problem: ProblemView, budget: RefreshBudget) -> str | Absent:
    if problem.state.opening is None:
        return Absent.UNREADABLE
    latex = problem.state.opening.problem.latex

    def make() -> tuple[str, float]:
        if problem.language is Language.LEAN:
            return lean_source(latex), len(latex) / 10
        html = Markup(
            '<div class="statement">{}</div><details id="s{}"><summary>Source</summary>{}</details>'
        )
        return html.format(statement(latex), sha256(latex)[:12], source(latex)), len(latex) / 10

    return budget.take("statements", sha256(latex), make)


def _link(path: Path, beside: Path) -> str:
    return "./" + quote(os.fsencode(os.path.relpath(path.resolve(), beside.resolve())))


@cache
def asset(name: str) -> tuple[Markup, str]:
    """Its text, and the hash by which the page's policy allows it and nothing else."""
    return inlined((TEMPLATES / name).read_text(encoding="utf-8"))
