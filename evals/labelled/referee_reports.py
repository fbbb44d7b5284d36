"""What a First Proof referee decided, read from the report's LaTeX. In doubt, the answer is None."""

import re
from typing import NamedTuple

from qedflow.tools.latex.source import without_comments

_MANUSCRIPT = re.compile(r"\\section\*?\{\s*Submission with in-?line comments", re.IGNORECASE)
_BOLD = re.compile(r"\\textbf\s*\{([^{}]*)\}|\{\\bf(?:series)?\s([^{}]*)\}")
_MARKUP = re.compile(r"\\(?:text)?color\{\w+\}|\\[A-Za-z]+\*?|\\[ ,;!\\]|[{}$~]")

_CHANGES = r"(?:revis\w+|corrections?|changes|edits)"
# The form's four choices. Looser words count only where none of these is used.
_CHOICES = re.compile(
    r"(?P<both>\b(?:minor|major)(?: revis\w+)?\W{1,3}(?:(?:to|or|and)\W)?(?:major|minor) revis)"
    r"|(?P<yes>(?:^|\bessentially |\b(?:submission|solution|paper) is )flawless|\bminor revis)"
    r"|\b(?:major|substantial|significant) revis|\breject"
)
_LOOSER = re.compile(
    rf"(?P<yes>\b(?:accept\w*|publi\w+)(?: \w+){{0,3}} (?:as[ -]is|minor {_CHANGES})"
    r"|^accept(?:ed)?$|\brecommend (?:its )?(?:acceptance|accepting|publication)$)"
    rf"|\bmajor {_CHANGES}|\bunpublishable|\bnot publishable$"
)
_CLAUSE_END = re.compile(
    r"[.;!]\s|[.!]$|\b(?:but|because|since|although|though|however|therefore|hence|so)\b|, (?:and|as|which)\b"
    r"|\band (?=(?:i|we|(?:it|the \w+|this \w+) should)\b)"
)
_HEDGE = re.compile(r"\b(?:if|unless|otherwise|whether|between|assuming|provided|would have)\b|\?")
_NEGATION = re.compile(
    r"(?:\b(?:not|no|never|nor|neither|cannot|without|than|beyond|hardly|far from|short of|instead of)|n't)"
    r"\b(?:[^,:]|, n?or\b)*$"
)
# What follows a choice that is named only to be ruled out: "minor revisions would not suffice".
_DISMISSAL = re.compile(
    r"\w*(?: alone)? (?:(?:would|will|is|are|seems?|do|does|can|could)(?: be)? ?"
    r"(?:not|n't|too|insufficient|unfair|harsh)|won't|can't)\b"
)

_HEADING = re.compile(r"\\(?:(?:sub)*section|paragraph)\*?\s*\{([^{}]*)\}")
_SCORE_LINE = re.compile(r"(?:\bscore\s*:[ \t]*\n?|^[ \t]*score +(?=[-+.\d]))(.*)", re.MULTILINE)
_SCORE = re.compile(
    r"\s*([-+]?) *(1/2|0?[.,]50?|[01](?:\.0+)?)(?![.,]?\d)(?!\s*(?:[-/,(]*\s*(?:or|to)|[-/])\s*[-+]?[\d.])"
)


class Recommendation(NamedTuple):
    passes: bool | None
    from_review: bool = False
    """The section for it is empty, and the review states it."""


def recommendation(report: str) -> Recommendation:
    """Batch 2: essentially flawless and minor revisions pass; major revisions and rejection fail."""
    own = _own_words(report)
    section = _plain(_section(own, "recommendation"))
    if section:
        votes = _votes(section, _CHOICES) if _CHOICES.search(section) else _votes(section, _LOOSER)
        return Recommendation(_only(votes))
    # A review uses the same words of single lemmas, so only bold or "recommend" marks the verdict.
    review = _BOLD.sub(_marked, _section(own, "review"))
    return Recommendation(_only(_votes(_plain(review), _CHOICES, only_with="recommend")), from_review=True)


def correctness(report: str) -> float | None:
    """Batch 3: the score under the heading Correctness, if it is one step of the scale."""
    _, *parts = _HEADING.split(_section(_own_words(report), "review"))
    scores: set[float | None] = set()
    for heading, text in zip(parts[::2], parts[1::2], strict=True):
        if "correctness" in heading.lower():
            text = re.sub(r"\\[td]?frac\s*\{?1\}?\{?2\}?", "1/2", text.lower())
            lines = _SCORE_LINE.findall(re.sub(r"[−–]|--", "-", _MARKUP.sub(" ", text)))
            scores.update(_number(line) for line in lines)
    return scores.pop() if len(scores) == 1 else None


def _number(line: str) -> float | None:
    match = _SCORE.match(line)
    return float(match[1] + match[2].replace("1/2", "0.5").replace(",", ".")) + 0.0 if match else None


def _own_words(report: str) -> str:
    """The report without the manuscript that follows it, whose author may write anything."""
    return _MANUSCRIPT.split(without_comments(report))[0]


def _section(text: str, title: str) -> str:
    pattern = rf"\\section\*?\s*\{{[^{{}}]*{title}[^{{}}]*\}}(.*?)(?=\\section\b|\\end\{{document|\Z)"
    match = re.search(pattern, text, re.IGNORECASE | re.DOTALL)
    return match[1] if match else ""


def _marked(bold: re.Match[str]) -> str:
    words = bold[1] or bold[2] or ""
    return f"recommend {words}" if _CHOICES.search(_plain(words)) else words


def _plain(latex: str) -> str:
    return " ".join(_MARKUP.sub(" ", latex.replace("’", "'")).lower().split())


def _votes(text: str, words: re.Pattern[str], only_with: str = "") -> set[bool]:
    votes: set[bool] = set()
    for clause in map(str.strip, _CLAUSE_END.split(text)):
        if only_with not in clause or _HEDGE.search(clause):
            continue
        for match in words.finditer(clause):
            if match.lastgroup == "both":
                votes |= {True, False}
            elif not (_NEGATION.search(clause[: match.start()]) or _DISMISSAL.match(clause, match.end())):
                votes.add(match.lastgroup == "yes")
    return votes


def _only(votes: set[bool]) -> bool | None:
    return votes.pop() if len(votes) == 1 else None
