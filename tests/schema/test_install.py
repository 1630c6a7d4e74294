"""Installing, upgrading and removing, plainly and as an extension."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest

import pgttl
from pgttl._errors import Error
from pgttl.schema import _installer
from pgttl.schema._sources import Sources
from tests.support.db import PAST
from tests.support.installing import install, restore
from tests.support.machine import ROOT, need
from tests.support.populated import assert_works, populate, stored
from tests.support.processes import cli
from tests.support.releases import later_release, rewrite
from tests.support.waiting import wait_for

WRITTEN = "SELECT xmin::text FROM pg_proc UNION ALL SELECT xmin::text FROM pg_class ORDER BY 1"


def test_the_owner_installs_and_a_second_run_changes_nothing(bare):
    assert not bare.one("SELECT rolsuper OR rolcreaterole FROM pg_roles WHERE rolname = user")
    done = subprocess.run(
        ["make", "-s", "install", f"DSN={bare.dsn}"], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert bare.one("SELECT pgttl.version()") == pgttl.__version__
    before = bare.column(WRITTEN)
    assert "already installed" in install(bare.dsn)
    assert bare.column(WRITTEN) == before


def test_installs_may_race(bare):
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(install, [bare.dsn] * 4))
    assert sum("already" in answer for answer in answers) == 3


def test_only_the_owner_installs_and_never_over_other_objects(bare):
    with pytest.raises(Error, match="may not install"):
        install(bare.role("stranger").dsn)
    bare("CREATE SCHEMA pgttl; CREATE TABLE pgttl.mine ()")
    with pytest.raises(Error, match="holds other objects"):
        install(bare.dsn)


@pytest.fixture
def next_release(tmp_path):
    """Today's sources, with a migration, one more argument, and a routine fewer."""
    root = later_release(tmp_path).root
    (root / "migrations/9000_more.sql").write_text(
        "CREATE TABLE pgttl._more (id serial PRIMARY KEY);"
        " ALTER TABLE pgttl._progress ADD more int;"
    )
    path = root / "api/pace.sql"
    text = path.read_text().replace(
        "resume(policy text DEFAULT NULL)", "resume(policy text DEFAULT NULL, more int DEFAULT 0)"
    )
    path.write_text(text.replace("FUNCTION pgttl.resume IS", "FUNCTION pgttl.resume(text, int) IS"))
    (root / "api/uninstall.sql").write_text("")
    return Sources(root)


def test_an_upgraded_database_equals_a_fresh_one_and_keeps_its_data(db, bare, next_release):
    populate(db)
    before = stored(db)
    assert "updated to 9.0.0" in install(db.dsn, next_release)
    install(bare.dsn, next_release)
    assert db.dump("-n", "pgttl") == bare.dump("-n", "pgttl")
    assert stored(db) == before
    db("SELECT pgttl.resume('t'); DELETE FROM child; SELECT pgttl.wake()")
    assert db.run() == 1


def test_a_failed_upgrade_changes_nothing(db, next_release):
    next_release.migrations["9000_more"].write_text("CREATE TABLE pgttl._more (); SELECT 1 / 0;")
    before = db.dump()
    with pytest.raises(psycopg.errors.DivisionByZero):
        install(db.dsn, next_release)
    assert db.dump() == before


def test_a_schema_that_is_too_new_is_refused(db, next_release):
    running = db.supervise()
    rewrite(next_release, "RETURN ARRAY[1];", "RETURN ARRAY[2];")
    install(db.dsn, next_release)
    wait_for(lambda: "newer than this program" in str(running.log("reconnecting")))
    for command in ("run", "install", "status"):
        done = cli(command, "--dsn", db.dsn)
        assert done.returncode == 1
        assert "newer than this program" in done.stderr


def test_uninstall_asks_for_force_and_leaves_the_rows(db):
    owner = db.role("owner", "owner")
    owner.table(due=2)
    owner("SELECT pgttl.add_ttl_column('t', '1 day'), pgttl.create_live_view('t', 'live')")
    done = cli("uninstall", "--dsn", db.dsn)
    assert done.returncode == 1
    assert "--force" in done.stderr
    assert db.count("pgttl.policies") == 1
    assert cli("uninstall", "--force", "--dsn", db.dsn).returncode == 0
    owner("INSERT INTO t VALUES (3)")
    assert owner.ids() == [1, 2, 3]
    assert db.count("pg_namespace WHERE nspname LIKE 'pgttl%'") == 0
    assert db.column("SELECT indexname FROM pg_indexes WHERE tablename = 't'") == ["t_pkey"]
    assert cli("uninstall", "--dsn", db.dsn).returncode == 0


