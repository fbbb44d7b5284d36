import asyncio
import itertools
import json
import re
import socket
import subprocess
import sys
import tarfile
import threading
from contextlib import aclosing
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from catalogues import Catalogues, Reply
from providers import Anthropic, Bedrock, DeepSeek, Gemini, Ollama, OpenAI, OpenRouter
from running import QUICK_ALGEBRA
from scripted_model import OBJECTION, scripted_bench
from scripted_server import DONE, HANG, KEY, event, frame, plain, scripted, stream
from simulation import Simulator

from qedflow.core.chat import Outcome, ReplicaInfo
from qedflow.core.clock import SystemClock
from qedflow.core.config.loading import load_settings
from qedflow.core.config.settings import Endpoint, Settings
from qedflow.flows.doctor import checks as doctor
from qedflow.flows.doctor import gate as doctor_gate
from qedflow.flows.doctor import machine as doctor_machine
from qedflow.flows.doctor.checks import examine, examine_replica
from qedflow.serving.client.preflight import Probe
from qedflow.serving.smoke_test import client as smoke_client
from qedflow.serving.smoke_test.endpoint_checks import judge_access
from qedflow.serving.transport.http import HttpTransport


@pytest.fixture(autouse=True)
def without_algebra(monkeypatch):
    """It takes seconds, and has its own tests."""
    monkeypatch.setattr(doctor, "CHECKS", [check for check in doctor.CHECKS if check.name != "algebra"])


def command(*arguments, env=None):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (QUICK_ALGEBRA | (env or {})).items():
            patch.setenv(name, value)
        argv = [sys.executable, "-m", "qedflow", "doctor", *arguments]
        return subprocess.run(argv, capture_output=True, text=True, check=False)


def by_name(found):
    return {diagnosis.check: diagnosis for diagnosis in found}


def size(request):
    return sum(len(message["content"] or "") for message in request.body["messages"]) // 3


def code_words(text):
    return " ".join(re.findall(r"Code word: (\w+)", text))


def reply(request, *, cached=1400, finish="stop", content=None, growth=120, counted=True, call=None):
    """A capable model. ``counted`` is the input tokens that it reports: True for all, False for no usage."""
    _, *messages = request.body["messages"]
    later = len(messages) > 1
    tokens = len(messages[0]["content"]) // 3 + growth * later if counted is True else counted
    usage = {"prompt_tokens": tokens, "completion_tokens": 100}
    if cached is not None:
        usage["prompt_tokens_details"] = {"cached_tokens": cached * later}
    answer = frame(content=code_words(messages[0]["content"]) or "ready" if content is None else content)
    if "tools" in request.body and not later and content is None:
        function = {"name": "python", "arguments": '{"code": "1"}'}
        answer = frame(tool_calls=[{"index": 0, "id": "c1", "function": function, **(call or {})}])
    counts = [event({"choices": [], "usage": usage})] if counted else []
    return stream(frame(reasoning_content="Hm."), answer, frame(finish), *counts, DONE)


def refusal(status, words):
    return plain(status, {"error": {"message": words}})


async def tried(
    chat=reply, *, owner="sglang", served="m", window=262_144, endpoint=None, pools=(), **settings
):
    card = {"id": served, "owned_by": owner, "max_model_len": window}
    routes = {
        "/v1/models": plain(200, {"data": [card]}),
        "/server_info": plain(200, {"max_running_requests": 48, **dict(pools)}),
    }
    async with scripted(chat, routes) as server:
        default = {"base_url": server.url, "model": "m", "api_key": KEY} | (endpoint or {})
        run = Settings(endpoints={"default": default}, retries={"first_wait": "0.001s"}, **settings)
        found = await examine_replica(run, server.transport, "default", server.url)
    assert KEY not in repr(found)
    return by_name(found), [request.body for request in server.seen()]


def failures(found):
    return [name for name, diagnosis in found.items() if diagnosis.status == "failure"]


