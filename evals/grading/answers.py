"""The answers in a folder, each with its problem and any reference solution."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from qedflow.core.config.settings import InputSettings, Settings
from qedflow.core.errors import InputError
from qedflow.core.frozen import Frozen, sha256
from qedflow.core.gate.outcomes import ProblemOutcome
from qedflow.core.journal.database import Journal
from qedflow.core.journal.problem_state import ProblemState
from qedflow.core.output.blank import blank_tex
from qedflow.core.output.folder import OutputFolder
from qedflow.core.output.results import Answer
from qedflow.core.problems.problem import Language, Problem
from qedflow.core.problems.reader import read_problems
from qedflow.core.projects.archives import is_archive, project_name
from qedflow.core.projects.source import included_by, read_source
from qedflow.core.text import read_bytes
from qedflow.reports.data.results import contribution_note, listed_result
from qedflow.tools.latex.compiler import MAX_BYTES

_ANSWER_SUFFIXES = (".tex", ".txt", ".md", ".pdf")


class AnswerFile(Frozen):
    problem: Problem
    file: str = ""
    """Empty if the problem has none, which counts as a blank."""
    text: str = ""
    answer: str = ""
    """What the run called these bytes."""
    outcome: ProblemOutcome | None = None
    conditions: tuple[str, ...] = ()
    human_input: bool = False


class Papers(Frozen):
    papers: tuple[AnswerFile, ...]
    models: tuple[str, ...] = ()
    """Every model that the run's settings name, whose names a grader must not see."""
    families: frozenset[str] = frozenset()
    """Those that had a role in the run."""
    simulated: bool = False
    notes: tuple[str, ...] = ()


def read_papers(root: Path, problems: Path | None = None, options: InputSettings | None = None) -> Papers:
    if not root.is_dir():
        raise InputError(f"{root} is not a folder.")
    folder = OutputFolder(root)
    if not folder.manifest.exists():
        if problems is None:
            raise InputError(f"{root} is not a run's output folder, so it needs --problems FILE.")
        return _from_files(root, problems, options)
    found = _from_files(root, problems, options) if problems else _from_run(folder)
    manifest = folder.read_manifest()
    settings = Settings.model_validate(manifest.settings)
    models = tuple(endpoint.model for endpoint in settings.endpoints.values())
    families = settings.families_in_use if models else frozenset()
    helped = [entry.id for entry in folder.read_results().problems if entry.human_input]
    return Papers(
        papers=tuple(it.model_copy(update={"human_input": it.problem.id in helped}) for it in found.papers),
        models=models,
        families=families,
        simulated=manifest.simulated,
        notes=(*found.notes, *filter(None, [contribution_note(helped)])),
    )


def read_references(path: Path, problems: Sequence[Problem]) -> dict[str, str]:
    """By problem id. A folder holds a file, a project's folder or an archive for each that has one."""
    if not path.is_dir():
        if len(problems) > 1 and path.exists():
            raise InputError(f"{path} is one file, and there are {len(problems)} problems. Name a folder.")
        return {problems[0].id: _whole(path)}
    found: dict[str, Path] = {}
    for file in _solutions(path):
        name = project_name(file) if file.parent == path else file.parent.name
        if (problem := _named(name, problems)) and found.setdefault(problem.id, file) != file:
            raise InputError(f"Both {found[problem.id]} and {file} solve {problem.id!r}. Keep one.")
    if (
        not found
        and len(problems) == 1
        and any(_is_document(file) for file in _files(path, ("*",), (".tex",)))
    ):
        return {problems[0].id: _whole(path)}
    if not found:
        raise InputError(f"No file in {path} is named after a problem, as {problems[0].stem}.tex would be.")
    return {name: _whole(file) for name, file in found.items()}


def _solutions(root: Path) -> Iterator[Path]:
    """Text files, archives, and subfolders. One whose only text is one file stands for that file."""
    texts = _files(root, ("*", "*/*"), (".tex", ".md", ".txt"))
    for path in sorted(root.iterdir()):
        inside = [file for file in texts if file.parent == path]
        if path in texts or is_archive(path) or (len(inside) > 1 and any(f.suffix == ".tex" for f in inside)):
            yield path
        else:
            yield from inside


def _is_document(file: Path) -> bool:
    return b"\\begin{document}" in read_bytes(file, MAX_BYTES)


def _whole(path: Path) -> str:
    return read_source(path, MAX_BYTES).whole()


