-- What a policy's role reads from its table for others: the next deadline, counts and plans.

-- The first eligible row's due time, with no lower bound: a bound kept between passes would hide
-- backdated rows. Index-only scans are off since the visibility map would cost a third buffer.
CREATE OR REPLACE FUNCTION pgttl._first_due(
    p pgttl._policies, t pgttl._target, g pgttl._progress, skip text[]
)
RETURNS timestamptz LANGUAGE plpgsql
SET enable_sort = off SET enable_bitmapscan = off SET enable_indexonlyscan = off
SET max_parallel_workers_per_gather = 0 AS $$
DECLARE
    conditions CONSTANT text := pgttl._position_sql(p, t, g.overflow_mark, g.overflow_locator)
                                || pgttl._eligible_sql(p, t, skip <> '{}');
    first_row record;
    sooner record;
BEGIN
    SELECT * INTO first_row FROM pgttl._query(pgttl._first_sql(p, t, conditions), locators => skip)
        AS x (mark text, due_at timestamptz);
    IF isfinite(first_row.due_at) AND NOT pgttl._keeps_order(p) THEN
        SELECT * INTO sooner FROM pgttl._query(pgttl._sooner_sql(p, t, first_row.mark, conditions),
                               first_row.due_at, locators => skip)
            AS x (due_at timestamptz);
        RETURN least(first_row.due_at, sooner.due_at);
    END IF;
    RETURN nullif(first_row.due_at, 'infinity');
EXCEPTION WHEN OTHERS THEN
    IF p.unless IS NULL OR NOT pgttl._is_about_a_value(SQLSTATE) THEN
        RAISE;
    END IF;
    p.unless := NULL;  -- a pass will isolate the row that the guard fails on
    RETURN pgttl._first_due(p, t, g, skip);
END
$$;

-- When there is work next: a deadline, or the end of a failing row's back-off.
CREATE OR REPLACE FUNCTION pgttl._next_work(p pgttl._policies, t pgttl._target)
RETURNS timestamptz LANGUAGE plpgsql AS $$
DECLARE
    g CONSTANT pgttl._progress := pgttl._progress_of(p);
    skip text[];
    retry timestamptz;
BEGIN
    SELECT coalesce(array_agg(f.locator), '{}'), min(f.retry_at) INTO skip, retry
    FROM pgttl._own_failures AS f WHERE f.policy_id = p.id;
    IF p.action = 'drop_partition' THEN
        RETURN least(retry, (SELECT min(x.due_at) FROM pgttl._partitions(p, t) AS x
                             WHERE x.locator <> ALL (skip)));
    ELSIF g.overflow_rows > 0 THEN
        retry := coalesce(g.overflow_until, clock_timestamp());
        IF p.index = 'none' THEN
            RETURN retry;
        END IF;
    END IF;
    RETURN least(retry, pgttl._first_due(p, t, g, skip));
END
$$;

-- Exact up to 10,000 rows, and sampled above that.
CREATE OR REPLACE FUNCTION pgttl._due_estimate(p pgttl._policies, t pgttl._target)
RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    moment CONSTANT timestamptz := clock_timestamp();
    counted bigint;
BEGIN
    IF p.action = 'drop_partition' THEN
        RETURN (SELECT count(*) FROM pgttl._partitions(p, t) AS x WHERE x.due_at <= moment);
    END IF;
    counted := (pgttl._pick(p, t, jsonb_populate_record(NULL::pgttl._pass, '{"began": "infinity"}'),
                            moment, 10000)).row_count;
    IF counted < 10000 OR t.distributed THEN
        RETURN counted;
    END IF;
    RETURN greatest(counted, (pgttl._sample(p, t.name, pgttl._blocks(t.leaves), moment)).lapsed);
END
$$;

CREATE OR REPLACE FUNCTION pgttl._look(p pgttl._policies, estimate boolean)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    t CONSTANT pgttl._target := pgttl._open(p, 'ACCESS SHARE');
BEGIN
    IF pgttl._needs_index(p, t) THEN
        RETURN '{"needs_index": true}'::jsonb;
    END IF;
    RETURN jsonb_build_object('next', pgttl._next_work(p, t),
                              'estimate', CASE WHEN estimate THEN pgttl._due_estimate(p, t) END);
END
$$;

CREATE OR REPLACE FUNCTION pgttl._count_rows(p pgttl._policies, t pgttl._target)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    moment CONSTANT timestamptz := clock_timestamp();
    lapsed text := pgttl._lapsed_sql(p);
    counted record;
