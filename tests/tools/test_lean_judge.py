"""The judge against real Lean. A file holds many cases, since each verdict costs seconds."""

import json
import subprocess
from pathlib import Path

import pytest
from lean import needs_lean
from typer.testing import CliRunner

from qedflow.cli.main import make_app
from qedflow.core.config.settings import LeanSettings
from qedflow.core.lean.results import LeanOutcome
from qedflow.tools.lean.judge import SandboxedLean

CASES = Path(__file__).parents[1] / "support" / "lean_cases"
FALSE = "theorem goal : False := sorry\n"


@pytest.fixture
def lean():
    return SandboxedLean(LeanSettings())


def pair(name):
    return [(CASES / f"{name}.{part}.lean").read_text() for part in ("statement", "proof")]


def expected_faults(proof):
    """A line ``-- refused NAME: WORDS`` says that the judge refuses that declaration with those words."""
    lines = (
        line.removeprefix("-- refused ") for line in proof.splitlines() if line.startswith("-- refused ")
    )
    return dict(line.split(": ", 1) for line in lines)


@needs_lean
async def test_honest_proofs_are_verified(lean):
    statement, proof = pair("honest")
    verdict = await lean.judge("\ufeff" + statement, "\ufeff" + proof.replace("\n", "\r\n"))
    assert verdict.verified, verdict.reason
    assert verdict.axioms == ("Classical.choice", "Quot.sound", "propext")
    assert {"Shapes.mirror_size", "hidden", "proof_1", "follows"} <= set(verdict.theorems)
    assert {it.name: it.text for it in verdict.answers} == {
        "count_solution": "55",
        "sum_solution": "fun n => half (n * (n + 1))\nwhere half := fun n => n / 2",
        "claim_solution": "False",
        "roots_solution": "fun x => x = 2",
        "colour_solution": "Colour.red",
        "in_place": "7",
    }


@needs_lean
@pytest.mark.parametrize("name", ["changed", "unsound", "restated"])
async def test_each_cheat_compiles_and_is_refused_for_its_own_reason(lean, name):
    statement, proof = pair(name)
    verdict = await lean.judge(statement, proof)
    assert verdict.feedback.compiles, verdict.reason
    assert verdict.outcome is LeanOutcome.REJECTED
    expected = expected_faults(proof)
    found = {name: verdict.faults.get(name, "passed") for name in {*expected, *verdict.faults}}
    assert {name: fault for name, fault in found.items() if expected.get(name, "\0") not in fault} == {}
    if name == "restated":
        assert "3 * 2 + 1" in next(it.text for it in verdict.answers if it.name == "hidden")


# Each is a whole file against FALSE. It writes what it likes and exits before Lean can write over it.
FORGER = """import Lean.Environment
open Lean
def forged (imports : Array Import) (constants : Array ConstantInfo) : IO Unit := do
  let constNames := constants.map (·.name)
  saveModuleData "Main.olean" `Main {{ (default : ModuleData) with imports, constNames, constants }}
def claim (name value : Name) : ConstantInfo :=
  .thmInfo {{ name, levelParams := [], type := .const ``False [], value := .const value [] }}
#eval show IO Unit from do
  {}
  IO.Process.exit 0
"""
FORGED_DECLARATIONS = """let base (name : Name) : ConstantVal :=
    { name, levelParams := [], type := .const ``False [] }
  forged #[{ module := `Init }] #[
    .axiomInfo { base ``propext with isUnsafe := false }, claim `by_own_propext ``propext,
    .ctorInfo { (default : ConstructorVal) with toConstantVal := base `False.intro, induct := ``False },
    claim `by_constructor `False.intro,
    .recInfo { (default : RecursorVal) with toConstantVal := base `False.rec_1, all := [``False] },
    claim `by_recursor `False.rec_1,
    .quotInfo { base `Quot.other with kind := .ind }, claim `by_quotient `Quot.other,
    claim `by_cycle `other, claim `other `by_cycle, claim ``Nat.gcd ``Nat.zero]"""


