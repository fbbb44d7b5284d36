"""``qedflow dataset``: training data from journals."""

from pathlib import Path
from typing import Annotated

import typer

from qedflow.cli.options import Json
from qedflow.cli.terminal import SIMULATED, make_console, say, warn
from qedflow.core.output.files import writing_to


def dataset(
    folders: Annotated[
        list[Path], typer.Argument(metavar="DIR", help="Runs' output folders, or folders that hold some.")
    ],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Default: dataset, in the first DIR.")
    ] = None,
    validation: Annotated[float, typer.Option(min=0, max=1, help="The share of problems held out.")] = 0.1,
    json: Json = False,
) -> None:
    """Turn runs' proofs and reviews into training data. The files are chat-format JSONL."""
    from qedflow.evals.dataset.writing import find_runs, write_dataset

    runs, out = find_runs(folders), out or folders[0] / "dataset"
    with writing_to(out):
        summary = write_dataset(runs, out, validation)
    warn(*(f"Left out: {reason}" for reason in summary.skipped), style="red")
    if not any(summary.rows.values()):
        warn("No LaTeX proof in these runs has been verified, so the files are empty.")
    elif validation and not summary.problems["validation"]:
        warn("No problem fell into the validation split. Raise --validation.")
    if json:
        print(summary.model_dump_json())
    else:
        page = make_console()
        for name, count in summary.rows.items():
            say(page, f"{count:7,} {out / name}")
        say(page, f"Model-labelled. Duplicates merged: {summary.duplicates:,}.")
        if summary.human_input_rows:
            say(page, f"Rows from problems to which a person contributed: {summary.human_input_rows:,}.")
        if summary.simulated:
            say(page, SIMULATED, "yellow")
    raise typer.Exit(int(bool(summary.skipped)))
