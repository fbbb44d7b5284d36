"""Lean problems through the real strategies and gate, with a scripted Lean and a scripted model."""

import json

import pytest
from lean import ScriptedLean, needs_lean, verdict_by_words
from scripted_model import scripted_bench, tasks, verdict

from qedflow.core.chat import Message, ToolCall
from qedflow.core.frozen import sha256
from qedflow.core.journal.records import Stop
from qedflow.core.lean.automation import trial_of
from qedflow.core.lean.results import LeanAnswer, LeanOutcome, LeanVerdict
from qedflow.core.scheduling.reserve import account_with_reserve
from qedflow.core.steering.instructions import Instruction, Verb
from qedflow.flows.strategies.kit import Brief, gate, review, write_draft
from qedflow.tools.lean.judge import SandboxedLean

STATEMENT = "import Std\n\ndef f (n : Nat) := n\n\ntheorem goal : f 1 = 1 := sorry\n"
ASKING = "abbrev goal_solution : Nat := sorry\n\ntheorem goal : 1 + 1 = goal_solution := sorry\n"


def file(proof, helpers=""):
    return STATEMENT.replace("sorry", proof).replace("theorem goal", f"{helpers}theorem goal")


def reply(source):
    return f"Here it is.\n```lean\n{source}```\n<approach>Directly.</approach>"


def lean_bench(root, script, strategy="rlcr", statement=STATEMENT, lean=None, run=None, **settings):
    settings = {"lean": {"automation": False}, "run": {"strategy": strategy} | (run or {})} | settings
    bench = scripted_bench(root, script, statement=statement, language="lean", **settings)

    async def screenings():
        raise AssertionError("a Lean problem has no referees to screen")

    bench.ports = {"lean": lean or ScriptedLean(), "screenings": screenings}
    return bench


def roles(bench):
    return {request.role for request in bench.requests}


def prompt(bench, task):
    return "\n".join(message.content for message in bench.request(task).messages)


@pytest.mark.parametrize("strategy", ["portfolio", "population", "rlcr", "oneshot"])
async def test_each_strategy_ships_the_judged_bytes_and_asks_no_referee(tmp_path, strategy):
    bench = lean_bench(tmp_path, {"*": reply(file("honest"))}, strategy)
    assert (await bench.work()).stop is Stop.ACCEPTED
    entry = bench.entry
    assert (entry.file, entry.answer, entry.outcome, entry.lean) == (
        "p.lean",
        "accepted",
        "proved",
        "verified",
    )
    assert bench.answer == file("honest") and entry.sha256 == sha256(bench.answer)
    assert bench.ports["lean"].judged[1:] == [(STATEMENT, bench.answer)]
    assert roles(bench) == {"solve"} and "verified it against the given statement" in entry.reason
    assert not [*bench.folder.root.glob("*.pdf"), *bench.folder.root.rglob("*.tex")]


async def test_a_worker_is_told_of_its_lean_and_gets_errors_and_goals_back(tmp_path):
    def judge(statement, proof):
        return verdict_by_words(statement, proof).model_copy(update={"version": "4.99.0"})

    call = ToolCall(id="c", name="lean", arguments=json.dumps({"code": "wrong"}))
    script = {
        "r1/solve": Message(role="assistant", content="", tool_calls=(call,)),
        "r1/solve#turn2": reply(file("wrong")),
        "r1/fix1": reply(file("sorry")),
        "r2/solve": reply(file("a_cheat")),
        "r3/solve": reply(file("honest").removeprefix("import Std\n\n")),
    }
    bench = lean_bench(tmp_path, script, lean=ScriptedLean(on_judge=judge))
    await bench.work()
    assert "version 4.99.0. The statement imports Std" in prompt(bench, "r1/solve")
    last = {task: bench.request(task).messages[-1].content for task in script}
    assert "⊢ False" in last["r1/solve#turn2"]
    assert "line 5" in last["r1/fix1"] and "⊢ False" in last["r1/fix1"]
    assert "goal still has `sorry`" in last["r2/solve"]
    assert "Rejected by a script" in last["r3/solve"]
    assert bench.answer == file("honest")


