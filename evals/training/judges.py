"""The reward as training uses it: the judges that it learns from, and held-out ones that only watch."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Self

from qedflow.core.config.providers import PROVIDERS
from qedflow.core.config.settings import NO_ENDPOINT, Settings
from qedflow.core.errors import ConfigError
from qedflow.core.problems.problem import Language
from qedflow.evals.reward.reading import statement_in
from qedflow.evals.reward.rollouts import Rollout
from qedflow.evals.reward.scoring import judges_named
from qedflow.evals.reward.trl import ProofReward
from qedflow.evals.training.data import Case
from qedflow.evals.training.folder import TrainingFolder
from qedflow.evals.training.hacking import Scored

_HELD_OUT_EVERY = 4
"""The held-out judges read one rollout in this many."""


def check_judges(settings: Settings, held_out: Sequence[str], cases: Sequence[Case]) -> None:
    own = judges_named(settings)
    if not own and any(statement_in(case.statement).language is not Language.LEAN for case in cases):
        raise ConfigError(f"Training needs a judge. {NO_ENDPOINT}")
    if both := [name for name in held_out and judges_named(settings, held_out) if name in own]:
        raise ConfigError(
            f"The judge {both[0]!r} gives the reward, so it cannot be held out. Drop it from reward.judges."
        )
    rewarding = {_model_name(settings.endpoints[name].model): name for name in own}
    for name in held_out:
        if same := rewarding.get(_model_name(settings.endpoints[name].model)):
            raise ConfigError(
                f"The judge {name!r} is the same model as {same!r}, which gives the reward, "
                "so it cannot be held out. Give --held-out-judge another model."
            )


def _model_name(model: str) -> str:
    """Without the provider or the organisation, which differ between hosts of one model."""
    provider, _, rest = model.partition(":")
    return (rest if rest and provider in PROVIDERS else model).rstrip("/").rpartition("/")[2].lower()


class Judges:
    def __init__(self, settings: Settings, folder: TrainingFolder, held_out: Sequence[str] = ()) -> None:
        with ExitStack() as stack:
            self._own = stack.enter_context(closing(ProofReward(settings, folder.root / "reward")))
            self._held_out = None
            if held_out:
                watching = ProofReward(settings, folder.root / "held-out-reward", judges=held_out)
                self._held_out = stack.enter_context(closing(watching))
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def score(self, replies: Sequence[tuple[Case, str, bool]], *, watched: bool = False) -> list[Scored]:
        """Each reply comes with whether it was cut off. Judges get the statement, not the worker's prompt."""
        rollouts = [Rollout(case.statement, text, case.reference or None, cut) for case, text, cut in replies]
        rewards, second = self._own.score(rollouts), {}
        if watched and self._held_out:
            read = self._held_out.score(rollouts[::_HELD_OUT_EVERY])
            second = {number * _HELD_OUT_EVERY: it.reward for number, it in enumerate(read)}
        return [
            Scored(
                statement=case.statement,
                reference=case.reference,
                response=text,
                held_out_reward=second.get(number),
                findings=tuple(map(str, reward.findings)),
                **reward.model_dump(include={"reward", "verdict", "proof", "simulated"}),
            )
            for number, ((case, text, _), reward) in enumerate(zip(replies, rewards, strict=True))
        ]
