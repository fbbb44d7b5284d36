"""One thing that a person told a run."""

from enum import StrEnum
from typing import Self

from qedflow.core.config.sections import Ceilings
from qedflow.core.journal.records import Record
from qedflow.core.problems.problem import Problem


class Verb(StrEnum):
    HINT = "hint"
    REJECT = "reject"
    ANSWER = "answer"
    ADD = "add"
    REPLACE = "replace"
    PAUSE = "pause"
    CONTINUE = "continue"
    SET = "set"
    FORMALISE = "formalise"
    APPROVE = "approve"

    @property
    def is_help(self) -> bool:
        """It contributes to the mathematics, which a contest forbids."""
        return self in (Verb.HINT, Verb.REJECT, Verb.ANSWER)


class Instruction(Record):
    """It waits in the inbox. Each problem that it concerns then journals it once, and ``at`` says when."""

    row_kind = "instruction"

    number: int = 0
    """Its place among the run's instructions, from 1."""
    given_at: float = 0.0
    verb: Verb
    problem: str | None = None
    """The id. None is every problem."""
    text: str = ""
    """The hint, the reason for a rejection, the answer, or a note on what to state in Lean."""
    about: str = ""
    """The hash of what it acts on, the key of the question, or how the deadline moves."""
    draft: str = ""
    """The person's own manuscript, with a rejection."""
    statements: tuple[Problem, ...] = ()
    """The problems to add, or the one statement that replaces."""
    follows: str | None = None
    """The id of the problem whose work the added ones inherit."""
    ends_at: float | None = None
    """The run's new deadline."""
    budget: Ceilings | None = None
    priority: int | None = None
    """Higher goes first. Every problem starts at 0."""

    @property
    def name(self) -> str:
        """Such as ``hint7``: the id of its finding, and the lineage of the attempt that it starts."""
        return f"{self.verb}{self.number}"

    @property
    def may_give_work(self) -> bool:
        """To a search that had ended."""
        return self.verb.is_help or self.budget is not None or self.ends_at is not None

    def numbered(self, number: int) -> Self:
        return self.model_copy(update={"number": number, "key": f"{number:06d}"})

    def concerns(self, problem_id: str) -> bool:
        if self.verb is Verb.ADD:
            return any(problem.id == problem_id for problem in self.statements)
        return self.problem in (None, problem_id)
