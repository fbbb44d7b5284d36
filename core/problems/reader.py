"""A problem set, from a file or a folder. ``docs/problems.md`` describes the forms."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

from qedflow.core.config.settings import InputSettings
from qedflow.core.context.figures import MOST_FIGURES, Figure, read_figure
from qedflow.core.errors import InputError
from qedflow.core.frozen import Frozen
from qedflow.core.problems.backslashes import restore_commands
from qedflow.core.problems.entries import (
    MOST_BYTES,
    MOST_CHARACTERS,
    InputFaults,
    RawProblem,
    check_count,
    quote,
)
from qedflow.core.problems.json_problems import looks_like_json, read_json, read_written_json
from qedflow.core.problems.lean_problems import (
    is_lake_project,
    is_lean_file,
    lean_files,
    looks_like_lean,
    read_lean,
    read_lean_files,
)
from qedflow.core.problems.numbered import split_sheet
from qedflow.core.problems.problem import Language, Problem, stems_for
from qedflow.core.problems.records import Records
from qedflow.core.problems.sheet_problems import looks_like_sheet, read_sheet
from qedflow.core.projects.archives import is_archive, project_name
from qedflow.core.projects.definitions import undefined_labels, undefined_macros
from qedflow.core.projects.source import FigureFile, Source, follow, included_by, read_source
from qedflow.core.text import format_size, read_bytes, read_text

_TEXT_SUFFIXES = (".tex", ".md", ".txt", ".latex", ".markdown")
_LITTER = re.compile(
    r"[.#].*|~\$.*|.*~|thumbs\.db|desktop\.ini|__macosx"
    r"|.*\.(?:aux|bak|bbl|blg|fdb_latexmk|fls|log|orig|out|swp|synctex\.gz|tmp|toc)",
    re.IGNORECASE,
)
_NOT_A_PROBLEM = ("readme", "license", "licence")
_NOT_TEXT = re.compile("[\x00\ud800-\udfff]")
_VISIBLE = re.compile(r"[^\s\x00\u200b-\u200d\u2060\ufeff]")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_LIBRARY_SUFFIXES = (".xlsx", ".xlsm", ".yaml", ".yml", ".parquet")
_SHEET_SUFFIXES = (".csv", ".tsv")
_MOST_NAMED = 12


class ProblemSet(Frozen):
    problems: tuple[Problem, ...]
    warnings: tuple[str, ...] = ()


def read_problems(path: Path, options: InputSettings | None = None, *, repair: bool = False) -> ProblemSet:
    """The problems at ``path``. With ``repair``, a fault that spares other problems is only a warning."""
    faults, options = InputFaults(repair), options or InputSettings()
    try:
        is_set = path.is_dir() and not any(path.glob("00README*"))
        entries = (
            _read_folder(path, faults, options)
            if is_set
            else _read_with_origin(path, faults, options, "prob")
        )
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path and its mode.") from None
    entries = [_with_clean_id(entry, faults) for entry in _split(entries, path, faults, options)]
    named = _with_distinct_ids(entries, faults)
    statements = {id_: source for id_, entry in named.items() if (source := _statement(entry, faults))}
    figures = {id_: _figures(it, options.figures.get(id_, ()), faults) for id_, it in statements.items()}
    if unknown := [quote(id_) for id_ in options.figures if id_ not in named]:
        faults.warnings.append(f"input.figures names {', '.join(unknown[:5])}, which {path} does not have.")
    # A file's name can hold bytes that are not text.
    warnings = tuple(_NOT_TEXT.sub("\ufffd", warning) for warning in faults.warnings)
    if not statements:
        advice = (
            f"Give JSON, JSON Lines, CSV or {', '.join(_TEXT_SUFFIXES[:3])} files with a statement in them, "
            "or .lean files with a theorem that has sorry."
        )
        raise InputError(" ".join([f"{path} holds no problems.", *warnings[:3], advice]))
    stems = stems_for(list(statements))
    problems = (
        Problem(id=id_, latex=source.text, stem=stem, figures=figures[id_], language=named[id_].language)
        for (id_, source), stem in zip(statements.items(), stems, strict=True)
    )
    return ProblemSet(problems=tuple(problems), warnings=warnings)


def _read_with_origin(
    path: Path, faults: InputFaults, options: InputSettings, prefix: str
) -> list[RawProblem]:
    if path.is_dir() or is_archive(path):
        source = read_source(path, MOST_BYTES)
        return [RawProblem(str(path), project_name(path), source.text, origin=source)]
    entries = _read_file(path, faults, options, prefix)
    if len(entries) == 1 and not entries[0].from_record:
        # Before a sheet is split, since its problems may be in the files that it includes.
        source = follow(entries[0].latex, str(path), path)
        return [replace(entries[0], latex=source.text, origin=source)]
    return [it if it.language is Language.LEAN else replace(it, origin=path) for it in entries]


def _read_file(path: Path, faults: InputFaults, options: InputSettings, prefix: str) -> list[RawProblem]:
    suffix = path.suffix.lower()
    if suffix in _LIBRARY_SUFFIXES:
        return _with_ids(_entries_by_library(path, faults, options), path, prefix)
    text = read_text(path, MOST_BYTES)
    if suffix == ".lean" or (suffix in (".txt", "") and looks_like_lean(text)):
        return read_lean(text, path, faults)
    if (entries := _entries_in_text(path, text, faults, options)) is not None:
        return _with_ids(entries, path, prefix)
    if suffix in _TEXT_SUFFIXES or not suffix:
        return [RawProblem(str(path), path.stem, text)]
    raise InputError(
        f"{path} is not in a form that qedflow reads. Give JSON, JSON Lines, CSV, .xlsx, YAML, Parquet, "
        "one .tex, .md, .txt or .lean file, or a folder of them."
    )


def _entries_in_text(
    path: Path, text: str, faults: InputFaults, options: InputSettings
) -> list[RawProblem] | None:
    """None if it is neither JSON nor a sheet."""
    records, suffix = Records(str(path), faults, options, published_ids=False), path.suffix.lower()
    # Notepad saves problems.json as problems.json.txt, and a pipe has no suffix at all.
    if suffix in _JSON_SUFFIXES or looks_like_json(text):
        read_json(text, records)
    elif suffix in _SHEET_SUFFIXES or (suffix in (".txt", "") and looks_like_sheet(text, records.keys)):
        read_sheet(text, records)
    else:
        return None
    return records.entries


def _entries_by_library(path: Path, faults: InputFaults, options: InputSettings) -> list[RawProblem]:
    """A format's library is loaded only for such a file."""
    records, suffix = Records(str(path), faults, options, published_ids=True), path.suffix.lower()
    if suffix == ".parquet":
        from qedflow.core.problems.parquet_problems import parquet_as_json

        read_written_json(parquet_as_json(read_bytes(path, MOST_BYTES), str(path)), records)
    elif suffix in (".yaml", ".yml"):
        from qedflow.core.problems.yaml_problems import read_yaml

        read_yaml(read_text(path, MOST_BYTES), records)
    else:
        from qedflow.core.problems.workbook_problems import read_workbook

        read_workbook(read_bytes(path, MOST_BYTES), records)
    return records.entries


