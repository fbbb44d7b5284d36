"""The local model's life cycle. Without --optin, stand-ins play the hub's client and the server."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import threading
from importlib.util import find_spec
from pathlib import Path

import httpx
import psutil
import pytest
from providers import Anthropic
from scripted_model import scripted_bench

from qedflow.cli.demo import LOCAL_SETTINGS
from qedflow.core.chat import Message, Outcome, Request, StreamProgress
from qedflow.core.clock import SystemClock
from qedflow.core.config.settings import Endpoint, Timeouts
from qedflow.prompts.library import Prompts
from qedflow.serving.local import MODELS, LocalModelError, choose_model, serve_model
from qedflow.serving.transport.http import HttpTransport
from qedflow.tasks.check.screening import screen_referees
from qedflow.tasks.replies import read_review

HUB = """
from pathlib import Path
def snapshot_download(name, allow_patterns):
    if "SmolLM2" not in name:
        raise OSError("not on this hub")
    Path("model.safetensors").touch()
    return "."
"""
SERVER = """
import json, os, subprocess, sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Event

if sys.argv[2] == "broken":
    sys.exit("the weights are damaged")
engine = subprocess.Popen([sys.executable, "-c", "import signal; signal.pause()"])
Path("pids.json").write_text(json.dumps([os.getpid(), engine.pid]))

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"data": [{"id": sys.argv[2]}]}).encode())

    def do_POST(self):
        Path("called").touch()
        Event().wait()

