"""The findings ledger: what has been said against each manuscript, and what became of it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from qedflow.core.frozen import Frozen, sha256
from qedflow.core.gate.checks import Check
from qedflow.core.gate.findings import Finding, Severity
from qedflow.core.gate.scripts import FAILED_SCRIPT
from qedflow.core.journal.records import StepResult
from qedflow.core.search.drafts import Draft, Purpose
from qedflow.core.wording import listed, plural

SELF_CONFIRMING = "citation"
"""The kind of objection that needs no adjudicator. One that had not read the source could only guess."""


class Disposition(StrEnum):
    """From the gravest to the mildest."""

    CONFIRMED = "confirmed"
    CARRIED = "carried"
    """Confirmed or repaired in another version, and not yet adjudicated in this one."""
    OPEN = "open"
    """Raised against these bytes, and not decided."""
    REPAIR_OFFERED = "repair_offered"
    REPAIR_CHECKED = "repair_checked"
    MINOR = "minor"
    RESOLVED = "resolved"
    MISTAKEN = "mistaken"

    @property
    def stands(self) -> bool:
        return self in (Disposition.CONFIRMED, Disposition.CARRIED, Disposition.OPEN)

    @property
    def in_words(self) -> str:
        return _DISPOSITIONS[self]


_DISPOSITIONS = {
    Disposition.OPEN: "not decided, so it stands",
    Disposition.CARRIED: "confirmed in an earlier version, and not yet cleared",
    Disposition.CONFIRMED: "confirmed as a flaw",
    Disposition.REPAIR_OFFERED: "a gap, with a repair that nobody has checked",
    Disposition.REPAIR_CHECKED: "a gap, with a repair that was checked and belongs in the text",
    Disposition.MINOR: "minor, and no bar to acceptance",
    Disposition.MISTAKEN: "dismissed as mistaken",
    Disposition.RESOLVED: "resolved in this version",
}


_CLOSED = (Disposition.RESOLVED, Disposition.MISTAKEN)
_UNDECIDED = (Disposition.OPEN, Disposition.REPAIR_OFFERED)


class Vote(Frozen):
    disposition: Disposition | None
    """None when the adjudicator gave no usable reply."""
    reason: str = ""
    repair: str = ""


class Adjudication(StepResult):
    """What fresh contexts made of one finding, in one manuscript."""

    row_kind = "step:adjudication"

    sha256: str
    finding: Finding
    votes: tuple[Vote, ...] = ()
    disposition: Disposition | None
    """None if the votes gave no majority, which leaves the finding standing."""

    @property
    def dismissed(self) -> bool:
        return self.disposition is not None and not self.disposition.stands

    def headline(self) -> str:
        if self.finding.admitted and not self.votes:
            return "the author admits the gap"
        return (self.disposition or Disposition.OPEN).in_words


class RepairCheck(StepResult):
    """What fresh contexts made of the repairs that readers offered."""

    row_kind = "step:repair-check"

    results: tuple[Adjudication, ...]

    def headline(self) -> str:
        counts = Counter(result.disposition for result in self.results)
        return listed(
            f"{plural(counts[kind], 'repair')} {words}" for kind, words in _REPAIRS.items() if counts[kind]
        )


_REPAIRS = {
    Disposition.CONFIRMED: "failed",
    Disposition.OPEN: "could not be checked",
    Disposition.REPAIR_CHECKED: "held",
    Disposition.MINOR: "turned out not to be needed",
}


def majority(votes: Sequence[Vote], voters: int) -> Disposition | None:
    """The middle one of ``voters`` opinions, or the graver of two. None while the rest could move it."""
    cast = [vote.disposition for vote in votes if vote.disposition is not None]
    cast.sort(key=list(Disposition).index)
    middle, to_come = (voters - 1) // 2, max(0, voters - len(cast))
    gravest = [Disposition.CONFIRMED] * to_come + cast
    return cast[middle] if middle < len(cast) and cast[middle] is gravest[middle] else None


def identified(
    findings: Sequence[Finding], key: str, family: str, known: Sequence[Finding] = ()
) -> tuple[Finding, ...]:
    """Give each finding an id. One that names a finding in ``known`` keeps that id."""
    free = {finding.id for finding in known} - {""}
    named = []
    for index, finding in enumerate(findings):
        name = finding.id if finding.id in free else "F" + sha256(f"{key}/{index}")[:8]
        free.discard(name)
        named.append(finding.model_copy(update={"id": name, "family": family}))
    return tuple(named)


@dataclass
class Ledger:
    """A finding's state belongs to bytes: repaired in one version, it may stand in another."""

    _entries: dict[str, dict[str, tuple[Finding, Disposition]]] = field(default_factory=dict)
    _parents: dict[str, str | None] = field(default_factory=dict)
    _edits: dict[str, list[Draft]] = field(default_factory=dict)
    _originals: dict[str, str] = field(default_factory=dict)
    _everywhere: dict[str, tuple[Finding, Disposition]] = field(default_factory=dict)
    _retracted: dict[str, tuple[Finding, Disposition]] = field(default_factory=dict)

    def add_everywhere(self, finding: Finding, confirmed_in: str | None = None) -> None:
        """A person's finding is carried to every draft, old or new, until adjudicators clear it there."""
        self._everywhere[finding.id] = finding, Disposition.CARRIED
        if confirmed_in is not None:
            self._entries.setdefault(confirmed_in, {})[finding.id] = finding, Disposition.CONFIRMED

    def retract(self, finding_id: str) -> None:
        """The person who raised it has taken it back."""
        self._retracted[finding_id] = self._everywhere[finding_id][0], Disposition.RESOLVED

    def add_draft(self, draft: Draft) -> None:
        if draft.sha256 not in self._parents:  # Bytes that come back keep their first parent, so no loops.
            parent = self._parents[draft.sha256] = draft.parent if draft.parent in self._parents else None
            if draft.purpose in (Purpose.EDIT, Purpose.POLISH) and parent is not None:
                self._edits.setdefault(parent, []).append(draft)
                if draft.purpose is Purpose.EDIT:
                    self._originals[draft.sha256] = parent

    def add_check(self, check: Check) -> None:
        before = self.dispositions(check.sha256)
        own = self._entries.setdefault(check.sha256, {})
        for finding in check.findings:
            earlier = before.get(finding.id, (finding, None))[1]
            if earlier in (Disposition.CONFIRMED, Disposition.CARRIED):
                continue  # Only adjudicators change these, however mildly a reviewer words them.
            if finding.blocking:
                confirmed = check.role == "citations" and finding.kind == SELF_CONFIRMING
                confirmed |= check.role == "computation" and finding.kind == FAILED_SCRIPT
                own[finding.id] = finding, Disposition.CONFIRMED if confirmed else Disposition.OPEN
            else:
                mild = Disposition.REPAIR_OFFERED if finding.repair else Disposition.MINOR
                own.setdefault(finding.id, (finding, mild))
        for name in check.resolves:
            if name not in before and (inherited := self._nearest(check.sha256).get(name)):
                own[name] = inherited[0], Disposition.RESOLVED

    def add_adjudication(self, result: Adjudication) -> None:
        own, finding = self._entries.setdefault(result.sha256, {}), result.finding
        if result.disposition is None or own.get(finding.id, (None, None))[1] is Disposition.CONFIRMED:
            return
        if result.disposition is Disposition.OPEN and finding in self.having(
            result.sha256, Disposition.CARRIED
        ):
            return  # It stays carried, and so keeps an earlier acceptance withheld.
        if result.disposition in (Disposition.MINOR, Disposition.REPAIR_OFFERED):
            finding = finding.model_copy(update={"severity": Severity.MINOR})
        elif result.disposition.stands and not finding.blocking:  # Its repair failed.
            finding = finding.model_copy(update={"severity": Severity.MAJOR})
        own[finding.id] = finding, result.disposition

    def dispositions(self, name: str) -> dict[str, tuple[Finding, Disposition]]:
        """Every finding that concerns these bytes, by id."""
        carried = {
            key: (finding, Disposition.CARRIED)
            for key, (finding, disposition) in self._nearest(name).items()
            if disposition in (Disposition.CONFIRMED, Disposition.REPAIR_CHECKED)
        }
        # Editing a text settles nothing that was still to be decided about it.
        original = self.dispositions(self._originals[name]) if name in self._originals else {}
        undecided = {key: entry for key, entry in original.items() if entry[1] in _UNDECIDED}
        return undecided | self._everywhere | carried | self._entries.get(name, {}) | self._retracted

    def having(self, name: str, *dispositions: Disposition) -> list[Finding]:
        state = self.dispositions(name).values()
        return [finding for wanted in dispositions for finding, found in state if found is wanted]

    def to_repair(self, name: str) -> list[Finding]:
        """What a worker should still repair, gravest first."""
        return self.having(name, *(it for it in Disposition if it not in _CLOSED))

    def tainted(self, name: str) -> bool:
        """A flaw is confirmed in these bytes, or in another version and not yet cleared here."""
        return bool(self.having(name, Disposition.CONFIRMED, Disposition.CARRIED))

    def with_edits(self, name: str) -> list[str]:
        """These bytes, and the other wordings of the same proof."""
        return [name, *self._edits_of(name, Purpose.EDIT, Purpose.POLISH)]

    def flaws_in(self, name: str) -> list[Finding]:
        """Confirmed in these bytes, or in an edit of them and not cleared here. Not an ancestor's."""
        own = self._entries.get(name, {})
        return [
            finding
            for version in self.with_edits(name)
            for key, (finding, found) in self._entries.get(version, {}).items()
            if found is Disposition.CONFIRMED
            and key not in self._retracted
            and own.get(key, (None, found))[1].stands
        ]

    def _nearest(self, name: str) -> dict[str, tuple[Finding, Disposition]]:
        """Each finding as the closest other version left it."""
        nearest: dict[str, tuple[Finding, Disposition]] = {}
        for version in self._other_versions(name):
            for key, entry in self._entries.get(version, {}).items():
                if key not in nearest or (version in self._originals and nearest[key][1] in _UNDECIDED):
                    nearest[key] = entry
        return nearest

    def _other_versions(self, name: str) -> list[str]:
        """Its ancestors, then the edits of it and of them, since an edit has its original's flaws."""
        ancestors = list(self._ancestors(name))
        edits = [*self._edits_of(name, Purpose.EDIT, Purpose.POLISH)]
        edits += [edit for ancestor in ancestors for edit in self._edits_of(ancestor, Purpose.EDIT)]
        return [version for version in dict.fromkeys((*ancestors, *edits)) if version != name]

    def _edits_of(self, name: str, *purposes: Purpose) -> Iterator[str]:
        for edit in self._edits.get(name, ()):
            if edit.purpose in purposes:
                yield edit.sha256
                yield from self._edits_of(edit.sha256, *purposes)

    def _ancestors(self, name: str) -> Iterator[str]:
        while (parent := self._parents.get(name)) is not None:
            yield (name := parent)
