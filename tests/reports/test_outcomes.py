"""Every output says what an answer establishes, and on what conditions."""

import asyncio
import io
import json
import re
import shutil

import pytest
from recorded import Recorded, answer, command
from rich.console import Console
from scripted_model import OBJECTION, scripted_bench

from qedflow.cli.terminal import live_table
from qedflow.core.gate.checks import Check, Ruling
from qedflow.core.gate.findings import Finding
from qedflow.core.gate.ledger import Adjudication, RepairCheck
from qedflow.core.lean.automation import AUTOMATION
from qedflow.core.search.drafts import Draft, Written
from qedflow.core.steering.instructions import Instruction
from qedflow.evals.comparison.summary import cautions
from qedflow.evals.comparison.tally import tally
from qedflow.evals.dataset.examples import lowest_score
from qedflow.evals.grading.answers import read_papers
from qedflow.reports.data.referee import ledger_entries
from qedflow.reports.data.view import RunView
from qedflow.reports.page.timeline import tone
from qedflow.reports.text.cards import step_card

REFUTES = '<clause number="1">settled</clause><stance>refutes</stance><verdict>answers_problem</verdict>'
SCRIPTS = {"proved": {}, "refuted": {"*/scope*": REFUTES}, "conditional": {}}
UNREAD_SOURCE = {"fates": {"*": {"solved_in": 1, "cites": "2401.00001"}}}


async def worked(tmp_path, script, options=None):
    """The bench, and an output folder that has its journal and results."""
    bench = scripted_bench(
        tmp_path, script, options, run={"offline": True}, gate={"passes": 2}, rlcr={"max_rounds": 1}
    )
    await bench.work()
    run = Recorded(tmp_path / "run", "p")
    shutil.copy(bench.folder.journal("p"), run.folder.journal("p0"))
    run.folder.update_results([bench.entry])
    return bench, run


@pytest.mark.slow
@pytest.mark.parametrize("outcome", SCRIPTS)
async def test_each_output_names_the_outcome_and_the_conditions(tmp_path, outcome):
    bench, run = await worked(tmp_path, SCRIPTS[outcome], UNREAD_SOURCE if outcome == "conditional" else None)
    conditions = list(bench.entry.conditions)
    assert bool(conditions) == (outcome == "conditional")
    ruling = bench.state.rulings[bench.entry.sha256]
    table = Console(file=io.StringIO(), width=200)
    table.print(live_table(RunView(run.folder), 5))
    exported = await asyncio.to_thread(command, "export", run.root)
    texts = {
        "live": table.file.getvalue(),
        "status": command("status", run.root).out,
        "export": exported.out,
        "page": run.folder.report.read_text().partition("</style>")[2],
        "notes": "".join(path.read_text() for path in (run.root / "drafts").glob("*.txt")),
        "card": step_card(None, ruling, []),
    }
    for name, text in texts.items():
        words = " ".join(text.split())
        assert re.search(rf"\b{outcome}\b", words), name
        assert all(condition in words for condition in conditions), name
    for listing in (answer("status", run.root), json.loads(run.folder.progress.read_text())):
        assert [(it["outcome"], it["conditions"]) for it in listing["problems"]] == [(outcome, conditions)]
    assert [(it.outcome, list(it.conditions)) for it in read_papers(run.root).papers] == [
        (outcome, conditions)
    ]
    assert ("(1 refuted)" in texts["status"]) == (outcome == "refuted")


