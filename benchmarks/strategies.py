"""The strategies compared, and the default held to its targets for two rented nodes. All is simulated.

Each figure comes from a rehearsal of the preset b300-pair. Exits 1 if the default misses a target, or if a
control, which has a mechanism switched off, still meets the target that rests on it. On a small KV pool,
the target is to finish nearly as many tokens as the best number of slots set by hand, with no problem failed.
"""

import argparse
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from qedflow.core.chat import Outcome
from qedflow.core.problems.problem import Problem
from qedflow.core.problems.reader import read_problems
from qedflow.evals.rehearsal.bottleneck import CACHED_TURNS_TARGET, SLOT_USE_TARGET
from qedflow.evals.rehearsal.forecast import forecast
from qedflow.evals.rehearsal.hardware import ATTENTION_EFFICIENCY, DEFAULT_PROFILE
from qedflow.evals.rehearsal.run import rehearse
from qedflow.evals.rehearsal.scenario import MODEL, NodeOutage, Scenario, rehearsal_settings
from qedflow.serving.sglang.profiles import load_profile
from qedflow.simulator.manuscripts import Truth
from qedflow.simulator.virtual.full_size import Replies

STRATEGIES = ("oneshot", "rlcr", "population", "decompose", "portfolio")
COMPARISON = """\
**Simulated**: {problems} problems for {deadline}. Seeds: {seeds}.

| Strategy | Accepted | Of those, flawed | Of those, out of scope | Output tokens a run | Slot use \
| Median hours to acceptance |
|---|---|---|---|---|---|---|"""
TARGETS = """
**Simulated**: {problems} problems for {deadline}. Seeds: {seeds}. Each figure is the worst of them.

| Case | Slot use | Slowest node, tokens/s | Uncached input per output | Earlier turns cached \
| Problems failed | Finished tokens | Attempts timed out | Bottleneck | CPU-seconds | Targets |
|---|---|---|---|---|---|---|---|---|---|---|"""
TIMEOUTS = (Outcome.FIRST_TOKEN_TIMEOUT, Outcome.IDLE_TIMEOUT, Outcome.TOTAL_TIMEOUT)
NEAR_THE_BEST = 0.95


class Case(NamedTuple):
    strategy: str = "portfolio"
    changes: tuple[str, ...] = ()
    outages: tuple[NodeOutage, ...] = ()
    replies: Replies = Replies()
    attention: float = ATTENTION_EFFICIENCY
    tries: int | None = None
    profile: str = DEFAULT_PROFILE
    slots: int | None = None


DEFAULTS = {"Two nodes": Case(), "Node 2 lost at hour 6": Case(outages=(NodeOutage(2, 6 * 3600),))}
BY_HAND = {f"`b300`, {slots} slots": Case(profile="b300", slots=slots) for slots in (32, 16, 8)}
SMALL_POOL = {
    "`b300`": Case(profile="b300"),
    **BY_HAND,
    "`b300`, no metrics": Case(profile="b300", changes=("enable_metrics=false",)),
}
CONTROLS = {
    "No wide search (`rlcr`)": (Case(strategy="rlcr"), {"slots"}),
    "KV pool not sharded": (Case(changes=("dcp_size=none",)), {"slots", "speed"}),
    "No speculation": (Case(changes=("speculative_algorithm=none",)), {"speed"}),
    "No prefix cache": (
        Case(changes=("extra_flags=--disable-radix-cache",)),
        {"uncached input", "earlier turns"},
    ),
    "Few recurrent states": (Case(changes=("mamba_full_memory_ratio=0.2",)), {"speed"}),
    "No second try (`rlcr`, 20% loop)": (Case("rlcr", replies=Replies(loop_rate=0.2), tries=1), {"failures"}),
}
"""Each with the targets that it must miss."""
GUESSES = {
    "Replies half as long": Case(replies=Replies(length_factor=0.5)),
    "Replies 1.4 times as long": Case(replies=Replies(length_factor=1.4)),
    "10% cut off, 5% loop": Case(replies=Replies(cut_off_rate=0.1, loop_rate=0.05)),
    "Attention at 25% of peak": Case(attention=0.25),
    "5 GB less memory a GPU": Case(changes=("overhead_gb=24.2",)),
}
MUST_MEET = {*DEFAULTS, "`b300`"}
MUST_MISS = {name: missed for name, (_, missed) in CONTROLS.items()} | {"`b300`, no metrics": {"finished"}}
PARTS = {
    "strategies": {},
    "targets": DEFAULTS,
    "small-pool": SMALL_POOL,
    "controls": {name: case for name, (case, _) in CONTROLS.items()},
    "guesses": GUESSES,
}


