-- The rule only_when: the rows that a policy is about.

CREATE OR REPLACE FUNCTION pgttl._compile_scope(draft pgttl._draft)
RETURNS pgttl._draft LANGUAGE plpgsql AS $$
DECLARE
    policy CONSTANT pgttl._policies := draft.policy;
    reading pgttl._reading;
BEGIN
    PERFORM pgttl._check_condition(policy.search_path, 'only_when', policy.only_when, draft.row_sql);
    reading := pgttl._bind(policy, draft.relation, 'only_when', policy.only_when, policy.search_path);
    draft := pgttl._take_reading(draft, reading);
    draft.due_columns := draft.due_columns || reading.columns;
    draft.policy.scope_sql := (pgttl._render(policy, draft.relation, 'predicate', reading.rendered, 'only_when',
        'It must be immutable and name the row''s own columns. Put what reads the clock or another table in unless.'
    )).plain;
    RETURN draft;
END
$$;

CREATE OR REPLACE FUNCTION pgttl._add_scope(due pgttl._due, policy pgttl._policies)
RETURNS pgttl._due LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    due.scope := policy.scope_sql;
    RETURN due;
END
$$;
