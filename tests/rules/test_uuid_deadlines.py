"""The time in a version 7 UUID as a deadline."""

from datetime import datetime, timedelta, timezone
from uuid import UUID

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.db import refused
from tests.support.waiting import wait_for

EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
MILLISECOND = timedelta(milliseconds=1)


def made(moment, version=7, variant=2):
    return UUID(int=(moment - EPOCH) // MILLISECOND << 80 | version << 76 | variant << 62 | 12345)


def days_ago(days):
    return datetime.now(timezone.utc) - timedelta(days)


def test_the_time_is_exact(db):
    @given(st.integers(0, 253_402_300_799_999))
    def check(milliseconds):
        moment = EPOCH + milliseconds * MILLISECOND
        assert db.one("SELECT pgttl._from_uuid(%s)", made(moment)) == moment

    check()


@pytest.mark.parametrize("column", ["uuid", "code"])
def test_only_an_old_uuid_of_version_7_goes(db, column):
    db(f"CREATE DOMAIN code AS uuid; CREATE TABLE t (id {column} PRIMARY KEY)")
    old = made(days_ago(31))
    kept = [made(days_ago(29)), UUID(int=0), UUID(int=2**128 - 1), made(days_ago(31), variant=3)]
    kept += [made(days_ago(31), version) for version in (1, 4, 6, 8)]
    db("INSERT INTO t SELECT unnest(%s::uuid[])", [old, *kept])
    db.declare("t", "id", after="30 days")
    assert db.one("SELECT due, no_deadline FROM pgttl.preview('t')") == (1, 7)
    assert db.run() == 1
    assert db.audited() == [str(old)]
    assert set(db.findings()) == {"no_driver"}


def test_a_write_wakes_the_supervisor(db):
    db("CREATE TABLE t (id uuid PRIMARY KEY)")
    db.declare("t", "id", after="1 day")
    db.supervise().asleep()
    db("INSERT INTO t VALUES (gen_random_uuid()), (%s)", old := made(days_ago(2)))
    assert wait_for(db.audited) == [str(old)]


def test_after_cannot_be_forgotten(db):
    db("CREATE TABLE t (id uuid PRIMARY KEY)")
    with refused("a UUID holds the time when it was made", hint="after => '90 days'"):
        db.declare("t", "id", after=None)
