"""Lean problems through ``qedflow run``, with real Lean and the simulated model."""

import hashlib

import pytest
from console import served
from lean import needs_lean
from running import WITHOUT_PREFECT, Command, qedflow, results, token_log, wait_for
from simulation import Simulator

SHEET = """def total : Nat → Nat
  | 0 => 0
  | n + 1 => total n + (n + 1)

/-- Gauss's sum. -/
theorem gauss (n : Nat) : 2 * total n = n * (n + 1) := by
  sorry

abbrev tenth_solution : Nat := sorry
-- 55
theorem tenth : total 10 = tenth_solution := sorry
"""
RUN = ("run", "sheet.lean", "--out", "out", "--strategy", "rlcr")
BAD = "theorem good : 1 = 1 := sorry\n\ntheorem bad : unknown_name = 1 + true := sorry\n"


@needs_lean
@pytest.mark.long
def test_lean_problems_are_proved_and_verified_across_a_kill(tmp_path):
    (tmp_path / "sheet.lean").write_text(SHEET)
    out = tmp_path / "out"
    with Simulator(latency=0, fates={"*": {"solved_in": 1, "lean_answer": "55"}}) as simulator:
        simulator.add_fault("hang", problem="gauss", task="r1/solve#turn2", count=1)
        env = WITHOUT_PREFECT | simulator.env

        def asked(task):
            return sum((row["problem"], row["task"]) == ("gauss", task) for row in simulator.served())

        with Command(tmp_path, *RUN, env=env) as command:
            wait_for(lambda: asked("r1/solve#turn2") or command.process.poll() is not None, "the second turn")
        assert (out / "gauss.lean").read_text().startswith("-- qedflow: blank"), command.output
        code, output = qedflow(tmp_path, *RUN, env=env)
        assert (code, asked("r1/solve")) == (0, 1), output
    for name, entry in results(out).items():
        assert (entry["file"], entry["answer"], entry["lean"]) == (f"{name}.lean", "accepted", "verified")
        assert hashlib.sha256((out / entry["file"]).read_bytes()).hexdigest() == entry["sha256"]
    called = {(row["problem"], row["role"]) for row in token_log(out)}
    assert called == {("gauss", "solve"), ("tenth", "solve"), ("tenth", "lean_answer")}
    assert "55" in results(out)["tenth"]["reason"] and not list(out.glob("*.pdf"))
    assert 'href="./gauss.lean"' in (out / "report.html").read_text()
    with served(out) as console:
        assert "<pre>def total : Nat → Nat\n" in console.get("/r/out/p/gauss").text
        draft = console.get(f"/r/out/p/gauss/draft/{results(out)['gauss']['sha256']}").text
        assert "induction n &lt;;&gt; grind" in draft and "it is a Lean file" in draft
    assert qedflow(tmp_path, "export", "out", "--to", "copy")[0] == 0
    assert sorted(path.name for path in (tmp_path / "copy").iterdir()) == [
        "gauss.lean",
        "tenth.lean",
    ]


@needs_lean
def test_a_statement_that_does_not_compile_stops_the_run_or_in_a_contest_fails_alone(tmp_path):
    (tmp_path / "sheet.lean").write_text(BAD)
    with Simulator(latency=0) as simulator:
        code, output = qedflow(tmp_path, *RUN, env=WITHOUT_PREFECT | simulator.env)
        assert code == 2 and "The statement of 'bad' does not compile" in output
        qedflow(tmp_path, *RUN, "--contest", env=WITHOUT_PREFECT | simulator.env)
        assert not simulator.served()
    good, bad = results(tmp_path / "out").values()
    assert (good["lean"], bad["state"], bad["answer"]) == ("verified", "failed", "blank")


@pytest.mark.slow
def test_without_lean_the_run_says_how_to_install_it(tmp_path):
    (tmp_path / "sheet.lean").write_text(SHEET)
    env = {"PATH": str(tmp_path), "QEDFLOW_BASE_URL": "http://127.0.0.1:1/v1", "QEDFLOW_MODEL": "m"}
    code, output = qedflow(tmp_path, *RUN, env=WITHOUT_PREFECT | env)
    assert code == 2 and "is a Lean problem. Lean is not on PATH" in output
