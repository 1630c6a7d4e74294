-- Reading a user's expressions with PostgreSQL's own parser. Nothing here runs them, and what it
-- creates to learn about them is rolled back.

CREATE OR REPLACE FUNCTION pgttl._refuse_expression(label text, code text, problem text, fix text)
RETURNS void LANGUAGE sql AS $$
    SELECT pgttl._refuse(true, CASE WHEN pgttl._is_conflict(code) OR code = '42501' THEN code ELSE '22023' END,
                         format('%s does not compile: %s', label, problem), fix)
$$;

-- The type of exactly one expression. Text that closes a bracket it did not open, like "a) OR (b",
-- can fit between one kind of bracket, but not between both.
CREATE OR REPLACE FUNCTION pgttl._expression_type(
    path text, label text, expression text, from_sql text, fix text
)
RETURNS regtype LANGUAGE plpgsql AS $$
DECLARE
    found_type regtype;
BEGIN
    PERFORM pgttl._parse_as_written(
        path, format(E'SELECT FROM %s WHERE ARRAY[%s\n] IS NULL LIMIT 0', from_sql, expression));
    PERFORM pgttl._parse_as_written(
        path, format(E'SELECT FROM %s WHERE (%s\n) IS NULL LIMIT 0', from_sql, expression));
    found_type := pgttl._value_as_written(path, format(
        E'SELECT pg_catalog.pg_typeof((SELECT (%s\n) FROM %s LIMIT 0))::pg_catalog.oid', expression, from_sql));
    RETURN pgttl._base_type(found_type);
EXCEPTION WHEN OTHERS THEN
    PERFORM pgttl._refuse_expression(label, SQLSTATE, SQLERRM, fix);
    RETURN NULL;
END
$$;

CREATE OR REPLACE FUNCTION pgttl._check_condition(path text, label text, expression text, from_sql text)
RETURNS void LANGUAGE sql STRICT AS $$
    SELECT pgttl._refuse(found_type <> 'boolean'::regtype, '22023',
        format('%s must be one condition, but its type is %s', label, found_type),
        'Write it as you would after WHERE, and join its parts with AND.')
    FROM pgttl._expression_type(path, label, expression, from_sql,
        'Write one condition as you would after WHERE, with no WHERE and no semicolon.') AS found_type
$$;

CREATE OR REPLACE FUNCTION pgttl._deparse_index(index_id regclass)
RETURNS text[] LANGUAGE sql SET quote_all_identifiers = on AS $$
    SELECT ARRAY[CASE WHEN i.indexprs IS NULL THEN pg_get_indexdef(i.indexrelid, 1, false)
                      ELSE '(' || pg_get_expr(i.indexprs, i.indrelid) || ')' END,
                 '(' || pg_get_expr(i.indpred, i.indrelid) || ')']
    FROM pg_index AS i WHERE i.indexrelid = index_id
$$;

CREATE OR REPLACE FUNCTION pgttl._columns_used(catalog regclass, object_id oid, relation regclass)
RETURNS text[] LANGUAGE sql AS $$
    SELECT ARRAY(SELECT DISTINCT a.attname::text FROM pg_catalog.pg_depend AS d
                 JOIN pg_catalog.pg_attribute AS a ON a.attrelid = d.refobjid AND a.attnum = d.refobjsubid
                 WHERE d.classid = catalog AND d.objid = object_id AND d.refobjid = relation
                   AND d.refclassid = 'pg_catalog.pg_class'::regclass AND a.attnum > 0)
$$;

-- {deadline, scope, their columns...}, as PostgreSQL renders them with "prefix" before each column.
-- An index on an empty copy of the table takes only what is immutable and about the row alone.
CREATE OR REPLACE FUNCTION pgttl._render(p pgttl._policies, relation regclass, prefix text)
RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    scratch CONSTANT text := format('%I.%I', p.home, p.row_name);
    token CONSTANT text := 'c' || replace(gen_random_uuid()::text, '-', '');
    label text := 'deadline';
    index_id regclass;
    used text[];
    rendered text[];