@pytest.mark.parametrize("proof", ["sorry", "wrong", "a_cheat"])
async def test_what_is_no_proof_is_only_the_best_draft_under_any_policy(tmp_path, proof):
    eased = {"panel": False, "scope": False, "citations": False, "sanity": False}
    bench = lean_bench(tmp_path, {"*": reply(file(proof))}, run={"export": "draft"}, gate=eased)
    assert (await bench.work()).stop is Stop.EXHAUSTED
    assert (bench.entry.answer, bench.entry.lean, roles(bench)) == ("blank", None, {"solve"})
    assert all(line.startswith("-- ") for line in bench.answer.splitlines())
    assert (bench.folder.root / bench.entry.best_draft).read_text() == file(proof)


@pytest.mark.parametrize(("proof", "accepted"), [("sorry", False), ("a_cheat", False), ("honest", True)])
async def test_a_users_strategy_cannot_get_past_the_judge(tmp_path, proof, accepted):
    bench = lean_bench(tmp_path, {"*/solve": reply(file(proof)), "*": verdict("mistaken")})
    async with bench.desk() as desk:
        _, draft = await write_draft(desk, "mine", Brief())
        check = await review(desk, "mine/review", draft, None)
        ruling = await gate(desk, "mine", draft, check)
    assert (check.passed, ruling.accepted, roles(bench)) == (accepted, accepted, {"solve"})


async def test_a_fresh_attempt_is_shown_the_helpers_that_compiled(tmp_path):
    helpers = "theorem good : True := trivial\n\n"
    helpers += "theorem bad : False := wrong\n\ntheorem leans : 0 = 1 := bad.elim\n\n"
    bench = lean_bench(tmp_path, {"*": reply(file("sorry", helpers))}, rlcr={"compile_repairs": 0})
    async with bench.desk() as desk:
        await write_draft(desk, "one", Brief())
        await write_draft(desk, "two", Brief(notebook=True))
    told = prompt(bench, "two/solve")
    assert "theorem good : True := trivial" in told and "theorem bad" not in told and "leans" not in told


async def test_lemmas_are_judged_one_by_one_and_assembled_with_no_call(tmp_path):
    lemmas = "theorem a : 1 = 1 := sorry\n\ntheorem b : 2 = 2 := sorry\n-- uses: a\n\n"
    proved = {"a": "theorem a_aux : True := trivial\n\ntheorem a : 1 = 1 := honest\n"}
    proved["b"] = "theorem b : 2 = 2 := honest\n"

    def prove(request):
        if "Yours is a," in request.messages[1].content:
            return reply(proved["a"] if "mend" in request.task else "theorem a : 1 = 1 := wrong\n")
        assert proved["a"] in request.messages[1].content
        return reply(f"import Std\n\ndef f (n : Nat) := n\n\n{proved['a']}\n{proved['b']}")

    script = {
        "*/plan1": reply(file("sorry", lemmas)),
        "*/plan1#mend1": reply(file("b", lemmas)),
        "*/prove*": prove,
    }
    bench = lean_bench(tmp_path, script, "decompose")
    assert (await bench.work()).stop is Stop.ACCEPTED
    assert "goal has `sorry`" in prompt(bench, "lemmas/plan1#mend1")
    assert bench.answer == file("b", f"{proved['a']}\n{proved['b']}\n") and roles(bench) == {"plan", "lemma"}
    assert len(bench.ports["lean"].judged) == 4
    assert list(bench.state.notebook.proved)[:2] == list(proved.values())


def with_answers(statement, proof):
    answer = LeanAnswer(name="goal_solution", text=proof.partition(":= ")[2].partition("\n")[0])
    return verdict_by_words(statement, proof).model_copy(update={"answers": (answer,)})


