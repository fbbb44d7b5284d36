import asyncio
import re
import sqlite3
import tracemalloc
import zlib
from contextlib import closing
from pathlib import Path

import pytest

import qedflow
from qedflow.core.chat import Outcome
from qedflow.core.clock import SystemClock
from qedflow.core.errors import CallFailedError, JournalError
from qedflow.core.frozen import sha256
from qedflow.core.gate.citations import SourceAnswer, SourceReading, SourceStance
from qedflow.core.journal.database import Journal, JournalRow
from qedflow.core.journal.problem_state import ProblemState
from qedflow.core.journal.record_types import RECORD_TYPES
from qedflow.core.journal.recorder import Recorder
from qedflow.core.journal.records import Attempt, Decision, Opening, StepResult
from qedflow.core.problems.problem import Problem
from qedflow.core.search.population import Preference
from qedflow.flows.branches import Branches

OPENING = Opening(problem=Problem(id="p", latex="x", stem="p"), strategy="rlcr")


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "a folder?#%" / "p.db"
    Journal.create(path, OPENING)
    return path


def test_a_text_is_stored_once(path):
    with closing(Journal.open(path)) as journal:
        journal.append([], ["proof", "proof"])
        journal.append([Decision(key="d", value="v")], ["proof"])
        assert journal.text(sha256("proof")) == "proof"
        assert [seq for seq, _ in journal.since(0)] == [1, 3]


def test_a_commit_is_all_or_nothing(path):
    with closing(Journal.open(path)) as journal:
        with pytest.raises(sqlite3.IntegrityError):
            journal.append([Decision(key="new", value="v"), OPENING])
        assert journal.find(Decision, "new") is None


@pytest.mark.parametrize("statement", ["DELETE FROM rows", "UPDATE rows SET key = 'x'"])
def test_rows_cannot_be_changed(path, statement):
    with closing(sqlite3.connect(path)) as db, pytest.raises(sqlite3.IntegrityError, match="append only"):
        db.execute(statement)


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:5000], lambda b: b"junk" * 3000, lambda b: b[:8150] + b"XXXX" + b[8154:]],
)
def test_damage_is_found_and_never_taken_for_a_new_journal(path, damage):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(JournalError, match="damaged"), closing(Journal.open(path)) as journal:
        journal.verify()


def test_a_newer_format_is_refused(path):
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 99")
    with pytest.raises(JournalError, match="Upgrade"):
        Journal.open(path)


async def finishing_order(journal, delays, failing=()):
    async def branch(name):
        await asyncio.sleep(delays[name])
        if name in failing:
            raise CallFailedError(name)
        return name

    order = []
    try:
        async with Branches(Recorder(journal, SystemClock()), "wave") as branches:
            for name in delays:
                branches.start(name, branch(name))
            async for name, _ in branches:
                order.append(name)
    except CallFailedError:
        order.append("failed")
    return order


async def test_a_replay_delivers_branches_in_the_order_they_first_finished():
    with closing(Journal.in_memory(OPENING)) as journal:
        first = await finishing_order(journal, {"a": 0.04, "b": 0.02, "c": 0})
        assert await finishing_order(journal, {"a": 0, "b": 0.01, "c": 0.03}) == first != ["a", "b", "c"]


async def test_a_failed_branch_fails_the_group_only_when_no_other_can_go_on():
    with closing(Journal.in_memory(OPENING)) as journal:
        assert await finishing_order(journal, {"a": 0, "b": 0.01}, failing={"a"}) == ["b", "failed"]
        assert await finishing_order(journal, {"a": 0, "b": 0.01}) == ["b", "a"]


KINDS = """opening status attempt-start attempt tool-result decision instruction outage step step:adjudication
step:admission step:breaker step:check step:claimed step:clauses step:comparison step:dead-end step:draft
step:fetched step:grading step:lemma step:lemma-proof step:listing step:measurement step:plan step:planting
step:recollections step:repair-check step:rerun step:resolution step:ruling step:selection step:source-reading
step:written context figures-unseen step:premise-use step:lean-statement
step:formal-statement step:formal-translation step:formal-reading step:formalisation formalising-stopped"""


def test_the_kinds_in_journals_keep_their_names():
    assert sorted(RECORD_TYPES) == sorted(KINDS.split())


def test_every_record_class_is_in_the_table_that_reads_rows():
    sources = Path(qedflow.__file__).resolve().parent
    declared = [
        kind
        for path in sources.glob("[a-z]*/**/*.py")
        if path.relative_to(sources).parts[0] not in ("tests", "build")
        for kind in re.findall(r'^    row_kind = "(.*)"', path.read_text(), re.MULTILINE)
    ]
    assert sorted(declared) == sorted([*RECORD_TYPES, "step:export"])  # An export is never journaled.


@pytest.mark.parametrize("taken", ["step:comparison", "attempt", "text"])
def test_a_kind_cannot_be_taken_twice(taken):
    with pytest.raises(TypeError, match=f"Mine and .* both have the row_kind '{taken}'"):

        class Mine(StepResult):
            row_kind = taken


def test_a_kind_cannot_be_inherited():
    with pytest.raises(TypeError, match="Mine needs a row_kind of its own"):

        class Mine(Preference):
            pass


def test_a_strategys_own_step_reads_the_same_whether_or_not_it_is_imported(path):
    class Mine(Preference):
        row_kind = "step:mine"

    with closing(Journal.open(path)) as journal:
        journal.append([Mine(key="k", winner="w")])
        assert journal.since(1) == [(2, StepResult(key="k"))]
        assert journal.find(Mine, "k").winner == "w"


def test_the_two_meanings_of_an_old_comparison_row_are_told_apart(path):
    vote = Preference(key="final1/a-b-1", winner="answer")
    reading = SourceReading(key="c1/source1/result1", answer=SourceAnswer(stance=SourceStance.STATES))
    rows = [
        JournalRow(seq, "step:comparison", record.key, zlib.compress(record.model_dump_json().encode()))
        for seq, record in ((2, vote), (3, reading))
    ]
    with closing(Journal.open(path)) as journal:
        journal.append_rows(rows)
        assert journal.since(1) == [(2, vote), (3, reading)]
        assert journal.starting_with(Preference, "") == [vote]
        assert journal.find(SourceReading, reading.key) == reading
        assert journal.find(SourceReading, vote.key) is None
        assert journal.rows_after(1) == rows


def test_a_finished_call_takes_little_memory_and_reads_the_same():
    names = dict.fromkeys(("task", "role", "model", "endpoint_name", "replica"), "x")
    attempts = [Attempt(key=f"k{n}", number=1, started_at=n, outcome=Outcome.OK, **names) for n in range(300)]
    with closing(Journal.in_memory(OPENING)) as journal:
        journal.append(attempts)
        ProblemState().catch_up(journal)  # Whatever is built on first use.
        tracemalloc.start()
        (state := ProblemState()).catch_up(journal)
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert held / len(attempts) < 2500  # It is about 3,500 if each object has its own set of field names.
    assert [it.model_dump() for it in state.attempts] == [it.model_dump() for it in attempts]