def play(case, seed, problems, deadline):
    flags = {"preset": "b300-pair", "run": {"strategy": case.strategy, "deadline": deadline}}
    if case.tries:
        flags["retries"] = {"replies": case.tries}
    if case.slots:
        flags["endpoints"] = {"default": {"slots": case.slots}}
    scenario = Scenario(
        rehearsal_settings(None, {}, flags),
        MODEL.model_copy(update={"seed": seed}),
        load_profile(case.profile, case.changes),
        outages=case.outages,
        replies=case.replies,
        attention_efficiency=case.attention,
    )
    began = time.process_time()
    with rehearse(problems, scenario) as played:
        return forecast(played), time.process_time() - began


def comparison_row(strategy, runs):
    outcomes = [problem for run in runs for problem in run.problems]
    hours = [problem.hours_to_acceptance for problem in outcomes if problem.truth]
    truths = [problem.truth for problem in outcomes]
    cells = (
        f"`{strategy}`",
        f"{len(hours)} of {len(outcomes)}",
        truths.count(Truth.FLAWED),
        truths.count(Truth.OUT_OF_SCOPE),
        f"{statistics.mean(run.output_tokens for run in runs) / 1e6:,.1f}M",
        f"{statistics.mean(run.slot_use for run in runs):.0%}",
        f"{statistics.median(hours):.1f}" if hours else "none",
    )
    return f"| {' | '.join(map(str, cells))} |"


def finished_tokens(results):
    """Those of calls that timed out or were stopped do not count."""
    return min(run.output_tokens for run, _ in results)


def target_cells(results, best):
    """Each worst figure in words, and whether it meets its target. Only a small pool has a ``best``."""
    runs, seconds = zip(*results, strict=True)
    slots, speed = min(run.slot_use for run in runs), min(run.node_tokens_per_s for run in runs)
    uncached, failed = max(run.uncached_per_output for run in runs), max(run.failed for run in runs)
    turns = min(run.earlier_turns_cached or 0 for run in runs)
    late = max(
        sum(run.attempts.get(it, 0) for it in TIMEOUTS) / max(1, sum(run.attempts.values())) for run in runs
    )
    finished, small = finished_tokens(results), best is not None
    return {
        "slots": (f"{slots:.1%}", small or slots >= SLOT_USE_TARGET),
        "speed": (f"{speed:,.0f}", small or speed >= 2400),
        "uncached input": (f"{uncached:.2f}", small or uncached <= 0.25),
        "earlier turns": (f"{turns:.1%}", small or turns >= CACHED_TURNS_TARGET),
        "failures": (str(failed), failed == 0),
        "finished": (f"{finished / 1e6:,.0f}M", not small or finished >= NEAR_THE_BEST * best),
        "timeouts": (f"{late:.1%}", True),
        "bottleneck": (", ".join(sorted({run.bottleneck.name for run in runs})), True),
        "processor": (f"{max(seconds):.0f}", True),
    }


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", type=Path, nargs="?", help="problems (ten short ones)")
    parser.add_argument("--seeds", type=int, choices=range(1, 101), metavar="N", default=1, help="(1)")
    parser.add_argument("--deadline", default="24h", help="(24h)")
    parser.add_argument(
        "--jobs", type=int, choices=range(1, 65), metavar="N", default=1, help="processes (1)"
    )
    parser.add_argument("--part", action="append", choices=PARTS, help="may repeat (all)")
    asked = parser.parse_args(arguments)
    parts = asked.part or list(PARTS)
    strategies = STRATEGIES if "strategies" in parts else ()
    cases = {name: case for part in parts for name, case in PARTS[part].items()}
    problems = [Problem(id=f"p{n}", stem=f"p{n}", latex=f"Prove claim {n}.") for n in range(1, 11)]
    if asked.input:
        problems = read_problems(asked.input).problems
    with ProcessPoolExecutor(asked.jobs) as pool:
        pending = {
            case: [pool.submit(play, case, seed, problems, asked.deadline) for seed in range(asked.seeds)]
            for case in dict.fromkeys((*map(Case, strategies), *cases.values()))
        }

        def results(case):
            return [run.result() for run in pending[case]]

        if strategies:
            print(COMPARISON.format(**vars(asked), problems=len(problems)), flush=True)
        for strategy in strategies:
            print(comparison_row(strategy, [run for run, _ in results(Case(strategy))]), flush=True)
        if cases:
            print(TARGETS.format(**vars(asked), problems=len(problems)))
        failures = 0
        for name, case in cases.items():
            best = (
                max(finished_tokens(results(it)) for it in BY_HAND.values()) if name in SMALL_POOL else None
            )
            cells = target_cells(results(case), best)
            missed = [target for target, (_, met) in cells.items() if not met]
            verdict = f"missed: {', '.join(missed)}" if missed else "met"
            if met := MUST_MISS.get(name, set()).difference(missed):
                verdict += f"; **should have missed: {', '.join(sorted(met))}**"
                failures += 1
            print(f"| {name} | {' | '.join(text for text, _ in cells.values())} | {verdict} |", flush=True)
            failures += bool(missed) and name in MUST_MEET
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
