"""A consumer of a subscription's events."""

import json
import logging
import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from typing import Any

import psycopg

from pgttl._connection import Connection, asking, connect, value
from pgttl._errors import UnreachableError, describe
from pgttl._handshake import check_protocol, is_pooled
from pgttl._waiting import Backoff, Stop, listen, now

_logger = logging.getLogger("pgttl.consumer")
# In a failover, a connection may reach the standby before it is promoted.
_PASSING = (psycopg.OperationalError, psycopg.errors.ReadOnlySqlTransaction, UnreachableError)
# A consumer calls only public functions, so it also works with a schema older than the protocol.
_CLAIM = """SELECT receipt, policy, key::pg_catalog.text, data::pg_catalog.text, action, reason
FROM pgttl.claim(%s, %s, %s)"""
_WAIT = """SELECT pg_catalog.date_part('epoch', pgttl.next_event(%s))
    OPERATOR(pg_catalog.-) pg_catalog.date_part('epoch', pg_catalog.clock_timestamp())"""


def _float_if_exact(digits: str) -> float | Decimal:
    return float(digits) if Decimal(repr(float(digits))) == Decimal(digits) else Decimal(digits)


def _connect(dsn: str) -> Connection:
    conn = connect(dsn)
    with ExitStack() as on_error:
        on_error.callback(conn.close)
        check_protocol(asking(conn))
        on_error.pop_all()
    return conn


@dataclass(frozen=True)
class Event:
    """One settled row. `key` is None where the policy audits counts.

    A number with decimals is a Decimal in `key`, and in `data` where a float would change it.
    """

    policy: str
    key: dict[str, Any] | None
    data: dict[str, Any] | None
    action: str
    reason: str


class Consumer:
    """Calls `handler` for each event: at least once, after commit, and outside any transaction.

    An event whose handler raises is offered again after `retry_after`, or by default after the
    policy's own doubling back-off, and holds up no other event. `lease` must cover the handling of
    `max_rows` events.
    """

    def __init__(
        self,
        dsn: str,
        subscription: str,
        handler: Callable[[Event], object],
        *,
        max_rows: int = 10,
        lease: timedelta = timedelta(seconds=30),
        retry_after: timedelta | None = None,
    ) -> None:
        self._dsn = dsn
        self._subscription = subscription
        self._handler = handler
        self._max_rows = max_rows
        self._lease = lease
        self._retry_after = retry_after
        self._stop = Stop()

    def drain(self) -> int:
        """Handles the events that can be claimed now, and returns how many succeeded."""
        with _connect(self._dsn) as conn:
            return self._drain(conn)

    def run(self) -> None:
        """Handles events until `stop`, sleeping in between, and reconnecting when it must."""
        backoff = Backoff()
        while not self._stop.is_set:
            try:
                with _connect(self._dsn) as conn:
                    backoff.reset()
                    self._serve(conn)
            except _PASSING as error:
                _logger.warning("reconnecting: %s", describe(error))
                backoff.wait(self._stop)

    def stop(self) -> None:
        """Ends `run` after the events in hand. Safe in a signal handler or another thread."""
        self._stop.set()

    def _serve(self, conn: Connection) -> None:
        pooled = is_pooled(self._dsn, conn, asking(conn), self._stop)
        if not pooled:
            conn.execute("LISTEN pgttl_events")
        while not self._stop.is_set:
            self._drain(conn)
            wait = value(conn, _WAIT, self._subscription)
            # An event that is due and was not claimed is being claimed by another consumer.
            wait = math.inf if wait is None else max(wait, 0.02)
            wake_at = now() + (min(wait, 1) if pooled else wait)
            while now() < wake_at and not self._stop.is_set:
                if self._subscription in listen(conn, wake_at - now(), self._stop):
                    break

    def _drain(self, conn: Connection) -> int:
        handled = 0
        conn.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
        while not self._stop.is_set:
            lease_ends = now() + self._lease.total_seconds()
            with conn.transaction():
                rows = conn.execute(
                    _CLAIM, [self._subscription, self._max_rows, self._lease]
                ).fetchall()
            if not rows:
                break
            for row in rows:
                row["key"] = json.loads(row["key"] or "null", parse_float=Decimal)
                row["data"] = json.loads(row["data"] or "null", parse_float=_float_if_exact)
                handled += self._handle(conn, row.pop("receipt"), Event(**row))
                if now() >= lease_ends:
                    break  # the rest may be another consumer's by now
        return handled

    def _handle(self, conn: Connection, receipt: object, event: Event) -> bool:
        try:
            self._handler(event)
        except Exception as error:
            _logger.exception("the handler failed on an event of policy %r", event.policy)
            reason = f"{type(error).__name__}: {describe(error)}"
            conn.execute("SELECT pgttl.nack(%s, %s, %s)", [receipt, self._retry_after, reason])
            return False
        conn.execute("SELECT pgttl.ack(%s)", [receipt])
        return True
