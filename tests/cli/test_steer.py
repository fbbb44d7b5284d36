"""``qedflow steer`` on a run that has stopped, and what a later start makes of it."""

import io
import json
import shlex
import shutil
import sys
import time
from contextlib import closing, suppress
from dataclasses import replace

import pytest
from recorded import answer, command
from stopped_run import PROOF, Stopped

from qedflow.core.clock import Deadline, SystemClock
from qedflow.core.config.sections import Ceilings
from qedflow.core.errors import InputError
from qedflow.core.journal.database import Journal
from qedflow.core.journal.records import Status
from qedflow.core.output import files
from qedflow.core.problems.problem import Problem
from qedflow.core.scheduling.budget import Limit
from qedflow.core.search.drafts import Written
from qedflow.flows.run.opening import RunSpec, open_folder
from qedflow.flows.steering import verbs
from qedflow.flows.steering.places import FolderPlace, reach
from qedflow.flows.steering.receipts import receipt


@pytest.fixture
def run(tmp_path):
    return Stopped(tmp_path / "out")


def inherited(run, name):
    problem = next(problem for problem in run.view.problems.values() if problem.id == name)
    with closing(Journal.open(problem.journal)) as journal:
        return [journal.text(document.text) for document in problem.state.context.documents]


def test_a_rejection_withdraws_the_proof_at_once_and_names_the_command_that_resumes(run):
    run.change(deadline=Deadline.starting(0, 60))
    done = command("steer", "reject", run.root, "--problem", "done", "Step 2 divides by zero.")
    assert "took effect at" in done.out and f"qedflow resume {run.root} --extend 2h" in done.out
    entry = run.folder.read_results().entry("done")
    assert (entry.answer, entry.state, entry.human_input) == ("blank", "pending", True)
    assert "It is so" not in run.folder.tex("p0").read_text()
    assert "Step 2 divides by zero." in run.folder.report.read_text()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("hint", "Try it."), "several problems"),
        (("hint", "--problem", "x", "Try it."), "no problem 'x'"),
        (("hint", "--problem", "open", " \n"), "hint is empty"),
        (("hint", "--problem", "open", "a\udcff"), "not text"),
        (("hint", "--problem", "open", "x" * 30_000), "Shorten"),
        (("hint", "--problem", "open"), "Give the text once"),
        (("hint", "--problem", "open", "--file", "absent.txt"), "absent.txt"),
        (("reject", "--problem", "open", "Wrong."), "no accepted proof"),
        (("answer", "--problem", "open", "Yes."), "asked a question"),
        (("add", "Prove more."), "needs an id"),
        (("add", "--problem", "open", "Prove more."), "already has 'open'"),
        (("add", "--problem", " ", "Prove more."), "id is empty"),
        (("add", "--from", "x", "Prove more."), "no problem 'x'"),
        (("add", "--problem", "new", "mistyped.tex"), "mistyped.tex"),
        (("replace", "--problem", "open", "Prove  it."), "nothing would change"),
        (("continue",), "Nothing is paused"),
        (("set",), "Give --deadline"),
        (("set", "--deadline", "2001-01-01 10:00"), "has passed"),
        (("set", "--deadline", "5s"), "no time to work"),
        (("set", "--deadline", "soon"), "neither a duration"),
        (("set", "--problem", "open", "--extend", "1h"), "whole run's"),
        (("set", "--problem", "open", "--priority", "0"), "nothing would change"),
        (("set", "--problem", "open", "--budget", "50"), "not an amount"),
        (("set", "--problem", "open", "--budget", "usd=1,5"), "not an amount"),
        (("set", "--problem", "open", "--budget", "usd=5"), "has no prices"),
    ],
)
def test_what_cannot_be_done_is_refused_before_it_is_stored(run, words, cause):
    done = command("steer", words[0], run.root, *words[1:])
    assert done.code == 2 and cause in done.err
    assert not run.view.instructions


def test_a_contest_takes_no_help_but_may_be_paused(tmp_path):
    run = Stopped(tmp_path / "out", run={"contest": True})
    for verb in ("hint", "reject", "answer"):
        assert "forbid human help" in command("steer", verb, run.root, "--problem", "done", "So.").err
    assert run.steer("pause")["number"] == 1


@pytest.mark.parametrize(
    "words",
    [
        ("hint", "--problem", "open", "Try induction."),
        ("reject", "--problem", "done", "Wrong."),
        ("answer", "--problem", "open", "Positive."),
        ("add", "--from", "done", "Prove more."),
        ("replace", "--problem", "done", "Prove less."),
        ("pause",),
        ("set", "--deadline", "2100-01-01 10:00"),
        ("set", "--problem", "open", "--budget", "tokens=1.5M", "--priority", "2"),
    ],
)
def test_the_same_command_twice_is_one_instruction(run, words):
    run.append("open", Written(key="w", question="Is n positive or any integer?", reading="Positive."))
    first, second = run.steer(*words), run.steer(*words)
    assert first["took_effect_at"] and second == first | {"repeated": True}
    assert len(run.view.instructions) == 1


