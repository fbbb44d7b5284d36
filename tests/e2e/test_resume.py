import json
import os
import shlex
import subprocess
import sys
import time
import uuid
from contextlib import closing

import pytest
from recorded import Recorded
from running import (
    PLAIN,
    assert_log_equals_served,
    qedflow,
    results,
    token_log,
    write_problems,
)
from simulation import Simulator
from typer.testing import CliRunner

from qedflow.cli.main import make_app
from qedflow.core.clock import Deadline, SystemClock
from qedflow.core.config.loading import load_settings, variables_in_force
from qedflow.core.config.own_start import remember_start
from qedflow.core.config.reloading import current_settings
from qedflow.core.errors import ConfigError, InputError
from qedflow.core.gate.screening import SCREENING
from qedflow.core.output.folder import OutputFolder
from qedflow.core.output.manifest import Manifest
from qedflow.core.scheduling.broker import SharedBroker
from qedflow.core.scheduling.budget import Limit, Spend
from qedflow.core.scheduling.slots import Claim
from qedflow.flows.prefect.host import PARENT_VARIABLE
from qedflow.flows.run.closing import SharedSpending, close_problems
from qedflow.flows.run.opening import open_folder, start_journals
from qedflow.reports.data.view import RunView

RUN = ("run", "problems.json", "--out", "out")
ENDPOINT = '[endpoints.default]\nbase_url = "http://127.0.0.1:1/v1"\nmodel = "m"\n'


@pytest.fixture
def simulator():
    with Simulator(latency=0, fates={"*": {"solved_in": 1}}) as simulator:
        yield simulator


def calls(simulator, problem, task="r1/solve"):
    return sum((row["problem"], row["task"]) == (problem, task) for row in simulator.served())


@pytest.mark.slow
def test_a_changed_problem_is_refused_until_restarted_and_its_tokens_stay_in_the_log(tmp_path, simulator):
    environment, out = simulator.env | PLAIN, tmp_path / "out"
    problems = write_problems(tmp_path, "same", "a b")
    assert qedflow(tmp_path, *RUN, env=environment)[0] == 0
    before = results(out)

    code, output = qedflow(tmp_path, *RUN, "--strategy", "another", env=environment)
    assert code == 2 and "strategy (rlcr, now another)" in output and "--restart same" in output
    problems.write_text(problems.read_text().replace("claim 1", "another claim"))
    code, output = qedflow(tmp_path, *RUN, env=environment)
    assert code == 2 and "statement" in output and "--restart 'a b'" in output
    assert results(out) == before

    assert qedflow(tmp_path, *RUN, "--restart", "a b", env=environment)[0] == 0
    assert (calls(simulator, "same"), calls(simulator, "a b")) == (1, 2)
    (aside,) = (out / "state" / "set-aside").iterdir()
    assert {".tex", ".pdf", OutputFolder(out).journal("x").suffix} <= {p.suffix for p in aside.iterdir()}
    assert results(out)["a b"]["answer"] == "accepted"
    assert_log_equals_served(out, simulator)


@pytest.mark.slow
def test_nothing_is_called_on_a_real_endpoint_after_a_simulated_one_or_past_the_deadline_until_extended(
    tmp_path, simulator, monkeypatch
):
    environment, folder = simulator.env | PLAIN, OutputFolder(tmp_path / "out")
    simulator.add_fault("rejected", role="review", count=1)
    problems = write_problems(tmp_path, "p")
    assert qedflow(tmp_path, *RUN, env=environment)[0] == 1
    served = len(simulator.served())
    with monkeypatch.context() as patch:
        patch.setattr("qedflow.simulator.server.SIMULATOR_NAME", "a-real-server")
        code, output = qedflow(tmp_path, *RUN, env=environment)
    assert code == 2 and "holds a simulated run" in output and len(simulator.served()) == served

    past = Deadline.starting(time.time() - 7200, 3600)
    folder.write_manifest(folder.read_manifest().model_copy(update={"deadline": past}))
    code, output = qedflow(tmp_path, *RUN, "--restart", "p", env=environment)
    assert code == 2 and "--extend" in output and not folder.set_aside.exists()
    _, output = qedflow(tmp_path, *RUN, "--deadline", "48h", env=environment)
    assert "--extend" in output and folder.read_manifest().deadline == past
    assert len(simulator.served()) == served

    problems.unlink()
    asked_at = time.time()
    assert qedflow(tmp_path, "resume", "out", "--extend", "2h", env=environment)[0] == 0
    deadline = folder.read_manifest().deadline
    assert deadline.started_at == past.started_at
    assert asked_at <= deadline.ends_at - 7200 <= time.time()
    assert results(folder.root)["p"]["answer"] == "accepted"
    assert (calls(simulator, "p"), calls(simulator, "p", "r1/review")) == (1, 2)


