"""Sets up TRL's trainers with a LoRA adapter: GRPO for the prover, and fine-tuning for the other two."""

import json
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from datasets import Dataset, disable_progress_bars
from peft import LoraConfig
from transformers import IntervalStrategy, PrinterCallback, TrainerCallback, set_seed
from transformers.utils.logging import disable_progress_bar
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from qedflow.core.config.settings import Settings
from qedflow.core.errors import InputError
from qedflow.evals.training.data import Case, Messages, TrainingData
from qedflow.evals.training.folder import TrainingFolder, TrainingRecord, TrainingSpec
from qedflow.evals.training.judges import Judges
from qedflow.evals.training.repairs import sample_repairs
from qedflow.evals.training.starting_model import StartingModel, uses_bf16
from qedflow.evals.training.watch import Watch

log = logging.getLogger(__name__)


def train(
    spec: TrainingSpec,
    data: TrainingData,
    settings: Settings,
    folder: TrainingFolder,
    tell: Callable[[str], None],
) -> TrainingRecord | None:
    """Under Accelerate every process calls this. Only the first keeps the record, and returns it."""
    disable_progress_bar()
    disable_progress_bars()
    config = _config(spec, folder)  # First, since it sets up the processes.
    set_seed(config.seed)
    processes, watch = PartialState(), None
    base = StartingModel(spec.base)
    with ExitStack() as stack:
        if processes.is_main_process:
            stack.enter_context(folder.claimed(spec))
            watch = Watch(folder, spec, settings.notify, tell, simulated=data.simulated)
        processes.wait_for_everyone()
        cases, examples = _fitting(data.prompts, base, spec.max_tokens), data.examples
        if spec.role == "prover":
            judges = stack.enter_context(Judges(settings, folder, spec.held_out_judges))
            trainer = _grpo(config, spec, base, data, cases, judges, watch)
        else:
            if cases:
                with Judges(settings, folder) as judges:
                    said = tell if watch else lambda _: None
                    examples = [*examples, *sample_repairs(cases, base, judges, spec, folder, said)]
            trainer = _sft(config, spec, base, data, examples)
        trainer.remove_callback(PrinterCallback)
        if watch:
            trainer.add_callback(_Reporting(watch))
        start, checkpoint = folder.last_checkpoint() or (0, None)
        if start < spec.steps:
            if trainer.eval_dataset and not start:
                trainer.evaluate()
            trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
        processes.wait_for_everyone()
        if watch is None:
            return None
        last = folder.last_checkpoint()
        assert last is not None
        del trainer
        with folder.replacing_model() as partial:
            base.merge(last[1], partial)
        watch.finished()
        return watch.record


def _config(spec: TrainingSpec, folder: TrainingFolder) -> Any:
    options: dict[str, Any] = {
        "learning_rate": spec.learning_rate,
        "lr_scheduler_type": "constant",  # So that raising --steps later continues the same training.
        "per_device_train_batch_size": 1,
        "per_device_eval_batch_size": spec.rollouts if spec.role == "prover" else 1,
        "save_total_limit": 2,
        "use_cpu": not torch.accelerator.is_available(),
        "bf16": uses_bf16(),
        "activation_checkpointing": torch.cuda.is_available(),
        "report_to": "none",
        **({} if spec.role == "prover" else {"max_length": None}),  # TRL would cut examples short.
        **spec.trl,
    }
    size = spec.batch * (spec.rollouts if spec.role == "prover" else 1)
    try:
        at_once = options["per_device_train_batch_size"] * PartialState(cpu=options["use_cpu"]).num_processes
        if size % at_once:
            raise InputError(f"A step's {size} texts cannot be taken {at_once} at a time. Change --batch.")
        grpo = {"num_generations": spec.rollouts, "max_completion_length": spec.max_tokens}
        return (GRPOConfig if spec.role == "prover" else SFTConfig)(
            output_dir=str(folder.checkpoints),
            max_steps=spec.steps,
            gradient_accumulation_steps=size // at_once,
            save_strategy="steps",
            save_steps=spec.save_every,
            logging_steps=1,
            disable_tqdm=True,
            **(grpo if spec.role == "prover" else {}),
            **options,
        )
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise InputError(f"TRL cannot use these options: {error}. Check --trl.") from error


