"""A manuscript without the signs of who made it."""

import re
from collections.abc import Iterable

from qedflow.tools.latex.source import masked, without_comments

_SIGNATURE = re.compile(
    r"\\(?:author|thanks|address|affil|affiliation|institute|email|date|hypersetup)\b\*?\s*"
    r"(?:\[[^\]]{0,200}\]\s*)?\{"
)
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)


def anonymised(tex: str, names: Iterable[str] = ()) -> str:
    """Without its comments and byline, and with each of these names replaced."""
    tex = without_comments(tex)
    code, kept, position = masked(tex), [], 0
    while (signature := _SIGNATURE.search(code, position)) and (end := _closing(code, signature.end())):
        kept.append(tex[position : signature.start()])
        position = end
    tex = "".join(kept) + tex[position:]
    for name in sorted(filter(None, map(str.strip, names)), key=len, reverse=True):
        tex = re.sub(rf"(?<![\w\\]){re.escape(name)}(?!\w)", "[withheld]", tex, flags=re.IGNORECASE)
    return tex


def _closing(code: str, start: int) -> int | None:
    depth = 1
    for token in _BRACE.finditer(code, start):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return token.end()
    return None
