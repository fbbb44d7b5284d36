"""Workers' files, and the scripts that a proof rests on."""

import asyncio
import json
import re

import pytest
from scripted_model import OBJECTION, PASS, scripted_bench, tasks, verdict

from qedflow.core.chat import Message, Outcome, ToolCall
from qedflow.core.config.settings import Settings
from qedflow.core.gate.scripts import LEFT_OUT, carried_files, shipped_files
from qedflow.core.journal.records import Stop
from qedflow.core.output.store import write_scripts
from qedflow.core.ports import Execution
from qedflow.core.projects.source import read_source
from qedflow.tasks.conversation import converse, fresh_call
from qedflow.tools.algebra.workbench import Workbench
from qedflow.tools.latex.compiler import PdfLatex
from qedflow.tools.sandbox.running import why_unavailable

ONE_ROUND = {"max_rounds": 1}


class Scripted:
    """It writes the file that its code names, and ends as its code says."""

    def __init__(self, *names):
        self.systems = dict.fromkeys(names or ["gap"], "Run it.")
        self.jobs = []

    async def run(self, system, code, job):
        self.jobs.append(job)
        files = dict(job.files) | {
            name: b"1" * 10**6 if "big" in name else b"1" for name in re.findall(r"write (\w+)", code)
        }
        fault = "It stopped." if "fail" in code or "loop" in code else ""
        return Execution(output="fresh 14", fault=fault, undecided="loop" in code, files=files)


def calling(code, name="gap", **more):
    call = ToolCall(id="c", name=name, arguments=json.dumps({"code": code, **more}))
    return Message(role="assistant", tool_calls=(call,))


def block(name, code):
    return f"\\begin{{filecontents*}}{{{name}}}\n{code}\n\\end{{filecontents*}}\n"


def paper(code, name="count.g"):
    body = "\\begin{document}\nThere are 14 groups.\n\\end{document}"
    return f"<manuscript>\\documentclass{{article}}\n{block(name, code)}{body}</manuscript>"


def computing(tmp_path, script, algebra=None, **settings):
    for reader in ("*/review", "*/referee*", "*/computation"):  # The simulator passes only its own papers.
        script.setdefault(reader, PASS)
    bench = scripted_bench(
        tmp_path, script, gate={"citations": False, "passes": 1, "screening": False}, **settings
    )
    bench.ports = {"algebra": algebra or Scripted()}
    return bench


def result(bench, task):
    return bench.request(f"{task}#turn2").messages[-1].content


@pytest.mark.parametrize("history_tokens", [100_000, 1])
async def test_a_workers_files_outlast_a_resume_and_a_round_and_no_checker_sees_them(
    tmp_path, history_tokens
):
    script = {
        "r1/solve": calling("write table"),
        "r1/solve#turn2": Outcome.UNAUTHORIZED,
        "r1/review": calling("write doubts"),
        "r1/review#turn2": OBJECTION,
        "r2/solve": calling("look"),
        "r2/gate/sanity": calling("look"),
    }
    bench = computing(tmp_path, script, context={"history_tokens": history_tokens})
    assert (await bench.work()).stop is Stop.ERROR
    del script["r1/solve#turn2"]
    bench.ports = {"algebra": Scripted("gap", "sage")}
    assert (await bench.work()).stop is Stop.ACCEPTED
    assert [list(job.files) for job in bench.ports["algebra"].jobs] == [[], ["table"], []]
    assert {tuple(tool.name for tool in request.tools) for request in bench.requests} == {("gap",)}


async def test_the_journal_takes_only_so_many_files(tmp_path, monkeypatch):
    monkeypatch.setattr("qedflow.tasks.workspace.REWRITES", 1)
    bench = computing(tmp_path, {"r1/solve": calling("write big write more")}, tools={"files_mb": 1})
    await bench.work()
    assert "no more room" in result(bench, "r1/solve") and "Your files" not in result(bench, "r1/solve")


async def test_a_long_job_holds_no_slot_and_ends_well_before_the_deadline(tmp_path):
    started, answered = asyncio.Event(), asyncio.Event()

    class Slow(Scripted):
        async def run(self, system, code, job):
            started.set()
            await answered.wait()
            return await super().run(system, code, job)

    one_slot = {"default": {"slots": 1}}
    bench = computing(tmp_path, {"a": calling("look", long=True)}, Slow(), endpoints=one_slot)
    async with bench.desk() as desk, asyncio.timeout(30):
        desk.time_budget.ends_at = desk.clock.now() + 3600
        first = asyncio.create_task(converse(desk, fresh_call(desk, "a", "clauses"), str))
        await started.wait()
        await converse(desk, fresh_call(desk, "b", "clauses"), str)
        answered.set()
        await first
    [job] = bench.ports["algebra"].jobs
    assert job.long and 1700 < job.seconds == job.latest <= 1800


@pytest.mark.parametrize(("code", "queues"), [("count();", [False]), ("slowly();", [False, True])])
async def test_a_script_waits_among_the_long_jobs_only_if_it_needs_their_time(tmp_path, code, queues):
    class Slow(Scripted):
        async def run(self, system, code, job):
            ran = await super().run(system, code, job)
            stopped = Execution(output="", fault="Stopped.", undecided=True, out_of_time=True)
            return stopped if "slowly" in code and not job.long else ran

    bench = computing(tmp_path, {"r1/solve": paper(code)}, Slow())
    assert (await bench.work()).stop is Stop.ACCEPTED
    assert [job.long for job in bench.ports["algebra"].jobs] == queues


