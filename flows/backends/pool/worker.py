"""A problem on a pool's worker: take the lease, rebuild the journal, and work as usual."""

import asyncio
import logging
import math
import os
import signal
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import gettempdir
from typing import Any, TypeVar

from qedflow.core.chat import Exchange, Load, ReplicaInfo, Request, StreamProgress
from qedflow.core.clock import Clock, Deadline, SystemClock
from qedflow.core.config.settings import DEFAULT_ENDPOINT, Endpoint, Settings
from qedflow.core.config.variables import read_variable
from qedflow.core.errors import ConfigError, InputError, JournalError
from qedflow.core.frozen import sha256
from qedflow.core.gate.screening import SCREENING, Screening
from qedflow.core.journal.recorder import Recorder
from qedflow.core.journal.records import Status, Stop
from qedflow.core.output.files import write_atomically
from qedflow.core.output.folder import OutputFolder
from qedflow.core.output.manifest import Manifest
from qedflow.core.output.scratch import scratch_folder
from qedflow.core.output.store import FolderStore
from qedflow.core.ports import Executor, Transport
from qedflow.flows.backends.pool.journal import LeasedJournal, LeaseLostError
from qedflow.flows.problem.process import halting_on_sigterm
from qedflow.flows.problem.screening import screened_once
from qedflow.flows.problem.wiring import real_desks
from qedflow.flows.problem.work import work_for_share
from qedflow.flows.run.probing import probe_endpoints, refuse_mixing
from qedflow.infra.pool.broker import PoolBroker
from qedflow.infra.pool.leases import Database, DatabaseUnavailableError, Lease
from qedflow.infra.pool.settings import published_settings
from qedflow.infra.s3.bucket import Bucket, S3Error, S3Location
from qedflow.infra.s3.mirror import Mirror
from qedflow.prompts.library import Prompts
from qedflow.serving.client.model_client import ModelClient
from qedflow.serving.transport.http import HttpTransport
from qedflow.tasks.check.screening import screen_referees
from qedflow.tools.latex.compiler import require_tex

log = logging.getLogger(__name__)

T = TypeVar("T")
TAKEN_OVER = Status(stop=Stop.INTERRUPTED, reason="Another worker holds this problem.")


@dataclass(frozen=True)
class PoolAssignment:
    out: str
    stem: str
    owner: str
    lease_seconds: float
    share: float | None = None


async def work_on_pool(
    assignment: PoolAssignment,
    make_executor: Callable[[Recorder], Executor],
    why_terminated: Callable[[], Awaitable[Status]],
) -> Status:
    with scratch_folder("problem") as scratch, closing(Database(os.environ)) as database:
        try:
            mirror = Mirror(Bucket(S3Location.parse(assignment.out)), OutputFolder(Path(scratch)))
            if (found := mirror.bucket.get("state/run.json")) is None:
                raise InputError(f"{assignment.out} holds no run. Start one with qedflow pool run.")
            write_atomically(mirror.folder.manifest, found)
            settings = await published_settings(database, mirror.bucket.location)
            manifest = mirror.folder.read_manifest().model_copy(update={"settings": settings})
            mirror.folder.write_manifest(manifest)
            site = _Site(assignment, mirror, manifest, database, SystemClock())
            return await _work(site, make_executor, why_terminated)
        except (S3Error, DatabaseUnavailableError, LeaseLostError) as error:
            return Status(stop=Stop.INTERRUPTED, reason=str(error))


def key_variable(name: str, endpoint: Endpoint) -> str | None:
    return endpoint.api_key_env or ("QEDFLOW_API_KEY" if name == DEFAULT_ENDPOINT else None)


def with_own_keys(manifest: Manifest, environ: Mapping[str, str]) -> Settings:
    """Keys are all that a worker adds, so no worker has a gate or a budget of its own."""
    values: dict[str, Any] = manifest.settings
    endpoints = {}
    for name, endpoint in Settings.model_validate(values).endpoints.items():
        key = read_variable(environ, key_variable(name, endpoint) or "")
        if key is None and endpoint.api_key_env:
            raise ConfigError(f"{endpoint.api_key_env} is not set on this worker. Set it on every worker.")
        endpoints[name] = values["endpoints"][name] | {"api_key": key or ""}
    return Settings.model_validate(values | {"endpoints": endpoints})


@dataclass
class _Site:
    assignment: PoolAssignment
    mirror: Mirror
    manifest: Manifest
    database: Database
    clock: Clock

    def lease(self, name: str) -> Lease:
        return Lease(self.database, self.manifest.run_id, name, self.assignment.lease_seconds, self.clock)

    async def take_up(self, stack: AsyncExitStack, lease: Lease, path: Path) -> tuple[Recorder, PoolBroker]:
        segments = await asyncio.to_thread(self.mirror.segments_of, path)
        owned = LeasedJournal(lease, segments, path, self.clock).owned(lambda: self.manifest.deadline.kill_at)
        recorder = Recorder(await stack.enter_async_context(owned), self.clock)
        broker = PoolBroker(lease, recorder.account)
        await stack.enter_async_context(broker.enrolled(recorder.state.spend))
        return recorder, broker