host, port = (sys.argv[sys.argv.index(flag) + 1] for flag in ("--host", "--port"))
ThreadingHTTPServer((host, int(port)), Handler).serve_forever()
"""


@pytest.fixture
def stand_ins(tmp_path, monkeypatch):
    files = {
        "torch.py": "",
        "huggingface_hub.py": HUB,
        "transformers/__init__.py": "",
        "transformers/cli/transformers.py": SERVER,
    }
    for name, text in files.items():
        path = tmp_path / "stand-ins" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "stand-ins"), prepend=os.pathsep)


def assert_ends(pids):
    for pid in pids:
        for _ in range(300):
            try:
                process = psutil.Process(pid)
                if process.status() == psutil.STATUS_ZOMBIE:
                    break
            except psutil.NoSuchProcess:
                break
            threading.Event().wait(0.1)
        else:
            process.kill()
            pytest.fail(f"process {pid} was left running")


def server_pids():
    return json.loads(Path("pids.json").read_text())


def refuse(*names):
    def fetch(name):
        if name in names:
            raise LocalModelError("the hub answered HTTP 403")

    return fetch


def test_the_default_model_is_taken_when_it_can_be_had():
    choice = choose_model(fetch=refuse())
    assert (choice.name, choice.passed_over) == (MODELS[0], {})


def test_a_refused_default_falls_back_to_smollm2_and_keeps_the_reason():
    choice = choose_model(fetch=refuse(MODELS[0]))
    assert "SmolLM2" in choice.name
    assert choice.passed_over == {MODELS[0]: "the hub answered HTTP 403"}


def test_when_no_model_can_be_had_the_error_names_each_and_a_way_out():
    with pytest.raises(LocalModelError) as caught:
        choose_model(fetch=refuse(*MODELS))
    assert all(word in str(caught.value) for word in (*MODELS, "HTTP 403", "QEDFLOW_BASE_URL"))


def test_both_replies_that_the_short_review_prompt_offers_can_be_read():
    prompts = Prompts(Path(LOCAL_SETTINGS["QEDFLOW_RUN__PROMPTS"]))
    offered = prompts.render("review", problem="P", manuscript="M").splitlines()[-2:]
    assert [read_review(line).verdict.passes for line in offered] == [False, True]


@pytest.mark.slow
@pytest.mark.parametrize(("line", "passes"), [(-1, True), (-2, False)])
async def test_a_model_that_copies_the_offered_replies_is_understood_and_accepts_nothing(
    tmp_path, line, passes
):
    def copy(request):
        return request.messages[-1].content.splitlines()[-1 if request.role == "clauses" else line]

    def pass_it(request):
        return request.messages[-1].content.splitlines()[-1]

    script = {"*/review": pass_it, "*/scope": pass_it, "clauses": copy, "*/gate/*": copy}
    bench = demo_bench(tmp_path, script)
    reason = (await bench.work()).reason
    assert bench.entry.answer == "blank" and ("found 0 of 6 planted flaws" in reason) == passes
    assert {attempt.outcome for attempt in bench.state.attempts} == {"ok"}
    roles = {"solve", "review", "referee"} | ({"clauses", "scope", "plant"} if passes else {"adjudicate"})
    assert {request.role for request in bench.requests} == roles


async def test_the_demo_spends_few_tokens_on_screening_a_model_that_loops(tmp_path):
    bench = demo_bench(tmp_path, {"*": Outcome.LENGTH})
    async with bench.desk() as desk:
        await screen_referees(desk.client)
    assert 0 < sum(request.max_tokens for request in bench.requests) <= 600


def demo_bench(root, script):
    bench = scripted_bench(root, script)
    bench.environment = bench.environment | LOCAL_SETTINGS
    bench.configure(preset="smoke")
    return bench


def test_the_server_and_its_child_stop_when_the_block_is_interrupted(stand_ins, tmp_path):
    with pytest.raises(KeyboardInterrupt), serve_model("tiny", tmp_path / "log") as server:
        assert server.base_url.startswith("http://127.0.0.1:")
        assert httpx.get(f"{server.base_url}/models").json() == {"data": [{"id": "tiny"}]}
        raise KeyboardInterrupt
    assert_ends(server_pids())


@pytest.mark.slow
def test_a_server_that_dies_at_the_start_is_reported_with_its_last_words(stand_ins, tmp_path):
    with pytest.raises(LocalModelError, match="weights are damaged"), serve_model("broken", tmp_path / "log"):
        pytest.fail("a dead server was handed out")


@pytest.mark.slow
@pytest.mark.parametrize("source", ["file", "variables"])
def test_an_endpoint_that_was_not_agreed_to_gets_no_call_from_the_local_run(stand_ins, monkeypatch, source):
    monkeypatch.setenv("QEDFLOW_PREFECT__ENABLED", "false")
    monkeypatch.setenv("QEDFLOW_CONSOLE__ENABLED", "false")
    Path("one.tex").write_text("Prove that $1+1=2$.")
    with Anthropic() as paid:
        for name, value in paid.env.items():
            monkeypatch.setenv(name, value)
        if source == "file":
            Path("qedflow.toml").write_text(f'[endpoints.default]\nmodel = "{paid.spec}"\n')
        else:
            monkeypatch.setenv("QEDFLOW_ENDPOINTS__PAID__MODEL", paid.spec)
            monkeypatch.setenv("QEDFLOW_ROLES__SOLVE__ENDPOINT", "paid")
        demo = subprocess.Popen(
            [sys.executable, "-m", "qedflow", "demo", "one.tex"], stdin=subprocess.DEVNULL
        )
        try:
            while not Path("called").exists() and not paid.seen:
                assert demo.poll() is None
                threading.Event().wait(0.1)
        finally:
            demo.terminate()
            demo.wait()
    assert not paid.seen


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda stop: stop.name)
def test_a_stopped_demo_has_named_its_model_and_leaves_no_process(stand_ins, monkeypatch, stop):
    monkeypatch.setenv("QEDFLOW_PREFECT__ENABLED", "false")
    Path("one.json").write_text(json.dumps([{"id": "sum", "latex": "Prove that $1+1=2$."}]))
    command = [
        sys.executable,
        "-m",
        "qedflow",
        "demo",
        "one.json",
        "--use",
        "local",
        "--",
        "--out",
        "answers",
    ]
    with Path("said").open("w") as output:
        demo = subprocess.Popen(
            command, stdout=output, stderr=output, preexec_fn=lambda: signal.signal(stop, signal.SIG_DFL)
        )
    try:
        while not Path("called").exists():
            assert demo.poll() is None, Path("said").read_text()
            threading.Event().wait(0.1)
        started = [child.pid for child in psutil.Process(demo.pid).children(recursive=True)]
    finally:
        demo.send_signal(stop)
        demo.wait()

    assert demo.returncode == 128 + stop
    assert set(server_pids()) < set(started)
    assert_ends(started)
    said = Path("said").read_text()
    assert f"Could not get {MODELS[0]}: not on this hub" in said
    assert f"Starting {MODELS[1]} (the fallback)" in said
    assert "expect blanks" in said
    assert Path("answers/sum.tex").is_file()


@pytest.mark.optin
@pytest.mark.slow
async def test_a_real_model_streams_three_capped_replies_at_once_to_our_client(tmp_path):
    if not find_spec("transformers"):
        pytest.skip("needs the extra 'local'")

    def ask(number):
        message = Message(role="user", content=f"Prove in detail that {number} is prime.")
        return Request(
            problem="p", task="t", role="solve", messages=(message,), max_tokens=8, reasoning_effort="none"
        )

    transport = HttpTransport(Timeouts(), SystemClock())
    with serve_model(choose_model().name, tmp_path / "log") as server:
        endpoint = Endpoint(base_url=server.base_url, model=server.model)
        described = await transport.describe(endpoint, server.base_url)
        calls = (transport.send(endpoint, server.base_url, ask(n), StreamProgress()) for n in (5, 7, 11))
        exchanges = await asyncio.gather(*calls)
        await transport.aclose()

    assert described.models == (server.model,)
    for exchange in exchanges:
        assert (exchange.outcome, exchange.usage.output_tokens) == (Outcome.LENGTH, 8)
        assert exchange.message.content.strip()
        assert exchange.usage.input_tokens > 8
    with pytest.raises(httpx.ConnectError):
        httpx.get(f"{server.base_url}/models")
