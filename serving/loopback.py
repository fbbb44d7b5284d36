"""Listening on this machine alone."""

import socket

from qedflow.core.errors import UsageError

HOST = "127.0.0.1"


def listen(port: int) -> socket.socket:
    """Port 0 takes a free one."""
    try:
        listener = socket.create_server((HOST, port), backlog=1024)
    except OSError as error:
        raise UsageError(f"Cannot listen on port {port}: {error.strerror}. Choose another --port.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def base_url(listener: socket.socket) -> str:
    return f"http://{HOST}:{listener.getsockname()[1]}/v1"
