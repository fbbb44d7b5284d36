"""A small open model on this machine, behind ``transformers serve``. Needs the extra ``local``."""

import gc
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

import httpx
import psutil

from qedflow.core.errors import ConfigError, QedflowError
from qedflow.core.frozen import Frozen

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

# Repositories also hold ONNX exports and training logs, several times the size of the weights.
_NEEDED_FILES = ("*.json", "*.safetensors", "*.txt", "*.jinja", "*.model")
NO_TELEMETRY = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1", "DO_NOT_TRACK": "1"}
_POLL_SECONDS = 0.25
_START_SECONDS = 300
_STOP_SECONDS = 5


class LocalModelError(QedflowError):
    """The local model could not be downloaded, or its server did not start."""


class LocalServer(Frozen):
    base_url: str
    model: str

    def environment(self) -> dict[str, str]:
        """What points a qedflow process at this server, in place of any key the user has set."""
        return {"QEDFLOW_BASE_URL": self.base_url, "QEDFLOW_MODEL": self.model, "QEDFLOW_API_KEY": "unused"}


def download(name: str) -> None:
    """Put a model in the Hugging Face cache, unless it is there or ``name`` is a folder."""
    if not all(find_spec(module) for module in ("huggingface_hub", "torch", "transformers")):
        raise ConfigError(
            "The local model needs qedflow's extra 'local', which is not installed. In a checkout, run "
            "scripts/demo or pip install '.[local]'; or set QEDFLOW_BASE_URL and QEDFLOW_MODEL."
        )
    if Path(name).is_dir():
        return
    # The library reads these when it is imported.
    os.environ.update(NO_TELEMETRY)
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(name, allow_patterns=list(_NEEDED_FILES))
    except Exception as error:  # The hub's errors, its HTTP client's and its downloader's share no base.
        raise _unavailable(name, _reason(error)) from error
    gc.collect()  # The hub leaves its progress bars open, and they would print again at some later time.
    if not any(Path(folder).glob("*.safetensors")):
        raise _unavailable(name, "it has no safetensors weights")


def _unavailable(name: str, reason: str) -> LocalModelError:
    return LocalModelError(
        f"Could not download {name}: {reason}. Check the network, set QEDFLOW_LOCAL_MODEL to a folder that "
        "holds a model, or set QEDFLOW_BASE_URL and QEDFLOW_MODEL."
    )


def _reason(error: Exception) -> str:
    for fault in (error, error.__cause__):
        if status := getattr(getattr(fault, "response", None), "status_code", None):
            return f"the hub answered HTTP {status}"
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


@contextmanager
def serve_model(name: str, log: Path) -> Iterator[LocalServer]:
    """Serve a downloaded model on a free loopback port, until the block ends in any way."""
    port = _free_port()
    command = [
        *(sys.executable, "-P", "-m", "transformers.cli.transformers", "serve", name),
        *("--host", "127.0.0.1", "--port", str(port), "--reasoning", "off"),
    ]
    # Torch's threads spin while they wait for each other. Beside a run on two cores, two are slower than one.
    environment = {"OMP_NUM_THREADS": "1", **os.environ, **NO_TELEMETRY, "HF_HUB_OFFLINE": "1"}
    log.parent.mkdir(parents=True, exist_ok=True)
    # It stays in our process group, so a closed terminal or a kill of the group ends it too.
    with log.open("ab") as output:
        process = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.STDOUT
        )
    try:
        server = LocalServer(base_url=f"http://127.0.0.1:{port}/v1", model=name)
        _wait_until_ready(process, server, log)
        yield server
    finally:
        _stop(process)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _wait_until_ready(process: subprocess.Popen[bytes], server: LocalServer, log: Path) -> None:
    with httpx.Client(trust_env=False, timeout=1) as client:
        for _ in range(int(_START_SECONDS / _POLL_SECONDS)):
            with suppress(httpx.TransportError):
                if client.get(f"{server.base_url}/models").is_success:
                    return
            with suppress(subprocess.TimeoutExpired):
                code = process.wait(_POLL_SECONDS)
                last = log.read_text(encoding="utf-8", errors="replace").strip().rpartition("\n")[2]
                raise LocalModelError(
                    f"The server of {server.model} exited with code {code} as it started: {last}\nSee {log}."
                )
    raise LocalModelError(f"The server of {server.model} was not ready after {_START_SECONDS} s. See {log}.")


def _stop(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is not None:
        return
    # The model runs in a child of the server.
    children = psutil.Process(process.pid).children(recursive=True)
    try:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
    finally:
        process.kill()
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
        process.wait()
