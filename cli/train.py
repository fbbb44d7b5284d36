"""``qedflow train``: train a prover, a verifier or a fixer, with TRL and PEFT."""

import math
import os
import re
import sys
from contextlib import redirect_stdout
from enum import StrEnum
from importlib.util import find_spec
from json import loads
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from qedflow.cli.options import Config, Json, Referees, overrides
from qedflow.cli.terminal import SIMULATED, TerminalWatcher, make_console, say, warn
from qedflow.core.errors import ConfigError, InputError

if TYPE_CHECKING:
    from qedflow.evals.training.folder import TrainingFolder, TrainingRecord

_LIBRARIES = ("accelerate", "datasets", "peft", "torch", "transformers", "trl")
_SECRET = re.compile(
    r"(?:\w*(?:hub|auth|access|api|hf)_)?token|\w*(?:api_key|password|secret)", re.IGNORECASE
)


class Role(StrEnum):
    PROVER = "prover"
    VERIFIER = "verifier"
    FIXER = "fixer"


def train(
    role: Annotated[Role, typer.Argument(metavar="ROLE", help="prover, verifier or fixer.")],
    sources: Annotated[
        list[Path],
        typer.Argument(
            metavar="DATA",
            help="What qedflow dataset wrote. A prover also takes problem sets; a fixer, a prover's --out.",
        ),
    ],
    base: Annotated[
        str, typer.Option(metavar="MODEL", help="The model to start from: a Hugging Face name, or a folder.")
    ],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write and resume here. Default: out/train-ROLE.")
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="Updates in all. Raise it to go on training.")] = 200,
    batch: Annotated[int, typer.Option(min=1, help="Problems or examples in a step.")] = 8,
    rollouts: Annotated[
        int, typer.Option(min=2, help="Proofs sampled for a problem, or repairs for a flawed proof.")
    ] = 8,
    max_tokens: Annotated[
        int, typer.Option(min=1, help="The longest that is sampled. One that is cut off earns 0.")
    ] = 8192,
    learning_rate: Annotated[
        float | None, typer.Option(help="Default: 1e-5 for a prover, and 1e-4 for the others.")
    ] = None,
    lora_rank: Annotated[int, typer.Option(min=1, help="The rank of the adapter.")] = 16,
    save_every: Annotated[
        int, typer.Option(min=1, help="Steps between checkpoints, each tried on the held-out problems.")
    ] = 20,
    validation: Annotated[
        float, typer.Option(min=0, max=1, help="The share of a problem set held out. A data set has its own.")
    ] = 0.1,
    held_out_judge: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="An endpoint that watches a prover, and gives no reward. May repeat."
        ),
    ] = None,
    trl: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="A field of TRL's GRPOConfig or SFTConfig. May repeat."),
    ] = None,
    referee: Referees = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Train a prover, a verifier or a fixer. Needs the extra "train"."""
    from qedflow.core.config.loading import find_config, load_settings
    from qedflow.evals.training.data import read_data
    from qedflow.evals.training.folder import TrainingFolder, TrainingSpec
    from qedflow.evals.training.judges import check_judges
    from qedflow.flows.alerts.sending import require_addresses
    from qedflow.serving.local import NO_TELEMETRY

    if learning_rate is not None and not 0 < learning_rate < math.inf:
        raise InputError("--learning-rate must be a number above 0, such as 1e-5.")
    if held_out_judge and role is not Role.PROVER:
        raise InputError(f"A held-out judge watches a prover's reward. Leave it out for a {role}.")
    options = dict(map(_trl_option, trl or ()))
    if secret := _secret_in(options):
        raise InputError(
            f"--trl cannot take {secret}, since options are saved in training.json and in checkpoints. "
            "Put it in the environment: Hugging Face reads HF_TOKEN."
        )
    settings = load_settings(find_config(config, os.environ), os.environ, overrides(referees=referee))
    data = read_data(role, sources, settings, validation)
    check_judges(settings, held_out_judge or (), data.prompts)
    if not all(map(find_spec, _LIBRARIES)):
        raise ConfigError(
            "Training needs qedflow's extra 'train', which is not installed. "
            "In a checkout, run pip install '.[train]'."
        )
    require_addresses(settings.notify)
    warn(*data.warnings)
    if role is Role.PROVER and not held_out_judge:
        warn("Without --held-out-judge, a model that learns what its judges miss may go unnoticed.")
    spec = TrainingSpec(
        role=role.value,
        base=str(Path(base).resolve()) if os.path.isdir(base) else base,  # noqa: PTH112
        data=data.digest(),
        lora_rank=lora_rank,
        steps=steps,
        batch=batch,
        rollouts=rollouts,
        max_tokens=max_tokens,
        learning_rate=learning_rate or (1e-5 if role is Role.PROVER else 1e-4),
        save_every=save_every,
        held_out_judges=held_out_judge or (),
        trl=options,
    )
    os.environ.update(NO_TELEMETRY)  # The libraries read these when they are imported.
    from qedflow.evals.training import trainers

    folder, console = TrainingFolder(out or Path("out", f"train-{role}")), make_console(stderr=True)
    with TerminalWatcher(console).showing(), redirect_stdout(sys.stderr):
        record = trainers.train(spec, data, settings, folder, lambda line: say(console, line))
    if record and json:
        print(record.model_dump_json())
    elif record:
        _summarise(record, folder)


def _trl_option(given: str) -> tuple[str, Any]:
    key, equals, value = given.partition("=")
    if not equals or not key.strip().isidentifier():
        raise InputError(f"--trl {given!r} is not KEY=VALUE. An example is --trl beta=0.02.")
    try:
        return key.strip(), loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except ValueError:
        return key.strip(), value


def _secret_in(options: object) -> str | None:
    """The first key, at any depth, that holds a credential."""
    for key, value in options.items() if isinstance(options, dict) else ():
        if found := key if _SECRET.fullmatch(key) and isinstance(value, str | int) else _secret_in(value):
            return str(found)
    return None


def _summarise(record: "TrainingRecord", folder: "TrainingFolder") -> None:
    from qedflow.evals.training.hacking import can_compare

    page, is_prover = make_console(), record.spec.role == "prover"
    if record.held_out:
        (first, before), (last, after) = min(record.held_out.items()), max(record.held_out.items())
        name = "reward" if is_prover else "loss"
        say(page, f"Held-out {name}: {before:.3f} at step {first}, and {after:.3f} at step {last}.")
    if is_prover and not any(group.reward for step in record.steps for group in step.groups):
        say(page, "No rollout earned a reward, so nothing was learnt. See why in rollouts/.", "yellow")
    for alarm in record.alarms:
        say(page, f"Alarm at step {alarm.step}: {alarm.text}", "red")
    if is_prover and not record.alarms:
        if can_compare([step.groups for step in record.steps]):
            say(page, "No sign of reward hacking set off an alarm.")
        else:
            say(page, "There were too few steps to look for reward hacking.", "yellow")
    if record.simulated:
        say(page, SIMULATED, "yellow")
    say(page, f"The charts are in {folder.page}, and the model to serve is in {record.model}")
