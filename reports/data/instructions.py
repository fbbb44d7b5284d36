"""What a person told a run, with when each instruction was given and when it took effect."""

from qedflow.core.frozen import Frozen
from qedflow.core.steering.instructions import Instruction, Verb
from qedflow.core.wording import listed
from qedflow.reports.data.summary import AnyProblem, AnyRun
from qedflow.reports.data.tokens import timestamp
from qedflow.reports.data.view import RunView


class InstructionRow(Frozen):
    number: int
    verb: Verb
    problem: str | None
    """None is the whole run."""
    says: str
    given_at: str
    took_effect_at: str | None


def instruction_row(view: RunView, told: Instruction) -> InstructionRow:
    at = took_effect_at(view, told)
    return InstructionRow(
        number=told.number,
        verb=told.verb,
        problem=told.problem,
        says=in_words(told),
        given_at=timestamp(told.given_at),
        took_effect_at=None if at is None else timestamp(at),
    )


def took_effect_at(view: AnyRun, told: Instruction) -> float | None:
    """When the supervisor carried it out, or else when its problem first journaled it."""
    if told.number in view.manifest.applied or told.problem is None or told.verb is Verb.REPLACE:
        return view.manifest.applied.get(told.number)
    journals: list[AnyProblem] = [*view.set_aside, *view.problems.values()]
    taken = (it.taken.get(told.number) for it in journals if it.id == told.problem)
    return min((at for at in taken if at is not None), default=None)


def in_words(told: Instruction) -> str:
    match told.verb:
        case Verb.ADD:
            ids = [problem.id for problem in told.statements]
            names = listed(ids if len(ids) <= 5 else [*ids[:4], f"{len(ids) - 4:,} more"])
            return names + (f", following {told.follows}" if told.follows else "")
        case Verb.REPLACE:
            return told.statements[0].latex
        case Verb.SET:
            values = told.budget.model_dump(exclude_none=True) if told.budget else {}
            parts = [f"budget {amount:,} {measure}" for measure, amount in values.items()]
            parts += [f"priority {told.priority}"] * (told.priority is not None)
            return ", ".join([f"deadline {timestamp(told.ends_at)}"] if told.ends_at else parts)
        case Verb.FORMALISE:
            return told.text or "the accepted proof"
        case Verb.APPROVE:
            return f"the Lean statement {told.about.rpartition('/')[2][:12]}"
        case Verb.ANSWER:
            return f"{told.about}: {told.text}"
    return told.text + (" (With a draft.)" if told.draft else "")
