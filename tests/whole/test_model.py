"""Random tables, policies, writes and passes, against the model of what is due."""

from datetime import datetime, timezone

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from tests.support.model import MICROSECOND, PER_SECOND, Kind
from tests.support.strategies import MOMENTS, PERIODS, ZONES

KINDS = st.one_of(
    st.just(Kind("timestamptz")),
    st.builds(Kind, st.sampled_from(["timestamp", "date", "text"]), ZONES),
    st.builds(Kind, st.sampled_from(["bigint", "numeric"]), unit=st.sampled_from(list(PER_SECOND))),
)
SHAPES = [
    "CREATE TABLE t ({}, PRIMARY KEY (id))",
    "CREATE TABLE t ({}); CREATE TABLE child () INHERITS (t)",
    """CREATE TABLE t ({}) PARTITION BY HASH (id);
       CREATE TABLE child PARTITION OF t FOR VALUES WITH (MODULUS 2, REMAINDER 0);
       CREATE TABLE other PARTITION OF t FOR VALUES WITH (MODULUS 2, REMAINDER 1)""",
]
POLICIES = st.fixed_dictionaries(
    {
        "after": PERIODS,
        "scope": st.sampled_from([None, "a", "b"]),
        "guarded": st.booleans(),
        "action": st.sampled_from(["delete", "update", "archive"]),
        "index": st.sampled_from(["auto", "none"]),
    }
)
ROWS = st.fixed_dictionaries(
    {
        "at": st.none() | MOMENTS,
        "state": st.sampled_from(["a", "b", None]),
        "held": st.sampled_from([False, False, True, None]),
    }
)
NAMES = st.sampled_from(["p", "q"])
IDS = st.integers(1, 12)


class Machine(RuleBasedStateMachine):
    def __init__(self, db):
        super().__init__()
        self.db, self.rows, self.policies, self.paused, self.audit = db, {}, {}, set(), []

    @initialize(
        kind=KINDS,
        shape=st.sampled_from(SHAPES),
        rows=st.dictionaries(IDS, ROWS, min_size=4),
        policy=POLICIES,
        size=st.sampled_from([1, 3, 100]),
    )
    def create(self, kind, shape, rows, policy, size):
        self.kind, self.inherits = kind, "INHERITS" in shape
        self.since = self.db.one("SELECT coalesce(max(batch), 0) FROM pgttl.batches")
        self.db(shape.format(f"id int, at {kind.column}, state text, held boolean"))
        self.db("CREATE TABLE kept (LIKE t); SELECT pgttl.create_live_view('t', 'live')")
        self.db.configure(None, batch_size=size)
        self.declare("p", policy)
        for key, row in rows.items():
            self.write(key, row)

    def teardown(self):
        self.db("SELECT pgttl.drop_policy(policy) FROM pgttl.policies")
        self.db("DROP TABLE IF EXISTS t, kept CASCADE")

    def due_at(self, name, row):
        policy, instant = self.policies[name], self.kind.read(row["at"])
        in_scope = policy["scope"] in (None, row["state"])
        free = not policy["guarded"] or row["held"] is False
        return policy["after"].after(instant) if instant and in_scope and free else None

    def expire(self, name, moment, keys):
        due = [k for k in keys if (at := self.due_at(name, self.rows[k])) and at <= moment]
        for key in due:
            self.audit.append((name, key))
            if self.policies[name]["action"] == "update":
                self.rows[key]["at"] = None
            else:
                del self.rows[key]
        return len(due)

    @rule(key=IDS, row=ROWS)
    def write(self, key, row):
        row = row | {"at": row["at"] and self.kind.write(row["at"])}
        values = [row["at"], row["state"], row["held"], key]
        if key in self.rows:
            self.db("UPDATE t SET at = %s, state = %s, held = %s WHERE id = %s", *values)
        else:
            table = "child" if self.inherits and key % 2 else "t"
            self.db(f"INSERT INTO {table} (at, state, held, id) VALUES (%s, %s, %s, %s)", *values)
        self.rows[key] = row

    @rule(name=NAMES, policy=POLICIES)
    def declare(self, name, policy):
        action = policy["action"]
        self.db.declare(
            "t", "at", name=name, replace=True, after=str(policy["after"]), index=policy["index"],
            only_when=policy["scope"] and f"state = '{policy['scope']}'", capture=["id"],
            unless="held" if policy["guarded"] else None, action=action,
            changes="at = NULL" if action == "update" else None,
            archive_to="kept" if action == "archive" else None,
            time_zone=self.kind.zone, epoch_unit=self.kind.unit,
        )  # fmt: skip
        self.policies[name] = policy

    @rule(name=NAMES, call=st.sampled_from(["pause", "resume", "resume", "drop_policy"]))
    def switch(self, name, call):
        if name in self.policies:
            self.db(f"SELECT pgttl.{call}(%s)", name)
            (self.paused.add if call == "pause" else self.paused.discard)(name)
            if call == "drop_policy":
                del self.policies[name]

    @rule(name=NAMES, place=st.integers(0, 5), early=st.booleans())
    def settle_at_a_deadline(self, name, place, early):
        if name in self.policies and (times := self.deadlines(name)):
            moment = times[place % len(times)] - early * MICROSECOND
            expected = 0 if name in self.paused else self.expire(name, moment, list(self.rows))
            assert self.db.settle_at(moment, name) == expected

    @rule(name=NAMES)
    def run(self, name):
        if name in self.policies:
            now = datetime.now(timezone.utc)
            expected = 0 if name in self.paused else self.expire(name, now, list(self.rows))
            assert self.db.run(name) == expected

    def deadlines(self, name):
        return sorted(filter(None, (self.due_at(name, row) for row in self.rows.values())))

    @invariant()
    def agrees(self):
        query = "SELECT id, at, state, held FROM t ORDER BY id"
        assert self.db.rows(query) == [
            (k, *map(r.get, ("at", "state", "held"))) for k, r in sorted(self.rows.items())
        ]
        audit = self.db.rows(
            "SELECT policy, data -> 'id' FROM pgttl.audit WHERE batch > %s", self.since
        )
        assert sorted(audit) == sorted(self.audit)
        for name in self.policies.keys() - self.paused:
            first = self.db.one("SELECT pgttl.next_deadline(%s)", name)
            assert first == min(self.deadlines(name), default=None)
        now = datetime.now(timezone.utc)
        hiding = [name for name, policy in self.policies.items() if policy["action"] != "update"]
        hidden = {
            k for k, r in self.rows.items() for n in hiding if (self.due_at(n, r) or now) < now
        }
        assert self.db.ids("live") == sorted(self.rows.keys() - hidden)


def test_the_database_agrees_with_the_model(db):
    db("SET client_min_messages = error")
    db.configure(None, audit_keep="1000 years")  # some batches are dated 2020
    limits = settings(max_examples=60, stateful_step_count=15)
    run_state_machine_as_test(lambda: Machine(db), settings=limits)
