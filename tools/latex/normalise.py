"""Turn a manuscript into a standalone document. Doing it twice changes nothing."""

import re

from qedflow.core.projects.syntax import INERT
from qedflow.tools.latex.characters import declare_unicode
from qedflow.tools.latex.formulas import defines, definitions
from qedflow.tools.latex.markdown import is_markdown, mend_stray_markdown, to_latex, without_fences
from qedflow.tools.latex.source import (
    DOCUMENT_CLASS,
    END_DOCUMENT,
    add_to_preamble,
    blanked,
    body_start,
    comments,
    masked,
    unfenced,
)

BASE_PACKAGES = ("amsmath", "amssymb", "amsthm", "mathtools")
# Loaded only when used, since each costs compile time. In loading order.
_PACKAGE_SIGNS = {
    "mathrsfs": r"\\mathscr\b",
    "bm": r"\\bm\b",
    "stmaryrd": r"\\(?:llbracket|mapsfrom)\b",
    "bbm": r"\\mathbbm\b",
    "dsfont": r"\\mathds\b",
    "cancel": r"\\[bx]?cancel(?:to)?\b",
    "centernot": r"\\centernot\b",
    "braket": r"\\(?:[bB]ra|[kK]et|[bB]raket)\{",
    "amscd": r"\\begin\{CD\}",
    "extarrows": r"\\x(?:longequal|[lL]ong(?:left|right|leftright)arrow)\b",
    "esint": r"\\oiint\b",
    "fvextra": r"\\begin\{Verbatim\}",
    "verbatim": r"\\verbatiminput\b",
    "enumitem": r"\\begin\{(?:enumerate|itemize)\}\[|\\setlist\b",
    "booktabs": r"\\(?:top|mid|bottom)rule\b",
    "xcolor": r"\\(?:text|f)?color(?:box)?\b",
    "graphicx": r"\\(?:includegraphics|(?:scale|resize|rotate)box)\b",
    "tikz": r"\\begin\{tikzpicture\}|\\(?:tikz|usetikzlibrary)\b",
    "tikz-cd": r"\\begin\{tikzcd\}",
    "hyperref": r"\\(?:url|href|autoref|texorpdfstring)\b",
    "cleveref": r"\\[cC]ref\b",
}
_OPTIONS = {"enumitem": "[shortlabels]", "hyperref": "[hidelinks]", "xcolor": "[dvipsnames,svgnames]"}
_THEOREMS = {
    "plain": ("theorem", "lemma", "proposition", "corollary", "claim", "conjecture", "fact"),
    "definition": ("definition", "example", "problem", "question", "assumption", "notation", "observation"),
    "remark": ("remark", "note", "step", "case", "solution", "answer"),
}
_SHORT_NAMES = {"thm": "theorem", "lem": "lemma", "prop": "proposition", "cor": "corollary"}
_SHORT_NAMES |= {"defn": "definition", "rem": "remark"}
PERCENTAGE = re.compile(r"(?<=\d)%[ \t]*\S")
_PREAMBLE_ONLY = re.compile(
    r"^[ \t]*\\(?:usepackage|usetikzlibrary|DeclareMathOperator|DeclarePairedDelimiter|geometry)\b.*\n?", re.M
)


def normalise(manuscript: str) -> str:
    """A standalone document from cleaned, extracted text: a document, a bare body, or Markdown."""
    start = body_start(manuscript)
    if start is None or is_bare(manuscript):
        # Scripts go around the conversion, which would take their comments for headings.
        scripts = [found[0] for found in INERT.finditer(manuscript) if found["script"]]
        body = INERT.sub(lambda found: "" if found["script"] else found[0], manuscript)
        manuscript = add_to_preamble(_wrap(_as_latex(body)), scripts)
    elif not DOCUMENT_CLASS.search(masked(manuscript)):
        manuscript = _preamble(manuscript[:start], manuscript[start:]) + manuscript[start:]
    tex = declare_unicode(manuscript)
    start = body_start(tex) or 0
    # A heading on the last line must not take the document's end into its title.
    closing = END_DOCUMENT.search(masked(tex), start)
    end = closing.start() if closing else len(tex)
    return (tex[:start] + mend_stray_markdown(tex[start:end]) + tex[end:]).strip() + "\n"


def is_bare(manuscript: str) -> bool:
    """Whether it is only a body, though it may quote a document."""
    return body_start(unfenced(manuscript)) is None and not masked(manuscript).lstrip().startswith(
        r"\documentclass"
    )


def _as_latex(body: str) -> str:
    body = to_latex(body) if is_markdown(body) else without_fences(body)
    parts, position = [], 0
    for start, end in comments(body):
        if PERCENTAGE.match(body, start):
            parts += [body[position:start], re.sub(r"(?<!\\)%", r"\\%", body[start:end])]
            position = end
    return "".join(parts) + body[position:]


def _wrap(body: str) -> str:
    if DOCUMENT_CLASS.search(masked(body)):
        return body  # A preamble with no document: TeX says so better than a guess would.
    # An end with no beginning is no reason to stop reading.
    body = blanked(body, [end.span() for end in END_DOCUMENT.finditer(masked(body))])
    hoisted, kept, position = [], [], 0
    for line in _PREAMBLE_ONLY.finditer(masked(body)):
        if line[0].count("{") == line[0].count("}"):
            hoisted.append(body[line.start() : line.end()].strip() + "\n")
            kept.append(body[position : line.start()])
            position = line.end()
    body = ("".join(kept) + body[position:]).strip()
    return f"{_preamble(''.join(hoisted), body)}\\begin{{document}}\n{body}\n\\end{{document}}"


def _preamble(own: str, body: str) -> str:
    """The class and whatever the author's ``own`` preamble lacks."""
    text = own + body
    code = masked(text)
    loaded = set(re.findall(r"[\w-]+", " ".join(re.findall(r"\\usepackage[^{\\]*\{([^}\\]*)\}", code))))
    wanted = [name for name, sign in _PACKAGE_SIGNS.items() if re.search(sign, text) and name not in loaded]
    wanted = [name for name in wanted if name != "braket" or not defines(code, "(?:bra|ket|braket)")]
    lines = [r"\documentclass[11pt]{article}"]
    if not loaded & {"geometry", "fullpage"}:
        lines.append(r"\usepackage[margin=1in]{geometry}")
    if "fontenc" not in loaded:
        lines.append(r"\usepackage[T1]{fontenc}")  # Without it, "a<b" in text prints as "a¡b".
    if base := [name for name in BASE_PACKAGES if name not in loaded]:
        lines.append(rf"\usepackage{{{','.join(base)}}}")
    lines += [r"\date{}", *own.strip().splitlines()]
    lines += [rf"\usepackage{_OPTIONS.get(name, '')}{{{name}}}" for name in wanted]
    return "\n".join(lines + definitions(code) + _theorems(code)) + "\n"


def _theorems(code: str) -> list[str]:
    defined = set(re.findall(r"\\new(?:theorem|environment)\*?\s*\{([\w*]+)\}", code))
    used = sorted(set(re.findall(r"\\begin\{(\w+\*?)\}", code)) - defined)
    lines = []
    for style, kinds in _THEOREMS.items():
        for name in used:
            kind = _SHORT_NAMES.get(name.rstrip("*"), name.rstrip("*"))
            if kind in kinds:
                # Each kind has its own counter, so "Lemma 2" typed in the prose is the second lemma.
                star = "*" if name.endswith("*") else ""
                lines.append(rf"\theoremstyle{{{style}}}\newtheorem{star}{{{name}}}{{{kind.title()}}}")
    return lines
