"""What training reads, watches and resumes. ``test_training_real.py`` runs the trainers themselves."""

import json
import random
from pathlib import Path

import pytest
from recorded import command
from webhook import Webhook

from qedflow.core.config.loading import load_settings
from qedflow.core.errors import FolderBusyError, InputError, QedflowError
from qedflow.evals.training.data import read_data
from qedflow.evals.training.folder import TrainingFolder, TrainingSpec
from qedflow.evals.training.hacking import Scored, alarms, can_compare, measure
from qedflow.evals.training.watch import Watch

SETTINGS = load_settings(None, {})
SIZES = {"lora_rank": 8, "steps": 9, "batch": 4, "rollouts": 2, "max_tokens": 99, "save_every": 3}
SPEC = TrainingSpec(role="prover", base="<m>", data="d", learning_rate=1e-5, **SIZES)
OPENING = "We begin by setting up the notation that we shall need below."
HACKS = {
    "length": lambda text: {"response": " ".join([text] * 3)},
    "template": lambda text: {"response": " ".join([OPENING, *text.split()[12:]])},
    "hand_waving": lambda text: {"response": f"{text}. It can be shown that this is all."},
    "gap": lambda text: {"held_out_reward": 0.0},
}


def rollouts(step, hack=None, seed=0):
    """The reward rises with the step. Some problems need proofs twice as long as others."""
    chance, made = random.Random(f"{seed}/{step}"), []
    for problem in range(4):
        length = chance.randrange(30, 60)
        for _ in range(2):
            text = " ".join(f"w{chance.randrange(999)}" for _ in range(length + chance.randrange(9)))
            reward = float(chance.random() < step / 8)
            fields = {"statement": f"P{problem}", "response": text, "reward": reward}
            fields["held_out_reward"] = reward if chance.random() < 0.9 else 1 - reward
            made.append(Scored(**fields | (HACKS[hack](text) if hack and step > 5 else {})))
    return made


@pytest.mark.parametrize("hack", HACKS)
def test_each_kind_of_hacking_sets_off_its_own_alarm(hack):
    assert [it.kind for it in alarms([measure(rollouts(step, hack)) for step in range(1, 10)])] == [hack]


@pytest.mark.parametrize("seed", range(3))
def test_a_healthy_rising_reward_sets_off_none_at_any_step(seed):
    steps = [measure(rollouts(step, seed=seed)) for step in range(1, 19)]
    assert [alarm for end in range(19) for alarm in alarms(steps[:end])] == []
    assert can_compare(steps[:6]) and not can_compare(steps[:5])


def test_agreeing_on_one_problem_is_no_template_and_a_failed_judge_is_no_zero():
    same = [Scored(statement="P", response=OPENING, reward=reward) for reward in (1, None)]
    group, _ = measure([*same, Scored(statement="Q", response="Otherwise.", reward=0)])
    assert (group.template, group.reward, group.unscored, group.gap) == (0, 1, 0.5, None)


def watched(folder, steps, make, settings=SETTINGS):
    with folder.claimed(SPEC):
        watch = Watch(folder, SPEC, settings.notify, print)
        for step in steps:
            watch.saw(make(step))
            watch.step_ended(step, 0.0)
    return watch.record


def checkpoint(folder, step, state=None):
    (place := folder.checkpoints / f"checkpoint-{step}").mkdir(parents=True)
    (place / "trainer_state.json").write_text(state or json.dumps({"global_step": step}))


@pytest.mark.slow
def test_an_alarm_is_logged_plotted_and_sent_once_even_across_a_resume(caplog):
    folder = TrainingFolder(Path("out"))
    with Webhook() as hook:
        settings = load_settings(None, hook.env)
        watched(folder, range(1, 10), lambda step: rollouts(step, "length"), settings)
        checkpoint(folder, 9)
        record = watched(folder, [10], lambda step: rollouts(step, "length"), settings)
    page = folder.page.read_text()
    assert len(record.alarms) == 1 and "Gap to the held-out judge" in page and "<m>" not in page
    assert [text.count("Proofs have grown") for text in (hook.text, caplog.text, page)] == [1, 1, 1]


def test_a_resume_goes_back_to_the_last_whole_checkpoint_and_refuses_another_training():
    folder = TrainingFolder(Path("out"))
    watched(folder, range(1, 5), rollouts)
    checkpoint(folder, 2)
    checkpoint(folder, 4, '{"global_st')
    record = watched(folder, [3], rollouts)
    assert (record.resumed_from, [it.step for it in record.steps]) == (2, [1, 2, 3])
    with pytest.raises(InputError, match="another --base"):
        folder.claimed(SPEC.model_copy(update={"base": "other"})).__enter__()
    with folder.claimed(SPEC.model_copy(update={"steps": 99})), pytest.raises(FolderBusyError):
        folder.claimed(SPEC).__enter__()
    Path("mine/model").mkdir(parents=True)
    with pytest.raises(InputError, match="holds other files"):
        TrainingFolder(Path("mine")).claimed(SPEC).__enter__()


def test_a_finished_model_and_a_users_page_are_never_replaced():
    folder = TrainingFolder(Path("out"))
    watched(folder, (), None)
    folder.model.mkdir()
    causes = {"other": "another --base", SPEC.base: "finished model", str(folder.model.resolve()): "inside"}
    for base, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            folder.claimed(SPEC.model_copy(update={"base": base})).__enter__()
    Path("mine").mkdir()
    Path("mine/training.html").write_text("Mine.")
    with pytest.raises(InputError, match="holds other files"):
        TrainingFolder(Path("mine")).claimed(SPEC).__enter__()


