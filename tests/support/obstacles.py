"""Rows for a journal, and those that leave a problem at each obstacle."""

from recorded import START

from qedflow.core.gate.checks import Check, Ruling
from qedflow.core.gate.findings import Finding
from qedflow.core.gate.ledger import Adjudication
from qedflow.core.gate.terms import GateTerms
from qedflow.core.journal.outages import Outage
from qedflow.core.journal.records import Status
from qedflow.core.search.drafts import Draft, Written
from qedflow.core.steering.instructions import Instruction

GAP = "The interchange of the limit and the sum is not justified."


def draft(name, **more):
    return Draft(**{"key": f"{name}/compile", "sha256": name, "compiles": True, "pages": 2} | more)


def flaw(name, message=GAP):
    return Finding(kind="mathematics", severity="major", location="Lemma 2", message=message, id=f"F{name}")


def review(name, *findings, **more):
    verdict = "has_errors" if findings else "no_errors"
    usual = {"key": f"{name}/review", "role": "review", "verdict": verdict}
    return Check(sha256=name, findings=findings, **usual | more)


def passed(name):
    return draft(name), review(name)


def failed(name, message=GAP):
    return draft(name), review(name, flaw(name, message))


def submitted(name, **more):
    return GateTerms(key=f"{name}/gate/admission", sha256=name, number=1, **more)


def ruled(name, accepted=True, **more):
    return Ruling(key=f"{name}/gate/ruling", sha256=name, accepted=accepted, **{"reason": "Ruled."} | more)


def confirmed(name, disposition="confirmed", about=None):
    finding = flaw(about or name)
    return Adjudication(key=f"{name}/adjudicate", sha256=name, finding=finding, disposition=disposition)


def told(verb, number=1, **more):
    return Instruction(key=f"{number}", number=number, verb=verb, at=START + number, **more)


ACCEPTED = (*passed("x"), submitted("x"), ruled("x", outcome="proved"))
UNREAD = {"partial": True, "outcome": "conditional", "conditions": ["Nobody could check [3]: X is smooth"]}
NO_REFEREE = "k3 passed 4 of 4 blatantly wrong proofs, so it cannot accept anything."
TEX_ERROR = Finding(kind="compile_error", severity="major", message="Undefined control sequence \\foo")
CASES = {
    "no_draft": ([Written(key="w", fault="it was cut off")], None, "cut off"),
    "typesetting": ([draft("x", compiles=False, findings=[TEX_ERROR])], None, "No draft compiles: Undefined"),
    "incomplete": ([draft("x", complete=False)], None, "leaves part"),
    "unreviewed": ([draft("x")], None, "No draft has passed a review"),
    "objection": ([*failed("x", "The base case is missing."), *failed("y")], "has_errors", GAP),
    "repeated_objection": (
        [*failed("x"), *failed("y", GAP.replace("is not", "is nowhere")), *failed("z", "A sign is wrong.")],
        "has_errors",
        "2 of the last 3 drafts",
    ),
    "awaits_gate": ([*passed("x"), *failed("y"), *failed("z"), draft("w")], "no_errors", "passed review"),
    "at_gate": ([*passed("x"), submitted("x")], "no_errors", "at the gate"),
    "refused": ([*passed("x"), submitted("x"), confirmed("x"), ruled("x", False)], "has_errors", GAP),
    "gate_closed": (
        [*passed("x"), submitted("x", refusal=NO_REFEREE, closed_under="d")],
        "no_errors",
        NO_REFEREE,
    ),
    "conditions": ([*passed("x"), submitted("x"), ruled("x", **UNREAD)], "no_errors", "X is smooth"),
    "rejected": ([*ACCEPTED, told("reject", about="x", text="n = 1 fails")], "has_errors", "n = 1 fails"),
    "paused": ([*passed("x"), told("pause")], "no_errors", "steer continue"),
    "budget": ([*passed("x"), Status(stop="budget", reason="Spent.")], "no_errors", "waited for the gate"),
    "failed": ([Status(stop="error", reason="The key was refused.")], None, "key was refused"),
    "outage": ([Outage(endpoint="default", address="x", cause="refused", since=0)], None, "is down"),
    None: (ACCEPTED, "no_errors", ""),
}
