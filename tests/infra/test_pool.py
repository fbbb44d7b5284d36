"""Leases, fencing and the broker across workers, against real PostgreSQL and moto."""

import asyncio
import uuid
from contextlib import AsyncExitStack, closing
from types import SimpleNamespace

import boto3
import pytest
from moto_server import moto  # noqa: F401
from postgres import Postgres
from running import PLAIN, qedflow, write_problems
from simulation import Simulator

from qedflow.core.clock import Deadline, SystemClock
from qedflow.core.config.loading import load_settings
from qedflow.core.context.documents import Context, Premise
from qedflow.core.errors import ConfigError
from qedflow.core.journal.database import Journal
from qedflow.core.journal.records import Decision, Opening
from qedflow.core.output.folder import OutputFolder
from qedflow.core.output.manifest import Manifest
from qedflow.core.problems.problem import Problem
from qedflow.core.scheduling.budget import Limit, Spend
from qedflow.core.scheduling.slots import Claim
from qedflow.flows.backends.pool.coordinator import renew_context
from qedflow.flows.backends.pool.journal import LeasedJournal, LeaseLostError
from qedflow.flows.backends.pool.worker import PausingTransport, with_own_keys
from qedflow.infra.pool.broker import PoolBroker
from qedflow.infra.pool.leases import Database, DatabaseUnavailableError, Holder, Lease, read_holders
from qedflow.infra.pool.settings import publish_settings, published_settings
from qedflow.infra.s3.bucket import Bucket, S3Location
from qedflow.infra.s3.mirror import Mirror
from qedflow.infra.s3.segments import Segments
from qedflow.tools.context_files import RunContext

pytestmark = pytest.mark.slow

LEASE = 600


class Clock(SystemClock):
    """A worker's clock, which moves only when the test moves it."""

    time = 0.0

    def now(self):
        return self.time


@pytest.fixture(scope="module")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
async def site(postgres):
    """``site.lease(name)`` is a worker's lease, with a connection of its own."""
    run, clock = uuid.uuid4().hex, Clock()
    async with AsyncExitStack() as stack:

        def lease(name):
            return Lease(stack.enter_context(closing(Database(postgres.env))), run, name, LEASE, clock)

        async def taken(name):
            mine = lease(name)
            assert await mine.take("a worker")
            return mine

        async def broker(name, spent=0):
            mine = PoolBroker(await taken(name), name)
            await stack.enter_async_context(mine.enrolled(Spend(output_tokens=spent)))
            return mine

        def expire(name):
            update = "UPDATE qedflow_leases SET expires_at = now() WHERE run = %s AND name = %s"
            postgres.query(update, run, name)

        await lease("").database.create_tables()
        yield SimpleNamespace(run=run, clock=clock, lease=lease, taken=taken, broker=broker, expire=expire)


@pytest.fixture
def segments(moto):  # noqa: F811
    boto3.client("s3").create_bucket(Bucket="runs")
    segments = Segments(Bucket(S3Location.parse("s3://runs/one")), "rows")
    opening = Opening(problem=Problem(id="p", latex="Prove it.", stem="p"), strategy="oneshot")
    with closing(Journal.in_memory(opening)) as journal:
        segments.send(journal, 0)
    return segments


def decisions_in(segments, path):
    segments.receive(path)
    with closing(Journal.open(path)) as journal:
        return [decision.key for decision in journal.starting_with(Decision, "")]


def claim(problem, slots=1, limit=None):
    limits = (Limit(scope="run", measure="output_tokens", amount=limit, setting="budget"),) if limit else ()
    terms = {"max_tokens": 1000, "per_token": Spend(output_tokens=1), "limits": limits, "hold_for": 600}
    return Claim(problem=problem, priority=3, replicas={"replica": slots}, **terms)


async def still_waits(task):
    await asyncio.wait([task], timeout=0.5)
    return not task.done()


async def grant(broker, wanted):
    async with asyncio.timeout(30), broker.hold(wanted) as granted:
        return granted


async def test_of_many_workers_that_ask_at_once_one_gets_the_lease(site):
    leases = [site.lease("p") for _ in range(6)]
    for epoch in (1, 2, 3):
        won = await asyncio.gather(*(lease.take("a worker") for lease in leases))
        assert sum(won) == 1
        assert await read_holders(leases[0].database, site.run) == {"p": Holder(epoch, live=True)}
        await leases[won.index(True)].release()