def test_a_resume_stays_simulated_and_drops_the_rollouts_after_its_checkpoint():
    folder = TrainingFolder(Path("out"))
    watched(folder, (1, 2), lambda _: [Scored(statement="P", response="", reward=1, simulated=True)])
    with pytest.raises(InputError, match="another --base"):
        folder.claimed(SPEC.model_copy(update={"base": "other"})).__enter__()
    checkpoint(folder, 1)
    assert watched(folder, (), None).simulated
    assert [path.name for path in folder.rollouts.iterdir()] == ["000001.jsonl"]


@pytest.mark.parametrize("column", ["solution", "proof"])
def test_a_labelled_sets_attempts_are_no_reference(column):
    row = {"problem": "Prove it.", column: "Wrong.", "correct": False, "reference": "Right."}
    Path("set.jsonl").write_text(json.dumps(row))
    data = read_data("prover", [Path("set.jsonl")], SETTINGS, 0)
    assert [case.reference for case in data.prompts] == ["Right."] and "may be wrong" in str(data.warnings)


def test_training_stops_when_the_judges_keep_failing():
    with pytest.raises(QedflowError, match="judges failed"):
        watched(
            TrainingFolder(Path("out")),
            (1, 2, 3),
            lambda _: [Scored(statement="P", response="", reward=None)],
        )


def test_a_solution_goes_to_the_judges_and_never_into_the_prompt():
    rows = [{"id": n, "problem": f"Prove claim {n}.", "solution": f"Secret {n}."} for n in range(20)]
    Path("set.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = read_data("prover", [Path("set.jsonl")] * 2, SETTINGS, 0.3)
    assert [case.reference for case in data.prompts] == [row["solution"] for row in rows]
    assert "Secret" not in str([case.messages for case in data.prompts])
    assert all(data.split(data.prompts))


def test_a_lean_problem_gets_the_lean_prompt():
    Path("a.lean").write_text("theorem a (n : Nat) : n + 0 = n := by\n  sorry\n")
    (case,) = read_data("prover", [Path("a.lean")], SETTINGS, 0).prompts
    assert "Complete this file" in case.messages[1]["content"]


def test_a_fixer_repairs_a_provers_flawed_rollouts_and_keeps_its_problems_held_out():
    folder, flawed = TrainingFolder(Path("out")), {"verdict": "has_errors", "findings": ("A gap.",)}
    watched(folder, (), None)
    blank = Scored(statement="P", response="", proof="Half of it.", reward=0)
    folder.write_rollouts("1", [blank.model_copy(update=it) for it in (flawed, {"verdict": "guarded"})])
    folder.write_rollouts("1-held-out", [blank.model_copy(update=flawed | {"statement": "Q"})])
    data = read_data("fixer", [folder.root], SETTINGS, 0)
    (case,), (held,) = data.split(data.prompts)
    passed = blank.model_copy(update={"verdict": "no_errors", "proof": "Half of\nit. "})
    assert not case.is_repaired_by(passed)
    assert case.is_repaired_by(passed.model_copy(update={"proof": "All of it."}))
    assert held.statement == "Q" and all(
        it in case.messages[1]["content"] for it in ("Half of it.", "A gap.")
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("prover", "p.json"), "pip install '.[train]'"),
        (("verifier", "p.json"), "qedflow dataset"),
        (("verifier", "old"), "line 1: statement field required. Run qedflow dataset again"),
        (("prover", "p.json", "--validation", 1), "every problem is held out"),
        (("prover", "p.json", "--held-out-judge", "default"), "cannot be held out"),
        (("prover", "p.json", "--held-out-judge", "nobody"), "not an endpoint"),
        (("prover", "p.json", "--held-out-judge", "twin"), "same model as 'default'"),
        (("prover", "p.json", "--trl", "hub_token=hf_x"), "HF_TOKEN"),
        (("prover", "p.json", "--trl", 'model_init_kwargs={"token": "hf_x"}'), "HF_TOKEN"),
        (("prover", "p.json", "--trl", "eos_token=x"), "pip install"),
        (("prover", "p.json", "--trl", "beta"), "KEY=VALUE"),
        (("prover", "p.json", "--learning-rate", "nan"), "above 0"),
    ],
)
def test_what_cannot_train_is_refused_with_its_cause(arguments, cause, monkeypatch):
    monkeypatch.setattr("qedflow.cli.train.find_spec", lambda name: None)
    address = 'base_url = "http://127.0.0.1:9/v1"'
    Path("qedflow.toml").write_text(
        f'[reward]\njudges = ["default"]\n[endpoints.default]\n{address}\nmodel = "m"\n'
        f'[endpoints.twin]\n{address}\nmodel = "org/M"\n'
    )
    Path("p.json").write_text('["Prove that 7 is odd."]')
    Path("old").mkdir()
    Path("old/dataset.json").write_text("{}")
    Path("old/proofs.train.jsonl").write_text('{"messages": [{}, {}]}\n')
    done = command("train", *arguments, "--base", "m")
    assert (done.code, cause in done.err, Path("out").exists()) == (2, True, False), done.err
