-- The statements of the actions that take whole partitions. A partition stays whole if a hold covers a row of it.

CREATE OR REPLACE FUNCTION pgttl._partition_sql(context pgttl._context, member oid)
RETURNS text LANGUAGE sql STABLE AS $$
    SELECT pgttl._statement(context, (context.action).statement,
        (context.action).parts || jsonb_build_object('partition', member::regclass::text, 'parent', (
            SELECT i.inhparent::regclass::text FROM pg_inherits AS i WHERE i.inhrelid = member)))
$$;

CREATE OR REPLACE FUNCTION pgttl._has_held_row(context pgttl._context, member oid)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN (context.due).unheld IS NOT NULL AND ((context.due).unheld = 'false' OR (
        SELECT x.is_held FROM pgttl._query(pgttl._statement(context,
            'SELECT EXISTS (SELECT FROM {partition} AS {row}{and_path} WHERE NOT ({free}))',
            jsonb_build_object('partition', member::regclass::text))) AS x (is_held boolean)));
END
$$;

-- The partitions that will be taken, but for the due ones that hold a held row.
CREATE OR REPLACE FUNCTION pgttl._free_partitions(context pgttl._context)
RETURNS TABLE (member oid, locator text, bounds text[], due_at timestamptz) LANGUAGE sql AS $$
    SELECT * FROM pgttl._partitions(context.policy, context.target) AS x
    WHERE CASE WHEN (context.due).unheld IS NULL OR x.due_at > context.moment THEN true
               ELSE NOT pgttl._has_held_row(context, x.member) END
$$;

-- True for a row in a partition that is due, and is not held.
CREATE OR REPLACE FUNCTION pgttl._in_free_partitions_sql(context pgttl._context)
RETURNS text LANGUAGE sql AS $$
    SELECT format('tableoid = ANY (%L::oid[])', ARRAY(
        SELECT x.member FROM pgttl._free_partitions(context) AS c, pgttl._tree(c.member) AS x
        WHERE c.due_at <= context.moment))
$$;
