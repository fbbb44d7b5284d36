"""Slots, back-off, prefix order and the time left; and each strategy killed in mid-flight."""

import asyncio
import math
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, asynccontextmanager

import pytest
from faults import Ledger, answers, await_accepted, calls, kill, process_of
from running import PLAIN, Command, qedflow, token_log, wait_for, write_problems
from scripted_model import ScriptedModel, scripted_bench
from simulation import Simulator

from qedflow.core.chat import Load, Message, Outcome, Request, StreamProgress
from qedflow.core.clock import SystemClock
from qedflow.core.config.settings import Endpoint, Retries, Timeouts
from qedflow.core.errors import OutOfTimeError
from qedflow.core.journal.records import Attempt, Stop
from qedflow.core.scheduling.broker import SharedBroker
from qedflow.core.scheduling.slots import Grant, Priority
from qedflow.evals.rehearsal.virtual_time import VirtualClock, run_in_virtual_time
from qedflow.serving.client.call import Call
from qedflow.serving.client.prefixes import Prefixes
from qedflow.serving.client.replicas import LONGEST_BACK_OFF, ReplicaPool
from qedflow.serving.transport.http import HttpTransport
from qedflow.serving.transport.metrics import read_load

URL = "http://127.0.0.1:1/v1"
LIGHT = {"passes": 1} | dict.fromkeys(("citations", "sanity", "exposition", "partial", "screening"), False)


def request_for(task, role):
    messages = (Message(role="user", content="Prove it."),)
    return Request(problem="p", task=task, role=role, messages=messages, max_tokens=9999)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


@pytest.mark.slow
async def test_the_simulator_queues_beyond_its_slots_and_says_so_as_sglang_does():
    def send(task):
        request = request_for(task, "solve")
        return asyncio.create_task(transport.send(endpoint, simulator.url, request, StreamProgress()))

    with Simulator(latency=0, slots=1, api_key="k", faults=[{"kind": "stall", "task": "first"}]) as simulator:
        endpoint = simulator.endpoint.model_copy(update={"rented": True})
        async with aclosing(HttpTransport(Timeouts(), SystemClock())) as transport:
            assert (await transport.describe(endpoint, simulator.url)).slots == 1
            sent = {}
            for task in ("first", "leaves", "second", "third"):
                sent[task] = send(task)
                await until(lambda: sum(bool(row["model"]) for row in simulator.served()) == len(sent))
            assert await transport.load(endpoint, simulator.url) == Load(running=1, queued=3)
            sent["leaves"].cancel()
            await until(lambda: simulator.served()[1]["ended_at"])
            sent["first"].cancel()
            assert (await sent["second"]).outcome is (await sent["third"]).outcome is Outcome.OK
            assert await transport.load(endpoint, simulator.url) == Load()
    first, leaves, second, third = simulator.served()
    assert leaves["running_at"] is None
    assert first["ended_at"] <= second["running_at"] and second["ended_at"] <= third["running_at"]


@pytest.mark.slow
def test_slots_fill_are_never_exceeded_and_pass_from_finished_and_killed_problems_to_the_open_one(tmp_path):
    def stalled():
        rows = [row for replica in replicas for row in replica.served()]
        return Counter(row["problem"] for row in rows if row["outcome"] == "stall" and not row["ended_at"])

    options = {"latency": 0.2, "slots": 2, "fates": {"easy": {"solved_in": 1}, "*": {}}}
    options["faults"] = [{"kind": "stall", "problem": "doomed", "count": 1}]
    problems, out = write_problems(tmp_path, "easy", "doomed", "open"), tmp_path / "out"
    with Simulator(**options) as one, Simulator(**options) as other:
        replicas = (one, other)
        environment = one.env | PLAIN | {"QEDFLOW_BASE_URL": f"{one.url},{other.url}"}
        environment |= {"QEDFLOW_RUN__STRATEGY": "portfolio", "QEDFLOW_ENDPOINTS__DEFAULT__RENTED": "true"}
        with Command(tmp_path, "run", problems, "--out", out, env=environment) as run:
            await_accepted(out, "easy")
            for replica in replicas:
                replica.add_fault("stall", problem="open")
            wait_for(lambda: stalled().total() == 4, "the two open problems to hold every slot")
            assert set(stalled()) == {"doomed", "open"}
            for replica in replicas:
                replica.add_fault("rejected", problem="doomed")  # So that its restart gets nowhere.
            kill(process_of(run, out, "doomed"))
            wait_for(lambda: stalled() == {"open": 4}, "the last problem to hold every slot")
        assert [replica.peak_concurrency() for replica in replicas] == [2, 2]


