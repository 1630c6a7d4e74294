-- Policies that are valid, and probably not what was meant. Declaring says these findings, and doctor does
-- for as long as they are true. What may well be intended is only info.

CREATE OR REPLACE FUNCTION pgttl._finding(severity text, finding text, problem text, remedy text)
RETURNS jsonb LANGUAGE sql IMMUTABLE AS $$
    SELECT jsonb_build_object('severity', severity, 'finding', finding, 'problem', problem, 'remedy', remedy)
$$;

-- Deadlines that do not mean what they say, a guard that is NULL, and rows that no partition action takes.
CREATE OR REPLACE FUNCTION pgttl._examine_data(context pgttl._context)
RETURNS SETOF jsonb LANGUAGE plpgsql AS $$
DECLARE
    policy CONSTANT pgttl._policies := context.policy;
    due CONSTANT pgttl._due := context.due;
    scope CONSTANT text := coalesce(due.scope, 'true');
    written CONSTANT text := substring(due.mark FROM '^[(]"pgttl"[.]"_from_iso"[(](.*), ''[^'']*''::"text"[)][)]$');
    counts CONSTANT jsonb := pgttl._estimate(context, jsonb_build_object(
        'in_scope', scope,
        'other_unit', CASE WHEN policy.epoch_unit IS NOT NULL THEN format(
            '%s AND %s >= 3.2e8 AND %2$s < 9e18 AND %2$s NOT BETWEEN %s AND %s AND (%s)', scope, due.mark,
            3.2e8 * pgttl._per_second(policy.epoch_unit), 1.7e10 * pgttl._per_second(policy.epoch_unit),
            (SELECT string_agg(format('%s BETWEEN %s AND %s', due.mark, 3.2e8 * 10 ^ n, 1.7e10 * 10 ^ n), ' OR ')
             FROM generate_series(0, 9, 3) AS n)) END,
        'placeholder', CASE WHEN policy.epoch_unit IS NULL AND policy.deadline IS NOT NULL
            THEN format($sql$%s AND %s < '1970-01-02' AND %2$s > '-infinity'$sql$, scope, due.mark) END,
        'unreadable', scope || ' AND (' || written || ') <> '''' AND ' || due.mark || ' IS NULL',
        'null_guard', CASE WHEN pgttl._is_harmless(policy.unless_sql)
                           THEN 'CASE WHEN ' || scope || ' THEN (' || policy.unless_sql || ') IS NULL END' END));
BEGIN
    RETURN QUERY
    SELECT pgttl._finding('warning', x.finding, format(x.problem, pgttl._count_in_words(counts, x.name)), x.remedy)
    FROM (VALUES
        ('other_unit', 0, 'mixed_units', '%s rows have a deadline in another unit than ' || policy.epoch_unit
            || ', and go at once or never', 'Convert those values, or leave them out with only_when.'),
        ('placeholder', 0, 'placeholder_deadline', '%s rows have a deadline like 0001-01-01 or 1970-01-01, and are due',
         format('If that stands for never, add to only_when: %s > ''1970-01-02''', coalesce(written, due.mark))),
        ('unreadable', 0, 'unreadable_deadline',
            '%s rows have text that is not ISO 8601 as their deadline, and never go',
         'Write it like 2030-01-31T10:00:00Z, or make the deadline an expression that rewrites it.'),
        ('null_guard', (counts ->> 'in_scope')::bigint / 2, 'null_guard',
            'unless is NULL for %s rows, which holds them',
         format('If NULL means no hold, write (%s) IS TRUE.', policy.unless))
    ) AS x (name, above, finding, problem, remedy)
    WHERE (counts ->> x.name)::bigint > x.above;
END
$$;

