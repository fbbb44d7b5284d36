"""Turn a manuscript into a standalone document. Doing it twice changes nothing."""

import re

from qedflow.tools.latex.characters import declare_unicode
from qedflow.tools.latex.markdown import is_markdown, mend_stray_markdown, to_latex
from qedflow.tools.latex.source import DOCUMENT_CLASS, END_DOCUMENT, body_start, masked

BASE_PACKAGES = ("amsmath", "amssymb", "amsthm", "mathtools")
# Loaded only when used, since each costs compile time. In loading order.
_PACKAGE_SIGNS = {
    "mathrsfs": r"\\mathscr\b",
    "bm": r"\\bm\b",
    "stmaryrd": r"\\(?:llbracket|mapsfrom)\b",
    "enumitem": r"\\begin\{(?:enumerate|itemize)\}\[|\\setlist\b",
    "booktabs": r"\\(?:top|mid|bottom)rule\b",
    "xcolor": r"\\(?:text)?color\b",
    "graphicx": r"\\(?:includegraphics|(?:scale|resize|rotate)box)\b",
    "tikz": r"\\begin\{tikzpicture\}|\\(?:tikz|usetikzlibrary)\b",
    "tikz-cd": r"\\begin\{tikzcd\}",
    "hyperref": r"\\(?:url|href|autoref|texorpdfstring)\b",
    "cleveref": r"\\[cC]ref\b",
}
_OPTIONS = {"enumitem": "[shortlabels]", "hyperref": "[hidelinks]"}
_THEOREMS = {
    "plain": ("theorem", "lemma", "proposition", "corollary", "claim", "conjecture", "fact"),
    "definition": ("definition", "example", "problem", "question", "assumption", "notation", "observation"),
    "remark": ("remark", "note", "step", "case", "solution", "answer"),
}
_SHORT_NAMES = {"thm": "theorem", "lem": "lemma", "prop": "proposition", "cor": "corollary"}
_SHORT_NAMES |= {"defn": "definition", "rem": "remark"}
_PREAMBLE_ONLY = re.compile(
    r"^[ \t]*\\(?:usepackage|usetikzlibrary|DeclareMathOperator|DeclarePairedDelimiter|geometry)\b.*\n?", re.M
)


def normalise(manuscript: str) -> str:
    """A standalone document from cleaned, extracted text: a document, a bare body, or Markdown."""
    start = body_start(manuscript)
    if start is None:
        manuscript = _wrap(to_latex(manuscript) if is_markdown(manuscript) else manuscript)
    elif not DOCUMENT_CLASS.search(masked(manuscript)):
        manuscript = _preamble(manuscript[:start], manuscript[start:]) + manuscript[start:]
    tex = declare_unicode(manuscript)
    start = body_start(tex) or 0
    # A heading on the last line must not take the document's end into its title.
    closing = END_DOCUMENT.search(masked(tex), start)
    end = closing.start() if closing else len(tex)
    return (tex[:start] + mend_stray_markdown(tex[start:end]) + tex[end:]).strip() + "\n"


def _wrap(body: str) -> str:
    if DOCUMENT_CLASS.search(masked(body)):
        return body  # A preamble with no document: TeX says so better than a guess would.
    if end := END_DOCUMENT.search(masked(body)):
        body = body[: end.start()]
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
    lines = [r"\documentclass[11pt]{article}"]
    if not loaded & {"geometry", "fullpage"}:
        lines.append(r"\usepackage[margin=1in]{geometry}")
    if base := [name for name in BASE_PACKAGES if name not in loaded]:
        lines.append(rf"\usepackage{{{','.join(base)}}}")
    lines += [r"\date{}", *own.strip().splitlines()]
    lines += [rf"\usepackage{_OPTIONS.get(name, '')}{{{name}}}" for name in wanted]
    return "\n".join(lines + _theorems(code)) + "\n"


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
