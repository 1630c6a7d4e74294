-- From create_policy's arguments to a policy's row, refusing what cannot be meant.

CREATE OR REPLACE FUNCTION pgttl._check_table(relation regclass)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    c pg_catalog.pg_class;
BEGIN
    SELECT * INTO c FROM pg_catalog.pg_class AS x WHERE x.oid = relation;
    PERFORM pgttl._refuse(NOT FOUND, '42P01', 'no table was given', 'Pass the name of a table.');
    PERFORM pgttl._refuse(x.wrong, x.code, format('%s %s', pgttl._name(relation), x.problem), x.fix)
    FROM (VALUES
        (c.relkind IN ('v', 'm'), '42809', 'is a view, and has no rows of its own to expire',
         'Declare the policy on the table under it.'),
        (c.relkind = 'f', '42809',
         'is a foreign table, whose rows cannot be locked and audited in one transaction',
         'Declare the policy in the database that holds the rows.'),
        (c.relkind NOT IN ('r', 'p'), '42809', 'is not a table', 'Pass the name of a table.'),
        (c.relpersistence = 't', '42809', 'is a temporary table, which no driver can see',
         'Use an ordinary or unlogged table.'),
        (c.oid < 16384 OR (c.relnamespace = 'pgttl'::regnamespace AND starts_with(c.relname, '_')),
         '42809', 'belongs to PostgreSQL or to pgttl', 'The audit trims itself: see audit_keep.'),
        (NOT pgttl._owns_table(relation), '42501', format('is not owned by role %I', current_user),
         format('Do this as its owner, %s.', c.relowner::regrole))
    ) AS x (wrong, code, problem, fix);
END
$$;

CREATE OR REPLACE FUNCTION pgttl._check_name(what text, name text)
RETURNS void LANGUAGE sql AS $$
    SELECT pgttl._refuse((octet_length(name) BETWEEN 1 AND 200) IS NOT TRUE, '22023',
        format('the name of a %s must have 1 to 200 bytes', what), 'Choose another name.')
$$;

CREATE OR REPLACE FUNCTION pgttl._check_arguments(p pgttl._policies)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgttl._check_name('policy', p.name);
    PERFORM pgttl._refuse(true, '54000', format('%s is longer than 8,192 bytes', x.label),
                          'Move the logic into a function, and call that.')
    FROM (VALUES ('deadline', p.deadline), ('only_when', p.only_when), ('unless', p.unless),
                 ('changes', p.changes), ('routine', p.routine)) AS x (label, given)
    WHERE octet_length(x.given) > 8192;
    PERFORM pgttl._refuse(true, '22023', format('%s cannot be %L', x.label, left(x.given, 100)),
                          format('Use one of: %s.', array_to_string(x.allowed, ', ')))
    FROM (VALUES ('action', p.action, '{delete,update,archive,call,drop_partition}'::text[]),
                 ('audit', p.audit, '{keys,counts}'), ('wake', coalesce(p.wake, 'poll'), '{notify,poll}'),
                 ('index', p.index, '{auto,reuse,none}'),
                 ('epoch_unit', coalesce(p.epoch_unit, 's'), '{s,ms,us,ns}')) AS x (label, given, allowed)
    WHERE (x.given = ANY (x.allowed)) IS NOT TRUE;
    PERFORM pgttl._refuse(true, '22023',
        CASE WHEN x.given THEN format('%s is given, but the action is %L', x.label, p.action)
             ELSE format('the action %L needs %s', x.action, x.label) END,
        format('Pass action => %L and %s together.', x.action, x.label))
    FROM (VALUES ('changes', p.changes IS NOT NULL, 'update'),
                 ('archive_to', p.archive_to IS NOT NULL, 'archive'),
                 ('routine', p.routine IS NOT NULL, 'call')) AS x (label, given, action)
    WHERE x.given <> (p.action = x.action);
    PERFORM pgttl._refuse(x.wrong, '22023', x.problem, x.fix)
    FROM (VALUES
        (p.deadline IS NULL, 'no deadline was given', 'Pass the name of a column, or an expression.'),
        (least(date_part('year', p.after), date_part('month', p.after), date_part('day', p.after),
               date_part('hour', p.after), date_part('minute', p.after), date_part('second', p.after)) < 0,
         format('after is %L, which has a negative field', p.after),
         'It is added to the deadline: pass a period like ''90 days''.'),
        (p.after > '5000 years', 'after is longer than 5,000 years',
         'To keep rows for good, declare no policy.'),
        (cardinality(p.capture) > 50, 'capture has more than 50 columns',
         'To keep whole rows, use action => ''archive''.'),
        (p.action = 'drop_partition' AND (num_nonnulls(p.only_when, p.unless) > 0 OR p.capture <> '{}'),
         'drop_partition drops whole partitions, so it takes no only_when, unless or capture',
         'Leave them out, or use action => ''delete''.')
    ) AS x (wrong, problem, fix);
    IF p.time_zone IS NOT NULL THEN
        PERFORM pgttl._check_zone(p.time_zone);
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION pgttl._has_column(relation regclass, column_name text)
RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT EXISTS (SELECT FROM pg_catalog.pg_attribute AS a
                   WHERE a.attrelid = relation AND a.attname::text = column_name AND a.attnum > 0
                     AND NOT a.attisdropped)
