"""A schema per tenant: `pgttl apply` with nothing to change, beside release 0.1.0."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from bench.lab import Lab, Result, expect, timed, versus
from pgttl._connection import connect
from tests.support.releases import Release

_TABLES = {"sessions": "", "events": "", "jobs": 'name = "{}done"\nonly_when = "done"\n'}
_ENTRY = '[[policy]]\n{}\ndeadline = "at"\nafter = "30 days"\n{}\n'


def schemas(lab: Lab) -> Iterator[Result]:
    tenants = [f"tenant_{number}" for number in range(lab.rows(200))]
    columns = "(id int PRIMARY KEY, at timestamptz, done boolean)"
    script = [f"CREATE SCHEMA {tenant};" for tenant in tenants] + [
        f"CREATE TABLE {tenant}.{table} {columns};" for tenant in tenants for table in _TABLES
    ]
    files = {
        "now": "".join(
            _ENTRY.format(f'schemas = "tenant_*"\nrelation = "{table}"', more.format(""))
            for table, more in _TABLES.items()
        ),
        "0.1.0": "".join(
            _ENTRY.format(f'relation = "{t}.{table}"', (more or f'name = "{{}}{table}"').format(t))
            for t in tenants
            for table, more in _TABLES.items()
        ),
    }
    with tempfile.TemporaryDirectory() as folder:
        Release("0.1.0", Path(folder))
        dsns = {name: lab.server.new_database(f"schemas_{n}") for n, name in enumerate(files)}

        def command(name: str, *words: str) -> float:
            line = [sys.executable, "-m", "pgttl", *words, "--dsn", dsns[name]]
            place = folder if name == "0.1.0" else None
            return timed(lambda: subprocess.run(line, cwd=place, check=True, capture_output=True))

        def apply(name: str) -> float:
            return command(name, "apply", f"{folder}/{name}.toml")

        for name, text in files.items():
            Path(folder, f"{name}.toml").write_text(text)
            command(name, "install")
            with connect(dsns[name]) as conn:
                conn.execute("".join(script))
                apply(name)
                expect(conn, "SELECT count(*) FROM pgttl.policies", 3 * len(tenants))
                conn.execute("SET client_min_messages = error; ANALYZE")
        got = lab.in_turn({"now": lambda: apply("now"), "0.1.0": lambda: apply("0.1.0")})
    work = f"apply with nothing to change, {len(tenants)} schemas of three tables"
    yield versus(work, got["now"], "release 0.1.0", got["0.1.0"], "s", lower_by=10)
