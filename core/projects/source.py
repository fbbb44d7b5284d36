"""A statement or manuscript with everything that it includes. ``docs/problems.md`` gives the rules."""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from qedflow.core.context.figures import LARGEST_FIGURE
from qedflow.core.errors import InputError
from qedflow.core.output.scratch import scratch_folder
from qedflow.core.projects.archives import MOST_MEMBERS, MOST_UNPACKED, is_archive, unpack
from qedflow.core.projects.definitions import shown_packages, undefined_macros
from qedflow.core.projects.folder import MOST_TEXT, Project, installed
from qedflow.core.projects.inclusion import FIGURES, Inclusion, stored_name
from qedflow.core.projects.main_file import find_main
from qedflow.core.projects.references import References, find_references, with_list
from qedflow.core.projects.scripts import find_scripts
from qedflow.core.projects.syntax import BEGIN_DOCUMENT, code_of
from qedflow.core.text import format_size, read_bytes, read_text

_NAMES_A_FILE = re.compile(
    r"\\(?:[a-z@]{0,9}input|(?:sub)?(?:include|import)|subfile|(?:Input)?IfFileExists|usepackage|RequirePackage"
    r"|documentclass|bibliography|add(?:bibresource|globalbib)|e?psf|VerbatimInput)"
)
_SUPPORT = (".bst", ".clo", ".cfg", ".def", ".fd", ".ldf", ".rtx", ".dat", ".csv", ".table")
"""What a class, BibTeX or a plot reads without the text naming it in a command that is followed."""


@dataclass(frozen=True)
class FigureFile:
    place: str
    path: Path | None
    data: bytes | None = None
    """For one in an archive, which is unpacked only for a moment."""

    @property
    def name(self) -> str:
        return self.path.name if self.path else ""

    def read(self) -> bytes:
        if self.path is None:
            raise InputError(f"{self.place} is missing. Put it in the project, or correct the name.")
        return read_bytes(self.path, LARGEST_FIGURE) if self.data is None else self.data


@dataclass(frozen=True)
class Source:
    text: str
    """With every included file in its place."""
    shown: Mapping[str, str] = field(default_factory=dict)
    """By name, what a reader needs of the files that cannot be put in place, such as packages."""
    references: References = field(default_factory=References)
    other_packages: tuple[str, ...] = ()
    figures: tuple[FigureFile, ...] = ()
    files: Mapping[str, bytes] = field(default_factory=dict)
    """What TeX needs beside the text. Filled only for a manuscript that is to be compiled."""
    read: frozenset[Path] = frozenset()
    """The files that it was made from."""
    parts: Mapping[str, str] = field(default_factory=dict)
    """The main file and the ``.tex`` files that it includes, by name. Filled as ``files`` is."""

    def whole(self) -> str:
        """All that a model must see, where the text is not compiled."""
        text = with_list(self.text, self.references.printed) if self.references.printed else self.text
        return with_files(text, {**self.shown, **self.references.cited})

    def require_packages(self, place: str) -> None:
        """A package that is nowhere to be found matters if the text has macros that it may define."""
        if self.other_packages and (unknown := undefined_macros(self.whole(), self.other_packages)):
            present = {path.name for path in installed(*self.other_packages, "article.cls")}
            present |= {"biblatex.sty"} if present else set()  # natbib stands in for it.
            if present and (missing := [name for name in self.other_packages if name not in present]):
                raise InputError(
                    f"{place}: {', '.join(missing[:5])} is missing, and may define {', '.join(unknown[:5])}. "
                    "Put it beside the main file, or install it."
                )


def with_files(text: str, files: Mapping[str, str]) -> str:
    """LaTeX's own way to carry a file in a document. It leaves a file of that name alone."""
    blocks = "".join(
        f"\\begin{{filecontents*}}{{{name}}}\n{body.rstrip()}\n\\end{{filecontents*}}\n"
        for name, body in files.items()
    )
    begin = BEGIN_DOCUMENT.search(code_of(text)) if blocks else None
    head, rest = (text[: begin.start()], text[begin.start() :]) if begin else ("", text)
    return head + ("\n" if head and not head.endswith("\n") else "") + blocks + rest


