"""`pgttl report`."""

import json
import sys
from pathlib import Path

import click

from pgttl._errors import UsageError
from pgttl.cli._options import dsn_option, json_option, policy_argument, say
from pgttl.cli._report._evidence import gather
from pgttl.schema._releases import connect_installed


@click.command("report")
@policy_argument
@dsn_option
@json_option
@click.option(
    "--output",
    type=click.Path(dir_okay=False, readable=False, writable=True, path_type=Path),
    help="The file to write. JSON is printed without one.",
)
def report(policy: str | None, dsn: str, as_json: bool, output: Path | None) -> None:
    """Write a page of evidence for an auditor.

    Exits 1 if anything has outstayed its period, or could not be checked.
    """
    from pgttl.cli._report._page import render

    if not (output or as_json):
        raise UsageError("pass --output report.html for the page, or --json")
    if output and not output.parent.is_dir():
        raise UsageError(f"cannot write {output}: there is no folder {output.parent}")
    with connect_installed(dsn) as conn:
        evidence = gather(conn, policy)
    text = json.dumps(evidence, indent=2) if as_json else render(evidence)
    if output is None:
        click.echo(text)
    else:
        try:
            output.write_text(text + "\n", encoding="utf-8")
        except OSError as error:
            raise UsageError(f"cannot write {output}: {error.strerror}") from None
        say(f"Wrote {output}")
    for each in evidence["policies"]:
        for problem in each["problems"]:
            say(f"{each['policy']}: {problem}")
    sys.exit(not evidence["success"])
