"""``qedflow run``."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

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
    Only,
    Papers,
    Premises,
    Preset,
    Referees,
    Restart,
    Split,
    StatementKey,
    Strategy,
    Work,
    context_flags,
    duration_of,
    overrides,
    reading,
    require_ids,
)
from qedflow.cli.starting import EarlySignals, carry_out
from qedflow.flows.alerts.refusals import alerting_refusal

if TYPE_CHECKING:
    from qedflow.flows.run.mirroring import Mirroring
    from qedflow.flows.run.opening import RunSpec


@alerting_refusal
def run(
    input: Annotated[
        str,
        typer.Argument(
            help="Problems: JSON, CSV, .xlsx, YAML, Parquet, .tex, .md, .lean or a folder. May be s3://."
        ),
    ],
    out: Annotated[
        str,
        typer.Option(
            metavar="DIR",
            help="The output folder, or s3://BUCKET/PATH. A run that is already there is resumed.",
        ),
    ],
    deadline: Deadline = None,
    preset: Preset = None,
    strategy: Strategy = None,
    export: Annotated[
        str | None, typer.Option(help="The least that counts as an answer: accepted, partial or draft.")
    ] = None,
    only: Only = None,
    context: Context = None,
    paper: Papers = None,
    premise: Premises = None,
    offline: Offline = False,
    contest: Contest = False,
    restart: Restart = None,
    extend: Extend = None,
    work: Work = None,
    split: Split = False,
    statement_key: StatementKey = None,
    id_key: IdKey = None,
    model: Model = None,
    referee: Referees = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Look for proofs of the problems in INPUT."""
    started_at, signals = time.time(), EarlySignals(contest)
    flags = overrides(
        preset,
        model,
        referee,
        deadline=deadline,
        strategy=strategy,
        export=export,
        offline=offline,
        contest=contest,
    ) | reading(split, statement_key, id_key)
    spec, warnings, mirroring = read_spec(
        input,
        out,
        flags,
        config,
        started_at,
        extend,
        only or (),
        restart or (),
        work,
        (context, paper, premise),
    )
    carry_out(spec, warnings, json, signals, mirroring)


def read_spec(
    input: str,
    out: str,
    flags: dict[str, Any],
    config: Path | None,
    started_at: float,
    extend: str | None,
    only: Sequence[str] = (),
    restart: Sequence[str] = (),
    work: Path | None = None,
    context: Sequence[list[str] | None] = (None, None, None),
) -> tuple["RunSpec", Sequence[str], "Mirroring | None"]:
    """What the options ask for, the warnings about it, and the link to S3 if ``out`` is there."""
    from qedflow.cli.locations import local_input, local_output
    from qedflow.core.config.loading import (
        CONFIG_NAME,
        find_config,
        load_settings,
        shadowed,
        variables_in_force,
    )
    from qedflow.core.problems.reader import read_problems
    from qedflow.core.steering.inbox import FolderInbox
    from qedflow.core.steering.statements import added_problems
    from qedflow.flows.run.opening import RunSpec

    path = find_config(config, os.environ)
    settings = load_settings(path, os.environ, flags)
    folder, mirroring = local_output(out, work, restart, contest=settings.run.contest)
    source = local_input(input, folder, contest=settings.run.contest)
    problem_set = read_problems(source, settings.input, repair=settings.run.contest)
    named = (*only, *restart)
    added = added_problems(FolderInbox(folder).read())
    require_ids(source, (*problem_set.problems, *added.values()), named)
    ids = [*(problem.id for problem in problem_set.problems), *added]
    sources, unknown = context_flags(settings, ids, context)
    spec = RunSpec(
        input=source.absolute(),
        folder=folder,
        problems=[problem for problem in problem_set.problems if not only or problem.id in named],
        settings=settings,
        config=path or Path(CONFIG_NAME).absolute(),
        started_at=started_at,
        overrides=flags,
        variables=variables_in_force(path, os.environ, flags),
        only=tuple(dict.fromkeys(named)) if only else (),
        context=sources,
        restart=restart,
        extend=None if extend is None else duration_of("--extend", extend),
    )
    return spec, (*problem_set.warnings, *unknown, *shadowed(path, os.environ)), mirroring