@pytest.mark.slow
def test_a_contest_retries_a_failed_problem_by_itself(tmp_path, simulator):
    simulator.add_fault("rejected", role="review", count=1)
    write_problems(tmp_path, "p")
    assert qedflow(tmp_path, *RUN, "--contest", env=simulator.env | PLAIN)[0] == 0
    assert results(tmp_path / "out")["p"]["answer"] == "accepted"
    reviews = [row["outcome"] for row in token_log(tmp_path / "out") if row["task"] == "r1/review"]
    assert reviews == ["rejected", "ok"] and calls(simulator, "p") == 1


@pytest.mark.slow
def test_a_folder_from_elsewhere_gets_no_call_and_no_file_until_it_is_trusted(tmp_path, simulator):
    simulator.add_fault("rejected", role="review", count=1)
    write_problems(tmp_path, "p")
    assert qedflow(tmp_path, *RUN, env=simulator.env | PLAIN)[0] == 1
    served, folder = len(simulator.served()), OutputFolder(tmp_path / "out")
    folder.write_manifest(folder.read_manifest().model_copy(update={"run_id": uuid.uuid4().hex}))
    key = {name: value for name, value in simulator.env.items() if name == "QEDFLOW_API_KEY"}
    code, output = qedflow(tmp_path, "resume", "out", env=key)
    assert code == 2 and "endpoints.default.base_url" in output and "--trust" in output
    past = Deadline.starting(time.time() - 7200, 3600)
    for deadline in (past, folder.read_manifest().deadline):  # A Retry, with and without time left.
        folder.write_manifest(folder.read_manifest().model_copy(update={"deadline": deadline}))
        script = "import socket, qedflow.flows.problem.process as it; it.main(socket.socket(), 'out', 'p')"
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=os.environ | key, check=True)
        assert results(folder.root)["p"]["state"] == "failed"
        assert "--trust" in results(folder.root)["p"]["reason"]
    assert len(simulator.served()) == served

    assert qedflow(tmp_path, "resume", "out", "--trust", env=key)[0] == 0
    assert results(folder.root)["p"]["answer"] == "accepted"
    code, output = qedflow(tmp_path, "resume", "out", "--restart", "p", env=key)
    assert code == 2 and "input = " in output and "base_url" not in output


def started(config, text, environ=None, **flags):
    config.write_text(text)
    settings = load_settings(config, environ or {}, flags)
    manifest = Manifest(
        run_id="r",
        deadline=Deadline.starting(0, 3600),
        input=config.parent,
        problems=(),
        config=config,
        variables=variables_in_force(config, environ or {}, flags),
        overrides=flags,
        settings=settings.model_dump(mode="json"),
    )
    remember_start(manifest, settings, config)
    return Manifest.model_validate(json.loads(manifest.model_dump_json()))


def test_a_retry_reads_the_edited_file_and_keeps_the_flags_and_the_export_policy(tmp_path):
    config = tmp_path / "qedflow.toml"
    manifest = started(config, ENDPOINT + 'api_key = "old"', run={"contest": True})
    config.write_text(ENDPOINT.replace(":1/", ":2/") + 'api_key = "new"\n[run]\nexport = "draft"')
    settings = current_settings(manifest, {})
    assert settings.endpoints["default"].base_url == ("http://127.0.0.1:2/v1",)
    assert settings.endpoints["default"].api_key.get_secret_value() == "new"
    assert settings.run.contest and settings.run.export == "accepted"


def test_a_folder_that_left_its_file_behind_keeps_its_settings_and_takes_its_key_from_a_variable(tmp_path):
    config = tmp_path / "qedflow.toml"
    text = ENDPOINT + 'api_key_env = "MY_KEY"\n[rlcr]\nmax_rounds = 7\n[budget.run]\ntokens = 1000'
    manifest = started(config, text, {"MY_KEY": "first"})
    config.unlink()
    settings = current_settings(manifest, {"MY_KEY": "second"})
    assert (settings.rlcr.max_rounds, settings.budget.run.tokens) == (7, 1000)
    assert settings.endpoints["default"].api_key.get_secret_value() == "second"


def test_a_budget_that_came_from_a_variable_outlives_the_variable(tmp_path):
    config = tmp_path / "qedflow.toml"
    manifest = started(config, ENDPOINT, {"QEDFLOW_BUDGET__RUN__TOKENS": "1000"})
    assert current_settings(manifest, {}).budget.run.tokens == 1000
    config.write_text(ENDPOINT + "[budget.problem]\ntokens = 500")
    budget = current_settings(manifest, {}).budget
    assert (budget.run.tokens, budget.problem.tokens) == (1000, 500)
    assert current_settings(manifest, {"QEDFLOW_BUDGET__RUN__TOKENS": "2000"}).budget.run.tokens == 2000


