-- The text of each statement that a policy runs on its table. Settling, pgttl.explain and the
-- tests all take it from here. pgttl._query runs them, and says what their parameters are.

-- Fills a template with the parts that every statement may use, and "more". With a leaf, {table}
-- and {from} are that leaf alone, where that does the same as going through the root.
CREATE OR REPLACE FUNCTION pgttl._statement(
    context pgttl._context, template text, more jsonb DEFAULT '{}', leaf oid DEFAULT NULL
)
RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    target CONSTANT pgttl._target := context.target;
    due CONSTANT pgttl._due := context.due;
    row_name CONSTANT text := quote_ident((context.policy).row_name);
    table_sql CONSTANT text := CASE WHEN leaf IS NOT NULL AND target.has_children AND target.direct
                                    THEN 'ONLY ' || leaf::regclass::text ELSE target.name END || ' AS ' || row_name;
    and_path CONSTANT text := coalesce(', ' || target.path_sql, '');
BEGIN
    RETURN pgttl._fill(template, jsonb_build_object(
        'root', target.name, 'row', row_name, 'table', table_sql, 'from', table_sql || and_path,
        -- A statement that has {table} must have one of these after it.
        'and_path', and_path, 'using_path', coalesce(' USING ' || target.path_sql, ''),
        'from_path', coalesce(' FROM ' || target.path_sql, ''),
        'place', target.place_sql, 'locator', target.locator_sql, 'picked', target.picked_sql,
        'scope', coalesce(due.scope, 'true'), 'pending', due.pending, 'lapsed', due.lapsed,
        'free', coalesce(due.guard, 'true'), 'due', pgttl._due_sql(due),
        'mark', due.mark, 'mark_type', due.mark_type, 'due_at', pgttl._due_at_sql(due, due.mark)) || more);
END
$$;

-- Not backing off, in no busy leaf, and not held. CASE keeps a guard from being evaluated on a row
-- that it fails on.
CREATE OR REPLACE FUNCTION pgttl._eligible_sql(context pgttl._context)
RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN concat(' AND tableoid <> ALL (' || quote_literal((context.target).busy) || '::oid[])', CASE
        WHEN context.skipped <> '{}'
            THEN pgttl._statement(context, ' AND CASE WHEN {locator} = ANY ($4) THEN false ELSE {free} END')
        ELSE ' AND ' || (context.due).guard END);
END
$$;

CREATE OR REPLACE FUNCTION pgttl._position_sql(context pgttl._context, mark text, locator text)
RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE WHEN mark IS NULL THEN '' ELSE pgttl._statement(context,
        ' AND {mark} >= CAST({at} AS {mark_type})' || CASE WHEN locator IS NULL THEN ''
            ELSE ' AND ({mark} > CAST({at} AS {mark_type}) OR {locator} > {past})' END,
        jsonb_build_object('at', quote_literal(mark), 'past', quote_literal(locator))) END;
END
$$;

-- The first pending row in order: its mark, and when it falls due.
CREATE OR REPLACE FUNCTION pgttl._first_sql(context pgttl._context, conditions text)
RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN pgttl._statement(context,
        $sql$SELECT CAST(mark AS {mark_type})::text AS mark, CAST({first_due_at} AS timestamptz) AS due_at
FROM (SELECT {mark} FROM {from}
      WHERE {pending}{conditions}
      ORDER BY 1 LIMIT 1) AS first (mark)$sql$,
        jsonb_build_object('first_due_at', pgttl._due_at_sql(context.due, 'mark'), 'conditions', conditions));
END
$$;

-- Where a later mark can fall due sooner: the earliest of those that are due by $1.
CREATE OR REPLACE FUNCTION pgttl._sooner_sql(context pgttl._context, first_mark text, conditions text)
RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN pgttl._statement(context, $sql$SELECT min({due_at}) AS due_at FROM {from}
WHERE {lapsed} AND {mark} > CAST({first} AS {mark_type}){conditions}$sql$,
        jsonb_build_object('first', quote_literal(first_mark), 'conditions', conditions));
END
$$;

