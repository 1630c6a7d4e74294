-- The SQL that says which rows are due. Every statement that reads or changes a user's table is
-- built from these. "now_sql" is an expression for the moment of the test, usually $1.

CREATE OR REPLACE FUNCTION pgttl._is_epoch(p pgttl._policies)
RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT p.epoch_unit IS NOT NULL
$$;

-- From a value in the deadline's own terms to the instant at which it falls due.
CREATE OR REPLACE FUNCTION pgttl._due_at_sql(p pgttl._policies, value_sql text)
RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    instant CONSTANT text := format(CASE p.deadline_type
        WHEN 'timestamptz' THEN '%1$s'
        WHEN 'timestamp' THEN 'pgttl._from_local(%1$s, %2$L)'
        WHEN 'date' THEN 'pgttl._from_date(%1$s, %2$L)'
        ELSE 'pgttl._from_epoch(CAST(CAST(%1$s AS %4$s) AS numeric), %3$s)'
    END, value_sql, p.time_zone, pgttl._per_second(p.epoch_unit), p.deadline_type);
BEGIN
    RETURN CASE WHEN p.after = '0' THEN instant
                ELSE format('pgttl.plus(%s, %L::interval)', instant, p.after) END;
END
$$;

-- The latest value, in the deadline's own terms, that can be due. It is a plain value to the
-- planner, so the index is used.
CREATE OR REPLACE FUNCTION pgttl._cutoff_sql(p pgttl._policies, now_sql text)
RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN format(CASE p.deadline_type
        WHEN 'timestamptz' THEN '%1$s'
        WHEN 'timestamp' THEN '(%1$s AT TIME ZONE %2$L)'
        WHEN 'date' THEN 'CAST(%1$s AT TIME ZONE %2$L AS date)'
        WHEN 'bigint' THEN 'CAST(floor(pgttl._to_epoch(%1$s, %3$s)) AS bigint)'
        ELSE 'CAST(pgttl._to_epoch(%1$s, %3$s) AS %4$s)' END,
        CASE WHEN p.after = '0' THEN now_sql
             ELSE format('pgttl._cutoff(%s, %L::interval)', now_sql, p.after) END,
        p.time_zone, pgttl._per_second(p.epoch_unit), p.deadline_type);
END
$$;

-- Does a later value always fall due later? Not at a month's end, nor in a clock change's gap.
CREATE OR REPLACE FUNCTION pgttl._keeps_order(p pgttl._policies)
RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT date_trunc('month', p.after) = '0' AND p.deadline_type NOT IN ('timestamp', 'date')
$$;

-- In scope, with a deadline.
CREATE OR REPLACE FUNCTION pgttl._pending_sql(p pgttl._policies)
RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT coalesce(p.scope_sql || ' AND ', '') || p.deadline_sql
        || CASE WHEN pgttl._is_epoch(p) THEN ' > 0' ELSE ' IS NOT NULL' END
$$;

-- In scope, and the deadline has passed.
CREATE OR REPLACE FUNCTION pgttl._lapsed_sql(p pgttl._policies, now_sql text DEFAULT '$1')
RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    cutoff text := pgttl._cutoff_sql(p, now_sql);
BEGIN
    IF now_sql LIKE '(SELECT%' THEN
        cutoff := format('(SELECT %s)', cutoff);  -- once per query, not per row
    END IF;
    RETURN concat_ws(' AND ',
        p.scope_sql,
        CASE WHEN pgttl._is_epoch(p) THEN p.deadline_sql || ' > 0' END,
        p.deadline_sql || ' <= ' || cutoff,
        CASE WHEN NOT pgttl._keeps_order(p)
             THEN pgttl._due_at_sql(p, p.deadline_sql) || ' <= ' || now_sql END);
END
$$;

-- Not held.
CREATE OR REPLACE FUNCTION pgttl._free_sql(p pgttl._policies)
RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN p.unless IS NULL THEN 'true' ELSE '(' || p.unless_sql || ') IS FALSE' END
$$;

-- The planner tests dear conditions last. So a guard meets only the rows that were picked, and not
-- one that it raises on, even when a small table is read whole.
CREATE OR REPLACE FUNCTION pgttl._tested_last(condition boolean)
RETURNS boolean LANGUAGE plpgsql IMMUTABLE COST 1000 AS $$
BEGIN
    RETURN condition;
END
$$;

-- The whole due test, for rows that are found by other means. CASE hides it from the planner,
-- which with stale statistics would walk the deadline index through the backlog in every batch.
CREATE OR REPLACE FUNCTION pgttl._due_sql(p pgttl._policies, ignore_deadline boolean DEFAULT FALSE)
RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN format(CASE WHEN p.unless IS NULL THEN 'CASE WHEN %s THEN %s ELSE false END'
                       ELSE 'pgttl._tested_last(CASE WHEN %s THEN %s ELSE false END)' END,
        CASE WHEN ignore_deadline THEN coalesce(p.scope_sql, 'true') ELSE pgttl._lapsed_sql(p) END,
        pgttl._free_sql(p));
END
$$;
