"""What the harness itself costs on ten problems: real processes, Prefect, TeX and HTTP, a simulated model.

python benchmarks/overhead.py DIR
"""

import argparse
import sys
from pathlib import Path

from rig import (
    LIGHT_GATE,
    Table,
    by_part,
    measured_run,
    new_folder,
    prepare,
    results,
    served,
    simulator,
    wall_time,
)

SIZES = ("--draft-size", 20_000, "--review-size", 5_000, "--latency", 0.3)
ROUNDS, MORE_ROUNDS = 7, 21


def run(folder, problems, rounds):
    """Each round is two calls, and the gate adds three."""
    with simulator(*SIZES, "--fate", f"*,solved_in={rounds}") as url:
        prepare(folder, url, problems, LIGHT_GATE)
        measured = measured_run(folder, "--strategy", "rlcr")
        calls = served(url)["requests"]
    if measured.code != 0 or {entry["answer"] for entry in results(folder)} != {"accepted"}:
        sys.exit(f"The run failed; see {folder / 'terminal.txt'}.")
    return measured, calls


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder for the runs")
    parser.add_argument(
        "--problems", type=Path, default=None, help="a JSON file of ten; else they are made up"
    )
    arguments = parser.parse_args()
    folder, problems, table = new_folder(parser, arguments.folder), arguments.problems or 10, Table()

    short, calls = run(folder / "short", problems, ROUNDS)
    each = short.cpu / len(calls)
    table.row("CPU per call", f"{each:.2f} s ({short.cpu:.0f} s, {len(calls)} calls)", each <= 0.4)
    table.row("  by part", by_part(short.samples[-1].cpu))
    first = calls[0]["started_at"] - short.started_at
    table.row("Start to first model call", f"{first:.1f} s (the run took {short.seconds:.0f} s)", first <= 5)
    files = [path for path in (folder / "short/out").rglob("*") if path.is_file()]
    size = sum(path.stat().st_size for path in files) / 1e6
    table.row("Output folder", f"{len(files)} files, {size:.1f} MB", len(files) <= 100 and size <= 30)

    long, more = run(folder / "long", problems, MORE_ROUNDS)
    further, tex = len(more) - len(calls), long.tex - short.tex
    each = (long.cpu - short.cpu - tex) / further
    table.row("CPU per further call", f"{each:.3f} s, and {tex / further:.3f} s of TeX", each <= 0.25)
    peak = max(short.peak, long.peak, key=lambda sample: sample.memory.total())
    figure = f"{peak.memory.total() / 1e9:.2f} GB, {peak.live} problems live"
    table.row("Peak memory, with shared pages once", figure, peak.memory.total() <= 0.8e9)
    table.row("  by part, MB", by_part(peak.memory, 1e6))

    for command in (["--help"], ["status", "out"], ["problems", "problems.json"]):
        seconds = wall_time(folder / "short", *command)
        table.row(f"qedflow {command[0]}", f"{seconds:.2f} s", seconds < 0.5)
    return table.exit_code()


if __name__ == "__main__":
    sys.exit(main())
