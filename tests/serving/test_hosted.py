"""Hosted models through the real client library, against stand-ins for the providers."""

import asyncio
import socket
import subprocess
import sys
from contextlib import ExitStack, aclosing
from dataclasses import replace

import pytest
from providers import Anthropic, Bedrock, DeepSeek, Gemini, Ollama, OpenAI, OpenRouter, Said
from providers.server import Refusal, Stream
from running import (
    LIGHT_GATE,
    PLAIN,
    QUICK_ALGEBRA,
    WITHOUT_PREFECT,
    Command,
    qedflow,
    results,
    token_log,
    write_problems,
)
from simulation import Simulator
from workbench import Workbench

from qedflow.core.chat import Image, Message, Outcome, StreamProgress
from qedflow.core.clock import SystemClock
from qedflow.core.config.loading import load_settings
from qedflow.core.journal.records import Stop
from qedflow.core.ports import Execution
from qedflow.serving.transport.attempt import ReplyTimer
from qedflow.serving.transport.http import HttpTransport
from qedflow.tasks.desk import make_request
from qedflow.tasks.toolbox import PYTHON

pytestmark = pytest.mark.slow

PAID = [OpenAI, Anthropic, Gemini, Bedrock, OpenRouter, DeepSeek]
ALL = [*PAID, Ollama]
WITH_PYTHON = {name: value for name, value in LIGHT_GATE.items() if "PYTHON" not in name}
QUESTION = Message(role="user", content="Prove that there are infinitely many primes. " * 200)
ANSWER = Said("There are.", "Suppose not.")


@pytest.fixture
def start(monkeypatch):
    with ExitStack() as stack:

        def start(provider, **options):
            server = stack.enter_context(provider(**options))
            for name, value in server.env.items():  # boto3 reads its login from the process.
                monkeypatch.setenv(name, value)
            return server

        yield start


class Calculator:
    async def run(self, code, job):
        return Execution(output="42")


def workbench(root, server, **settings):
    bench = Workbench(root, WITH_PYTHON | server.env | {"QEDFLOW_MODEL": server.spec}, **settings)
    bench.ports = {"sandbox": Calculator()}
    return bench


async def send(server, *messages, progress=None, tools=(), env=None, **flags):
    settings = load_settings(None, server.env | {"QEDFLOW_MODEL": server.spec} | (env or {}), flags)
    endpoint = settings.endpoints["default"]
    request = make_request(settings, "p", "t", "review", "default", messages or [QUESTION], tools)
    async with aclosing(HttpTransport(settings.timeouts, SystemClock())) as transport:
        return await transport.send(endpoint, endpoint.base_url[0], request, progress or StreamProgress())


@pytest.mark.parametrize("provider", ALL)
async def test_a_problem_is_solved_with_tools_and_thinking_and_costed_to_the_cent(tmp_path, start, provider):
    server = start(provider, cache_minimum=64)
    bench = workbench(tmp_path, server)
    assert (await bench.work()).stop is Stop.ACCEPTED
    assert [request.refusal for request in server.requests if request.refusal] == []
    assert any(request.has_tool_result for request in server.requests)
    assert all(request.thinks for request in server.requests)
    attempts = bench.state.attempts
    assert len(attempts) == len(server.requests)
    assert sum(attempt.usd for attempt in attempts) == pytest.approx(server.bill(), abs=1e-6)
    assert sum(a.usage.output_tokens for a in attempts) == sum(r.tokens.output for r in server.requests)
    if provider is not Ollama:
        assert server.bill() > 0
        assert sum(attempt.usage.cached_tokens for attempt in attempts) > 0


