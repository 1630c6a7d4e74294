"""Connecting, with errors that never show a password."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import dict_row

from pgttl._errors import Error, UnreachableError, UsageError, describe

Row = dict[str, Any]
Connection = psycopg.Connection[Row]
Ask = Callable[[str], Any]  # runs a query, and returns its first value

SAFE_PATH = "SET LOCAL search_path = pg_catalog, pg_temp"

# Keepalives notice a dead peer on an idle connection without sending a statement.
_DEFAULTS = {
    "fallback_application_name": "pgttl",
    "client_encoding": "utf8",
    "keepalives_idle": "30",
    "keepalives_interval": "10",
    "keepalives_count": "3",
}
# A failed connection has no result, and so no SQLSTATE. libpq would put the code in its message
# at a verbosity that only PQsetErrorVerbosity sets, which psycopg does not offer; and PQping calls
# a wrong password and a full server alike "OK". A message that is not matched here, as in another
# language, only means that the connection is tried again.
_REJECTED = re.compile(
    r"FATAL.*does not exist|authentication failed|pg_hba|not permitted|no such"
    r"(?! file)|invalid .*(value|port)"
)


def parse(dsn: str) -> dict[str, str]:
    try:
        parts = {key: str(value) for key, value in conninfo_to_dict(dsn).items()}
    except psycopg.Error:
        parts = None
    # An unescaped character in a URL's password spills the rest into the host, port or name.
    if parts is None or ("://" in dsn and _spilled(parts)):
        raise UsageError(
            "the DSN is malformed. Write it like postgresql://user@host:5432/name, with special"
            ' characters percent-encoded, or like "host=... dbname=..."'
        )
    return parts


def _spilled(parts: dict[str, str]) -> bool:
    place = parts.get("host", "").lstrip("@") + parts.get("dbname", "")
    return "@" in place or not re.fullmatch(r"[\d,]*", parts.get("port", ""))


def label(dsn: str) -> str:
    """Names a database in logs and metrics."""
    parts = parse(dsn)
    host = parts.get("host") or os.environ.get("PGHOST") or parts.get("service", "local")
    port = parts.get("port") or os.environ.get("PGPORT", "5432")
    name = parts.get("dbname") or os.environ.get("PGDATABASE") or parts.get("user", "")
    return f"{host}:{port}/{name}"


def connect(dsn: str) -> Connection:
    """An autocommit connection. An empty DSN means libpq's environment.

    Of several hosts it takes the primary, where one answers and the DSN does not choose.
    """
    parts = _DEFAULTS | parse(dsn)
    if "PGCONNECT_TIMEOUT" not in os.environ:
        parts.setdefault("connect_timeout", "10")
    conn = _open(parts)
    chosen = parts.get("target_session_attrs") or os.environ.get("PGTARGETSESSIONATTRS")
    if is_standby(conn) and not chosen:
        with suppress(Error):
            primary = _open(parts | {"target_session_attrs": "primary"})
            conn.close()
            return primary
    return conn


def is_standby(conn: Connection) -> bool:
    return conn.info.parameter_status("in_hot_standby") == "on"


def has_several_hosts(dsn: str) -> bool:
    parts = parse(dsn)
    variables = {"host": "PGHOST", "hostaddr": "PGHOSTADDR"}
    return any("," in parts.get(key, os.environ.get(name, "")) for key, name in variables.items())


def _is_rejection(error: psycopg.Error, reason: str) -> bool:
    """Whether the failure is one that will not pass by waiting."""
    return bool((error.pgconn and error.pgconn.needs_password) or _REJECTED.search(reason))


def _open(parts: dict[str, str]) -> Connection:
    try:
        return psycopg.connect(
            psycopg.conninfo.make_conninfo("", **parts),
            autocommit=True,
            row_factory=dict_row,
            prepare_threshold=None,  # a pooler may hand each statement to another backend
        )
    except psycopg.Error as error:
        reason = describe(error).split(" Multiple connection attempts")[0]
        kind = Error if _is_rejection(error, reason) else UnreachableError
        if password := parts.get("password") or os.environ.get("PGPASSWORD"):
            reason = re.sub(rf"(?<!\w){re.escape(password)}(?!\w)", "***", reason)
        reason = reason.removeprefix("connection failed: ")
        raise kind(f"cannot connect: {reason} (check --dsn, or libpq's PG* variables)") from None


def value(conn: Connection, query: str, *params: object) -> Any:
    """The first column of the first row, or None."""
    cursor = conn.execute(query, params or None)
    row = cursor.fetchone() if cursor.description else None
    return next(iter(row.values())) if row else None


def asking(conn: Connection) -> Ask:
    return partial(value, conn)
