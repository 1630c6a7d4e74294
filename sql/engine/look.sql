-- A look: when is there work next? It changes nothing. Given a slice of time, it pauses when that is
-- up, and says where the next look should go on.

CREATE TYPE pgttl._sight AS (
    needs_index boolean,
    due_at timestamptz,     -- of the first eligible row, if it came to one
    notch bigint,           -- of that row, or of the pause; NULL if it read to the end
    paused boolean,
    retry_at timestamptz,   -- the end of a failing row's back-off
    took interval,          -- reading the table
    due_estimate bigint,
    lockers xid [],         -- with the estimate: who last locked or changed the first due rows
    braked boolean          -- likewise; NULL where it cannot tell
);

-- Index-only scans are off since the visibility map would cost a third buffer.
CREATE OR REPLACE FUNCTION pgttl._first_due(context pgttl._context, OUT sight pgttl._sight)
LANGUAGE plpgsql
SET enable_sort = off SET enable_bitmapscan = off SET enable_indexonlyscan = off
SET max_parallel_workers_per_gather = 0 AS $$
DECLARE
    first_row record;
BEGIN
    SELECT * INTO first_row FROM pgttl._query(pgttl._first_sql(context), locators => context.skipped)
        AS x (mark text, due_at timestamptz, paused boolean);
    sight.notch := pgttl._notch(context.policy, first_row.mark);
    sight.paused := first_row.paused;
    IF first_row.paused THEN
        RETURN;
    END IF;
    sight.due_at := nullif(first_row.due_at, 'infinity');
    IF isfinite(first_row.due_at) AND NOT (context.due).keeps_order THEN
        SELECT least(first_row.due_at, x.due_at) INTO sight.due_at FROM pgttl._query(
            pgttl._sooner_sql(context, first_row.mark), first_row.due_at, locators => context.skipped
        ) AS x (due_at timestamptz);
    END IF;
EXCEPTION WHEN OTHERS THEN
    IF (context.due).guard IS NULL OR NOT pgttl._is_about_a_value(SQLSTATE) THEN
        RAISE;
    END IF;
    sight := pgttl._first_due(pgttl._without_guard(context));  -- a pass will isolate the row that it fails on
END
$$;

-- With no index a look reads the heap, and gives the earliest row so far even when it pauses. In
-- place of a notch it has the pgttl._place_number of the last row read.
CREATE OR REPLACE FUNCTION pgttl._earliest_due(context pgttl._context, place bigint, OUT sight pgttl._sight)
LANGUAGE plpgsql AS $$
DECLARE
    leaves CONSTANT oid[] := (context.target).leaves;
    stop_at CONSTANT timestamptz := clock_timestamp() + context.slice;
    leaf oid;
    block bigint;
    paused_at tid;
BEGIN
    WHILE place >> 48 < cardinality(leaves) LOOP
        leaf := leaves[(place >> 48) + 1];
        block := pgttl._block(pgttl._place_tid(place));
        SELECT least(sight.due_at, nullif(x.due_at, 'infinity')), x.paused_at INTO sight.due_at, paused_at
        FROM pgttl._query(pgttl._earliest_sql(context, leaf), NULL, leaf,
            ARRAY[pgttl._place_tid(place), format('(%s,0)', block + 256)::tid], context.skipped
        ) AS x (due_at timestamptz, paused_at tid);
        place := ((place >> 48) << 48) + CASE
            WHEN paused_at IS NOT NULL THEN (pgttl._block(paused_at) << 16) + (paused_at::text::point)[1]::bigint - 1
            WHEN block + 256 < pgttl._blocks(ARRAY[leaf]) THEN (block + 256) << 16
            ELSE 1::bigint << 48 END;
        IF clock_timestamp() > stop_at AND place >> 48 < cardinality(leaves) THEN
            sight.paused := true;
            sight.notch := place;
            RETURN;
        END IF;
    END LOOP;
EXCEPTION WHEN OTHERS THEN
    IF (context.due).guard IS NULL OR NOT pgttl._is_about_a_value(SQLSTATE) THEN
        RAISE;
    END IF;
    sight := pgttl._earliest_due(pgttl._without_guard(context), place);
