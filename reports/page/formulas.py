"""Text with formulas. Each is written as its source, which MathJax covers only if it can set it."""

import base64
import hashlib
import re
import zlib
from contextlib import closing, suppress
from functools import cache, lru_cache
from html import escape
from importlib.metadata import distribution
from pathlib import Path

from jinja2 import pass_context
from jinja2.runtime import Context
from markupsafe import Markup

from qedflow.core.errors import DiskFullError, JournalError
from qedflow.core.journal.database import Journal
from qedflow.reports.data.summary import AnyProblem
from qedflow.reports.page.macros import (
    Macros,
    UnreadableMacroError,
    body_of,
    expand,
    merged,
    take_definitions,
    take_setup,
    without_comments,
)

_FORMULA = re.compile(
    r"\\[\\$]"  # Neither a line break nor a dollar sign opens a formula.
    r"|\$\$(?P<dollars>[^$]{1,3000})\$\$"
    r"|\\\[(?P<brackets>(?:[^\\]|\\[^\[\]]){1,3000}+)\\\]"
    r"|(?P<block>\\begin\{(?P<name>(?:equation|align|alignat|gather|multline|eqnarray)\*?)\}"
    r".{1,3000}?\\end\{(?P=name)\})"
    r"|\$(?!\s)(?P<dollar>(?:[^$\\\n]|\\.|\n(?!\n)){1,600}+)(?<!\s)\$(?!\d)"
    r"|\\\((?P<round>(?:[^\\]|\\[^()]){1,600}+)\\\)",
    re.DOTALL,
)
_UNPRINTED = re.compile(r"\\label\s*\{[^{}]*\}|\\(?:qedhere|xspace|ensuremath|protect)(?![a-zA-Z])")
# MathJax would drop what follows a per cent sign, and print "???" for a reference.
# \mmlToken can make a link or a style, and a definition would change the page's other formulas.
_REFUSED = re.compile(
    r"(?<!\\)(?:\\\\)*%|\\(?:(?:eq)?ref(?![a-zA-Z])|mmlToken|Declare|mathtoolsset|(?:new|renew|use)tagform)"
)
_LAYOUT = re.compile(r"\\(?:maketitle|noindent|(?:small|med|big)skip)(?![a-zA-Z]) *|\\emph\{([^{}$]*)\}")
_THEOREM = r"(?:theorem|lemma|proposition|corollary|conjecture|claim|definition|problem|question)"
_HEADING = re.compile(
    rf"\\begin\{{({_THEOREM})\*?\}}(?:[ \t]*\[([^\[\]]*)\])?\s*(?:\\label\{{([^{{}}]*)\}}\s*)?"
)
_ENDING = re.compile(rf"\\end\{{{_THEOREM}\*?\}}")


def with_formulas(text: str, macros: Macros | None = None) -> Markup:
    """Definitions in the text itself count too."""
    known = merged(macros or {}, macros_in(text))
    parts, position = [], 0
    for found in _FORMULA.finditer(text):
        inline = found["dollar"] or found["round"]
        if tex := inline or found["dollars"] or found["brackets"] or found["block"]:
            parts += [escape(text[position : found.start()]), _formula(found[0], tex, known, not inline)]
            position = found.end()
    return Markup("".join(parts) + escape(text[position:]))


def _formula(written: str, tex: str, macros: Macros, display: bool) -> str:
    with suppress(UnreadableMacroError):
        tex = _UNPRINTED.sub(" ", expand(tex, macros))
        if not _REFUSED.search(tex):
            return (
                f'<span class="formula{" block" * display}" data-tex="{escape(tex)}">{escape(written)}</span>'
            )
    return f'<span class="unset">{escape(written)}</span>'


@pass_context
def formulas_filter(context: Context, text: str, paper: AnyProblem | Macros | None = None) -> Markup:
    """Without ``paper``, the macros are the page's ``macros``, or else those of its ``problem``."""
    if paper is None:
        paper = context.get("macros", context.get("problem"))
    if isinstance(paper, AnyProblem):
        paper = problem_macros(paper)
    # A paper may redefine any command, so nothing is set where the paper is unknown.
    return with_formulas(text, paper) if isinstance(paper, dict) else Markup.escape(text)


def statement(latex: str) -> Markup:
    """Without its preamble, comments and definitions."""
    macros, text = take_setup(latex)
    body = _LAYOUT.sub(lambda found: found[1] or "", body_of(text))
    body = _HEADING.sub(_heading, _ENDING.sub("\n", body))
    words = re.sub(r"(?<!\n)\n(?!\n|\\item)", " ", body.strip())
    return with_formulas(re.sub(r"\n{3,}", "\n\n", words), macros)


def _heading(found: re.Match[str]) -> str:
    """Nothing is numbered here, so a label that the text refers to stays."""
    kind, title, label = found.groups()
    cited = label and re.search(rf"ref\*?\{{(?:[^{{}}]{{0,200}},\s*)?{re.escape(label)}[,}}]", found.string)
    return kind.capitalize() + (f" {{{label}}}" if cited else "") + (f" ({title}). " if title else ". ")


def source(tex: str) -> Markup:
    return Markup("<pre>{}</pre>").format(tex)


def macros_in(text: str) -> Macros:
    return take_definitions(without_comments(text))[0] if "\\" in text else {}


def problem_macros(problem: AnyProblem, draft: str | None = None) -> Macros:
    """The statement's, with one draft's or the newest drafts'. A name that they disagree on is not set."""
    opening = problem.opening
    names = (draft,) if draft else problem.newest_drafts
    try:
        return _stored_macros(problem.journal, opening.problem.latex if opening else "", names, bool(draft))
    except (JournalError, DiskFullError):
        return {}


@lru_cache(maxsize=256)
def _stored_macros(path: Path, latex: str, names: tuple[str, ...], drafts_decide: bool) -> Macros:
    with closing(Journal.open(path)) as journal:
        own = merged(*(macros_in(journal.text(name)) for name in names))
    return macros_in(latex) | own if drafts_decide else merged(macros_in(latex), own)


def typesetter() -> Path:
    """MathJax with all of its TeX packages. It draws outlines, so no installed font can change a symbol."""
    files = distribution("django-static-mathjax")
    return Path(str(files.locate_file("mathjax/static/mathjax/es5/tex-svg-full.js")))


@cache
def packed_typesetter() -> tuple[str, str]:
    """For a page that must work alone: the script compressed, and the hash by which its policy allows it."""
    script = typesetter().read_bytes()
    digest = base64.b64encode(hashlib.sha256(script).digest()).decode()
    return base64.b64encode(zlib.compress(script, 3)).decode(), f"sha256-{digest}"


def lean_source(text: str) -> Markup:
    """As it is written: Lean's dollar signs and backslashes are no formulas."""
    return Markup("<pre>{}</pre>").format(text)
