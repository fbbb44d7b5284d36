"""The mechanical checks on a manuscript, with real pdflatex."""

import asyncio
import os
import re
import signal
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from qedflow.core.config.settings import LatexSettings
from qedflow.core.errors import ConfigError
from qedflow.core.gate.findings import Finding, Severity, Typeset
from qedflow.core.output.files import naming_full_disk
from qedflow.core.output.locks import one_of
from qedflow.core.output.scratch import scratch_folder
from qedflow.core.projects.references import BIBLIOGRAPHY, with_list
from qedflow.core.projects.source import Source, with_files
from qedflow.tools.latex import log as texlog
from qedflow.tools.latex.attachments import READ_POSTSCRIPT_AS_PDF, attach, left_blank, with_digest
from qedflow.tools.latex.bibliography import make_list, without_biblatex
from qedflow.tools.latex.characters import clean, unprintable
from qedflow.tools.latex.extract import from_file, from_reply
from qedflow.tools.latex.font_map import WholeMapNeededError, shortened
from qedflow.tools.latex.installation import find_tex
from qedflow.tools.latex.layout import PROBE, layout_findings
from qedflow.tools.latex.markdown import TooDeepError
from qedflow.tools.latex.normalise import normalise
from qedflow.tools.latex.omissions import with_omissions
from qedflow.tools.latex.pdf import inspect
from qedflow.tools.latex.sandbox import (
    MAX_OUTPUT_BYTES,
    ForeignFileError,
    TexFolder,
    TooMuchOutputError,
    pass_with_drawn_fonts,
    run_pass,
)
from qedflow.tools.latex.source import MAX_NESTING, masked, nesting_depth

MAX_BYTES = 1_000_000
_LONG_LINE = 190_000  # TeX Live's buffer holds 200,000 bytes, and overflowing it leaves nothing in the log.
_MAX_PASSES = 4
_REMEMBERED = 4
_MAX_CONCURRENT = 4
_MAX_SHARED = 8
_LONGEST_WAIT = 20.0
"""For a turn. Other problems' manuscripts may be looping until their timeout."""
_REPRODUCIBLE = r"\pdfinfoomitdate=1 \pdftrailerid{}\pdfsuppressptexinfo=-1 \pdfsetrandomseed 1 "
_REFERS = re.compile(r"\\(?:(?:eq|page|auto|c|C)?ref|cite[pt]?|tableofcontents)\b")
_TOO_DEEP = f"Braces, environments or lists nest over {MAX_NESTING} levels deep. Close or flatten them."
_NO_TEXT = "The document has no text. Write the proof between \\begin{document} and \\end{document}."


def require_tex() -> None:
    """Raise ConfigError, with the command that installs it, unless a usable TeX is present."""
    find_tex()


class PdfLatex:
    """A ``Compiler``. Whatever is wrong with the text is a finding; only a fault of the machine raises."""

    def __init__(self, settings: LatexSettings, shared: Path | None = None) -> None:
        """Compilers that name the same ``shared`` folder take turns, so TeX never crowds out the streams."""
        self._settings = settings
        self._cores = min(os.cpu_count() or 1, _MAX_SHARED)
        self._shared = shared
        self._slots = asyncio.Semaphore(min(self._cores, _MAX_CONCURRENT))
        self._recent: dict[str, Typeset] = {}
        self._files: Mapping[str, bytes] = {}
        self._usual_fonts = True
        """Until a manuscript uses others, as its revisions then will."""

    async def check(self, reply: str) -> Typeset:
        found = from_reply(clean(reply))
        try:
            if refusal := _refusal(found.text):
                return refusal
            return with_omissions(await self.render(normalise(found.text)), reply, found)
        except TooDeepError:
            return _failed(found.text, "too_deep", _TOO_DEEP)

    async def render(self, tex: str) -> Typeset:
        if refusal := _refusal(tex):
            return refusal
        if tex in self._recent:
            return self._recent[tex]
        turn = one_of(self._cores, self._shared / "tex", _LONGEST_WAIT) if self._shared else nullcontext()
        async with self._slots, turn:
            try:
                typeset = await self._compile(tex)
            except TimeoutError:
                # Not remembered: the machine may only have been busy.
                limit = f"{self._settings.timeout:g} s"
                return _failed(
                    tex, "timeout", f"TeX ran for over {limit}. Look for a macro that calls itself."
                )
        self._recent[tex] = typeset
        if len(self._recent) > _REMEMBERED:
            del self._recent[next(iter(self._recent))]
        return typeset

    async def _compile(self, tex: str) -> Typeset:
        try:
            with self._workspace(tex) as space:
                if self._usual_fonts and not self._files and (whole := find_tex().font_map):
                    space.short_map.write_bytes(shortened(whole))
                status = await self._passes(space, draft=bool(_REFERS.search(masked(tex))))
                typeset = self._judge(tex, space, status)
                if not typeset.shippable:
                    _require_room(space)
                return typeset
        except WholeMapNeededError:
            self._usual_fonts = False
            return await self._compile(tex)
        except TooMuchOutputError:
            message = (
                f"TeX wrote over {MAX_OUTPUT_BYTES >> 20} MB or too many files. Look for an endless loop."
            )
            return _failed(tex, "output_limit", message)
        except ForeignFileError:
            return _failed(
                tex, "file_access", "The manuscript opens a file outside its folder. Make it one file."
            )

    @contextmanager
    def _workspace(self, tex: str) -> Iterator[TexFolder]:
        advice = "Free some space, or set TMPDIR."
        with naming_full_disk("TeX's files in the temporary folder", advice), scratch_folder("tex") as folder:
            space = TexFolder(Path(folder).resolve(), len(self._files), sum(map(len, self._files.values())))
            space.job.mkdir()
            attach(space, self._files)
            space.file("tex").write_bytes(tex.encode())
            yield space

    async def _passes(self, space: TexFolder, *, draft: bool) -> int:
        """Run TeX until references settle. A pass that is known not to be the last writes no PDF."""
        installation, seconds = find_tex(), self._settings.timeout
        prelude = _REPRODUCIBLE + PROBE + (READ_POSTSCRIPT_AS_PDF if self._files else "")
        async with asyncio.timeout(seconds):
            for count in range(_MAX_PASSES):
                status = await run_pass(installation, space, prelude, draft=draft, seconds=seconds)
                if status == -signal.SIGABRT:
                    status = await pass_with_drawn_fonts(installation, space, prelude, seconds)
                if status or not (draft or texlog.wants_rerun(_log(space), first=count == 0)):
                    break
                draft = False
        if status in (-signal.SIGKILL, -signal.SIGXCPU):
            raise TimeoutError
        return status

    def _judge(self, tex: str, space: TexFolder, status: int) -> Typeset:
        log = _log(space)
        if status and not space.file("log").exists():
            _require_room(space)
            raise ConfigError("pdflatex stopped before reading the manuscript. Run it by hand to see why.")
        if status:
            if errors := texlog.errors(log, tex):
                return Typeset(tex=tex, compiles=False, pages=None, findings=tuple(errors))
            if max(map(len, tex.encode().split(b"\n"))) > _LONG_LINE:
                return _failed(tex, "compile_error", "A line is too long for TeX to read. Break it up.")
            return _failed(tex, "compile_error", f"TeX stopped with status {status}: {log[-300:].strip()}")
        pdf = space.read("pdf")
        if not pdf and "No pages of output" in log:
            return _failed(tex, "no_text", _NO_TEXT)
        contents = inspect(pdf, tex) if pdf else None
        if contents is None:
            return _failed(tex, "compile_error", r"TeX wrote no readable PDF. Remove any \pdf... commands.")
        pages, has_text = contents
        findings = [] if has_text else [Finding(kind="no_text", severity=Severity.MAJOR, message=_NO_TEXT)]
        findings += layout_findings(log, pages, self._settings.max_pages) + texlog.warnings(log)
        findings += left_blank(self._files)
        findings += [
            Finding(
                kind="missing_glyph",
                severity=Severity.MAJOR,
                location=f"line {line}",
                message=f"pdflatex cannot print {character} (U+{ord(character):04X}). Write it in LaTeX.",
            )
            for character, line in unprintable(tex)
        ]
        return Typeset(tex=tex, compiles=True, pages=pages, findings=tuple(findings), pdf=pdf)


