-- Asking a sample of a table how many rows meet some conditions, in a fraction of a second whatever its size.

-- {name: rows}, for conditions by name, with "rows" for the whole table and "exact". NULL if one of them raises.
CREATE OR REPLACE FUNCTION pgttl._estimate(context pgttl._context, conditions jsonb)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    target CONSTANT pgttl._target := context.target;
    blocks CONSTANT bigint := pgttl._blocks(target.leaves);
    counts jsonb;
    total bigint;
BEGIN
    IF blocks = 0 AND target.has_places THEN
        RETURN NULL;
    END IF;
    SELECT x.counts INTO counts FROM pgttl._query(pgttl._statement(context, $sql$
        SELECT jsonb_build_object('rows', count(*), {counts})
        FROM (SELECT {tests} FROM {table} TABLESAMPLE SYSTEM ({percent}) REPEATABLE (0){and_path}
              WHERE clock_timestamp() < {stop_at} LIMIT 100000) AS sample$sql$, (
        SELECT jsonb_build_object(
            'counts', string_agg(format('%L, count(*) FILTER (WHERE %I)', c.key, c.key), ', '),
            'tests', string_agg(format('%s AS %I', c.value, c.key), ', '),
            'percent', least(100, 3e4 / greatest(blocks, 1)),
            'stop_at', quote_literal(clock_timestamp() + interval '500 ms'))
        FROM jsonb_each_text(jsonb_strip_nulls(conditions)) AS c)), clock_timestamp()) AS x (counts jsonb);
    total := CASE WHEN target.has_places THEN pgttl._row_estimate(target.relation) ELSE (counts -> 'rows')::bigint END;
    RETURN (SELECT jsonb_object_agg(c.key, round(c.value::numeric * total / nullif((counts -> 'rows')::bigint, 0)))
            FROM jsonb_each(counts) AS c)
        || jsonb_build_object('exact', blocks <= 300 AND total = (counts -> 'rows')::bigint AND total < 100000);
EXCEPTION WHEN OTHERS THEN
    RETURN NULL;  -- a check refuses nothing, and a pass will name the row
END
$$;

-- "1,234", or from a sample "about 1,200".
CREATE OR REPLACE FUNCTION pgttl._count_in_words(counts jsonb, name text)
RETURNS text LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN counts -> 'exact' = 'true' THEN '' ELSE 'about ' END || to_char(
        round((counts ->> name)::numeric, CASE WHEN counts -> 'exact' = 'true' THEN 0
            ELSE least(0, 2 - length(counts ->> name)) END),
        'FM999,999,999,999,990')
$$;

-- A check must not run what may take long, wait or write. This goes by the functions' names.
CREATE OR REPLACE FUNCTION pgttl._is_harmless(bound_sql text)
RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT NOT EXISTS (
        SELECT FROM regexp_matches(bound_sql, '"([^"]+)"[(]', 'g') AS m (found)
        JOIN pg_proc AS f ON f.proname = m.found[1]::name AND f.provolatile = 'v' AND f.proname <> 'clock_timestamp')
$$;

-- The due test for such a sample, with no guard where that is not harmless. Under keep_last a sample lacks some of
-- a group's rows, so the index is asked where there is one.
CREATE OR REPLACE FUNCTION pgttl._sampled_due_sql(context pgttl._context)
RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    due CONSTANT pgttl._due := context.due;
BEGIN
    IF (context.action).takes_partitions THEN
        RETURN pgttl._in_free_partitions_sql(context);
    END IF;
    RETURN format('CASE WHEN %s THEN %s END', due.lapsed, coalesce(CASE
        WHEN NOT pgttl._is_harmless(due.guard) THEN NULL
        WHEN (context.policy).keep_last IS NULL THEN due.guard
        WHEN pgttl._blocks((context.target).leaves) > 300 AND NOT pgttl._needs_index(context) THEN due.guard
        ELSE pgttl._both((due.groups).surveyed, due.unheld) END, 'true'));
END
$$;
