"""What the benchmarks share: a simulator, and a real ``qedflow run`` whose whole process tree is measured."""

import ctypes
import json
import os
import resource
import signal
import statistics
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import httpx
import psutil

QEDFLOW = (sys.executable, "-m", "qedflow")
# The user's own endpoints and settings must not reach a run.
ENVIRONMENT = {
    name: value for name, value in os.environ.items() if not name.startswith(("QEDFLOW_", "PREFECT_"))
}
LIGHT_GATE = """
[gate]
passes = 1
scope_passes = 1
polishes = 0
citations = false
sanity = false
exposition = false
partial = false
screening = false
"""
PARTS = {
    "prefect.server": "Prefect server",
    "prefect.runner": "Prefect runner",
    "prefect.engine": "problems",
    "backends.forking": "problems",
    "console.server": "console",
    "-m qedflow run": "supervisor",
}
_PR_SET_CHILD_SUBREAPER = 36


def new_folder(parser, folder):
    if folder.exists():
        parser.error(f"{folder} exists; name a new folder")
    folder.mkdir(parents=True)
    return folder.absolute()


@contextmanager
def simulator(*options):
    command = [*QEDFLOW, "simulate", "--port", "0", *map(str, options)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=ENVIRONMENT) as process:
        try:
            line = next(line for line in process.stdout if "QEDFLOW_BASE_URL=" in line)
            yield line.split("QEDFLOW_BASE_URL=")[1].split()[0]
        finally:
            process.terminate()


def control(url, route):
    return f"{url.removesuffix('/v1')}/simulator/{route}"


def served(url):
    return httpx.get(control(url, "served"), trust_env=False, timeout=60).json()


def prepare(folder, url, problems, settings=""):
    """``problems`` is a file, or a number of statements to make up."""
    folder.mkdir(parents=True, exist_ok=True)
    if isinstance(problems, int):
        terms = " + ".join(f"a_{{{n}}} x^{{{n}}}" for n in range(100))
        listed = [
            {"id": f"p{n:03}", "latex": f"Prove that ${terms}$ has {n} roots."} for n in range(problems)
        ]
        (folder / "problems.json").write_text(json.dumps({"problems": listed}))
    else:
        (folder / "problems.json").write_bytes(problems.read_bytes())
    endpoint = f'{{ base_url = "{url}", model = "qedflow-simulator", rented = true }}'
    (folder / "qedflow.toml").write_text(
        f"run.offline = true\nprefect.port = 0\nendpoints.default = {endpoint}\n{settings}"
    )


@dataclass
class Sample:
    at: float
    cpu: Counter
    """Seconds so far, by part. What a problem's process has waited for is TeX."""
    memory: Counter
    """Bytes, by part. A shared page is divided among the processes that have it."""
    live: int


@dataclass
class Measured:
    started_at: float
    samples: list = field(default_factory=list)
    cpu: float = 0.0
    """Exact, from the kernel's account of every process that ended."""
    seconds: float = 0.0
    code: int | None = None

    @property
    def peak(self):
        return max(self.samples, key=lambda sample: sample.memory.total())

    @property
    def tex(self):
        return self.samples[-1].cpu["TeX"]


def measured_run(folder, *arguments, until=lambda: False):
    """To its end, or killed outright as soon as ``until()`` holds."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that the run is ended too.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Orphans' time is counted too.
    others = set(psutil.Process().children(recursive=True))
    before, measured, spent = _reaped_cpu(), Measured(time.time()), {}
    command = [*QEDFLOW, "run", "problems.json", "--out", "out", *arguments]
    with (folder / "terminal.txt").open("ab") as output:
        run = subprocess.Popen(command, cwd=folder, env=ENVIRONMENT, stdout=output, stderr=output)

    def tree():
        return [process for process in psutil.Process().children(recursive=True) if process not in others]

    try:
        while run.poll() is None and not until():
            measured.samples.append(_sample(tree(), spent))
            time.sleep(0.5)
        measured.code, measured.seconds = run.poll(), time.time() - measured.started_at
    finally:
        while left := tree():
            for process in left:
                with suppress(psutil.Error):
                    process.send_signal(signal.SIGKILL)
            for process in left:
                with suppress(ChildProcessError):
                    os.waitpid(process.pid, os.WNOHANG)
    measured.cpu = _reaped_cpu() - before
    if "without it" in (folder / "terminal.txt").read_text():
        sys.exit("The run went on without Prefect, so its figures would be too good. Use a quieter machine.")
    return measured


def _reaped_cpu():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _sample(processes, spent):
    memory, live, parts = Counter(), 0, {}
    for process in processes:
        with suppress(psutil.Error), process.oneshot():
            line, times = " ".join(process.cmdline()), process.cpu_times()
            part = next((name for mark, name in PARTS.items() if mark in line), "TeX")
            if "backends.forking" in line and parts.get(process.ppid()) == "supervisor":
                part = "fork server"
            parts[process.pid] = part
            if part != "TeX" and parts.get(process.ppid()) == part:
                continue  # Between fork and exec, it is its parent's memory under another number.
            memory[part] += process.memory_full_info().pss
            live += part == "problems"
            if part != "TeX":
                spent[process, part] = times.user + times.system
            if part == "problems":
                spent[process, "TeX"] = times.children_user + times.children_system
    cpu = Counter()
    for (_, part), seconds in spent.items():
        cpu[part] += seconds
    return Sample(time.time(), cpu, memory, live)


def wall_time(folder, *arguments):
    times = []
    for _ in range(9):
        began = time.perf_counter()
        subprocess.run([*QEDFLOW, *arguments], cwd=folder, env=ENVIRONMENT, check=True, capture_output=True)
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def by_part(amounts, unit=1):
    return ", ".join(f"{part} {amount / unit:.0f}" for part, amount in amounts.most_common())


def results(folder):
    return json.loads((folder / "out/results.json").read_text())["problems"]


class Table:
    """Prints figures as they come, and remembers a missed target."""

    def __init__(self):
        self.missed = False

    def row(self, measure, figure, met=None):
        self.missed |= met is False
        print(f"{measure}: {figure}{' (MISSED)' * (met is False)}", flush=True)

    def exit_code(self):
        print(f"Load average over five minutes: {os.getloadavg()[1]:.1f}, on {os.cpu_count()} cores")
        return int(self.missed)
