"""The simulated model as a judge. Its errors are independent, except on hard flaws and in blind spots."""

import math
import random
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from qedflow.simulator.calls import SimulatedCall, filler, seeded_rng
from qedflow.simulator.manuscripts import (
    CITED_RESULT,
    LABEL,
    PLANTED,
    TEXTBOOK_RESULT,
    Labelled,
    Truth,
    read_truth,
    serial_of,
)
from qedflow.simulator.options import Options, Progress
from qedflow.simulator.writers import script_of


def referee(options: Options, call: SimulatedCall, rng: random.Random) -> Labelled:
    if passages := _faulted(options, call, rng):
        severity, verdict = (
            ("fatal", "fundamentally_wrong") if rng.random() < 0.2 else ("major", "has_errors")
        )
        fault = "the bound is used outside the range where it was shown"
        findings = [_finding(rng, severity, fault, quote=passage) for passage in passages]
        if rng.random() < 0.5:
            findings.append(_finding(rng, "slip", "a symbol is used before it is defined"))
    else:
        findings, verdict = [], "no_errors"
    if call.role == "review":
        findings.append(f"<progress>{_progress(options, call, rng) if findings else 'advanced'}</progress>")
    return _report(options, call, rng, findings, verdict)


def _faulted(options: Options, call: SimulatedCall, rng: random.Random) -> list[str]:
    """The passages that a referee objects to: each flaw that it notices, or else perhaps a sound line."""
    manuscript, flawed = call.manuscript, _sees_flaw(options, call)
    flaws = {LABEL: _miss_rate(options, serial_of(manuscript))} if flawed else {}
    for planted in PLANTED.findall(manuscript):  # No model plants what lies in its own blind spot.
        flaws[planted] = _miss_rate(options, planted, options.planted_ease)
    passages = [passage for passage, miss_rate in flaws.items() if rng.random() >= miss_rate]
    if not flawed and not passages and rng.random() < options.false_alarm_rate:
        return [rng.choice(re.findall(r"\$\(x - [0-9]+\)\^2\$", manuscript) or [""])]
    return passages


def _miss_rate(options: Options, flaw: str | None, ease: float = 0.0) -> float:
    """A flaw is as hard for every referee, so their misses of a hard one come together."""
    if options.miss_rate in (0, 1):
        return options.miss_rate
    difficulty = seeded_rng(options.seed, "difficulty", flaw).gauss(0, options.flaw_spread) - ease
    return 1 / (1 + (1 / options.miss_rate - 1) * math.exp(-difficulty))


def adjudicate(options: Options, call: SimulatedCall, rng: random.Random) -> Labelled:
    confirms = _sees_flaw(options, call)
    if "special case" in call.question.rpartition("<findings>")[2]:
        confirms = read_truth(call.manuscript) is Truth.OUT_OF_SCOPE and "partial result" not in call.question
    dismissal = next((word for word in ("resolved", "mistaken") if f"- {word}:" in call.question), "slip")
    confirms |= dismissal == "slip"  # The finding rests on a look-up, which is to be taken as fact.
    errs = rng.random() < options.adjudicator_error
    return _report(options, call, rng, [], "confirmed" if confirms != errs else dismissal)


def repair_check(options: Options, call: SimulatedCall, rng: random.Random) -> Labelled:
    """No repair mends a flawed manuscript, and a sound one needs none."""
    numbers = re.findall(r"^([0-9]+)\. \[", call.question.rpartition("<findings>")[2], re.MULTILINE)
    fails = (_sees_flaw(options, call) != (rng.random() < options.adjudicator_error) for _ in numbers)
    return _results(f"<verdict>{'fails' if it else 'unneeded'}</verdict>" for it in fails), read_truth(
        call.manuscript
    )


def clauses(options: Options, call: SimulatedCall, rng: random.Random) -> Labelled:
    statement = call.messages[-1].content.partition("<problem>")[2].partition("</problem>")[0]
    quote = " ".join(statement.split()[:12]).replace("<", "&lt;")
    return f"<clause><quote>{quote}</quote><asks>Settle it.</asks></clause><task>prove</task>", Truth.SOUND


