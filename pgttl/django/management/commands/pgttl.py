"""`manage.py pgttl`: the command line, on one of the project's databases."""

import argparse
from typing import Any

from django.core.management import BaseCommand, CommandError, CommandParser
from django.db import DEFAULT_DB_ALIAS, connections
from psycopg import pq
from psycopg.conninfo import make_conninfo

from pgttl.cli import main


def _dsn(alias: str) -> str:
    if alias not in connections or connections[alias].vendor != "postgresql":
        raise CommandError(f"DATABASES has no PostgreSQL database {alias!r}. Pass --database.")
    connection: Any = connections[alias]
    known = {option.keyword.decode() for option in pq.Conninfo.get_defaults()}
    parts = {key: item for key, item in connection.get_connection_params().items() if key in known}
    if role := connection.settings_dict["OPTIONS"].get("assume_role"):
        escaped = role.replace("\\", "\\\\").replace(" ", "\\ ")
        parts["options"] = f"{parts.get('options', '')} -c role={escaped}"
    return make_conninfo("", **parts)


class Command(BaseCommand):
    help = "Runs a pgttl command, such as run, status or doctor, on the project's database."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--database", default=DEFAULT_DB_ALIAS, help="An alias in DATABASES.")
        parser.add_argument("words", nargs=argparse.REMAINDER, help="The command and its options.")

    def handle(self, *_: Any, **options: Any) -> None:
        dsn = _dsn(options["database"])
        defaults = {name: {"dsn": dsn, "dsns": [dsn]} for name in main.commands if name != "demo"}
        try:
            main.main(options["words"], prog_name="manage.py pgttl", default_map=defaults)
        except SystemExit as ending:
            if ending.code:
                raise
