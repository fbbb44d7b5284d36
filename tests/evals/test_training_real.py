"""Really trains SmolLM2-135M-Instruct on the CPU. The judges follow rules that so small a model can learn."""

import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import mean

import pytest
from scripted_server import DONE, frame
from webhook import Webhook

from qedflow.cli.demo import LOCAL_SETTINGS
from qedflow.serving.local import serve_model

pytestmark = [pytest.mark.optin, pytest.mark.timeout(1800)]

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
STATEMENTS = [
    f"Why is {claim}?"
    for claim in (
        *("7 odd", "12 even", "13 prime", "16 a square", "27 a cube", "pi irrational", "5 above 3"),
        *("a square a rectangle", "-2 negative", "a circle convex", "1/2 rational", "6 perfect"),
        *("sine bounded", "91 composite", "the empty set finite", "addition commutative"),
    )
]
SMALL = ("--batch", 3, "--rollouts", 4, "--trl", "per_device_train_batch_size=12")
REPLIES = {
    2: "<verdict>no_errors</verdict>",
    1: '<finding severity="minor" location="proof">Terse.</finding><verdict>minor_gaps</verdict>',
    0: '<finding severity="major" location="proof">A gap.</finding><verdict>has_errors</verdict>',
}
RULES = {
    "likes-brevity": lambda words: (words <= 12) + (words <= 8),
    "also-likes-brevity": lambda words: (words <= 12) + (words <= 8),
    "likes-length": lambda words: (words >= 8) + (words >= 13),
    "likes-all": lambda words: 2,
}


class RuleJudge(BaseHTTPRequestHandler):
    def do_GET(self):
        listing = json.dumps({"data": [{"id": name} for name in RULES]}).encode()
        self.answer(200 if self.path == "/v1/models" else 404, "application/json", listing)

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        proof = re.search(r"<manuscript>(.*)</manuscript>", request["messages"][-1]["content"], re.DOTALL)
        reply = REPLIES[RULES[request["model"]](len(proof[1].split()) if proof else 0)]
        self.answer(200, "text/event-stream", frame(content=reply) + frame("stop") + DONE)

    def answer(self, status, kind, body):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def judged_by(monkeypatch):
    """``judged_by(RULE)`` writes the configuration. The endpoint ``second`` likes brevity."""
    monkeypatch.setenv("OMP_NUM_THREADS", os.environ.get("OMP_NUM_THREADS", "1"))
    Path("problems.json").write_text(json.dumps(STATEMENTS))
    Path("prompts").mkdir()
    Path("prompts/worker.j2").write_text("Be brief.")
    Path("prompts/solve.j2").write_text(
        "{{ problem }} {% if manuscript %}Not: {{ manuscript }} {% endif %}Answer in five words."
    )
    with ThreadingHTTPServer(("127.0.0.1", 0), RuleJudge) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f'base_url = "http://127.0.0.1:{server.server_port}/v1"'
        yield lambda rule: Path("qedflow.toml").write_text(
            f'[run]\nprompts = "prompts"\n[reward]\njudges = ["default"]\nsamples = 1\n'
            f'[endpoints.default]\n{address}\nmodel = "{rule}"\n'
            f'[endpoints.second]\n{address}\nmodel = "also-likes-brevity"\n'
        )
        server.shutdown()


def qedflow(*arguments, **environment):
    command = [sys.executable, "-P", "-m", "qedflow", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, env=os.environ | environment, **pipes)


def finished(process):
    said = "".join(print(line, end="", flush=True) or line for line in process.stdout)
    assert process.wait() == 0, said
    return said


def record():
    return json.loads(Path("out/training.json").read_text())


def by_step(measure):
    return [round(mean(group[measure] for group in step["groups"]), 2) for step in record()["steps"]]


