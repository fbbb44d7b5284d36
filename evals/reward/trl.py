"""The reward for TRL's ``GRPOTrainer``. It does not import TRL."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from qedflow.core.config.settings import Settings
from qedflow.core.errors import ConfigError
from qedflow.evals.reward.background import DEFAULT_FOLDER, BackgroundScorer, settings_from
from qedflow.evals.reward.rollouts import REFERENCE_KEYS, Chat, Reward, Rollout, as_reference


class ProofReward:
    """For ``reward_funcs``. A batch is scored side by side, and a rollout whose judge failed gets None.

    A completion whose last token is not among ``end_token_ids`` was cut off. Without them, only the text
    can show that. ``on_scored`` is given each batch's rollouts and rewards.
    """

    def __init__(
        self,
        settings: Settings | str | Path | None = None,
        folder: str | Path = DEFAULT_FOLDER,
        *,
        judges: Sequence[str] | None = None,
        end_token_ids: Collection[int] = (),
        on_scored: Callable[[Sequence[Rollout], Sequence[Reward]], None] = lambda *_: None,
    ) -> None:
        self.__name__ = "qedflow"  # TRL logs the reward under it.
        settings = settings if isinstance(settings, Settings) else settings_from(settings)
        self._scorer = BackgroundScorer(settings, Path(folder), judges)
        self._ends, self._on_scored = end_token_ids, on_scored
        if fault := self._scorer.judges_fault():  # Or training would wait, and then learn nothing.
            self.close()
            raise ConfigError(fault)

    def __call__(
        self,
        prompts: Sequence[str | Chat],
        completions: Sequence[str | Chat],
        completion_ids: Sequence[Sequence[int]] | None = None,
        **columns: Any,
    ) -> list[float | None]:
        def is_cut_off(row: int) -> bool:
            return bool(self._ends and completion_ids and not set(completion_ids[row][-1:]) & {*self._ends})

        references = [columns[key] for key in REFERENCE_KEYS if key in columns]
        rollouts = [
            Rollout(prompt, completion, as_reference(*(it[row] for it in references)), is_cut_off(row))
            for row, (prompt, completion) in enumerate(zip(prompts, completions, strict=True))
        ]
        rewards = self.score(rollouts)
        self._on_scored(rollouts, rewards)
        return [it.reward for it in rewards]

    def score(self, rollouts: Sequence[Rollout]) -> list[Reward]:
        return [future.result() for future in [*map(self._scorer.submit, rollouts)]]

    def close(self) -> None:
        self._scorer.close()
