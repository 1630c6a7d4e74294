"""Zones, moments and periods for Hypothesis to draw."""

from datetime import datetime, timedelta, timezone

from hypothesis import strategies as st

from tests.support.model import Period

ZONES = st.sampled_from(["UTC", "Europe/Berlin", "America/Havana", "Australia/Lord_Howe"])


# Month ends and clock changes, all past, so that CALL pgttl.run() finds them due.
AWKWARD = [(2020, 1, 31), (2020, 2, 29), (2020, 3, 8), (2020, 3, 29), (2020, 10, 4), (2020, 10, 25)]
MOMENTS = st.builds(
    lambda day, minutes, micros: (
        datetime(*day, tzinfo=timezone.utc) + timedelta(minutes=minutes, microseconds=micros)
    ),
    st.sampled_from([*AWKWARD, (2200, 1, 1)]),
    st.integers(-4, 8).map(lambda n: n * 30) | st.integers(-3000, 3000),
    st.integers(-1, 1),
)
PERIODS = st.builds(
    Period,
    st.sampled_from([0, 0, 1, 13]),
    st.sampled_from([0, 1, 30]),
    st.sampled_from([0, 1, 36 * 10**8]),
)
