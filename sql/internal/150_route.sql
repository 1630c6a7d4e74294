-- Where a pass looks for its next rows: along the index, oldest first, or through the heap.

-- The last lap meets an index entry for each row that the pass has settled. It stops on the way, so
-- that no one statement holds up the other policies.
CREATE OR REPLACE FUNCTION pgttl._next_stop(pass pgttl._pass)
RETURNS timestamptz LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN pass.last_lap AND pass.route_leaves[1] IS NULL THEN pass.stops[1] END
$$;

-- Runs one of the reads with the planner held to an ordered walk. With stale statistics it would
-- otherwise sort the whole backlog for every batch.
CREATE OR REPLACE FUNCTION pgttl._pick(
    p pgttl._policies, t pgttl._target, pass pgttl._pass, moment timestamptz, most integer
)
RETURNS pgttl._picked LANGUAGE plpgsql
SET enable_sort = off SET enable_seqscan = off SET enable_bitmapscan = off
SET max_parallel_workers_per_gather = 0 AS $$
DECLARE
    skip CONSTANT text[] := pgttl._failing(p, pass.began);
    picked pgttl._picked;
BEGIN
    picked := pgttl._query(pgttl._pick_sql(p, t, pass, skip <> '{}'),
                           least(moment, pgttl._next_stop(pass)), locators => skip, most => most);
    RETURN picked;
EXCEPTION WHEN OTHERS THEN
    IF p.unless IS NULL OR NOT pgttl._is_about_a_value(SQLSTATE) THEN
        RAISE;
    END IF;
    -- The guard fails on some row. Pick without it: the attempt applies it, and isolates that row.
    p.unless := NULL;
    RETURN pgttl._pick(p, t, pass, moment, most);
END
$$;

CREATE OR REPLACE FUNCTION pgttl._blocks(tables oid[])
RETURNS bigint LANGUAGE sql AS $$
    SELECT pgttl._size(tables) / current_setting('block_size')::integer
$$;

-- Estimates from about 100 blocks how many rows have lapsed, how many there are, and the due times
-- that part the lapsed ones into runs of 30,000.
CREATE OR REPLACE FUNCTION pgttl._sample(
    p pgttl._policies, table_sql text, blocks bigint, moment timestamptz,
    OUT lapsed bigint, OUT total bigint, OUT stops timestamptz[]
)
LANGUAGE plpgsql AS $$
DECLARE
    percent CONSTANT numeric := least(100, 1e4 / greatest(blocks, 1));
    sample record;
BEGIN
    SELECT * INTO sample FROM pgttl._query(format($sql$
        SELECT count(due_at) AS lapsed, count(*) AS total,
               array_agg(due_at) FILTER (WHERE due_at IS NOT NULL AND place %% $5 = 0) AS stops
        FROM (SELECT due_at, row_number() OVER (ORDER BY due_at) AS place
              FROM (SELECT CASE WHEN %s THEN %s END FROM %s TABLESAMPLE SYSTEM (%s), %s)
                  AS x (due_at)) AS y$sql$,
        pgttl._lapsed_sql(p), pgttl._due_at_sql(p, p.deadline_sql), table_sql, percent,
        pgttl._under_sql(p.search_path)
    ), moment, most => ceil(300 * percent)::integer)
        AS x (lapsed bigint, total bigint, stops timestamptz[]);
    lapsed := sample.lapsed * 100 / percent;
    total := sample.total * 100 / percent;
    stops := sample.stops;
END
$$;

-- Starts a lap over all that is due. Past the cap on failures, it starts behind the failing rows.
CREATE OR REPLACE FUNCTION pgttl._start_lap(
    p pgttl._policies, t pgttl._target, g pgttl._progress, pass pgttl._pass
)
RETURNS pgttl._pass LANGUAGE plpgsql AS $$
BEGIN
    pass.mark := g.overflow_mark;
    pass.locator := g.overflow_locator;
    pass.stops := ARRAY(SELECT DISTINCT stop FROM unnest(pass.stops) AS stop
                        WHERE g.overflow_mark IS NULL AND p.index <> 'none' ORDER BY stop);
    IF p.index = 'none' THEN
        pass.route_leaves := t.leaves;
        pass.route_starts := array_fill(0, ARRAY[cardinality(t.leaves)]);
        pass.route_ends := ARRAY(SELECT pgttl._blocks(ARRAY[leaf]) FROM unnest(t.leaves) AS leaf);
        pass.route_tid := NULL;
    END IF;
    RETURN pass;
