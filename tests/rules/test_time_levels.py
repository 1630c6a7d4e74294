"""Detaching partitions, and trees whose time level lies under a list or hash level."""

import pytest

from tests.support.db import refused

ACTIONS = ["drop_partition", "detach_partition"]
LEVELS = {
    "LIST": ["FOR VALUES IN (0)", "DEFAULT"],
    "HASH": [f"FOR VALUES WITH (MODULUS 2, REMAINDER {n})" for n in range(2)],
}


def tree(db, level="LIST"):
    db(f"""CREATE TABLE t (id int, tenant int, expires_at timestamptz,
           PRIMARY KEY (id, tenant, expires_at)) PARTITION BY {level} (tenant)""")
    for n, bound in enumerate(LEVELS[level]):
        db(f"""CREATE TABLE t{n} PARTITION OF t {bound} PARTITION BY RANGE (expires_at);
            CREATE TABLE old{n} PARTITION OF t{n} FOR VALUES FROM ('2000-01-01') TO ('2001-01-01');
            CREATE TABLE new{n} PARTITION OF t{n} FOR VALUES FROM ('2001-01-01') TO ('2999-01-01')
        """)
    db("""INSERT INTO t SELECT n, n % 5, CASE WHEN n <= 10 THEN date '2000-06-01'
          ELSE '2001-06-01' END FROM generate_series(1, 20) n""")


@pytest.mark.parametrize("action", ACTIONS)
@pytest.mark.parametrize("level", LEVELS)
def test_each_tenants_old_partition_goes(db, level, action):
    tree(db, level)
    db.declare(action=action)
    assert db.one("SELECT due FROM pgttl.preview('t')") == 10
    assert "ALTER TABLE public.t1 DETACH PARTITION public.old1" in " ".join(
        db.column("SELECT statement FROM pgttl.explain('t')")
    )
    assert db.run() == 2
    assert db.ids() == list(range(11, 21))
    audited = db.rows("SELECT key ->> 'partition', action FROM pgttl.audit ORDER BY 1")
    assert audited == [("public.old0", action), ("public.old1", action)]
    assert db.count("pg_tables WHERE tablename LIKE 'old_'") == 2 * (action == "detach_partition")
    assert db.one("SELECT pgttl.next_deadline()").year == 2999
    assert set(db.findings()) == {"no_driver"}


def test_a_detached_partition_can_be_attached_again_from_the_audit(db):
    tree(db)
    db.declare(action="detach_partition")
    db.run()
    db("SELECT pgttl.pause('t')")
    for name, bounds in db.rows("SELECT key ->> 'partition', data FROM pgttl.audit"):
        db(f"""ALTER TABLE t{name[-1]} ATTACH PARTITION {name}
               FOR VALUES FROM ('{bounds["from"]}') TO ('{bounds["to"]}')""")
    assert db.ids() == list(range(1, 21))


@pytest.mark.parametrize("action", ACTIONS)
def test_a_referenced_partition_fails_alone(db, action):
    tree(db)
    db("""CREATE TABLE child (LIKE t, FOREIGN KEY (id, tenant, expires_at) REFERENCES t);
          INSERT INTO child SELECT * FROM old0""")
    db.declare(action=action)
    assert db.run() == 1
    assert db.column("SELECT key ->> 'partition' FROM pgttl.failures") == ["public.old0"]


def test_only_the_uppermost_time_level_is_taken(db):
    tree(db)
    db("""CREATE TABLE years PARTITION OF t FOR VALUES IN (7) PARTITION BY RANGE (expires_at);
        CREATE TABLE long PARTITION OF years FOR VALUES FROM ('2000-01-01') TO ('2999-01-01')
            PARTITION BY RANGE (expires_at);
        CREATE TABLE early PARTITION OF long FOR VALUES FROM ('2000-01-01') TO ('2001-01-01')""")
    db.declare(action="drop_partition")
    assert db.run() == 2


def test_a_tenant_with_no_time_level_keeps_its_rows_and_is_named(db):
    tree(db)
    db("""CREATE TABLE flat PARTITION OF t FOR VALUES IN (7);
          INSERT INTO t VALUES (0, 7, '2000-06-01')""")
    db.declare(action="drop_partition")
    assert db.run() == 2
    assert db.ids("flat") == [0]
    assert "public.flat is under no table" in db.findings()["no_time_level"].problem


@pytest.mark.parametrize("action", ACTIONS)
def test_a_tree_with_no_time_level_is_refused(db, action):
    db("""CREATE TABLE t (tenant int, expires_at timestamptz) PARTITION BY RANGE (tenant);
          CREATE TABLE t0 PARTITION OF t FOR VALUES FROM (0) TO (10)""")
    with refused("nor is any partition of it", hint=action):
        db.declare(action=action)
