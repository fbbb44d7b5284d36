"""Formalising an accepted proof, within one problem."""

import asyncio
import re
import shutil
import time
from collections import Counter
from functools import partial

import pytest
from lean import ScriptedLean, needs_lean
from scripted_model import scripted_bench, tasks, verdict

from qedflow.core.chat import Outcome
from qedflow.core.journal.records import Stop
from qedflow.core.lean.results import LeanFeedback
from qedflow.core.scheduling.broker import SharedBroker
from qedflow.core.scheduling.slots import Priority
from qedflow.core.steering.inbox import FolderInbox
from qedflow.core.steering.instructions import Instruction, Verb
from qedflow.flows.problem import steering
from qedflow.flows.run.stops import INTERRUPTED
from qedflow.tools.lean.judge import SandboxedLean

QUICK = {"screening": False, "citations": False, "sanity": False, "passes": 1, "scope_passes": 1}
CLAIM, HARDEST = "Every number is at most its double.", "Zero is least."
DOUBLE = "def double (n : Nat) := n + n"
RENTED = {"endpoints": {"default": {"rented": True}}}


def stated(conclusion="n ≤ 2 * n", binders="(n : Nat)", definitions=""):
    theorem = f"<binders>{binders}</binders><conclusion>{conclusion}</conclusion>"
    return f"<definitions>{definitions}</definitions>{theorem}"


def proves(request, tactics="honest"):
    theorem = re.findall(r"^theorem claim.*?sorry", request.messages[1].content, re.MULTILINE | re.DOTALL)[-1]
    return f"```lean\n{theorem.replace('sorry', tactics)}\n```"


STUCK = "<status>stuck</status>"


SCRIPT = {
    "formal-*/claim": f"<claim>{CLAIM}</claim><hardest>{HARDEST}</hardest>",
    "formal-*/state?": stated(),
    "formal-*/translate": "<statement>In words.</statement>",
    "formal-*/compare": verdict("faithful"),
    "formal-*/vacuity": verdict("sound"),
    "formal-*/prove/*": proves,
    "formal-*/write": STUCK,
}


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(steering, "POLL_SECONDS", 0.002)


async def accepted(root, script=None, **settings):
    script = script or {}
    lean = {"attempts": 1, "automation": False, "statements": 2} | settings.pop("lean", {})
    bench = scripted_bench(
        root, script | SCRIPT | script, gate=QUICK | {"partial": False}, lean=lean, **settings
    )
    bench.ports |= {"inbox": FolderInbox(bench.folder), "lean": ScriptedLean()}
    assert (await bench.work()).stop is Stop.ACCEPTED and not tasks(bench, "^formal-")
    bench.first = bench.entry
    return bench


def tell(bench, verb, text=""):
    told = Instruction(verb=verb, problem="p", text=text, about=bench.first.sha256, given_at=time.time())
    bench.ports["inbox"].give(told)


async def formalised(root, script=None, **settings):
    bench = await accepted(root, script, **settings)
    tell(bench, Verb.FORMALISE)
    assert (await bench.work()).stop is Stop.ACCEPTED
    return bench


def outcomes(bench):
    return {it.target.value: it.outcome.value for it in bench.entry.formalisations}


def prompt(bench, pattern):
    return "\n".join(it.content for it in bench.request(tasks(bench, pattern)[-1]).messages)


def is_unharmed(bench):
    apart = {"lean": None, "formalisations": (), "reason": bench.entry.reason[: len(bench.first.reason)]}
    return bench.entry.model_copy(update=apart) == bench.first


async def test_a_verified_theorem_ships_unapproved_and_its_translator_saw_only_the_lean(tmp_path):
    bench = await formalised(tmp_path, {"formal-*/state1": stated(definitions=f"-- {CLAIM}")})
    assert bench.entry.lean == "verified_unapproved" and outcomes(bench) == {"theorem": "verified"}
    shipped = tuple((bench.folder.root / name).read_text() for name in bench.entry.formalisations[0].files)
    assert shipped in bench.ports["lean"].judged and is_unharmed(bench)
    shutil.rmtree(bench.folder.state / "written")  # As in a copy that was fetched.
    assert not any(map(bench.folder.files.is_foreign, bench.folder.root.glob("lean/*")))
    seen = prompt(bench, "translate")
    assert "n ≤ 2 * n" in seen and CLAIM not in seen and "sqrt" not in seen
    assert CLAIM in prompt(bench, "compare") and not bench.state.asked_to_formalise


