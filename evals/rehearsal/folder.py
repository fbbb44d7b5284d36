"""Writing a rehearsal down as a run's output folder."""

import asyncio
import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from qedflow.core.config.loading import CONFIG_NAME
from qedflow.core.errors import InputError
from qedflow.core.output.folder import OutputFolder, write_output
from qedflow.core.output.manifest import ListedProblem, Manifest
from qedflow.core.output.store import FolderStore
from qedflow.core.problems.problem import Problem
from qedflow.evals.rehearsal.fakes import NoTex
from qedflow.evals.rehearsal.forecast import Forecast
from qedflow.evals.rehearsal.run import Rehearsal
from qedflow.reports.data.view import RunView
from qedflow.reports.files import ReportFiles
from qedflow.tasks.export import Exporter

NOTE = "This is a rehearsal in virtual time. No model was called, and nothing was compiled."


@dataclass(frozen=True)
class _StoppedClock:
    at: float

    def now(self) -> float:
        return self.at

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)


def check_folder(folder: OutputFolder, problems: Sequence[Problem]) -> list[Path]:
    """The files of an earlier rehearsal there. Nothing else is ever replaced."""
    earlier: list[Path] = []
    folder.refuse_foreign_state()
    if folder.manifest.exists():
        manifest = folder.read_manifest()
        if not manifest.simulated or NOTE not in manifest.notes:
            kind = "a simulated run that is no rehearsal" if manifest.simulated else "a real run"
            raise InputError(f"{folder.root} holds {kind}, which this would replace. Choose another --out.")
        # The stems come from a file, so one that is a path must not reach outside the folder.
        earlier = list(_files(folder, (Path(listed.stem).name for listed in manifest.problems)))
    for path in _files(folder, (problem.stem for problem in problems)):
        if path.exists() and path not in earlier:
            raise InputError(f"{path} exists, and is not from a rehearsal. Choose another --out.")
    return earlier


def write_folder(folder: OutputFolder, rehearsal: Rehearsal, figures: Forecast, input: Path) -> None:
    problems = [rehearsed.problem for rehearsed in rehearsal.problems]
    with folder.run_lock():
        files = folder.files
        for path in check_folder(folder, problems):
            if not path.is_relative_to(folder.state):
                files.remove(path)
            elif path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        manifest = Manifest(
            run_id=uuid.uuid4().hex,
            deadline=rehearsal.deadline,
            input=input.absolute(),
            problems=tuple(ListedProblem(id=problem.id, stem=problem.stem) for problem in problems),
            config=folder.root / CONFIG_NAME,
            settings=rehearsal.scenario.settings.model_dump(mode="json"),
            simulated=True,
            notes=(NOTE, *figures.assumptions),
        )
        folder.write_manifest(manifest)
        if rehearsal.screening.state.attempts:
            rehearsal.screening.journal.save(folder.screening)
        asyncio.run(_export(folder, rehearsal))
        write_output(folder.rehearsal, figures.model_dump_json(indent=1).encode() + b"\n")
        ReportFiles(RunView(folder), _StoppedClock(rehearsal.ended_at)).write_all(running=False)


async def _export(folder: OutputFolder, rehearsal: Rehearsal) -> None:
    run = rehearsal.scenario.settings.run
    for rehearsed in rehearsal.problems:
        problem, recorder = rehearsed.problem, rehearsed.recorder
        recorder.journal.save(folder.journal(problem.stem))
        store = FolderStore(folder, problem.stem, recorder.journal)
        await Exporter(problem, recorder.state, store, NoTex(), run, simulated=True).publish()


def _files(folder: OutputFolder, stems: Iterable[str]) -> Iterator[Path]:
    """Each comes before those that show whose it is."""
    for stem in stems:
        yield from (folder.pdf(stem), folder.tex(stem), folder.partial(stem))
        yield from (folder.draft(stem), folder.draft_findings(stem))
    yield from (folder.results, folder.token_log, folder.progress, folder.report, folder.rehearsal)
    yield from (folder.state / "journals", folder.screening)
