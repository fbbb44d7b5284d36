"""A project's figures and packages, which TeX reads beside the manuscript."""

import hashlib
import io
import re
from collections.abc import Mapping

from qedflow.core.gate.findings import Finding, Severity
from qedflow.tools.latex.pdf import load_pypdf
from qedflow.tools.latex.sandbox import TexFolder
from qedflow.tools.latex.source import add_to_preamble

_POSTSCRIPT = (".eps", ".ps")
# Converting PostScript means running it, so such a file is replaced by an empty PDF of its size.
READ_POSTSCRIPT_AS_PDF = (
    r"\makeatletter\AddToHook{begindocument/end}{\ifdefined\Gin@extensions"
    r"\@namedef{Gin@rule@.eps}#1{{pdf}{.eps}{#1}}\@namedef{Gin@rule@.ps}#1{{pdf}{.ps}{#1}}"
    r"\edef\Gin@extensions{\Gin@extensions,.eps,.ps}\fi}\makeatother"
)
_BOX = re.compile(rb"%%BoundingBox:" + rb" *(-?\d{1,4})(?:\.\d+)?" * 4)


def attach(space: TexFolder, files: Mapping[str, bytes]) -> None:
    for name, data in files.items():
        (space.job / name).parent.mkdir(parents=True, exist_ok=True)
        (space.job / name).write_bytes(_empty_pdf(data) if name.endswith(_POSTSCRIPT) else data)


def with_digest(tex: str, files: Mapping[str, bytes]) -> str:
    """So that the manuscript's hash names its figures and packages too."""
    digest = hashlib.sha256()
    for name, data in sorted(files.items()):
        digest.update(name.encode(errors="replace") + b"\0" + hashlib.sha256(data).digest())
    return add_to_preamble(tex, [f"% Figures and other files: {digest.hexdigest()}"] if files else [])


def left_blank(files: Mapping[str, bytes]) -> list[Finding]:
    names = [name for name in files if name.endswith(_POSTSCRIPT)]
    message = f"PostScript figures are left blank: {', '.join(names[:5])}. Convert them with epstopdf."
    return [Finding(kind="blank_figure", severity=Severity.MINOR, message=message)] if names else []


def _empty_pdf(postscript: bytes) -> bytes:
    load_pypdf()
    from pypdf import PdfWriter

    left, bottom, right, top = (
        map(int, box.groups()) if (box := _BOX.search(postscript)) else (0, 0, 200, 150)
    )
    writer, pdf = PdfWriter(), io.BytesIO()
    writer.add_blank_page(max(1, right - left), max(1, top - bottom))
    writer.write(pdf)
    return pdf.getvalue()