@pytest.mark.parametrize(
    ("tokens", "states", "status", "words"),
    [
        (1_100_000, 336, "warning", "KV pool is the bottleneck.*about 27 requests.*dcp_size"),
        (5_000_000, 240, "warning", "Recurrent states are the bottleneck.*states_per_request"),
        (5_000_000, None, "ok", "104,166 tokens for each of 48"),
    ],
)
async def test_a_rented_server_s_bottleneck_is_named_with_its_cure(tokens, states, status, words):
    pools = {"max_total_num_tokens": tokens, "max_mamba_cache_size": states}
    found, _ = await tried(endpoint={"rented": True, "slots": 64}, pools=pools)
    assert found["capacity"].status == status
    assert re.search(words, found["capacity"].model_dump_json())


async def test_a_sound_replica_passes_the_runs_own_calls_with_the_reasoning_passed_back():
    found, bodies = await tried(sampling={"top_p": 0.9})
    first, second, _, after_tool, long = bodies
    assert {diagnosis.status for diagnosis in found.values()} == {"ok"}
    assert {(body["top_p"], body["max_tokens"]) for body in bodies} == {(0.9, 131_072)}
    assert len(first["messages"][1]["content"].split()) > 1024
    assert second["messages"][1:3] == [
        first["messages"][1],
        {"role": "assistant", "content": "ready", "reasoning_content": "Hm."},
    ]
    *_, called, result = after_tool["messages"]
    assert (called["reasoning_content"], result["role"], result["tool_call_id"]) == ("Hm.", "tool", "c1")
    assert len(long["messages"][1]["content"]) > 16 * 3000
    assert len(found["exchange"].costs) == 5
    _, (again, *_) = await tried()
    assert again["messages"][1]["content"][:16] != first["messages"][1]["content"][:16]


@pytest.mark.parametrize(
    ("cached", "words", "flag"),
    [
        (None, "not reported", "--enable-cache-report"),
        (0, "missed", "--disable-radix-cache"),
        (40, "missed", "--hybrid-cache-checkpoints-level"),
    ],
)
async def test_a_cache_that_is_not_reported_is_told_from_one_that_missed(cached, words, flag):
    cache = (await tried(lambda request: reply(request, cached=cached)))[0]["cache"]
    assert (cache.status, words in cache.message, flag in cache.fix) == ("warning", True, True)


@pytest.mark.parametrize(
    ("setup", "check", "status", "words"),
    [
        ({"served": f"other-{KEY}"}, "model", "failure", "other-[key]"),
        ({"served": "other", "owner": "vendor"}, "model", "warning", "other"),
        ({"endpoint": {"slots": 64}}, "slots", "warning", "--max-running-requests 64"),
        ({"endpoint": {"slots": 8, "rented": True}}, "slots", "warning", "slots = 48"),
        ({"context": {"history_tokens": 200_000}}, "context", "warning", "200,000"),
        ({"endpoint": {"context_tokens": 10**6}}, "context", "warning", "1,000,000"),
        ({"endpoint": {"send_reasoning": False}}, "reasoning", "warning", "send_reasoning = true"),
        ({"chat": lambda request: reply(request, growth=20)}, "reasoning", "warning", "drop reasoning"),
        ({"chat": stream(frame(content="ready"), frame("stop"), DONE)}, "usage", "warning", "include_usage"),
        ({"chat": refusal(402, "Insufficient Balance")}, "exchange", "failure", "Add credit"),
        ({"chat": plain(401, {"error": f"bad key {KEY}"})}, "exchange", "failure", "Check the key"),
    ],
)
async def test_a_mismatch_is_named_with_its_fix(setup, check, status, words):
    diagnosis = (await tried(**setup))[0][check]
    assert diagnosis.status == status
    assert words in diagnosis.message + diagnosis.fix


