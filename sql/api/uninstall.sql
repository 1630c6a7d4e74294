-- Removing pgttl, and nothing else.

-- What DROP SCHEMA pgttl CASCADE would take that is not pgttl's. Live views are pgttl's, and so is
-- a copy that CREATE TABLE ... LIKE has made of an index on one of its private functions.
CREATE OR REPLACE FUNCTION pgttl._foreign_objects()
RETURNS SETOF text LANGUAGE sql AS $$
    WITH ours (catalog, id, private) AS (
        SELECT 'pg_proc'::regclass, f.oid, starts_with(f.proname, '_') FROM pg_proc AS f
        WHERE f.pronamespace = 'pgttl'::regnamespace AND obj_description(f.oid, 'pg_proc') IS NOT NULL
        UNION ALL
        SELECT x.* FROM pg_class AS c,
            LATERAL (VALUES ('pg_class'::regclass, c.oid, false), ('pg_type', c.reltype, false)) AS x
        WHERE (c.relnamespace = 'pgttl'::regnamespace AND (starts_with(c.relname, '_')
                   OR (c.relkind = 'v' AND obj_description(c.oid, 'pg_class') IS NOT NULL)))
           OR c.oid IN (SELECT v.oid FROM pgttl._live_views(NULL) AS v))
    SELECT DISTINCT pg_describe_object(x.catalog, x.id, d.objsubid)
    FROM pg_depend AS d
    LEFT JOIN ours AS needed ON needed.catalog = d.refclassid AND needed.id = d.refobjid
    LEFT JOIN pg_rewrite AS r ON d.classid = 'pg_rewrite'::regclass AND r.oid = d.objid,
    LATERAL (SELECT CASE WHEN r.oid IS NULL THEN d.classid ELSE 'pg_class'::regclass END,
                    coalesce(r.ev_class, d.objid)) AS x (catalog, id),
    pg_identify_object(x.catalog, x.id, 0) AS o
    -- On PostgreSQL 14 a generated column depends on its functions automatically, not normally.
    WHERE (d.deptype = 'n' OR (d.deptype = 'a' AND d.refclassid = 'pg_proc'::regclass))
      AND (x.catalog, x.id) NOT IN (SELECT y.catalog, y.id FROM ours AS y)
      AND (needed.id IS NOT NULL
           OR (d.refclassid = 'pg_namespace'::regclass AND d.refobjid = 'pgttl'::regnamespace))
      AND NOT (o.type = 'extension' AND o.identity = 'pgttl')
      AND o.identity NOT LIKE '% on pgttl.\_%' AND o.identity NOT LIKE 'pgttl.\_%'
      AND NOT (o.type LIKE '%index' AND needed.private)
$$;

CREATE OR REPLACE FUNCTION pgttl._uninstall(force boolean)
RETURNS void LANGUAGE plpgsql SET client_min_messages = warning AS $$
DECLARE
    policy pgttl._policies;
    names text;
    home text;
BEGIN
    PERFORM pgttl._refuse(NOT pgttl._is_installer(), '42501',
        format('role %I did not install pgttl', current_user), 'Uninstall as the role that did.');
    SELECT string_agg(quote_literal(x.name), ', ' ORDER BY x.name) INTO names
    FROM pgttl._policies AS x WHERE x.dropped_at IS NULL;
    PERFORM pgttl._refuse(names IS NOT NULL AND NOT force, '2BP01',
        format('there are still policies: %s', left(names, 300)),
        'Drop them, or pass --force to drop them with their audit and events.');
    FOR policy IN SELECT * FROM pgttl._policies AS x WHERE x.dropped_at IS NULL ORDER BY x.id DESC LOOP
        PERFORM pgttl._drop(pgttl._stored(policy.name));
    END LOOP;
    SELECT string_agg(x, ', ') INTO names FROM pgttl._foreign_objects() AS x;
    PERFORM pgttl._refuse(names IS NOT NULL, '2BP01',
        format('your own objects would be dropped with pgttl: %s', names),
        'Change, move or drop them first. Nothing was removed.');

    FOREACH home IN ARRAY ARRAY(SELECT h.home FROM pgttl._homes AS h) LOOP
        EXECUTE format('DROP SCHEMA %I', home);
    END LOOP;
    DROP EXTENSION IF EXISTS pgttl CASCADE;
    DROP SCHEMA IF EXISTS pgttl CASCADE;
END
$$;
