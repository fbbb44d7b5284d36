"""One try at the gate, so far: its results, and the hearing of objections and repairs."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field

from qedflow.core.frozen import sha256
from qedflow.core.gate.checks import Check
from qedflow.core.gate.findings import Finding, Severity
from qedflow.core.gate.ledger import SELF_CONFIRMING, Disposition
from qedflow.core.gate.planting import Measurement
from qedflow.core.gate.quotations import same_passage
from qedflow.core.gate.scripts import FAILED_SCRIPT
from qedflow.core.gate.terms import GateTerms, Occasion
from qedflow.core.journal.records import StepResult
from qedflow.core.search.drafts import Draft
from qedflow.tasks.check.adjudicate import adjudicate, check_repairs
from qedflow.tasks.check.reading import replacement, replacing_void
from qedflow.tasks.desk import Desk

_NO_HEARING = (SELF_CONFIRMING, FAILED_SCRIPT)
Ask = Callable[[str, int], Awaitable[Check]]
"""Gets a check's key, and how many checks it replaces."""


@dataclass
class GateAttempt:
    desk: Desk
    draft: Draft
    terms: GateTerms
    results: list[StepResult] = field(default_factory=list)
    standing: list[Finding] = field(default_factory=list)
    """The objections that were heard in this try, and not dismissed."""
    _looks_for_repairs: int = 0

    @property
    def last(self) -> StepResult:
        return self.results[-1] if self.results else self.terms

    @property
    def checks(self) -> list[Check]:
        return [result for result in self.results if isinstance(result, Check)]

    @property
    def measurements(self) -> list[Measurement]:
        return [result for result in self.results if isinstance(result, Measurement)]

    @property
    def wants_every_flaw(self) -> bool:
        return self.terms.occasion is Occasion.REPORT

    def note(self, check: Check) -> bool:
        """Add a check, and say whether it passed."""
        self.results.append(check)
        return check.passed

    def having(self, *dispositions: Disposition) -> list[Finding]:
        return self.desk.recorder.state.ledger.having(self.draft.sha256, *dispositions)

    async def verdict_from(self, name: str, ask: Ask) -> Check:
        """A check with a verdict, or with an objection that stands."""
        key = self.terms.lineage + name

        async def is_usable(check: Check) -> bool:
            if check.verdict or not (check.endpoint or check.objects):  # No endpoint could be asked.
                return True
            if dismissed := await self.dismisses(check.findings, check):
                self.note(check)  # It may still have seen that the manuscript is a refutation.
            return not dismissed

        return await replacing_void(self.desk, key, lambda n: ask(replacement(key, n), n), is_usable)

    async def clears(self, name: str, ask: Ask) -> bool:
        """The usual stage: the check has no objection, or adjudicators dismiss all that it has."""
        return await self.clears_all([await self.verdict_from(name, ask)])

    async def clears_all(self, checks: Iterable[Check]) -> bool:
        self.results += (checks := list(checks))
        objections = [finding for check in checks for finding in check.findings]
        return await self.dismisses(objections, checks[-1]) and all(check.verdict for check in checks)

    async def dismisses(
        self,
        findings: Iterable[Finding],
        after: StepResult,
        *,
        mild_too: bool = False,
        beside_planted: bool = False,
    ) -> bool:
        """Adjudicate the objections, gravest first, up to the first that stands."""
        objections = [finding for finding in findings if finding.blocking or mild_too]
        objections.sort(key=lambda it: (not self._needs_no_hearing(it), it.severity is not Severity.FATAL))
        cleared = True
        for finding in objections:
            if (cleared or self.wants_every_flaw) and not await self._dismisses(
                finding, after, beside_planted
            ):
                self.standing.append(finding)
                cleared = False
        return cleared

    def _needs_no_hearing(self, finding: Finding) -> bool:
        confirmed = (other.id for other in self.having(Disposition.CONFIRMED))
        return finding.admitted or (finding.kind in _NO_HEARING and finding.id in confirmed)

    async def _dismisses(self, finding: Finding, after: StepResult, beside_planted: bool) -> bool:
        if finding.kind in _NO_HEARING and self._needs_no_hearing(finding):
            return False
        if finding.quote and any(other.quote and same_passage(finding, other) for other in self.standing):
            return False  # That passage has a flaw already, so a hearing would decide nothing.
        key = f"{self.terms.lineage}adjudicate-{finding.id}"
        judged = await adjudicate(self.desk, key, self.draft, finding, after, beside_planted=beside_planted)
        self.results.append(judged)
        return judged.dismissed

    async def repairs_hold(self) -> bool:
        """Have every repair checked that was offered so far. In a run, one that is needed ends the try."""
        while self.terms.checks_repairs and (offered := await self._offered()):
            key = f"{self.terms.lineage}repairs-{sha256(' '.join(it.id for it in offered))[:6]}"
            self.results.append(
                checked := await check_repairs(self.desk, key, self.draft, offered, self.last)
            )
            if failed := [result.finding for result in checked.results if not result.dismissed]:
                self.standing += failed
                return False
        unwritten = self.terms.occasion is Occasion.RUN and self.having(Disposition.REPAIR_CHECKED)
        return not unwritten and not self.having(Disposition.CONFIRMED)

    async def _offered(self) -> list[Finding]:
        self._looks_for_repairs += 1
        name = f"offered{self._looks_for_repairs}"
        return await self.as_first_seen(name, self.having(Disposition.REPAIR_OFFERED))

    async def as_first_seen(self, name: str, findings: Iterable[Finding]) -> list[Finding]:
        """Journaled, since on a resume the ledger already holds what came later in the try."""
        recorder = self.desk.recorder
        ids = await recorder.decide(self.terms.lineage + name, " ".join(finding.id for finding in findings))
        known = recorder.state.ledger.dispositions(self.draft.sha256)
        return [known[key][0] for key in ids.split() if key in known]
