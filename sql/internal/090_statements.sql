-- The text of each statement that a policy runs on its table. Settling, pgttl.explain and the
-- tests all take it from here.
-- pgttl._query runs them, and says what their parameters are.

-- What goes with the table in FROM, so that the statement runs under the declarer's search_path.
-- Citus would send it to the workers, whose sessions have a path of their own.
CREATE OR REPLACE FUNCTION pgttl._path_sql(p pgttl._policies, t pgttl._target, lead_in text)
RETURNS text LANGUAGE sql IMMUTABLE
RETURN CASE WHEN (t).distributed THEN '' ELSE lead_in || pgttl._under_sql((p).search_path) END;

CREATE OR REPLACE FUNCTION pgttl._table_sql(p pgttl._policies, t pgttl._target, leaf oid)
RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN format('%s AS %I', CASE WHEN leaf IS NOT NULL AND t.has_children AND t.direct
                                   THEN 'ONLY ' || pgttl._name(leaf) ELSE t.name END, p.row_name);
END
$$;

CREATE OR REPLACE FUNCTION pgttl._from_sql(p pgttl._policies, t pgttl._target, leaf oid)
RETURNS text LANGUAGE sql STABLE
RETURN pgttl._table_sql(p, t, leaf) || pgttl._path_sql(p, t, ', ');

-- Names one version of one row. A ctid alone repeats across children, and is reused.
CREATE OR REPLACE FUNCTION pgttl._locator_sql(t pgttl._target)
RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE WHEN t.distributed THEN pgttl._key_locator_sql(t)
                ELSE $sql$(concat_ws(' ', tableoid, ctid, xmin) COLLATE "C")$sql$ END;
END
$$;

CREATE OR REPLACE FUNCTION pgttl._rows_sql(t pgttl._target)
RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    -- The subquery keeps the planner from estimating each of 10,000 array elements.
    RETURN CASE WHEN t.distributed THEN pgttl._key_rows_sql(t)
                WHEN t.range_limit IS NOT NULL THEN 'tableoid = $2 AND ctid > $3[1] AND ctid < $3[2]'
                ELSE 'tableoid = $2 AND ctid = ANY (CAST((SELECT $3) AS tid[]))' END;
END
$$;

-- Neither backing off nor held. CASE keeps a guard from being evaluated on a row that it fails on.
CREATE OR REPLACE FUNCTION pgttl._eligible_sql(
    p pgttl._policies, t pgttl._target, skipping boolean
)
RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE
        WHEN skipping THEN format(' AND CASE WHEN %s = ANY ($4) THEN false ELSE %s END',
                                  pgttl._locator_sql(t), pgttl._free_sql(p))
        WHEN p.unless IS NOT NULL THEN ' AND ' || pgttl._free_sql(p)
        ELSE '' END;
END
$$;

CREATE OR REPLACE FUNCTION pgttl._position_sql(
    p pgttl._policies, t pgttl._target, mark text, locator text
)
RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE WHEN mark IS NULL THEN '' ELSE format(
        ' AND %1$s >= CAST(%2$L AS %3$s)'
            || CASE WHEN locator IS NULL THEN ''
                    ELSE ' AND (%1$s > CAST(%2$L AS %3$s) OR %4$s > %5$L)' END,
        p.deadline_sql, mark, p.deadline_type, pgttl._locator_sql(t), locator) END;
END
$$;

-- The first pending row in deadline order: its value, and when it falls due.
CREATE OR REPLACE FUNCTION pgttl._first_sql(p pgttl._policies, t pgttl._target, conditions text)
RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN format($sql$SELECT CAST(mark AS %s)::text AS mark, CAST(%s AS timestamptz) AS due_at
FROM (SELECT %s FROM %s
      WHERE %s%s
      ORDER BY 1 LIMIT 1) AS first (mark)$sql$,
        p.deadline_type, pgttl._due_at_sql(p, 'mark'), p.deadline_sql, pgttl._from_sql(p, t, NULL),
        pgttl._pending_sql(p), conditions);
