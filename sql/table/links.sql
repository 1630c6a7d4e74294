-- The arguments children and set_null. A link is a foreign key along which rows go with the row that
-- they refer to, or lose the reference. Links are fixed when the policy is declared, so that a key
-- which a later migration adds takes no row: it blocks, like any other.

CREATE TYPE pgttl._link AS (
    child text [],          -- {schema, name}; NULL is the policy's table
    columns text [],
    parent text [],
    parent_columns text [],
    cleared text            -- the column that is set to NULL; NULL if the row is deleted
);

CREATE OR REPLACE FUNCTION pgttl._links(policy pgttl._policies)
RETURNS SETOF pgttl._link LANGUAGE sql STABLE ROWS 3
RETURN jsonb_populate_recordset(NULL::pgttl._link, (policy).links);

CREATE OR REPLACE FUNCTION pgttl._linked_table(name text[], own regclass)
RETURNS regclass LANGUAGE sql STABLE
RETURN CASE WHEN name IS NULL THEN own ELSE pgttl._table_named(name) END;

CREATE OR REPLACE FUNCTION pgttl._child_tables(policy pgttl._policies)
RETURNS oid[] LANGUAGE sql STABLE AS $$
    SELECT ARRAY(SELECT DISTINCT pgttl._table_named(l.child)::oid FROM pgttl._links(policy) AS l
                 WHERE l.cleared IS NULL)
$$;

CREATE OR REPLACE FUNCTION pgttl._column_names(relation oid, numbers smallint[])
RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(SELECT a.attname::text FROM unnest(numbers) WITH ORDINALITY AS n (number, place)
                 JOIN pg_attribute AS a ON a.attrelid = relation AND a.attnum = n.number ORDER BY n.place);
END
$$;

-- A table's foreign keys. One that is SET NULL or SET DEFAULT says that its rows outlive their parent.
CREATE OR REPLACE FUNCTION pgttl._foreign_keys(child oid)
RETURNS TABLE (columns text[], parent oid, parent_columns text[], operators oid[], outlives boolean)
LANGUAGE sql STABLE AS $$
    SELECT DISTINCT pgttl._column_names(k.conrelid, k.conkey), k.confrelid, pgttl._column_names(k.confrelid, k.confkey),
           k.conpfeqop, k.confdeltype IN ('n', 'd')
    FROM pg_constraint AS k WHERE k.conrelid = child AND k.contype = 'f' AND k.conparentid = 0
$$;

-- A foreign key's own test that _pgttl_child refers to _pgttl_parent.
CREATE OR REPLACE FUNCTION pgttl._refers_sql(columns text[], parent_columns text[], operators oid[])
RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT string_agg(format('_pgttl_parent.%I OPERATOR(%s.%s) _pgttl_child.%I', c.parent,
                                     o.oprnamespace::regnamespace, o.oprname, c.child), ' AND ')
            FROM unnest(columns, parent_columns, operators) AS c (child, parent, operator_id)
            JOIN pg_operator AS o ON o.oid = c.operator_id);
END
$$;

-- That test for a link; NULL if its key is gone.
CREATE OR REPLACE FUNCTION pgttl._link_sql(link pgttl._link, own regclass)
RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT pgttl._refers_sql(k.columns, k.parent_columns, k.operators)
        FROM pgttl._foreign_keys(pgttl._linked_table(link.child, own)) AS k
        WHERE k.parent = pgttl._linked_table(link.parent, own) AND (link.cleared IS NOT NULL OR NOT k.outlives)
          AND k.columns = link.columns AND k.parent_columns = link.parent_columns
        LIMIT 1);
END
$$;

-- Could the current role delete, or clear, what the links reach?
CREATE OR REPLACE FUNCTION pgttl._could_follow_links(policy pgttl._policies, own regclass)
RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT coalesce(bool_and(NOT row_security_active(linked) AND CASE
        WHEN l.cleared IS NULL THEN has_table_privilege(linked, 'DELETE')
        WHEN pgttl._has_column(linked, l.cleared) THEN has_column_privilege(linked, l.cleared, 'UPDATE') END), true)
    FROM pgttl._links(policy) AS l, pgttl._linked_table(l.child, own) AS linked