async def test_a_server_that_refuses_reasoning_is_told_to_be_spared_it():
    def chat(request):
        refused = "reasoning_content" in json.dumps(request.body)
        return plain(400, {"error": "unknown field"}) if refused else reply(request)

    assert "send_reasoning = false" in (await tried(chat))[0]["exchange"].fix
    assert (await tried(chat, endpoint={"send_reasoning": False}))[0]["exchange"].status == "ok"


async def test_a_model_that_only_reasons_until_a_small_cap_is_a_warning():
    found, bodies = await tried(
        lambda request: reply(request, finish="length", content=""), sampling={"max_tokens": 200}
    )
    assert (found["exchange"].status, failures(found)) == ("warning", [])
    assert {body["max_tokens"] for body in bodies} == {200}


@pytest.mark.slow
async def test_a_model_that_rambles_is_hung_up_on_and_asked_again_for_its_counts():
    def chat(request):
        if request.body["max_tokens"] > 1000:
            return stream(frame(content=" ".join(map(str, range(5000)))), HANG)
        return reply(request, finish="length")

    found, (first, second, *_) = await tried(chat, endpoint={"tools": False})
    assert (first["max_tokens"], second["max_tokens"]) == (131_072, 256)
    assert first["messages"] != second["messages"]
    assert ("hung up" in found["exchange"].message, failures(found)) == (True, [])
    assert {found[name].status for name in ("cap", "usage", "cache", "long_prompt")} == {"ok"}


async def test_a_silence_that_only_the_doctor_would_not_sit_out_is_named_as_the_cause(monkeypatch):
    monkeypatch.setattr(smoke_client, "SILENCE_SECONDS", 0.01)

    def chat(request):
        return [0.2 * request.headers["x-qedflow-task"].endswith("turn-1"), *reply(request)]

    exchange = (await tried(chat))[0]["exchange"]
    assert (exchange.status, "the doctor stopped waiting" in exchange.message) == ("failure", True)
    assert "timeouts.first_token" in exchange.fix
    assert failures((await tried(chat, timeouts={"first_token": "1h"}))[0]) == []


async def test_a_passing_fault_is_retried_as_in_a_run_and_reported():
    faults = [refusal(503, "busy")]
    found, _ = await tried(lambda request: faults.pop() if faults else reply(request))
    assert (failures(found), "busy" in found["retries"].message) == ([], True)
    found, bodies = await tried(refusal(503, "busy"))
    assert (failures(found), len(bodies)) == (["exchange"], 3)


@pytest.mark.parametrize(
    ("status", "words", "most", "health"),
    [
        (400, "max_tokens is too large: {}. It supports at most 128000 completion tokens.", 128_000, "ok"),
        (400, "max_tokens is too large: {}. It supports at most 4096 completion tokens.", 4096, "warning"),
        (402, "Add credits or send fewer max_tokens: you can only afford 90000.", 90_000, "warning"),
    ],
)
async def test_a_lower_cap_that_a_run_would_learn_is_reported_and_is_no_failure(status, words, most, health):
    def chat(request):
        cap = request.body["max_tokens"]
        return refusal(status, words.format(cap)) if cap > most else reply(request)

    found, _ = await tried(chat)
    cap = found["cap"]
    assert (failures(found), cap.status, "from 131,072" in cap.message) == ([], health, True)
    assert ("credit" in cap.fix) is (status == 402)


async def test_a_cap_that_a_run_could_not_lower_fails():
    too_large = refusal(400, "max_tokens is too large: 200000. It supports at most 128000 completion tokens.")
    found, _ = await tried(
        lambda request: too_large if request.body["max_tokens"] > 128_000 else reply(request),
        endpoint={"extra_body": {"max_tokens": 200_000}},
    )
    assert (failures(found), "extra_body" in found["exchange"].fix) == (["exchange"], True)


