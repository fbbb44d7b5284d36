import asyncio
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from qedflow.core.clock import SystemClock
from qedflow.core.scheduling.broker import SharedBroker
from qedflow.core.scheduling.budget import Limit, Spend
from qedflow.core.scheduling.overlapping import SLOTS_VARIABLE, open_broker
from qedflow.core.scheduling.slots import Claim, Priority


def claim(problem="p", priority=Priority.WRITE, replicas=None, hold_for=60):
    replicas = replicas or {"a": 1}
    return Claim(problem=problem, priority=priority, replicas=replicas, max_tokens=1000, hold_for=hold_for)


async def test_overlapping_runs_share_slots_and_not_budgets(tmp_path, monkeypatch):
    monkeypatch.setenv(SLOTS_VARIABLE, str(tmp_path / "slots.db"))
    one, two, spent = (
        open_broker(tmp_path / f"{name}.db", SystemClock()) for name in ("one", "two", "spent")
    )
    terms = {
        "limits": (Limit(setting="s", scope="run", measure="tokens", amount=5000),),
        "per_token": Spend(tokens=1),
    }
    either = claim(replicas={"a": 1, "b": 1}).model_copy(update=terms)
    with closing(one), closing(two), closing(spent):
        spent.enrol("p", Spend(tokens=5000))
        async with one.hold(either) as first:
            async with two.hold(either) as second, spent.hold(either) as refused:
                assert (first.replica, second.replica, refused.replica) == ("a", "b", None)
                waiting = asyncio.create_task((third := one.hold(either)).__aenter__())
                assert not (await asyncio.wait([waiting], timeout=0.1))[0]
            assert (await waiting).replica == "b"
            await third.__aexit__(None, None, None)


async def test_brokers_that_share_a_file_never_exceed_the_slots(tmp_path):
    brokers = [SharedBroker(tmp_path / "broker.db", SystemClock()) for _ in range(3)]
    busy, peak = {"a": 0, "b": 0}, {"a": 0, "b": 0}

    async def call(broker):
        async with broker.hold(claim(replicas={"a": 2, "b": 1})) as grant:
            busy[grant.replica] += 1
            peak[grant.replica] = max(peak[grant.replica], busy[grant.replica])
            await asyncio.sleep(0.01)
            busy[grant.replica] -= 1

    await asyncio.gather(*(call(broker) for broker in brokers * 4))
    for broker in brokers:
        broker.close()
    assert peak == {"a": 2, "b": 1}


async def test_gate_checks_go_before_new_writing():
    order = []

    async def call(broker, priority):
        async with broker.hold(claim(priority=priority)):
            order.append(priority)

    with closing(SharedBroker(None, SystemClock())) as broker:
        async with broker.hold(claim()):
            calls = asyncio.gather(*(call(broker, priority) for priority in reversed(Priority)))
            await asyncio.sleep(0)
        await calls
    assert order == list(Priority)


async def test_a_cancelled_wait_gives_up_its_place():
    async def call(broker):
        async with broker.hold(claim()) as grant:
            return grant.replica

    with closing(SharedBroker(None, SystemClock())) as broker:
        async with broker.hold(claim()):
            waiting = asyncio.create_task(call(broker))
            await asyncio.sleep(0)
            waiting.cancel()
        assert await asyncio.wait_for(call(broker), 5) == "a"


async def test_a_grant_expires_if_its_holder_hangs():
    with closing(SharedBroker(None, SystemClock())) as broker:
        async with broker.hold(claim(hold_for=0.01)):
            await asyncio.sleep(0.02)
            async with asyncio.timeout(5), broker.hold(claim("q")) as grant:
                assert grant.replica == "a"


@pytest.mark.parametrize("intact", [0, 4096])
async def test_a_damaged_file_is_made_anew_once_and_still_shared(tmp_path, caplog, intact):
    path = tmp_path / "broker.db"
    with closing(SharedBroker(path, SystemClock())) as broker:
        broker.enrol("p", Spend())
    path.write_bytes(path.read_bytes()[:intact].ljust(path.stat().st_size, b"x"))
    with closing(SharedBroker(path, SystemClock())) as one, closing(SharedBroker(path, SystemClock())) as two:
        either = claim(replicas={"a": 1, "b": 1})
        async with asyncio.timeout(5), one.hold(either) as first, two.hold(either) as second:
            assert (first.replica, second.replica) == ("a", "b")
    assert caplog.text.count("is damaged") == 1


async def test_slots_and_spending_outlast_damage_under_a_live_broker(tmp_path):
    path, both = tmp_path / "broker.db", claim("q", replicas={"a": 1, "b": 1})
    limit = Limit(scope="run", measure="output_tokens", amount=5000, setting="budget.run.output_tokens")
    limited = both.model_copy(update={"limits": (limit,), "per_token": Spend(output_tokens=1)})
    with closing(SharedBroker(path, SystemClock())) as one, closing(SharedBroker(path, SystemClock())) as two:
        one.enrol("p", Spend(output_tokens=4500))
        async with asyncio.timeout(5), one.hold(claim()):
            with closing(sqlite3.connect(path)) as db, db:
                db.execute("UPDATE tickets SET claim = 'rubbish'")
            async with two.hold(both):
                assert (tmp_path / "broker.db.damaged").exists()
            async with one.hold(claim(replicas={"c": 1})), two.hold(limited) as grant:
                assert (grant.replica, grant.max_tokens) == ("b", 500)


@pytest.mark.slow
async def test_a_killed_process_frees_its_slots(tmp_path):
    program = f"""
import asyncio, os, pathlib
from qedflow.core.scheduling.broker import SharedBroker
from qedflow.core.clock import SystemClock
from qedflow.core.scheduling.overlapping import SLOTS_VARIABLE, open_broker
from qedflow.core.scheduling.slots import Claim
async def main():
    broker = SharedBroker(pathlib.Path("broker.db"), SystemClock())
    async with broker.hold(Claim.model_validate_json({claim().model_dump_json()!r})):
        os._exit(7)
asyncio.run(main())
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 7
    with closing(SharedBroker(tmp_path / "broker.db", SystemClock())) as broker:
        async with asyncio.timeout(20), broker.hold(claim("q")) as grant:
            assert grant.replica == "a"