class ProjectLatex(PdfLatex):
    """A ``Compiler`` for one project. The text that it gives holds all that a referee must read."""

    def __init__(self, settings: LatexSettings, source: Source) -> None:
        super().__init__(settings)
        self._source = source
        self._files = source.files

    async def check(self, reply: str) -> Typeset:
        references = self._source.references
        found = from_file(clean(reply))
        manuscript = without_biblatex(found.text)
        if refusal := _refusal(manuscript):
            return refusal
        printed, shown = references.printed, dict(self._source.shown)
        try:
            tex = normalise(manuscript)
            if not printed and BIBLIOGRAPHY.search(masked(tex)):
                printed = await self._run_bibtex(tex)
            if printed:
                tex = normalise(with_list(tex, clean(printed)))
            else:
                # Not under the databases' own names, which TeX would be asked to write.
                shown |= {f"cited{n}.bib": body for n, body in enumerate(references.cited.values())}
        except TooDeepError:
            return _failed(manuscript, "too_deep", _TOO_DEEP)
        # Only now, since normalising would take a package's lines for the manuscript's.
        typeset = await self.render(with_digest(with_files(tex, shown), self._files))
        return with_omissions(typeset, reply, found)

    async def _run_bibtex(self, tex: str) -> str:
        installation, seconds = find_tex(), self._settings.timeout
        # Compiling the manuscript reports each of these, or the citations that are left undefined.
        with suppress(TimeoutError, TooMuchOutputError, ForeignFileError), self._workspace(tex) as space:
            async with asyncio.timeout(seconds):
                await run_pass(installation, space, READ_POSTSCRIPT_AS_PDF, draft=True, seconds=seconds)
                return await make_list(installation, space, list(self._source.references.databases), seconds)
        return ""


def _require_room(space: TexFolder) -> None:
    """TeX ignores some failed writes. If a full disk is the cause of a fault, this write fails too."""
    (space.root / "room").write_bytes(os.urandom(2**18))


def _log(space: TexFolder) -> str:
    return space.read("log").decode(errors="replace")


def _failed(tex: str, kind: str, message: str) -> Typeset:
    finding = Finding(kind=kind, severity=Severity.MAJOR, message=message)
    return Typeset(tex=tex, compiles=False, pages=None, findings=(finding,))


def _refusal(text: str) -> Typeset | None:
    """The answer for text that is not worth giving to TeX."""
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        return _failed(clean(text), "encoding", "The text is not valid Unicode. Write its symbols in LaTeX.")
    if size > MAX_BYTES:
        return _failed(
            text, "too_large", f"The manuscript has {size:,} bytes; the limit is 1 MB. Shorten it."
        )
    if nesting_depth(text) > MAX_NESTING:
        return _failed(text, "too_deep", _TOO_DEEP)
    return None
