-- The statement that puts kept rows back: all that it is given, exactly, or an error and none.
-- Its images are in $4. One statement takes every table, so that their foreign keys may form a cycle.

-- A column that was kept and is still there.
CREATE TYPE pgttl._restored_column AS (
    name text,
    place integer,          -- in the image
    base_type text,         -- with no length, so that a value which no longer fits is an error, and is not cut
    is_retyped boolean
);

CREATE OR REPLACE FUNCTION pgttl._destination(policy pgttl._policies, kept pgttl._trash)
RETURNS regclass LANGUAGE sql STABLE AS $$
    SELECT coalesce(
        -- The same table, under any name. After a restore its OID may be another's, which is then no kin.
        (SELECT x.member FROM pgttl._tree(pgttl._relation(policy.home, policy.id)) AS x
         WHERE kept.is_own AND x.member = kept.table_id),
        (SELECT member FROM unnest(pgttl._child_tables(policy)) AS member WHERE member = kept.table_id),
        pgttl._table_named(kept.table_name))::regclass
$$;

CREATE OR REPLACE FUNCTION pgttl._restored_columns(relation regclass, kept pgttl._trash)
RETURNS pgttl._restored_column[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM pgttl._refuse(relation IS NULL, '42P01', 'the table is gone', 'Give it its old name again.');
    PERFORM pgttl._refuse(true, '42703', format('the column %I is now called %I', was.name, c.name),
                          'Columns are matched by name: give it its old one until the rows are back.')
    FROM unnest(kept.column_names, kept.column_numbers) AS was (name, number)
    JOIN pgttl._kept_columns(relation) AS c ON c.number = was.number AND c.name <> was.name
    WHERE relation = kept.table_id;
    RETURN ARRAY(SELECT ROW(c.name, was.place, c.base_type, c.type_name <> was.type_name)::pgttl._restored_column
                 FROM unnest(kept.column_names, kept.column_types) WITH ORDINALITY AS was (name, type_name, place)
                 JOIN pgttl._kept_columns(relation) AS c ON c.name = was.name);
END
$$;

-- Fills a template for each column, with {name}, {type}, {old} and {new} in the image, and {now} in _pgttl_row.
CREATE OR REPLACE FUNCTION pgttl._each_column(
    columns pgttl._restored_column[], kept pgttl._trash, template text, glue text DEFAULT ', '
)
RETURNS text LANGUAGE sql STABLE AS $$
    SELECT string_agg(pgttl._fill(template, jsonb_build_object(
        'name', quote_ident(c.name), 'type', c.base_type, 'old', format('_pgttl_image[%s]', c.place),
        'new', format('_pgttl_image[%s]', c.place + CASE WHEN kept.is_update THEN cardinality(kept.column_names)
            ELSE 0 END),
        'now', pgttl._printed_sql(format('CAST(_pgttl_row.%I AS %s)', c.name, c.base_type)))), glue)
    FROM unnest(columns) AS c
$$;

-- The condition that _pgttl_row is in no hold, and is the row that the policy left for _pgttl_image, with
-- the FROM item that it needs. Rows are told apart by "telling", and equal ones are paired off.
CREATE OR REPLACE FUNCTION pgttl._pairing_parts(
    context pgttl._context, kept pgttl._trash, relation regclass, rows_sql text, telling pgttl._restored_column[],
    source text
)
RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
DECLARE
    destination CONSTANT regclass := pgttl._destination(context.policy, kept);
    holds CONSTANT pgttl._hold[] := ARRAY(SELECT pgttl._holds_on(relation, (context.target).relation));
BEGIN
    PERFORM pgttl._check_holds(context.policy, holds);
    RETURN jsonb_build_object(
        'pairs', pgttl._fill($sql$(SELECT _pgttl_image, leaf AS _pgttl_leaf_found, tid AS _pgttl_tid_found
        FROM (SELECT *, row_number() OVER (PARTITION BY told) AS nth
              FROM (SELECT _pgttl_image, ARRAY[{kept}] AS told FROM {source}) AS images) AS wanted
        JOIN (SELECT *, row_number() OVER (PARTITION BY told) AS nth
              FROM (SELECT tableoid AS leaf, ctid AS tid, ARRAY[{found}] AS told FROM {rows} AS _pgttl_row
                    WHERE EXISTS (SELECT FROM {source} WHERE {has_key})) AS candidates) AS there
        USING (told, nth)) AS _pgttl_pairs$sql$, jsonb_build_object(
            'source', source, 'rows', rows_sql, 'kept', pgttl._each_column(telling, kept, '{new} COLLATE "C"'),
            'found', pgttl._each_column(telling, kept, '{now}'),
            'has_key', (SELECT coalesce(string_agg(pgttl._each_column(ARRAY[c], kept, format(
                            'CAST(_pgttl_row.{name} AS {type}) %s CAST({new} AS {type})',
                            pgttl._equals_sql(destination, c.name))), ' AND '), 'true')
                        FROM unnest(telling) AS c WHERE c.name = ANY (pgttl._best_key(destination))))),
        'paired', concat('_pgttl_row.tableoid = _pgttl_leaf_found AND _pgttl_row.ctid = _pgttl_tid_found',
                         ' AND NOT ' || pgttl._is_held_sql(holds, '_pgttl_row.tableoid, _pgttl_row.ctid', '$1')));
END
$$;

-- Inserts deleted rows, and takes their copies out of the archive. Only a trigger or a new type can alter a value.
CREATE OR REPLACE FUNCTION pgttl._insert_again_sql(
    context pgttl._context, kept pgttl._trash, relation regclass, columns pgttl._restored_column[], parts jsonb,
    OUT change_sql text, OUT inexact_sql text
)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    archive CONSTANT regclass := pgttl._table_named(kept.archive);
    may_alter CONSTANT boolean := EXISTS (SELECT FROM unnest(columns) AS c WHERE c.is_retyped) OR EXISTS (
        SELECT FROM pgttl._tree(relation) AS t JOIN pg_trigger AS g ON g.tgrelid = t.member WHERE g.tgtype & 3 = 3);
BEGIN
    parts := parts || jsonb_build_object(
        'columns', pgttl._each_column(columns, kept, '{name}'),
        'wanted', pgttl._each_column(columns, kept, '{old} COLLATE "C"'),
        'values', pgttl._each_column(columns, kept, 'CAST({old} AS {type})'),
        'got', CASE WHEN may_alter THEN pgttl._each_column(columns, kept, '{now}') ELSE 'NULL' END);
    change_sql := pgttl._statement(context, $sql$ {name} AS (
    INSERT INTO {relation} AS _pgttl_row ({columns}) OVERRIDING SYSTEM VALUE SELECT {values} FROM {source}{and_path}
    RETURNING {returned}, ARRAY[{got}] AS _pgttl_got)$sql$, parts);
    inexact_sql := CASE WHEN may_alter THEN pgttl._fill(
        'EXISTS (SELECT _pgttl_got FROM {name} EXCEPT ALL SELECT ARRAY[{wanted}] FROM {source})', parts)
            ELSE 'false' END;
    IF has_table_privilege(archive, 'DELETE') AND has_table_privilege(archive, 'SELECT') THEN
        change_sql := change_sql || pgttl._statement(context, $sql$,
{name}_archived AS (DELETE FROM {archive} AS _pgttl_row USING {pairs}{and_path} WHERE {paired})$sql$,
            parts || jsonb_build_object('archive', archive::text)
                || pgttl._pairing_parts(context, kept, archive, archive::text,
                ARRAY(SELECT c FROM unnest(columns) AS c WHERE pgttl._has_column(archive, c.name)),
                    parts ->> 'source'));
    END IF;
END
$$;

-- Gives each value that the policy changed its old one, in rows where all of those are still as it left them.
CREATE OR REPLACE FUNCTION pgttl._update_back_sql(
    context pgttl._context, kept pgttl._trash, relation regclass, columns pgttl._restored_column[], parts jsonb,
    OUT change_sql text, OUT inexact_sql text
)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    width CONSTANT integer := cardinality(kept.column_names);
    key_columns CONSTANT text[] := pgttl._best_key(relation);
    places CONSTANT integer[] := ARRAY(
        SELECT DISTINCT place FROM (SELECT unnest(kept.images)::text[] OFFSET 0) AS x (image),
            generate_series(1, width) AS place
        WHERE x.image[place] IS DISTINCT FROM x.image[place + width]);
    changed CONSTANT pgttl._restored_column[] := ARRAY(SELECT c FROM unnest(columns) AS c WHERE c.place = ANY (places));
BEGIN
    PERFORM pgttl._refuse(changed = '{}', '42703', 'the columns that the policy changed are gone', 'Add them again.');
    change_sql := pgttl._statement(context, $sql$ {name} AS (
    UPDATE {rows} AS _pgttl_row SET {changes} FROM {pairs}{and_path} WHERE {paired} AND {untouched}
    RETURNING {returned}, {exact} AS _pgttl_is_exact)$sql$, parts || jsonb_build_object(
        'rows', pgttl._keyed_rows_sql(relation),
        'changes', pgttl._each_column(changed, kept,
            '{name} = CASE WHEN {old} IS DISTINCT FROM {new} THEN CAST({old} AS {type}) ELSE _pgttl_row.{name} END'),
        'untouched', pgttl._each_column(changed, kept,
            '({old} IS NOT DISTINCT FROM {new} OR {now} IS NOT DISTINCT FROM {new})', ' AND '),
        'exact', pgttl._each_column(changed, kept,
            '({old} IS NOT DISTINCT FROM {new} OR {now} IS NOT DISTINCT FROM {old})', ' AND ')
    ) || pgttl._pairing_parts(context, kept, relation, pgttl._keyed_rows_sql(relation), ARRAY(
        SELECT c FROM unnest(columns) AS c
        WHERE (key_columns <@ kept.column_names) IS NOT TRUE OR c.name = ANY (key_columns)), parts ->> 'source'));
    inexact_sql := pgttl._fill('EXISTS (SELECT FROM {name} WHERE NOT _pgttl_is_exact)', parts);
END
$$;

-- Returns a change for each of "parts", in their order. The user's triggers run in here.
CREATE OR REPLACE FUNCTION pgttl._restore(context pgttl._context, parts pgttl._trash[])
RETURNS pgttl._change[] LANGUAGE plpgsql SET plan_cache_mode = auto SET lc_monetary = 'C' AS $$
DECLARE
    kept pgttl._trash;
    relation regclass;
    images text[] := '{}'::text[];
    named jsonb;
    built record;
    changes text[];
    outcomes text[];
    inexact text[];
    done record;
BEGIN
    context.policy.capture := '{}';
    FOREACH kept IN ARRAY parts LOOP
        relation := pgttl._destination(context.policy, kept);
        context.target.audited_key := CASE WHEN (context.policy).audit = 'keys' THEN pgttl._best_key(relation) END;
        context.target.key_types := pgttl._column_types(relation, (context.target).audited_key);
        named := jsonb_build_object(
            'name', '_pgttl_' || cardinality(images), 'relation', relation::text, 'relation_id', relation::oid,
            'source', format('(SELECT unnest($4[%s:%s])::text[] AS _pgttl_image OFFSET 0) AS _pgttl_kept',
                             cardinality(images) + 1, cardinality(images) + cardinality(kept.images)),
            'returned', coalesce(pgttl._list((context.target).audited_key, '_pgttl_row.%I'), '1'),
            'audit', pgttl._audit_sql(context), 'key', quote_nullable((context.target).audited_key));
        IF kept.is_update THEN
            built := pgttl._update_back_sql(context, kept, relation, pgttl._restored_columns(relation, kept), named);
        ELSE
            built := pgttl._insert_again_sql(context, kept, relation, pgttl._restored_columns(relation, kept), named);
        END IF;
        images := images || kept.images;
        changes := changes || built.change_sql;
        inexact := inexact || built.inexact_sql;
        outcomes := outcomes || pgttl._fill('(SELECT ROW({relation_id}, settled, keys, data, ''undo'', {key})'
            '::pgttl._change FROM (SELECT count(*) AS settled, {audit} FROM {name}) AS counted)', named);
    END LOOP;
    SELECT * INTO done FROM pgttl._query(format('WITH %s SELECT ARRAY[%s], %s', array_to_string(changes, ', '),
        array_to_string(outcomes, ', '), array_to_string(inexact, ' OR ')), locators => images
    ) AS x (changes pgttl._change[], is_inexact boolean);
    PERFORM pgttl._refuse((SELECT sum(c.settled) FROM unnest(done.changes) AS c) <> cardinality(images), '27000',
        'the row was written since, is gone, is under a hold, or was refused by a trigger', 'Put it right by hand.');
    PERFORM pgttl._refuse(done.is_inexact, '27000', 'a trigger, or a column''s new type, would alter the row',
                          'Let the trigger pass when pgttl.origin is ttl_undo, or change the type back.');
    PERFORM pgttl._execute_as_written((context.policy).search_path,
                                      'SET CONSTRAINTS ALL IMMEDIATE; SET CONSTRAINTS ALL DEFERRED');
    RETURN done.changes;
END
$$;
