-- A bound expression is text with every name qualified, and a name can pass to another object. So a
-- policy keeps a binding for each other table, and each open-ended routine, that it names.
--
-- A table that the declarer owns gets an anchor, like the policy's own. Any other is known by its
-- OID and column numbers until a restore changes those, and from then on by its name. A view is
-- known by its name, as a function is: what is in it is its owner's to change.

CREATE TYPE pgttl._binding AS (
    kind text,          -- table (an expression reads it), archive or routine
    name text [],       -- {schema, name}
    columns text [],
    types text [],      -- of those columns; for a routine, the arguments of each overload
    anchor text,
    id oid,
    numbers smallint [],
    witness text        -- OIDs that a restore changes too; while they stand, so does "id"
);

-- Qualified names, or an enum would look changed under another search_path.
CREATE OR REPLACE FUNCTION pgttl._column_types(relation regclass, names text[])
RETURNS text[] LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN ARRAY(
        SELECT (SELECT format_type(a.atttypid, -1) FROM pg_attribute AS a
                WHERE a.attrelid = relation AND a.attname = n.name::name AND a.attnum > 0)
        FROM unnest(names) WITH ORDINALITY AS n (name, place) ORDER BY n.place);
END
$$;

-- Unlike to_regclass, this needs no right on the schema.
CREATE OR REPLACE FUNCTION pgttl._table_named(name text[])
RETURNS regclass LANGUAGE sql STABLE STRICT AS $$
    SELECT c.oid FROM pg_class AS c JOIN pg_namespace AS n ON n.oid = c.relnamespace
    WHERE c.relname = name[2]::name AND n.nspname = name[1]::name
$$;

CREATE OR REPLACE FUNCTION pgttl._name_parts(relation regclass)
RETURNS text[] LANGUAGE sql STABLE STRICT AS $$
    SELECT ARRAY[n.nspname::text, c.relname::text]
    FROM pg_class AS c JOIN pg_namespace AS n ON n.oid = c.relnamespace WHERE c.oid = relation
$$;

CREATE OR REPLACE FUNCTION pgttl._bindings(p pgttl._policies)
RETURNS SETOF pgttl._binding LANGUAGE sql STABLE ROWS 2
RETURN jsonb_populate_recordset(NULL::pgttl._binding, (p).bindings);

CREATE OR REPLACE FUNCTION pgttl._anchor_named(p pgttl._policies, anchor text)
RETURNS pg_catalog.pg_statistic_ext LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT s FROM pg_statistic_ext AS s
            WHERE s.stxname = anchor::name AND s.stxnamespace = to_regnamespace(p.home));
END
$$;

-- What an anchor is made on. It follows renames, so it tells a column from another with its name.
CREATE OR REPLACE FUNCTION pgttl._anchor_sql(columns text[])
RETURNS text LANGUAGE sql STABLE
RETURN 'num_nulls(' || coalesce(pgttl._list(columns[1:100], '%I'), '0') || ')';

CREATE OR REPLACE FUNCTION pgttl._witness(p pgttl._policies)
RETURNS text LANGUAGE sql STABLE AS $$
    SELECT concat(s.oid, ' ', s.stxrelid) FROM pgttl._anchor_named(p, 'table_' || p.id) AS s
$$;

CREATE OR REPLACE FUNCTION pgttl._column_numbers(relation regclass, names text[])
RETURNS smallint[] LANGUAGE sql STABLE AS $$
    SELECT ARRAY(SELECT a.attnum FROM unnest(names) WITH ORDINALITY AS n (name, place)
                 LEFT JOIN pg_attribute AS a ON a.attrelid = relation AND a.attname = n.name::name ORDER BY n.place)
$$;

CREATE OR REPLACE FUNCTION pgttl._overloads(name text[])
RETURNS text[] LANGUAGE sql STABLE AS $$
    SELECT ARRAY(SELECT oidvectortypes(f.proargtypes) FROM pg_proc AS f
                 JOIN pg_namespace AS n ON n.oid = f.pronamespace
                 WHERE f.proname = name[2]::name AND n.nspname = name[1]::name)
$$;

-- The table that was bound, under whatever name it has now; NULL if it is gone.
CREATE OR REPLACE FUNCTION pgttl._bound_table(p pgttl._policies, binding pgttl._binding)
RETURNS regclass LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE WHEN binding.anchor IS NOT NULL THEN (pgttl._anchor_named(p, binding.anchor)).stxrelid
                WHEN binding.witness = pgttl._witness(p) THEN (SELECT c.oid FROM pg_class AS c WHERE c.oid = binding.id)
                ELSE pgttl._table_named(binding.name)::oid END;
END
$$;

CREATE OR REPLACE FUNCTION pgttl._archive(p pgttl._policies)
RETURNS regclass LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE WHEN p.bindings IS NULL THEN p.archive_to
                ELSE (SELECT pgttl._bound_table(p, b) FROM pgttl._bindings(p) AS b WHERE b.kind = 'archive') END;
END
$$;

-- How a name in the policy's expressions has come to mean something else, or NULL.
CREATE OR REPLACE FUNCTION pgttl._binding_fault(p pgttl._policies)
RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    binding pgttl._binding;
    name text;
    relation regclass;
BEGIN
    FOR binding IN SELECT * FROM pgttl._bindings(p) AS b WHERE b.kind <> 'archive' LOOP
        name := pgttl._list(binding.name, '%I', '.');
        IF binding.kind = 'routine' THEN
            CONTINUE WHEN pgttl._overloads(binding.name) <@ binding.types;
            RETURN format('the function %s has a new overload, which could be called in its place', name);
        END IF;
        relation := pgttl._bound_table(p, binding);
        IF relation IS NULL THEN
            RETURN format('it reads %s, and that table or a column that it reads there was dropped', name);
        ELSIF relation IS DISTINCT FROM pgttl._table_named(binding.name) THEN
            RETURN format('it reads %s, which is now called %s', name, pgttl._name(relation));
        ELSIF pgttl._column_types(relation, binding.columns) IS DISTINCT FROM binding.types
                OR pgttl._anchor_sql(binding.columns)
                   <> (pg_get_statisticsobjdef_expressions((pgttl._anchor_named(p, binding.anchor)).oid))[1]
                OR (binding.witness = pgttl._witness(p)
                    AND pgttl._column_numbers(relation, binding.columns) IS DISTINCT FROM binding.numbers) THEN
            RETURN format('a column that it reads in %s (%s) was renamed, retyped or dropped', name,
                          pgttl._list(binding.columns, '%I'));
        END IF;
    END LOOP;
    RETURN NULL;
END
$$;

-- Keeps the tables that the expressions read from changing between the check and the statement.
-- LOCK would need SELECT on the whole table, where a guard needs it only on its columns.
CREATE OR REPLACE FUNCTION pgttl._lock_bound_tables(p pgttl._policies)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    relation regclass;
BEGIN
    FOR relation IN
        SELECT c.oid FROM pgttl._bindings(p) AS b JOIN pg_class AS c ON c.oid = pgttl._table_named(b.name)
        WHERE b.kind = 'table' AND c.relkind IN ('r', 'p')
    LOOP
        PERFORM pgttl._query(format('SELECT 1 FROM ONLY %s, %s WHERE false', relation, pgttl._under_sql(p.search_path)));
    END LOOP;
END
$$;