def test_a_budget_from_the_file_stays_until_the_file_gives_another(tmp_path):
    config = tmp_path / "qedflow.toml"
    manifest = started(config, ENDPOINT + "[budget.run]\ntokens = 1000")
    config.write_text(ENDPOINT)
    assert current_settings(manifest, {}).budget.run.tokens == 1000
    config.write_text(ENDPOINT + "[budget.run]\ntokens = 2000")
    assert current_settings(manifest, {}).budget.run.tokens == 2000


def test_a_kept_budget_in_dollars_that_has_lost_its_prices_is_explained(tmp_path):
    config = tmp_path / "qedflow.toml"
    manifest = started(config, ENDPOINT + "prices = {input = 1, output = 2}\n[budget.run]\nusd = 5")
    config.write_text(ENDPOINT)
    with pytest.raises(ConfigError, match=r"qedflow.toml: the run keeps its budget.*default.prices"):
        current_settings(manifest, {})


def test_variables_keep_their_rank_in_another_shell_and_yield_to_those_set_there(tmp_path, monkeypatch):
    config = tmp_path / "qedflow.toml"
    environ = {"QEDFLOW_BASE_URL": "http://127.0.0.1:1", "QEDFLOW_MODEL": "m", "QEDFLOW_GATE__PASSES": "7"}
    environ |= {"QEDFLOW_LITERATURE__PAPERS": "papers", "QEDFLOW_ENDPOINTS__DEFAULT__SLOTS": "3"}
    manifest = started(config, "gate.passes = 2", environ)
    monkeypatch.chdir(tmp_path.parent)
    assert current_settings(manifest, {}).model_dump(mode="json") == manifest.settings
    settings = current_settings(manifest, {"QEDFLOW_GATE": '{"passes": 9}', "QEDFLOW_MODEL": "n"})
    assert (settings.gate.passes, settings.endpoints["default"].model) == (9, "n")
    config.write_text('endpoints.default.model = "mended"')
    assert current_settings(manifest, {}).endpoints["default"].model == "mended"


def test_without_a_file_the_preset_does_not_undo_a_variable(tmp_path):
    manifest = started(tmp_path / "qedflow.toml", ENDPOINT, {"QEDFLOW_GATE__PASSES": "7"}, preset="smoke")
    manifest.config.unlink()
    assert current_settings(manifest, {}).model_dump(mode="json") == manifest.settings


def test_no_secret_is_kept_with_the_variables(tmp_path):
    environ = {
        "QEDFLOW_API_KEY": "hunter2",
        "QEDFLOW_PASSWORD": "hunter2",
        "QEDFLOW_BASE_URL": "http://me:hunter2@127.0.0.1:1",
        "QEDFLOW_ENDPOINTS__A": '{"base_url": "http://127.0.0.1:1", "model": "m", "api_key": "hunter2"}',
        "QEDFLOW_ENDPOINTS__DEFAULT__API_KEY": "hunter2",
    }
    manifest = started(tmp_path / "qedflow.toml", ENDPOINT, environ)
    assert "hunter2" not in manifest.model_dump_json()
    assert current_settings(manifest, {}).endpoints["a"].model == "m"


@pytest.fixture
def start(monkeypatch):
    """A command in this process, up to where work would begin. It gives the order."""
    orders = []

    def open_only(order, warnings, *_):
        start.told = " ".join(warnings)
        with order.folder.run_lock():
            start_journals(order, *open_folder(order), order.started_at)
        orders.append(order)

    def start(*arguments, env=None):
        assert not CliRunner().invoke(make_app(), arguments, env=env, catch_exceptions=False).exit_code
        return orders[-1]

    for command in ("run", "resume"):
        monkeypatch.setattr(f"qedflow.cli.{command}.carry_out", open_only)
        monkeypatch.setattr(f"qedflow.cli.{command}.EarlySignals", lambda contest: None)
    return start


@pytest.mark.slow
def test_every_resume_keeps_the_selection_and_the_variables_until_run_gives_others(tmp_path, start, caplog):
    write_problems(tmp_path, "a", "b")
    (tmp_path / "qedflow.toml").write_text(ENDPOINT)
    start(*RUN)
    start(*RUN, "--only", "b", env={"QEDFLOW_GATE__PASSES": "7"})
    for _ in range(2):
        order = start("resume", "out")
        assert ([problem.id for problem in order.problems], order.settings.gate.passes) == (["b"], 7)
    start(*RUN)
    assert "not now: QEDFLOW_GATE__PASSES" in caplog.text
    assert len(start("resume", "out").problems) == 2