@pytest.mark.parametrize("provider", ALL)
def test_a_kill_in_mid_conversation_keeps_the_signed_reasoning(tmp_path, start, provider):
    server = start(provider)
    held = server.fail_next("hold", role="solve", after_tool=True)
    run = ("run", write_problems(tmp_path, "p"), "--out", "out", "--model", server.spec)
    with Command(tmp_path, *run, env=WITHOUT_PREFECT | WITH_PYTHON) as killed:
        assert held.reached.wait(120), killed.output
    code, output = qedflow(tmp_path, "resume", "out", env=WITHOUT_PREFECT)
    assert (code, results(tmp_path / "out")["p"]["answer"]) == (0, "accepted"), output
    first, lost, again = server.requests[:3]
    assert first.task != lost.task == again.task
    assert again.body == lost.body and again.has_tool_result and not again.refusal
    assert len([request for request in server.requests if request.task == first.task]) == 1


@pytest.mark.parametrize("provider", PAID)
@pytest.mark.parametrize(
    ("fault", "outcomes"),
    [
        ("rate_limited", {Outcome.RATE_LIMITED}),
        ("overloaded", {Outcome.SERVER_ERROR}),
        ("no_credit", {Outcome.NO_CREDIT}),
        ("error_event", {Outcome.SERVER_ERROR, Outcome.SERVER_INTERRUPTED}),
        ("length", {Outcome.LENGTH}),
        ("refusal", {Outcome.FILTERED}),
    ],
)
async def test_each_fault_is_one_attempt_with_its_own_outcome(start, provider, fault, outcomes):
    server = start(provider, script=lambda _: ANSWER)
    server.fail_next(fault)
    exchange = await send(server)
    assert exchange.outcome in outcomes, exchange.detail
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("provider", "fault", "outcome"),
    [
        (OpenAI, "invalid_prompt", Outcome.SERVER_ERROR),
        (OpenRouter, "busy", Outcome.RATE_LIMITED),
        (OpenRouter, "afford", Outcome.CAP_TOO_HIGH),
        (Bedrock, "access_denied", Outcome.UNAUTHORIZED),
    ],
)
async def test_a_providers_own_refusals_are_sorted_by_what_helps(start, provider, fault, outcome):
    server = start(provider)
    server.fail_next(fault)
    assert (await send(server)).outcome is outcome


@pytest.mark.parametrize("provider", PAID)
async def test_a_lower_cap_and_a_smaller_window_are_named(start, provider):
    capped = await send(start(provider, output_cap=32_000))
    assert (capped.outcome, capped.output_limit) == (Outcome.CAP_TOO_HIGH, 32_000), capped.detail
    small = await send(start(provider, window=1_000), sampling={"max_tokens": 500})
    assert small.outcome is Outcome.CONTEXT_OVERFLOW, small.detail


@pytest.mark.parametrize("provider", [provider for provider in ALL if provider is not OpenAI])
async def test_a_dropped_stream_is_no_reply_and_reports_no_usage(start, provider):
    server = start(provider, script=lambda _: ANSWER)
    server.fail_next("drop")
    exchange = await send(server)
    assert (exchange.outcome, exchange.usage.output_tokens) == (Outcome.NO_FINISH_REASON, None)


@pytest.mark.parametrize("provider", [provider for provider in ALL if provider is not OpenAI])
async def test_a_stream_that_a_gateway_closes_neatly_halfway_is_no_reply(start, provider):
    class Closing(provider):
        def stream(self, request):
            opening, middle, _ = self.frames(request)
            return Stream(request, opening, lambda: middle[:-2])

    assert (await send(start(Closing, script=lambda _: ANSWER))).outcome is Outcome.NO_FINISH_REASON


async def test_a_stop_that_the_maker_calls_its_token_limit_is_no_reply(start):
    class Relabelling(OpenRouter):
        def frames(self, request):
            whole = b'"finish_reason": "stop"'
            cut = whole + b', "native_finish_reason": "MAX_TOKENS"'
            return [[frame.replace(whole, cut) for frame in part] for part in super().frames(request)]

    assert (await send(start(Relabelling, script=lambda _: ANSWER))).outcome is Outcome.LENGTH