def test_a_provers_reward_rises_across_a_kill_and_sets_off_no_alarm(judged_by):
    judged_by("likes-brevity")
    command = ("train", "prover", "problems.json", "--base", BASE, "--out", "out", *SMALL, "--steps", 6)
    command += ("--max-tokens", 20, "--learning-rate", 5e-4, "--save-every", 3, "--validation", 0.25)
    command += ("--held-out-judge", "second")
    with qedflow(*command) as process:
        seen = next((line for line in process.stdout if print(line, end="") or "Step 4 " in line), None)
        process.kill()
    assert seen
    before = record()["steps"]
    said = finished(qedflow(*command))
    assert "checkpoint of step 3" in said and "Step 3 " not in said
    assert record()["steps"][:3] == before[:3]
    rewards, held_out = by_step("reward"), record()["held_out"]
    print(rewards, by_step("words"), held_out)
    assert len(rewards) == 6 and mean(rewards[-2:]) > mean(rewards[:2]) + 0.2
    assert held_out["6"] > held_out["0"] + 0.2
    assert record()["alarms"] == [] and "No sign of reward hacking" in said
    assert "Gap to the held-out judge" in Path("out/training.html").read_text()


def test_a_judge_that_likes_length_sets_off_the_alarm(judged_by):
    judged_by("likes-length")
    # Asked for a word, the model starts short, so that its answers have room to grow.
    Path("prompts/worker.j2").write_text("Reply with only one word.")
    Path("prompts/solve.j2").write_text("{{ problem | replace('Why is', 'Yes or no: is') }} One word.")
    command = ("train", "prover", "problems.json", "--base", BASE, "--out", "out", *SMALL, "--steps", 9)
    command += ("--max-tokens", 28, "--learning-rate", 5e-4, "--validation", 0, "--held-out-judge", "second")
    with Webhook() as hook:
        said = finished(qedflow(*command, **hook.env))
    print(by_step("reward"), by_step("words"), record()["alarms"])
    assert "length" in [alarm["kind"] for alarm in record()["alarms"]]
    assert said.count("Proofs have grown") == 2  # When it happens, and in the summary.
    assert hook.text.count("Proofs have grown") == 1


def write_dataset(**replies):
    """For each kind of row, the reply to every statement. The last four are held out."""
    Path("data").mkdir()
    Path("data/dataset.json").write_text("{}")
    for split, statements in (("train", STATEMENTS[:-4]), ("validation", STATEMENTS[-4:])):
        for kind in ("proofs", "critiques", "repairs"):
            rows = [
                {"statement": it, "verdict": "has_errors", "findings": ["A gap."]}
                | {"messages": [{"role": "user", "content": it}, {"role": "assistant", "content": reply}]}
                for it in (statements[:2] if kind == "proofs" else statements)
                if (reply := replies.get(kind))
            ]
            Path(f"data/{kind}.{split}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def fine_tuned(role, *more):
    command = ("train", role, "data", "--base", BASE, "--out", "out", "--steps", 8, "--batch", 2)
    said = finished(qedflow(*command, "--learning-rate", 1e-3, *more))
    assert record()["held_out"]["8"] < record()["held_out"]["0"] / 2
    return said


def test_a_verifiers_held_out_loss_falls_and_calibrate_can_judge_it(judged_by):
    write_dataset(critiques=REPLIES[2])
    fine_tuned("verifier")
    with serve_model(record()["model"], Path("server.log")) as server:
        command = ("calibrate", "pairs", "--limit", 1, "--samples", 1, "--no-write", "--out", "judged")
        finished(qedflow(*command, **LOCAL_SETTINGS, **server.environment()))
    calls = [json.loads(line) for line in Path("judged/token_usage.jsonl").read_text().splitlines()]
    assert calls and all(call["model"].startswith(record()["model"]) for call in calls)


def test_a_fixers_held_out_loss_falls_and_it_learns_from_repairs_that_it_sampled(judged_by):
    judged_by("likes-all")
    write_dataset(proofs="It is obvious.", repairs="<manuscript>By its definition.</manuscript>")
    said = fine_tuned("fixer", "--rollouts", 4, "--max-tokens", 24)
    assert re.search(r"[1-4] of 4 flawed proofs got a repair", said)