@pytest.mark.slow
def test_each_strategy_survives_sigkill_in_mid_flight_and_repeats_no_finished_call(tmp_path):
    def kill_and_resume(strategy, role, after):
        folder = tmp_path / strategy
        folder.mkdir()
        arguments = ("run", write_problems(folder, "p"), "--out", "out", "--strategy", strategy)
        with Simulator(latency=0, fates={"*": {"solved_in": 1}}) as simulator:
            simulator.add_fault("stall", role=role, after=after)
            environment = simulator.env | PLAIN | {"QEDFLOW_POPULATION": '{"width": 2, "size": 2}'}
            with Command(folder, *arguments, env=environment):
                wait_for(lambda: calls(simulator, "p", outcome="stall"), f"{strategy} to be in mid-flight")
            ledger = Ledger(folder / "out", simulator)
            ledger.note(all_dead=True)
            assert answers(folder / "out") == {"p": "blank"}
            simulator.clear_faults()
            code, output = qedflow(folder, "resume", "out", env=environment)
            assert code == 0 and answers(folder / "out") == {"p": "accepted"}, output
            ledger.assert_nothing_lost()
            assert any(row["outcome"] == "lost" for row in token_log(folder / "out"))

    moments = [
        ("oneshot", "referee", 0),
        ("population", "review", 1),
        ("decompose", "lemma", 2),
        ("portfolio", "review", 0),
    ]
    with ThreadPoolExecutor(len(moments)) as pool:
        for done in [pool.submit(kill_and_resume, *moment) for moment in moments]:
            done.result()


class Gauges:
    """A server that shows this load until it eases, and a clock that moves only when slept on."""

    def __init__(self, load, eases_at):
        self.time, self.asked = 0.0, 0
        self._load, self._eases_at = load, eases_at
        self.pool = ReplicaPool(Endpoint(base_url=URL, model="m"), 0, self, Retries(), self)

    def now(self):
        return self.time

    async def sleep(self, seconds):
        self.time += seconds

    async def load(self, endpoint, replica):
        self.asked += 1
        return self._load if self.time < self._eases_at else Load(running=1)


@pytest.mark.parametrize("load", [Load(running=8, queued=1), Load(running=8, kv_usage=0.9)])
async def test_it_backs_off_from_a_queue_or_a_full_kv_pool_until_that_eases(load):
    server = Gauges(load, eases_at=300)
    await server.pool.back_off(URL)
    assert 300 <= server.time <= 390


@pytest.mark.parametrize("load", [None, Load(running=64, kv_usage=0.8), Load(queued=3, kv_usage=0.99)])
async def test_a_silent_a_merely_busy_or_an_idle_server_causes_no_wait_and_is_asked_once(load):
    server = Gauges(load, eases_at=300)
    await asyncio.gather(*(server.pool.back_off(URL) for _ in range(10)))
    assert (server.time, server.asked) == (0, 1)


async def test_another_tenants_queue_cannot_starve_the_run():
    server = Gauges(Load(running=8, queued=50), eases_at=10 * LONGEST_BACK_OFF)
    await server.pool.back_off(URL)
    assert LONGEST_BACK_OFF <= server.time <= LONGEST_BACK_OFF + 90


@pytest.mark.parametrize("rented", [True, False])
async def test_only_a_rented_endpoint_is_asked_for_its_load_before_an_attempt(tmp_path, rented):
    class Watched(ScriptedModel):
        async def load(self, endpoint, replica):
            events.append("load")
            return Load()

    def note(request):
        events.append(request.role)

    events = []
    endpoints = {"default": {"rented": rented}}
    bench = scripted_bench(tmp_path, run={"strategy": "oneshot"}, gate=LIGHT, endpoints=endpoints)
    bench.transport = Watched()
    bench.transport.script = {"*": note}
    assert (await bench.work()).stop is Stop.ACCEPTED
    assert (events[0] == "load") == rented == ("load" in events)


