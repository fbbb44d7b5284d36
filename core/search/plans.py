"""A proof planned as a graph of lemmas."""

from collections.abc import Mapping
from enum import StrEnum

from pydantic import Field

from qedflow.core.frozen import Frozen, sha256
from qedflow.core.journal.records import StepResult


class Lemma(Frozen):
    name: str
    statement: str
    uses: tuple[str, ...] = ()
    """Names of earlier lemmas of its plan."""
    context: str = Field(default="", exclude_if=lambda context: not context)
    """In Lean, the imports and definitions that come before it."""
    guide: str = Field(default="", exclude_if=lambda guide: not guide)
    """For a formalised statement, what its prover is told in place of a plan."""

    @property
    def id(self) -> str:
        """The same statement is the same lemma, in any plan."""
        return sha256(" ".join((*self.context.split(), *self.statement.split())))[:8]


class Plan(StepResult):
    row_kind = "step:plan"

    lemmas: tuple[Lemma, ...] = ()
    """Each comes after those that it uses."""
    outline: str = ""
    fault: str = ""

    def premises(self, lemma: Lemma) -> tuple[Lemma, ...]:
        return tuple(other for other in self.lemmas if other.name in lemma.uses)

    def headline(self) -> str:
        return f"no usable plan: {self.fault}" if self.fault else f"{len(self.lemmas)} lemmas"


class LemmaProof(StepResult):
    row_kind = "step:lemma-proof"

    text: str | None = None
    """The hash of the proof, or of the counterexample."""
    refutes: bool = False
    approach: str = ""
    files: str = ""
    """The listing of the worker's files, for the next try at the lemma."""
    fault: str = ""

    def headline(self) -> str:
        return self.fault or ("claims that it is false" if self.refutes else "wrote a proof")


class LemmaState(StrEnum):
    CHECKED = "checked"
    FALSE = "false"
    STUCK = "stuck"


class LemmaOutcome(StepResult):
    row_kind = "step:lemma"

    lemma: Lemma
    state: LemmaState
    proof: str | None = None
    premises: tuple[Lemma, ...] = ()
    """What the proof assumes. Each was checked first."""
    note: str = ""
    """The idea of the proof, or what stood in its way."""
    source: str = Field(default="", exclude_if=lambda source: not source)
    """In Lean, the verified lemma with its proof, for the notebook."""

    def headline(self) -> str:
        return f"{self.lemma.name}: {self.state}"


def with_premises(wanted: tuple[Lemma, ...], outcomes: Mapping[str, LemmaOutcome]) -> list[LemmaOutcome]:
    """These lemmas' outcomes, each after all that its proof assumes, whichever plan that was in."""
    ordered: dict[str, LemmaOutcome] = {}

    def add(lemma: Lemma) -> None:
        if lemma.id not in ordered:
            for premise in outcomes[lemma.id].premises:
                add(premise)
            ordered[lemma.id] = outcomes[lemma.id]

    for lemma in wanted:
        add(lemma)
    return list(ordered.values())
