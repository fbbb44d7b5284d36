"""Find the manuscript in a model's reply, among reasoning, chatter, fences and status tags."""

import re
from collections.abc import Iterator

from qedflow.tools.latex.source import BEGIN_DOCUMENT, DOCUMENT_CLASS, END_DOCUMENT, masked

STRUCTURE = re.compile(
    r"(?<!`)\\(?:begin\{(?:theorem|thm|lemma|proposition|corollary|claim|definition|proof|abstract)\*?\}"
    r"|(?:sub)*section\*?\{)"
)
_MARKDOWN_STRUCTURE = re.compile(
    r"^(?:#{1,6} +|\*\*)(?:main )?(?:theorem|lemma|proposition|corollary|claim|proof|solution)\b",
    re.IGNORECASE | re.MULTILINE,
)
_DOCUMENT_MARK = re.compile(
    f"(?P<head>{DOCUMENT_CLASS.pattern})|(?P<begin>{BEGIN_DOCUMENT.pattern})|{END_DOCUMENT.pattern}"
)
_BEFORE_CLASS = ("%", r"\RequirePackage", r"\PassOptionsTo", r"\pdfoutput", r"\DocumentMetadata")
_PREAMBLE = re.compile(r"^[ \t]*\\(?:usepackage|newtheorem|(?:re)?newcommand|Declare|def\b|title)", re.M)
_FENCE = re.compile(r"^[ \t]*(`{3,}|~{3,})[ \t]*+([\w+-]*)[ \t\r]*$", re.MULTILINE)
_REASONING = ("think", "thinking")
_REPORTS = ("status", "summary")


def has_manuscript(reply: str) -> bool:
    """Whether anything marks part of the reply as a manuscript."""
    return _locate(reply)[1]


def extract(reply: str) -> str:
    """The manuscript, or the reply less its reasoning and reports when nothing marks one."""
    return _locate(reply)[0].strip()


def _locate(reply: str) -> tuple[str, bool]:
    if _documents(reply) == [reply.strip()] and DOCUMENT_CLASS.search(reply):
        return reply, True  # Already a bare document, so whatever looks like a tag in it is its text.
    text = reply
    for name in _REASONING:
        # Some chat templates put the opening tag in the prompt, and cut-off reasoning never closes.
        text = _without(text, name).rpartition(f"</{name}>")[2]
        text = re.split(rf"(?m)^[ \t]*<{name}>", text, maxsplit=1)[0]
    for name in _REPORTS:
        text = _without(text, name)
    tagged = [inner for _, _, inner in _elements(text, "manuscript") if inner.strip(". …\t\r\n")]
    if tagged:
        text = tagged[-1]
    elif not _documents(text):
        text = re.split(r"(?m)^[ \t]*<manuscript>", text)[-1].partition("</manuscript>")[0]
    if documents := _documents(text):
        return documents[-1], True
    fenced = _fenced(text)
    text = fenced or text
    code = masked(text)
    if BEGIN_DOCUMENT.search(code):  # Cut off. It stays so, and TeX reports it.
        return text[_start(text, code) :], True
    return text, bool(tagged or fenced or STRUCTURE.search(code) or _MARKDOWN_STRUCTURE.search(text))


def _elements(text: str, name: str) -> Iterator[tuple[int, int, str]]:
    opening = None
    for tag in re.finditer(f"<(/?){name}>", text, re.IGNORECASE):
        if not tag[1]:
            opening = tag
        elif opening:
            yield opening.start(), tag.end(), text[opening.end() : tag.start()]
            opening = None


def _without(text: str, name: str) -> str:
    kept, position = [], 0
    for start, end, _ in _elements(text, name):
        kept.append(text[position:start])
        position = end
    return "".join(kept) + text[position:]


def _documents(text: str) -> list[str]:
    """The complete documents. Those with a class come last, since chatter may quote an environment."""
    code = masked(text)
    classless: list[str] = []
    classed: list[str] = []
    previous, head, begun = 0, None, False
    for mark in _DOCUMENT_MARK.finditer(code):
        if mark["head"]:
            head, begun = mark.start(), False
        elif mark["begin"]:
            begun = True
        elif begun:
            stretch = slice(previous, mark.end())
            document = text[stretch][_start(text[stretch], code[stretch]) :].strip()
            (classless if head is None else classed).append(document)
            previous, head, begun = mark.end(), None, False
    return classless + classed


def _start(text: str, code: str) -> int:
    """Where the preamble of the text's last document starts."""
    heads = list(DOCUMENT_CLASS.finditer(code))
    if not heads:
        begin = list(BEGIN_DOCUMENT.finditer(code))[-1].start()
        preamble = _PREAMBLE.search(code, 0, begin)
        return preamble.start() if preamble else begin
    start = position = heads[-1].start()
    for line in reversed(text[:start].splitlines(keepends=True)):
        position -= len(line)
        if line.lstrip().startswith(_BEFORE_CLASS):
            start = position
        elif line.strip():
            break
    return start


def _fenced(text: str) -> str:
    """What the reply's fences hold of the manuscript, or nothing if they are only parts of its prose."""
    blocks: list[tuple[str, str]] = []
    outside, position, opening = [], 0, None
    for fence in _FENCE.finditer(text):
        if opening is None:
            outside.append(text[position : fence.start()])
            opening = fence
        elif not fence[2] and fence[1].startswith(opening[1]):
            blocks.append((opening[2].lower(), text[opening.end() : fence.start()]))
            position, opening = fence.end(), None
    if opening:
        blocks.append((opening[2].lower(), text[opening.end() :]))
    else:
        outside.append(text[position:])
    rest = "".join(outside)
    latex = [block for language, block in blocks if language in ("latex", "tex", "") and block.strip()]
    structured = [block for block in latex if STRUCTURE.search(block) or BEGIN_DOCUMENT.search(block)]
    if structured and not STRUCTURE.search(rest):
        # A later block that opens as an earlier one did is a revision. Otherwise it goes on from it.
        openings = [block.strip().partition("\n")[0] for block in structured]
        restart = max(index for index, line in enumerate(openings) if line == openings[0])
        return "\n\n".join(block.strip() for block in structured[restart:])
    named = [block for language, block in blocks if language in ("latex", "tex", "markdown", "md")]
    if named and not STRUCTURE.search(rest) and not _MARKDOWN_STRUCTURE.search(rest):
        return max(named, key=len).strip()
    return ""
