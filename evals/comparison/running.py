"""From an experiment, or from finished runs, to a comparison."""

import asyncio
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from qedflow.core.config.loading import CONFIG_NAME, variables_in_force
from qedflow.core.config.settings import Settings
from qedflow.core.errors import ConfigError, InputError, JournalError
from qedflow.core.output.folder import OutputFolder
from qedflow.core.problems.problem import Problem
from qedflow.evals.comparison.experiment import Cell, Experiment
from qedflow.evals.comparison.summary import Comparison, summarise
from qedflow.evals.comparison.tally import Tally, statements, tally
from qedflow.evals.comparison.traits import Traits
from qedflow.evals.grading.answers import read_references
from qedflow.evals.grading.marking import grade_folder, read_grades
from qedflow.flows.alerts.alerter import Alerter
from qedflow.flows.alerts.events import Ending, calls_of
from qedflow.flows.alerts.on_end import missing_program, working_folder
from qedflow.flows.run.opening import RunSpec
from qedflow.flows.run.probing import probe_endpoints
from qedflow.flows.run.series import Series, SeriesTimings
from qedflow.flows.strategies.registry import require_strategy
from qedflow.reports.data.view import RunView
from qedflow.serving.client.preflight import fatal_fault
from qedflow.tools.latex.compiler import require_tex

Tell = Callable[[str], None]


def run_folder(out: Path, cell: Cell, repeat: int) -> OutputFolder:
    return OutputFolder(out / "runs" / cell.folder_name(repeat))


def require_unchanged(experiment: Experiment, out: Path) -> None:
    """Levels and repeats may be added, and endpoints moved. A run that has begun must stay what it was."""
    if OutputFolder(out).manifest.exists():
        raise InputError(f"{out} is a run's output folder. Choose another --out.")
    for cell, repeat in experiment.runs:
        if (folder := run_folder(out, cell, repeat)).manifest.exists():
            view = RunView(folder)
            known = {problem.id: problem for problem in statements(view)}
            was = [known.get(p.id) or _stated(experiment, p.id) for p in view.problems.values()]
            then = Traits.of(view.settings, filter(None, was), view.settings.run.deadline)
            now = Traits.of(cell.settings, experiment.problems, cell.settings.run.deadline)
            apart = [f"{f} ({then.factors[f]} against {now.factors[f]})" for f in then.factors_apart(now)]
            if apart := apart + then.others_apart(now):
                raise ConfigError(
                    f"{folder.root} began under another experiment. Then and now differ in "
                    f"{', '.join(apart[:8])}. Undo the change, or choose another --out."
                )


def _stated(experiment: Experiment, name: str) -> Problem | None:
    """A damaged journal has lost its statement, which is no change to the experiment."""
    return next((problem for problem in experiment.problems if problem.id == name), None)


def run_cells(experiment: Experiment, out: Path, tell: Tell) -> int | None:
    """Returns the signal that ended it early, if one did. The caller holds the folder's run lock."""
    require_unchanged(experiment, out)
    if experiment.references:
        read_references(experiment.references, experiment.problems)
    specs = [
        RunSpec(
            input=experiment.input,
            folder=run_folder(out, cell, repeat),
            problems=experiment.problems,
            settings=cell.settings,
            config=experiment.config or out / CONFIG_NAME,
            started_at=0,
            overrides=cell.overrides,
            variables=variables_in_force(experiment.config, os.environ, cell.overrides),
        )
        for cell, repeat in experiment.runs
    ]
    series = Series(OutputFolder(out), tell)
    if left := series.left_of(specs):
        require_tex()
        if missing := missing_program(
            left[0].settings.run.on_end, working_folder(experiment.config), os.environ
        ):
            raise ConfigError(missing)
        for spec in left:
            require_strategy(spec.settings)
        asyncio.run(
            _require_endpoints([*(spec.settings for spec in left), experiment.grading.for_role("grade")])
        )
        asyncio.run(series.run(specs))
    return series.signal


async def _require_endpoints(uses: Sequence[Settings]) -> None:
    """Before the first cell is paid for, and not when the last one needs it."""
    for settings in {tuple(settings.endpoints_in_use): settings for settings in uses}.values():
        if fault := fatal_fault(await probe_endpoints(settings)):
            raise ConfigError(fault)


def compare_cells(experiment: Experiment, out: Path, tell: Tell) -> Comparison:
    """Grading waits for the last cell, so that it takes no cell's slots."""
    cells: dict[str, list[Tally]] = {cell.name: [] for cell in experiment.cells}
    timings, notes = SeriesTimings.read(OutputFolder(out)), []
    for cell, repeat in experiment.runs:
        root = run_folder(out, cell, repeat).root
        if crowded := timings.of(OutputFolder(root)).crowded:
            notes.append(f"{root.name} started while others were using {', '.join(crowded)}.")
        tell(f"Grading {root.name}.")
        try:
            grades = asyncio.run(grade_folder(root, experiment.grading, references=experiment.references))
        except JournalError as error:
            grades = None
            notes.append(f"{root.name} could not be graded. {error}")
        cells[cell.name].append(tally(root, grades))
    ours = {cell.folder_name(repeat) for cell, repeat in experiment.runs}
    if gone := [name for name in timings.runs if name not in ours]:
        notes.append(f"These runs are no longer in the experiment, and are left out: {', '.join(gone)}.")
    return summarise(experiment.path.stem, cells, notes)


def end_experiment(experiment: Experiment, out: Path, *, complete: bool) -> bool:
    """``run.on_end``, once for all the runs and after their grading. False if it failed."""
    alerter = Alerter(OutputFolder(out), experiment.grading, experiment.config)
    if not experiment.grading.run.on_end:
        return True
    views = [RunView(run_folder(out, cell, repeat)) for cell, repeat in experiment.runs]
    alerter.simulated = any(view.simulated for view in views)
    ending = Ending.FINISHED if complete else Ending.FAILED
    return asyncio.run(alerter.conclude(ending, sum(map(calls_of, views))))


def compare_runs(
    roots: Sequence[Path], grading: Callable[[], Settings], references: Path | None, regrade: bool, tell: Tell
) -> Comparison:
    """Runs that are alike in everything count as repeats of one cell."""
    seen: dict[str, Path] = {}
    for root in roots:
        folder = OutputFolder(root)
        run_id = folder.read_manifest().run_id
        if run_id in seen:
            raise InputError(f"{seen[run_id]} and {root} are the same run. Name it once.")
        if folder.run_lock().holder() is not None:
            raise InputError(f"{root} is still running. Wait for it, or leave it out.")
        seen[run_id] = root
    groups: list[list[Tally]] = []
    for root in roots:
        grades = None if regrade or references else read_grades(root)
        if grades is None or any(answer.marks is None for answer in grades.answers):
            tell(f"Grading {root}.")
            grades = asyncio.run(grade_folder(root, grading(), references=references))
        run = tally(root.absolute(), grades)
        if alike := next((group for group in groups if group[0].traits == run.traits), None):
            alike.append(run)
        else:
            groups.append([run])
    above = os.path.commonpath([os.path.normpath(root.absolute().parent) for root in roots])
    return summarise("Runs compared", {os.path.relpath(group[0].root, above): group for group in groups})
