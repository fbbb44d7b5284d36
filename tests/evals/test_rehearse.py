"""``qedflow rehearse``, and the virtual node that it runs against."""

import asyncio
import json
from pathlib import Path
from typing import get_args

import pytest
from recorded import Recorded, command
from running import write_problems
from typer.testing import CliRunner

from qedflow.cli.main import make_app
from qedflow.core.chat import Message, Outcome, Request, StreamProgress
from qedflow.core.config.roles import Role
from qedflow.core.config.settings import Endpoint, Timeouts
from qedflow.core.errors import UsageError
from qedflow.evals.rehearsal.bottleneck import find_bottleneck
from qedflow.evals.rehearsal.hardware import DEFAULT_PROFILE, hardware_of
from qedflow.evals.rehearsal.scenario import Scenario, rehearsal_settings
from qedflow.evals.rehearsal.virtual_time import VirtualClock, run_in_virtual_time
from qedflow.infra.nodes.inventory import load_inventory
from qedflow.serving.sglang.capacity import TOKENS_PER_SLOT
from qedflow.serving.sglang.profiles import load_profile
from qedflow.simulator.options import Options
from qedflow.simulator.virtual.full_size import OUTPUT_TOKENS, Replies
from qedflow.simulator.virtual.kv_pool import Piece
from qedflow.simulator.virtual.node import Hardware, VirtualNode, VirtualRequest
from qedflow.simulator.virtual.transport import VirtualTransport

URL = "http://node.invalid/v1"
FEW_SLOTS = "[endpoints.default]\nslots = 4\n"
WHOLE = Replies(cut_off_rate=0, loop_rate=0)
SMALL_NODE = ("--set", "max_running_requests=4")
HONEST = ("--miss-rate", 0, "--false-alarm-rate", 0, "--adjudicator-error", 0)


def invoke(*arguments, problems=2, config=FEW_SLOTS):
    Path("qedflow.toml").write_text(config)
    input = write_problems(Path.cwd(), *(f"p{n}" for n in range(problems)))
    return CliRunner().invoke(
        make_app(), ["rehearse", str(input), *map(str, arguments)], catch_exceptions=False
    )


def figures(*arguments, **given):
    return json.loads(invoke(*arguments, "--json", **given).stdout)


def job(name, prompt, reply):
    return VirtualRequest([Piece(name.encode(), prompt)], Piece(f"{name} reply".encode(), reply))


def serve(hardware, *sizes):
    """The node, and how long it took over requests that all came at once."""

    async def work():
        node, jobs = VirtualNode(hardware), [job(str(n), *size) for n, size in enumerate(sizes)]
        for each in jobs:
            node.submit(each)
        assert all(await asyncio.gather(*(each.done for each in jobs)))
        return node, asyncio.get_running_loop().time()

    return run_in_virtual_time(work())


class Caller:
    def __init__(self, hardware=None, timeouts=None, replies=WHOLE, **endpoint):
        self.node = VirtualNode(hardware or Hardware())
        self.transport = VirtualTransport(
            {URL: self.node}, Options(), replies, timeouts or Timeouts(), VirtualClock()
        )
        self.endpoint = Endpoint(base_url=URL, model="m", **endpoint)

    async def send(self, *messages, **fields):
        said = [m if isinstance(m, Message) else Message(role="user", content=m) for m in messages]
        asked = {"problem": "p", "task": "t", "role": "solve", "max_tokens": 100_000} | fields
        return await self.transport.send(
            self.endpoint, URL, Request(messages=said, **asked), StreamProgress()
        )

    async def cached(self, *messages, **fields):
        return (await self.send(*messages, **fields)).usage.cached_tokens


def reading(question):
    return f"<manuscript>{'word ' * 4000}</manuscript>{question}"


def test_virtual_time_refuses_to_wait_for_ever():
    with pytest.raises(RuntimeError, match="no timer"):
        run_in_virtual_time(asyncio.Event().wait())


def test_a_node_follows_the_step_time_line_after_prefill():
    _, seconds = serve(Hardware(), *[(16_000, 23_000)] * 50)
    assert seconds == pytest.approx(50 + 10_000 * (0.0256 + 0.000089 * 4 * 50), rel=1e-4)


def test_decoding_slows_as_the_context_grows():
    _, flat = serve(Hardware(), *[(16_000, 23_000)] * 50)
    node, seconds = serve(Hardware(per_context_token_ms=2e-6), *[(16_000, 23_000)] * 50)
    assert seconds - flat == pytest.approx(10_000 * 2e-9 * 50 * (16_000 + 23_000 / 2), rel=1e-3)
    assert node.meter.output_tokens == pytest.approx(50 * 23_000)


