"""A Lean file as its top-level commands, by layout alone. Nothing is accepted on this reading."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

_NAME = r"(?:«[^»\n]*»|[^\s:(){}\[\]⦃⦄⟨⟩,«])+"
_THEOREMS = ("theorem", "lemma")
_DECLARATIONS = (
    *_THEOREMS,
    "def",
    "irreducible_def",
    "abbrev",
    "opaque",
    "axiom",
    "instance",
    "structure",
    "class",
    "inductive",
)
_OTHERS = [
    "example",
    "import",
    "open",
    "export",
    "namespace",
    "section",
    "end",
    "mutual",
    "variable",
    "universe",
    "set_option",
    "attribute",
    "include",
    "omit",
    "notation",
    "notation3",
    "infix",
    "infixl",
    "infixr",
    "prefix",
    "postfix",
    "macro",
    "macro_rules",
    "syntax",
    "elab",
    "elab_rules",
    "alias",
    "declare_syntax_cat",
    "binder_predicate",
    "unif_hint",
]
_MODIFIER = r"(?:private|protected|public|meta|noncomputable|partial|unsafe|nonrec|local|scoped)"
_KEYWORD = rf"(?:{'|'.join((*_DECLARATIONS, *_OTHERS))}|deriving instance|#[a-z_]+)(?![\w'.])"
_ATTRIBUTE = r"@\[(?:[^\[\]]|\[[^\[\]]*\])*+\]"
_HEAD = re.compile(rf"(?:(?:{_ATTRIBUTE}|{_MODIFIER}(?=\s))\s*)*+({_KEYWORD})(?:\s+({_NAME}))?")
_INDENTED = (*_DECLARATIONS, "example", "namespace", "section", "end")
"""They begin a command however deep they stand. ``open`` and ``set_option`` are tactics too."""
_FOR_NEXT = re.compile(r"(?:open|set_option|variable|include|omit|attribute)\b.*\sin\s*", re.DOTALL)
_NOT_CODE = re.compile(r"""/-|--[^\n]*|"(?:[^"\\]|\\.)*+"|(?<![\w'])'(?:[^'\\\n]|\\.)'""", re.DOTALL)
_COMMENT_MARK = re.compile("/-|-/")
_SORRY = re.compile(r"(?<![\w'.])(?:sorry|admit)(?![\w'])")
_ONLY_SORRY = re.compile(r":=\s*(?:by\s+)?(?:exact\s+)?(?:sorry|admit)\s*\Z")
INLINE_ANSWER = re.compile(r"\banswer\(\s*sorry\s*\)")
_WORD = re.compile(r"«[^»\n]*»|[^\W\d][\w'!?]*")
_DOTTED = re.compile(rf"(?:{_WORD.pattern})(?:\.(?:{_WORD.pattern}))*")


def code_of(source: str) -> str:
    """With spaces in place of comments and inside strings, so that every position stays."""
    parts, at = [], 0
    while found := _NOT_CODE.search(source, at):
        end, depth = found.end(), int(found[0] == "/-")
        while depth:
            mark = _COMMENT_MARK.search(source, end)
            end, depth = (mark.end(), depth + (1 if mark[0] == "/-" else -1)) if mark else (len(source), 0)
        blank = re.sub(r"[^\n]", " ", source[found.start() : end])
        parts += [source[at : found.start()], f'"{blank[1:-1]}"' if found[0][0] in "\"'" else blank]
        at = end
    return "".join((*parts, source[at:]))


def has_sorry(source: str) -> bool:
    return _SORRY.search(code_of(source)) is not None


