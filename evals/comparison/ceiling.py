"""An experiment's cells, and the most that their settings let them cost."""

from pathlib import Path

from qedflow.core.config.settings import Settings
from qedflow.core.frozen import Frozen
from qedflow.core.output.folder import OutputFolder
from qedflow.core.scheduling.estimates import most_token_usd
from qedflow.evals.comparison.experiment import Experiment
from qedflow.evals.comparison.running import require_unchanged, run_folder
from qedflow.evals.comparison.traits import Traits
from qedflow.flows.run.series import SeriesTimings


class PlannedCell(Frozen):
    name: str
    factors: dict[str, str]
    finished: int
    most_usd: float | None
    """For one run."""


class ExperimentPlan(Frozen):
    cells: tuple[PlannedCell, ...]
    repeats: int
    runs: int
    problems: int
    most_seconds: float
    most_usd: float | None
    """Without the grading."""
    grader: str
    most_gradings: int


def plan(experiment: Experiment, out: Path) -> ExperimentPlan:
    require_unchanged(experiment, out)
    timings, repeats, problems = (
        SeriesTimings.read(OutputFolder(out)),
        experiment.repeats,
        len(experiment.problems),
    )
    cells = [
        PlannedCell(
            name=cell.name,
            factors=Traits.of(cell.settings, (), 0).factors,
            finished=sum(timings.of(run_folder(out, cell, n + 1)).finished for n in range(repeats)),
            most_usd=most_usd(cell.settings, problems),
        )
        for cell in experiment.cells
    ]
    ceilings, grading, runs = [cell.most_usd for cell in cells], experiment.grading, len(cells) * repeats
    return ExperimentPlan(
        cells=tuple(cells),
        repeats=repeats,
        runs=runs,
        problems=problems,
        most_seconds=runs * grading.run.deadline,
        most_usd=None if None in ceilings else repeats * sum(filter(None, ceilings)),
        grader=grading.endpoints[grading.endpoint_for("grade")].model,
        most_gradings=runs * problems * grading.grade.samples,
    )


def most_usd(settings: Settings, problems: int) -> float | None:
    """None if nothing bounds it: a price is missing, or no budget counts input tokens."""
    endpoints = [settings.endpoints[name] for name in settings.endpoints_in_use]
    rates: dict[str, float] = {}
    for endpoint in (endpoint for endpoint in endpoints if endpoint.rented):
        if endpoint.gpus is None or endpoint.gpu_hour_usd is None:
            return None
        rates |= dict.fromkeys(endpoint.base_url, endpoint.gpus * endpoint.gpu_hour_usd)
    rent = sum(rates.values()) * settings.run.deadline / 3600
    tokens = most_token_usd(settings, problems)
    unpriced = any(not endpoint.prices and not endpoint.rented for endpoint in endpoints)
    return None if unpriced or tokens is None else rent + tokens
