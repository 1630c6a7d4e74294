"""A short chaos run, and proof that its checker catches broken builds."""

import shutil

import pytest

from pgttl.schema._sources import Sources
from tests.chaos.run import FAULTS, Chaos
from tests.support.machine import ROOT, need

pytestmark = pytest.mark.slow

# What each build breaks, and the text of the source that it replaces to do so.
BROKEN = {
    "early": (
        "CASE WHEN policy.after = '0' THEN now_sql",
        "CASE WHEN policy.after = '0' THEN '$1 + ''200 ms'''",
    ),
    "cancelled or held, and lost": ("'(%s) IS FALSE'", "'(%s) IS NOT NULL'"),
    "lost under a hold": ("IF pgttl._has_holds() THEN", "IF false THEN"),
    "forgotten": ("    RETURN led;\nEXCEPTION", "    RETURN false;\nEXCEPTION"),
    "not one audit row": ("IF outcome.settled = 0 THEN\n", "IF outcome.settled <= 1 THEN\n"),
    "event lost or invented": ("NEW.keys, NEW.data) AS r;", "NEW.keys, NEW.data) AS r LIMIT 1;"),
    "application error": (
        "    place text;\n",
        "    place text := 1 / random()::integer;\n",
    ),
}


def test_the_promises_hold_under_every_kind_of_fault(db, stack):
    need(db.has_extension("pg_cron"), "pg_cron")
    broken, rows, faults = Chaos(stack, 1, cron=True).run(20)
    assert broken == {}
    assert rows > 100
    assert set(faults) == set(FAULTS)


@pytest.mark.parametrize("promise", BROKEN)
def test_the_checker_catches_a_broken_build(stack, tmp_path, promise):
    root = shutil.copytree(ROOT / "sql", tmp_path / "sql")
    sound, unsound = BROKEN[promise]
    for path in root.rglob("*.sql"):
        path.write_text(path.read_text().replace(sound, unsound))
    assert Sources(root).checksum() != Sources().checksum()
    chaos = Chaos(stack, 1, cron=False, sources=Sources(root))
    chaos.wait_until_led()
    # Placing a hold wakes the supervisor, which would hide that no write does.
    broken, _, _ = chaos.run(0, seconds=4, patience=2, holds=promise != "forgotten")
    assert broken.get(promise)
