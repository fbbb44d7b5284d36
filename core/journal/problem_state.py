"""Where a problem stands: its journal's records, folded."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from qedflow.core.chat import Outcome
from qedflow.core.config.sections import Ceilings
from qedflow.core.context.documents import ProblemContext
from qedflow.core.frozen import compact
from qedflow.core.gate.checks import Check, Ruling, Verdict
from qedflow.core.gate.findings import READING, REJECTION, Finding, Severity
from qedflow.core.gate.ledger import Adjudication, Ledger, RepairCheck
from qedflow.core.gate.outcomes import ProblemOutcome
from qedflow.core.gate.planting import Measurement
from qedflow.core.gate.terms import GateTerms
from qedflow.core.journal.database import Journal
from qedflow.core.journal.outages import Outage, together
from qedflow.core.journal.records import (
    Attempt,
    AttemptStart,
    Opening,
    Phase,
    Record,
    Status,
    StepResult,
    Stop,
)
from qedflow.core.lean.formalising import Formalising
from qedflow.core.scheduling.budget import Spend, total_spend, unreported_output
from qedflow.core.search.breaker import Breaker
from qedflow.core.search.drafts import Draft, Purpose, Written
from qedflow.core.search.notebook import Notebook
from qedflow.core.steering.instructions import Instruction, Verb
from qedflow.core.steering.questions import Question, is_worth_showing

_BEST_FIRST = list(Verdict)
_CHANGES_MERIT = (Check, Draft, Adjudication, RepairCheck, Instruction)
_UNSEEN_SECONDS = 60.0
"""A process outlives its last record, and a provider may go on after its client has gone."""


@dataclass
class ProblemState:
    seq: int = 0
    opening: Opening | None = None
    statuses: list[Status] = field(default_factory=list)
    attempts: list[Attempt] = field(default_factory=list)
    in_flight: dict[str, AttemptStart] = field(default_factory=dict)
    steps: list[StepResult] = field(default_factory=list)
    drafts: dict[str, Draft] = field(default_factory=dict)
    """By hash, in the order they were last written."""
    checks: dict[str, list[Check]] = field(default_factory=dict)
    """In brief. ``in_full`` reads their assessments back."""
    worst_verdicts: dict[str, Verdict] = field(default_factory=dict)
    rulings: dict[str, Ruling] = field(default_factory=dict)
    """The latest ruling on each hash."""
    admissions: list[GateTerms] = field(default_factory=list)
    measurements: list[Measurement] = field(default_factory=list)
    instructions: list[Instruction] = field(default_factory=list)
    guidance: list[Instruction] = field(default_factory=list)
    """The hints, rejections and answers that are in force."""
    questions: list[Question] = field(default_factory=list)
    paused: bool = False
    replaced: bool = False
    """A person has corrected the statement, so nothing in this journal answers the problem."""
    budget: Ceilings | None = None
    """The ceilings that a person has set, each in place of that in ``budget.problem``."""
    priority: int = 0
    tries_before_guidance: int = 0
    """``gate.max_tries`` counts the later ones only, so that a person's help is never in vain."""
    ledger: Ledger = field(default_factory=Ledger)
    notebook: Notebook = field(default_factory=Notebook)
    context: ProblemContext = field(default_factory=ProblemContext)
    formalising: Formalising = field(default_factory=Formalising)
    rounds: int = 0
    spend: Spend = field(default_factory=Spend)
    simulated: bool = False
    outages: dict[str, Outage] = field(default_factory=dict)
    """Each endpoint's latest."""
    served_at: dict[str, float] = field(default_factory=dict)
    """When each endpoint last began a reply that turned out whole."""
    _instructions_before_status: int = 0
    _alive_at: float = 0.0
    """The last sign of work."""
    _best_solution: Draft | None = field(default=None, compare=False)
    """Remembered until a draft or a judgement comes, since the export asks after every step."""

    def catch_up(self, journal: Journal) -> bool:
        """Fold in the rows committed since the last call, and say whether there were any."""
        rows, counted = journal.since(self.seq), len(self.attempts)
        for seq, record in rows:
            # Most rows are these, and one look at the class is far quicker than a match.
            if type(record) is Attempt:
                self._end_attempt(record)
            elif type(record) is AttemptStart:
                self.in_flight[record.key] = record
                self._alive_at = max(self._alive_at, record.at)
            else:
                self._apply(record.in_brief() if type(record) is Check else record)
            self.seq = seq
        if ended := self.attempts[counted:]:
            self.spend = total_spend([self.spend, *(attempt.charge for attempt in ended)])
        return bool(rows)

    def _end_attempt(self, attempt: Attempt) -> None:
        self.in_flight.pop(attempt.key, None)
        compact(attempt, attempt.usage, attempt.charge)
        self.attempts.append(attempt)
        self._alive_at = max(self._alive_at, attempt.at)
        self.simulated |= attempt.simulated
        if attempt.outcome is Outcome.OK:
            name, began = attempt.endpoint_name, attempt.first_token_at or attempt.started_at
            self.served_at[name] = max(began, self.served_at.get(name, began))

    def _apply(self, record: Record) -> None:
        if isinstance(record, StepResult):
            compact(record)
            self.steps.append(record)
            self._alive_at = max(self._alive_at, record.at)
        if isinstance(record, _CHANGES_MERIT):
            self._best_solution = None
        self.notebook.note(record)
        self.context.note(record)
        self.formalising.note(record)
        match record:
            case Opening():
                self.opening = record
            case Status():
                self.statuses.append(record)
                self._instructions_before_status = len(self.instructions)
                self.attempts += self.lost_if_killed()
                self.in_flight.clear()
            case Outage():
                self.outages[record.endpoint] = record
            case Draft():
                self.drafts.pop(record.sha256, None)
                self.drafts[record.sha256] = record
                self.ledger.add_draft(record)
            case Check():
                self.checks.setdefault(record.sha256, []).append(record)
                self.ledger.add_check(record)
                if record.verdict:
                    worst = self.worst_verdicts.get(record.sha256, record.verdict)
                    self.worst_verdicts[record.sha256] = max(worst, record.verdict, key=_BEST_FIRST.index)
            case Adjudication():
                self.ledger.add_adjudication(record)
            case RepairCheck():
                for result in record.results:
                    self.ledger.add_adjudication(result)
            case Instruction():
                self.instructions.append(record)
                self._follow(record)
            case Written() if record.question and is_worth_showing(record.question, self.questions):
                key = f"q{len(self.questions) + 1}"
                self.questions.append(
                    Question(key=key, text=record.question, reading=record.reading, asked_at=record.at)
                )
            case Measurement():
                self.measurements.append(record)
            case GateTerms():
                self.admissions.append(record)
            case Ruling():
                earlier = self.rulings.get(record.sha256)
                # Sending accepted bytes in again is refused, and is no reason to withdraw them.
                if earlier is None or not earlier.accepted or self.ledger.tainted(record.sha256):
                    self.rulings[record.sha256] = record
                self.admissions = [terms for terms in self.admissions if terms.key != record.voids]
            case Breaker():
                self.rounds += 1

    def _follow(self, told: Instruction) -> None:
        match told.verb:
            case Verb.REJECT:
                finding = Finding(kind=REJECTION, severity=Severity.MAJOR, message=told.text, id=told.name)
                self.ledger.add_everywhere(finding, confirmed_in=told.about)
            case Verb.ANSWER:
                self._note_answer(told)
            case Verb.PAUSE | Verb.CONTINUE:
                self.paused = told.verb is Verb.PAUSE
            case Verb.REPLACE:
                assert self.opening is not None
                self.replaced = told.statements[0].latex != self.opening.problem.latex
                if not self.replaced and not self.drafts:  # This journal is the new statement's.
                    self.guidance, self.ledger = [], Ledger()
            case Verb.SET:
                if told.budget is not None:
                    given = told.budget.model_dump(exclude_none=True)
                    self.budget = (self.budget or Ceilings()).model_copy(update=given)
                self.priority = self.priority if told.priority is None else told.priority
        if told.verb.is_help:
            self.guidance.append(told)
            self.tries_before_guidance = max((terms.number for terms in self.admissions), default=0)

    def _note_answer(self, told: Instruction) -> None:
        """A proof under another reading must not stand. A second answer to a question replaces the first."""
        message = f"The problem's author says this about its meaning: {told.text}"
        for index, question in enumerate(self.questions):
            if question.key == told.about:
                self.questions[index] = question.model_copy(update={"answer": told.text})
                message = f"The problem's author was asked: {question.text} The answer: {told.text}"
                for earlier in [it for it in self.guidance if it.about == told.about]:
                    self.guidance.remove(earlier)
                    self.ledger.retract(earlier.name)
        self.ledger.add_everywhere(
            Finding(kind=READING, severity=Severity.MAJOR, message=message, id=told.name)
        )

    @property
    def in_lean(self) -> bool:
        return self.opening is not None and self.opening.problem.in_lean

    @property
    def human_input(self) -> bool:
        return any(instruction.verb.is_help for instruction in self.instructions)

    @property
    def held(self) -> bool:
        """No call may start."""
        return self.paused or self.replaced

    @property
    def asked_to_formalise(self) -> bool:
        """The accepted proof, and that is not finished."""
        accepted = self.accepted if self.formalising.requests else None
        return accepted is not None and accepted.sha256 in self.formalising.requests

    @property
    def reopened(self) -> bool:
        """It has stopped, and an instruction has given it work again."""
        stop = self.status.stop if self.status else None
        if stop is None or self.held:
            return False
        if self.accepted is not None:
            return self.asked_to_formalise and any(
                told.verb in (Verb.FORMALISE, Verb.CONTINUE, Verb.SET)
                for told in self.instructions[self._instructions_before_status :]
            )
        return stop is Stop.PAUSED or any(
            told.verb.is_help
            or (told.budget is not None and stop is Stop.BUDGET)
            or (told.ends_at is not None and stop in (Stop.DEADLINE, Stop.SHARE))
            for told in self.instructions[self._instructions_before_status :]
        )

    def lost_if_killed(self) -> list[Attempt]:
        """The attempts in flight, as a kill leaves them. When the resume comes makes no difference."""
        return [
            Attempt(
                **start.model_dump(exclude={"max_tokens", "prompt", "rate"}),
                started_at=start.at,
                outcome=Outcome.LOST,
                detail="the process ended before the reply did",
                charge=start.rate.charge(self._lost_output(start)),
            )
            for start in self.in_flight.values()
        ]

    def _lost_output(self, start: AttemptStart) -> int:
        """A lone call leaves no sign of life, so it is taken to be at least halfway through a usual reply."""
        usual = [
            attempt.usage.output_tokens or 0
            for attempt in self.attempts
            if (attempt.outcome, attempt.role, attempt.model) == (Outcome.OK, start.role, start.model)
        ]
        halfway = min(sum(usual) // (2 * len(usual)), start.max_tokens) if usual else 0
        seconds = self._alive_at - start.at + _UNSEEN_SECONDS
        return max(halfway, unreported_output(0, seconds, start.max_tokens))

    @property
    def status(self) -> Status | None:
        return self.statuses[-1] if self.statuses else None

    @property
    def phase(self) -> Phase:
        return self.status.phase if self.status and not self.reopened else Phase.PENDING

    @property
    def accepted(self) -> Draft | None:
        return self._passed(partial=False)

    @property
    def partial(self) -> Draft | None:
        """The latest conditional result that passed the gate, or else the latest partial one."""
        return self._passed(partial=True)

    @property
    def conditional(self) -> Draft | None:
        partial = self.partial
        return partial if partial and self.outcome_of(partial) is ProblemOutcome.CONDITIONAL else None

    def _passed(self, *, partial: bool) -> Draft | None:
        """A flaw confirmed after the ruling revokes it, from the moment that it is committed."""
        if self.replaced:
            return None
        standing = (
            ruling
            for name, ruling in reversed(self.rulings.items())
            if ruling.accepted and ruling.partial == partial and not self.ledger.tainted(name)
        )
        best = max(
            standing,
            key=lambda it: (it.outcome is ProblemOutcome.CONDITIONAL, it.sources_exist),
            default=None,
        )
        return self.drafts[best.sha256] if best else None

    def outcome_of(self, passed: Draft) -> ProblemOutcome:
        """The first release stored none, and noted a refutation only if the problem said "prove"."""
        ruling = self.rulings[passed.sha256]
        refutes = any(check.refutes for check in self.checks.get(passed.sha256, ()))
        whole = ProblemOutcome.REFUTED if refutes else ProblemOutcome.PROVED
        return ruling.outcome or (ProblemOutcome.PARTIAL if ruling.partial else whole)

    @property
    def solutions(self) -> list[Draft]:
        """The attempts at the whole problem, oldest first."""
        return [draft for draft in self.drafts.values() if draft.purpose is Purpose.SOLUTION]

    @property
    def best_draft(self) -> Draft | None:
        """The accepted draft; else the one of most ``merit``, and of those the latest."""
        if self._best_solution is None:
            self._best_solution = max(reversed(self.solutions), key=self.merit, default=None)
        return self.accepted or self.conditional or self._best_solution

    def merit(self, draft: Draft) -> tuple[bool, bool, bool, bool, int]:
        """In order: not rejected by a person, no confirmed flaw, reviewed, fit to ship, its verdict."""
        flaws, verdict = self.ledger.flaws_in(draft.sha256), self.worst_verdicts.get(draft.sha256)
        rejected = any(flaw.kind == REJECTION for flaw in flaws)
        return not rejected, not flaws, verdict is not None, draft.shippable, verdict.score if verdict else 0

    def open_findings(self, draft: Draft) -> list[Finding]:
        return [*draft.findings, *self.ledger.to_repair(draft.sha256)]


class EndpointHistory(Protocol):
    @property
    def outages(self) -> Mapping[str, Outage]: ...
    @property
    def served_at(self) -> Mapping[str, float]: ...


def latest_outages(states: Sequence[EndpointHistory]) -> list[Outage]:
    """Each endpoint's, over or not."""
    outages = [outage for state in states for outage in state.outages.values()]
    names = {outage.endpoint for outage in outages}
    return together(outages, {name: max(it.served_at.get(name, 0.0) for it in states) for name in names})


def in_full(journal: Journal, checks: Iterable[Check]) -> list[Check]:
    return [journal.find(Check, check.key) or check for check in checks]