def test_the_example_inventory_launches_what_is_rehearsed_and_suits_the_preset():
    example = load_inventory(Path(__file__).parents[2] / "examples" / "nodes.toml")
    node = hardware_of(load_profile(example.profile), None, 0.5)
    assert example.profile == DEFAULT_PROFILE
    assert node.slots == rehearsal_settings(None, {}, {}).endpoints["default"].slots
    assert node.kv_tokens >= node.slots * TOKENS_PER_SLOT


def test_the_pools_match_a_published_boot_log():
    node = hardware_of(
        load_profile("b300-stock", ["speculative_algorithm=none", "kv_cache_dtype=fp8_e4m3"]), None, 1
    )
    assert (node.states, node.kv_tokens) == pytest.approx((257, 1_167_552), rel=0.01)
    assert (node.slots, node.accepted_per_step) == (51, 1)


def test_every_role_has_a_length_and_copying_a_claim_is_short():
    async def work():
        return (await Caller().send("a", role="claim")).usage.output_tokens

    assert set(OUTPUT_TOKENS) == set(get_args(Role))
    assert run_in_virtual_time(work()) <= 2_000


def test_some_replies_are_cut_off_or_loop_and_another_try_may_not():
    async def work():
        caller = Caller(replies=Replies(cut_off_rate=0.3, loop_rate=0.3))
        return {(await caller.send("a")).outcome for _ in range(20)}

    assert run_in_virtual_time(work()) == {Outcome.OK, Outcome.LENGTH, Outcome.REPETITION}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "missed", "bottleneck", "cure"),
    [
        ((*SMALL_NODE, "--kv-tokens", 100_000), "slot_use", "kv_pool", "dcp_size"),
        (
            (*SMALL_NODE, "--kv-tokens", 100_000, "--set", "enable_metrics=false"),
            "slot_use",
            "kv_pool",
            "metrics",
        ),
        (
            (*SMALL_NODE, "--set", "extra_flags=--disable-radix-cache"),
            "earlier_turns_cached",
            "prefix_cache",
            "Remove",
        ),
        ((*SMALL_NODE, "--strategy", "rlcr"), "slot_use", "work", "portfolio"),
        (("--strategy", "rlcr"), "slot_use", "slots", "slots = 64"),
    ],
)
def test_a_mechanism_switched_off_misses_its_target_and_is_named(flags, missed, bottleneck, cure):
    found = figures("--deadline", "3h", "--solve-rate", 0, *HONEST, *flags)
    assert found[missed] < 0.9
    assert found["bottleneck"]["name"] == bottleneck
    assert cure in found["bottleneck"]["cure"]


def test_no_advice_is_given_that_cannot_be_followed():
    scenario = Scenario(rehearsal_settings(None, {}, {}))
    idle = find_bottleneck(scenario, slot_use=0.5, kv_use=0.1, turns=1)
    assert idle.name == "work" and "portfolio" not in idle.cure
    [problem] = figures("--deadline", "10m", "--solve-rate", 0, *SMALL_NODE, problems=1)["problems"]
    assert "The deadline was reached." in problem["reason"] and "resume" not in problem["reason"]
    assert invoke("--deadline", "10m", "--solve-rate", 0, "--out", "out", *SMALL_NODE).exit_code == 0
    status = CliRunner().invoke(make_app(), ["status", "out"]).output
    assert status.startswith("A rehearsal. 0 of 2 accepted") and "resume" not in status


@pytest.mark.slow
def test_a_rehearsal_is_not_continued_with_a_model(monkeypatch):
    assert invoke("--deadline", "10m", "--solve-rate", 0, "--out", "out", *SMALL_NODE).exit_code == 0
    source = json.loads(Path("out/state/run.json").read_text())["input"]
    monkeypatch.setenv("QEDFLOW_BASE_URL", "http://127.0.0.1:9/v1")
    monkeypatch.setenv("QEDFLOW_MODEL", "m")
    for words in (["resume", "out"], ["run", source, "--out", "out"]):
        refused = command(*words, "--extend", "1h")
        assert refused.code == 2 and "holds a rehearsal" in refused.err


def test_a_file_of_the_users_does_not_make_a_run_a_rehearsal(tmp_path):
    folder = Recorded(tmp_path / "out", "a").folder
    folder.rehearsal.write_text("[]")
    assert not folder.holds_rehearsal()