@pytest.mark.parametrize("provider", [OpenRouter, DeepSeek])
@pytest.mark.parametrize("name", ["Authorization", "authorization"])
async def test_what_is_set_for_openai_reaches_no_other_provider(start, monkeypatch, provider, name):
    monkeypatch.setenv("OPENAI_ORG_ID", "private")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"Gateway-Key: private\n{name}: Bearer private")
    server = start(provider, script=lambda _: ANSWER)
    assert (await send(server)).outcome is Outcome.OK
    assert "private" not in str(server.seen[-1].headers)


async def test_bedrocks_refusal_is_told_in_its_own_words(start):
    server = start(Bedrock)
    server.fail_next("access_denied")
    detail = (await send(server)).detail
    assert "(AccessDeniedException)" in detail and "{" not in detail


def test_a_process_exits_while_bedrock_has_yet_to_answer(start):
    program = """
import asyncio, os
from qedflow.core.chat import Message, StreamProgress
from qedflow.core.clock import SystemClock
from qedflow.core.config.loading import load_settings
from qedflow.serving.transport.http import HttpTransport
from qedflow.tasks.desk import make_request
settings = load_settings(None, os.environ, {"timeouts": {"first_token": "1s"}})
request = make_request(settings, "p", "t", "review", "default", [Message(role="user", content="?")], ())
endpoint, transport = settings.endpoints["default"], HttpTransport(settings.timeouts, SystemClock())
print(asyncio.run(transport.send(endpoint, endpoint.base_url[0], request, StreamProgress())).outcome)
"""
    server = start(Bedrock)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        address = {"AWS_ENDPOINT_URL_BEDROCK_RUNTIME": f"http://127.0.0.1:{mute.getsockname()[1]}"}
        env = server.env | address | {"QEDFLOW_MODEL": server.spec}
        ended = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, timeout=40)
    assert ended.stdout.strip() == b"first_token_timeout", ended.stderr


class OpenAIWithoutReplay(OpenAI):
    def route(self, incoming):
        if incoming.query.get("stream") == "true":
            raise Refusal(400, {"error": {"message": "This response is too old to be streamed."}})
        return super().route(incoming)


class OpenAIWithoutBackground(OpenAI):
    def route(self, incoming):
        if incoming.body.get("background"):
            raise Refusal(400, {"error": {"message": "Unknown parameter: 'background'."}})
        return super().route(incoming)


async def test_a_gateway_without_background_responses_is_asked_without(start):
    server = start(OpenAIWithoutBackground)
    assert (await send(server)).outcome is Outcome.OK
    assert server.requests[0].body["store"] is False


@pytest.mark.parametrize("provider", [OpenAI, OpenAIWithoutReplay])
async def test_openai_is_picked_up_again_after_a_drop_and_paid_once(start, provider):
    server = start(provider, script=lambda _: Said("There are.", "Hm.", (("python", {"code": "1"}),)))
    server.fail_next("drop")
    exchange = await send(server, tools=(PYTHON,))
    assert (exchange.outcome, exchange.message.content) == (Outcome.OK, "There are.")
    assert exchange.usage.output_tokens == server.requests[0].tokens.output and len(server.requests) == 1
    result = Message(role="tool", content="1", tool_call_id=exchange.message.tool_calls[0].id)
    assert (await send(server, QUESTION, exchange.message, result, tools=(PYTHON,))).outcome is Outcome.OK


async def test_hanging_up_on_openai_stops_its_background_response(start):
    server = start(OpenAI)
    held = server.fail_next("hold")
    sending = asyncio.create_task(send(server))
    await asyncio.to_thread(held.reached.wait, 60)
    await asyncio.sleep(1)  # For the response's id to arrive.
    sending.cancel()
    await asyncio.wait([sending])
    assert server.requests[0].cancelled


@pytest.mark.parametrize("provider", ALL)
async def test_silent_thinking_is_waited_for_unless_the_user_set_a_limit(start, monkeypatch, provider):
    allowed = []
    allow = ReplyTimer.allow
    monkeypatch.setattr(ReplyTimer, "allow", lambda timer, s: (allowed.append(s), allow(timer, s))[1])
    server = start(provider, script=lambda _: ANSWER)
    server.fail_next("silent", seconds=0.3)
    assert (await send(server)).outcome is Outcome.OK
    assert allowed[0] > 3600
    server.fail_next("silent", seconds=60)
    cut = await send(server, timeouts={"first_token": "0.3s", "idle": "0.3s"})
    assert cut.outcome in (Outcome.FIRST_TOKEN_TIMEOUT, Outcome.IDLE_TIMEOUT)


