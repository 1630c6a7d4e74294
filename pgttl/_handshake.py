"""What a supervisor and a consumer find out about a new connection before they rely on it."""

import secrets

from pgttl._connection import Ask, Connection, connect
from pgttl._errors import Error
from pgttl._waiting import Stop, listen

PROTOCOL = 1


def check_protocol(ask: Ask) -> bool:
    """Raises if the database has dropped this program's protocol.

    Returns False if it has no protocols: pgttl is not installed, or is older than they are.
    """
    if not ask("SELECT pg_catalog.to_regproc('pgttl._protocols') IS NOT NULL"):
        return False
    if PROTOCOL not in ask("SELECT pgttl._protocols()"):
        raise Error(
            f"the database's pgttl schema (release {ask('SELECT pgttl.version()')}) is newer than"
            f" this program, and no longer speaks its protocol ({PROTOCOL}). Upgrade the pgttl"
            f" package"
        )
    return True


def is_pooled(dsn: str, conn: Connection, ask: Ask, stop: Stop) -> bool:
    """Whether a pooler in transaction mode keeps notifications from this connection.

    Any pooler gives a backend's pid of its own making. In transaction mode LISTEN also succeeds,
    and then hears only itself.
    """
    if ask("SELECT pg_catalog.pg_backend_pid()") == conn.info.backend_pid:
        return False
    channel = f"pgttl_probe_{secrets.token_hex(8)}"
    ask(f"LISTEN {channel}")
    with connect(dsn) as other:
        other.execute("SELECT pg_catalog.pg_notify(%s, 'probe')", [channel])
    heard = listen(conn, 1, stop)
    ask(f"UNLISTEN {channel}")
    return not heard
