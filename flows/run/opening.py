"""Opening an output folder for a run: new, or resumed and checked against what it holds.

It imports nothing slow, so that every problem has a blank on disk within a moment of the start.
"""

import logging
import os
import shlex
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from qedflow.core.clock import Deadline, SystemClock
from qedflow.core.config.own_start import own_start, remember_start
from qedflow.core.config.settings import Settings
from qedflow.core.context.sources import ContextSource
from qedflow.core.durations import format_duration
from qedflow.core.errors import InputError, JournalError
from qedflow.core.frozen import sha256
from qedflow.core.journal.database import Journal
from qedflow.core.journal.records import Opening
from qedflow.core.output.files import make_folder, share_in_container, writing_to
from qedflow.core.output.folder import OutputFolder
from qedflow.core.output.manifest import LATEST_END_VARIABLE, ListedProblem, Manifest, Variable
from qedflow.core.problems.problem import Problem
from qedflow.core.steering.inbox import FolderInbox
from qedflow.core.steering.instructions import Instruction
from qedflow.core.steering.statements import added_problems, as_replaced, replacements, statement_digest
from qedflow.flows.run.blanks import holds_work, write_blanks

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunSpec:
    """What the user asked for."""

    input: Path
    folder: OutputFolder
    problems: Sequence[Problem]
    settings: Settings
    config: Path
    started_at: float
    overrides: dict[str, Any] = field(default_factory=dict)
    variables: tuple[Variable, ...] = ()
    only: tuple[str, ...] = ()
    restart: Sequence[str] = ()
    extend: float | None = None
    context: tuple[ContextSource, ...] = ()
    """As flags. The settings may name more."""
    pool_address: str | None = None
    """Where in S3 a work pool keeps the run. Its problems then run on other machines."""
    mirror_address: str | None = None
    resumed_run: str | None = None
    """For ``qedflow resume``, the run's id. ``config`` may then be only the folder's word."""

    @property
    def own_config(self) -> Path | None:
        return self.config if self.resumed_run is None else own_start(self.resumed_run).config


@dataclass(frozen=True)
class ClaimedFolder:
    spec: RunSpec
    problems: Sequence[Problem]
    manifest: Manifest
    earlier_copies: set[Path]
    """Of files that were not as qedflow wrote them, from before this start."""


@contextmanager
def claim_folder(spec: RunSpec) -> Iterator[ClaimedFolder]:
    """Lock the folder, check it and write the blanks. ``Run.open`` goes on from here."""
    with ExitStack() as stack:
        with writing_to(spec.folder.root):
            _refuse_foreign_files(spec)
            stack.enter_context(spec.folder.run_lock(wait=1))
            stack.callback(share_in_container, spec.folder.root)
            copies = spec.folder.files.copies()
            spec = _as_steered(spec)
            claimed = ClaimedFolder(spec, *open_folder(spec), copies)
        yield claimed


def _as_steered(spec: RunSpec) -> RunSpec:
    """Carry out the instructions that wait, and ask for the problems as they have left them."""
    folder = spec.folder
    if not (instructions := FolderInbox(folder).read()):
        return spec
    problems, only = [as_replaced(problem, instructions) for problem in spec.problems], spec.only
    if folder.manifest.exists():
        from qedflow.flows.steering.applying import apply_to_problems, apply_to_run
        from qedflow.reports.data.view import RunView

        view, clock = RunView(folder), SystemClock()
        before = view.manifest.only
        apply_to_run(view, instructions, clock, _latest_end())
        if only and set(before) <= set(only):  # What was added to such a run belongs to it.
            only += tuple(name for name in view.manifest.only if name not in (*before, *only))
        if spec.pool_address is None:  # A pool's workers may still be at work.
            apply_to_problems(view, instructions, clock)
    asked = {problem.id for problem in problems}
    problems += [
        as_replaced(problem, instructions)
        for name, problem in added_problems(instructions).items()
        if name not in asked and (not only or name in only)
    ]
    return replace(spec, problems=problems, only=only)


def _latest_end() -> float | None:
    given = os.environ.get(LATEST_END_VARIABLE, "")
    return float(given) if given.isdecimal() else None


