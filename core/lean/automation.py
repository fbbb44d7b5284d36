"""Proofs that cost no model call: a list of tactics, all tried in one file."""

from collections.abc import Iterator
from typing import NamedTuple

from qedflow.core.lean.commands import Command, commands_of, has_library, joined
from qedflow.core.lean.results import LeanFeedback

AUTOMATION = "Lean's automation"
_CORE = ("rfl", "decide", "intros; omega", "simp", "intros; simp_all", "grind")
_LIBRARY = ("norm_num", "ring", "linarith", "positivity", "nlinarith", "tauto", "aesop")
_BOUND = "set_option maxHeartbeats 50000 in\n"
"""miniF2F's files switch the limit off."""


class Trial(NamedTuple):
    source: str
    """The statement's definitions, then a copy of its theorem for each tactic."""
    lines: dict[str, range]
    """Each tactic's place in that."""

    def closing(self, feedback: LeanFeedback) -> list[str]:
        """The tactics that Lean had no fault to find with. One that the imports lack is only an error."""
        failed = {message.line for message in feedback.errors}
        before = range(min(it.start for it in self.lines.values()))
        if feedback.fault or not failed.isdisjoint(before):
            return []
        return [tactic for tactic, lines in self.lines.items() if failed.isdisjoint(lines)]


def trial_of(statement: str) -> Trial | None:
    """None if there is an answer to find or another theorem to prove, or the proof has been begun."""
    commands = commands_of(statement)
    goals = [it for it in commands if it.is_open]
    goal = goals[0] if len(goals) == 1 else None
    if goal is None or goal.with_body("") is None or any(it.asks_for_answer for it in commands):
        return None
    before = commands[: commands.index(goal)]
    source, lines = "".join(it.text for it in before), {}
    for number, tactic in enumerate(_tactics(before, goal)):
        copy = f"{_BOUND}{goal.renamed(f'attempt_{number}').with_body(f'by {tactic}')}"
        # Lean reports a tactic that it cannot parse as late as the next command.
        copy += "section\nend\n"
        first = source.count("\n") + 1
        lines[tactic] = range(first, first + copy.count("\n"))
        source += copy
    return Trial(source, lines)


def _tactics(before: list[Command], goal: Command) -> Iterator[str]:
    yield from _CORE
    if used := ", ".join(it.name for it in before if it.kind in ("def", "abbrev") and goal.mentions(it)):
        yield from (f"intros; simp_all [{used}]", f"grind [{used}]")
    if has_library(it.name for it in before if it.kind == "import"):
        yield from (f"intros; {tactic}" for tactic in _LIBRARY)


def with_tactic(statement: str, tactic: str) -> str:
    proved = (it.with_body(f"by\n  {tactic}") if it.is_open else None for it in commands_of(statement))
    return joined(new or old.text for new, old in zip(proved, commands_of(statement), strict=True))
