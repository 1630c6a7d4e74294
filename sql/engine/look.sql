-- A look: when is there work next? It changes nothing.

CREATE TYPE pgttl._sight AS (
    needs_index boolean,
    work_at timestamptz,    -- a deadline, or the end of a failing row's back-off
    due_estimate bigint,
    lockers xid []          -- with the estimate: who last locked or changed the first due rows
);

-- The first eligible row's due time, with no lower bound: a bound kept between passes would hide
-- backdated rows. Index-only scans are off since the visibility map would cost a third buffer.
CREATE OR REPLACE FUNCTION pgttl._first_due(context pgttl._context)
RETURNS timestamptz LANGUAGE plpgsql
SET enable_sort = off SET enable_bitmapscan = off SET enable_indexonlyscan = off
SET max_parallel_workers_per_gather = 0 AS $$
DECLARE
    conditions CONSTANT text := pgttl._position_sql(
        context, (context.progress).overflow_mark, (context.progress).overflow_locator) || pgttl._eligible_sql(context);
    first_row record;
BEGIN
    SELECT * INTO first_row FROM pgttl._query(pgttl._first_sql(context, conditions), locators => context.skipped)
        AS x (mark text, due_at timestamptz);
    IF isfinite(first_row.due_at) AND NOT (context.due).keeps_order THEN
        RETURN (SELECT least(first_row.due_at, x.due_at) FROM pgttl._query(
            pgttl._sooner_sql(context, first_row.mark, conditions), first_row.due_at, locators => context.skipped
        ) AS x (due_at timestamptz));
    END IF;
    RETURN nullif(first_row.due_at, 'infinity');
EXCEPTION WHEN OTHERS THEN
    IF (context.due).guard IS NULL OR NOT pgttl._is_about_a_value(SQLSTATE) THEN
        RAISE;
    END IF;
    RETURN pgttl._first_due(pgttl._without_guard(context));  -- a pass will isolate the row that it fails on
END
$$;

CREATE OR REPLACE FUNCTION pgttl._next_work(context pgttl._context)
RETURNS timestamptz LANGUAGE plpgsql AS $$
DECLARE
    policy CONSTANT pgttl._policies := context.policy;
    retry timestamptz;
BEGIN
    context.progress := pgttl._progress_of(policy);
    SELECT coalesce(array_agg(f.locator), '{}'), min(f.retry_at) INTO context.skipped, retry
    FROM pgttl._own_failures AS f WHERE f.policy_id = policy.id;
    IF (context.action).takes_partitions THEN
        RETURN least(retry, (SELECT min(x.due_at) FROM pgttl._partitions(policy, context.target) AS x
                             WHERE x.locator <> ALL (context.skipped)));
    ELSIF (context.progress).overflow_rows > 0 THEN
        retry := coalesce((context.progress).overflow_until, clock_timestamp());
        IF policy.index = 'none' THEN
            RETURN retry;
        END IF;
    END IF;
    RETURN least(retry, pgttl._first_due(context));
END
$$;

-- Exact up to 10,000 rows, and sampled above that.
CREATE OR REPLACE FUNCTION pgttl._due_estimate(context pgttl._context)
RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    counted bigint;
BEGIN
    context.moment := clock_timestamp();
    IF (context.action).takes_partitions THEN
        RETURN (SELECT count(*) FROM pgttl._partitions(context.policy, context.target) AS x
                WHERE x.due_at <= context.moment);
    END IF;
    counted := (pgttl._pick(context, NULL, 10000)).row_count;
    IF counted < 10000 OR NOT (context.target).has_places THEN
        RETURN counted;
    END IF;
    RETURN greatest(counted, (pgttl._sample(context, NULL, pgttl._blocks((context.target).leaves))).lapsed);
END
$$;

CREATE OR REPLACE FUNCTION pgttl._lockers(context pgttl._context)
RETURNS xid[] LANGUAGE plpgsql AS $$
DECLARE
    picked pgttl._picked;
BEGIN
    IF (context.action).takes_partitions OR NOT (context.target).has_places THEN
        RETURN NULL;
    END IF;
    picked := pgttl._pick(context, NULL, 10);
    RETURN (SELECT x.lockers FROM pgttl._query(pgttl._statement(context,
        'SELECT array_agg(xmax) FROM {from} WHERE ctid = ANY ($3) AND CASE WHEN {lapsed} THEN true ELSE false END'
    ), context.moment, tids => picked.tids) AS x (lockers xid[]));
END
$$;

CREATE OR REPLACE FUNCTION pgttl._look(policy pgttl._policies, estimate boolean, OUT sight pgttl._sight)
LANGUAGE plpgsql AS $$
DECLARE
    context CONSTANT pgttl._context := pgttl._open(policy, 'ACCESS SHARE');
BEGIN
    sight.needs_index := pgttl._needs_index(context);
    IF NOT sight.needs_index THEN
        sight.work_at := pgttl._next_work(context);
        sight.due_estimate := CASE WHEN estimate THEN pgttl._due_estimate(context) END;
        sight.lockers := CASE WHEN sight.due_estimate > 0 THEN pgttl._lockers(context) END;
    END IF;
END
$$;
