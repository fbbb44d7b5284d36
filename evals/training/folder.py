"""A training's output folder: what was asked for, its checkpoints, and the record of its steps."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout
from pydantic import ValidationError

from qedflow.core.errors import FolderBusyError, InputError
from qedflow.core.frozen import Frozen
from qedflow.core.output.files import make_folder, write_atomically, writing_to
from qedflow.evals.training.hacking import Alarm, Group, Scored


class TrainingSpec(Frozen):
    role: Literal["prover", "verifier", "fixer"]
    base: str
    data: str
    """A digest of the examples and their split."""
    lora_rank: int
    steps: int
    batch: int
    rollouts: int
    max_tokens: int
    learning_rate: float
    save_every: int
    held_out_judges: tuple[str, ...] = ()
    trl: dict[str, Any] = {}


_FIXED = {
    "role": "role",
    "base": "--base",
    "data": "data, prompts or --validation",
    "lora_rank": "--lora-rank",
}
"""A checkpoint means nothing once one of these has changed."""


class Step(Frozen):
    step: int
    loss: float | None = None
    groups: tuple[Group, ...] = ()


class TrainingRecord(Frozen):
    """The contents of ``training.json``."""

    format: int = 1
    spec: TrainingSpec
    simulated: bool = False
    steps: tuple[Step, ...] = ()
    held_out: dict[int, float] = {}
    """By step: the prover's reward on the held-out problems, or the others' loss on them."""
    alarms: tuple[Alarm, ...] = ()
    resumed_from: int | None = None
    model: str | None = None
    """The folder to serve, once training has ended."""


@dataclass(frozen=True)
class TrainingFolder:
    root: Path

    @property
    def record(self) -> Path:
        return self.root / "training.json"

    @property
    def page(self) -> Path:
        return self.root / "training.html"

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    @property
    def rollouts(self) -> Path:
        return self.root / "rollouts"

    @property
    def model(self) -> Path:
        return self.root / "model"

    @contextmanager
    def claimed(self, spec: TrainingSpec) -> Iterator[None]:
        """TRL deletes old checkpoints, so the folder must be new, or this training's own."""
        lock = FileLock(self.root / "training.lock", timeout=0)
        if Path(spec.base).is_absolute() and Path(spec.base).is_relative_to(self.root.resolve()):
            raise InputError(f"--base is inside {self.root}, where training writes. Give a new --out.")
        with writing_to(self.root):
            make_folder(self.root)
            if not self.record.exists() and not all(map(_is_left_by_a_claim, self.root.iterdir())):
                raise InputError(f"{self.root} holds other files. Give --out a new folder.")
            try:
                lock.acquire()
            except Timeout:
                raise FolderBusyError(f"Another training is using {self.root}. Wait for it to end.") from None
        try:
            if not self.record.exists():
                self.write(TrainingRecord(spec=spec))
            earlier = self.read().spec
            changed = [name for key, name in _FIXED.items() if getattr(earlier, key) != getattr(spec, key)]
            if changed and (self.last_checkpoint() or self.model.exists() or any(self.rollouts.glob("*"))):
                raise InputError(
                    f"{self.root} was trained with another {changed[0]}. Restore that, or give a new --out."
                )
            if self.model.exists() and not self.last_checkpoint():
                raise InputError(
                    f"{self.root} holds a finished model, and no checkpoint to go on from. Give a new --out."
                )
            yield
        finally:
            lock.release()

    def read(self) -> TrainingRecord:
        try:
            return TrainingRecord.model_validate_json(self.record.read_bytes())
        except ValidationError:
            raise InputError(f"{self.record} is damaged, or is not qedflow's. Use another folder.") from None

    def write(self, record: TrainingRecord) -> None:
        write_atomically(self.record, record.model_dump_json().encode() + b"\n")

    def write_rollouts(self, name: str, rollouts: Sequence[Scored]) -> None:
        lines = "".join(f"{rollout.model_dump_json()}\n" for rollout in rollouts)
        write_atomically(self.rollouts / f"{name}.jsonl", lines.encode(), durable=False)

    def drop_rollouts_from(self, step: int) -> None:
        for path in self.rollouts.glob("*.jsonl"):
            number = path.stem.removesuffix("-held-out")
            if number.isdecimal() and int(number) >= step:
                path.unlink()

    def last_checkpoint(self) -> tuple[int, Path] | None:
        """The trainer's state is written last, so a checkpoint that a kill cut short has none."""
        whole = []
        for state in self.checkpoints.glob("checkpoint-*/trainer_state.json"):
            with suppress(ValueError, KeyError):
                whole.append((int(json.loads(state.read_bytes())["global_step"]), state.parent))
        return max(whole, default=None)

    @contextmanager
    def replacing_model(self) -> Iterator[Path]:
        """A kill leaves no half-written model under the name that is served."""
        partial = self.root / "model.partial"
        shutil.rmtree(partial, ignore_errors=True)
        yield partial
        shutil.rmtree(self.model, ignore_errors=True)
        partial.rename(self.model)


def _is_left_by_a_claim(path: Path) -> bool:
    """The lock, or the first record's temporary file after a kill."""
    return path.name == "training.lock" or path.name.startswith(".training.json")
