"""``qedflow schedule``."""

import json as jsonlib
import os
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, tzinfo
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from qedflow.cli.options import (
    SERVED_FOLDER,
    Config,
    Contest,
    Context,
    Deadline,
    IdKey,
    Json,
    Model,
    Offline,
    Only,
    Papers,
    Premises,
    Preset,
    Referees,
    Split,
    StatementKey,
    Strategy,
    context_flags,
    overrides,
    reading,
    require_ids,
)
from qedflow.core.errors import InputError

if TYPE_CHECKING:
    from qedflow.flows.prefect.schedules import Scheduled, Schedules

T = TypeVar("T")


def schedule(
    input: Annotated[
        Path | None, typer.Argument(help="The problems. They are read when the run starts.")
    ] = None,
    at: Annotated[str | None, typer.Option(help='Start once, at a time like "2027-01-05 18:00".')] = None,
    cron: Annotated[str | None, typer.Option(help='Start again and again, as in "0 18 * * fri".')] = None,
    timezone: Annotated[
        str | None, typer.Option("--timezone", "--tz", help="Such as Europe/Zurich. Default: this machine's.")
    ] = None,
    out: Annotated[
        Path, typer.Option(help="The folder of qedflow serve. Each start gets a new folder in it.")
    ] = SERVED_FOLDER,
    list_all: Annotated[bool, typer.Option("--list", help="List what is scheduled.")] = False,
    cancel: Annotated[str | None, typer.Option(metavar="ID", help="Cancel a schedule.")] = None,
    deadline: Deadline = None,
    preset: Preset = None,
    strategy: Strategy = None,
    only: Only = None,
    context: Context = None,
    paper: Papers = None,
    premise: Premises = None,
    offline: Offline = False,
    contest: Contest = False,
    split: Split = False,
    statement_key: StatementKey = None,
    id_key: IdKey = None,
    model: Model = None,
    referee: Referees = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Have qedflow serve start a run later. Its clock starts when it starts."""
    import asyncio

    from qedflow.cli.terminal import warn
    from qedflow.core.config.loading import find_config, load_settings
    from qedflow.core.context.sources import as_flags
    from qedflow.core.problems.reader import read_problems
    from qedflow.flows.alerts.sending import require_addresses
    from qedflow.flows.prefect.schedules import Scheduled, find_zone, next_firing, parse_start
    from qedflow.flows.run.context import describe, gather_context
    from qedflow.flows.strategies.registry import require_strategy

    zone, now = find_zone(timezone), datetime.now(UTC)
    if sum(choice is not None for choice in (at, cron, cancel, list_all or None)) != 1:
        raise InputError("Give one of --at, --cron, --list and --cancel.")
    if list_all:
        return _print(_with_schedules(out, lambda s: s.all(now)), "", zone, json)
    if cancel is not None:
        return _print([_with_schedules(out, lambda s: s.cancel(cancel, now))], "Cancelled ", zone, json)
    if input is None:
        raise InputError("Name the problems to run: qedflow schedule INPUT --at ...")

    # Whatever can be refused is refused now, while someone is there to read it.
    start = parse_start(at, zone, now) if at is not None else next_firing(cron or "", zone, now)
    path = find_config(config, os.environ)
    settings = load_settings(
        path,
        os.environ,
        overrides(preset, model, referee, deadline=deadline, strategy=strategy, contest=contest)
        | reading(split, statement_key, id_key),
    )
    require_strategy(settings)
    require_addresses(settings.notify)
    problems = read_problems(input, settings.input, repair=settings.run.contest).problems
    require_ids(input, problems, only or ())
    sources, unknown = context_flags(settings, [it.id for it in problems], (context, paper, premise))
    warn(*unknown, *describe(asyncio.run(gather_context(settings, sources, problems, strict=True))))
    given = {
        "input": str(input.absolute()),
        "deadline": deadline,
        "preset": preset,
        "strategy": strategy,
        "model": model,
        "referees": referee,
        "config": path and str(path),
        "only": only,
        "offline": offline,
        "contest": contest,
        "split": split,
        "statement_key": statement_key,
        "id_key": id_key,
        **as_flags(sources),
    }
    parameters = {name: value for name, value in given.items() if value}
    made = _with_schedules(
        out, lambda s: s.repeating(cron, zone, parameters) if cron else s.once(start, parameters)
    )
    return _print([Scheduled(made, start, cron, zone.key, parameters)], "Scheduled ", zone, json)


def _with_schedules(out: Path, action: Callable[["Schedules"], Awaitable[T]]) -> T:
    import asyncio
    from contextlib import aclosing

    from qedflow.cli.terminal import warn
    from qedflow.core.output.folder import OutputFolder
    from qedflow.flows.prefect.schedules import Schedules
    from qedflow.flows.prefect.served import wait_for_served

    folder = OutputFolder(out.absolute())
    served = wait_for_served(folder, lambda: warn("Waiting for qedflow serve to finish starting."))
    if served is None:
        raise InputError(
            f"Nothing is serving {out}. Start qedflow serve {out} and wait for its address, "
            "or name the served folder with --out."
        )

    async def act() -> T:
        async with aclosing(served.api(folder, os.environ)) as api:
            return await action(Schedules(api, served.deployment))

    return asyncio.run(act())


def _print(schedules: list["Scheduled"], verb: str, zone: tzinfo, json: bool) -> None:
    from qedflow.cli.terminal import make_console, say

    if json:
        rows = [vars(s) | {"next_start": s.next_start and s.next_start.isoformat()} for s in schedules]
        print(jsonlib.dumps(rows[0] if verb else rows, indent=1))
        return
    for item in schedules:
        when = f"{item.next_start.astimezone(zone):%a %Y-%m-%d %H:%M %Z}" if item.next_start else "see the UI"
        when += f", then {item.cron} ({item.timezone})" if item.cron else ""
        say(make_console(), f"{verb}{item.id[-8:]}  {when}  {item.parameters.get('input', '')}")
    if not schedules:
        print("Nothing is scheduled.")
