"""``qedflow dataset``, on journals that the real strategies wrote."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest
from recorded import Recorded, answer, command
from simulation import Simulator
from workbench import STATEMENT, Workbench

from qedflow.core.config.settings import Settings
from qedflow.core.gate.checks import Check, Verdict
from qedflow.core.gate.findings import Finding
from qedflow.core.journal.database import Journal
from qedflow.core.journal.records import Opening
from qedflow.core.problems.problem import Problem
from qedflow.evals.dataset.writing import split_of
from qedflow.evals.training.data import read_data
from qedflow.simulator.manuscripts import Truth, read_truth

pytestmark = pytest.mark.slow


@pytest.fixture
async def run(tmp_path):
    """Two flawed drafts, then a sound one."""
    with Simulator(latency=0, fates={"p": {"solved_in": 3}}, editing_rate=0) as simulator:
        bench = Workbench(tmp_path, simulator.env, gate={"passes": 2})
        await bench.work()
    recorded = Recorded(tmp_path / "run", "p", simulated=True)
    shutil.copy(bench.folder.journal("p"), recorded.folder.journal("p0"))
    recorded.accepted = bench.state.accepted.sha256
    return recorded


def rows(kind, folder="data"):
    return [json.loads(line) for line in Path(folder, f"{kind}.train.jsonl").read_text().splitlines()]


def export(*folders):
    return answer("dataset", *folders, "--out", "data", "--validation", 0)


def object_to(run, role):
    finding = Finding(kind="mathematics", severity="major", message="A gap.")
    check = Check(key="late", sha256=run.accepted, role=role, verdict=Verdict.HAS_ERRORS, findings=[finding])
    with closing(Journal.open(run.folder.journal("p0"))) as journal:
        journal.append([check])


def test_proofs_carry_their_lowest_score_and_only_the_repair_that_worked_is_kept(run):
    assert export(run.root)["simulated"]
    proofs, critiques, (repair,) = rows("proofs"), rows("critiques"), rows("repairs")
    truths = [read_truth(row["messages"][-1]["content"]) for row in proofs]
    assert truths == [Truth.FLAWED, Truth.FLAWED, Truth.SOUND]
    assert [row["reward"] == 1 for row in proofs] == [False, False, True]
    assert [row["verifications"] for row in proofs] == [1, 1, 3]
    assert all([m["role"] for m in row["messages"]] == ["system", "user", "assistant"] for row in proofs)
    # The later drafts were reasoned out in answer to findings that their rows do not show.
    assert ["reasoning_content" in row["messages"][-1] for row in proofs] == [True, False, False]
    assert [row["verdict"] for row in critiques] == [row["verdict"] for row in proofs]
    assert all(f"<verdict>{row['verdict']}<" in row["messages"][-1]["content"] for row in critiques)
    asked = repair["messages"][1]["content"]
    assert (repair["sha256"], repair["parent_sha256"]) == (run.accepted, proofs[1]["sha256"])
    assert STATEMENT in asked and read_truth(asked) is Truth.FLAWED and "Simulated finding" in asked


@pytest.mark.parametrize("role", ["referee", "scope"])
def test_one_objection_in_any_run_lowers_the_reward_and_withdraws_the_repair(run, role):
    shutil.copytree(run.root, "copy")
    object_to(run, role)
    assert export("copy", run.root)["duplicates"] >= 5
    assert [row["reward"] < 1 for row in rows("proofs")] == [True] * 3
    assert rows("repairs") == []
    assert "no_errors" not in [row["verdict"] for row in rows("critiques")]


def test_each_role_can_train_on_what_is_exported(run):
    export(run.root)
    prover, verifier, fixer = (
        read_data(role, [Path("data")], Settings(), 0) for role in ("prover", "verifier", "fixer")
    )
    assert [case.messages for case in prover.prompts] == [rows("proofs")[0]["messages"][:2]]
    assert [case.messages for case in verifier.examples] == [row["messages"] for row in rows("critiques")]
    assert (len(fixer.examples), len(fixer.prompts), fixer.simulated) == (1, 2, True)
    assert fixer.examples[0].messages[:2] in [case.messages for case in fixer.prompts]


def test_a_problem_is_wholly_in_one_split(run):
    summary = answer("dataset", run.root, "--validation", 1)
    assert summary["problems"] == {"train": [], "validation": ["p"]}
    assert [name for name, count in summary["rows"].items() if count and "train" in name] == []
    held = [split_of(f"Prove {n}.", 0.25) == "validation" for n in range(1000)]
    assert 200 < sum(held) < 300
    assert held == [split_of(f" Prove\r\n{n}. ", 0.25) == "validation" for n in range(1000)]


def test_a_damaged_journal_is_named_and_the_rest_are_exported(run):
    other = Recorded(Path("other").absolute(), "q", simulated=True)
    other.folder.journal("p0").write_bytes(b"junk")
    done = command("dataset", run.root, "other", "--out", "data", "--validation", 0)
    assert (done.code, "damaged" in done.err, len(rows("proofs"))) == (1, True, 3)


def test_simulated_and_real_runs_are_not_mixed(run):
    Recorded(Path("real").absolute(), "q")
    done = command("dataset", run.root, "real")
    assert (done.code, "simulated" in done.err) == (2, True)
    assert command("dataset", "nowhere").code == 2


def restarted(run, statement, *, simulated):
    """A run whose problem began again, with the fixture's journal set aside."""
    again = Recorded(Path("again").absolute(), "p", simulated=simulated)
    (again.folder.set_aside / "001-p0").mkdir(parents=True)
    shutil.copy(run.folder.journal("p0"), again.folder.set_aside / "001-p0")
    again.folder.journal("p0").unlink()
    problem = Problem(id="p", latex=statement, stem="p0")
    Journal.create(again.folder.journal("p0"), Opening(problem=problem, strategy="rlcr"))
    return again.root


def test_a_simulated_journal_that_a_real_run_set_aside_is_not_exported_as_real(run):
    done = command("dataset", restarted(run, STATEMENT, simulated=False), "--out", "data", "--validation", 0)
    assert (done.code, "simulated" in done.err, rows("proofs")) == (1, True, [])


def test_a_corrected_problem_does_not_cross_the_split(run):
    wordings = (f"{STATEMENT} Assume n > {n}." for n in range(99))
    corrected = next(text for text in wordings if split_of(text, 0.5) != split_of(STATEMENT, 0.5))
    root = restarted(run, corrected, simulated=True)
    assert not any(answer("dataset", root, "--validation", 0.5)["rows"].values())
    assert export(root)["rows"]["proofs.train.jsonl"] == 3
