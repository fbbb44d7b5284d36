"""``qedflow problems``: show a problem set as a run would read it."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

from qedflow.cli.options import Config, IdKey, Split, StatementKey, reading


def problems(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="INPUT", help="JSON, CSV, .xlsx, YAML, Parquet, .tex, .md, .lean or a folder."
        ),
    ],
    contest: Annotated[
        bool, typer.Option("--contest", help="Repair faults and warn, as an unattended run does.")
    ] = False,
    split: Split = False,
    statement_key: StatementKey = None,
    id_key: IdKey = None,
    config: Config = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the ids and whole statements.")] = False,
) -> None:
    """List the problems in INPUT, as a run would read them."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from qedflow.core.config.loading import find_config, load_input_settings
    from qedflow.core.lean.commands import theorem_of
    from qedflow.core.problems.reader import read_problems
    from qedflow.reports.page.macros import body_of, take_setup
    from qedflow.reports.text.listing import inert

    flags = reading(split, statement_key, id_key)
    options = load_input_settings(find_config(config, os.environ), os.environ, flags)
    found = read_problems(source, options, repair=contest)
    for warning in found.warnings:
        typer.echo(f"Warning: {inert(warning, keep='')}", err=True)
    if as_json:
        listing = [p.model_dump(include={"id", "latex", "language"}) for p in found.problems]
        typer.echo(json.dumps(listing, indent=2))
        return
    console = Console()
    table = Table(box=None, pad_edge=False)
    table.add_column("Id", overflow="fold", max_width=30)
    table.add_column("Answer file", overflow="fold", max_width=30)
    table.add_column("Characters", justify="right")
    table.add_column("Statement", overflow="fold")
    for problem in found.problems:
        words = body_of(take_setup(problem.latex[:50_000])[1]).split() or problem.latex.split()
        opening = _shortened(theorem_of(problem.latex) if problem.in_lean else " ".join(words))
        cells = (
            _shortened(problem.id),
            problem.stem + problem.language.suffix,
            f"{len(problem.latex):,}",
            opening,
        )
        encodable = (inert(cell, keep="").encode(console.encoding, "backslashreplace") for cell in cells)
        table.add_row(*(Text(cell.decode(console.encoding)) for cell in encodable))
    console.print(table)


def _shortened(text: str) -> str:
    return text if len(text) <= 80 else text[:77] + "..."
