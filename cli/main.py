"""The ``qedflow`` command. To start quickly it loads only the command named, and that only what it uses."""

import atexit
import gc
import importlib
import os
import sys
from collections.abc import Iterable
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from qedflow.core.errors import QedflowError, UsageError
from qedflow.core.wording import printable

GROUPS = {
    "Set up": ("init", "doctor", "problems", "demo", "rehearse", "simulate"),
    "Prove": ("run", "resume", "steer", "schedule", "serve"),
    "Follow a run and collect its answers": ("ui", "status", "report", "logs", "cost", "export"),
    "Check a manuscript": ("review", "check", "grade", "lean"),
    "Evaluate and train models": ("compare", "calibrate", "dataset", "reward", "train", "bridge"),
    "Use other machines": ("nodes", "aws", "pool"),
}
COMMANDS = tuple(name for names in GROUPS.values() for name in names)
"""Each is a function, or a group of commands, in the module of its name."""
_CONTEXTS = {"demo": {"allow_extra_args": True, "ignore_unknown_options": True}}


class _GroupedHelp(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, COMMANDS))
        room = formatter.width - width - 4
        for title, names in GROUPS.items():
            known = [name for name in names if name in self.commands]
            with formatter.section(title):
                formatter.write_dl(
                    [(n.ljust(width), self.commands[n].get_short_help_str(room)) for n in known]
                )


def make_app(commands: Iterable[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(
        cls=_GroupedHelp,
        help="Have models look for proofs, and keep only those that pass independent review.",
        no_args_is_help=True,
        epilog="To begin: qedflow init, then qedflow doctor, then qedflow run INPUT --out DIR.",
        context_settings={"help_option_names": ["-h", "--help"]},
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,  # Its tracebacks can show local variables, and so API keys.
    )
    app.callback()(_options)
    for name in commands:
        command = getattr(importlib.import_module(f"qedflow.cli.{name}"), name)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(context_settings=_CONTEXTS.get(name))(command)
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"qedflow {version('qedflow')}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    gc.set_threshold(20_000)  # Loading makes many objects and no garbage.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")  # Or it searches every installed package.
    atexit.register(gc.freeze)  # The last collection would only delay the exit.
    named = [name for name in sys.argv[1:2] if name in COMMANDS]
    try:
        make_app(named or COMMANDS)(prog_name="qedflow")
    except QedflowError as error:
        message = "\n".join(map(printable, str(error).split("\n")))
        print(f"qedflow: {message}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