-- The block at which the next pick from the heap ends, so that a sparse range is read in parts.
CREATE OR REPLACE FUNCTION pgttl._sweep_limit(cursor pgttl._cursor)
RETURNS bigint LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN least(cursor.sweep_ends[1], coalesce(pgttl._block(cursor.sweep_tid), cursor.sweep_starts[1]) + 4096);
END
$$;

-- The next candidates of a pass, as a pgttl._picked. It locks nothing. They are oldest first, or in
-- heap order during a sweep; a careful pick also orders rows that share a mark.
CREATE OR REPLACE FUNCTION pgttl._pick_sql(context pgttl._context, cursor pgttl._cursor)
RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    candidates text;
    is_last text := 'count(*) < $5';
    more jsonb;
BEGIN
    IF cursor.sweep_leaves[1] IS NOT NULL THEN
        candidates := $sql$ONLY {leaf} AS {row}{and_path}
      WHERE ctid > {start}::tid AND ctid < '({end},0)'::tid
        AND CASE WHEN {lapsed} THEN true{eligible} ELSE false END$sql$;
        more := jsonb_build_object(
            'leaf', cursor.sweep_leaves[1]::regclass::text, 'end', pgttl._sweep_limit(cursor),
            'start', quote_literal(coalesce(cursor.sweep_tid::text, format('(%s,0)', cursor.sweep_starts[1]))));
    ELSE
        candidates := $sql${from}
      WHERE {lapsed}{position}{eligible}
      ORDER BY {order}$sql$;
        more := jsonb_build_object('position', pgttl._position_sql(context, cursor.mark, cursor.locator),
                                   'order', CASE WHEN cursor.careful THEN '3, 4' ELSE '3' END);
    END IF;
    IF context.weight_sql IS NULL THEN
        candidates := '(SELECT {place}, {mark}, {tie_breaker} FROM ' || candidates || $sql$
      LIMIT $5) AS candidates (leaf, tid, mark, locator)$sql$;
    ELSE
        -- The first rows, up to 8 MB of them; the very first whatever it weighs.
        is_last := is_last || ' AND count(*) = coalesce(max(offered), 0)';
        candidates := $sql$(SELECT *, count(*) OVER () AS offered, row_number() OVER running AS place,
             sum(weight) OVER running AS bytes
      FROM (SELECT {place}, {mark}, {tie_breaker}, {weight} FROM $sql$ || candidates || $sql$
      LIMIT $5) AS offered (leaf, tid, mark, locator, weight)
      WINDOW running AS (ROWS UNBOUNDED PRECEDING)) AS candidates
WHERE place = 1 OR bytes <= 8388608$sql$;
    END IF;
    RETURN pgttl._statement(context, $sql$SELECT count(*)::integer, {leaves}, array_agg(tid), {positions},
       CAST(CASE WHEN {is_last} THEN {cutoff} ELSE max(mark) END AS {mark_type})::text, {oldest}, {is_last}
FROM $sql$ || candidates, more || jsonb_build_object(
        'is_last', is_last, 'weight', context.weight_sql,
        'eligible', pgttl._eligible_sql(context), 'cutoff', (context.due).cutoff,
        'oldest', pgttl._due_at_sql(context.due, 'min(mark)'),
        'leaves', CASE WHEN (context.target).has_children THEN 'array_agg(leaf)' ELSE 'NULL::oid[]' END,
        'tie_breaker', CASE WHEN cursor.careful THEN (context.target).locator_sql ELSE 'NULL::text' END,
        'positions', CASE WHEN cursor.careful
            THEN format('array_agg(CAST(mark AS %s)::text), array_agg(locator)', (context.due).mark_type)
            ELSE 'NULL::text[], NULL::text[]' END));
END
$$;

-- Only the stronger lock conflicts with a foreign key's, which is how a hold locks its row.
CREATE OR REPLACE FUNCTION pgttl._lock_strength(context pgttl._context)
RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN CASE WHEN (context.action).keeps_rows AND (context.due).guard IS NULL THEN 'FOR NO KEY UPDATE'
                ELSE 'FOR UPDATE' END;
END
$$;

