"""Errors as one line that is safe to print."""

import psycopg


class Error(Exception):
    """Something that the user can put right. The message names the cause and the fix."""


class UsageError(Error):
    """A bad argument or file."""


class UnreachableError(Error):
    """The server did not answer, and may later."""


def printable(text: str) -> str:
    """Escapes control characters, so that a name cannot forge a line or steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def describe(error: BaseException) -> str:
    """The message and hint alone: PostgreSQL's DETAIL and CONTEXT can quote rows."""
    if isinstance(error, psycopg.Error) and error.diag.message_primary:
        parts = [error.diag.message_primary, error.diag.message_hint]
        return printable(". ".join(part for part in parts if part))
    return printable(" ".join(str(error).split()) or type(error).__name__)
