"""A very long run, or a very wide one: real processes, Prefect, TeX and HTTP, a simulated model.

python benchmarks/scale.py calls DIR
python benchmarks/scale.py problems DIR
python benchmarks/scale.py shares DIR
"""

import argparse
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import httpx
from rig import (
    ENVIRONMENT,
    LIGHT_GATE,
    QEDFLOW,
    Table,
    by_part,
    control,
    measured_run,
    new_folder,
    prepare,
    results,
    served,
    simulator,
    wall_time,
)

SIZES = ("--draft-size", 20_000, "--review-size", 5_000)
REASONING_SIZE = 20_000
# Nothing is solved, and referees seldom see why, so each draft is read many times and the search never ends.
ENDLESS = "population.verifications = 20\ngate.passes = 40\ngate.max_tries = 0\ngate.screening = false\n"


def at(measured, moment):
    return min(measured.samples, key=lambda sample: abs(sample.at - moment))


def without_tex(amounts):
    return amounts.total() - amounts["TeX"]


def polled(condition, seconds):
    """Asking the simulator is not free."""
    asked_at = 0.0

    def holds():
        nonlocal asked_at
        if time.monotonic() - asked_at < seconds:
            return False
        asked_at = time.monotonic()
        return condition()

    return holds


def many_calls(folder, count, table):
    with simulator(*SIZES, "--latency", 2, "--fate", "*", "--miss-rate", 0.8) as url:
        httpx.patch(control(url, "options"), json={"reasoning_size": REASONING_SIZE}, trust_env=False)
        prepare(folder, url, 10, ENDLESS)

        def finished():
            return [call for call in served(url)["requests"] if call["delivered"]]

        run = measured_run(folder, until=polled(lambda: len(finished()) >= count, 10))
        calls, asked = finished(), len(served(url)["requests"])
        if len(calls) < count:
            sys.exit(f"The run ended after {len(calls)} calls; see {folder / 'terminal.txt'}.")
        size = sum(path.stat().st_size for path in (folder / "out").rglob("*") if path.is_file())
        after_kill = wall_time(folder, "status", "out")
        resumed = measured_run(folder, until=polled(lambda: len(served(url)["requests"]) > asked, 3))
        first_new = served(url)["requests"][asked]["started_at"] - resumed.started_at
    # The kill left no valid summaries. An export writes them, as the end of a run does.
    subprocess.run([*QEDFLOW, "export", "out"], cwd=folder, env=ENVIRONMENT, check=True, capture_output=True)
    status = wall_time(folder, "status", "out")

    tokens = (
        statistics.fmean(call["usage"][f"{side}_tokens"] for call in calls) for side in ("input", "output")
    )
    table.row(
        "Calls",
        "{:,} in {:.0f} s, of {:,.0f} tokens in and {:,.0f} out".format(len(calls), run.seconds, *tokens),
    )
    # Start-up would flatter the later calls, so the count begins when every problem has had a reply.
    ends = sorted(call["ended_at"] for call in calls)
    begun = max(
        min(c["ended_at"] for c in calls if c["problem"] == name) for name in {c["problem"] for c in calls}
    )
    tenth = count // 10
    starts = [sum(end <= begun for end in ends), *range(2 * tenth, count - tenth, 2 * tenth), count - tenth]
    costs, memory = [], []
    for start in starts:
        before, after = at(run, ends[start]), at(run, ends[start + tenth - 1])
        costs.append(without_tex(after.cpu - before.cpu) / tenth)
        memory.append(without_tex(after.memory))
        figure = (
            f"{costs[-1]:.3f} s each ({by_part(after.cpu - before.cpu)}); MB: {by_part(after.memory, 1e6)}"
        )
        table.row(f"  calls {start:,} to {start + tenth:,}", figure)
    table.row(
        "CPU per call, TeX aside",
        f"{costs[0]:.3f} s first, {costs[-1]:.3f} s last",
        costs[-1] <= 1.2 * costs[0],
    )
    growth = f"{memory[0] / 1e9:.2f} GB first, {memory[-1] / 1e9:.2f} GB last"
    table.row("Memory, TeX aside", growth, memory[-1] <= 1.1 * memory[0])
    table.row("Resume to first new call", f"{first_new:.0f} s", first_new < 60)
    table.row("Output folder", f"{size / 1e6:.0f} MB")
    table.row("qedflow status", f"{status:.2f} s", status <= 0.5)
    table.row("  after every process was killed", f"{after_kill:.2f} s")


def many_problems(folder, count, table):
    """The cost is of a fixed amount of work. The shares are of problems that would go on for ever."""
    each = {}
    for problems in (count // 5, count):
        with simulator(*SIZES, "--latency", 0.3, "--fate", "*,solved_in=1") as url:
            prepare(place := folder / str(problems), url, problems, LIGHT_GATE)
            run = measured_run(place, "--strategy", "rlcr")
        accepted = sum(entry["answer"] == "accepted" for entry in results(place))
        each[problems], peak = run.cpu / problems, run.peak
        figure = f"{accepted} accepted, {each[problems]:.1f} CPU-s each, {peak.memory.total() / 1e9:.2f} GB"
        table.row(f"{problems} problems", figure, accepted == problems and peak.memory.total() <= 4e9)
    ratio = each[count] / each[count // 5]
    table.row("CPU per problem, against a fifth as many", f"{ratio:.2f} times", ratio <= 1.2)


def shares(folder, count, table):
    minutes = count * 6 // 50
    with simulator(*SIZES, "--latency", 10, "--fate", "*,progress=advanced") as url:
        prepare(folder, url, count, f"rlcr.max_rounds = 1000\n{LIGHT_GATE}")
        run = measured_run(folder, "--strategy", "rlcr", "--deadline", f"{minutes}m")
        seconds = defaultdict(float)
        for call in served(url)["requests"]:
            seconds[call["problem"]] += call["ended_at"] - call["started_at"]
    least, most = min(seconds.values()), max(seconds.values())
    figure = f"{len(seconds)} of {count} worked on, for {least:.0f} to {most:.0f} s of model time"
    table.row(
        f"In {minutes} minutes",
        f"{figure} (median {statistics.median(seconds.values()):.0f})",
        len(seconds) == count,
    )
    table.row("Peak memory", f"{run.peak.memory.total() / 1e9:.2f} GB", run.peak.memory.total() <= 4e9)
    table.row("Ended after", f"{run.seconds:.0f} s", run.code == 0 and run.seconds <= minutes * 60)


def main():
    cases = {"calls": (many_calls, 10_000), "problems": (many_problems, 100), "shares": (shares, 100)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("folder", type=Path, help="a new folder for the runs")
    parser.add_argument("--count", type=int, help="of calls or problems")
    arguments, table = parser.parse_args(), Table()
    measure, count = cases[arguments.case]
    measure(new_folder(parser, arguments.folder), arguments.count or count, table)
    return table.exit_code()


if __name__ == "__main__":
    sys.exit(main())
