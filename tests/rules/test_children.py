"""children and set_null: rows that go, or lose their reference, with the row that they refer to."""

import pytest
from psycopg.errors import ForeignKeyViolation

from tests.support.db import FUTURE, PAST, Latch, refused
from tests.support.installing import restore
from tests.support.processes import cli

LINKS = {"children": "{lines,notes}", "set_null": "{tickets.t_id}"}


@pytest.fixture
def db(db):
    """Rows 1 and 2 are due, and 3 is not. Each has two lines, each with a note, and a ticket."""
    db.table(due=2, later=1)
    db("""CREATE TABLE lines (id int PRIMARY KEY, t_id int REFERENCES t, open boolean);
        CREATE TABLE notes (id int PRIMARY KEY, line_id int REFERENCES lines ON DELETE RESTRICT);
        CREATE TABLE tickets (id int PRIMARY KEY, t_id int REFERENCES t);
        INSERT INTO lines SELECT id * 10 + n, id FROM t, generate_series(1, 2) n;
        INSERT INTO notes SELECT id, id FROM lines; INSERT INTO tickets SELECT id, id FROM t""")
    return db


def audited(db):
    query = """SELECT relation, action, array_agg((key ->> 'id')::int ORDER BY key)
        FROM pgttl.audit GROUP BY 1, 2"""
    return {(name.removeprefix("public."), action): keys for name, action, keys in db.rows(query)}


def assert_first_two_went(db):
    assert [db.ids(name) for name in ("t", "lines", "notes")] == [[3], [31, 32], [31, 32]]
    assert db.column("SELECT t_id FROM tickets ORDER BY id") == [None, None, 3]
    assert audited(db) == {
        ("t", "delete"): [1, 2], ("lines", "delete"): [11, 12, 21, 22],
        ("notes", "delete"): [11, 12, 21, 22], ("tickets", "set_null"): [1, 2],
    }  # fmt: skip


def test_they_go_in_their_parents_batch_and_only_parents_are_counted(db):
    db.declare(**LINKS)
    db("SELECT pgttl.subscribe('s', emit_deletes => true)")
    assert db.run() == 2
    assert_first_two_went(db)
    assert db.one("SELECT count(*), count(DISTINCT batch) FROM pgttl.batches") == (4, 1)
    assert db.status().settled_total == 2
    assert db.column("SELECT key -> 'id' FROM pgttl.events ORDER BY 1") == [1, 2]


def test_expiry_by_key_takes_them_and_needs_the_right_to(db):
    db.declare(**LINKS)
    user = db.role("user", "user")
    db(f"GRANT SELECT, DELETE ON t, lines TO {user.user}")
    expire = """SELECT pgttl.expire_if_due('t', jsonb_build_object('id', %s::int))"""
    for right in ("DELETE ON notes", "UPDATE (t_id) ON tickets"):
        with refused("may not expire"):
            user(expire, 1)
        db(f"GRANT {right} TO {user.user}")
    assert [user.one(expire, key) for key in (1, 2, 3)] == ["settled", "settled", "not_due"]
    assert_first_two_went(db)


def test_counts_record_no_childs_key(db):
    db.declare(**LINKS, audit="counts")
    db.run()
    assert db.one("SELECT count(*), count(key) FROM pgttl.audit") == (12, 0)


def test_a_table_that_is_not_listed_blocks_the_row_and_its_children_stay(db):
    db("DELETE FROM notes WHERE id > 20")
    db.declare(children="{lines}", set_null="{tickets.t_id}")
    assert db.run() == 1
    assert db.ids("lines") == [11, 12, 31, 32]
    assert db.column("SELECT t_id FROM tickets ORDER BY id") == [1, None, 3]
    restricted = "23001" if db.conn.info.server_version >= 180000 else "23503"
    assert db.rows("SELECT key, sqlstate FROM pgttl.failures") == [({"id": 1}, restricted)]


def test_a_key_that_a_later_migration_adds_blocks_until_the_policy_is_replaced(db):
    db.declare(**LINKS)
    db("ALTER TABLE lines ADD copy_of int REFERENCES t; UPDATE lines SET copy_of = 1 WHERE id = 31")
    assert db.run() == 1
    assert 31 in db.ids("lines")
    with refused("another children", hint="replace"):
        db.declare(**LINKS)
    db.declare(**LINKS, replace=True)
    assert db.run() == 1
    assert db.ids("lines") == [32]