def test_resume_keeps_the_old_statement_and_says_so_until_a_restart_takes_the_corrected_one(tmp_path, start):
    problems, env = (
        write_problems(tmp_path, "a", "b"),
        {"QEDFLOW_BASE_URL": "http://127.0.0.1:1/v1", "QEDFLOW_MODEL": "m"},
    )
    start(*RUN, env=env)
    start("resume", "out")
    assert not start.told
    problems.write_text(problems.read_text().replace("claim", "the corrected claim"))

    def statements(*flags):
        start("resume", "out", *flags)
        return [
            p.state.opening.problem.latex for p in RunView(OutputFolder(tmp_path / "out")).problems.values()
        ]

    assert statements() == ["Prove claim 0.", "Prove claim 1."]
    assert "keeps the old statement of 'a', 'b'" in start.told and "--restart a --restart b" in start.told
    after = ["Prove the corrected claim 0.", "Prove claim 1."]
    assert statements("--restart", "a") == after and "'a' restarts on its new statement" in start.told
    write_problems(tmp_path, "c")
    assert statements("--restart", "b") == after and "no longer has it" in start.told
    problems.unlink()
    assert statements("--restart", "b") == after and "is gone" in start.told
    problems.write_text('{"problems": [')
    with pytest.raises(InputError):
        statements("--restart", "b")
    assert statements() == after


def test_resume_takes_another_file_only_when_it_is_named(tmp_path, start, monkeypatch):
    write_problems(tmp_path, "p")
    out = str(start(*RUN, env={"QEDFLOW_BASE_URL": "http://127.0.0.1:1", "QEDFLOW_MODEL": "m"}).folder.root)
    (tmp_path / "other").mkdir()
    (tmp_path / "other/qedflow.toml").write_text("gate.panel = false")
    monkeypatch.chdir("other")
    named = {"QEDFLOW_CONFIG": "qedflow.toml"}
    assert start("resume", out).settings.gate.panel
    assert start("resume", out, env=named | {PARENT_VARIABLE: "started-by-serve"}).settings.gate.panel
    assert not start("resume", out, env=named).settings.gate.panel


@pytest.mark.parametrize("late", [False, True])
async def test_the_advice_for_a_damaged_journal_works_as_printed(tmp_path, start, late):
    problems = write_problems(tmp_path, "sound", "it's $1")
    folder = start("run", "problems.json", "--out", "my out").folder
    if late:
        past = Deadline.starting(time.time() - 7200, 3600)
        folder.write_manifest(folder.read_manifest().model_copy(update={"deadline": past}))
    stem = folder.read_manifest().problems[1].stem
    folder.journal(stem).write_bytes(b"rubbish" * 999)
    view = RunView(folder)
    await close_problems(view, [view.problems[stem]], SystemClock())
    advice = shlex.split(results(folder.root)["it's $1"]["reason"].partition(": qedflow ")[2])

    moved = problems.rename(tmp_path / "moved.json")
    with pytest.raises(InputError, match=r"problems\.json is gone"):
        start(*advice)
    with pytest.raises(InputError, match="has no problem 'absent'"):
        start(*advice, "--restart", "absent")
    moved.rename(problems)
    start(*advice)
    assert RunView(folder).problems[stem].state.opening.problem.latex == "Prove claim 1."
    assert [path.read_bytes()[:7] for path in folder.set_aside.glob("*/*.db")] == [b"rubbish"]


async def test_what_ended_problems_and_screening_spent_still_counts_when_the_broker_is_made_anew(tmp_path):
    run, clock = Recorded(tmp_path / "out", "ended"), SystemClock()
    run.call("ended", "r1/solve", tokens=(100, 0, 4000))
    run.call(SCREENING, "screening/pair", tokens=(100, 0, 500))
    spending = SharedSpending(RunView(run.folder), clock)
    run.folder.broker.write_bytes(b"rubbish" * 999)
    limits = (Limit(scope="run", measure="output_tokens", amount=5000, setting="budget.run.output_tokens"),)
    terms = {"max_tokens": 1000, "per_token": Spend(output_tokens=1), "limits": limits, "hold_for": 60}
    with closing(SharedBroker(run.folder.broker, clock)) as broker:
        broker.enrol("live", Spend())
        spending.keep_fresh()
        async with broker.hold(Claim(problem="live", priority=0, replicas={"a": 1}, **terms)) as grant:
            assert grant.max_tokens == 500


@pytest.mark.slow
def test_a_run_with_a_real_referee_and_a_simulated_worker_resumes(tmp_path, simulator):
    settings = load_settings(None, simulator.env | PLAIN, {}).model_dump(mode="json")
    run = Recorded(tmp_path / "out", "p", simulated=True, **settings)
    run.call(SCREENING, "screening/referee")
    run.call("p", "r1/solve", simulated=True)
    code, output = qedflow(tmp_path, "resume", "out", env=simulator.env | PLAIN)
    assert code == 0 and run.folder.read_manifest().simulated, output
