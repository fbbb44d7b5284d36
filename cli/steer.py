"""``qedflow steer``: instructions to a run, live or stopped."""

import os
import re
import sys
import time
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from qedflow.cli.options import IdKey, Json, Split, StatementKey, duration_of, reading
from qedflow.core.durations import parse_duration
from qedflow.core.errors import InputError

if TYPE_CHECKING:
    from qedflow.core.problems.problem import Problem
    from qedflow.flows.steering.places import Place
    from qedflow.flows.steering.verbs import Given

steer = typer.Typer(help="Give a run a hint, reject a proof, add problems, pause it.", no_args_is_help=True)

Where = Annotated[str, typer.Argument(metavar="DIR", help="A run's output folder, or its s3:// address.")]
One = Annotated[str | None, typer.Option(metavar="ID", help="The problem. Not needed if the run has one.")]
OneOrAll = Annotated[str | None, typer.Option(metavar="ID", help="The problem. Default: all.")]
Text = Annotated[str | None, typer.Argument(metavar="TEXT", help="The text, or - for standard input.")]
TextFile = Annotated[Path | None, typer.Option("--file", metavar="FILE", help="Read the text from here.")]
Statements = Annotated[
    str,
    typer.Argument(
        metavar="FILE|TEXT", help="A file as for qedflow run, one statement, or - for standard input."
    ),
]

_MOST_BYTES = 2_000_000
_FILE_NAME = re.compile(r"\S+|[^$\\\n]*\.(tex|md|txt|jsonl?|csv|xlsx|ya?ml|parquet)", re.IGNORECASE)


@steer.command()
def hint(
    directory: Where, text: Text = None, problem: One = None, file: TextFile = None, json: Json = False
) -> None:
    """Advise a problem's workers. A fresh attempt starts along the hint."""
    from qedflow.flows.steering import verbs

    said = _text(text, file)
    give(directory, json, lambda place: verbs.hint(place, problem, said))


@steer.command()
def reject(
    directory: Where,
    text: Text = None,
    problem: One = None,
    file: TextFile = None,
    draft: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Your own manuscript, to be checked like any other.")
    ] = None,
    json: Json = False,
) -> None:
    """Withdraw an accepted proof. TEXT says what is wrong with it."""
    from qedflow.flows.steering import verbs

    said, tex = _text(text, file), None if draft is None else _as_one_file(draft)
    give(directory, json, lambda place: verbs.reject(place, problem, said, tex))


def _as_one_file(draft: Path) -> str:
    """A draft that cannot compile alone would be rewritten by a model, and so not be the person's text."""
    import asyncio

    from qedflow.core.config.settings import LatexSettings
    from qedflow.core.projects.source import read_source
    from qedflow.tools.latex.compiler import PdfLatex, require_tex

    source = read_source(draft, _MOST_BYTES)
    packages = [name for name in source.shown if name.endswith((".sty", ".cls"))]
    if needed := [*packages, *source.references.cited, *(it.name or it.place for it in source.figures)]:
        raise InputError(
            f"{draft} needs {', '.join(needed[:5])}, but an answer is one file. \\input your macros, "
            "list references in thebibliography, and draw figures in TikZ. Nothing was rejected yet."
        )
    require_tex()
    tex = source.whole()
    any_length = LatexSettings(max_pages=10_000)  # The run has its own limit.
    typeset = asyncio.run(PdfLatex(any_length).check(tex))
    if not typeset.shippable:
        faults = "".join(f"\n  {finding}" for finding in typeset.findings if finding.blocking)
        raise InputError(f"{draft} has faults as one file, so nothing was rejected yet:{faults}")
    return tex


@steer.command()
def answer(
    directory: Where,
    text: Text = None,
    problem: One = None,
    question: Annotated[
        str | None, typer.Option(metavar="KEY", help="Such as q2. Not needed if one is open.")
    ] = None,
    file: TextFile = None,
    json: Json = False,
) -> None:
    """Answer a worker's question about the statement."""
    from qedflow.flows.steering import verbs

    said = _text(text, file)
    give(directory, json, lambda place: verbs.answer(place, problem, said, question))


@steer.command()
def add(
    directory: Where,
    statements: Statements,
    problem: Annotated[str | None, typer.Option(metavar="ID", help="The id of a single new problem.")] = None,
    follows: Annotated[
        str | None, typer.Option("--from", metavar="ID", help="Show workers this problem's proof and lemmas.")
    ] = None,
    split: Split = False,
    statement_key: StatementKey = None,
    id_key: IdKey = None,
    json: Json = False,
) -> None:
    """Add problems, or a follow-up to one."""
    from qedflow.core.problems.problem import stems_for
    from qedflow.flows.steering import verbs

    def store(place: "Place") -> "Given":
        found, name = _problems(place, statements, reading(split, statement_key, id_key)), problem
        if name is not None and len(found) > 1:
            raise InputError(f"--problem names one problem, and {statements} has {len(found)}. Leave it out.")
        if name is None and not found[0].id:
            if follows is None:
                raise InputError("The new problem needs an id. Give one with --problem.")
            name = verbs.follow_up_id(place, follows, found[0].latex)
        if name is not None:
            found = [found[0].model_copy(update={"id": name.strip(), "stem": stems_for([name.strip()])[0]})]
        return verbs.add(place, found, follows)

    give(directory, json, store)