def _fitting(cases: Sequence[Case], base: StartingModel, more: int) -> list[Case]:
    kept = [case for case in cases if base.fits(case.messages, more)]
    if cases and not kept and more:
        raise InputError(
            f"No prompt leaves room for {more:,} tokens in the {base.context:,} that {base.name} takes. "
            "Lower --max-tokens."
        )
    if len(kept) < len(cases):
        log.warning("Left out %d: they are longer than the model's context.", len(cases) - len(kept))
    return kept


def _parts(
    config: Any, spec: TrainingSpec, base: StartingModel, splits: Sequence[list[dict[str, Any]]]
) -> dict[str, Any]:
    """What both trainers are given."""
    training, held_out = (
        Dataset.from_list(rows, on_mixed_types="use_json") if rows else None for rows in splits
    )
    if held_out:
        config.eval_strategy, config.eval_steps = IntervalStrategy.STEPS, spec.save_every
    rank = spec.lora_rank
    return {
        "model": base.load(),
        "args": config,
        "processing_class": base.tokenizer,
        "train_dataset": training,
        "eval_dataset": held_out,
        "peft_config": LoraConfig(
            r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM"
        ),
    }


def _grpo(
    config: Any,
    spec: TrainingSpec,
    base: StartingModel,
    data: TrainingData,
    cases: Sequence[Case],
    judges: Judges,
    watch: Watch | None,
) -> Any:
    training, held_out = data.split(cases)
    if len(training) < spec.batch:
        raise InputError(f"A step takes {spec.batch} problems, and there are {len(training)}. Lower --batch.")

    def reward(completion_ids: list[list[int]], case: list[int], **_: object) -> list[float | None]:
        replies = [(ordered[n], *base.reply(ids)) for n, ids in zip(case, completion_ids, strict=True)]
        scored = judges.score(replies, watched=case[0] < len(training))
        of_all_processes = gather_object(scored)
        if watch:
            watch.saw(of_all_processes)
        return [it.reward for it in scored]

    ordered = [*training, *held_out]
    rows = [{"prompt": case.messages, "case": number} for number, case in enumerate(ordered)]
    splits = rows[: len(training)], rows[len(training) :]
    return GRPOTrainer(reward_funcs=reward, **_parts(config, spec, base, splits))


def _sft(
    config: Any, spec: TrainingSpec, base: StartingModel, data: TrainingData, examples: Sequence[Case]
) -> Any:
    readable = [case._replace(messages=_with_parsed_calls(case.messages)) for case in examples]
    splits = [
        [{"prompt": case.messages[:-1], "completion": case.messages[-1:]} for case in cases]
        for cases in data.split(_fitting(readable, base, 0))
    ]
    if not splits[0]:
        raise InputError(
            f"No example is left to train the {spec.role} on. Give more data, or another --base."
        )
    return SFTTrainer(**_parts(config, spec, base, splits))


def _with_parsed_calls(messages: Messages) -> Messages:
    """The API has a tool's arguments as JSON text, and chat templates want the object."""
    copies: Messages = json.loads(json.dumps(messages))
    for call in (call for message in copies for call in message.get("tool_calls", ())):
        with suppress(ValueError):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return copies


class _Reporting(TrainerCallback):  # type: ignore[misc]
    def __init__(self, watch: Watch) -> None:
        self._watch = watch

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: object) -> None:
        if "eval_runtime" in logs:
            self._watch.evaluated(state.global_step, logs.get("eval_loss"))
        elif "loss" in logs:
            self._watch.step_ended(state.global_step, logs["loss"])