@pytest.mark.parametrize("provider", [OpenAI, Anthropic, Gemini, OpenRouter, DeepSeek])
async def test_a_wrong_key_is_found_before_any_call_and_never_shown(start, provider):
    server = start(provider)
    variable = next(name for name in server.env if name.endswith("_KEY"))
    env = server.env | {"QEDFLOW_MODEL": server.spec}
    right, wrong = (
        load_settings(None, env | more).endpoints["default"]
        for more in ({}, {variable: "sk-wrong-0123456789"})
    )
    async with aclosing(HttpTransport(load_settings(None, {}).timeouts, SystemClock())) as transport:
        assert (await transport.describe(right, right.base_url[0])).outcome is Outcome.OK
        assert (await transport.describe(wrong, wrong.base_url[0])).outcome is Outcome.UNAUTHORIZED
    refused = await send(server, env={variable: "sk-wrong-0123456789"})
    assert refused.outcome is Outcome.UNAUTHORIZED and "0123456789" not in refused.detail


@pytest.mark.parametrize("provider", ALL)
async def test_a_provider_that_is_down_is_unreachable(start, provider):
    with provider() as server:
        start(provider)
    exchange = await send(server)
    assert exchange.outcome is Outcome.UNREACHABLE and "refused" in exchange.detail


async def test_reasoning_that_a_provider_no_longer_knows_is_left_out(start):
    said = Said("", "Try it.", (("python", {"code": "1"}),))
    reply = (await send(start(OpenAI, script=lambda _: said), tools=(PYTHON,))).message
    result = Message(role="tool", content="1", tool_call_id=reply.tool_calls[0].id)
    other_account = start(OpenAI)
    assert (await send(other_account, QUESTION, reply, result, tools=(PYTHON,))).outcome is Outcome.OK
    assert [bool(request.refusal) for request in other_account.requests] == [True, False]


async def test_bedrock_takes_an_api_key_in_place_of_a_login(start):
    server = start(Bedrock)
    await send(server, env={"AWS_BEARER_TOKEN_BEDROCK": "bedrock-key"})
    assert server.seen[-1].headers["authorization"] == "Bearer bedrock-key"


async def test_a_conversation_moves_to_another_provider(start):
    said = Said("", "Try it.", (("python", {"code": "1"}),))
    reply = (await send(start(Anthropic, script=lambda _: said), tools=(PYTHON,))).message
    result = Message(role="tool", content="1", tool_call_id=reply.tool_calls[0].id)
    for provider in (OpenAI, Ollama):
        moved = await send(start(provider), QUESTION, reply, result, tools=(PYTHON,))
        assert moved.outcome is Outcome.OK, moved.detail


async def test_the_readers_of_one_manuscript_share_its_cache(start):
    server = start(Anthropic, script=lambda _: ANSWER)
    for lens in ("as a whole", "lemma by lemma"):
        text = f"<manuscript>{QUESTION.content}</manuscript>\nRead it {lens}."
        exchange = await send(server, Message(role="user", content=text))
    assert exchange.usage.cached_tokens > 0.9 * exchange.usage.input_tokens


@pytest.mark.parametrize("window", [1_024, 2_260])
async def test_ollama_gives_no_reply_that_outgrew_its_context(start, window):
    exchange = await send(start(Ollama, num_ctx=window, script=lambda _: Said("There are. " * 30)))
    assert exchange.outcome is Outcome.PROMPT_TRUNCATED
    assert "OLLAMA_CONTEXT_LENGTH" in exchange.detail