$$;

CREATE OR REPLACE FUNCTION pgttl._check_columns(label text, relation regclass, names text[])
RETURNS void LANGUAGE sql AS $$
    SELECT pgttl._refuse(true, '42703',
        format('%s names %L, which is not a column of %s', label, left(n, 100), pgttl._name(relation)),
        'Give each column''s exact name, without quotes.')
    FROM unnest(names) AS n WHERE NOT pgttl._has_column(relation, n)
$$;

-- Fills in deadline_type, and deadline_sql as the user wrote it.
CREATE OR REPLACE FUNCTION pgttl._compile_deadline(p pgttl._policies, relation regclass, from_sql text)
RETURNS pgttl._policies LANGUAGE plpgsql AS $$
DECLARE
    written CONSTANT text := CASE WHEN pgttl._has_column(relation, p.deadline)
                                  THEN quote_ident(p.deadline) ELSE p.deadline END;
    found_type CONSTANT regtype := pgttl._expression_type(p.search_path, 'deadline', written, from_sql,
        format('Give the exact name of a column of %s, or one expression over its row.', p.table_name));
    is_text CONSTANT boolean := (SELECT y.typcategory = 'S' FROM pg_catalog.pg_type AS y WHERE y.oid = found_type);
    is_number boolean;
BEGIN
    p.deadline_sql := format(E'(%s\n)', written);
    p.deadline_type := CASE
        WHEN is_text OR found_type = 'timestamptz'::regtype THEN 'timestamptz'
        WHEN found_type = 'timestamp'::regtype THEN 'timestamp'
        WHEN found_type = 'date'::regtype THEN 'date'
        WHEN found_type = ANY ('{int2,int4,int8}'::regtype[]) THEN 'bigint'
        WHEN found_type = ANY ('{float4,float8}'::regtype[]) THEN 'float8'
        WHEN found_type = 'numeric'::regtype THEN 'numeric' END;
    is_number := p.deadline_type IN ('bigint', 'float8', 'numeric');
    PERFORM pgttl._refuse(x.wrong, '22023',
        format('the deadline''s type is %s, which %s', found_type, x.problem), x.fix)
    FROM (VALUES
        (p.deadline_type IS NULL, 'is not a time',
         'Use a timestamp, a date, an epoch number or ISO 8601 text. Take text out of JSON with ->>.'),
        (p.deadline_type IN ('timestamp', 'date') AND p.time_zone IS NULL, 'needs a time_zone',
         'Pass the zone that the values are written in, like time_zone => ''UTC''.'),
        (is_number AND p.epoch_unit IS NULL, 'needs an epoch_unit',
         'Pass epoch_unit => ''s'', ''ms'', ''us'' or ''ns''.'),
        (NOT is_number AND p.epoch_unit IS NOT NULL, 'takes no epoch_unit',
         'Leave epoch_unit out, or make the deadline a number.')
    ) AS x (wrong, problem, fix);
    IF is_text THEN
        p.deadline_sql := format('(pgttl._from_iso(CAST(%s AS pg_catalog.text), %L))', p.deadline_sql,
                                 coalesce(p.time_zone, 'UTC'));
    ELSIF p.deadline_type NOT IN ('timestamp', 'date') AND p.time_zone IS NOT NULL THEN
        RAISE NOTICE 'time_zone is ignored: a deadline of type % is an instant already', found_type;
        p.time_zone := NULL;
    END IF;
    RETURN p;
