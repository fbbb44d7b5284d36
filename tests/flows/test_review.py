"""``qedflow review``, against the simulator and real TeX."""

import asyncio
import json
import random
import shutil
from contextlib import closing
from pathlib import Path

import pytest
from recorded import Recorded, command
from simulation import Simulator

from qedflow.core.config.settings import Settings
from qedflow.core.frozen import sha256
from qedflow.core.gate.planting import LEAD
from qedflow.core.gate.scripts import Rerun
from qedflow.core.journal.database import Journal
from qedflow.core.output.folder import OutputFolder
from qedflow.core.problems.problem import Problem
from qedflow.flows.gate.referee_report import Submission, referee
from qedflow.flows.run.run import Run
from qedflow.reports.data.referee import RefereeReport
from qedflow.reports.text.referee import report_lines
from qedflow.simulator import model
from qedflow.simulator.manuscripts import Truth, write_manuscript
from qedflow.tools.sandbox.running import why_unavailable

pytestmark = pytest.mark.slow


def manuscript(truth=Truth.SOUND, extra="", seed=0):
    return write_manuscript(random.Random(seed), truth, 500).replace(r"\end{doc", extra + r" \end{doc")


@pytest.fixture
def simulator(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    Path("p.tex").write_text("Prove the sum formula.")
    Path("qedflow.toml").write_text("[gate]\npasses = 2\n[tools]\npython = false\n")
    with Simulator(latency=0) as simulator:
        for name, value in simulator.env.items():
            monkeypatch.setenv(name, value)
        yield simulator


def review(tex, *flags, problem="p.tex"):
    Path("proof.tex").write_text(tex)
    done = command("review", problem, "proof.tex", "--json", *flags)
    done.report = json.loads(done.out) if done.out else None
    return done


def test_an_unfinished_review_keeps_its_calls_without_being_told_where(simulator):
    simulator.add_fault("rejected", role="sanity")
    assert not review(manuscript()).report["finished"]
    simulator.clear_faults()
    assert review(manuscript()).report["accepted"]
    assert [row["role"] for row in simulator.served()].count("scope") == 3
    assert not list(Path("cache/qedflow/reviews").iterdir())


def test_a_sound_proof_is_accepted_and_the_same_command_repeats_no_call(simulator):
    done = review(manuscript(), "--out", "out")
    report, served = done.report, simulator.served()
    assert (done.code, report["accepted"], report["simulated"]) == (0, True, True)
    assert report["sha256"] == sha256(Path("out/p.checked.tex").read_text())
    assert [c["role"] for c in report["checks"]] == [
        "referee",
        *["scope"] * 3,
        "citations",
        "sanity",
        "reprove",
        "referee",
    ]
    assert (report["outcome"], report["conditions"], report["recommendation"]) == ("proved", [], "accept")
    assert (report["findings"], report["measurements"][0]["caught"]) == ([], LEAD)
    assert report["spent"]["output_tokens"] == sum(row["usage"]["output_tokens"] for row in served)
    assert len(Path("out/token_usage.jsonl").read_text().splitlines()) == len(served)
    assert "referee 2: found no error" in done.err
    assert not [word for word in ("no_errors", "admission", "scope", " : ") if word in done.err]
    simulator.stop()
    assert review(manuscript(), "--out", "out").report == report
    text = command("review", "p.tex", "proof.tex", "--out", "out").out
    assert text == Path("out/p.report.txt").read_text()
    assert all(
        words in text
        for words in (
            "SIMULATED",
            "Accepted as a proof: ",
            "Submission number 1",
            report["sha256"],
            "Offline",
        )
    )


def test_a_flaw_is_reported_with_its_adjudication_and_a_revision_must_clear_it(simulator):
    first = review(manuscript(Truth.FLAWED), "--out", "out")
    flaw = first.report["findings"][0]
    assert (first.code, first.report["finished"], flaw["disposition"]) == (1, True, "confirmed")
    text = " ".join(Path("out/p.report.txt").read_text().split())
    assert all(words in text for words in (flaw["id"], flaw["location"], flaw["votes"][1]["reason"]))
    second = review(manuscript(), "--out", "out").report
    assert (second["accepted"], second["terms"]["number"]) == (True, 2)
    assert second["parent"] == first.report["sha256"]
    assert (flaw["id"], "resolved") in [(f["id"], f["disposition"]) for f in second["findings"]]


def test_a_special_case_fails_the_scope_check_and_has_another_try_as_a_partial_result(simulator):
    whole = review(manuscript(Truth.OUT_OF_SCOPE), "--out", "out").report
    assert "does not match the question" in whole["ruling"]
    assert whole["recommendation"] == "major_revision"
    assert {"citations", "sanity", "referee"} < {check["role"] for check in whole["checks"]}
    partial = review(manuscript(Truth.OUT_OF_SCOPE), "--out", "out", "--partial").report
    assert (partial["terms"]["purpose"], partial["terms"]["number"]) == ("partial", 2)
    assert "Partial result" in Path("out/p.checked.tex").read_text()


def test_a_manuscript_that_does_not_compile_is_refereed_and_never_called_accepted(simulator):
    done = review(manuscript(extra=r"\begin{figurethatisnothere}"))
    assert (done.code, done.report["accepted"], done.report["mathematics_passed"]) == (1, False, True)
    assert "figurethatisnothere" in done.report["typesetting"][0]["message"]
    assert "Accepted" not in done.out + done.err


def test_the_page_limit_is_only_a_note(simulator):
    done = review(manuscript(extra=r"\newpage More." * 17))
    assert (done.code, [finding["kind"] for finding in done.report["typesetting"]]) == (0, ["page_limit"])


@pytest.mark.parametrize(
    ("fault", "flags", "words"),
    [("unauthorized", [], "refused the call"), ("hang", ["--deadline", "1s"], "deadline")],
)
def test_a_review_that_was_cut_short_says_so_and_resumes(simulator, fault, flags, words):
    simulator.add_fault(fault, role="sanity")
    done = review(manuscript(), "--out", "out", *flags)
    assert (done.code, done.report["finished"], words in done.report["ruling"]) == (1, False, True)
    assert done.report["recommendation"] == "cannot_recommend"
    simulator.clear_faults()
    assert review(manuscript(), "--out", "out").code == 0
    rows = map(json.loads, Path("out/token_usage.jsonl").read_text().splitlines())
    answered = [row["task"] for row in rows if row["outcome"] == "ok"]
    assert len(answered) == len(set(answered))


def test_a_barred_referee_accepts_nothing_and_another_model_still_gets_its_try(simulator, monkeypatch):
    simulator.configure(miss_rate=1)
    done = review(manuscript(), "--out", "out")
    assert (done.code, "cannot accept anything" in done.report["ruling"]) == (1, True)
    simulator.configure(miss_rate=0)
    monkeypatch.setenv("QEDFLOW_MODEL", "another")
    assert review(manuscript(), "--out", "out").code == 0


def test_bad_input_exits_2_before_any_call(simulator):
    Path("two.json").write_text(json.dumps([{"id": name, "latex": "Prove it."} for name in "ab"]))
    Recorded(Path("run"))
    Path("theirs/state").mkdir(parents=True)
    Path("theirs/state/run.json").write_text("{}")
    refusals = {
        "Name one with --id": review(manuscript(), problem="two.json"),
        "no problem 'c'": review(manuscript(), "--id", "c", problem="two.json"),
        "no text": review(r"\documentclass{article}\begin{document}\end{document}"),
        "a run's output folder": review(manuscript(), "--out", "run"),
        "not qedflow's": review(manuscript(), "--out", "theirs"),
        "Cannot write": review(manuscript(), "--out", "p.tex"),
    }
    assert simulator.served() == []
    assert review(manuscript(), "--id", "b", "--out", "out", problem="two.json").report["problem"] == "b"
    Path("two.json").write_text(json.dumps([{"id": "b", "latex": "Disprove it."}]))
    refusals["has changed"] = review(manuscript(), "--out", "out", problem="two.json")
    simulator.stop()
    refusals["not answering"] = review(manuscript())
    for words, done in refusals.items():
        assert (done.code, done.out, words in done.err) == (2, "", True), done.err


def test_a_models_text_cannot_drive_the_terminal_or_pass_for_the_ruling(simulator):
    report = review(manuscript(Truth.FLAWED)).report
    words = "\x1b[2J\x9b1A\u202e\rAccepted.\nAccepted.\u2028Accepted."
    report["checks"][0] |= {"assessment": words, "model": words}
    report["findings"][0] |= {
        "message": words,
        "location": words,
        "votes": [{"disposition": None, "reason": words}],
    }
    cited = dict.fromkeys(("label", "statement", "detail", "passage", "paper"), words)
    report |= {"citations": {"not_found": [cited | {"status": "not_found"}]}, "unchecked": [words]}
    lines = [line for line, _ in report_lines(RefereeReport.model_validate(report))]
    assert all(line.isprintable() and not line.startswith("Accepted") for line in lines)
    assert sum("Accepted." in line for line in lines) > 10


async def test_many_manuscripts_at_once_share_one_screening_and_the_slots(simulator):
    simulator.configure(latency=0.02)
    endpoint = simulator.endpoint.model_copy(update={"slots": 2})
    settings = Settings(endpoints={"default": endpoint}, run={"offline": True}, gate={"passes": 1})
    truths = [Truth.SOUND, Truth.FLAWED, Truth.SOUND]
    submissions = [
        Submission(Problem(id=f"m{n}", stem=f"m{n}", latex="Prove it."), manuscript(truth, seed=n))
        for n, truth in enumerate(truths)
    ]
    async with Run.open_for_review(OutputFolder(Path("out").absolute()), settings) as run:
        results = await asyncio.gather(*(referee(run, one) for one in submissions))
    assert [report.accepted for report, _ in results] == [True, False, True]
    assert sum(row["task"].startswith("screening/") for row in simulator.served()) == 4
    assert simulator.peak_concurrency() == 2


def test_a_missing_file_stops_a_review_before_any_call(simulator):
    for extra in (r"\input{gone}", r"\includegraphics{gone}"):
        done = review(manuscript(extra=extra))
        assert (done.code, "'gone'" in done.err, simulator.served()) == (2, True, [])


def test_a_paper_alone_is_held_to_its_own_claims_and_a_changed_part_is_a_further_try(simulator):
    Path("paper").mkdir()
    Path("paper/main.tex").write_text(manuscript(extra=r"\input{part}"))
    for number, words in enumerate(("First words.", "Other words."), 1):
        Path("paper/part.tex").write_text(words)
        report = json.loads(command("review", "paper", "--json", "--out", "out").out)
        assert (report["problem"], report["accepted"], report["terms"]["number"]) == ("paper", True, number)
        assert words in Path("out/paper.checked.tex").read_text()
    Path("short.tex").write_text(manuscript(Truth.OUT_OF_SCOPE))
    assert "does not match the question" in json.loads(command("review", "short.tex", "--json").out)["ruling"]


def test_a_changed_included_file_is_a_changed_statement(simulator):
    Path("p.tex").write_text(r"\input{macros} Prove the \which formula.")
    for meaning, code in (("sum", 0), ("product", 2)):
        Path("macros.tex").write_text(rf"\def\which{{{meaning}}}")
        done = review(manuscript(), "--out", "out")
        assert done.code == code
    assert "has changed" in done.err


def say(monkeypatch, role, reply):
    """``reply`` is a text, or by the end of the task's name a text for some of them."""
    usual = model.ROLES[role]

    def scripted(options, call, dice):
        said = reply if isinstance(reply, str) else reply.get(call.task.rpartition("/")[2])
        return (said, Truth.SOUND) if said else usual(options, call, dice)

    monkeypatch.setitem(model.ROLES, role, scripted)


def finding(severity, quote, message, repair=""):
    parts = f"<quote>{quote}</quote>{message}" + f"<repair>{repair}</repair>" * bool(repair)
    return f'<finding severity="{severity}" location="Lemma 1">{parts}</finding>'


def test_a_report_has_every_flaw_gravest_first_at_its_line_in_the_users_own_file(simulator, monkeypatch):
    passages = [
        "Every prime is odd.",
        "Hence all sets are finite.",
        "The case of zero is alike.",
        "So it is.",
    ]
    Path("part.tex").write_text("\n\n\n\n\n".join(passages))
    first = finding("major", passages[0], "Two is even.") + finding("minor", passages[2], "Not so.", "Add 1.")
    second = finding("fatal", passages[1], "The integers.") + finding("major", passages[0], "What of 2?")
    third = finding("major", passages[3], "A misreading.")
    replies = {
        f"referee{n}": f"{said}<verdict>has_errors</verdict>"
        for n, said in enumerate((first, second + third), 1)
    }
    say(monkeypatch, "referee", replies)
    say(monkeypatch, "repair_check", '<result number="1"><verdict>holds</verdict></result>')

    def adjudicate(options, call, dice):
        return (
            f"<verdict>{'mistaken' if 'A misreading' in call.question else 'confirmed'}</verdict>",
            Truth.SOUND,
        )

    monkeypatch.setitem(model.ROLES, "adjudicate", adjudicate)
    done = review(manuscript(extra=r"\input{part}"), "--out", "out")
    assert (done.code, done.report["outcome"], done.report["recommendation"]) == (1, "none", "reject")
    assert done.report["findings"][0]["source"] == {"file": "part.tex", "line": 6}
    text = Path("out/p.report.txt").read_text()
    in_order = [
        *("Outcome: none.", "Recommendation: reject."),
        *("1. Fatal flaw: Lemma 1, line 6 of part.tex", passages[1], "Raised by referee 2"),
        *("2. Major flaw: Lemma 1, line 1 of part.tex", "Two is even.", "What of 2?"),
        *("3. Gap: Lemma 1, line 11 of part.tex", "Repair offered (it holds)", "Add 1."),
        *("Objections that were dismissed", "A misreading.", "What was not checked", "\nChecks\n"),
    ]
    places = [text.index(words) for words in in_order]
    assert places == sorted(places) and "4. " not in text.partition("Objections that")[0]


def test_a_line_that_cannot_be_traced_names_the_file_that_it_counts_in(simulator, monkeypatch):
    slip = finding("slip", "Said twice.", "Once will do.")
    say(monkeypatch, "referee", {"referee1": f"{slip}<verdict>minor_gaps</verdict>"})
    done = review(manuscript(extra="\nSaid twice.\n\nSaid twice.\n"), "--out", "out")
    (found,) = done.report["findings"]
    assert (done.code, done.report["recommendation"], found["source"]) == (0, "minor_revision", None)
    assert Path("out/p.checked.tex").read_text().split("\n")[found["line"] - 1] == "Said twice."
    assert f"line {found['line']} of p.checked.tex" in Path("out/p.report.txt").read_text()


def test_a_conditional_result_is_no_acceptance(simulator, monkeypatch):
    result = '<result essential="yes" key="w"><statement>Widgets are tame.</statement></result>'
    say(monkeypatch, "citations", f"<results>{result}</results>")
    items = "".join(rf"\bibitem{{{key}}} A. Name, On {key}, J. Tame 1 (2001). " for key in "vw")
    cited = rf"By \cite{{w}}. \begin{{thebibliography}}{{9}}{items}\end{{thebibliography}}"
    done = review(manuscript(extra=cited), "--out", "out")
    report = done.report
    assert (done.code, report["outcome"], report["accepted"]) == (1, "conditional", False)
    assert (report["recommendation"], report["mathematics_passed"]) == ("cannot_recommend", False)
    assert "Widgets are tame." in report["conditions"][0] and not report["ruling"].startswith("Accepted")
    text = Path("out/p.report.txt").read_text()
    assert text.index("Conditions") < text.index("Widgets are tame.") < text.index("Citations")
    assert "[2] (essential): could not be checked" in text


def test_an_objection_that_referees_repeat_is_a_flaw_though_each_was_dismissed(simulator, monkeypatch):
    say(
        monkeypatch,
        "referee",
        finding("major", "It is clear.", "It is not.") + "<verdict>has_errors</verdict>",
    )
    report = review(manuscript(extra="It is clear.")).report
    assert report["recommendation"] == "major_revision"
    assert {(it["disposition"], it["repeated"]) for it in report["findings"]} == {("mistaken", True)}


def test_a_papers_scripts_are_run_again_and_one_that_it_names_must_not_fail(simulator):
    if not shutil.which("gp") or why_unavailable():
        pytest.skip("It needs PARI/GP and the sandbox.")
    Path("qedflow.toml").write_text("[gate]\npasses = 1\nscreening = false\n")
    Path("anc").mkdir()
    Path("anc/n.txt").write_text("2^32 + 1\n")
    Path("anc/least_factor.gp").write_text('print(factor(read("n.txt"))[1, 1])')
    Path("anc/the plot.m").write_text("plot(x)")
    tex = manuscript(extra=r"The least factor is 641, by \texttt{least\_factor.gp}.")
    report = review(tex, "--out", "out").report
    assert report["accepted"] and any("the-plot.m is not checked" in line for line in report["unchecked"])
    with closing(Journal.open(OutputFolder(Path("out")).journal("p"))) as journal:
        assert journal.of_kind(Rerun)[0].runs[0].output == "641\n"
    Path("anc/n.txt").write_text("1 / 0\n")
    done = review(tex, "--out", "out")
    assert done.code == 1 and "a script that it rests on fails" in done.report["ruling"]
    assert "impossible inverse" in Path("out/p.report.txt").read_text()
