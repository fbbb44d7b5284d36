"""Serving the console on a socket that is already bound.

As a process beside a run, it loads nothing until the first visitor comes.
"""

import os
import socket
import sys
from pathlib import Path
from selectors import EVENT_READ, DefaultSelector

SECRET_VARIABLE = "_QEDFLOW_CONSOLE_SECRET"


def serve_console(listener: socket.socket, root: Path, secret: str, config: Path | None) -> None:
    """Until SIGTERM or Ctrl-C, which is raised again once the server has stopped."""
    import uvicorn

    from qedflow.flows.console.app import make_app

    app = make_app(root, secret, config, read_ahead=True)
    options = uvicorn.Config(app, lifespan="off", ws="none", log_level="warning", timeout_graceful_shutdown=1)
    uvicorn.Server(options).run(sockets=[listener])


def main(descriptor: str, root: str, config: str) -> None:
    listener = socket.socket(fileno=int(descriptor))
    with DefaultSelector() as selector:
        selector.register(listener, EVENT_READ)
        selector.select()
    serve_console(listener, Path(root), os.environ.pop(SECRET_VARIABLE), Path(config) if config else None)


if __name__ == "__main__":
    main(*sys.argv[1:])
