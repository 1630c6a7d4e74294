-- A table's partitions and inheritance children, their size, and the foreign keys that point at them.

CREATE OR REPLACE FUNCTION pgttl._tree(relation regclass)
RETURNS TABLE (member oid, parent oid, depth integer) LANGUAGE sql STABLE ROWS 5 AS $$
    WITH RECURSIVE tree (member, parent, depth) AS (
        SELECT relation::oid, NULL::oid, 0
        UNION
        SELECT i.inhrelid, i.inhparent, tree.depth + 1
        FROM tree JOIN pg_inherits AS i ON i.inhparent = tree.member
        WHERE NOT i.inhdetachpending)
    SELECT * FROM tree
$$;

-- A table, and all that it is a partition or an inheritance child of.
CREATE OR REPLACE FUNCTION pgttl._ancestors(relation oid)
RETURNS oid[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(WITH RECURSIVE above (member) AS (
                     SELECT relation UNION SELECT i.inhparent
                     FROM above JOIN pg_inherits AS i ON i.inhrelid = above.member)
                 TABLE above);
END
$$;

-- Could a change to these columns take a row to another partition?
CREATE OR REPLACE FUNCTION pgttl._moves_rows(relation regclass, columns text[])
RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT EXISTS (
        SELECT FROM pgttl._tree(relation) AS x
        JOIN pg_partitioned_table AS k ON k.partrelid = x.member
        JOIN pg_attribute AS a ON a.attrelid = k.partrelid
        WHERE a.attname = ANY (columns) AND (a.attnum = ANY (k.partattrs) OR k.partexprs IS NOT NULL))
$$;

-- The partitioned tables of a tree. It visits no leaf, of which there may be thousands.
CREATE OR REPLACE FUNCTION pgttl._forks(relation regclass)
RETURNS SETOF oid LANGUAGE sql STABLE ROWS 5 AS $$
    SELECT k.partrelid FROM pg_partitioned_table AS k
    WHERE relation IN (SELECT a.relid FROM pg_partition_ancestors(k.partrelid) AS a)
$$;

-- {from, to} of a range partition on one column, as written in its definition; else NULL.
CREATE OR REPLACE FUNCTION pgttl._bounds(member oid)
RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT string_to_array(translate(replace(substr(b.written, 17), ') TO (', '|'), '()''', ''), '|')
            FROM pg_class AS c, pg_get_expr(c.relpartbound, 0) AS b (written)
            WHERE c.oid = member AND starts_with(b.written, 'FOR VALUES FROM ('));
END
$$;

CREATE OR REPLACE FUNCTION pgttl._size(tables oid[])
RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT coalesce(sum(pg_relation_size(t)), 0) FROM unnest(tables) AS t);
END
$$;

-- Do these tables have values that are stored out of line, and so may be of any size?
-- Every batch asks, and the planner would read all of a small pg_class for it.
CREATE OR REPLACE FUNCTION pgttl._has_toasted_values(tables oid[])
RETURNS boolean LANGUAGE plpgsql SET enable_seqscan = off AS $$
BEGIN
    RETURN EXISTS (SELECT FROM pg_class AS c
                   WHERE c.oid = ANY (tables) AND pg_relation_size(nullif(c.reltoastrelid, 0)) > 0);
END
$$;

CREATE OR REPLACE FUNCTION pgttl._blocks(tables oid[])
RETURNS bigint LANGUAGE sql AS $$
    SELECT pgttl._size(tables) / current_setting('block_size')::integer
$$;

CREATE OR REPLACE FUNCTION pgttl._block(place tid)
RETURNS bigint LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN (place::text::point)[0]::bigint;
END
$$;

-- The place so many items on in the same block.
CREATE OR REPLACE FUNCTION pgttl._next_place(place tid, items integer)
RETURNS tid LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN format('(%s,%s)', pgttl._block(place), (place::text::point)[1] + items)::tid;
END
$$;

-- A row's address as one number: from the upper bits down, its leaf's place among the leaves, its block and its item.
CREATE OR REPLACE FUNCTION pgttl._place_number(leaves oid[], leaf oid, place tid)
RETURNS bigint LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN ((array_position(leaves, leaf) - 1)::bigint << 48) + (pgttl._block(place) << 16)
        + (place::text::point)[1]::bigint;
END
$$;

CREATE OR REPLACE FUNCTION pgttl._place_tid(number bigint)
RETURNS tid LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN format('(%s,%s)', (number >> 16) & 4294967295, number & 65535)::tid;
END
$$;

-- Foreign keys that point at the table or at one of its children. pg_constraint has no index for
-- that, and pg_depend has.
CREATE OR REPLACE FUNCTION pgttl._incoming_keys(relation regclass)
RETURNS SETOF pg_constraint LANGUAGE plpgsql STABLE ROWS 5 SET enable_seqscan = off AS $$
DECLARE
    members CONSTANT oid[] := ARRAY(SELECT t.member FROM pgttl._tree(relation) AS t);
    dependents CONSTANT oid[] := ARRAY(
        SELECT d.objid FROM pg_depend AS d
        WHERE d.refclassid = 'pg_class'::regclass AND d.refobjid = ANY (members)
          AND d.classid::bigint = 'pg_constraint'::regclass::bigint);  -- the cast keeps it off the other index
BEGIN
    RETURN QUERY
    SELECT c.* FROM pg_constraint AS c
    WHERE c.oid = ANY (dependents) AND c.contype = 'f' AND c.confrelid = ANY (members)
      AND (SELECT parent.confrelid = ANY (members) FROM pg_constraint AS parent
           WHERE parent.oid = c.conparentid) IS NOT TRUE;
END
$$;

-- The keys by which deleting from the table, and from its listed children, takes rows of other tables.
CREATE OR REPLACE FUNCTION pgttl._cascades(relation regclass, children oid[] DEFAULT '{}')
RETURNS text[] LANGUAGE sql STABLE AS $$
    SELECT ARRAY(SELECT format('%I on %s', c.conname, pgttl._name(c.conrelid))
                 FROM unnest(children || relation::oid) AS parent, pgttl._incoming_keys(parent) AS c
                 WHERE c.confdeltype = 'c'
                   AND coalesce(pg_partition_root(c.conrelid)::oid, c.conrelid) <> ALL (children)
                 ORDER BY 1)
$$;
