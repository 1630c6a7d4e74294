-- The rule due_when: a condition that a row must meet, and that may read any table and the clock.

CREATE OR REPLACE FUNCTION pgttl._compile_due_when(draft pgttl._draft)
RETURNS pgttl._draft LANGUAGE plpgsql AS $$
DECLARE
    policy CONSTANT pgttl._policies := draft.policy;
    reading pgttl._reading;
BEGIN
    IF policy.due_when IS NULL THEN
        RETURN draft;
    END IF;
    PERFORM pgttl._check_condition(policy.search_path, 'due_when', policy.due_when, draft.row_sql);
    reading := pgttl._bind_again(policy, draft.relation, 'due_when', policy.due_when,
        CASE WHEN (draft.earlier).due_when = policy.due_when THEN (draft.earlier).due_when_sql END);
    draft.policy.due_when_sql := reading.rendered;
    IF num_nonnulls(policy.deadline, policy.keep_last) = 0 THEN
        -- As in "id NOT IN (SELECT id ...)", where a subquery's column has taken the row's name.
        PERFORM pgttl._refuse(
            reading.columns = '{}' AND policy.only_when IS NULL AND NOT pgttl._names_whole_row(reading.rendered),
            '22023', 'due_when names no column of the row, so every row would fall due at once',
            format('Qualify the row''s columns, like %I.id.', policy.row_name));
        draft.policy.index := 'none';  -- there is no order to walk in
    END IF;
    RETURN pgttl._take_reading(draft, reading);
END
$$;

CREATE OR REPLACE FUNCTION pgttl._add_due_when(due pgttl._due, policy pgttl._policies)
RETURNS pgttl._due LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF policy.due_when IS NOT NULL THEN
        due.ripe := pgttl._both(due.ripe, format('(%s) IS TRUE', policy.due_when_sql));
        due.polls := true;
    END IF;
    RETURN due;
END
$$;
