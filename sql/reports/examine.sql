-- The checks of pgttl.doctor that need the policy's own rights.

CREATE OR REPLACE FUNCTION pgttl._examine_indexes(context pgttl._context)
RETURNS SETOF jsonb LANGUAGE plpgsql AS $$
DECLARE
    policy CONSTANT pgttl._policies := context.policy;
    target CONSTANT pgttl._target := context.target;
    statements CONSTANT text := array_to_string(pgttl._index_statements(context, online => true), E';\n') || ';';
    waiting CONSTANT boolean := pgttl._needs_index(context);
    plan text;
BEGIN
    IF statements LIKE '%DROP INDEX%' THEN
        RETURN NEXT pgttl._finding(CASE WHEN waiting THEN 'error' ELSE 'warning' END, 'invalid_index',
            format('the build of its index on %s has not finished, or failed', target.name), statements);
    ELSIF statements <> ';' THEN
        RETURN NEXT pgttl._finding(CASE WHEN waiting THEN 'error' ELSE 'warning' END, 'missing_index',
            format('no index holds just the rows in scope, in %s order, for all of %s',
                   CASE WHEN policy.by_group THEN 'their groups''' ELSE 'deadline' END, target.name),
            statements);
    END IF;
    IF waiting OR NOT target.has_places OR policy.index = 'none' THEN
        RETURN;
    END IF;
    plan := pgttl._explain_reads(pgttl._without_guard(context))::text;  -- it runs them, and a guard may be slow
    RETURN QUERY
    SELECT pgttl._finding('warning', 'unused_index',
        format('the planner walks another index than %s, which pgttl built', c.oid::regclass),
        format('DROP INDEX CONCURRENTLY %s;', c.oid::regclass))
    FROM pg_index AS i JOIN pg_class AS c ON c.oid = i.indexrelid
    WHERE i.indrelid = target.relation AND c.relkind = 'i' AND i.indisvalid AND NOT i.indcheckxmin
      AND pgttl._has_tag(c.oid, policy.index_tags[1]) AND strpos(plan, 'pgttl_' || policy.index_tags[1]) = 0
      -- Without its own index the policy must have one that is as exact.
      AND EXISTS (SELECT FROM pgttl._planned_index(policy, context.due, target.relation) AS w
                  WHERE w.index_id <> c.oid AND NOT w.filters);
END
$$;

CREATE OR REPLACE FUNCTION pgttl._examine_wiring(policy pgttl._policies, target pgttl._target, action pgttl._action)
RETURNS SETOF jsonb LANGUAGE sql AS $$
    SELECT pgttl._finding('error', 'disabled_trigger',
        format('a trigger that wakes the supervisor is missing on %s, or is not ENABLE ALWAYS', target.name),
        'Call pgttl.create_policy again with the same arguments.')
    WHERE NOT pgttl._triggers_work(policy)
    UNION ALL
    SELECT pgttl._finding('warning', 'missing_grant', 'writers may not read the gate, so every write notifies',
        format('GRANT SELECT ON SEQUENCE %s TO PUBLIC;', pgttl._name(pgttl._gate(policy))))
    WHERE policy.wake = 'notify' AND NOT has_sequence_privilege('public', pgttl._gate(policy), 'SELECT')
    UNION ALL
    SELECT pgttl._finding('warning', 'unindexed_foreign_key',
        format('each delete from %s reads all of %s to check %I', parent::regclass, pgttl._name(k.conrelid), k.conname),
        format('CREATE INDEX CONCURRENTLY ON %s (%s);', pgttl._name(k.conrelid),
               (SELECT string_agg(quote_ident(a.attname), ', ' ORDER BY a.attnum)
                FROM pg_attribute AS a WHERE a.attrelid = k.conrelid AND a.attnum = ANY (k.conkey))))
    FROM unnest(target.relation::oid || pgttl._child_tables(policy)) AS parent, pgttl._incoming_keys(parent) AS k
    WHERE NOT action.keeps_rows AND NOT EXISTS (
        SELECT FROM pg_index AS i
        WHERE i.indrelid = k.conrelid AND i.indisvalid AND i.indkey[0] = ANY (k.conkey)
          AND (i.indpred IS NULL OR pg_get_expr(i.indpred, i.indrelid) ~ '^\(\S+ IS NOT NULL\)$'))
