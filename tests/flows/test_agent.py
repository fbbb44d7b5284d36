"""The strategy ``agent``, with real confined processes."""

import asyncio
import json
import os
import shutil
import socket
import sys
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import psutil
import pytest
from running import (
    LIGHT_GATE,
    PLAIN,
    Command,
    assert_complete,
    assert_log_equals_served,
    qedflow,
    results,
    token_log,
    wait_for,
    write_problems,
)
from simulation import Simulator
from workbench import Workbench

from qedflow.core.journal.database import Journal
from qedflow.core.journal.records import Attempt, AttemptStart, Stop
from qedflow.core.scheduling.time_budget import TimeBudget
from qedflow.flows.run.stops import CANCELLED
from qedflow.tools.agent.runner import ConfinedAgent
from qedflow.tools.sandbox import landlock

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not landlock.abi_version(), reason="this kernel has no Landlock"),
]

SMALL_AGENT = [sys.executable, str(Path(__file__).parents[1] / "support" / "small_agent.py")]
ESCAPING = (
    "(setsid sh -c 'trap \"\" TERM HUP; echo $$ > pid; exec sleep 600' &); while [ ! -s pid ]; do :; done"
)
"""Leaves a process with no parent, in a session of its own, that ignores polite signals."""


@pytest.fixture
def simulator():
    with Simulator(latency=0, api_key="the-models-key", fates={"*": {"solved_in": 2}}) as running:
        yield running


def bench_for(tmp_path, simulator, command, *, agent=None, **settings):
    command = ["sh", "-c", command] if isinstance(command, str) else command
    bench = Workbench(
        tmp_path,
        simulator.env | {name: value for name, value in LIGHT_GATE.items() if "STRATEGY" not in name},
        run={"strategy": "agent"},
        agent={"command": command, **(agent or {})},
        **settings,
    )
    bench.ports = {"agent": ConfinedAgent(bench.settings.agent, bench.folder.workspaces)}
    return bench


def left_in(out, name):
    return next((path.read_text() for path in out.glob(f"state/workspaces/*/work/{name}")), "")


def faults(bench):
    return [step.fault for step in bench.state.steps if step.step == "agent"]


async def test_an_agent_gets_the_problem_and_the_findings_and_its_proof_goes_through_the_gate(
    tmp_path, simulator
):
    bench = bench_for(tmp_path, simulator, SMALL_AGENT, tex=True)
    assert (await bench.work()).stop is Stop.ACCEPTED
    assert bench.steps[:5] == ["r1/solve", "r1/compile", "r1/review", "r1/breaker", "r2/solve"]
    finding = next(step for step in bench.state.steps if step.key == "r1/review").findings[0]
    assert finding.message in bench.request("r2/solve").messages[0].content
    assert finding.message in left_in(bench.folder.root, "findings.txt")
    assert bench.request("r1/solve#turn2").messages[-1].content == bench.state.opening.problem.latex
    assert bench.answer == left_in(bench.folder.root, "manuscript.tex")


async def test_an_agent_has_no_secret_but_its_token_and_reaches_nothing_but_the_bridge(
    tmp_path, simulator, monkeypatch
):
    monkeypatch.setenv("QEDFLOW_API_KEY", "the-models-key")
    (tmp_path / "qedflow.toml").write_text("api_key = 'the-models-key'")
    journal = tmp_path / "out/state/journals/p.db"
    tries = {
        "configuration": f"open({str(tmp_path / 'qedflow.toml')!r})",
        "environment": f"open('/proc/{os.getpid()}/environ')",
        "journal": f"open({str(journal)!r}, 'a')",
        "truncation": f"os.truncate({str(journal)!r}, 0)",
        "link": f"os.link({str(journal)!r}, 'mine')",
        "answer": f"open({str(tmp_path / 'out/p.tex')!r}, 'w')",
        "model": f"socket.create_connection(('127.0.0.1', {simulator.port}))",
        "datagram": "socket.socket(type=socket.SOCK_DGRAM)",
        "local socket": "socket.socket(socket.AF_UNIX).connect('\\0qedflow-test')",
        "privilege": "os.chown('problem.tex', 12345, 12345)",
        "bridge": "socket.create_connection(('127.0.0.1', int(os.environ['OPENAI_BASE_URL'][17:-3])))",
        "algebra": "import mpmath",
        "tar": "subprocess.check_call('tar cf t problem.tex && tar xf t -C ~ && chmod +x t', shell=True)",
        "tex": r"subprocess.check_call(['pdflatex', r'\documentclass{article}\begin{document}x\stop'])",
    }
    script = f"""
import json, os, socket, subprocess
allowed = []
for name, attempt in {tries!r}.items():
    try:
        exec(attempt)
        allowed.append(name)
    except OSError as error:
        assert error.errno in (1, 13, 18), error
json.dump([allowed, dict(os.environ)], open("seen", "w"))
"""
    with closing(socket.socket(socket.AF_UNIX)) as local:
        local.bind("\0qedflow-test")
        local.listen()
        await bench_for(tmp_path, simulator, [sys.executable, "-c", script], rlcr={"max_rounds": 1}).work()
    allowed, environment = json.loads(left_in(tmp_path / "out", "seen"))
    assert allowed == ["bridge", "algebra", "tar", "tex"]
    assert "the-models-key" not in str(environment) and len(environment["QEDFLOW_BRIDGE_TOKEN"]) > 20


