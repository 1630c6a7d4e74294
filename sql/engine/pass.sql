-- The bookkeeping of a pass, before and after each of its batches. A batch of a pass is always:
--
--     _begin_batch, _batch, _end_batch, _count_batch
--
-- A pass that is "durable" stores its cursor, and the next one goes on from there.

CREATE OR REPLACE FUNCTION pgttl._begin_pass(INOUT context pgttl._context, durable boolean, OUT pass pgttl._pass)
LANGUAGE plpgsql AS $$
DECLARE
    progress pgttl._progress := context.progress;
BEGIN
    IF progress.overflow_until <= context.moment THEN
        progress.overflow_rows := 0;
        progress.overflow_mark := NULL;
        progress.overflow_locator := NULL;
        progress.overflow_until := NULL;
        progress.saved_pass := NULL;
    END IF;
    context.progress := progress;
    IF durable AND progress.saved_pass
            @> jsonb_build_object('revision', (context.policy).revision, 'build', pgttl._build()) THEN
        pass := jsonb_populate_record(pass, progress.saved_pass);
        pass.cursor.is_final := false;
    ELSE
        pass.revision := (context.policy).revision;
        pass.build := pgttl._build();
        pass.cursor := pgttl._first_cursor(context);
        IF (context.policy).index = 'none' THEN
            context.progress.overflow_rows := 0;  -- a sweep meets every failing row again
        END IF;
    END IF;
    pass.cursor.done := false;
    pass.began := context.moment;
    pass.batches := 0;
    pass.settled := 0;
    pass.failed := 0;
    pass.locked := 0;
END
$$;

-- A batch is bounded in bytes where a row can be wide in memory, or slow to remove.
CREATE OR REPLACE FUNCTION pgttl._weigh_rows(context pgttl._context)
RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    target CONSTANT pgttl._target := context.target;
    loaded CONSTANT text[] := CASE WHEN (context.action).holds_rows
        THEN ARRAY(SELECT a.attname::text FROM pg_attribute AS a WHERE a.attrelid = target.relation)
        ELSE (context.policy).capture END;
    removes_toast CONSTANT boolean := NOT (context.action).keeps_rows AND pgttl._has_toasted_values(target.leaves);
BEGIN
    RETURN CASE WHEN loaded <> '{}' OR removes_toast THEN pgttl._weight_sql(target.relation, loaded, removes_toast) END;
END
$$;

-- A driver comes this early, so that the checks are done when the deadline arrives.
CREATE OR REPLACE FUNCTION pgttl._head_start()
RETURNS interval LANGUAGE sql IMMUTABLE
RETURN interval '5 ms';

-- Waits for "start_at", reads the clock, and begins a pass if there is none under this revision of the policy.
-- "fixed_now" is for tests: no runner passes it.
CREATE OR REPLACE FUNCTION pgttl._begin_batch(
    INOUT context pgttl._context, INOUT pass pgttl._pass, durable boolean, start_at timestamptz DEFAULT NULL,
    fixed_now timestamptz DEFAULT NULL
)
LANGUAGE plpgsql AS $$
DECLARE
    policy CONSTANT pgttl._policies := context.policy;
    begun record;
BEGIN
    context.settings := pgttl._settings_of(policy.id);
    context.progress := pgttl._progress_of(policy);
    context.weight_sql := pgttl._weigh_rows(context);
    context := pgttl._number_batch(context);
    IF start_at > clock_timestamp() THEN
        PERFORM pg_sleep_for(least(start_at - clock_timestamp(), pgttl._head_start()));
        context.opened_at := clock_timestamp();
    END IF;
    context.moment := coalesce(fixed_now, clock_timestamp());
    IF pass.revision IS DISTINCT FROM policy.revision THEN
        begun := pgttl._begin_pass(context, durable);
        context := begun.context;
        pass := begun.pass;
    END IF;
    context.skipped := pgttl._failing(policy, pass.began);
    context.settled_before := pass.settled;
    PERFORM pgttl._share_lock_timeout(context.target);
END
$$;

