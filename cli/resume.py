"""``qedflow resume``."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from qedflow.cli.options import (
    Config,
    Context,
    Extend,
    Json,
    Model,
    Papers,
    Premises,
    Referees,
    Restart,
    Work,
    context_flags,
    duration_of,
    overrides,
)
from qedflow.cli.starting import EarlySignals, carry_out
from qedflow.core.errors import InputError
from qedflow.flows.alerts.refusals import alerting_refusal

if TYPE_CHECKING:
    from qedflow.core.config.settings import Settings
    from qedflow.core.problems.problem import Problem
    from qedflow.reports.data.view import RunView


@alerting_refusal
def resume(
    folder: Annotated[
        str, typer.Argument(metavar="DIR", help="A run's output folder, or its s3:// address.")
    ],
    restart: Restart = None,
    extend: Extend = None,
    work: Work = None,
    context: Context = None,
    paper: Papers = None,
    premise: Premises = None,
    model: Model = None,
    referee: Referees = None,
    config: Config = None,
    trust: Annotated[
        bool,
        typer.Option("--trust", help="Use the addresses, variables, paths and agent that the folder names."),
    ] = False,
    json: Json = False,
) -> None:
    """Continue a run that has stopped. It keeps the flags and variables that it last had."""
    signals = EarlySignals(contest=False)

    from qedflow.cli.locations import local_output
    from qedflow.core.config.loading import named_config, variables_in_force
    from qedflow.core.config.own_start import dropped_command, remember_config, require_own
    from qedflow.core.config.reloading import merged, unchecked_settings
    from qedflow.flows.prefect.host import PARENT_VARIABLE
    from qedflow.flows.run.opening import RunSpec
    from qedflow.reports.data.view import RunView

    local, mirroring = local_output(folder, work, restart or (), must_exist=True)
    local.refuse_rehearsal()
    started_at, view, restart = time.time(), RunView(local), restart or []
    # Below qedflow serve, QEDFLOW_CONFIG is the file for new runs, not a choice for this one.
    named = named_config(config, {} if PARENT_VARIABLE in os.environ else os.environ)
    if named is not None:
        remember_config(view.manifest.run_id, named)
    flags = merged(view.manifest.overrides, overrides(None, model, referee))
    manifest = view.manifest.model_copy(update={"config": named or view.manifest.config, "overrides": flags})
    path = manifest.config if manifest.config.is_file() else None
    only = tuple(dict.fromkeys((*manifest.only, *restart))) if manifest.only else ()
    settings = unchecked_settings(manifest, os.environ)
    sources, _ = context_flags(settings, [it.id for it in manifest.problems], (context, paper, premise))
    if not trust:
        input = Path(os.path.realpath(manifest.input))
        reads_outside = restart and os.path.lexists(input) and not input.is_relative_to(local.root.resolve())
        require_own(manifest, settings, os.environ, sources, manifest.input if reads_outside else None)
    problems, warnings = _statements(view, restart, settings)
    warnings += dropped_command(manifest, settings)
    spec = RunSpec(
        input=manifest.input,
        resumed_run=manifest.run_id,
        folder=view.folder,
        problems=[problem for problem in problems if not only or problem.id in only],
        settings=settings,
        config=manifest.config,
        started_at=started_at,
        overrides=manifest.overrides,
        variables=variables_in_force(path, os.environ, manifest.overrides, manifest.variables),
        only=only,
        context=tuple(dict.fromkeys((*manifest.context, *sources))),
        restart=restart,
        extend=None if extend is None else duration_of("--extend", extend),
    )
    warnings += [p.damage for p in view.problems.values() if p.damage and p.id not in restart]
    if manifest.had_config and path is None:
        warnings.append(f"{manifest.config} is gone, so its settings stay. --config names another file.")
    carry_out(spec, warnings, json, signals, mirroring)


def _statements(
    view: "RunView", restart: Sequence[str], settings: "Settings"
) -> tuple[list["Problem"], list[str]]:
    """From the journals, but from the input for those to restart. Also what to tell the user about that."""
    from qedflow.core.problems.reader import read_problems
    from qedflow.core.steering.instructions import Verb
    from qedflow.core.steering.statements import added_problems
    from qedflow.flows.run.closing import restart_command

    ids, input = [listed.id for listed in view.manifest.problems], view.manifest.input
    if unknown := [name for name in restart if name not in ids]:
        known = ", ".join(map(repr, ids[:20]))
        raise InputError(f"{view.folder.root} has no problem {unknown[0]!r}. Its ids are {known}.")
    found = {p.id: p.state.opening.problem for p in view.problems.values() if p.state.opening}
    current: dict[str, Problem] = {}
    try:
        if input.exists():
            options = view.settings.input.model_copy(update={"figures": settings.input.figures})
            read = read_problems(input, options, repair=view.settings.run.contest)
            current = {problem.id: problem for problem in read.problems}
    except (InputError, OSError):
        if restart:  # It may be half corrected, so the old statement is not what is wanted.
            raise
    # What a person has added or replaced is in the inbox, and not in the input.
    told, notes = view.instructions, []
    for change in (it for it in told if it.verb is Verb.REPLACE):
        found[change.statements[0].id] = current[change.statements[0].id] = change.statements[0]
    current = added_problems(told) | current
    for name in dict.fromkeys(restart):
        if name in current:
            if name in found and found[name].latex != current[name].latex:
                notes.append(f"{name!r} restarts on its new statement in {input}.")
            elif input.is_relative_to(view.folder.state):
                notes.append(
                    f"{name!r} restarts on the input as it was last downloaded. For a statement that was "
                    "corrected in S3, give qedflow run the input, the same --out and the same --restart."
                )
            found[name] = current[name]
            continue
        lack = f"{input} no longer has it" if input.exists() else f"{input} is gone"
        advice = "give qedflow run the input, this folder as --out, and the same --restart."
        if name not in found:
            raise InputError(
                f"The statement of {name!r} was lost with its journal, and {lack}. Put that back, or {advice}"
            )
        notes.append(f"{name!r} restarts on its old statement, since {lack}. For another statement, {advice}")
    if changed := [n for n in found if n in current and found[n].latex.split() != current[n].latex.split()]:
        notes.append(
            f"{input} has changed, and this run keeps the old statement of {', '.join(map(repr, changed))}. "
            f"To start again on the new: {restart_command(view, changed, time.time())}"
        )
    return [found[name] for name in ids if name in found], notes
