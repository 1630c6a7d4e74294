"""A stored batch can be read, whatever its size."""

import pytest


def store(db, rows, keys, data, key_columns="{id}"):
    """A batch of that many rows, each made by the expressions `keys` and `data` from n."""
    db.table()
    db.declare()
    db(f"""INSERT INTO pgttl._batches
            (policy_id, settled_at, duration, row_count, action, reason, key_columns, keys, data)
        SELECT 1, now(), '0', {rows}, 'delete', 'ttl', '{key_columns}',
            ('[' || string_agg({keys}, ',') || ']')::json,
            ('[' || string_agg({data}, ',') || ']')::json
        FROM generate_series(1, {rows}) n""")


@pytest.mark.slow
def test_a_batch_that_is_larger_than_any_jsonb_is_read(db):
    store(db, 270, "n::text", """format('{"n": %s, "body": "%s"}', n, repeat(md5(''), 32768))""")
    query = "SELECT key -> 'id', data -> 'n', octet_length(data ->> 'body') FROM pgttl.audit"
    assert db.rows(query) == [(n, n, 2**20) for n in range(1, 271)]


def test_keys_and_data_stay_in_step_though_a_key_is_null(db):
    keys = """CASE n WHEN 2 THEN '[null, "a"]' ELSE format('[%s, "a"]', n) END"""
    store(db, 3, keys, """format('{"n": %s}', n)""", key_columns="{id,kind}")
    assert db.rows("SELECT key, data FROM pgttl.audit") == [
        ({"id": key, "kind": "a"}, {"n": n}) for n, key in enumerate([1, None, 3], 1)
    ]
