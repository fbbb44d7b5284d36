"""Reading TeX arguments, and expanding a manuscript's simple macros within a fixed allowance."""

import re
from dataclasses import dataclass

from qedflow.core.projects.definitions import standard_commands

_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_TOKEN = re.compile(r"\s*(\\[a-zA-Z]+|\\.|.|\Z)", re.DOTALL)
_OPTION = re.compile(r"[ \t]*\n?[ \t]*\[((?:[^\[\]{}]|\{[^{}]{0,200}\}|\[[^\[\]]{0,80}\]){0,400}+)\]")
_COMMAND = re.compile(r"\\(?:[a-zA-Z]+|.)", re.DOTALL)
_DEFINITION = re.compile(
    r"\\(?P<how>(?:new|renew|provide)command|DeclareRobustCommand|DeclareMathOperator|DeclarePairedDelimiter"
    r"|def)(?P<star>\*?)\s*\{?(?P<name>\\[a-zA-Z@]+|\\\d)\}?(?P<parameters>(?:#\d)*)"
)
_ALIAS = re.compile(r"\\let\s*(\\[a-zA-Z]+)\s*=?\s*(\\[a-zA-Z]+|.)")
_OTHER_DEFINITION = re.compile(
    r"\\(?:[gex]def|mathchardef|(?:New|Renew|Declare)DocumentCommand|DeclareMath(?:Symbol|Accent|Alphabet"
    r"|Delimiter)|DeclarePairedDelimiterX(?:PP)?|(?:re)?newrobustcmd)\*?\s*\{?(\\[a-zA-Z]+)"
)
_OWN_PACKAGE = re.compile(
    r"\\begin\{filecontents\*\}\{[^{}]{1,200}\.(?:sty|cls|bib)\}.*?(?:\\end\{filecontents\*\}|\Z)", re.DOTALL
)
_SETUP = re.compile(
    r"\\(?:documentclass|usepackage|usetikzlibrary|newtheorem|theoremstyle|numberwithin)\*?"
    r"(?:\[[^\[\]]{0,200}\]|\{[^{}]{0,200}\})+|\\makeat(?:letter|other)"
)
_TO_LINE_END = r"%[^\n]*(?:\n[ \t]*+(?!\n))?"
_COMMENT = re.compile(r"(\\.)|" + _TO_LINE_END, re.DOTALL)
_STATEMENT_COMMENT = re.compile(r"(\\.|(?<=\d)%(?=[ \t]*[^\s%]))|" + _TO_LINE_END, re.DOTALL)
"""A statement is never compiled, so its author may write "50% of"."""
# The typesetter's commands that take arguments. LaTeX gives these all of a macro that stands for one.
_TAKES_TWO = re.compile(
    r"\\(?:[cdt]?frac|[dt]?binom|overset|underset|stackrel|splitd?frac|cancelto|textcolor|sideset)"
)
_TAKES_ONE = re.compile(
    r"\\(?:math(?:bf|it|rm|sf|tt|cal|scr|frak|bbm?|ds|normal|[clr]lap)|text(?:bf|it|rm|sf|tt|up|normal)?"
    r"|bm|boldsymbol|pmb|Bbb|operatorname|[fm]box|boxed|[hv]?phantom|smash|[bx]?cancel|p?mod|pod|substack|tag"
    r"|(?:over|under)(?:brace|bracket|(?:left|right|leftright)arrow)|x[a-zA-Z]*(?:arrow|harpoon|mapsto)[a-z]*)"
)
# These take all of such a macro or only its start, depending on the command and the packages.
_TAKES_ONE_OR_PART = re.compile(
    r"\\(?:sqrt|(?:over|under)line|(?:wide)?(?:hat|tilde)|bar|vec|d{1,4}ot|check|breve|acute|grave|mathring"
    r"|math(?:op|bin|rel|ord|open|close|punct|inner))"
)
_DEEPEST = 12


class UnreadableMacroError(ValueError):
    """A macro whose meaning is in doubt, or that expands without end."""


@dataclass(frozen=True)
class PageMacro:
    body: str
    arguments: int = 0
    default: str | None = None


Macros = dict[str, PageMacro | None]
"""None marks a name that is defined in two ways, or in a way that is not followed here."""


def merged(*sets: Macros) -> Macros:
    macros: Macros = {}
    for name, macro in (pair for found in sets for pair in found.items()):
        macros[name] = macro if macros.get(name, macro) == macro else None
    return macros


def without_comments(text: str) -> str:
    return _COMMENT.sub(lambda found: found[1] or "", text) if "%" in text else text


def argument(text: str, start: int) -> tuple[str, int]:
    """The group or single token at ``start``, and where it ends. An unclosed group takes the rest."""
    token = _TOKEN.match(text, start)
    assert token is not None
    if token[1] != "{":
        return token[1], token.end()
    depth = 1
    for brace in _BRACE.finditer(text, token.end()):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if depth == 0:
            return text[token.end() : brace.start()], brace.end()
    return text[token.end() :], len(text)


def option(text: str, start: int) -> tuple[str | None, int]:
    found = _OPTION.match(text, start)
    return (found[1], found.end()) if found else (None, start)


