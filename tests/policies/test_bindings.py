"""An expression means what it did when it was declared, or its policy is broken."""

import pytest

from tests.support.db import PAST, refused
from tests.support.installing import restore

GUARD = "EXISTS (SELECT FROM holds WHERE doc_id = id)"


@pytest.fixture
def held(db):
    """Row 1 of t is held, and row 2 is not."""
    db.table(due=2)
    db("CREATE TABLE holds (doc_id int, other int); INSERT INTO holds VALUES (1, 9)")
    return db


@pytest.mark.parametrize(
    "change",
    [
        "ALTER TABLE holds ADD id int DEFAULT 7",
        "ALTER TABLE t ADD doc_id int",
        "ALTER TABLE holds DROP other",
        "CREATE TABLE first.holds (doc_id int)",
    ],
)
def test_a_guard_keeps_its_meaning(held, bare, change):
    held("CREATE SCHEMA first; SET search_path = first, public")
    held.declare(unless=GUARD)
    held("SELECT pgttl.create_live_view('t', 'live')")
    held(change)
    held.declare(unless=GUARD, replace=True)  # as each deployment does
    restore(held, bare, "plain")
    for db in (held, bare):
        assert db.ids("live") == [1]
        assert db.run() == 1
        assert db.ids() == [1]


def test_declaring_again_says_when_the_same_words_would_now_mean_something_else(held):
    held.declare(unless=GUARD)
    held("ALTER TABLE holds ADD id int")
    held.declare(unless=GUARD, after="1 minute", replace=True)
    assert "would be read differently today" in held.notices[0]
    assert held.run() == 1
    assert held.ids() == [1]


def test_changes_keep_their_meaning(held):
    held("ALTER TABLE t ADD note int")
    held.declare(
        action="update",
        changes="expires_at = NULL, note = (SELECT other FROM holds WHERE doc_id = id)",
    )
    held("ALTER TABLE holds ADD id int DEFAULT 1")
    assert held.run() == 2
    assert held.column("SELECT note FROM t ORDER BY id") == [9, None]


SWAPS = {
    "ALTER TABLE holds RENAME TO old; CREATE TABLE holds (doc_id int)": "now called public.old",
    "DROP TABLE holds; CREATE TABLE holds (doc_id int)": "was dropped",
    "ALTER TABLE holds RENAME doc_id TO was; ALTER TABLE holds RENAME other TO doc_id": "renamed",
    "ALTER TABLE holds DROP doc_id, ADD doc_id int": "dropped",
    "ALTER TABLE holds ALTER doc_id TYPE numeric USING doc_id + 0.5": "retyped",
}


@pytest.mark.parametrize("swap", SWAPS)
@pytest.mark.parametrize(
    "when", ["in place", "before a restore", "after a restore", "not the owner"]
)
def test_a_name_that_passes_to_another_object_breaks_the_policy(held, new_db, swap, when):
    db, changer = held, held
    if when == "not the owner":
        changer = held.role("legal", "owner")
        held.superuser()(f"ALTER TABLE holds OWNER TO {changer.user}")
        changer("GRANT SELECT (doc_id) ON holds TO app")
    held.declare(unless=GUARD)
    if when == "before a restore":
        changer(swap)
    if "restore" in when:
        db = changer = new_db(None)
        restore(held, db, "plain")
    if when != "before a restore":
        changer(swap)
    if when == "not the owner":
        changer("GRANT SELECT ON holds TO app")
    assert db.run() == 0
    assert db.ids() == [1, 2]
    assert db.status().state == "broken"
    assert SWAPS[swap] in db.status().last_error


def test_declaring_again_accepts_the_new_table(held):
    held.declare(unless=GUARD)
    held("DROP TABLE holds; CREATE TABLE holds AS SELECT 2 AS doc_id")
    held.declare(unless=GUARD)
    assert held.run() == 1
    assert held.ids() == [2]
    held("SELECT pgttl.drop_policy('t')")
    assert held.count("pg_statistic_ext") == 0


def test_a_swap_that_commits_while_a_batch_waits_is_seen(held):
    held.declare(unless=GUARD)
    other = held.session()
    with held.conn.transaction():
        held(next(iter(SWAPS)))
        batch = held.in_background(other.settle)
        held.wait_until_blocked(other)
    with refused("now called public.old"):
        batch.result()


def test_a_guard_that_reads_its_own_table_does_not_follow_the_name(held):
    held.declare(unless="id = (SELECT min(id) FROM t AS x)")
    held("ALTER TABLE t RENAME TO old; CREATE TABLE t AS SELECT 0 AS id")
    assert held.run() == 0
    assert held.ids("old") == [1, 2]
    assert held.status().state == "broken"


