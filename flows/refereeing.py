"""The gate, on manuscripts from elsewhere. One ``Office`` referees any number of them at once."""

import asyncio
import itertools
import json
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager, suppress
from dataclasses import dataclass, replace

from pydantic import TypeAdapter

from qedflow.core.broker import SharedBroker
from qedflow.core.checks import Ruling
from qedflow.core.clock import SystemClock
from qedflow.core.drafts import Draft, Purpose
from qedflow.core.durations import format_duration
from qedflow.core.errors import BudgetSpentError, CallFailedError, ConfigError, DiskFullError, InputError
from qedflow.core.files import write_atomically
from qedflow.core.findings import Typeset
from qedflow.core.folder import OutputFolder
from qedflow.core.frozen import sha256
from qedflow.core.journal import Journal
from qedflow.core.ledger import Adjudication
from qedflow.core.ports import Executor
from qedflow.core.problem import Problem
from qedflow.core.recorder import Recorder
from qedflow.core.records import Attempt, Decision, Opening, Status
from qedflow.core.screening import SCREENING, Screening
from qedflow.core.settings import Settings
from qedflow.core.store import FolderStore, owning
from qedflow.flows.notices import gate_notices
from qedflow.flows.screening import OPENING
from qedflow.flows.trial import try_gate
from qedflow.flows.wiring import real_world
from qedflow.flows.work import World, set_up_desk
from qedflow.prompts.library import Prompts
from qedflow.reports.referee import RefereeReport, bars_acceptance, by_status, ledger_entries, left_unchecked
from qedflow.reports.tokens import Totals, token_row
from qedflow.reports.view import ProblemView
from qedflow.serving.preflight import Probe, fatal_fault, probe_replicas
from qedflow.tasks.desk import Desk
from qedflow.tasks.export import Exporter
from qedflow.tasks.typeset import PARTIAL
from qedflow.tools.latex.notice import with_notice
from qedflow.tools.latex.source import body_start

_UNREADABLE = ("no_text", "too_large", "too_deep", "encoding")
_SCREENINGS = TypeAdapter(tuple[Screening, ...])


@dataclass(frozen=True)
class Submission:
    problem: Problem
    """Its stem names the journal, and its id the budget. Unrelated manuscripts need their own of each."""
    text: str
    partial: bool = False


class _NoExport(Exporter):
    async def publish_if_possible(self) -> None:
        """Someone else's manuscript is no answer of ours to ship."""