CREATE OR REPLACE FUNCTION pgttl._examine_default_partitions(context pgttl._context)
RETURNS SETOF jsonb LANGUAGE sql AS $$
    SELECT pgttl._finding('warning', 'default_partition',
        format('%s%s rows in the default partition %s are past their period, and stay', CASE WHEN x.counted = 10000
               THEN 'at least ' END, to_char(x.counted, 'FM99,990'), pgttl._name(k.partdefid)),
        format('Declare a policy on %s with the action delete.', pgttl._name(k.partdefid)))
    FROM pg_partitioned_table AS k, pgttl._query(pgttl._statement(context, $sql$
        SELECT count(*) FROM (SELECT FROM {default} AS {row} TABLESAMPLE SYSTEM ({percent}) REPEATABLE (0){and_path}
                              WHERE {lapsed} LIMIT 10000) AS lapsed$sql$, jsonb_build_object(
        'default', pgttl._name(k.partdefid),
        'percent', least(100, 1e6 / greatest(pgttl._blocks(ARRAY[k.partdefid]), 1)))
    ), clock_timestamp()) AS x (counted bigint)
    WHERE k.partrelid = ANY (pgttl._time_levels(context.policy, context.target)) AND k.partdefid <> 0 AND x.counted > 0
      AND pgttl._anchored_ids(k.partdefid) = '{}'
$$;

CREATE OR REPLACE FUNCTION pgttl._policies_on(relation regclass)
RETURNS SETOF pgttl._policies LANGUAGE sql STABLE AS $$
    SELECT * FROM pgttl._seen_policies AS p
    WHERE p.id = ANY (CAST((SELECT pgttl._anchored_ids(relation)) AS bigint[])) AND p.dropped_at IS NULL
      AND pgttl._relation(p.home, p.id) = relation
$$;

-- What one policy does to another on the same table. With two scopes they may never meet.
CREATE OR REPLACE FUNCTION pgttl._examine_pair(taker pgttl._policies, keeper pgttl._policies)
RETURNS SETOF jsonb LANGUAGE sql STABLE AS $$
    SELECT pgttl._finding(CASE WHEN taker.scope_sql <> keeper.scope_sql THEN 'info'
        ELSE 'warning' END, 'guard_bypassed',
        format('policy %L can take rows that the unless of policy %L holds', taker.name, keeper.name),
        'Give both the same unless, or use pgttl.hold, which binds every policy.')
    WHERE (pgttl._action_named(taker.action)).removes_rows AND keeper.unless IS NOT NULL
      AND taker.unless IS DISTINCT FROM keeper.unless
    UNION ALL
    SELECT pgttl._finding('warning', 'shadowed',
        format('policy %L never acts: %L takes its rows after %s, and not %s', keeper.name, taker.name,
               pgttl._period_in_words(taker.after), pgttl._period_in_words(keeper.after)),
        format('Leave those rows out of %L with only_when.', taker.name))
    WHERE (pgttl._action_named(taker.action)).removes_rows AND taker.deadline_sql = keeper.deadline_sql
      AND taker.after < keeper.after AND (taker.scope_sql IS NULL OR taker.scope_sql = keeper.scope_sql)
      AND num_nonnulls(taker.unless, taker.due_when, taker.periods, taker.keep_last) = 0
$$;

-- "both_ways" adds what other policies do to this one, which doctor says under their names.
CREATE OR REPLACE FUNCTION pgttl._examine_neighbours(context pgttl._context, both_ways boolean)
RETURNS SETOF jsonb LANGUAGE plpgsql STABLE AS $$
DECLARE
    policy CONSTANT pgttl._policies := context.policy;
    own CONSTANT regclass := (context.target).relation;
    other pgttl._policies;