@pytest.mark.parametrize(
    ("wanted", "endpoint", "fix"),
    [("SIGNED", {}, ""), ("Hm.", {}, ""), ("Hm.", {"send_reasoning": False}, "send_reasoning = true")],
)
async def test_a_tool_call_goes_back_with_its_signature_and_reasoning(wanted, endpoint, fix):
    def chat(request):
        calls = [message for message in request.body["messages"] if message.get("tool_calls")]
        if calls and wanted not in json.dumps(calls):
            return refusal(400, "The call lacks a field.")
        return reply(request, call={"extra_content": {"google": {"thought_signature": "SIGNED"}}})

    tools = (await tried(chat, endpoint=endpoint))[0]["tools"]
    assert (tools.status, fix in tools.fix) == ("failure" if fix else "ok", True)


async def test_a_server_that_refuses_a_system_message_fails():
    def chat(request):
        refused = any(message["role"] == "system" for message in request.body["messages"])
        return refusal(400, "System role not supported") if refused else reply(request)

    assert failures((await tried(chat))[0]) == ["exchange"]


async def test_a_server_that_refuses_a_tools_result_fails():
    def chat(request):
        refused = request.body["messages"][-1]["role"] == "tool"
        return refusal(400, "unknown role: tool") if refused else reply(request)

    found, _ = await tried(chat, owner="llamacpp")
    assert failures(found) == ["tools"]
    assert ("tools = false" in found["tools"].fix, "--jinja" in found["tools"].fix) == (True, True)


@pytest.mark.parametrize(("obeys", "status"), [(True, "ok"), (False, "warning")])
async def test_a_model_that_calls_no_tool_is_made_to_if_the_server_allows(obeys, status):
    def chat(request):
        if request.body.get("tool_choice") == "required":
            return reply(request) if obeys else refusal(400, "tool_choice is not allowed")
        return reply(request, content="done" if "tools" in request.body else None)

    assert (await tried(chat))[0]["tools"].status == status


