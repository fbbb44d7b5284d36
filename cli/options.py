"""Options that several commands share."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from qedflow.core.durations import parse_duration
from qedflow.core.errors import InputError

if TYPE_CHECKING:
    from qedflow.core.config.settings import Settings
    from qedflow.core.context.sources import ContextSource
    from qedflow.core.problems.problem import Problem

Extend = Annotated[str | None, typer.Option(help="Move the deadline by this much, such as 2h.")]
Restart = Annotated[
    list[str] | None, typer.Option(metavar="ID", help="Set this problem's journal aside. May repeat.")
]
Work = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The local folder of a run in S3. Default: in your cache.")
]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON.")]
Config = Annotated[
    Path | None,
    typer.Option("--config", help="The configuration file. Default: QEDFLOW_CONFIG, or ./qedflow.toml."),
]
Preset = Annotated[str | None, typer.Option(help="smoke, humanize-batch3, b300-pair or codex.")]
Deadline = Annotated[str | None, typer.Option(help="Time for the whole run, such as 24h or 3m.")]
Strategy = Annotated[
    str | None,
    typer.Option(help="portfolio (the default), population, decompose, rlcr, agent, oneshot or bare."),
]
Only = Annotated[list[str] | None, typer.Option(metavar="ID", help="Only this problem. May repeat.")]
Offline = Annotated[bool, typer.Option("--offline", help="Forbid literature look-up.")]
Contest = Annotated[bool, typer.Option("--contest", help="Unattended: wait out faults, and exit 0.")]
Model = Annotated[
    str | None,
    typer.Option(
        metavar="PROVIDER:NAME",
        help="The model. Providers: openai, anthropic, gemini, bedrock, openrouter, deepseek, ollama.",
    ),
]
Referees = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PROVIDER:NAME", help="A model to referee proofs, or an endpoint's name. May repeat."
    ),
]
Context = Annotated[
    list[str] | None,
    typer.Option(
        metavar="[ID=]PATH", help="Notes or figures for the workers: a file or a folder. May repeat."
    ),
]
Papers = Annotated[
    list[str] | None,
    typer.Option(metavar="[ID=]PATH", help="Published papers, for the citation check too. May repeat."),
]
Premises = Annotated[
    list[str] | None,
    typer.Option(metavar="[ID=]TEXT_OR_FILE", help="A result that a proof may assume. May repeat."),
]
Split = Annotated[bool, typer.Option("--split", help="Make each numbered problem of a sheet its own.")]
StatementKey = Annotated[str | None, typer.Option(metavar="KEY", help="The statements' key or column.")]
IdKey = Annotated[str | None, typer.Option(metavar="KEY", help="The ids' key or column.")]
SERVED_FOLDER = Path("runs")
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A run's output folder.")]


def overrides(
    preset: str | None = None, model: str | None = None, referees: Iterable[str] | None = None, **run: object
) -> dict[str, Any]:
    """The settings that flags gave, in the shape of the configuration file."""
    given = {name: value for name, value in run.items() if value is not None and value is not False}
    chosen = _models(model, [*dict.fromkeys(referees or ())])
    return ({"preset": preset} if preset else {}) | ({"run": given} if given else {}) | chosen


def reading(split: bool, statement_key: str | None, id_key: str | None) -> dict[str, Any]:
    """The flags that stand for settings under ``[input]``."""
    flags = {"split": split, "statement_key": statement_key, "id_key": id_key}
    given = {name: value for name, value in flags.items() if value}
    return {"input": given} if given else {}


def _models(model: str | None, referees: list[str]) -> dict[str, Any]:
    endpoints = {} if model is None else {"default": {"model": model}}
    roles = {} if model is None else {"solve": {"endpoint": "default"}}
    panel = []
    for number, referee in enumerate(referees, 1):
        panel.append(f"referee{number if number > 1 else ''}" if ":" in referee else referee)
        endpoints |= {panel[-1]: {"model": referee}} if ":" in referee else {}
    roles |= {"referee": {"endpoint": panel[0]}} if panel else {}
    tables = {"endpoints": endpoints, "roles": roles, "gate": panel and {"referees": panel}}
    return {name: table for name, table in tables.items() if table}


def context_flags(
    settings: "Settings", ids: Sequence[str], flags: Sequence[list[str] | None]
) -> tuple[tuple["ContextSource", ...], list[str]]:
    """What ``--context``, ``--paper`` and ``--premise`` name, and warnings about what the settings name."""
    from qedflow.core.context.sources import from_flags

    unknown = (name for name in settings.context.problems if name not in ids)
    warnings = [f"[context.problems] names {name!r}, which is no problem of this run." for name in unknown]
    return from_flags(ids, *flags), warnings


def duration_of(flag: str, text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise InputError(f"{flag}: {error}.") from None


def require_ids(input: Path, problems: Iterable["Problem"], wanted: Iterable[str]) -> None:
    ids = [problem.id for problem in problems]
    for name in wanted:
        if name not in ids:
            raise InputError(
                f"{input} has no problem {name!r}. Its ids are {', '.join(map(repr, ids[:20]))}."
            )
