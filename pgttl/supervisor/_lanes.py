"""Where a step runs: on the main connection, or beside it in a thread, where it delays nobody."""

import math
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import psycopg

from pgttl._waiting import Stop, now
from pgttl.supervisor._protocol import Session
from pgttl.supervisor._side import NoSideError, Side
from pgttl.supervisor._turn import SLOW_SECONDS, Turn


class Others(NamedTuple):
    """The policies that a step on the main connection may be holding up."""

    exist: bool
    are_due: bool
    excepted: list[int]  # the step's own policy, and the slow ones


@dataclass
class _OnMain:
    turn: Turn
    check_at: float
    cancelled: bool = False


@dataclass
class _Aside:
    turn: Turn
    done: Stop = field(default_factory=Stop)
    error: Exception | None = None


class Lanes:
    """`others` is called from another thread, while a step runs on the main connection."""

    def __init__(self, main: Session, side: Side, others: Callable[[int], Others]) -> None:
        self._main = main
        self._side = side
        self._others = others
        self._on_main: _OnMain | None = None
        self._aside: _Aside | None = None
        # Keeps a cancel that is on its way from reaching the statement after the one it was for.
        self._cancelling = threading.Lock()
        main.link.watcher = self._watch

    @property
    def has_side(self) -> bool:
        return self._side.is_available

    @property
    def done(self) -> Stop | None:
        """Is set when the step on the side has ended. None if there is no such step."""
        return self._aside.done if self._aside else None

    def take(self, turn: Turn) -> None:
        """On the main connection. A step that is slow while others wait is cancelled."""
        self._on_main = running = _OnMain(turn, check_at=now() + SLOW_SECONDS)
        try:
            turn.take(self._main)
        except psycopg.errors.QueryCanceled:
            if not running.cancelled:
                raise
        finally:
            with self._cancelling:
                self._on_main = None

    def start(self, turn: Turn) -> None:
        """On the side, which must be free."""
        self._aside = aside = _Aside(turn)

        def take() -> None:
            try:
                with suppress(NoSideError), self._side.use() as session:
                    turn.take(session)
            except Exception as error:
                aside.error = error
            finally:
                aside.done.set()

        threading.Thread(target=take, daemon=True).start()

    def collect(self) -> Turn | None:
        """The turn on the side, once it has ended. Its error is raised, as on the main one."""
        if not (aside := self._aside) or not aside.done.is_set:
            return None
        self._aside = None
        if aside.error:
            raise aside.error
        return aside.turn

    def close(self) -> Turn | None:
        """Cancels the step on the side, and returns its turn: it may have committed first."""
        self._side.close()
        aside, self._aside = self._aside, None
        return aside.turn if aside else None

    def _watch(self) -> None:
        """For the thread that watches every database, so it must not wait."""
        self._side.watch()
        if (running := self._on_main) and now() >= running.check_at and self.has_side:
            running.check_at = math.inf
            threading.Thread(target=self._make_way, args=[running], daemon=True).start()

    def _make_way(self, running: _OnMain) -> None:
        with suppress(NoSideError, psycopg.Error):
            if self._holds_up_others(running.turn):
                with self._cancelling:
                    if self._on_main is running:
                        running.cancelled = True
                        self._main.link.cancel()
        running.check_at = now() + SLOW_SECONDS / 2

    def _holds_up_others(self, turn: Turn) -> bool:
        """A busy connection is sent no notification, so a leader asks on the side what is due.

        Raises if there is no side, since the step would then have nowhere to go.
        """
        others = self._others(turn.policy_id)
        may_be_notified = turn.leading and others.exist
        if not (others.are_due or may_be_notified):
            return False
        if self._aside and not self._aside.done.is_set:
            return self._side.is_open  # too busy to ask
        with self._side.use() as session:
            return others.are_due or session.may_have_work(others.excepted, within=SLOW_SECONDS)
