"""The calls to llm-compressor, transformers and torch. Importing this needs the extra ``quantize``."""

import gc
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.offload import set_onload_device
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import oneshot
from llmcompressor.core import reset_session
from llmcompressor.logger import LoggerConfig, configure_logger
from llmcompressor.modeling.moe.linearize import load_quantizable_moe
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.utils.dev import get_main_device
from safetensors import SafetensorError, safe_open
from transformers import AutoModelForCausalLM, AutoTokenizer, CompressedTensorsConfig

from qedflow.core.errors import InputError
from qedflow.infra.quantizing.needs import LOGIT_ROWS
from qedflow.infra.quantizing.transcripts import Sample

_ALL_BUT_EXPERTS = r"re:(?!.*\.experts(\.|$)).*"
_SHARD = "4GB"

configure_logger(LoggerConfig(console_log_level="WARNING"))


def free_gpu_bytes() -> int | None:
    return int(torch.cuda.mem_get_info()[0]) if torch.cuda.is_available() else None


def load_tokenizer(folder: Path) -> Any:
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"The tokenizer in {folder} is missing, or needs its own code, which is never run: {reason}"
        ) from error


def quantize(source: Path, out: Path, tokenizer: Any, samples: Sequence[Sample] | None) -> None:
    """With no samples, plain rounding: each group's scale comes from its largest weight."""
    scheme = preset_name_to_scheme("W4AFP8", ["Linear"])
    # The second searches for the scale with the least error, weighted by each input's mean square.
    scheme.weights.observer = "memoryless_minmax" if samples is None else "imatrix_mse"
    batches = [{"input_ids": torch.tensor([sample.tokens])} for sample in samples or ()]
    model = _load(source)
    oneshot(
        model=model,
        processor=tokenizer,
        recipe=QuantizationModifier(config_groups={"experts": scheme}, ignore=[_ALL_BUT_EXPERTS]),
        dataset=torch.utils.data.DataLoader(batches, batch_size=None) if batches else None,
    )
    # The preset's own format is unpacked, which SGLang does not read.
    model.save_pretrained(out, quantization_format="pack-quantized", max_shard_size=_SHARD)
    tokenizer.save_pretrained(out)
    # The library lists the layers that it left alone by transformers' names. SGLang has others too.
    config = json.loads((out / "config.json").read_text(encoding="utf-8"))
    config["quantization_config"]["ignore"].append(_ALL_BUT_EXPERTS)
    (out / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
    reset_session()


def reply_states(folder: Path, samples: Sequence[Sample]) -> list[Any]:
    """What the head is given for each token of the replies. It is far smaller than the logits."""
    advice = "Download the model again, with one tensor for each projection of each expert."
    try:
        model, stored = _load(folder), set()
        for path in folder.glob("*.safetensors"):
            with safe_open(path, "pt") as file:
                stored.update(file.keys())
    except (OSError, SafetensorError) as error:
        raise InputError(f"The weights in {folder} cannot be read ({error}). {advice}") from error
    # transformers would make up a missing weight.
    if absent := [name for name, _ in model.named_parameters() if name not in stored]:
        raise InputError(f"The weights in {folder} lack {absent[0]}. {advice}")
    return _states(_ready(model), samples)


def divergences(folder: Path, samples: Sequence[Sample], original: Sequence[Any]) -> list[float]:
    """KL(original || saved files) over the whole vocabulary, in nats, summed over each sample's reply."""
    model = _ready(_load(folder, quantization_config=CompressedTensorsConfig(run_compressed=False)))
    # The head is not quantised, so it serves both.
    head = model.get_output_embeddings().weight.detach().to(get_main_device(), torch.float32)
    sums = []
    for ours, theirs in zip(original, _states(model, samples), strict=True):
        total = 0.0
        for pair in zip(ours.split(LOGIT_ROWS), theirs.split(LOGIT_ROWS), strict=True):
            p, q = ((rows.to(head) @ head.T).log_softmax(-1) for rows in pair)
            total += float((p.exp() * (p - q)).sum())
        sums.append(total)
    return sums


def _load(folder: Path, **options: Any) -> Any:
    gc.collect()  # Two models may not fit, and the last one is held by cycles.
    with load_quantizable_moe():
        model = AutoModelForCausalLM.from_pretrained(
            str(folder), dtype=torch.bfloat16, trust_remote_code=False, use_safetensors=True, **options
        )
    return model.eval()


def _ready(model: Any) -> Any:
    """The weights stay in main memory, and visit a GPU if there is one."""
    set_onload_device(model, get_main_device())
    return model


def _states(model: Any, samples: Sequence[Sample]) -> list[Any]:
    states = []
    with torch.no_grad():
        for sample in samples:
            tokens = torch.tensor([sample.tokens], device=get_main_device())
            hidden = model.base_model(input_ids=tokens, use_cache=False).last_hidden_state
            states.append(hidden[0, sample.reply_start - 1 : -1].cpu())
    return states