@steer.command()
def replace(directory: Where, statement: Statements, problem: One = None, json: Json = False) -> None:
    """Correct a statement. Earlier work stays as context, and no acceptance does."""
    from qedflow.flows.steering import verbs

    give(directory, json, lambda place: verbs.replace(place, problem, _problems(place, statement, {})))


@steer.command()
def pause(directory: Where, problem: OneOrAll = None, json: Json = False) -> None:
    """Start no more calls. Those in flight finish."""
    from qedflow.flows.steering import verbs

    give(directory, json, lambda place: verbs.pause(place, problem))


@steer.command("continue")
def continue_(directory: Where, problem: OneOrAll = None, json: Json = False) -> None:
    """End a pause."""
    from qedflow.flows.steering import verbs

    give(directory, json, lambda place: verbs.continue_(place, problem))


@steer.command("set")
def set_(
    directory: Where,
    problem: One = None,
    deadline: Annotated[
        str | None, typer.Option(help='The time left from now, such as 2h, or "2027-01-05 18:00" here.')
    ] = None,
    extend: Annotated[str | None, typer.Option(help="Move the deadline by this much, such as 2h.")] = None,
    budget: Annotated[
        list[str] | None,
        typer.Option(help="The problem's whole budget: usd=50, tokens=20M or output_tokens=2M. May repeat."),
    ] = None,
    priority: Annotated[int | None, typer.Option(help="Higher goes first. Each problem starts at 0.")] = None,
    json: Json = False,
) -> None:
    """Set the deadline, or a problem's budget or priority."""
    from qedflow.core.steering.amounts import read_ceilings
    from qedflow.flows.steering import verbs

    own = bool(budget) or priority is not None
    if (deadline is not None) + (extend is not None) + own != 1:
        raise InputError("Give --deadline, or --extend, or else --budget and --priority.")
    if problem is not None and not own:
        raise InputError("The deadline is the whole run's. Leave --problem out.")
    if deadline is not None:
        give(directory, json, lambda place: verbs.set_deadline(place, _moment(deadline)))
    elif extend is not None:
        give(directory, json, lambda place: verbs.extend_deadline(place, duration_of("--extend", extend)))
    else:
        ceilings = read_ceilings(budget, "--budget") if budget else None
        give(directory, json, lambda place: verbs.set_problem(place, problem, ceilings, priority))


def give(directory: str, json: bool, store: Callable[["Place"], "Given"]) -> None:
    from qedflow.cli.terminal import make_console, say
    from qedflow.flows.steering.places import reach
    from qedflow.flows.steering.receipts import receipt

    with reach(directory) as place:
        seen = receipt(place, store(place))
    if json:
        print(seen.model_dump_json(indent=1))
        return
    console, detail = make_console(), f": {seen.says}" if seen.says and seen.verb in ("add", "set") else ""
    name = f"Instruction {seen.number} ({seen.verb}{f' on {seen.problem}' if seen.problem else ''}{detail})"
    if seen.repeated:
        say(console, f"This was given at {seen.given_at}, and is not stored again.")
    if seen.took_effect_at:
        say(console, f"{name} took effect at {seen.took_effect_at}.")
    else:
        say(console, f"{name} is stored, and waits for {seen.waits_for}.")
    for note in seen.notes:
        say(console, note)
    if seen.resume:
        say(console, f"The run is stopped. To go on: {seen.resume}")


def _text(text: str | None, file: Path | None) -> str:
    from qedflow.core.text import decode, read_text

    if file is not None and text is None:
        return read_text(file, _MOST_BYTES)
    if file is not None or text is None:
        raise InputError("Give the text once: in quotes, with --file, or as - for standard input.")
    if text != "-":
        if os.path.isfile(text):  # noqa: PTH113  Path.is_file raises for a long text.
            raise InputError(f"{text} is a file's name. To give what is in it, write --file before it.")
        return text
    if len(data := sys.stdin.buffer.read(_MOST_BYTES + 1)) > _MOST_BYTES:
        raise InputError(f"Standard input has more than {_MOST_BYTES:,} bytes. Shorten it.")
    return decode(data, "Standard input")


def _problems(place: "Place", given: str, flags: dict[str, dict[str, object]]) -> list["Problem"]:
    """A statement that is given as text has no id yet. A mistyped file's name is never taken for one."""
    from qedflow.cli.terminal import warn
    from qedflow.core.problems.lean_problems import looks_like_lean
    from qedflow.core.problems.problem import Language, Problem
    from qedflow.core.problems.reader import read_problems

    exists = os.path.exists(given)  # noqa: PTH110  Path.exists raises for a long text.
    if given == "-" or not (exists or _FILE_NAME.fullmatch(given)):
        text = _text(given, None).strip()
        language = Language.LEAN if looks_like_lean(text) else Language.LATEX
        return [Problem.model_construct(id="", latex=text, stem="", language=language)]
    found = read_problems(Path(given), place.look().settings.input.model_copy(update=flags.get("input")))
    warn(*found.warnings)
    return list(found.problems)


def _moment(text: str) -> float:
    try:
        return time.time() + parse_duration(text)
    except ValueError:
        try:
            if ":" in text:
                return datetime.fromisoformat(text.strip()).timestamp()
        except (ValueError, OverflowError):
            pass
    raise InputError(
        f'--deadline: {text!r} is neither a duration like 2h nor a time like "2027-01-05 18:00".'
    )
