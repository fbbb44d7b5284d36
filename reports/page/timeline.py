"""A problem's timeline: a track for each kind of step, with parallel steps in lanes."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Literal, NamedTuple

from qedflow.core.chat import Outcome
from qedflow.core.durations import format_duration
from qedflow.core.gate.checks import Check, Ruling, Verdict
from qedflow.core.gate.ledger import Adjudication, Disposition
from qedflow.core.gate.outcomes import ProblemOutcome
from qedflow.core.gate.terms import GateTerms
from qedflow.core.journal.records import Attempt, AttemptStart, StepResult
from qedflow.core.lean.automation import AUTOMATION
from qedflow.core.search.drafts import Draft, Written
from qedflow.core.search.plans import LemmaOutcome, LemmaState
from qedflow.reports.data.view import ProblemView
from qedflow.reports.page.charts import Axis
from qedflow.reports.text.steps import key_in_words, step_name

Tone = Literal["plain", "good", "bad", "undecided", "fault", "live"]
_MEANINGS = {
    "plain": "done",
    "good": "passed",
    "bad": "objected",
    "undecided": "could not tell",
    "fault": "with no usable reply",
    "live": "under way",
}
_LANE = 12
"""Pixels."""
_MOST_LANES = 6
_MOST_TRACKS = 32
_MOST_BARS_A_TRACK = 100


class _Span(NamedTuple):
    start: float
    end: float
    track: str
    tone: Tone
    record: StepResult | Attempt | AttemptStart


class Bar(NamedTuple):
    x: float
    width: float
    lane: int
    tone: Tone
    tip: str


class Band(NamedTuple):
    """How many steps with one outcome were under way in each interval."""

    tone: Tone
    outline: str
    """An SVG path, in intervals across and pixels down."""
    tip: str


@dataclass(frozen=True)
class Track:
    name: str
    count: int
    most_at_once: int
    bars: list[Bar]
    bands: list[Band]
    """In place of the bars, where those would be too many."""

    @property
    def lanes(self) -> int:
        return len(self.bands) or 1 + max(bar.lane for bar in self.bars)


@dataclass(frozen=True)
class Timeline:
    axis: Axis
    tracks: list[Track]
    slots: int


def tone(step: StepResult) -> Tone:
    match step:
        case Written() if step.author == AUTOMATION:
            return "plain"
        case Check(verdict=None) | Written(reply=None):
            return "fault"
        case Check(role="planted") | Adjudication(disposition=Disposition.REPAIR_OFFERED):
            return "plain"
        case Check(verdict=Verdict.COULD_NOT_TELL) | Adjudication(disposition=Disposition.OPEN):
            return "undecided"
        case Ruling(outcome=ProblemOutcome.CONDITIONAL):
            return "undecided"
        case Ruling(mendable=True):
            return "plain"
        case Check():
            return "good" if step.passed else "bad"
        case Ruling():
            return "good" if step.accepted else "bad"
        case Adjudication(disposition=None):
            return "fault"
        case Adjudication():
            return "good" if step.dismissed else "bad"
        case LemmaOutcome():
            return "good" if step.state is LemmaState.CHECKED else "bad"
        case GateTerms() if step.refusal:
            return "bad"
        case Draft(shippable=False):
            return "bad"
    return "plain"


def timeline(problem: ProblemView, origin: float, now: float, most_bars: int) -> Timeline | None:
    spans = sorted(_spans(problem, now), key=lambda span: span.start)
    if not spans:
        return None
    axis = Axis(origin, spans[0].start, max(span.end for span in spans))
    groups: dict[str, list[_Span]] = {}
    for span in spans:
        has_room = span.track in groups or len(groups) < _MOST_TRACKS
        groups.setdefault(span.track if has_room else "other", []).append(span)
    tracks, slots = {}, max(8, min(160, most_bars // 3))
    # The rarest steps, such as the gate's, are the first to get a bar each.
    for name, group in sorted(groups.items(), key=lambda item: len(item[1])):
        bars = _in_lanes(group, axis) if len(group) <= min(most_bars, _MOST_BARS_A_TRACK) else None
        most_bars -= len(bars or ())
        bands = [] if bars else _bands(group, axis, slots)
        tracks[name] = Track(name, len(group), _most_at_once(group), bars or [], bands)
    names = sorted(groups, key=lambda name: name in ("failed calls", "under way"))
    return Timeline(axis, [tracks[name] for name in names], slots)


def _spans(problem: ProblemView, now: float) -> Iterator[_Span]:
    for step in problem.state.steps:
        yield _Span(step.started_at or step.at, step.at, step_name(step.step or "step"), tone(step), step)
    for attempt in problem.attempts:
        if attempt.outcome is not Outcome.OK:
            yield _Span(attempt.started_at, attempt.at, "failed calls", "fault", attempt)
    if problem.live:
        for start in problem.state.in_flight.values():
            yield _Span(start.at, now, "under way", "live", start)


def _tip(span: _Span) -> str:
    record, took = span.record, format_duration(span.end - span.start)
    if isinstance(record, StepResult):
        return f"{key_in_words(record.key)} ({took}): {record.headline()}"[:200]
    outcome = f": {record.outcome}. {record.detail}" if isinstance(record, Attempt) else ""
    return f"{key_in_words(record.task)}, call {record.number} ({took}){outcome}"[:200]


def _in_lanes(spans: list[_Span], axis: Axis) -> list[Bar] | None:
    """None if they need too many lanes."""
    bars: list[Bar] = []
    busy_until: dict[int, float] = {}
    for span in spans:
        lane = next((lane for lane, end in busy_until.items() if end <= span.start), len(busy_until))
        if lane == _MOST_LANES:
            return None
        busy_until[lane] = span.end
        x = min(axis.place(span.start), 99.6)
        bars.append(Bar(x, max(0.4, axis.place(span.end) - x), lane, span.tone, _tip(span)))
    return bars


def _bands(spans: list[_Span], axis: Axis, slots: int) -> list[Band]:
    """A lane for each outcome, so that one pass among a hundred objections still shows."""
    changes = {kind: [0] * (slots + 1) for kind in sorted({span.tone for span in spans})}
    for span in spans:
        changes[span.tone][axis.slot(span.start, slots)] += 1
        changes[span.tone][axis.slot(max(span.start, span.end), slots) + 1] -= 1
    counts = {kind: list(accumulate(steps[:-1])) for kind, steps in changes.items()}
    most, totals = max(map(max, counts.values())), Counter(span.tone for span in spans)
    bands = []
    for lane, (kind, row) in enumerate(counts.items(), 1):
        floor = lane * _LANE + 3
        heights = (round(2 + (_LANE - 3) * count / most) if count else 0 for count in row)
        outline = "".join(f"V{floor - height}h{len(list(run))}" for height, run in groupby(heights))
        bands.append(Band(kind, f"M0 {floor}{outline}V{floor}z", f"{totals[kind]:,} {_MEANINGS[kind]}"))
    return bands


def _most_at_once(spans: list[_Span]) -> int:
    edges = sorted(edge for span in spans for edge in ((span.start, 1), (span.end, -1)))
    return max(accumulate(change for _, change in edges))
