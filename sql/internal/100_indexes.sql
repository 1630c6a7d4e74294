-- Finding, building and releasing the index that a policy walks.

CREATE OR REPLACE FUNCTION pgttl._size(tables oid[])
RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT coalesce(sum(pg_relation_size(t)), 0) FROM unnest(tables) AS t);
END
$$;

-- Are these tables of the tree small enough to index while writes wait, or to read whole?
CREATE OR REPLACE FUNCTION pgttl._is_small(t pgttl._target, tables oid[])
RETURNS boolean LANGUAGE sql AS $$
    SELECT CASE WHEN t.distributed THEN pgttl._has_few_rows(t.relation)
                ELSE pgttl._size(tables) <= 8 * 1024 * 1024 END
$$;

-- A random tag in the name marks an index as pgttl's. A partition's index counts with its root's.
CREATE OR REPLACE FUNCTION pgttl._has_tag(index_id oid, tag text)
RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM pg_catalog.pg_class AS c
                   WHERE c.oid = ANY (ARRAY[index_id, pg_partition_root(index_id)::oid])
                     AND starts_with(c.relname, 'pgttl_' || tag || '_'));
END
$$;

CREATE OR REPLACE FUNCTION pgttl._own_index(p pgttl._policies, member oid)
RETURNS pg_catalog.pg_index LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT i FROM pg_catalog.pg_index AS i
            WHERE i.indrelid = member AND pgttl._has_tag(i.indexrelid, p.index_tags[1]) LIMIT 1);
END
$$;

-- For a table that the planner cannot be asked about: a Citus table, or one with no partition yet.
CREATE OR REPLACE FUNCTION pgttl._matching_index(p pgttl._policies, member oid)
RETURNS oid LANGUAGE sql STABLE SET quote_all_identifiers = on AS $$
    SELECT min(i.indexrelid) FROM pg_index AS i
    WHERE i.indrelid = member AND i.indisvalid
      AND pg_index_column_has_property(i.indexrelid, 1, 'orderable')
      AND btrim(pg_get_indexdef(i.indexrelid, 1, false), '()') = btrim(p.deadline_sql, '()')
      AND btrim(pg_get_expr(i.indpred, i.indrelid), '()')
          IS NOT DISTINCT FROM btrim(p.scope_sql, '()')
$$;

-- The index with which the planner walks one table in deadline order, if any, and whether the walk
-- has to step over rows that are out of scope.
CREATE OR REPLACE FUNCTION pgttl._walked_index(
    p pgttl._policies, member oid, OUT index_id oid, OUT filters boolean
)
LANGUAGE plpgsql SET enable_sort = off SET enable_seqscan = off SET enable_bitmapscan = off
SET max_parallel_workers_per_gather = 0 AS $$
DECLARE
    own CONSTANT pg_catalog.pg_index := pgttl._own_index(p, member);
    explained record;
    plan jsonb;
BEGIN
    filters := false;
    -- The planner can pass over a new index until the transactions older than it have ended.
    IF own.indisvalid THEN
        index_id := own.indexrelid;
    ELSIF pgttl._is_distributed(member)
            OR EXISTS (SELECT FROM pg_catalog.pg_partitioned_table AS t WHERE t.partrelid = member) THEN
        index_id := pgttl._matching_index(p, member);
    ELSE
        SELECT * INTO explained FROM pgttl._query(format(
            'EXPLAIN (FORMAT JSON) SELECT %s FROM ONLY %s, %s WHERE %s ORDER BY 1 LIMIT 1',
            p.deadline_sql, pgttl._name(member), pgttl._under_sql(p.search_path), pgttl._pending_sql(p)))
            AS x (plan json);
        plan := explained.plan::jsonb #> '{0,Plan,Plans,0}';
        filters := plan ? 'Filter';
        SELECT c.oid INTO index_id
        FROM pg_catalog.pg_index AS i JOIN pg_catalog.pg_class AS c ON c.oid = i.indexrelid
        WHERE i.indrelid = member AND c.relname = plan ->> 'Index Name';
    END IF;
END
$$;

-- The tables of the tree with no index to walk or, if "exact", none that holds the scope alone.
CREATE OR REPLACE FUNCTION pgttl._unindexed(p pgttl._policies, t pgttl._target, exact boolean)
RETURNS oid[] LANGUAGE plpgsql AS $$
DECLARE
    members oid[] := t.leaves;
BEGIN
    IF p.index = 'none' THEN
        RETURN '{}'::oid[];
    ELSIF t.distributed OR t.leaves = '{}' THEN
        members := ARRAY[t.relation::oid];
    ELSIF t.relation::oid <> ALL (t.leaves) AND (pgttl._own_index(p, t.relation)).indisvalid THEN
        RETURN '{}'::oid[];  -- valid on a partitioned table means valid on every partition
    END IF;
    RETURN ARRAY(SELECT member FROM unnest(members) AS member, pgttl._walked_index(p, member) AS w
                 WHERE has_table_privilege(member, 'SELECT')
                   AND (w.index_id IS NULL OR (exact AND w.filters)));
END
$$;

