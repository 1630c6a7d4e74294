-- Who may see and change which rows of pgttl's tables. Other roles reach the tables only through
-- these views, whose conditions are evaluated as the role that uses them. They have all
-- the columns of their tables, whatever a migration adds.
-- sqlfluff:exclude_rules:AM04

CREATE OR REPLACE FUNCTION pgttl._is_installer(who name DEFAULT current_user)
RETURNS boolean LANGUAGE sql STABLE
RETURN has_schema_privilege(who, 'pgttl', 'CREATE');

CREATE OR REPLACE FUNCTION pgttl._has_level(level_name text, who name DEFAULT current_user)
RETURNS boolean LANGUAGE sql STABLE
RETURN pgttl._is_installer(who)
OR has_column_privilege(who, 'pgttl._levels'::regclass, level_name, 'REFERENCES');

CREATE OR REPLACE FUNCTION pgttl._owns(home text, who name DEFAULT current_user)
RETURNS boolean LANGUAGE sql STABLE
RETURN pgttl._is_installer(who) OR (
    pgttl._has_level('owner', who)
    AND coalesce(has_schema_privilege(who, to_regnamespace(home), 'CREATE'), FALSE)
);

-- The role that the session acts as, outside any SECURITY DEFINER routine.
CREATE OR REPLACE FUNCTION pgttl._session_role()
RETURNS name LANGUAGE sql STABLE
RETURN coalesce(nullif(current_setting('role'), 'none')::name, session_user);

CREATE OR REPLACE FUNCTION pgttl._may_drive(home text, who name DEFAULT current_user)
RETURNS boolean LANGUAGE sql STABLE
RETURN pgttl._has_level('driver', who) OR pgttl._owns(home, who);

CREATE OR REPLACE FUNCTION pgttl._may_watch(home text)
RETURNS boolean LANGUAGE sql STABLE
RETURN pgttl._has_level('monitor') OR pgttl._may_drive(home);

CREATE OR REPLACE FUNCTION pgttl._require_level(level_name text, purpose text)
RETURNS void LANGUAGE sql AS $$
    SELECT pgttl._refuse(NOT pgttl._has_level(level_name), '42501',
        format('role %I may not %s', current_user, purpose),
        format('As the role that installed pgttl: SELECT pgttl.grant_access(%L, %L);',
               current_user, level_name))
$$;

-- A policy's table. Neither a name nor an OID is an identity: a name can be reused, and a dump
-- writes a dropped table's OID as a number. A statistics object follows the table through renames
-- and restores, and goes with it without CASCADE.
CREATE OR REPLACE FUNCTION pgttl._relation(home text, policy_id bigint)
RETURNS regclass LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (SELECT s.stxrelid FROM pg_catalog.pg_statistic_ext AS s
            WHERE s.stxname = ('table_' || policy_id)::name
              AND s.stxnamespace = pg_catalog.to_regnamespace(home));
END
$$;

CREATE OR REPLACE FUNCTION pgttl._owns_table(relation regclass)
RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM pg_catalog.pg_class AS c
                   WHERE c.oid = relation AND pg_catalog.pg_has_role(c.relowner, 'USAGE'));
END
$$;

-- Could the current role make the policy's change itself, to any row of the table?
CREATE OR REPLACE FUNCTION pgttl._could_change(relation regclass, action text, assigned text[])
RETURNS boolean LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT has_any_column_privilege(relation, 'SELECT') AND NOT row_security_active(relation)
       AND (action = 'update' OR has_table_privilege(relation, 'DELETE'))
       AND (action <> 'call' OR has_table_privilege(relation, 'UPDATE'))
       AND NOT EXISTS (SELECT FROM pg_attribute AS a
                       WHERE a.attrelid = relation AND a.attname = ANY (assigned)
                         AND NOT has_column_privilege(relation, a.attnum, 'UPDATE'))
$$;

CREATE OR REPLACE VIEW pgttl._own_policies WITH (security_barrier, check_option = cascaded) AS
SELECT * FROM pgttl._policies
WHERE pgttl._owns(home);

-- A table's owner may drop any policy on it, which matters once the table has changed hands.
CREATE OR REPLACE VIEW pgttl._droppable_policies WITH (security_barrier) AS
SELECT
    id,
    dropped_at
FROM pgttl._policies
WHERE
    pgttl._owns(home)
    OR (pgttl._has_level('owner') AND pgttl._owns_table(pgttl._relation(home, id)));

CREATE OR REPLACE VIEW pgttl._seen_policies WITH (security_barrier) AS
SELECT * FROM pgttl._policies
WHERE
    pgttl._may_watch(home)
    OR pgttl._owns_table(pgttl._relation(home, id))
    OR (
        pgttl._has_level('user')
        AND has_any_column_privilege(pgttl._relation(home, id), 'SELECT')
    );

CREATE OR REPLACE VIEW pgttl._own_settings WITH (security_barrier, check_option = cascaded) AS
SELECT * FROM pgttl._settings AS x
WHERE
    pgttl._is_installer()
    OR EXISTS (
        SELECT FROM pgttl._policies AS p
        WHERE p.id = x.policy_id AND pgttl._owns(p.home)
    );

CREATE OR REPLACE VIEW pgttl._own_progress WITH (security_barrier, check_option = cascaded) AS
SELECT * FROM pgttl._progress AS x
WHERE EXISTS (
    SELECT FROM pgttl._policies AS p
    WHERE p.id = x.policy_id AND pgttl._owns(p.home)
);

CREATE OR REPLACE VIEW pgttl._own_failures WITH (security_barrier, check_option = cascaded) AS
SELECT * FROM pgttl._failures AS x
WHERE EXISTS (
    SELECT FROM pgttl._policies AS p
    WHERE p.id = x.policy_id AND pgttl._owns(p.home)
);

