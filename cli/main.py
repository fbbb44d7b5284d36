"""The ``qedflow`` command. Each command imports what it needs when it runs, so that ``--help`` is quick."""

import gc
import sys
from typing import Annotated

import typer

from qedflow.cli.aws import aws
from qedflow.cli.bridge import bridge
from qedflow.cli.calibrate import calibrate
from qedflow.cli.check import check
from qedflow.cli.compare import compare
from qedflow.cli.cost import cost
from qedflow.cli.dataset import dataset
from qedflow.cli.demo import demo
from qedflow.cli.doctor import doctor
from qedflow.cli.export import export
from qedflow.cli.grade import grade
from qedflow.cli.init import init
from qedflow.cli.logs import logs
from qedflow.cli.nodes import nodes
from qedflow.cli.pool import pool
from qedflow.cli.problems import problems
from qedflow.cli.rehearse import rehearse
from qedflow.cli.report import report
from qedflow.cli.review import review
from qedflow.cli.run import resume, run
from qedflow.cli.schedule import schedule
from qedflow.cli.serve import serve
from qedflow.cli.simulate import simulate
from qedflow.cli.status import status
from qedflow.core.errors import QedflowError, UsageError

app = typer.Typer(
    help="Proof search that ships only what survives independent checks.",
    no_args_is_help=True,
    epilog="To begin: qedflow init, then qedflow doctor, then qedflow run INPUT --out DIR.",
    context_settings={"help_option_names": ["-h", "--help"]},
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # Its tracebacks can show local variables, and so API keys.
)
for command in (
    run,
    resume,
    serve,
    schedule,
    init,
    doctor,
    rehearse,
    status,
    logs,
    cost,
    export,
    report,
    problems,
    check,
    review,
    grade,
    compare,
    calibrate,
    dataset,
    bridge,
    simulate,
):
    app.command()(command)
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(demo)
app.add_typer(nodes, name="nodes")
app.add_typer(aws, name="aws")
app.add_typer(pool, name="pool")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"qedflow {version('qedflow')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    gc.set_threshold(20_000)  # Loading makes many objects and no garbage.
    try:
        app(prog_name="qedflow")
    except QedflowError as error:
        message = "".join(c if c.isprintable() or c == "\n" else " " for c in str(error))
        print(f"qedflow: {message}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