def test_a_guard_that_is_too_long_for_one_row_of_the_catalog_is_bound(held):
    # A read of the catalog's long values marks those that were rolled back as gone, as vacuum may.
    held.superuser()("""CREATE FUNCTION sweep() RETURNS event_trigger SECURITY DEFINER
        LANGUAGE plpgsql AS 'BEGIN PERFORM FROM pg_toast.pg_toast_1255; END';
        CREATE EVENT TRIGGER sweep ON ddl_command_end EXECUTE FUNCTION sweep()""")
    filler = " OR ".join(f"id::text = md5('{number}')" for number in range(200))
    held.declare(unless=f"{filler} OR {GUARD}")
    assert (held.run(), held.ids()) == (1, [1])


def test_the_literal_now_goes_on_meaning_now(db):
    db.table(due=2, extra=", until timestamptz, day date, note text")
    db.declare(
        unless="(until > 'now') IS TRUE", action="update",
        changes="expires_at = NULL, until = 'NOW', day = date 'tomorrow', note = 'today'",
    )  # fmt: skip
    db("UPDATE t SET until = clock_timestamp() WHERE id = 1")
    began = db.one("SELECT now()")
    assert db.run() == 2
    query = "SELECT DISTINCT until > %s, day = current_date + 1, note FROM t"
    assert db.rows(query, began) == [(True, True, "today")]


@pytest.fixture
def caseless(db):
    db.create_extension("citext")
    db.table(due=3, extra=", state citext, n bigint")
    db("UPDATE t SET state = (ARRAY['KEEP', 'other', NULL])[id]")
    return db


@pytest.mark.parametrize(
    "rule",
    [
        {"only_when": "state IS DISTINCT FROM 'keep'"},
        {
            "only_when": "n IS DISTINCT FROM 5 AND (state IS DISTINCT FROM 'keep')"
            " IS DISTINCT FROM false"
        },
        {"unless": "state IS NOT DISTINCT FROM 'keep' OR id::text = ') IS DISTINCT FROM ('"},
    ],
)
def test_a_live_view_and_the_policy_agree_on_citext_also_after_a_restore(caseless, bare, rule):
    caseless.declare(**rule)
    caseless("SELECT pgttl.create_live_view('t', 'live')")
    restore(caseless, bare, "plain")
    for db in (caseless, bare):
        assert db.ids("live") == [1]
        assert db.run() == 2
        assert db.ids() == [1]


@pytest.mark.parametrize(
    "scope",
    ["nullif(state, 'keep') IS NOT NULL", "CASE state WHEN 'keep' THEN false ELSE true END"],
)
def test_a_comparison_that_cannot_be_bound_is_refused(caseless, scope):
    with refused("depends on search_path", hint="with its operator"):
        caseless.declare(only_when=scope)


def test_a_dump_without_the_archive_breaks_that_policy_alone(db, bare):
    db.table(due=1)
    db("CREATE TABLE kept (LIKE t); CREATE TABLE u AS TABLE t")
    db.declare(action="archive", archive_to="kept")
    db.declare("u")
    restore(db, bare, "plain", "-T", "kept")
    assert bare.run() == 1
    assert bare.ids() == [1]
    assert bare.status().state == "broken"
    bare("CREATE TABLE kept (LIKE t)")
    bare.declare(action="archive", archive_to="kept")
    assert bare.run() == 1
    assert bare.ids("kept") == [1]


def test_an_archive_is_followed_through_a_rename_and_a_restore(db, bare):
    db.table(due=1)
    db("CREATE TABLE kept (LIKE t)")
    db.declare(action="archive", archive_to="kept")
    db("ALTER TABLE kept RENAME TO attic; CREATE TABLE kept (LIKE t)")
    restore(db, bare, "plain")
    assert bare.one("SELECT archive_to::text FROM pgttl.policies") == "attic"
    assert bare.run() == 1
    assert bare.ids("attic") == [1]
    assert bare.ids("kept") == []


@pytest.mark.parametrize(
    "use",
    [
        {"deadline": "v"},
        {"only_when": "v IS NOT NULL"},
        {"unless": "v IS NULL"},
        {"capture": ["v"]},
    ],
)
def test_a_virtual_column_is_refused_with_its_expression(db, use):
    virtual = "VIRTUAL" if db.version >= 18 else "STORED"
    db.table(due=1, extra=f", v timestamptz GENERATED ALWAYS AS (coalesce(expires_at)) {virtual}")
    if virtual == "VIRTUAL":
        with refused("v is a virtual generated column", hint="COALESCE(expires_at)"):
            db.declare(**use)
        use = {}
    db.declare(**use)
    assert db.run() == 1


def test_every_stored_name_is_quoted_against_keywords_to_come(db):
    db(f"CREATE TABLE t AS SELECT {PAST} AS at, 1 AS scoped, 2 AS guarded, 3 AS changed")
    db.declare(
        "t",
        "at",
        only_when="scoped = 1",
        unless="guarded = 0",
        action="update",
        changes="at = NULL, changed = 0",
    )
    stored = db.one(
        "SELECT concat(deadline_sql, scope_sql, unless_sql, changes_sql) FROM pgttl._policies"
    )
    for column in ("scoped", "guarded", "changed"):
        assert stored.count(column) == stored.count(f'"{column}"') == 1
