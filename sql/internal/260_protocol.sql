-- Version 1 of the protocol that supervisors and consumers speak. They call nothing else that is
-- private, so they keep working through any upgrade whose pgttl._protocols() still lists 1.
--
-- A release may add keys to these results. Any other change is a new version, beside this one.
-- Times are seconds from now: Python holds neither infinity nor the year 20000. A memo is opaque.
-- The channel pgttl carries "write ID" and "change ID" (0: every policy), "ping", "pong" and "yield".
-- The channel pgttl_events carries a subscription's name.

CREATE OR REPLACE FUNCTION pgttl._protocols()
RETURNS integer[] LANGUAGE sql IMMUTABLE
RETURN ARRAY[1];

-- Raises unless the role may drive every policy.
CREATE OR REPLACE FUNCTION pgttl._v1_check()
RETURNS void LANGUAGE sql AS $$
    SELECT pgttl._require_level('driver', 'run the supervisor')
$$;

-- [{id, name, dropped, stamp}] of the policies that the role may drive.
CREATE OR REPLACE FUNCTION pgttl._v1_roster()
RETURNS jsonb LANGUAGE sql AS $$
    SELECT pgttl._require_level('driver', 'drive policies') WHERE NOT pgttl._has_level('owner');
    SELECT coalesce(jsonb_agg(r ORDER BY r.id), '[]') FROM pgttl._roster AS r
$$;

CREATE OR REPLACE FUNCTION pgttl._v1_step(
    policy_id bigint, memo jsonb, cause text, leading_now boolean, estimate boolean
)
RETURNS jsonb LANGUAGE sql AS $$
    SELECT step || jsonb_build_object('in_pass', step -> 'memo' ? 'pass')
    FROM pgttl._step(policy_id, memo, cause, leading_now, estimate) AS step
$$;

-- The "status" of a step, with the next deadline in ISO 8601 too.
CREATE OR REPLACE FUNCTION pgttl._v1_status(policy_id bigint, estimate boolean)
RETURNS jsonb LANGUAGE sql AS $$
    SELECT pgttl._brief(x.state, x.next_deadline, x.due_estimate, x.failing_rows, x.last_error)
        || jsonb_build_object('next_deadline', x.next_deadline,
                              'order', greatest(date_part('epoch', x.next_deadline), -1e18))
    FROM pgttl._inspect(policy_id, estimate) AS x
$$;

-- Trims some of every policy's audit. Is there more to trim?
CREATE OR REPLACE FUNCTION pgttl._v1_trim()
RETURNS boolean LANGUAGE sql AS $$
    SELECT count(*) > 0 FROM pgttl._roster AS r WHERE pgttl._trim(r.id) = '-infinity'
$$;

CREATE OR REPLACE FUNCTION pgttl._v1_follow(memo jsonb, heard bigint[], rank integer)
RETURNS jsonb LANGUAGE sql AS $$
    SELECT pgttl._follow(memo, heard, rank)
$$;

CREATE OR REPLACE FUNCTION pgttl._v1_promise(wait double precision)
RETURNS void LANGUAGE sql AS $$
    SELECT pgttl._set_promise(wait)
$$;

-- A supervisor that cannot hold the lead says that it is alive.
CREATE OR REPLACE FUNCTION pgttl._v1_alive()
RETURNS void LANGUAGE sql AS $$
    SELECT pgttl._note_driver('supervisor', '15 s')
$$;

-- Rendezvous hashing: each supervisor of several databases shows its rank for this one as a lock,
-- which goes with its session. The highest rank should lead.
CREATE OR REPLACE FUNCTION pgttl._v1_enlist(rank integer)
RETURNS void LANGUAGE sql AS $$
    SELECT pg_advisory_lock_shared(pgttl._lock_class('member'), rank)
$$;

CREATE OR REPLACE FUNCTION pgttl._v1_outranked(rank integer)
RETURNS boolean LANGUAGE sql AS $$
    SELECT pgttl._outranked(rank)
$$;

CREATE OR REPLACE FUNCTION pgttl._v1_resign()
RETURNS void LANGUAGE sql AS $$
    SELECT set_config('pgttl.leading', 'off', false);
    SELECT pg_advisory_unlock(pgttl._lock_class('leader'), 0);
$$;
