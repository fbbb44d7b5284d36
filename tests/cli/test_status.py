import json
import os
import re
import subprocess
import sys

import pytest
from recorded import Recorded, answer, command

from qedflow.core.errors import UsageError
from qedflow.core.gate.checks import Check
from qedflow.core.gate.screening import SCREENING
from qedflow.core.journal.records import Status
from qedflow.core.output.folder import OutputFolder
from qedflow.core.search.drafts import Draft
from qedflow.reports.data.summary_files import SummaryWriter
from qedflow.reports.data.view import RunView


@pytest.fixture
def run(tmp_path):
    budget = {"problem": {"output_tokens": 100}, "run": {"tokens": 1000}}
    run = Recorded(tmp_path / "runs" / "one", "a", "b\x1b[2J", simulated=True, budget=budget)
    run.append("a", Status())
    run.call("a", "r1/solve", (100, 0, 30))
    run.call("a", "r1/review", outcome=None)
    run.call("b\x1b[2J", "r1/solve", (100, 0, 20))
    run.folder.progress.write_text(json.dumps({"running": True, "ui": "http://127.0.0.1:4200"}))
    return run


def test_a_live_run_shows_its_supervisor_ui_and_activity(run):
    with run.folder.run_lock(), run.folder.problem_lock("p0"):
        status, text = answer("status", run.root), command("status", run.root).out
    assert (status["state"], status["supervisor_pid"]) == ("running", os.getpid())
    assert (status["problems"][0]["state"], status["problems"][0]["activity"]) == ("running", "r1/review")
    assert "http://127.0.0.1:4200" in text and "SIMULATED" in text and "\x1b" not in text
    assert "round 1, review" in text


def test_a_killed_run_is_not_alive_whatever_its_heartbeat_says(run):
    status = answer("status", run.root)
    assert (status["state"], status["supervisor_alive"], status["ui"]) == ("stopped", False, None)
    assert status["problems"][0]["state"] == "pending"
    assert "--extend" in command("status", run.root).out


def test_each_limit_shows_what_is_used(run):
    uses = [(use["setting"], use["used"], use["problem"]) for use in answer("status", run.root)["budget"]]
    assert uses == [("budget.problem.output_tokens", 30, "a"), ("budget.run.tokens", 250, None)]
    assert "250 (25%)" in command("status", run.root).out


def test_screening_counts_toward_the_runs_limit_and_is_no_problem(run):
    run.call(SCREENING, "screening/pair", (10, 0, 40))
    status = answer("status", run.root)
    assert [(use["used"], use["problem"]) for use in status["budget"]] == [(30, "a"), (300, None)]
    assert (status["tokens"]["output_tokens"], len(status["problems"])) == (90, 2)


def test_a_served_folder_lists_its_runs_past_a_damaged_one(run):
    served = run.root.parent
    Recorded(served / "two", "c").folder.manifest.write_text("{")
    listing = answer("status", served)
    assert [found["folder"] for found in listing["runs"]] == [str(run.root)]
    assert list(listing["unreadable"]) == [str(served / "two")]
    assert "SIMULATED" in command("status", served).out
    assert command("status", served / "none").code == 2


@pytest.mark.slow
def test_a_command_for_one_run_points_from_a_folder_of_runs_to_one_inside(run):
    with pytest.raises(UsageError, match=r"such as .*runs/one\."):
        OutputFolder(run.root.parent).read_manifest()


def test_the_table_counts_drafts_and_reviews_under_a_strategy_without_rounds(run):
    drafts = [Draft(key=f"c{n}-fresh/compile", sha256=f"{n}", compiles=True, pages=1) for n in range(3)]
    verdicts = {"review": "has_errors", "referee": "no_errors", "scope": "no_errors", "lemma_review": None}
    checks = [Check(key=role, sha256="0", role=role, verdict=said) for role, said in verdicts.items()]
    run.append("a", *drafts, *checks)
    problem = answer("status", run.root)["problems"][0]
    assert (problem["rounds"], problem["drafts"], problem["reviews"]) == (0, 3, 2)
    assert re.search(r"Drafts +Reviews.*\na +pending +\w+ +3 +2 ", command("status", run.root).out)


def test_status_imports_nothing_heavy(run):
    view = RunView(run.folder)
    SummaryWriter(run.folder, view.settings).write_idle(view)
    argv = [sys.executable, "-X", "importtime", "-m", "qedflow", "status", run.root]
    imports = subprocess.run(argv, capture_output=True, text=True, check=True).stderr
    packages = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "pydantic" in packages and not packages & {"prefect", "httpx", "jinja2", "pylatexenc", "pypdf"}
    assert "qedflow.core.journal.record_types" not in packages
