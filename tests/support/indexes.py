"""A table too large for create_policy to index, and the indexes that pgttl has built."""

from tests.support.db import FUTURE, PAST


def built(db):
    return db.column(r"SELECT indexdef FROM pg_indexes WHERE indexname LIKE 'pgttl\_%'")


def fill_past_8_mb(db):
    db(f"""INSERT INTO t SELECT n, CASE n WHEN 1 THEN {PAST} ELSE {FUTURE} END, repeat('x', 900)
           FROM generate_series(1, 10000) n""")