async def test_a_script_is_run_afresh_shown_to_the_checkers_and_shipped(tmp_path):
    bench = computing(tmp_path, {"r1/solve": calling("write table"), "r1/solve#turn2": paper("count();")})
    assert (await bench.work()).stop is Stop.ACCEPTED
    assert [list(job.files) for job in bench.ports["algebra"].jobs] == [[], ["count.g"]]
    readers = [it for it in bench.requests if it.role in ("referee", "computation", "scope")]
    assert all("fresh 14" in it.messages[1].content for it in readers) and tasks(bench, "computation")
    assert bench.entry.scripts == ("p.scripts/count.g",) and "check of the computations" in bench.entry.reason
    shipped = bench.folder.root / bench.entry.scripts[0]
    shipped.unlink()
    await bench.work()
    assert shipped.read_text() == "count();\n" and len(bench.ports["algebra"].jobs) == 2


@pytest.mark.parametrize(
    ("reply", "check", "reason"),
    [
        (paper("fail();"), None, "a script that it rests on fails"),
        (paper("loop();"), None, "count.g is not checked"),
        (paper("1;", "count.sage"), None, "sage is missing"),
        (paper("1;", "count.magma"), None, "Magma"),
        (paper("1;", "../count.g"), None, "Give it a name"),
        (paper("count();"), verdict("could_not_tell"), "computations could not tell"),
        (paper("count();"), OBJECTION, "a flaw was confirmed"),
    ],
)
async def test_a_script_that_does_not_support_the_proof_blocks_it(tmp_path, reply, check, reason):
    hearing = verdict("confirmed" if check else "mistaken")
    script = {"r1/solve": reply, "r1/gate/computation": check, "*adjudicate*": hearing}
    bench = computing(tmp_path, script, rlcr=ONE_ROUND)
    await bench.work()
    [ruling] = bench.state.rulings.values()
    assert not ruling.accepted and reason in ruling.reason and bench.entry.answer == "blank"
    assert bool(tasks(bench, "gate/")) == bool(check) and not bench.entry.scripts


async def test_the_worker_is_told_why_its_script_failed_and_may_mend_it(tmp_path):
    script = {
        "r1/solve": paper("fail();"),
        "r2/solve": paper("count();"),
        "*adjudicate*": verdict("resolved"),
    }
    bench = computing(tmp_path, script)
    assert (await bench.work()).stop is Stop.ACCEPTED
    assert "count.g failed. It stopped." in bench.request("r2/solve").messages[-1].content


def test_an_earlier_answers_scripts_go_and_the_users_files_stay(tmp_path):
    folder = scripted_bench(tmp_path).folder
    write_scripts(folder.files, folder.scripts("p"), block("anc/old.g", "1;") + block("../out.g", "1;"))
    (folder.scripts("p") / "mine.g").write_text("2;")
    write_scripts(folder.files, folder.scripts("p"), block("new.g", "3;"))
    assert sorted(path.name for path in folder.root.rglob("*.g")) == ["mine.g", "new.g"]


def test_a_script_cannot_hide_behind_another_of_its_name():
    tex = block("a.g", "1;") + block("a.g", "2;") + block("refs.bib", "@book{}") + "% " + block("b.g", "")
    assert sorted(shipped_files(tex).values()) == ["1;\n", "2;\n"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "form", ["SCRIPT\\documentclass{article}\n\\begin{document}\nBODY\n\\end{document}", "SCRIPTBODY"]
)
async def test_normalising_changes_no_script(form):
    code = "# Residues\nprint(7%3, 2**3**2, '$ {')\n\n# Done"
    reply = form.replace("SCRIPT", block("check.py", code)).replace("BODY", "See the script.")
    typeset = await PdfLatex(Settings().latex).check(f"<manuscript>\n{reply}\n</manuscript>")
    assert typeset.shippable and carried_files(typeset.tex) == {"check.py": f"{code}\n"}


def test_a_paper_brings_the_scripts_that_belong_to_it(tmp_path):
    (tmp_path / "anc").mkdir()
    (tmp_path / "main.tex").write_text("\\documentclass{article}\\begin{document}my\\_run.gp\\end{document}")
    files = {"my_run.gp": "1", "other.py": "2", "make.sh": "3", "anc/a.g": 'Read("t.txt");', "anc/t.txt": "4"}
    (tmp_path / "private").mkdir()
    for name, text in (files | {"private/my_run.gp": "5"} | {"anc/big.g": "1" * 300_000}).items():
        (tmp_path / name).write_text(text)
    alone, whole = (read_source(it, 10**6, to_compile=True).shown for it in (tmp_path / "main.tex", tmp_path))
    assert (
        set(alone)
        == {"my_run.gp", "anc/a.g", "anc/t.txt", "anc/big.g"}
        == set(whole) - {"other.py", "private/my_run.gp"}
    )
    assert "other.py" in whole and whole["anc/big.g"] == LEFT_OUT


@pytest.mark.slow
async def test_the_search_that_the_prompt_suggests_refutes_a_false_lemma_in_real_gap(tmp_path):
    algebra = Workbench(Settings())
    if "small groups" not in algebra.systems.get("gap", "") or why_unavailable():
        pytest.skip("It needs GAP with its small groups, and the sandbox.")
    converse_of_lagrange = """hypothesis := IsSolvableGroup;;
conclusion := G -> Set(ConjugacyClassesSubgroups(G), c -> Size(Representative(c))) = DivisorsInt(Size(G));;"""

    def search(request):
        return calling(converse_of_lagrange + re.search("met := 0.*", request.messages[1].content)[0])

    bench = computing(tmp_path, {"r1/gate/sanity": search}, algebra)
    await bench.work(300)  # GAP runs at low priority, so a busy machine slows it most.
    assert result(bench, "r1/gate/sanity") == "fails: [ 12, 3 ] A4\n"
