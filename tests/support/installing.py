"""Putting pgttl into a database, from the sources or from a dump."""

from pgttl._connection import connect
from pgttl.schema import _installer
from pgttl.schema._sources import Sources


def install(dsn, sources=None):
    with connect(dsn) as conn:
        return _installer.install(conn, sources or Sources())


def restore(source, target, form, *options):
    path = source.server.folder / f"{source.name}.dump"
    source.tool("pg_dump", "-F", form, "-f", path, *options, source.dsn)
    if form == "plain":
        target.tool("psql", "-X", "-v", "ON_ERROR_STOP=1", "-f", path, target.dsn)
    else:
        target.tool("pg_restore", "--exit-on-error", "-d", target.dsn, path)
