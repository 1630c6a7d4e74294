-- The checks of pgttl.doctor that need the policy's own rights.

CREATE OR REPLACE FUNCTION pgttl._finding(severity text, finding text, problem text, remedy text)
RETURNS jsonb LANGUAGE sql IMMUTABLE AS $$
    SELECT jsonb_build_object('severity', severity, 'finding', finding, 'problem', problem, 'remedy', remedy)
$$;

CREATE OR REPLACE FUNCTION pgttl._examine_indexes(p pgttl._policies, t pgttl._target)
RETURNS SETOF jsonb LANGUAGE plpgsql AS $$
DECLARE
    statements CONSTANT text := array_to_string(pgttl._index_statements(p, t, true), E';\n') || ';';
    waiting CONSTANT boolean := pgttl._needs_index(p, t);
    plan text;
BEGIN
    IF statements LIKE '%DROP INDEX%' THEN
        RETURN NEXT pgttl._finding(CASE WHEN waiting THEN 'error' ELSE 'warning' END, 'invalid_index',
            format('the build of its index on %s has not finished, or failed', t.name), statements);
    ELSIF statements <> ';' THEN
        RETURN NEXT pgttl._finding(CASE WHEN waiting THEN 'error' ELSE 'warning' END, 'missing_index',
            format('no index holds just the rows in scope, in deadline order, for all of %s', t.name),
            statements);
    END IF;
    IF waiting OR t.distributed OR p.index = 'none' THEN
        RETURN;
    END IF;
    plan := pgttl._explain_reads(p, t)::text;
    RETURN QUERY
    SELECT pgttl._finding('warning', 'unused_index',
        format('the planner walks another index than %s, which pgttl built', pgttl._name(c.oid)),
        format('DROP INDEX CONCURRENTLY %s;', pgttl._name(c.oid)))
    FROM pg_catalog.pg_index AS i JOIN pg_catalog.pg_class AS c ON c.oid = i.indexrelid
    WHERE i.indrelid = t.relation AND c.relkind = 'i' AND i.indisvalid AND NOT i.indcheckxmin
      AND pgttl._has_tag(c.oid, p.index_tags[1]) AND strpos(plan, 'pgttl_' || p.index_tags[1]) = 0
      -- Without its own index the policy must have one that is as exact.
      AND EXISTS (SELECT FROM pgttl._walked_index(
                      jsonb_populate_record(p, '{"index_tags": []}'), t.relation) AS w
                  WHERE w.index_id <> c.oid AND NOT w.filters);
END
$$;

CREATE OR REPLACE FUNCTION pgttl._examine_wiring(p pgttl._policies, t pgttl._target)
RETURNS SETOF jsonb LANGUAGE sql AS $$
    SELECT pgttl._finding('error', 'disabled_trigger',
        format('a trigger that wakes the supervisor is missing on %s, or is not ENABLE ALWAYS', t.name),
        'Call pgttl.create_policy again with the same arguments.')
    WHERE NOT pgttl._triggers_work(p)
    UNION ALL
    SELECT pgttl._finding('warning', 'missing_grant', 'writers may not read the gate, so every write notifies',
        format('GRANT SELECT ON SEQUENCE %s TO PUBLIC;', pgttl._name(pgttl._gate(p))))
    WHERE p.wake = 'notify' AND NOT has_sequence_privilege('public', pgttl._gate(p), 'SELECT')
    UNION ALL
    SELECT pgttl._finding('warning', 'unindexed_foreign_key',
        format('each delete from %s reads all of %s to check %I', t.name, pgttl._name(k.conrelid), k.conname),
        format('CREATE INDEX CONCURRENTLY ON %s (%s);', pgttl._name(k.conrelid),
               (SELECT string_agg(quote_ident(a.attname), ', ' ORDER BY a.attnum)
                FROM pg_catalog.pg_attribute AS a WHERE a.attrelid = k.conrelid AND a.attnum = ANY (k.conkey))))
    FROM pgttl._incoming_keys(t.relation) AS k
    WHERE p.action <> 'update' AND NOT EXISTS (
        SELECT FROM pg_catalog.pg_index AS i
        WHERE i.indrelid = k.conrelid AND i.indisvalid AND i.indkey[0] = ANY (k.conkey)
          AND (i.indpred IS NULL OR pg_get_expr(i.indpred, i.indrelid) ~ '^\(\S+ IS NOT NULL\)$'))
$$;

-- Values that only_when compares a column with, and that a CHECK on that column forbids.
CREATE OR REPLACE FUNCTION pgttl._examine_values(p pgttl._policies, t pgttl._target)
RETURNS SETOF jsonb LANGUAGE plpgsql AS $$
DECLARE
    literal CONSTANT text := $re$'(?:[^']|'')*'$re$;
    x record;
    judged record;