async def test_a_verified_lemma_alone_does_not_set_lean(tmp_path):
    bench = await formalised(tmp_path, {"formal-*/theorem/*/state1": "<cannot>No reals.</cannot>"})
    assert bench.entry.lean is None and outcomes(bench) == {"theorem": "unstated", "lemma": "verified"}
    assert HARDEST in prompt(bench, "lemma/s1/state1")


@pytest.mark.parametrize(
    ("task", "reply", "told"),
    [
        ("compare", f"<assessment>It omits 0.</assessment>{verdict('unfaithful')}", "It omits 0."),
        ("compare", verdict("could_not_tell"), "did not find that faithful"),
        ("compare", "Looks good!", "did not find that faithful"),
        ("vacuity", verdict("vacuous"), "vacuous"),
        ("translate", "Hm.", "into words"),
        ("false/*", proves, "derived False"),
    ],
)
async def test_a_statement_that_fails_a_check_is_written_again_and_never_proved(tmp_path, task, reply, told):
    bench = await formalised(tmp_path, {f"formal-*/{task}": reply})
    assert outcomes(bench) == {"theorem": "unstated", "lemma": "unstated"} and is_unharmed(bench)
    assert len(tasks(bench, "theorem/.*/state")) == 2 and told in prompt(bench, "theorem/s2/state1")
    assert not tasks(bench, "/prove/") and not (bench.folder.root / "lean").exists()


async def test_the_compilers_errors_go_back_to_the_author(tmp_path):
    bench = await formalised(tmp_path, {"formal-*/state1": stated("wrong")})
    assert "unsolved goals" in prompt(bench, "state2") and bench.entry.lean == "verified_unapproved"


REFUTED = {"formal-*/s1/prove/*": STUCK, "formal-*/s1/refute/*": proves}


async def test_a_confirmed_counterexample_withdraws_the_proof_and_the_search_goes_on(tmp_path):
    script = {"formal-*/adjudicate*": verdict("confirmed"), "*adjudicate*": verdict("resolved")}
    bench = await formalised(tmp_path, REFUTED | script)
    assert bench.state.ledger.tainted(bench.first.sha256) and "negation" in prompt(bench, "r2/solve")
    assert bench.entry.sha256 != bench.first.sha256 and (bench.entry.lean, outcomes(bench)) == (None, {})


async def test_a_counterexample_to_a_bad_statement_has_it_written_again(tmp_path):
    heard = f"<assessment>It lacks n > 0.</assessment>{verdict('mistaken')}"
    bench = await formalised(tmp_path, REFUTED | {"formal-*/adjudicate*": heard})
    assert "It lacks n > 0." in prompt(bench, "s2/state1")
    assert bench.entry.lean == "verified_unapproved" and is_unharmed(bench)


@pytest.mark.parametrize("reply", [verdict("could_not_tell"), Outcome.REJECTED])
async def test_an_undecided_counterexample_leaves_the_answer_and_is_said(tmp_path, reply):
    bench = await formalised(tmp_path, REFUTED | {"formal-*/adjudicate*": reply})
    assert (bench.entry.sha256, bench.entry.lean) == (bench.first.sha256, None)
    assert "Lean refuted" in bench.entry.unchecked[-1]