def _refuse_foreign_files(spec: RunSpec) -> None:
    """A new problem takes no name that a file of the user's has. This writes nothing, so it needs no lock."""
    folder, files = spec.folder, spec.folder.files
    folder.refuse_foreign_state()
    folder.refuse_rehearsal()
    before = folder.read_manifest() if folder.manifest.exists() else None
    known = {listed.id for listed in before.problems} if before else set()
    paths = [] if before else [folder.results, folder.token_log, folder.progress, folder.report]
    answers = set()
    for problem in with_settled_stems(spec.problems, before):
        stem = problem.stem
        if problem.id not in known and not folder.journal(stem).exists():
            answers.add(folder.answer(stem, problem.language))
            paths += folder.files_of(stem, problem.language)
    taken = [path for path in paths if files.is_foreign(path)]
    if spec.settings.run.contest:  # Nobody is there to move a file, so a copy is kept where that will do.
        input = spec.input.resolve()
        taken = [path for path in taken if path in answers or path.is_dir() or path.resolve() == input]
    if taken:
        others = ", ".join(str(path.relative_to(folder.root)) for path in taken[1:10])
        raise InputError(
            f"{taken[0]} exists and is not from this run, which would replace it"
            f"{f' (and {others})' if others else ''}. Choose another --out, or move the file."
        )


def open_folder(spec: RunSpec) -> tuple[list[Problem], Manifest]:
    """Check the folder and write the blanks. The caller holds the run's lock.

    The manifest is returned unwritten, so a run that fails its checks has not started its clock.
    """
    folder = spec.folder
    before = folder.read_manifest() if folder.manifest.exists() else None
    problems = with_settled_stems(spec.problems, before)
    known = {listed.id for listed in before.problems} if before else set()
    instructions = FolderInbox(folder).read()
    for problem in problems:
        if problem.id in spec.restart:
            continue
        if folder.journal(problem.stem).exists():
            _refuse_changes(folder, problem, spec.settings.run.strategy, instructions)
        elif problem.id not in known and holds_work(answer := folder.answer(problem.stem, problem.language)):
            raise InputError(
                f"{answer} exists and is not from this run, and the answer would "
                "replace it. Choose another --out, or move the file."
            )
    deadline = _deadline(spec, before)
    if spec.restart and spec.started_at >= deadline.work_ends_at:
        raise InputError("The deadline has passed, so --restart would only discard work. Add --extend too.")
    folder.disk_reserve.unlink(missing_ok=True)  # Left by a kill, and perhaps the only space there is.
    write_blanks(folder, problems)
    _remove_leftovers(folder)
    everyone = {listed.id: listed for listed in before.problems} if before else {}
    everyone |= {problem.id: ListedProblem.of(problem) for problem in problems}
    manifest = Manifest(
        run_id=before.run_id if before else uuid.uuid4().hex,
        deadline=deadline,
        input=spec.input,
        problems=tuple(everyone.values()),
        config=spec.config,
        had_config=spec.config.is_file() or bool(before and before.had_config),
        pooled=bool(spec.pool_address),
        variables=spec.variables,
        only=spec.only,
        overrides=spec.overrides,
        context=spec.context,
        settings=spec.settings.model_dump(mode="json"),
        simulated=bool(before and before.simulated),
        notes=before.notes if before else (),
        applied=before.applied if before else {},
        address=spec.pool_address or spec.mirror_address,
        latest_end=_latest_end(),
        extended_by=spec.extend,
    )
    in_force = {variable.key for variable in spec.variables}
    if before and (dropped := {old.name for old in before.variables if old.key not in in_force}):
        log.warning("In force at the last start, and not now: %s.", ", ".join(sorted(dropped)))
    return problems, manifest


def start_journals(spec: RunSpec, problems: Sequence[Problem], manifest: Manifest, now: float) -> None:
    folder = spec.folder
    for problem in problems:
        if problem.id in spec.restart:
            _set_aside(folder, problem)
    write_blanks(folder, problems, simulated=manifest.simulated)
    begun = {listed.id for listed in folder.read_manifest().problems} if folder.manifest.exists() else set()
    for problem in problems:
        journal, answer = folder.journal(problem.stem), folder.answer(problem.stem, problem.language)
        # An answer or a write-ahead log whose journal has gone is reported as damage, not replaced.
        if journal.exists() or Path(f"{journal}-wal").exists() or holds_work(answer):
            continue
        if problem.id in begun and problem.id not in spec.restart:
            log.warning("The journal %s is missing, so %s starts again.", journal, problem.stem)
        # Under the lock, whose file then has room for its holder's name even on a full disk.
        with folder.problem_lock(problem.stem, wait=3):
            Journal.create(journal, Opening(problem=problem, strategy=spec.settings.run.strategy, at=now))
    remember_start(manifest, spec.settings, spec.own_config, resumed=spec.resumed_run is not None)
    folder.write_manifest(manifest)


