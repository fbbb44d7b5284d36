"""``qedflow status``: a live or finished run, or the runs of a served folder."""

import json as jsonlib
import textwrap
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import typer
from rich.console import Console
from rich.text import Text

from qedflow.cli.options import Folder, Json
from qedflow.cli.terminal import (
    SIMULATED,
    WIDE,
    make_console,
    print_conditions,
    print_questions,
    print_table,
    say,
    state_cell,
    verdict_cell,
)
from qedflow.core.durations import format_duration
from qedflow.core.errors import InputError
from qedflow.core.imports import uncollected
from qedflow.core.wording import listed, printable

if TYPE_CHECKING:
    from qedflow.reports.data.status import ProblemStatus, RunStatus

_SCREENFUL = 20
_MOST_NAMED = 5


def status(directory: Folder, json: Json = False) -> None:
    """Show how far a run has got, or list the runs in a folder."""
    from qedflow.core.output.folder import OutputFolder
    from qedflow.core.output.login import find_console, find_login
    from qedflow.reports.data.status import run_status, runs_within
    from qedflow.reports.data.summary_files import read_summary

    folder = OutputFolder(directory)
    # A scheduled run's UI is that of the folder around it.
    login = find_login(folder) or find_login(OutputFolder(directory.resolve().parent))
    own_console = find_console(folder)
    if not json and (shown := own_console or find_console(OutputFolder(directory.resolve().parent))):
        typer.echo(f"Console: {shown.link}")
    if not folder.manifest.exists() and (
        (folders := runs_within(directory)) or find_login(folder) or own_console
    ):
        runs, unreadable = [], {}
        for inner in folders:
            try:
                with uncollected():
                    runs.append(run_status(read_summary(inner), time.time()))
            except InputError as error:
                unreadable[str(inner.root)] = str(error)
        if json:
            listing = {"runs": [run.model_dump(mode="json") for run in runs], "unreadable": unreadable}
            typer.echo(jsonlib.dumps(listing, indent=1))
        else:
            _print_runs(runs, list(unreadable.values()))
            if login:
                typer.echo(f"Prefect UI: {login.link}")
        return
    if not folder.manifest.exists() and directory.is_dir() and folder.run_lock().holder() is not None:
        raise InputError(f"A process holds {directory}, but no run has begun there. Try again in a moment.")
    with uncollected():
        run = run_status(read_summary(folder), time.time())
    if json:
        typer.echo(jsonlib.dumps(run.model_dump(mode="json"), indent=1))
    else:
        _print_run(run, login.link if login and run.ui in (None, login.url) else run.ui)


def _headline(run: "RunStatus") -> str:
    clock = f"The deadline passed at {run.deadline}."
    if run.seconds_left:
        clock = f"{format_duration(run.seconds_left)} left, until {run.deadline}."
    if run.supervisor_alive:
        who = "Running" + (f" (process {run.supervisor_pid})." if run.supervisor_pid else ".")
    elif run.running:
        who = "The run's main process has ended, but a problem is still being worked on."
    elif run.rehearsal:
        who, clock = "A rehearsal.", ""
    elif run.state == "finished":
        who = "Finished."
    else:
        how = "Run again on this folder" + ("" if run.seconds_left else " with --extend")
        what = "Stopped with work left" if run.state == "stopped" else "Ended with failures"
        who = f"{what}, and nothing is running. {how} to resume."
    return f"{who} {run.accepted} of {len(run.problems)} accepted{_outcomes(run)}. {clock}".rstrip()


def _outcomes(run: "RunStatus") -> str:
    from qedflow.reports.data.results import outcomes_in_words

    return outcomes_in_words(problem.outcome for problem in run.problems)


def _print_run(run: "RunStatus", ui: str | None) -> None:
    from qedflow.reports.data.results import contribution_note

    console = make_console()
    _paragraph(console, _headline(run), "bold")
    for outage in (*run.outages, *run.recoveries):
        say(console, outage.message, "green" if outage.recovered_at else "red")
    if ui:
        say(console, f"Prefect UI: {ui}")
    _print_problems(console, run.problems)
    say(console, "")
    _print_grouped(console, ((p.id, _standing(p)) for p in run.problems))
    print_conditions(console, ((p.id, p.conditions) for p in run.problems))
    say(console, "")
    if len(run.problems) > _SCREENFUL:
        _paragraph(console, _headline(run), "bold")
    if run.tokens.attempts:
        _paragraph(console, run.tokens if run.spending.gpu_hours is None else run.tokens.counts)
    if run.spending.gpu_hours is not None:
        _paragraph(console, run.spending)
    for use in run.budget:
        scope = f", for {_names(use.problems, _MOST_NAMED)}" if use.problems else ""
        several = len(use.problems or run.problems) > 1
        most = f", by {use.problem}, which used the most" if use.problem is not None and several else ""
        _paragraph(console, f"Budget: {use}{scope}. Used: {use.used_in_words}{most}.")
    helped = contribution_note(p.id for p in run.problems if p.human_input)
    _paragraph(console, helped or "No person gave a hint, an answer or a rejection.")
    for note in (*run.notes, *([SIMULATED] if run.simulated else [])):
        _paragraph(console, note, "yellow")
    _print_waiting(console, run.problems)
    for problem in run.problems:  # Last, where a long table cannot hide them.
        print_questions(console, problem.id, problem.questions)


