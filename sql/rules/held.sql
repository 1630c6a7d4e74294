-- The rule that no policy declares: a row stays if a hold covers it, or a row that would go or change with it.

-- True if one of the holds covers the row that "row_sql" names by tableoid and ctid; NULL if there are none.
-- A live view outlasts its making, so there a hold's end is part of the test.
CREATE OR REPLACE FUNCTION pgttl._is_held_sql(
    holds pgttl._hold[], row_sql text, now_sql text, row_name text DEFAULT NULL
)
RETURNS text LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN bool_or(x.test = 'true') THEN 'true' ELSE '(' || string_agg(x.test, ' OR ') || ')' END
    FROM unnest(holds) AS h, LATERAL (SELECT pgttl._both(
        CASE WHEN now_sql <> '$1' AND isfinite(h.held_until)
            THEN format('%s < %L::timestamptz', now_sql, h.held_until) END,
        CASE WHEN h.covers AND (h.rule).unless_sql IS NULL THEN 'true'
             WHEN h.covers AND (h.rule).row_name = row_name AND NOT pgttl._names_whole_row((h.rule).unless_sql)
                 THEN format('(%s) IS TRUE', (h.rule).unless_sql)
             ELSE format($sql$EXISTS (SELECT FROM (SELECT %1$s) AS _pgttl_at (_pgttl_leaf, _pgttl_tid), %2$s AS %3$I
            WHERE %3$I.tableoid = _pgttl_leaf AND %3$I.ctid = _pgttl_tid AND (%4$s) OFFSET 0)$sql$,
                 row_sql, h.relation, coalesce((h.rule).row_name, '_pgttl_held'), coalesce((h.rule).unless_sql, 'true'))
        END)) AS x (test)
$$;

-- The references along which the policy's deletes can come to a held table.
CREATE OR REPLACE FUNCTION pgttl._references_to_holds(policy pgttl._policies, own regclass)
RETURNS pgttl._reference[] LANGUAGE sql STABLE AS $$
    WITH RECURSIVE every AS MATERIALIZED (
        SELECT * FROM unnest(pgttl._declared_references(policy, own) || pgttl._implied_references(policy, own))
        WHERE refers IS NOT NULL),
    leading_there AS (
        SELECT * FROM every AS r WHERE EXISTS (SELECT FROM pgttl._holds_on(r.child, own))
        UNION
        SELECT r.* FROM every AS r, leading_there AS later
        WHERE r.cleared IS NULL
          AND (r.child::oid = ANY (pgttl._ancestors(later.parent))
              OR later.parent::oid = ANY (pgttl._ancestors(r.child))))
    SELECT ARRAY(SELECT ROW(r.*)::pgttl._reference FROM leading_there AS r)
$$;

CREATE OR REPLACE FUNCTION pgttl._add_held(due pgttl._due, policy pgttl._policies, now_sql text)
RETURNS pgttl._due LANGUAGE plpgsql STABLE AS $$
DECLARE
    own CONSTANT regclass := pgttl._table_of(policy);
    holds pgttl._hold[] := ARRAY(SELECT pgttl._holds_on(own, own));
    is_held text := pgttl._is_held_sql(holds, 'tableoid, ctid', now_sql, policy.row_name);
    followed pgttl._reference[] := '{}'::pgttl._reference[];
    reference pgttl._reference;
    theirs pgttl._hold[];
    tests text[];
BEGIN
    -- A policy that assigns columns deletes nothing.
    IF is_held IS DISTINCT FROM 'true' AND policy.assigned_columns = '{}' THEN
        followed := pgttl._references_to_holds(policy, own);
    END IF;
    FOREACH reference IN ARRAY followed LOOP
        theirs := ARRAY(SELECT pgttl._holds_on(reference.child, own));
        holds := holds || theirs;
        tests := array_append(tests, pgttl._is_held_sql(theirs, '_pgttl_child.tableoid, _pgttl_child.ctid', now_sql));
    END LOOP;
    IF holds = '{}' THEN
        RETURN due;
    END IF;
    due.holds := holds;
    due.holds_dependents := followed <> '{}';
    due.unheld := CASE WHEN is_held = 'true' THEN 'false' ELSE concat_ws(' AND ', due.unheld, 'NOT ' || is_held, CASE
        WHEN due.holds_dependents THEN format('NOT EXISTS (%s SELECT FROM _pgttl_reach WHERE is_met)',
                                              pgttl._reach_sql('SELECT tableoid, ctid', followed, tests)) END) END;
    due.polls := true;
    RETURN due;
END
$$;