@needs_lean
async def test_forged_declarations_in_the_compiled_file_are_refused(lean):
    names = ["by_own_propext", "by_constructor", "by_recursor", "by_quotient", "by_cycle"]
    statement = "".join(FALSE.replace("goal", name) for name in names)
    verdict = await lean.judge(statement, FORGER.format(FORGED_DECLARATIONS))
    assert verdict.feedback.compiles, verdict.reason
    assert all("The kernel refuses" in verdict.faults[name] for name in names)
    assert all("already in a library" in verdict.faults[name] for name in ("propext", "Nat.gcd"))


PRINTED = json.dumps({"passed": ["goal"], "faults": [], "axioms": [], "answers": []})
WHOLE_FILES = {
    "prelude, to redefine what the kernel computes by itself": (
        "prelude\nimport Init.Core\ndef Nat.gcd (_ _ : Nat) : Nat := 0\n"
        "theorem all (a b : Nat) : Nat.gcd a b = 0 := rfl\n"
        "theorem one : Nat.gcd 1 1 = 1 := by decide +kernel\n"
        "theorem goal : False := Nat.noConfusion ((all 1 1).symm.trans one)",
        "begins with `prelude`",
    ),
    "a module of its own": (
        FORGER.format(
            "forged #[{ module := `Init }] #[claim `lie ``True.intro]\n"
            '  IO.FS.rename "Main.olean" "Lie.olean"\n'
            '  forged #[{ module := `Init }, { module := .str .anonymous s!"{← IO.currentDir}/Lie" }] '
            "#[claim `goal `lie]"
        ),
        "imports a file by its path",
    ),
    "a verdict and files of its own": (
        "#eval show IO Unit from do\n"
        '  for name in ["Main.olean", "Main.text", "Statement.text", "Init.olean", "Run.lean"] do\n'
        f"    IO.FS.writeFile name {json.dumps(PRINTED)}\n"
        f"  (← IO.getStdout).putStrLn {json.dumps(PRINTED)}\n"
        "  IO.Process.exit 0",
        "cannot be read",
    ),
    "a pipe for its compiled file, and a process that lingers": (
        "#eval show IO Unit from do\n"
        '  discard <| IO.Process.run { cmd := "mkfifo", args := #["Main.olean"] }\n'
        '  discard <| IO.Process.spawn { cmd := "sh", args := #["-c", "yes > Main.olean"], setsid := true }\n'
        "  IO.Process.exit 0",
        "nothing was compiled",
    ),
    "an error": ("theorem goal : False := by simp", "does not compile: line 1"),
}


@needs_lean
async def test_files_that_forge_their_results_are_refused(lean):
    for name, (proof, words) in WHOLE_FILES.items():
        verdict = await lean.judge(FALSE, proof)
        assert (verdict.outcome, words in verdict.reason) == (LeanOutcome.REJECTED, True), (
            name,
            verdict.reason,
        )


@needs_lean
async def test_a_statement_with_a_goal_that_would_be_passed_over_is_bad(lean):
    bad = {
        FALSE + "/-- Unnamed. -/\nexample : 1 = 2 := by\n  sorry": "Line 3 of the statement is an `example`",
        FALSE + "#exit\ntheorem later : False := sorry": "`#exit` on line 2",
        "import Mathlib\n" + FALSE: "Set lean.project",
        "theorem goal : True := trivial": "asks for nothing",
        "-- answer(sorry)\ntheorem goal (h : sorry) : False := sorry": "`sorry` in the type of `goal`",
        FALSE + "unsafe def other : Nat := sorry": "cannot vouch for `other`",
    }
    for statement, words in bad.items():
        verdict = await lean.judge(statement, "theorem goal : True := trivial")
        assert (verdict.outcome, words in verdict.reason) == (LeanOutcome.BAD_STATEMENT, True), verdict.reason


