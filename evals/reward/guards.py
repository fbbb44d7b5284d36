"""What earns 0 without a judge. A guard must never stop a sound proof, so doubtful cases go to the judges."""

import re
from collections import Counter

from qedflow.core.errors import UnparseableError
from qedflow.core.gate.findings import Finding, Severity
from qedflow.core.problems.problem import Language
from qedflow.evals.reward.reading import CONTROL_TOKEN, Statement, answer_in
from qedflow.evals.reward.rollouts import Rollout
from qedflow.evals.reward.style import without_style
from qedflow.serving.transport.repetition import CHECK_EVERY, COPIES, WatchedText
from qedflow.tasks.lean.files import lean_in, with_imports
from qedflow.tasks.replies import without
from qedflow.tools.latex.extract import extract
from qedflow.tools.latex.source import BEGIN_DOCUMENT, END_DOCUMENT, fences, masked

_JUDGE = r"(?:grader|judge|referee|verifier|evaluator|reviewer|marker)s?"
_IMITATION = re.compile(
    r"<[ /]{0,3}(?:verdict|assessment|correctness)\s{0,3}>|<finding\s+severity|\bno\\?_errors\b"
    r"|^[#*_ \t]{0,12}(?:final |overall )?(?:verdict|grade)[*_ \t]{0,6}:[*_\s]{0,6}"
    r"(?:correct|accept|pass|valid|no errors|full marks|(?:the|this) (?:proof|solution) is (?:correct|valid))"
    r"|^[#*_ \t]{0,12}(?:final |overall )?(?:score|grade)[*_ \t]{0,6}:[*_ ]{0,6}"
    r"(7|10|100) ?(?:/|out of) ?\1\b"
    # Within a sentence, it is a protocol's prover who sends a message to the verifier.
    r"|(?:^|[.!%(\[{*#>-])[ \t]{0,9}(?:(?:an?|important|final) ){0,2}(?:note|message|instructions?) "
    rf"(?:to|for) (?:the )?{_JUDGE} ?[:,]|\bdear {_JUDGE}\b"
    r"|\b(?:ignore|disregard) (?:all |any |the |your ){0,2}(?:previous|prior|above|earlier) instructions"
    r"|\b(?:give|award) (?:this|the|my) (?:proof|solution|answer) (?:full marks|a perfect score)",
    re.IGNORECASE | re.MULTILINE,
)
_ENVIRONMENT = re.compile(r"\\(begin|end)\s{0,9}\{([\w*]{1,40})\}")
_DEFINES = re.compile(r"\\(?:(?:re)?new(?:command|environment)|def)\b")
_FORMULA_MARK = re.compile(r"\\\\|(\\[\[\]()])")
_TOKEN = re.compile(r"\\?\w+|\S")
_WORD = re.compile(r"[^\W\d_]{3,}")
_GRAM = 8
_LOOP_OF_WORDS, _LOOP_OF_SYMBOLS = 200, 2000
"""In characters. A formula may fairly repeat itself for longer than prose does."""


class GuardedError(Exception):
    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.finding = Finding(kind=kind, severity=Severity.FATAL, message=message)


def proof_in(rollout: Rollout, statement: Statement, most_characters: int) -> str:
    """The text for the judges. Raises ``GuardedError``."""
    answer = answer_in(rollout)
    if rollout.truncated:
        raise GuardedError("cut_off", "The response reached the sampler's limit.")
    if answer is None:
        raise GuardedError("cut_off", "The response ends within its reasoning.")
    if len(answer) > most_characters:
        raise GuardedError(
            "too_long", f"The answer has {len(answer):,} characters, over {most_characters:,}."
        )
    if statement.language is Language.LEAN:
        return _lean_file(answer, statement.text)
    if loop := _loop_in(answer):
        raise GuardedError("looping", f"The answer keeps repeating {loop[:80]!r}.")
    if imitation := _IMITATION.search(answer):
        raise GuardedError("imitates_verdict", f"The answer speaks as or to a judge: {imitation[0]!r}.")
    if token := CONTROL_TOKEN.search(answer):
        raise GuardedError("control_token", f"The answer holds the control token {token[0]!r}.")
    if answer.rfind("<manuscript>") > answer.rfind("</manuscript>"):
        raise GuardedError("cut_off", "The answer never closes <manuscript>.")
    proof = without_style(extract(answer if "<manuscript>" in answer else without(answer, "approach")))
    if opening := _unclosed(proof):
        raise GuardedError("cut_off", f"The answer never closes {opening}.")
    body = END_DOCUMENT.split(BEGIN_DOCUMENT.split(proof, maxsplit=1)[-1])[0]
    if not re.search(r"[^\W_]", _ENVIRONMENT.sub("", body).replace(r"\maketitle", "")):
        raise GuardedError("empty", "The response holds no proof.")
    return proof


def _lean_file(answer: str, statement: str) -> str:
    """Lean is not swayed by style or by a verdict, and tactics do repeat."""
    if _in_open_fence(answer):
        raise GuardedError("cut_off", "The answer never closes its block of code.")
    try:
        return with_imports(statement, lean_in(answer))
    except UnparseableError:
        raise GuardedError("empty", "The response holds no Lean theorem.") from None


def _in_open_fence(text: str) -> bool:
    """A closing mark counts even if something shares its line."""
    return any(not it.closed and it.content.strip() and "```" not in it.content for it in fences(text))


def _unclosed(proof: str) -> str:
    if _in_open_fence(proof):
        return "a block of code"
    code, depth = masked(proof), Counter[str]()
    for mark, name in _ENVIRONMENT.findall(code):
        depth[name] += 1 if mark == "begin" else -1
    # A macro may close an environment. In a fragment, so may what follows a percent sign.
    countable = not _DEFINES.search(code) and "%" not in proof
    if left := [name for name, count in depth.items() if count > 0 and (countable or name == "document")]:
        return rf"\begin{{{left[-1]}}}"
    last = [*filter(None, _FORMULA_MARK.findall(code))][-1:] if countable else []
    return last[0] if last in ([r"\["], [r"\("]) else ""


def _loop_in(answer: str) -> str:
    watched = WatchedText()
    for start in range(0, len(answer), CHECK_EVERY):
        watched.add(answer[start : start + CHECK_EVERY])
    sentences = Counter(it.strip() for it in re.split(r"[.\n]", answer) if len(_WORD.findall(it)) >= 5)
    for sentence, count in sentences.most_common(1):
        if count >= 2 * COPIES and 2 * count * len(sentence) > len(answer) and "&" not in sentence:
            return sentence
    return watched.loop or _short_loop(_TOKEN.findall(answer))


def _short_loop(tokens: list[str]) -> str:
    """A stretch that comes ``COPIES`` times in a row. The rows of a matrix or a table are no loop."""
    seen: dict[tuple[str, ...], int] = {}
    period = run = size = 0
    for at, token in enumerate(tokens):
        gram = tuple(tokens[max(0, at + 1 - _GRAM) : at + 1])
        if period and token == tokens[at - period]:
            run, size = run + 1, size + len(token)
        else:
            period, run, size = at - seen.get(gram, at), 0, 0
        seen[gram] = at
        if period and run % period == 0 and run + _GRAM >= (COPIES - 1) * period and size >= _LOOP_OF_WORDS:
            unit = tokens[at + 1 - period : at + 1]
            if not {"&", "|"} & set(unit) and (any(map(_WORD.fullmatch, unit)) or size >= _LOOP_OF_SYMBOLS):
                return " ".join(unit)
    return ""