def _from_run(folder: OutputFolder) -> Papers:
    manifest, results, papers, notes = folder.read_manifest(), folder.read_results(), [], []
    for listed in manifest.problems:
        if listed.language is Language.LEAN:
            notes.append(f"{listed.id!r} is not graded, since results.json has Lean's verdict on it.")
            continue
        with closing(Journal.open(folder.journal(listed.stem))) as journal:
            (state := ProblemState()).catch_up(journal)
        assert state.opening is not None
        file, entry = folder.tex(listed.stem), results.entry(listed.id)
        if not file.exists():
            raise InputError(f"{file} is missing. qedflow export {folder.root} writes it again.")
        text = file.read_bytes().decode(errors="replace")
        ours = entry is not None and entry.sha256 == sha256(text)
        if not ours:
            text = _whole(file)
            notes.append(f"{file.name} is not what the run exported. It is graded as it stands.")
        elif entry is not None and entry.state in ("pending", "running"):
            notes.append(f"The run has not finished {listed.id!r}.")
        result = listed_result(entry, state)._asdict() if ours else {}
        result.pop("says_no", None)
        papers.append(AnswerFile(problem=state.opening.problem, file=file.name, text=text, **result))
    return Papers(papers=tuple(papers), notes=tuple(notes))


def _from_files(root: Path, source: Path, options: InputSettings | None) -> Papers:
    found = read_problems(source, options)
    problems, notes = found.problems, list(found.warnings)
    papers: list[AnswerFile] = []
    files = [file for file in _files(root, ("*",), (".tex",)) if not file.samefile(source)]
    included = included_by([*files, source])
    # A folder or an archive is an answer only under a problem's name.
    projects = [p for p in sorted(root.iterdir()) if is_archive(p) or (p.is_dir() and any(p.glob("*.tex")))]
    projects = [
        p
        for p in projects
        if _named(project_name(p), problems) and not any(p.resolve() in f.parents for f in included)
    ]
    for file in [*(file for file in files if root.resolve() / file.name not in included), *projects]:
        name = os.fsencode(file.name).decode(errors="replace")  # A zip from Windows may not use UTF-8.
        if problem := problems[0] if len(problems) == 1 else _named(project_name(file), problems):
            if len(problems) > 1 and (twin := next((p for p in papers if p.problem is problem), None)):
                raise InputError(f"Both {twin.file} and {file.name} answer {problem.id!r}. Keep one.")
            papers.append(AnswerFile(problem=problem, file=name, text=_whole(file)))
        else:
            notes.append(f"{name} is named after no problem, and is left out.")
    if not papers:
        raise InputError(f"No .tex file in {root} is named after a problem, as {problems[0].stem}.tex is.")
    answered = {paper.problem.id for paper in papers}
    if missing := [problem for problem in problems if problem.id not in answered]:
        _refuse_unread_answers(root, problems, missing)
        notes.append(f"These have no file, and count as blank: {', '.join(p.id for p in missing[:20])}.")
        papers += [AnswerFile(problem=problem, answer=Answer.BLANK) for problem in missing]
    order = {problem.id: number for number, problem in enumerate(problems)}
    return Papers(papers=tuple(sorted(papers, key=lambda p: order[p.problem.id])), notes=tuple(notes))


def _refuse_unread_answers(root: Path, problems: Sequence[Problem], missing: Sequence[Problem]) -> None:
    """An answer under a name like ``p3.tex.txt`` or ``p3 final.tex`` must not score a blank's 0."""
    for path in sorted(root.iterdir()):
        starts = (path.name[: gap.start()] for gap in re.finditer(r"[-_. ]|$", path.name))
        problem = next(filter(None, (_named(start, problems) for start in reversed(list(starts)))), None)
        if problem in missing and problem and (path.is_dir() or path.suffix.lower() in _ANSWER_SUFFIXES):
            raise InputError(
                f"{path} may answer {problem.id!r}, which would count as blank. "
                f"Save that answer as {problem.stem}.tex, or move it away."
            )


def is_blank(problem: Problem, text: str) -> bool:
    """Ours, or an empty file. A grader reads any other way of declining."""
    return text.strip() in ("", *(blank_tex(problem.id, simulated=s).strip() for s in (False, True)))


def _files(root: Path, patterns: Sequence[str], suffixes: Sequence[str]) -> list[Path]:
    paths = (path for pattern in patterns for path in root.glob(pattern))
    shown = (path for path in paths if not any(part.startswith(".") for part in path.relative_to(root).parts))
    return sorted(path for path in shown if path.is_file() and path.suffix.lower() in suffixes)


def _named(name: str, problems: Sequence[Problem]) -> Problem | None:
    """By id, or else by number: ``problem-07`` names ``prob-007``."""
    for matches in (
        [p for p in problems if name in (p.id, p.stem)],
        [p for p in problems if name.strip().casefold() in (p.id.casefold(), p.stem.casefold())],
        [p for p in problems if _number(name) is not None and _number(name) == _number(p.id)],
    ):
        if len(matches) == 1:
            return matches[0]
    return None


def _number(name: str) -> int | None:
    found = re.fullmatch(r"(?:p|prob|problem|solution)?[-_ ]?([0-9]{1,9})", name, re.IGNORECASE)
    return int(found[1]) if found else None
