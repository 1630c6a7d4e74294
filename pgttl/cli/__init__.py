"""The command `pgttl`."""

from pgttl.cli._commands import main

__all__ = ["main"]
