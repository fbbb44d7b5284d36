"""pdflatex or BibTeX on untrusted text: no secrets, no programs, no files but its own, and limits."""

import errno
import math
import os
import re
import shutil
import signal
from dataclasses import dataclass
from pathlib import Path

from qedflow.core.errors import ConfigError
from qedflow.tools.latex.font_map import FONT_MAP, WholeMapNeededError, require_usual_fonts
from qedflow.tools.latex.installation import Installation
from qedflow.tools.sandbox.profile import Profile
from qedflow.tools.sandbox.running import Finished, SandboxError, run

JOB = "manuscript"
MAX_OUTPUT_BYTES = 32 * 2**20
_MAX_FILES = 200
_MEMORY_MB = 1024
_LIBRARY_MISSING = 127
_FONTS = Path("/usr/share/fonts")  # Distributions link some of TeX's fonts to here.
_ENVIRONMENT = {
    "openin_any": "p",
    "openout_any": "p",
    "shell_escape": "f",
    "max_print_line": "10000",
    "error_line": "200",
    "half_error_line": "120",
    "SOURCE_DATE_EPOCH": "0",
    # Trace every fopen to stderr. A document can overwrite the -recorder file, but not this.
    "KPATHSEA_DEBUG": "4",
} | {f"MKTEX{kind}": "0" for kind in ("TEX", "TFM", "PK", "MF", "FMT")}
_MAP_FOLDERS = ".:..:"  # The job's, as always, then the short map's, then TeX's own.
_OPENED = re.compile(rb"^kdebug:fopen\((.*), [a-z+]+\) => 0x0*[1-9a-f]", re.MULTILINE)
_RECORDED = re.compile(rb"^(?:INPUT|OUTPUT) (.*)$", re.MULTILINE)
# The document chooses the name and the resolution, so both are held to plain values.
_SOUGHT = re.compile(r"^kdebug:start search\(xname=([a-zA-Z][a-zA-Z0-9]{0,30})\.([1-9]\d{1,3})pk,", re.M)
_BASE_RESOLUTION = 600
_MOST_FONTS = 20


class TooMuchOutputError(Exception):
    """The document wrote more than the limit."""


class ForeignFileError(Exception):
    """The document opened a file outside its folder and TeX's own. Nothing it wrote may be shown."""


@dataclass(frozen=True)
class TexFolder:
    """A temporary folder. TeX is confined to ``job``."""

    root: Path
    given_files: int = 0
    given_bytes: int = 0
    """A project's own, which do not count as output."""

    @property
    def job(self) -> Path:
        return self.root / "job"

    @property
    def short_map(self) -> Path:
        """If it exists, TeX reads it in place of the installation's."""
        return self.root / FONT_MAP

    def file(self, suffix: str) -> Path:
        return self.job / f"{JOB}.{suffix}"

    def read(self, suffix: str) -> bytes:
        return self.file(suffix).read_bytes() if self.file(suffix).exists() else b""


async def run_pass(tex: Installation, space: TexFolder, prelude: str, *, draft: bool, seconds: float) -> int:
    """Run ``prelude`` and then the manuscript, and give the exit code. Cancelling this kills TeX."""
    done = await _run(tex, space, _pass(tex, prelude, draft=draft), seconds)
    if space.short_map.exists():
        if done.exit_code == -signal.SIGABRT:  # A font is missing.
            raise WholeMapNeededError
        require_usual_fonts(_opened(space, done.errors), space.file("pdf").name)
    return done.exit_code


def _pass(tex: Installation, prelude: str, *, draft: bool) -> list[str]:
    options = ["-no-shell-escape", "-interaction=batchmode", "-file-line-error", "-recorder"]
    options += ["-no-parse-first-line", f"-jobname={JOB}", *(["-draftmode"] if draft else [])]
    return [str(tex.pdflatex), *options, rf"{prelude}\csname @@input\endcsname {JOB}.tex"]


async def run_bibtex(tex: Installation, space: TexFolder, seconds: float) -> None:
    """Its exit code says little: it complains of one entry and prints the rest."""
    beside = shutil.which("bibtex", path=tex.pdflatex.parent) or shutil.which("bibtex")
    if beside is None:
        raise ConfigError(f"bibtex is not beside {tex.pdflatex}. Install it, or give the paper's .bbl file.")
    await _run(tex, space, [beside, "-terse", JOB], seconds)


