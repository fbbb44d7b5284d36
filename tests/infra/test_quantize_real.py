"""``nodes quantize`` on tiny models, and its files before SGLang's own loader code. No GPU is needed.

``QUANTIZE_PYTHON`` names an interpreter with qedflow and its extra ``quantize``. ``SGLANG_PYTHON`` names one
that imports sglang; ``SGLANG_SHIM``, if set, is its ``PYTHONPATH``.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest
from quantizing import TINY, write_run

from qedflow.infra.quantizing.checkpoint import ARCHITECTURES, read_checkpoint
from qedflow.infra.quantizing.needs import output_bytes

pytestmark = [pytest.mark.optin, pytest.mark.slow]

SUPPORT = Path(__file__).parents[1] / "support"


def run(python, *words, **variables):
    if python not in os.environ:
        pytest.skip(f"{python} is not set")
    done = subprocess.run(
        [os.environ[python], *map(str, words)], capture_output=True, text=True, env=os.environ | variables
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_tiny_model_is_saved_in_the_form_that_sglang_expects(kind):
    sums = {
        f"Add {n} to some squares.": [
            " ".join(f"${n} + {k}^2 = {n + k * k}$," for k in range(first, first + 20))
            for first in (1, 21, 41)
        ]
        for n in range(10)
    }
    write_run("run", sums)
    run("QUANTIZE_PYTHON", SUPPORT / "tiny_moe.py", "model", json.dumps(TINY[kind]))
    qedflow = ("QUANTIZE_PYTHON", "-m", "qedflow", "nodes")

    report = json.loads(run(*qedflow, "quantize", "model", "run", "--out", "w4a8", "--length", 128, "--json"))

    print(report)
    assert report == json.loads(Path("w4a8/quantization.json").read_text())
    assert (report["calibration_samples"], report["held_out_samples"]) == (24, 6)
    assert 0 < report["kl"] < report["rounding_kl"] < 0.01
    assert report["weights_gb"] * 1e9 == pytest.approx(output_bytes(read_checkpoint("model")), rel=0.02)
    assert not list(Path("w4a8").glob(".*"))
    argv = json.loads(run(*qedflow, "plan", "w4a8/profile.toml", "--json"))["nodes"][0]["argv"]
    flags = argv[next(place for place, word in enumerate(argv) if word.startswith("--")) :]
    judge, shim = SUPPORT / "sglang_w4a8_judge.py", os.environ.get("SGLANG_SHIM", "")
    verdict = json.loads(
        run("SGLANG_PYTHON", judge, "model", "w4a8", *flags, PYTHONPATH=shim).splitlines()[-1]
    )
    print(verdict)
    # Sixteen levels leave about a tenth. Nibbles in the wrong order or sign leave more than the whole.
    assert verdict["error"] < 0.2
    assert (verdict["version"], verdict["fuses"]) == ("1.0.1", False)