def cutting(lost, usage, over=40_000):
    """A capable model that does not see a part of a long prompt."""

    def chat(request):
        text = request.body["messages"][1]["content"]
        third = len(text) // 3
        kept = {"start": text[-third:], "end": text[: 2 * third], "middle": text[:third] + text[-third:]}
        seen = kept[lost] if len(text) > over else text
        counted = {"true": len(seen) // 3, "false": len(text) // 3, "none": False}[usage]
        return reply(request, content=code_words(seen) or "ready", counted=counted)

    return chat


@pytest.mark.parametrize(
    ("lost", "usage"),
    [*itertools.product(("start", "end"), ("true", "false", "none")), ("middle", "true"), ("middle", "none")],
)
async def test_a_prompt_that_is_cut_in_silence_fails_whatever_the_usage_says(lost, usage):
    found, _ = await tried(cutting(lost, usage), owner="library", window=None, endpoint={"tools": False})
    assert failures(found) == ["long_prompt"]
    assert "OLLAMA_CONTEXT_LENGTH=32768" in found["long_prompt"].fix


@pytest.mark.parametrize(("lost", "cap"), [("middle", None), ("start", 200)])
async def test_a_model_that_overlooks_a_word_in_a_prompt_counted_whole_is_only_a_warning(lost, cap):
    found, _ = await tried(cutting(lost, "false", 8000), sampling={"max_tokens": cap})
    assert (found["long_prompt"].status, failures(found)) == ("warning", [])


@pytest.mark.parametrize(("most", "status"), [(10**6, "warning"), (14_000, "failure")])
@pytest.mark.parametrize(
    "answer", [lambda _: "Sure!", lambda text: code_words(text[-200:])], ids=["none", "last"]
)
async def test_a_weak_model_is_only_a_warning_unless_the_usage_shows_a_cut(answer, most, status):
    def chat(request):
        content = answer(request.body["messages"][1]["content"]) or "ready"
        return reply(request, content=content, counted=min(size(request), most))

    assert (await tried(chat, endpoint={"tools": False}))[0]["long_prompt"].status == status


@pytest.mark.parametrize(
    ("owner", "flag"),
    [
        ("sglang", "--context-length 32768"),
        ("vllm", "--max-model-len 32768"),
        ("llamacpp", "--ctx-size 32768"),
        ("library", "OLLAMA_CONTEXT_LENGTH=32768"),
        ("vendor", "context length to 32,768"),
    ],
)
async def test_a_window_too_small_for_a_referee_fails_with_that_servers_own_flag(owner, flag):
    found, _ = await tried(lambda request: reply(request, cached=0), owner=owner, window=16_384)
    assert (failures(found), flag in found["long_prompt"].fix) == (["long_prompt"], True)
    assert ("SGLang" in "".join(d.fix for d in found.values())) is (owner == "sglang")


async def test_a_window_that_only_a_refusal_shows_fails_too():
    def chat(request):
        return refusal(400, "prompt is too long") if size(request) > 8000 else reply(request)

    found, _ = await tried(chat, window=None)
    assert (failures(found), "latex.max_pages" in found["long_prompt"].fix) == (["long_prompt"], True)


@pytest.mark.parametrize("small", [{"latex": {"max_pages": 2}}, {"sampling": {"max_tokens": 200}}])
async def test_a_small_window_will_do_for_short_manuscripts(small):
    assert (await tried(window=8192, **small))[0]["long_prompt"].status == "ok"


async def test_the_budget_binds_the_doctor_too():
    found, bodies = await tried(budget={"run": {"tokens": 10_000}})
    assert (failures(found), "not tried" in found["long_prompt"].message) == ([], True)
    assert max(body["max_tokens"] for body in bodies) < 10_000


async def test_a_setting_that_only_one_role_sends_is_tried_too():
    def chat(request):
        return (
            plain(400, {"error": "no such effort"}) if "reasoning_effort" in request.body else reply(request)
        )

    found, _ = await tried(chat, roles={"referee": {"reasoning_effort": "max"}})
    assert (found["exchange"].status, found["sampling"].status) == ("ok", "failure")
    assert "referee" in found["sampling"].message


async def test_a_server_that_refuses_tool_definitions_is_told_to_be_spared_them():
    def chat(request):
        return plain(400, {"error": "no tool parser"}) if "tools" in request.body else reply(request)

    found, _ = await tried(chat)
    assert (found["exchange"].status, found["tools"].status) == ("ok", "failure")
    assert "endpoints.default.tools = false" in found["tools"].fix
    assert {d.status for d in (await tried(chat, endpoint={"tools": False}))[0].values()} == {"ok"}


async def tried_provider(server, monkeypatch, **env):
    environ = server.env | {"QEDFLOW_MODEL": server.spec} | env
    for name, value in environ.items():  # boto3 reads its login from the process.
        monkeypatch.setenv(name, value)
    settings = load_settings(None, environ, {})
    async with aclosing(HttpTransport(settings.timeouts, SystemClock())) as transport:
        url = settings.endpoints["default"].base_url[0]
        return by_name(await examine_replica(settings, transport, "default", url))


@pytest.mark.slow
@pytest.mark.parametrize("provider", [OpenAI, Anthropic, Gemini, Bedrock, OpenRouter, DeepSeek, Ollama])
async def test_each_provider_passes_and_an_empty_account_is_not_taken_for_a_bad_key(provider, monkeypatch):
    with provider() as server:
        found = await tried_provider(server, monkeypatch)
        assert failures(found) == []
        assert {found[name].status for name in ("model", "cap", "tools", "long_prompt")} == {"ok"}
        assert provider is Ollama or found["reasoning"].status == "ok"
        assert any(request.has_tool_result for request in server.requests)
        assert sum(cost.usd or 0 for cost in found["exchange"].costs) == pytest.approx(
            server.bill(), abs=0.005
        )
        if provider is not Ollama:
            server.fail_next("no_credit", times=100)
            fix = (await tried_provider(server, monkeypatch))["exchange"].fix
            assert ("credit" in fix, "key" in fix) == (True, False)


@pytest.mark.slow
@pytest.mark.parametrize("provider", [OpenAI, Anthropic, Gemini, OpenRouter, DeepSeek])
async def test_a_providers_refused_key_is_named_by_its_variable(provider, monkeypatch):
    with provider() as server:
        variable = next(name for name in server.env if name.endswith("API_KEY"))
        found = await tried_provider(server, monkeypatch, **{variable: "another-key"})
    assert (failures(found), f"Check {variable}" in found["key"].message) == (["key"], True)


@pytest.mark.slow
@pytest.mark.parametrize("window", [2048, 4096, 16_384])
async def test_ollama_with_a_short_context_fails_with_its_own_variable(window, monkeypatch):
    with Ollama(num_ctx=window) as server:
        found = await tried_provider(server, monkeypatch)
    (failed,) = failures(found)
    assert "OLLAMA_CONTEXT_LENGTH" in found[failed].fix


async def examined(simulator, referees=("fit",), blind=None, **tables):
    urls = {name: (blind if name == "blind" else simulator).url for name in ("default", *referees)}
    endpoints = {name: {"base_url": url, "model": name} for name, url in urls.items()}
    flags = {"endpoints": endpoints, "gate": {"referees": referees}, "run": {"offline": True}}
    models_only = [check for check in doctor.CHECKS if check.needs_settings]  # TeX is the slow part.
    with patch.object(doctor, "CHECKS", models_only):
        return await examine(None, Path(), None, {}, flags | tables)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("referees", "screened", "panel"),
    [(("blind",), ["failure"], "warning"), (("blind", "fit"), ["warning", "ok"], "ok")],
)
async def test_a_barred_referee_is_a_failure_only_when_no_fit_one_remains(referees, screened, panel):
    with Simulator(latency=0) as simulator, Simulator(latency=0, miss_rate=1) as blind:
        found = await examined(simulator, referees, blind)
    assert [d.status for d in found if d.check == "screening"] == screened
    assert [d.endpoint for d in found if d.check == "exchange"] == ["default", *referees]
    assert (by_name(found)["panel"].status, "by blind models" in by_name(found)["panel"].message) == (
        panel,
        True,
    )


