"""Enough of TeX's syntax to follow a project's files. The text is untrusted, so every scan is bounded."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

SCRIPT_SYSTEMS = {
    ".py": "python",
    ".gp": "pari_gp",
    ".g": "gap",
    ".gap": "gap",
    ".sing": "singular",
    ".sh": "nauty",
    ".smt2": "z3",
    ".sage": "sage",
    ".m2": "macaulay2",
    # Nothing here runs these. They are listed so that a proof that rests on one is called not checked.
    **dict.fromkeys((".m", ".mag", ".magma"), "Magma, Mathematica or MATLAB"),
    **dict.fromkeys((".c", ".cc", ".cpp"), "a compiler for C or C++"),
    ".wl": "Mathematica",
    ".nb": "Mathematica",
    ".mpl": "Maple",
    ".jl": "Julia",
    ".ipynb": "Jupyter",
}
"""By suffix, the system that a script is for."""
SCRIPT_BLOCK = (
    r"\\begin\s{0,9}\{(?P<script>filecontents\*?)\}\s{0,9}(?:\[[^\]\n]{0,99}\])?\s{0,9}"
    rf"\{{[^{{}}\n]{{1,200}}(?i:{'|'.join(map(re.escape, SCRIPT_SYSTEMS))})\}}"
    r".*?(?:\\end\{(?P=script)\}|\Z)"
)
_VERBATIM = (
    r"\\begin\s{0,9}\{(?P<name>[BL]?[vV]erbatim\*?|lstlisting|minted|comment)\}.*?(?:\\end\{(?P=name)\}|\Z)"
    r"|\\(?:verb\*?|(?:Verb\*?|lstinline)(?![{\[]))(?P<mark>[^a-zA-Z\s*])[^\n]{0,200}?(?P=mark)"
    r"|\\(?:url|href|lstinline|detokenize)\{[^{}\n]{0,2000}\}"
    r"|%[^\n]*"
    rf"|{SCRIPT_BLOCK}"
)
_QUOTED = (
    r"\\begin\s{0,9}\{(?P<file>filecontents\*?)\}.*?(?:\\end\{(?P=file)\}|\Z)"
    r"|\\(?:string|noexpand|meaning)\s?\\[a-zA-Z]+"
    r"|(?<!`)`\\[^`'\n]{1,200}`"  # Markdown's code.
)
INERT = re.compile(rf"(?P<inert>{_VERBATIM})|\\[\\%]", re.DOTALL)
"""Comments, verbatim, URLs and scripts."""
_NOT_FOLLOWED = re.compile(rf"(?P<inert>{_VERBATIM}|{_QUOTED})|\\[\\%]", re.DOTALL)
"""Also the commands that a text only quotes, or writes to a file. TeX may yet typeset those."""
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_OPTION = re.compile(r"\s{0,200}\[((?:[^\[\]{}]|\{[^{}]{0,500}\}){0,2000}+)\]")
_OPENING = re.compile(r"\s{0,2000}\{")
_DEFINER = re.compile(
    r"\\(?:(?P<primitive>[gex]?def)|(?:re)?new(?:robustcmd|command)x?|providecommand|DeclareRobustCommand"
    r"|(?:New|Renew|Provide|Declare)(?P<specified>(?:Expandable)?DocumentCommand))"
    r"(?![a-zA-Z])\*?\s{0,99}(?P<brace>\{\s{0,9})?\\(?P<name>[a-zA-Z@]+)(?(brace)\s{0,9}\})"
    r"(?(primitive)(?P<parameters>[^{}]{0,200}))"
)
COMMAND = re.compile(r"\\([a-zA-Z@]+|.)", re.DOTALL)
BEGIN_DOCUMENT = re.compile(r"\\begin\s*\{document\}")
END_DOCUMENT = re.compile(r"\\end\s*\{document\}")
DOCUMENT_CLASS = re.compile(r"\\document(?:class|style)\s*(?:\[([^\]]{0,2000})\]\s*)?\{([^{}]{0,200})\}")


def code_of(text: str, hidden: re.Pattern[str] = _NOT_FOLLOWED) -> str:
    """The text with what is ``hidden`` blanked out. Offsets and line numbers are unchanged."""

    def blank(found: re.Match[str]) -> str:
        return "\n".join(" " * len(line) for line in found[0].split("\n")) if found["inert"] else found[0]

    return hidden.sub(blank, text)


def closing_brace(text: str, start: int) -> int | None:
    """Where the group ends whose contents begin at ``start``."""
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return brace.start()
    return None


class Cursor:
    """Reads arguments from ``code``, which has no comments."""

    def __init__(self, code: str, position: int = 0) -> None:
        self.code = code
        self.position = position
        self._unclosed = 0

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.code, self.position):
            self.position = found.end()
        return found

    def option(self) -> str | None:
        return found[1] if (found := self.take(_OPTION)) else None

    def span(self) -> slice | None:
        """Where the contents of the next group are."""
        # Each brace that never closes costs a scan to the end.
        if self._unclosed < 20 and (opening := _OPENING.match(self.code, self.position)):
            if (end := closing_brace(self.code, opening.end())) is not None:
                self.position = end + 1
                return slice(opening.end(), end)
            self._unclosed += 1
        return None

    def group(self) -> str | None:
        return self.code[span] if (span := self.span()) else None


@dataclass(frozen=True)
class Macro:
    name: str
    body: str
    parameters: int = 0
    default: str | None = None


def read_macro(cursor: Cursor, start: int) -> Macro | None:
    """The definition that begins at ``start``, if one does. The cursor moves past it."""
    if not (head := _DEFINER.match(cursor.code, start)):
        return None
    cursor.position = head.end()
    count, default = (head["parameters"] or "").count("#"), None
    if head["specified"]:
        count = (cursor.group() or "").count("m")
    elif not head["primitive"] and (given := (cursor.option() or "").strip()) in tuple("123456789"):
        count, default = int(given), cursor.option()
    return Macro(head["name"], cursor.group() or "", count, default)


def listed(names: str) -> Iterator[str]:
    return filter(None, map(str.strip, names.split(",")))
