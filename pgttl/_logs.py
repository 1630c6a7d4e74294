"""One line per event on stderr, as text or JSON. Values are quoted, so names stay data."""

import json
import logging
import sys
from contextlib import suppress
from datetime import datetime, timezone

from pgttl._errors import printable

_logger = logging.getLogger("pgttl")


def log(event: str, **fields: object) -> None:
    _logger.info(event, extra={"fields": fields})


def warn(event: str, **fields: object) -> None:
    _logger.warning(event, extra={"fields": fields})


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, timezone.utc)
        head = {
            "time": moment.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": record.getMessage(),
        }
        fields = {k: item for k, item in getattr(record, "fields", {}).items() if item is not None}
        if self._as_json:
            return json.dumps(head | fields)
        pairs = (f"{key}={json.dumps(item, ensure_ascii=False)}" for key, item in fields.items())
        return printable(" ".join([*head.values(), *pairs]))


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
