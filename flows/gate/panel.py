"""The referees of one try: asking them until they have given their passes, and measuring them."""

from collections import Counter
from collections.abc import Awaitable, Coroutine
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from qedflow.core.gate.acceptance import PassKind, passes_needed, repeated_objection
from qedflow.core.gate.checks import Check, Lens
from qedflow.core.gate.planting import PlantedFlaw, Planting
from qedflow.core.gate.quotations import located
from qedflow.core.gate.terms import PanelQuota
from qedflow.flows.branches import Branches
from qedflow.flows.gate.attempt import GateAttempt
from qedflow.tasks.check.planting import measurement, other_objections, plant, read_copy, tally
from qedflow.tasks.check.reading import replacement, replacing_void, without_fault
from qedflow.tasks.check.review import RefereeBrief, referee
from qedflow.tasks.desk import all_of

_LEMMA_BY_LEMMA_EVERY = 3
_READINGS_OF_A_FLAWED_PAPER = 3
"""For a report, which wants more flaws than the first, but gains nothing from passes."""


def lens_for(number: int) -> Lens:
    return Lens.LEMMAS if number % _LEMMA_BY_LEMMA_EVERY == 2 else Lens.WHOLE


@dataclass
class Panel:
    attempt: GateAttempt
    _asked: Counter[PassKind] = field(default_factory=Counter)
    _rounds: int = 0
    _flaws: list[tuple[PlantedFlaw, Planting]] = field(default_factory=list)

    async def first_reading(self) -> bool:
        """One referee goes first, alone, since most flawed proofs fall to it."""
        if not self.attempt.terms.seats:
            return True
        _, reading = self._ask(PassKind(self.attempt.terms.seats[0]))
        self.attempt.note(check := await reading)
        return await self.attempt.dismisses(check.findings, check)

    async def read(self) -> bool:
        """Ask referees until every kind of pass is given or a flaw is confirmed. Those in flight finish."""
        attempt, terms = self.attempt, self.attempt.terms
        needed, reading = passes_needed(terms, attempt.checks, attempt.measurements), dict[str, PassKind]()
        self._rounds += 1
        key = f"{terms.lineage}panel{self._rounds if self._rounds > 1 else ''}"
        async with Branches[Check](attempt.desk.recorder, key) as branches:

            def ask_more() -> None:
                for kind, passes in needed.items():
                    for _ in range(self._wanted(kind, passes) - list(reading.values()).count(kind)):
                        name, work = self._ask(kind)
                        reading[name] = kind
                        branches.start(name, work)

            ask_more()
            async for name, check in branches:
                del reading[name]
                attempt.note(check)
                if attempt.wants_every_flaw or not attempt.standing:
                    await attempt.dismisses(check.findings, check)
                ask_more()
        filled = all(self._passes(kind) >= passes for kind, passes in needed.items())
        return filled and not attempt.standing and repeated_objection(attempt.checks) is None

    def _passes(self, kind: PassKind) -> int:
        return sum(check.passed and kind.filled_by(check) for check in self.attempt.checks)

    def _wanted(self, kind: PassKind, passes: int) -> int:
        """How many referees should be reading for this kind of pass now."""
        attempt = self.attempt
        finished = sum(map(kind.filled_by, attempt.checks))
        if attempt.standing or repeated_objection(attempt.checks):
            more = attempt.wants_every_flaw and kind.lens is None
            return more * (min(passes, _READINGS_OF_A_FLAWED_PAPER) - finished)
        so_far = sum(check.passed and check.role == "referee" for check in attempt.checks)
        width = passes if attempt.terms.hurried or (kind.quota.wide and so_far) else 1 + so_far
        allowed = 2 * passes + 2 - finished  # Dismissed objections are made up for.
        return min(width, passes - self._passes(kind), allowed)

    def _ask(self, kind: PassKind) -> tuple[str, Coroutine[Any, Any, Check]]:
        attempt, after = self.attempt, self.attempt.last
        self._asked[kind] += 1
        name, number = f"referee{self._asked.total()}", self._asked[kind]
        brief = self._brief(kind.quota, number, kind.lens or lens_for(number))

        def ask(key: str, replaced: int) -> Awaitable[Check]:
            standing_in = brief._replace(number=number + replaced)
            return referee(attempt.desk, key, attempt.draft, attempt.terms, standing_in, after)

        return name, attempt.verdict_from(name, ask)

    def _brief(self, quota: PanelQuota, number: int, lens: Lens) -> RefereeBrief:
        checks = self.attempt.checks
        unread = [citation for check in checks for citation in check.citations if citation.unread]
        stuck = (check for check in checks if check.left_unproved)
        hardest = "".join(f"{check.subject}\n\n{check.assessment}" for check in stuck)
        return RefereeBrief(quota, number, lens, unread, hardest)

    async def measure(self) -> bool:
        """Show each family copies with planted flaws, until it is trusted or disqualified."""
        attempt, terms = self.attempt, self.attempt.terms
        if not terms.plants_flaws or attempt.standing:
            return True
        for place, quota in enumerate(terms.seats, 1):
            readings: list[Check] = []
            while wanted := tally(quota.family, readings).wanted:
                numbers = range(len(readings) + 1, len(readings) + wanted + 1)
                await self._plant(numbers[-1])
                readings += (new := await all_of(map(partial(self._read_copy, quota, place), numbers)))
                if not await self._dismisses_strays(numbers, new):
                    return False
            key = f"{terms.lineage}measurement{place}"
            attempt.results.append(await measurement(attempt.desk, key, quota.family, readings))
        return any(measured.trusted for measured in attempt.measurements)

    async def _plant(self, count: int) -> None:
        desk, draft = self.attempt.desk, self.attempt.draft
        while len(self._flaws) < count:
            key, earlier = (
                f"{self.attempt.terms.lineage}plant{len(self._flaws) + 1}",
                [it for it, _ in self._flaws],
            )
            ask = partial(plant, desk, draft=draft, earlier=earlier, after=self.attempt.last)
            planting = await without_fault(desk, key, "plant", Planting, ask)
            self._flaws += [(flaw, planting) for flaw in planting.flaws]

    async def _read_copy(self, quota: PanelQuota, place: int, number: int) -> Check:
        attempt, (flaw, planting) = self.attempt, self._flaws[number - 1]
        key = f"{attempt.terms.lineage}planted{place}-{number}"

        def ask(replaced: int) -> Awaitable[Check]:
            brief = self._brief(quota, number + replaced, lens_for(number))
            return read_copy(
                attempt.desk, replacement(key, replaced), attempt.draft, flaw, attempt.terms, brief, planting
            )

        async def answered(check: Check) -> bool:
            return not check.fault or not check.endpoint

        return await replacing_void(attempt.desk, key, ask, answered)

    async def _dismisses_strays(self, numbers: range, readings: list[Check]) -> bool:
        """An objection to another passage of a copy may be true of the proof itself."""
        attempt, text_of = self.attempt, self.attempt.desk.journal.text
        text = text_of(attempt.draft.sha256)
        strays = [located(finding, text) for it in readings if it.caught is None for finding in it.findings]
        flaws = (self._flaws[number - 1][0] for number in numbers)
        beside = [
            located(finding, text)
            for reading, flaw in zip(readings, flaws, strict=True)
            if reading.caught
            for finding in other_objections(reading, flaw, text_of(flaw.copy_sha256))
        ]
        return await attempt.dismisses(strays, readings[-1]) and await attempt.dismisses(
            (finding for finding in beside if finding.quote), readings[-1], beside_planted=True
        )
