"""The second connection, which is open only while a slow policy has use for it."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psycopg

from pgttl._errors import Error, describe
from pgttl._logs import warn
from pgttl._waiting import now
from pgttl.supervisor._protocol import Session

_LINGER_SECONDS = 2.0  # longer than a poller's round, and than the pauses within a pass
_RETRY_SECONDS = 30.0
_CANCEL_SECONDS = 2.0


class NoSideError(Exception):
    """The connection could not be opened, or is wanted no more."""


class Side:
    """Threads use it one at a time. Any thread may watch it or close it."""

    def __init__(self, main: Session, database: str, *, leading: bool, allowed: bool) -> None:
        self._dsn = main.dsn
        self._database = database
        self._leading = leading
        self._main = main.backend() if allowed else None
        self._lock = threading.Lock()
        self._session: Session | None = None
        self._closed = not allowed
        self._retry_at = -math.inf
        self._problem: str | None = None

    @property
    def is_available(self) -> bool:
        return not self._closed and now() >= self._retry_at

    @property
    def is_open(self) -> bool:
        return self._session is not None

    @contextmanager
    def use(self) -> Iterator[Session]:
        with self._lock:
            try:
                session = self._session or self._open()
                if self._closed:
                    raise NoSideError
                yield session
            finally:
                if self._closed or (self._session and self._session.link.conn.closed):
                    self._disconnect()

    def watch(self) -> None:
        if not (session := self._session):
            return
        session.link.watch()
        if now() > session.link.used_at + _LINGER_SECONDS and self._lock.acquire(blocking=False):
            self._disconnect()
            self._lock.release()

    def close(self) -> None:
        """Ends the statement in flight, and waits for that. A cancel can be missed or caught."""
        self._closed = True
        cut_at = now() + _CANCEL_SECONDS
        while not self._lock.acquire(timeout=0.05):
            if not (session := self._session):
                return  # it is still connecting, and will go no further
            if now() < cut_at:
                session.link.cancel()
            else:
                session.link.sever()
        self._disconnect()
        self._lock.release()

    def _open(self) -> Session:
        if not (self._main and self.is_available):
            raise NoSideError
        try:
            self._session = session = Session(self._dsn)
            session.adopt_time_limit()
            if session.backend().server != self._main.server:
                raise Error("it reached another server")
            if self._leading:
                session.act_for(self._main)
        except (Error, psycopg.Error) as error:
            self._disconnect()
            self._retry_at = now() + _RETRY_SECONDS
            if describe(error) != self._problem and not self._closed:
                self._problem = describe(error)
                warn("no second connection", database=self._database, reason=self._problem)
            raise NoSideError from None
        self._problem = None
        return session

    def _disconnect(self) -> None:
        session, self._session = self._session, None
        if session:
            session.link.close()