$$;

-- Raises unless the links can still be followed.
CREATE OR REPLACE FUNCTION pgttl._check_links(policy pgttl._policies, own regclass)
RETURNS void LANGUAGE sql STABLE AS $$
    SELECT pgttl._broken(policy, CASE
        WHEN pgttl._link_sql(l, own) IS NULL
            THEN format('the foreign key of %s on (%s) was dropped or changed', linked, pgttl._list(l.columns, '%I'))
        WHEN row_security_active(linked) THEN format('row security may hide rows of %s', linked)
        WHEN pgttl._is_distributed(linked) THEN format('%s is a Citus table, whose rows it cannot lock', linked) END)
    FROM pgttl._links(policy) AS l, pgttl._linked_table(l.child, own) AS linked
$$;

-- "label" is the argument that names the table.
CREATE OR REPLACE FUNCTION pgttl._find_linked(draft pgttl._draft, label text, name text)
RETURNS regclass LANGUAGE plpgsql AS $$
DECLARE
    relation regclass;
BEGIN
    BEGIN
        relation := pgttl._value_as_written((draft.policy).search_path,
                                            format('SELECT %L::pg_catalog.regclass::pg_catalog.oid', name));
    EXCEPTION WHEN undefined_table OR invalid_name OR invalid_schema_name OR syntax_error OR feature_not_supported THEN
        relation := NULL;
    END;
    PERFORM pgttl._refuse(relation IS NULL, '42P01',
        format('%s names %L, which is not a table', label, left(name, 200)), 'Write its name as you would in SQL.');
    PERFORM pgttl._check_table(relation);
    PERFORM pgttl._check_readable(relation);
    PERFORM pgttl._refuse(pgttl._is_distributed(relation), '55000',
        format('%s is a Citus table, which does not allow the row locks that %s needs', relation, label),
        'Use ON DELETE CASCADE.');
    RETURN relation;
END
$$;

CREATE OR REPLACE FUNCTION pgttl._make_link(
    own regclass, child oid, columns text[], parent oid, parent_columns text[], cleared text
)
RETURNS pgttl._link LANGUAGE sql STABLE
RETURN row(
    pgttl._name_parts(nullif(child, own)), columns, pgttl._name_parts(nullif(parent, own)), parent_columns, cleared
)::pgttl._link;

-- One entry of set_null: a link for each key of that column that points at one of the parents.
CREATE OR REPLACE FUNCTION pgttl._clearing_links(draft pgttl._draft, entry text, parents oid[])
RETURNS pgttl._link[] LANGUAGE plpgsql AS $$
DECLARE
    parts text[];
    child regclass;
    cleared text;
    links pgttl._link[];
BEGIN
    BEGIN
        parts := parse_ident(entry);
    EXCEPTION WHEN invalid_parameter_value THEN
        parts := NULL;
    END;
    PERFORM pgttl._refuse((cardinality(parts) BETWEEN 2 AND 3) IS NOT TRUE, '22023',
        format('set_null names %L, which is not table.column', left(entry, 200)), 'Write it like tickets.order_id.');
    child := pgttl._find_linked(draft, 'set_null', pgttl._list(trim_array(parts, 1), '%I', '.'));
    cleared := parts[cardinality(parts)];
    PERFORM pgttl._check_columns('set_null', child, ARRAY[cleared]);
    PERFORM pgttl._refuse(a.attnotnull OR y.typnotnull OR a.attgenerated <> '', '22023',
        format('set_null names %s.%I, which is NOT NULL or generated', child, cleared),
        'Let the column be NULL, or list its table in children.')
    FROM pg_attribute AS a JOIN pg_type AS y ON y.oid = a.atttypid WHERE a.attrelid = child AND a.attname = cleared;
    links := ARRAY(SELECT pgttl._make_link(draft.relation, child, k.columns, k.parent, k.parent_columns, cleared)
                   FROM pgttl._foreign_keys(child) AS k WHERE k.parent = ANY (parents) AND cleared = ANY (k.columns));
    PERFORM pgttl._refuse(cardinality(links) = 0, '22023',
        format('set_null names %s.%I, which is in no foreign key to %s or its children',
               child, cleared, draft.relation),
        'Add the foreign key, or leave the column out.');
    RETURN links;