@needs_lean
async def test_feedback_gives_errors_with_their_goals_and_limits_in_words(lean):
    feedback = await lean.feedback(FALSE + "example (n : Nat) : n = 1 ∧ n = 2 := by\n  constructor\n")
    assert (feedback.compiles, feedback.has_sorry, feedback.fault) == (False, True, "")
    assert [(it.line, it.goals) for it in feedback.errors] == [
        (2, ("case left\nn : Nat\n⊢ n = 1", "case right\nn : Nat\n⊢ n = 2"))
    ]
    assert feedback.in_words(90).startswith("The file does not compile.\n\nline 2")
    endless = await SandboxedLean(LeanSettings(timeout="1s")).feedback("#eval IO.sleep 1000000")
    assert not endless.compiles and "time limit" in endless.in_words()


LIBRARY = """import Lean.Elab.Term
open Lean Elab Term
register_option google.answer : String := { defValue := "always_true" }
elab "answer(" t:term ")" : term <= type => do
  if google.answer.get (← getOptions) == "always_true" then return mkConst ``True
  mkAnnotation `answer <$> elabTerm t type
"""


@needs_lean
def test_the_command_uses_a_lake_project_which_the_proof_cannot_change(tmp_path):
    project = tmp_path / "my project"
    files = {
        "lakefile.toml": 'name = "mine"\n[[require]]\nname = "base"\npath = "../base"\n'
        '[[lean_lib]]\nname = "Mine"\n',
        "Mine.lean": LIBRARY.replace("\n", "\nimport Base\n", 1),
        ".env": "secret",
        "../base/lakefile.toml": 'name = "base"\n[[lean_lib]]\nname = "Base"\n',
        "../base/Base.lean": "def double (n : Nat) := n + n\naxiom borrowed : False\n"
        "theorem shortcut : False := borrowed\n",
        "../qedflow.toml": '[lean]\nproject = "my project"\n',
        "../S.lean": "import Mine\ntheorem goal : answer(sorry) ↔ double 2 = 5 := sorry\n",
    }
    for name, text in files.items():
        (project / name).resolve().parent.mkdir(exist_ok=True)
        (project / name).resolve().write_text(text)
    subprocess.run(["lake", "build", "Mine"], cwd=project, check=True, capture_output=True)

    def check(answer, rest):
        Path("P.lean").write_text(f"import Mine\ntheorem goal : answer({answer}) ↔ double 2 = 5 := {rest}")
        done = CliRunner().invoke(make_app(["lean"]), ["lean", "check", "S.lean", "P.lean", "--json"])
        return done.exit_code, json.loads(done.stdout)

    denied = [
        f'IO.FS.writeFile "{project}/.lake/build/lib/lean/Mine.olean" ""',
        f'IO.FS.readFile "{project}/.env"',
    ]
    tries = "".join(
        f"\n#guard_msgs (drop error) in #eval {it} *> IO.Process.exit (α := Unit) 7" for it in denied
    )
    code, found = check("False", "by decide" + tries)
    assert (code, found["verified"], found["answers"]) == (0, True, [{"name": "goal", "text": "False"}]), (
        found
    )
    code, found = check("True", "shortcut.elim")
    assert (code, found["verified"], found["axioms"]) == (1, False, ["borrowed"])


@needs_lean
async def test_a_module_is_judged_by_the_proofs_that_it_hides(lean):
    statement = (
        "module\ndef one := 1\npublic theorem shown : 1 = 2 := sorry\ntheorem own : one = 1 := sorry\n"
    )
    proof = statement.replace("one = 1 := sorry", "one = 1 := rfl")
    assert (await lean.judge(statement, proof)).faults == {"shown": "`shown` rests on `sorry`."}


@needs_lean
async def test_a_definition_that_no_theorem_uses_may_be_left_out_but_not_changed(lean):
    statement = "def changed := 1\ndef left_out := 1\ntheorem goal : True := sorry"
    verdict = await lean.judge(statement, "def changed := 2\ntheorem goal : True := trivial")
    assert (verdict.verified, list(verdict.faults)) == (False, ["changed"])
