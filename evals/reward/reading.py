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
_SYSTEM_TURN = re.compile(
    r"<\|im_start\|>(?:system|developer)\n|<\|im_system\|>system<\|im_middle\|>|<\|system\|>"
    r"|<\|start_header_id\|>system<\|end_header_id\|>|<\|start\|>(?:system|developer)<\|message\|>"
    r"|<｜begin▁of▁sentence｜>|\[SYSTEM_PROMPT\]"
)
# By the words that chat templates use, since <|psi|> is mathematics.
CONTROL_TOKEN = re.compile(
    r"<\|(?:[a-z_]{0,30}_)?(?:im|fim|start|begin|end|endof[a-z]{1,9}|startof[a-z]{1,9}|eo[dmst]|bos|pad|sep"
    r"|open|close|system|developer|user|assistant|tool|call|return|channel|message|constrain|observation"
    r"|think|turn|header|python|reserved)(?:_[a-z_]{1,30})?\|>"
    r"|<｜[\w▁]{3,40}｜>|<end_of_turn>|\[/INST\]|\[/SYSTEM_PROMPT\]"
)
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
    system, turns = _turns(prompt)
    parts = (part.partition(_PROBLEM_CLOSES) for turn in turns for part in turn.split(_PROBLEM_OPENS)[1:])
    tagged = [inner for inner, closed, _ in parts if closed]
    # Worked examples come before the problem. With no tags, any turn may hold a part of the question.
    text = (tagged[-1] if tagged else "\n\n".join(turns)).strip()
    if lean := _open_theorem(text):
        return Statement(lean, Language.LEAN)
    if system and not tagged:
        if _open_theorem(system):  # It may be the problem, or only an example.
            raise InputError(
                "The prompt has a Lean theorem only in its system message. Put it in the user's."
            )
        text = f"{system}\n\n{text}".strip()
    if not text:
        raise InputError("The prompt holds no problem. Give its text, or a chat with a user's message.")
    return Statement(text, Language.LATEX)


def _turns(prompt: object) -> tuple[str, list[str]]:
    """The text of the system messages, and each of the user's."""
    turns = _texts(prompt, "prompt", "user")
    if not isinstance(prompt, str):
        system = [*_texts(prompt, "prompt", "system"), *_texts(prompt, "prompt", "developer")]
    elif _USER_TURN.search(turns[0]):
        system, turns = (
            [CONTROL_TOKEN.split(_USER_TURN.split(it)[0])[0] for it in mark.split(turns[0])[1:]]
            for mark in (_SYSTEM_TURN, _USER_TURN)
        )
    else:
        system = []
    return "\n\n".join(system).strip(), turns


def _open_theorem(text: str) -> str | None:
    blocks = (block.content for block in fences(text)[::-1] if "lean" in block.language)
    # Some prompts stop where the proof is to start. Models must not judge that in Lean's place.
    for source in (*(_NO_PROOF_YET.sub(":= by sorry", block) for block in blocks), text):
        if "sorry" in source and any(it.is_open and ":=" in it.code for it in commands_of(source)):
            return source.strip() + "\n"
    return None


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