$$;

-- Values that only_when compares a column with, and that a CHECK on that column forbids.
CREATE OR REPLACE FUNCTION pgttl._examine_values(policy pgttl._policies, target pgttl._target)
RETURNS SETOF jsonb LANGUAGE plpgsql AS $$
DECLARE
    literal CONSTANT text := $re$'(?:[^']|'')*'$re$;
    x record;
    judged record;
BEGIN
    FOR x IN
        SELECT DISTINCT k.conname, a.attname, format_type(y.oid, -1) AS type_name, v.parts[1] AS named,
               pg_get_expr(k.conbin, k.conrelid) AS rule
        FROM pg_constraint AS k
        JOIN pg_attribute AS a ON a.attrelid = k.conrelid AND k.conkey = ARRAY[a.attnum]
        JOIN pg_type AS y ON y.oid = pgttl._base_type(a.atttypid) AND y.typcategory IN ('S', 'E'),
        regexp_matches(policy.scope_sql, format(
            '\(((?:"[^"]*")+|\w+)(?:\)::"text")? = (%1$s|ANY \(+ARRAY\[(?:%1$s|[^]''])*)', literal), 'g') AS m (parts),
        regexp_matches(m.parts[2], literal, 'g') AS v (parts)
        WHERE k.conrelid = target.relation AND k.contype = 'c' AND m.parts[1] = pgttl._quoted(a.attname)
    LOOP
        SELECT * INTO judged FROM pgttl._query(format(
            'SELECT %s AS allowed FROM (SELECT CAST(%s AS %s)) AS x (%I), %s',
            x.rule, x.named, x.type_name, x.attname, pgttl._under_sql(policy.search_path)))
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
CREATE OR REPLACE FUNCTION pgttl._examine_coverage(context pgttl._context)
RETURNS SETOF jsonb LANGUAGE plpgsql AS $$
DECLARE
    policy CONSTANT pgttl._policies := context.policy;
    target CONSTANT pgttl._target := context.target;
    peer_ids bigint[];
    peers record;
    column_name text;
BEGIN
    IF policy.scope_sql IS NULL OR NOT target.has_places THEN
        RETURN;
    END IF;
    peer_ids := pgttl._anchored_ids(target.relation);
    SELECT min(o.id) FILTER (WHERE a.removes_rows) AS first,
           string_agg(coalesce(o.scope_sql, 'true'), ' OR ') AS covered INTO peers
    FROM pgttl._own_policies AS o, pgttl._action_named(o.action) AS a
    WHERE o.id = ANY (peer_ids) AND o.dropped_at IS NULL AND o.home = policy.home
      AND pgttl._is_anchored(ROW(o.*), target.relation) AND (a.removes_rows OR o.scope_sql IS NOT NULL);
    FOR column_name IN
        SELECT a.attname FROM pg_attribute AS a JOIN pg_type AS y ON y.oid = pgttl._base_type(a.atttypid)
        WHERE peers.first = policy.id AND a.attrelid = target.relation AND a.attname = ANY (policy.used_columns)
          AND y.typcategory IN ('S', 'E', 'N') AND a.attname <> ALL (coalesce(target.key_columns, '{}'))
          AND (strpos(policy.scope_sql, format('(%s = ', pgttl._quoted(a.attname))) > 0
               OR strpos(policy.scope_sql, format('(%s)::"text" = ', pgttl._quoted(a.attname))) > 0)
    LOOP
        RETURN QUERY
        SELECT pgttl._finding(CASE WHEN x.any_old THEN 'warning' ELSE 'info' END, 'uncovered_values',
            format('no policy ages out rows of %s whose %I is %s', target.name, column_name, x.left_out),
            'Declare a policy for them, or one with no only_when and a longer period.')
        FROM pgttl._query(pgttl._statement(context, $sql$
            SELECT string_agg(quote_nullable(left(v, 100)), ', ' ORDER BY v), bool_or(is_old)
            FROM (SELECT {column}::text, bool_or({due_at} <= $1) FROM {table} TABLESAMPLE SYSTEM ({percent}){and_path}
                  WHERE ({covered}) IS NOT TRUE GROUP BY 1 LIMIT 20) AS x (v, is_old)$sql$,
            jsonb_build_object('column', quote_ident(column_name), 'covered', peers.covered,
                               'percent', least(100, 1e6 / greatest(pgttl._blocks(target.leaves), 1)))
        ), clock_timestamp()) AS x (left_out text, any_old boolean)
        WHERE x.left_out IS NOT NULL;
    END LOOP;