def test_requests_beyond_the_slots_queue():
    node, seconds = serve(Hardware(slots=2), *[(0, 2_300)] * 3)
    assert seconds == pytest.approx(2 * 25.6 + 0.089 * 4 * 3, rel=1e-4)
    assert node.meter.busy_slot_seconds / (2 * seconds) == pytest.approx(0.75, abs=0.01)


def test_a_full_pool_retracts_a_request_and_still_finishes_it():
    sizes = [(10_000, 40_000)] * 2
    (roomy, quick), (tight, slow) = serve(Hardware(), *sizes), serve(Hardware(kv_tokens=60_000), *sizes)
    assert (roomy.meter.retractions, tight.meter.retractions) == (0, 1)
    assert tight.meter.output_tokens == pytest.approx(80_000)
    assert slow > 1.4 * quick


def test_a_shared_prefix_misses_twice_and_then_hits():
    async def work():
        caller = Caller()
        in_turn = [await caller.cached(reading(question)) for question in "abc"]
        return in_turn, await caller.cached(reading("d"), reasoning_effort="low")

    assert run_in_virtual_time(work()) == ([0, 0, 4992], 0)


def test_requests_sent_together_all_miss():
    async def work():
        caller = Caller()
        return await asyncio.gather(*(caller.cached(reading(question)) for question in "abcd"))

    assert run_in_virtual_time(work()) == [0] * 4