END
$$;

-- Reads groups from the stretch's place on, until the slice is up. With "most" it counts the due rows,
-- up to so many. Like the heap's, such a look gives the earliest row so far.
CREATE OR REPLACE FUNCTION pgttl._survey_groups(context pgttl._context, most integer, OUT sight pgttl._sight)
LANGUAGE plpgsql AS $$
DECLARE
    stop_at CONSTANT timestamptz := clock_timestamp() + context.slice;
    cursor pgttl._cursor;
    picked pgttl._picked;
BEGIN
    cursor.place := lower(context.stretch);
    LOOP
        picked := pgttl._read_groups(context, cursor, coalesce(most, 3000), looks => most IS NULL);
        sight.due_at := least(sight.due_at, nullif(picked.oldest, 'infinity'));
        most := most - picked.row_count;
        sight.due_estimate := CASE WHEN most IS NOT NULL THEN coalesce(sight.due_estimate, 0) + picked.row_count END;
        cursor.place := picked.next_place;
        EXIT WHEN picked.is_last OR most = 0 OR clock_timestamp() > stop_at;
    END LOOP;
    sight.paused := NOT picked.is_last;
    sight.notch := cursor.place;
END
$$;

-- Where each group has its own due time, and no pass can go by group: every row's time is worked out.
CREATE OR REPLACE FUNCTION pgttl._earliest_of_groups(context pgttl._context, OUT sight pgttl._sight)
LANGUAGE plpgsql AS $$
DECLARE
    horizon timestamptz;
BEGIN
    context.due.due_at := (context.due).groups.surveyed_due_at;
    context.due.guard := (context.due).row_guard;
    IF (context.target).has_places THEN
        sight := pgttl._earliest_due(context, coalesce(lower(context.stretch), 0));
        RETURN;
    END IF;
    FOREACH horizon IN ARRAY ARRAY[context.moment + interval '1 day', '200000-01-01 00:00+00'] LOOP
        SELECT nullif(x.due_at, 'infinity') INTO sight.due_at FROM pgttl._query(pgttl._statement(context,
            'SELECT min(due_at) FROM (SELECT {due_at} FROM {from} WHERE {lapsed}{eligible}) AS lapsing (due_at)',
            jsonb_build_object('eligible', pgttl._eligible_sql(context))
        ), horizon, locators => context.skipped) AS x (due_at timestamptz);
        EXIT WHEN sight.due_at <= horizon;
    END LOOP;
END
$$;

-- Exact up to 10,000 rows, and sampled above that. Behind many held rows it is what a slice finds.
CREATE OR REPLACE FUNCTION pgttl._due_estimate(context pgttl._context)
RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    counted bigint;
BEGIN
    IF (context.action).takes_partitions THEN
        context.target.members := NULL;
        RETURN (SELECT count(*) FROM pgttl._free_partitions(context) AS x
                WHERE x.due_at <= context.moment);
    ELSIF (context.policy).by_group THEN
        RETURN (pgttl._survey_groups(context, 10000)).due_estimate;
    END IF;
    counted := (pgttl._pick(context, NULL, 10000)).row_count;
    IF counted < 10000 OR NOT (context.target).has_places OR (context.due).ripe IS NOT NULL THEN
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
    RETURN (SELECT x.lockers FROM pgttl._query(pgttl._statement(context, $sql$SELECT array_agg(xmax) FROM {from}
        WHERE ctid = ANY ($3){within} AND CASE WHEN {lapsed} THEN true ELSE false END$sql$
    ), context.moment, tids => picked.tids) AS x (lockers xid[]));
END
$$;

