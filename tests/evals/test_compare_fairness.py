"""A comparison must not credit, charge or pair the wrong cell."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from recorded import ENDPOINT, START, Recorded
from tallies import run_of

from qedflow.core.errors import ConfigError
from qedflow.core.journal.records import Status, Stop
from qedflow.core.output.folder import OutputFolder
from qedflow.evals.comparison.experiment import read_experiment
from qedflow.evals.comparison.summary import summarise
from qedflow.evals.comparison.tally import tally
from qedflow.evals.comparison.traits import Traits
from qedflow.flows.run.series import Series, SeriesTiming, SeriesTimings

HOUR = 3600


def experiment(tmp_path, factors, a='model = "kimi"', b='model = "gpt"'):
    (tmp_path / "p.tex").write_text("Prove it.")
    url = f'base_url = "{ENDPOINT["base_url"]}"'
    tables = f'[roles.grade]\nendpoint = "a"\n[endpoints.a]\n{url}\n{a}\n[endpoints.b]\n{url}\n{b}'
    (tmp_path / "e.toml").write_text(f'[experiment]\nproblems = "p.tex"\n{factors}\n{tables}')
    return read_experiment(tmp_path / "e.toml", None, {})


def compared(*arguments, **endpoints):
    cells = experiment(*arguments, **endpoints).cells
    return summarise(
        "t", {c.name: [replace(run_of([1]), traits=Traits.of(c.settings, (), 60))] for c in cells}
    )


def rented_run(out, down, status):
    """It worked for an hour at $8, and a resume has put its deadline back by ``down``."""
    endpoint = ENDPOINT | {"rented": True, "gpus": 8, "gpu_hour_usd": 1}
    run = Recorded(out / "runs" / "r.1", "p", endpoints={"default": endpoint}, run={"deadline": "30h"})
    run.call("p", "r1/solve", after=status.at - START)
    run.append("p", status)
    manifest = run.folder.read_manifest()
    deadline = manifest.deadline.model_copy(update={"ends_at": manifest.deadline.ends_at + down})
    run.folder.write_manifest(manifest.model_copy(update={"deadline": deadline}))
    OutputFolder(out).state.mkdir()
    return run


@pytest.mark.parametrize("last_step", [1, 49])
def test_rent_is_for_the_time_worked_whether_the_downtime_came_before_or_after(tmp_path, last_step):
    run = rented_run(tmp_path, 48 * HOUR, Status(at=START + last_step * HOUR))
    timings = SeriesTimings(runs={"r.1": SeriesTiming(seconds=HOUR, finished=True)})
    (tmp_path / "state" / "series.json").write_text(timings.model_dump_json())
    assert tally(run.root, None).usd == pytest.approx(8)


@pytest.mark.parametrize(("stop", "left"), [(Stop.DEADLINE, 0), (Stop.CANCELLED, 1)])
def test_losing_the_series_file_gives_no_run_more_time(tmp_path, stop, left):
    run = rented_run(tmp_path, 48 * HOUR, Status(stop=stop, at=START + 49 * HOUR))
    assert len(Series(OutputFolder(tmp_path), print).left_of([SimpleNamespace(folder=run.folder)])) == left
    assert SeriesTimings.read(OutputFolder(tmp_path)).of(run.folder).seconds == pytest.approx(HOUR)


def test_the_baseline_has_the_cells_own_reasoning_effort(tmp_path):
    a, b = (f'model = "kimi"\nextra_body.reasoning_effort = "{effort}"' for effort in ("high", "low"))
    cells = compared(tmp_path, 'models = ["a", "b"]\nstrategies = ["oneshot", "rlcr"]', a=a, b=b).cells
    assert [cell.baseline for cell in cells] == ["a-oneshot", "a-oneshot", "b-oneshot", "b-oneshot"]


@pytest.mark.parametrize("referee", ["b", "same"])
def test_two_writers_under_one_referee_differ_in_the_model_alone(tmp_path, referee):
    factors = f'models = ["a", "b"]\nreferees = "{referee}"'
    (contrast,) = compared(tmp_path, factors, b='model = "gpt"\nslots = 3').contrasts
    assert (contrast.factors, contrast.also_differs) == (("model",), ())


@pytest.mark.parametrize(("referee", "also"), [("same", ()), ("b", ("other models (none against gpt)",))])
def test_a_second_models_help_is_not_credited_to_the_harness(tmp_path, referee, also):
    comparison = compared(tmp_path, f'models = "a"\nstrategies = ["bare", "rlcr"]\nreferees = "{referee}"')
    assert comparison.contrasts[0].also_differs == also
    assert ("more than one thing" in str(comparison.warnings)) == bool(also)


@pytest.mark.parametrize("referee", ["same", "b"])
def test_a_default_cap_on_one_writer_alone_draws_a_warning(tmp_path, referee):
    factors, rented = f'models = ["a", "b"]\nreferees = "{referee}"', 'model = "kimi"\nrented = true'
    assert "budget.problem.metered_output_tokens" in compared(tmp_path, factors, a=rented).warnings[0]
    assert not compared(tmp_path, f"{factors}\n[budget.run]\ntokens = 9", a=rented).contrasts[0].also_differs


def test_roles_stay_as_configured_when_models_is_left_out(tmp_path):
    roles = '[roles.solve]\nendpoint = "a"\n[roles.plan]\nendpoint = "b"'
    bare, harness = experiment(tmp_path, f'strategies = ["bare", "decompose"]\n{roles}').cells
    assert (harness.settings.endpoint_for("solve"), harness.settings.endpoint_for("plan")) == ("a", "b")
    assert bare.settings.endpoints_in_use == ["a"]


def test_an_experiment_on_lean_problems_is_refused_before_it_costs_anything(tmp_path):
    experiment(tmp_path, 'models = ["a"]')
    (tmp_path / "p.lean").write_text("theorem p : 1 = 1 := sorry")
    design = tmp_path / "e.toml"
    design.write_text(design.read_text().replace("p.tex", "p.lean"))
    with pytest.raises(ConfigError, match="is a Lean problem"):
        read_experiment(design, None, {})


def test_lean_answers_are_not_called_unfinished():
    said = " ".join(summarise("t", {"a": [replace(run_of([None, 1]), in_lean=1)]}).warnings)
    assert "1 of its answers are in Lean" in said and "unfinished" not in said