END
$$;

-- Where a later value can fall due sooner: the earliest of those that are due by $1.
CREATE OR REPLACE FUNCTION pgttl._sooner_sql(
    p pgttl._policies, t pgttl._target, first_mark text, conditions text
)
RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN format($sql$SELECT min(%s) AS due_at FROM %s
WHERE %s AND %s > CAST(%L AS %s)%s$sql$,
        pgttl._due_at_sql(p, p.deadline_sql), pgttl._from_sql(p, t, NULL), pgttl._lapsed_sql(p),
        p.deadline_sql, first_mark, p.deadline_type, conditions);
END
$$;

-- The block at which the next pick from the heap stops, so that a sparse stretch is read in parts.
CREATE OR REPLACE FUNCTION pgttl._route_stop(pass pgttl._pass)
RETURNS bigint LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN least(pass.route_ends[1],
                 coalesce(pgttl._block(pass.route_tid), pass.route_starts[1]) + 4096);
END
$$;

-- The next candidates of a pass, as a pgttl._picked. It locks nothing. Each is oldest first, or in
-- heap order while the pass has a route; a careful pick also orders rows that share a deadline.
CREATE OR REPLACE FUNCTION pgttl._pick_sql(
    p pgttl._policies, t pgttl._target, pass pgttl._pass, skipping boolean
)
RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    candidates text;
    columns_sql CONSTANT text := format('%s, %s, %s',
        CASE WHEN t.distributed THEN 'NULL::oid, NULL::tid' ELSE 'tableoid, ctid' END,
        p.deadline_sql, CASE WHEN pass.careful THEN pgttl._locator_sql(t) ELSE 'NULL::text' END);
BEGIN
    IF pass.route_leaves[1] IS NOT NULL THEN
        candidates := format($sql$SELECT %s FROM ONLY %s AS %I%s
      WHERE ctid > %L::tid AND ctid < '(%s,0)'::tid
        AND CASE WHEN %s THEN true%s ELSE false END
      LIMIT $5$sql$,
            columns_sql, pgttl._name(pass.route_leaves[1]), p.row_name, pgttl._path_sql(p, t, ', '),
            coalesce(pass.route_tid::text, format('(%s,0)', pass.route_starts[1])),
            pgttl._route_stop(pass), pgttl._lapsed_sql(p), pgttl._eligible_sql(p, t, skipping));
    ELSE
        candidates := format($sql$SELECT %s FROM %s
      WHERE %s%s%s
      ORDER BY %s LIMIT $5$sql$,
            columns_sql, pgttl._from_sql(p, t, NULL), pgttl._lapsed_sql(p),
            pgttl._position_sql(p, t, pass.mark, pass.locator), pgttl._eligible_sql(p, t, skipping),
            CASE WHEN pass.careful THEN '3, 4' ELSE '3' END);
    END IF;
    RETURN format($sql$SELECT count(*)::integer, %s, array_agg(tid), %s,
       CAST(CASE WHEN count(*) < $5 THEN %s ELSE max(mark) END AS %s)::text, %s
FROM (%s) AS candidates (leaf, tid, mark, locator)$sql$,
        CASE WHEN t.has_children THEN 'array_agg(leaf)' ELSE 'NULL::oid[]' END,
        CASE WHEN pass.careful
             THEN format('array_agg(CAST(mark AS %s)::text), array_agg(locator)', p.deadline_type)
             ELSE 'NULL::text[], NULL::text[]' END,
        pgttl._cutoff_sql(p, '$1'), p.deadline_type, pgttl._due_at_sql(p, 'min(mark)'), candidates);
END
$$;

-- Only the stronger lock conflicts with a foreign key's, which is how a hold locks its row.
CREATE OR REPLACE FUNCTION pgttl._lock_strength(p pgttl._policies)
RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN p.action = 'update' AND p.unless IS NULL THEN 'FOR NO KEY UPDATE'
                ELSE 'FOR UPDATE' END
