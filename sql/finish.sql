-- Runs last, in every install and upgrade: clears away old routines, and sets every privilege.

DO $$
DECLARE
    private CONSTANT text := 'Private to pgttl.';
    -- Every routine of this release was written by this transaction, as this one was.
    this_install CONSTANT xid := (SELECT f.xmin FROM pg_proc AS f WHERE f.oid = 'pgttl.version'::regproc);
    restricted CONSTANT name[] := '{_set_gate,_set_promise,_make_home,_on_batch,_uninstall}';
    x record;
BEGIN
    -- CREATE OR REPLACE with one more argument leaves the old overload behind.
    FOR x IN
        SELECT f.oid::regprocedure AS routine FROM pg_proc AS f
        WHERE f.pronamespace = 'pgttl'::regnamespace AND f.xmin <> this_install
          AND (obj_description(f.oid, 'pg_proc') = private
               OR f.proname IN (SELECT n.proname FROM pg_proc AS n
                                WHERE n.pronamespace = f.pronamespace AND n.xmin = this_install))
        ORDER BY f.oid DESC
    LOOP
        EXECUTE format('DROP ROUTINE %s', x.routine);
    END LOOP;

    FOR x IN
        SELECT f.oid::regprocedure AS routine, f.proname, f.proacl, f.proowner FROM pg_proc AS f
        WHERE f.pronamespace = 'pgttl'::regnamespace AND f.xmin = this_install
    LOOP
        IF x.proname = ANY (restricted) THEN
            PERFORM pgttl._strip_grants('ROUTINE ' || x.routine,
                                        coalesce(x.proacl, acldefault('f', x.proowner)), x.proowner);
        ELSE
            EXECUTE format('GRANT EXECUTE ON ROUTINE %s TO PUBLIC', x.routine);
        END IF;
        IF starts_with(x.proname, '_') THEN
            EXECUTE format('COMMENT ON ROUTINE %s IS %L', x.routine, private);
        END IF;
        IF x.proname IN ('_declare', '_define_live_view', '_refresh_live_views', 'fingerprint') THEN
            EXECUTE format('ALTER ROUTINE %s %s', x.routine, pgttl._pinned_settings());
        END IF;
    END LOOP;

    -- An object with no comment yet is new, and has only the grants of ALTER DEFAULT PRIVILEGES.
    FOR x IN
        SELECT CASE c.relkind WHEN 'r' THEN 'TABLE ' WHEN 'v' THEN 'VIEW ' ELSE 'SEQUENCE ' END
                   || c.oid::regclass AS object_sql, c.relacl AS acl, c.relowner AS owner_id
        FROM pg_class AS c
        WHERE c.relnamespace = 'pgttl'::regnamespace AND c.relkind IN ('r', 'v', 'S')
          AND starts_with(c.relname, '_') AND obj_description(c.oid, 'pg_class') IS NULL
    LOOP
        PERFORM pgttl._strip_grants(replace(x.object_sql, 'VIEW ', 'TABLE '), x.acl, x.owner_id);
        EXECUTE format('COMMENT ON %s IS %L', x.object_sql, private);
    END LOOP;
    PERFORM pgttl._strip_grants('SCHEMA pgttl', n.nspacl, n.nspowner)
    FROM pg_namespace AS n WHERE n.nspname = 'pgttl' AND obj_description(n.oid, 'pg_namespace') IS NULL;

    -- The columns of a policy that its owner writes: never its id, and its home only once.
    EXECUTE (SELECT format('GRANT INSERT (home, %1$s), UPDATE (%1$s) ON pgttl._own_policies TO PUBLIC',
                           string_agg(quote_ident(a.attname), ', '))
             FROM pg_attribute AS a
             WHERE a.attrelid = 'pgttl._own_policies'::regclass AND a.attname NOT IN ('id', 'home', 'dropped_at'));

    -- An extension's tables are dumped only if marked, and marking fails in a plain install.
    FOR x IN
        SELECT c.oid FROM pg_class AS c, pg_extension AS e
        WHERE e.extname = 'pgttl' AND c.relnamespace = 'pgttl'::regnamespace AND c.relkind IN ('r', 'S')
          AND starts_with(c.relname, '_')
          AND c.relname NOT IN ('_migrations', '_installed', '_levels', '_drivers', '_requests', '_promise')
    LOOP
        PERFORM pg_extension_config_dump(x.oid, '');
    END LOOP;
END
$$;

COMMENT ON SCHEMA pgttl IS 'Row expiry and retention.';

-- Each of these views shows a role only what its levels allow, so a role with none sees nothing.
GRANT USAGE ON SCHEMA pgttl TO public;
GRANT SELECT ON
pgttl.policies, pgttl.status, pgttl.audit, pgttl.batches, pgttl.failures, pgttl.events,
pgttl.subscriptions, pgttl._own_policies, pgttl._seen_policies, pgttl._settings_in_force,
pgttl._health, pgttl._roster, pgttl._claimable_subscriptions, pgttl._migrations, pgttl._installed,
pgttl._promise
TO public;
GRANT SELECT, UPDATE (dropped_at) ON pgttl._droppable_policies TO public;
GRANT SELECT, INSERT, UPDATE, DELETE ON
pgttl._own_settings, pgttl._own_progress, pgttl._own_failures, pgttl._own_drivers
TO public;
GRANT SELECT,
INSERT (policy_id, settled_at, duration, row_count, action, reason, key_columns, keys, data)
ON pgttl._own_batches TO public;
GRANT SELECT, INSERT (name, home, policy, emit_deletes), UPDATE (emit_deletes), DELETE
ON pgttl._own_subscriptions TO public;
GRANT SELECT, UPDATE (receipt, attempts, available_at, last_error), DELETE
ON pgttl._claimable_events TO public;
GRANT SELECT, INSERT (subject_id, operation) ON pgttl._allowed_requests TO public;

SELECT pgttl._share_homes();
SELECT pgttl._send_functions();