def _with_ids(entries: list[RawProblem], path: Path, prefix: str) -> list[RawProblem]:
    given = {entry.id for entry in entries}
    for index, entry in enumerate(entries):
        if entry.id is None or not entry.id.strip():
            id_ = path.stem if len(entries) == 1 else f"{prefix}-{index + 1:03d}"
            entries[index] = replace(entry, id=_unused(id_, given))
    return entries


def _read_folder(folder: Path, faults: InputFaults, options: InputSettings) -> list[RawProblem]:
    files, others, in_lean = [], [], []
    for path in sorted(folder.iterdir(), key=_natural_order):
        if _LITTER.fullmatch(path.name):
            continue
        readable = path.suffix.lower() in (*_TEXT_SUFFIXES, *_JSON_SUFFIXES)
        # A dangling link stays in, to be reported; a named pipe would block for ever.
        if readable and path.stem.lower() not in _NOT_A_PROBLEM and (path.is_file() or not path.exists()):
            files.append(path)
        elif is_lean_file(path):
            in_lean.append(path)
        else:
            others.append(path)
    # A Lake project's JSON and Markdown are its own, and its problems are in subfolders.
    if not files or is_lake_project(folder):
        nested = sorted(lean_files(folder), key=lambda path: (path.parent, _natural_order(path)))
        if found := read_lean_files(nested, faults):
            return found
        files, in_lean = [path for path in files if path.name != "lake-manifest.json"], []
    check_count(len(files), str(folder))
    if sum(path.stat().st_size for path in files if path.exists()) > MOST_BYTES:
        raise InputError(f"{folder} holds more than the limit of {format_size(MOST_BYTES)}. Split it.")
    parts, home = included_by(files), folder.resolve()
    files = [path for path in files if home / path.name not in parts]
    parts.update(up for part in list(parts) for up in part.parents)
    if ignored := [quote(path.name) for path in others if home / path.name not in parts]:
        more = f" and {len(ignored) - 5} more" if len(ignored) > 5 else ""
        faults.warnings.append(f"{folder}: not read as problems: {', '.join(ignored[:5])}{more}.")
    entries = read_lean_files(in_lean, faults)
    for path in files:
        try:
            entries += _read_with_origin(path, faults, options, path.stem)
        except InputError as error:
            if not faults.repair:
                raise
            faults.warnings.append(f"{error} It is left out.")
        check_count(len(entries), str(folder))
    return entries


def _split(
    entries: list[RawProblem], path: Path, faults: InputFaults, options: InputSettings
) -> list[RawProblem]:
    found: list[RawProblem] = []
    for entry in entries:
        parts = [entry] if entry.from_record else split_sheet(entry, faults, split=options.split)
        found += [replace(part, origin=entry.origin) for part in parts]
        check_count(len(found), str(path))
    return found


