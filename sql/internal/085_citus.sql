-- Citus offers no ctid and no row lock across shards, so there a batch is picked by key.
-- Everything after the pick is the same as on one server.

CREATE OR REPLACE FUNCTION pgttl._is_distributed(relation regclass)
RETURNS boolean LANGUAGE plpgsql STABLE AS $$
DECLARE
    distributed boolean := false;
BEGIN
    IF to_regclass('pg_catalog.pg_dist_partition') IS NOT NULL THEN
        EXECUTE format('SELECT EXISTS (SELECT FROM %s WHERE logicalrelid = $1)',
                       'pg_catalog.pg_dist_partition'::text)
        INTO distributed USING relation;
    END IF;
    RETURN distributed;
END
$$;

CREATE OR REPLACE FUNCTION pgttl._check_distributed(p pgttl._policies, t pgttl._target)
RETURNS void LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM pgttl._refuse(c.wrong, '55000',
        format('%s is a Citus table, which does not allow %s', t.name, c.what), c.fix)
    FROM (VALUES
        (p.action NOT IN ('delete', 'update'), format('action => %L', p.action),
         'Declare the policy with the action delete or update.'),
        (p.wake <> 'poll', 'the triggers of wake => ''notify''',
         'Declare the policy with wake => ''poll''.'),
        (p.index = 'none', 'the heap sweep of index => ''none''',
         'Declare the policy with an index.'),
        (p.unless IS NOT NULL, 'the row locks that make "unless" safe',
         'Keep the hold in a column of the table, and use only_when.'),
        (t.key_columns IS NULL, 'finding rows without a key',
         'Add a primary key, or a unique key on NOT NULL columns.'),
        (pgttl._reads_first(p, t), 'the row locks that reading values before an update needs',
         'Leave out capture, and do not change the key.')
    ) AS c (wrong, what, fix);
END
$$;

CREATE OR REPLACE FUNCTION pgttl._key_locator_sql(t pgttl._target)
RETURNS text LANGUAGE sql STABLE AS $$
    SELECT format('(jsonb_build_array(%s)::text COLLATE "C")', pgttl._list(t.key_columns, '%I::text'))
$$;

CREATE OR REPLACE FUNCTION pgttl._key_rows_sql(t pgttl._target)
RETURNS text LANGUAGE sql STABLE AS $$
    SELECT format('(%s) IN (SELECT %s FROM unnest($4) AS picked)', pgttl._list(t.key_columns, '%I'),
        (SELECT string_agg(format('CAST(picked::jsonb ->> %s AS %s)', k.place - 1, k.type_name), ', '
                           ORDER BY k.place)
         FROM unnest(t.key_types) WITH ORDINALITY AS k (type_name, place)))
$$;

CREATE OR REPLACE FUNCTION pgttl._distributed_size(relation regclass)
RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    bytes bigint;
BEGIN
    EXECUTE format('SELECT %s($1)', to_regproc('pg_catalog.citus_relation_size'))
    INTO bytes USING relation;
    RETURN bytes;
END
$$;