def _print_problems(console: Console, problems: "Sequence[ProblemStatus]") -> None:
    from qedflow.reports.data.results import Result
    from qedflow.reports.data.tokens import count_text

    wide, rows = console.width >= WIDE, []
    for p in problems:
        result = Result(p.answer, p.outcome, says_no=p.says_no).label if p.answer else "unknown"
        states = map(state_cell, ("paused" if p.obstacle == "paused" else p.state, result))
        tokens = (p.tokens.input_tokens, p.tokens.output_tokens) if wide else ()
        used = [count_text(n) if p.tokens.attempts else "" for n in tokens]
        rows.append((p.id, *states, p.drafts, p.reviews, p.gate_tries, verdict_cell(p.best_verdict), *used))
    counts, sizes = ("Drafts", "Reviews", "Submissions"), ("Tokens in", "Tokens out") * wide
    titles = ("Problem", "State", "Answer", *counts, "Best verdict", *sizes)
    print_table(console, titles, rows, right=counts + sizes)


def _standing(problem: "ProblemStatus") -> str:
    """What it is stuck on, and then what it is doing or why it stopped."""
    from qedflow.reports.text.steps import activity_in_words

    if problem.live:
        doing = problem.calls_in_flight and problem.obstacle != "outage"
        now = f"Now: {activity_in_words(problem.activity)}".rstrip(".") + "." if doing else ""
        return f"{problem.stuck_on} {now}".strip() or "It is finishing."
    # The table says that the answer is blank.
    reason = problem.reason.removesuffix(" No draft has been accepted, so the answer is blank.")
    if problem.obstacle == "paused" or reason == "Not started.":
        return problem.stuck_on
    return reason if problem.stuck_on in reason else f"{problem.stuck_on} {reason}"


def _print_waiting(console: Console, problems: "Sequence[ProblemStatus]") -> None:
    waiting = defaultdict(list)
    for problem in problems:
        for told in problem.waiting_instructions:
            waiting[told.number, told.verb].append(problem.id)
    for (number, verb), names in sorted(waiting.items()):
        text = f"Instruction {number} ({verb}) has not yet reached {_names(names, _MOST_NAMED)}."
        _paragraph(console, text, "yellow")


def _print_grouped(console: Console, sentences: Iterable[tuple[str, str]]) -> None:
    """Problems of which the same is said share a paragraph."""
    from qedflow.reports.data.obstacles import NOT_STARTED

    groups = defaultdict(list)
    for name, sentence in sentences:
        groups[sentence].append(name)
    for sentence, names in groups.items():
        # Only the table names all those that merely wait.
        lead = _names(names, _MOST_NAMED) if sentence == NOT_STARTED.sentence else ", ".join(names)
        _paragraph(console, f"{lead}: {sentence}", lead=len(lead))


def _names(names: Sequence[str], most: int) -> str:
    return listed([*names[:most], f"{len(names) - most} more"] if len(names) > most + 1 else names)


def _paragraph(console: Console, text: object, style: str = "", lead: int = 0) -> None:
    """Wrapped on a terminal, with its first ``lead`` characters in bold. For ``grep`` it stays one line."""
    lines = [printable(text)]
    if console.is_terminal:
        options: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
        lines = textwrap.wrap(lines[0], console.width, subsequent_indent="  ", **options)
    shown = Text("\n".join(lines), style)
    shown.stylize("bold", 0, lead and shown.plain.find(":", lead))
    say(console, shown)


def _print_runs(runs: "list[RunStatus]", errors: list[str]) -> None:
    from qedflow.reports.data.tokens import count_text, sum_text

    console, numbers = make_console(), ("Accepted", "Tokens out", "Cost")
    rows = (
        (
            run.folder,
            run.state
            + (" (SIMULATED)" if run.simulated else "")
            + ", with a person's help" * run.human_input,
            run.started_at,
            "" if run.state == "finished" else format_duration(run.seconds_left),
            f"{run.accepted} of {len(run.problems)}{_outcomes(run)}",
            count_text(run.tokens.output_tokens),
            sum_text(run.spending.usd, len(run.spending.unpriced)),
        )
        for run in sorted(runs, key=lambda run: run.started_at)
    )
    print_table(console, ("Run", "State", "Started", "Time left", *numbers), rows, right=numbers)
    for error in errors:
        say(console, error, "yellow")
