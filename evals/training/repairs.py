"""New examples for the fixer: repairs that the base model samples, kept only if they earn ``no_errors``."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from accelerate import PartialState
from accelerate.utils import gather_object

from qedflow.core.frozen import sha256
from qedflow.core.output.files import write_atomically
from qedflow.evals.training.data import Case
from qedflow.evals.training.folder import TrainingFolder, TrainingSpec
from qedflow.evals.training.judges import Judges
from qedflow.evals.training.starting_model import StartingModel


def sample_repairs(
    flawed: Sequence[Case],
    base: StartingModel,
    judges: Judges,
    spec: TrainingSpec,
    folder: TrainingFolder,
    tell: Callable[[str], None],
) -> list[Case]:
    """At most one for each flawed proof. Samples are saved first, so a restart pays for none twice."""
    processes, replies = PartialState(), []
    model: Any = None
    own = flawed[processes.process_index :: processes.num_processes]
    for number, case in enumerate(own, 1):
        name = sha256(json.dumps([case.messages, spec.base, spec.rollouts, spec.max_tokens]))[:32]
        saved = folder.root / "repairs" / f"{name}.json"
        if not saved.exists():
            tell(f"Sampling repairs for flawed proof {number} of {len(own)}.")
            model = base.load().to(processes.device) if model is None else model
            samples = base.sample(model, case.messages, spec.rollouts, spec.max_tokens)
            write_atomically(saved, json.dumps(samples).encode())
        replies += [(case, text, cut) for text, cut in json.loads(saved.read_bytes())]
    kept: dict[str, Case] = {}
    scores = judges.score(replies)
    for (case, text, _), scored in zip(replies, scores, strict=True):
        if case.is_repaired_by(scored):
            example = case._replace(messages=[*case.messages, {"role": "assistant", "content": text}])
            kept.setdefault(json.dumps(case.messages), example)
    repairs: list[Case] = gather_object(list(kept.values()))
    failed = sum(gather_object([sum(it.reward is None for it in scores)]))
    tell(f"{len(repairs):,} of {len(flawed):,} flawed proofs got a repair that earned no_errors.")
    if failed:
        tell(f"A judge failed on {failed:,} repairs, which were left out.")
    return sorted(repairs, key=lambda case: json.dumps(case.messages))