class Office:
    """Its manuscripts share the transport, broker, literature and screening."""

    def __init__(self, folder: OutputFolder, settings: Settings, world: World, broker: SharedBroker) -> None:
        self._folder = folder
        self._settings = settings
        self._world = world
        self._broker = broker
        self._positions = itertools.count()
        self._probing: asyncio.Task[list[Probe]] | None = None

    async def referee(self, submission: Submission) -> tuple[RefereeReport, str]:
        """The report and the checked text. Bad input raises; a failed call gives an unfinished report."""
        typeset = await self._typeset(submission)
        with self.desk_for(submission.problem) as desk:
            purpose = Purpose.PARTIAL if submission.partial else Purpose.SOLUTION
            lineage, fault = _lineage(desk, sha256(typeset.tex), purpose), ""
            if desk.journal.find(Ruling, f"{lineage}/gate/ruling") is None:
                await self.require_endpoints()
                fault = await _hear(desk, lineage, typeset, purpose)
            screening = [attempt for _, attempt in _attempts(self._folder, screening_only=True)]
            return _report(desk, lineage, typeset, purpose, fault, screening), typeset.tex

    @contextmanager
    def desk_for(self, problem: Problem) -> Iterator[Desk]:
        """For journaled steps on a problem, whose journal is made if it is new. One holder at a time."""
        path = self._folder.journal(problem.stem)
        if not path.exists():
            Journal.create(path, Opening(problem=problem, strategy="review", at=self._world.clock.now()))
        with owning(self._folder, problem.stem) as store:
            yield self._desk(problem, store)

    async def _typeset(self, submission: Submission) -> Typeset:
        compiler = self._world.compiler
        typeset = await compiler.check(submission.text)
        if refusal := next((f for f in typeset.findings if f.kind in _UNREADABLE), None):
            raise InputError(f"The manuscript for {submission.problem.id!r} is refused. {refusal.message}")
        if submission.partial and PARTIAL not in typeset.tex and body_start(typeset.tex) is not None:
            return await compiler.render(with_notice(typeset.tex, PARTIAL))
        return typeset

    def _desk(self, problem: Problem, store: FolderStore) -> Desk:
        store.journal.verify()
        recorder = Recorder(store.journal, self._world.clock)
        opening = recorder.standing.opening
        if opening is None or opening.problem.latex.split() != problem.latex.split():
            raise InputError(
                f"The statement of {problem.id!r} has changed since its review in {self._folder.root} began. "
                "Undo the change, or choose another --out."
            )
        self._broker.enrol(opening.problem.id, recorder.standing.spend)
        world = replace(self._world, store=store)
        desk = set_up_desk(world, self._settings, recorder, next(self._positions), simulated=False)
        policy = self._settings.run.export
        return replace(
            desk, exporter=_NoExport(problem, recorder.standing, store, world.compiler, policy, False)
        )

    async def require_endpoints(self) -> None:
        """A call would wait out a mistyped address as an outage."""
        if self._probing is None:
            self._probing = asyncio.create_task(self._probe())
        if fault := fatal_fault(await asyncio.shield(self._probing)):
            raise ConfigError(fault)

    async def _probe(self) -> list[Probe]:
        probes = await probe_replicas(self._settings, self._world.transport)
        was = {attempt.simulated for _, attempt in _attempts(self._folder) if attempt.reply is not None}
        if was and not fatal_fault(probes) and any(was) != any(probe.info.simulated for probe in probes):
            raise InputError(
                f"{self._folder.root} holds a {'simulated' if any(was) else 'real'} record, and these "
                "endpoints would mix real and simulated replies. Choose another --out."
            )
        return probes


@asynccontextmanager
async def open_office(folder: OutputFolder, settings: Settings, executor: Executor) -> AsyncIterator[Office]:
    """However the block ends, the folder's token log is brought level with its journals."""
    if folder.manifest.exists():
        raise InputError(f"{folder.root} is a run's output folder. Choose another --out.")
    Prompts(settings.run.prompts)
    clock = SystemClock()
    with ExitStack() as stack:
        stack.enter_context(folder.run_lock())
        stack.callback(write_token_log, folder)
        broker = stack.enter_context(closing(SharedBroker(folder.broker, clock)))
        # Each manuscript's own store takes the place of this one.
        unused = FolderStore(folder, "", stack.enter_context(closing(Journal.in_memory(OPENING))))
        async with real_world(folder, settings, clock, broker, executor, unused) as world:
            yield Office(folder, settings, world, broker)


def _lineage(desk: Desk, name: str, purpose: Purpose) -> str:
    """A try goes on under any settings. A refusal holds only under its own, and a void try is made anew."""
    for terms in desk.recorder.standing.admissions:
        if (terms.sha256, terms.purpose, terms.refusal) == (name, purpose, ""):
            return terms.key.partition("/")[0]
    voided = sum(isinstance(step, Ruling) and bool(step.voids) for step in desk.recorder.standing.steps)
    return f"{purpose}-{name[:12]}-{desk.settings.digest[:6]}{f'-{voided + 1}' if voided else ''}"


