"""``qedflow lean``."""

import os
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from qedflow.cli.formalise import approve, formalise
from qedflow.cli.options import Config, Json
from qedflow.core.errors import ConfigError
from qedflow.core.wording import printable

if TYPE_CHECKING:
    from qedflow.core.lean.results import LeanVerdict

_MAX_BYTES = 16 * 2**20

lean = typer.Typer(
    help="Check proofs in Lean, and formalise accepted ones.", no_args_is_help=True, rich_markup_mode=None
)


@lean.command()
def check(
    statement: Annotated[Path, typer.Argument(help="The definitions, and theorems that end in sorry.")],
    proof: Annotated[Path, typer.Argument(help="A whole Lean file that proves them.")],
    project: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A built Lake project. Default: lean.project.")
    ] = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Verify a Lean proof against a statement that you trust."""
    import asyncio

    from qedflow.core.config.loading import find_config, load_keys
    from qedflow.core.lean.results import LeanOutcome, LeanVerdict
    from qedflow.core.text import read_text
    from qedflow.tools.lean.judge import SandboxedLean, kernel_caution

    flags = {"lean": {"project": project}} if project else {}
    settings = load_keys(find_config(config, os.environ), os.environ, [("lean",)], flags).lean
    texts = read_text(statement, _MAX_BYTES), read_text(proof, _MAX_BYTES)
    try:
        verdict = asyncio.run(SandboxedLean(settings).judge(*texts))
    except ConfigError as error:
        verdict = LeanVerdict(outcome=LeanOutcome.NOT_RUN, reason=str(error))
    caution = kernel_caution(verdict.version) if verdict.verified else ""
    if json:
        fields = verdict.model_dump(mode="json", exclude={"feedback"})
        typer.echo(dumps({"verified": verdict.verified, **fields, "caution": caution or None}))
    else:
        # Lean's messages quote the proof, which must not be able to drive the terminal.
        typer.echo("\n".join(map(printable, f"{_in_words(verdict)}\n{caution}".strip().split("\n"))))
    raise typer.Exit({LeanOutcome.VERIFIED: 0, LeanOutcome.REJECTED: 1}.get(verdict.outcome, 2))


def _in_words(verdict: "LeanVerdict") -> str:
    if not verdict.verified:
        return f"Not verified. {verdict.reason}"
    answers = (f"Answer in {it.name}: {it.text}" for it in verdict.answers)
    return "\n".join(
        [f"Verified. {verdict.reason}", *answers, f"Axioms: {', '.join(verdict.axioms) or 'none'}."]
    )


lean.command()(formalise)
lean.command()(approve)
