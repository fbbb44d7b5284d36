"""The local model's life cycle. Without --optin, stand-ins play the hub's client and the server."""

import asyncio
import json
import os
import pty
import re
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
from scripted_model import PASS, scripted_bench, tasks, verdict

from qedflow.cli.demo import LOCAL_SETTINGS
from qedflow.core.chat import Message, Outcome, Request, StreamProgress
from qedflow.core.clock import SystemClock
from qedflow.core.config.settings import Endpoint, Timeouts
from qedflow.flows.console.access import SECRET_HEADER
from qedflow.serving.local import DEFAULT_MODEL, LocalModelError, download, serve_model
from qedflow.serving.transport.http import HttpTransport
from qedflow.tasks.check.screening import screen_referees

EXAMPLES = Path(__file__).parents[2] / "examples"
DEMO = [sys.executable, "-m", "qedflow", "demo"]
PROOF = "Write $n = 2k$. Then $n^2 = 2(2k^2)$."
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
        if not Path("replies.json").exists():
            Event().wait()
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][-1]["content"]
        reply = next(it for cue, it in json.loads(Path("replies.json").read_text()) if cue in asked)
        chunk = {"choices": [{"index": 0, "delta": {"content": reply}, "finish_reason": "stop"}]}
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        self.wfile.write(f"data: {json.dumps(chunk)}\\n\\ndata: [DONE]\\n\\n".encode())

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


@pytest.mark.slow
def test_a_model_that_cannot_be_had_is_named_with_the_reason_and_a_way_out(stand_ins, monkeypatch):
    monkeypatch.setenv("QEDFLOW_LOCAL_MODEL", "nobody/nothing")
    command = [*DEMO, EXAMPLES / "even-square.tex", "--use", "local"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert "Could not download nobody/nothing: not on this hub" in done.stderr
    assert "QEDFLOW_BASE_URL" in done.stderr


@pytest.mark.parametrize(("own", "threads"), [(None, "1"), ("6", "6")])
def test_the_model_gets_one_thread_unless_the_user_says(stand_ins, tmp_path, monkeypatch, own, threads):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if own:
        monkeypatch.setenv("OMP_NUM_THREADS", own)
    with serve_model("tiny", tmp_path / "log"):
        assert psutil.Process(server_pids()[1]).environ()["OMP_NUM_THREADS"] == threads


@pytest.fixture
def passes_everything(stand_ins, monkeypatch):
    monkeypatch.setenv("QEDFLOW_PREFECT__ENABLED", "false")
    monkeypatch.setenv("QEDFLOW_CONSOLE__ENABLED", "false")
    review = f"{PASS}<assessment>Lovely\x1b[2J.</assessment>"
    Path("replies.json").write_text(json.dumps([("<assessment>", review), ("<verdict>", PASS), ("", PROOF)]))
    return [*DEMO, EXAMPLES / "problems.json", "--easy", EXAMPLES / "even-square.tex", "--use", "local"]


@pytest.mark.slow
@pytest.mark.parametrize(("only", "problem"), [([], "even-square"), (["--only", "prob-003"], "prob-003")])
def test_the_demo_ends_with_the_draft_its_review_and_why_it_is_not_accepted(passes_everything, only, problem):
    command = [*passes_everything, "--", "--out", "run", "--json", *only]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [(it["id"], it["answer"]) for it in json.loads(done.stdout)["problems"]] == [(problem, "blank")]
    said = " ".join(done.stderr.split())
    assert f'Draft {PROOF} TeX It compiled. Review The same model found no error. It wrote: "Lovely' in said
    assert re.search(r"Answer Blank\. .* passed 4 of 4 blatantly wrong proofs.* do not trust", said)
    assert "\x1b" not in said


@pytest.mark.slow
def test_on_a_terminal_it_opens_the_run_and_after_ctrl_c_offers_the_example(passes_everything):
    ours, theirs = pty.openpty()
    command = [*passes_everything, "--example", EXAMPLES / "run", "--", "--out", "run"]
    demo = subprocess.Popen(
        command,
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    os.close(theirs)

    def shown_until(words):
        shown = b""
        while words.encode() not in shown:
            shown += os.read(ours, 4096)
        return shown.decode()

    try:
        shown_until("Read this run in the console?")
        os.write(ours, b"\n")
        address, secret = re.search(r"(http://\S+)/enter#([\w-]+)", shown_until("Ctrl-C closes")).groups()
        page = httpx.get(f"{address}/r/run/", headers={SECRET_HEADER: secret}, timeout=60)
        assert "even-square" in page.text
        demo.send_signal(signal.SIGINT)
        shown_until("Open it in the console?")
        os.write(ours, b"n\n")
        assert demo.wait() == 0
    finally:
        demo.terminate()
        demo.wait()
        os.close(ours)


@pytest.mark.slow
async def test_a_review_that_objects_in_the_short_form_sends_its_words_to_the_worker(tmp_path):
    review = verdict("has_errors") + "<assessment>It divides by zero.</assessment>"
    bench = demo_bench(tmp_path, {"*/review": review})
    await bench.work()
    assert bench.entry.answer == "blank" and not tasks(bench, "/gate/")
    second = next(request for request in bench.requests if request.task == "r2/solve")
    assert "It divides by zero." in second.messages[-1].content


@pytest.mark.slow
@pytest.mark.parametrize(("line", "passes"), [(-1, True), (-2, False)])
async def test_the_gates_short_replies_are_understood_and_a_model_with_one_verdict_accepts_nothing(
    tmp_path, line, passes
):
    def copy(line):
        return lambda request: request.messages[-1].content.splitlines()[line]

    script = {"*/review": PASS, "*/scope": copy(-1), "clauses": copy(-1), "*/plant?": copy(-1)}
    script |= {"*adjudicate*": copy(line), "*/gate/*": verdict("no_errors" if passes else "has_errors")}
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
    assert 0 < sum(request.max_tokens for request in bench.requests) <= 200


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
    assert f"{DEFAULT_MODEL}, a small open model" in said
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
    download(DEFAULT_MODEL)
    with serve_model(DEFAULT_MODEL, tmp_path / "log") as server:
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


@pytest.mark.optin
@pytest.mark.slow
def test_the_real_model_writes_and_reviews_a_draft_in_whole_replies_and_accepts_nothing(monkeypatch):
    if not find_spec("transformers"):
        pytest.skip("needs the extra 'local'")
    monkeypatch.setenv("QEDFLOW_PREFECT__ENABLED", "false")
    command = [*DEMO, EXAMPLES / "even-square.tex", "--use", "local", "--", "--out", "run"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    calls = [json.loads(line) for line in Path("run/token_usage.jsonl").read_text().splitlines()]
    assert {(it["role"], it["outcome"]) for it in calls} == {
        (it, "ok") for it in ("referee", "solve", "review")
    }
    assert "It compiled." in done.stderr
    assert json.loads(Path("run/results.json").read_text())["problems"][0]["answer"] == "blank"