BEGIN
    PERFORM pgttl._set_citus('enable_ddl_propagation', 'off');
    EXECUTE format('CREATE TABLE %s (LIKE %s)', scratch, pgttl._name(relation));
    PERFORM pgttl._execute_index_ddl(p.search_path, format('CREATE INDEX ON %s ((%s))', scratch, p.deadline_sql));
    label := 'only_when';
    PERFORM pgttl._execute_index_ddl(p.search_path, format(
        'CREATE INDEX %I ON %s ((%s))%s', token, scratch, p.deadline_sql, ' WHERE ' || p.scope_sql));
    index_id := format('%I.%I', p.home, token);
    label := 'deadline or only_when';
    IF EXISTS (SELECT FROM pg_catalog.pg_index AS i WHERE i.indexrelid = index_id
               AND concat(i.indexprs, i.indpred) LIKE '%:varattno 0 %') THEN
        RAISE 'it refers to the whole row';
    END IF;

    used := pgttl._columns_used('pg_catalog.pg_class', index_id, scratch);
    FOR i IN 1..cardinality(used) LOOP
        EXECUTE format('ALTER TABLE %s RENAME %I TO %s_%s_', scratch, used[i], token, i);
    END LOOP;
    rendered := pgttl._deparse_index(index_id);
    FOR i IN 1..cardinality(used) LOOP
        FOR part IN 1..2 LOOP
            rendered[part] := replace(rendered[part], format('"%s_%s_"', token, i),
                                      prefix || pgttl._quoted(used[i]));
        END LOOP;
    END LOOP;
    RAISE SQLSTATE 'TT000';
EXCEPTION
    WHEN SQLSTATE 'TT000' THEN
        RETURN rendered || used;
    WHEN OTHERS THEN
        PERFORM pgttl._refuse_expression(label, SQLSTATE, SQLERRM, CASE label
            WHEN 'deadline' THEN 'It must be immutable and name the row''s own columns. Put a fixed'
                ' period in after, add a period from the row with pgttl.plus, and pass text uncast.'
            ELSE 'It must be immutable and name the row''s own columns. Put what reads the clock or'
                ' another table in unless.' END);
        RETURN NULL;
END
$$;

-- Checks that "changes" is one SET list and nothing more: a FROM after it fits no longer text.
CREATE OR REPLACE FUNCTION pgttl._check_changes(path text, changes text, from_sql text)
RETURNS void LANGUAGE plpgsql STRICT AS $$
BEGIN
    PERFORM pgttl._parse_as_written(path, format(
        E'EXPLAIN UPDATE %s SET %s\n FROM (SELECT) AS _pgttl WHERE false', from_sql, changes));
    PERFORM pgttl._execute_as_written(path, format(E'EXPLAIN UPDATE %s SET %s\n WHERE false', from_sql, changes));
EXCEPTION WHEN OTHERS THEN
    PERFORM pgttl._refuse_expression('changes', SQLSTATE, SQLERRM,
        'Write what follows SET, like status = ''expired'', with no FROM, WHERE or semicolon.');
END
$$;

-- A column is assigned if assigning it once more is an error.
CREATE OR REPLACE FUNCTION pgttl._assigns(path text, changes text, from_sql text, column_name text)
RETURNS boolean LANGUAGE plpgsql STRICT AS $$
BEGIN
    PERFORM pgttl._execute_as_written(path, format(
        E'EXPLAIN UPDATE %s SET %s\n, %I = DEFAULT WHERE false', from_sql, changes, column_name));
    RETURN false;
EXCEPTION
    WHEN syntax_error THEN
        RETURN true;
    WHEN feature_not_supported THEN
        RETURN false;  -- Citus will not plan a change to its distribution column
END
$$;

-- The qualified name of the function that takes an array of the table's rows.
CREATE OR REPLACE FUNCTION pgttl._find_routine(path text, routine text, relation regclass)
RETURNS text LANGUAGE plpgsql STRICT AS $$
DECLARE
    bare CONSTANT text := regexp_replace(routine, '\s*\([^()]*\)\s*$', '');
    function_id oid;
    found_name text;
BEGIN
    function_id := pgttl._value_as_written(path, format(
        'SELECT coalesce(pg_catalog.to_regprocedure(%L), pg_catalog.to_regprocedure(%L))::pg_catalog.oid',
        format('%s(%s[])', bare, pgttl._name(relation)), bare || '(pg_catalog.anyarray)'));
    SELECT format('%s.%I', f.pronamespace::regnamespace, f.proname) INTO STRICT found_name
    FROM pg_catalog.pg_proc AS f
    WHERE f.prokind = 'f' AND has_function_privilege(f.oid, 'EXECUTE') AND f.oid = function_id;
    RETURN found_name;
EXCEPTION WHEN OTHERS THEN
    PERFORM pgttl._refuse(true, '42883',
        format('routine %L is not a function that takes %s[] and that role %I may execute',
               routine, pgttl._name(relation), current_user),
        format('CREATE FUNCTION name(due %s[]) RETURNS void ..., and pass its name.', pgttl._name(relation)));
    RETURN NULL;
END
$$;