@pytest.mark.parametrize(
    "change",
    [
        "ALTER TABLE lines DROP CONSTRAINT lines_t_id_fkey",
        """ALTER TABLE lines DROP CONSTRAINT lines_t_id_fkey,
           ADD FOREIGN KEY (t_id) REFERENCES t ON DELETE SET NULL""",
        "ALTER TABLE notes RENAME TO old; CREATE TABLE notes (LIKE old)",
        "ALTER TABLE tickets RENAME t_id TO other",
        "ALTER TABLE notes ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY",
    ],
)
def test_a_link_that_has_changed_breaks_the_policy(db, change):
    db.declare(**LINKS)
    db(change)
    assert db.run() == 0
    assert db.status().state == "broken"
    assert db.count("lines") == 6


def test_a_key_that_is_on_delete_set_null_takes_no_row(db):
    db("ALTER TABLE lines ADD copy_of int DEFAULT 1 REFERENCES t ON DELETE SET NULL")
    db.declare(**LINKS)
    db.run()
    assert_first_two_went(db)


def test_cycles_diamonds_and_chains_go_and_each_row_is_audited_once(db):
    db("""ALTER TABLE t ADD first_line int REFERENCES lines; UPDATE t SET first_line = id * 10 + 1;
        ALTER TABLE notes ADD t_id int REFERENCES t, ADD reply_to int REFERENCES notes;
        UPDATE notes SET t_id = id / 10, reply_to = id;
        INSERT INTO notes SELECT n, NULL, NULL, CASE n WHEN 100 THEN 11 ELSE n - 1 END
        FROM generate_series(100, 150) n""")
    db.declare(**LINKS)
    assert db.run() == 2
    assert db.ids("notes") == [31, 32]
    assert audited(db)["notes", "delete"] == [11, 12, 21, 22, *range(100, 151)]


def test_a_row_can_lose_two_columns_and_one_that_goes_is_not_cleared(db):
    db("""ALTER TABLE tickets ADD line_id int REFERENCES lines; UPDATE tickets SET line_id = 11;
        ALTER TABLE t ADD parent int REFERENCES t; UPDATE t SET parent = 1""")
    db.declare(children="{lines,notes}", set_null="{tickets.t_id,tickets.line_id,t.parent}")
    assert db.run() == 2
    assert db.rows("SELECT t_id, line_id FROM tickets ORDER BY id") == [
        (None, None), (None, None), (3, None)
    ]  # fmt: skip
    assert db.rows("SELECT id, parent FROM t") == [(3, None)]
    assert audited(db)["t", "set_null"] == [3]
    assert audited(db)["tickets", "set_null"] == [1, 2, 3]


