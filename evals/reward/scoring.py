"""Scoring a rollout. Each distinct one has a journal, so it is paid for once and nothing stays in memory."""

import asyncio
import json
import logging
import resource
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

from qedflow.core.chat import Outcome, ReplicaInfo
from qedflow.core.clock import Clock
from qedflow.core.config.settings import NO_ENDPOINT, Endpoint, GateSettings, RoleSettings, Settings, Timeouts
from qedflow.core.errors import ConfigError, FolderBusyError, InputError, QedflowError
from qedflow.core.frozen import sha256
from qedflow.core.gate.checks import Check
from qedflow.core.journal.records import Attempt, Status
from qedflow.core.output.files import make_folder, writing_to
from qedflow.core.output.folder import OutputFolder
from qedflow.core.problems.problem import Problem
from qedflow.core.search.drafts import Draft
from qedflow.evals.reward.guards import GuardedError, proof_in
from qedflow.evals.reward.judging import check_in_lean, harshest, read_answer, read_by_judges
from qedflow.evals.reward.reading import statement_in
from qedflow.evals.reward.rollouts import GUARDED, Reward, Rollout
from qedflow.flows.run.probing import probe_endpoints, refuse_mixing
from qedflow.flows.run.run import Run
from qedflow.prompts.library import Prompts
from qedflow.reports.data.tokens import token_row
from qedflow.serving.client.preflight import fatal_fault, probe_replicas
from qedflow.serving.transport.http import HttpTransport
from qedflow.tasks.desk import Desk

log = logging.getLogger(__name__)

_DESCRIBED_SECONDS = 60.0
_POLL_SECONDS = 0.1
_FILES_OF_A_ROLLOUT = 6
"""Its lock, its journal's three, its client's connection and a spare. Each reading adds a connection."""


@asynccontextmanager
async def open_scorer(
    settings: Settings, folder: Path, judges: Sequence[str] | None = None
) -> AsyncIterator["Scorer"]:
    """``judges`` names endpoints, in place of ``reward.judges``. Several processes may share the folder."""
    names = judges_named(settings, judges)
    output = OutputFolder(folder.absolute())
    if output.manifest.exists():
        raise InputError(f"{output.root} is a run's output folder. Choose another for the rewards.")
    with writing_to(output.root):
        output.refuse_foreign_state()
        make_folder(output.state)
    Prompts(settings.run.prompts)
    async with Run(output, _with_only(settings, names)) as run:
        run.transport_type = _DescribedOnce
        scorer = Scorer(run, names)
        try:
            yield scorer
        finally:
            await scorer.stop()


def judges_named(settings: Settings, judges: Sequence[str] | None = None) -> tuple[str, ...]:
    """There are none without endpoints, and Lean needs none."""
    names = judges or settings.reward.judges or (settings.panel if settings.endpoints else ())
    if unknown := [name for name in names if name not in settings.endpoints]:
        known = ", ".join(settings.endpoints) or "none"
        raise ConfigError(f"The judge {unknown[0]!r} is not an endpoint; defined: {known}.")
    return tuple(dict.fromkeys(names))