def with_settled_stems(problems: Sequence[Problem], before: Manifest | None) -> list[Problem]:
    """A problem keeps the file name it first had, and a new one never takes an old one's."""
    stems = {listed.id: listed.stem for listed in before.problems} if before else {}
    taken = {stem.casefold() for stem in stems.values()}

    def stem_of(problem: Problem) -> str:
        clash = problem.stem.casefold() in taken
        return stems.get(problem.id) or (
            f"{problem.stem}-{sha256(problem.id)[:8]}" if clash else problem.stem
        )

    return [problem.model_copy(update={"stem": stem_of(problem)}) for problem in problems]


def _refuse_changes(
    folder: OutputFolder, problem: Problem, strategy: str, instructions: Sequence[Instruction]
) -> None:
    with suppress(JournalError), closing(Journal.open(folder.journal(problem.stem))) as journal:
        opening = journal.find(Opening, "opening")
        if opening is None:
            return
        had = [figure.digest for figure in opening.problem.figures]
        if problem.figures and not had:  # An earlier release kept none, and its runs must resume.
            log.warning("%s began without its figures. Only --restart shows them.", problem.stem)
        # A journal whose problem is still at work has yet to make way for the new statement.
        replaced = {told.about for told in replacements(instructions, problem.id)}
        if statement_digest(opening.problem) not in {statement_digest(problem), *replaced}:
            change = "The statement of"
        elif had and not replaced and had != [figure.digest for figure in problem.figures]:
            change = "A figure in the statement of"
        elif opening.strategy != strategy:
            change = f"The strategy ({opening.strategy}, now {strategy}) of"
        else:
            return
        raise InputError(
            f"{change} {problem.id!r} has changed since its journal in {folder.root} began. Undo the change, "
            f"or add --restart {shlex.quote(problem.id)} to set that journal aside and start again."
        )


def _deadline(spec: RunSpec, before: Manifest | None) -> Deadline:
    run, now = spec.settings.run, spec.started_at
    deadline = before.deadline if before else Deadline.starting(now, run.deadline, run.reserve)
    if spec.extend is not None:
        if before is not None and before.extended_by == spec.extend and now < deadline.work_ends_at:
            log.warning(
                "The last start had the same --extend, so the deadline stays (%s left). For more time, give "
                "another amount.",
                format_duration(deadline.ends_at - now),
            )
            return deadline
        left = max(deadline.ends_at - now, 0) + spec.extend
        return Deadline.starting(now, left, run.reserve).model_copy(
            update={"started_at": deadline.started_at}
        )
    if before is not None and Settings.model_validate(before.settings).run.deadline != round(run.deadline, 3):
        left_text = format_duration(deadline.ends_at - now)
        log.warning("The deadline was fixed at the first start (%s left). --extend moves it.", left_text)
    return deadline


def _set_aside(folder: OutputFolder, problem: Problem) -> None:
    """The journal goes first, so a crash halfway leaves an answer that a second --restart collects."""
    stem = problem.stem
    with folder.problem_lock(stem, wait=3):
        journal = folder.journal(stem)
        number = 1 + len(list(folder.set_aside.glob("*")))
        while (folder.set_aside / f"{number:03d}-{stem}").exists():  # An earlier one has been deleted.
            number += 1
        target = folder.set_aside / f"{number:03d}-{stem}"
        make_folder(target)
        # The old statement may have been in another language.
        listed = folder.read_results().entry(problem.id)
        language = listed.language if listed else problem.language
        moves = {path: path.name for path in (journal, Path(f"{journal}-wal"))}
        moves |= folder.names_when_set_aside(stem, language)
        for path, name in moves.items():
            with suppress(FileNotFoundError):
                path.rename(target / name)
        Path(f"{journal}-shm").unlink(missing_ok=True)
    log.warning("%s starts again. Its old journal and answer are in %s.", stem, target)


def _remove_leftovers(folder: OutputFolder) -> None:
    """What a kill leaves: files written and not renamed, and the slots of dead processes."""
    if not any(
        folder.problem_lock(path.stem).holder() is not None for path in folder.state.glob("journals/*.lock")
    ):
        folder.remove_unrenamed()
        for path in folder.state.glob(f"{folder.broker.name}*"):
            path.unlink(missing_ok=True)
