-- The action drop_partition.

CREATE OR REPLACE FUNCTION pgttl._compile_drop_partition(draft pgttl._draft)
RETURNS pgttl._draft LANGUAGE plpgsql AS $$
DECLARE
    policy CONSTANT pgttl._policies := draft.policy;
BEGIN
    PERFORM pgttl._refuse(num_nonnulls(policy.only_when, policy.unless) > 0 OR policy.capture <> '{}', '22023',
        'drop_partition drops whole partitions, so it takes no only_when, unless or capture',
        'Leave them out, or use action => ''delete''.');
    draft.policy.index := 'none';
    RETURN draft;
END
$$;

-- DETACH checks the foreign keys that point at the partition's rows.
CREATE OR REPLACE FUNCTION pgttl._prepare_drop_partition(context pgttl._context)
RETURNS pgttl._context LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    context.action.statement := 'ALTER TABLE {root} DETACH PARTITION {partition}; DROP TABLE {partition}';
    RETURN context;
END
$$;

CREATE OR REPLACE FUNCTION pgttl._action_drop_partition(OUT action pgttl._action)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    action.privileges := '{DELETE}';
    action.removes_rows := true;
    action.hides_rows := false;
    action.keeps_rows := false;
    action.may_cascade := false;
    action.takes_partitions := true;
    action.runs_on_citus := false;
    action.compile := 'pgttl._compile_drop_partition';
    action.prepare := 'pgttl._prepare_drop_partition';
END
$$;
