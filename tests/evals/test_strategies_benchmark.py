"""The verdicts of ``benchmarks/strategies.py``, on runs too short to meet its targets."""

import subprocess
import sys
from pathlib import Path

import pytest
from running import write_problems

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "strategies.py"


def verdicts(part, deadline):
    input = write_problems(Path.cwd(), "p")
    done = subprocess.run(
        [sys.executable, SCRIPT, input, "--part", part, "--deadline", deadline],
        capture_output=True,
        text=True,
        check=False,
    )
    assert "**Simulated**" in done.stdout, done.stderr
    rows = [line.strip("| ").split(" | ") for line in done.stdout.rpartition("|---|\n")[2].splitlines()]
    return done.returncode, {row[0]: row[-1] for row in rows}


@pytest.mark.slow
def test_a_missed_target_fails_the_benchmark():
    code, found = verdicts("targets", "1m")
    assert code == 1 and "earlier turns" in found["Two nodes"]


@pytest.mark.slow
def test_a_control_that_meets_its_target_fails_the_benchmark():
    code, found = verdicts("small-pool", "1m")
    assert code == 1 and "should have missed" in found["`b300`, no metrics"]
