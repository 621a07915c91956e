"""A viser server that only its own page can use.

A browser lets any site open a WebSocket to any port, and viser asks nobody where they come from.
"""

import contextlib
import errno
import io
import ipaddress
import logging
import socket
from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

from fastnerf.core.errors import UserError, check_range, require

log = logging.getLogger(__name__)
LAST_PORT = 65535


@contextlib.contextmanager
def running(host: str, port: int) -> Iterator[tuple[Any, str]]:
    """The server and its address. A busy port gives way to the next."""
    viser, websockets = require("viser", "viewer"), require("websockets.asyncio.server", "viewer")
    with _listen(host, port) as listener:
        local = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        if not local:
            log.warning("The viewer has no password: anyone who can reach %s can use it.", host)
        port, serve = listener.getsockname()[1], websockets.serve

        def guarded(handler: Callable, *_: Any, process_request: Callable, **options: Any) -> Any:
            def screen(connection: Any, request: Any) -> Any:
                return _refusal(connection, request, host, local) or process_request(connection, request)

            return serve(handler, sock=listener, process_request=screen, **options)

        # viser has no hook for requests, so its one call to `serve` is intercepted.
        with mock.patch.object(websockets, "serve", side_effect=guarded) as call, _quiet():
            server = viser.ViserServer(host, port, verbose=False)
        try:
            if not call.called:
                raise UserError(
                    f"viser {viser.__version__} cannot be guarded. Run: pip install 'viser==1.1.*'"
                )
            server.request_share_url = lambda *_, **__: None  # it would open a public tunnel for any client
            yield server, f"http://{f'[{host}]' if ':' in host else host}:{port}"
        finally:
            with _quiet():
                server.stop()


def _quiet() -> contextlib.AbstractContextManager:
    return contextlib.redirect_stdout(io.StringIO())  # viser's banners


def _listen(host: str, port: int) -> socket.socket:
    check_range("--port", port, 0, LAST_PORT)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for candidate in range(port, LAST_PORT + 1):
        try:
            return socket.create_server((host, candidate), family=family)
        except OSError as error:
            if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                raise UserError(f"Cannot listen on --host {host}: {error}. Try 127.0.0.1.") from error
    raise UserError(f"--port {port} is busy, and no higher one is free. Choose a lower one.")


def _refusal(connection: Any, request: Any, host: str, local: bool) -> Any:
    """The response to a request that another site may have made; otherwise None."""
    address = ",".join(request.headers.get_all("Host"))
    foreign = any(origin.partition("://")[2] != address for origin in request.headers.get_all("Origin"))
    if foreign or (local and not _is_local(address, host)):
        return connection.respond(HTTPStatus.FORBIDDEN, "Open the viewer at the address that it printed.\n")
    if "?" in request.path:  # a query can make viser's page load scripts from elsewhere
        response = connection.respond(HTTPStatus.FOUND, "")
        response.headers["Location"] = "/"
        return response
    return None


def _is_local(address: str, host: str) -> bool:
    """Whether no other site can own this name. One that did could point it at this machine."""
    try:
        name = urlsplit(f"//{address}").hostname or ""
        return name in ("localhost", host.lower()) or bool(ipaddress.ip_address(name))
    except ValueError:
        return False
