"""Which release a database has, and whether this program may work with it."""

import psycopg

from pgttl._connection import Ask, Connection, asking, connect
from pgttl._errors import Error
from pgttl.schema._sources import Sources

INSTALLED = "SELECT pg_catalog.to_regclass('pgttl._installed') IS NOT NULL"
_SCHEMA = """SELECT pg_catalog.jsonb_build_object('release', release, 'checksum', checksum,
    'migrations', ARRAY(SELECT name FROM pgttl._migrations)) FROM pgttl._installed"""


def check_schema(ask: Ask) -> None:
    """The commands call private routines, so the database must be of this release."""
    sources = Sources()
    schema = ask(_SCHEMA) if ask(INSTALLED) else None
    if schema is None:
        raise Error("pgttl is not installed in this database. Run: pgttl install")
    if schema["release"] not in sources.releases or set(schema["migrations"]) - set(
        sources.migrations
    ):
        raise Error(
            f"the database's pgttl schema (release {schema['release']}) is newer than this program"
            f" ({sources.release}). Upgrade the pgttl package"
        )
    if schema["release"] != sources.release:
        raise Error(
            f"the database has pgttl {schema['release']}, and this program is {sources.release}."
            " Run: pgttl install"
        )


def connect_installed(dsn: str) -> Connection:
    conn = connect(dsn)
    try:
        check_schema(asking(conn))
    except BaseException:
        conn.close()
        raise
    conn.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
    return conn