END
$$;

CREATE OR REPLACE FUNCTION pgttl._examine_time_levels(policy pgttl._policies, target pgttl._target)
RETURNS SETOF jsonb LANGUAGE sql AS $$
    SELECT pgttl._finding('warning', 'no_time_level',
        format('%s is under no table that is partitioned by %s, so its rows never go',
               pgttl._name(leaf), policy.deadline),
        format('Partition it by range on %s, or declare a policy on it with the action delete.', policy.deadline))
    FROM pgttl._time_levels(policy, target) AS levels, unnest(target.leaves) AS leaf
    WHERE NOT EXISTS (SELECT FROM pg_partition_ancestors(leaf) AS a WHERE a.relid::oid = ANY (levels))
$$;

CREATE OR REPLACE FUNCTION pgttl._examine_periods(context pgttl._context)
RETURNS SETOF jsonb LANGUAGE sql AS $$
    SELECT pgttl._finding('info', 'no_period',
        format('about %s%% of the rows in scope are in a group with no period, and never go', ceil(100 * x.share)),
        'If that is not meant, have periods give each group a positive interval, as with coalesce.')
    FROM pgttl._query(pgttl._statement(context, $sql$
        SELECT avg((due_at IS NULL)::integer) FROM (
            SELECT {group_due_at} FROM {table} TABLESAMPLE SYSTEM ({percent}){and_path} WHERE {pending} LIMIT 2000
        ) AS sample (due_at)$sql$, jsonb_build_object(
        'group_due_at', (context.due).groups.surveyed_due_at,
        'percent', least(100, 2000.0 / greatest(pgttl._blocks((context.target).leaves), 1)))
    ), clock_timestamp()) AS x (share numeric)
    WHERE x.share > 0
$$;

CREATE OR REPLACE FUNCTION pgttl._examine(policy pgttl._policies, with_values boolean)
RETURNS jsonb LANGUAGE plpgsql SET lock_timeout = '1s' AS $$
DECLARE
    context CONSTANT pgttl._context := pgttl._open(policy, 'ACCESS SHARE');
BEGIN
    RETURN to_jsonb(ARRAY(
        SELECT pgttl._examine_indexes(context)
        UNION ALL SELECT pgttl._examine_wiring(policy, context.target, context.action)
        UNION ALL SELECT pgttl._examine_values(policy, context.target)
        UNION ALL SELECT pgttl._examine_time_levels(policy, context.target) WHERE (context.action).takes_partitions
        UNION ALL SELECT pgttl._examine_periods(context)
                  WHERE policy.periods IS NOT NULL AND (context.target).has_places
        UNION ALL SELECT pgttl._examine_mistakes(context, both_ways => false)
        UNION ALL SELECT pgttl._examine_coverage(context) WHERE with_values));
END
$$;
