"""Waiting for something to happen, and watching that it does not."""

import time


def wait_for(condition, seconds=15):
    give_up_at = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < give_up_at, f"not true within {seconds} s"
        time.sleep(0.01)
    return result


def stays(measure, seconds=0.7):
    """Asserts that something does not happen, which only watching for a while can show."""
    first, until = measure(), time.monotonic() + seconds
    while time.monotonic() < until:
        time.sleep(0.05)
        assert measure() == first
    return first
