"""The reward for verl's ``custom_reward_function``. It does not import verl."""

import asyncio
import os
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from functools import cache
from pathlib import Path
from typing import Any

from qedflow.core.errors import CallFailedError, InputError
from qedflow.evals.reward.background import DEFAULT_FOLDER, BackgroundScorer, settings_from
from qedflow.evals.reward.rollouts import REFERENCE_KEYS, Reward, Rollout, as_reference

_PROMPT_KEYS = ("problem", "question", "prompt", "raw_prompt")
_opening = threading.Lock()


def compute_score(
    data_source: object,
    solution_str: str,
    ground_truth: object = None,
    extra_info: Mapping[str, Any] | None = None,
    **options: Any,
) -> float:
    """verl passes no prompt, so ``extra_info`` has the problem. The options are ``config`` and ``folder``.

    verl cannot skip a sample, so a judge that fails raises ``CallFailedError``.
    """
    return _number(_submit(solution_str, ground_truth, extra_info or {}, options).result())


async def compute_score_async(
    data_source: object,
    solution_str: str,
    ground_truth: object = None,
    extra_info: Mapping[str, Any] | None = None,
    **options: Any,
) -> float:
    """The same. verl gives a plain function one of a few threads, which limits the rollouts at once."""
    return _number(await asyncio.wrap_future(_submit(solution_str, ground_truth, extra_info or {}, options)))


def _submit(
    response: str, truth: object, info: Mapping[str, Any], options: Mapping[str, Any]
) -> Future[Reward]:
    prompt = next((info[key] for key in _PROMPT_KEYS if info.get(key) is not None), None)
    if prompt is None:
        raise InputError(
            'verl does not pass the prompt. Put the problem in each row\'s extra_info["problem"].'
        )
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt  # A chat from Parquet is an array.
    reference = as_reference(truth, *map(info.get, REFERENCE_KEYS))
    with _opening:
        scorer = _scorer(options.get("config"), options.get("folder") or DEFAULT_FOLDER, os.getpid())
    return scorer.submit(Rollout(prompt, response, reference))


@cache
def _scorer(config: str | None, folder: str | Path, process: int) -> BackgroundScorer:
    """One for each process, since a thread does not survive a fork."""
    return BackgroundScorer(settings_from(config), Path(folder))


def _number(reward: Reward) -> float:
    if reward.reward is None:
        raise CallFailedError(f"There is no reward, and verl cannot skip a sample. {reward.fault}")
    return reward.reward
