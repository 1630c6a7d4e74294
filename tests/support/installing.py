"""Putting pgttl into a database, from the sources or from a dump."""

from pgttl._connection import connect
from pgttl.schema import _installer
from pgttl.schema._sources import Sources


def install(dsn, sources=None):
    warnings = []
    with connect(dsn) as conn:
        done = _installer.install_release(conn, sources or Sources(), warnings.append)
    return "\n".join([done, *(f"warning: {warning}" for warning in warnings)])


def restore(source, target, form, *options):
    path = source.server.folder / f"{source.name}.dump"
    source.tool("pg_dump", "-F", form, "-f", path, *options, source.dsn)
    if form == "plain":
        target.tool("psql", "-X", "-v", "ON_ERROR_STOP=1", "-f", path, target.dsn)
    else:
        target.tool("pg_restore", "--exit-on-error", "-d", target.dsn, path)
