"""``state/run.json``: what the processes of a run share, fixed at its first start."""

import shlex
from pathlib import Path
from typing import Self

from pydantic import JsonValue

from qedflow.core.clock import Deadline
from qedflow.core.context.sources import ContextSource
from qedflow.core.frozen import Frozen
from qedflow.core.problems.problem import Language, Problem, Stem, StoredLanguage

FORMAT = 1
ASKED_VARIABLE = "_QEDFLOW_ASKED_AT"
"""Set for a supervisor that no terminal began: when a person last asked for the run. A later Cancel holds."""
LATEST_END_VARIABLE = "_QEDFLOW_LATEST_END"
"""Set on a machine that stops the run by itself: when it does, in seconds since the epoch."""
POOL_RESUME = ("qedflow", "pool", "run", "...")
"""With the arguments that it had. ``qedflow resume`` would write to journals that workers may hold."""


class ListedProblem(Frozen):
    id: str
    stem: Stem
    language: StoredLanguage = Language.LATEX

    @classmethod
    def of(cls, problem: Problem) -> Self:
        return cls(id=problem.id, stem=problem.stem, language=problem.language)


class Variable(Frozen):
    """A setting that an environment variable gave. It is never an API key."""

    name: str
    key: tuple[str, ...]
    value: JsonValue


class Manifest(Frozen):
    format: int = FORMAT
    run_id: str
    deadline: Deadline
    input: Path
    problems: tuple[ListedProblem, ...]
    config: Path
    """Read again whenever a problem starts, so that an edit reaches a retry. It need not exist."""
    had_config: bool = False
    """That file has existed, so if it is missing now it has gone."""
    pooled: bool = False
    """The latest start was on a work pool, whose workers have ``settings`` and not that file."""
    variables: tuple[Variable, ...] = ()
    """They hold for a resume or a retry from another shell."""
    only: tuple[str, ...] = ()
    """The ids that the latest start was limited to. Empty is all."""
    served_supervisor: int | None = None
    """The latest supervisor's process id, if Prefect started it. ``qedflow serve`` stops no other."""
    overrides: dict[str, JsonValue] = {}
    """The settings that were given as flags."""
    context: tuple[ContextSource, ...] = ()
    """The context and premises that were given as flags."""
    settings: dict[str, JsonValue] = {}
    """The settings at the latest start, without keys, for commands that read the folder."""
    shares: dict[str, float] = {}
    """Seconds that a problem may run while others queue behind it, by stem."""
    applied: dict[int, float] = {}
    """When each instruction that is the supervisor's to carry out took effect, by its number."""
    address: str | None = None
    """Where in S3 the latest start kept the run, and so its inbox."""
    latest_end: float | None = None
    """The deadline cannot be moved past this."""
    extended_by: float | None = None
    """The latest start's ``--extend``, so that the same command given again does not add it again."""
    simulated: bool = False
    notes: tuple[str, ...] = ()
    """What a reader of the results should know about the run."""

    def resume_command(self, place: str, *, extend: bool) -> str:
        words = POOL_RESUME if self.pooled else ("qedflow", "resume", place)
        return shlex.join([*words, "--extend", "2h"] if extend else words)
