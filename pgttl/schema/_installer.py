"""Installing, upgrading and removing the schema."""

import logging
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psycopg
from psycopg import IsolationLevel
from psycopg.errors import Diagnostic

from pgttl._callers import Caller
from pgttl._connection import Connection, connect, value
from pgttl._errors import Error, describe
from pgttl.schema._releases import INSTALLED
from pgttl.schema._sources import Sources

Warn = Callable[[str], None]

_LOCK = "SELECT pg_catalog.pg_advisory_xact_lock(1886680068, 0)"
_READ_COMMITTED = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED"
_REFUSED = "TT003"  # the SQLSTATE with which the install says that it may not run
# The schema may be that of an earlier release.
_GOES_IN_PARTS = "SELECT pg_catalog.to_regproc('pgttl._uninstall_part') IS NOT NULL"


def install(dsn_or_connection: Any = "") -> None:
    """Installs pgttl into a database, or upgrades it. Warnings go to the logger "pgttl".

    It takes a DSN, an SQLAlchemy engine, or a connection of psycopg 3, psycopg2 or SQLAlchemy.
    On a connection it is part of the caller's transaction, and commits nothing.
    """
    warn = logging.getLogger("pgttl").warning
    if isinstance(dsn_or_connection, str):
        with connect(dsn_or_connection) as conn:
            install_release(conn, Sources(), warn)
    elif hasattr(dsn_or_connection, "raw_connection"):
        with dsn_or_connection.begin() as connection:
            _install(Caller(connection), Sources(), warn)
    else:
        _install(Caller(dsn_or_connection), Sources(), warn)


def _install(caller: Caller, sources: Sources, warn: Warn) -> None:
    with caller.passing_on_warnings(warn):
        caller.ask(sources.statement())
    if caller.commits_each_statement:
        _refresh_policies(caller, warn)


def _refresh_policies(caller: Caller, warn: Warn) -> None:
    """Each in a transaction of its own, so that no user's table is locked beside another.

    Where the caller has a transaction open, this is left to a driver's next step.
    """
    with caller.passing_on_warnings(warn):
        for policy_id in caller.ask("SELECT pgttl._stale_policies()"):
            caller.ask(f"{_READ_COMMITTED}; SELECT pgttl._refresh_or_warn({policy_id:d})")


def install_release(conn: Connection, sources: Sources, warn: Warn) -> str:
    """On a connection of pgttl's own. Returns what happened, as a sentence."""
    said: list[str] = []

    def hear(notice: Diagnostic) -> None:
        if notice.severity_nonlocalized == "INFO":
            said.append(notice.message_primary or "")

    conn.add_notice_handler(hear)
    try:
        with conn.transaction():
            conn.execute(_READ_COMMITTED)
            _install(Caller(conn), sources, warn)
    except psycopg.Error as error:
        if error.sqlstate != _REFUSED:
            raise
        raise Error(describe(error)) from None
    finally:
        conn.remove_notice_handler(hear)
    _refresh_policies(Caller(conn), warn)
    return said[0]


def uninstall(conn: Connection, *, force: bool) -> str:
    """Takes one transaction, or several where one would hold too many locks."""
    conn.isolation_level = IsolationLevel.READ_COMMITTED
    begun = False
    try:
        while True:
            with conn.transaction():
                conn.execute(_LOCK)
                if not value(conn, INSTALLED):
                    return "pgttl is not installed"
                if not _uninstall_part(conn, force=force, rehearse=not begun):
                    conn.execute("SELECT pgttl._uninstall(%s)", [force])
                    return "pgttl is uninstalled"
            begun = True
    except psycopg.Error as error:
        if not begun:
            raise
        # The error's own hint may say that nothing was changed.
        raise Error(
            f"the uninstall stopped part-way: {error.diag.message_primary or error}. Some policies"
            " or live views are gone. Remove the cause, and run it again"
        ) from None


def _uninstall_part(conn: Connection, *, force: bool, rehearse: bool) -> bool:
    """Returns whether more must go before the schema can."""
    if not value(conn, _GOES_IN_PARTS):
        return False
    if rehearse:
        conn.execute("SELECT pgttl._rehearse_uninstall(%s)", [force])
    return bool(value(conn, "SELECT pgttl._uninstall_part(%s)", force))


def write_extension(sources: Sources, folder: Path | None, pg_config: str) -> str:
    if folder is None:
        if not shutil.which(pg_config):
            raise Error(f"{pg_config} was not found. Pass --pg-config, or --to with a folder")
        shared = subprocess.run([pg_config, "--sharedir"], capture_output=True, text=True)
        if shared.returncode:
            raise Error(f"{pg_config} failed: {shared.stderr}")
        folder = Path(shared.stdout.strip()) / "extension"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in sources.extension_files().items():
            (folder / name).write_text(text, encoding="utf-8")
            (folder / name).chmod(0o644)
    except OSError as error:
        raise Error(f"cannot write to {folder}: {error.strerror}. Use a user who can") from None
    return f"the extension's files are in {folder}. Now run: CREATE EXTENSION pgttl"
