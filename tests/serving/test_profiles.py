"""Launch profiles, their traps, and ``qedflow nodes plan``."""

import json
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from qedflow.cli.main import make_app
from qedflow.core.errors import ConfigError
from qedflow.serving.sglang.launch import keys_file, plan_launch
from qedflow.serving.sglang.profiles import load_profile, profile_names, profile_toml

SECRET = "hunter2hunter2"


def invoke(*words):
    return CliRunner().invoke(make_app(), ["nodes", "plan", *words], catch_exceptions=False)


def plan(profile, *overrides, flags=()):
    sets = [word for override in overrides for word in ("--set", override)]
    return json.loads(invoke(profile, "--json", *sets, *flags).stdout)


def value(node, flag):
    assert node["argv"].count(flag) == 1
    return node["argv"][node["argv"].index(flag) + 1]


def test_b300_carries_the_batch_3_tuning():
    [node] = plan("b300")["nodes"]
    wanted = {
        "--tp-size": "8",
        "--speculative-algorithm": "DSPARK",
        "--max-running-requests": "64",
        "--cuda-graph-max-bs-decode": "64",
        "--speculative-dspark-block-size": "3",
        "--hybrid-cache-checkpoints-level": "3",
    }
    assert {flag: value(node, flag) for flag in wanted} == wanted


def test_wide_adds_sharding_and_safe_drops_all_speculation():
    tuned, wide, safe = (plan(name)["nodes"][0] for name in ("b300", "b300-wide", "b300-safe"))
    assert set(wide["argv"]) - set(tuned["argv"]) == {"--dcp-size", "0.92"}
    assert value(wide, "--dcp-size") == "8"
    assert [word for word in safe["argv"] if "spec" in word] == []


def test_the_state_pool_grows_with_the_request_cap():
    [node] = plan("b300", "max_running_requests=96")["nodes"]
    assert value(node, "--max-mamba-cache-size") == "480"


def test_gh200_plans_eight_ranks_and_asks_for_its_image():
    planned = plan("gh200")
    assert [value(node, "--node-rank") for node in planned["nodes"]] == list("01234567")
    assert {node["env"]["NCCL_MIN_NCHANNELS"] for node in planned["nodes"]} == {"24"}
    assert "patched" in planned["warnings"][0]
    assert "patched" not in str(plan("gh200", "image=me/sglang:patched")["warnings"])


def test_each_replica_meets_at_its_own_first_host():
    profile = load_profile("generic", ["nodes_per_replica=2", "pp_size=2", "network_interface=ib0"])
    nodes = plan_launch(profile, ["a", "b", "fd00::1", "fd00::2"]).model_dump()["nodes"]
    assert [value(node, "--dist-init-addr") for node in nodes] == ["a:20000"] * 2 + ["[fd00::1]:20000"] * 2
    assert [(node["replica"], node["rank"]) for node in nodes] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert nodes[3]["env"]["SGLANG_HOST_IP"] == "fd00::2"
    assert nodes[3]["env"]["NCCL_SOCKET_IFNAME"] == "ib0"


def test_two_b300_nodes_run_two_replicas():
    first, second = plan("b300", flags=["--nodes", "2"])["nodes"]
    assert (first["argv"], second["replica"]) == (second["argv"], 1)


@pytest.mark.parametrize(
    ("profile", "overrides", "words"),
    [
        ("b300", ["tp_size=4", "pp_size=2"], "pipeline parallelism"),
        ("b300", ["tp_size=4", "pp_size=2", "speculative_algorithm=dspark"], "pipeline parallelism"),
        ("b300", ["tp_size=16", "nodes_per_replica=2"], "cross Ethernet"),
        ("gh200", ["interconnect=ethernet"], "cross Ethernet"),
        ("b300", ["gpu_memory_gb=192"], "too little memory for the weights"),
        ("b300", ["max_running_requests=512"], "too little memory for 512 requests"),
        ("b300", ["gpus_per_node=4", "interconnect=nvlink"], "Make them equal"),
        ("b300", ["dcp_size=3"], "does not divide"),
        ("generic", ["model_path="], "names no model"),
        ("b300", ["max_runing_requests=1"], "Did you mean 'max_running_requests'"),
        ("b300", ["tp_size=eight"], "--set: tp_size: .*integer"),
        ("b300", ["mem_fraction_static=nan"], "mem_fraction_static"),
        ("b300", ["model_path=--pp-size=2"], "dash"),
        ("b300", ["tp_size"], "key=value"),
        ("b300", ["extra_flags=--a 'b"], "left open"),
        ("b300", ["env.SGLANG_SIMULATE_ACC_LEN=4.5"], "corrupts the output"),
        ("b3000", [], "Did you mean 'b300'"),
    ],
)
def test_a_launch_that_cannot_work_is_refused(profile, overrides, words):
    with pytest.raises(ConfigError, match=words):
        plan(profile, *overrides)


@pytest.mark.parametrize("flags", [["--nodes", "7"], ["--host", "root@a"] * 8])
def test_hosts_that_make_no_replica_are_refused(flags):
    with pytest.raises(ConfigError, match=r"multiple of 8|not a host name"):
        plan("gh200", flags=flags)


