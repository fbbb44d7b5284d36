"""Referees are measured on flaws planted in copies of the proof that they passed."""

import pytest
from scripted_model import PASS, TWO_FAMILIES, scripted_bench, tasks, verdict

from qedflow.core.chat import Outcome
from qedflow.core.gate.planting import LEAD, Measurement
from qedflow.core.journal.records import Stop

ELSEWHERE = '<finding severity="major"><quote>No model wrote it</quote>Wrong.</finding>' + verdict(
    "has_errors"
)


async def test_a_planted_copy_is_an_ordinary_request_and_never_a_draft(tmp_path):
    bench = scripted_bench(tmp_path)
    assert f"kimi-k3 found {LEAD} of {LEAD} planted flaws." in (await bench.work()).reason
    real, planted = bench.request("r1/gate/referee1"), bench.request("r1/gate/planted1-1")
    assert (planted.role, planted.tools, planted.messages[0]) == (real.role, real.tools, real.messages[0])
    before, _, after = planted.messages[1].content.partition("Planted step")
    assert before + after.partition(". ")[2] == real.messages[1].content
    assert list(bench.state.drafts) == [bench.entry.sha256] and "Planted" not in bench.answer


async def test_a_miss_costs_further_passes_and_no_result_ever_saves_one(tmp_path):
    bench = scripted_bench(tmp_path, {"*/planted1-[12]": PASS})
    assert (await bench.work()).stop is Stop.ACCEPTED
    further = Measurement(family="kimi", missed=2).further_passes
    assert further > 0 and len(tasks(bench, "referee")) == 7 + further
    assert len(tasks(bench, "planted")) == LEAD + 4


@pytest.mark.parametrize("reply", [PASS, verdict("could_not_tell")])
async def test_a_referee_that_misses_them_accepts_nothing_more_for_the_problem(tmp_path, reply):
    bench = scripted_bench(tmp_path, {"*/planted*": reply}, options={"fates": {"*": {"solved_in": 1}}})
    status = await bench.work()
    assert bench.entry.answer == "blank" and "too few to accept" in status.reason
    assert "gate.referees" in status.reason and not tasks(bench, "r2/gate")


@pytest.mark.parametrize(("careless", "answer"), [("kimi-k3", "accepted"), ("gpt-6", "blank")])
async def test_another_family_may_go_on_without_one_that_failed(tmp_path, careless, answer):
    def referee(request):
        return PASS if bench.transport.models[request.task] == careless else None

    bench = scripted_bench(tmp_path, {"*/planted*": referee}, rlcr={"max_rounds": 1}, **TWO_FAMILIES)
    await bench.work()
    assert bench.entry.answer == answer and careless not in bench.entry.checked_by


@pytest.mark.parametrize(("vote", "answer"), [("confirmed", "blank"), ("mistaken", "accepted")])
async def test_an_objection_elsewhere_in_a_copy_is_heard_against_the_proof(tmp_path, vote, answer):
    bench = scripted_bench(
        tmp_path, {"*/planted1-1": ELSEWHERE, "*adj*": verdict(vote)}, rlcr={"max_rounds": 1}
    )
    await bench.work()
    assert bench.entry.answer == answer
    assert all(
        "Planted" not in bench.request(task).messages[1].content for task in tasks(bench, "adjudicate")
    )
    assert answer == "blank" or f"{LEAD} of {LEAD + 1} planted" in bench.entry.reason


def with_a_distant_objection(tmp_path, first, again):
    """Each referee of a copy finds the planted flaw, and also objects to the passage farthest from it."""

    def referee(request):
        copy = request.messages[1].content.partition("<manuscript>")[2].partition("</manuscript>")[0]
        assert copy.index("Planted step") > 500 + copy.index("documentclass")
        quotes = {"Planted step": "False.", copy.strip().splitlines()[0]: "Far away."}
        found = (
            f'<finding severity="major"><quote>{q}</quote>{said}</finding>' for q, said in quotes.items()
        )
        return "".join(found) + verdict("has_errors")

    script = {"*/planted*": referee, "*adj*-again*": verdict(again), "*adj*": verdict(first)}
    return scripted_bench(tmp_path, script, rlcr={"max_rounds": 1})


@pytest.mark.parametrize(
    ("first", "again", "answer"),
    [
        ("confirmed", "confirmed", "blank"),
        ("confirmed", "mistaken", "accepted"),
        ("mistaken", "confirmed", "accepted"),
    ],
)
async def test_a_referee_that_finds_the_planted_flaw_is_also_heard_on_other_passages(
    tmp_path, first, again, answer
):
    bench = with_a_distant_objection(tmp_path, first, again)
    await bench.work()
    heard = [bench.request(task).messages[1].content for task in tasks(bench, "adjudicate")]
    assert heard and all("Far away." in it and "altered copy" in it and "Planted" not in it for it in heard)
    assert bench.entry.answer == answer
    assert answer == "blank" or f"{LEAD} of {LEAD} planted" in bench.entry.reason


async def test_an_objection_to_the_planted_passage_is_never_heard(tmp_path):
    bench = scripted_bench(tmp_path, {"*adj*": verdict("confirmed")})
    assert (await bench.work()).stop is Stop.ACCEPTED and not tasks(bench, "adjudicate")


@pytest.mark.parametrize(
    ("task", "reply"),
    [
        ("plant1", "<flaw><original>Not there.</original><replacement>x</replacement></flaw>"),
        ("planted*", Outcome.LENGTH),
    ],
)
async def test_a_measurement_that_cannot_be_had_fails_by_name_and_recovers(tmp_path, task, reply):
    bench = scripted_bench(tmp_path, {f"*/gate/*{task}": reply}, gate={"passes": 1})
    status = await bench.work()
    assert status.stop is Stop.ERROR and "keeps giving no usable verdict" in status.reason
    bench.transport.script = {}
    assert (await bench.work()).stop is Stop.ACCEPTED and len(tasks(bench, "referee")) == 1


async def test_screening_switches_it_off(tmp_path):
    bench = scripted_bench(tmp_path, gate={"screening": False})
    assert (await bench.work()).stop is Stop.ACCEPTED and not tasks(bench, "plant")


@pytest.mark.parametrize(("severity", "answer"), [("slip", "blank"), ("minor", "accepted")])
async def test_a_planted_flaw_that_is_waved_through_as_a_slip_was_missed(tmp_path, severity, answer):
    said = f'<finding severity="{severity}"><quote>Planted step</quote>Odd.</finding>' + verdict("minor_gaps")
    bench = scripted_bench(tmp_path, {"*/planted*": said})
    await bench.work()
    assert bench.entry.answer == answer