async def _work(
    site: _Site,
    make_executor: Callable[[Recorder], Executor],
    why_terminated: Callable[[], Awaitable[Status]],
) -> Status:
    manifest, folder, clock, stem = site.manifest, site.mirror.folder, site.clock, site.assignment.stem
    stems = [listed.stem for listed in manifest.problems]
    if stem not in stems:
        raise InputError(f"The run in {site.assignment.out} has no problem {stem!r}.")
    settings, lease = with_own_keys(manifest, os.environ), site.lease(stem)
    require_tex()
    Prompts(settings.run.prompts)
    if not await lease.take(site.assignment.owner):
        return TAKEN_OVER

    def keep_to(deadline: Deadline) -> None:
        """The kernel ends a process that hangs past the deadline."""
        site.manifest = manifest.model_copy(update={"deadline": deadline})
        left = deadline.ends_at - clock.now()
        signal.setitimer(signal.ITIMER_REAL, left if left > 0 else deadline.reserve)

    if manifest.deadline.ends_at > clock.now():
        keep_to(manifest.deadline)
    async with AsyncExitStack() as stack:
        recorder, broker = await site.take_up(stack, lease, folder.journal(stem))
        if recorder.state.attempts:  # The coordinator may not have reached the endpoints to ask.
            probes = await probe_endpoints(settings)
            refuse_mixing(site.assignment.out, recorder.state.attempts, probes, manifest.simulated or None)
        # A machine's problems share the literature's cache and rate limits.
        machine = OutputFolder(Path(gettempdir()) / f"qedflow-{sha256(manifest.run_id)[:32]}")
        machine.root.mkdir(mode=0o700, exist_ok=True)  # The cache shows what the workers searched for.
        store = FolderStore(folder, stem, recorder.journal)
        http = await stack.enter_async_context(aclosing(HttpTransport(settings.timeouts, clock)))
        transport = PausingTransport(http, lease)
        make_desk = await stack.enter_async_context(
            real_desks(machine, settings, clock, broker, transport, simulated=manifest.simulated)
        )
        screenings = screened_once(settings, clock, partial(_try_screening, site, settings, transport))
        share = site.assignment.share or math.inf
        desk = make_desk(store, recorder, stems.index(stem))
        desk = replace(desk, executor=make_executor(recorder), screenings=screenings, inbox=site.mirror.inbox)
        terminated = stack.enter_context(halting_on_sigterm(why_terminated))
        halt = asyncio.create_task(_unless_lost(lease, terminated, TAKEN_OVER))
        stack.callback(halt.cancel)
        status = await work_for_share(desk, manifest.deadline, share, len(stems), halt, keep_to, pooled=True)
    return TAKEN_OVER if lease.lost.is_set() else status


async def _unless_lost(lease: Lease, work: "asyncio.Task[T]", otherwise: T) -> T:
    lost = asyncio.create_task(lease.lost.wait())
    try:
        await asyncio.wait([work, lost], return_when=asyncio.FIRST_COMPLETED)
    finally:
        work.cancel()
        lost.cancel()
        await asyncio.wait([work, lost])
    return otherwise if lease.lost.is_set() else work.result()


@dataclass(frozen=True)
class PausingTransport:
    """No call starts while the lease is in doubt. One that is under way is paid for, and may finish."""

    inner: Transport
    lease: Lease

    async def send(
        self, endpoint: Endpoint, replica: str, request: Request, progress: StreamProgress
    ) -> Exchange:
        await self.lease.until_held()
        return await self.inner.send(endpoint, replica, request, progress)

    async def describe(self, endpoint: Endpoint, replica: str) -> ReplicaInfo:
        return await self.inner.describe(endpoint, replica)

    async def load(self, endpoint: Endpoint, replica: str) -> Load | None:
        return await self.inner.load(endpoint, replica)


async def _try_screening(site: _Site, settings: Settings, transport: Transport) -> Sequence[Screening] | None:
    """The screening's journal has a lease too. Whoever asks first makes the calls, and the rest replay."""
    lease, found = site.lease(SCREENING), None
    try:
        if await lease.take(site.assignment.owner):
            async with AsyncExitStack() as stack:
                recorder, broker = await site.take_up(stack, lease, site.mirror.folder.screening)
                client = ModelClient(
                    settings, 0, PausingTransport(transport, lease), broker, recorder, site.clock
                )
                found = await _unless_lost(lease, asyncio.create_task(screen_referees(client)), ())
    except (S3Error, DatabaseUnavailableError, LeaseLostError, JournalError) as error:
        log.warning("The screening has to wait. %s", error)
        # The coordinator replaces a damaged journal, and a new mirror looks up which is current.
        site.mirror = Mirror(site.mirror.bucket, site.mirror.folder)
        return None
    return None if lease.lost.is_set() else found
