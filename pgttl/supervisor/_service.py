"""The process behind `pgttl run`: a thread per database, and a main thread that watches them."""

import os
import signal
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack

from pgttl._errors import Error, describe
from pgttl._logs import warn
from pgttl._waiting import Stop
from pgttl.supervisor._link import Link
from pgttl.supervisor._supervisor import Options, Supervisor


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
    """Runs the jobs to their end, and cuts any link whose statement is past its time limit."""
    threads = [threading.Thread(target=job, daemon=True) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        while thread.is_alive():
            thread.join(0.25)
            open_links = [link for link in links() if link]
            for link in open_links:
                link.cut_if_late()
            if stop.is_set and not open_links:
                return  # what is left is only trying to connect


def serve(dsns: list[str], options: Options, listen: tuple[str, int] | None) -> None:
    """Returns when stopped, and raises if no database can be driven."""
    stop = stop_on_signals()
    failures: list[Exception] = []
    metrics = None
    if listen:
        from pgttl.supervisor._metrics import Metrics

        metrics = Metrics()
    supervisors = [Supervisor(dsn, options, stop, metrics) for dsn in dsns]

    def job(supervisor: Supervisor) -> Callable[[], None]:
        def run() -> None:
            while not stop.is_set:
                try:
                    supervisor.run()
                except Exception as error:
                    if len(supervisors) == 1 or not isinstance(error, Error):
                        failures.append(error)
                        stop.set()
                    else:  # one shard's trouble must not stop the others
                        warn("cannot drive", database=supervisor.database, reason=describe(error))
                        stop.wait(60)

        return run

    with ExitStack() as stack:
        if listen and metrics:
            from pgttl.supervisor._listener import listening

            stack.enter_context(listening(listen, supervisors, metrics))
        run_threads(map(job, supervisors), lambda: [s.link for s in supervisors], stop)
    if failures:
        raise failures[0]
