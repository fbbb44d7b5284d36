"""``qedflow rehearse``: a whole run in virtual time, before any of it is paid for."""

import itertools
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from qedflow.cli.options import (
    Config,
    Contest,
    Deadline,
    IdKey,
    Json,
    Model,
    Only,
    Preset,
    Referees,
    Split,
    StatementKey,
    Strategy,
    overrides,
    reading,
    require_ids,
)
from qedflow.core.errors import InputError

if TYPE_CHECKING:
    from qedflow.evals.rehearsal.forecast import Forecast
    from qedflow.serving.sglang.profiles import Profile


def rehearse(
    input: Annotated[Path, typer.Argument(help="Problems, as for qedflow run.")],
    out: Annotated[
        Path | None, typer.Option(help="The output folder. Default: a new one, or none with --json.")
    ] = None,
    deadline: Deadline = None,
    preset: Preset = None,
    strategy: Strategy = None,
    only: Only = None,
    contest: Contest = False,
    seed: Annotated[int, typer.Option(help="The same seed gives the same rehearsal.")] = 0,
    outage: Annotated[
        list[str] | None,
        typer.Option(metavar="NODE@TIME[+LENGTH]", help="Lose a node, such as 2@6h or 1@6h+15m. May repeat."),
    ] = None,
    profile: Annotated[
        str | None, typer.Option(help="The nodes' launch profile. Default: the inventory's, or b300-wide.")
    ] = None,
    inventory: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Take the profile from this inventory.")
    ] = None,
    changes: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change a setting of the profile. May repeat."),
    ] = None,
    kv_tokens: Annotated[
        int | None, typer.Option(min=1, help="Each node's KV pool, in place of the profile's estimate.")
    ] = None,
    solve_rate: Annotated[float | None, typer.Option(help="The share of solvable problems (0.6).")] = None,
    miss_rate: Annotated[float | None, typer.Option(help="How often a referee misses a flaw (0.4).")] = None,
    false_alarm_rate: Annotated[
        float | None, typer.Option(help="How often a referee objects to a sound proof (0.1).")
    ] = None,
    adjudicator_error: Annotated[float | None, typer.Option(help="How often one errs (0.1).")] = None,
    split: Split = False,
    statement_key: StatementKey = None,
    id_key: IdKey = None,
    model: Model = None,
    referee: Referees = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Simulate a whole run quickly, without calling a model."""
    from qedflow.core.config.loading import find_config
    from qedflow.core.output.folder import OutputFolder
    from qedflow.core.problems.reader import read_problems
    from qedflow.evals.rehearsal import run as rehearsal
    from qedflow.evals.rehearsal.folder import check_folder, write_folder
    from qedflow.evals.rehearsal.forecast import forecast
    from qedflow.evals.rehearsal.scenario import MODEL, NodeOutage, Scenario, rehearsal_settings

    rates = _rates(
        solve_rate=solve_rate,
        miss_rate=miss_rate,
        false_alarm_rate=false_alarm_rate,
        adjudicator_error=adjudicator_error,
    )
    flags = overrides(
        preset, model, referee, deadline=deadline, strategy=strategy, contest=contest
    ) | reading(split, statement_key, id_key)
    scenario = Scenario(
        rehearsal_settings(find_config(config, os.environ), os.environ, flags),
        MODEL.model_copy(update={"seed": seed, **rates}),
        _profile(profile, inventory, changes or []),
        kv_tokens,
        tuple(map(NodeOutage.parse, outage or ())),
    )
    if any(it.after >= scenario.settings.run.deadline for it in scenario.outages):
        raise InputError("--outage comes after the run ends. Give an earlier time, or a longer --deadline.")
    problem_set = read_problems(input, scenario.settings.input, repair=scenario.settings.run.contest)
    require_ids(input, problem_set.problems, only or ())
    problems = [problem for problem in problem_set.problems if not only or problem.id in only]
    if in_lean := next((problem.id for problem in problems if problem.in_lean), None):
        raise InputError(f"{in_lean!r} is a Lean problem, which cannot be rehearsed. Leave it out.")
    folder = None if out is None and json else OutputFolder((out or _new_folder()).absolute())
    try:
        if folder is not None:
            check_folder(folder, problems)
            folder.root.mkdir(parents=True, exist_ok=True)
        with rehearsal.rehearse(problems, scenario) as played:
            figures = forecast(played)
            if folder is not None:
                write_folder(folder, played, figures, input)
    except OSError as error:
        raise InputError(
            f"Cannot write to {error.filename}: {error.strerror}. Choose another --out."
        ) from error
    if json:
        print(figures.model_dump_json(indent=1))
    else:
        _show(figures)
    if folder is not None:
        print(f"The simulated run and its report.html are in {folder.root}", file=sys.stderr)
    raise typer.Exit(int(figures.failed > 0 and not scenario.settings.run.contest))


def _profile(name: str | None, inventory: Path | None, changes: list[str]) -> "Profile":
    from qedflow.evals.rehearsal.hardware import DEFAULT_PROFILE
    from qedflow.infra.nodes.inventory import load_inventory
    from qedflow.serving.sglang.profiles import load_profile

    if inventory and not (name := name or load_inventory(inventory).profile):
        raise InputError(f"{inventory} names no profile. Give --profile, as you would to qedflow nodes up.")
    return load_profile(name or DEFAULT_PROFILE, changes)


def _rates(**given: float | None) -> dict[str, float]:
    rates = {name: rate for name, rate in given.items() if rate is not None}
    for name, rate in rates.items():
        if not 0 <= rate <= 1:
            raise InputError(f"--{name.replace('_', '-')} is {rate:g}. Give a share from 0 to 1.")
    return rates


def _new_folder() -> Path:
    return next(path for n in itertools.count(1) if not (path := Path(f"rehearsal-{n}")).exists())


def _show(figures: "Forecast") -> None:
    from qedflow.cli.terminal import SIMULATED, cell, make_console, plain_table, say
    from qedflow.reports.data.results import Result
    from qedflow.reports.data.tokens import count_text, usd_text

    console = make_console()
    table = plain_table("Problem", "State", "Answer", "Accepted after", "Output tokens", "Reason")
    for problem in figures.problems:
        answer = Result(problem.answer, problem.outcome).word + f" ({problem.truth})" * bool(problem.truth)
        took = "" if problem.hours_to_acceptance is None else f"{problem.hours_to_acceptance:.1f} h"
        row = (problem.id, problem.state, answer, took, count_text(problem.output_tokens), problem.reason)
        table.add_row(*map(cell, row))
    console.print(table)
    lines = [
        "",
        f"{figures.strategy}, {figures.hours:.1f} hours: {figures.accepted} of {len(figures.problems)} "
        f"accepted, {figures.wrongly_accepted} wrongly.",
        *(
            f"Node {number}: {node.slot_use:.0%} of {node.slots} slots busy, {node.tokens_per_s:,.0f} output "
            f"tokens/s, {node.kv_use:.0%} of the KV pool held, {node.retractions:,} retractions."
            for number, node in enumerate(figures.nodes, 1)
        ),
        f"Attempts: {', '.join(f'{count:,} {name}' for name, count in figures.attempts.items()) or 'none'}.",
        f"Tokens: {count_text(figures.input_tokens)} input ({figures.cache_share:.0%} cached), "
        f"{count_text(figures.output_tokens)} output; {figures.uncached_per_output:.2f} uncached per output.",
    ]
    if figures.earlier_turns_cached is not None:
        lines.append(
            f"Continuing conversations had {figures.earlier_turns_cached:.1%} of their turns cached."
        )
    lines.append(
        f"Cost: {usd_text(figures.token_usd)} by the token, {usd_text(figures.gpu_usd)} by GPU-hour."
    )
    if found := figures.bottleneck:
        lines.append(f"Bottleneck: {found.name.replace('_', ' ')}. {found.evidence} {found.cure}")
    for line in (*lines, ""):
        say(console, line)
    for assumption in figures.assumptions:
        say(console, assumption, "dim")
    say(console, SIMULATED, "yellow")
