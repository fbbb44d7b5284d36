"""An experiment file: an ``[experiment]`` table of factors, over settings that every cell shares."""

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import BeforeValidator, Field, ValidationError
from pydantic_core import ErrorDetails, to_jsonable_python

from qedflow.core.config.loading import as_overrides, load_settings
from qedflow.core.config.reloading import merged
from qedflow.core.config.schema import suggest
from qedflow.core.config.settings import BudgetSettings, Role, Section, Settings, leader_of
from qedflow.core.config.toml_file import read_toml
from qedflow.core.errors import ConfigError
from qedflow.core.frozen import sha256
from qedflow.core.problems.problem import Problem
from qedflow.core.problems.reader import read_problems
from qedflow.evals.comparison.traits import BARE, SAME
from qedflow.flows.strategies.registry import find_strategy

MOST_RUNS = 1000

T = TypeVar("T")
Levels = Annotated[list[T], BeforeValidator(lambda v: v if isinstance(v, list) else [v]), Field(min_length=1)]


class Design(Section):
    """A factor that is left out stays as the settings have it."""

    problems: Annotated[str, Field(min_length=1)]
    references: Annotated[str, Field(min_length=1)] | None = None
    repeats: Annotated[int, Field(ge=1, le=100)] = 1
    models: Levels[str] | None = None
    strategies: Levels[str] | None = None
    referees: Levels[str] | None = None
    tools: Levels[bool] | None = None
    reasoning: Levels[Literal["passed", "dropped"]] | None = None


@dataclass(frozen=True)
class Cell:
    name: str
    """It does not depend on the other cells, so that an experiment can grow."""
    overrides: dict[str, Any]
    settings: Settings

    def folder_name(self, repeat: int) -> str:
        plain = re.sub(r"[^a-z0-9_.-]+", "-", self.name)[:80].lstrip(".-")
        return f"{plain if plain == self.name else f'{plain}-{sha256(self.name)[:6]}'}.{repeat}"


@dataclass(frozen=True)
class Experiment:
    path: Path
    config: Path | None
    input: Path
    problems: tuple[Problem, ...]
    references: Path | None
    repeats: int
    cells: tuple[Cell, ...]
    grading: Settings
    warnings: tuple[str, ...]

    @property
    def runs(self) -> list[tuple[Cell, int]]:
        """Each repeat starts one cell later, so that no cell always finds the cache cold."""
        count = len(self.cells)
        return [(self.cells[(n + r) % count], r + 1) for r in range(self.repeats) for n in range(count)]


def read_experiment(
    path: Path, config: Path | None, environ: Mapping[str, str], flags: Mapping[str, Any] = {}
) -> Experiment:
    table = read_toml(path)
    design = _design(path, table.pop("experiment", None))
    shared = merged(to_jsonable_python(as_overrides(path, table)), flags)
    for name, endpoint in shared.get("endpoints", {}).items():
        if "api_key" in endpoint:
            raise ConfigError(
                f"{path}: endpoints.{name}.api_key would be copied into every run's folder. "
                "Put the key in a variable, and name that in api_key_env."
            )
    if {"urls", "heartbeat_url"} & shared.get("notify", {}).keys():
        raise ConfigError(
            f"{path}: the addresses in [notify] would be copied into every run's folder. "
            "Put them in qedflow.toml, or in variables."
        )

    def load(overrides: Mapping[str, Any]) -> Settings:
        try:
            return load_settings(config, environ, overrides)
        except ConfigError as error:
            raise ConfigError(str(error).replace("the command line", str(path))) from None

    base, cells = load(shared), dict[str, Cell]()
    base.endpoint_for("grade")
    _require_names(path, design, base)
    factors: tuple[Sequence[Any], ...] = (
        design.models or [None],
        design.strategies or [base.run.strategy],
        design.referees or [None],
        design.tools or [None],
        design.reasoning or [None],
    )
    for levels in itertools.product(*factors):
        name, own = _cell(base, *levels)
        if name not in cells:
            cells[name] = Cell(name, merged(shared, own), load(merged(shared, own)))
        if len(cells) * design.repeats > MOST_RUNS:
            raise ConfigError(f"{path} makes more than {MOST_RUNS} runs. Take fewer levels or repeats.")
    input = _beside(path, design.problems)
    found = read_problems(input, base.input)
    if in_lean := next((problem.id for problem in found.problems if problem.in_lean), None):
        raise ConfigError(f"{input}: {in_lean!r} is a Lean problem, which gets no score. Leave it out.")
    return Experiment(
        path=path,
        config=config,
        input=input,
        problems=tuple(found.problems),
        references=_beside(path, design.references) if design.references else None,
        repeats=design.repeats,
        cells=tuple(cells.values()),
        # A cell's budget is for its search. Under it, the cells that answer most would go ungraded.
        grading=base.model_copy(update={"budget": BudgetSettings()}),
        warnings=tuple(found.warnings),
    )


