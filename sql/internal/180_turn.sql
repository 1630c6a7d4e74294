-- A policy's turn: may it run now, one batch, and the bookkeeping of a pass.

-- Keeps the policy as it is until the transaction ends. Whoever pauses, replaces or drops it takes
-- the same lock exclusively, so once that commits no batch under the old rule can.
CREATE OR REPLACE FUNCTION pgttl._hold(policy_id bigint, wait boolean)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF wait THEN
        PERFORM pg_advisory_xact_lock_shared(pgttl._lock_class('policy'), policy_id::integer);
    ELSIF NOT pg_try_advisory_xact_lock_shared(pgttl._lock_class('policy'), policy_id::integer) THEN
        RETURN false;
    END IF;
    IF NOT pgttl._read_committed() THEN
        -- Fails if the policy has changed since this transaction's snapshot.
        PERFORM FROM pgttl._own_policies AS p WHERE p.id = policy_id FOR SHARE;
    END IF;
    RETURN true;
END
$$;

CREATE OR REPLACE FUNCTION pgttl._seize(policy_id bigint)
RETURNS void LANGUAGE sql AS $$
    SELECT pg_catalog.pg_advisory_xact_lock(pgttl._lock_class('policy'), policy_id::integer)
$$;

CREATE OR REPLACE FUNCTION pgttl._check_session(p pgttl._policies)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('session_replication_role') = 'replica' THEN
        PERFORM pgttl._refuse(true, '55000',
            format('policy %L cannot settle while session_replication_role is replica, which skips foreign'
                   ' keys, triggers and events', p.name),
            'Use a session in which it is origin.');
    ELSIF (p.unless IS NOT NULL OR p.action = 'drop_partition') AND NOT pgttl._read_committed() THEN
        PERFORM pgttl._refuse(true, '25000',
            format('policy %L cannot settle at %s, whose snapshot may hide a newer %s', p.name,
                   upper(current_setting('transaction_isolation')),
                   CASE WHEN p.unless IS NULL THEN 'partition bound' ELSE 'hold' END),
            'Use a READ COMMITTED transaction, or CALL pgttl.run().');
    END IF;
END
$$;

-- A pass at its start. One that is "durable" goes on from where the last call stopped.
CREATE OR REPLACE FUNCTION pgttl._begin_pass(
    p pgttl._policies, t pgttl._target, durable boolean, moment timestamptz,
    OUT pass pgttl._pass, INOUT g pgttl._progress
)
LANGUAGE plpgsql AS $$
BEGIN
    IF g.overflow_until <= moment THEN
        g.overflow_rows := 0;
        g.overflow_mark := NULL;
        g.overflow_locator := NULL;
        g.overflow_until := NULL;
        g.saved_pass := NULL;
    END IF;
    IF durable AND g.saved_pass @> jsonb_build_object('revision', p.revision, 'build', pgttl._build()) THEN
        pass := jsonb_populate_record(pass, g.saved_pass);
        pass.last_lap := false;
    ELSE
        pass.revision := p.revision;
        pass.build := pgttl._build();
        pass.size := coalesce(g.slow_batch_size, 100);
        pass.careful := false;
        pass.last_lap := p.index = 'none';
        pass.swept := '{}';
        pass := pgttl._start_lap(p, t, g, pass);
        IF p.index = 'none' THEN
            g.overflow_rows := 0;  -- a sweep meets every failing row again
        END IF;
    END IF;
    pass.began := moment;
    pass.done := false;
    pass.batches := 0;
    pass.settled := 0;
    pass.failed := 0;
    pass.locked := 0;
END
$$;

