"""The tools that compute: Python and the algebra systems, in a line of work's own files."""

import logging
from collections.abc import Mapping

from qedflow.core.chat import ToolSpec
from qedflow.core.durations import format_duration
from qedflow.core.journal.records import Decision
from qedflow.core.ports import Execution, Job
from qedflow.core.text import format_size
from qedflow.tasks.desk import Desk
from qedflow.tasks.workspace import Change, Workspace

log = logging.getLogger(__name__)

_OFFERED = "algebra"


def _spec(name: str, description: str) -> ToolSpec:
    long = "Allow far more time. Use it only after a short run has shown that the code works."
    return ToolSpec(
        name=name,
        description=f"{description} No network. Variables are not kept between calls; files written in the "
        "current folder are, and your other computing tools see them.",
        parameters={
            "type": "object",
            "properties": {"code": {"type": "string"}, "long": {"type": "boolean", "description": long}},
            "required": ["code"],
        },
    )


PYTHON = _spec(
    "python",
    "Run a Python script (.py), with only the standard library, sympy, mpmath, flint and z3, "
    "and get what it prints.",
)


def algebra_tools(desk: Desk) -> tuple[ToolSpec, ...]:
    """Those that the problem began with. Installing a system mid-run would lose every cached prompt."""
    decided = desk.journal.find(Decision, _OFFERED)
    lines = (
        (decided.value if decided else _listing(desk)).splitlines() if desk.settings.offers_algebra else []
    )
    return tuple(_spec(*line.split(" ", 1)) for line in lines)


async def fix_algebra_tools(desk: Desk) -> None:
    if desk.algebra is not None and desk.settings.offers_algebra:
        await desk.recorder.decide(_OFFERED, _listing(desk))


def _listing(desk: Desk) -> str:
    return "\n".join(map(" ".join, desk.algebra.systems.items())) if desk.algebra else ""


async def execute(desk: Desk, system: str, code: str, job: Job) -> Execution:
    if system == PYTHON.name and desk.sandbox is not None:
        return await desk.sandbox.run(code, job)
    if desk.algebra is not None and system in desk.algebra.systems:
        return await desk.algebra.run(system, code, job)
    why = f"{system} is missing or switched off here. qedflow doctor lists the systems that scripts can use."
    return Execution(output="", fault=f"It was not run: {why}", undecided=True)


def short_job(desk: Desk, files: Mapping[str, bytes]) -> Job:
    return Job(files=files, latest=_latest(desk))


def _latest(desk: Desk) -> float:
    """A job may take half of the time that is left, so that its result can still be used."""
    return max(desk.settings.tools.timeout, desk.time_budget.left / 2)


def long_job(desk: Desk, files: Mapping[str, bytes], what: str) -> Job:
    tools, latest = desk.settings.tools, _latest(desk)
    seconds = min(max(tools.timeout, tools.long_timeout), latest)
    log.info("%s: %s may take up to %s.", desk.problem.id, what, format_duration(seconds))
    return Job(files=files, seconds=seconds, latest=latest, long=True)


async def compute(desk: Desk, system: str, code: str, long: bool, workspace: Workspace) -> tuple[str, Change]:
    """What the model is told, and what becomes of its files."""
    tools, files = desk.settings.tools, workspace.read(desk.journal)
    job = long_job(desk, files, f"a job in {system}") if long else short_job(desk, files)
    ran = await execute(desk, system, code, job)
    said = [it for it in (ran.output, ran.fault) if it] or ["It printed nothing."]
    left = files if ran.files is None else ran.files
    change = workspace.change(desk.journal, left, tools.files_bytes)
    if change is None:
        said.append("Its changes to files were not kept: this problem has no more room for files.")
    elif ran.dropped:
        said.append(
            f"Not kept: {', '.join(ran.dropped[:10])}. Only plain files with plain names in the current "
            f"folder are, up to {format_size(tools.files_bytes)} in all."
        )
    if kept := (files if change is None else left):
        said.append(
            f"Your files: {', '.join(f'{name} ({len(data):,} bytes)' for name, data in kept.items())}"
        )
    return "\n".join(said), change or Change(workspace.listing)
