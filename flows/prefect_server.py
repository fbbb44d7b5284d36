"""The embedded Prefect server, on a socket that its supervisor bound."""

import os
import socket
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import uvicorn

from qedflow.core.imports import loading
from qedflow.flows.prefect_database import set_aside_if_damaged


def main(descriptor: int) -> None:
    set_aside_if_damaged(Path(os.environ["PREFECT_HOME"]))
    spec = find_spec("prefect")
    assert spec is not None and spec.origin is not None
    with tempfile.TemporaryDirectory(prefix="qedflow-ui-") as scratch:
        # Prefect unpacks its UI beside its own code, which an installed copy may not be able to write.
        if not os.access(Path(spec.origin).parent / "server", os.W_OK):
            os.environ["PREFECT_SERVER_UI_STATIC_DIRECTORY"] = scratch
        with loading():
            from prefect.server.api.server import create_app

            app = create_app(final=True)
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1)
        uvicorn.Server(config).run(sockets=[socket.socket(fileno=descriptor)])


if __name__ == "__main__":
    main(int(sys.argv[1]))
