"""Find the manuscript in a model's reply or a user's file, and say what was left out."""

import re
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

from qedflow.core.projects.syntax import SCRIPT_BLOCK
from qedflow.tools.latex.source import (
    BEGIN_DOCUMENT,
    DOCUMENT_CLASS,
    END_DOCUMENT,
    Fence,
    blanked,
    fences,
    masked,
    maths_spans,
    unfenced,
)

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
_REASONING = ("think", "thinking")
_REPORTS = ("status", "summary", "question", "meanwhile")
_MANUSCRIPT_LANGUAGES = ("latex", "tex", "markdown", "md")
# A line that only hands the manuscript over, or marks where it lies.
_COURTESY = re.compile(
    r"^[ \t]*+(?:(?:(?:sure|certainly|of course|done|hope (?:that|this) helps|here it is"
    r"|here(?: is|'s) (?:the|a|my)(?: (?:complete|full|final|revised|latex))* "
    r"(?:proof|solution|manuscript|document)"
    r")[!.,:] *)+|(?:`{3,}+|~{3,}+) *\w*|</?manuscript>)[ \t]*$",
    re.IGNORECASE | re.MULTILINE,
)
_ARGUMENT = re.compile(r"^[#* ]*+(?:theorem|lemma|claim|proof|solution)\b|[=<>≤≥∈^]", re.IGNORECASE | re.M)
_REVISES = re.compile(r"\b(?:better|revis|corrected|rewrit|or rather|wait\b|final version)", re.IGNORECASE)
_LONGEST_REMARK = 300


class Extracted(NamedTuple):
    text: str
    marked: bool
    """Whether anything marks it as a manuscript."""
    left_out: str = ""
    """What was set aside and might be content."""


def has_manuscript(reply: str) -> bool:
    """Whether anything marks part of the reply as a manuscript."""
    return from_reply(reply).marked


def extract(reply: str) -> str:
    """The manuscript, or the reply less its reasoning and reports when nothing marks one."""
    return from_reply(reply).text


def from_reply(reply: str) -> Extracted:
    """A model was asked for tags, so its reasoning, its reports and what lies outside them are no content."""
    if _documents(reply) == [reply.strip()] and DOCUMENT_CLASS.search(reply):
        return Extracted(reply.strip(), True)  # Whatever looks like a tag in a bare document is its text.
    text = reply
    for name in _REASONING:
        # Some chat templates put the opening tag in the prompt, and cut-off reasoning never closes.
        text = _without(text, name).rpartition(f"</{name}>")[2]
        text = re.split(rf"(?m)^[ \t]*<{name}>", text, maxsplit=1)[0]
    for name in _REPORTS:
        text = _without(text, name)
    if tagged := _tagged(text):
        found = _unwrapped(tagged[-1][2], reply=True)
        names = _REASONING + _REPORTS
        written = [inner for _, _, inner in _tagged(reply) if reduce(_without, names, inner) == tagged[-1][2]]
        inside = [each[2] for name in names for each in _elements("".join(written[-1:]), name)]
        return Extracted(found.text, True, _content(*inside, found.left_out))
    if not _documents(text):
        text = re.split(r"(?m)^[ \t]*<manuscript>", text)[-1].partition("</manuscript>")[0]
    return _unwrapped(text, reply=True)


def from_file(text: str) -> Extracted:
    """All of a user's file is content. It may be a saved reply, whose wrapping is then named as left out."""
    aside = []
    if reasoning := re.match(r"\s*<(think|thinking)>(.*?)</\1>", text, re.DOTALL):
        text, aside = text[reasoning.end() :], [reasoning[2]]
    if not _opens_as_document(text) and re.search(r"(?m)^<manuscript>", text) and (tagged := _tagged(text)):
        start, end, inner = tagged[-1]
        text, aside = inner, [*aside, text[:start], text[end:]]
    found = _unwrapped(text, reply=False)
    return found._replace(left_out=_content(*aside, found.left_out))


