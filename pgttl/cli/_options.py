"""The options and arguments that several commands take."""

import click

DSN_HELP = "A libpq connection string or URL. By default, libpq's environment."
dsn_option = click.option("--dsn", default="", help=DSN_HELP)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
policy_argument = click.argument("policy", required=False)