$$;

-- Locks those of the rows that have still lapsed. The guard waits for the next statement, whose
-- snapshot sees every hold that was committed before the lock was taken.
CREATE OR REPLACE FUNCTION pgttl._lock_sql(p pgttl._policies, t pgttl._target, leaf oid)
RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    strength CONSTANT text := pgttl._lock_strength(p);
BEGIN
    p.unless := NULL;
    RETURN format($sql$SELECT ARRAY(SELECT ctid FROM %s
             WHERE %s AND %s
             %s SKIP LOCKED) AS tids$sql$,
        pgttl._from_sql(p, t, leaf), pgttl._rows_sql(t), pgttl._due_sql(p, t.ignore_deadline),
        strength);
END
$$;

CREATE OR REPLACE FUNCTION pgttl._audited_key(p pgttl._policies, t pgttl._target)
RETURNS text[] LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN p.audit = 'keys' THEN t.key_columns END
$$;

-- Two aggregates: the keys and the captured columns, as JSON values joined by commas. They stay in
-- step though a key is NULL, as under NOT NULL NOT VALID or in an inheritance child.
CREATE OR REPLACE FUNCTION pgttl._audit_sql(p pgttl._policies, t pgttl._target)
RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    key_columns CONSTANT text[] := pgttl._audited_key(p, t);
BEGIN
    RETURN format('%s AS keys, %s AS data',
        CASE WHEN key_columns IS NULL THEN 'NULL::text' ELSE format(
            CASE WHEN cardinality(key_columns) > 1 THEN 'string_agg(json_build_array(%s)::text, '','')'
                 WHEN t.key_types[1] IN ('integer', 'bigint')
                     THEN 'string_agg(coalesce(%s::text, ''null''), '','')'
                 ELSE 'string_agg(coalesce(to_json(%s)::text, ''null''), '','')' END,
            pgttl._list(key_columns, '%I')) END,
        coalesce('string_agg(jsonb_build_object(' || pgttl._list(p.capture, '%1$L, %1$I')
                     || ')::text, '','')', 'NULL::text'));
END
$$;

-- RETURNING has neither a routine's rows nor an update's old values, and cannot tell a held row
-- from a vetoed one. There the rows are locked, and read before the change.
CREATE OR REPLACE FUNCTION pgttl._reads_first(p pgttl._policies, t pgttl._target)
RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT p.unless IS NOT NULL OR p.action = 'call' OR (p.action = 'update'
        AND (p.capture <> '{}' OR coalesce(p.assigned_columns && pgttl._audited_key(p, t), false)))
$$;

CREATE OR REPLACE FUNCTION pgttl._read_sql(p pgttl._policies, t pgttl._target, leaf oid)
RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN format($sql$SELECT array_agg(ctid) AS tids, %s FROM %s
WHERE %s AND %s$sql$,
        pgttl._audit_sql(p, t), pgttl._from_sql(p, t, leaf), pgttl._rows_sql(t),
        pgttl._due_sql(p, t.ignore_deadline));
END
$$;

-- RETURNING fetches each deleted row again, which a delete that records nothing can do without.
CREATE OR REPLACE FUNCTION pgttl._only_counts(p pgttl._policies, t pgttl._target)
RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT p.action = 'delete' AND p.capture = '{}' AND pgttl._audited_key(p, t) IS NULL
$$;

-- The one statement that changes a user's rows. It repeats the whole due test, and returns
-- (rows changed, keys, captured data, rows that the action did not finish with). PostgreSQL runs
-- a SELECT under WITH only if something reads it, hence the count of _pgttl_called.
CREATE OR REPLACE FUNCTION pgttl._change_sql(p pgttl._policies, t pgttl._target, leaf oid)
RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    returned CONSTANT text[] := ARRAY(
        SELECT DISTINCT unnest(pgttl._audited_key(p, t) || p.capture || t.all_columns));