def _unwrapped(text: str, *, reply: bool) -> Extracted:
    blocks = fences(text)
    searched = blanked(text, [(block.start, block.end) for block in _examples(text, blocks, reply=reply)])
    if documents := _documents(searched):
        # TeX stops at the end of a file's first document. A reply's last one revises the others.
        document = documents[-1]
        if not reply and _opens_as_document(text):
            document = min(documents, key=searched.index)
        start = searched.rindex(document)
        end = start + len(document)
        return Extracted(text[start:end], True, _content(text[:start], text[end:]))
    if BEGIN_DOCUMENT.search(code := masked(searched)):  # Cut off. It stays so, and TeX reports it.
        start = _start(searched, code)
        ends = [block.end for block in blocks if block.closed and block.start < start < block.end]
        document = text[start : ends[0]].rpartition("\n")[0] if ends else text[start:]
        return Extracted(document.strip(), True, _content(text[:start], text[start + len(document) :]))
    if searched == text and (fenced := _fenced(text, blocks, reply=reply)):
        return fenced
    named = any(block.language in _MANUSCRIPT_LANGUAGES for block in blocks)
    return Extracted(text.strip(), named or _structured(text))


def _opens_as_document(text: str) -> bool:
    return masked(text).lstrip().startswith((r"\documentclass", *_BEFORE_CLASS))


def _structured(text: str) -> bool:
    return bool(STRUCTURE.search(masked(text)) or _MARKDOWN_STRUCTURE.search(text))


def _content(*stretches: str) -> str:
    return "\n".join(filter(None, (_COURTESY.sub("", stretch).strip() for stretch in stretches)))


def _argues(words: str) -> bool:
    """Whether a reply's words could be part of the proof, rather than a remark about it."""
    return len(words) > _LONGEST_REMARK or bool(maths_spans(words) or _ARGUMENT.search(words))


def _examples(text: str, blocks: list[Fence], *, reply: bool) -> list[Fence]:
    """The fenced documents that a longer proof only quotes."""
    outside = _content(unfenced(text))
    if not outside or (reply and not _argues(outside)):
        return []
    return [
        block
        for block in blocks
        if block.closed
        and (parts := BEGIN_DOCUMENT.split(block.content, maxsplit=1))[1:]
        and len(END_DOCUMENT.sub("", parts[1]).strip()) < len(outside)
        and not (reply and STRUCTURE.search(block.content) and not _structured(outside))
    ]


def _fenced(text: str, blocks: list[Fence], *, reply: bool) -> Extracted | None:
    """What the fences hold, if they are the manuscript's wrapping and not parts of its prose."""
    outside = _content(blanked(text, [(block.start, block.end) for block in blocks]))
    if not blocks or any(block.language not in (*_MANUSCRIPT_LANGUAGES, "") for block in blocks):
        return None
    if not any(_structured(block.content) or block.language in ("markdown", "md") for block in blocks):
        return None
    if outside and (not reply or _argues(" ".join(outside.split()))):
        return None
    if any(block.language in ("markdown", "md") for block in blocks) and len(blocks) > 1:
        # Its own fences closed the outer one early.
        inner = text[blocks[0].start : blocks[-1].end].partition("\n")[2].rstrip()
        whole = not _content(text[: blocks[0].start], text[blocks[-1].end :])
        return Extracted(re.sub(r"\n[`~]{3,}\Z", "", inner).strip(), True) if whole else None
    contents = [block.content.strip() for block in blocks]
    restart = 0
    for index in range(1, len(blocks)):
        # Two proofs open alike too, so a revision must also be announced.
        announced = _REVISES.search(text, blocks[index - 1].end, blocks[index].start)
        if announced and contents[index].partition("\n")[0] == contents[0].partition("\n")[0]:
            restart = index
    kept = contents[restart:]
    if not all(_structured(content) or maths_spans(content) for content in kept) and len(kept) > 1:
        return None  # A bare formula needs its fence.
    return Extracted("\n\n".join(kept), True, _content(*contents[:restart], outside))


def _tagged(text: str) -> list[tuple[int, int, str]]:
    return [element for element in _elements(text, "manuscript") if element[2].strip(". …\t\r\n")]


def _elements(text: str, name: str) -> Iterator[tuple[int, int, str]]:
    opening = None
    for tag in re.finditer(f"<(/?){name}>", text, re.IGNORECASE):
        if not tag[1]:
            # The summary of a <details> element is its title.
            titled = re.search(r"<details[^<>]*>\s*\Z", text[max(0, tag.start() - 40) : tag.start()])
            opening = None if titled else tag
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
    scripts = [range(*found.span()) for found in re.finditer(SCRIPT_BLOCK, text[:start], re.DOTALL)]
    for line in reversed(text[:start].splitlines(keepends=True)):
        position -= len(line)
        if line.lstrip().startswith(_BEFORE_CLASS) or any(position in script for script in scripts):
            start = position
        elif line.strip():
            break
    return start
