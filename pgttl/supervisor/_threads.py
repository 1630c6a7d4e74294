"""A thread per database, and a main thread that takes the signals and watches the time."""

import os
import signal
import threading
from collections.abc import Callable, Iterable

from pgttl._waiting import Stop
from pgttl.supervisor._link import Link


def stop_on_signals() -> Stop:
    """The first signal lets the running batch finish. A second ends the process at once."""
    stop = Stop()

    def handle(number: int, _frame: object) -> None:
        if stop.is_set:
            os._exit(128 + number)
        stop.set()

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, handle)
    return stop


def run_threads(
    jobs: Iterable[Callable[[], None]], links: Callable[[], Iterable[Link | None]], stop: Stop
) -> None:
    """Runs the jobs to their end, and watches each link for a statement that takes too long."""
    threads = [threading.Thread(target=job, daemon=True) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        while thread.is_alive():
            thread.join(0.25)
            open_links = [link for link in links() if link]
            for link in open_links:
                link.watch()
            if stop.is_set and not open_links:
                return  # what is left is only trying to connect
