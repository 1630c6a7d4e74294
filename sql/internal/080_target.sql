-- Is a policy's table still the one that it was declared on, and in a shape that it can settle?
-- Each fault raises 55000, both when declaring and before every batch.

CREATE OR REPLACE FUNCTION pgttl._tree(relation regclass)
RETURNS TABLE (member oid, parent oid, depth integer) LANGUAGE sql STABLE ROWS 5 AS $$
    WITH RECURSIVE tree (member, parent, depth) AS (
        SELECT relation::oid, NULL::oid, 0
        UNION
        SELECT i.inhrelid, i.inhparent, tree.depth + 1
        FROM tree JOIN pg_catalog.pg_inherits AS i ON i.inhparent = tree.member
        WHERE NOT i.inhdetachpending)
    SELECT * FROM tree
$$;

CREATE OR REPLACE FUNCTION pgttl._base_type(type_id oid)
RETURNS regtype LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT CASE WHEN t.typtype = 'd' THEN pgttl._base_type(t.typbasetype) ELSE t.oid END
            FROM pg_catalog.pg_type AS t WHERE t.oid = type_id);
END
$$;

-- A column's length or precision, which for a domain is stored with the domain.
CREATE OR REPLACE FUNCTION pgttl._base_typmod(type_id oid, typmod integer)
RETURNS integer LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT CASE WHEN t.typtype = 'd' THEN pgttl._base_typmod(t.typbasetype, t.typtypmod) ELSE typmod END
            FROM pg_catalog.pg_type AS t WHERE t.oid = type_id);
END
$$;

-- The keys that name one row, best first: the primary key, then unique keys without NULLs.
CREATE OR REPLACE FUNCTION pgttl._unique_keys(relation regclass)
RETURNS SETOF text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT k.names
    FROM pg_catalog.pg_index AS i, LATERAL (
        SELECT array_agg(a.attname::text ORDER BY n), count(*) FILTER (WHERE a.attnotnull)
        FROM generate_series(0, i.indnkeyatts - 1) AS n
        JOIN pg_catalog.pg_attribute AS a ON a.attrelid = relation AND a.attnum = i.indkey[n]
    ) AS k (names, not_null)
    WHERE i.indrelid = relation AND i.indisunique AND i.indisvalid AND i.indpred IS NULL
      AND k.not_null = i.indnkeyatts
    ORDER BY i.indisprimary DESC, i.indnkeyatts, k.names;
END
$$;

-- The operator by which a key column is unique. That of citext, say, is not in pg_catalog.
CREATE OR REPLACE FUNCTION pgttl._equals_sql(relation regclass, key_column text)
RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((
        SELECT format('OPERATOR(%s.%s)', o.oprnamespace::regnamespace, o.oprname)
        FROM pg_attribute AS a
        JOIN pg_index AS i ON i.indrelid = a.attrelid AND i.indisunique AND i.indpred IS NULL
        JOIN pg_opclass AS c ON c.oid = i.indclass[array_position(i.indkey::smallint[], a.attnum)]
        JOIN pg_amop AS m ON m.amopfamily = c.opcfamily AND m.amopstrategy = 3
                         AND m.amoplefttype = c.opcintype AND m.amoprighttype = c.opcintype
        JOIN pg_operator AS o ON o.oid = m.amopopr AND o.oprnamespace <> 'pg_catalog'::regnamespace
        WHERE a.attrelid = relation AND a.attname = key_column::name AND a.atttypid >= 16384 LIMIT 1), '=');
END
$$;

-- Foreign keys that point at the table or at one of its children.
CREATE OR REPLACE FUNCTION pgttl._incoming_keys(relation regclass)
RETURNS SETOF pg_catalog.pg_constraint LANGUAGE sql STABLE AS $$
    SELECT c.* FROM pg_catalog.pg_constraint AS c
    WHERE c.contype = 'f' AND c.confrelid IN (SELECT t.member FROM pgttl._tree(relation) AS t)
      AND NOT EXISTS (SELECT FROM pg_catalog.pg_constraint AS parent
                      WHERE parent.oid = c.conparentid
                        AND parent.confrelid IN (SELECT t.member FROM pgttl._tree(relation) AS t))
$$;

