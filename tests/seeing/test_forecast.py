"""The forecast against what then falls due. The model test has it under each mix of rules."""

import json
import os

import pytest

from tests.support.db import refused
from tests.support.processes import cli


@pytest.fixture
def db(db):
    """Row n falls due in n - 2.5 days."""
    db("""CREATE TABLE t (id int PRIMARY KEY, expires_at timestamptz, tenant int);
        INSERT INTO t SELECT n, now() + (n - 2.5) * interval '1 day', n % 2
        FROM generate_series(1, 8) n; INSERT INTO t VALUES (9, NULL, 0), (10, 'infinity', 1)""")
    return db


def forecast(db, horizon="4 days", step="1 day", policy="t"):
    return db.records("SELECT * FROM pgttl.forecast(%s, %s, %s)", policy, horizon, step)


def counts(db, *arguments, **named):
    return [step.due for step in forecast(db, *arguments, **named)]


@pytest.mark.parametrize(
    "rule, expected, estimate",
    [
        ({}, [2, 1, 1, 1, 1], None),
        ({"paused": True, "after": "2 days", "only_when": "id <> 3"}, [0, 1, 1, 0, 1], None),
        (
            {"after": "1 day", "per": "tenant", "periods": "SELECT 1, interval '2 days'"},
            [0, 1, 0, 1, 0],
            None,
        ),
        ({"keep_last": 5}, [2, 1, 1, 0, 0], "keep_last"),
        ({"due_when": "tenant = 1"}, [1, 1, 0, 1, 0], "due_when"),
        ({"unless": "tenant = 1"}, [1, 0, 1, 0, 1], "unless"),
        ({"deadline": None, "keep_last": 7, "order_by": "id"}, [3, 0, 0, 0, 0], "keep_last"),
        ({"deadline": None, "due_when": "id < 4"}, [3, 0, 0, 0, 0], "due_when"),
    ],
)
def test_each_rule_is_counted_and_a_guess_is_called_one(db, rule, expected, estimate):
    db.declare(**rule)
    steps = forecast(db)
    assert [step.due for step in steps] == expected
    assert steps[0].starts_at is steps[0].estimate is None
    assert [step.starts_at for step in steps[1:]] == [step.ends_at for step in steps[:-1]]
    assert all(estimate in s.estimate if estimate else s.estimate is None for s in steps[1:])
    assert db.count(f"pgttl.due_rows('t', '{steps[-1].ends_at}')") == sum(expected)
    assert db.count() == 10


def test_held_rows_fall_due_when_their_hold_ends(db):
    db.declare()
    db("SELECT pgttl.hold('short', 't', 'id < 4', duration => '60 hours')")
    db("SELECT pgttl.hold('long', 't', 'id = 1')")
    assert counts(db) == [0, 0, 1, 3, 1]


def test_partitions_are_counted_by_their_rows_when_they_go(db):
    db("CREATE TABLE p (LIKE t) PARTITION BY RANGE (expires_at)")
    for name, start, end in (("a", -60, -24), ("b", -24, 62), ("c", 62, 999)):
        bounds = [f"now() + interval '{hours} hours'" for hours in (start, end)]
        db(f"CREATE TABLE {name} PARTITION OF p FOR VALUES FROM ({bounds[0]}) TO ({bounds[1]})")
    db("INSERT INTO p SELECT * FROM t WHERE id < 9")
    db.declare("p", action="drop_partition")
    assert counts(db, policy="p") == [1, 0, 0, 4, 0]


def test_the_last_step_ends_at_the_horizon_and_the_defaults_are_30_days(db):
    db.declare()
    assert counts(db, "5 days", "2 days") == [2, 2, 2, 1]
    assert counts(db, "1 day", "1 year") == [2, 1]
    assert db.count("pgttl.forecast('t')") == 31


def test_a_large_table_is_sampled_unless_its_index_finds_few(db):
    db("""CREATE TABLE big (expires_at timestamptz) WITH (fillfactor = 10);
        INSERT INTO big SELECT now() + (n % 100 + 0.5) * interval '1 day'
        FROM generate_series(1, 130000) n; ANALYZE big""")
    db.declare("big", name="scanned", index="none")
    _, step = forecast(db, "50 days", "50 days", "scanned")
    assert (step.due, step.estimate) == (pytest.approx(65_000, rel=0.1), "counted in a sample")
    db("CREATE INDEX ON big (expires_at)")
    db.declare("big")
    _, step = forecast(db, "50 days", "50 days", "big")
    assert (step.due, step.estimate) == (65_000, None)


def test_bad_periods_are_refused(db):
    db.declare()
    for horizon, step in (("-1 day", "1 day"), ("1 day", "0"), ("9000 years", "100 years")):
        with refused("must be positive"):
            forecast(db, horizon, step)
    with refused("over 1,000 steps"):
        forecast(db, "1 year", "1 second")
    for option in ("--after=90", "--step=6m", "--horizon=-1 day"):
        done = cli("forecast", option, "--dsn", db.dsn)
        assert (done.returncode, "no clear unit" in done.stderr) == (2, True)


def test_the_command_draws_bars_and_tries_another_period_without_changing_it(db):
    db("INSERT INTO t SELECT n, now() + interval '1 hour' FROM generate_series(11, 13) n")
    db.declare(unless="false")
    monitor = db.role("monitor", "monitor")
    words = ["forecast", "t", "--horizon", "2 days", "--dsn", monitor.dsn]
    lines = cli(*words).stdout.splitlines()
    assert [line.count("█") for line in lines[1:4]] == [0, 44, 11]
    assert lines[4] == "~ an estimate: unless is judged as of now"
    assert "#" * 44 in cli(*words, env=os.environ | {"PYTHONIOENCODING": "ascii"}).stdout
    tried = json.loads(cli(*words, "--after", "1 day", "--json").stdout)
    assert [step["due"] for step in tried] == [1, 1, 4]
    assert counts(db, "2 days") == [2, 4, 1]