@dataclass(frozen=True)
class Command:
    """With its docstring, attributes and ``open ... in`` before it, and the plain comments after it."""

    text: str
    code: str
    line: int
    kind: str = ""
    name: str = ""
    name_at: int = 0

    @property
    def lines(self) -> range:
        return range(self.line, self.line + self.text.removesuffix("\n").count("\n") + 1)

    @property
    def is_theorem(self) -> bool:
        return self.kind in _THEOREMS

    @property
    def declares(self) -> bool:
        return self.kind in _DECLARATIONS and bool(self.name)

    @property
    def has_sorry(self) -> bool:
        return _SORRY.search(self.code) is not None

    @property
    def is_open(self) -> bool:
        """A theorem that is still to be proved."""
        return self.is_theorem and self.has_sorry

    @property
    def is_answer(self) -> bool:
        """A definition that is still to be filled in."""
        return self.kind in ("def", "abbrev") and self.has_sorry

    @property
    def asks_for_answer(self) -> bool:
        return self.is_answer or INLINE_ANSWER.search(self.code) is not None

    @cached_property
    def _words(self) -> frozenset[str]:
        return frozenset(_WORD.findall(self.code))

    @cached_property
    def _dotted(self) -> tuple[str, ...]:
        return tuple({f".{it}." for it in _DOTTED.findall(self.code)})

    def mentions(self, other: "Command") -> bool:
        """It may use the other, since it has the last part of that name."""
        return other.declares and other.name.rpartition(".")[2] in self._words

    def names(self, other: "Command") -> bool:
        """It has the other's whole name, and not as its own."""
        return (
            self.mentions(other)
            and other.name != self.name
            and any(f".{other.name}." in it for it in self._dotted)
        )

    def with_body(self, body: str) -> str | None:
        """With this after its ``:=``. None unless only ``sorry`` stands there."""
        found = _ONLY_SORRY.search(self.code)
        return f"{self.text[: found.start()]}:= {body}\n\n" if found else None

    def renamed(self, name: str) -> "Command":
        before, end = slice(self.name_at), self.name_at + len(self.name)
        text, code = (f"{it[before]}{name}{it[end:]}" for it in (self.text, self.code))
        return Command(text, code, self.line, self.kind, name, self.name_at)


def commands_of(source: str) -> list[Command]:
    """Joined, their texts are the source."""
    code, commands, line = code_of(source), [], 1
    heads = dict(_heads(source, code))
    for start, end in pairwise(sorted({0, *heads, len(source)})):
        head, text = heads.get(start), source[start:end]
        named = (head[1], (head[2] or "").rstrip("."), max(0, head.start(2) - start)) if head else ()
        commands.append(Command(text, code[start:end], line, *named))
        line += text.count("\n")
    return commands


def _heads(source: str, code: str) -> Iterator[tuple[int, re.Match[str]]]:
    """Where each command starts, and its keyword and name."""
    found: list[re.Match[str]] = []
    depth = 0
    for line in re.finditer(r"^[ \t]*(?=\S)", code, re.MULTILINE):
        if found and line.end() < found[-1].end(1):
            continue
        head = _HEAD.match(code, line.end())
        if head and (len(line[0]) <= depth or head[1] in _INDENTED):
            found.append(head)
            depth = len(line[0])
    start = None
    for head, following in zip(found, [*found[1:], None], strict=False):
        start = _with_docstring(source, code, head.start()) if start is None else start
        end = following.start() if following else len(code)
        if not (following and _FOR_NEXT.fullmatch(code, head.start(), end)):
            if head[1] in ("section", "end", "mutual", "instance", "example"):  # Their names are optional.
                head = _HEAD.match(code, head.start(), (code + "\n").index("\n", head.end(1))) or head
            yield start, head
            start = None


def _with_docstring(source: str, code: str, at: int) -> int:
    gap = at
    while gap and code[gap - 1].isspace():
        gap -= 1
    docstrings = [found.start() for found in re.compile(r"(?<![-/])/--").finditer(source, gap, at)]
    return max(gap, source.rfind("\n", 0, docstrings[-1] if docstrings else at) + 1)


def joined(texts: Iterable[str]) -> str:
    return "".join(text if text.endswith("\n") else f"{text}\n" for text in texts if text).strip() + "\n"


def imports_of(source: str) -> list[str]:
    return [it.name for it in commands_of(source) if it.kind == "import"]


def theorem_of(statement: str) -> str:
    """What is to be proved, on one line."""
    return " ".join(word for it in commands_of(statement) if it.is_open for word in it.code.split())


def has_library(imports: Iterable[str]) -> bool:
    """Beyond what comes with Lean."""
    return any(name.partition(".")[0] not in ("Init", "Std", "Lean") for name in imports)
