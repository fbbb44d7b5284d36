"""A short font map for manuscripts in the usual fonts, since reading the whole one is a quarter of a pass.

pdfTeX looks up a font's line by the name of its metrics file. So a pass that opened only metrics whose lines
are all in the short map has written what it would write with the whole one.
"""

import functools
import re
from collections.abc import Iterable
from pathlib import Path, PurePath

FONT_MAP = "pdftex.map"
# The starts of names: Computer Modern, Latin Modern, the AMS fonts, LaTeX's own and a few of symbols.
_USUAL = r"(?:(?:cm|ec|tc|eu)[a-z]|(?:ec-|rm-|ts1-)?lm|ms[ab]m|line|lcircle|lasy|rsfs|stmary|dsrom|xy)"


class WholeMapNeededError(Exception):
    """The pass may have missed a line that the short map lacks, so its output must not be used."""


@functools.cache
def shortened(whole: Path) -> bytes:
    with whole.open("rb") as lines:
        return b"".join(filter(re.compile(rb"[ \t]*" + _USUAL.encode()).match, lines))


def require_usual_fonts(opened: Iterable[str], output: str) -> None:
    """A bitmap stands in for a missing line, and the fonts of an included PDF are looked up too."""
    for file in map(PurePath, opened):
        unusual = file.suffix == ".tfm" and not re.match(_USUAL, file.name)
        if unusual or file.suffix.endswith("pk") or (file.suffix.lower() == ".pdf" and file.name != output):
            raise WholeMapNeededError
