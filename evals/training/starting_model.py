"""The model that training starts from: loading it, sampling from it, and merging the adapter into it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from qedflow.core.errors import InputError
from qedflow.evals.training.data import Messages


def uses_bf16() -> bool:
    return bool(torch.cuda.is_available() and torch.cuda.is_bf16_supported())


class StartingModel:
    def __init__(self, name: str) -> None:
        self.name = name
        self.dtype = torch.bfloat16 if uses_bf16() else torch.float32
        try:
            config, self.tokenizer = AutoConfig.from_pretrained(name), AutoTokenizer.from_pretrained(name)
        except (OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise InputError(
                f"Cannot load {name}: {cause}. Give --base a Hugging Face model's name, or a folder."
            ) from error
        if not self.tokenizer.chat_template:
            raise InputError(f"{name} has no chat template. Give --base an instruction-tuned model.")
        self.context: int | None = getattr(config.get_text_config(), "max_position_embeddings", None)
        try:
            ends = GenerationConfig.from_pretrained(name).eos_token_id
        except OSError:
            ends = None
        self._ends = {self.tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None}

    def load(self) -> Any:
        try:
            return AutoModelForCausalLM.from_pretrained(self.name, dtype=self.dtype)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot load the weights of {self.name}: {error}") from error

    def fits(self, messages: Messages, more: int) -> bool:
        ids = self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=bool(more), return_dict=False
        )
        return self.context is None or len(ids) + more <= self.context

    def reply(self, ids: Sequence[int]) -> tuple[str, bool]:
        """The text, with the marks of any reasoning, and whether it was cut off."""
        end = next((at for at, token in enumerate(ids) if token in self._ends), None)
        return self.tokenizer.decode(ids[:end]), end is None

    def sample(self, model: Any, messages: Messages, count: int, max_tokens: int) -> list[tuple[str, bool]]:
        prompt = self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
        ).to(model.device)
        rows = model.generate(**prompt, do_sample=True, num_return_sequences=count, max_new_tokens=max_tokens)
        return [self.reply(row[prompt["input_ids"].shape[1] :].tolist()) for row in rows]

    def merge(self, adapter: Path, out: Path) -> None:
        """From a fresh copy on the CPU, since the trained one may be spread over processes."""
        PeftModel.from_pretrained(
            self.load(), adapter, torch_device="cpu"
        ).merge_and_unload().save_pretrained(out)
        self.tokenizer.save_pretrained(out)