CREATE OR REPLACE VIEW pgttl._own_batches WITH (security_barrier, check_option = cascaded) AS
SELECT * FROM pgttl._batches AS x
WHERE EXISTS (
    SELECT FROM pgttl._policies AS p
    WHERE p.id = x.policy_id AND pgttl._owns(p.home)
);

CREATE OR REPLACE VIEW pgttl._own_subscriptions WITH (security_barrier, check_option = cascaded) AS
SELECT * FROM pgttl._subscriptions
WHERE pgttl._owns(home);

CREATE OR REPLACE VIEW pgttl._claimable_subscriptions WITH (security_barrier) AS
SELECT * FROM pgttl._subscriptions
WHERE pgttl._has_level('user') OR pgttl._owns(home);

-- Row security would do this too, but fails pg_dump for a role that only reads all data.
CREATE OR REPLACE VIEW pgttl._claimable_events WITH (security_barrier) AS
SELECT * FROM pgttl._events AS e
WHERE EXISTS (
    SELECT FROM pgttl._claimable_subscriptions AS s
    WHERE s.id = e.subscription_id
);

CREATE OR REPLACE VIEW pgttl._own_drivers WITH (security_barrier, check_option = cascaded) AS
SELECT * FROM pgttl._drivers
WHERE pgttl._has_level('driver');

CREATE OR REPLACE FUNCTION pgttl._may_request(policy_id bigint, operation text)
RETURNS boolean LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    p pgttl._policies;
    relation regclass;
BEGIN
    SELECT * INTO p FROM pgttl._seen_policies AS s WHERE s.id = policy_id;
    relation := pgttl._relation(p.home, p.id);
    RETURN p.id IS NOT NULL AND coalesce(CASE operation
        WHEN 'drive' THEN pgttl._may_drive(p.home)
        WHEN 'own' THEN pgttl._owns(p.home) OR pgttl._owns_table(relation)
        WHEN 'expire' THEN (pgttl._owns(p.home) OR pgttl._has_level('user'))
            AND (relation IS NULL OR pgttl._could_change(relation, p.action, p.assigned_columns))
    END, false);
END
$$;

CREATE OR REPLACE VIEW pgttl._allowed_requests WITH (security_barrier, check_option = cascaded) AS
SELECT
    r.ctid AS slot,
    r.subject_id,
    r.operation
FROM pgttl._requests AS r
WHERE CASE
    WHEN r.operation = 'claim'
        THEN EXISTS (
            SELECT FROM pgttl._claimable_subscriptions AS s
            WHERE s.id = r.subject_id
        )
    ELSE pgttl._may_request(r.subject_id, r.operation)
END;

-- Found by ctid: reading an index would give SERIALIZABLE callers conflicts with each other.
CREATE OR REPLACE FUNCTION pgttl._take_request(slot tid, subject bigint, for_operation text)
RETURNS boolean LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
BEGIN
    DELETE FROM pgttl._requests AS r
    WHERE r.ctid = slot AND r.subject_id = subject AND r.operation = for_operation
      AND r.xact = pg_current_xact_id_if_assigned();
    RETURN FOUND;
END
$$;

-- The live policy of that name, if the current role may do that with it: see, watch, drive or own.
CREATE OR REPLACE FUNCTION pgttl._find(policy text, purpose text)
RETURNS pgttl._policies LANGUAGE plpgsql AS $$
DECLARE
    p pgttl._policies;
BEGIN
    SELECT * INTO p FROM pgttl._seen_policies AS s WHERE s.name = policy AND s.dropped_at IS NULL;
    IF NOT FOUND THEN
        PERFORM pgttl._refuse(true, '42704', format('there is no policy %L', left(policy, 200)),
            format('pgttl.policies lists the ones that role %I may see.', current_user));
    ELSIF NOT (CASE purpose WHEN 'see' THEN true WHEN 'watch' THEN pgttl._may_watch(p.home)
                            WHEN 'drive' THEN pgttl._may_drive(p.home)
                            ELSE pgttl._owns(p.home) END) THEN
        PERFORM pgttl._refuse(true, '42501',
            format('role %I may not do this with policy %L', current_user, policy),
            'Use the role that declared it' || CASE purpose
                WHEN 'watch' THEN ', or one with the level monitor.'
                WHEN 'drive' THEN ', or one with the level driver.' ELSE '.' END);
    END IF;
    RETURN p;
END
$$;

-- One policy by name, or for NULL all that the current role may watch, drive or own.
CREATE OR REPLACE FUNCTION pgttl._find_all(policy text, purpose text)
RETURNS SETOF pgttl._policies LANGUAGE plpgsql AS $$
BEGIN
    IF policy IS NOT NULL THEN
        RETURN NEXT pgttl._find(policy, purpose);
        RETURN;
    END IF;
    IF NOT (pgttl._has_level('owner') OR (purpose = 'watch' AND pgttl._has_level('driver'))) THEN
        PERFORM pgttl._require_level(
            CASE purpose WHEN 'watch' THEN 'monitor' WHEN 'drive' THEN 'driver' ELSE 'owner' END,
            purpose || ' policies');
    END IF;
    RETURN QUERY
    SELECT * FROM pgttl._seen_policies AS s
    WHERE s.dropped_at IS NULL
      AND CASE purpose WHEN 'watch' THEN pgttl._may_watch(s.home)
                       WHEN 'drive' THEN pgttl._may_drive(s.home) ELSE pgttl._owns(s.home) END
    ORDER BY s.id;
END
$$;
