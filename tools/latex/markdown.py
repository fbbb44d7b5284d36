"""Markdown to LaTeX. Formulas and LaTeX commands pass through byte for byte."""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline, link
from markdown_it.tree import SyntaxTreeNode

from qedflow.tools.latex.characters import clean
from qedflow.tools.latex.extract import STRUCTURE
from qedflow.tools.latex.source import MAX_NESTING, masked, maths_spans, prose

_LONGEST = 200_000  # Some sixty pages. Parsing more would hold up the event loop for seconds.
_HEADING = re.compile(r"^(#{1,6}) +([^\n]+)$", re.MULTILINE)
_BOLD = re.compile(r"(?<![\w*\\{])\*\*(?=[^\s*])([^*\n]{1,300})(?<=[^\s\\])\*\*(?![\w*])")
_SIGNS = re.compile(rf"{_HEADING.pattern}|{_BOLD.pattern}|^```|^[-*] \S|^\|[ :]*---", re.MULTILINE)
_LATEX_SIGNS = re.compile(r"\\[a-zA-Z]|^[ \t]*%", re.MULTILINE)
_CODE = re.compile(r"^```.*?(?:^```|\Z)|(?<!`)`[^`'\n]{1,400}`", re.MULTILINE | re.DOTALL)
_GROUP = r"\{(?:[^{}\n]|\{[^{}\n]{0,300}\}){0,600}\}"
_COMMAND = re.compile(
    r"\\begin\{(tabular|tikzpicture|thebibliography|itemize|enumerate)\}.{0,20000}?\\end\{\1\}"
    rf"|\\(?:[a-zA-Z]+|['\"^~](?=[a-zA-Z{{]))(?:\*?(?:\[[^\]\n]{{0,200}}\])?{_GROUP})*|\\\\",
    re.DOTALL,
)
_LINK = re.compile(r"\[(?:[^\[\]]++|\[[^\[\]]*+\]){0,20}+\]\(\s*+<?https?://")
# Two noncharacters, which cleaning has removed from the text, bracket the number of each protected piece.
_SLOT = re.compile("\ufdd0(\\d+)\ufdd1")
_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)
_SECTIONS = ("section", "subsection", "subsubsection")
_FORMS = {
    "paragraph": "%s\n\n",
    "strong": r"\textbf{%s}",
    "em": r"\emph{%s}",
    "blockquote": "\\begin{quote}\n%s\\end{quote}\n\n",
    "bullet_list": "\\begin{itemize}\n%s\\end{itemize}\n\n",
    "ordered_list": "\\begin{enumerate}\n%s\\end{enumerate}\n\n",
    "thead": "%s\\hline\n",
    "softbreak": "%s\n",
    "hardbreak": "%s\n",
    "hr": "%s\\medskip\n\n",
}


class TooDeepError(Exception):
    """Lists, quotations or emphasis nest past the limit."""


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return url.startswith(("http://", "https://"))  # k[x](t) is a field, not a link.

    def normalizeLinkText(self, link: str) -> str:
        return link  # Decoded, it could spell a slot.


def is_markdown(body: str) -> bool:
    """Whether a bare body is Markdown or plain text, rather than LaTeX."""
    if len(body) > _LONGEST:
        return False
    words = prose(_CODE.sub("```", body))
    if STRUCTURE.search(words) or r"\usepackage" in words:
        return False
    return bool(_SIGNS.search(words)) or not _LATEX_SIGNS.search(words)


def to_latex(body: str) -> str:
    pieces: list[str] = []

    def protect(piece: str) -> str:
        pieces.append(piece)
        return f"\ufdd0{len(pieces) - 1}\ufdd1"

    def restore(text: str) -> str:
        return _SLOT.sub(lambda slot: restore(pieces[int(slot[1])]), text)

    parts, position = [], 0
    for start, end in maths_spans(_CODE.sub(lambda code: " " * len(code[0]), body)):
        formula = body[start:end]
        if quoted := re.fullmatch(r"(?:[ ]*>)+ *", body[max(0, start - 20) : start].rpartition("\n")[2]):
            formula = formula.replace("\n" + quoted[0].rstrip(), "\n")
        parts += [body[position:start], protect(re.sub(r"\n\s*\n", "\n", formula))]
        position = end
    text = re.sub(
        f"(?P<code>{_CODE.pattern})|" + _COMMAND.pattern.replace(r"\1", r"\2"),
        lambda found: found["code"] or protect(found[0]),
        "".join(parts) + body[position:],
        flags=re.MULTILINE | re.DOTALL,
    )
    latex = _render(_parse(text, tables=True))
    if _SLOT.findall(latex) != _SLOT.findall(text):
        latex = _render(_parse(text, tables=False))  # A row with too many cells loses the last ones.
    return clean(restore(latex)).strip()  # An entity, such as &#13;, can spell any character.


