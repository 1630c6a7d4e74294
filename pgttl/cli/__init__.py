"""The command `pgttl`."""

from pgttl.cli._main import main

__all__ = ["main"]
