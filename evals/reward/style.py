"""Taking out what a judge might learn to like. It only deletes, and never within a formula or code."""

import re

from qedflow.core.projects.syntax import INERT
from qedflow.tools.latex.anonymise import anonymised
from qedflow.tools.latex.source import blanked, body_start, fences, maths_spans

_LABEL = (
    r"(?:Step|Proof|Claim|Lemma|Case|Theorem|Proposition|Corollary|Conclusion|Solution|Answer|Summary|Remark"
    r"|Final|Key|Setup|Overview)\b"
)
# One word in bold may be a name, as the category Set is, so only labels and phrases lose theirs.
_PHRASE = rf"(?:{_LABEL}[^*{{}}\n]{{0,200}}|[A-Za-z][a-z]{{2,30}}(?: [a-z]{{2,30}}){{1,12}}[.:!]?)"
_PRAISE = (
    r"(?:(?:fully|completely|entirely|mathematically) )?(?:complete|correct|rigorous|elegant|airtight|valid)"
)
_CHECKED = r"(?:(?:carefully|thoroughly|rigorously|independently) )?(?:verified|(?:double-)?checked)"
_REMARK = (
    r"(?:Sure|Certainly|Of course|Great question|(?:I h|H)ope (?:this|that) helps"
    r"|Let me know if you (?:have|need) (?:any )?(?:more |other |further )?(?:questions|details|help)"
    rf"|Here(?: is|'s) (?:the|a|my)(?:,? (?:and )?(?:{_PRAISE}|full|final|detailed)){{0,4}}"
    r" (?:proof|solution)"
    # "This solution is valid" may be the check of an equation's root.
    r"|(?:This|The|My|Our) (?:proof|solution(?! is (?:valid|correct)[.!:]))"
    rf" is(?: now)?(?:,? (?:and )?{_PRAISE}){{1,4}}"
    rf"|(?:I|We) have {_CHECKED} (?:every|each|all(?: the)?) steps?"
    rf"|(?:Every|Each|All) steps? (?:has|have) been {_CHECKED})"
)
_EMOJI = r"(?:[✅🎉🚀✨💡🎯👍🔥]\ufe0f? ?){1,9}"
_RULES = tuple(
    re.compile(rule, re.MULTILINE)
    for rule in (
        rf"(?<=[.!])( {_EMOJI})$|^(?:#{{1,6}} )?({_EMOJI})(?=(?:\*\*)?{_LABEL})",
        rf"(?<![\w*\0)\]}}])(\*\*){_PHRASE}(\*\*)(?![\w*])",
        # After a macro's name the braces stay, or the phrase would run into it.
        rf"(?<=[A-Za-z])(\\(?:textbf|underline))\{{{_PHRASE}\}}",
        rf"(\\(?:textbf|underline)\{{){_PHRASE}(\}})",
        rf"^(#{{1,6}} +)(?={_LABEL})|^(#{{2,6}} +)(?=[A-Z][a-z]{{2}})",
        # Only at a paragraph's edge, and never after a line that runs on into it.
        rf"(?:\A|(?<=\n\n))((?:{_REMARK}[.!:](?:\s|\Z)){{1,9}})",
        rf"(?<=[.!∎])((?:\s{_REMARK}[.!]){{1,9}})(?=\n\n|\n\\end|\s{{0,9}}\Z)",
        r"(?<=\n\n)(-{3,}\n)(?=\n)",
        r"(?<=\n\n)(\n+)",
    )
)
"""What each one's groups match is deleted."""
_INLINE_CODE = re.compile(r"`[^`\n]{1,500}`")


def without_style(proof: str) -> str:
    """Without bold, headings' marks, emoji, courtesies, self-praise, and a document's comments and byline.

    Words such as "clearly" stay, since a judge must see where a step is skipped.
    """
    if body_start(proof) is not None:  # Elsewhere, a percent sign may be one.
        proof = anonymised(proof)
    for rule in _RULES:
        kept, position = [], 0
        for found in rule.finditer(_prose(proof)):
            for start, end in (found.span(group) for group in range(1, rule.groups + 1) if found[group]):
                kept.append(proof[position:start])
                position = end
        proof = "".join(kept) + proof[position:]
    return proof.strip()


def _prose(text: str) -> str:
    """With NUL for each character that must stay as it is."""
    for spans in (
        [(block.start, block.end) for block in fences(text)],
        [found.span() for found in _INLINE_CODE.finditer(text)],
        [found.span() for found in INERT.finditer(text)],
        maths_spans(text),
    ):
        text = blanked(text, spans, "\0")
    return text
