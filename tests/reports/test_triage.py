import json
import shlex

import pytest
from obstacles import (
    CASES,
    confirmed,
    draft,
    failed,
    passed,
    review,
    told,
)
from recorded import Recorded, answer, command

from qedflow.core.config.sections import Ceilings
from qedflow.core.gate.terms import GateTerms
from qedflow.core.journal.records import Status
from qedflow.core.scheduling.budget import Limit
from qedflow.core.search.drafts import Written
from qedflow.core.steering.inbox import FolderInbox
from qedflow.flows.run.notices import steered_budget_notices
from qedflow.reports.data.view import RunView


def recorded(root, *records, **settings):
    run = Recorded(root, "a", **settings)
    run.append("a", Status(), *records)
    return run


@pytest.mark.parametrize("obstacle", CASES)
def test_status_says_how_close_a_problem_is_and_what_it_is_stuck_on(tmp_path, obstacle):
    records, verdict, words = CASES[obstacle]
    run = recorded(tmp_path, *records)
    with run.folder.problem_lock("p0"):
        problem, text = answer("status", run.root)["problems"][0], command("status", run.root).out
    assert (problem["obstacle"], problem["best_verdict"]) == (obstacle, verdict)
    assert words in problem["stuck_on"] and problem["stuck_on"] in text
    assert problem["gate_tries"] == sum(isinstance(it, GateTerms) and not it.refusal for it in records)


def test_an_objection_that_was_dismissed_is_no_obstacle(tmp_path):
    run = recorded(tmp_path, *failed("x"), *failed("y"), confirmed("y", "mistaken"))
    assert answer("status", run.root)["problems"][0]["obstacle"] == "objection"


EDITED = (*passed("x"), draft("e", purpose="edit", parent="x"))


@pytest.mark.parametrize(
    ("records", "best"),
    [
        ([*failed("x"), draft("y")], "x"),
        ([*failed("y"), *passed("x"), confirmed("x")], "y"),
        ([draft("y"), *passed("x"), confirmed("x")], "y"),
        ([*failed("y"), *EDITED, confirmed("e")], "y"),
        ([*failed("y"), *EDITED, confirmed("e"), confirmed("x", "mistaken", about="e")], "x"),
        ([*failed("y"), confirmed("y"), *EDITED, told("reject", about="e", text="No.")], "y"),
        ([*passed("x"), confirmed("x"), draft("y", parent="x"), review("y"), draft("z")], "y"),
    ],
)
def test_the_best_draft_is_reviewed_and_has_no_known_flaw_if_any_is(tmp_path, records, best):
    run = recorded(tmp_path)
    view = RunView(run.folder)
    for record in records:  # One at a time, since the choice is remembered between them.
        run.append("a", record)
        view.refresh()
        chosen = view.problems["p0"].state.best_draft
    assert chosen.sha256 == best


def test_an_open_question_comes_with_its_command_until_it_is_answered(tmp_path):
    asked = Written(key="w", reply="r", question="Is 0 natural?\x1b[2J", reading="It is not.")
    run = recorded(tmp_path / "my run", asked)
    (question,) = answer("status", run.root)["problems"][0]["questions"]
    words = ["qedflow", "steer", "answer", str(run.root), "--problem", "a", "--question", "q1", "ANSWER"]
    text = command("status", run.root).out
    assert shlex.split(question["command"]) == words and question["command"] in text
    assert "It is not." in text and "\x1b" not in text and "No person gave" in text
    manifest = run.folder.read_manifest()
    run.folder.write_manifest(manifest.model_copy(update={"address": "s3://b/run"}))
    assert (
        "answer s3://b/run --problem" in answer("status", run.root)["problems"][0]["questions"][0]["command"]
    )
    run.folder.write_manifest(manifest)
    given = FolderInbox(run.folder).give(told("answer", problem="a", about="q1", text="Yes."))
    problem = answer("status", run.root)["problems"][0]
    assert (problem["questions"], problem["human_input"]) == ([], False)
    assert problem["waiting_instructions"] == [{"number": 1, "verb": "answer"}]
    assert "Instruction 1 (answer) has not yet reached a" in command("status", run.root).out
    run.append("a", given)
    problem = answer("status", run.root)["problems"][0]
    assert (problem["questions"], problem["waiting_instructions"], problem["human_input"]) == ([], [], True)


def test_a_contest_offers_no_command_to_answer_with(tmp_path):
    run = Recorded(tmp_path, "a", run={"contest": True})
    run.append("a", Written(key="w", reply="r", question="Is 0 natural?"))
    assert answer("status", run.root)["problems"][0]["questions"][0]["command"] is None


def started_under(amount):
    setting = "budget.problem.output_tokens"
    return Status(limits=[Limit(scope="problem", measure="output_tokens", amount=amount, setting=setting)])


def test_each_problem_shows_the_limit_that_is_in_force_for_it(tmp_path):
    run = Recorded(
        tmp_path, "early", "late", "steered", "waiting", budget={"problem": {"output_tokens": 100}}
    )
    run.append("early", started_under(100), Status(stop="budget"))
    run.append("late", started_under(200))
    run.append("steered", started_under(100), told("set", budget=Ceilings(output_tokens=900)))
    (run.root / "qedflow.toml").write_text("[budget.problem]\noutput_tokens = 300\n")
    with run.folder.problem_lock("p1"), run.folder.problem_lock("p2"):
        status, text = answer("status", run.root), command("status", run.root).out
    expected = {"early": 100, "late": 200, "steered": 900, "waiting": 300}
    assert {p["id"]: use["amount"] for p in status["problems"] for use in p["budget"]} == expected
    assert {name: use["amount"] for use in status["budget"] for name in use["problems"]} == expected
    assert "(qedflow steer set), for steered" in text and "The settings now give 300" in text


@pytest.mark.parametrize(
    ("file", "manifest"),
    [
        ("[budget.problem", {}),
        ("[budget.problem]\noutput_tokens = -1", {}),
        ("", {}),
        ("[budget.problem]\noutput_tokens = 5", {"pooled": True}),
        (
            "[budget.problem]\noutput_tokens = 5",
            {"overrides": {"budget": {"problem": {"output_tokens": 100}}}},
        ),
    ],
)
def test_an_edit_that_no_problem_would_take_up_changes_no_limit(tmp_path, file, manifest):
    run = Recorded(tmp_path, "a", budget={"problem": {"output_tokens": 100}})
    run.folder.write_manifest(run.folder.read_manifest().model_copy(update=manifest))
    (run.root / "qedflow.toml").write_text(file)
    assert [use["amount"] for use in answer("status", run.root)["budget"]] == [100]


def test_a_resume_says_whose_budget_is_not_that_of_the_settings():
    given = [told("set", problem="a", priority=2), told("set", problem="b", budget=Ceilings(tokens=5))]
    assert steered_budget_notices(given[:1]) == []
    assert "gave b another budget" in steered_budget_notices(given)[0]


def test_the_heartbeat_has_the_triage(tmp_path):
    run = recorded(tmp_path, Written(key="w", fault="it was cut off"), told("hint", text="Induct."))
    done = command("export", run.root)
    (problem,) = json.loads(run.folder.progress.read_text())["problems"]
    assert (problem["obstacle"], problem["human_input"]) == ("no_draft", True)
    assert "A person contributed to a" in done.out
    assert "A person contributed to a" in run.folder.report.read_text()
