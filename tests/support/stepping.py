"""Taking a driver's steps by hand, so that a test can count what each of them reads."""

import json


class Stepper:
    """Leads, but hears only what the test tells it."""

    def __init__(self, db, policy_id=1):
        self.db, self.policy_id, self.memo = db, policy_id, {}
        assert db.one("SELECT pgttl._v1_follow('{}', '{}', NULL)") == {"lead": True}

    def step(self, cause="timer", written=None):
        query = "SELECT pgttl._v1_step(%s, %s, %s, true, false, %s::int8multirange)"
        self.last = self.db.one(query, self.policy_id, json.dumps(self.memo), cause, written)
        self.memo = self.last["memo"]
        return self.last

    def until_asleep(self, cause="timer", written=None, measure=lambda step: step()):
        """Steps until there is nothing to do for a while. Returns the measure of each step."""
        measured = [measure(lambda: self.step(cause, written))]
        while self.last["wait"] is not None and self.last["wait"] < 2:
            assert len(measured) < 2000, "the policy never came to rest"
            self.db("SELECT pg_sleep(%s)", self.last["wait"])
            measured.append(measure(self.step))
        return measured
