"""What the demo offers, asks and spends. Every provider and Ollama is a stand-in on loopback."""

import os
import pty
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import httpx
import pytest
from providers import Anthropic, Ollama, Said
from typer.testing import CliRunner

from qedflow.cli.demo_offers import MODELS, make_offer
from qedflow.cli.main import make_app
from qedflow.cli.options import overrides
from qedflow.core.config.providers import PROVIDERS

ROOT = Path(__file__).parents[2]
PROBLEMS = str(ROOT / "examples" / "problems.json")
CLAUDE = f"anthropic:{MODELS['anthropic']}"


@pytest.fixture(autouse=True)
def nothing_at_hand(monkeypatch):
    """No key is set, and each provider's address is a port of ours that refuses."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for provider in PROVIDERS.values():
            for name in (*provider.key_variables, *provider.address_variables):
                monkeypatch.delenv(name, raising=False)
            monkeypatch.setenv(
                provider.address_variables[0], f"http://127.0.0.1:{closed.getsockname()[1]}/v1"
            )
        monkeypatch.setenv("QEDFLOW_PREFECT__ENABLED", "false")
        monkeypatch.setenv("QEDFLOW_CONSOLE__ENABLED", "false")
        yield


@pytest.fixture
def start(monkeypatch):
    with ExitStack() as stack:

        def started(server):
            for name, value in stack.enter_context(server).env.items():
                monkeypatch.setenv(name, value)
            return server

        yield started


def claude(**options):
    server = Anthropic(model=MODELS["anthropic"], **options)
    server.prices = {server.model: Anthropic.prices["claude-sonnet-5-6"]}
    return server


def where(*words):
    result = CliRunner().invoke(make_app(), ["demo", "--where", PROBLEMS, *words])
    return result.stdout.strip(), result.stderr


def on_terminal(command, typed):
    """What it printed, and what the terminal showed."""
    ours, theirs = pty.openpty()
    try:
        os.write(ours, typed.encode())
        done = subprocess.run(command, stdin=theirs, stderr=theirs, stdout=subprocess.PIPE, text=True)
        return done.stdout, os.read(ours, 65536).decode()
    finally:
        os.close(ours)
        os.close(theirs)


def test_with_nothing_at_hand_the_local_model_is_chosen_in_silence():
    assert where() == where("--yes") == ("local", "")


@pytest.mark.parametrize("provider", MODELS)
def test_a_key_is_not_used_with_no_terminal_unless_told_to(monkeypatch, provider):
    key = PROVIDERS[provider].key_variables[0]
    monkeypatch.setenv(key, "stand-in-key-0123456789")
    choice, said = where()
    assert choice == "local"
    assert "nothing is spent. Add --yes" in said
    most = re.search(r"at most (\$\d+)\.00", said)[1]
    assert f"`{key}` | `{MODELS[provider]}` | {most} |" in (ROOT / "docs" / "models.md").read_text()
    assert where("--yes")[0] == f"{provider}:{MODELS[provider]}"
    assert where("--", "--model", f"{provider}:other")[0] == "endpoint"


def test_a_configured_endpoint_is_not_used_with_no_terminal_unless_told_to():
    address = os.environ["OPENAI_BASE_URL"]
    Path("other.toml").write_text(f'[endpoints.default]\nbase_url = "{address}"\nmodel = "m"\n')
    choice, said = where("--", "--config", "other.toml")
    assert choice == "local"
    assert "at most 500,000 tokens, at a price that is not known" in said
    assert where("--yes", "--", "--config=other.toml")[0] == "endpoint"


def test_a_paid_referee_does_not_join_the_local_model():
    result = CliRunner().invoke(make_app(), ["demo", "--where", PROBLEMS, "--", "--referee", CLAUDE])
    assert result.exit_code != 0
    assert "takes no --model or --referee" in f"{result.stderr}{result.exception}"


@pytest.mark.parametrize(("own", "held"), [("2000", 5), ("0.5", 0.5)])
def test_only_a_lower_budget_of_the_users_holds(own, held):
    environ = {"ANTHROPIC_API_KEY": "stand-in-key", "QEDFLOW_BUDGET__RUN__USD": own}
    offer = make_offer(None, environ, overrides(model=CLAUDE))
    assert float(offer.variables["QEDFLOW_BUDGET__RUN__USD"]) == held
    assert f"at most ${held:.2f}" in offer.cost


def test_ollama_is_offered_but_not_its_cloud_models(start):
    server = start(Ollama(model="gpt-oss:120b-cloud", models=["qwen3:30b"]))
    assert "on qwen3:30b. Its tokens are free" in where()[1]
    assert where("--yes")[0] == "ollama:qwen3:30b"
    assert not server.requests


@pytest.mark.slow
@pytest.mark.parametrize(("typed", "choice"), [("y\n", CLAUDE), ("\ny\n", "ollama:qwen3:30b")])
def test_on_a_terminal_it_says_the_cost_and_asks(start, typed, choice):
    paid, _ = start(claude()), start(Ollama())
    printed, shown = on_terminal([sys.executable, "-m", "qedflow", "demo", "--where", PROBLEMS], typed)
    assert printed == f"{choice}\n"
    assert shown.index("at most $5.00") < shown.index("Use it?")
    assert not paid.seen


@pytest.mark.slow
def test_the_budget_pays_for_the_gate_and_the_example_opens_as_a_copy(start):
    server = start(claude(script=lambda request: replace(server._simulate(request), hidden_tokens=5_000)))
    demo = [sys.executable, "-m", "qedflow", "demo", PROBLEMS]
    command = [*demo, "--yes", "--example", "run", "--", "--out", "run"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "At most $5.00 will be spent" in done.stdout + done.stderr
    assert "scripts/demo --example" in done.stderr
    assert '"proved"' in Path("run/results.json").read_text()
    assert 2 < server.bill() < 5
    assert max(request.max_tokens for request in server.requests) == 32_000

    def files():
        return {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}

    before, temporary = files(), Path("temporary").absolute()
    temporary.mkdir()
    command = [*demo, "--example", "run", "--use", "example"]
    environment = {**os.environ, "TMPDIR": str(temporary)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as console:
        try:
            address = next(it for line in console.stdout if (it := re.search(r"http://[\w.]+:\d+", line)))
            assert httpx.get(address[0], timeout=60).status_code < 500
            assert list(temporary.glob("qedflow-example-*/example/results.json"))
        finally:
            console.send_signal(signal.SIGTERM)
    assert files() == before
    assert not list(temporary.glob("qedflow-example-*"))


@pytest.mark.slow
def test_a_model_that_writes_without_end_is_stopped_within_the_cost_that_was_said(start, monkeypatch):
    monkeypatch.setenv("QEDFLOW_BUDGET__RUN__USD", "1")
    monkeypatch.setenv("QEDFLOW_GATE__SCREENING", "false")
    server = start(claude(script=lambda _: Said("No proof yet.", hidden_tokens=30_000)))
    command = [sys.executable, "-m", "qedflow", "demo", PROBLEMS, "--", "--model", CLAUDE]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert "It will cost at most $1.00" in done.stderr
    assert 0.5 < server.bill() <= 1
    assert "budget.run.usd" in next(Path("out").glob("*/results.json")).read_text()


@pytest.mark.parametrize(("choice", "installs"), [("local", ["install local"]), (CLAUDE, [])])
def test_the_script_asks_before_it_installs_the_local_model(tmp_path, choice, installs):
    (tmp_path / "scripts").mkdir()
    (tmp_path / "examples" / "run").mkdir(parents=True)
    shutil.copy(ROOT / "scripts" / "demo", tmp_path / "scripts")
    (tmp_path / "scripts" / "setup.sh").write_text(
        "ROOT=. PATH=$PWD:$PATH\nneed_tex() { :; }\nneed_algebra() { :; }\n"
        'need_python() { echo install "$@" >>log; }\n'
    )
    Path("qedflow").write_text(f'#!/bin/sh\necho "$@" >>log\necho {choice}\n')
    Path("qedflow").chmod(0o755)
    subprocess.run(["scripts/demo", "--offline", "--yes"], check=True)
    demo = "demo ./examples/problems.json --easy ./examples/even-square.tex --example ./examples/run"
    asks, runs = f"{demo} --where --yes -- --offline", f"{demo} --use {choice} -- --offline"
    assert Path("log").read_text().splitlines() == ["install", asks, *installs, runs]
