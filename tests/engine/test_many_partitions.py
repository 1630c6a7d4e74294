"""A tree with many partitions by the deadline: only those that can matter are opened."""

import pytest

from tests.support.stepping import Stepper
from tests.support.waiting import wait_for

TABLE = "CREATE TABLE t (id int, tenant int, expires_at timestamptz) PARTITION BY {}"


def add_days(db, days, parent="t"):
    for day in days:
        db(f"""CREATE TABLE "{parent} {day}" PARTITION OF {parent}
               FOR VALUES FROM (current_date + {day}) TO (current_date + {day + 1})""")


@pytest.fixture
def crowded(db):
    db(TABLE.format("RANGE (expires_at)"))
    db("CREATE INDEX ON t (expires_at)")
    add_days(db, range(-150, 150))
    return db


def tables_locked(db, step):
    with db.conn.transaction():
        step()
        return db.count("""pg_class WHERE relispartition AND relkind = 'r'
            AND oid IN (SELECT relation FROM pg_locks WHERE pid = pg_backend_pid())""")


def test_a_wake_up_opens_only_the_partitions_near_the_present(crowded):
    db = crowded
    db("INSERT INTO t VALUES (1, 1, current_date + 2)")
    db.declare(capture=["id"])
    stepper = Stepper(db)
    stepper.until_asleep()
    db("INSERT INTO t VALUES (2, 1, now())")
    stepper.memo["review_took"] = "1 hour"  # no review of everything falls due meanwhile
    scans = "SELECT sum(pg_stat_get_xact_numscans(oid))::int FROM pg_class WHERE relispartition"

    def measure(step):
        with db.conn.transaction():
            before = db.one(scans)
            return tables_locked(db, step), db.one(scans) - before

    measured = stepper.until_asleep("write", "{}", measure)
    assert db.ids() == [1]
    assert max(locked for locked, _ in measured) == 1
    assert sum(scanned for _, scanned in measured) < 30


@pytest.mark.parametrize("driver", ["run", "settle", "supervisor"])
def test_due_rows_go_from_every_partition_and_no_other_does(crowded, driver):
    db = crowded
    db("CREATE TABLE rest PARTITION OF t DEFAULT")
    db.declare(after="3 days")
    db.configure(min_interval="0")
    db("INSERT INTO t SELECT n, 1, now() + n * interval '1 day' FROM generate_series(-160, 160) n")
    if driver == "supervisor":
        db.supervise()
        wait_for(lambda: db.count() == 163)
        db("INSERT INTO t VALUES (-500, 1, now() - interval '77 days')")
        wait_for(lambda: db.count() == 163)
    else:
        assert sum(iter(getattr(db, driver), 0)) == 158
    assert db.ids() == list(range(-2, 161))
    assert db.one("SELECT pgttl.next_deadline() = min(expires_at) + '72 h' FROM t")


def test_a_tree_by_tenant_and_then_by_time(db):
    db(TABLE.format("LIST (tenant)"))
    for tenant in (1, 2, 3):
        db(f"""CREATE TABLE t{tenant} PARTITION OF t FOR VALUES IN ({tenant})
               PARTITION BY RANGE (expires_at)""")
        add_days(db, range(-30, 30), f"t{tenant}")
    db.declare()
    db("""INSERT INTO t SELECT n, tenant, now() + n * interval '1 day'
          FROM generate_series(-29, 29) n, generate_series(1, 3) tenant""")
    locked = Stepper(db).until_asleep(measure=lambda step: tables_locked(db, step))
    assert db.count() == db.count("t WHERE id > 0") == 87
    # Where the tree is cut depends on the OIDs. At worst one part has all 90 that are due.
    assert max(locked) <= 90


def test_a_statement_trigger_on_the_root_still_fires(crowded):
    db = crowded
    db("CREATE TABLE fired (at timestamptz); INSERT INTO t VALUES (1, 1, now())")
    db.trigger("AFTER DELETE", "INSERT INTO fired VALUES (now()); RETURN NULL;", each="")
    db.declare()
    assert db.run() == 1
    assert db.count("fired") == 1


def test_partitions_are_dropped_and_one_that_fails_keeps_its_back_off(crowded):
    db = crowded
    db('CREATE VIEW needs AS TABLE "t -140"')
    db.declare(action="drop_partition", after="100 days")
    assert db.status().due_estimate == 50
    assert db.run() == 49
    assert db.column("SELECT attempts FROM pgttl.failures") == [1]
    assert db.run() == 0
    assert db.column("SELECT attempts FROM pgttl.failures") == [1]
    assert db.one("SELECT pgttl.next_deadline() IS NOT NULL")


@pytest.mark.slow
def test_more_partitions_than_one_transaction_can_lock(own_server):
    db = own_server({"max_locks_per_transaction": 100, "max_connections": 10})
    db(TABLE.format("RANGE (expires_at)"))
    db.declare()
    add_days(db, range(-1000, 1000))
    for day in (-999, -500, 500):
        db(f"INSERT INTO t VALUES ({day}, 1, current_date + {day})")
    db.superuser()("ALTER SYSTEM SET max_locks_per_transaction = 10")
    db.server.stop()
    db.server.start()
    db = db.session()
    with pytest.raises(Exception, match="out of shared memory"):
        db("SELECT count(*) FROM t WHERE expires_at <> now()")
    assert db.status().state == "stalled"
    assert db.run() == 2
    assert db.one("SELECT pgttl.next_deadline() = current_date + 500")