def test_text_comes_from_a_file_or_standard_input_and_stays_text(run, tmp_path, monkeypatch):
    (tmp_path / "hint.txt").write_text("=1+1 <script>\x1b[2J")
    run.steer("hint", "--problem", "open", "--file", "hint.txt")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("Use Hölder.\n".encode())))
    run.steer("hint", "--problem", "open", "-")
    assert [told.text for told in run.state("open").guidance] == ["=1+1 <script>\x1b[2J", "Use Hölder."]
    assert "=1+1 &lt;script&gt;" in run.folder.report.read_text()
    assert "=1+1 <script>\\x1b[2J" in command("logs", run.root).out
    assert ",'=1+1" in command("logs", run.root, "--instructions", "--csv").out
    assert answer("logs", run.root, "--instructions", "--problem", "done") == []


def test_a_follow_up_inherits_the_proof_and_the_pause_of_all(run):
    watching = run.view
    run.steer("pause")
    added = run.steer("add", "--from", "done", "Prove it for all n.")
    assert "referees will not see 'done'" in added["notes"][0]
    assert PROOF in inherited(run, "done-2") and run.state("done-2").paused
    assert run.folder.read_results().entry("done-2").answer == "blank"
    watching.refresh()
    assert "done-2" in watching.problems


def test_a_replaced_statement_keeps_the_work_and_the_spending_but_no_acceptance(run):
    run.call("done", "r1/solve")
    watching = run.view
    run.steer("replace", "--problem", "done", "Prove it for odd n.")
    watching.refresh()
    state = watching.problems["p0"].state
    assert state.opening.problem.latex == "Prove it for odd n." and not state.rulings and not state.replaced
    assert PROOF in inherited(run, "done") and len(watching.attempts()) == 1
    assert run.folder.read_results().entry("done").answer == "blank"
    assert [path.read_text() for path in run.folder.set_aside.glob("*/p0.tex")] == [PROOF]


def test_the_old_input_resumes_the_run_as_it_was_steered(run, tmp_path):
    (tmp_path / "more.json").write_text(json.dumps([{"id": "new", "latex": "Prove more."}]))
    run.steer("add", "more.json")
    run.steer("replace", "--problem", "done", "Prove less.")
    assert run.claimed() == {"done": "Prove less.", "open": "Prove it.", "new": "Prove more."}
    assert run.claimed(restart=["done"])["done"] == "Prove less."
    assert run.claimed(problems=[], only=("new",)) == {"new": "Prove more."}
    assert "new" not in run.claimed(problems=run.problems[1:], only=("open",))
    with pytest.raises(InputError, match="qedflow steer replace"):
        run.claimed(problems=[Problem(id="done", latex="A third.", stem="p0")])


