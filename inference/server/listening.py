"""The server's socket and its signals. It imports nothing heavy, so a bad address fails at once."""

import ipaddress
import signal
import socket
from typing import Any

from ...common.errors import UserError
from ...common.phases import say

_GRACE_SECONDS = 600  # After SIGTERM, a client that does not read its answer is given up on.


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def bind(host: str, port: int, api_key: str | None) -> socket.socket:
    """Claims the port. Until `serve`, a connection is refused, and not left waiting."""
    if not api_key and not is_loopback(host):
        raise UserError(
            f"Others could reach --host={host}, so it needs a key. Set DIFFCANVAS_API_KEY, or pass "
            "--api_key."
        )
    bound = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        bound.bind((host, port))
    except (OSError, OverflowError) as error:
        bound.close()
        raise UserError(
            f"Cannot use {host}:{port} ({error}). Choose another --port or --host."
        ) from None
    return bound


def serve(app: Any, bound: socket.socket, announcement: str) -> None:
    """Returns after SIGTERM or Ctrl-C, once the requests that were admitted have their answers."""
    import uvicorn

    config = uvicorn.Config(
        app, log_config=None, access_log=False, ws="none", timeout_graceful_shutdown=_GRACE_SECONDS
    )
    server, (host, port) = uvicorn.Server(config), bound.getsockname()[:2]
    for number in (signal.SIGTERM, signal.SIGINT):  # Uvicorn raises it again after it has stopped.
        signal.signal(number, server.handle_exit)
    bound.listen(config.backlog)
    say(f"{announcement} at http://{f'[{host}]' if ':' in host else host}:{port}/v1")
    server.run([bound])