def take_definitions(text: str) -> tuple[Macros, str]:
    """The macros that a text defines, and the text without those definitions."""
    definitions: list[Macros] = []
    kept, position, defined = [], 0, set[str]()
    while found := _DEFINITION.search(text, position):
        kept.append(text[position : found.start()])
        if found["how"] == "def" and not text[found.end() : found.end() + 20].lstrip().startswith("{"):
            definitions.append({found["name"]: None})  # Its parameters have delimiters.
            kept.append(found[0])
            position = found.end()
            continue
        count, position = option(text, found.end())
        default, position = option(text, position)
        body, position = argument(text, position)
        arguments = int(count) if count and re.fullmatch("[0-9]", count) else len(found["parameters"]) // 2
        if found["how"] == "DeclareMathOperator":
            body = rf"\operatorname{found['star']}{{{body}}}"
        elif found["how"] == "DeclarePairedDelimiter":
            closer, position = argument(text, position)
            body, arguments, default = rf"\left{body} #2\right{closer} ", 2, ""
        name, macro = found["name"], PageMacro(body, min(arguments, 9), default)
        if found["how"] != "providecommand":
            definitions.append({name: macro})
        elif name not in defined:  # It has no effect on a name that exists, as a package's name may.
            definitions.append({name: None if name[1:] in standard_commands() else macro})
        defined.add(name)
    rest = "".join(kept) + text[position:]
    definitions += [{name: None} for name in _OTHER_DEFINITION.findall(rest)]
    aliases = [pair for pair in _ALIAS.findall(rest) if pair[1] not in (r"\relax", r"\undefined")]
    # An alias keeps the meaning that its target had at the time.
    changed = {name for found in definitions for name in found} | {name for name, _ in aliases}
    definitions += [{name: None if target in changed else PageMacro(target)} for name, target in aliases]
    return merged(*definitions), rest


def take_setup(latex: str) -> tuple[Macros, str]:
    """A statement's macros, and its text without comments or the usual lines of a macro file."""
    macros, text = take_definitions(_STATEMENT_COMMENT.sub(lambda found: found[1] or "", latex))
    return macros, _SETUP.sub("", _OWN_PACKAGE.sub("", text))


def body_of(text: str) -> str:
    return (text.partition(r"\begin{document}")[2] or text).partition(r"\end{document}")[0]


def expand(text: str, macros: Macros) -> str:
    allowance = 3 * len(text) + 3000

    def expanded(text: str, depth: int) -> str:
        nonlocal allowance
        parts, copied, position = [], 0, 0
        argument_ends: dict[int, bool] = {}
        while command := _COMMAND.search(text, position):
            position = command.end()
            if command[0] not in macros:
                argument_ends |= _argument_ends(command, text)
                continue
            if (macro := macros[command[0]]) is None:
                raise UnreadableMacroError(command[0])
            values, position = _arguments(macro, text, position)
            allowance -= 1 + len(macro.body) + sum(macro.body.count(n) * len(v) for n, v in values.items())
            if allowance < 0 or depth > _DEEPEST:
                raise UnreadableMacroError(command[0])
            body = expanded(_filled(macro.body, values), depth + 1)
            if command.end() in argument_ends:  # In \frac1\N, all of \N is the denominator.
                taken_whole = argument_ends[command.end()]
                if values if taken_whole else not _is_one_symbol(body):  # LaTeX would cut it in two.
                    raise UnreadableMacroError(command[0])
                body = f"{{{body}}}"
            else:  # It may end in a command whose arguments follow it.
                onward, shift = f"{body} {text[position:]}", position - len(body) - 1
                for inner in _COMMAND.finditer(body):
                    ends = _argument_ends(inner, onward).items()
                    argument_ends |= {end + shift: whole for end, whole in ends if end > len(body)}
            parts += [text[copied : command.start()], body]
            copied = position
        return _joined([*parts, text[copied:]])

    return expanded(text, 0)


def _argument_ends(command: re.Match[str], text: str) -> dict[int, bool]:
    """Where each of a built-in command's arguments ends, and whether it surely takes a macro whole."""
    two, whole = _TAKES_TWO.fullmatch(command[0]), not _TAKES_ONE_OR_PART.fullmatch(command[0])
    if whole and not two and not _TAKES_ONE.fullmatch(command[0]):
        return {}
    start = command.end() + text.startswith("*", command.end())
    first = argument(text, option(text, start)[1])[1]
    return dict.fromkeys((first, argument(text, first)[1]) if two else (first,), whole)


def _is_one_symbol(body: str) -> bool:
    """A token or a group, perhaps in a font."""
    font = _COMMAND.match(body := body.strip())
    start = font.end() if font and _TAKES_ONE.fullmatch(font[0]) else 0
    return argument(body, start)[1] == len(body)


def _arguments(macro: PageMacro, text: str, position: int) -> tuple[dict[str, str], int]:
    values = []
    if macro.default is not None:
        given, position = option(text, position + text.startswith("*", position))
        values.append(macro.default if given is None else given)
    while len(values) < macro.arguments:
        if not text[position:].strip():
            raise UnreadableMacroError("An argument is missing.")
        value, position = argument(text, position)
        values.append(value)
    return {f"#{number}": value for number, value in enumerate(values, 1)}, position


def _filled(body: str, values: dict[str, str]) -> str:
    return _joined([values.get(part, part) for part in re.split(r"(#\d)", body)])


def _joined(parts: list[str]) -> str:
    r"""Keeps ``\le`` and a following ``x`` from becoming ``\lex``."""
    joined = [""]
    for part in filter(None, parts):
        if part[0].isalpha() and re.search(r"\\[a-zA-Z]+\Z", joined[-1][-40:]):
            joined.append(" ")
        joined.append(part)
    return "".join(joined)
