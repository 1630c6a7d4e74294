"""doctor, and the supervisor's HTTP listener."""

import http.client
import json
from urllib.parse import quote

import pytest
from prometheus_client.parser import text_string_to_metric_families

from pgttl._connection import label
from pgttl.cli._server import free_port
from tests.support.db import stays, wait_for

NAME = 'odd "name"\\/\nç'
TOKEN = {"Authorization": "Bearer open-sesame"}


def test_doctor_names_an_unindexed_foreign_key(db):
    db.table()
    db("CREATE TABLE child (n int, id int REFERENCES t)")
    db.declare()
    db(db.findings()["unindexed_foreign_key"].remedy)
    assert set(db.findings()) == {"no_driver"}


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
    assert ("was dropped" in found["broken"].problem, found["broken"].policy) == (True, "t")
    db(found["missing_grant"].remedy)
    assert "missing_grant" not in db.findings()


def test_doctor_names_an_old_snapshot(db):
    old = db.session()
    old("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    assert "old_snapshot" not in db.findings()
    db("DO $$ BEGIN FOR i IN 1..10100 LOOP PERFORM pg_current_xact_id(); COMMIT; END LOOP; END $$")
    assert f"session {old.pid}" in wait_for(lambda: db.findings().get("old_snapshot")).problem


class Listener:
    def __init__(self, db, *options, **keywords):
        self.port = free_port()
        self.supervisor = db.supervise("--listen", f"127.0.0.1:{self.port}", *options, **keywords)

    def ask(self, path, body=None, headers=TOKEN):
        client = http.client.HTTPConnection("127.0.0.1", self.port, timeout=10)
        client.request("GET" if body is None else "POST", path, body, headers)
        with client.getresponse() as response:
            return response.status, response.read().decode()

    def metrics(self, **labels):
        families = text_string_to_metric_families(self.ask("/metrics")[1])
        samples = [sample for family in families for sample in family.samples]
        return {s.name: s.value for s in samples if s.labels.items() >= labels.items()}


@pytest.fixture
def served(db):
    db.table(due=3, later=1)
    db("CREATE TABLE child (id int REFERENCES t); INSERT INTO child VALUES (1)")
    db.declare(name=NAME)
    return db


def test_metrics_by_policy_and_a_scrape_runs_no_query(served):
    listener = Listener(served)
    listener.supervisor.asleep()
    found = listener.metrics(policy=NAME, database=label(served.dsn))
    expected = {
        "pgttl_rows_expired_total": 2, "pgttl_sweep_duration_seconds_count": 1,
        "pgttl_pending_estimate": 1, "pgttl_overdue_seconds": 0, "pgttl_failing_rows": 1,
        "pgttl_lag_seconds_count": 1, "pgttl_policy_trouble": 1,
    }  # fmt: skip
    assert {name: found[name] for name in expected} == expected
    assert found["pgttl_lag_seconds_sum"] >= 3599
    stays(
        lambda: (
            listener.ask("/healthz")[0],
            bool(listener.metrics()),
            listener.supervisor.last_statement(),
        )
    )
    served("SELECT pgttl.drop_policy(%s)", NAME)
    wait_for(lambda: "pgttl_failing_rows" not in listener.metrics())


def test_overdue_and_pending_show_a_backlog_that_is_held_back(db):
    db.table(due=30)
    db.declare()
    db.configure(max_rows_per_pass=10, min_interval="1 hour")
    listener = Listener(db)
    wait_for(lambda: listener.metrics().get("pgttl_pending_estimate") == 20)
    assert listener.metrics()["pgttl_overdue_seconds"] > 3599


def test_health_shows_a_database_that_is_down(served):
    down = f"host=127.0.0.1 port={free_port()} dbname=down"
    listener = Listener(served, "--dsn", down, env={"PGTTL_TOKEN": "open-sesame"})
    status, body = listener.ask("/healthz")
    assert (status, json.loads(body)["databases"]) == (
        503,
        {label(served.dsn): "leading", label(down): "connecting"},
    )
    path = f"/policies/{quote(NAME, safe='')}"
    assert listener.ask(path)[0] == 400
    assert listener.ask(f"{path}?database={quote(label(served.dsn))}")[0] == 200


def test_the_policy_routes_exist_only_with_a_token(served):
    listener = Listener(served, env={"PGTTL_TOKEN": ""})
    assert listener.ask("/policies/t", headers={"Authorization": "Bearer "})[0] == 404
    assert listener.ask("/healthz")[0] == 200


def test_the_policy_routes_set_pace_and_nothing_else(served):
    listener = Listener(served, env={"PGTTL_TOKEN": "open-sesame"})
    path = f"/policies/{quote(NAME, safe='')}"
    status, body = listener.ask(path, '{"batch_size": 7, "paused": true, "min_interval": "5 s"}')
    assert (status, body) == listener.ask(path)
    assert json.loads(body).items() >= {"batch_size": 7, "paused": True, "policy": NAME}.items()
    for sent, headers, expected in (
        ("{}", {}, 401),
        ("{}", {"Authorization": "Bearer é"}, 401),
        ('{"only_when": "true"}', TOKEN, 400),
        ('{"paused": false, "batch_size": "1; DROP TABLE t"}', TOKEN, 400),
        ('{"paused": "no"}', TOKEN, 400),
        ('{"run_window": "\\u0000"}', TOKEN, 400),
        ('{"run_window": "\\ud800"}', TOKEN, 400),
        ("[" * 4000, TOKEN, 400),
        (" " * 4097, TOKEN, 413),
    ):
        assert listener.ask(path, sent, headers)[0] == expected
    assert listener.ask("/policies/nope")[0] == 404
    assert listener.ask(path) == (200, body)


def test_the_policy_routes_have_only_the_supervisors_rights(served):
    driver = served.role("driver", "driver")
    listener = Listener(served, dsn=driver.dsn, env={"PGTTL_TOKEN": "open-sesame"})
    path = f"/policies/{quote(NAME, safe='')}"
    assert (listener.ask(path)[0], listener.ask(path, '{"paused": true}')[0]) == (200, 403)
