"""How a pool's run ends, with stand-ins for S3, PostgreSQL and Prefect."""

import asyncio
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest
from recorded import START, Recorded

from qedflow.core.journal.records import Status, Stop
from qedflow.core.problems.problem import Problem
from qedflow.flows.backends.pool.backend import PoolBackend
from qedflow.flows.run.blanks import write_blanks
from qedflow.flows.run.queue import KEEPS_DYING
from qedflow.infra.pool.leases import Holder
from qedflow.infra.s3.bucket import S3OutageError
from qedflow.reports.data.view import RunView


@pytest.fixture
def pool(tmp_path, monkeypatch):
    recorded, holders = Recorded(tmp_path, "p"), {}
    lease, mirror = SimpleNamespace(held=True, lost=asyncio.Event(), database=None), Mock()

    now = [START]

    async def sleep(_):
        now[0] += 600
        lease.held = True

    monkeypatch.setattr("qedflow.flows.backends.pool.backend.read_holders", AsyncMock(return_value=holders))
    with ExitStack() as stack:
        clock = SimpleNamespace(now=lambda: now[0], sleep=sleep)
        run = Mock(
            view=RunView(recorded.folder),
            clock=clock,
            steering=SimpleNamespace(read=list),
            enter_context=stack.enter_context,
            interrupted=asyncio.Event(),
            signalled_at=None,
        )
        backend = PoolBackend(run, mirror, AsyncMock(**{"runs_by_id.return_value": []}), "", lease, 60)
        yield SimpleNamespace(
            backend=backend, recorded=recorded, holders=holders, lease=lease, mirror=mirror, now=now
        )


async def test_the_last_export_waits_for_a_lease_whose_renewal_is_late(pool):
    pool.lease.held = False
    await pool.backend.finish(None, ())
    pool.mirror.push.assert_called_once_with(last=True)


async def test_the_last_export_waits_for_s3_until_the_deadline(pool):
    pool.mirror.push.side_effect = [*[S3OutageError("S3 is down.")] * 3, None]
    await pool.backend.finish(None, ())
    assert pool.mirror.push.call_count == 4
    pool.mirror.push.side_effect = S3OutageError("S3 is down.")
    with pytest.raises(S3OutageError):
        await pool.backend.finish(None, ())


async def test_a_problem_that_was_given_up_and_then_retried_ends_as_its_journal_says(pool):
    await pool.backend.stop("p0", KEEPS_DYING)
    pool.holders["p0"] = Holder(1, True)
    await pool.backend.poll(())
    pool.recorded.append("p", Status(), Status(stop=Stop.EXHAUSTED, reason="Gave up."))
    pool.holders["p0"] = Holder(1, False)
    await pool.backend.poll(["p0"])
    await pool.backend.finish(None, ())
    assert pool.recorded.folder.read_results().entry("p").state == "finished"


async def test_a_problem_that_no_worker_took_by_the_deadline_names_the_pools_command(pool):
    write_blanks(pool.recorded.folder, [Problem(id="p", stem="p0", latex="Prove it.")])
    pool.now[0] = pool.recorded.folder.read_manifest().deadline.ends_at
    await pool.backend.finish(None, ())
    assert pool.recorded.folder.read_results().entry("p").reason.endswith("qedflow pool run ... --extend 2h.")