class Scorer:
    def __init__(self, run: Run, judges: tuple[str, ...]) -> None:
        self.judges = judges
        self._run, self._settings = run, run.settings
        self._scoring: dict[str, asyncio.Task[Reward]] = {}
        readings = len(judges) * self._settings.reward.samples
        self._room = asyncio.Semaphore(_room_for(self._settings.reward.at_once, readings))
        self._starting = asyncio.Lock()
        self._room_in_lean = asyncio.Semaphore(self._settings.lean.processes)

    @property
    def pending(self) -> int:
        """Distinct rollouts that are with the judges, or wait for them."""
        return len(self._scoring)

    async def score(self, rollout: Rollout) -> Reward:
        """Raises ``InputError`` for a prompt that no response could answer."""
        statement = await asyncio.to_thread(statement_in, rollout.prompt)
        try:
            proof = await asyncio.to_thread(
                proof_in, rollout, statement, self._settings.reward.max_characters
            )
        except GuardedError as guarded:
            return Reward(reward=0.0, verdict=GUARDED, findings=(guarded.finding,))
        reference = (rollout.reference or "").encode(errors="replace").decode().strip()
        name = sha256(json.dumps([statement.text, proof, reference]))[:40]
        if name not in self._scoring:
            problem = Problem(id=name, stem=name, latex=statement.text, language=statement.language)
            task = self._scoring[name] = asyncio.create_task(self._judge(problem, proof, reference))
            task.add_done_callback(
                lambda done: (self._scoring.pop(name), done.cancelled() or done.exception())
            )
        # A caller that gives up will ask again, and must then find the calls still under way.
        return await asyncio.shield(self._scoring[name])

    async def judges_fault(self) -> str | None:
        """Why a judge does not answer now. Scoring would wait that out, for ``retries.outage``."""
        return fatal_fault(await probe_endpoints(self._settings))

    async def stop(self) -> None:
        """Calls in flight are cancelled and journaled."""
        for task in self._scoring.values():
            task.cancel()
        await asyncio.gather(*self._scoring.values(), return_exceptions=True)

    async def _judge(self, problem: Problem, proof: str, reference: str) -> Reward:
        try:
            async with self._room, self._desk(problem) as desk:
                state = desk.recorder.state
                draft = Draft(key="proof", sha256=sha256(proof), compiles=True, pages=None)
                if state.in_flight or not state.drafts:  # The status marks the calls that a kill cut short.
                    new = [] if state.drafts else [draft]
                    await desk.recorder.commit([Status(at=desk.clock.now()), *new], [proof])
                return harshest(await self._checks(desk, draft, reference), proof, state.simulated)
        except (QedflowError, OSError) as error:
            if type(error) is InputError:
                raise
            log.warning("No reward for the rollout %s. %s", problem.id, error)
            return Reward(reward=None, verdict=None, proof=proof, fault=str(error))

    async def _checks(self, desk: Desk, draft: Draft, reference: str) -> list[Check]:
        if desk.recorder.state.simulated and self.judges:
            probes = await probe_replicas(self._settings, self._run.transport)
            refuse_mixing(self._run.folder.root, desk.recorder.state.attempts, probes, None)
        if desk.problem.in_lean:
            async with self._room_in_lean:
                judged = await check_in_lean(desk, draft)
            has_answer = judged.passed and judged.subject
            return [judged, *(await read_answer(desk, draft, judged) if has_answer else ())]
        if not self.judges:
            raise ConfigError(NO_ENDPOINT)
        return await read_by_judges(desk, draft, self.judges, reference)

    @asynccontextmanager
    async def _desk(self, problem: Problem) -> AsyncIterator[Desk]:
        """Waits while another process has the same rollout, whose readings are then in the journal."""
        run, desk = self._run, None
        # One starts in each turn of the loop. Hundreds in one would hold it until connections time out.
        async with self._starting:
            await asyncio.sleep(0)
        async with AsyncExitStack() as stack:
            while desk is None:
                if run.folder.problem_lock(problem.stem).holder() is None:
                    with suppress(FolderBusyError):
                        desk = await stack.enter_async_context(run.problem(problem))
                if desk is None:
                    await run.clock.sleep(_POLL_SECONDS)
            state = desk.recorder.state
            known = len(state.attempts)
            try:
                yield desk
            finally:
                run.retire(desk, state.attempts[known:])
                self._log_tokens(problem, state.attempts[known:])

    def _log_tokens(self, problem: Problem, attempts: Sequence[Attempt]) -> None:
        """In one write, since other processes append too. The journals have it all if that fails."""
        if rows := "".join(json.dumps(token_row(problem.id, attempt)) + "\n" for attempt in attempts):
            with suppress(OSError), self._run.folder.token_log.open("ab", buffering=0) as file:
                file.write(rows.encode())


class _DescribedOnce(HttpTransport):
    """Each desk asks the replicas who they are, and here every rollout has a desk."""

    def __init__(self, timeouts: Timeouts, clock: Clock) -> None:
        super().__init__(timeouts, clock)
        self._now = clock.now
        self._described: dict[tuple[str, str], tuple[float, ReplicaInfo]] = {}
        self._asking: dict[tuple[str, str], asyncio.Lock] = {}

    async def describe(self, endpoint: Endpoint, replica: str) -> ReplicaInfo:
        key = endpoint.model, replica
        async with self._asking.setdefault(key, asyncio.Lock()):
            if key not in self._described or self._described[key][0] < self._now():
                info = await super().describe(endpoint, replica)
                self._described[key] = (
                    self._now() + (_DESCRIBED_SECONDS if info.outcome is Outcome.OK else 1),
                    info,
                )
            return self._described[key][1]


def _with_only(settings: Settings, judges: Sequence[str]) -> Settings:
    """The judges play every role, so no other endpoint is asked or need be up."""
    if not judges:
        return settings
    first = {"endpoint": judges[0]}
    referee = (settings.roles.get("referee") or RoleSettings()).model_copy(update=first)
    return settings.model_copy(
        update={
            "endpoints": {name: settings.endpoints[name] for name in judges},
            "roles": {"solve": RoleSettings(endpoint=judges[0]), "referee": referee},
            "gate": GateSettings(referees=tuple(judges), screening=False),
        }
    )


def _room_for(wanted: int, readings: int) -> int:
    """How many rollouts can be open. The usual limit of 1,024 open files is raised as far as is allowed."""
    each, (soft, hard) = _FILES_OF_A_ROLLOUT + readings, resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = 2 * wanted * each + 256  # Half is left for the trainer, and for clients that wait.
    if soft != resource.RLIM_INFINITY and soft < needed:
        with suppress(ValueError, OSError):
            raised = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
            soft = raised
        if (room := max(1, soft * 3 // 4 // each)) < wanted:
            log.warning("The limit on open files (ulimit -n) allows only %d rollouts at once.", room)
            return room
    return wanted
