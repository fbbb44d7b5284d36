"""``qedflow steer`` on live runs, with real processes."""

from contextlib import closing, suppress
from unittest.mock import patch

import pytest
from faults import BRISK, ENDLESS, answers, await_accepted, await_call, calls, holder
from recorded import answer
from running import WITHOUT_PREFECT, Command, assert_complete, results, wait_for, write_problems
from simulation import Simulator

from qedflow.core.journal.database import Journal
from qedflow.core.output.folder import OutputFolder
from qedflow.core.search.drafts import Written
from qedflow.flows.steering import verbs
from qedflow.flows.steering.places import reach
from qedflow.reports.data.view import RunView

pytestmark = pytest.mark.slow


@pytest.fixture
def simulator():
    with Simulator(latency=0.2, fates={"*": {"solved_in": 1}, "hard": ENDLESS}) as simulator:
        yield simulator


def state(out, stem):
    return RunView(OutputFolder(out)).problems[stem].state


def is_summarised(out):
    with (
        patch.object(Journal, "since", side_effect=InterruptedError),
        patch.object(OutputFolder, "screening", out / "none.db"),  # Any problem may be holding it.
        suppress(InterruptedError),
    ):
        return [it["live"] for it in answer("status", out)["problems"]] == [False, True]
    return False


def await_paused(out, stem):
    wait_for(lambda: state(out, stem).status.stop == "paused" and holder(out, stem) is None, "the pause")


@pytest.mark.long
def test_every_verb_takes_effect_once_although_the_run_is_killed_just_after(tmp_path, simulator):
    out, env = tmp_path / "out", simulator.env | BRISK | WITHOUT_PREFECT
    arguments = ("run", write_problems(tmp_path, "easy", "hard"), "--out", out, "--deadline", "10m")

    def steer(verb, *words):
        return answer("steer", verb, out, *words)

    with Command(tmp_path, *arguments, env=env) as run:
        await_accepted(out, "easy")
        await_call(simulator, "hard")
        wait_for(lambda: is_summarised(out), "the summaries of a live problem and of one that has ended")
        assert steer("hint", "--problem", "hard", "Try induction.")["running"]
        wait_for(lambda: any(r["task"].startswith("hint1/") for r in calls(simulator, "hard")), "an attempt")
        steer("pause", "--problem", "hard")
        await_paused(out, "hard")
        assert {attempt.outcome for attempt in state(out, "hard").attempts} == {"ok"}
        made = len(calls(simulator, "hard"))
        steer("add", "--from", "easy", "Prove it for all n.")
        await_accepted(out, "easy-2")
        assert len(calls(simulator, "hard")) == made
        rejected = results(out)["easy"]["sha256"]
        with reach(out) as place:
            verbs.continue_(place, "hard")
            verbs.extend_deadline(place, 600)
            verbs.reject(place, "easy", "The base case is missing.")
        run.kill_all()
    with closing(Journal.open(OutputFolder(out).journal("hard"))) as journal:
        journal.append([Written(key="asked", question="Is n positive or any integer?", reading="Positive.")])

    with Command(tmp_path, *arguments, env=env) as run:
        await_call(simulator, "hard")
        wait_for(lambda: results(out)["easy"]["sha256"] != rejected, "the withdrawal")
        await_accepted(out, "easy")
        steer("answer", "--problem", "hard", "Any integer.")
        steer("set", "--problem", "hard", "--priority", "1", "--budget", "tokens=90M")
        with reach(out) as place:
            verbs.replace(place, "easy-2", [state(out, "hard").opening.problem])
        run.kill_all()

    with Command(tmp_path, "resume", out, env=env) as run:
        await_call(simulator, "hard")
        await_accepted(out, "easy-2")
        simulator.set_fate("hard", solved_in=1)
        steer("replace", "--problem", "hard", "Prove it for odd n.")
        assert run.finish() == 0, run.output

    assert answers(out) == dict.fromkeys(("easy", "hard", "easy-2"), "accepted")
    assert results(out)["easy"]["sha256"] != rejected and results(out)["easy"]["human_input"]
    assert_complete(out)
    view, history = RunView(OutputFolder(out)), answer("logs", out, "--instructions")
    assert view.manifest.deadline.ends_at - view.manifest.deadline.started_at == pytest.approx(1200)
    assert state(out, "hard").opening.problem.latex == "Prove it for odd n." and len(view.set_aside) == 2
    assert len(history) == 10 and all(row["given_at"] <= row["took_effect_at"] for row in history)
    finished = {}
    for journal in view.spenders:
        for attempt in (it for it in journal.attempts if it.outcome == "ok"):
            assert finished.setdefault((journal.journal, attempt.task), attempt) is attempt


def test_under_prefect_a_paused_run_takes_a_rejection_and_ends_at_its_new_deadline(
    tmp_path, simulator, migrated
):
    migrated(out := tmp_path / "out")
    problems, env = write_problems(tmp_path, "easy", "hard"), simulator.env | BRISK
    with Command(tmp_path, "run", problems, "--out", out, env=env | {"QEDFLOW_RUN__RESERVE": "6s"}) as run:
        await_accepted(out, "easy")
        await_call(simulator, "hard")
        rejected = results(out)["easy"]["sha256"]
        answer("steer", "pause", out, "--problem", "hard")
        answer("steer", "reject", out, "--problem", "easy", "The base case is missing.")
        wait_for(lambda: results(out)["easy"]["sha256"] != rejected, "the withdrawal")
        await_accepted(out, "easy")
        await_paused(out, "hard")
        answer("steer", "set", out, "--deadline", "9s")
        assert run.finish() == 0, run.output
    assert "went on without it" not in run.output and "unexpectedly" not in run.output
    assert results(out)["hard"]["reason"].startswith("The deadline was reached")
