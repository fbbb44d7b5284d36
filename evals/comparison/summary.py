"""``comparison.json``, from the tallies of each cell's runs, with what makes the comparison less fair."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from statistics import fmean

from qedflow.core.config.values import family_of
from qedflow.core.frozen import Frozen
from qedflow.core.gate.outcomes import ProblemOutcome
from qedflow.core.output.results import Answer
from qedflow.evals.comparison.tally import Tally
from qedflow.evals.comparison.traits import BARE
from qedflow.evals.intervals import Estimate, mean_score, paired_difference


class CellResult(Frozen):
    """Counts are over all repeats, and costs are the mean of a repeat."""

    name: str
    factors: dict[str, str]
    runs: tuple[str, ...]
    score: Estimate | None
    scores: dict[str, list[float]]
    graded: int
    ungraded: int
    correct: int
    accepted: int
    accepted_correct: int
    outcomes: dict[ProblemOutcome, int]
    """Of the graded answers."""
    human_input: bool = False
    blank: int
    usd: float | None
    usd_is_least: bool
    """Some calls reported no tokens."""
    output_tokens: float | None
    usd_per_correct: float | None
    baseline: str | None = None
    cost_multiple: float | None = None


class Contrast(Frozen):
    first: str
    second: str
    factors: tuple[str, ...]
    also_differs: tuple[str, ...]
    difference: Estimate | None
    """In mean score, the second less the first."""
    told_apart: bool


class Comparison(Frozen):
    format: int = 1
    title: str
    graded_by: str = "model"
    graders: dict[str, str]
    """Each one's calibration."""
    simulated: bool
    complete: bool
    cells: tuple[CellResult, ...]
    contrasts: tuple[Contrast, ...]
    warnings: tuple[str, ...]


def summarise(title: str, cells: Mapping[str, Sequence[Tally]], notes: Sequence[str] = ()) -> Comparison:
    results = {name: _result(name, runs) for name, runs in cells.items()}
    contrasts = []
    for first, second in _pairs(cells):
        one, other = cells[first][0].traits, cells[second][0].traits
        alike = {
            p: s for p, s in results[first].scores.items() if one.statements.get(p) == other.statements.get(p)
        }
        difference = paired_difference(alike, results[second].scores)
        contrast = Contrast(
            first=first,
            second=second,
            factors=tuple(one.factors_apart(other)),
            also_differs=tuple(one.others_apart(other)),
            difference=difference,
            told_apart=difference is not None and difference.excludes_zero,
        )
        contrasts.append(contrast)
    runs = [run for group in cells.values() for run in group]
    return Comparison(
        title=title,
        graders={run.grades.grader: run.grades.calibration for run in runs if run.grades},
        simulated=any(run.simulated for run in runs),
        complete=not any(result.ungraded for result in results.values()),
        cells=tuple(_over_baseline(result, results.values(), cells) for result in results.values()),
        contrasts=tuple(contrasts),
        warnings=(*notes, *_doubts(contrasts), *cautions(cells)),
    )


def _result(name: str, runs: Sequence[Tally]) -> CellResult:
    scores: dict[str, list[float]] = {problem: [] for run in runs for problem in run.answers}
    graded = [answer for run in runs for answer in run.answers.values() if answer]
    for answer in graded:
        assert answer.marks is not None
        scores[answer.problem].append(answer.marks.correctness)
    kinds, correct = Counter(answer.answer for answer in graded), sum(answer.correct for answer in graded)
    usd, ungraded = _mean(run.usd for run in runs), sum(len(run.answers) for run in runs) - len(graded)
    return CellResult(
        name=name,
        factors=runs[0].traits.factors,
        runs=tuple(str(run.root) for run in runs),
        score=mean_score(scores),
        scores=scores,
        graded=len(graded),
        ungraded=ungraded,
        correct=correct,
        accepted=kinds[Answer.ACCEPTED],
        accepted_correct=sum(answer.correct for answer in graded if answer.answer == Answer.ACCEPTED),
        outcomes=Counter(it for run in runs for name, it in run.outcomes.items() if run.answers[name]),
        human_input=any(run.helped for run in runs),
        blank=kinds[Answer.BLANK],
        usd=usd,
        usd_is_least=any(run.uncounted for run in runs),
        output_tokens=_mean(run.output_tokens for run in runs),
        usd_per_correct=usd * len(runs) / correct if usd is not None and correct and not ungraded else None,
    )


def _mean(amounts: Iterable[float | None]) -> float | None:
    """Unknown if any is."""
    amounts = list(amounts)
    return None if None in amounts else fmean(amount or 0 for amount in amounts)


def _over_baseline(
    cell: CellResult, others: Iterable[CellResult], cells: Mapping[str, Sequence[Tally]]
) -> CellResult:
    """The likest ``oneshot`` cell with its model and problems, or failing that the bare one."""
    own = cells[cell.name][0].traits

    def distance(other: CellResult) -> tuple[bool, int, bool]:
        theirs = cells[other.name][0].traits
        apart = own.factors_apart(theirs) + own.others_apart(theirs)
        return other.factors["strategy"] == BARE, len(apart), other is not cell

    fitting = [
        other
        for other in others
        if other.factors["strategy"] in ("oneshot", BARE)
        and other.factors["model"] == cell.factors["model"]
        and cells[other.name][0].traits.statements == own.statements
    ]
    if (base := min(fitting, key=distance, default=None)) is None:
        return cell
    multiple = cell.usd / base.usd if cell.usd is not None and base.usd else None
    return cell.model_copy(update={"baseline": base.name, "cost_multiple": multiple})