@pytest.mark.slow
async def test_a_failed_call_does_not_count_against_a_referee():
    with Simulator(latency=0, miss_rate=1, faults=[{"kind": "rejected", "role": "referee"}]) as simulator:
        screening = by_name(await examined(simulator, retries={"first_wait": "0.01s"}))["screening"]
    assert (screening.status, "no verdict on 4" in screening.message) == ("warning", True)


@pytest.mark.slow
async def test_a_referee_that_reasons_past_the_doctors_own_caps_is_still_screened():
    with Simulator(latency=0, reasoning_size=24_000, miss_rate=1) as simulator:
        screening = by_name(await examined(simulator))["screening"]
    assert screening.status == "failure"
    assert min(cost.usage.output_tokens for cost in screening.costs) > 4096


@pytest.mark.slow
async def test_the_sandbox_is_really_run(monkeypatch):
    if why := doctor_gate.why_unavailable():
        pytest.skip(why)
    assert (await doctor_gate.try_sandbox(Settings())).status == "ok"
    assert (await doctor_gate.try_sandbox(Settings(tools={"timeout": "0.01s"}))).status == "failure"
    monkeypatch.setattr(doctor_gate, "why_unavailable", lambda: "No Landlock.")
    assert (await doctor_gate.try_sandbox(Settings())).fix == "No Landlock."


@pytest.mark.slow
async def test_each_catalogue_is_asked_and_none_when_offline():
    with Catalogues() as catalogues:
        offline = Settings(literature=catalogues.settings, run={"offline": True})
        assert "Offline" in (await doctor_gate.try_literature(offline, {}))[0].message
        assert catalogues.requests == []
        catalogues.script["crossref"].append(Reply(403))
        found = await doctor_gate.try_literature(Settings(literature=catalogues.settings), {})
    assert [d.status for d in found] == ["ok", "warning", "ok", "ok"]
    assert "Crossref" in found[1].message


