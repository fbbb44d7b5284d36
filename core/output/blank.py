"""The honest blank. Both files are made without TeX, so they are on disk at once."""

import textwrap
from functools import lru_cache
from pathlib import Path

from qedflow.core.problems.problem import Language
from qedflow.core.wording import printable

MARK = "% qedflow: blank answer\n"
_LEAN_MARK = "-- qedflow: blank answer\n"
_DECLINE = "No solution is submitted for this problem."
_SIMULATED = "This run was simulated, and says nothing about mathematical ability."


def _lines(problem_id: str, simulated: bool) -> list[str]:
    name = printable(problem_id[:200].encode("ascii", "backslashreplace").decode())
    return [*textwrap.wrap(f"Problem {name}", 50), _DECLINE, *([_SIMULATED] if simulated else [])]


@lru_cache(maxsize=64)  # The export asks after every step.
def blank_tex(problem_id: str, *, simulated: bool = False) -> str:
    def escaped(line: str) -> str:
        return "".join(c if c.isalnum() or c in " .,-" else rf"\texttt{{\char{ord(c)}}}" for c in line)

    body = "\n\n".join(rf"\noindent {escaped(line)}" for line in _lines(problem_id, simulated))
    return f"{MARK}\\documentclass[11pt]{{article}}\n\\begin{{document}}\n{body}\n\\end{{document}}\n"


def blank_answer(problem_id: str, language: Language, *, simulated: bool = False) -> str:
    """Lean's has only comments, so no checker can take it for a proof."""
    if language is Language.LEAN:
        return _LEAN_MARK + "".join(f"-- {line}\n" for line in _lines(problem_id, simulated))
    return blank_tex(problem_id, simulated=simulated)


def is_blank(answer: Path) -> bool:
    with answer.open("rb") as file:
        return file.read(len(_LEAN_MARK)).startswith((MARK.encode(), _LEAN_MARK.encode()))


def blank_pdf(problem_id: str, *, simulated: bool = False) -> bytes:
    """One page with the same words, in a font that every PDF reader has."""
    shown = " ".join(f"<{line.encode().hex()}> '" for line in _lines(problem_id, simulated))
    stream = f"BT /F1 11 Tf 16 TL 108 690 Td {shown} ET"
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        "<< /Type /Pages /Kids [3 0 R] /Count 1 >>",
        "<< /Type /Page /Parent 2 0 R /MediaBox [0 0 612 792] /Contents 4 0 R"
        " /Resources << /Font << /F1 5 0 R >> >> >>",
        f"<< /Length {len(stream)} >>\nstream\n{stream}\nendstream",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Times-Roman /Encoding /WinAnsiEncoding >>",
    ]
    document, offsets = "%PDF-1.4\n", ""
    for number, body in enumerate(objects, start=1):
        offsets += f"{len(document):010d} 00000 n \n"
        document += f"{number} 0 obj\n{body}\nendobj\n"
    size = len(objects) + 1
    table = f"xref\n0 {size}\n0000000000 65535 f \n{offsets}"
    trailer = f"trailer\n<< /Size {size} /Root 1 0 R >>\nstartxref\n{len(document)}\n%%EOF\n"
    return (document + table + trailer).encode()