@pytest.mark.parametrize("fault", ["no Lean", "Lean cannot start", "bug", "budget", "endpoint"])
async def test_whatever_stops_it_the_answer_stands_and_a_resume_finishes_it(tmp_path, fault):
    bench = await accepted(tmp_path)
    tell(bench, Verb.FORMALISE)
    broken = {
        "no Lean": None,
        "Lean cannot start": ScriptedLean(lambda _: LeanFeedback(compiles=False, ran=False)),
        "bug": ScriptedLean(on_judge=lambda *_: 1 / 0),
    }
    bench.ports["lean"], script = broken.get(fault, ScriptedLean()), bench.transport.script
    if fault == "budget":
        bench.configure(budget={"problem": {"output_tokens": 1}})
    if fault == "endpoint":
        bench.transport.script = script | {"formal-*/translate": Outcome.REJECTED}
    assert (await bench.work()).stop is Stop.ACCEPTED and is_unharmed(bench)
    assert "Formalising stopped" in bench.entry.reason and not bench.state.reopened
    bench.ports["lean"], bench.transport.script = ScriptedLean(), script
    bench.configure(budget={})
    bench.configure(budget={"problem": {"output_tokens": 10**7}})
    await bench.work()
    assert bench.entry.lean == "verified_unapproved"


async def test_a_resume_repeats_no_finished_call(tmp_path):
    reached = asyncio.Event()

    async def hang(_):
        reached.set()
        await asyncio.Event().wait()

    async def halt():
        await reached.wait()
        return INTERRUPTED

    bench = await accepted(tmp_path, {"formal-*/prove/*": hang})
    tell(bench, Verb.FORMALISE)
    assert (await bench.work(halt=halt())).stop is Stop.INTERRUPTED and bench.entry.answer == "accepted"
    bench.transport.script["formal-*/prove/*"] = proves
    await bench.work()
    twice = [task for task, count in Counter(tasks(bench, "")).items() if count > 1]
    assert twice == tasks(bench, "/prove/")[:1] and bench.entry.lean == "verified_unapproved"


async def test_a_rejection_ends_it_and_the_search_goes_on(tmp_path):
    async def reject(_):
        tell(bench, Verb.REJECT, "Why is q odd?")
        await asyncio.Event().wait()

    bench = await accepted(
        tmp_path, {"formal-*/translate": reject, "*adjudicate-reject*": verdict("resolved")}
    )
    tell(bench, Verb.FORMALISE)
    assert (await bench.work()).stop is Stop.ACCEPTED
    assert bench.entry.sha256 != bench.first.sha256 and not tasks(bench, "/compare")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (RENTED | {"lean": {"formalise": True}}, True),
        (RENTED | {"lean": {"project": "/srv/project"}}, True),
        (RENTED | {"lean": {"project": "/srv/project", "formalise": False}}, False),
        (RENTED, False),
        ({"lean": {"formalise": True}}, False),
    ],
)
async def test_unasked_it_uses_only_rented_slots_that_nothing_else_wants(
    tmp_path, monkeypatch, settings, expected
):
    bench, hold, claims = await accepted(tmp_path, **settings), SharedBroker.hold, []
    monkeypatch.setattr(SharedBroker, "hold", lambda self, claim: claims.append(claim) or hold(self, claim))
    await bench.work()
    assert bool(bench.entry.lean) == bool(claims) == expected
    assert all(claim.priority > Priority.WRITE and claim.searches for claim in claims)


@needs_lean
async def test_real_lean_finds_a_vacuous_statement_refutes_a_false_one_and_verifies_a_true_one(tmp_path):
    script = {
        "*/s1/state1": stated(binders="(n : Nat) (h : n < 0)"),
        "*/s1/false/*": partial(proves, tactics="omega"),
        "*/s2/state1": stated("∀ n : Nat, n < double n", "", DOUBLE),
        "*/s2/prove/*": STUCK,
        "*/s2/refute/*": partial(proves, tactics="exact fun h => absurd (h 0) (by decide)"),
        "*/s2/adjudicate*": verdict("mistaken"),
        "*/s3/state1": stated("n ≤ double n", definitions=DOUBLE),
        "*/s3/prove/*": partial(proves, tactics="unfold double; omega"),
    }
    bench = await accepted(tmp_path, script, lean={"statements": 3})
    bench.ports["lean"] = SandboxedLean(bench.settings.lean)
    tell(bench, Verb.FORMALISE)
    await bench.work(seconds=600)
    assert "derived False" in prompt(bench, "s2/state1") and "its negation" in prompt(bench, "s3/state1")
    assert bench.entry.lean == "verified_unapproved"
