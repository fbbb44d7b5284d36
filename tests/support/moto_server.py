"""A moto server on loopback, and the variables that point boto3 at it and at nothing else."""

import logging
import os
import threading
from types import SimpleNamespace

import pytest


@pytest.fixture
def moto(monkeypatch, tmp_path):
    """The server's address. Each test finds it empty, and child processes inherit the variables."""
    import httpx
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    variables = {
        "AWS_ENDPOINT_URL": url,
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(tmp_path / "no-aws-config"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "no-aws-credentials"),
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("boto3.DEFAULT_SESSION", None)
    try:
        yield url
        httpx.post(f"{url}/moto-api/reset", trust_env=False, timeout=60)
    finally:
        server.stop()


@pytest.fixture
def s3_faults(monkeypatch):
    """Set ``down`` for 503s, or ``stalled`` to a path's start for replies that trickle and never end."""
    from moto.moto_server.werkzeug_app import DomainDispatcherApplication

    faults = SimpleNamespace(down=False, stalled=None, met=[])
    answer, over = DomainDispatcherApplication.__call__, threading.Event()

    def trickle():
        while not over.wait(0.5):
            yield b" "

    def faulty(app, environ, start_response):
        path = environ["PATH_INFO"]
        stalled = faults.stalled is not None and path.startswith(faults.stalled)
        if not (stalled or faults.down) or path.startswith("/moto-api"):
            return answer(app, environ, start_response)
        faults.met.append((environ["REQUEST_METHOD"], path))
        start_response("200 OK" if stalled else "503 Service Unavailable", [])
        return trickle() if stalled else []

    monkeypatch.setattr(DomainDispatcherApplication, "__call__", faulty)
    yield faults
    over.set()
