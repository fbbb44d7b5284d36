"""The macros that a text uses: which have no definition, and which a package of the project defines."""

import functools
import re
from collections.abc import Iterable, Iterator
from importlib import resources

from qedflow.core.projects.folder import installed
from qedflow.core.projects.syntax import BEGIN_DOCUMENT, DOCUMENT_CLASS, END_DOCUMENT, code_of

_WHOLE_UP_TO = 20_000
"""Characters of a package. A publisher's class would crowd the mathematics out of a prompt."""
_USED = re.compile(r"\\(?:([a-zA-Z]+)(?![a-zA-Z@])|[a-zA-Z@]+|.)", re.DOTALL)
_DEFINED = re.compile(
    r"\\(?:[gex]?def|let|(?:re)?new[a-z]*|provide[a-z]*|(?:Declare|New|Renew|Provide)[A-Za-z]*|foreach|font"
    r"|(?:math)?chardef|pgfmath[a-z]*macro|cs[gex]?def|@namedef)(?![a-zA-Z])\*?\s{0,99}"
    r"(?:\{\s{0,9}\\?|\\(?:csname\s)?)([a-zA-Z@]+)"
)
_PICTURE = re.compile(
    r"\\begin\{(tikzpicture|tikzcd|xy|pspicture|algorithmic)\}.*?(?:\\end\{\1\}|\Z)", re.DOTALL
)
_REFERENCE = re.compile(r"\\(?:eq|auto|([cC]))?ref\*?\{([^{}#\\]{1,200})\}")
_LABEL = re.compile(r"\blabel(?:\[\w{1,20}\])?\s{0,9}(?:=?\{([^{}]{1,200})|=([^{},\]]{1,200}))")
_NAME = re.compile(r"(?:\\(?:begin\{)?)([a-zA-Z@]+)")


@functools.cache
def standard_commands() -> frozenset[str]:
    """Those of LaTeX and the usual packages, without their backslashes."""
    return frozenset(resources.files(__package__).joinpath("standard_commands.txt").read_text().split())


def undefined_macros(text: str, packages: Iterable[str] = ()) -> list[str]:
    """Those that neither LaTeX, the usual packages, the installed ``packages`` nor the text defines."""
    if not set(_USED.findall(text)) - standard_commands() - {""}:
        return []
    code = _PICTURE.sub("", code_of(text))
    code = code[: end.start()] if (end := END_DOCUMENT.search(code)) else code
    # The packages that are shown in the text count, though TeX takes them for verbatim there.
    defined = set(_DEFINED.findall(code_of(text.replace("{filecontents", "{"))))
    defined |= {name[2:] + end for name in defined if name.startswith("if") for end in ("true", "false")}
    defined |= {f"the{name}" for name in defined}
    unknown = [
        n
        for n in dict.fromkeys(_USED.findall(code))
        if n and n not in defined and n not in standard_commands()
    ]
    for path in installed(*packages) if unknown else ():
        words = set(_NAME.findall(path.read_text(errors="replace"))) if path.is_absolute() else set()
        unknown = [name for name in unknown if name not in words]
    return [f"\\{name}" for name in unknown]


def undefined_labels(text: str) -> list[str]:
    """Those that the text refers to and does not hold, as in a lemma copied from a paper."""
    code = code_of(text)
    labels = {(braced or bare).strip() for braced, bare in _LABEL.findall(code)}
    lists = (names.split(",") if takes_list else [names] for takes_list, names in _REFERENCE.findall(code))
    used = (name.strip() for names in lists for name in names)
    return [name for name in dict.fromkeys(used) if name and name not in labels]


def shown_packages(packages: dict[str, str], text: str) -> dict[str, str]:
    """A short package whole. Of a long one, the definitions that the text leads to."""
    whole = {name: body for name, body in packages.items() if len(body) <= _WHOLE_UP_TO and _is_safe(body)}
    entries = [
        (name, entry) for name, body in packages.items() if name not in whole for entry in _entries(body)
    ]
    defining: dict[str, list[int]] = {}
    for index, (_, entry) in enumerate(entries):
        # What defines macros in a loop cannot be told by name, and is always shown.
        for macro in _DEFINED.findall(entry) + ([""] if re.search(r"\\@t?for\b.*\\csname", entry) else []):
            defining.setdefault(macro, []).append(index)
    wanted, kept = ["", *_NAME.findall(code_of("\n".join([text, *whole.values()])))], set()
    while wanted:
        for index in defining.pop(macro := wanted.pop(), ()):
            # A class's \maketitle or \section is long and leads to all the rest of it.
            if macro not in standard_commands() or "@" not in entries[index][1]:
                wanted += _NAME.findall(entries[index][1]) if index not in kept and macro else []
                kept.add(index)
    excerpts = dict.fromkeys(packages, "% Only the definitions that the text uses are shown.\n")
    for name, entry in (entries[index] for index in sorted(kept)):
        excerpts[name] += f"{entry}\n" if _is_safe(entry) else ""
    return excerpts | whole


def _is_safe(text: str) -> bool:
    """Whether it can stand in a preamble without being taken for the document's own structure."""
    marks = (BEGIN_DOCUMENT, END_DOCUMENT, DOCUMENT_CLASS)
    return "\\end{filecontents" not in text and not any(mark.search(code_of(text)) for mark in marks)


def _entries(package: str) -> Iterator[str]:
    """Runs of lines within which every brace closes."""
    lines: list[str] = []
    depth = 0
    for line in filter(str.strip, code_of(package).split("\n")):
        if lines and depth <= 0 and not line.lstrip().startswith(("{", "[")):
            yield "\n".join(lines)
            lines, depth = [], 0
        lines.append(line.rstrip())
        bare = re.sub(r"\\.", "", line)
        depth += bare.count("{") - bare.count("}")
    yield "\n".join(lines)
