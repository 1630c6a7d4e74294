-- Views without the rows that are due.

CREATE OR REPLACE FUNCTION pgttl._live_views(relation regclass)
RETURNS SETOF pg_class LANGUAGE sql STABLE AS $$
    SELECT * FROM pg_class AS c
    WHERE c.oid IN (SELECT r.ev_class FROM pg_depend AS d JOIN pg_rewrite AS r ON r.oid = d.objid
                    WHERE d.classid = 'pg_rewrite'::regclass AND d.refclassid = 'pg_proc'::regclass
                      AND d.refobjid = 'pgttl._live'::regproc)
      AND (relation IS NULL
           OR strpos(pg_get_viewdef(c.oid), format('pgttl._live(''%s''::regclass)',
                                                   replace(relation::text, '''', ''''''))) > 0)
$$;

-- The policies whose due rows a live view leaves out.
CREATE OR REPLACE FUNCTION pgttl._hiding_policies(relation regclass)
RETURNS SETOF pgttl._policies LANGUAGE sql AS $$
    SELECT * FROM pgttl._seen_policies AS x
    WHERE CASE WHEN x.dropped_at IS NULL AND pgttl._relation(x.home, x.id) = relation
               THEN (pgttl._action_named(x.action)).hides_rows END
    ORDER BY x.id
$$;

-- The condition on a table, under the alias _pgttl_row, that leaves out its due rows.
CREATE OR REPLACE FUNCTION pgttl._live_sql(relation regclass, now_sql text, skip_broken boolean)
RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    condition text := format('pgttl._live(%L)', relation);
    policy pgttl._policies;
    due pgttl._due;
    not_due text;
BEGIN
    FOR policy IN SELECT * FROM pgttl._hiding_policies(relation) LOOP
        BEGIN
            PERFORM pgttl._broken(
                policy, coalesce(pgttl._column_fault(policy, relation), pgttl._binding_fault(policy)));
            due := pgttl._rules_of(pgttl._bound(policy), now_sql);
            PERFORM pgttl._broken(policy, pgttl._hold_fault(hold)) FROM unnest(due.holds) AS hold;
            not_due := format('CASE WHEN %s THEN %s ELSE true END', due.lapsed, CASE WHEN due.guard IS NULL THEN 'false'
                ELSE format('(SELECT NOT (%s) FROM (SELECT _pgttl_row.*) AS %I)', due.guard, policy.row_name) END);
            IF skip_broken THEN
                -- A function that it calls may be gone.
                PERFORM pgttl._query(format('EXPLAIN SELECT FROM %s AS _pgttl_row, %s WHERE %s',
                                            relation, pgttl._under_sql(policy.search_path), not_due));
            END IF;
            condition := condition || ' AND ' || not_due;
        EXCEPTION WHEN OTHERS THEN
            IF NOT skip_broken OR pgttl._is_conflict(SQLSTATE) THEN
                RAISE;
            END IF;
        END;
    END LOOP;
    RETURN condition;
END
$$;

CREATE OR REPLACE FUNCTION pgttl._define_live_view(
    relation regclass, view_name text, head text, options text[], skip_broken boolean
)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format('CREATE OR REPLACE VIEW %s %s AS %s WHERE %s', view_name,
                   'WITH (' || array_to_string(options, ', ') || ')', head,
                   pgttl._live_sql(relation, '(SELECT clock_timestamp())', skip_broken));
END
$$;

-- Keeps each view's own column list, which has followed the table's renames.
CREATE OR REPLACE FUNCTION pgttl._refresh_live_views(relation regclass)
RETURNS void LANGUAGE plpgsql STRICT AS $$
DECLARE
    v pg_class;
BEGIN
    FOR v IN SELECT * FROM pgttl._live_views(relation) LOOP
        IF pg_has_role(v.relowner, 'USAGE') THEN
            PERFORM pgttl._define_live_view(relation, pgttl._name(v.oid),
                substring(pg_get_viewdef(v.oid) FROM '^(.*?)\n  WHERE \(*pgttl\._live\('), v.reloptions, true);
        ELSE
            RAISE WARNING 'the live view % belongs to role %, and keeps its old rule',
                pgttl._name(v.oid), v.relowner::regrole
                USING HINT = 'Give it to the table''s owner, and call pgttl.create_live_view again.';
        END IF;
    END LOOP;
END
$$;

CREATE OR REPLACE FUNCTION pgttl._shown_columns(relation regclass, hide text[])
RETURNS text[] LANGUAGE sql STABLE AS $$
    SELECT ARRAY(SELECT a.attname::text FROM pg_attribute AS a
                 WHERE a.attrelid = relation AND a.attnum > 0 AND NOT a.attisdropped
                   AND a.attname::text <> ALL (hide || '_expires_at'::text) ORDER BY a.attnum)
$$;