END
$$;

CREATE OR REPLACE FUNCTION pgttl._check_children(own regclass, children oid[], links pgttl._link[])
RETURNS void LANGUAGE sql STABLE AS $$
    SELECT pgttl._refuse(true, '22023',
        format('children names %s, whose rows are the policy''s own, and go only when they are due', child::regclass),
        'Leave it out. To clear its references to rows that go, use set_null.')
    FROM unnest(children) AS child
    WHERE child IN (SELECT x.member FROM pgttl._tree(own) AS x)
       OR own IN (SELECT x.member FROM pgttl._tree(child) AS x);
    WITH RECURSIVE reached (member) AS (
        SELECT own UNION
        SELECT pgttl._table_named(l.child) FROM reached, unnest(links) AS l
        WHERE l.cleared IS NULL AND pgttl._linked_table(l.parent, own) = reached.member)
    SELECT pgttl._refuse(true, '22023',
        format('children names %s, from which no foreign key leads to %s', child::regclass, own),
        'List the tables between them too, or add the key. One that is ON DELETE SET NULL does not count.')
    FROM unnest(children) AS child WHERE child NOT IN (TABLE reached);
$$;

CREATE OR REPLACE FUNCTION pgttl._compile_links(draft pgttl._draft)
RETURNS pgttl._draft LANGUAGE plpgsql AS $$
DECLARE
    policy pgttl._policies := draft.policy;
    own CONSTANT regclass := draft.relation;
    children oid[];
    links pgttl._link[];
    side record;
BEGIN
    PERFORM pgttl._refuse(cardinality(policy.children || policy.set_null) > 100, '54000',
        'children and set_null have more than 100 entries', 'Give some of the keys an ON DELETE clause.');
    children := ARRAY(SELECT DISTINCT pgttl._find_linked(draft, 'children', name)::oid
                      FROM unnest(policy.children) AS name);
    links := ARRAY(SELECT l FROM unnest(policy.set_null) AS entry,
                                 unnest(pgttl._clearing_links(draft, entry, children || own::oid)) AS l);
    links := links || ARRAY(
        SELECT pgttl._make_link(own, listed, k.columns, k.parent, k.parent_columns, NULL)
        FROM unnest(children) AS listed, pgttl._foreign_keys(listed) AS k
        WHERE k.parent = ANY (children || own::oid) AND NOT k.outlives AND NOT EXISTS (
            SELECT FROM unnest(links) AS l WHERE l.child = pgttl._name_parts(listed) AND l.cleared = ANY (k.columns)));
    PERFORM pgttl._check_children(own, children, links);

    SELECT jsonb_agg(DISTINCT to_jsonb(l)), array_agg(DISTINCT x.name) FILTER (WHERE l.cleared IS NULL),
           array_agg(DISTINCT x.name || '.' || quote_ident(l.cleared)) FILTER (WHERE l.cleared IS NOT NULL)
    INTO policy.links, policy.children, policy.set_null
    FROM unnest(links) AS l, pgttl._name(pgttl._linked_table(l.child, own)) AS x (name);
    FOR side IN SELECT l.child AS name, l.columns FROM unnest(links) AS l
                UNION SELECT l.parent, l.parent_columns FROM unnest(links) AS l LOOP
        IF side.name IS NULL THEN
            draft.columns := draft.columns || side.columns;
        ELSE
            draft.bindings := draft.bindings
                || ROW('table', side.name, side.columns, NULL, NULL, NULL, NULL, NULL)::pgttl._binding;
        END IF;
    END LOOP;
    draft.policy := policy;
    RETURN draft;
END
$$;
