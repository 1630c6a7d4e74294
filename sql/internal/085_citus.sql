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

-- Sets one of Citus's settings for this transaction, if Citus is there. Returns the old value.
CREATE OR REPLACE FUNCTION pgttl._set_citus(setting text, new_value text)
RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    old_value text;
BEGIN
    IF to_regclass('pg_catalog.pg_dist_partition') IS NOT NULL THEN
        old_value := current_setting('citus.' || setting);
        PERFORM set_config('citus.' || setting, new_value, true);
    END IF;
    RETURN old_value;
END
$$;

-- The functions that a due test can call, which the workers need too; each after those it calls.
CREATE OR REPLACE FUNCTION pgttl._worker_functions()
RETURNS regproc[] LANGUAGE sql STABLE AS $$
    SELECT '{pgttl._plus_far, pgttl.plus, pgttl._from_local, pgttl._from_date, pgttl._from_epoch,
             pgttl._to_epoch, pgttl._cutoff, pgttl._from_iso}'::regproc[]
$$;

CREATE OR REPLACE FUNCTION pgttl._workers_lack_functions()
RETURNS boolean LANGUAGE plpgsql STABLE AS $$
DECLARE
    lacking boolean;
BEGIN
    EXECUTE format('SELECT NOT ARRAY(SELECT objid FROM %s WHERE classid = $1) @> $2',
                   to_regclass('pg_catalog.pg_dist_object'))
    INTO lacking USING 'pg_catalog.pg_proc'::regclass::oid, pgttl._worker_functions()::oid[];
    RETURN lacking;
END
$$;

-- Copies those functions to the workers. That changes nothing else, so anyone may call it.
CREATE OR REPLACE FUNCTION pgttl._send_functions()
RETURNS void LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
DECLARE
    propagation CONSTANT text := pgttl._set_citus('enable_ddl_propagation', 'on');
    routine regproc;
BEGIN
    IF propagation IS NOT NULL THEN
        PERFORM pgttl._allow_citus_ddl();
        FOREACH routine IN ARRAY pgttl._worker_functions() LOOP
            EXECUTE pg_get_functiondef(routine);
        END LOOP;
        PERFORM pgttl._set_citus('enable_ddl_propagation', propagation);
    END IF;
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
         'Leave out capture, and do not change the key.'),
        (pgttl._workers_lack_functions(), 'calling functions that its workers lack',
         'Call pgttl.create_policy again with the same arguments.')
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

-- Citus will not give a table's size in a transaction that has run DDL on it, so rows stand in.
CREATE OR REPLACE FUNCTION pgttl._has_few_rows(relation regclass)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    counted bigint;
BEGIN
    EXECUTE format('SELECT count(*) FROM (SELECT 1 FROM %s LIMIT 50001) AS x', pgttl._name(relation))
    INTO counted;
    RETURN counted <= 50000;
END
$$;

-- Citus refuses DDL once a transaction has reached shards in parallel, or in its own process.
CREATE OR REPLACE FUNCTION pgttl._allow_citus_ddl()
RETURNS void LANGUAGE sql AS $$
    SELECT pgttl._set_citus('multi_shard_modify_mode', 'sequential'),
           pgttl._set_citus('enable_local_execution', 'off');
$$;

-- Has the workers give way in a lock conflict too. Citus passes on only SET LOCAL statements.
CREATE OR REPLACE FUNCTION pgttl._share_lock_timeout(lock_wait text)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    propagation CONSTANT text := pgttl._set_citus('propagate_set_commands', 'local');
    own_wait CONSTANT text := current_setting('lock_timeout');
BEGIN
    EXECUTE format('SET LOCAL lock_timeout = %L', lock_wait);
    PERFORM pgttl._set_citus('propagate_set_commands', propagation);
    PERFORM set_config('lock_timeout', own_wait, true);
END
$$;
