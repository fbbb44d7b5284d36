"""Runs' conversations as token samples: some problems' to calibrate on, and others' to measure on."""

import json
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from itertools import takewhile, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import TemplateError

from qedflow.core.chat import Message, Outcome
from qedflow.core.errors import InputError
from qedflow.core.frozen import Frozen, sha256
from qedflow.core.journal.database import Journal
from qedflow.core.journal.records import Attempt, AttemptStart, Opening
from qedflow.core.output.folder import OutputFolder
from qedflow.core.wording import plural

HELD_OUT_SHARE = 0.2
Conversation = tuple[Message, ...]


class Transcripts(Frozen):
    calibration: tuple[Conversation, ...]
    held_out: tuple[Conversation, ...]
    calibration_problems: int
    held_out_problems: int
    simulated: bool


class Sample(NamedTuple):
    tokens: list[int]
    reply_start: int


class _Call(NamedTuple):
    journal: Path
    messages: tuple[str, ...]
    simulated: bool


def read_transcripts(runs: Iterable[OutputFolder], samples: int, held_out: int) -> Transcripts:
    """A problem is known by its statement, so it stays on one side even if several runs had it."""
    problems: dict[str, dict[tuple[str, ...], _Call]] = {}
    for run in runs:
        paths = [run.journal(listed.stem) for listed in run.read_manifest().problems]
        for path in filter(Path.exists, paths):
            statement, calls = _whole_calls(path)
            for call in calls:
                problems.setdefault(sha256(" ".join(statement.split())), {})[call.messages] = call
    if len(problems) < 2:
        raise InputError(
            f"These runs have whole replies for {plural(len(problems), 'problem')}. It takes two: one to "
            "calibrate on, and another to measure on. Give more runs."
        )
    groups = [_shuffled(problems[name]) for name in sorted(problems)]
    apart = max(1, round(HELD_OUT_SHARE * len(groups)))
    fitting, measuring = _in_turn(groups[apart:], samples), _in_turn(groups[:apart], held_out)
    return Transcripts(
        calibration=tuple(map(_conversation, fitting)),
        held_out=tuple(map(_conversation, measuring)),
        calibration_problems=min(len(groups) - apart, samples),
        held_out_problems=min(apart, held_out),
        simulated=any(call.simulated for call in (*fitting, *measuring)),
    )


def _whole_calls(path: Path) -> tuple[str, list[_Call]]:
    with closing(Journal.open(path)) as journal:
        rows = [row for _, row in journal.since(0)]
    statement = next((row.problem.latex for row in rows if isinstance(row, Opening)), "")
    prompts = {(row.task, row.number): row.prompt for row in rows if isinstance(row, AttemptStart)}
    return statement, [
        _Call(path, (*prompt, row.reply), row.simulated)
        for row in rows
        if isinstance(row, Attempt) and row.outcome is Outcome.OK and row.reply
        if (prompt := prompts.get((row.task, row.number)))
    ]


def _shuffled(calls: Mapping[tuple[str, ...], _Call]) -> list[_Call]:
    """By the replies' hashes, which mixes the roles in the same way every time."""
    return sorted(calls.values(), key=lambda call: call.messages[::-1])


def _in_turn(groups: Sequence[Sequence[_Call]], most: int) -> list[_Call]:
    """One from each problem, then a second, so that a long-running problem does not fill the set."""
    return [call for turn in zip_longest(*groups) for call in turn if call][:most]


def _conversation(call: _Call) -> Conversation:
    with closing(Journal.open(call.journal)) as journal:
        return tuple(map(journal.message, call.messages))


def tokenize(conversations: Sequence[Conversation], tokenizer: Any, length: int) -> list[Sample]:
    """Through the model's chat template. A conversation that the template refuses is left out."""
    if not tokenizer.chat_template:
        raise InputError("The model has no chat template. Give its instruction-tuned version.")
    samples, fault = [], "it renders no reply"
    for number, conversation in enumerate(conversations):
        try:
            texts = _render(conversation, tokenizer)
        except (TemplateError, TypeError, ValueError) as error:
            fault = str(error)
            continue
        prompt, whole = (tokenizer.encode(text, add_special_tokens=False) for text in texts)
        start = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(prompt, whole, strict=False)))
        if 0 < start < len(whole):
            samples.append(_shortened(whole[:start], whole[start:], length, random.Random(number)))
    if not samples:
        raise InputError(
            f"The model's chat template takes none of the transcripts ({fault}). Give other runs."
        )
    return samples


def _render(conversation: Conversation, tokenizer: Any) -> tuple[str, str]:
    """The prompt's text, and the whole conversation's."""

    def render(read_arguments: Callable[[str], object]) -> tuple[str, str]:
        *prompt, reply = (_as_chat(message, read_arguments) for message in conversation)
        whole = tokenizer.apply_chat_template([*prompt, reply], tokenize=False)
        if (reasoning := conversation[-1].reasoning.strip()) not in whole:
            # Some templates drop reasoning, though it is most of what the model will write.
            reply = reply | {"content": f"{reasoning}\n\n{reply['content']}"}
            whole = tokenizer.apply_chat_template([*prompt, reply], tokenize=False)
        return tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True), whole

    # Most templates want a tool call's arguments parsed, and some want their text.
    with suppress(TemplateError, TypeError, ValueError):
        return render(json.loads)
    return render(str)


def _as_chat(message: Message, read_arguments: Callable[[str], object]) -> dict[str, Any]:
    calls = [
        {
            "id": c.id,
            "type": "function",
            "function": {"name": c.name, "arguments": read_arguments(c.arguments)},
        }
        for c in message.tool_calls
    ]
    more = {"reasoning_content": message.reasoning, "tool_calls": calls, "tool_call_id": message.tool_call_id}
    return {"role": message.role, "content": message.content} | {k: v for k, v in more.items() if v}


def _shortened(prompt: list[int], reply: list[int], length: int, chance: random.Random) -> Sample:
    """The prompt's two ends and a stretch of the reply. The first tokens alone would be all instructions."""
    room = max(length // 4, length - len(reply))
    if len(prompt) > room:
        prompt = prompt[: room // 2] + prompt[len(prompt) - (room - room // 2) :]
    left = length - len(prompt)
    offset = chance.randint(0, max(0, len(reply) - left))
    return Sample(prompt + reply[offset : offset + left], len(prompt))
