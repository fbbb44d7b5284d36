"""What a compiled document holds."""

import io
import re
from importlib import import_module
from typing import TYPE_CHECKING

from qedflow.core.imports import without
from qedflow.tools.latex.source import masked

if TYPE_CHECKING:
    from pypdf import PageObject

_SHOWN = re.compile(rb"\(((?:[^()\\]|\\.)*)\)")
_NOT_TEXT = re.compile(
    r"\\(?:title|author|date|(?:sub)*section|label|(?:this)?pagestyle|begin|end)\*?\s*\{[^{}]{0,500}\}"
    r"|\\(?:maketitle|tableofcontents|newpage|clearpage|qed|par|noindent)\b|[\s~.]"
)


def load_pypdf() -> None:
    """Without the optional packages, of which we need none."""
    with without("cryptography", "Crypto", "PIL", "fontTools"):
        import_module("pypdf")


def inspect(pdf: bytes, tex: str) -> tuple[int, bool] | None:
    """The page count, and whether there is text beyond headings and page numbers. None if unreadable."""
    load_pypdf()
    from pypdf import PdfReader
    from pypdf.errors import PyPdfError

    try:
        pages = PdfReader(io.BytesIO(pdf)).pages
        body = masked(tex).partition(r"\begin{document}")[2] or tex
        return len(pages), bool(_NOT_TEXT.sub("", body)) and any(map(_has_text, pages[:20]))
    except (PyPdfError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None  # A document can write raw PDF objects, and pypdf fails on bad ones in many ways.


def _has_text(page: "PageObject") -> bool:
    # pdfTeX writes glyphs as plain strings. Reading those is far quicker than extracting the text.
    contents = page.get_contents()
    shown = b"".join(_SHOWN.findall(contents.get_data()[:20_000])) if contents is not None else b""
    return bool(shown.strip(b"0123456789"))
