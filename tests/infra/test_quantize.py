"""``qedflow nodes quantize`` up to the point where it needs torch."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from jinja2 import Template, TemplateError
from quantizing import TINY, write_run
from typer.testing import CliRunner

from qedflow.cli.main import make_app
from qedflow.core.chat import Message, Outcome, ToolCall
from qedflow.core.errors import ConfigError, InputError, UsageError
from qedflow.core.output.locks import Lock
from qedflow.infra.quantizing import job, needs
from qedflow.infra.quantizing.checkpoint import read_checkpoint
from qedflow.infra.quantizing.profile import make_profile
from qedflow.infra.quantizing.transcripts import read_transcripts, tokenize
from qedflow.serving.sglang.profiles import profile_toml

QWEN_235B = {"hidden_size": 4096, "moe_intermediate_size": 1536, "num_hidden_layers": 94, "num_experts": 128}


def nodes(*words):
    return CliRunner().invoke(make_app(["nodes"]), ["nodes", *words], catch_exceptions=False)


def quantize(*flags, out="w4a8"):
    return nodes("quantize", "model", "run", "--out", out, *flags)


def write_model(size=4_000_000, kind="qwen3_moe", **changes):
    """The weights are a hole in a file, so reading them would fail."""
    Path("model").mkdir(exist_ok=True)
    Path("model/config.json").write_text(json.dumps(TINY[kind] | changes))
    with Path("model/model.safetensors").open("wb") as file:
        file.truncate(size)


@pytest.fixture
def ready(monkeypatch):
    monkeypatch.setattr(needs, "free_memory", lambda: 10**10)
    write_model()
    write_run("run", {"A": ["a"], "B": ["b"]})


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"model_type": "llama", "num_experts": None}, "dense model"),
        ({"mlp_only_layers": [0, 1]}, "dense model"),
        ({"hidden_size": 576}, "hidden_size of 576.*multiple of 128"),
        ({"moe_intermediate_size": 192}, "moe_intermediate_size of 192"),
        ({"hidden_size": "wide"}, "no usable hidden_size"),
        ({"quantization_config": {"quant_method": "fp8"}}, r"already quantised \(fp8\)"),
        ({"text_config": {"quantization_config": {"format": "pack-quantized"}}}, "already quantised"),
        ({"model_type": "kimi_k3"}, "Kimi K3, which this command cannot quantise"),
        ({"model_type": "own", "auto_map": {"AutoModel": "own.Model"}}, "'own'.*never runs"),
        ({"hidden_act": "gelu"}, "only 'silu'"),
        ({"size": 0}, "no safetensors"),
        ({"size": 1000}, "Finish the download"),
    ],
)
def test_a_model_that_cannot_be_handled_is_refused_from_its_configuration(changes, said):
    write_model(**changes)
    with pytest.raises(InputError, match=said):
        quantize()
    assert not Path("w4a8").exists()


@pytest.mark.parametrize("text", ["", "[]", "{"])
def test_a_damaged_configuration_is_named(text):
    write_model()
    Path("model/config.json").write_text(text)
    with pytest.raises(InputError, match=r"config\.json"):
        quantize()


def test_an_output_folder_in_use_is_refused_but_a_killed_attempts_is_not(ready):
    for out in ("model", "model/config.json"):
        with pytest.raises(InputError, match="another --out"):
            quantize(out=out)
    with Lock(Path("w4a8/.qedflow-quantize/lock")), pytest.raises(InputError, match="is writing to w4a8"):
        quantize("--dry-run")
    assert quantize("--dry-run").exit_code == 0


def test_the_needs_are_stated_and_a_shortage_stops_it(ready, monkeypatch):
    said = quantize("--dry-run").stderr
    assert "Memory: about 2.02 GB needed, 10.00 GB free" in said and "Disk at" in said
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**6))
    with pytest.raises(ConfigError, match=r"short of room\. Disk"):
        quantize()
    write_model(470 * 10**9, **QWEN_235B)
    with pytest.raises(ConfigError, match=r"Memory: about 6\d\d\.\d\d GB needed.*Disk.* 139\.\d\d GB needed"):
        quantize()
    assert not Path("w4a8").exists()


def test_a_containers_memory_limit_counts(monkeypatch, tmp_path):
    monkeypatch.setattr(needs, "CGROUP", tmp_path)
    Path("memory.max").write_text("max\n")
    assert needs.free_memory() > 4096
    Path("memory.max").write_text("4096\n")
    assert needs.free_memory() == 4096


def test_without_the_extra_it_says_what_to_install(ready, monkeypatch):
    monkeypatch.setattr(job, "find_spec", lambda _: None)
    with pytest.raises(ConfigError, match=r"pip install '\.\[quantize\]'"):
        quantize()


def test_a_problem_is_never_on_both_sides_even_across_runs():
    first = write_run("one", {f"Show {n}.": [f"{n} a", f"{n} b", f"{n} b"] for n in range(5)})
    second = write_run("two", {f"Show\n {n}.": [f"{n} c"] for n in reversed(range(5))}, simulated=True)
    cut_off = write_run("three", {"Show 0.": ["cut"], "Other.": ["cut"]}, Outcome.LENGTH)

    found = read_transcripts([first, second, cut_off], 100, 100)

    fitting, held = ({talk[-1].content[0] for talk in side} for side in (found.calibration, found.held_out))
    assert (len(fitting), len(held), fitting | held) == (4, 1, set("01234"))
    assert (len(found.calibration), len(found.held_out), found.simulated) == (12, 3, True)
    assert {talk[-1].content[0] for talk in read_transcripts([first], 4, 1).calibration} == fitting
    with pytest.raises(InputError, match=r"for 1 problem\. It takes two"):
        read_transcripts([write_run("four", {"A": ["a", "b"]}), cut_off], 9, 9)


class Letters:
    """A tokenizer with a token for each character."""

    def __init__(self, turn="{{ m.content }}"):
        start = "{% for m in messages %}<{{ m.role }}>"
        self.chat_template = start + turn + "{% endfor %}{{ '<assistant>' if add_generation_prompt }}"

    def apply_chat_template(self, messages, tokenize, add_generation_prompt=False):
        if any(message["role"] == "system" for message in messages):
            raise TemplateError("no system role")
        return Template(self.chat_template).render(locals())

    def encode(self, text, add_special_tokens):
        return list(map(ord, text))


def parts(tokenizer, question="Q", length=100, **reply):
    talk = (Message(role="user", content=question), Message(role="assistant", **reply))
    ((tokens, start),) = tokenize([talk], tokenizer, length)
    return "".join(map(chr, tokens[:start])), "".join(map(chr, tokens[start:]))


def test_samples_go_through_the_template_and_keep_reasoning_and_tool_calls():
    thinking = Letters("{{ '[' + m.reasoning_content + ']' if m.reasoning_content }}{{ m.content }}")
    assert parts(thinking, content="A", reasoning="R") == ("<user>Q<assistant>", "[R]A")
    assert parts(Letters(), content="A", reasoning="R")[1] == "R\n\nA"
    calls = [ToolCall(id="1", name="python", arguments='{"code": "2"}')]
    for use, text in (("c.function.arguments.code", "2"), ("'' + c.function.arguments", '{"code": "2"}')):
        assert (
            parts(Letters("{% for c in m.tool_calls %}{{ " + use + " }}{% endfor %}"), tool_calls=calls)[1]
            == text
        )


def test_a_long_prompt_does_not_crowd_out_the_reply():
    prompt, reply = parts(Letters(), "q" * 1000, content="r" * 1000)
    assert (prompt[:6], prompt[-11:], len(prompt), reply) == ("<user>", "<assistant>", 25, "r" * 75)


def test_a_template_that_takes_no_transcript_is_named():
    talk = (Message(role="system", content="S"), Message(role="assistant", content="A"))
    with pytest.raises(InputError, match="no system role"):
        tokenize([talk], Letters(), 100)
    with pytest.raises(InputError, match="no chat template"):
        tokenize([talk], SimpleNamespace(chat_template=None), 100)


def planned(*overrides, out="w4a8"):
    checkpoint = read_checkpoint("model")
    profile = make_profile(checkpoint, Path(out), needs.output_bytes(checkpoint), overrides)
    Path("profile.toml").write_text(profile_toml(profile))
    return " ".join(json.loads(nodes("plan", "profile.toml", "--json").stdout)["nodes"][0]["argv"])


def test_the_profile_is_planned_and_never_splits_a_group_between_gpus(tmp_path):
    write_model(470 * 10**9, **QWEN_235B)
    command = planned()
    assert f"--model-path {tmp_path}/w4a8 " in command and "--tp-size 4" in command
    assert not any(flag in command for flag in ("--ep-size", "--trust-remote-code", "fusion"))
    assert "--ep-size 8" in planned("tp_size=8", "gpus_per_node=8")
    for overrides, said in (
        (("tp_size=8", "gpus_per_node=8", "ep_size=1"), "whole groups"),
        (("tp_size=1", "gpus_per_node=1"), "too little memory"),
    ):
        with pytest.raises(ConfigError, match=said):
            planned(*overrides)


def test_a_shared_expert_is_kept_apart_and_the_path_can_be_the_nodes():
    write_model(kind="glm4_moe")
    assert "--disable-shared-experts-fusion" in planned()
    with pytest.raises(UsageError, match="no spaces"):
        planned(out="my model")
    assert "--model-path /models/m " in planned("model_path=/models/m", out="my model")
