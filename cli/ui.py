"""``qedflow ui``, and the console that other commands start beside their work."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from qedflow.cli.options import Config
from qedflow.core.errors import InputError, QedflowError

if TYPE_CHECKING:
    from rich.console import Console

    from qedflow.core.config.settings import Settings
    from qedflow.core.output.folder import OutputFolder
    from qedflow.flows.console.launch import BoundConsole


def ui(
    directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="A run's output folder, or a folder of runs.")
    ],
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Default: console.port, or else a free one.")
    ] = None,
    config: Config = None,
) -> None:
    """Read and steer a live or finished run in your browser."""
    from qedflow.cli.terminal import make_console, say
    from qedflow.core.config.loading import CONFIG_NAME, find_config, load_keys, named_config
    from qedflow.core.config.own_start import config_for_new_runs
    from qedflow.core.output.folder import OutputFolder
    from qedflow.flows.console.launch import bound_console
    from qedflow.flows.console.server import serve_console

    if not directory.is_dir():
        raise InputError(
            f"{directory} is not a folder. Give a run's --out (for a run in S3, its local folder), a folder "
            "of runs, or an empty folder for new ones."
        )
    folder, terminal = OutputFolder(directory.absolute()), make_console()
    beside = folder.root / CONFIG_NAME
    path = find_config(config, os.environ) or (beside if beside.is_file() else None)
    wanted = load_keys(path, os.environ, [("console",)]).console.port if port is None else port
    path = config_for_new_runs(folder, path, named_config(config, os.environ))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # So that the login's files are removed.
    with suppress(KeyboardInterrupt), bound_console(folder, wanted, or_any=port is None) as bound:
        _announce(bound, terminal)
        say(terminal, "Ctrl-C closes the console. Runs go on without it.")
        serve_console(bound.listener, folder.root, bound.secret, path)


@contextmanager
def console_beside(
    folder: "OutputFolder", settings: "Settings", config: Path | None, terminal: "Console"
) -> Iterator[bool]:
    """Says whether one was started. A console is never worth a run."""
    from qedflow.cli.terminal import warn
    from qedflow.flows.console.launch import REQUESTED_VARIABLE, console_process

    with ExitStack() as stack:
        bound = None
        if settings.console.enabled and REQUESTED_VARIABLE not in os.environ:
            try:
                bound = stack.enter_context(console_process(folder, settings.console.port, config))
                _announce(bound, terminal)
            except (OSError, QedflowError) as error:
                warn(f"The console did not start: {error}")
        yield bound is not None


def _announce(bound: "BoundConsole", terminal: "Console") -> None:
    from qedflow.cli.terminal import say

    # Not the terminal's own opinion, which FORCE_COLOR changes.
    for line in bound.lines(private=terminal.file.isatty()):
        say(terminal, line)