async def test_an_expired_lease_can_be_renewed_until_someone_takes_over(site):
    old = await site.taken("p")
    site.expire("p")
    await old.renew()
    assert old.held and not await site.lease("p").take("another")
    site.expire("p")
    new = await site.taken("p")
    await old.renew()
    await old.release()
    assert old.lost.is_set() and not old.held
    assert await read_holders(new.database, site.run) == {"p": Holder(2, live=True)}


async def test_a_stale_owner_that_believes_in_its_lease_cannot_write_past_the_new_one(
    site, segments, tmp_path
):
    lease = await site.taken("p")
    old = LeasedJournal(lease, segments, tmp_path / "old.db", site.clock)
    async with old.owned(lambda: 1) as stale:
        stale.append([Decision(key="in time", value="")])
        assert await old.send()
        site.expire("p")
        new = LeasedJournal(await site.taken("p"), segments, tmp_path / "new.db", site.clock)
        async with new.owned(lambda: 1) as journal:
            assert lease.held
            stale.append([Decision(key="too late", value="")])
            assert not await old.send() and lease.lost.is_set()
            journal.append([Decision(key="new", value="")])
    assert decisions_in(segments, tmp_path / "read.db") == ["in time", "new"]


async def test_an_owner_that_froze_before_its_first_write_does_not_fence_out_its_successor(
    site, segments, tmp_path
):
    old = LeasedJournal(await site.taken("p"), segments, tmp_path / "old.db", site.clock)
    site.expire("p")
    new = LeasedJournal(await site.taken("p"), segments, tmp_path / "new.db", site.clock)
    async with new.owned(lambda: 1) as journal:
        with pytest.raises(LeaseLostError):
            await old.owned(lambda: 1).__aenter__()
        journal.append([Decision(key="new", value="")])
    assert decisions_in(segments, tmp_path / "read.db") == ["new"]


async def test_an_owner_that_cannot_renew_pauses_before_the_expiry_and_goes_on_later(
    site, postgres, segments, tmp_path
):
    async def send(*_):
        return "a reply"

    lease = await site.taken("p")
    owner = LeasedJournal(lease, segments, tmp_path / "own.db", site.clock)
    async with owner.owned(lambda: 0) as journal:
        postgres.stop()
        try:
            site.clock.time = 0.9 * LEASE
            with pytest.raises(DatabaseUnavailableError):
                await lease.renew()
            journal.append([Decision(key="paid for", value="")])
            call = asyncio.create_task(PausingTransport(SimpleNamespace(send=send), lease).send(*[None] * 4))
            assert await still_waits(call) and not await owner.send()
            assert decisions_in(segments, tmp_path / "read.db") == []
        finally:
            postgres.start()
        await lease.renew()
        assert await call == "a reply"
    assert decisions_in(segments, tmp_path / "read.db") == ["paid for"]


async def test_two_workers_fill_the_slots_and_never_exceed_them(site):
    brokers, holding, full = {name: await site.broker(name) for name in "ab"}, [], asyncio.Event()

    async def call(name):
        async with brokers[name].hold(claim(name, slots=3)):
            holding.append(name)
            assert len(holding) <= 3
            if len(holding) == 3:
                full.set()
            await full.wait()
            await asyncio.sleep(0.3)
            holding.remove(name)

    async with asyncio.timeout(60):
        await asyncio.gather(*map(call, "aaabbb"))


async def test_a_dead_workers_slot_comes_back_when_its_lease_runs_out(site):
    dead, alive = await site.broker("a"), await site.broker("b")
    async with dead.hold(claim("a")):
        waiter = asyncio.create_task(grant(alive, claim("b")))
        assert await still_waits(waiter)
        site.expire("a")
        assert (await waiter).replica == "replica"


async def test_the_runs_budget_counts_what_another_worker_reserves_and_spends(site):
    first, second = await site.broker("a"), await site.broker("b")
    async with first.hold(claim("a", slots=9, limit=1500)):
        waiter = asyncio.create_task(grant(second, claim("b", slots=9, limit=1500)))
        assert await still_waits(waiter)
        first.record("a", Spend(output_tokens=900))
    assert (await waiter).max_tokens == 600