def test_the_load_is_read_from_a_real_servers_metrics(public_data):
    idle = (public_data / "sglang/metrics.txt").read_text()
    assert read_load(idle) == Load()
    busy, values = idle, {"num_running_reqs": 7, "num_queue_reqs": 2, "token_usage": 0.4, "mamba_usage": 0.9}
    for name, value in (values | {"prealloc_full_token_usage": 1, "num_grammar_queue_reqs": 9}).items():
        busy = re.sub(rf"(?m)^(sglang:{name}{{.*}}) \S+$", rf"\1 {value}", busy)
    second_rank = busy.replace('tp_rank="0"', 'tp_rank="1"')
    assert read_load(busy) == read_load(busy + second_rank) == Load(running=7, queued=2, kv_usage=0.9)


@pytest.mark.parametrize(
    "text", ["", "<html>Not found</html>", "sglang:num_queue_reqs{a=", "sglang:num_queue_reqs NaN"]
)
def test_what_is_not_metrics_tells_no_load(text):
    assert read_load(text) is None


class Readers:
    """Requests that hold their turn until a test gives each its first token, or ends it."""

    def __init__(self, *names):
        self.turns, prefixes = {}, Prefixes()

        async def read(number, name):
            async with prefixes.turn(name) as self.turns[number]:
                await asyncio.Future()

        self.tasks = [asyncio.create_task(read(*each)) for each in enumerate(names)]

    async def under_way(self):
        for _ in range(20):
            await asyncio.sleep(0)
        return {number: turn.replica for number, turn in self.turns.items()}

    async def aclose(self):
        for task in self.tasks:
            task.cancel()
        await asyncio.wait(self.tasks)


async def test_two_readers_of_a_prefix_go_in_turn_and_the_rest_follow_together_on_their_replica():
    async with aclosing(Readers("a", "a", "a", "a", "b", None)) as readers:
        assert await readers.under_way() == {0: None, 4: None, 5: None}
        readers.turns[0].prefilled("east")
        assert await readers.under_way() == {0: None, 1: "east", 4: None, 5: None}
        readers.turns[1].prefilled("east")
        assert await readers.under_way() == {0: None, 1: "east", 2: "east", 3: "east", 4: None, 5: None}


async def test_a_reader_that_fails_or_moves_to_another_replica_warms_no_cache_for_the_rest():
    async with aclosing(Readers(*"aaaaa")) as readers:
        await readers.under_way()
        readers.tasks[0].cancel()
        assert await readers.under_way() == {0: None, 1: None}
        readers.turns[1].prefilled("east")
        await readers.under_way()
        readers.turns[2].prefilled("west")
        assert await readers.under_way() == {0: None, 1: None, 2: "east", 3: "west"}


async def after_calls_of_100_seconds(root, strategy, script=None, **gate):
    bench = scripted_bench(root, script, run={"strategy": strategy}, gate=LIGHT | gate)
    where = {"number": 1, "model": "m", "endpoint_name": "default", "replica": URL, "outcome": Outcome.OK}
    async with bench.desk() as desk:
        await desk.recorder.commit(
            [
                Attempt(key=f"{role}{n}@1", task=f"{role}{n}", role=role, started_at=0, at=100, **where)
                for role in ("solve", "review")
                for n in range(4)
            ]
        )
    return bench


async def test_no_call_starts_if_calls_like_it_took_longer_than_is_left(tmp_path):
    async def call(role, seconds_left):
        desk.time_budget.ends_at = desk.clock.now() + seconds_left
        await desk.client.call(Call(request_for(f"new-{role}", role), "default", Priority.GATE, str))

    bench = await after_calls_of_100_seconds(tmp_path, "oneshot")
    async with bench.desk() as desk:
        with pytest.raises(OutOfTimeError, match="new-review"):
            await call("review", 90)
        assert not bench.requests
        await call("scope", 90)
        await call("review", 190)
    assert [request.task for request in bench.requests] == ["new-scope", "new-review"]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["oneshot", "population", "decompose", "portfolio"])
