"""The problem in a trainer's prompt, and the answer in its response."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from qedflow.core.errors import InputError
from qedflow.core.lean.commands import commands_of
from qedflow.core.problems.problem import Language
from qedflow.evals.reward.rollouts import Rollout
from qedflow.tasks.replies import answer_part
from qedflow.tools.latex.source import fences

_PROBLEM_OPENS, _PROBLEM_CLOSES = "<problem>\n", "\n</problem>"
_NO_PROOF_YET = re.compile(r":=\s{0,9}(?:by\s*)?\Z")
_USER_TURN = re.compile(
    r"<\|im_start\|>user\n|<\|im_user\|>user<\|im_middle\|>|<\|start_header_id\|>user<\|end_header_id\|>"
    r"|<｜User｜>|<start_of_turn>user\n|<\|user\|>|<\|start\|>user<\|message\|>|\[INST\]"
)
CONTROL_TOKEN = re.compile(r"<\|[a-z_]{3,40}\|>|<｜[\w▁]{3,40}｜>|<end_of_turn>|\[/INST\]")
_ENDING = re.compile(rf"(?:{CONTROL_TOKEN.pattern}|</s>|<eos>|<pad>|\[EOS\])\Z")
_OTHER_SPELLINGS = {
    "◁think▷": "<think>",
    "◁/think▷": "</think>",
    "<|channel|>analysis<|message|>": "<think>",
    "<|channel|>final<|message|>": "</think>",
}
_REASONING_MARK = re.compile(r"<(/?)think(?:ing)?>|\[(/?)THINK\]")


class Statement(NamedTuple):
    text: str
    language: Language


def statement_in(prompt: object) -> Statement:
    """Raises ``InputError`` if the prompt has none."""
    turns = _texts(prompt, "prompt", "user")
    if isinstance(prompt, str) and (templated := _USER_TURN.split(turns[0])[1:]):
        turns = [CONTROL_TOKEN.split(turn, maxsplit=1)[0] for turn in templated]
    parts = (part.partition(_PROBLEM_CLOSES) for turn in turns for part in turn.split(_PROBLEM_OPENS)[1:])
    tagged = [inner for inner, closed, _ in parts if closed]
    # Worked examples come before the problem. With no tags, any turn may hold a part of the question.
    text = (tagged[-1] if tagged else "\n\n".join(turns)).strip()
    if not text:
        raise InputError("The prompt holds no problem. Give its text, or a chat with a user's message.")
    blocks = (block.content for block in fences(text)[::-1] if "lean" in block.language)
    # Some prompts stop where the proof is to start. Models must not judge that in Lean's place.
    for source in (*(_NO_PROOF_YET.sub(":= by sorry", block) for block in blocks), text):
        if "sorry" in source and any(it.is_open and ":=" in it.code for it in commands_of(source)):
            return Statement(source.strip() + "\n", Language.LEAN)
    return Statement(text, Language.LATEX)


def answer_in(rollout: Rollout) -> str | None:
    """What follows the reasoning, or None if the reasoning never ends."""
    text = "".join(_texts(rollout.response, "response", "assistant")[-1:])
    # Some chat templates open the reasoning themselves.
    opened = isinstance(rollout.prompt, str) and rollout.prompt.rstrip().endswith(("<think>", "◁think▷"))
    text = "<think>" * opened + text
    for other, usual in _OTHER_SPELLINGS.items():
        text = text.replace(other, usual)
    if (marks := _REASONING_MARK.findall(text)) and not any(marks[-1]):
        return None
    text = answer_part(text)
    end = len(text.rstrip())
    while ending := _ENDING.search(text, max(0, end - 50), end):  # slime leaves the last token in.
        end = ending.start()
        while end and text[end - 1].isspace():
            end -= 1
    return text[:end].strip()


def _texts(given: object, name: str, role: str) -> list[str]:
    """A text itself, or those of a chat's messages that have the role."""
    if isinstance(given, str):
        texts = [given]
    elif isinstance(given, Sequence) and all(isinstance(it, Mapping) and "role" in it for it in given):
        texts = [_content(it.get("content"), name) for it in given if it["role"] == role]
    else:
        raise InputError(f"The {name} must be a text, or a list of messages with a role and a content.")
    return [text.encode(errors="replace").decode().replace("\r\n", "\n") for text in texts]


def _content(content: object, name: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, Sequence) and all(isinstance(part, Mapping) for part in content):
        kept = [part for part in content if part.get("type") not in ("thinking", "reasoning")]
        if all(isinstance(part.get("text"), str) for part in kept):
            return "".join(part["text"] for part in kept)
    raise InputError(f"A message of the {name} has a content that is not text. Judges are shown only text.")