@pytest.mark.parametrize(
    ("url", "key", "warned"),
    [
        ("http://node/v1", KEY, True),
        ("http://node/v1", "", False),
        ("https://node/v1", KEY, False),
        ("http://127.0.0.1/v1", KEY, False),
    ],
)
def test_a_key_on_plain_http_is_a_warning_only_across_a_network(url, key, warned):
    endpoint = Endpoint(base_url=url, model="m", api_key=key)
    found = judge_access(Probe("default", url, ReplicaInfo(outcome=Outcome.OK), endpoint), endpoint)
    assert ("encryption" in by_name(found)) is warned


@pytest.mark.parametrize(("megabytes", "status"), [(100, "failure"), (1000, "warning"), (9000, "ok")])
def test_disk_and_memory_are_judged_by_what_is_free(monkeypatch, megabytes, status):
    free = SimpleNamespace(free=megabytes * 10**6, available=megabytes * 10**6)
    monkeypatch.setattr("shutil.disk_usage", lambda _: free)
    monkeypatch.setattr("psutil.virtual_memory", lambda: free)
    monkeypatch.setattr(doctor_machine, "_CGROUP_LIMITS", ())
    assert doctor_machine.try_disk(Path("new/out")).status == status
    assert doctor_machine.try_memory(Settings(), None).status == status
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    ("script", "status"),
    [(plain(200, 0), "ok"), (plain(401, {}), "failure"), (plain(429, {}, retry_after=60), "ok")],
)
async def test_the_users_prefect_server_must_accept_the_login(script, status):
    async with scripted(routes={"/v1/flows/count": script}) as server:
        environ = {"PREFECT_API_URL": server.url.replace("//", "//me:hunter2@")}
        diagnosis = await doctor_machine.try_prefect(Settings(), environ)
    assert diagnosis.status == status
    assert "hunter2" not in repr(diagnosis)


@pytest.mark.slow
@pytest.mark.parametrize("preset", [[], ["--preset", "smoke"]])
def test_the_command_passes_on_the_simulator_labels_it_and_counts_its_tokens(preset):
    Path("p.tex").write_text("Prove it.")
    with Simulator(latency=0, api_key=KEY) as simulator:
        done = command("p.tex", "--json", *preset, env=simulator.env)
        served = simulator.served()
        text = command(*preset, "--no-screening", env=simulator.env).stdout
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"], report["simulated"]) == (0, True, True)
    passed = {check["check"] for check in report["checks"] if check["status"] == "ok"}
    assert passed >= {"input", "tex", "exchange", "reasoning", "usage", "cache", "cap", "long_prompt"}
    assert preset or passed >= {"tools", "screening"}
    for name in ("input_tokens", "cached_tokens", "output_tokens"):
        assert report["spent"][name] == sum(row["usage"][name] for row in served) > 0
    assert "SIMULATED" in text
    assert "blatantly" not in text
    assert KEY not in text + done.stdout + done.stderr


@pytest.mark.slow
def test_many_faults_at_once_are_each_reported_and_hide_nothing():
    Path("prompts").mkdir()
    Path("prompts/solve.j2").write_text(r"{{ problme | quoted }} \def\x{#1}")
    Path("qedflow.toml").write_text('[run]\nstrategy = "rlrc"\nprompts = "prompts"')
    with (
        Simulator(latency=0, api_key=KEY) as good,
        Simulator(latency=0, api_key="another") as locked,
        Simulator(latency=0, faults=[{"kind": "queue_full"}]) as full,
        socket.socket() as closed,
    ):
        closed.bind(("127.0.0.1", 0))
        dead = f"http://127.0.0.1:{closed.getsockname()[1]}/v1"
        env = good.env | {"QEDFLOW_BASE_URL": ",".join([dead, locked.url, full.url, good.url]), "PATH": ""}
        done = command("absent.json", "--out", "qedflow.toml/out", "--json", env=env)
    checks = json.loads(done.stdout)["checks"]
    failed = {(check["check"], check["replica"]) for check in checks if check["status"] == "failure"}
    assert done.returncode == 1
    assert failed == {
        *((name, None) for name in ("input", "strategy", "prompts", "tex", "disk")),
        *(("reachable", dead), ("key", locked.url), ("exchange", full.url)),
    }
    assert "Did you mean problem?" in done.stdout
    assert ("cache", good.url, "ok") in {(c["check"], c["replica"], c["status"]) for c in checks}


