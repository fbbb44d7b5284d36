"""Showing a run in a terminal: a live table on a TTY, plain lines anywhere else."""

import logging
import os
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table
from rich.text import Text

from qedflow.core.durations import format_duration
from qedflow.core.wording import printable

# Every command imports this module, so what is slow to load is imported where it is used.
if TYPE_CHECKING:
    from qedflow.core.output.folder import OutputFolder
    from qedflow.reports.data.triage import OpenQuestion
    from qedflow.reports.data.view import RunView

SIMULATED = "SIMULATED run: it says nothing about mathematical ability."
WIDE = 110
"""Columns. A narrower table has no room for tokens."""
_STYLES = {
    "running": "cyan",
    "failed": "red",
    "pending": "dim",
    "proved": "green",
    "refuted": "green",
    "conditional": "yellow",
    "paused": "yellow",
}
_VERDICTS = {
    "no_errors": ("no errors", "green"),
    "minor_gaps": ("minor gaps", "green"),
    "could_not_tell": ("undecided", ""),
    "has_errors": ("errors", "yellow"),
    "fundamentally_wrong": ("wrong", "red"),
}


def cell(text: object, style: str = "") -> Text:
    return text if isinstance(text, Text) else Text(printable(text), style=style)


def state_cell(state: str) -> Text:
    """A problem's state or its answer, in its colour."""
    return cell(state, _STYLES.get(state.partition(" ")[0], ""))


def verdict_cell(verdict: str | None) -> Text:
    return cell(*_VERDICTS[verdict]) if verdict else cell("none", "dim")


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Rich would exit. A run must outlive whatever was reading its output."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def make_console(*, stderr: bool = False) -> Console:
    console = _Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = max(console.width, 160)
    return console


def say(console: Console, text: object, style: str = "") -> None:
    with suppress(OSError):  # A closed terminal or a full disk must not end the run.
        console.print(cell(text, style), soft_wrap=True)


def warn(*texts: object, style: str = "yellow") -> None:
    """A line for each, on standard error."""
    for text in texts:
        say(make_console(stderr=True), text, style)


def plain_table(*titles: str, right: Collection[str] = ()) -> Table:
    """No cell is cut short. The columns in ``right`` hold numbers."""
    table = Table(box=None, pad_edge=False)
    for title in titles:
        table.add_column(title, justify="right" if title in right else "left", overflow="fold")
    return table


def print_table(
    console: Console, titles: Sequence[str], rows: Iterable[Iterable[object]], right: Collection[str] = ()
) -> None:
    table = plain_table(*titles, right=right)
    for row in rows:
        table.add_row(*map(cell, row))
    with suppress(OSError):
        console.print(table)


def print_conditions(console: Console, problems: Iterable[tuple[str, Sequence[str]]]) -> None:
    """Under a table, whose cells have no room for them."""
    for name, conditions in problems:
        for condition in conditions:
            say(console, f"Condition on {name}: {condition}", "yellow")


def print_questions(console: Console, name: str, questions: "Iterable[OpenQuestion]") -> None:
    for question in questions:
        say(console, f"Question {question.key} on {name}: {question.text}", "bold yellow")
        if question.reading:
            say(console, f"  Meanwhile it is read so: {question.reading}")
        if question.command:
            say(console, f"  {question.command}", "cyan")


def live_table(view: "RunView", most_rows: int, *, wide: bool = True) -> Table:
    from qedflow.reports.data.results import current_result
    from qedflow.reports.data.triage import triage
    from qedflow.reports.text.steps import activity_in_words

    left = format_duration(view.manifest.deadline.ends_at - time.time())
    down = [cell(outage, "red") for outage in view.outages if not outage.over]
    caption = Text("\n").join([*down, cell(f"{left} to the deadline", "table.caption")])
    table = Table(box=None, caption=caption, caption_justify="left", expand=True)
    table.add_column("Problem", no_wrap=True, max_width=30)
    table.add_column("State")
    table.add_column("Best", no_wrap=True)
    for title in ("Drafts", "Gate", *(("Reviews", "Output tokens") * wide)):
        table.add_column(title, justify="right")
    table.add_column("Now", no_wrap=True, ratio=1)
    problems = list(view.problems.values())
    if len(problems) > most_rows:
        problems = sorted(problems, key=lambda problem: not problem.live)[:most_rows]
    for problem in problems:
        result = current_result(problem.state, view.settings.run)
        close = triage(view, problem)
        state = state_cell("paused" if close.obstacle == "paused" else problem.phase)
        best = verdict_cell(close.best_verdict) if result.outcome == "none" else state_cell(result.label)
        now = activity_in_words(problem.activity)
        if not problem.live or close.obstacle == "paused":
            now = result.conditions[0] if result.conditions else close.stuck_on or now
        more = (close.reviews, f"{problem.state.spend.output_tokens:,.0f}") * wide
        table.add_row(*map(cell, (problem.stem, state, best, close.drafts, close.gate_tries, *more, now)))
    return table


