"""Reading a model's tagged reply.

Only a pass must be well formed. An unparseable reply is asked for again, so treating a sloppy
objection as one would give a wrong proof another throw of the dice.
"""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from qedflow.core.errors import UnparseableError
from qedflow.core.gate.checks import Progress, Verdict, verdict_of
from qedflow.core.gate.findings import Finding, Severity
from qedflow.core.gate.outcomes import Stance
from qedflow.prompts.library import VERDICT_LINE

_ATTRIBUTE = re.compile(r"""\b(\w{1,20})\s*=\s*(?:"([^"]*)"|'([^']*)'|“([^”]*)”|([^\s>]+))""")
_DECORATION = re.compile(
    r"\\(?:text[a-z]*|math[a-z]+|emph|boxed|fbox)\b|</?(?:b|i|u|em|strong|code|span|p)\b[^<>]{0,200}>|\\[()\[\]]"
    r"|```(?:text|xml|plaintext)\n|[*`\"'“”‘’«»$#{}\[\]\\\u200b-\u200d\ufe0f✅✓✔☑❌✗✘⚠🟢🟡🔴👍✨]"
)
_LABEL = re.compile(r"(?:final_|overall_)?(?:verdict|stance|status)_?[:=]?_?")
_AFTER_OPTION = re.compile(r"(?:_(?:were_)?(?:found|detected))?(?:$|_?[:;.,!(—–\n])")
_HEDGE = re.compile(
    r"\?|(?<![a-z])(?:but|except|unless|if|provided|assuming|however|although|apart|or)(?![a-z])"
)
_DOUBT = re.compile(
    r"\b(?:so far|stopped|wait|unable|unverified|unchecked|(?:is|are) (?:false|wrong|incorrect)"
    r"|(?:can|could|did|have) ?n[o'’]t (?:check|verif|read|follow|finish)\w*)\b",
    re.IGNORECASE,
)
_GOES_ON = re.compile(
    r"[`*]{0,3},? [a-z]|[^\w<]*+(?i:(?:but |no, |hmm, )?wait|actually|correction|on reflection)\b"
)
_NOTHING = ("", "none", "n/a", "no_findings")
_SEVERITIES = {severity.value: severity for severity in Severity} | {"slip": Severity.MINOR}
_STATUS = re.compile(r"(?<![a-z])(?:partial|(?:in|not[\s_-]{1,9}(?:yet )?)?complete)", re.IGNORECASE)


class Element(NamedTuple):
    attributes: dict[str, str]
    text: str


class Reading(NamedTuple):
    verdict: Verdict | None
    """None if it is missing or contradicts the findings, which still stand."""
    assessment: str
    findings: tuple[Finding, ...]
    progress: Progress | None = None
    refutes: bool = False
    stance: Stance | None = None
    conditions: tuple[str, ...] = ()
    assumes: tuple[str, ...] = ()


def answer_part(content: str) -> str:
    """What follows the reasoning, where a server leaves that in the content."""
    answer = re.split(r"</think(?:ing)?>|\[/THINK\]", content)[-1]
    return re.split(r"<think(?:ing)?>|\[THINK\]", answer)[0]


def elements(content: str, tag: str, *, unclosed: bool = False) -> list[Element]:
    """Every ``<tag>..</tag>``. With ``unclosed``, one that lacks its end runs to the next opening."""
    found = []
    for piece in re.split(rf"<{tag}(?=[\s>])", answer_part(content), flags=re.IGNORECASE)[1:]:
        head = re.match(r"""(?:"[^"\n]*"|[^>])*+>""", piece)
        start = head.end() if head else 0
        end = re.search(rf"</{tag}\s*>", piece[start:], re.IGNORECASE)
        if end is not None or unclosed:
            pairs = _ATTRIBUTE.findall(piece[: min(start, 2000)])
            attributes = {name.lower(): "".join(values).strip() for name, *values in pairs}
            found.append(Element(attributes, piece[start : start + end.start() if end else None].strip()))
    return found


def word(text: str) -> str:
    """Without Markdown, LaTeX, quotes and ticks, in lower case, with an underscore for each gap in a line."""
    plain = _DECORATION.sub("", text).replace(" - ", " — ").strip("._()>•。- \t\r\n").lower()
    return re.sub(r"(?:[^\S\n]|[_\u2010\u2011-])+", "_", plain)


def option_in(text: str, options: Iterable[str]) -> str | None:
    """The option that the text opens with. A remark may follow, if it names no other and no condition."""
    said, options = word(text[:2000]), list(options)
    said = word(said[label.end() :].lstrip(":")) if (label := _LABEL.match(said)) else said
    for option in options:
        rest = said.removeprefix(option)
        rivals = [other for other in options if other != option and re.search(f"{other}(?![a-z])", rest)]
        if rest != said and _AFTER_OPTION.match(rest) and not rivals and not _HEDGE.search(rest):
            return option
    return None


def choice(content: str, tag: str, options: Iterable[str]) -> str:
    """The last ``<tag>``, which must be one of the options."""
    given = _last_said(content, tag)
    if given is None:
        raise UnparseableError(f"the reply has no <{tag}>")
    if elements(content, tag, unclosed=True)[-1:] != elements(content, tag)[-1:]:
        raise UnparseableError(f"the last <{tag}> is not closed")
    if (chosen := option_in(given, options)) is None:
        raise UnparseableError(f"<{tag}> holds {word(given)[:40]!r}")
    return chosen


