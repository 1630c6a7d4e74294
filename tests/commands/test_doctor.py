"""What doctor finds, and that its remedies work."""

from tests.support.waiting import wait_for


def test_doctor_names_an_unindexed_foreign_key(db):
    db.table()
    db("CREATE TABLE child (n int, id int REFERENCES t)")
    db.declare()
    db(db.findings()["unindexed_foreign_key"].remedy)
    assert set(db.findings()) == {"no_driver", "blocking_key"}


def test_doctor_names_an_index_that_the_planner_passes_over(db):
    db.table(later=5000)
    db.declare()
    db("CREATE INDEX mine ON t (expires_at); ANALYZE t")
    db(db.findings()["unused_index"].remedy)
    assert set(db.findings()) == {"no_driver"}


def test_doctor_names_a_broken_policy_and_a_missing_grant(db):
    db.table()
    db.declare()
    db("DROP TABLE t; REVOKE ALL ON FUNCTION pgttl.plus FROM PUBLIC")
    found = db.findings()
    assert "was dropped" in found["broken"].problem
    assert found["broken"].policy == "t"
    db(found["missing_grant"].remedy)
    assert "missing_grant" not in db.findings()


def test_doctor_names_an_old_snapshot(db):
    old = db.session()
    old("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    assert "old_snapshot" not in db.findings()
    db("DO $$ BEGIN FOR i IN 1..10100 LOOP PERFORM pg_current_xact_id(); COMMIT; END LOOP; END $$")
    assert f"session {old.pid}" in wait_for(lambda: db.findings().get("old_snapshot")).problem