def print_results(console: Console, view: "RunView", place: str | None = None) -> None:
    from qedflow.reports.data.results import contribution_note, listed_result
    from qedflow.reports.data.spending import spending
    from qedflow.reports.data.status import is_running
    from qedflow.reports.data.tokens import Totals
    from qedflow.reports.text.steps import activity_in_words

    results = {entry.id: entry for entry in view.folder.read_results().problems}
    numbers, rows = ("Pages", "Drafts", "Reviews"), []
    for p in view.problems.values():
        if (entry := results.get(p.id)) is not None:
            counts = (entry.pages or "", len(p.state.drafts), p.reviews)
            why = activity_in_words(p.activity) if p.live else entry.reason
            states = map(state_cell, (p.phase, listed_result(entry, p.state).label))
            rows.append((p.id, *states, *counts, why))
    print_table(console, ("Problem", "State", "Answer", *numbers, "Reason"), rows, right=numbers)
    print_conditions(console, ((entry.id, entry.conditions) for entry in results.values()))
    totals = Totals.of(attempt for _, attempt in view.attempts())
    spent = spending(view, time.time(), running=is_running(view))
    if totals.attempts:
        say(console, totals if spent.gpu_hours is None else f"{totals.counts} {spent}")
    if helped := contribution_note(p.id for p in view.problems.values() if p.state.human_input):
        say(console, helped)
    for note in (*view.manifest.notes, *([SIMULATED] if view.simulated else [])):
        say(console, note, "yellow")
    say(console, f"Answers and report.html are in {place or view.folder.root}")


class TerminalWatcher(logging.Handler):
    """It also prints the supervisor's warnings, above the live table."""

    def __init__(self, console: Console) -> None:
        from rich.live import Live

        super().__init__(logging.WARNING)
        self._console = console
        self._live = (
            Live(console=console, auto_refresh=False, transient=True) if console.is_terminal else None
        )
        self._said: dict[str, tuple[int, int]] = {}
        self._down: dict[str, str] = {}
        """The address of each endpoint whose outage has been told."""
        self._began = time.time()
        self._asked: set[tuple[str, str, str]] = set()

    @contextmanager
    def showing(self) -> Iterator[None]:
        logging.getLogger("qedflow").addHandler(self)
        try:
            yield
        finally:
            logging.getLogger("qedflow").removeHandler(self)
            if self._live is not None:
                with suppress(OSError):
                    self._live.stop()

    def emit(self, record: logging.LogRecord) -> None:
        from qedflow.core.journal.outages import OUTAGE_LOG

        if self._said and record.name == OUTAGE_LOG:
            return  # A run's outages are told from its journals, once for all of its processes.
        cause = f" {record.exc_info[1]!r}" if record.exc_info else ""
        say(self._console, record.getMessage() + cause, "yellow")

    def ui_starting(self) -> None:
        say(self._console, "Starting Prefect, whose UI can take a minute to open.")

    def ui_ready(self, folder: "OutputFolder", url: str) -> None:
        from qedflow.core.output.login import ui_lines

        # Not the console's own opinion, which FORCE_COLOR changes.
        for line in ui_lines(folder, url, private=self._console.file.isatty()):
            say(self._console, line)

    def update(self, view: "RunView") -> None:
        from qedflow.reports.text.steps import step_line

        if not self._said and view.simulated:
            say(self._console, SIMULATED, "yellow")
        for problem in view.problems.values():
            steps, statuses = problem.state.steps, problem.state.statuses
            seen_steps, seen_statuses = self._said.get(problem.stem, (len(steps), len(statuses)))
            self._said[problem.stem] = (len(steps), len(statuses))
            news = [(s.at, step_line(s), False) for s in steps[seen_steps:]]
            news += [(s.at, f"{s.phase}. {s.reason}", s.phase == "failed") for s in statuses[seen_statuses:]]
            for at, text, failed in sorted(news):
                if failed or self._live is None:
                    line = f"{time.strftime('%H:%M:%S', time.localtime(at))} {problem.stem} {text}"
                    say(self._console, line.strip(), "red" if failed else "")
        self._tell_outages(view)
        self._tell_questions(view)
        if self._live is not None:
            with suppress(OSError):
                self._live.start()
                rows, wide = max(5, self._console.height - 4), self._console.width >= WIDE
                self._live.update(live_table(view, rows, wide=wide), refresh=True)

    def _tell_questions(self, view: "RunView") -> None:
        from qedflow.reports.data.triage import open_questions

        for problem in view.problems.values():
            for question in open_questions(view, problem):
                if (asked := (problem.id, question.key, question.text)) not in self._asked:
                    self._asked.add(asked)
                    print_questions(self._console, problem.id, [question])

    def _tell_outages(self, view: "RunView") -> None:
        for outage in view.outages:
            told = self._down.get(outage.endpoint)
            if outage.over and told is not None:
                del self._down[outage.endpoint]
                say(self._console, outage.notice, "green")
            elif not outage.over and outage.at > self._began and told != outage.address:
                self._down[outage.endpoint] = outage.address
                say(self._console, outage.notice, "red")
