"""The HTTP side of `pgttl run --listen`: health, metrics, and with a token each policy's pace."""

import hmac
import json
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import psycopg
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from pgttl._connection import SAFE_PATH, Row, connect, value
from pgttl._errors import Error, describe
from pgttl._logs import log
from pgttl.cli._policy_file import SETTINGS
from pgttl.supervisor._metrics import Metrics
from pgttl.supervisor._supervisor import Supervisor

_MAX_BODY = 4096
_STATUS_OF = {
    "42704": HTTPStatus.NOT_FOUND,
    "42501": HTTPStatus.FORBIDDEN,
    "22023": HTTPStatus.BAD_REQUEST,
}


class _RefusedError(Exception):
    def __init__(self, status: HTTPStatus, reason: str) -> None:
        super().__init__(reason)
        self.status = status


def _pace(dsn: str, policy: str, changes: Row) -> Row:
    """Applies all of the changes or none, with the rights of the supervisor's role."""
    with connect(dsn) as conn, conn.transaction():
        conn.execute(f"SET TRANSACTION ISOLATION LEVEL READ COMMITTED; {SAFE_PATH}")
        conn.execute("SET LOCAL statement_timeout = '30s'; SET LOCAL IntervalStyle = postgres")
        for key, item in changes.items():
            if key == "paused":
                conn.execute(f"SELECT pgttl.{'pause' if item else 'resume'}(%s)", [policy])
            else:
                text = None if item is None else str(item)
                conn.execute("SELECT pgttl.configure(%s, %s, %s::text)", [policy, key, text])
        row = value(conn, "SELECT to_jsonb(p) FROM pgttl.policies AS p WHERE policy = %s", policy)
    if row is None:
        raise _RefusedError(HTTPStatus.NOT_FOUND, f"there is no policy {policy[:200]!r}")
    return {key: row[key] for key in ("policy", "paused", "paused_until", *SETTINGS)}


class _Server(ThreadingHTTPServer):
    supervisors: list[Supervisor]
    metrics: Metrics
    token: str

    def handle_error(self, request: object, client_address: object) -> None:
        """A client that hangs up is not worth a traceback."""


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def log_message(self, format: str, *args: object) -> None:
        """A scrape is not an event."""

    def do_GET(self) -> None:
        path = urlsplit(self.path).path
        if path == "/metrics":
            body = generate_latest(self.server.metrics.registry)
            self._send(HTTPStatus.OK, body, CONTENT_TYPE_LATEST)
        elif path == "/healthz":
            roles = {s.database: s.role for s in self.server.supervisors}
            problems = {s.database: s.problem for s in self.server.supervisors if s.problem}
            status = HTTPStatus.SERVICE_UNAVAILABLE if problems else HTTPStatus.OK
            health = {"healthy": not problems, "databases": roles, "problems": problems}
            self._send_json(status, health)
        else:
            self.do_POST()

    def do_POST(self) -> None:
        try:
            self._send_json(HTTPStatus.OK, self._policy())
        except _RefusedError as error:
            self._send_json(error.status, {"error": str(error)})
        except (Error, psycopg.Error) as error:
            code = getattr(error, "sqlstate", None) or ""
            unsendable = isinstance(error, psycopg.DataError)
            fallback = HTTPStatus.BAD_REQUEST if unsendable else HTTPStatus.SERVICE_UNAVAILABLE
            self._send_json(_STATUS_OF.get(code, fallback), {"error": describe(error)})

    def _policy(self) -> Row:
        url = urlsplit(self.path)
        if not self.server.token or not url.path.startswith("/policies/"):
            raise _RefusedError(HTTPStatus.NOT_FOUND, "no such route")
        offered = self.headers.get("Authorization", "").encode("latin-1")
        if not hmac.compare_digest(offered, f"Bearer {self.server.token}".encode()):
            raise _RefusedError(HTTPStatus.UNAUTHORIZED, "send the token as a bearer token")
        wanted = parse_qs(url.query).get("database")
        chosen = [s for s in self.server.supervisors if not wanted or s.database in wanted]
        if len(chosen) != 1:
            raise _RefusedError(HTTPStatus.BAD_REQUEST, "add ?database= with a name from /healthz")
        policy = unquote(url.path.removeprefix("/policies/"))
        changes = self._changes() if self.command == "POST" else {}
        pace = _pace(chosen[0].dsn, policy, changes)
        if changes:
            log("configured", database=chosen[0].database, policy=policy, changes=changes)
        return pace

    def _changes(self) -> Row:
        length = self.headers.get("Content-Length", "")
        if not (length.isascii() and length.isdigit()):
            raise _RefusedError(HTTPStatus.LENGTH_REQUIRED, "send a Content-Length")
        if len(length) > 9 or int(length) > _MAX_BODY:
            reason = f"the body may have {_MAX_BODY} bytes at most"
            raise _RefusedError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, reason)
        try:
            changes = json.loads(self.rfile.read(int(length)))
            json.dumps(changes, ensure_ascii=False).encode()  # a lone surrogate cannot be sent on
        except (ValueError, RecursionError):
            changes = None
        if not isinstance(changes, dict):
            raise _RefusedError(HTTPStatus.BAD_REQUEST, "the body must be a JSON object")
        for key, item in changes.items():
            if key == "paused" and not isinstance(item, bool):
                raise _RefusedError(HTTPStatus.BAD_REQUEST, "paused must be true or false")
            if key != "paused" and key not in SETTINGS:
                reason = f"{key!r} is not one of: paused, {', '.join(SETTINGS)}"
                raise _RefusedError(HTTPStatus.BAD_REQUEST, reason)
        return changes

    def _send_json(self, status: HTTPStatus, body: Row) -> None:
        self._send(status, json.dumps(body).encode(), "application/json")

    def _send(self, status: HTTPStatus, body: bytes, content_type: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Content-Type-Options", "nosniff")
        if status == HTTPStatus.UNAUTHORIZED:
            self.send_header("WWW-Authenticate", "Bearer")
        self.end_headers()
        self.wfile.write(body)


@contextmanager
def listening(
    address: tuple[str, int], supervisors: list[Supervisor], metrics: Metrics
) -> Iterator[None]:
    _Server.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    try:
        server = _Server(address, _Handler)
    except OSError as error:
        raise Error(f"cannot listen on {address[0]}:{address[1]}: {error.strerror}") from None
    server.supervisors, server.metrics = supervisors, metrics
    server.token = os.environ.get("PGTTL_TOKEN", "")
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
