"""A driver's connection: each statement is a round trip and a transaction, with a time limit."""

import math
import os
import secrets
import socket
from contextlib import suppress
from typing import Any

import psycopg

from pgttl._connection import SAFE_PATH, check_protocol, connect, value
from pgttl._errors import Error, describe
from pgttl._waiting import Stop, listen, now

_DEFAULT_LIMIT_MS = 30_000
_GRACE = 5.0


class Link:
    def __init__(self, dsn: str) -> None:
        self._dsn = dsn
        self.conn = connect(dsn)
        # A copy of the socket, which another thread can shut without racing libpq's close.
        self._socket = socket.socket(fileno=os.dup(self.conn.fileno()))
        self._limit_ms = _DEFAULT_LIMIT_MS
        self._give_up_at = math.inf
        self.used_at = now()
        self.cut = False

    def close(self) -> None:
        self.conn.close()
        self._socket.close()

    def adopt_time_limit(self) -> None:
        """Takes the session's own statement_timeout, if it has one."""
        self._give_up_at = now() + _GRACE * 2
        query = """SELECT setting::int FROM pg_catalog.pg_settings
            WHERE name OPERATOR(pg_catalog.=) 'statement_timeout'"""
        self._limit_ms = value(self.conn, query) or _DEFAULT_LIMIT_MS
        self._give_up_at = math.inf

    def ask(self, query: str, *params: object, within: float | None = None) -> Any:
        """The first value that the query returns.

        COMMIT travels with the query, so a frozen process never leaves a transaction open; and
        nothing is set on the session, which a pooler may share.
        """
        script = (
            f"BEGIN ISOLATION LEVEL READ COMMITTED; {SAFE_PATH};"
            f" SET LOCAL statement_timeout = {self._limit_ms}; {query}; COMMIT"
        )
        self._give_up_at = now() + (within or self._limit_ms / 1000 + _GRACE)
        try:
            with psycopg.ClientCursor(self.conn, row_factory=psycopg.rows.tuple_row) as cursor:
                cursor.execute(script, params or None)
                for _ in range(3):
                    cursor.nextset()
                row = cursor.fetchone() if cursor.description else None
            return row[0] if row else None
        except psycopg.Error:
            if not self.conn.closed:
                self.conn.execute("ROLLBACK")
            raise
        finally:
            self._give_up_at = math.inf
            self.used_at = now()

    def cut_if_late(self) -> None:
        """For another thread: a peer that stays open and says nothing would block for ever."""
        if now() > self._give_up_at:
            self.cut = True
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def check_schema(self) -> None:
        check_protocol(self.ask)

    def is_pooled(self, stop: Stop) -> bool:
        """Behind a pooler in transaction mode LISTEN succeeds, and then hears only itself."""
        if self.ask("SELECT pg_backend_pid()") == self.conn.info.backend_pid:
            return False
        channel = f"pgttl_probe_{secrets.token_hex(8)}"
        self.ask(f"LISTEN {channel}")
        with connect(self._dsn) as other:
            other.execute("SELECT pg_catalog.pg_notify(%s, 'probe')", [channel])
        heard = listen(self.conn, 1, stop)
        self.ask(f"UNLISTEN {channel}")
        return not heard

    def tag_origin(self, *, pooled: bool) -> None:
        """Marks this session's transactions with the replication origin ttl_expire."""
        if pooled:
            raise Error("--origin needs a session of its own. Connect past the pooler")
        try:
            if self.ask("SELECT pg_replication_origin_oid('ttl_expire')") is None:
                self.ask("SELECT pg_replication_origin_create('ttl_expire')")
            self.ask("SELECT pg_replication_origin_session_setup('ttl_expire')")
        except psycopg.errors.InsufficientPrivilege as error:
            raise Error(
                f"--origin: {describe(error)}. A superuser must GRANT EXECUTE ON FUNCTION"
                " pg_replication_origin_oid, pg_replication_origin_create,"
                " pg_replication_origin_session_setup, pg_replication_origin_session_reset"
                " to this role"
            ) from None

    def untag_origin(self) -> None:
        self.ask("SELECT pg_replication_origin_session_reset()")
