"""The HTTP server of `pgttl run --listen`.

It is the standard library's. Werkzeug's own is meant for development: it exits the process when
it cannot bind, and reads whatever follows a request that it has refused.
"""

import io
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from socketserver import ThreadingMixIn
from typing import Any
from urllib.parse import urlsplit
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

from werkzeug import Request

from pgttl._errors import Error
from pgttl.supervisor._metrics import Metrics
from pgttl.supervisor._routes import Routes
from pgttl.supervisor._supervisor import DatabaseSupervisor


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True

    def handle_error(self, request: object, client_address: object) -> None:
        """A client that hangs up is not worth a traceback."""


class _Handler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, format: str, *args: object) -> None:
        """A scrape is not an event."""

    def get_environ(self) -> dict[str, Any]:
        """A proxy may send the whole URL, all of which wsgiref would take for the path."""
        self.path = urlsplit(self.path)._replace(scheme="", netloc="", fragment="").geturl()
        return super().get_environ()

    def get_stderr(self) -> io.StringIO:
        """The real one is the log, where each line is an event."""
        return io.StringIO()


@contextmanager
def listening(
    address: tuple[str, int], supervisors: list[DatabaseSupervisor], metrics: Metrics
) -> Iterator[None]:
    _Server.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    try:
        server = _Server(address, _Handler)
    except OSError as error:
        raise Error(f"cannot listen on {address[0]}:{address[1]}: {error.strerror}") from None
    routes = Routes(supervisors, metrics, os.environ.get("PGTTL_TOKEN", ""))
    server.set_app(Request.application(routes.respond))
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
