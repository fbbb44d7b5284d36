"""The text of a PDF, a TeX file or an arXiv source package. Unreadable ones raise ``ValueError``."""

import asyncio
import os
import re
import sys
import unicodedata
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

from qedflow.core.errors import InputError
from qedflow.core.projects.archives import DAMAGE, members
from qedflow.core.projects.folder import Project
from qedflow.core.projects.inclusion import Inclusion, LimitError
from qedflow.core.text import decode

PDF_SECONDS = 120
LARGEST_UNPACKED = 100_000_000
MOST_CHARACTERS = 8_000_000
_COMMENT = re.compile(r"(\\[\\%])|%[^\n]*")
_SWITCHED_OFF = re.compile(
    r"^[ \t]*\\iffalse\b(?:(?!\\else\b|\\if).)*?\\fi\b"
    r"|\\begin\{comment\}(?:(?!\\begin\{comment).)*?\\end\{comment\}",
    re.DOTALL | re.MULTILINE,
)
_TEX_SUFFIXES = (".tex", ".ltx", ".latex", ".bbl", "")
_ROOT = Path("/source")


def is_pdf(data: bytes) -> bool:
    return b"%PDF-" in data[:1024] and not data.startswith(b"\x1f\x8b")


def gunzip(data: bytes, limit: int) -> bytes:
    unpacker = zlib.decompressobj(wbits=31)
    with suppress(zlib.error):
        unpacked = unpacker.decompress(data, limit)
        if unpacker.eof:
            return unpacked
    raise ValueError(f"it is damaged, or unpacks to more than {limit // 10**6} MB")


async def pdf_text(data: bytes, pages: int = 100_000) -> str:
    """Parsed in a process of its own, because a thread stuck on a bad PDF could not be stopped."""
    reader = str(Path(__file__).with_name("pdf_reader.py"))
    try:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", reader, str(pages), str(PDF_SECONDS)),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.DEVNULL,
        )
    except OSError as error:
        raise ValueError(f"the PDF reader did not start ({error.strerror})") from None
    try:
        async with asyncio.timeout(PDF_SECONDS):
            output, _ = await process.communicate(data)
    except TimeoutError:
        raise ValueError(f"its PDF took more than {PDF_SECONDS} s to read") from None
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
    if process.returncode != 0:
        raise ValueError("its PDF is damaged, encrypted or too large")
    # Ligatures become letters, or no quotation of "finite" would be found.
    text = re.sub("[\ufb00-\ufb06]", lambda found: unicodedata.normalize("NFKC", found[0]), output.decode())
    if len(re.findall(r"[^\W\d_]{3}", re.sub(r"arXiv:.*", "", text[:100_000]))) < 5:
        raise ValueError("its PDF holds no text, as with a scan")
    return text.replace("\x00", "").strip()


def tex_text(tex: str) -> str:
    """Without what the authors commented out or left after the end, which the paper does not claim."""
    text = _SWITCHED_OFF.sub("", _COMMENT.sub(lambda found: found[1] or "", tex))
    return "".join(text.partition("\\end{document}")[:2])


def source_text(data: bytes) -> str:
    """arXiv sends a gzipped tar file, or one gzipped TeX file. Nothing is unpacked to disk."""
    data = gunzip(data, LARGEST_UNPACKED) if data.startswith(b"\x1f\x8b") else data
    files = _tex_files(data)
    mains = [path for path, text in files.items() if re.search(r"\\begin\s*\{document\}|\\bye\b", text)]
    sources = mains or [path for path in files if path.suffix != ".bbl"]
    text = max(_assembled(sources[:50], files), key=len, default="").strip()
    # A withdrawn paper's source is one comment, and some sources only wrap a PDF.
    if not text or "\\includepdf" in text or re.match(r"<!doctype|<html|<\?xml", text, re.IGNORECASE):
        raise ValueError("its source holds no TeX")
    if len(text) > MOST_CHARACTERS:
        raise ValueError("its source is too long")
    return text


def _tex_files(data: bytes) -> dict[Path, str]:
    files, room = {}, 2 * MOST_CHARACTERS
    try:
        for name, size, file in members(data):
            if file and (path := Path(os.path.normpath(_ROOT / name))).suffix.lower() in _TEX_SUFFIXES:
                if (room := room - size) < 0:
                    break
                files[path] = _decoded(file.read(size))
        else:
            return files
    except DAMAGE:
        raise ValueError("its source package is damaged") from None
    raise ValueError("its source is too long")


def _decoded(data: bytes) -> str:
    if data.startswith((b"%!PS", b"%PDF")):
        return ""
    try:
        return tex_text(decode(data, "the source"))
    except InputError:
        # Nobody here can save a download again. Its other bytes show as U+FFFD, never as a guessed symbol.
        return "" if b"\0" in data else tex_text(data.decode(errors="replace"))


@dataclass(frozen=True)
class _Download(Project):
    """A project that is only in memory."""

    texts: Mapping[Path, str] = field(default_factory=dict)

    def find(self, names: Iterable[str], folders: Iterable[Path], place: str) -> Path | None:
        paths = (Path(os.path.normpath(folder / name)) for folder, name in product(folders, names))
        return next((path for path in paths if path in self.texts), None)

    def text(self, path: Path) -> str:
        return self.texts[path]


def _assembled(mains: list[Path], files: dict[Path, str]) -> Iterator[str]:
    """Each with what it includes. A file that is missing stays a command."""
    room = 4 * MOST_CHARACTERS
    for main in mains:
        inclusion = Inclusion(_Download(_ROOT, main.parent, texts=files), main.stem)
        try:
            yield f"{inclusion.read(files[main], main.name, main)}\n{files.get(main.with_suffix('.bbl'), '')}"
        except LimitError:  # Another main file must not stand in for the paper.
            raise ValueError("its source is too long, or includes too many files") from None
        if (room := room - inclusion.size) < 0:
            return