async def _run(
    tex: Installation, space: TexFolder, arguments: list[str], seconds: float, *, searches: bool = False
) -> Finished:
    """Its ``errors`` trace the files that it opened, and with ``searches`` those that it looked for."""
    variables = _ENVIRONMENT | {"PATH": str(tex.pdflatex.parent), "TEXFONTMAPS": _MAP_FOLDERS}
    profile = Profile(
        name="TeX",
        read=(Path(arguments[0]).resolve().parent.parent / "lib", *tex.trees, _FONTS, space.short_map),
        variables=variables | ({"KPATHSEA_DEBUG": "36"} if searches else {}),
        seconds=seconds,
        latest=seconds,
        memory_mb=_MEMORY_MB,
        threads=1,
        output_bytes=MAX_OUTPUT_BYTES,
        # A figure is there twice: as it was given, and in the PDF.
        disk_mb=math.ceil((MAX_OUTPUT_BYTES + 2 * space.given_bytes) / 2**20),
        files=_MAX_FILES + space.given_files,
        niceness=0,
        fallback=True,
    )
    try:
        done = await run(profile, arguments, space.job)
    except SandboxError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise ConfigError(f"TeX's sandbox failed: {error}. Reinstall TeX Live.") from None
    if done.exit_code == _LIBRARY_MISSING:
        cause = done.errors[-500:].decode(errors="replace").strip()
        raise ConfigError(f"{arguments[0]} could not be started in its sandbox: {cause}. Reinstall TeX Live.")
    if done.limit_met:
        raise TimeoutError if done.limit_met.is_time else TooMuchOutputError
    _audit(tex, space, done.errors)
    return done


async def pass_with_drawn_fonts(tex: Installation, space: TexFolder, prelude: str, seconds: float) -> int:
    """Repeat a pass that aborted. A traced pdflatex aborts on a missing font, and only the trace names it."""
    for _ in range(_MOST_FONTS):
        done = await _run(tex, space, _pass(tex, prelude, draft=False), seconds, searches=True)
        if done.exit_code != -signal.SIGABRT:
            break
        sought = _SOUGHT.findall(done.errors.decode(errors="replace"))
        missing = [(name, dpi) for name, dpi in sought if not (space.job / f"{name}.{dpi}pk").exists()]
        if not missing or not await _draw(tex, space, *missing[0], seconds):
            break
    return done.exit_code


async def _draw(tex: Installation, space: TexFolder, name: str, resolution: str, seconds: float) -> bool:
    font = f"{name}.{resolution}"
    metafont, packer = tex.pdflatex.with_name("mf-nowin"), tex.pdflatex.with_name("gftopk")
    if not (metafont.exists() and packer.exists()):
        return False
    # A folder of its own, so that METAFONT reads TeX's sources and nothing that the document wrote.
    own = TexFolder(space.root / font)
    own.job.mkdir(parents=True, exist_ok=True)
    program = rf"\mode:=ljfour; mag:={resolution}/{_BASE_RESOLUTION}; batchmode; input {name}"
    await _run(tex, own, [str(metafont), "-progname=mf", program], seconds)
    await _run(tex, own, [str(packer), f"./{font}gf", f"{font}pk"], seconds)
    drawn = own.job / f"{font}pk"
    if drawn.exists():
        shutil.copyfile(drawn, space.job / drawn.name)
    return drawn.exists()


def _opened(space: TexFolder, trace: bytes) -> set[str]:
    names = {*_OPENED.findall(trace), *_RECORDED.findall(space.read("fls"))}
    return {os.path.normpath(space.job / os.fsdecode(name.replace(b"\0", b""))) for name in names}


def _audit(tex: Installation, space: TexFolder, trace: bytes) -> None:
    """The guard that works without Landlock: look at what TeX opened, after the fact."""
    allowed = tuple(f"{folder}/" for folder in (space.job, *tex.trees, _FONTS, space.short_map))
    for path in _opened(space, trace):
        if not f"{path}/".startswith(allowed) and not f"{os.path.realpath(path)}/".startswith(allowed):
            raise ForeignFileError
