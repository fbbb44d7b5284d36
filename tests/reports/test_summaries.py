import os
import shutil
import sqlite3
import time
from contextlib import closing, nullcontext
from unittest.mock import patch

import pytest
from console import served
from obstacles import CASES, told
from recorded import START, Recorded, answer, command
from stopped_run import Stopped

from qedflow.core.clock import SystemClock
from qedflow.core.gate.screening import SCREENING
from qedflow.core.journal.database import Journal
from qedflow.core.journal.records import Opening, Status
from qedflow.core.problems.problem import Problem
from qedflow.core.search.drafts import Written
from qedflow.reports.data.summary_files import SummaryWriter
from qedflow.reports.data.view import RunView
from qedflow.reports.files import ReportFiles


def keep(run):
    view = RunView(run.folder)
    SummaryWriter(run.folder, view.settings).write(view.screening, *view.problems.values())


def file_of(run):
    return run.folder.state / "journals" / "p0.summary"


def forget(run):
    for path in run.folder.state.rglob("*.summary"):
        path.unlink()


def without_journals():
    return patch.object(Journal, "since", side_effect=AssertionError("A journal was read."))


def status(run):
    return answer("status", run.root) | {"seconds_left": None}


def calls(run):
    return status(run)["tokens"]["attempts"]


@pytest.mark.parametrize("live", [False, True])
def test_summaries_and_journals_give_the_same_status_and_overview(tmp_path, live):
    run = Recorded(tmp_path / "out", *map(str, CASES), budget={"problem": {"tokens": 1000}})
    for name, (records, *_) in CASES.items():
        run.append(str(name), Status(), *records)
    run.append(
        "unreviewed", Written(key="w", reply="r", question="Is $0$ natural?"), told("hint", text="Try.")
    )
    run.call(SCREENING, "screen/referee")
    run.call("objection", "r1/solve", usd=0.1)
    run.call("objection", "r2/solve", (None, None), outcome="server_error", endpoint="other")
    run.call("objection", "r3/solve", outcome=None)

    with (
        served(run.root) as console,
        run.folder.problem_lock(run.stems["objection"]) if live else nullcontext(),
        run.folder.problem_lock(run.stems["outage"]) if live else nullcontext(),
        patch("time.time", return_value=time.time()),
    ):
        from_journals = status(run), console.get("/r/out/").text
        keep(run)
        with without_journals():
            assert (status(run), console.get("/r/out/").text) == from_journals
    assert from_journals[0]["tokens"]["attempts"] == (3 if live else 4) and "natural?" in from_journals[1]


def test_the_last_reports_leave_summaries_that_outlive_a_move(tmp_path):
    run = Stopped(tmp_path / "out")
    problems = status(run)["problems"]
    ReportFiles(run.view, SystemClock()).write_all(running=False)
    shutil.move(run.root, tmp_path / "moved")
    with without_journals(), served(tmp_path / "moved") as console:
        assert answer("status", tmp_path / "moved")["problems"] == problems
        assert "1 of 2 problems accepted" in console.get("/r/moved/").text


@pytest.mark.slow
def test_export_leaves_the_summaries_that_a_kill_did_not(tmp_path):
    run = Stopped(tmp_path / "out")
    forget(run)
    assert command("export", run.root).code == 0
    with without_journals():
        shown = status(run)
    forget(run)
    assert shown == status(run)


def grown(run):
    run.call("done", "r9/solve")


def replaced(run):
    """By another with as many rows, which is no newer than the summary."""
    path, problem = run.folder.journal("p1"), Problem(id="open", stem="p1", latex="Prove another.")
    Journal.create(path, Opening(problem=problem, strategy="rlcr"))
    os.utime(path, (START, START))


def damaged(run):
    with closing(sqlite3.connect(run.folder.journal("p0"))) as db, db:
        db.execute("DROP TRIGGER no_update")
        db.execute("UPDATE rows SET body = x'00' WHERE kind = 'status'")
    os.utime(run.folder.journal("p0"), (later := time.time() + 1, later))


def withdrawn(run):
    entry = run.folder.read_results().entry("done")
    run.folder.update_results(
        [type(entry)(**dict(entry) | {"answer": "blank", "sha256": "", "outcome": "none"})]
    )


def cut_short(run):
    file_of(run).write_bytes(file_of(run).read_bytes()[:-3])


@pytest.mark.parametrize("change", [grown, replaced, damaged, withdrawn, cut_short])
def test_a_summary_that_no_longer_fits_is_not_used(tmp_path, change):
    run = Stopped(tmp_path / "out")
    keep(run)
    change(run)
    with served(run.root) as console, patch("time.time", return_value=time.time()):
        shown = status(run), console.get("/r/out/").text
        forget(run)
        assert shown == (status(run), console.get("/r/out/").text)


def test_a_live_summary_may_lag_only_while_its_owner_lives_and_renews_it(tmp_path):
    run = Recorded(tmp_path, "a")
    with run.folder.problem_lock("p0"):
        keep(run)
        run.call("a", "r1/solve")
        assert calls(run) == 0
        os.utime(file_of(run), (START, START))
        assert calls(run) == 1
        keep(run)
        run.call("a", "r2/solve", outcome=None)
        keep(run)
    assert calls(run) == 2, "the call that the kill cut short counts"


def test_a_summary_that_cannot_be_written_stops_nothing(tmp_path):
    run = Recorded(tmp_path, "a")
    run.call("a", "r1/solve")
    file_of(run).mkdir()
    keep(run)
    assert calls(run) == 1