-- A small child that lacks the index does not stop its siblings.
CREATE OR REPLACE FUNCTION pgttl._needs_index(p pgttl._policies, t pgttl._target)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    lacking CONSTANT oid[] := pgttl._unindexed(p, t, false);
BEGIN
    RETURN lacking <> '{}' AND t.leaves <> '{}'
       AND (t.distributed OR lacking @> t.leaves OR NOT pgttl._is_small(t, lacking));
END
$$;

CREATE OR REPLACE FUNCTION pgttl._index_name(p pgttl._policies, t pgttl._target, member oid)
RETURNS TABLE (bare text, qualified text) LANGUAGE sql STABLE AS $$
    SELECT quote_ident(n.name), format('%s.%I', c.relnamespace::regnamespace, n.name)
    FROM pg_catalog.pg_class AS c, CAST(
        concat_ws('_', 'pgttl', p.index_tags[1], nullif(member, t.relation::oid), c.relname) AS name
    ) AS n (name)
    WHERE c.oid = member
$$;

-- The statements that give the policy its index. A partitioned table's is put together by hand:
-- a plain CREATE INDEX there would adopt the user's own indexes, and later drop them.
CREATE OR REPLACE FUNCTION pgttl._index_statements(
    p pgttl._policies, t pgttl._target, online boolean
)
RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    lacking CONSTANT oid[] := pgttl._unindexed(p, t, p.index = 'auto');
    manner CONSTANT text := CASE WHEN online THEN 'CONCURRENTLY ' ELSE '' END;
    statements text[] := '{}'::text[];
    attachments text[] := '{}'::text[];
    x record;
    own pg_catalog.pg_index;
BEGIN
    IF lacking = '{}' THEN
        RETURN statements;
    END IF;
    FOR x IN
        SELECT tree.*, c.relkind, n.bare, n.qualified
        FROM pgttl._tree(t.relation) AS tree
        JOIN pg_catalog.pg_class AS c ON c.oid = tree.member,
        pgttl._index_name(p, t, tree.member) AS n
        WHERE tree.member = ANY (lacking) OR t.relation::oid <> ALL (t.leaves)
        ORDER BY tree.depth, tree.member
    LOOP
        own := pgttl._own_index(p, x.member);
        IF x.relkind = 'r' AND NOT own.indisvalid THEN
            statements := statements || format('DROP INDEX %s%s', manner, pgttl._name(own.indexrelid));
            own := NULL;
        END IF;
        IF own.indexrelid IS NULL THEN
            statements := statements || format('CREATE INDEX %s%s ON %s%s (%s)%s',
                CASE WHEN x.relkind = 'r' THEN manner END, x.bare,
                CASE WHEN x.relkind = 'p' THEN 'ONLY ' END, pgttl._name(x.member),
                p.deadline_sql, ' WHERE ' || p.scope_sql);
        END IF;
        IF x.depth > 0 AND t.relation::oid <> ALL (t.leaves) AND NOT EXISTS (
                SELECT FROM pg_catalog.pg_inherits AS i WHERE i.inhrelid = own.indexrelid) THEN
            attachments := format('ALTER INDEX %s ATTACH PARTITION %s',
                coalesce(pgttl._name((pgttl._own_index(p, x.parent)).indexrelid),
                         (SELECT n.qualified FROM pgttl._index_name(p, t, x.parent) AS n)),
                coalesce(pgttl._name(own.indexrelid), x.qualified)) || attachments;
        END IF;
    END LOOP;
    RETURN statements || attachments;
END
$$;

CREATE OR REPLACE FUNCTION pgttl._walks_tag(p pgttl._policies, tag text)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN p.index <> 'none' AND EXISTS (
        SELECT FROM pgttl._tree(pgttl._relation(p.home, p.id)) AS x,
                    pgttl._walked_index(p, x.member) AS w
        WHERE pgttl._has_tag(w.index_id, tag));
EXCEPTION WHEN syntax_error_or_access_rule_violation THEN
    RETURN false;  -- a broken policy walks nothing
END
$$;

-- Drops the indexes with these tags, but hands one to another policy that has come to rely on it.
CREATE OR REPLACE FUNCTION pgttl._release_indexes(p pgttl._policies, tags text[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    relation CONSTANT regclass := pgttl._relation(p.home, p.id);
    tag text;
    heir bigint;
    index_name text;
BEGIN
    FOREACH tag IN ARRAY tags LOOP
        SELECT o.id INTO heir FROM pgttl._own_policies AS o
        WHERE CASE WHEN o.home = p.home AND o.dropped_at IS NULL
                        AND pgttl._relation(o.home, o.id) = relation
                        AND pgttl._declarer(o.home, o.id) = current_user
                   THEN pgttl._walks_tag(ROW(o.*), tag) END
        LIMIT 1;
        IF FOUND THEN
            UPDATE pgttl._own_policies AS o SET index_tags = o.index_tags || tag WHERE o.id = heir;
            CONTINUE;
        END IF;
        FOR index_name IN
            SELECT pgttl._name(c.oid) FROM pg_catalog.pg_class AS c
            WHERE c.relname LIKE 'pgttl\_' || tag || '\_%' AND c.relkind IN ('i', 'I')
              AND NOT c.relispartition AND pg_has_role(c.relowner, 'USAGE')
        LOOP
            EXECUTE format('DROP INDEX %s', index_name);
        END LOOP;
    END LOOP;
END
$$;
