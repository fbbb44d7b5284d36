"""Run by the interpreter that has SGLang: ORIGINAL QUANTISED ARG... fails unless its code takes them.

No model is built and no kernel runs. The scheme's choice, its buffers and its repacking are SGLang's own.
"""

import argparse
import json
import re
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from sglang.srt.server_args import ServerArgs
from sglang.version import __version__

EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.weight$")
FUSED = {"q_proj": "qkv_proj", "gate_proj": "gate_up_proj", "q_a_proj": "fused_qkv_a_proj_with_mqa"}


def tensors(folder):
    return {k: v for path in Path(folder).glob("*.safetensors") for k, v in load_file(path).items()}


def check_untouched(config, original, saved):
    for name, tensor in original.items():
        if EXPERT.match(name):
            continue
        assert torch.equal(saved.pop(name), tensor), name
        layer = name.removesuffix(".weight")
        parent, _, last = layer.rpartition(".")
        for spelled in {layer, f"{parent}.{FUSED.get(last, last)}"}:
            assert config.get_linear_scheme(torch.nn.Linear(1, 1), spelled) is None, spelled
    assert config.get_lm_head_scheme(torch.nn.Linear(1, 1), "lm_head") is None


def check_experts(config, prefix, original, saved):
    """Gives the largest relative error of an expert's weights, as the kernel would read them."""
    count = 1 + max(int(m[2]) for name in original if (m := EXPERT.match(name)) and m[1] == prefix)
    width, hidden = original[f"{prefix}.0.gate_proj.weight"].shape
    layer = type("FusedMoE", (torch.nn.Module,), {})()  # SGLang goes by the name of the class.
    scheme = config._get_moe_scheme_from_dict(config._get_moe_scheme_dict(layer, prefix))
    assert type(scheme).__name__ == "CompressedTensorsW4AFP8MoE", scheme
    assert (scheme.input_quant.type, scheme.input_quant.num_bits) == ("float", 8)
    scheme.create_weights(layer, count, hidden, width, torch.bfloat16)
    buffers, places = dict(layer.named_parameters()), []
    mapping = FusedMoE.make_expert_params_mapping("gate_proj", "down_proj", "up_proj", count)
    for fused, stored, expert, shard in mapping:
        fused, stored = fused.removeprefix("experts."), prefix.removesuffix("experts") + stored
        rows = {"w1": slice(width), "w3": slice(width, None), "w2": slice(None)}[shard]
        for part, dtype in (("weight_packed", torch.int32), ("weight_scale", torch.bfloat16)):
            tensor, target = saved.pop(stored + part), buffers[fused + part].data[expert, rows]
            assert (tensor.dtype, tensor.shape) == (dtype, target.shape), stored + part
            target.copy_(tensor)
        assert fused + "weight_shape" in buffers
        assert saved.pop(stored + "weight_shape").tolist() == list(original[stored + "weight"].shape)
        places.append((fused, expert, rows, original[stored + "weight"].float()))
    scheme.process_weights_after_loading(layer)
    errors = []
    for fused, expert, rows, weight in places:
        pairs = getattr(layer, fused + "weight_packed")[expert, rows]
        values = torch.stack([(pairs << 4) >> 4, pairs >> 4], -1).flatten(-2)
        scales = buffers[fused + "weight_scale"][expert, rows].repeat_interleave(128, -1)
        errors.append(float((values * scales - weight).norm() / weight.norm()))
    return max(errors)


if __name__ == "__main__":
    original, saved = tensors(sys.argv[1]), tensors(sys.argv[2])
    described = json.loads(Path(sys.argv[2], "config.json").read_text())["quantization_config"]
    assert described["quant_method"] == "compressed-tensors"
    config = CompressedTensorsConfig.from_config(described)
    check_untouched(config, original, saved)
    prefixes = {match[1] for name in original if (match := EXPERT.match(name))}
    error = max(check_experts(config, prefix, original, saved) for prefix in prefixes)
    assert not saved, f"SGLang has no place for {list(saved)}"
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    parser.parse_args(sys.argv[3:])
    print(json.dumps({"version": __version__, "error": error, "fuses": config.can_fuse_shared_expert()}))
