"""Listening on this machine alone, unless another address is asked for."""

import socket

from qedflow.core.errors import UsageError

HOST = "127.0.0.1"


def listen(port: int, host: str = HOST) -> socket.socket:
    """Port 0 takes a free one."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=1024)
    except (OSError, TypeError) as error:  # The second is for a name that cannot be encoded.
        why, flags = getattr(error, "strerror", error), "--port" if host == HOST else "--host or --port"
        raise UsageError(f"Cannot listen on port {port}: {why}. Choose another {flags}.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def base_url(listener: socket.socket) -> str:
    return f"http://{HOST}:{listener.getsockname()[1]}/v1"