def test_pipeline_stages_may_cross_ethernet():
    changes = (
        "interconnect=ethernet",
        "tp_size=4",
        "pp_size=8",
        "ep_size=none",
        "speculative_algorithm=none",
    )
    assert len(plan("gh200", *changes)["nodes"]) == 8


@pytest.mark.parametrize(
    ("overrides", "flags", "words"),
    [
        (["max_running_requests=none"], [], "at most 48 requests"),
        (["cuda_graph_max_bs_decode=63"], [], "below the request cap, 64"),
        (["mamba_full_memory_ratio=0.1"], [], "admits about 16 requests"),
        (["dcp_size=none"], [], "too little memory for 64 slots at 90,000 tokens"),
        ([], ["--context-tokens", "200000"], "too little memory for 64 slots at 200,000 tokens"),
        ([], ["--slots", "65"], "exceed the request cap"),
        (["context_length=8192"], [], "exceeds context_length"),
        (["extra_flags=--disable-radix"], [], "prefilled again"),
        (["weights_gb=none"], [], "not fully checked. Set weights_gb"),
    ],
)
def test_each_slow_setting_draws_its_one_warning(overrides, flags, words):
    assert plan("b300-wide")["warnings"] == []
    [warning] = plan("b300-wide", *overrides, flags=flags)["warnings"]
    assert words in warning


@pytest.mark.parametrize("address", ["", 'base_url = "http://127.0.0.1:1"\nmodel = "m"\n'])
def test_memory_is_checked_against_the_run_s_configuration_even_before_it_has_an_address(address):
    Path("qedflow.toml").write_text(
        f"[context]\nhistory_tokens = 50000\n[endpoints.default]\nslots = 40\n{address}"
    )
    assert "40 slots at 50,000 tokens" in plan("b300")["warnings"][0]
    assert plan("b300", flags=["--slots", "8"])["warnings"] == []


@pytest.mark.parametrize(
    "flags",
    ["--pp-size 2", "--pp-size=2", "--pp 2", "--pipeline-par 2", "--max-running 8", "--config x.yaml"],
)
def test_a_raw_flag_cannot_bypass_a_check(flags):
    with pytest.raises(ConfigError, match=r"bypass|not allowed"):
        plan("b300", f"extra_flags=--page-size 64 {flags}")


@pytest.mark.parametrize(
    "override",
    [
        f"api_key={SECRET}",
        f"extra_flags=--api-key {SECRET}",
        f"extra_flags=--admin-api={SECRET}",
        f"extra_flags=--ssl-keyfile-pass {SECRET}",
        f"""extra_flags=--model-loader-extra-config '{{"token": "{SECRET}"}}'""",
        f"env.HF_TOKEN={SECRET}",
        f"env.SGLANG_ADMIN_API_KEY={SECRET}",
        f"env.HTTPS_PROXY=http://me:{SECRET}@proxy",
        f"model_path=s3://me:{SECRET}@bucket",
    ],
)
def test_a_secret_is_refused_without_being_repeated(override):
    with pytest.raises(ConfigError) as refusal:
        plan("b300", override)
    assert SECRET not in str(refusal.value)


@pytest.mark.parametrize("key", ["", "-abc"])
def test_a_key_that_sglang_would_misread_is_refused(key):
    with pytest.raises(ConfigError, match="misreads"):
        keys_file(key, "admin")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_extends_a_profile_and_yields_to_overrides(encoding):
    text = 'extends = "gh200"\nport = 1\nextra_flags = ["--page-size 64"]\n[env]\nNCCL_MIN_NCHANNELS = 8\n'
    Path("mine.toml").write_text(text, encoding=encoding, newline="\r\n")
    node = plan("mine.toml", "port=2", "env.NCCL_IB_ADAPTIVE_ROUTING=")["nodes"][0]
    assert [value(node, flag) for flag in ("--port", "--page-size", "--dist-timeout")] == ["2", "64", "3600"]
    assert node["env"] == {
        "NCCL_MIN_NCHANNELS": "8",
        "NCCL_MAX_NCHANNELS": "24",
        "NCCL_IB_QPS_PER_CONNECTION": "2",
    }


def test_files_that_extend_each_other_are_refused():
    Path("a.toml").write_text('extends = "b.toml"')
    Path("b.toml").write_text('extends = "a.toml"')
    with pytest.raises(ConfigError, match="extends itself"):
        plan("a.toml")


@pytest.mark.parametrize("name", profile_names())
def test_a_written_profile_loads_as_itself(name):
    profile = load_profile(name, ['env.NOTE=é "x" \\ 🙂', "enable_metrics=false"])
    Path("copy.toml").write_text(profile_toml(profile), encoding="utf-8")
    assert load_profile("copy.toml") == profile


def test_the_printed_line_is_the_command_even_with_shell_characters():
    changes = ["extra_flags=--chat-template '$(a b);'", "env.NOTE=x y"]
    [node] = plan("b300", *changes)["nodes"]
    printed = invoke("b300", "--set", changes[0], "--set", changes[1]).stdout
    assert shlex.split(printed, comments=True) == ["NOTE=x y", *node["argv"]]
    assert node["argv"][-1] == "$(a b);"