def _last_said(content: str, tag: str) -> str | None:
    """A verdict with no tags may stand under its label, as the reply's last line."""
    if given := elements(content, tag, unclosed=True):
        return given[-1].text
    *before, labelled = VERDICT_LINE.split(answer_part(content))
    return labelled if tag == "verdict" and before and "\n" not in labelled.strip("*_ \t\r\n") else None


def last_text(content: str, tag: str) -> str:
    given = elements(content, tag)
    return given[-1].text if given else ""


def texts_of(content: str, tag: str) -> tuple[str, ...]:
    """What each ``<tag>`` says, unless that is nothing."""
    return tuple(it.text for it in elements(content, tag) if word(it.text) not in _NOTHING)


def without(text: str, tags: str) -> str:
    """With the elements taken out whose names match ``tags``."""
    return re.sub(rf"<({tags})>[^<]*(?:<(?!/?\1>)[^<]*)*</\1>", "", text, flags=re.IGNORECASE).strip()


def numbered(content: str, tag: str, count: int) -> list[str]:
    """The texts of ``<tag number="1">`` and so on, each of which must be there."""
    said = {element.attributes.get("number"): element.text for element in elements(content, tag)}
    if missing := [number for number in range(1, count + 1) if str(number) not in said]:
        raise UnparseableError(f'the reply has no <{tag} number="{missing[0]}">')
    return [said[str(number)] for number in range(1, count + 1)]


def last_word(content: str, tag: str) -> str:
    """What the last ``<tag>`` says, even if it lacks its end."""
    given = elements(content, tag, unclosed=True)
    return word(given[-1].text) if given else ""


def read_findings(content: str, kind: str) -> tuple[Finding, ...]:
    """A severity that is missing or not ours counts as major. A minor fault of mathematics has a repair."""
    findings = []
    for attributes, text in elements(content, "finding", unclosed=True):
        stated = word(attributes.get("severity", ""))
        if word(text) in _NOTHING and (text or stated not in ("major", "fatal")):
            continue
        severity = _SEVERITIES.get(stated, Severity.MAJOR)
        repair = " ".join(texts_of(text, "repair"))
        message = without(text, "quote|repair") or repair or text
        findings.append(
            Finding(
                kind=kind,
                severity=severity,
                location=attributes.get("location", ""),
                message=message,
                id=attributes.get("id", ""),
                quote=next(iter(texts_of(text, "quote")), ""),
                repair=""
                if stated == "slip" or kind != "mathematics"
                else repair or message * (stated == "minor"),
                admitted=word(attributes.get("admitted", "")) == "yes",
            )
        )
    return tuple(dict.fromkeys(findings))


def read_judgement(content: str, kind: str, verdicts: Mapping[str, Verdict]) -> Reading:
    """Whatever its own verdicts are, a reader may say that it could not tell."""
    findings, assessment = read_findings(content, kind), last_text(content, "assessment")
    implied, undecided = verdict_of(findings), Verdict.COULD_NOT_TELL
    failing = (name for name, verdict in verdicts.items() if not verdict.passes and verdict is not undecided)
    against, verdicts = objects(content, tuple(failing)), {**verdicts, undecided.value: undecided}
    try:
        stated = verdicts[choice(content, "verdict", verdicts)]
        if stated.passes and objects(content, (undecided,)):
            stated = undecided
        if stated.passes:
            _require_firm(content)
    except UnparseableError:
        if implied.passes and not against:
            raise
    else:
        if stated is undecided:
            if not implied.passes or not against:
                return Reading(undecided if implied.passes else implied, assessment, findings)
        elif stated.passes == implied.passes and not (stated.passes and against):
            return Reading(min(stated, implied, key=lambda verdict: verdict.score), assessment, findings)
    if implied.passes:
        objection = assessment or answer_part(content).strip()
        findings += (Finding(kind=kind, severity=Severity.MAJOR, message=objection),)
    return Reading(None, assessment, findings)


def objects(content: str, against: tuple[str, ...]) -> bool:
    """Whether any verdict in it is against the proof, in however loose a form. A list of options is none."""
    given = [element.text for element in elements(content, "verdict", unclosed=True)]
    for text in (*given, *VERDICT_LINE.split(answer_part(content))[1:]):
        said = word(_LABEL.sub("", word(text[:2000]), count=1))
        if any(said.startswith(name) and not said.startswith(f"{name}_or_") for name in against):
            return True
    return False


def _require_firm(content: str) -> None:
    """A verdict for the proof is none if it is only mentioned in a sentence, or is taken back."""
    *tagged, after = re.split(r"</verdict\s*>", answer_part(content), flags=re.IGNORECASE)
    if _DOUBT.search(_last_said(content, "verdict") or "") or (tagged and _GOES_ON.match(after)):
        raise UnparseableError("the verdict is not the reply's last word")


def read_report(content: str) -> Reading:
    return read_judgement(content, "mathematics", {verdict.value: verdict for verdict in Verdict})


def read_review(content: str) -> Reading:
    label = word(last_text(content, "progress"))
    return read_report(content)._replace(
        progress=Progress(label) if label in list(Progress) else Progress.STALLED
    )


def claims_complete(content: str) -> bool:
    return means_complete(last_text(content, "status") or last_word(content, "status"))


def means_complete(status: str) -> bool:
    """A worker that does not say is taken to claim a full proof, which the checks then test."""
    said = _STATUS.search(status)
    return said is None or said[0].lower() == "complete"
