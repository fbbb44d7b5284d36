"""From referees' votes to a label."""

from collections import Counter
from collections.abc import Iterable, Sequence

from qedflow.evals.labelled.proofs import LabelledProof

PASSING_SCORE = 0.5
"""On First Proof's scale of correctness: only small errors that are easy to fix."""


def majority(votes: Sequence[bool]) -> tuple[bool | None, str]:
    """The label, or None and the reason."""
    passes, fails = votes.count(True), votes.count(False)
    if passes != fails:
        return passes > fails, ""
    return None, f"the referees are split {passes} to {fails}" if votes else "no referee gave a clear verdict"


def numbered(proofs: Iterable[LabelledProof]) -> tuple[LabelledProof, ...]:
    """A system's further proofs of one problem become ``system#2``, ``system#3`` and so on."""
    taken: set[tuple[str, str]] = set()
    counts: Counter[tuple[str, str]] = Counter()
    distinct = []
    for proof in proofs:
        key = first = (proof.problem, proof.system)
        while key in taken:
            counts[first] += 1
            key = (proof.problem, f"{proof.system}#{counts[first] + 1}")
        taken.add(key)
        distinct.append(proof.model_copy(update={"system": key[1]}))
    return tuple(distinct)
