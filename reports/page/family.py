"""The family tree of a problem's drafts: who made each from which, and what became of it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from qedflow.core.gate.checks import Check, Verdict
from qedflow.core.gate.findings import REJECTION
from qedflow.core.gate.outcomes import ProblemOutcome
from qedflow.core.journal.problem_state import ProblemState
from qedflow.core.search.drafts import Draft, Purpose
from qedflow.core.steering.instructions import Instruction
from qedflow.core.wording import plural
from qedflow.reports.page.timeline import tone
from qedflow.reports.text.steps import key_in_words

_SMALL_TREE = 25
_LONGEST_RUN = 3


@dataclass(eq=False)
class Version:
    """One text, as it was first written."""

    number: int
    draft: Draft
    parent: "Version | None"
    relation: str
    """Such as "rewrite"."""
    verdict: str
    tone: str
    tags: list[str] = field(default_factory=list)
    prompted_by: Instruction | None = None
    children: "list[Version]" = field(default_factory=list)

    @property
    def step(self) -> str:
        return key_in_words(self.draft.key.rpartition("/")[0] or self.draft.key)


@dataclass(eq=False)
class Node:
    """A draft in its line of descent. Its other descendants are side branches."""

    version: Version
    branches: "list[Group]"
    size: int
    notable: bool


@dataclass(eq=False)
class Group:
    """Neighbouring drafts of one line, or neighbouring lines. A dull run of them is folded."""

    items: "list[Node] | list[Line]"
    folded: bool

    @property
    def size(self) -> int:
        return sum(item.size for item in self.items)


@dataclass(eq=False)
class Line:
    """Each draft comes from the one before."""

    version: Version
    """The first."""
    groups: list[Group]
    size: int
    notable: bool


def is_revoked(state: ProblemState, name: str) -> bool:
    """It may be so before any ruling says so: a confirmed flaw counts from the moment it is committed."""
    ruling = state.rulings.get(name)
    return ruling is not None and (
        ruling.step == "revocation" or (ruling.accepted and state.ledger.tainted(name))
    )


def versions(state: ProblemState) -> dict[str, Version]:
    """By hash, oldest first. A copy with a planted flaw is only a text, so it is never among them."""
    found: dict[str, Version] = {}
    last_of_lineage: dict[str, Version] = {}
    help_given = {told.name: told for told in state.instructions if told.verb.is_help}
    at_gate = {terms.sha256 for terms in state.admissions if not terms.refusal}
    for draft in (step for step in state.steps if isinstance(step, Draft)):
        lineage, _, step = draft.key.rpartition("/")
        if draft.sha256 not in found:
            broken = last_of_lineage.get(lineage) if step.removeprefix("compile").isdigit() else None
            parent = broken or found.get(draft.parent or "")
            repair = "Lean repair" if draft.in_lean else "LaTeX repair"
            relation = repair if broken else _relation(draft, lineage, parent)
            verdict, colour = _verdict(state, draft, draft.sha256 in at_gate)
            version = found[draft.sha256] = Version(len(found) + 1, draft, parent, relation, verdict, colour)
            version.prompted_by = help_given.pop(draft.key.partition("/")[0], None)
            if parent:
                parent.children.append(version)
        last_of_lineage[lineage] = found[draft.sha256]
    passed = state.accepted or state.partial
    best = None if passed else state.best_draft
    if passed:
        found[passed.sha256].tags.append("the result")
    if best and len(found) > 1:
        found[best.sha256].tags.append("best so far")
    return found


def _relation(draft: Draft, lineage: str, parent: Version | None) -> str:
    if draft.purpose is Purpose.PARTIAL:
        return "partial write-up"
    if parent is None:
        return "fresh start"
    if draft.purpose in (Purpose.EDIT, Purpose.POLISH):
        return "repair" if lineage.rpartition("/")[2].startswith("mend") else "edit"
    return "rewrite" if lineage.endswith("-rewrite") else "revision"


def _verdict(state: ProblemState, draft: Draft, at_gate: bool) -> tuple[str, str]:
    """The weightiest thing known about it, and its colour."""
    name = draft.sha256
    flaws, ruling = state.ledger.flaws_in(name), state.rulings.get(name)
    if any(flaw.kind == REJECTION for flaw in flaws):
        return "rejected by a person", "fault"
    if is_revoked(state, name):
        return "acceptance revoked", "fault"
    if ruling and ruling.accepted:
        if state.replaced:
            return "accepted for a replaced statement", "plain"
        if state.outcome_of(draft) is ProblemOutcome.CONDITIONAL:
            return "accepted on conditions", "undecided"
        return "accepted as a partial result" if ruling.partial else "accepted", "good"
    if flaws:
        return f"{plural(len(flaws), 'flaw')} confirmed", "fault"
    if ruling:
        return "sent back for repairs" if ruling.mendable else "not accepted", tone(ruling)
    if at_gate:
        return "submitted, with no decision", "live"
    if not draft.shippable:
        return "has faults of typesetting" if draft.compiles else "does not compile", "bad"
    return _reviewed(state.checks.get(name, ()), complete=draft.complete)


def _reviewed(checks: Sequence[Check], *, complete: bool) -> tuple[str, str]:
    """A review that passes is not an acceptance, so it is not green."""
    judged = [check for check in checks if check.verdict and check.role != "exposition"]
    if any(check.role == "fidelity" and not check.passed for check in judged):
        return "not confirmed to keep the mathematics", "bad"
    verdicts = [check.verdict for check in judged if check.verdict and check.role != "fidelity"]
    if not verdicts:
        return "not reviewed" if complete else "incomplete, not reviewed", "plain"
    worst = max(verdicts, key=list(Verdict).index)
    if worst is Verdict.COULD_NOT_TELL:
        return "review could not tell", "undecided"
    if not worst.passes:
        return "review found errors", "bad"
    return "passed review only" if complete else "incomplete, passed review", "plain"


def family_tree(state: ProblemState, every: Sequence[Version], most: int) -> list[Group]:
    """Of at most ``most`` drafts: the notable ones, then the newest."""
    submitted = {terms.sha256 for terms in state.admissions if not terms.refusal}
    notable = {it for it in every if it.tags or it.prompted_by or it.draft.sha256 in submitted}
    notable |= set(every[-1:])
    kept = set(sorted(every, key=lambda it: (not it.tags, it not in notable, -it.number))[:most])
    if len(kept) <= _SMALL_TREE:
        notable = kept
    sizes: dict[Version, int] = {}
    for version in reversed([it for it in every if it in kept]):
        sizes[version] = 1 + sum(sizes.get(child, 0) for child in version.children)

    def line(first: Version) -> Line:
        """It follows the largest family, so that branches nest at most log2(drafts) deep."""
        nodes, queue = [], [first]
        while queue:
            version = queue.pop()
            children = [child for child in version.children if child in kept]
            queue = sorted(children, key=lambda it: (sizes[it], it.number))[-1:]
            sides = [line(child) for child in children if child not in queue]
            matters = version in notable or any(side.notable for side in sides)
            nodes.append(Node(version, list(_grouped(sides)), 1 + sum(it.size for it in sides), matters))
        return Line(first, list(_grouped(nodes)), sizes[first], any(node.notable for node in nodes))

    return list(_grouped([line(it) for it in every if it in kept and it.parent not in kept]))


def _grouped(items: list[Node] | list[Line]) -> Iterator[Group]:
    start = 0
    for notable, run in groupby(item.notable for item in items):
        some = items[start : (start := start + len(list(run)))]
        yield Group(some, not notable and sum(item.size for item in some) > _LONGEST_RUN)
