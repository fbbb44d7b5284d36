"""``qedflow pool``: a run on more than one machine."""

import os
import time
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from qedflow.cli.options import (
    Config,
    Contest,
    Context,
    Deadline,
    Extend,
    IdKey,
    Json,
    Model,
    Offline,
    Papers,
    Premises,
    Preset,
    Referees,
    Split,
    StatementKey,
    Strategy,
    duration_of,
    overrides,
    reading,
)
from qedflow.cli.run import read_spec
from qedflow.core.errors import ConfigError, InputError
from qedflow.flows.alerts.refusals import alerting_refusal

if TYPE_CHECKING:
    from qedflow.flows.prefect.api import PrefectApi

pool = typer.Typer(help="Spread a run over several machines, with a Prefect work pool.", no_args_is_help=True)

Pool = Annotated[str, typer.Option("--pool", help="A work pool of the server in PREFECT_API_URL.")]
_SHORTEST_LEASE = 5


@pool.command()
def deploy(
    name: Pool, image: Annotated[str | None, typer.Option(help="The image, for a Docker or ECS pool.")] = None
) -> None:
    """Register the problem flow on a work pool."""
    api = _prefect()
    import asyncio

    from qedflow.flows.backends.pool import flow

    asyncio.run(flow.deploy(api, name, image))
    print(f"Deployed to the work pool {name}.")


@pool.command()
@alerting_refusal
def run(
    input: Annotated[Path, typer.Argument(help="Problems, as for qedflow run.")],
    out: Annotated[str, typer.Option(help="s3://BUCKET/PREFIX. A run that is already there is resumed.")],
    name: Pool,
    deadline: Deadline = None,
    preset: Preset = None,
    strategy: Strategy = None,
    context: Context = None,
    paper: Papers = None,
    premise: Premises = None,
    offline: Offline = False,
    contest: Contest = False,
    extend: Extend = None,
    lease: Annotated[str, typer.Option(help="For how long a silent worker keeps its problem.")] = "60s",
    split: Split = False,
    statement_key: StatementKey = None,
    id_key: IdKey = None,
    model: Model = None,
    referee: Referees = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Run a problem set on a work pool, or resume it."""
    started_at, seconds, api = time.time(), duration_of("--lease", lease), _prefect()
    if seconds < _SHORTEST_LEASE:
        raise InputError(f"--lease: {lease} is too short to renew. Give at least {_SHORTEST_LEASE}s.")
    import asyncio

    from qedflow.cli.terminal import TerminalWatcher, make_console, print_results, say
    from qedflow.core.journal.records import Phase
    from qedflow.core.output.scratch import scratch_folder
    from qedflow.flows.backends.pool.coordinator import run_on_pool

    flags = overrides(
        preset, model, referee, deadline=deadline, strategy=strategy, offline=offline, contest=contest
    ) | reading(split, statement_key, id_key)
    console = make_console(stderr=json)
    with scratch_folder("pool") as scratch:
        spec, warnings, _ = read_spec(
            str(input), scratch, flags, config, started_at, extend, context=(context, paper, premise)
        )
        for warning in warnings:
            say(make_console(stderr=True), warning, "yellow")
        watcher = TerminalWatcher(console)
        with watcher.showing():
            end, succeeded = asyncio.run(run_on_pool(spec, out, api, name, seconds, watcher))
        print_results(console, end.view, out)
        results = spec.folder.read_results()
    if json:
        print(results.model_dump_json(indent=1))
    if not spec.settings.run.contest:
        failed = not succeeded or any(entry.state is Phase.FAILED for entry in results.problems)
        raise typer.Exit(128 + end.signal if end.signal else int(failed))


def _prefect() -> "PrefectApi":
    from qedflow.flows.prefect.api import PrefectApi

    if find_spec("psycopg") is None:
        raise ConfigError("qedflow pool needs PostgreSQL's driver. Install it with: pip install '.[pool]'")
    if not (url := os.environ.get("PREFECT_API_URL")):
        raise ConfigError("PREFECT_API_URL is not set. Set it to the server's address, ending in /api.")
    return PrefectApi(url, os.environ)