BEGIN
    RETURN format(CASE WHEN pgttl._only_counts(p, t) THEN $sql$DELETE FROM %1$s%13$s
WHERE %2$s
  AND %3$s$sql$
        WHEN p.action = 'delete' THEN $sql$WITH _pgttl_changed AS (
    DELETE FROM %1$s%13$s
    WHERE %2$s
      AND %3$s
    RETURNING %4$s)
SELECT count(*) AS settled, %5$s, 0::bigint AS unfinished FROM _pgttl_changed$sql$
        WHEN p.action = 'update' THEN $sql$WITH _pgttl_changed AS (
    UPDATE %1$s SET %6$s%14$s
    WHERE %2$s
      AND %3$s
    RETURNING %4$s, (%7$s) AS _pgttl_still_due)
SELECT count(*) AS settled, %5$s, count(*) FILTER (WHERE _pgttl_still_due) AS unfinished
FROM _pgttl_changed$sql$
        WHEN p.action = 'archive' THEN $sql$WITH _pgttl_changed AS (
    DELETE FROM %1$s%13$s
    WHERE %2$s
      AND %3$s
    RETURNING %4$s),
_pgttl_kept AS (
    INSERT INTO %8$s (%9$s) OVERRIDING SYSTEM VALUE SELECT %9$s FROM _pgttl_changed RETURNING 1)
SELECT count(*) AS settled, %5$s, count(*) - (SELECT count(*) FROM _pgttl_kept) AS unfinished
FROM _pgttl_changed$sql$
        WHEN p.action = 'call' THEN $sql$WITH _pgttl_due (due_rows) AS MATERIALIZED (
    SELECT ARRAY(SELECT CAST(ROW(%11$I.*) AS %12$s) FROM %12$s AS %11$I%15$s
                 WHERE %2$s
                   AND %3$s)),
_pgttl_called AS MATERIALIZED (SELECT %10$s(due_rows) FROM _pgttl_due WHERE cardinality(due_rows) > 0)
SELECT cardinality(due_rows)::bigint AS settled, NULL::text AS keys, NULL::text AS data,
       0 * (SELECT count(*) FROM _pgttl_called) AS unfinished
FROM _pgttl_due$sql$ END,
        pgttl._table_sql(p, t, leaf), pgttl._rows_sql(t), pgttl._due_sql(p, t.ignore_deadline),
        coalesce(pgttl._list(returned, '%I'), '1'), pgttl._audit_sql(p, t),
        p.changes_sql, pgttl._lapsed_sql(p),
        pgttl._name(t.archive), pgttl._list(t.all_columns, '%I'),
        p.routine, p.row_name, t.name,
        pgttl._path_sql(p, t, ' USING '), pgttl._path_sql(p, t, ' FROM '), pgttl._path_sql(p, t, ', '));
END
$$;

CREATE OR REPLACE FUNCTION pgttl._verifies(p pgttl._policies, t pgttl._target)
RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT NOT t.distributed AND (p.action = 'call' OR (p.action = 'update' AND t.has_triggers))
$$;

-- Counts the rows whose newest versions have still lapsed, after a routine or a trigger that
-- RETURNING cannot see. currtid2 follows a row's updates, so it needs no key.
CREATE OR REPLACE FUNCTION pgttl._still_due_sql(p pgttl._policies, t pgttl._target, leaf oid)
RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN format($sql$SELECT count(*) AS unfinished FROM %s
WHERE tableoid = $2 AND ctid = ANY (ARRAY(SELECT currtid2(%L, was) FROM unnest($3) AS was))
  AND CASE WHEN %s THEN true ELSE false END$sql$,
        pgttl._from_sql(p, t, leaf), pgttl._name(leaf), pgttl._lapsed_sql(p));
END
$$;
