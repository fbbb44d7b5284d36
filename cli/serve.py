"""``qedflow serve``."""

import os
from pathlib import Path
from typing import Annotated

import typer

from qedflow.cli.options import SERVED_FOLDER, Config


def serve(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="A run's output folder, or a folder for scheduled runs.")
    ] = SERVED_FOLDER,
    host: Annotated[str, typer.Option(help="Beyond loopback, QEDFLOW_PASSWORD must be set.")] = "127.0.0.1",
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="Default: prefect.port.")] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Answer to this host name too. May repeat.")
    ] = None,
    config: Config = None,
) -> None:
    """Keep a web page open for scheduling runs and retrying problems."""
    import asyncio

    from qedflow.cli.terminal import TerminalWatcher, make_console, say
    from qedflow.cli.ui import console_beside
    from qedflow.core.config.loading import CONFIG_NAME, find_config, load_settings, named_config
    from qedflow.core.config.own_start import config_for_new_runs, remember_config
    from qedflow.core.errors import InputError
    from qedflow.core.output.folder import OutputFolder
    from qedflow.flows.prefect.host import Address
    from qedflow.flows.prefect.serve import require_password, serve_folder

    served, console = OutputFolder(folder.absolute()), make_console()
    beside = served.root / CONFIG_NAME
    path = find_config(config, os.environ) or (beside if beside.is_file() else None)
    adopted = named_config(config, os.environ)
    if adopted is not None and served.manifest.exists():
        remember_config(served.read_manifest().run_id, adopted)
    if adopted is None and served.manifest.exists():
        manifest = served.read_manifest()
        if not manifest.config.is_file():
            # A run that never had a file has nothing to do with one in the working folder.
            adopted = beside if beside.is_file() else path if manifest.had_config else None
    settings = load_settings(path, os.environ)
    path = config_for_new_runs(served, path, named_config(config, os.environ))
    address = Address(host, settings.prefect.port if port is None else port)
    require_password(address, os.environ)  # Before anything listens, the console included.

    def ready(url: str) -> None:
        edited = served.read_manifest().config if served.manifest.exists() else path
        say(console, f"Serving {served.root}" + (f". Settings are read from {edited}" if edited else ""))
        watcher.ui_ready(served, url)

    watcher = TerminalWatcher(console)
    with console_beside(served, settings, path, console), watcher.showing():
        watcher.ui_starting()
        try:
            asyncio.run(serve_folder(served, address, path, adopted, ready, allow_host or ()))
        except (PermissionError, FileExistsError, NotADirectoryError) as error:
            raise InputError(f"Cannot write to {folder}: {error.strerror}.") from error
