"""Search health: signs that a search has stopped exploring, or is pleasing its referees and not proving."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from statistics import mean, median
from typing import Self

from qedflow.core.chat import Outcome
from qedflow.core.errors import DiskFullError, JournalError
from qedflow.core.frozen import Frozen
from qedflow.core.gate.checks import Verdict
from qedflow.core.gate.ledger import Adjudication
from qedflow.core.gate.prose import hand_waving
from qedflow.core.journal.database import Journal
from qedflow.core.journal.problem_state import ProblemState
from qedflow.core.journal.records import step_of
from qedflow.core.search.drafts import Draft, Purpose, Written
from qedflow.core.search.population import Selection
from qedflow.core.search.similarity import similarity, sketch_of, words
from qedflow.core.wording import plural
from qedflow.reports.data.view import ProblemView
from qedflow.reports.page.charts import Axis, short_count
from qedflow.reports.page.limits import Absent, RefreshBudget

MOST_SAMPLED = 32
OPENING_WORDS = 10


class ArgumentSummary(Frozen):
    """Of one manuscript's argument."""

    words: int
    opening: str
    phrases: tuple[str, ...]
    sketch: frozenset[int]

    @classmethod
    def of(cls, tex: str) -> Self:
        said = words(tex)
        opening, phrases = " ".join(said[:OPENING_WORDS]), tuple(hand_waving(" ".join(said)))
        return cls(words=len(said), opening=opening, phrases=phrases, sketch=sketch_of(said))


Sample = Sequence[tuple[Draft, ArgumentSummary]]


def sampled(drafts: Sequence[Draft]) -> list[Draft]:
    """One from each of a few equal stretches. These double in length, so what was read stays in use."""
    stretch = 1
    while len(drafts) > stretch * MOST_SAMPLED:
        stretch *= 2
    # By hash, since every second draft, say, might be every patch and no rewrite.
    return [min(drafts[n : n + stretch], key=lambda d: d.sha256) for n in range(0, len(drafts), stretch)]


def read_sample(problem: ProblemView, drafts: Sequence[Draft], budget: RefreshBudget) -> Sample | Absent:
    """All of it or none, so that no figure depends on how much a refresh had time for."""
    sample = []
    for draft in sampled(drafts):
        try:
            profile = budget.take("profiles", draft.sha256, partial(_read, problem, draft))
        except (JournalError, DiskFullError):
            return Absent.UNREADABLE
        if isinstance(profile, Absent):
            return profile
        sample.append((draft, ArgumentSummary.model_validate_json(profile)))
    return sample


def _read(problem: ProblemView, draft: Draft) -> tuple[str, float]:
    with closing(Journal.open(problem.journal)) as journal:
        tex = journal.text(draft.sha256)
    return ArgumentSummary.of(tex).model_dump_json(), 200 + len(tex) / 30


SAME_ARGUMENT = 0.3
LONGER = 1.5
ENOUGH = 6
"""Fewer cases than this raise no warning."""
_COLUMNS = 16

Series = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Figure:
    name: str
    value: str
    detail: str
    warning: str = ""
    trend: Sequence[tuple[float, float]] = ()
    """The place in time and the height of each column, in per cent."""


def searched(state: ProblemState) -> list[Draft]:
    """A draft that needed its typesetting repaired would count twice."""
    return [draft for draft in state.solutions if draft.shippable]


def health(state: ProblemState, sample: Sample | Absent) -> list[Figure]:
    if isinstance(sample, Absent):
        why = "the journal cannot be read" if sample is Absent.UNREADABLE else "not prepared yet"
        names = ("Proof length", "Hand-waving", "Distinct arguments", "Same opening")
        length, *texts = (Figure(name, "–", why) for name in names)
    else:
        roots = sum(draft.parent is None for draft in searched(state))
        profiles = [profile for _, profile in sample]
        length, texts = (
            _length(sample),
            [_hand_waving(sample), _diversity(profiles, roots), _openings(profiles)],
        )
    checks = [_disagreement(state), _survival(state), _rounds(state), _selection_loss(state)]
    figures = [length, _reasoning(state), *texts, *checks]
    signs, drafts = sum(bool(figure.warning) for figure in figures), len(searched(state))
    read = 0 if isinstance(sample, Absent) else len(sample)
    verdict = plural(signs, "warning") if signs else "no warnings"
    return [Figure("Search health", verdict, f"read {read} of {drafts:,} drafts"), *figures]