def _pairs(cells: Mapping[str, Sequence[Tally]]) -> list[tuple[str, str]]:
    """Those that are one factor apart. A cell with no such partner is set against another all the same."""
    every = list(combinations(cells, 2))
    pairs = [(a, b) for a, b in every if len(cells[a][0].traits.factors_apart(cells[b][0].traits)) <= 1]
    for name in cells:
        if not any(name in pair for pair in pairs):
            pairs += [pair for pair in every if name in pair][:1]
    return pairs


def _doubts(contrasts: Sequence[Contrast]) -> Iterator[str]:
    for contrast in contrasts:
        if len(apart := (*contrast.factors, *contrast.also_differs)) > 1:
            more = f" and {len(apart) - 8} more" if len(apart) > 8 else ""
            yield (
                f"{contrast.first} and {contrast.second} differ in more than one thing: "
                f"{', '.join(apart[:8])}{more}. A gap between them cannot be put down to any one."
            )
    measured = [contrast.difference for contrast in contrasts if contrast.difference]
    if unsure := [difference for difference in measured if not difference.excludes_zero]:
        most = max(difference.problems for difference in unsure)
        which = "these cells" if unsure == measured else f"{len(unsure)} of the {len(measured)} pairs"
        yield (
            f"{most} problem{'s' * (most != 1)} cannot tell {which} apart. That does not show that they are "
            "equal. More problems narrow an interval far more than more repeats do."
        )
    if len(measured) > 2 and len(unsure) < len(measured):
        yield f"Each interval is 95% on its own. Among {len(measured)}, one may exclude zero by chance."


def cautions(cells: Mapping[str, Sequence[Tally]]) -> Iterator[str]:
    for name, runs in cells.items():
        yield from _of_a_cell(name, runs)
    every = [run for runs in cells.values() for run in runs]
    if unpriced := [name for name, runs in cells.items() if any(run.usd is None for run in runs)]:
        yield (
            f"The cost of {', '.join(unpriced)} is unknown. It takes prices on each metered endpoint, and "
            "gpus and gpu_hour_usd on each rented one."
        )
    graders = sorted({run.grades.grader for run in every if run.grades})
    if len(graders) > 1:
        yield f"Different models graded these runs: {', '.join(graders)}. --regrade has one grade them all."
    for grader in graders:
        if kin := [name for name, runs in cells.items() if family_of(grader).lower() in runs[0].families]:
            yield f"The grader is related to a model used in {', '.join(kin)}, and may miss the same flaws."
    read = [answer for run in every for answer in run.answers.values() if answer and answer.gradings]
    if len({(a.problem, a.with_reference) for a in read}) > len({a.problem for a in read}):
        yield "Some answers to one problem were graded with a reference and some without. Use --regrade."
    if len({run.simulated for run in every}) > 1:
        yield "Some of these runs are simulated and some are real."
    for first, second in combinations(every, 2):
        for replica in first.calls.keys() & second.calls.keys():
            if _overlap(first.calls[replica], second.calls[replica]):
                yield f"{first.root} and {second.root} used {replica} at once, so each had fewer slots."


def _of_a_cell(name: str, runs: Sequence[Tally]) -> Iterator[str]:
    if helped := list(dict.fromkeys(problem for run in runs for problem in run.helped)):
        yield f"{name}: a person contributed to {', '.join(helped)}, so its score is not the system's alone."
    if in_lean := sum(run.in_lean for run in runs):
        yield f"{name}: {in_lean} of its answers are in Lean, and left out. results.json has their verdicts."
    if missing := sum(answer is None for run in runs for answer in run.answers.values()) - in_lean:
        yield f"{name}: {missing} of its answers are unfinished or ungraded. They are left out, not scored 0."
    if uncounted := sum(run.uncounted for run in runs if run.usd is not None):
        yield f"{name}: {uncounted} of its calls reported no tokens, so its cost is partly an estimate."
    if untypeset := sum(run.untypeset for run in runs):
        yield f"{name}: {untypeset} of its replies did not typeset, and count as blanks."
    if outages := sum(run.outages for run in runs):
        yield f"{name}: it ran out of time after an endpoint turned away {outages} of its calls."
    for run in runs[1:]:
        if apart := [*runs[0].traits.factors_apart(run.traits), *runs[0].traits.others_apart(run.traits)]:
            yield f"{name}: the repeats {runs[0].root.name} and {run.root.name} differ in {', '.join(apart)}."


def _overlap(first: Sequence[tuple[float, float]], second: Sequence[tuple[float, float]]) -> bool:
    busy_until = [0.0, 0.0]
    for start, end, side in sorted(
        (*call, side) for side, calls in enumerate((first, second)) for call in calls
    ):
        if start < busy_until[1 - side]:
            return True
        busy_until[side] = max(busy_until[side], end)
    return False