CREATE OR REPLACE FUNCTION pgttl._cascades(relation regclass)
RETURNS text[] LANGUAGE sql STABLE AS $$
    SELECT ARRAY(SELECT format('%I on %s', c.conname, pgttl._name(c.conrelid))
                 FROM pgttl._incoming_keys(relation) AS c WHERE c.confdeltype = 'c' ORDER BY 1)
$$;

-- Archiving must lose nothing: no column, no precision, and no child row.
CREATE OR REPLACE FUNCTION pgttl._archive_columns(t pgttl._target)
RETURNS text[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    archive CONSTANT text := pgttl._name(t.archive);
    lost text;
BEGIN
    PERFORM pgttl._refuse(
        NOT EXISTS (SELECT FROM pg_catalog.pg_class AS c WHERE c.oid = t.archive
                    AND c.relkind IN ('r', 'p') AND c.relpersistence <> 't'),
        '55000', format('the archive of %s is gone, or is not a lasting table', t.name),
        'Declare the policy with an ordinary or partitioned table as archive_to.');
    PERFORM pgttl._refuse(
        t.archive IN (SELECT x.member FROM pgttl._tree(t.relation) AS x)
            OR t.relation IN (SELECT x.member FROM pgttl._tree(t.archive) AS x
                              JOIN pg_catalog.pg_class AS c ON c.oid = x.member
                              WHERE c.relispartition),
        '55000', format('rows archived to %s would stay in %s', archive, t.name),
        'Archive to a separate table.');
    lost := nullif(array_to_string(pgttl._cascades(t.relation), ', '), '');
    PERFORM pgttl._refuse(lost IS NOT NULL, '55000',
        format('archiving %s would lose the rows that ON DELETE CASCADE removes: %s', t.name, lost),
        'Use action => ''call'' with a function that archives the children too.');

    SELECT string_agg(DISTINCT format('%I %s', a.attname, format_type(a.atttypid, a.atttypmod)), ', ')
    INTO lost
    FROM pg_catalog.pg_attribute AS a
    WHERE a.attrelid = ANY (t.leaves || t.relation::oid) AND a.attnum > 0 AND NOT a.attisdropped
      AND NOT EXISTS (
        SELECT FROM pg_catalog.pg_attribute AS place, pg_catalog.pg_attribute AS root,
             pgttl._base_type(a.atttypid) AS source, pgttl._base_type(place.atttypid) AS kept,
             pgttl._base_typmod(place.atttypid, place.atttypmod) AS kept_typmod
        WHERE place.attrelid = t.archive AND place.attname = a.attname
          AND root.attrelid = t.relation AND root.attname = a.attname
          AND (place.attgenerated = '' OR a.attgenerated <> '')
          AND (kept = 'text'::regtype
               OR (kept = source AND kept_typmod IN (-1, pgttl._base_typmod(a.atttypid, a.atttypmod)))
               OR (kept = 'varchar'::regtype AND source IN ('text'::regtype, 'varchar'::regtype))
               OR (kept_typmod = -1 AND array_position(ARRAY['int2', 'int4', 'int8', 'numeric']::regtype[], source)
                   < array_position(ARRAY['int2', 'int4', 'int8', 'numeric']::regtype[], kept))));
    PERFORM pgttl._refuse(lost IS NOT NULL, '55000',
        format('%s has no place for these columns of %s: %s', archive, t.name, lost),
        'Add them to the archive with the same names and types. A column that only an inheritance'
        ' child has needs a policy on that child.');

    RETURN ARRAY(SELECT a.attname::text FROM pg_catalog.pg_attribute AS a
                 JOIN pg_catalog.pg_attribute AS place
                   ON place.attrelid = t.archive AND place.attname = a.attname
                 WHERE a.attrelid = t.relation AND a.attnum > 0 AND NOT a.attisdropped
                   AND place.attgenerated = '' ORDER BY a.attnum);
END
$$;

CREATE OR REPLACE FUNCTION pgttl._check_readable(relation regclass)
RETURNS void LANGUAGE sql AS $$
    SELECT pgttl._refuse(true, '55000',
        format('%s has the foreign table %s as a child, whose rows cannot be locked and audited in'
               ' one transaction', pgttl._name(relation), pgttl._name(f.ftrelid)),
        'Declare a policy on each local child, and one in the database that holds the rest.')
    FROM pgttl._tree(relation) AS x JOIN pg_catalog.pg_foreign_table AS f ON f.ftrelid = x.member;
    SELECT pgttl._refuse(row_security_active(relation), '55000',
        format('row security on %s may hide rows from role %I', pgttl._name(relation), current_user),
        format('ALTER TABLE %s NO FORCE ROW LEVEL SECURITY, or declare the policy as an owner with'
               ' BYPASSRLS.', pgttl._name(relation)));
$$;

CREATE OR REPLACE FUNCTION pgttl._describe(p pgttl._policies, relation regclass)
RETURNS pgttl._target LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    t pgttl._target;
    members oid[] := ARRAY[relation];
    found_here record;
BEGIN
    t.relation := relation;
    t.name := pgttl._name(relation);
    t.ignore_deadline := false;
    IF (SELECT c.relhassubclass FROM pg_catalog.pg_class AS c WHERE c.oid = relation) THEN
        members := ARRAY(SELECT DISTINCT x.member FROM pgttl._tree(relation) AS x);
    END IF;
    SELECT array_agg(c.oid ORDER BY c.oid) FILTER (WHERE c.relkind = 'r') AS leaves,
           bool_or(c.relkind = 'f') AS foreign_child,
           bool_or(c.relkind = 'p') AS partitioned,
           bool_or(c.relhastriggers) AS triggers,
           bool_or(c.relhasrules) AS rules,
           bool_and(pg_has_role(c.relowner, 'USAGE') AND NOT c.relforcerowsecurity) AS all_mine
    INTO found_here
    FROM pg_catalog.pg_class AS c WHERE c.oid = ANY (members);

    IF found_here.foreign_child OR row_security_active(relation) THEN
        PERFORM pgttl._check_readable(relation);
    ELSIF found_here.rules AND EXISTS (
        SELECT FROM pg_catalog.pg_rewrite AS r WHERE r.ev_class = relation
           AND r.ev_type::text = CASE p.action WHEN 'update' THEN '2' WHEN 'delete' THEN '4'
                                               WHEN 'archive' THEN '4' END) THEN
        PERFORM pgttl._refuse(true, '55000',
            format('a rule on %s rewrites the policy''s statement, so the audit could be wrong', t.name),
            'Replace the rule with a trigger, or use action => ''call''.');
    END IF;

    t.leaves := coalesce(found_here.leaves, '{}');
    t.has_children := found_here.partitioned OR cardinality(members) > 1;
    t.has_triggers := false;
    t.can_veto := false;
    -- An older snapshot may still list a child that has left the tree.
    t.direct := NOT t.has_children
        OR (found_here.all_mine AND NOT found_here.rules AND pgttl._read_committed());
    IF found_here.triggers THEN
        -- In tgtype, bit 1 is FOR EACH ROW and bit 2 is BEFORE.
        SELECT count(*) > 0, count(*) FILTER (WHERE g.tgtype & 3 = 3) > 0,
               t.direct AND NOT (t.has_children AND count(*) FILTER (WHERE g.tgtype & 1 = 0) > 0)
        INTO t.has_triggers, t.can_veto, t.direct
        FROM pg_catalog.pg_trigger AS g
        WHERE g.tgrelid = ANY (members) AND NOT g.tgisinternal AND g.tgfoid <> 'pgttl._notify'::regproc;
    END IF;
    IF t.has_children AND concat(p.changes_sql, p.unless_sql) ~ '\mDEFAULT\M|"\.\*' THEN
        t.direct := false;  -- a child has its own defaults, and its whole row may have more columns
    END IF;
    IF found_here.partitioned AND p.action = 'update' AND t.direct THEN
        -- Only an update through the root can move a row to another partition.
        t.direct := NOT EXISTS (
            SELECT FROM pg_catalog.pg_partitioned_table AS k
            JOIN pg_catalog.pg_attribute AS a ON a.attrelid = k.partrelid
            WHERE k.partrelid = ANY (members) AND a.attname = ANY (p.assigned_columns)
              AND (a.attnum = ANY (k.partattrs) OR k.partexprs IS NOT NULL));
    END IF;

    t.key_columns := (SELECT k.names FROM pgttl._unique_keys(relation) AS k (names) LIMIT 1);
    t.key_types := pgttl._column_types(relation, t.key_columns);
    t.distributed := pgttl._is_distributed(relation);
    IF t.distributed THEN
        PERFORM pgttl._check_distributed(p, t);
    END IF;
    IF p.action = 'archive' THEN
        t.archive := pgttl._archive(p);
        t.all_columns := pgttl._archive_columns(t);
    END IF;
    RETURN t;
END
$$;

-- What has happened to the policy's columns since it was declared, or NULL. Its second anchor is a
-- statistics object over them.
CREATE OR REPLACE FUNCTION pgttl._column_fault(p pgttl._policies, relation regclass)
RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    types CONSTANT text[] := pgttl._column_types(relation, p.used_columns);
    anchored CONSTANT text := (
        SELECT (pg_get_statisticsobjdef_expressions(s.oid))[1] FROM pg_catalog.pg_statistic_ext AS s
        WHERE s.stxname = ('columns_' || p.id)::name AND s.stxnamespace = to_regnamespace(p.home)
          AND s.stxrelid = relation);
BEGIN
    IF anchored IS NULL THEN
        RETURN format('one of the columns that it uses (%s) was dropped',
                      pgttl._list(p.used_columns, '%I'));
    ELSIF anchored <> pgttl._anchor_sql(p.used_columns) THEN
        RETURN format('a column was renamed: it was declared on (%s), now called %s',
                      pgttl._list(p.used_columns, '%I'), substr(anchored, 10));
    ELSIF types IS DISTINCT FROM p.used_types THEN
        RETURN (SELECT format('the type of column %I changed from %s to %s', c.name, c.was, c.now)
                FROM unnest(p.used_columns, p.used_types, types) AS c (name, was, now)
                WHERE c.was IS DISTINCT FROM c.now LIMIT 1);
    END IF;
    RETURN NULL;
END
$$;

CREATE OR REPLACE FUNCTION pgttl._broken(p pgttl._policies, cause text)
RETURNS void LANGUAGE sql AS $$
    SELECT pgttl._refuse(cause IS NOT NULL, '55000',
        format('policy %L is broken: %s', p.name, cause),
        'Undo that, declare the policy again as the table''s owner, or drop it.')
$$;

-- Locks the table first, so that what is checked here holds until the transaction ends.
CREATE OR REPLACE FUNCTION pgttl._lock_own_table(p pgttl._policies, lock_mode text)
RETURNS regclass LANGUAGE plpgsql AS $$
DECLARE
    relation CONSTANT regclass := pgttl._relation(p.home, p.id);
    table_name CONSTANT text := pgttl._name(relation);
    fault text;
BEGIN
    IF relation IS NULL THEN
        PERFORM pgttl._broken(p, format('its table %s was dropped', p.table_name));
    ELSIF NOT pgttl._owns_table(relation) THEN
        PERFORM pgttl._broken(p, format('role %I no longer owns %s', current_user, table_name));
    END IF;
    IF NOT pgttl._lock_table(relation, lock_mode) THEN
        PERFORM pgttl._refuse(true, '40001',
            format('%s was renamed or dropped while pgttl waited for it', table_name), 'Try again.');
    END IF;
    fault := pgttl._column_fault(p, relation);
    IF fault IS NOT NULL THEN
        PERFORM pgttl._broken(p, fault);
    END IF;
    RETURN relation;
END
$$;

CREATE OR REPLACE FUNCTION pgttl._open(p pgttl._policies, lock_mode text)
RETURNS pgttl._target LANGUAGE plpgsql AS $$
DECLARE
    relation CONSTANT regclass := pgttl._lock_own_table(p, lock_mode);
BEGIN
    IF p.bindings <> '[]' THEN
        PERFORM pgttl._lock_bound_tables(p);
        PERFORM pgttl._broken(p, pgttl._binding_fault(p));
    END IF;
    RETURN pgttl._describe(p, relation);
END
$$;

-- LOCK takes a name, which may belong to another table by the time the lock is granted.
CREATE OR REPLACE FUNCTION pgttl._lock_table(relation regclass, lock_mode text)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    table_name CONSTANT text := pgttl._name(relation);
BEGIN
    EXECUTE format('LOCK TABLE %s IN %s MODE', table_name, lock_mode);
    RETURN to_regclass(table_name) IS NOT DISTINCT FROM relation;
EXCEPTION WHEN undefined_table OR invalid_schema_name THEN
    RETURN false;
END
$$;