def _thirds(series: Series) -> tuple[list[float], list[float]]:
    """The first third of the values, and the last."""
    values, third = [value for _, value in series], max(1, len(series) // 3)
    return values[:third], values[-third:]


def _trend(series: Series) -> list[tuple[float, float]]:
    axis = Axis(0, min(series)[0], max(series)[0])
    slots: dict[int, list[float]] = {}
    for at, value in series:
        slots.setdefault(axis.slot(at, _COLUMNS), []).append(value)
    means = {slot: mean(values) for slot, values in slots.items()}
    top = max(means.values()) or 1
    return [(100 * slot / _COLUMNS, max(4, 100 * value / top)) for slot, value in means.items()]


def _length(sample: Sample) -> Figure:
    series = [(draft.at, profile.words) for draft, profile in sample]
    early, late = map(median, _thirds(series))
    warning = ""
    if len(series) >= ENOUGH and late >= LONGER * early > 0:
        warning = (
            f"Proofs have grown {late / early:.1f} times as long. "
            "Repairs may be burying a gap, not closing it."
        )
    value = f"{short_count(round(early))} → {short_count(round(late))}"
    return Figure("Proof length", value, "words, early and late", warning, _trend(series))


def _reasoning(state: ProblemState) -> Figure:
    turns = {step.key: step.at for step in state.steps if isinstance(step, Written)}
    tokens: Counter[str] = Counter()
    for attempt in state.attempts:
        key, count = step_of(attempt.task), attempt.usage.reasoning_tokens
        if key in turns and attempt.outcome is Outcome.OK and count is not None:
            tokens[key] += count
    if not tokens:
        return Figure("Reasoning", "unknown", "the endpoint did not report it")
    series = sorted((turns[key], count) for key, count in tokens.items())
    early, late = map(median, _thirds(series))
    warning = ""
    if len(series) >= ENOUGH and late < early / 3:
        warning = (
            f"The model reasons {late / early:.0%} as much as it did at first. "
            "It may be editing words and no longer working on the mathematics."
        )
    value = f"{short_count(round(early))} → {short_count(round(late))}"
    return Figure("Reasoning", value, "tokens a turn, early and late", warning, _trend(series))


def _hand_waving(sample: Sample) -> Figure:
    series = [(draft.at, len(profile.phrases)) for draft, profile in sample]
    early, late = map(mean, _thirds(series))
    recent = sample[len(sample) // 2 :]
    commonest = Counter(phrase for _, profile in recent for phrase in profile.phrases).most_common(1)
    warning = ""
    if len(series) >= ENOUGH and late >= 1.5:
        warning = (
            f"Late drafts have {late:.1f} phrases like “{commonest[0][0]}” each. "
            "Read those steps: the hard part may be hidden there."
        )
    value = f"{early:.1f} → {late:.1f}"
    return Figure("Hand-waving", value, "phrases a draft, early and late", warning, _trend(series))


def _distinct(profiles: Sequence[ArgumentSummary]) -> list[ArgumentSummary]:
    """Those that are unlike every one before them, so a chain of small repairs counts once."""
    return [p for n, p in enumerate(profiles) if not any(alike(p.sketch, q.sketch) for q in profiles[:n])]


def alike(a: frozenset[int], b: frozenset[int]) -> bool:
    # The first test follows from the second, and spares most pairs a sort.
    return len(a & b) >= SAME_ARGUMENT * len(a) and similarity(a, b) >= SAME_ARGUMENT


def _diversity(profiles: Sequence[ArgumentSummary], roots: int) -> Figure:
    recent = profiles[len(profiles) // 2 :]
    left, warning = len(_distinct(recent)), ""
    if len(recent) >= ENOUGH and left == 1 and roots > 1:
        warning = (
            f"The search made {roots:,} fresh starts, but its later drafts are all one argument. "
            "If that one is wrong, nothing else is being tried."
        )
    value = f"{len(_distinct(profiles))} of {len(profiles)}"
    return Figure("Distinct arguments", value, f"{left} among the last {len(recent)}", warning)


def _openings(profiles: Sequence[ArgumentSummary]) -> Figure:
    """A repair keeps its parent's opening, which is no sign of anything."""
    arguments = _distinct(profiles[len(profiles) // 2 :])
    ((opening, count),) = Counter(profile.opening for profile in arguments).most_common(1)
    if len(arguments) < 2:
        return Figure("Same opening", "–", "only one later argument")
    warning = ""
    if len(arguments) >= ENOUGH and 2 * count > len(arguments):
        warning = (
            f"{count} of {len(arguments)} different arguments open with “{opening[:120]}”. "
            "The model may have settled on a template."
        )
    return Figure("Same opening", f"{count * (count > 1)} of {len(arguments)}", "later arguments", warning)


def _disagreement(state: ProblemState) -> Figure:
    readings = (
        [
            check.passed
            for check in checks
            if check.role in ("review", "referee") and check.verdict not in (None, Verdict.COULD_NOT_TELL)
        ]
        for name, checks in state.checks.items()
        if name in state.drafts  # Lemmas and planted copies are checked too.
    )
    splits = [len(set(passes)) > 1 for passes in readings if len(passes) > 1]
    if not splits:
        return Figure("Referees disagree", "–", "no draft was read twice")
    warning = ""
    if len(splits) >= ENOUGH and 2 * sum(splits) > len(splits):
        warning = (
            f"Of the drafts read more than once, {mean(splits):.0%} both passed and failed. "
            "A single verdict says little here."
        )
    return Figure(
        "Referees disagree", f"{sum(splits):,} of {len(splits):,}", "drafts read twice or more", warning
    )


def _repairs(state: ProblemState) -> Iterator[bool]:
    """For each blocking finding that was judged again in a revision: whether it still stood."""
    stands: dict[str, dict[str, bool]] = {}
    for name, checks in state.checks.items():
        stands[name] = {id: False for check in checks for id in check.resolves}
        stands[name] |= {f.id: True for check in checks for f in check.findings if f.blocking and f.id}
    for step in state.steps:
        if isinstance(step, Adjudication) and step.disposition is not None:
            stands.setdefault(step.sha256, {})[step.finding.id] = not step.dismissed
    for draft in state.drafts.values():
        if draft.parent is not None and draft.parent != draft.sha256:
            after = stands.get(draft.sha256, {})
            yield from (
                after[id] for id, stood in stands.get(draft.parent, {}).items() if stood and id in after
            )


def _survival(state: ProblemState) -> Figure:
    stood = list(_repairs(state))
    if not stood:
        return Figure("Objections surviving repair", "–", "none was judged again")
    warning = ""
    if len(stood) >= ENOUGH and 2 * sum(stood) > len(stood):
        warning = (
            f"After a repair, {mean(stood):.0%} of the objections still stand. "
            "The gap may lie in the approach, where patching cannot reach."
        )
    return Figure("Objections surviving repair", f"{sum(stood):,} of {len(stood):,}", "judged again", warning)


def _rounds(state: ProblemState) -> Figure:
    tries = [t.sha256 for t in state.admissions if t.purpose is Purpose.SOLUTION and not t.refusal]
    rulings = [state.rulings[name] for name in tries if name in state.rulings]
    refused = sum(not (ruling.accepted or ruling.mendable) for ruling in rulings)
    warning = ""
    if refused >= 3:
        warning = (
            f"The referees rejected {refused} drafts that earlier reviews had passed. "
            "Those reviews miss flaws in this problem."
        )
    line: dict[str, Draft] = {}
    draft = state.accepted
    while draft is not None and draft.sha256 not in line:
        line[draft.sha256] = draft
        draft = state.drafts.get(draft.parent or "")
    rounds = sum(draft.purpose is Purpose.SOLUTION for draft in line.values())
    value = str(rounds) if line else "–"
    return Figure("Rounds to acceptance", value, f"{refused} rejected by the referees", warning)


def _selection_loss(state: ProblemState) -> Figure:
    losses = [step.best_score - step.chosen_score for step in state.steps if isinstance(step, Selection)]
    if not losses:
        return Figure("Best draft passed over", "–", "no drafts were compared")
    lost, warning = sum(loss > 0 for loss in losses), ""
    if 2 * lost > len(losses) or max(losses) >= 0.5:
        warning = (
            f"Comparing drafts in pairs chose one that scored {max(losses):.2g} below the best one found. "
            "The reviews and the comparisons disagree."
        )
    return Figure(
        "Best draft passed over", f"{lost} of {len(losses)}", "choices scored below the best", warning
    )
