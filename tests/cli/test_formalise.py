"""Asking a stopped run to formalise, and approving a statement, by command and in the console."""

import sys
from html import escape

import pytest
from console import served
from recorded import answer, command
from stopped_run import PROOF, Stopped
from workbench import NoTex
from written_run import MARKUP

from qedflow.core.frozen import sha256
from qedflow.core.lean.formalising import Formalisation
from qedflow.tools.latex.compiler import PdfLatex

STATEMENT = "theorem claim : 1 < 2 := by\n  sorry\n"
DONE = ("--problem", "done")


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(PdfLatex, "render", NoTex.render)
    return Stopped(tmp_path / "out")


def verified(run, statement=STATEMENT, **fields):
    said = {"target": "theorem", "original": "One is below two.", "translation": "Two exceeds one."} | fields
    row = Formalisation(sha256=sha256(PROOF), outcome="verified", statement=statement, proof="decide", **said)
    run.append("done", row)
    return row.statement_sha256


def entry(run):
    return run.folder.read_results().entry("done")


def test_a_request_is_stored_once_and_gives_the_run_work_without_touching_the_answer(run):
    first, again = (answer("lean", "formalise", run.root, *DONE) for _ in range(2))
    assert first["resume"] and (first["repeated"], again["repeated"]) == (False, True)
    assert (entry(run).answer, entry(run).state, entry(run).human_input) == ("accepted", "pending", False)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("formalise", "--problem", "open"), "no accepted proof"),
        (("formalise", *DONE), "verified the theorem of 'done' already"),
        (("formalise", *DONE, "--note", "a\udcff"), "not text"),
        (("approve", "--problem", "open"), "no verified Lean statement"),
        (("approve", *DONE, "--statement", ""), "at least 12"),
        (("approve", *DONE, "--statement", "0" * 64), "no verified statement with the hash"),
    ],
)
def test_what_cannot_be_done_is_refused(run, words, cause):
    verified(run)
    done = command("lean", words[0], run.root, *words[1:])
    assert done.code == 2 and cause in done.err and not run.view.instructions


def test_an_approval_is_of_the_bytes_that_were_shown_and_lapses_with_the_proof(run, monkeypatch):
    monkeypatch.setattr(sys.stdin, "isatty", lambda: False)
    name = verified(run)
    shown = command("lean", "approve", run.root, *DONE)
    assert all(text in shown.out for text in ("One is below two.", "1 < 2", "Two exceeds one."))
    assert name[:12] in shown.err and not run.view.instructions
    answer("lean", "approve", run.root, *DONE, "--statement", name[:12])
    assert (entry(run).lean, entry(run).human_input) == ("verified", False)

    verified(run, other := STATEMENT.replace("2", "3"))
    answer("lean", "formalise", run.root, *DONE, "--note", "It is 2.")
    assert entry(run).lean == "verified_unapproved" and "It is 2." in run.folder.report.read_text()
    assert "no person has approved it" in run.folder.report.read_text()
    assert (run.root / entry(run).formalisations[0].files[0]).read_text() == other

    run.steer("reject", *DONE, "It is not so.")
    assert (entry(run).lean, entry(run).formalisations) == (None, ()) and not [*run.root.glob("lean/*")]


def test_a_copy_of_the_answers_has_the_lean_files_for_as_long_as_they_stand(run, tmp_path):
    verified(run)
    sent = tmp_path / "sent"
    command("export", run.root, "--to", sent)
    assert [(sent / name).read_text() for name in entry(run).formalisations[0].files] == [STATEMENT, "decide"]
    run.steer("reject", *DONE, "It is not so.")
    command("export", run.root, "--to", sent)
    assert not [*sent.glob("lean/*")]


def test_an_approved_lemma_is_no_verified_theorem(run):
    answer("lean", "approve", run.root, *DONE, "--statement", verified(run, target="lemma"))
    (lemma,) = entry(run).formalisations
    assert entry(run).lean is None and lemma.approved and "not the theorem" in lemma.says


def test_a_replaced_statement_takes_the_lean_files_with_it(run):
    answer("lean", "approve", run.root, *DONE, "--statement", verified(run))
    assert len([*run.root.glob("lean/*")]) == 2
    run.steer("replace", *DONE, "Show that $2 < 3$.")
    assert entry(run).lean is None and not [*run.root.glob("lean/*")]


@pytest.mark.slow
def test_the_console_shows_the_three_texts_as_text_and_approves_only_what_it_showed(run):
    old = verified(run)
    name = verified(
        run, f"theorem claim : {MARKUP}", original=f"Original {MARKUP}", translation=f"Back {MARKUP}"
    )
    with served(run.root) as console:
        page = console.get("/r/out/p/p0/lean").text
        assert all(f"{words} {escape(MARKUP[:17])}" in page for words in ("Original", "Back", "claim :"))
        assert "<img src=x" not in page and f'value="{name}"' in page and "no person has approved" in page
        assert console.post("/r/out/steer/approve", json={"stem": "p0", "statement": old}).status_code == 400
        assert console.post("/r/out/steer/approve", json={"stem": "p0", "statement": name}).is_success
        assert entry(run).lean == "verified" and "steer/approve" not in console.get("/r/out/p/p0/lean").text
        assert console.post("/r/out/steer/formalise", json={"stem": "p0", "text": "Use Int."}).is_success
        assert "is not finished" in console.get("/r/out/p/p0/lean").text