-- Counts what is due in the stretch, failing rows too.
CREATE OR REPLACE FUNCTION pgttl._count_due(context pgttl._context, sight pgttl._sight)
RETURNS pgttl._sight LANGUAGE plpgsql AS $$
BEGIN
    context.moment := clock_timestamp();
    sight.due_estimate := 0;
    IF sight.due_at <= context.moment OR sight.retry_at IS NOT NULL THEN
        context.skipped := NULL;
        context.slice := context.slice * 2;
        sight.due_estimate := pgttl._due_estimate(context);
        sight.lockers := CASE WHEN sight.due_estimate > 0 THEN pgttl._lockers(context) END;
    END IF;
    IF sight.due_estimate > 0 OR sight.paused IS NOT TRUE THEN
        sight.braked := pgttl._looks_braked(context, sight.due_estimate);
    END IF;
    RETURN sight;
END
$$;

CREATE OR REPLACE FUNCTION pgttl._look_within(context pgttl._context, OUT sight pgttl._sight)
LANGUAGE plpgsql AS $$
DECLARE
    policy CONSTANT pgttl._policies := context.policy;
    retry_at timestamptz;
    began timestamptz;
BEGIN
    context.progress := pgttl._progress_of(policy);
    SELECT coalesce(array_agg(f.locator), '{}'), min(f.retry_at) INTO context.skipped, retry_at
    FROM pgttl._own_failures AS f WHERE f.policy_id = policy.id;
    began := clock_timestamp();
    IF (context.progress).overflow_rows > 0 THEN
        retry_at := coalesce((context.progress).overflow_until, began);
    END IF;
    IF (context.action).takes_partitions THEN
        SELECT min(x.due_at) INTO sight.due_at FROM pgttl._free_partitions(context) AS x
        WHERE x.locator <> ALL (context.skipped);
    ELSIF policy.by_group IS NOT TRUE AND (context.due).groups.surveyed_due_at IS NOT NULL THEN
        sight := CASE WHEN (context.progress).overflow_rows = 0 THEN pgttl._earliest_of_groups(context) END;
    ELSIF pgttl._walks_marks(policy) THEN
        sight := pgttl._first_due(context);
    ELSIF (context.progress).overflow_rows = 0 THEN
        sight := CASE WHEN policy.by_group THEN pgttl._survey_groups(context, NULL)
                      WHEN context.slice IS NULL THEN pgttl._first_due(context)
                      ELSE pgttl._earliest_due(context, coalesce(lower(context.stretch), 0)) END;
    END IF;
    sight.retry_at := retry_at;
    -- On Citus the time is the network's, and reading less would not save it.
    sight.took := CASE WHEN (context.target).has_places THEN clock_timestamp() - began ELSE '0' END;
END
$$;

CREATE OR REPLACE FUNCTION pgttl._look(
    policy pgttl._policies, stretch int8range, slice interval, estimate boolean, OUT sight pgttl._sight
)
LANGUAGE plpgsql AS $$
DECLARE
    parts CONSTANT int8range[] := CASE WHEN pgttl._has_order(policy) THEN pgttl._cut(policy, stretch)
                                       ELSE ARRAY[stretch] END;
    began CONSTANT timestamptz := clock_timestamp();
    context pgttl._context;
    is_over boolean;
BEGIN
    FOR place IN 1..cardinality(parts) LOOP
        BEGIN
            context := pgttl._open(policy, 'ACCESS SHARE', CASE WHEN pgttl._has_order(policy) THEN parts[place] END);
            context.stretch := parts[place];
            context.slice := slice;
            IF pgttl._needs_index(context) THEN
                sight.needs_index := true;
                RETURN;
            END IF;
            sight := pgttl._look_within(context);
            is_over := place = cardinality(parts) OR sight.notch IS NOT NULL OR sight.due_at IS NOT NULL;
            IF NOT is_over AND clock_timestamp() > began + slice AND NOT (context.action).takes_partitions THEN
                sight.paused := true;
                sight.notch := upper(parts[place]);
            END IF;
            EXIT WHEN is_over OR sight.paused;
            RAISE SQLSTATE 'TT000';  -- lets go of these partitions' locks
        EXCEPTION WHEN SQLSTATE 'TT000' THEN
            NULL;
        END;
    END LOOP;
    IF cardinality(parts) > 1 THEN
        sight.took := clock_timestamp() - began;
    END IF;
    IF estimate THEN
        sight := pgttl._count_due(context, sight);
    END IF;
END
$$;