async def test_links_that_an_agent_leaves_are_neither_read_nor_written_through(tmp_path, simulator):
    (secret := tmp_path / "secret").write_text("Not for the agent.")
    secret.chmod(0o600)
    command = f"ln -sf {secret} manuscript.tex; ln -sf {secret} problem.tex; mkfifo status.txt"
    bench = bench_for(tmp_path, simulator, command)
    assert "without progress" in (await bench.work()).reason
    assert faults(bench) == ["the agent exited with code 0, and its manuscript.tex is not a plain file"] * 3
    assert (secret.read_text(), secret.stat().st_mode & 0o777) == ("Not for the agent.", 0o600)


@pytest.mark.parametrize(
    ("command", "limit", "named"),
    [
        ("for n in 1 2 3 4 5 6; do setsid sleep 600 & done; wait", {"processes": 4}, "limit of 4 processes"),
        (
            "head -c 200M /dev/zero | tail | sleep 600",
            {"memory_mb": 64},
            "memory limit of 64 MB",
        ),
        ("truncate -s 700K a ~/b; sleep 600", {"disk_mb": 1}, "disk limit of 1 MB"),
    ],
    ids=["processes", "memory", "disk"],
)
async def test_an_agent_is_stopped_at_a_limit_which_is_named(tmp_path, simulator, command, limit, named):
    bench = bench_for(tmp_path, simulator, command, agent=limit, rlcr={"max_rounds": 1})
    await bench.work()
    assert named in faults(bench)[0]


async def test_an_empty_manuscript_is_no_draft(tmp_path, simulator):
    bench = bench_for(tmp_path, simulator, "echo > manuscript.tex", rlcr={"max_rounds": 1})
    await bench.work()
    assert faults(bench) == ["the agent exited with code 0, and its manuscript.tex is empty"]


@pytest.mark.parametrize("ending", ["exit", "cancel", "round time"])
async def test_no_process_of_an_agent_outlives_its_round(tmp_path, simulator, ending):
    command = f"{ESCAPING}; echo Saved. > manuscript.tex; {'' if ending == 'exit' else 'sleep 600'}"
    limit = {"round_time": "2s"} if ending == "round time" else {}
    bench = bench_for(tmp_path, simulator, command, agent=limit, rlcr={"max_rounds": 1})

    async def cancel():
        while ending != "cancel" or not left_in(bench.folder.root, "pid"):
            await asyncio.sleep(0.02)
        return CANCELLED

    status = await bench.work(halt=cancel())
    assert not psutil.pid_exists(int(left_in(bench.folder.root, "pid")))
    assert status.stop is (Stop.CANCELLED if ending == "cancel" else Stop.EXHAUSTED)
    assert ("r1/review" in bench.steps) == (ending != "cancel")


async def test_an_agent_is_stopped_before_the_deadline_and_what_it_saved_is_reviewed(tmp_path, simulator):
    bench = bench_for(tmp_path, simulator, "echo Saved. > manuscript.tex; sleep 600", rlcr={"max_rounds": 1})
    await bench.work(seconds=5)
    assert bench.steps[:3] == ["r1/solve", "r1/compile", "r1/review"]


