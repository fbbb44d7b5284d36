"""Each try at the gate: what was checked, objected to, repaired and left unchecked."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from qedflow.core.gate.checks import LEAN_CHECK, Check, Ruling
from qedflow.core.gate.citations import CitationStatus
from qedflow.core.gate.findings import Finding
from qedflow.core.gate.ledger import Adjudication, Disposition, RepairCheck
from qedflow.core.gate.planting import Measurement, Planting
from qedflow.core.gate.terms import GateTerms
from qedflow.core.journal.database import Journal
from qedflow.core.journal.records import StepResult
from qedflow.reports.data.referee import LedgerEntry, ledger_entries, left_unchecked
from qedflow.reports.data.view import ProblemView
from qedflow.reports.page.family import is_revoked

_TAKEN_ON_TRUST = (CitationStatus.RECALLED, CitationStatus.TEXTBOOK)


class PlantedCopy(NamedTuple):
    original: str
    replacement: str
    readings: list[Check]


@dataclass
class Submission:
    problem: ProblemView
    terms: GateTerms
    hearings: list[Adjudication | RepairCheck]
    """On its text, in this try or later."""
    steps: list[StepResult] = field(default_factory=list)

    @cached_property
    def ruling(self) -> Ruling | None:
        key = f"{self.terms.lineage}ruling"
        return next((it for it in self.steps if isinstance(it, Ruling) and it.key == key), None)

    @cached_property
    def revoked(self) -> bool:
        accepted = self.ruling is not None and self.ruling.accepted
        return accepted and is_revoked(self.problem.state, self.terms.sha256)

    @property
    def under_way(self) -> bool:
        return self.ruling is None and self.problem.live

    @cached_property
    def checks(self) -> list[Check]:
        """Of the manuscript itself. With no panel, a review from before the try stands for one."""
        borrowed = {"review", LEAN_CHECK}.intersection(self.terms.checks)
        return [
            check
            for check in self.problem.state.checks.get(self.terms.sha256, ())
            if check.key.startswith(self.terms.lineage) or check.role in borrowed
        ]

    @cached_property
    def objections(self) -> list[LedgerEntry]:
        """Without those that an ordinary review had closed beforehand."""
        entries = ledger_entries(self.problem.state, self.terms.sha256, self.hearings)
        return [it for it in entries if it.disposition is not Disposition.RESOLVED or it.votes]

    @property
    def other_reasons(self) -> list[Finding]:
        """What the decision asks for beyond the objections."""
        known = {entry.id for entry in self.objections}
        return [it for it in (self.ruling.findings if self.ruling else ()) if it.id not in known]

    @property
    def measurements(self) -> list[Measurement]:
        return [step for step in self.steps if isinstance(step, Measurement)]

    @property
    def unchecked(self) -> list[str]:
        if LEAN_CHECK in self.terms.checks:  # The judge leaves nothing to the other checks.
            return []
        said = [*left_unchecked(self.terms, self.checks, self.objections)]
        cited = [it for check in self.checks for it in check.citations if it.status in _TAKEN_ON_TRUST]
        if labels := dict.fromkeys(it.label for it in cited):
            said.append(f"Cited results that nobody read in their source: {'; '.join(labels)}.")
        if not self.measurements:
            why = "in this submission" if self.terms.plants_flaws else "(switched off)"
            said.append(f"The referees were not measured on planted flaws {why}.")
        return list(dict.fromkeys([*said, *(self.ruling.unchecked if self.ruling else ())]))

    def planted_copies(self) -> list[PlantedCopy]:
        """Reads the journal."""
        flaws = [flaw for step in self.steps if isinstance(step, Planting) for flaw in step.flaws]
        if not flaws:
            return []
        readings = [step for step in self.steps if isinstance(step, Check) and step.role == "planted"]
        copies = []
        with closing(Journal.open(self.problem.journal)) as journal:
            text = journal.text(self.terms.sha256)
            for flaw in flaws:
                length = len(text) - len(journal.text(flaw.copy_sha256)) + len(flaw.replacement)
                own = [check for check in readings if check.sha256 == flaw.copy_sha256]
                copies.append(PlantedCopy(text[flaw.start : flaw.start + length], flaw.replacement, own))
        return copies


def submissions(problem: ProblemView) -> list[Submission]:
    """Oldest first, with those that were refused a reading."""
    hearings: dict[str, list[Adjudication | RepairCheck]] = {}
    by_lineage: dict[str, Submission] = {}
    for step in problem.state.steps:
        if isinstance(step, GateTerms):
            by_lineage[step.lineage] = Submission(problem, step, hearings.setdefault(step.sha256, []))
        elif isinstance(step, Adjudication):
            hearings.setdefault(step.sha256, []).append(step)
        elif isinstance(step, RepairCheck) and step.results:
            hearings.setdefault(step.results[0].sha256, []).append(step)
        if owner := next((by_lineage[it] for it in _prefixes(step.key) if it in by_lineage), None):
            owner.steps.append(step)
    return list(by_lineage.values())


def _prefixes(key: str) -> Iterator[str]:
    while key := key.rpartition("/")[0]:
        yield f"{key}/"
