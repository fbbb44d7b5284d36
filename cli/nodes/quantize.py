"""``qedflow nodes quantize``."""

import shlex
import sys
from contextlib import redirect_stdout
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from qedflow.cli.options import Json
from qedflow.cli.terminal import make_console, say, warn
from qedflow.core.wording import plural

if TYPE_CHECKING:
    from qedflow.infra.quantizing.job import Report


def quantize(
    model: Annotated[str, typer.Argument(help="A mixture-of-experts model in BF16: a folder or a hub name.")],
    runs: Annotated[
        list[Path], typer.Argument(metavar="DIR", help="Runs' output folders, or folders that hold some.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder for the result.")],
    samples: Annotated[int, typer.Option(min=1, max=100_000, help="Transcripts to calibrate on.")] = 256,
    held_out: Annotated[int, typer.Option(min=1, max=100_000, help="Transcripts to measure on.")] = 32,
    length: Annotated[int, typer.Option(min=16, max=32_768, help="Tokens to take from each.")] = 2048,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change a setting of the profile. May repeat."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the model, the runs, memory and disk, and stop.")
    ] = False,
    json: Json = False,
) -> None:
    """Quantise a model's experts to W4A8, for Hopper GPUs."""
    from qedflow.evals.dataset.writing import find_runs
    from qedflow.infra.quantizing.checkpoint import read_checkpoint
    from qedflow.infra.quantizing.job import PROFILE, check_out, quantize_model, stop_if_short
    from qedflow.infra.quantizing.needs import machine_needs, output_bytes
    from qedflow.infra.quantizing.profile import make_profile
    from qedflow.infra.quantizing.transcripts import read_transcripts

    progress = make_console(stderr=True)
    check_out(out)
    checkpoint = read_checkpoint(model)
    make_profile(checkpoint, out, output_bytes(checkpoint), overrides or ())
    transcripts = read_transcripts(find_runs(runs), samples, held_out)
    say(
        progress,
        f"Calibration: {plural(len(transcripts.calibration), 'transcript')} of "
        f"{plural(transcripts.calibration_problems, 'problem')}. Held out: {len(transcripts.held_out)} of "
        f"{plural(transcripts.held_out_problems, 'other problem')}.",
    )
    if transcripts.simulated:
        warn("Some transcripts are SIMULATED, and are not like what a real model writes.")
    needs = machine_needs(
        checkpoint, length * (len(transcripts.calibration) + len(transcripts.held_out)), out
    )
    for need in needs:
        say(progress, need)
    stop_if_short(needs)
    if dry_run:
        if json:
            print(dumps({"needs": [need.model_dump() for need in needs]}))
        return
    with redirect_stdout(sys.stderr):  # The libraries log there.
        report = quantize_model(
            checkpoint, transcripts, out, length, overrides or (), lambda text: say(progress, text)
        )
    if json:
        print(report.model_dump_json())
    else:
        _print(report, out / PROFILE)
    if report.kl >= report.rounding_kl:
        warn("Calibration did no better than plain rounding. Try more runs, or more --samples.")


def _print(report: "Report", profile: Path) -> None:
    console = make_console()
    for line in (
        f"KL divergence from the original, over {report.held_out_tokens:,} tokens of held-out replies:",
        f"  Plain rounding  {report.rounding_kl:.3g} nats",
        f"  Calibrated      {report.kl:.3g} nats, lower on {report.better_samples} of "
        f"{plural(report.held_out_samples, 'transcript')}",
        f"The weights take {report.weights_gb:,.4g} GB. Copy {profile.parent} to each node, at the profile's "
        "model_path, and list that path in the inventory's mounts.",
        f"Next: qedflow nodes plan {shlex.quote(str(profile))}",
    ):
        say(console, line)
