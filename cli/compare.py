"""``qedflow compare``: run an experiment, or set finished runs side by side."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from qedflow.cli.options import Config, IdKey, Json, Model, Referees, Split, StatementKey, overrides, reading
from qedflow.core.errors import InputError
from qedflow.core.output.files import writing_to

if TYPE_CHECKING:
    from qedflow.evals.comparison.experiment import Experiment
    from qedflow.evals.comparison.summary import Comparison


def compare(
    paths: Annotated[
        list[Path], typer.Argument(metavar="PATH", help="An experiment's file, or runs' folders.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Default: out/ and the file's name, or out/comparison for runs."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the cells and their ceilings.")] = False,
    references: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Known solutions, for the grader.")
    ] = None,
    regrade: Annotated[
        bool, typer.Option("--regrade", help="Have the configured grader mark runs that have grades.")
    ] = False,
    split: Split = False,
    statement_key: StatementKey = None,
    id_key: IdKey = None,
    model: Model = None,
    referee: Referees = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Compare models, strategies and referees. It runs or resumes an experiment, or takes finished runs."""
    from dataclasses import replace
    from functools import partial

    from qedflow.cli.terminal import TerminalWatcher, make_console, say
    from qedflow.core.config.loading import find_config, load_settings
    from qedflow.core.output.folder import OutputFolder
    from qedflow.evals.comparison.experiment import read_experiment
    from qedflow.evals.comparison.page import write_comparison
    from qedflow.evals.comparison.running import compare_cells, compare_runs, end_experiment, run_cells

    console, path = make_console(stderr=True), find_config(config, os.environ)
    tell: Callable[[str], None] = partial(say, console)
    experiment, flags = None, overrides(None, model, referee) | reading(split, statement_key, id_key)
    if len(paths) == 1 and not paths[0].is_dir():
        experiment = read_experiment(paths[0], path, os.environ, flags)
        experiment = replace(experiment, references=references or experiment.references)
        for warning in experiment.warnings:
            say(console, warning, "yellow")
    elif dry_run or len(paths) == 1:
        raise InputError("Name one experiment file, or, without --dry-run, two or more runs' folders.")
    out = (out or Path("out", paths[0].stem if experiment else "comparison")).absolute()
    if experiment and dry_run:
        return _print_plan(experiment, out, json)
    with ExitStack() as stack:
        stack.enter_context(TerminalWatcher(console).showing())
        with writing_to(out):
            if experiment:
                OutputFolder(out).refuse_foreign_state()
                stack.enter_context(OutputFolder(out).run_lock(wait=1))
            else:
                out.mkdir(parents=True, exist_ok=True)
        if experiment is None:
            comparison = compare_runs(
                paths, lambda: load_settings(path, os.environ, flags), references, regrade, tell
            )
        elif signal := run_cells(experiment, out, tell):
            tell("Interrupted. The same command resumes it.")
            raise typer.Exit(128 + signal)
        else:
            comparison = compare_cells(experiment, out, tell)
        write_comparison(comparison, out)
        ended = experiment is None or end_experiment(experiment, out, complete=comparison.complete)
    if json:
        print(comparison.model_dump_json(indent=1))
    else:
        _print(comparison, out)
    raise typer.Exit(int(not (comparison.complete and ended)))


def _print_plan(experiment: "Experiment", out: Path, json: bool) -> None:
    from rich.table import Table

    from qedflow.cli.terminal import cell, make_console, say
    from qedflow.core.durations import format_duration
    from qedflow.evals.comparison.ceiling import plan
    from qedflow.reports.data.tokens import usd_text

    planned, page = plan(experiment, out), make_console()
    if json:
        print(planned.model_dump_json(indent=1))
        return
    factors = ("model", "strategy", "referee", "tools", "reasoning")
    table = Table(
        "Cell", *map(str.capitalize, factors), "Finished", "Most for a run", box=None, pad_edge=False
    )
    for one in planned.cells:
        most = "no ceiling" if one.most_usd is None else usd_text(one.most_usd)
        levels = (one.factors.get(name, "–") for name in factors)
        table.add_row(*map(cell, (one.name, *levels, f"{one.finished} of {planned.repeats}", most)))
    page.print(table)
    total = "no known ceiling: set prices, and budget.run.usd"
    if planned.most_usd is not None:
        total = f"at most {usd_text(planned.most_usd)}"
    say(page, f"Runs: {planned.runs}, one at a time. Problems in each: {planned.problems}.")
    say(page, f"In all: at most {format_duration(planned.most_seconds)}, and {total}.")
    say(page, f"Grading comes on top: up to {planned.most_gradings} readings by {planned.grader}.")


def _print(comparison: "Comparison", out: Path) -> None:
    from qedflow.cli.terminal import SIMULATED, cell, make_console, plain_table, say
    from qedflow.evals.comparison.page import COLUMNS, figures, reading, what_differs

    page, cells = make_console(), plain_table("Cell", *COLUMNS)
    for one in comparison.cells:
        cells.add_row(*map(cell, (one.name, *figures(one, comparison))))
    page.print(cells, "")
    pairs = plain_table("From", "To", "What differs", "Change in score (95%)", "Reading")
    for pair in comparison.contrasts:
        pairs.add_row(
            *map(cell, (pair.first, pair.second, what_differs(pair), pair.difference or "–", reading(pair)))
        )
    if comparison.contrasts:
        page.print(pairs, "")
    for grader, calibration in comparison.graders.items():
        say(page, f"Model-graded by {grader}. {calibration}")
    for warning in (*comparison.warnings, *([SIMULATED] if comparison.simulated else [])):
        say(page, warning, "yellow")
    say(page, f"comparison.html and comparison.json are in {out}")