CREATE OR REPLACE FUNCTION pgttl._end_pass(
    p pgttl._policies, s pgttl._settings, t pgttl._target, pass pgttl._pass, g pgttl._progress,
    moment timestamptz
)
RETURNS pgttl._progress LANGUAGE plpgsql AS $$
BEGIN
    IF p.action <> 'drop_partition' THEN
        PERFORM pgttl._forget_failures(p, t, moment);
    END IF;
    g.last_pass_at := clock_timestamp();
    IF pass.settled > 0 THEN
        g.last_work_at := pass.began;
    END IF;
    IF g.overflow_rows = 0 THEN
        g.overflow_count := 0;
    ELSIF g.overflow_until IS NULL THEN
        g.overflow_count := g.overflow_count + 1;
        g.overflow_until := clock_timestamp() + pgttl._back_off(s.retry_after, g.overflow_count);
    END IF;
    RETURN g;
END
$$;

-- Raises on a fault of the table or the policy. "fixed_now" is for tests: no runner passes it.
CREATE OR REPLACE FUNCTION pgttl._work(
    p pgttl._policies, t pgttl._target, pass pgttl._pass, durable boolean, deferred text,
    fixed_now timestamptz DEFAULT NULL
)
RETURNS pgttl._pass LANGUAGE plpgsql SET lock_timeout = '10ms' AS $$
DECLARE
    s CONSTANT pgttl._settings := pgttl._settings_of(p.id);
    moment CONSTANT timestamptz := coalesce(fixed_now, clock_timestamp());
    stored CONSTANT pgttl._progress := pgttl._progress_of(p);
    g pgttl._progress := stored;
    step record;
BEGIN
    IF pass.revision IS DISTINCT FROM p.revision THEN
        step := pgttl._begin_pass(p, t, durable, moment, g);
        pass := step.pass;
        g := step.g;
    END IF;
    IF t.distributed THEN
        PERFORM pgttl._share_lock_timeout(current_setting('lock_timeout'));
    END IF;
    pass.timed_out := false;
    pass.conflicts := 0;
    pass.lag := NULL;
    IF pass.settled >= s.max_rows_per_pass THEN
        pass.done := true;
    ELSIF p.action = 'drop_partition' THEN
        pass := pgttl._partition_batch(p, s, t, moment, pass);
    ELSE
        step := pgttl._batch(p, s, t, moment, deferred, pass, g);
        pass := step.pass;
        g := step.g;
    END IF;
    pass.batches := pass.batches + 1;

    IF durable THEN
        g.saved_pass := CASE WHEN NOT pass.done THEN to_jsonb(pass) END;
    END IF;
    pass.done := pass.done OR coalesce(pass.settled >= s.max_rows_per_pass, false);
    g.slow_batch_size := CASE WHEN pass.size < 100 THEN pass.size END;
    g.error_sqlstate := NULL;
    g.error_message := NULL;
    g.error_count := 0;
    g.retry_at := NULL;
    IF pass.done THEN
        g := pgttl._end_pass(p, s, t, pass, g, moment);
    ELSIF pass.batches = 1 AND pass.settled > 0 THEN
        g.last_work_at := pass.began;
    END IF;
    IF g IS DISTINCT FROM stored THEN
        PERFORM pgttl._save_progress(g);
    END IF;
    RETURN pass;
END
$$;

-- Why the policy sits out at this moment, or NULL.
CREATE OR REPLACE FUNCTION pgttl._sits_out(p pgttl._policies)
RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    moment CONSTANT timestamptz := clock_timestamp();
BEGIN
    RETURN CASE WHEN p.dropped_at IS NOT NULL THEN 'dropped'
                WHEN p.paused_until > moment THEN 'paused'
                WHEN pgttl._in_window((pgttl._settings_of(p.id)).run_window, moment) > moment
                    THEN 'outside run_window' END;
END
$$;

CREATE OR REPLACE FUNCTION pgttl._needs_index_message(p pgttl._policies)
RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT format('policy %L waits for an index. pgttl.doctor() gives the statements that build it', p.name)
$$;

-- A driver comes this early, so that the checks are done when the deadline arrives.
CREATE OR REPLACE FUNCTION pgttl._head_start()
RETURNS interval LANGUAGE sql IMMUTABLE AS $$
    SELECT interval '5 ms'
$$;

