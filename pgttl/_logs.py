"""One line per event on stderr, as text or JSON. Values are quoted, so names stay data."""

import json
import logging
import sys
from contextlib import suppress
from datetime import datetime, timezone

from pgttl._errors import printable

_logger = logging.getLogger("pgttl")


def _emit(level: int, event: str, given: dict[str, object]) -> None:
    """The message is whole, for an application's own formatter."""
    fields = {key: item for key, item in given.items() if item is not None}
    pairs = (f"{key}={json.dumps(item, ensure_ascii=False)}" for key, item in fields.items())
    message = printable(" ".join([event, *pairs]))
    _logger.log(level, message, extra={"event": event, "fields": fields})


def log(event: str, **fields: object) -> None:
    _emit(logging.INFO, event, fields)


def warn(event: str, **fields: object) -> None:
    _emit(logging.WARNING, event, fields)


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, timezone.utc)
        head = {
            "time": moment.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
        }
        if self._as_json:
            event = getattr(record, "event", record.getMessage())
            return json.dumps(head | {"event": event} | getattr(record, "fields", {}))
        return " ".join([*head.values(), record.getMessage()])


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up each time, since a progress bar swaps it to keep lines above it.
        with suppress(OSError):
            sys.stderr.write(self.format(record) + "\n")
            sys.stderr.flush()


def configure(*, as_json: bool) -> None:
    handler = _Handler()
    handler.setFormatter(_Formatter(as_json))
    _logger.handlers[:] = [handler]
    _logger.setLevel(logging.INFO)
    _logger.propagate = False
    logging.getLogger("psycopg").addHandler(logging.NullHandler())
