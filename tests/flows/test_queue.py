"""The queue's decisions, with no process, file or clock."""

from pathlib import Path

import pytest

from qedflow.core.clock import Deadline
from qedflow.core.config.settings import Settings
from qedflow.core.journal.records import Status, Stop
from qedflow.flows.run.queue import KEEPS_DYING, ProblemQueue, WorkerState
from qedflow.flows.run.stops import CANCELLED, DEADLINE, INTERRUPTED, SHARE
from qedflow.reports.data.view import ProblemView


def queue_of(stems, **run):
    problems = {stem: ProblemView(stem, stem, Path()) for stem in stems}
    return ProblemQueue(problems, stems, Settings(run=run).run, Deadline.starting(0, 900, 0)), problems


def start_due(queue, now):
    return [queue.begin(stem) or (stem, share) for stem, share in queue.due(now)]


def test_problems_that_have_had_a_share_wait_for_those_that_have_not():
    queue, problems = queue_of("abc", max_live=1)
    for now, stem, share in ((0, "a", 300), (300, "b", 300), (600, "c", None)):
        assert start_due(queue, now) == [(stem, share)]
        problems[stem].state.statuses += [Status(), SHARE]
        assert queue.observe({stem: WorkerState.ENDED}, now) == {}
    assert list(queue.waiting) == ["a", "b", "c"] and start_due(queue, 900) == []


@pytest.mark.parametrize(("progress", "eighth"), [(False, KEEPS_DYING), (True, INTERRUPTED)])
def test_a_process_that_keeps_dying_fails_its_problem_unless_it_finishes_steps(progress, eighth):
    queue, problems = queue_of("a")
    causes = []
    for now in range(0, 80, 10):
        assert start_due(queue, now)
        problems["a"].state.steps += [None] * progress
        causes.append(queue.observe({"a": WorkerState.ENDED}, now)["a"])
        queue.settle("a", causes[-1], now)
    assert causes == [INTERRUPTED] * 7 + [eighth] and bool(queue.unfinished) == progress


@pytest.mark.parametrize("contest", [False, True])
def test_only_a_contest_starts_a_failed_problem_again_and_then_after_a_wait(contest):
    queue, problems = queue_of("a", contest=contest)
    start_due(queue, 0)
    problems["a"].state.statuses.append(Status(stop=Stop.ERROR))
    queue.observe({}, 0)
    assert not start_due(queue, 1) and bool(start_due(queue, 60)) == contest


def test_a_cancelled_problem_stays_stopped_until_it_is_retried():
    queue, _ = queue_of("a", contest=True)
    start_due(queue, 0)
    assert queue.observe({"a": WorkerState.CANCELLED}, 0) == {"a": CANCELLED}
    queue.settle("a", CANCELLED, 0)
    assert not queue.unfinished
    assert queue.observe({"a": WorkerState.WAITING}, 0) == {} and queue.unfinished == {"a"}


def test_a_process_from_before_an_extension_that_meets_its_old_deadline_is_started_once_more():
    queue, problems = queue_of("a")
    queue.observe({"a": WorkerState.WORKING}, 0)
    for again in ([("a", None)], []):
        problems["a"].state.statuses.append(DEADLINE)
        queue.observe({"a": WorkerState.ENDED}, 10)
        assert start_due(queue, 10) == again


def test_a_paused_problem_waits_and_priority_orders_the_rest_without_starving_any():
    queue, problems = queue_of("abc", max_live=1)
    queue.held, queue.priorities = {"a"}, {"c": 1}
    for now, stem, share in ((0, "c", 450), (450, "b", None)):
        assert start_due(queue, now) == [(stem, share)]
        problems[stem].state.statuses += [Status(), Status(stop=Stop.SHARE if share else Stop.PAUSED)]
        queue.observe({stem: WorkerState.ENDED}, now)
    queue.held = set("abc")
    assert start_due(queue, 500) == [] and queue.unfinished == set("abc")


def test_an_accepted_problem_gets_one_spare_start_when_no_other_is_waiting():
    queue, problems = queue_of("ab", max_live=1)
    queue.wants_spare_place = lambda state: state is problems["a"].state
    order = []
    while started := start_due(queue, 0):
        order += [stem for stem, _ in started]
        problems[order[-1]].state.statuses += [Status(), Status(stop=Stop.ACCEPTED)]
        queue.observe({order[-1]: WorkerState.ENDED}, 0)
        assert len(order) < 5
    assert order == ["a", "b", "a"] and not queue.unfinished
