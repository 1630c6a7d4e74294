-- The action delete.

CREATE OR REPLACE FUNCTION pgttl._prepare_delete(context pgttl._context)
RETURNS pgttl._context LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    -- RETURNING fetches each deleted row again, which a delete that records nothing can do without.
    IF (context.policy).capture = '{}' AND (context.target).audited_key IS NULL THEN
        context.action.only_counts := true;
        context.action.statement := $sql$DELETE FROM {table}{using_path}
WHERE {picked}
  AND {due}$sql$;
    ELSE
        context.action.statement := $sql$WITH _pgttl_changed AS (
    DELETE FROM {table}{using_path}
    WHERE {picked}
      AND {due}
    RETURNING {returned})
SELECT count(*) AS settled, {audit}, 0::bigint AS unfinished FROM _pgttl_changed$sql$;
    END IF;
    RETURN context;
END
$$;

CREATE OR REPLACE FUNCTION pgttl._action_delete(OUT action pgttl._action)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    action.privileges := '{DELETE}';
    action.rewritten_by := '4';
    action.removes_rows := true;
    action.hides_rows := true;
    action.keeps_rows := false;
    action.may_cascade := true;
    action.takes_partitions := false;
    action.runs_on_citus := true;
    action.prepare := 'pgttl._prepare_delete';
END
$$;
