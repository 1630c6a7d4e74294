-- Counting the rows that a policy would settle now.

CREATE OR REPLACE FUNCTION pgttl._count_rows(context pgttl._context)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    groups CONSTANT pgttl._groups := (context.due).groups;
BEGIN
    context.moment := clock_timestamp();
    IF (context.action).takes_partitions THEN
        context.due.lapsed := format('tableoid = ANY (%L::oid[])', ARRAY(
            SELECT x.member FROM pgttl._partitions(context.policy, context.target) AS c, pgttl._tree(c.member) AS x
            WHERE c.due_at <= context.moment));
    END IF;
    RETURN (
        SELECT to_jsonb(x) || jsonb_build_object('cascades',
            CASE WHEN (context.action).may_cascade
                 THEN pgttl._cascades((context.target).relation, pgttl._child_tables(context.policy)) ELSE '{}' END)
        FROM pgttl._query(pgttl._statement(context, $sql$
            SELECT count(*) FILTER (WHERE free), count(*) FILTER (WHERE NOT free), count(*),
                   count(*) FILTER (WHERE never), min(due_at) FILTER (WHERE free)
            FROM (SELECT CASE WHEN {lapsed} THEN CASE WHEN {ripe} THEN {unheld} END END,
                         CASE WHEN {lapsed} THEN {group_due_at} END,
                         ({due_at} < 'infinity') IS NOT TRUE
                  FROM {from} WHERE {scope}) AS x (free, due_at, never)$sql$, jsonb_build_object(
            'ripe', coalesce(groups.surveyed, 'true'), 'unheld', coalesce((context.due).unheld, 'true'),
            'group_due_at', coalesce(groups.surveyed_due_at, pgttl._due_at_sql(context.due, (context.due).mark)))
        ), context.moment) AS x (due bigint, held bigint, in_scope bigint, no_deadline bigint, oldest_due timestamptz));
END
$$;
