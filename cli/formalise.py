"""``qedflow lean formalise`` and ``qedflow lean approve``."""

import sys
from typing import Annotated

import typer

from qedflow.cli.options import Json
from qedflow.cli.steer import One, Where, give
from qedflow.core.errors import InputError


def formalise(
    directory: Where,
    problem: One = None,
    note: Annotated[
        str, typer.Option(metavar="TEXT", help="What an earlier Lean statement got wrong, or what to import.")
    ] = "",
    json: Json = False,
) -> None:
    """State an accepted theorem in Lean, and try to prove it."""
    from qedflow.flows.steering import verbs

    give(directory, json, lambda place: verbs.formalise(place, problem, note))


def approve(
    directory: Where,
    problem: One = None,
    statement: Annotated[
        str | None,
        typer.Option(
            metavar="HASH", help="The SHA-256 of the statement you read. Default: show it, and ask."
        ),
    ] = None,
    json: Json = False,
) -> None:
    """Confirm that a Lean statement says what the original does."""
    from qedflow.flows.steering import verbs

    if statement is None and json:
        raise InputError("--json asks no question, so give --statement with it.")
    read = _show_and_ask(directory, problem) if statement is None else statement
    give(directory, json, lambda place: verbs.approve(place, problem, read))


def _show_and_ask(directory: str, problem_id: str | None) -> str:
    from qedflow.core.wording import printable
    from qedflow.flows.steering.places import reach
    from qedflow.flows.steering.verbs import to_approve

    with reach(directory) as place:
        problem, result = to_approve(place, problem_id)
    for title, text in (
        ("The problem", problem.latex),
        (f"The original: {result.target.in_words}, as a model copied it from the proof", result.original),
        ("The Lean statement, which is what you approve", result.statement),
        ("A model's translation of it back into words", result.translation),
    ):
        print(f"{title}:\n", *(f"    {printable(line)}" for line in text.strip().split("\n")), "", sep="\n")
    if not sys.stdin.isatty():
        raise InputError(
            f"Nothing is approved yet. To approve it, add --statement {result.statement_sha256[:12]}."
        )
    if not typer.confirm("Does the Lean statement say what the original says?"):
        print("Nothing is approved. To have it stated again, give qedflow lean formalise a --note.")
        raise typer.Exit(1)
    return result.statement_sha256