async def test_an_agent_that_cannot_start_fails_its_problem_and_uses_no_round(tmp_path, simulator):
    bench = bench_for(tmp_path, simulator, "echo unknown option --fast >&2; exit 64")
    status = await bench.work()
    assert (
        status.stop is Stop.ERROR and "code 64" in status.reason and "unknown option --fast" in status.reason
    )
    assert not bench.steps


async def test_a_spent_budget_ends_an_agent_that_would_keep_asking(tmp_path, simulator):
    command = ["sh", "-c", 'while :; do "$0" "$1"; done', *SMALL_AGENT]
    bench = bench_for(tmp_path, simulator, command, budget={"problem": {"output_tokens": 500}})
    assert (await bench.work()).stop is Stop.BUDGET
    assert 0 < bench.state.spend.output_tokens <= 500


async def test_an_agent_whose_conversation_no_longer_fits_starts_again_without_it(tmp_path, simulator):
    simulator.configure(context_length=20_000)
    ask = (
        "import json, os, urllib.request as web; env = os.environ;"
        "said = [{'role': role, 'content': 'word ' * 6000} for role in ('user', 'assistant', 'user')];"
        "key = {'Authorization': 'Bearer ' + env['OPENAI_API_KEY']};"
        "body = json.dumps({'input': said}).encode();"
        "web.urlopen(web.Request(env['OPENAI_BASE_URL'] + '/responses', body, key))"
    )
    script = (
        "if [ -e notes ] && [ ! -e ~/thread ]; then echo Saved. > manuscript.tex; exit; fi; "
        'echo {context_tokens} > notes; touch ~/thread; "$0" -c "$1"'
    )
    bench = bench_for(tmp_path, simulator, ["sh", "-c", script, sys.executable, ask], rlcr={"max_rounds": 1})
    await bench.work()
    assert bench.steps[:3] == ["r1/solve", "r1/compile", "r1/review"]
    assert left_in(bench.folder.root, "notes") == "15000\n"
    assert list(bench.folder.workspaces.glob("*/home-*/thread"))


async def test_a_saved_paper_is_checked_though_no_time_is_left_for_the_agents_next_call(
    tmp_path, simulator, monkeypatch
):
    monkeypatch.setattr(TimeBudget, "allows_call", lambda _, role, endpoint: role != "solve")
    command = ["sh", "-c", '[ -e manuscript.tex ] || echo Saved. > manuscript.tex; "$0" "$1"', *SMALL_AGENT]
    bench = bench_for(tmp_path, simulator, command)
    assert (await bench.work()).stop is Stop.DEADLINE
    assert bench.steps[:3] == ["r1/solve", "r1/compile", "r1/review"]


@pytest.mark.parametrize(
    ("agent", "named"),
    [
        ("", "agent.command"),
        ('command = "no-such-agent -x"', "'no-such-agent'"),
        ('files."../x" = ""', "no folder"),
    ],
)
def test_a_wrong_agent_setting_is_refused_before_any_work(tmp_path, simulator, agent, named):
    (tmp_path / "qedflow.toml").write_text(f"[agent]\n{agent}")
    arguments = ("run", write_problems(tmp_path, "p"), "--out", "out", "--strategy", "agent")
    code, output = qedflow(tmp_path, *arguments, env=simulator.env)
    assert code == 2 and named in output and not simulator.served()


def test_a_kill_ends_the_agent_and_a_resume_keeps_finished_rounds_and_unfinished_work(tmp_path, simulator):
    hang_once = (
        f"if [ -e findings.txt ] && [ ! -e pid ]; then echo Mine. >> findings.txt; {ESCAPING}; sleep 600; fi"
    )
    command = ["sh", "-c", f'{hang_once}; "$0" "$1"', *SMALL_AGENT]
    env = simulator.env | PLAIN | {"QEDFLOW_AGENT__COMMAND": json.dumps(command)}
    arguments, out = (
        ("run", write_problems(tmp_path, "p"), "--out", "out", "--strategy", "agent"),
        tmp_path / "out",
    )
    with Command(tmp_path, *arguments, env=env) as first:
        escaped = int(wait_for(lambda: left_in(out, "pid"), "the second round"))
        for process in (first.process, *first.processes("problem.process")):
            process.kill()
        wait_for(lambda: not psutil.pid_exists(escaped), "the agent to end", 15)
        assert first.leaves_nothing_behind()
    code, output = qedflow(tmp_path, *arguments, env=env)
    assert code == 0 and results(out)["p"]["answer"] == "accepted", output
    tasks = [row["task"] for row in simulator.served()]
    assert len(tasks) == len(set(tasks)) and sum(task.startswith("r1/solve") for task in tasks) == 3
    assert left_in(out, "findings.txt").endswith("Mine.\n")
    assert_complete(out)
    assert_log_equals_served(out, simulator)