async def test_what_a_dead_owner_spent_counts_although_its_journal_lost_it(site):
    dead = await site.broker("a")
    dead.record("a", Spend(output_tokens=900))
    await grant(dead, claim("a", slots=9))
    site.expire("a")
    successor = await site.broker("a", spent=400)
    successor.record("a", Spend(output_tokens=500))
    assert (await grant(successor, claim("a", slots=9, limit=1500))).max_tokens == 500


def test_a_worker_adds_its_key_and_none_of_its_settings(tmp_path):
    given = {"QEDFLOW_BASE_URL": "http://127.0.0.1/v1", "QEDFLOW_MODEL": "m", "QEDFLOW_GATE__PASSES": "3"}
    started = load_settings(None, given | {"QEDFLOW_API_KEY": "sk-coordinator"})
    manifest = Manifest(
        run_id="r",
        deadline=Deadline.starting(0, 60),
        input=tmp_path,
        problems=(),
        config=tmp_path,
        settings=started.model_dump(mode="json"),
    )
    settings = with_own_keys(manifest, {"QEDFLOW_API_KEY": "sk-worker", "QEDFLOW_GATE__PASSES": "1"})
    assert settings.endpoints["default"].api_key.get_secret_value() == "sk-worker"
    assert settings.gate.passes == 3


def test_a_malformed_database_address_is_refused_without_showing_its_password():
    with pytest.raises(ConfigError, match="QEDFLOW_DATABASE_URL") as refusal:
        Database({"QEDFLOW_DATABASE_URL": "postgres:/me:hunter2@127.0.0.1/db"})
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("password", ["ab@SECRET", "ab/SECRET"])
def test_a_password_that_would_be_read_as_a_host_is_refused_unseen(password):
    with pytest.raises(ConfigError, match="%40") as refusal:
        Database({"QEDFLOW_DATABASE_URL": f"postgresql://user:{password}@127.0.0.1/q"})
    assert "SECRET" not in str(refusal.value)


@pytest.mark.usefixtures("moto")
def test_a_pool_refuses_a_real_endpoint_for_a_simulated_run(tmp_path, postgres, monkeypatch):
    boto3.client("s3").create_bucket(Bucket="runs")
    given = (write_problems(tmp_path, "p"), "--out", "s3://runs/mixed")
    with Simulator(latency=0) as simulator:
        environment = simulator.env | PLAIN | postgres.env
        simulator.add_fault("rejected", role="review", count=1)
        assert qedflow(tmp_path, "run", *given, "--work", "work", env=environment)[0] == 1
        monkeypatch.setattr("qedflow.simulator.server.SIMULATOR_NAME", "a-real-server")
        environment["PREFECT_API_URL"] = simulator.url  # It has no deployment, and is not asked for one.
        code, output = qedflow(tmp_path, "pool", "run", *given, "--pool", "provers", env=environment)
    assert code == 2 and "s3://runs/mixed holds a simulated run" in output, output


@pytest.mark.usefixtures("moto")
async def test_a_resume_gives_new_context_only_to_a_journal_that_no_worker_holds(site, tmp_path):
    boto3.client("s3").create_bucket(Bucket=site.run)
    folder, problem = OutputFolder(tmp_path / "here"), Problem(id="p", stem="p", latex="Prove it.")
    mirror = Mirror(Bucket(S3Location.parse(f"s3://{site.run}/out")), folder)
    Journal.create(folder.journal("p"), Opening(problem=problem, strategy="rlcr"))
    mirror.push()
    run = SimpleNamespace(
        folder=folder, clock=site.clock, context=RunContext(premises=[Premise(statement="RH")])
    )

    async def in_s3_after_renewal():
        await renew_context(run, mirror, site.lease("p"), "the coordinator", problem)
        mirror.segments_of(folder.journal("p")).receive(tmp_path / "p.db")
        with closing(Journal.open(tmp_path / "p.db")) as journal:
            return [premise.statement for it in journal.of_kind(Context) for premise in it.premises]

    worker = await site.taken("p")
    assert await in_s3_after_renewal() == []
    await worker.release()
    assert await in_s3_after_renewal() == ["RH"]
    await site.taken("p")


async def test_workers_get_the_settings_of_the_latest_start_and_none_without_a_start(site):
    database, run = site.lease("").database, S3Location("runs", site.run)
    with pytest.raises(ConfigError, match="qedflow pool run"):
        await published_settings(database, run)
    for preset in ("first", "second"):
        await publish_settings(database, run, {"preset": preset})
    assert await published_settings(database, run) == {"preset": "second"}