-- How many of the busy leaves have a row that has lapsed.
CREATE OR REPLACE FUNCTION pgttl._count_busy(context pgttl._context)
RETURNS bigint LANGUAGE sql AS $$
    SELECT count(*) FROM unnest((context.target).busy) AS leaf, pgttl._query(
        pgttl._statement(context, 'SELECT EXISTS (SELECT FROM {from} WHERE {lapsed})', '{}', leaf), context.moment
    ) AS x (has_lapsed boolean)
    WHERE x.has_lapsed
$$;

CREATE OR REPLACE FUNCTION pgttl._end_pass(context pgttl._context, pass pgttl._pass, progress pgttl._progress)
RETURNS pgttl._progress LANGUAGE plpgsql AS $$
DECLARE
    soon CONSTANT timestamptz := clock_timestamp() + (context.settings).retry_after;
BEGIN
    PERFORM pgttl._forget_failures(context);
    progress.last_pass_at := clock_timestamp();
    IF progress.overflow_rows = 0 THEN
        progress.overflow_count := 0;
    ELSIF progress.overflow_until IS NULL THEN
        progress.overflow_count := progress.overflow_count + 1;
        progress.overflow_until := clock_timestamp()
            + pgttl._back_off((context.settings).retry_after, progress.overflow_count);
    END IF;
    IF pass.settled > 0 THEN
        progress.last_work_at := pass.began;
        -- What blocked a row may have gone in this pass, so that row's back-off does not grow.
        UPDATE pgttl._own_failures AS f SET retry_at = soon
        WHERE pass.failed > 0 AND f.policy_id = progress.policy_id AND f.sqlstate = '23503' AND f.retry_at > soon;
        IF pass.failed > 0 AND progress.overflow_until > soon THEN
            progress.overflow_until := soon;
        END IF;
    END IF;
    RETURN progress;
END
$$;

-- Adds a batch's outcome to its pass, and stores the progress.
CREATE OR REPLACE FUNCTION pgttl._count_batch(
    context pgttl._context, pass pgttl._pass, outcome pgttl._outcome, durable boolean
)
RETURNS pgttl._pass LANGUAGE plpgsql AS $$
DECLARE
    cursor CONSTANT pgttl._cursor := outcome.cursor;
    progress pgttl._progress := pgttl._add_overflow(context.progress, outcome);
BEGIN
    pass.cursor := cursor;
    pass.batches := pass.batches + 1;
    pass.settled := pass.settled + outcome.settled;
    pass.failed := pass.failed + outcome.failed;
    pass.locked := pass.locked + outcome.locked;
    pass.conflicts := 0;
    IF durable THEN
        progress.saved_pass := CASE WHEN NOT cursor.done THEN to_jsonb(pass) END;
    END IF;
    progress.slow_batch_size := CASE WHEN cursor.size < 100 THEN cursor.size END;
    -- A look can overrun on rows that are not due yet, so a batch that found none proves nothing.
    IF outcome.settled > 0 OR progress.error_sqlstate <> '57014' THEN
        progress.error_count := 0;
    END IF;
    progress.error_sqlstate := NULL;
    progress.error_message := NULL;
    progress.retry_at := NULL;
    IF cursor.done OR pass.settled >= (context.settings).max_rows_per_pass THEN
        pass.cursor.done := true;
        IF (context.target).busy IS NOT NULL THEN
            pass.locked := pass.locked + pgttl._count_busy(context);
        END IF;
        progress := pgttl._end_pass(context, pass, progress);
    ELSIF pass.batches = 1 AND pass.settled > 0 THEN
        progress.last_work_at := pass.began;
    END IF;
    -- A new pass may have changed the progress in its context.
    IF pass.batches = 1 OR progress IS DISTINCT FROM context.progress THEN
        PERFORM pgttl._save_progress(progress);
    END IF;
    RETURN pass;
END
$$;

-- A fault of the table or the policy: the whole policy backs off.
CREATE OR REPLACE FUNCTION pgttl._note_fault(policy pgttl._policies, code text, problem text)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    progress pgttl._progress := pgttl._progress_of(policy);
BEGIN
    progress.error_sqlstate := code;
    progress.error_message := problem;
    progress.error_count := progress.error_count + 1;
    progress.retry_at := clock_timestamp()
        + pgttl._back_off((pgttl._settings_of(policy.id)).retry_after, progress.error_count);
    PERFORM pgttl._save_progress(progress);
END
$$;
