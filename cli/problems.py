"""``qedflow problems``: show a problem set as a run would read it."""

import json
from pathlib import Path
from typing import Annotated

import typer


def problems(
    source: Annotated[
        Path,
        typer.Argument(metavar="INPUT", help="JSON, JSON Lines, CSV, a .tex, .md or .txt file, or a folder."),
    ],
    contest: Annotated[
        bool, typer.Option("--contest", help="Repair faults and warn, as an unattended run does.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the ids and whole statements.")] = False,
) -> None:
    """List the problems in INPUT, as a run would read them."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from qedflow.core.inputs.reader import read_problems

    found = read_problems(source, repair=contest)
    for warning in found.warnings:
        typer.echo(f"Warning: {_inert(warning)}", err=True)
    if as_json:
        typer.echo(json.dumps([{"id": p.id, "latex": p.latex} for p in found.problems], indent=2))
        return
    console = Console()
    table = Table(box=None, pad_edge=False)
    table.add_column("Id", overflow="fold", max_width=30)
    table.add_column("Answer file", overflow="fold", max_width=30)
    table.add_column("Characters", justify="right")
    table.add_column("Statement", overflow="fold")
    for problem in found.problems:
        opening = _shortened(" ".join(problem.latex.split()))
        cells = (_shortened(problem.id), f"{problem.stem}.tex", f"{len(problem.latex):,}", opening)
        encodable = (_inert(cell).encode(console.encoding, "backslashreplace") for cell in cells)
        table.add_row(*(Text(cell.decode(console.encoding)) for cell in encodable))
    console.print(table)


def _shortened(text: str) -> str:
    return text if len(text) <= 80 else text[:77] + "..."


def _inert(text: str) -> str:
    """Control characters spelled out, so that none reaches the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
