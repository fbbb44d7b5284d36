"""``qedflow export``: make a run's files again from its journals, with no model and no server."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from qedflow.cli.options import Folder, Json
from qedflow.cli.terminal import make_console, print_results, say, warn
from qedflow.core.errors import DiskFullError, FolderBusyError, QedflowError, UsageError

if TYPE_CHECKING:
    from qedflow.reports.data.view import RunView


def export(
    directory: Folder,
    policy: Annotated[
        str | None,
        typer.Option(metavar="P", help="The least that counts as an answer: accepted, partial or draft."),
    ] = None,
    to: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Also copy each answer there, with its PDF, scripts and Lean."),
    ] = None,
    json: Json = False,
) -> None:
    """Write a run's output files again. Those are the answers, results, token log and report."""
    import asyncio

    from qedflow.core.output.folder import OutputFolder
    from qedflow.reports.data.view import RunView

    view = RunView(OutputFolder(directory))
    if policy is not None:
        _adopt(view, policy)
    if to is not None:
        if to.exists() and not to.is_dir():
            raise UsageError(f"--to {to} is a file. Name a folder.")
        if to.resolve().is_relative_to(directory.resolve() / "drafts") or OutputFolder(to).manifest.exists():
            raise UsageError(f"--to {to} holds a run's own files. Name another folder.")
    left, failures = asyncio.run(_export_problems(view))
    failures += _write_run_files(view)
    console = make_console(stderr=json)
    print_results(console, view)
    if to is not None:
        missing = _copy_answers(view, to)
        failures += missing
        say(console, f"Copied {len(view.problems) - len(missing)} of {len(view.problems)} answers to {to}")
    if left:
        warn(f"Left to the live run, which will write them itself: {', '.join(left)}.")
    warn(*failures, style="red")
    if json:
        typer.echo(view.folder.read_results().model_dump_json(indent=1))
    raise typer.Exit(int(bool(failures)))


def _adopt(view: "RunView", policy: str) -> None:
    """Only in memory: the run keeps its own policy."""
    from qedflow.core.config.settings import ExportPolicy

    if policy not in list(ExportPolicy):
        raise UsageError(f"No export policy is named {policy!r}. Use {', '.join(ExportPolicy)}.")
    run = view.settings.run.model_copy(update={"export": ExportPolicy(policy)})
    view.settings = view.settings.model_copy(update={"run": run})
    view.manifest = view.manifest.model_copy(update={"settings": view.settings.model_dump(mode="json")})


async def _export_problems(view: "RunView") -> tuple[list[str], list[str]]:
    """The problems that were left to their owners, and what went wrong with the others."""
    from qedflow.core.clock import SystemClock
    from qedflow.core.journal.records import Phase, Status, Stop
    from qedflow.core.output.store import holds
    from qedflow.core.problems.problem import Language
    from qedflow.flows.run.closing import close_problem

    supervised = view.folder.run_lock().holder() is not None
    before = {entry.id: entry for entry in view.folder.read_results().problems}
    left, failures = [], []
    for problem in view.problems.values():
        # A supervisor may start a pending problem at any moment, and must find it free.
        if problem.live or (supervised and problem.phase is Phase.PENDING):
            left.append(problem.id)
            continue
        entry = before.get(problem.id)
        unstarted = problem.state.status is None and problem.damage is None
        if unstarted and entry is not None and holds(view.folder, problem.stem, entry):
            continue  # Only results.json knows why its turn never came.
        killed = problem.state.phase is Phase.RUNNING and problem.damage is None
        status = Status(stop=Stop.INTERRUPTED, reason="Its process ended in mid-work.") if killed else None
        try:
            await close_problem(view, problem, SystemClock(), status)
        except FolderBusyError:
            left.append(problem.id)
        except (QedflowError, OSError) as error:
            failures.append(f"{problem.id} was not exported: {error}")
        else:
            if problem.damage is not None:
                failures.append(f"{problem.id} was not exported: {problem.damage}")
            elif problem.language is Language.LATEX and not view.folder.pdf(problem.stem).exists():
                failures.append(
                    f"{problem.id} has its .tex but no PDF. Run qedflow doctor, then export again."
                )
    view.refresh()
    return left, failures


def _write_run_files(view: "RunView") -> list[str]:
    import json
    import time

    from qedflow.reports.data.progress import progress
    from qedflow.reports.data.status import is_running
    from qedflow.reports.data.summary_files import SummaryWriter
    from qedflow.reports.files import token_log
    from qedflow.reports.page.report import WHOLE, render_report

    now, running = time.time(), is_running(view)
    files = {
        view.folder.token_log: token_log(view),
        view.folder.report: render_report(view, now, running=running, limits=WHOLE),
    }
    if not running:  # The heartbeat is the supervisor's while there is one.
        files[view.folder.progress] = json.dumps(progress(view, now, running=False), indent=1) + "\n"
    failures = []
    for path, text in files.items():
        try:
            view.folder.files.write(path, text.encode())
        except (DiskFullError, OSError) as error:
            failures.append(f"{path.name} was not written: {error}")
    SummaryWriter(view.folder, view.settings).write_idle(view)
    return failures


def _copy_answers(view: "RunView", to: Path) -> list[str]:
    """Only bytes that ``results.json`` vouches for are copied."""
    import hashlib

    from qedflow.core.lean.formalising import FILE_NAMES, formal_file
    from qedflow.core.output.store import write_scripts
    from qedflow.reports.data.formalising import lean_files

    hashes = {entry.id: entry.sha256 for entry in view.folder.read_results().problems}
    failures, files = [], view.folder.files_in(to)
    for problem in view.problems.values():
        tex, pdf = view.folder.answer(problem.stem, problem.language), view.folder.pdf(problem.stem)
        try:
            answer = tex.read_bytes()
            if hashlib.sha256(answer).hexdigest() != hashes.get(problem.id):
                failures.append(f"{problem.id} was not copied: {tex} is not the answer in results.json.")
                continue
            copies = (
                {to / pdf.name: pdf.read_bytes() if pdf.exists() else None} if tex.suffix == ".tex" else {}
            )
            formal = {name: text.encode() for name, text in lean_files(problem.state).items()}
            for name in FILE_NAMES:
                path = to / formal_file(problem.stem, name)
                if name in formal or path.exists():
                    copies[path] = formal.get(name)
            copies[to / tex.name] = answer
            # Refused, since a copy of the user's file has no place in a folder that is to be submitted.
            for path, data in copies.items():
                if files.is_foreign(path) and not (path.is_file() and path.read_bytes() == data):
                    raise FileExistsError(f"{path} is not as qedflow wrote it. Move it, or change --to.")
            for path, data in copies.items():
                if data is None:
                    files.remove(path)
                else:
                    files.write(path, data)
            if tex.suffix == ".tex":
                write_scripts(
                    files, to / view.folder.scripts(problem.stem).name, answer.decode(errors="replace")
                )
        except (DiskFullError, OSError) as error:
            failures.append(f"{problem.id} was not copied: {error}")
    return failures