class Killed(BaseException):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("words", [("replace", "--problem", "done"), ("add", "--from", "done")])
def test_a_kill_before_any_write_is_made_good_by_the_next_start(run, words, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(FolderPlace, "apply_if_stopped", lambda *_: True)
        run.steer(*words, "Prove less.")
    shutil.copytree(run.root, tmp_path / "before")
    real, name = files.os.replace, "done" if words[0] == "replace" else "done-2"
    for survived in range(100):
        shutil.rmtree(run.root)
        shutil.copytree(tmp_path / "before", run.root)
        left = iter(range(survived))

        def dying(*paths, left=left):
            if next(left, None) is None:
                raise Killed
            real(*paths)

        finished = False
        with monkeypatch.context() as patch, suppress(Killed):
            patch.setattr(files.os, "replace", dying)
            finished = bool(run.claimed())
        assert run.claimed()[name] == run.state(name).opening.problem.latex == "Prove less."
        assert PROOF in inherited(run, name) and len(run.view.set_aside) == (name == "done")
        entry = run.folder.read_results().entry(name)
        assert entry.answer == "blank" and "It is so" not in (run.root / entry.file).read_text()
        if finished:
            break
    assert finished and survived > 3


def test_an_extension_counts_from_now_once_the_deadline_has_passed(run):
    run.change(deadline=Deadline.starting(0, 60))
    assert run.steer("set", "--extend", "2h")["resume"] == f"qedflow resume {run.root}"
    assert run.view.manifest.deadline.ends_at == pytest.approx(time.time() + 7200, abs=600)


def test_an_extension_that_is_given_again_adds_nothing(run):
    ends_at = run.view.manifest.deadline.ends_at
    repeated = [run.steer("set", "--extend", amount)["repeated"] for amount in ("2h", "2h", "1h")]
    assert (repeated, run.view.manifest.deadline.ends_at) == ([False, True, False], ends_at + 3 * 3600)


def test_a_start_that_repeats_the_last_ones_extension_adds_nothing_while_there_is_time(run):
    def left_after(extend, now):
        manifest = run.view.manifest
        spec = RunSpec(manifest.input, run.folder, run.problems, run.view.settings, manifest.config, now)
        run.folder.write_manifest(open_folder(replace(spec, extend=extend))[1])
        return round(run.view.manifest.deadline.ends_at - now)

    now = run.view.manifest.deadline.started_at
    assert [left_after(it, now) for it in (600, 600, 60, None, 60)] == [4200, 4200, 4260, 4260, 4320]
    assert left_after(60, now + 5000) == 60


def test_a_live_run_is_waited_for_and_ec2_s_shutdown_is_not_outrun(run):
    ends_at = run.view.manifest.deadline.ends_at
    run.change(latest_end=ends_at + 900)
    with run.folder.run_lock(), reach(run.root) as place:
        with pytest.raises(InputError, match="shuts itself down"):
            verbs.extend_deadline(place, 1000)
        seen = receipt(place, verbs.extend_deadline(place, 600), wait=0)
        assert (seen.running, seen.took_effect_at, seen.waits_for) == (True, None, "the run to read it")
        assert verbs.extend_deadline(place, 600).repeated
    run.claimed()
    assert run.view.manifest.deadline.ends_at == ends_at + 600


@pytest.mark.parametrize(
    ("line", "needed"),
    [
        (r"\usepackage{mine}", "mine.sty"),
        (r"\cite{a} \bibliography{refs}", "refs.bib"),
        (r"\includegraphics{plot}", "plot.png"),
    ],
)
def test_a_draft_that_needs_other_files_is_refused_before_the_proof_is_withdrawn(run, tmp_path, line, needed):
    files = {"mine.sty": r"\def\N{N}", "refs.bib": "@book{a, title={A}}", "plot.png": "", "draft.tex": line}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    reject = ("steer", "reject", run.root, "--problem", "done", "Wrong.", "--draft", tmp_path / "draft.tex")
    refused = command(*reject)
    assert refused.code == 2 and f"needs {needed}" in refused.err and not run.view.instructions


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preamble", "body", "fault"),
    [
        (r"\usepackage{listings}", r"\lstinputlisting{code/check.py}", "code/check.py"),
        ("", r"So $x \in \Undefined$.", "Undefined"),
        ("", r"By \cite{a}.", "'a' is undefined"),
    ],
)
def test_a_draft_that_a_model_would_have_to_rewrite_is_refused(run, tmp_path, preamble, body, fault):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/check.py").write_text("print(1)")
    draft = tmp_path / "draft.tex"
    draft.write_text(rf"\documentclass{{article}}{preamble}\begin{{document}}{body}\end{{document}}")
    refused = command("steer", "reject", run.root, "--problem", "done", "Wrong.", "--draft", draft)
    assert refused.code == 2 and fault in refused.err and not run.view.instructions


@pytest.mark.slow
def test_a_draft_brings_its_macros_and_its_printed_references(run, tmp_path):
    listed = r"\begin{thebibliography}{1}\bibitem{a} Smith.\end{thebibliography}"
    (tmp_path / "macros.tex").write_text(r"\def\N{N}")
    (tmp_path / "draft.bbl").write_text(listed)
    (tmp_path / "draft.tex").write_text(r"\input{macros} \cite{a} \bibliography{refs}")
    run.steer("reject", "--problem", "done", "Wrong.", "--draft", tmp_path / "draft.tex")
    (told,) = run.view.instructions
    assert r"\def\N{N}" in told.draft and listed in told.draft


def test_a_rejected_proof_does_not_ship_as_a_draft(tmp_path):
    run = Stopped(tmp_path / "out", run={"strategy": "rlcr", "export": "draft"})
    run.steer("reject", "--problem", "done", "Wrong.")
    assert run.folder.read_results().entry("done").answer == "blank"
    assert "It is so" not in run.folder.tex("p0").read_text()


def test_a_budget_is_compared_with_the_one_in_force(tmp_path):
    run = Stopped(tmp_path / "out", budget={"problem": {"tokens": 1000}})
    edited = Limit(scope="problem", measure="tokens", amount=2000, setting="budget.problem.tokens")
    run.append("open", Status(limits=(edited,)))
    with run.folder.problem_lock("p1"):
        same = command("steer", "set", run.root, "--problem", "open", "--budget", "tokens=2000")
        lowered = verbs.set_problem(FolderPlace(run.folder, SystemClock()), "open", Ceilings(tokens=1000))
    assert same.code == 2 and "nothing would change" in same.err
    assert lowered.instruction.number == 1


def test_the_command_that_status_prints_answers_the_question(tmp_path):
    run = Stopped(tmp_path / "my run")
    run.append("open", Written(key="w", question="Is n positive or any integer?", reading="Positive."))
    (question,) = answer("status", run.root)["problems"][1]["questions"]
    assert command(*shlex.split(question["command"].replace("ANSWER", "Any."))[1:]).code == 0
    assert [it.answer for it in run.state("open").questions] == ["Any."]
