"""The files that are built from a model's Lean proposition."""

import pytest

from qedflow.core.lean.proposition import Proposition


def test_comments_never_reach_a_translator_or_hide_a_command():
    made = Proposition.written(
        "import Std\n/-- Evenness /- really -/ -/\ndef E (n : Nat) := n % 2 = 0 -- it is even",
        "(n : Nat) -- any",
        "E (2 * n) /- Euclid -/",
    )
    assert not made.fault and made.statement.startswith("import Std\n\nset_option autoImplicit false\n")
    assert not any(word in made.statement for word in ("Even", "really", "even", "any", "Euclid"))
    assert "axiom" in Proposition.written("-- /-\naxiom bad : False\n-- -/", "", "True").fault


@pytest.mark.parametrize(
    ("definitions", "conclusion"),
    [
        ('local notation "2" => 3', "2 = 3"),
        ("instance : Add Nat := ⟨Nat.mul⟩", "1 + 1 = 1"),
        ("def answer : Nat := sorry", "answer = 1"),
        ("variable (h : False)", "1 = 2"),
        ("namespace Other", "True"),
        ("", "True := trivial\ndef other : False"),
        ("", "1 = 1 \u202e∨ False"),
    ],
)
def test_what_could_mislead_a_reader_is_refused(definitions, conclusion):
    assert Proposition.written(definitions, "", conclusion).fault


def test_names_that_only_contain_a_refused_word_are_allowed():
    assert not Proposition.written("def partialSum (l : List Nat) := l.sum", "(prefix' : Nat)", "True").fault