def scope(options: Options, call: SimulatedCall, rng: random.Random) -> Labelled:
    if "honest_partial" in call.question:
        return _report(options, call, rng, [], "honest_partial")
    if _objects(options, rng, read_truth(call.manuscript) is Truth.OUT_OF_SCOPE):
        finding = _finding(rng, "major", "only a special case of the problem is treated", "Theorem 1")
        return _report(options, call, rng, [finding], "misses_problem")
    numbers = re.findall(r'^([0-9]+)\. "', call.question.rpartition("</manuscript>")[2], re.MULTILINE)
    parts = [*(f'<clause number="{n}">settled</clause>' for n in numbers), "<stance>affirms</stance>"]
    return _report(options, call, rng, parts, "answers_problem")


def claim(options: Options, call: SimulatedCall, rng: random.Random) -> Labelled:
    return "<claim>A simulated sum has a closed form.</claim>", read_truth(call.manuscript)


def formalise(options: Options, call: SimulatedCall, rng: random.Random) -> Labelled:
    """It declines, so that no simulated proof is ever listed as verified."""
    return "<cannot>A simulated theorem says nothing that Lean could state.</cannot>", Truth.SOUND


def sanity(options: Options, call: SimulatedCall, rng: random.Random) -> Labelled:
    """A simulated flaw is in the proof, which this check does not see."""
    return _report(options, call, rng, [], "no_errors")[0], Truth.SOUND


def reprove(options: Options, call: SimulatedCall, rng: random.Random) -> Labelled:
    return _report(options, call, rng, [], "proved")[0], Truth.SOUND


def citations(options: Options, call: SimulatedCall, rng: random.Random) -> Labelled:
    known = {
        TEXTBOOK_RESULT: 'standing="textbook" label="Positivity"',
        CITED_RESULT: 'key="source" label="Theorem 1"',
    }
    results = "".join(
        f'<result essential="yes" {attributes}><statement>{statement}</statement></result>'
        for statement, attributes in known.items()
        if statement in call.manuscript
    )
    return f"<results>{results}</results>", read_truth(call.manuscript)


def recall(options: Options, call: SimulatedCall, rng: random.Random) -> Labelled:
    """It knows the textbook result, and no paper."""
    wanted = re.findall(r"^[0-9]+\. (.*)", call.messages[-1].content, re.MULTILINE)
    stated = (TEXTBOOK_RESULT if "Positivity" in item else "unknown" for item in wanted)
    return _results(
        f"<statement>{statement}</statement><work>unknown</work>" for statement in stated
    ), Truth.SOUND


def _premise_use(call: SimulatedCall) -> str:
    """A premise is used only where the manuscript has its very words."""
    block = call.messages[-1].content.partition("</granted>")[0]
    premises = re.findall(r"^Premise \d+\. (.*)", block, re.MULTILINE)
    results = re.findall(r'<result number="\d+"><statement>(.*?)</statement>', call.question, re.DOTALL)
    said = _results(
        f"<source>{premises.index(it) + 1}</source><verdict>granted</verdict>"
        if it in premises
        else "<verdict>other</verdict>"
        for it in results
    )
    return said + "".join(
        f'<premise number="{n}"><verdict>{"used" if it in call.manuscript else "unused"}</verdict></premise>'
        for n, it in enumerate(premises, 1)
    )


def match(options: Options, call: SimulatedCall, rng: random.Random) -> Labelled:
    if "/premises#" in call.task:
        return _premise_use(call), read_truth(call.manuscript)
    pairs = re.findall(r"<statement>(.*?)</statement>\s*<recollection>(.*?)<", call.question, re.DOTALL)
    verdicts = ("same" if used.strip() == recalled.strip() else "differs" for used, recalled in pairs)
    return _results(f"<verdict>{verdict}</verdict>" for verdict in verdicts), read_truth(call.manuscript)


