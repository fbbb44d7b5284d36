"""``qedflow review``: the whole gate, on anyone's manuscript."""

import os
import time
from collections.abc import Awaitable, Callable, Sequence
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from qedflow.cli import options
from qedflow.cli.terminal import TerminalWatcher, make_console, say, warn
from qedflow.core.errors import InputError, UsageError

if TYPE_CHECKING:
    from qedflow.core.config.settings import InputSettings
    from qedflow.core.ports import S
    from qedflow.core.problems.problem import Problem
    from qedflow.flows.gate.referee_report import Submission
    from qedflow.reports.data.referee import RefereeReport
    from qedflow.serving.client.live_settings import LiveSettings

_PROBLEM_SETS = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".xlsx", ".yaml", ".yml", ".parquet")


def review(
    problem: Annotated[
        Path, typer.Argument(help="A problem file; or, alone, a paper that states its own theorem.")
    ],
    proof: Annotated[
        Path | None,
        typer.Argument(help="LaTeX, Markdown or a model's reply; a folder; or an arXiv source archive."),
    ] = None,
    id: Annotated[str | None, typer.Option(help="Which problem, if the file holds several.")] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Keep the report and every call here, and resume from them."),
    ] = None,
    partial: Annotated[bool, typer.Option("--partial", help="Judge it as a partial result.")] = False,
    deadline: Annotated[str | None, typer.Option(help="Stop after this long, such as 2h.")] = None,
    offline: options.Offline = False,
    split: options.Split = False,
    statement_key: options.StatementKey = None,
    id_key: options.IdKey = None,
    model: options.Model = None,
    referee: options.Referees = None,
    config: options.Config = None,
    preset: options.Preset = None,
    json: options.Json = False,
) -> None:
    """Referee a proof or a paper, with every check that a run makes."""
    import asyncio
    import shutil

    from qedflow.core.config.loading import find_config, load_input_settings, load_settings, shadowed
    from qedflow.core.gate.terms import Occasion
    from qedflow.core.projects.source import read_source
    from qedflow.flows.gate.referee_report import Submission
    from qedflow.flows.run.notices import budget_notices
    from qedflow.reports.text.referee import report_lines
    from qedflow.serving.client.live_settings import LiveSettings
    from qedflow.tools.latex.compiler import MAX_BYTES, ProjectLatex, require_tex

    path, read_as = find_config(config, os.environ), options.reading(split, statement_key, id_key)
    wanted = load_input_settings(path, os.environ, read_as)
    asked, warnings = _choose(problem, id, wanted) if proof else (_own_claims(problem, id), ())
    proof = proof or problem
    source = read_source(proof, MAX_BYTES, to_compile=True)
    source.require_packages(str(proof))
    flags = options.overrides(preset, model, referee, deadline=deadline, offline=offline) | read_as
    settings = load_settings(path, os.environ, flags)
    live = LiveSettings(settings, path, lambda: load_settings(path, os.environ, flags))
    require_tex()
    submission = Submission(
        asked, source.text, partial, ProjectLatex(settings.latex, source), Occasion.REPORT, source.parts
    )
    console = make_console(stderr=True)
    warn(*warnings, *shadowed(path, os.environ), *budget_notices(settings, 1))
    then = ", then testing the referees on wrong proofs" if settings.gate.screening else ""
    say(console, f"Compiling {proof}{then}.", "dim")
    models = sorted(endpoint.model for endpoint in settings.endpoints.values())
    root = out or _folder_until_finished(asked, source.text, partial, models)
    with TerminalWatcher(console).showing():
        printer = _StepPrinter(lambda line: say(console, f"{time.strftime('%H:%M:%S')} {line}", "dim"))
        report = asyncio.run(live.run(lambda _: _referee(submission, live, root, printer)))
    if json:
        print(dumps(report.model_dump(mode="json")))
    else:
        page = make_console()
        for line, style in report_lines(report):
            say(page, line, style)
    if out:
        again = "" if report.finished else " The same command resumes it."
        say(console, f"The report and the record of every call are in {out}.{again}", "dim")
    elif report.finished:
        shutil.rmtree(root)
    else:
        say(console, f"The calls so far are kept in {root}. With that as --out, the review resumes.", "dim")
    raise typer.Exit(int(not report.accepted))


def _folder_until_finished(*inputs: object) -> Path:
    """The same for the same inputs, so that an interrupted review does not pay for its calls again."""
    import tempfile

    from qedflow.core.frozen import sha256
    from qedflow.core.output.folder import user_cache

    folder = user_cache() / "reviews" / sha256(ascii(inputs))[:16]
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError:  # A container's user may have no home.
        return Path(tempfile.mkdtemp(prefix="qedflow-review-"))
    return folder


def _own_claims(paper: Path, wanted: str | None) -> "Problem":
    from qedflow.core.problems.problem import Problem, stems_for
    from qedflow.core.projects.archives import project_name
    from qedflow.flows.gate.referee_report import OWN_CLAIMS

    if wanted is not None or paper.suffix.lower() in _PROBLEM_SETS:
        raise UsageError(f"{paper} is taken for the problem, so the proof is missing. Name it next.")
    name = os.fsencode(project_name(paper)).decode(errors="replace")
    return Problem(id=name, latex=OWN_CLAIMS, stem=stems_for([name])[0])


def _choose(path: Path, wanted: str | None, settings: "InputSettings") -> tuple["Problem", Sequence[str]]:
    from qedflow.core.problems.reader import read_problems

    found = read_problems(path, settings)
    if wanted is None and len(found.problems) > 1:
        ids = ", ".join(repr(problem.id) for problem in found.problems[:20])
        raise InputError(f"{path} holds {len(found.problems)} problems ({ids}). Name one with --id.")
    options.require_ids(path, found.problems, [] if wanted is None else [wanted])
    chosen = next(problem for problem in found.problems if wanted in (None, problem.id))
    others = [f"({problem.id!r}):" for problem in found.problems if problem is not chosen]
    return chosen, [warning for warning in found.warnings if not any(other in warning for other in others)]


class _StepPrinter:
    """An ``Executor`` that tells of each step. The report alone gives the ruling."""

    def __init__(self, tell: Callable[[str], None]) -> None:
        self._tell = tell

    async def run(
        self, name: str, key: str, after: Sequence[str], body: Callable[[], Awaitable["S"]], *, replayed: bool
    ) -> "S":
        from qedflow.reports.text.steps import key_in_words

        label = key_in_words(key.rpartition("/")[2])
        if not replayed and name not in ("admission", "ruling"):
            self._tell(f"{label}: started")
        result = await body()
        if name != "ruling":
            self._tell(f"{label}: {result.headline()}{' (done earlier)' if replayed else ''}")
        return result


async def _referee(
    submission: "Submission", live: "LiveSettings", root: Path, printer: _StepPrinter
) -> "RefereeReport":
    from qedflow.core.output.folder import OutputFolder, write_output
    from qedflow.flows.gate.referee_report import referee
    from qedflow.flows.run.run import Run
    from qedflow.reports.text.referee import report_lines

    folder = OutputFolder(root.absolute())
    async with Run.open_for_review(folder, live.settings, printer, live) as run:
        report, tex = await referee(run, submission)
        kept = {
            "checked.tex": tex,
            "report.txt": "".join(f"{line}\n" for line, _ in report_lines(report)),
            "report.json": dumps(report.model_dump(mode="json"), indent=1) + "\n",
        }
        for suffix, text in kept.items():
            write_output(folder.root / f"{submission.problem.stem}.{suffix}", text.encode())
    return report