END
$$;

-- Binds one expression. Words that are declared again keep the meaning that they were bound to:
-- "kept" is that bound text, or NULL.
CREATE OR REPLACE FUNCTION pgttl._bind_again(
    p pgttl._policies, relation regclass, label text, written text, kept text
)
RETURNS pgttl._reading LANGUAGE plpgsql AS $$
DECLARE
    today CONSTANT pgttl._reading := pgttl._bind(p, relation, label, written, p.search_path);
    earlier CONSTANT pgttl._reading := pgttl._bind(p, relation, label, kept, 'pg_temp');
BEGIN
    IF earlier.rendered <> today.rendered THEN
        RAISE WARNING '% of policy % would be read differently today, and keeps the meaning that it had',
            label, quote_literal(p.name)
            USING HINT = 'To change its meaning, change its words: qualify each column with its table.';
    END IF;
    RETURN CASE WHEN kept IS NULL THEN today ELSE earlier END;
END
$$;

-- A virtual column can be in no index, trigger condition or statistics object.
CREATE OR REPLACE FUNCTION pgttl._check_not_virtual(relation regclass, names text[])
RETURNS void LANGUAGE sql AS $$
    SELECT pgttl._refuse(true, '0A000', format('%I is a virtual generated column, which a policy cannot use', a.attname),
        format('Use its expression, %s, or make the column STORED.', pg_get_expr(d.adbin, d.adrelid)))
    FROM pg_attribute AS a JOIN pg_attrdef AS d ON d.adrelid = a.attrelid AND d.adnum = a.attnum
    WHERE a.attrelid = relation AND a.attname = ANY (names) AND a.attgenerated = 'v'
$$;

-- "earlier" is the same policy as it is stored, if its names still mean what they did.
CREATE OR REPLACE FUNCTION pgttl._compile(p pgttl._policies, relation regclass, earlier pgttl._policies)
RETURNS pgttl._policies LANGUAGE plpgsql AS $$
DECLARE
    from_sql CONSTANT text := format('%s AS %I', p.table_name, p.row_name);
    deadline pgttl._reading;
    scope pgttl._reading;
    guard pgttl._reading;
    changes pgttl._reading;
    rendered text[];
    key_columns text[];
