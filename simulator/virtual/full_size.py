"""Calls of a real model's size, counted and not written: a short text stands for many tokens."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from qedflow.core.chat import Message, Request, ToolCall
from qedflow.simulator.calls import TOKENS_PER_MESSAGE, SimulatedCall, count_tokens, seeded_rng
from qedflow.simulator.manuscripts import LABEL
from qedflow.simulator.model import think
from qedflow.simulator.options import Options
from qedflow.simulator.virtual.kv_pool import Piece

ATTEMPT_TOKENS = (19_000, 92_000)
"""The range of Kimi K3's nine single answers in First Proof Batch 3. The other lengths are guesses."""
_LENGTHS = {
    ATTEMPT_TOKENS: ("solve", "lemma", "formalise"),
    (10_000, 40_000): ("plan", "partial", "polish", "reprove"),
    (5_000, 30_000): ("review", "lemma_review", "referee", "grade"),
    (3_000, 15_000): ("adjudicate", "repair_check", "sanity", "computation", "compare", "plant", "vacuity"),
    (1_000, 6_000): ("scope", "citations", "source", "recall", "match", "exposition", "fidelity", "faithful"),
    (300, 2_000): ("claim", "clauses", "back_translate", "lean_answer"),
}
OUTPUT_TOKENS = {role: span for span, roles in _LENGTHS.items() for role in roles}
MANUSCRIPT_TOKENS = 8_000
TOOL_RESULT_TOKENS = 1_000
TOOL_USE = 0.3
MOST_TOOL_TURNS = 3

_TURN = re.compile(r"[.#]turn([0-9]+)$")
_REASONING = re.compile(r"Simulated reasoning, which stands for ([0-9]+) tokens\.")
_SHARED_PREFIX_END = re.compile(r"</(?:problem|manuscript)>")


@dataclass(frozen=True)
class Replies:
    """How replies go wrong, and how long they are. All are guesses."""

    length_factor: float = 1.0
    cut_off_rate: float = 0.02
    """The share of attempts that think on until ``max_tokens``."""
    loop_rate: float = 0.01
    """The share that start to repeat themselves, somewhere on the way."""


def reply_to(options: Options, model: str, request: Request, length_factor: float) -> Message:
    """The next turn, before ``max_tokens`` cuts it. The turns of one answer share its length."""
    later = _TURN.search(request.task)
    task, turn = (request.task[: later.start()], int(later[1])) if later else (request.task, 1)
    rng = seeded_rng(options.seed, "size", request.problem, task)
    tokens = int(length_factor * rng.randint(*OUTPUT_TOKENS.get(request.role, ATTEMPT_TOKENS)))
    computes = rng.random() < TOOL_USE and any(tool.name == "python" for tool in request.tools)
    turns = 1 + (rng.randint(1, MOST_TOOL_TURNS) if computes else 0)
    if turn < turns and (turn == 1 or request.messages[-1].role == "tool"):
        arguments = f'{{"code": "print({rng.randrange(10**9)} + {turn})"}}'
        call = ToolCall(id=f"call{turn}", name="python", arguments=arguments)
        reply = Message(role="assistant", tool_calls=(call,))
    else:
        replies = [n for n, message in enumerate(request.messages) if message.role == "assistant"]
        opening = request.messages[: replies[1 - turn]] if 1 < turn <= len(replies) + 1 else request.messages
        asked = SimulatedCall(
            problem=request.problem, task=task, role=request.role, model=model, messages=opening
        )
        reply = Message(role="assistant", content=think(options, asked).content)
    thinking = max(tokens // turns - size_of(reply), 1)
    return reply.model_copy(update={"reasoning": f"Simulated reasoning, which stands for {thinking} tokens."})


def reasoning_tokens(message: Message) -> int:
    stated = _REASONING.match(message.reasoning)
    return int(stated[1]) if stated else count_tokens(message.reasoning)


def size_of(message: Message) -> int:
    return sum(tokens for _, tokens in _parts(message))


def pieces_of(preamble: str, messages: Sequence[Message]) -> list[Piece]:
    """``preamble`` is what precedes the messages: tools and effort."""
    chain = hashlib.sha256(preamble.encode(errors="replace"))
    pieces = [Piece(chain.digest(), count_tokens(preamble))]
    for message in messages:
        for text, tokens in _parts(message):
            chain.update(f"\0{message.role}\0{text}".encode(errors="replace"))
            pieces.append(Piece(chain.digest(), tokens))
    return pieces


def _parts(message: Message) -> Iterator[tuple[str, int]]:
    """Two prompts can branch between parts, and nowhere else."""
    if message.role == "tool":
        yield f"{message.tool_call_id} {message.content}", TOOL_RESULT_TOKENS
    elif message.role == "assistant":
        text = message.content + "".join(call.arguments for call in message.tool_calls)
        yield message.reasoning + text, reasoning_tokens(message) + _tokens(text)
    else:
        for text in _SHARED_PREFIX_END.split(message.content):
            yield text, _tokens(text) + TOKENS_PER_MESSAGE


def _tokens(text: str) -> int:
    manuscripts = min(text.count(LABEL), text.count(r"\end{document}"))
    return count_tokens(text) + MANUSCRIPT_TOKENS * manuscripts
