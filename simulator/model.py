"""What the simulated model says: a pure function of the options and the call. No clock, no I/O."""

import itertools
import json
import random
import re
import shlex
from collections.abc import Callable

from qedflow.core.agent import MANUSCRIPT, STATUS
from qedflow.core.chat import ToolCall
from qedflow.core.frozen import Frozen
from qedflow.simulator import lean, readers, writers
from qedflow.simulator.calls import SimulatedCall, filler, seeded_rng
from qedflow.simulator.manuscripts import Labelled, Truth
from qedflow.simulator.options import Options

ROLES: dict[str, Callable[[Options, SimulatedCall, random.Random], Labelled]] = {
    "solve": writers.solve,
    "polish": writers.polish,
    "partial": writers.partial,
    "plan": writers.plan,
    "lemma": writers.lemma,
    "lemma_review": readers.referee,
    "compare": readers.compare,
    "review": readers.referee,
    "referee": readers.referee,
    "adjudicate": readers.adjudicate,
    "clauses": readers.clauses,
    "scope": readers.scope,
    "claim": readers.claim,
    "sanity": readers.sanity,
    "computation": readers.sanity,
    "citations": readers.citations,
    "source": readers.source,
    "recall": readers.recall,
    "match": readers.match,
    "reprove": readers.reprove,
    "repair_check": readers.repair_check,
    "plant": writers.plant,
    "exposition": readers.exposition,
    "fidelity": readers.fidelity,
    "grade": readers.grade,
    "formalise": readers.formalise,
}
_SHELLS: dict[str, Callable[[str], dict[str, object]]] = {
    "exec_command": lambda line: {"cmd": line},
    "shell_command": lambda line: {"command": line},
    "shell": lambda line: {"command": ["bash", "-c", line]},
}
"""The Codex CLI's names for its shell, with their arguments."""


class Thought(Frozen):
    reasoning: str
    content: str
    truth: Truth
    """Of the manuscript that the reply writes or judges."""
    calls: tuple[ToolCall, ...] = ()


def think(options: Options, call: SimulatedCall) -> Thought:
    conversation = [(message.role, message.content) for message in call.messages]
    rng = seeded_rng(options.seed, call.problem, call.task, call.role, conversation)
    if in_lean := lean.is_lean(call):
        content, truth = lean.reply(options, call), Truth.SOUND  # Only Lean can say.
    else:
        content, truth = ROLES.get(call.role, writers.solve)(options, call, rng)
    calls: tuple[ToolCall, ...] = ()
    if call.role == "doctor":
        content = " ".join(re.findall(r"Code word: (\w+)", call.question)) or "ready"
        if call.tools and call.messages[-1].role != "tool":
            content, calls = "", (ToolCall(id="call_doctor", name=call.tools[0], arguments="{}"),)
    elif shell := next((name for name in call.tools if name in _SHELLS), None):
        calls = _next_command(call, shell, content)
        content = "" if calls else f"The simulated paper is in {MANUSCRIPT}."
    elif in_lean and (calls := lean.tool_calls(call, content)):
        content = ""
    return Thought(reasoning=filler(rng, options.reasoning_size), content=content, truth=truth, calls=calls)


def _next_command(call: SimulatedCall, name: str, reply: str) -> tuple[ToolCall, ...]:
    """In a coding agent it reads the problem, then saves the manuscript of ``reply``, then stops."""
    manuscript = reply.partition("<manuscript>")[2].partition("</manuscript>")[0].strip()
    status = reply.partition("<status>")[2].partition("</status>")[0]
    lines = (
        "cat problem.tex",
        f"printf '%s\\n' {shlex.quote(manuscript)} > {MANUSCRIPT} && echo {status} > {STATUS}",
    )
    if lean.is_lean(call):
        lines = ("cat problem.lean", f"printf %s {shlex.quote(lean.source_in(reply))} > manuscript.lean")
    since_the_task = itertools.takewhile(lambda message: message.role != "user", reversed(call.messages))
    done = sum(message.role == "tool" for message in since_the_task)
    return tuple(
        ToolCall(
            id=f"functions.{name}:{len(call.messages)}", name=name, arguments=json.dumps(_SHELLS[name](line))
        )
        for line in lines[done : done + 1]
    )
