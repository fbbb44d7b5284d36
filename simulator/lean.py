"""The simulated model on a Lean problem. It knows one proof, by induction, and real Lean judges that."""

import json
import re

from qedflow.core.chat import ToolCall
from qedflow.core.lean.commands import Command, commands_of, joined
from qedflow.simulator.calls import SimulatedCall
from qedflow.simulator.options import Options
from qedflow.simulator.writers import script_of

_FAILING = "by\n  skip"


def is_lean(call: SimulatedCall) -> bool:
    return call.role == "lean_answer" or any("You work in Lean 4" in it.content for it in call.messages[:3])


def reply(options: Options, call: SimulatedCall) -> str:
    """Before the round in which the problem is solved, its proofs leave the goal open."""
    script = script_of(options, call.subject)
    if call.role == "lean_answer":
        verdict = "restates" if "restated" in _shown(call, "solution") else "explicit"
        return f"<assessment>This is simulated.</assessment>\n<verdict>{verdict}</verdict>"
    commands = commands_of(_shown(call, "lemma" if call.role == "lemma" else "problem"))
    solves = script.solved_in is not None and (not call.in_rounds or call.round >= script.solved_in)

    def completed(command: Command) -> str:
        if command.is_answer:
            return command.with_body(script.lean_answer) or command.text
        if not command.is_open:
            return command.text
        if call.role == "plan":
            lemma = command.renamed("simulated_step").with_body("sorry")
            return f"{lemma}{command.with_body('by apply simulated_step <;> assumption')}"
        return command.with_body(_induction(commands, command) if solves else _FAILING) or command.text

    source = joined(map(completed, commands))
    return f"```lean\n{source}```\n<status>proved</status>\n<approach>A simulated induction.</approach>"


def tool_calls(call: SimulatedCall, content: str) -> tuple[ToolCall, ...]:
    """A worker compiles its file once before it replies."""
    if "lean" not in call.tools or call.role != "solve" or any(it.role == "tool" for it in call.messages):
        return ()
    return (ToolCall(id="call_lean", name="lean", arguments=json.dumps({"code": source_in(content)})),)


def source_in(content: str) -> str:
    return content.partition("```lean\n")[2].partition("```")[0]


def _shown(call: SimulatedCall, tag: str) -> str:
    texts = (it.content.partition(f"<{tag}>\n")[2] for it in call.messages if it.role == "user")
    return next(filter(None, texts), "").partition(f"</{tag}>")[0]


def _induction(commands: list[Command], goal: Command) -> str:
    variable = re.search(r"\(\s*(\w+)", goal.code)
    names = ", ".join(it.name for it in commands if it.kind in ("def", "abbrev"))
    return f"by\n  induction {variable[1]} <;> grind [{names}]" if variable else "by\n  decide"