def read_source(path: Path, limit: int, *, to_compile: bool = False) -> Source:
    """From a main file, a folder or an archive. ``limit`` is in bytes, for the text with what it includes."""
    with scratch_folder("source") as scratch:
        if is_archive(path):
            root = Path(scratch).resolve()
            unpack(path, root)
            project = Project(root, root, path)
        else:
            project = Project.around(path if path.is_dir() else path.parent)
        if project.archive or path.is_dir():
            main = find_main(project, path)
            project, place, text = replace(project, home=main.parent), project.shown(main), project.text(main)
        else:
            main, place, text = project.home / path.name, str(path), read_text(path, limit)
        source = follow(text, place, main, project, to_compile=to_compile)
        if to_compile:
            source = replace(source, parts={place: text} | _included(project, source.read - {main}))
            scripts = find_scripts(project, source.text, whole_folder=bool(project.archive) or path.is_dir())
            # TeX finds each in place, and so need not write it into a folder that it lacks.
            files = {name: body.encode() for name, body in scripts.items()} | dict(source.files)
            source = replace(source, shown={**source.shown, **scripts}, files=files)
    if len(source.text.encode(errors="replace")) > limit:
        raise InputError(
            f"{path}, with what it includes, is over the limit of {format_size(limit)}. Split it."
        )
    return replace(source, read=source.read | {main})


def _included(project: Project, paths: Iterable[Path]) -> dict[str, str]:
    texts = {}
    for path in sorted(paths):
        if path.suffix == ".tex":
            with suppress(InputError):  # One that TeX passes over need not be readable.
                name = project.shown(path) if project.archive else os.path.relpath(path)
                texts[name] = project.text(path)
    return texts


def included_by(files: Iterable[Path]) -> set[Path]:
    """The files that are parts of these, whatever else is wrong. Those in a circle are not."""
    parts: dict[Path, set[Path]] = {}
    room = 10 * MOST_TEXT
    for file in files:
        with suppress(InputError):
            if file.is_file() and _NAMES_A_FILE.search(text := read_text(file, MOST_TEXT)):
                project = Project.around(file.parent)
                main, inclusion = project.home / file.name, Inclusion(project, file.stem)
                parts[main] = inclusion.used
                if ".json" in file.suffix:
                    text = re.sub(r"\\(.)", lambda escape: "\n" if escape[1] == "n" else escape[1], text)
                try:
                    inclusion.read(text, str(file), main)
                finally:
                    room -= inclusion.size
        if room < 0:
            raise InputError(f"{file.parent} includes over {format_size(10 * MOST_TEXT)} of text. Split it.")
    return {part for main, used in parts.items() for part in used if main not in parts.get(part, ())}


def follow(
    text: str, place: str, main: Path, project: Project | None = None, *, to_compile: bool = False
) -> Source:
    """For a text that the file ``main`` holds."""
    if not _NAMES_A_FILE.search(text):
        return Source(text)
    project = project or Project.around(main.parent)
    main, inclusion = project.home / main.name, Inclusion(project, main.stem)
    text = inclusion.read(text, place, main)
    if inclusion.faults:
        raise inclusion.faults[0]
    references = find_references(project, text, main.stem, place, inclusion.written)
    packages = {stored_name(project, path): body for path, body in inclusion.packages.items()}
    shown = shown_packages(packages, text) if packages else {}
    shown |= {stored_name(project, path): body for path, body in inclusion.listings.items()}
    return Source(
        text,
        {name: body for name, body in shown.items() if name not in inclusion.written},
        references,
        tuple(name for name in dict.fromkeys(inclusion.other_packages) if name not in inclusion.written),
        tuple(
            FigureFile(named, path, path.read_bytes() if path and project.archive else None)
            for named, path in inclusion.figures.items()
        ),
        _files(project, inclusion, references, place) if to_compile else {},
        frozenset({main, *inclusion.used}),
    )


def _files(project: Project, inclusion: Inclusion, references: References, place: str) -> dict[str, bytes]:
    if missing := [figure for figure, path in inclusion.figures.items() if path is None]:
        raise InputError(f"{missing[0]} is missing. Put it in the project, or correct the name.")
    paths = [*inclusion.packages, *inclusion.listings, *filter(None, inclusion.figures.values())]
    wanted = {".bst"} if references.databases else set()
    wanted.update(_SUPPORT if inclusion.packages or "pgfplots.sty" in inclusion.other_packages else ())
    wanted.update(FIGURES if inclusion.has_computed_figures else ())
    paths += [path for path in project.files() if path.suffix in wanted] if wanted else []
    named = {stored_name(project, path): path for path in paths}
    named |= {f"database{n}.bib": path for n, path in enumerate(references.databases.values())}
    if len(named) > MOST_MEMBERS or sum(path.stat().st_size for path in named.values()) > MOST_UNPACKED:
        raise InputError(
            f"{place}: its figures and packages are over the limit of {MOST_MEMBERS:,} files or "
            f"{format_size(MOST_UNPACKED)}. Give the paper a folder of its own, or shrink the figures."
        )
    return {name: read_bytes(path, MOST_UNPACKED) for name, path in named.items()}