BEGIN
    FOR x IN
        SELECT DISTINCT k.conname, a.attname, format_type(y.oid, -1) AS type_name, v.parts[1] AS named,
               pg_get_expr(k.conbin, k.conrelid) AS rule
        FROM pg_catalog.pg_constraint AS k
        JOIN pg_catalog.pg_attribute AS a ON a.attrelid = k.conrelid AND k.conkey = ARRAY[a.attnum]
        JOIN pg_catalog.pg_type AS y ON y.oid = pgttl._base_type(a.atttypid) AND y.typcategory IN ('S', 'E'),
        regexp_matches(p.scope_sql, format(
            '\(((?:"[^"]*")+|\w+)(?:\)::"text")? = (%1$s|ANY \(+ARRAY\[(?:%1$s|[^]''])*)', literal), 'g') AS m (parts),
        regexp_matches(m.parts[2], literal, 'g') AS v (parts)
        WHERE k.conrelid = t.relation AND k.contype = 'c' AND m.parts[1] = pgttl._quoted(a.attname)
    LOOP
        SELECT * INTO judged FROM pgttl._query(format(
            'SELECT %s AS allowed FROM (SELECT CAST(%s AS %s)) AS x (%I), %s',
            x.rule, x.named, x.type_name, x.attname, pgttl._under_sql(p.search_path)))
            AS x (allowed boolean);
        IF NOT judged.allowed THEN
            RETURN NEXT pgttl._finding('warning', 'impossible_value',
                format('only_when names %s, which the constraint %I forbids in %I', x.named, x.conname, x.attname),
                'Correct the value, and declare the policy again with replace => true.');
        END IF;
    END LOOP;
END
$$;

-- Values of a status column that none of the table's policies removes. The table's first scoped
-- policy reports them. Rows that have outlived that policy's period make it a warning.
CREATE OR REPLACE FUNCTION pgttl._examine_coverage(p pgttl._policies, t pgttl._target)
RETURNS SETOF jsonb LANGUAGE plpgsql AS $$
DECLARE
    peers record;
    column_name text;
    seen record;
BEGIN
    SELECT min(o.id) FILTER (WHERE pgttl._removes_rows(o.action)) AS first,
           string_agg(coalesce(o.scope_sql, 'true'), ' OR ') AS covered INTO peers
    FROM pgttl._own_policies AS o
    WHERE o.dropped_at IS NULL AND o.home = p.home AND pgttl._is_anchored(ROW(o.*), t.relation)
      AND (pgttl._removes_rows(o.action) OR o.scope_sql IS NOT NULL);
    IF peers.first IS DISTINCT FROM p.id OR p.scope_sql IS NULL THEN
        RETURN;
    END IF;
    FOR column_name IN
        SELECT a.attname FROM pg_catalog.pg_attribute AS a
        JOIN pg_catalog.pg_type AS y ON y.oid = pgttl._base_type(a.atttypid)
        WHERE a.attrelid = t.relation AND a.attname = ANY (p.used_columns) AND y.typcategory IN ('S', 'E', 'N')
          AND a.attname <> ALL (coalesce(t.key_columns, '{}'))
          AND (strpos(p.scope_sql, format('(%s = ', pgttl._quoted(a.attname))) > 0
               OR strpos(p.scope_sql, format('(%s)::"text" = ', pgttl._quoted(a.attname))) > 0)
    LOOP
        SELECT * INTO seen FROM pgttl._query(format(
            'SELECT string_agg(quote_nullable(left(v, 100)), '', '' ORDER BY v) AS left_out, bool_or(old) AS old'
            ' FROM (SELECT %I::text, bool_or(%s <= $1) FROM %s TABLESAMPLE SYSTEM (%s), %s'
            ' WHERE (%s) IS NOT TRUE GROUP BY 1 LIMIT 20) AS x (v, old)',
            column_name, pgttl._due_at_sql(p, p.deadline_sql), t.name,
            least(100, 1e6 / greatest(pgttl._blocks(t.leaves), 1)), pgttl._under_sql(p.search_path), peers.covered
        ), clock_timestamp())
            AS x (left_out text, old boolean);
        IF seen.left_out IS NOT NULL THEN
            RETURN NEXT pgttl._finding(CASE WHEN seen.old THEN 'warning' ELSE 'info' END, 'uncovered_values',
                format('no policy ages out rows of %s whose %I is %s', t.name, column_name, seen.left_out),
                'Declare a policy for them, or one with no only_when and a longer period.');
        END IF;
    END LOOP;
END
$$;

CREATE OR REPLACE FUNCTION pgttl._examine(p pgttl._policies, with_values boolean)
RETURNS jsonb LANGUAGE plpgsql SET lock_timeout = '1s' AS $$
DECLARE
    t CONSTANT pgttl._target := pgttl._open(p, 'ACCESS SHARE');
BEGIN
    RETURN to_jsonb(ARRAY(
        SELECT pgttl._examine_indexes(p, t)
        UNION ALL SELECT pgttl._examine_wiring(p, t)
        UNION ALL SELECT pgttl._examine_values(p, t)
        UNION ALL SELECT pgttl._examine_coverage(p, t) WHERE with_values AND NOT t.distributed));
END
$$;
