-- The drivers' side. A driver calls _step for a policy, keeps the memo that it returns, and calls
-- again after "wait" seconds or on a notification. Each call is a transaction of its own.
--
-- The memo: pass (in progress), ready_at (throttle), pass_at (the next pass), quiet_until and
-- heard_at (notifications), writers and writer_wait (the barrier), idle_passes and left_locked.

-- One batch. A pass that has ended is reported in "finished".
CREATE OR REPLACE FUNCTION pgttl._step_pass(p pgttl._policies, s pgttl._settings, memo jsonb)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    began CONSTANT timestamptz := clock_timestamp();
    before CONSTANT bigint := coalesce((memo #>> '{pass,settled}')::bigint, 0);
    delay text;
    turn jsonb;
    pass pgttl._pass;
    settled bigint;
    ready_at timestamptz;
    hint text;
BEGIN
    IF s.max_replica_lag IS NOT NULL AND pgttl._sits_out(p) IS NULL THEN
        delay := pgttl._replica_delay(s.max_replica_lag);
    END IF;
    IF delay IS NOT NULL THEN
        RETURN jsonb_build_object('memo', memo, 'wait', 0.5, 'delay', delay);
    END IF;
    BEGIN
        turn := pgttl._call(p, 'turn',
                            jsonb_build_object('pass', memo -> 'pass', 'start_at', memo -> 'pass_at'), 'drive');
    EXCEPTION WHEN OTHERS THEN
        GET STACKED DIAGNOSTICS hint = PG_EXCEPTION_HINT;
        turn := jsonb_build_object('pass', coalesce(memo -> 'pass', '{}') || '{"done": true}');
        IF EXISTS (SELECT FROM pgttl._roster AS r WHERE r.id = p.id AND NOT r.dropped) THEN
            turn := turn || jsonb_build_object('error', pgttl._with_hint(SQLERRM, hint));
        END IF;
    END;

    pass := jsonb_populate_record(pass, turn -> 'pass');
    -- A policy that was replaced meanwhile has begun a new pass, and counts from zero.
    settled := coalesce(pass.settled, 0) - CASE WHEN pass.began = (memo #>> '{pass,began}')::timestamptz
                                                THEN before ELSE 0 END;
    ready_at := greatest(began + make_interval(secs => settled / s.max_rows_per_second),
                         clock_timestamp() + make_interval(secs => (turn ->> 'wait')::float8));
    memo := memo - '{pass,pass_at,quiet_until}'::text[] || jsonb_build_object('ready_at', ready_at);
    IF pass.done THEN
        memo := memo || jsonb_build_object(
            'left_locked', pass.locked > 0, 'idle_passes',
            CASE WHEN pass.settled > 0 THEN 0 ELSE coalesce((memo ->> 'idle_passes')::integer, 0) + 1 END,
            'ended_at', clock_timestamp());
    ELSE
        memo := memo || jsonb_build_object('pass', pass);
    END IF;
    RETURN jsonb_build_object(
        'memo', memo, 'settled', settled, 'timed_out', pass.timed_out,
        'wait', CASE WHEN pass.done THEN 0 ELSE coalesce(pgttl._seconds_until(ready_at), 0) END,
        'lag', CASE WHEN settled > 0 THEN pass.lag END,
        'error', turn ->> 'error',
        'finished', CASE WHEN pass.done THEN jsonb_build_object(
            'settled', coalesce(pass.settled, 0), 'failed', coalesce(pass.failed, 0),
            'locked', coalesce(pass.locked, 0),
            'seconds', date_part('epoch', clock_timestamp() - coalesce(pass.began, began))) END);
END
$$;

-- The earliest time at which pace lets the next pass begin.
CREATE OR REPLACE FUNCTION pgttl._not_before(
    p pgttl._policies, s pgttl._settings, memo jsonb, work_at timestamptz
)
RETURNS timestamptz LANGUAGE plpgsql AS $$
DECLARE
    ended_at CONSTANT timestamptz := (memo ->> 'ended_at')::timestamptz;
    idle_passes CONSTANT integer := (memo ->> 'idle_passes')::integer;
    -- Work that outlasted the last pass is locked, and is tried again within a second.
    again CONSTANT timestamptz := CASE WHEN work_at <= ended_at
        THEN ended_at + interval '100 ms' * 2 ^ least(idle_passes, 3) END;
    h record;
BEGIN
    SELECT x.last_work_at, x.retry_at INTO h FROM pgttl._health AS x WHERE x.policy_id = p.id;
    RETURN greatest(h.retry_at, (memo ->> 'ready_at')::timestamptz, CASE
        WHEN memo -> 'left_locked' = 'true' AND again IS NOT NULL AND s.max_rows_per_pass IS NULL THEN again
        ELSE greatest(h.last_work_at + s.min_interval, CASE WHEN idle_passes > 1 THEN again END) END);
END
$$;

-- Arms the gate for the next deadline, behind a barrier. A writer may have read the old value,
-- stayed silent, and not yet committed. So when the gate moves later or leaves the disarmed state,
-- note who has read it, and only then read the deadline again; and look once more as each ends.
CREATE OR REPLACE FUNCTION pgttl._arm(p pgttl._policies, work_at timestamptz, writers text[])
RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    armed CONSTANT bigint := pgttl._gate_value(p, work_at);
BEGIN
    IF (armed <= pgttl._set_gate(p.id, armed)) IS NOT TRUE THEN
        RETURN pgttl._gate_readers(p);
    ELSIF writers = '{}' THEN
        RETURN NULL;
    END IF;
    RETURN ARRAY(SELECT unnest(writers) INTERSECT SELECT unnest(pgttl._gate_readers(p)));
END
$$;

-- Finds when the next pass is, and for a leader sets the gate to match.
CREATE OR REPLACE FUNCTION pgttl._step_look(
    p pgttl._policies, s pgttl._settings, memo jsonb, leading_now boolean, estimate boolean
)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    seen record := pgttl._inspect(p.id, estimate);
    writers text[] := ARRAY(SELECT jsonb_array_elements_text(memo -> 'writers'));
    writer_wait float8;
    armed_at timestamptz;
    retry_at timestamptz;
    pass_at timestamptz;
    look_at timestamptz;
    runs boolean := seen.state IN ('ok', 'failing') AND NOT seen.locked;
BEGIN
    IF leading_now AND p.wake = 'notify' THEN
        -- No notification could bring a pass forward that is due, or is held back by pace.
        IF runs AND (seen.work_at <= greatest(clock_timestamp(),
                                              pgttl._not_before(p, s, memo, seen.work_at))) IS NOT TRUE THEN
            writers := pgttl._arm(p, seen.work_at, writers);
            IF writers IS NOT NULL THEN
                armed_at := seen.work_at;
                seen := pgttl._inspect(p.id, estimate);
                -- Never sleep past the gate, even if its row has gone: later writers are silent.
                seen.work_at := least(seen.work_at, armed_at);
                runs := seen.state IN ('ok', 'failing') AND NOT seen.locked;
            END IF;
        ELSE
            PERFORM pgttl._set_gate(p.id, NULL);
            writers := NULL;
        END IF;
    END IF;

    IF runs THEN
        SELECT x.retry_at INTO retry_at FROM pgttl._health AS x WHERE x.policy_id = p.id;
        IF coalesce(seen.work_at, retry_at) IS NOT NULL THEN
            pass_at := pgttl._in_window(s.run_window, greatest(least(seen.work_at, retry_at),
                pgttl._not_before(p, s, memo, seen.work_at), clock_timestamp()));
        END IF;
    END IF;
    IF writers <> '{}' THEN
        writer_wait := CASE WHEN memo -> 'writers' = to_jsonb(writers)
                            THEN least((memo ->> 'writer_wait')::float8 * 2, 0.25) ELSE 0.02 END;
    END IF;
    look_at := least(
        clock_timestamp() + make_interval(secs => writer_wait),
        CASE WHEN seen.state = 'paused' THEN seen.next_deadline
             WHEN seen.locked THEN clock_timestamp() + interval '500 ms'
             WHEN seen.state = 'broken' THEN clock_timestamp() + least(s.retry_after, s.poll_every)
             ELSE clock_timestamp() + pgttl._poll_every(p, s.poll_every, seen.state = 'needs_index') END,
        (memo ->> 'refresh_at')::timestamptz, pgttl._trim(p.id));
    RETURN jsonb_build_object(
        'memo', memo - 'quiet_until' || jsonb_build_object(
            'pass_at', pass_at, 'writers', coalesce(writers, '{}'), 'writer_wait', writer_wait),
        'wait', pgttl._seconds_until(least(pass_at - pgttl._head_start(), look_at)),
        'pass_in', pgttl._seconds_until(pass_at),
        'needs_notify', p.wake = 'notify' AND runs,
        'status', pgttl._brief(seen.state, seen.next_deadline, seen.due_estimate, seen.failing_rows,
                               CASE WHEN NOT seen.locked THEN seen.last_error END));
END
$$;

-- Seconds, not timestamps: Python holds neither infinity nor the year 20000.
CREATE OR REPLACE FUNCTION pgttl._brief(
    state text, next_deadline timestamptz, due_estimate bigint, failing_rows bigint, last_error text
)
RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
    RETURN jsonb_build_object(
        'state', state, 'due_estimate', due_estimate, 'failing_rows', failing_rows, 'error', last_error,
        'due_in', CASE WHEN state <> 'paused' AND next_deadline IS NOT NULL THEN greatest(-1e10,
            date_part('epoch', next_deadline) - date_part('epoch', clock_timestamp())) END);
END
$$;

CREATE OR REPLACE FUNCTION pgttl._choose_step(
    policy_id bigint, memo jsonb, cause text, leading_now boolean, estimate boolean
)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    s CONSTANT pgttl._settings := pgttl._settings_of(policy_id);
    moment CONSTANT timestamptz := clock_timestamp();
    p pgttl._policies;
    pass_at timestamptz;
    quiet_until timestamptz := (memo ->> 'quiet_until')::timestamptz;
BEGIN
    SELECT * INTO p FROM pgttl._seen_policies AS x WHERE x.id = policy_id AND pgttl._may_drive(x.home);
    IF p.id IS NULL OR p.dropped_at IS NOT NULL THEN
        RETURN jsonb_build_object('dropped', true, 'memo', '{}'::jsonb,
            'wait', pgttl._seconds_until(pgttl._trim(policy_id)),
            'finished', CASE WHEN memo ? 'pass' THEN jsonb_build_object(
                'settled', memo #> '{pass,settled}', 'failed', 0, 'locked', 0, 'seconds', 0) END);
    END IF;
    IF cause = 'run' THEN
        memo := memo || '{"pass": {}}';
        IF pgttl._correct_waits(p.id) THEN
            RETURN jsonb_build_object('memo', memo, 'wait', 0);
        END IF;
    ELSIF cause = 'change' THEN
        memo := memo - '{pass_at,ready_at,ended_at,quiet_until}'::text[];
        IF leading_now THEN
            PERFORM pgttl._set_gate(p.id, NULL);  -- so that the next arming takes a barrier
        END IF;
    END IF;
    IF p.generated_by = pgttl._build() THEN
        memo := memo - 'refresh_at';
    ELSIF ((memo ->> 'refresh_at')::timestamptz > moment) IS NOT TRUE THEN
        -- A stale policy works meanwhile, so this waits for no lock, and is tried again later.
        PERFORM pgttl._try_refresh(p.id, '100ms');
        RETURN jsonb_build_object('wait', 0, 'memo', memo - 'pass_at'
            || jsonb_build_object('refresh_at', clock_timestamp() + s.retry_after));
    END IF;
    pass_at := (memo ->> 'pass_at')::timestamptz;

    IF memo ? 'pass' OR pass_at <= moment + pgttl._head_start() THEN
        IF cause IN ('timer', 'run') AND ((memo ->> 'ready_at')::timestamptz > moment) IS NOT TRUE THEN
            RETURN pgttl._step_pass(p, s, memo);
        ELSIF cause = 'write' THEN
            PERFORM pgttl._set_gate(p.id, NULL);
        END IF;
        -- A batch needs a transaction that has written nothing.
        RETURN jsonb_build_object(
            'memo', memo, 'wait', coalesce(pgttl._seconds_until((memo ->> 'ready_at')::timestamptz), 0));
    ELSIF cause = 'write' AND (s.notify_window > '0' OR quiet_until IS NOT NULL
                               OR (memo ->> 'heard_at')::timestamptz > moment - interval '50 ms') THEN
        -- Without this rest, a table that is usually empty in scope would notify on every write.
        PERFORM pgttl._set_gate(p.id, NULL);
        quiet_until := coalesce(quiet_until, moment + greatest(s.notify_window, '50 ms'));
        RETURN jsonb_build_object(
            'memo', memo || jsonb_build_object('quiet_until', quiet_until, 'heard_at', quiet_until),
            'wait', pgttl._seconds_until(least(quiet_until, pass_at)));
    ELSIF cause = 'write' THEN
        memo := memo || jsonb_build_object('heard_at', moment);
    END IF;
    -- A look writes only gates and trims, which a crash may lose.
    PERFORM set_config('synchronous_commit', 'off', true);
    IF pgttl._correct_waits(p.id) THEN
        RETURN jsonb_build_object('memo', memo, 'wait', 0);
    END IF;
    RETURN pgttl._step_look(p, s, memo, leading_now, estimate);
END
$$;

-- "cause" is timer, write (a trigger's notification), change (of the policy, or a new leader), or
-- run (begin a pass now). "leading_now" is true for the one driver that listens and sets gates.
CREATE OR REPLACE FUNCTION pgttl._step(
    policy_id bigint, memo jsonb, cause text, leading_now boolean, estimate boolean DEFAULT FALSE
)
RETURNS jsonb LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    step jsonb;
BEGIN
    -- A memo from another install, or from a clock that has been put back since, is forgotten.
    IF memo ->> 'build' <> pgttl._build() OR (memo ->> 'written_at')::timestamptz > clock_timestamp() THEN
        cause := CASE WHEN memo ? 'pass' AND NOT leading_now THEN 'run' ELSE 'change' END;
        memo := '{}';
    END IF;
    step := pgttl._choose_step(policy_id, memo, cause, leading_now, estimate);
    RETURN jsonb_set(step, '{memo}', step -> 'memo' || jsonb_build_object(
        'build', pgttl._build(), 'written_at', clock_timestamp()));
END
$$;