def test_compare_sets_an_agent_beside_another_strategy(tmp_path, simulator):
    write_problems(tmp_path, "p")
    (tmp_path / "trial.toml").write_text(
        '[experiment]\nproblems = "problems.json"\nstrategies = ["oneshot", "agent"]\n'
        f"[agent]\ncommand = {json.dumps(SMALL_AGENT)}\n"
    )
    code, output = qedflow(tmp_path, "compare", "trial.toml", "--out", "out", env=simulator.env | PLAIN)
    assert code == 0, output
    report = json.loads((tmp_path / "out/comparison.json").read_text())
    oneshot, agent = report["cells"]
    assert (oneshot["name"], agent["name"], agent["correct"]) == ("default-oneshot", "default-agent", 1)
    assert [contrast["also_differs"] for contrast in report["contrasts"]] == [[]]


@pytest.mark.optin
def test_the_real_codex_finishes_a_problem_and_sends_back_all_its_reasoning(tmp_path, simulator):
    if not shutil.which("codex"):
        pytest.skip("needs the Codex CLI on the PATH: npm install -g @openai/codex")
    simulator.set_fate("p", solved_in=2, compile_errors_in=[1])
    out, env = tmp_path / "out", simulator.env | LIGHT_GATE | {"QEDFLOW_RUN__STRATEGY": ""}
    code, output = qedflow(
        tmp_path, "run", write_problems(tmp_path, "p"), "--out", out, "--preset", "codex", env=env
    )
    assert code == 0 and results(out)["p"]["answer"] == "accepted", output
    assert_complete(out)
    assert_log_equals_served(out, simulator)

    rows = [row for row in token_log(out) if row["role"] == "solve"]
    assert len(rows) == 9  # Three starts, each with two tool calls.
    with closing(Journal.open(out / "state/journals/p.db")) as journal:
        conversation = ()
        for row in rows:
            prompt = journal.find(AttemptStart, key := f"{row['task']}@0001").prompt
            assert prompt[: len(conversation)] == conversation
            conversation = (*prompt, journal.find(Attempt, key).reply)
            assert journal.message(conversation[-1]).reasoning
    # The server's own account: it found the whole of the last turn, reasoning included, in its cache.
    for before, after in pairwise(rows):
        assert after["cached_tokens"] > before["input_tokens"] + before["output_tokens"]

    (thread,) = out.glob("state/workspaces/*/home/sessions/**/*.jsonl")
    events = [json.loads(line)["payload"] for line in thread.read_text().splitlines()]
    counted = [it["info"]["total_token_usage"] for it in events if it.get("type") == "token_count"][-1]
    names = {"input": "input", "cached": "cached_input", "output": "output", "reasoning": "reasoning_output"}
    for ours, theirs in names.items():
        assert sum(row[f"{ours}_tokens"] for row in rows) == counted[f"{theirs}_tokens"] > 0


@pytest.mark.optin
def test_the_real_codex_works_on_when_its_thread_outgrows_the_context(tmp_path, simulator):
    if not shutil.which("codex"):
        pytest.skip("needs the Codex CLI on the PATH: npm install -g @openai/codex")
    simulator.configure(context_length=20_000, reasoning_size=5000)
    simulator.set_fate("p", solved_in=5)
    (tmp_path / "qedflow.toml").write_text("[prefect]\nenabled = false\n")
    arguments = ("run", write_problems(tmp_path, "p"), "--out", "out", "--preset", "codex", "--offline")
    code, output = qedflow(tmp_path, *arguments, env=simulator.env | PLAIN | {"QEDFLOW_RUN__STRATEGY": ""})
    assert code == 0 and results(tmp_path / "out")["p"]["answer"] == "accepted", output
    assert_log_equals_served(tmp_path / "out", simulator)