async def _hear(desk: Desk, lineage: str, typeset: Typeset, purpose: Purpose) -> str:
    """Why the gate could not rule, if it could not."""
    name, now, drafts = sha256(typeset.tex), desk.clock.now(), desk.recorder.standing.drafts
    await desk.recorder.commit([Status(at=now)])  # It marks the calls that a kill cut short.
    if name not in drafts:
        made = typeset.model_dump(include={"compiles", "pages", "findings"})
        parent = next(reversed(drafts), None)
        draft = Draft(key=f"{lineage}/compile", at=now, sha256=name, purpose=purpose, parent=parent, **made)
        await desk.recorder.commit([draft], [typeset.tex])
    # The gate turns away what does not typeset. Here the mathematics is read regardless.
    readable = drafts[name].model_copy(update={"compiles": True, "findings": (), "purpose": purpose})
    try:
        async with asyncio.timeout(desk.settings.run.deadline):
            screenings = _SCREENINGS.dump_json(tuple(await desk.screenings())).decode()
            await desk.recorder.decide(f"{lineage}/screening", screenings)
            await try_gate(desk, lineage, readable, readable)
    except TimeoutError:
        return f"the deadline of {format_duration(desk.settings.run.deadline)} passed."
    except (CallFailedError, BudgetSpentError, ConfigError) as error:
        return str(error)
    return ""


def _report(
    desk: Desk, lineage: str, typeset: Typeset, purpose: Purpose, fault: str, screening: Sequence[Attempt]
) -> RefereeReport:
    standing, name = desk.recorder.standing, sha256(typeset.tex)
    ruling = desk.journal.find(Ruling, f"{lineage}/gate/ruling")
    screened = desk.journal.find(Decision, f"{lineage}/screening")
    terms = next((terms for terms in standing.admissions if terms.key.startswith(f"{lineage}/")), None)
    checks = standing.checks.get(name, [])
    hearings = [step for step in standing.steps if isinstance(step, Adjudication)]
    passed = ruling is not None and ruling.accepted
    typesets = typeset.compiles and not any(map(bars_acceptance, typeset.findings))
    reason = ruling.reason if ruling else f"Not finished: {fault}"
    if passed and not typesets:
        why = "has faults of typesetting" if typeset.compiles else "does not compile here"
        reason = f"Not accepted: it {why}. Its mathematics passed every check."
    attempts = [*screening, *standing.attempts]
    return RefereeReport(
        problem=desk.problem.id,
        accepted=passed and typesets,
        ruling=reason,
        finished=ruling is not None,
        mathematics_passed=passed,
        partial=purpose is Purpose.PARTIAL,
        sha256=name,
        parent=standing.drafts[name].parent,
        compiles=typeset.compiles,
        pages=typeset.pages,
        typesetting=typeset.findings,
        terms=terms,
        screening=_SCREENINGS.validate_json(screened.value) if screened else (),
        checks=tuple(checks),
        findings=tuple(ledger_entries(standing, name, hearings)),
        citations=by_status(checks),
        unchecked=(*left_unchecked(terms, checks), *gate_notices(desk.settings)),
        simulated=any(attempt.simulated for attempt in attempts),
        spent=Totals.of(attempts),
        spent_on_manuscript=Totals.of(a for a in standing.attempts if a.task.startswith(f"{lineage}/")),
    )


def _attempts(folder: OutputFolder, *, screening_only: bool = False) -> list[tuple[str, Attempt]]:
    """With each one's problem, in the order they ended."""
    journals = [] if screening_only else sorted(folder.journal("*").parent.glob("*.db"))
    pairs = []
    for path in (folder.screening, *journals):
        view = ProblemView(SCREENING, path.stem, path)
        view.refresh()
        if view.standing.opening is not None:
            pairs += [(view.standing.opening.problem.id, attempt) for attempt in view.attempts]
    return sorted(pairs, key=lambda pair: pair[1].at)


def write_token_log(folder: OutputFolder) -> None:
    if rows := [json.dumps(token_row(problem, attempt)) + "\n" for problem, attempt in _attempts(folder)]:
        with suppress(DiskFullError):  # The journals have it all, and the next start writes it.
            write_atomically(folder.token_log, "".join(rows).encode())
