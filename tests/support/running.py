"""``qedflow`` as real processes, and what must be true of any output folder."""

import base64
import hashlib
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import time
import uuid
from collections import Counter
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

import httpx
import psutil

TOKENS = ("input_tokens", "cached_tokens", "output_tokens", "reasoning_tokens")
WITHOUT_PREFECT = {"QEDFLOW_PREFECT__ENABLED": "false"}
QUICK_ALGEBRA = {"QEDFLOW_ALGEBRA__WITHOUT": '["gap", "macaulay2", "sage"]'}
"""The doctor would take seconds to start these."""
_QUIET = {"QEDFLOW_PREFECT__PORT": "0", "QEDFLOW_CONSOLE__ENABLED": "false"}
LIGHT_GATE = {
    "QEDFLOW_RUN__STRATEGY": "rlcr",
    "QEDFLOW_GATE__PASSES": "1",
    "QEDFLOW_GATE__SCOPE_PASSES": "1",
    "QEDFLOW_TOOLS__PYTHON": "false",
    **{
        f"QEDFLOW_GATE__{check}": "false"
        for check in ("CITATIONS", "SANITY", "EXPOSITION", "PARTIAL", "SCREENING")
    },
    "QEDFLOW_GATE__POLISHES": "0",
}
"""The scope check and one referee, for tests that are not about the gate."""
PLAIN = WITHOUT_PREFECT | LIGHT_GATE


def wait_for(condition, what, seconds=180):
    give_up_at = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < give_up_at, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result


def write_problems(folder, *ids):
    path = folder / "problems.json"
    path.write_text(
        json.dumps({"problems": [{"id": i, "latex": f"Prove claim {n}."} for n, i in enumerate(ids)]})
    )
    return path


class Insistent(httpx.HTTPTransport):
    def handle_request(self, request):
        """Prefect answers 503 while another writer has its database."""
        if request.url.path.endswith("/filter"):
            time.sleep(0.3)  # These are polled, and each request costs the server CPU.
        while (response := super().handle_request(request)).status_code == 503:
            response.close()
        return response


class Command:
    """A running command. It and all its descendants carry a mark, by which a test finds only its own."""

    def __init__(self, folder, *arguments, env=None):
        self._chose_password = "QEDFLOW_PASSWORD" in (env or {}) or "PREFECT_API_URL" in (env or {})
        self._mark = uuid.uuid4().hex
        self._output = folder / f"output-{self._mark}.txt"
        environment = {**os.environ, **_QUIET, **(env or {}), "TEST_MARK": self._mark}
        with self._output.open("wb") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "qedflow", *map(str, arguments)],
                env=environment,
                cwd=folder,
                stdout=output,
                stderr=output,
                # So that a test can press Ctrl-C. Linux also shares the processor out by session, so a run
                # with a deadline is not starved by another test's many processes.
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill_all()

    @property
    def output(self):
        return self._output.read_text()

    def finish(self, seconds=300):
        try:
            return self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"still running after {seconds} s:\n{self.output}") from None

    def processes(self, containing=""):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                ours = process.environ().get("TEST_MARK") == self._mark
                if ours and containing in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)

    def kill_all(self):
        while processes := self.processes():
            # All stop before any dies, or the guardian would have time to end the rest in good order.
            for number, process in itertools.product((signal.SIGSTOP, signal.SIGKILL), processes):
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
        self.process.wait()

    def leaves_nothing_behind(self):
        return wait_for(lambda: not self.processes(), "every process to end", 15)

    def prefect(self):
        """A client for the API of the UI that the command printed, with any password that it made."""
        wait_for(lambda: "Prefect UI: " in self.output or self.process.poll() is not None, "the UI")
        assert "Prefect UI: " in self.output, self.output
        self.ui_url = self.output.split("Prefect UI: ")[1].split()[0]
        api = httpx.Client(base_url=f"{self.ui_url}/api", transport=Insistent(), timeout=60)
        if not self._chose_password:
            way_in = re.compile(r"To log in, open (file://\S+) or")
            self.login_page = wait_for(lambda: way_in.search(self.output), "a way in")[1]
            page = Path(unquote(self.login_page.removeprefix("file://"))).read_text()
            self.password = re.search(r'#(.+)"', page)[1]
            api.headers["Authorization"] = f"Basic {base64.b64encode(self.password.encode()).decode()}"
        return api


def qedflow(folder, *arguments, env=None):
    """Run to the end, and return the exit code and all that was printed."""
    with Command(folder, *arguments, env=env) as command:
        code = command.finish()
        assert command.leaves_nothing_behind()
        return code, command.output


def results(out):
    return {entry["id"]: entry for entry in json.loads((out / "results.json").read_text())["problems"]}


def token_log(out):
    return [json.loads(line) for line in (out / "token_usage.jsonl").read_text().splitlines()]


def assert_complete(out):
    for entry in results(out).values():
        answer = out / entry["file"]
        assert hashlib.sha256(answer.read_bytes()).hexdigest() == entry["sha256"]
        assert answer.with_suffix(".pdf").read_bytes().startswith(b"%PDF-")
    assert json.loads((out / "progress.json").read_text())["timestamp"]
    assert "<html" in (out / "report.html").read_text().lower()
    assert not (out / "kept").exists(), "qedflow took a file of its own for someone else's"


def assert_log_equals_served(out, simulator):
    logged = Counter((r["problem"], r["task"], *(r[name] for name in TOKENS)) for r in token_log(out))
    served = Counter(
        (r["problem"], r["task"], *((r["usage"] or {}).get(name) for name in TOKENS))
        for r in simulator.served()
    )
    assert logged == served and served
