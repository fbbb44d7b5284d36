"""What a set of verdicts says of its judges. A void verdict is in no rate."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations, combinations_with_replacement, permutations, product
from statistics import StatisticsError, correlation, fmean

from qedflow.evals.calibration.record import Judgement, JudgeRecord, Likeness
from qedflow.evals.intervals import Rate, rate_by_problem
from qedflow.evals.labelled.proofs import LabelledProof

Case = tuple[str, str, bool]
"""A proof's problem, system and label."""


def passes_by_proof(judgements: Iterable[Judgement], judge: str) -> dict[Case, list[bool]]:
    """Single readings, where a verdict is the median of several."""
    passes: dict[Case, list[bool]] = defaultdict(list)
    for given in judgements:
        if given.judge == judge and given.passed is not None:
            passes[*given.proof, given.correct] += given.readings or [given.passed]
    return dict(passes)


def judge_record(
    name: str, model: str, judgements: Sequence[Judgement], scores: Mapping[tuple[str, str], float]
) -> JudgeRecord:
    """``scores`` are the referees' own, by problem and system."""
    own = [given for given in judgements if given.judge == name]
    valid = [given for given in own if given.passed is not None]
    prices = [given.usd for given in own if given.usd is not None]
    tokens = [given.output_tokens for given in own if given.output_tokens is not None]
    gaps = [abs(j.score - scores[j.proof]) for j in valid if j.score is not None and j.proof in scores]
    return JudgeRecord(
        name=name,
        model=model,
        simulated=any(given.simulated for given in own),
        verdicts=len(valid),
        void=len(own) - len(valid),
        false_acceptance=rate_by_problem((j.problem, j.wrong) for j in valid if not j.correct),
        false_rejection=rate_by_problem((j.problem, j.wrong) for j in valid if j.correct),
        agreement=rate_by_problem((j.problem, not j.wrong) for j in valid),
        always_missed=rate_by_problem(
            (problem, all(passes))
            for (problem, _, correct), passes in passes_by_proof(own, name).items()
            if not correct and len(passes) > 1
        ),
        # The usable verdicts pay for the void ones.
        usd_per_verdict=sum(prices) / len(valid) if prices and valid else None,
        output_tokens_per_verdict=sum(tokens) / len(valid) if tokens and valid else None,
        score_error=fmean(gaps) if gaps else None,
    )


def people_agreement(proofs: Iterable[LabelledProof]) -> Rate | None:
    """How often two people who read one proof gave the same verdict."""
    return rate_by_problem(
        (proof.problem, fmean(one == other for one, other in combinations(proof.votes, 2)))
        for proof in proofs
        if len(proof.votes) > 1
    )


def likenesses(judgements: Sequence[Judgement], judges: Iterable[str]) -> tuple[Likeness, ...]:
    passes = {judge: passes_by_proof(judgements, judge) for judge in judges}
    found = []
    for one, other in combinations_with_replacement(passes, 2):
        pairs = {
            case: list(
                permutations(given, 2) if one == other else product(given, passes[other].get(case, ()))
            )
            for case, given in passes[one].items()
        }
        agreement = rate_by_problem(
            (problem, fmean(a == b for a, b in both)) for (problem, _, _), both in pairs.items() if both
        )
        if agreement is not None:
            found.append(
                Likeness(
                    judges=(one, other),
                    agreement=agreement,
                    miss_correlation=_correlation(pairs, correct=False),
                    false_alarm_correlation=_correlation(pairs, correct=True),
                )
            )
    return tuple(found)


def _correlation(pairs: Mapping[Case, Sequence[tuple[bool, ...]]], *, correct: bool) -> float | None:
    """Among proofs of one label, verdicts correlate exactly as errors do."""
    chosen = [pair for (_, _, label), both in pairs.items() if label == correct for pair in both]
    try:
        return correlation([pair[0] for pair in chosen], [pair[1] for pair in chosen])
    except StatisticsError:
        return None