BEGIN
    IF p.action = 'drop_partition' THEN
        lapsed := format('tableoid = ANY (%L::oid[])', ARRAY(
            SELECT x.member FROM pgttl._partitions(p, t) AS c, pgttl._tree(c.member) AS x WHERE c.due_at <= moment));
    END IF;
    SELECT * INTO counted FROM pgttl._query(format($sql$
        SELECT jsonb_build_object(
            'due', count(*) FILTER (WHERE free), 'held', count(*) FILTER (WHERE NOT free),
            'in_scope', count(*), 'no_deadline', count(*) FILTER (WHERE never),
            'oldest_due', min(due_at) FILTER (WHERE free)) AS counts
        FROM (SELECT CASE WHEN %1$s THEN %2$s END, CASE WHEN %1$s THEN %3$s END,
                     (%3$s < 'infinity') IS NOT TRUE
              FROM %4$s WHERE %5$s) AS x (free, due_at, never)$sql$,
        lapsed, pgttl._free_sql(p), pgttl._due_at_sql(p, p.deadline_sql), pgttl._from_sql(p, t, NULL),
        coalesce(p.scope_sql, 'true')
    ), moment)
        AS x (counts jsonb);
    RETURN counted.counts || jsonb_build_object('cascades',
        CASE WHEN p.action IN ('delete', 'call') THEN pgttl._cascades(t.relation) ELSE '{}' END);
END
$$;

-- A read is run twice, so that its plan shows the buffers of a warm session.
CREATE OR REPLACE FUNCTION pgttl._explain_one(purpose text, statement text, is_read boolean, leaf oid)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    plan text;
BEGIN
    FOR run IN 1..1 + is_read::integer LOOP
        SELECT string_agg(line, E'\n') INTO plan FROM pgttl._plan_lines(
            CASE WHEN is_read THEN 'EXPLAIN (ANALYZE, BUFFERS) ' ELSE 'EXPLAIN ' END || statement, leaf) AS line;
    END LOOP;
    RETURN jsonb_build_object(
        'purpose', purpose, 'statement', statement, 'plan', plan,
        'buffers', CASE WHEN is_read THEN (
            SELECT coalesce(sum(n[1]::bigint), 0) FROM regexp_matches(
                substring(plan FROM '(?w)^  Buffers: shared ([^,\n]*)'), '(?:hit|read)=(\d+)', 'g') AS n) END);
END
$$;

-- Under the planner settings of pgttl._first_due and pgttl._pick.
CREATE OR REPLACE FUNCTION pgttl._explain_reads(p pgttl._policies, t pgttl._target)
RETURNS jsonb LANGUAGE plpgsql
SET enable_sort = off SET enable_seqscan = off SET enable_bitmapscan = off
SET enable_indexonlyscan = off SET max_parallel_workers_per_gather = 0 AS $$
DECLARE
    pass pgttl._pass := pgttl._start_lap(p, t, NULL, NULL);
BEGIN
    pass.careful := t.distributed;
    RETURN jsonb_build_array(
        pgttl._explain_one('next deadline',
                           pgttl._first_sql(p, t, pgttl._eligible_sql(p, t, false)), true, NULL),
        pgttl._explain_one('pick', pgttl._pick_sql(p, t, pass, false), true, NULL));
END
$$;

CREATE OR REPLACE FUNCTION pgttl._explain(p pgttl._policies)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    t CONSTANT pgttl._target := pgttl._open(p, 'ACCESS SHARE');
    leaf CONSTANT oid := coalesce(t.leaves[1], t.relation);
BEGIN
    IF p.action = 'drop_partition' THEN
        RETURN (SELECT jsonb_agg(jsonb_build_object(
                    'purpose', 'drop_partition', 'statement', pgttl._drop_partition_sql(t, x.member),
                    'plan', format('due at %s', x.due_at)) ORDER BY x.due_at)
                FROM pgttl._partitions(p, t) AS x);
    END IF;
    RETURN pgttl._explain_reads(p, t) || (
        SELECT jsonb_agg(pgttl._explain_one(x.purpose, x.statement, false, leaf))
        FROM (VALUES
            ('lock', pgttl._lock_sql(p, t, leaf), NOT t.distributed),
            ('read', pgttl._read_sql(p, t, leaf), pgttl._reads_first(p, t)),
            (p.action, pgttl._change_sql(p, t, leaf), true),
            ('verify', pgttl._still_due_sql(p, t, leaf), pgttl._verifies(p, t))
        ) AS x (purpose, statement, used) WHERE x.used);
END
$$;
