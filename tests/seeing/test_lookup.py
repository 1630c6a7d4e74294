"""Finding one key in the audit, from SQL and from the command line."""

import csv
import io
import json

import pytest

from tests.support.db import PAST, refused
from tests.support.processes import cli

# Values that are parts of each other, or that JSON spells in a way of its own.
KEYS = {
    "int": ["7", "77", "177", "-7", "0", "70"],
    "bigint": ["9007199254740993", "9007199254740992"],
    "numeric": ["7", "7.50", "7.55", "8.0", "0.0", "1e30", "0.000001", "NaN"],
    "float8": ["7", "1e300", "1.5e-7", "-0", "1234567", "0.1", "1e15", "Infinity"],
    "real": ["1234567", "0.1", "1e-5"],
    "text": ["7", "a", "a,b", '"', '","', "\\", "%", "_", "é😀", "\n\x01", "", "null", "[7]", "A"],
    "char(3)": ["a", "ab", "abc"],
    "uuid": ["0192f3a0-0000-7000-8000-00000000000a", "0192f3a0-0000-7000-8000-00000000000b"],
    "timestamptz": ["2030-01-31 10:00+02", "2030-01-31 10:00:00.5+02", "infinity"],
    "date": ["2030-01-31", "2030-01-03"],
    "interval": ["1 day", "1 mon 2 days"],
    "bytea": ["\\x00", "\\x0000"],
    "boolean": ["true", "false"],
    "inet": ["10.0.0.1", "10.0.0.11"],
    "int[]": ["{1,2}", "{2,1}", "{1}", "{}"],
    "jsonb": ['{"b": 1, "a": [2.0]}', '{"a": 1}', '"a"', "1", "[1]"],
    "pair": ["(1,a)", "(11,a)"],
    "mood": ["sad", "sadder"],
}


def found(db, key, policy="t"):
    return db.column("SELECT key FROM pgttl.lookup(%s, %s)", policy, json.dumps(key))


@pytest.mark.parametrize("columns", ["id", "id, n", "n, id"])
def test_every_type_of_key_finds_its_own_record_and_no_other(db, columns):
    db("CREATE TYPE pair AS (n int, t text); CREATE TYPE mood AS ENUM ('sad', 'sadder')")
    for number, (kind, values) in enumerate(KEYS.items()):
        table = f"t{number}"
        db(f"CREATE TABLE {table} (id {kind}, n int, at timestamptz, PRIMARY KEY ({columns}))")
        db(f"INSERT INTO {table} SELECT unnest(%s::text[])::{kind}, 7, {PAST}", values)
        db.declare(table, "at")
        db.configure(table, batch_size=3)
        assert db.run(table) == len(values)
        query = """SELECT key,
            ARRAY(SELECT l::text FROM pgttl.lookup(policy, key) l) = ARRAY[a::text]
            FROM pgttl.audit a WHERE policy = %s"""
        assert [key for key, is_same in db.rows(query, table) if not is_same] == [], kind


@pytest.mark.parametrize(
    "kind, stored, typed, other",
    [
        ("int", "7", "7", "seven"),
        ("uuid", "0192f3a0-0000-7000-8000-00000000000a", "0192F3A000007000800000000000000A", "a"),
        ("timestamptz", "2030-01-31 10:00Z", "2030-01-31 12:00+02", "2030-01-31 12:00Z"),
        ("varchar(2)", "ab", "ab", "abc"),
        ("char(3)", "ab", "ab", "ab c"),
        ("numeric(3, 1)", "7.5", 7.50, 7.51),
        ("text", "7", 7, "07"),
        ("citext", "Ann@Example.org", "ann@example.ORG", "ann@example.com"),
    ],
)
def test_a_key_is_read_as_its_column_would_read_it(db, kind, stored, typed, other):
    if kind == "citext":
        db.create_extension("citext")
    db(f"CREATE TABLE t (id {kind} PRIMARY KEY, expires_at timestamptz)")
    db(f"INSERT INTO t VALUES ('{stored}', {PAST})")
    db.declare()
    db.run()
    db("SET TimeZone = 'Asia/Tokyo'")
    keys = db.column("SELECT key FROM pgttl.audit")
    assert found(db, typed) == found(db, {"id": typed}) == keys != []
    assert found(db, other) == []


def test_a_key_that_went_twice_has_both_reasons_even_after_the_policy_is_dropped(db):
    db.table(due=3)
    db.declare()
    db.run()
    db("INSERT INTO t VALUES (2, NULL)")
    db("""SELECT pgttl.expire_now('t', '{"id": 2}', 'asked')""")
    db("SELECT pgttl.drop_policy('t'); DROP TABLE t")
    whole = db.rows("SELECT * FROM pgttl.audit WHERE key -> 'id' = '2' ORDER BY batch")
    assert len(whole) == 2
    assert db.rows("SELECT * FROM pgttl.lookup('t', '2')") == whole