-- Locks those of the rows that have still lapsed. The guard waits for the next statement, whose
-- snapshot sees every hold that was committed before the lock was taken.
CREATE OR REPLACE FUNCTION pgttl._lock_sql(context pgttl._context, leaf oid)
RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN pgttl._statement(pgttl._without_guard(context), $sql$SELECT ARRAY(SELECT ctid FROM {from}
             WHERE {picked} AND {due}
             {strength} SKIP LOCKED) AS tids$sql$, jsonb_build_object('strength', pgttl._lock_strength(context)), leaf);
END
$$;

-- Two aggregates: the keys and the captured columns, as JSON values joined by commas. They stay in
-- step though a key is NULL, as under NOT NULL NOT VALID or in an inheritance child.
CREATE OR REPLACE FUNCTION pgttl._audit_sql(context pgttl._context)
RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    target CONSTANT pgttl._target := context.target;
BEGIN
    RETURN format('%s AS keys, %s AS data',
        CASE WHEN target.audited_key IS NULL THEN 'NULL::text' ELSE format(
            CASE WHEN cardinality(target.audited_key) > 1 THEN 'string_agg(json_build_array(%s)::text, '','')'
                 WHEN target.key_types[1] IN ('integer', 'bigint')
                     THEN 'string_agg(coalesce(%s::text, ''null''), '','')'
                 ELSE 'string_agg(coalesce(to_json(%s)::text, ''null''), '','')' END,
            pgttl._list(target.audited_key, '%I')) END,
        coalesce('string_agg(jsonb_build_object(' || pgttl._list((context.policy).capture, '%1$L, %1$I')
                     || ')::text, '','')', 'NULL::text'));
END
$$;

CREATE OR REPLACE FUNCTION pgttl._read_sql(context pgttl._context, leaf oid)
RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN pgttl._statement(context, $sql$SELECT array_agg(ctid) AS tids, {audit} FROM {from}
WHERE {picked} AND {due}$sql$, jsonb_build_object('audit', pgttl._audit_sql(context)), leaf);
END
$$;

-- The one statement that changes a user's rows. Each action's template repeats the whole due test,
-- and returns (rows changed, keys, captured data, rows that the action did not finish with).
CREATE OR REPLACE FUNCTION pgttl._change_sql(context pgttl._context, leaf oid)
RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    action CONSTANT pgttl._action := context.action;
    returned CONSTANT text[] := ARRAY(
        SELECT DISTINCT unnest((context.target).audited_key || (context.policy).capture || action.returned));
BEGIN
    RETURN pgttl._statement(context, action.statement, action.parts || jsonb_build_object(
        'returned', coalesce(pgttl._list(returned, '%I'), '1'), 'audit', pgttl._audit_sql(context)), leaf);
END
$$;

-- Counts the rows whose newest versions have still lapsed, after a routine or a trigger that
-- RETURNING cannot see. currtid2 follows a row's updates, so it needs no key.
CREATE OR REPLACE FUNCTION pgttl._still_due_sql(context pgttl._context, leaf oid)
RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN pgttl._statement(context, $sql$SELECT count(*) AS unfinished FROM {from}
WHERE tableoid = $2 AND ctid = ANY (ARRAY(SELECT currtid2({leaf}, was) FROM unnest($3) AS was))
  AND CASE WHEN {lapsed} THEN true ELSE false END$sql$,
        jsonb_build_object('leaf', quote_literal(leaf::regclass::text)), leaf);
END
$$;

-- The change for the rows between two ctids in $3, in place of those that it lists.
CREATE OR REPLACE FUNCTION pgttl._by_range(context pgttl._context)
RETURNS pgttl._context LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    context.target.picked_sql := 'tableoid = $2 AND ctid > $3[1] AND ctid < $3[2]';
    RETURN context;
END
$$;

CREATE OR REPLACE FUNCTION pgttl._partition_sql(context pgttl._context, member oid)
RETURNS text LANGUAGE sql STABLE AS $$
    SELECT pgttl._statement(context, (context.action).statement,
                            (context.action).parts || jsonb_build_object('partition', member::regclass::text))
$$;
