"""Starting ``qedflow pool run``: it takes the run's lease, publishes the run, and supervises it."""

import asyncio
import logging
import os
import socket
from collections.abc import Awaitable
from contextlib import AsyncExitStack, aclosing, closing, suppress
from dataclasses import replace
from functools import partial

from qedflow.core.clock import Clock, SystemClock, wait_until
from qedflow.core.errors import ConfigError, FolderBusyError
from qedflow.core.problems.problem import Problem
from qedflow.core.threads import in_thread
from qedflow.flows.backends.pool.backend import PoolBackend, start_screening
from qedflow.flows.backends.pool.download import deadline_in_force, download
from qedflow.flows.backends.pool.waiting import StalledError, within
from qedflow.flows.backends.pool.worker import key_variable
from qedflow.flows.prefect.api import (
    POOL_FLOW,
    PrefectApi,
    PrefectRateLimitError,
    PrefectUnavailableError,
)
from qedflow.flows.run.closing import idle_spending
from qedflow.flows.run.context import BUSY, changed, give_context
from qedflow.flows.run.ending import RunEnd
from qedflow.flows.run.opening import RunSpec, claim_folder
from qedflow.flows.run.queue import wait_after_failure
from qedflow.flows.run.run import Run, Watcher
from qedflow.flows.run.supervisor import supervise
from qedflow.infra.pool.broker import declare_spending
from qedflow.infra.pool.leases import Database, Lease
from qedflow.infra.pool.settings import publish_settings
from qedflow.infra.s3.bucket import Bucket, S3Location
from qedflow.infra.s3.mirror import Mirror

log = logging.getLogger(__name__)


async def run_on_pool(
    spec: RunSpec, out: str, api: PrefectApi, pool: str, lease_seconds: float, watcher: Watcher
) -> tuple[Run, bool]:
    """``spec.folder`` is an empty scratch folder. The flag is false if ``run.on_end`` failed."""
    clock, location, folder = SystemClock(), S3Location.parse(out), spec.folder
    for name, endpoint in spec.settings.endpoints.items():
        if endpoint.api_key.get_secret_value() and key_variable(name, endpoint) is None:
            raise ConfigError(
                f"Keys are not sent to workers. Give endpoints.{name} an api_key_env, and set that variable "
                "on every worker."
            )
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(aclosing(api))
        database = stack.enter_context(closing(Database(os.environ)))
        mirror = Mirror(Bucket(location), folder)
        deadline = await deadline_in_force(spec, mirror.bucket, clock)
        await within(deadline.time_to_upload(clock.now()), database.create_tables(), "PostgreSQL")
        lease = Lease(database, str(location), "(coordinator)", lease_seconds, clock)
        owner = f"{socket.gethostname()}, process {os.getpid()}"
        # One that was killed keeps its lease for a while.
        if not await wait_until(clock, lambda: lease.take(owner), every=1, timeout=lease_seconds + 1):
            raise FolderBusyError(f"Another qedflow pool run is using {lease.run}. Choose another --out.")
        stack.push_async_callback(_release, lease)
        stack.callback(asyncio.create_task(lease.keep_renewed()).cancel)
        await download(mirror, deadline, clock)
        claiming = claim_folder(replace(spec, pool_address=str(location)))
        claimed = await asyncio.to_thread(lambda: stack.enter_context(claiming))
        end = await stack.enter_async_context(RunEnd(claimed.spec))
        end.taken_over, end.upload = lease.lost.is_set, partial(_send_records, mirror, lease)
        end.watch(run := await stack.enter_async_context(Run.open(claimed, watcher)))
        run_id, deadline = run.view.manifest.run_id, run.queue.deadline

        async def in_time(work: Awaitable[object], server: str) -> None:
            await within(deadline.time_to_upload(clock.now()), work, server, run)

        if not folder.screening.exists():
            start_screening(folder, clock)
        await in_time(publish_settings(database, location, claimed.manifest.settings), "PostgreSQL")
        await in_time(in_thread(mirror.push), "S3")
        for problem in claimed.problems:
            if run.view.problems[problem.stem].damage is not None:
                run.queue.waiting.pop(problem.stem, None)
            elif changed(run.context, folder, problem, clock.now()):
                own = Lease(database, run_id, problem.stem, lease_seconds, clock)
                await in_time(renew_context(run, mirror, own, owner, problem), "S3")
        spent = idle_spending(run.view, run.queue.waiting)
        await in_time(declare_spending(database, run_id, spent), "PostgreSQL")
        finding = asyncio.create_task(pool_deployment(api, pool, deadline.work_ends_at, clock))
        # It may have a long rate limit to sit out.
        await wait_until(
            clock,
            lambda: finding.done() or run.interrupted.is_set(),
            every=0.05,
            timeout=deadline.work_ends_at - clock.now(),
        )
        deployment = "" if finding.cancel() else finding.result()
        run.queue.wait_after_death = wait_after_failure  # Here a death is often an outage, which takes time.
        backend = PoolBackend(run, mirror, api, deployment, lease, lease_seconds)
        end.cause = await supervise(run, backend, run.steering)
    return run, end.succeeded


async def _release(lease: Lease) -> None:
    with suppress(StalledError):
        await within(1, lease.release(), "PostgreSQL")


async def _send_records(mirror: Mirror, lease: Lease) -> None:
    if lease.held:
        await in_thread(partial(mirror.push, last=True))


async def renew_context(run: Run, mirror: Mirror, lease: Lease, owner: str, problem: Problem) -> None:
    """The one row that the coordinator adds to a journal, as its owner for a moment."""
    if not await lease.take(owner):
        log.warning(BUSY, problem.stem)
        return
    renewing = asyncio.create_task(lease.keep_renewed())
    try:
        await in_thread(mirror.follow, run.folder.journal(problem.stem))
        await asyncio.to_thread(give_context, run.context, run.folder, [problem], run.clock.now())
        await in_thread(mirror.push)
    finally:
        renewing.cancel()
        await lease.release()


async def pool_deployment(api: PrefectApi, pool: str, give_up_at: float, clock: Clock) -> str:
    while True:
        try:
            return await api.deployment_id(POOL_FLOW, pool)
        except PrefectRateLimitError:
            if api.limited_until >= give_up_at:
                raise
            await clock.sleep(api.limited_until - clock.now())
        except PrefectUnavailableError as error:
            raise ConfigError(f"{error} Has qedflow pool deploy been run for the pool {pool!r}?") from error
