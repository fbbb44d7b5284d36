"""A run as a user starts it: the default strategy, the whole gate, Prefect, real TeX and citations."""

import pytest
from catalogues import Catalogues, Record
from running import assert_complete, assert_log_equals_served, qedflow, results, write_problems
from simulation import Simulator

from qedflow.core.output.folder import OutputFolder
from qedflow.reports.data.view import RunView
from qedflow.simulator.manuscripts import (
    CITED_AUTHOR,
    CITED_RESULT,
    CITED_TITLE,
    CITED_YEAR,
    Truth,
    read_truth,
)

HONEST, MISQUOTED = "2405.00001", "2405.00002"


def paper(arxiv, theorem):
    text = rf"\documentclass{{article}}\begin{{document}}{'Simulated. ' * 90}{theorem}\end{{document}}"
    return Record(CITED_TITLE, (CITED_AUTHOR,), CITED_YEAR, text, arxiv=arxiv)


def citations_checked(out, problem):
    steps = RunView(OutputFolder(out)).problems[problem].state.steps
    return {(it.paper, it.status) for step in steps for it in getattr(step, "citations", ())}


@pytest.mark.slow
@pytest.mark.long
def test_the_defaults_ship_a_sound_proof_only_if_the_paper_that_it_cites_has_the_result(tmp_path):
    scripts = {
        "honest": {"solved_in": 1, "cites": HONEST},
        "misquoting": {"solved_in": 1, "cites": MISQUOTED},
    }
    papers = [paper(HONEST, CITED_RESULT), paper(MISQUOTED, "No simulated sum converges.")]
    out = tmp_path / "out"
    with Simulator(latency=0, fates=scripts) as simulator, Catalogues(papers) as catalogues:
        online = {f"QEDFLOW_LITERATURE__{name.upper()}": url for name, url in catalogues.settings.items()}
        online["QEDFLOW_RUN__OFFLINE"] = "false"
        # The default strategy stops at nothing else on a problem that is never solved.
        budget = {"QEDFLOW_BUDGET__PROBLEM__OUTPUT_TOKENS": "20000"}
        problems = write_problems(tmp_path, *scripts)
        code, output = qedflow(tmp_path, "run", problems, "--out", out, env=simulator.env | online | budget)
    assert code == 0 and "Prefect UI" in output and "SIMULATED" in output, output
    assert output.count("Starting Prefect") == 1
    honest, misquoting = results(out).values()
    assert (honest["answer"], misquoting["answer"]) == ("accepted", "blank")
    proof = (out / honest["file"]).read_text()
    assert read_truth(proof) is Truth.SOUND and f"arXiv:{HONEST}" in proof
    assert not honest["unchecked_citations"]
    assert citations_checked(out, "honest") == {(None, "recalled"), (f"arxiv:{HONEST}", "verified")}
    assert citations_checked(out, "misquoting") == {
        (None, "recalled"),
        (f"arxiv:{MISQUOTED}", "contradicted"),
    }
    asked = {row["role"] for row in simulator.served() if row["problem"] == "honest"}
    assert asked >= {"review", "clauses", "scope", "sanity", "citations", "source", "referee", "exposition"}
    assert asked >= {"recall", "match", "reprove", "plant"}
    assert any(row["task"].startswith("screening") for row in simulator.served())
    assert_complete(out)
    assert_log_equals_served(out, simulator)
