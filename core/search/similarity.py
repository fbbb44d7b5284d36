"""How alike the arguments of two manuscripts are, whatever their preambles and statements share."""

import heapq
import re
import zlib
from collections.abc import Iterable

from qedflow.core.projects.syntax import closing_brace

SKETCH_SIZE = 128  # the estimate's standard error is at most 0.5 / sqrt(128), about 0.04
_SHINGLE = 4

# An escaped character is matched first, so that `\%` starts no comment and `\\%` does.
_COMMENT = re.compile(r"(\\.)|%[^\n]*")
_STATEMENTS = "theorem|thm|lemma|lem|proposition|prop|corollary|cor|claim|conjecture|problem|question"
_BOUNDARY = re.compile(rf"\\(begin|end)\{{(?:(proof)|(abstract|thebibliography)|{_STATEMENTS})\*?\}}")
_HEADING = re.compile(r"\\(?:title|author|date|(?:sub){0,2}section|paragraph)\*?\s*\{")

_BOOKKEEPING = re.compile(
    r"\\(?:begin|end|label|(?:eq|[cC])?ref|cite[pt]?|bibliography(?:style)?)\{[^{}]{0,200}\}"
    r"|\\(?:maketitle|noindent|(?:small|med|big)skip|emph|(?:text)?(?:bf|it))\b"
)
_WORD = re.compile(r"\w+")


def argument(tex: str) -> str:
    """The text that argues: no preamble, comment, heading, abstract, bibliography or stated theorem."""
    text = _COMMENT.sub(lambda match: match[1] or "", tex)
    body = text.split(r"\begin{document}", 1)[-1].split(r"\end{document}", 1)[0]
    return _BOOKKEEPING.sub(" ", _without_headings(_without_statements(body)))


def words(tex: str) -> list[str]:
    """The words and symbol names of the argument, in lower case."""
    return _WORD.findall(argument(tex).lower())


def sketch(tex: str) -> frozenset[int]:
    """The smallest hashes of the argument's runs of four words, the same in every process."""
    return sketch_of(words(tex))


def sketch_of(said: list[str]) -> frozenset[int]:
    shingles = zip(*(said[skip:] for skip in range(min(_SHINGLE, len(said)))), strict=False)
    hashes = set(map(zlib.crc32, map(str.encode, map(" ".join, shingles))))
    return frozenset(heapq.nsmallest(SKETCH_SIZE, hashes))


def similarity(a: Iterable[int], b: Iterable[int]) -> float:
    """The estimated Jaccard index of two sketches' texts: 0 for nothing shared, 1 for the same argument."""
    a, b = frozenset(a), frozenset(b)
    sample = sorted(a | b)[:SKETCH_SIZE]
    return len((a & b).intersection(sample)) / len(sample) if sample else 1.0


def _without_statements(body: str) -> str:
    # Without a proof environment, the argument may be written inside the theorem.
    has_proofs = r"\begin{proof}" in body
    kept, start = [], 0
    keeping = [True]
    for match in _BOUNDARY.finditer(body):
        if keeping[-1]:
            kept.append(body[start : match.start()])
        start = match.end()
        if match[1] == "begin":
            keeping.append(bool(match[2]) or not (match[3] or has_proofs))
        elif len(keeping) > 1:
            keeping.pop()
    return " ".join([*kept, body[start:]])


def _without_headings(body: str) -> str:
    kept, start = [], 0
    while heading := _HEADING.search(body, start):
        kept.append(body[start : heading.start()])
        end = closing_brace(body, heading.end())
        if end is None:
            start = heading.end()
            break
        start = end + 1
    return " ".join([*kept, body[start:]])