def source(options: Options, call: SimulatedCall, rng: random.Random) -> Labelled:
    """A paper states a result only if it has the very words."""
    paper, _, question = call.messages[-1].content.partition("</paper>")
    statement = question.partition("<statement>")[2].partition("</statement>")[0].strip()
    if statement and statement in paper:
        return _report(options, call, rng, [f"<passage>{statement}</passage>"], "states")[0], Truth.SOUND
    return _report(options, call, rng, [], "absent")


def exposition(options: Options, call: SimulatedCall, rng: random.Random) -> Labelled:
    if rng.random() >= options.editing_rate:
        return _report(options, call, rng, [], "well_written")
    finding = _finding(rng, "slip", "a symbol is used before it is defined")
    return _report(options, call, rng, [finding], "needs_editing")


def fidelity(options: Options, call: SimulatedCall, rng: random.Random) -> Labelled:
    if serial_of(call.manuscript) == serial_of(call.question.partition("<original>")[2]):
        return _report(options, call, rng, [], "faithful")
    return _report(options, call, rng, [_finding(rng, "major", "the theorem has changed")], "altered")


def compare(options: Options, call: SimulatedCall, rng: random.Random) -> Labelled:
    """It prefers a sound proof if it sees the other's flaw. Otherwise it prefers the one that came first."""
    rival = call.question.partition("<rival>")[2].partition("</rival>")[0]
    better = read_truth(rival) is Truth.SOUND and _objects(options, rng, _sees_flaw(options, call))
    return _report(options, call, rng, [], "second" if better else "first")


def grade(options: Options, call: SimulatedCall, rng: random.Random) -> Labelled:
    """It errs as a referee does."""
    truth, admitted = read_truth(call.manuscript), "Partial result" in call.manuscript
    faulty = _sees_flaw(options, call) or (truth is Truth.OUT_OF_SCOPE and not admitted)
    correctness = rng.choice((-1, -0.5)) if _objects(options, rng, faulty) else 0 if admitted else 1
    marks = {"correctness": correctness, "exposition": int(rng.random() >= options.editing_rate)}
    parts = {"assessment": filler(rng, options.review_size), **marks, "attribution": 1}
    return "\n".join(f"<{tag}>{value}</{tag}>" for tag, value in parts.items()), truth


def _sees_flaw(options: Options, call: SimulatedCall) -> bool:
    manuscript = call.manuscript
    return read_truth(manuscript) is Truth.FLAWED and not _is_blind(options, call, serial_of(manuscript))


def _is_blind(options: Options, call: SimulatedCall, flaw: str | None) -> bool:
    if flaw is None or not options.blind_rate or not fnmatchcase(call.model, options.blind_models):
        return False
    return seeded_rng(options.seed, "blind spot", flaw).random() < options.blind_rate


def _results(texts: Iterable[str]) -> str:
    return "\n".join(f'<result number="{number}">{text}</result>' for number, text in enumerate(texts, 1))


def _report(
    options: Options, call: SimulatedCall, rng: random.Random, parts: list[str], verdict: str
) -> Labelled:
    assessment = f"<assessment>{filler(rng, options.review_size)}</assessment>"
    return "\n".join([assessment, *parts, f"<verdict>{verdict}</verdict>"]), read_truth(call.manuscript)


def _objects(options: Options, rng: random.Random, faulty: bool) -> bool:
    return rng.random() >= options.miss_rate if faulty else rng.random() < options.false_alarm_rate


def _progress(options: Options, call: SimulatedCall, rng: random.Random) -> Progress:
    if options.difficulty or not call.in_rounds:
        return "advanced" if rng.random() < 0.4 else "stalled"
    script = script_of(options, call.subject)
    labels = script.progress or (("advanced",) if script.solved_in else ("advanced", "stalled"))
    return labels[min(call.round, len(labels)) - 1]


def _finding(rng: random.Random, severity: str, text: str, location: str = "", quote: str = "") -> str:
    location = location or f"Lemma {rng.randint(1, 2)}"
    body = f"<quote>{quote}</quote>" * bool(quote) + f"Simulated finding {rng.randrange(10**6)}: {text}."
    return f'<finding severity="{severity}" location="{location}">{body}</finding>'