def test_a_run_that_names_no_provider_loads_none_of_the_library(tmp_path):
    with Simulator(latency=0) as simulator:
        env = PLAIN | simulator.env | {"PYTHONPROFILEIMPORTTIME": "1"}
        code, output = qedflow(tmp_path, "run", write_problems(tmp_path, "p"), "--out", "out", env=env)
    imported = output + (tmp_path / "out/state/logs/problems.log").read_text()
    assert code == 0 and "qedflow.serving.transport.http" in imported
    assert not [name for name in ("pydantic_ai", "genai_prices", "anthropic", "openai") if name in imported]


def thinking_at_length(provider):
    """So that a problem which the simulated model cannot solve reaches its budget, as with a real one."""

    class Thinking(provider):
        def _simulate(self, request):
            return replace(super()._simulate(request), hidden_tokens=20_000)

    return Thinking


@pytest.mark.optin
@pytest.mark.timeout(900)
def test_the_batch_3_problems_run_at_the_defaults_on_two_providers(tmp_path, start, public_data):
    worker, referee = start(thinking_at_length(Anthropic)), start(thinking_at_length(OpenAI))
    models = ("--model", worker.spec, "--referee", referee.spec)
    with Command(tmp_path, "run", public_data / "batch-3/input.json", "--out", "out", *models) as run:
        assert run.finish(800) == 0, run.output
    entries, log = results(tmp_path / "out").values(), token_log(tmp_path / "out")
    assert [entry["state"] for entry in entries] == ["finished"] * 10
    assert all(entry["answer"] == "accepted" or "budget" in entry["reason"] for entry in entries)
    assert not [request.refusal for request in worker.requests + referee.requests if request.refusal]
    assert {request.role for request in referee.requests} <= {"referee", "adjudicate"}
    whole = {(row["problem"], row["task"]) for row in log if row["outcome"] == "ok"}
    billed = sum(s.cost(r) for s in (worker, referee) for r in s.requests if (r.problem, r.task) in whole)
    assert sum(row["usd"] for row in log if row["outcome"] == "ok") == pytest.approx(billed, abs=0.005)
    assert "At most $1,320.00 will be spent" in run.output and worker.bill() + referee.bill() < 1320


def test_the_doctor_tries_the_model_and_the_referee(tmp_path, start):
    worker, referee = start(Gemini), start(DeepSeek)
    models = ("--model", worker.spec, "--referee", referee.spec)
    referee.fail_next("no_credit", times=100)
    code, output = qedflow(tmp_path, "doctor", *models, "--no-screening", env=WITHOUT_PREFECT | QUICK_ALGEBRA)
    assert code == 1 and "credit" in output and "At most $" in output, output
    assert any(request.has_tool_result for request in worker.requests)


async def test_a_redirect_is_not_followed_and_names_its_target(start):
    class Moved(Anthropic):
        def route(self, incoming):
            raise Refusal(307, {}, {"Location": "http://127.0.0.1:9/v1/messages"})

    exchange = await send(start(Moved))
    assert exchange.outcome is Outcome.NOT_FOUND and "127.0.0.1:9" in exchange.detail


def tables_in(value):
    if isinstance(value, dict):
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from tables_in(inner)


IMAGE = Image(media_type="image/png", sha256="", data="aGVsbG8h")
IMAGE_FORMS = {
    OpenAI: {"type": "input_image", "image_url": IMAGE.url},
    Anthropic: {"type": "base64", "media_type": "image/png", "data": IMAGE.data},
    Gemini: {"data": IMAGE.data},
    Bedrock: {"format": "png", "source": {"bytes": IMAGE.data}},
    OpenRouter: {"type": "image_url", "image_url": {"url": IMAGE.url}},
    Ollama: {"type": "image_url", "image_url": {"url": IMAGE.url}},
}


@pytest.mark.parametrize("provider", IMAGE_FORMS)
async def test_an_image_is_sent_in_each_providers_own_form(start, provider):
    server = start(provider)
    await send(server, QUESTION.model_copy(update={"images": (IMAGE,)}))
    sent = tables_in([incoming.body for incoming in server.seen])
    assert any(IMAGE_FORMS[provider].items() <= table.items() for table in sent)
