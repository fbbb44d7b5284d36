"""How full a real run keeps two rented replicas: real processes, Prefect, TeX and HTTP, a simulated model.

python benchmarks/slots.py DIR
"""

import argparse
import json
import os
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from rig import ENVIRONMENT, QEDFLOW, new_folder, served, simulator

SOLVABLE, HOPELESS = "solvable", ("hopeless-1", "hopeless-2")
TARGET = 0.85


def replica(slots, latency):
    return simulator(
        "--slots", slots, "--latency", latency, "--fate", "*", "--fate", f"{SOLVABLE},solved_in=1"
    )


def run(folder, urls, deadline):
    """The slots are not configured: the run must learn them from the servers."""
    problems = [{"id": name, "latex": f"Prove the claim called {name}."} for name in (SOLVABLE, *HOPELESS)]
    (folder / "problems.json").write_text(json.dumps({"problems": problems}))
    (folder / "qedflow.toml").write_text(
        "run.offline = true\nprefect.port = 0\n"
        f'[endpoints.default]\nbase_url = {json.dumps(urls)}\nmodel = "qedflow-simulator"\nrented = true\n'
    )
    command = [*QEDFLOW, "run", "problems.json", "--out", "out", "--deadline", deadline]
    subprocess.run(command, cwd=folder, env=ENVIRONMENT, check=True)


def share_busy(calls, slots, start, end):
    seconds = sum(max(0, min(call["ended_at"], end) - max(call["running_at"], start)) for call in calls)
    return seconds / slots / (end - start)


def report(logs, deadline, slots):
    """Screening's calls go out while Prefect is still starting, so the target leaves that start out."""
    calls = [call for log in logs for call in log["requests"] if call["running_at"]]
    attempts = [call["running_at"] for call in calls if call["role"] == "solve"]
    spans = {
        "the first attempt to the last": (min(attempts), max(attempts)),
        "the first call to the last attempt": (min(call["running_at"] for call in calls), max(attempts)),
        "the command's start to the deadline": (deadline["started_at"], deadline["ends_at"]),
    }
    print(f"Calls: {dict(Counter(call['problem'] for call in calls))}")
    for name, (start, end) in spans.items():
        print(f"Busy from {name} ({end - start:.0f} s): {share_busy(calls, 2 * slots, start, end):.1%}")
    peaks = [log["peak_concurrency"] for log in logs]
    print(f"Most requests at once on each replica, queued ones included: {peaks}, of {slots}")
    return (
        share_busy(calls, 2 * slots, *spans["the first call to the last attempt"]) >= TARGET
        and max(peaks) <= slots
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder for the run and the simulators' logs")
    parser.add_argument("--slots", type=int, default=4, help="on each replica")
    parser.add_argument("--latency", type=float, default=8, help="seconds per call")
    parser.add_argument("--deadline", default="4m")
    arguments = parser.parse_args()
    folder, slots = new_folder(parser, arguments.folder), arguments.slots
    with ExitStack() as stack:
        urls = [stack.enter_context(replica(slots, arguments.latency)) for _ in range(2)]
        run(folder, urls, arguments.deadline)
        logs = [served(url) for url in urls]
    (folder / "served.json").write_text(json.dumps(logs))
    met = report(logs, json.loads((folder / "out/state/run.json").read_text())["deadline"], slots)
    print(f"Load average over five minutes: {os.getloadavg()[1]:.1f}, on {os.cpu_count()} cores")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