def test_partitions_odd_names_and_a_composite_key(new_db):
    db = new_db()
    db("""CREATE TABLE t (id int, "a{b}" text, expires_at timestamptz, PRIMARY KEY (id, "a{b}"))
            PARTITION BY HASH (id);
        CREATE TABLE "It's" (id int, "%s" text, FOREIGN KEY (id, "%s") REFERENCES t)
            PARTITION BY HASH ("%s")""")
    for n in range(4):
        parent = ("t", '"It\'s"')[n // 2]
        db(
            f"""CREATE TABLE p{n} PARTITION OF {parent}
                FOR VALUES WITH (MODULUS 2, REMAINDER {n % 2})"""
        )
    db(f"""INSERT INTO t SELECT n, n, CASE WHEN n > 10 THEN {FUTURE} ELSE {PAST} END
           FROM generate_series(1, 20) n;
           INSERT INTO "It's" SELECT id, id FROM t ORDER BY id DESC""")
    db.declare(children=['"It\'s"'])
    assert db.run() == 10
    assert db.ids('"It\'s"') == list(range(11, 21))
    assert db.count("pgttl.audit") == 20


def test_an_inheritance_childs_row_takes_no_children_of_its_namesake(db):
    db(f"CREATE TABLE heir () INHERITS (t); INSERT INTO heir VALUES (3, {PAST})")
    db.declare(**LINKS)
    assert db.run() == 3
    assert db.ids("lines") == [31, 32]


def test_a_guard_may_read_the_children(db):
    db("UPDATE lines SET open = id = 11")
    db.declare(**LINKS, unless="(SELECT bool_or(open) FROM lines WHERE t_id = t.id)")
    assert db.run() == 1
    assert db.ids("lines") == [11, 12, 31, 32]


def test_a_child_that_is_being_added_keeps_its_parent_and_then_goes_with_it(db):
    db.declare(**LINKS)
    writer = db.session()
    writer("BEGIN; INSERT INTO notes VALUES (99, 11)")
    assert db.run() == 1
    assert db.ids("notes") == [11, 12, 31, 32]
    writer("COMMIT")
    assert db.run() == 1
    assert 99 in audited(db)["notes", "delete"]


@pytest.mark.parametrize("row", ["lines VALUES (99, 1)", "notes VALUES (99, 11)"])
def test_a_child_that_is_added_while_its_parent_goes_is_refused(db, row):
    db.declare(**LINKS)
    db.trigger(
        "BEFORE DELETE", "PERFORM pg_advisory_xact_lock_shared(42); RETURN OLD;", "notes", "w"
    )
    db("ALTER FUNCTION w() SET lock_timeout = 0")
    latch, writer = Latch(db), db.session()
    running = db.in_background(db.session().run)
    latch.reached()
    adding = db.in_background(lambda: writer(f"INSERT INTO {row}"))
    db.wait_until_blocked(writer)
    latch.open()
    assert running.result() == 2
    with pytest.raises(ForeignKeyViolation):
        adding.result()
    assert_first_two_went(db)


def test_a_child_that_a_trigger_keeps_is_not_taken_by_a_cascade_unaudited(db):
    db("""ALTER TABLE notes DROP CONSTRAINT notes_line_id_fkey,
          ADD FOREIGN KEY (line_id) REFERENCES lines ON DELETE CASCADE""")
    db.trigger("BEFORE DELETE", "RETURN CASE WHEN OLD.id <> 11 THEN OLD END;", "notes")
    db.declare(**LINKS)
    assert db.one("SELECT cascades FROM pgttl.preview('t')") == []
    assert db.run() == 1
    assert db.ids("lines") == [11, 12, 31, 32]


def test_a_parent_with_too_many_children_is_named_and_the_others_go(db):
    db("CREATE INDEX ON notes (line_id); INSERT INTO notes SELECT generate_series(100, 100100), 11")
    db.declare(**LINKS)
    assert db.run() == 1
    key, message = db.one("SELECT key, message FROM pgttl.failures")
    assert key == {"id": 1}
    assert "too large to go at once" in message
    assert "rows of public.notes first" in message


@pytest.mark.parametrize(
    ("arguments", "problem", "hint"),
    [
        ({"children": "{notes}"}, "notes, from which no foreign key leads", "tables between"),
        ({"children": "{nope}"}, "'nope', which is not a table", "as you would in SQL"),
        ({"children": "{NULL}"}, "not a table", ""),
        ({"children": ["a b; c"]}, "not a table", ""),
        ({"children": "{t}"}, "the policy's own", "set_null"),
        ({"children": ["lines"] * 101}, "more than 100", ""),
        ({"set_null": "{tickets}"}, "not table.column", "tickets.order_id"),
        ({"set_null": "{tickets.nope}"}, "not a column", ""),
        ({"set_null": "{tickets.id}"}, "NOT NULL", "children"),
        ({"set_null": "{notes.line_id}"}, "in no foreign key to", "Add the foreign key"),
        (
            LINKS | {"action": "update", "changes": "expires_at = NULL"},
            "action is 'update'",
            "delete",
        ),
    ],
)
def test_slips_are_refused_with_the_fix(db, arguments, problem, hint):
    with refused(problem, hint):
        db.declare(**arguments)


def test_the_reports_cover_the_links(db):
    db.declare(**LINKS)
    purposes = db.column("SELECT purpose FROM pgttl.explain('t')")
    assert sorted(purposes[-3:]) == ["children", "children", "set_null"]
    remedies = db.column("SELECT remedy FROM pgttl.doctor() WHERE finding LIKE 'unindexed%'")
    assert "CREATE INDEX CONCURRENTLY ON public.notes (line_id);" in remedies


def test_a_policy_file_declares_them_and_a_dump_keeps_them(db, bare, tmp_path):
    (tmp_path / "p.toml").write_text("""[[policy]]\nrelation = "t"\ndeadline = "expires_at"
        children = ["notes", "public.lines"]\nset_null = ["tickets.t_id"]""")
    assert cli("apply", tmp_path / "p.toml", "--dsn", db.dsn).returncode == 0
    assert "unchanged" in cli("apply", tmp_path / "p.toml", "--dsn", db.dsn).stdout
    restore(db, bare, "plain")
    assert bare.run() == 2
    assert_first_two_went(bare)