-- One batch in a transaction of its own. Never raises for the policy's sake: a conflict is tried
-- again, and a fault is returned. A broken table is not stored, since status sees it for itself.
CREATE OR REPLACE FUNCTION pgttl._take_turn(
    p pgttl._policies, pass pgttl._pass, deferred text, start_at timestamptz
)
RETURNS jsonb LANGUAGE plpgsql SET lock_timeout = '10ms' AS $$
DECLARE
    t pgttl._target;
    g pgttl._progress;
    hint text;
    problem text;
BEGIN
    IF pgttl._sits_out(p) IS NOT NULL THEN
        pass.done := true;
        RETURN jsonb_build_object('pass', pass);
    END IF;
    t := pgttl._open(p, 'ROW EXCLUSIVE');
    PERFORM pgttl._check_session(p);
    IF pass.revision IS DISTINCT FROM p.revision AND pgttl._needs_index(p, t) THEN
        pass.done := true;
        RETURN jsonb_build_object('pass', pass, 'error', pgttl._needs_index_message(p));
    END IF;
    IF start_at > clock_timestamp() THEN
        PERFORM pg_sleep_for(least(start_at - clock_timestamp(), pgttl._head_start()));
    END IF;
    RETURN jsonb_build_object('pass', pgttl._work(p, t, pass, p.index = 'none', deferred));
EXCEPTION WHEN OTHERS OR assert_failure THEN
    IF pgttl._is_conflict(SQLSTATE) THEN
        RETURN pgttl._conflict(pass);
    END IF;
    GET STACKED DIAGNOSTICS hint = PG_EXCEPTION_HINT;
    problem := pgttl._storable_error(p, SQLSTATE, SQLERRM, hint);
    IF t.relation IS NOT NULL THEN
        g := pgttl._progress_of(p);
        g.error_sqlstate := SQLSTATE;
        g.error_message := problem;
        g.error_count := g.error_count + 1;
        g.retry_at := clock_timestamp()
            + pgttl._back_off((pgttl._settings_of(p.id)).retry_after, g.error_count);
        PERFORM pgttl._save_progress(g);
    END IF;
    pass.done := true;
    RETURN jsonb_build_object('pass', pass, 'error', pgttl._shown_error(
        p.home, SQLSTATE, problem, pgttl._session_role()));
END
$$;

-- The table or the policy is locked: give way, and give the pass up after a few tries.
CREATE OR REPLACE FUNCTION pgttl._conflict(pass pgttl._pass)
RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
    pass.conflicts := coalesce(pass.conflicts, 0) + 1;
    pass.done := pass.conflicts > 4;
    pass.locked := coalesce(pass.locked, 0) + pass.done::integer;
    pass.timed_out := false;
    RETURN jsonb_build_object('pass', pass, 'wait', 0.1);
END
$$;

-- One batch in the caller's transaction. It goes on past picks that settle nothing, so that 0
-- means that nothing can be settled now.
CREATE OR REPLACE FUNCTION pgttl._settle(
    p pgttl._policies, deferred text, fixed_now timestamptz DEFAULT NULL
)
RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    t pgttl._target;
    pass pgttl._pass;
BEGIN
    IF pgttl._sits_out(p) IS NOT NULL THEN
        RETURN 0;
    END IF;
    PERFORM pgttl._check_session(p);
    t := pgttl._open(p, 'ROW EXCLUSIVE');
    IF pgttl._needs_index(p, t) THEN
        RAISE WARNING USING ERRCODE = '01000', MESSAGE = pgttl._needs_index_message(p);
        RETURN 0;
    END IF;
    LOOP
        pass := pgttl._work(p, t, pass, true, deferred, fixed_now);
        EXIT WHEN pass.settled > 0 OR pass.done OR pass.timed_out;
    END LOOP;
    IF t.distributed THEN
        PERFORM pgttl._share_lock_timeout(current_setting('lock_timeout'));  -- the caller's again
    END IF;
    IF pass.timed_out THEN
        RAISE WARNING USING ERRCODE = '01000', HINT = 'The next batch will be smaller.',
            MESSAGE = format('a batch of policy %L overran statement_timeout', p.name);
    END IF;
    RETURN pass.settled;
END
$$;