def test_a_childs_key_is_not_taken_for_its_parents(db):
    db.table(due=1, later=1)
    db("""CREATE TABLE lines (id int PRIMARY KEY, t int REFERENCES t);
          CREATE TABLE notes (note int PRIMARY KEY, t int REFERENCES t);
          INSERT INTO lines VALUES (2, 1); INSERT INTO notes VALUES (2, 1)""")
    db.declare(children=["lines", "notes"])
    db.run()
    assert (found(db, 1), found(db, 2), found(db, {"id": 2})) == ([{"id": 1}], [], [])
    assert found(db, {"note": 2}) == [{"note": 2}]


def test_only_the_batch_that_has_the_key_is_taken_apart(db):
    db.table(due=2000)
    db.declare()
    db.configure(batch_size=20)
    db.run()
    statement = db.one("""SELECT pgttl._lookup_sql(pgttl._find('t', 'own'), '{id}', '{"id": 7}')""")
    plan = db.one(f"EXPLAIN (ANALYZE, FORMAT json) {statement}")[0]["Plan"]
    batches, rows = plan["Plans"]
    assert (batches["Actual Rows"], rows["Actual Loops"]) == (1, 1)
    assert db.count("pgttl.batches") >= 100


def test_what_cannot_be_answered_is_refused_and_not_called_missing(db):
    db.table(due=1)
    db.declare()
    db.declare(name="counted", audit="counts")
    for policy, key, problem, hint in (
        ("t", {"ID": 1}, "no key of that shape", '{"id": ...}'),
        ("t", {"id": 1, "more": 2}, "no key of that shape", '{"id": ...}'),
        ("t", None, "must be JSON", ""),
        ("t", "x" * 100_001, "100,000 bytes", ""),
        ("counted", 1, "holds no keys", "audit => 'keys'"),
        ("nothing", 1, "nothing", ""),
    ):
        with refused(problem, hint):
            found(db, key, policy)


@pytest.mark.parametrize("level", ["monitor", "driver", "owner"])
def test_another_role_finds_no_key(db, level):
    db.table(due=1)
    db.declare()
    db.run()
    other = db.role("other", level)
    for words in (["t", "1"], ["t"], ["t", "--csv"], []):
        done = cli("audit", *words, "--dsn", other.dsn)
        assert '"id"' not in done.stdout
        assert done.returncode == 1 or not words


def test_the_command_finds_a_key_or_exits_1(db):
    db.table(due=12)
    db.declare()
    db.run()
    for key in ("1", '{"id": 1}'):
        done = cli("audit", "t", key, "--dsn", db.dsn)
        assert (done.returncode, done.stdout.count('"id"'), '{"id": 1}' in done.stdout) == (
            0,
            1,
            True,
        )
    done = cli("audit", "t", "13", "--dsn", db.dsn)
    assert (done.returncode, done.stdout) == (1, "")
    assert "audit_keep" in done.stderr


def test_the_command_lists_since_a_time_and_a_table_says_when_it_is_cut(db):
    db.table(due=1500)
    db.declare()
    db.run()
    since = db.one("SELECT clock_timestamp()::text")
    db(f"INSERT INTO t VALUES (0, {PAST})")
    db.run()
    newest = json.loads(cli("audit", "--since", since, "--json", "--dsn", db.dsn).stdout)
    assert [record["key"] for record in newest] == [{"id": 0}]
    assert list(newest[0]) == [column.name for column in db("TABLE pgttl.audit").description]
    assert len(json.loads(cli("audit", "--json", "--dsn", db.dsn).stdout)) == 1501
    assert cli("audit", "--since", "tomorrow", "--json", "--dsn", db.dsn).stdout == "[]\n"
    table = cli("audit", "t", "--dsn", db.dsn)
    assert table.stdout.count('"id"') == 1000
    assert '{"id": 0}' in table.stdout
    assert "newest 1,000" in table.stderr
    assert cli("audit", "--json", "--csv").returncode == 2


def test_names_and_reasons_stay_text_in_a_spreadsheet_and_keys_keep_their_digits(db):
    reasons = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", "007", "'x", 'a,"b"\n=1', "\uff1d"]
    db("CREATE TABLE t (id numeric PRIMARY KEY, expires_at timestamptz)")
    db.declare(name="=cmd")
    for number, reason in enumerate(reasons):
        key = f"{number + 1}{'0' * 20}.1"
        db("INSERT INTO t VALUES (%s)", key)
        db("SELECT pgttl.expire_now('=cmd', %s, %s)", f'{{"id": {key}}}', reason)
    rows = list(csv.DictReader(io.StringIO(cli("audit", "--csv", "--dsn", db.dsn).stdout)))
    assert {row["policy"] for row in rows} == {"'=cmd"}
    assert [row["reason"] for row in rows] == [r if r[0] == "a" else f"'{r}" for r in reasons]
    assert rows[0]["key"] == f'{{"id": 1{"0" * 20}.1}}'
    assert f"1{'0' * 20}.1" in cli("audit", "--json", "--dsn", db.dsn).stdout