@pytest.mark.parametrize(
    "mine",
    [
        "ALTER TABLE t ADD mine timestamptz"
        " GENERATED ALWAYS AS (pgttl.plus(expires_at, '1 d')) STORED",
        "CREATE INDEX mine ON t (pgttl.plus(expires_at, '1 day'))",
        "CREATE VIEW mine AS SELECT * FROM pgttl.audit",
        "CREATE VIEW mine AS SELECT * FROM live",
        "CREATE TABLE mine (entry pgttl.audit)",
        "CREATE TABLE pgttl.mine ()",
        "CREATE TABLE pgttl_owner_1.mine ()",
    ],
)
def test_uninstall_takes_nothing_of_the_users(db, mine):
    db.table()
    db.declare()
    db(f"SELECT pgttl.create_live_view('t', 'live'); {mine}")
    before = db.dump()
    done = cli("uninstall", "--force", "--dsn", db.dsn)
    assert done.returncode == 1
    assert db.dump() == before
    assert "mine" in done.stderr or "other objects depend" in done.stderr


@pytest.mark.slow
def test_the_extension_keeps_its_data_in_dumps_and_through_an_update(movable_db, next_release):
    db = movable_db
    assert cli("install-extension", "--pg-config", db.server.bindir / "pg_config").returncode == 0
    db("CREATE EXTENSION pgttl")
    populate(db)
    monitor = db.role("monitor", "monitor")
    for form in ("plain", "custom"):
        db.server.new_database(form)
        copy = db.session(dbname=form)
        restore(db, copy, form)
        assert stored(copy) == stored(db)
        assert copy.session(monitor.user).count("pgttl.status") == 3
        assert_works(copy)
    assert cli("uninstall", "--force", "--dsn", copy.dsn).returncode == 0
    assert copy.count("pg_extension WHERE extname = 'pgttl'") == 0

    before = stored(db)
    _installer.write_extension(next_release, None, str(db.server.bindir / "pg_config"))
    with pytest.raises(Error, match="ALTER EXTENSION pgttl UPDATE"):
        install(db.dsn, next_release)
    db("ALTER EXTENSION pgttl UPDATE")
    db.server.new_database("fresh")
    fresh = db.session(dbname="fresh")
    fresh("CREATE EXTENSION pgttl")
    members = """SELECT pg_describe_object(classid, objid, 0) || coalesce(
            CASE classid WHEN 'pg_proc'::regclass THEN pg_get_functiondef(objid) END, '')
        FROM pg_depend WHERE deptype = 'e'
            AND refobjid = (SELECT oid FROM pg_extension WHERE extname = 'pgttl')
        UNION ALL SELECT unnest(extconfig)::regclass::text FROM pg_extension ORDER BY 1"""
    assert db.column(members) == fresh.column(members)
    assert stored(db) == before
    assert db.one("SELECT pgttl.version()") == "9.0.0"


@pytest.mark.slow
def test_a_wheel_installs_from_outside_the_checkout(bare, site):
    where = subprocess.check_output([sys.executable, "-c", "import pgttl; print(pgttl)"], cwd=site)
    assert str(site).encode() in where
    assert cli("install", "--dsn", bare.dsn, cwd=site).returncode == 0
    bare.table(due=1)
    bare.declare()
    assert bare.run() == 1


@pytest.mark.slow
def test_policies_survive_pg_upgrade(own_server):
    older, newer = os.environ.get("PGTTL_UPGRADE_FROM"), os.environ.get("PGTTL_UPGRADE_TO")
    need(older and newer, "a pair of servers, named by PGTTL_UPGRADE_FROM and PGTTL_UPGRADE_TO,")
    old = own_server(bindir=Path(older))
    populate(old)
    old("CREATE TABLE users (id int, expires_at timestamptz, system_user text)")
    old(f"INSERT INTO users VALUES (1, {PAST}, 'root'), (2, {PAST}, 'root')")
    old.declare("users", only_when='"system_user" IS NULL', paused=True)
    old.declare("users", name="guarded", unless="system_user IS NOT NULL", paused=True)
    before = stored(old)
    new = own_server(installed=False, bindir=Path(newer))
    for server in (old.server, new.server):
        server.stop()
    shutil.rmtree(new.server.data)
    new.server.create()
    if new.version >= 18 > old.version:
        new.server.tool("pg_checksums", "--disable", "-D", new.server.data)
    places = ["-b", old.server.bindir, "-d", old.server.data, "-D", new.server.data]
    new.server.tool("pg_upgrade", *places, "-U", "postgres", "--no-sync")
    new.server.start()
    new = new.session()
    assert stored(new) == before
    assert_works(new)
    new.declare("users", only_when='"system_user" IS NULL')
    new("SELECT pgttl.resume()")
    assert new.run() == 0
    assert new.ids("users") == [1, 2]
    assert new.status("users").state == "ok"
