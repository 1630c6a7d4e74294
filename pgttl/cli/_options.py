"""What several commands share: options, arguments, and passing the server's warnings on."""

import click
import psycopg

from pgttl._errors import printable

DSN_HELP = "A libpq connection string or URL. By default, libpq's environment."
dsn_option = click.option("--dsn", default="", help=DSN_HELP)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
policy_argument = click.argument("policy", required=False)


def warn(notice: psycopg.errors.Diagnostic) -> None:
    click.echo(printable(notice.message_primary or ""), err=True)
