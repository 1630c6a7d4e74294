"""Installing, upgrading and removing the schema."""

import shutil
import subprocess
from pathlib import Path

import psycopg
from psycopg import IsolationLevel
from psycopg.errors import Diagnostic

from pgttl._connection import SAFE_PATH, Connection, value
from pgttl._errors import Error, printable
from pgttl.schema._releases import INSTALLED, SCHEMA, refuse_newer
from pgttl.schema._sources import Sources

_LOCK = "SELECT pg_catalog.pg_advisory_xact_lock(1886680068, 0)"
# Unlike to_regclass, a query sees an install that committed while this one waited for the lock.
_STATE = """SELECT
    n.oid IS NOT NULL AS has_schema,
    EXISTS (SELECT FROM pg_class WHERE relnamespace = n.oid AND relname = '_installed')
        AS installed,
    EXISTS (SELECT FROM pg_depend WHERE refobjid = n.oid
            AND refclassid = 'pg_namespace'::regclass AND deptype = 'n') AS occupied,
    EXISTS (SELECT FROM pg_extension WHERE extname = 'pgttl') AS extension,
    coalesce(pg_has_role(n.nspowner, 'USAGE'), true)
        AND has_database_privilege(current_database(), 'CREATE') AS allowed
FROM (SELECT) AS one LEFT JOIN pg_namespace AS n ON n.nspname = 'pgttl'"""
_WRONG_GRANTS = """SELECT pgttl._lost_grants()
    OR EXISTS (SELECT FROM pgttl._stray_grants() WHERE NOT reads_only)"""
_STALE = """SELECT id, name FROM pgttl._seen_policies AS p
WHERE dropped_at IS NULL AND pgttl._may_drive(home) AND pgttl._is_stale(ROW(p.*)) ORDER BY id"""
# The schema may be that of an earlier release.
_GOES_IN_PARTS = "SELECT pg_catalog.to_regproc('pgttl._uninstall_part') IS NOT NULL"


def install(conn: Connection, sources: Sources) -> str:
    """Returns what happened, as a sentence, and a line for each thing that needs attention."""
    if conn.info.server_version < 140000:
        raise Error("pgttl needs PostgreSQL 14 or later")
    warnings: list[str] = []

    def note(notice: Diagnostic) -> None:
        warnings.append(". ".join(filter(None, [notice.message_primary, notice.message_hint])))

    conn.isolation_level = IsolationLevel.READ_COMMITTED
    conn.add_notice_handler(note)
    try:
        with conn.transaction():
            done = _install_schema(conn, sources)
        # Each policy has a transaction of its own, so no user's table is locked beside another.
        for policy in conn.execute(_STALE).fetchall():
            with conn.transaction():
                if problem := value(conn, "SELECT pgttl._try_refresh(%s, '5s')", policy["id"]):
                    warnings.append(f"policy {policy['name']!r} is still stale: {problem}")
    finally:
        conn.remove_notice_handler(note)
    return "\n".join([done, *(f"warning: {printable(text)}" for text in warnings)])


def _install_schema(conn: Connection, sources: Sources) -> str:
    conn.execute(SAFE_PATH)
    conn.execute("SET LOCAL client_min_messages = warning")
    conn.execute(_LOCK)
    (state,) = conn.execute(_STATE).fetchall()
    before = value(conn, SCHEMA) if state["installed"] else None
    is_current = before and before["checksum"] == sources.checksum()
    if before:
        refuse_newer(before, sources)
    if is_current and not value(conn, _WRONG_GRANTS):
        return f"pgttl {sources.release} is already installed"
    if state["extension"] and not is_current:
        raise Error("pgttl is an extension here. Run: ALTER EXTENSION pgttl UPDATE")
    if not state["allowed"]:
        raise Error(
            f'role "{conn.info.user}" may not install pgttl here. Connect as the owner of the'
            " database, or as the role that installed it"
        )
    if state["occupied"] and not before:
        raise Error("the schema pgttl exists and holds other objects. Rename it first")
    conn.execute(
        "SELECT set_config('citus.enable_ddl_propagation', 'off', true)"
        " FROM pg_extension WHERE extname = 'citus'"
    )
    if is_current:
        conn.execute("SELECT pgttl._reset_grants('{}'), pgttl._announce(0)")
        return f"pgttl {sources.release} is updated: its grants were reset"
    if not state["has_schema"]:
        conn.execute("CREATE SCHEMA pgttl")
    conn.execute(sources.script())
    if before:
        return f"pgttl {before['release']} is updated to {sources.release}"
    return f"pgttl {sources.release} is installed"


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