BEGIN
    p := pgttl._compile_deadline(p, relation, from_sql);
    PERFORM pgttl._check_condition(p.search_path, 'only_when', p.only_when, from_sql);
    PERFORM pgttl._check_condition(p.search_path, 'unless', p.unless, from_sql);
    PERFORM pgttl._check_changes(p.search_path, p.changes, from_sql);
    PERFORM pgttl._check_columns('capture', relation, p.capture);
    p.routine := pgttl._find_routine(p.search_path, p.routine, relation);

    deadline := pgttl._bind(p, relation, 'deadline', p.deadline_sql, p.search_path);
    scope := pgttl._bind(p, relation, 'only_when', p.only_when, p.search_path);
    guard := pgttl._bind_again(p, relation, 'unless', p.unless,
                               CASE WHEN earlier.unless = p.unless THEN earlier.unless_sql END);
    changes := pgttl._bind_again(p, relation, 'changes', p.changes,
                                 CASE WHEN earlier.changes = p.changes THEN earlier.changes_sql END);
    PERFORM pgttl._check_not_virtual(
        relation, deadline.columns || scope.columns || guard.columns || changes.columns || p.capture);
    p.deadline_sql := deadline.rendered;
    p.scope_sql := scope.rendered;
    rendered := pgttl._render(p, relation, '');
    p.deadline_sql := rendered[1];
    p.scope_sql := rendered[2];
    PERFORM pgttl._refuse(
        cardinality(pgttl._render(jsonb_populate_record(p, '{"scope_sql": null}'), relation, '')) = 2,
        '22023', 'the deadline names no column, so every row would fall due at once',
        'Pass a column''s name without inner quotes.');
    p := pgttl._take_readings(p, rendered[3:], guard, changes,
                              deadline.bindings || scope.bindings || pgttl._called_bindings(p, relation));
    PERFORM pgttl._refuse(cardinality(p.used_columns) > 100, '54000', 'the policy uses more than 100 columns',
                          'Use action => ''call'' with a function.');
    p.used_types := pgttl._column_types(relation, p.used_columns);
    p.assigned_columns := ARRAY(
        SELECT c FROM unnest(p.used_columns) AS c WHERE pgttl._assigns(p.search_path, p.changes, from_sql, c));
    PERFORM pgttl._refuse(
        p.action = 'update' AND NOT p.assigned_columns && rendered[3:] AND NOT EXISTS (
            SELECT FROM pg_catalog.pg_attribute AS a
            WHERE a.attrelid = relation AND a.attname = ANY (rendered[3:]) AND a.attgenerated <> ''),
        '22023', 'changes touch neither the deadline nor only_when, so the row would stay due for ever',
        'Add an only_when that the change makes false, or set the deadline to NULL or a later time.');

    key_columns := (SELECT k.names FROM pgttl._unique_keys(relation) AS k (names) LIMIT 1);
    PERFORM pgttl._refuse(p.audit = 'counts' AND p.capture && key_columns, '22023',
        'audit => ''counts'' records no key, but capture names a key column', 'Take it out of capture.');
    IF key_columns IS NULL AND p.audit = 'keys' AND p.action <> 'drop_partition' THEN
        RAISE NOTICE '% has no primary key, so the audit will hold counts', p.table_name
            USING HINT = 'Name columns in capture to record them.';
        p.audit := 'counts';
    END IF;

    IF p.action = 'drop_partition' THEN
        p.index := 'none';
    END IF;
    IF p.index = 'none' OR (p.wake IS NULL AND pgttl._is_distributed(relation)) THEN
        p.wake := 'poll';
    ELSIF p.wake IS NULL AND current_setting('max_prepared_transactions') <> '0' THEN
        RAISE NOTICE 'the policy will poll, since PREPARE TRANSACTION fails after a trigger has notified'
            USING HINT = 'If no prepared transaction writes to this table, pass wake => ''notify''.';
        p.wake := 'poll';
    END IF;
    p.wake := coalesce(p.wake, 'notify');
    RETURN p;
END
$$;

-- Plans the real statements, so that a missing right shows now and not at the first deadline.
CREATE OR REPLACE FUNCTION pgttl._check_statements(p pgttl._policies, t pgttl._target)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgttl._explain_one(p.action, pgttl._change_sql(p, t, NULL), false, t.relation);
EXCEPTION
    WHEN object_not_in_prerequisite_state THEN
        RAISE WARNING 'the policy will fail until this is put right: %', SQLERRM;
    WHEN OTHERS THEN
        PERFORM pgttl._refuse_expression('the policy''s statement', SQLSTATE, SQLERRM,
            format('Role %I must be able to run it, with no row hidden by row security.', current_user));
END
$$;