BEGIN
    FOR other IN SELECT * FROM pgttl._policies_on(own) AS p WHERE p.name <> policy.name LOOP
        RETURN QUERY SELECT pgttl._examine_pair(policy, other)
                     UNION ALL SELECT pgttl._examine_pair(other, policy) WHERE both_ways;
    END LOOP;
    RETURN QUERY
    WITH takers (taker, relation) AS (
        SELECT policy, own UNION ALL
        SELECT p, root FROM pgttl._upstream(own) AS root, pgttl._policies_on(root) AS p
        WHERE both_ways AND policy.unless IS NOT NULL AND p.name <> policy.name)
    SELECT DISTINCT pgttl._finding('warning', 'guard_bypassed',
        format('the deletes of policy %L reach %s, and can take rows that the unless of policy %L holds',
               (t.taker).name, r.child, keeper.name), 'Use pgttl.hold, which also stops cascades and children.')
    FROM takers AS t,
         unnest(pgttl._declared_references(t.taker, t.relation) || pgttl._implied_references(t.taker, t.relation)) AS r,
         pgttl._policies_on(r.child) AS keeper
    WHERE (pgttl._action_named((t.taker).action)).may_cascade AND r.cleared IS NULL AND keeper.unless IS NOT NULL
      AND policy.name IN ((t.taker).name, keeper.name);
END
$$;

-- Foreign keys that will block or be cleared, and large objects that will be left behind.
CREATE OR REPLACE FUNCTION pgttl._examine_references(context pgttl._context)
RETURNS SETOF jsonb LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN k.confdeltype IN ('n', 'd')
        THEN pgttl._finding('info', 'cleared_reference',
            format('deleting from %s changes rows of %s, unaudited, through %I', parent::regclass, child, k.conname),
            'To have that in the audit, list the column in set_null.')
        -- A child with a policy of its own may be gone in time.
        ELSE pgttl._finding(CASE WHEN pgttl._anchored_ids(child) = '{}' THEN 'warning' ELSE 'info' END, 'blocking_key',
            format('a row of %s cannot go while %s refers to it through %I', parent::regclass, child, k.conname),
            format('List %s in children, or its column in set_null; or keep such rows with unless.', child)) END
    FROM unnest((context.target).relation::oid || pgttl._child_tables(context.policy)) AS parent,
         pgttl._incoming_keys(parent) AS k, CAST(k.conrelid AS regclass) AS child
    WHERE (context.action).removes_rows AND k.confdeltype <> 'c' AND (k.confdeltype IN ('n', 'd') OR child <> parent)
      AND child <> (context.target).relation
      -- A table that the policy lists or reads has been thought of.
      AND NOT EXISTS (SELECT FROM pgttl._bindings(context.policy) AS b WHERE b.name = pgttl._name_parts(child))
    UNION ALL
    SELECT pgttl._finding(CASE a.atttypid WHEN 'oid'::regtype THEN 'info' ELSE 'warning' END, 'large_objects',
        format('if %I names large objects, they stay when their rows go', a.attname),
        'Give the table a lo_manage trigger, from the extension lo, or run vacuumlo.')
    FROM pg_attribute AS a
    WHERE (context.action).removes_rows AND a.attrelid = (context.target).relation AND a.attnum > 0
        AND NOT a.attisdropped
      AND (a.atttypid = 'oid'::regtype OR (a.atttypid >= 16384 AND pgttl._base_type(a.atttypid) = 'oid'::regtype))
      AND NOT EXISTS (SELECT FROM pg_trigger AS g JOIN pg_proc AS f ON f.oid = g.tgfoid
                      WHERE g.tgrelid = a.attrelid AND (f.proname = 'lo_manage' OR f.prosrc ~ 'lo_unlink'))
$$;

CREATE OR REPLACE FUNCTION pgttl._examine_mistakes(context pgttl._context, both_ways boolean)
RETURNS SETOF jsonb LANGUAGE sql AS $$
    SELECT pgttl._examine_data(context)
    UNION ALL SELECT pgttl._examine_default_partitions(context) WHERE (context.action).takes_partitions
    UNION ALL SELECT pgttl._examine_neighbours(context, both_ways)
    UNION ALL SELECT pgttl._examine_references(context)
$$;
