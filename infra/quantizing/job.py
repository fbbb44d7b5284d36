"""From a checkpoint and transcripts to a folder with the quantised model, its profile and its report."""

import math
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from qedflow.core.errors import ConfigError, InputError, QedflowError
from qedflow.core.frozen import Frozen
from qedflow.core.output.files import naming_full_disk, write_atomically, writing_to
from qedflow.core.output.locks import Lock
from qedflow.infra.quantizing.checkpoint import Checkpoint, fetch
from qedflow.infra.quantizing.needs import Need, working_bytes
from qedflow.infra.quantizing.profile import make_profile
from qedflow.infra.quantizing.transcripts import Transcripts, tokenize
from qedflow.serving.sglang.profiles import profile_toml

PROFILE = "profile.toml"
REPORT = "quantization.json"
_WORK = ".qedflow-quantize"


class Report(Frozen):
    model: str
    kl: float
    """From the original, in nats for each token of the held-out replies."""
    rounding_kl: float
    better_samples: int
    """Held-out samples on which the result is nearer to the original than plain rounding is."""
    held_out_samples: int
    held_out_tokens: int
    held_out_problems: int
    calibration_samples: int
    calibration_tokens: int
    calibration_problems: int
    weights_gb: float
    simulated: bool
    """Some of the transcripts are a simulated run's."""


def check_out(out: Path) -> None:
    """It may hold only what an attempt that was killed left behind."""
    with writing_to(out):
        if out.exists() and any(path.name != _WORK for path in out.iterdir()):
            raise InputError(f"{out} is not empty, and nothing is overwritten. Choose another --out.")
        if _lock(out).holder() is not None:
            raise InputError(_busy(out))


def stop_if_short(needs: Sequence[Need]) -> None:
    if short := [need for need in needs if need.short]:
        raise ConfigError(
            f"This machine is short of room. {'; '.join(map(str, short))}. Free some, or use a larger one."
        )


def quantize_model(
    checkpoint: Checkpoint,
    transcripts: Transcripts,
    out: Path,
    length: int,
    overrides: Sequence[str],
    tell: Callable[[str], None],
) -> Report:
    if not find_spec("llmcompressor"):
        raise ConfigError(
            "Quantising needs qedflow's extra 'quantize', which is not installed. "
            "In a checkout and a new virtual environment, run pip install '.[quantize]'."
        )
    from qedflow.infra.quantizing import compressor

    if (free := compressor.free_gpu_bytes()) is None:
        tell("No GPU was found. On a CPU, a large model is very slow.")
    else:
        need = Need(what="GPU memory", needed=working_bytes(checkpoint), free=free)
        tell(str(need))
        stop_if_short([need])
    with _claimed(out) as work:
        source = fetch(checkpoint)
        tokenizer = compressor.load_tokenizer(source)
        fitting = tokenize(transcripts.calibration, tokenizer, length)
        held_out = tokenize(transcripts.held_out, tokenizer, length)
        if refused := len(transcripts.calibration) + len(transcripts.held_out) - len(fitting) - len(held_out):
            tell(f"Transcripts left out, because the chat template does not take them: {refused}.")
        tell("Running the original on the held-out text.")
        original = compressor.reply_states(source, held_out)
        tell("Rounding plainly, for comparison.")
        compressor.quantize(source, work, tokenizer, None)
        rounded = compressor.divergences(work, held_out, original)
        shutil.rmtree(work)
        tell("Calibrating.")
        compressor.quantize(source, work, tokenizer, fitting)
        # Before measuring, so that a failure there does not lose hours. Without config.json, nothing loads.
        for path in sorted(work.iterdir(), key=lambda path: path.name == "config.json"):
            path.rename(out / path.name)
        tell(f"Measuring the files in {out}.")
        calibrated = compressor.divergences(out, held_out, original)
        if not math.isfinite(sum(calibrated) + sum(rounded)):
            raise QedflowError(f"The model in {out} gives numbers that are not finite. Do not serve it.")
        size = sum(path.stat().st_size for path in out.glob("*.safetensors"))
        tokens = sum(len(sample.tokens) - sample.reply_start for sample in held_out)
        report = Report(
            model=checkpoint.name,
            kl=sum(calibrated) / tokens,
            rounding_kl=sum(rounded) / tokens,
            better_samples=sum(ours < plain for ours, plain in zip(calibrated, rounded, strict=True)),
            held_out_samples=len(held_out),
            held_out_tokens=tokens,
            held_out_problems=transcripts.held_out_problems,
            calibration_samples=len(fitting),
            calibration_tokens=sum(len(sample.tokens) for sample in fitting),
            calibration_problems=transcripts.calibration_problems,
            weights_gb=size / 1e9,
            simulated=transcripts.simulated,
        )
        write_atomically(out / REPORT, report.model_dump_json(indent=1).encode())
        write_atomically(out / PROFILE, profile_toml(make_profile(checkpoint, out, size, overrides)).encode())
    return report


@contextmanager
def _claimed(out: Path) -> Iterator[Path]:
    """Gives a place for unfinished files. It is inside ``out``, which may be a disk of its own."""
    with writing_to(out):
        (out / _WORK).mkdir(parents=True, exist_ok=True)
    with _lock(out), naming_full_disk(out):
        try:
            if any(path.name != _WORK for path in out.iterdir()):
                raise InputError(f"{out} is no longer empty. Choose another --out.")
            shutil.rmtree(out / _WORK / "model", ignore_errors=True)
            yield out / _WORK / "model"
        finally:
            shutil.rmtree(out / _WORK, ignore_errors=True)


def _lock(out: Path) -> Lock:
    return Lock(out / _WORK / "lock", _busy(out))


def _busy(out: Path) -> str:
    return f"Another `qedflow nodes quantize` is writing to {out}. Wait for it, or choose another --out."