def _beside(path: Path, name: str) -> Path:
    return Path(os.path.normpath(path.absolute().parent / os.path.expanduser(name)))  # noqa: PTH111


def _design(path: Path, table: object) -> Design:
    if not isinstance(table, dict):
        raise ConfigError(
            f"{path} has no [experiment] table. Add one, with problems and the factors to vary."
        )
    try:
        return Design.model_validate(table)
    except ValidationError as error:
        faults = (f"{path}: experiment.{f['loc'][0]}{_explain(f)}" for f in error.errors(include_url=False))
        raise ConfigError("\n".join(dict.fromkeys(faults))) from None


def _explain(fault: ErrorDetails) -> str:
    if fault["type"] == "extra_forbidden":
        choices = suggest(str(fault["loc"][0]), Design.model_fields)
        return f" is not a key. {choices} Settings go in their own tables, such as [run]."
    if fault["type"] == "missing":
        return ' is missing. Name the problem set, as in problems = "problems.json".'
    if fault["type"] == "too_short":
        return " is empty. Give it a value, or remove it."
    return f": {fault['msg'].replace('Input should', 'it should')}."


def _require_names(path: Path, design: Design, base: Settings) -> None:
    known = list(base.endpoints)
    for key, names, choices in (
        ("models", design.models, known),
        ("referees", design.referees, [SAME, *known]),
    ):
        for name in names or ():
            if name not in choices:
                raise ConfigError(
                    f"{path}: experiment.{key}: no endpoint is named {name!r}. {suggest(name, choices)}"
                )
    for strategy in design.strategies or [base.run.strategy]:
        try:
            find_strategy(strategy)
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from None


def _cell(
    base: Settings,
    chosen: str | None,
    strategy: str,
    referee: str | None,
    tools: bool | None,
    reasoning: str | None,
) -> tuple[str, dict[str, Any]]:
    """Its name, and the settings that make it."""
    model = chosen or base.endpoint_for("solve")
    own: dict[str, Any] = {"run": {"strategy": strategy}}
    if strategy == BARE:
        own["run"]["export"] = "draft"
        own["gate"] = {"referees": [model], "other_family": False, "partial": False, "screening": False}
        return f"{model}-{BARE}", own | {"roles": _roles(base, model, model)}
    words, checker = [model, strategy], model if referee == SAME else referee
    own["roles"] = _roles(base, chosen, checker)
    if checker is not None:
        own["gate"] = {"referees": [checker]}
        words.append(f"by-{checker}")
    if tools is not None:
        own["tools"] = {"python": tools, "literature": tools}
        words.append("tools" if tools else "no-tools")
    if reasoning is not None:
        own["endpoints"] = {name: {"send_reasoning": reasoning == "passed"} for name in base.endpoints}
        words.append(f"reasoning-{reasoning}")
    return "-".join(words), own


def _roles(base: Settings, model: str | None, checker: str | None) -> dict[str, dict[str, str]]:
    """A role that follows another is left to, so that it keeps that one's sampling."""
    roles = {}
    for role in get_args(Role):
        if role != "grade" and (role == leader_of(role) or role in base.roles):
            named = base.roles[role].endpoint if role in base.roles else None
            if endpoint := (model if leader_of(role) == "solve" else checker or named or model):
                roles[role] = {"endpoint": endpoint}
    return roles
