"""Text in other encodings, and long numbers, reach a consumer unchanged."""

from decimal import Decimal

import pytest

from pgttl import Consumer
from tests.support.db import PAST
from tests.support.installing import install
from tests.support.waiting import wait_for


@pytest.mark.parametrize(("encoding", "name"), [("LATIN1", "café"), ("EUC_JP", "期限")])
def test_a_database_in_another_encoding(bare, encoding, name):
    bare(f"CREATE DATABASE {bare.name}_x ENCODING '{encoding}' TEMPLATE template0")
    db = bare.session(dbname=f"{bare.name}_x", client_encoding="utf8")
    install(db.dsn)
    db(f"CREATE TABLE {name} (id text PRIMARY KEY, {name} timestamptz)")
    db.declare(name, name, unless=f"id <> '{name}'")
    db("SELECT pgttl.subscribe('s', emit_deletes => true)")
    db.supervise()
    db(f"INSERT INTO {name} VALUES ('{name}', {PAST})")
    events = []
    wait_for(Consumer(db.dsn, "s", events.append).drain)
    assert events[0].policy == name
    assert events[0].key == {"id": name}


def test_a_consumer_loses_no_digit(db):
    db("CREATE TABLE t (id numeric PRIMARY KEY, expires_at timestamptz, big numeric, small float8)")
    db(f"INSERT INTO t VALUES (0.10, {PAST}, 12345678901234567.89, 0.1)")
    db.declare(capture=["big", "small"])
    db("SELECT pgttl.subscribe('s', emit_deletes => true)")
    db.run()
    events = []
    Consumer(db.dsn, "s", events.append).drain()
    assert repr(events[0].key["id"]) == "Decimal('0.10')"
    assert events[0].data == {"big": Decimal("12345678901234567.89"), "small": 0.1}
