"""Connecting, with errors that never show a password."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import dict_row

from pgttl._errors import Error, UnreachableError, UsageError, describe
from pgttl.schema._sources import Sources

Row = dict[str, Any]
Connection = psycopg.Connection[Row]

# Keepalives notice a dead peer on an idle connection without sending a statement.
_DEFAULTS = {
    "fallback_application_name": "pgttl",
    "client_encoding": "utf8",
    "keepalives_idle": "30",
    "keepalives_interval": "10",
    "keepalives_count": "3",
}
# libpq gives no SQLSTATE for a failed connection. These will not pass by waiting.
_REJECTED = re.compile(
    r"FATAL.*does not exist|authentication failed|pg_hba|no password|not permitted|no such"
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
        kind = Error if _REJECTED.search(reason) else UnreachableError
        if password := parts.get("password") or os.environ.get("PGPASSWORD"):
            reason = re.sub(rf"(?<!\w){re.escape(password)}(?!\w)", "***", reason)
        reason = reason.removeprefix("connection failed: ")
        raise kind(f"cannot connect: {reason} (check --dsn, or libpq's PG* variables)") from None


def value(conn: Connection, query: str, *params: object) -> Any:
    """The first column of the first row, or None."""
    row = conn.execute(query, params or None).fetchone()
    return next(iter(row.values())) if row else None


INSTALLED = "SELECT pg_catalog.to_regclass('pgttl._installed') IS NOT NULL"
SCHEMA = """SELECT pg_catalog.jsonb_build_object('release', release, 'checksum', checksum,
    'migrations', ARRAY(SELECT name FROM pgttl._migrations)) FROM pgttl._installed"""
HAS_PROTOCOLS = "SELECT pg_catalog.to_regproc('pgttl._protocols') IS NOT NULL"
PROTOCOL = 1
SAFE_PATH = "SET LOCAL search_path = pg_catalog, pg_temp"


def refuse_newer(schema: Row, sources: Sources) -> None:
    if schema["release"] not in sources.releases or set(schema["migrations"]) - set(
        sources.migrations
    ):
        raise Error(
            f"the database's pgttl schema (release {schema['release']}) is newer than this program"
            f" ({sources.release}). Upgrade the pgttl package"
        )


def check_schema(schema: Row | None) -> None:
    """The commands call private routines, so the database must be of this release."""
    sources = Sources()
    if schema is None:
        raise Error("pgttl is not installed in this database. Run: pgttl install")
    refuse_newer(schema, sources)
    if schema["release"] != sources.release:
        raise Error(
            f"the database has pgttl {schema['release']}, and this program is {sources.release}."
            " Run: pgttl install"
        )


def check_protocol(ask: Callable[[str], Any]) -> None:
    """A supervisor or a consumer works with any release that still speaks its protocol."""
    if not ask(HAS_PROTOCOLS):
        check_schema(ask(SCHEMA) if ask(INSTALLED) else None)
    elif PROTOCOL not in ask("SELECT pgttl._protocols()"):
        raise Error(
            f"the database's pgttl schema (release {ask('SELECT pgttl.version()')}) is newer than"
            f" this program, and no longer speaks its protocol ({PROTOCOL}). Upgrade the pgttl"
            f" package"
        )


def connect_installed(dsn: str) -> Connection:
    conn = connect(dsn)
    try:
        check_schema(value(conn, SCHEMA) if value(conn, INSTALLED) else None)
    except BaseException:
        conn.close()
        raise
    conn.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
    return conn
