"""A model's Lean proposition, and the files that are built from it without a model."""

import re
import unicodedata
from typing import Self

from qedflow.core.frozen import Frozen

_COMMANDS = re.compile(
    r"(?<![\w.'])(?:sorry|sorryAx|admit|axiom|opaque|partial|unsafe|theorem|lemma|example|variable|variables"
    r"|include|omit|namespace|section|export|universe|instance|attribute|set_option|unif_hint|initialize"
    r"|notation3?|infix[lr]?|prefix|postfix|binder_predicate|macro|macro_rules|syntax|declare_syntax_cat"
    r"|elab|elab_rules|by_elab|run_cmd|run_elab|run_meta|run_tac|native_decide)(?![\w'])"
    r"|@\[|#(?:eval|exit|guard|print|check)|[\"«]"
)
"""With these, a statement could mean something other than it seems to, or leave a hole to be filled."""
_DECLARATIONS = re.compile(r"(?<![\w.'])(?:import|def|abbrev|structure|inductive|class|mutual)(?![\w'])")
_IMPORT = re.compile(r"^import[ \t]+\S+[ \t]*$", re.MULTILINE)
_LONGEST = 20_000


class Proposition(Frozen):
    definitions: str = ""
    """With the imports."""
    binders: str = ""
    """The variables and hypotheses, as they follow a theorem's name."""
    conclusion: str

    @classmethod
    def written(cls, definitions: str, binders: str, conclusion: str) -> Self:
        """Without comments, which would tell a translator what the author meant and not what Lean reads."""
        definitions, binders, conclusion = map(_without_comments, (definitions, binders, conclusion))
        return cls(definitions=definitions, binders=binders, conclusion=conclusion)

    @property
    def fault(self) -> str:
        """Why it may not be used, in words for its author."""
        whole, header = (
            f"{self.definitions}\n{self.binders}\n{self.conclusion}",
            f"{self.binders}\n{self.conclusion}",
        )
        if len(whole) > _LONGEST:
            return f"It has more than {_LONGEST:,} characters, and a person has to read it."
        if unseen := [c for c in whole if c != "\n" and unicodedata.category(c)[0] == "C"]:
            return f"It has the character U+{ord(unseen[0]):04X}, which a reader cannot see."
        if found := _COMMANDS.search(whole):
            return f"It uses `{found[0]}`, which a statement may not."
        if found := _DECLARATIONS.search(header):
            return f"`{found[0]}` belongs among the definitions."
        return ""

    @property
    def statement(self) -> str:
        return self._file(self._claim)

    @property
    def negation(self) -> str:
        return self._file(self._negated)

    @property
    def contradiction(self) -> str | None:
        """That nothing meets the hypotheses. None if there are none."""
        return self._file(self._theorem("claim_is_vacuous", "_root_.False")) if self.binders else None

    @property
    def trial(self) -> str:
        """It compiles only if the statement does, and Lean reads the negation as exactly its negation."""
        agree = "example : (type_of% @claim_is_false) = _root_.Not (type_of% @claim) := by with_reducible rfl"
        return self._file(self._claim, self._negated, agree)

    @property
    def _claim(self) -> str:
        return self._theorem("claim", self.conclusion)

    @property
    def _negated(self) -> str:
        quantified = f"∀ {self.binders}," * bool(self.binders)
        body = _indented(f"{quantified}\n{self.conclusion}".strip())
        return f"theorem claim_is_false : _root_.Not (\n{body}) := by\n  sorry"

    def _theorem(self, name: str, conclusion: str) -> str:
        binders = f"\n{_indented(self.binders)}" if self.binders else ""
        return f"theorem {name}{binders} :\n{_indented(conclusion)} := by\n  sorry"

    def _file(self, *theorems: str) -> str:
        """Without ``autoImplicit``, a mistyped name is an error and not a new variable."""
        imports, rest = (
            "\n".join(_IMPORT.findall(self.definitions)),
            _IMPORT.sub("", self.definitions).strip(),
        )
        return "\n\n".join(filter(None, (imports, "set_option autoImplicit false", rest, *theorems))) + "\n"


def _indented(text: str) -> str:
    return "\n".join(f"    {line}" for line in text.split("\n"))


def _without_comments(text: str) -> str:
    kept, depth, in_line = [], 0, False
    for piece in re.split(r"(/-|-/|--(?!/)|\n)", text.replace("\r\n", "\n").expandtabs(2)):
        if in_line and piece != "\n":
            continue
        in_line = piece == "--" and not depth
        if piece == "/-" or (piece == "-/" and depth):
            depth += 1 if piece == "/-" else -1
            kept.append(" " * (not depth))
        elif not (depth or in_line):
            kept.append(piece)
    lines = (line.rstrip() for line in "".join(kept).split("\n"))
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip()