def _natural_order(path: Path) -> tuple[list[str | int], str]:
    parts = re.split(r"([0-9]+)", path.stem.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path.name


def _with_clean_id(entry: RawProblem, faults: InputFaults) -> RawProblem:
    id_ = _without_non_text(entry.id or "", f"{entry.place}: the id", faults) or "problem"
    return replace(entry, id=id_, place=f"{entry.place} ({quote(id_)})" if entry.from_json else entry.place)


def _with_distinct_ids(entries: list[RawProblem], faults: InputFaults) -> dict[str, RawProblem]:
    given = {entry.id for entry in entries}
    named: dict[str, RawProblem] = {}
    for entry in entries:
        id_ = entry.id or ""
        if id_ in named:
            fault = f"{entry.place}: duplicate id {quote(id_)}, already used by {named[id_].place}"
            id_ = _unused(id_, given)
            given.add(id_)
            faults.report(fault, fix="Give each problem its own id", repair=f"It runs as {quote(id_)}")
        named[id_] = entry
    return named


def _unused(id_: str, given: set[str | None]) -> str:
    return id_ if id_ not in given else next(new for n in count(2) if (new := f"{id_}-{n}") not in given)


def _statement(entry: RawProblem, faults: InputFaults) -> Source | None:
    """The statement as the model will read it, or None for a problem that is left out."""
    if not _VISIBLE.search(entry.latex):
        fault = f"{entry.place}: the statement is empty"
        faults.report(fault, fix="Write it, or remove the problem", repair="It is left out")
        return None
    if len(entry.latex) > MOST_CHARACTERS:
        fault = (
            f"{entry.place}: the statement has {len(entry.latex):,} characters, "
            f"over the limit of {MOST_CHARACTERS:,}"
        )
        faults.report(fault, fix="Shorten it", repair="It is left out")
        return None
    latex = _without_non_text(entry.latex, f"{entry.place}: the statement", faults)
    if entry.from_json:
        latex = _with_backslashes(latex, entry, faults)
    latex = latex.replace("\r\n", "\n").replace("\r", "\n")
    return _whole_statement(latex, entry.place, entry.origin, faults) if entry.origin else Source(latex)


def _whole_statement(latex: str, place: str, origin: Path | Source, faults: InputFaults) -> Source | None:
    """None for a problem that is left out, since running it would mean guessing at a missing part."""
    try:
        source = replace(origin, text=latex) if isinstance(origin, Source) else follow(latex, place, origin)
        source.require_packages(place)
        if len(whole := source.whole()) > MOST_CHARACTERS:
            raise InputError(
                f"{place}: with what it includes, the statement has {len(whole):,} characters, "
                f"over the limit of {MOST_CHARACTERS:,}. Shorten it."
            )
    except InputError as error:
        if not faults.repair:
            raise
        faults.warnings.append(f"{error} It is left out.")
        return None
    if unknown := undefined_macros(whole, source.other_packages):
        faults.warnings.append(
            f"{place}: undefined macros, whose meaning the model must guess: {_first_of(unknown)}. "
            "Define them, or \\input their file."
        )
    if unknown := undefined_labels(whole):
        faults.warnings.append(
            f"{place}: references to labels that are not in the statement: {_first_of(unknown)}. "
            "The referees see nothing else, so copy in what it needs."
        )
    return Source(whole, figures=source.figures) if whole else None


def _first_of(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(name[:40] for name in names[:_MOST_NAMED]) + more


def _figures(statement: Source, named: Sequence[Path], faults: InputFaults) -> tuple[Figure, ...]:
    """The problems of a sheet share its source, so each keeps only the figures that it names."""
    included = (it for it in statement.figures if it.path is None or it.path.stem in statement.text)
    files = {it.path or it.place: it for it in (*included, *(FigureFile(str(path), path) for path in named))}
    figures: list[Figure] = []
    for file in files.values():
        if file.path is None and named:  # The settings give it in another way.
            continue
        try:
            if len(figures) == MOST_FIGURES:
                raise InputError(f"{file.place} is past the limit of {MOST_FIGURES} figures.")
            figures.append(read_figure(file.name, file.read(), file.place))
        except InputError as error:
            faults.warnings.append(f"{error} As it is, it is not shown to the model.")
    return tuple(figures)


def _with_backslashes(latex: str, entry: RawProblem, faults: InputFaults) -> str:
    restored, swallowed = restore_commands(latex, damaged=entry.invalid_escape is not None)
    if command := swallowed or entry.invalid_escape:
        command = command[:40] if command.isprintable() else "\\"
        effect = "was read as a control character" if swallowed else "is not a valid JSON escape"
        faults.report(
            f"{entry.place}: the backslash of {command} {effect}",
            fix=f"In JSON every backslash is doubled: write \\{command}, and so throughout",
            repair="The backslashes were put back; check the statement with `qedflow problems --contest`",
        )
    return restored


def _without_non_text(text: str, what: str, faults: InputFaults) -> str:
    if found := _NOT_TEXT.search(text):
        faults.report(
            f"{what} holds U+{ord(found[0]):04X}, which is not text, at character {found.start() + 1}",
            fix="Remove it",
            repair="It was taken out",
        )
    return _NOT_TEXT.sub(lambda match: "" if match[0] == "\0" else "\ufffd", text)