def _parse(text: str, *, tables: bool) -> SyntaxTreeNode:
    parser = _Parser("commonmark", {"html": False, "maxNesting": MAX_NESTING + 10})
    # Indented text is a continuation far more often than code, and a rule under a line is not a heading.
    parser.enable(["table"] if tables else []).disable(["code", "lheading", "reference", "image"])
    parser.inline.ruler.at("link", _link)
    tokens = parser.parse(text)
    if any(each.level > MAX_NESTING for token in tokens for each in (token, *(token.children or ()))):
        raise TooDeepError
    return SyntaxTreeNode(tokens)


def _link(state: StateInline, silent: bool) -> bool:
    """The library's rule alone searches the whole paragraph from each bracket, as in ``[0, 1)``."""
    return bool(_LINK.match(state.src, state.pos)) and link(state, silent)


def _render(node: SyntaxTreeNode, before: SyntaxTreeNode | None = None) -> str:
    children = list(map(_render, node.children, [None, *node.children]))
    inner = "".join(children)
    match node.type:
        case "text":
            return re.sub(r'(?<![^\s(])"', "``", node.content.translate(_ESCAPES)).replace('"', "''")
        case "em" if _inside_word(before):
            return node.markup + inner + node.markup
        case "strong" if _inside_word(before):
            return node.markup + inner + node.markup
        case "code_inline":
            return rf"\texttt{{{node.content.translate(_ESCAPES)}}}"
        case "fence" if node.info in ("math", "latex", "tex"):
            whole = node.info != "math" and (maths_spans(node.content) or r"\begin" in node.content)
            return node.content + "\n" if whole else f"\\[\n{node.content}\\]\n\n"
        case "fence":
            code = node.content.replace(r"\end{verbatim}", r"\end {verbatim}")
            return f"\\begin{{verbatim}}\n{code}\\end{{verbatim}}\n\n"
        case "heading":
            return _heading(int(node.tag[1]), inner) + "\n\n"
        case "list_item":
            # The author's own numbers stay, because the text refers to them.
            return (rf"\item[{node.info}{node.markup}] " if node.info else r"\item{} ") + inner.strip() + "\n"
        case "link":
            address = re.sub(r"[\\{}]", "", str(node.attrs["href"]))
            return inner + (
                "" if node.markup == "autolink" else rf" (\texttt{{{address.translate(_ESCAPES)}}})"
            )
        case "tr":
            return "{}" + " & ".join(children) + " \\\\\n"
        case "table":
            columns = "l" * len(node.children[0].children[0].children)
            table = f"\\begin{{tabular}}{{{columns}}}\n{inner}\\end{{tabular}}"
            return f"\\begin{{center}}{table}\\end{{center}}\n\n"
    return _FORMS.get(node.type, "%s") % inner


def _inside_word(before: SyntaxTreeNode | None) -> bool:
    """Whether the stars after this node are products or powers, as in ``a*b*c``."""
    return (
        before is not None
        and before.type == "text"
        and bool(re.search(r"[\w)^\ufdd1]$", before.content[-1:]))
    )


def _heading(level: int, title: str) -> str:
    return rf"\{_SECTIONS[min(level, 3) - 1]}*{{{title.strip()}}}"


def mend_stray_markdown(tex: str) -> str:
    """Convert the headings and bold text that models leave in LaTeX."""
    for pattern in (_HEADING, _BOLD):
        parts, position = [], 0
        for found in pattern.finditer(prose(masked(tex))):
            inner = tex[slice(*found.span(pattern.groups))]
            if masked(inner) != inner or inner.count("{") != inner.count("}"):
                continue
            latex = _heading(len(found[1]), inner) if pattern is _HEADING else rf"\textbf{{{inner}}}"
            parts += [tex[position : found.start()], latex]
            position = found.end()
        tex = "".join(parts) + tex[position:]
    return tex