@pytest.mark.parametrize("loss", [None, "reasoning", "eviction", "outage", "states", "no cache"])
def test_a_conversation_hits_only_while_its_whole_history_is_kept(loss):
    async def work():
        node = (
            Hardware(states=5)
            if loss == "states"
            else Hardware(kv_tokens=200_000, prefix_cache=loss != "no cache")
        )
        caller = Caller(node, send_reasoning=loss != "reasoning")
        first = await caller.send(reading("a"))
        for number in range(12 if loss in ("eviction", "states") else 0):
            await caller.send(f"Another {number}.")
        if loss == "outage":
            caller.node.go_down()
            caller.node.come_back()
        return first.usage, await caller.cached(reading("a"), first.message, "Go on.")

    first, cached = run_in_virtual_time(work())
    assert 19_000 <= first.output_tokens <= 92_000
    assert cached == (0 if loss else (first.input_tokens + first.output_tokens) // 256 * 256)


@pytest.mark.parametrize("metrics", ["true", "false"])
def test_a_node_shows_its_load_only_with_metrics_on(metrics):
    async def work():
        caller = Caller(hardware_of(load_profile("b300", [f"enable_metrics={metrics}"]), None, 0.5))
        return await caller.transport.load(caller.endpoint, URL)

    assert (run_in_virtual_time(work()) is None) == (metrics == "false")


def test_an_outage_breaks_off_calls_and_refuses_new_ones():
    async def work():
        caller = Caller()
        asyncio.get_running_loop().call_later(60, caller.node.go_down)
        return [(await caller.send("a")).outcome for _ in range(2)]

    assert run_in_virtual_time(work()) == [Outcome.NO_FINISH_REASON, Outcome.UNREACHABLE]


def test_caps_and_timeouts_end_a_call_as_they_would_over_http():
    async def work():
        caller = Caller(Hardware(slots=1), Timeouts(first_token="10s", total="100s"))
        capped = await caller.send("a", max_tokens=500)
        late = await asyncio.gather(caller.send("b"), caller.send("c"))
        return capped.usage.output_tokens, [each.outcome for each in (capped, *late)], caller.node.running

    outcomes = [Outcome.LENGTH, Outcome.TOTAL_TIMEOUT, Outcome.FIRST_TOKEN_TIMEOUT]
    assert run_in_virtual_time(work()) == (500, outcomes, 0)


@pytest.mark.slow
def test_the_default_keeps_rented_slots_busy_and_survives_losing_a_node():
    found = figures("--deadline", "8h", "--solve-rate", 0, "--outage", "2@2h", *HONEST, *SMALL_NODE)
    assert (found["simulated"], found["strategy"], found["failed"]) == (True, "portfolio", 0)
    assert found["slot_use"] >= 0.9
    assert found["earlier_turns_cached"] >= 0.9
    assert found["uncached_per_output"] <= 1
    assert found["bottleneck"]["name"] == "decoding"
    assert found["attempts"]["no_finish_reason"] >= 1
    assert [node["most_requests"] for node in found["nodes"]] == [4, 4]
    assert found["nodes"][1]["hours"] == pytest.approx(2)
    assert found["node_tokens_per_s"] == min(node["tokens_per_s"] for node in found["nodes"])
    assert found["gpu_usd"] == pytest.approx(16 * 5.89 * found["hours"], rel=1e-3)
    assert not list(Path.cwd().glob("rehearsal*"))


@pytest.mark.slow
def test_a_seed_fixes_the_rehearsal():
    first, again, other = (
        figures("--deadline", "3h", "--outage", "1@1h+10m", "--seed", n) for n in (1, 1, 2)
    )
    assert first == again
    assert first["output_tokens"] != other["output_tokens"]


@pytest.mark.slow
def test_blind_referees_show_as_wrong_acceptances():
    arguments = ("--strategy", "rlcr", "--solve-rate", 0, "--deadline", "8h")
    config = FEW_SLOTS + "[gate]\nscreening = false\n"
    blind = figures(*arguments, *HONEST, "--miss-rate", 1, problems=4, config=config)
    assert blind["accepted"] == blind["wrongly_accepted"] > 0
    assert figures(*arguments, *HONEST, problems=4, config=config)["accepted"] == 0


@pytest.mark.slow
def test_queued_problems_share_the_clock():
    config = FEW_SLOTS + "[run]\nmax_live = 1\n"
    found = figures("--deadline", "9h", "--solve-rate", 0, *HONEST, problems=3, config=config)
    assert [problem["stop"] for problem in found["problems"]][:2] == ["share", "share"]
    assert all(problem["output_tokens"] for problem in found["problems"])


@pytest.mark.slow
def test_a_metered_endpoint_needs_no_key_and_keeps_its_budget():
    config = """
    [endpoints.hosted]
    base_url = "https://api.invalid/v1"
    model = "m"
    api_key_env = "NOT_SET"
    prices = { input = 1, output = 10 }
    [budget.run]
    usd = 3
    """
    found = figures("--solve-rate", 0, config=config)
    assert (found["nodes"], found["gpu_usd"]) == ([], None)
    assert 2 < found["token_usd"] <= 3.1


@pytest.mark.slow
def test_the_folder_is_a_run_marked_simulated_and_a_later_rehearsal_replaces_it():
    result = invoke("--deadline", "2h")
    folder = Path("rehearsal-1").absolute()
    assert str(folder) in result.stderr
    assert "SIMULATED" in result.stdout
    found = figures("--deadline", "2h", "--only", "p1", "--out", folder)
    rows = [json.loads(line) for line in (folder / "token_usage.jsonl").read_text().splitlines()]
    assert sum(row["output_tokens"] or 0 for row in rows) == found["output_tokens"] > 0
    assert all(row["simulated"] for row in rows)
    assert json.loads((folder / "results.json").read_text())["simulated"]
    assert "This is a rehearsal" in (folder / "report.html").read_text()
    assert [path.name for path in folder.glob("*.tex")] == ["p1.tex"]


@pytest.mark.slow
def test_a_real_run_and_the_users_files_are_left_alone():
    invoke("--deadline", "1m", "--out", "real")
    manifest = Path("real/state/run.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"simulated": False}))
    with pytest.raises(UsageError, match="holds a real run"):
        invoke("--out", "real")
    Path("p0.tex").write_text("Mine.")
    with pytest.raises(UsageError, match="not from a rehearsal"):
        invoke("--out", ".")
    assert Path("p0.tex").read_text() == "Mine."


@pytest.mark.parametrize(
    ("flag", "value", "cause"),
    [
        ("--outage", "2@6", "cannot be read"),
        ("--outage", "3@6h", "have 2 rented"),
        ("--outage", "2@30h", "after the run ends"),
        ("--miss-rate", "nan", "from 0 to 1"),
        ("--strategy", "portfolo", "Did you mean portfolio"),
        ("--profile", "b300-wid", "Did you mean"),
        ("--profile", "generic", "Give --kv-tokens"),
        ("--set", "max_running_requests=512", "would not start"),
        ("--set", "mamba_full_memory_ratio=0.0001", "too few recurrent states"),
        ("--only", "p9", "no problem 'p9'"),
        ("--out", "qedflow.toml", "Cannot write"),
    ],
)
def test_a_bad_flag_is_refused_before_any_work(flag, value, cause):
    with pytest.raises(UsageError, match=cause):
        invoke(flag, value)
    assert not list(Path.cwd().glob("rehearsal*"))
