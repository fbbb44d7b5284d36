import json

import pytest
from typer.testing import CliRunner

from qedflow.cli.main import make_app
from qedflow.core.errors import InputError
from qedflow.core.lean.commands import commands_of, has_sorry
from qedflow.core.problems.problem import Problem
from qedflow.core.problems.reader import read_problems

WITH_ANSWER = """import Mathlib

open Nat

noncomputable abbrev contest_1_solution : Set Nat := sorry
-- {n | n = 41}
/--
Find all $n$ with $n + 1 = 42$. The word sorry here is no gap.
theorem not_one : False := sorry
-/
theorem contest_1
(n : Nat)
: n + 1 = 42 ↔ n ∈ contest_1_solution :=
sorry
"""
MANY = """/- A header /- nested -/ with sorry. -/
import Std

namespace Sheet

def twice (n : Nat) := n + n

abbrev first_solution : Nat := sorry

/-- The first. -/
@[simp]
theorem first : twice 2 = first_solution := by
  sorry

theorem from_first : first_solution = twice 2 := first.symm

theorem known : twice 0 = 0 := rfl
#eval twice 3

set_option maxRecDepth 99 in
open Nat in
private theorem second (n : Nat) : twice n = 2 * n := by sorry

section
variable (m : Nat)

theorem third : "sorry -- no".length ≤ twice m + 11 := by
  open Nat in
  sorry
end

end Sheet

def later := 1
"""
PLAIN = "theorem plain : 1 = 1 := sorry\n"


def read(path, text=None, **options):
    if text is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_problems(path, **options)


def names(problem):
    return [it.name for it in commands_of(problem.latex) if it.declares]


def test_a_file_with_one_theorem_keeps_its_docstring_and_loses_the_given_answer(tmp_path):
    found = read(tmp_path / "c1.lean", WITH_ANSWER)
    (problem,) = found.problems
    assert (problem.id, problem.in_lean) == ("c1", True)
    assert problem.latex == WITH_ANSWER.replace("-- {n | n = 41}", "")
    assert "give the answer away" in found.warnings[0]


def test_each_open_theorem_is_a_problem_with_what_comes_before_it_and_no_other_gap(tmp_path):
    first, second, third = read(tmp_path / "sheet.lean", MANY).problems
    assert [it.id for it in (first, second, third)] == ["Sheet.first", "Sheet.second", "Sheet.third"]
    assert names(first) == ["twice", "first_solution", "first"]
    assert names(second) == ["twice", "known", "second"]
    assert "/-- The first. -/\n@[simp]\ntheorem first" in first.latex and "The first" not in second.latex
    assert "99 in\nopen Nat in\nprivate theorem second" in second.latex
    assert "99" not in third.latex and "#eval" not in third.latex
    assert third.latex.endswith("  open Nat in\n  sorry\nend\nend Sheet\n")


@pytest.mark.parametrize("text", [WITH_ANSWER, MANY, "", "/- never closed", 'def s := "open', "theorem"])
def test_commands_lose_no_text(text):
    assert "".join(command.text for command in commands_of(text)) == text


def test_sorry_in_a_comment_a_string_or_a_name_is_no_gap():
    assert not has_sorry('def not_sorry := ("sorry", \'"\') -- sorry\n/- /- -/ sorry -/')
    assert has_sorry("def a := '\"'\ndef b' : Nat := (sorry)")


def test_a_lake_projects_own_files_its_packages_and_a_runs_output_are_skipped(tmp_path):
    root = tmp_path / "project"
    for name in ("lakefile.lean", ".lake/packages/P.lean", "out/drafts/a.lean", "A/p.lean", "B/p.lean"):
        read(root / name.replace("lakefile", "x"), PLAIN)
    (root / "x.lean").rename(root / "lakefile.lean")
    (root / "out/state").mkdir()
    for name in ("out/state/run.lock", "lake-manifest.json", "NOTES.md", "Library.lean"):
        (root / name).write_text("def one := 1")
    assert [problem.id for problem in read(root).problems] == ["A.p", "B.p"]


def test_lean_and_latex_problems_share_a_folder(tmp_path):
    read(tmp_path / "set/a.lean", PLAIN)
    read(tmp_path / "set/b.tex", "Prove it.")
    assert {it.id: it.in_lean for it in read(tmp_path / "set").problems} == {"a": True, "b": False}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_the_same_problem(tmp_path, encoding):
    saved = read(tmp_path / "c1.lean.txt", WITH_ANSWER.replace("\n", "\r\n").encode(encoding))
    assert saved.problems[0].latex == read(tmp_path / "c1.lean", WITH_ANSWER).problems[0].latex


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("theorem done : 1 = 1 := rfl", "a theorem that has sorry"),
        ("example : 1 = 1 := sorry", "Make it a theorem"),
        ("theorem old : 1 = 1 :=\nbegin\n  sorry\nend", "Lean 3"),
    ],
)
def test_a_file_with_nothing_to_work_on_says_why(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path / "a.lean", text)


def test_the_listing_names_the_answer_and_its_json_reads_back(tmp_path):
    problems = read(tmp_path / "sheet.lean", MANY).problems
    command = ["problems", str(tmp_path / "sheet.lean")]
    assert "Sheet.first.lean" in CliRunner().invoke(make_app(), command).stdout
    listed = CliRunner().invoke(make_app(), [*command, "--json"]).stdout
    assert read(tmp_path / "again.json", listed).problems == problems


def test_a_latex_problem_is_stored_as_it_always_was():
    assert set(json.loads(Problem(id="p", latex="x", stem="p").model_dump_json())) == {"id", "latex", "stem"}


INDENTED = """section
  variable (p : Prop)
  theorem first : p → p := by
    open Nat in
    sorry

  open Nat
  variable (q : Prop)
  local infixl:70 " * " => Nat.add
  #check q
  theorem second : 2 * 3 = 5 := sorry
end

theorem third : True := sorry
irreducible_def seven : Nat := 7
theorem fourth : seven = 7 := sorry
"""
RESTING = """theorem Even.mul : True := sorry
theorem small : 1 < 3 := sorry
theorem smaller : 1 < 4 := Nat.lt_succ_of_lt small
def one : Fin 4 := ⟨1, smaller⟩
instance : Add Int := ⟨Int.mul⟩
theorem Odd.mul : (2 + 2 : Int) = 4 := sorry
theorem value : one.val = 1 := sorry
"""


def test_commands_after_another_problem_are_kept_however_they_are_indented(tmp_path):
    first, second, _, fourth = read(tmp_path / "sheet.lean", INDENTED).problems
    assert first.latex.endswith("    open Nat in\n    sorry\n\nend\n")
    assert 'open Nat\n  variable (q : Prop)\n  local infixl:70 " * "' in second.latex
    assert "#check" not in second.latex and "irreducible_def seven" in fourth.latex


def test_an_instance_is_kept_since_it_can_change_what_a_statement_means(tmp_path):
    problem = read(tmp_path / "sheet.lean", RESTING).problems[2]
    assert "instance : Add Int" in problem.latex and names(problem) == ["Odd.mul"]


def test_a_statement_that_needs_another_open_theorem_asks_for_both(tmp_path):
    problem = read(tmp_path / "sheet.lean", RESTING).problems[3]
    assert names(problem) == ["small", "smaller", "one", "value"]
