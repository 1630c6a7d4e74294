-- Rows of one table that refer to each other. A foreign key is checked when the statement ends, so
-- a chain, a tree or a cycle can go in one statement, if it goes whole.

-- The condition that a row refers to _pgttl_parent, and the columns of the parent that it needs.
CREATE OR REPLACE FUNCTION pgttl._reference_parts(target pgttl._target)
RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT jsonb_build_object('refers', string_agg(x.refers, ' OR '), 'referred', string_agg(x.referred, ', '))
        FROM (
            SELECT string_agg(format('_pgttl_parent._pgttl_%s_%s OPERATOR(%s.%s) %I', k.oid, c.place,
                                     o.oprnamespace::regnamespace, o.oprname, child.attname), ' AND '),
                   string_agg(format('%I AS _pgttl_%s_%s', parent.attname, k.oid, c.place), ', ')
            FROM pg_constraint AS k,
                 unnest(k.conkey, k.confkey, k.conpfeqop) WITH ORDINALITY AS c (child, parent, operator_id, place)
            JOIN pg_attribute AS child ON child.attrelid = target.relation AND child.attnum = c.child
            JOIN pg_attribute AS parent ON parent.attrelid = target.relation AND parent.attnum = c.parent
            JOIN pg_operator AS o ON o.oid = c.operator_id
            WHERE k.oid = ANY (target.self_keys) GROUP BY k.oid) AS x (refers, referred));
END
$$;

-- Those of the rows that are still due, with every due row that refers to them, to any depth. A row
-- that is not due is left out, and blocks its parent. If they are more than a batch may have, it
-- returns the rows as they were given: the attempt then fails, and is halved.
CREATE OR REPLACE FUNCTION pgttl._with_referrers(context pgttl._context, tids tid[])
RETURNS tid[] LANGUAGE plpgsql AS $$
DECLARE
    most CONSTANT integer := least((context.settings).batch_size,
                                   (context.settings).max_rows_per_pass - context.settled_before);
BEGIN
    RETURN (SELECT CASE WHEN cardinality(x.family) > most THEN tids ELSE x.family END FROM pgttl._query(
        pgttl._statement(context, $sql$WITH RECURSIVE _pgttl_family (_pgttl_place) AS (
    SELECT ctid FROM {from} WHERE {picked} AND {due}
    UNION
    SELECT _pgttl_child._pgttl_found
    FROM _pgttl_family,
         LATERAL (SELECT {referred} FROM {table} WHERE ctid = _pgttl_place) AS _pgttl_parent,
         LATERAL (SELECT ctid FROM {table} WHERE ({refers}) AND {due}) AS _pgttl_child (_pgttl_found))
SELECT ARRAY(SELECT _pgttl_place FROM _pgttl_family LIMIT $5)$sql$, pgttl._reference_parts(context.target)),
        context.moment, (context.target).relation, tids, most => most + 1) AS x (family tid[]));
END
$$;