async def test_no_attempt_starts_without_time_to_write_review_and_gate_it(tmp_path, strategy):
    bench = await after_calls_of_100_seconds(tmp_path, strategy)
    status = await bench.work(590)
    assert status.stop is Stop.DEADLINE and "--extend" in status.reason and not bench.requests
    assert (await bench.work(690)).stop is Stop.ACCEPTED


async def test_near_the_deadline_the_search_starts_at_full_width(tmp_path):
    script = {"*/solve": lambda _: until(lambda: len(bench.requests) >= 3)}
    bench = await after_calls_of_100_seconds(tmp_path, "portfolio", script)
    assert (await bench.work(900)).stop is Stop.ACCEPTED
    assert [request.role for request in bench.requests[:3]] == ["solve"] * 3


@pytest.mark.parametrize(("deadline", "share"), [(3000, math.inf), (86_400, 3000)])
def test_a_slow_first_attempt_is_joined_by_others_after_a_tenth_of_the_time(
    tmp_path, monkeypatch, deadline, share
):
    async def work():
        began, starts = asyncio.get_running_loop().time(), []

        async def slow(request):
            starts.append(asyncio.get_running_loop().time() - began)
            await asyncio.sleep(1000)

        bench = scripted_bench(tmp_path, {"*/solve": slow}, run={"strategy": "portfolio"}, gate=LIGHT)
        bench.ports = {"share_ends_at": VirtualClock().now() + share}
        assert (await bench.work(deadline)).stop is Stop.ACCEPTED
        return starts

    monkeypatch.setattr("workbench.SystemClock", VirtualClock)
    assert run_in_virtual_time(work()) == pytest.approx([0, 300, 300], abs=5)


class OtherBroker(SharedBroker):
    """Like a pool's, it has a ``hold`` of its own."""

    @asynccontextmanager
    async def hold(self, claim):
        yield Grant(replica=next(iter(claim.replicas)), max_tokens=claim.max_tokens)


@pytest.mark.parametrize("broker", [SharedBroker, OtherBroker])
def test_a_search_starts_no_more_attempts_while_its_reviews_queue(tmp_path, monkeypatch, broker):
    class QueuingReviews(ScriptedModel):
        async def send(self, endpoint, replica, request, progress):
            if request.role == "review":
                await asyncio.Event().wait()
            return await super().send(endpoint, replica, request, progress)

    async def work():
        endpoints = {"default": {"rented": True, "slots": 64}}
        bench = scripted_bench(tmp_path, run={"strategy": "portfolio"}, gate=LIGHT, endpoints=endpoints)
        bench.transport = QueuingReviews()
        await bench.work(600)
        return Counter(request.role for request in bench.requests)

    monkeypatch.setattr("workbench.SystemClock", VirtualClock)
    monkeypatch.setattr("workbench.SharedBroker", broker)
    roles = run_in_virtual_time(work())
    assert 2 <= roles["solve"] == roles["review"] <= 8


@pytest.mark.parametrize(("seconds", "hurried"), [(900, True), (1900, False)])
async def test_a_hurried_gate_runs_its_checks_side_by_side_and_is_no_easier(tmp_path, seconds, hurried):
    script = {"oneshot/solve": "<manuscript>Simulated ground truth: out of scope.</manuscript>"}
    bench = await after_calls_of_100_seconds(tmp_path, "oneshot", script, sanity=True, screening=True)
    assert (await bench.work(seconds)).stop is Stop.EXHAUSTED and bench.entry.answer == "blank"
    roles = {request.role for request in bench.requests}
    assert {"referee", "scope"} <= roles and ("sanity" in roles) == ("plant" in roles) == hurried


@pytest.mark.slow
async def test_a_decomposition_leaves_enough_of_the_budget_for_the_partial_result(tmp_path):
    bench = scripted_bench(
        tmp_path,
        options={"fates": {"*": {"partial": True}}},
        run={"strategy": "decompose"},
        gate=LIGHT | {"partial": True},
        decompose={"attempts": 50},
        budget={"problem": {"output_tokens": 500}},
        sampling={"max_tokens": 10},
    )
    assert (await bench.work()).stop is Stop.BUDGET and bench.entry.answer == "partial"
