"""``qedflow run`` and ``qedflow resume``."""

import os
import shlex
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from qedflow.cli.options import (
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
    duration_of,
    overrides,
    reading,
    require_ids,
)
from qedflow.core.errors import DiskFullError, InputError
from qedflow.flows.alerts.refusals import alerting_refusal

if TYPE_CHECKING:
    from qedflow.core.config.settings import Settings
    from qedflow.core.problems.problem import Problem
    from qedflow.flows.run.mirroring import Mirroring
    from qedflow.flows.run.opening import RunSpec
    from qedflow.reports.data.view import RunView

Extend = Annotated[str | None, typer.Option(help="Move the deadline by this much, such as 2h.")]
Restart = Annotated[
    list[str] | None, typer.Option(metavar="ID", help="Set this problem's journal aside. May repeat.")
]
Work = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The local folder of a run in S3. Default: in your cache.")
]

_BLANKS_SECONDS = 5


class _EarlySignals:
    """SIGTERM and Ctrl-C until the supervisor takes over. They wait for the blanks, though not for long.

    As PID 1, a process with no handler would ignore them.
    """

    def __init__(self, contest: bool) -> None:
        self.contest = contest
        self._received: int | None = None
        self._obeying = False
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._receive)

    def obey(self, *_: object) -> None:
        self._obeying = True
        if self._received is not None:
            os._exit(0 if self.contest else 128 + self._received)

    def _receive(self, number: int, _: object) -> None:
        again, self._received = self._received is not None, number
        if self._obeying or again:
            self.obey()
        signal.signal(signal.SIGALRM, self.obey)
        signal.alarm(_BLANKS_SECONDS)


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
    started_at, signals = time.time(), _EarlySignals(contest)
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
    _carry_out(spec, warnings, json, signals, mirroring)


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
    signals = _EarlySignals(contest=False)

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
    _carry_out(spec, warnings, json, signals, mirroring)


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


@contextmanager
def _full_disk_is_bad_input(root: Path) -> Iterator[None]:
    try:
        yield
    except DiskFullError as error:
        raise InputError(
            f"The disk of {root} is full. {error} Free some space, or choose another --out."
        ) from error


def _carry_out(
    spec: "RunSpec",
    warnings: Sequence[str],
    json: bool,
    signals: _EarlySignals,
    mirroring: "Mirroring | None",
) -> None:
    from qedflow.flows.run.opening import claim_folder

    signals.contest = spec.settings.run.contest
    spec = replace(spec, mirror_address=str(mirroring.location)) if mirroring else spec
    with _full_disk_is_bad_input(spec.folder.root), claim_folder(spec) as claimed, ExitStack() as stack:
        # The blanks are on disk. Only now is there time for the slower imports.
        signals.obey()
        from qedflow.cli.terminal import TerminalWatcher, make_console, print_results, say
        from qedflow.cli.ui import console_beside

        console = make_console(stderr=json)
        config = spec.own_config
        had_console = stack.enter_context(console_beside(spec.folder, spec.settings, config, console))

        import asyncio

        from qedflow.core.journal.records import Phase
        from qedflow.flows.backends.prefect import local_backend, retry_advice
        from qedflow.flows.run.closing import restart_command
        from qedflow.flows.run.ending import RunEnd
        from qedflow.flows.run.run import Run
        from qedflow.flows.run.supervisor import supervise

        async def work() -> Run:
            async with run_end, Run.open(claimed, watcher, mirroring) as run:
                run_end.watch(run)
                async with local_backend(run) as backend:
                    run_end.cause = await supervise(run, backend, run.steering)
            return run

        for warning in warnings:
            say(make_console(stderr=True), warning, "yellow")
        watcher = TerminalWatcher(console)
        if mirroring is not None:
            say(console, f"Working in {spec.folder.root}, mirrored to {mirroring.location}.")
        with watcher.showing():
            run_end = RunEnd(spec, mirroring)
            end = asyncio.run(work())
    print_results(console, end.view)
    if had_console:
        say(console, f"To open the console again: {shlex.join(['qedflow', 'ui', str(spec.folder.root)])}")
    # A problem's own process has only a log to tell.
    unseen = (it for problem in end.view.problems.values() for it in problem.state.context.unseen.values())
    for notice in dict.fromkeys(it.notice for it in unseen):
        say(console, notice, "yellow")
    for copy in sorted(spec.folder.files.copies() - claimed.earlier_copies):
        say(console, f"A file that was not as qedflow wrote it is kept as {copy}", "yellow")
    if damaged := [problem.id for problem in end.view.problems.values() if problem.damage is not None]:
        # The table folds its reasons, and a command must be on one line to be copied.
        command = restart_command(end.view, damaged, time.time())
        if mirroring is not None:
            local = shlex.quote(str(spec.folder.root))
            command = command.replace(local, f"{shlex.quote(str(mirroring.location))} --work {local}", 1)
        say(console, f"To start the damaged problems again: {command}")
    for line in retry_advice(end):
        say(console, line, "yellow")
    if json:
        print(spec.folder.read_results().model_dump_json(indent=1))
    if not spec.settings.run.contest:
        failed = any(end.view.problems[problem.stem].phase is Phase.FAILED for problem in claimed.problems)
        failed |= bool(damaged) or not run_end.succeeded
        raise typer.Exit(128 + end.signal if end.signal else int(failed))