@pytest.mark.parametrize("doubt", ["restates", "could_not_tell"])
async def test_an_answer_needs_both_readers_and_a_refused_one_is_not_read_again(tmp_path, doubt):
    def filled(answer, proof):
        return reply(ASKING.replace("sorry", answer, 1).replace("sorry", proof))

    script = {
        "r1/solve": filled("1 + 1", "honest"),
        "r2/solve": filled("1 + 1", "honest_again"),
        "r3/solve": filled("2", "honest"),
        "r1/gate/answer2": verdict(doubt),
        "*/answer*": verdict("explicit"),
    }
    lean = ScriptedLean(on_judge=with_answers)
    bench = lean_bench(tmp_path, script, statement=ASKING, lean=lean)
    await bench.work()
    assert tasks(bench, "gate") == ["r1/gate/answer", "r1/gate/answer2", "r3/gate/answer", "r3/gate/answer2"]
    assert "honest" not in prompt(bench, "r1/gate/answer") and "1 + 1\n</solution>" in prompt(
        bench, "r1/gate/answer"
    )
    assert "Give the value itself" in bench.request("r2/solve").messages[-1].content
    assert ":= 2\n" in bench.answer and bench.entry.reason.endswith("goal_solution := 2")


async def test_a_judge_that_cannot_run_fails_the_problem_and_a_retry_repeats_no_call(tmp_path):
    lean = ScriptedLean()
    lean.on_judge = lambda statement, proof: (
        LeanVerdict(outcome=LeanOutcome.NOT_RUN, reason="No room.")
        if "honest" in proof
        else verdict_by_words(statement, proof)
    )
    bench = lean_bench(tmp_path, {"*": reply(file("honest"))}, lean=lean)
    status = await bench.work()
    assert (status.stop, bench.entry.answer) == (Stop.ERROR, "blank") and "No room." in status.reason
    lean.on_judge = verdict_by_words
    assert (await bench.work()).stop is Stop.ACCEPTED and len(bench.requests) == 1


async def test_a_bad_statement_fails_its_problem_before_any_call(tmp_path):
    bench = lean_bench(tmp_path, {}, statement=file("wrong"))
    assert "does not compile" in (await bench.work()).reason and not bench.requests


async def test_a_persons_rejection_withdraws_a_verified_proof_and_the_search_goes_on(tmp_path):
    script = {
        "r1/solve": reply(file("honest")),
        "*/solve": reply(file("honest_too")),
        "*": verdict("resolved"),
    }
    bench = lean_bench(tmp_path, script)
    await bench.work()
    told = Instruction(
        key="i1", number=1, verb=Verb.REJECT, problem="p", text="Too slow.", about=bench.entry.sha256
    )
    async with bench.desk() as desk:
        await desk.recorder.commit([told])
    await bench.work()
    assert bench.answer == file("honest_too") and bench.entry.human_input


@pytest.mark.parametrize(("statement", "checks"), [(STATEMENT, 0), (ASKING, 2)])
async def test_a_budget_keeps_back_only_what_the_checks_of_an_answer_cost(tmp_path, statement, checks):
    settings = {"budget": {"problem": {"tokens": 2_000_000}}, "statement": statement}
    bench = lean_bench(tmp_path, {"*": reply(statement)}, "oneshot", **settings)
    await bench.work()
    kept = account_with_reserve(bench.settings, bench.state).reserve.needed.tokens
    assert kept // bench.state.spend.tokens == checks


SUM = """namespace Sums

def total : Nat → Nat
  | 0 => 0
  | n + 1 => total n + (n + 1)

/-- Gauss's sum. -/
theorem gauss (n : Nat) : 2 * total n = n * (n + 1) := by
  sorry

end Sums
"""


@needs_lean
async def test_real_lean_checks_a_sketch_its_lemma_and_their_assembly(tmp_path):
    bench = lean_bench(tmp_path, {}, "decompose", SUM)
    bench.ports["lean"] = SandboxedLean(bench.settings.lean)
    assert (await bench.work(600)).stop is Stop.ACCEPTED
    assert roles(bench) == {"plan", "lemma"} and "simulated_step" in bench.answer


@needs_lean
async def test_a_tactic_that_the_imports_lack_does_not_spoil_the_others(tmp_path):
    trial = trial_of("import Library\n\ntheorem t (a b : Nat) : a < b → a ≠ b := sorry\n")
    lean = SandboxedLean(lean_bench(tmp_path, {}).settings.lean)
    feedback = await lean.feedback(trial.source.replace("import Library", ""))
    assert "intros; nlinarith" in trial.lines and trial.closing(feedback) == ["intros; omega", "grind"]