@pytest.mark.slow
async def test_each_output_shows_an_answer_of_no_and_a_persons_part(tmp_path):
    bench, run = await worked(tmp_path, {"*/scope*": REFUTES.replace("refutes", "no")})
    assert not tally(run.root, None).helped
    run.append("p", Instruction(key="1", number=1, verb="hint", problem="p", text="Try n = 5."))
    table = Console(file=io.StringIO(), width=80)
    table.print(live_table(RunView(run.folder), 5, wide=False))
    exported = await asyncio.to_thread(command, "export", run.root)
    shown = [command("status", run.root).out, exported.out, run.folder.report.read_text()]
    assert all("proved (no)" in text for text in (table.file.getvalue(), *shown))
    assert answer("status", run.root)["problems"][0]["says_no"]
    shown += [
        run.folder.draft_findings("p0").read_text(),
        step_card(None, bench.state.rulings[bench.entry.sha256], [], human_input=True),
        " ".join(read_papers(run.root).notes),
        " ".join(cautions({"cell": [tally(run.root, None)]})),
    ]
    assert all("person contributed" in text for text in shown)
    assert read_papers(run.root).papers[0].human_input
    rows = answer("dataset", run.root)["human_input_rows"]
    lines = [line for path in run.root.glob("dataset/*.jsonl") for line in path.read_text().splitlines()]
    assert rows == len(lines) > 0 and all(json.loads(line)["human_input"] for line in lines)


async def test_a_problem_journals_the_limits_that_it_starts_under(tmp_path):
    bench = scripted_bench(tmp_path, {}, budget={"problem": {"output_tokens": 1}})
    await bench.work()
    run = Recorded(tmp_path / "run", "p", budget={"problem": {"output_tokens": 500}})
    shutil.copy(bench.folder.journal("p"), run.folder.journal("p0"))
    status = answer("status", run.root)
    assert "budget of 1 output tokens" in status["problems"][0]["stuck_on"]
    assert [use["amount"] for use in status["budget"]] == [1]


async def test_a_disproof_that_the_first_release_listed_is_not_called_proved(tmp_path):
    _, run = await worked(tmp_path, SCRIPTS["refuted"])
    listed = json.loads(run.folder.results.read_text())
    del listed["problems"][0]["outcome"]
    run.folder.results.write_text(json.dumps(listed))
    assert answer("status", run.root)["problems"][0]["outcome"] == "refuted"


async def test_readings_of_planted_copies_are_no_reviews_and_no_findings(tmp_path):
    stray = OBJECTION.replace("It is false.", "<quote>\\begin{document}</quote>Stray.")
    bench, run = await worked(tmp_path, {"*/planted1-1": stray})
    state, draft = bench.state, bench.state.accepted
    planted = [step for step in state.steps if isinstance(step, Check) and step.role == "planted"]
    hearings = [step for step in state.steps if isinstance(step, Adjudication)]
    assert len(planted) > 5 and [it.finding.message for it in hearings] == ["Stray."]
    assert answer("status", run.root)["problems"][0]["reviews"] == 3
    assert ledger_entries(state, draft.sha256, hearings) == []
    assert {tone(check) for check in planted if check.verdict} == {"plain"}
    assert not any("Stray." in step_card(None, check, []) for check in planted)
    assert lowest_score(state, draft) == 3


def test_could_not_tell_is_shown_as_neither_a_pass_nor_an_objection():
    assert tone(Check(sha256="a", role="sanity", verdict="could_not_tell")) == "undecided"
    assert tone(Ruling(sha256="a", accepted=True, reason="", outcome="conditional")) == "undecided"


def test_tactics_that_prove_nothing_are_not_shown_as_a_failed_reply():
    assert (tone(Written(author=AUTOMATION)), tone(Written(author="kimi"))) == ("plain", "fault")


def test_a_card_says_what_became_of_a_repair():
    finding = Finding(kind="k", severity="minor", message="A gap.", repair="Take n odd.")
    checked = RepairCheck(results=[Adjudication(sha256="a", finding=finding, disposition="repair_checked")])
    card = step_card(None, checked, [])
    assert "Repair: it holds" in card and "Take n odd." in card


@pytest.mark.parametrize(
    ("verdicts", "score"),
    [
        (["could_not_tell"], None),
        (["no_errors", "could_not_tell"], None),
        (["could_not_tell", "has_errors"], 1),
    ],
)
def test_could_not_tell_is_never_a_label_for_training(tmp_path, verdicts, score):
    run, draft = Recorded(tmp_path, "p"), Draft(key="d", sha256="a", compiles=True, pages=1)
    run.append("p", draft, *(Check(key=it, sha256="a", role="referee", verdict=it) for it in verdicts))
    assert lowest_score(RunView(run.folder).problems["p0"].state, draft) == score