@pytest.mark.slow
def test_a_bad_configuration_exits_2_with_a_suggestion_and_the_machine_is_still_tried():
    Path("qedflow.toml").write_text('[run]\ndeadlin = "1h"')
    done = command()
    assert done.returncode == 2
    assert "Did you mean run.deadline?" in done.stdout
    assert "usual packages compiles" in done.stdout


@pytest.mark.slow
async def test_replicas_are_tried_together_and_a_silent_one_is_given_up_on():
    together = asyncio.Barrier(2)
    routes = {"/v1/models": lambda _: [together.wait(), *plain(200, {"data": [{"id": "m"}]})]}
    async with scripted([HANG], routes) as one, scripted([HANG], routes) as other:
        environ = {"QEDFLOW_BASE_URL": f"{one.url},{other.url}", "QEDFLOW_MODEL": "m"}
        flags = {"timeouts": {"first_token": "0.3s"}, "run": {"offline": True}}
        found = await examine(None, Path(), None, environ, flags)
    assert ["first_token_timeout" in d.message for d in found if d.check == "exchange"] == [True, True]
    assert "was not screened" in by_name(found)["screening"].message


@pytest.mark.slow
async def test_a_check_that_breaks_is_one_failure_among_the_results(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: 1 / 0)
    found = by_name(await examine(None, Path(), None, {}, {}))
    assert (found["memory"].status, found["tex"].status) == ("failure", "ok")


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["rlcr", "portfolio"])
async def test_the_first_releases_prompts_pass_and_render_with_a_warning_of_what_they_lack(
    tmp_path, strategy
):
    with tarfile.open(Path(__file__).parents[1] / "support/released/prompts.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    script = {"*/referee1": OBJECTION}
    bench = scripted_bench(tmp_path, script, run={"prompts": tmp_path / "prompts", "strategy": strategy})
    context = doctor.DoctorContext(bench.settings, {}, tmp_path, 1, bench.transport)
    *warnings, last = await next(check for check in doctor.CHECKS if check.name == "prompts").run(context)
    assert (last.status, {it.status for it in warnings}) == ("ok", {"warning"})
    assert any("no lemma is tested" in it.message for it in warnings)
    assert (await bench.work()).stop == "accepted"


async def test_the_sandboxs_self_test_holds_up_no_other_check(monkeypatch):
    threads = []
    monkeypatch.setattr(doctor, "CHECKS", [check for check in doctor.CHECKS if check.name == "landlock"])
    monkeypatch.setattr(
        doctor_machine.running, "why_unavailable", lambda: threads.append(threading.get_ident())
    )
    await examine(None, Path(), None, {}, {})
    assert threads and threading.get_ident() not in threads


@pytest.mark.parametrize(
    ("version", "named"), [(0, "Python, algebra, Lean and agents are off"), (2, "cannot run")]
)
def test_the_doctor_says_what_is_off_without_the_sandbox(monkeypatch, version, named):
    monkeypatch.setattr(doctor_machine.landlock, "abi_version", lambda: version)
    monkeypatch.setattr(doctor_machine.running, "why_unavailable", lambda: "The cause.")
    found = doctor_machine.try_landlock()
    assert named in found.message and found.fix == "The cause."