END
$$;

CREATE OR REPLACE FUNCTION pgttl._next_stretch(pass pgttl._pass)
RETURNS pgttl._pass LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    pass.route_leaves := pass.route_leaves[2:];
    pass.route_starts := pass.route_starts[2:];
    pass.route_ends := pass.route_ends[2:];
    pass.route_tid := NULL;
    RETURN pass;
END
$$;

-- A large, dense backlog goes several times faster in heap order. The sweep starts at the oldest
-- rows and wraps around, so that a pass that is cut short does not reread the same blocks.
CREATE OR REPLACE FUNCTION pgttl._plan_sweep(
    p pgttl._policies, t pgttl._target, pass pgttl._pass, picked pgttl._picked, moment timestamptz
)
RETURNS pgttl._pass LANGUAGE plpgsql AS $$
DECLARE
    leaf oid := t.relation;
    start_at tid := picked.tids[1];
    blocks bigint;
    sample record;
BEGIN
    IF t.has_children THEN
        SELECT r.leaf, r.tid INTO leaf, start_at FROM unnest(picked.leaves, picked.tids) AS r (leaf, tid)
        WHERE r.leaf <> ALL (pass.swept) LIMIT 1;
    END IF;
    IF leaf IS NULL OR leaf = ANY (pass.swept) THEN
        RETURN pass;
    END IF;
    pass.swept := pass.swept || leaf;
    blocks := pgttl._blocks(ARRAY[leaf]);
    SELECT * INTO sample FROM pgttl._sample(p, 'ONLY ' || pgttl._name(leaf), blocks, moment);
    IF sample.lapsed >= greatest(50000, sample.total / 20) THEN
        pass.route_leaves := ARRAY[leaf, leaf];
        pass.route_starts := ARRAY[pgttl._block(start_at), 0];
        pass.route_ends := ARRAY[blocks, pgttl._block(start_at)];
        pass.stops := pass.stops || sample.stops;
    END IF;
    RETURN pass;
END
$$;

-- Moves the pass behind the first "handled" of the picked rows. The position keeps a batch from
-- wading through the dead entries of earlier ones, but skips rows written behind it. So reaching
-- the end finishes the pass only on a second lap, or if the pick began at the very start.
CREATE OR REPLACE FUNCTION pgttl._move_on(
    p pgttl._policies, t pgttl._target, g pgttl._progress, pass pgttl._pass, picked pgttl._picked,
    handled integer, at_end boolean
)
RETURNS pgttl._pass LANGUAGE plpgsql AS $$
DECLARE
    lap_over boolean := at_end;
    stop bigint;
BEGIN
    IF pass.route_leaves[1] IS NOT NULL THEN
        stop := pgttl._route_stop(pass);
        pass.route_span := CASE WHEN handled > 100 AND NOT at_end THEN least(4096, 1 + 0.9 * pass.size
            * (pgttl._block(picked.tids[handled]) - pgttl._block(picked.tids[1])) / handled) END;
        IF NOT at_end THEN
            pass.route_tid := coalesce(picked.tids[handled], pass.route_tid);
        ELSIF stop < pass.route_ends[1] THEN
            pass.route_tid := format('(%s,0)', stop)::tid;
        ELSE
            pass := pgttl._next_stretch(pass);
        END IF;
        lap_over := pass.route_leaves[1] IS NULL
            AND (p.index = 'none' OR (t.leaves <@ pass.swept AND NOT pass.last_lap));
    ELSIF at_end AND pgttl._next_stop(pass) IS NOT NULL THEN
        pass.mark := picked.last_mark;
        pass.locator := NULL;
        pass.stops := pass.stops[2:];
        lap_over := false;
    ELSIF at_end THEN
        pass.last_lap := pass.last_lap OR pass.mark IS NULL OR g.overflow_mark IS NOT NULL;
    ELSIF handled > 0 AND picked.locators IS NOT NULL THEN
        pass.mark := picked.marks[handled];
        pass.locator := picked.locators[handled];
    ELSIF handled > 0 AND picked.last_mark IS DISTINCT FROM pass.mark THEN
        pass.mark := picked.last_mark;
        pass.locator := NULL;
    END IF;
    IF lap_over AND pass.last_lap THEN
        pass.done := true;
    ELSIF lap_over THEN
        pass.last_lap := true;
        pass := pgttl._start_lap(p, t, g, pass);
    END IF;
    RETURN pass;
END
$$;
