-- Rows that cannot be settled back off, durably, while the rest go on.

CREATE OR REPLACE FUNCTION pgttl._failure_cap()
RETURNS integer LANGUAGE sql IMMUTABLE AS $$
    SELECT 1000
$$;

-- An error's text can quote a row's key, which a policy that audits only counts keeps nowhere.
CREATE OR REPLACE FUNCTION pgttl._storable_error(
    p pgttl._policies, code text, message text, hint text
)
RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN p.audit = 'counts' AND pgttl._is_about_a_value(code)
                THEN format('SQLSTATE %s; the text is withheld since audit is counts', code)
                ELSE pgttl._with_hint(message, hint) END
$$;

CREATE OR REPLACE FUNCTION pgttl._shown_error(home text, code text, message text, who name DEFAULT current_user)
RETURNS text LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN pgttl._is_about_a_value(code) AND NOT pgttl._owns(home, who)
                THEN format('SQLSTATE %s; the policy''s owner can see the text', code)
                ELSE message END
$$;

-- A row that was updated has a new locator, and keeps its count of attempts through its key.
CREATE OR REPLACE FUNCTION pgttl._note_failure(
    p pgttl._policies, s pgttl._settings, row_locator text, row_key jsonb, failed pgttl._change
)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    tries integer;
BEGIN
    WITH earlier AS (
        DELETE FROM pgttl._own_failures AS f
        WHERE f.policy_id = p.id AND (f.locator = row_locator OR (f.key = row_key
              AND split_part(f.locator, ' ', 1) = split_part(row_locator, ' ', 1)))
        RETURNING f.attempts)
    SELECT coalesce(max(e.attempts), 0) + 1 INTO tries FROM earlier AS e;
    INSERT INTO pgttl._own_failures (policy_id, locator, key, sqlstate, message, attempts, retry_at)
    VALUES (p.id, row_locator, row_key, failed.error_code,
            pgttl._storable_error(p, failed.error_code, failed.error_message, failed.error_hint),
            tries, clock_timestamp() + pgttl._back_off(s.retry_after, tries))
    ON CONFLICT DO NOTHING;
END
$$;

CREATE OR REPLACE FUNCTION pgttl._key_of(
    p pgttl._policies, t pgttl._target, picked pgttl._picked, place integer
)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    leaf CONSTANT oid := coalesce(picked.leaves[place], t.relation);
    found_row record;
BEGIN
    IF pgttl._audited_key(p, t) IS NULL THEN
        RETURN NULL;
    END IF;
    SELECT * INTO found_row FROM pgttl._query(format(
        'SELECT jsonb_build_object(%s) AS key FROM %s WHERE %s AND num_nulls(%s) = 0',
        pgttl._list(t.key_columns, '%1$L, %1$I'), pgttl._from_sql(p, t, leaf), pgttl._rows_sql(t),
        pgttl._list(t.key_columns, '%I')
    ), NULL, leaf, picked.tids[place:place], picked.locators[place:place])
        AS x (key jsonb);
    RETURN found_row.key;
END
$$;

CREATE OR REPLACE FUNCTION pgttl._failing(p pgttl._policies, retry_later_than timestamptz)
RETURNS text[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(SELECT f.locator FROM pgttl._own_failures AS f
                 WHERE f.policy_id = p.id AND f.retry_at > retry_later_than);
END
$$;

-- Forgets the failures whose rows have gone, changed, or stopped being due.
CREATE OR REPLACE FUNCTION pgttl._forget_failures(
    p pgttl._policies, t pgttl._target, moment timestamptz
)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    listed CONSTANT text[] := pgttl._failing(p, '-infinity');
    tids tid[];
    remaining record;
BEGIN
    IF listed = '{}' THEN
        RETURN;
    END IF;
    tids := ARRAY(SELECT substring(x FROM '^\d+ (\(\d+,\d+\)) ')::tid FROM unnest(listed) AS x);
    BEGIN
        SELECT * INTO remaining FROM pgttl._query(format(
            'SELECT array_agg(%1$s) AS locators FROM %2$s WHERE %3$s AND %4$s',
            pgttl._locator_sql(t), pgttl._from_sql(p, t, NULL),
            CASE WHEN t.distributed THEN pgttl._rows_sql(t) ELSE 'ctid = ANY ($3)' END,
            format('CASE WHEN %s = ANY ($4) THEN %s END', pgttl._locator_sql(t), pgttl._due_sql(p))
        ), moment, NULL, tids, ARRAY(SELECT x FROM unnest(listed) AS x WHERE starts_with(x, '[') = t.distributed))
            AS x (locators text[]);
    EXCEPTION WHEN OTHERS THEN
        IF p.unless IS NULL OR NOT pgttl._is_about_a_value(SQLSTATE) THEN
            RAISE;
        END IF;
        p.unless := NULL;  -- the guard is what these rows fail on
        PERFORM pgttl._forget_failures(p, t, moment);
        RETURN;
    END;
    DELETE FROM pgttl._own_failures AS f
    WHERE f.policy_id = p.id AND f.locator = ANY (listed)
      AND f.locator <> ALL (coalesce(remaining.locators, '{}'));
END
$$;

CREATE OR REPLACE FUNCTION pgttl._progress_of(p pgttl._policies)
RETURNS pgttl._progress LANGUAGE plpgsql AS $$
DECLARE
    g pgttl._progress;
BEGIN
    SELECT * INTO g FROM pgttl._own_progress AS x WHERE x.policy_id = p.id;
    RETURN g;
END
$$;

-- Progress is only about pace, so a batch does not wait for another that is writing it.
CREATE OR REPLACE FUNCTION pgttl._save_progress(g pgttl._progress)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM pgttl._own_progress AS x WHERE x.policy_id = g.policy_id FOR UPDATE SKIP LOCKED;
    IF FOUND THEN
        UPDATE pgttl._own_progress AS x
        SET last_pass_at = g.last_pass_at, last_work_at = g.last_work_at,
            slow_batch_size = g.slow_batch_size, saved_pass = g.saved_pass,
            error_sqlstate = g.error_sqlstate, error_message = g.error_message,
            error_count = g.error_count, retry_at = g.retry_at,
            overflow_rows = g.overflow_rows, overflow_mark = g.overflow_mark,
            overflow_locator = g.overflow_locator, overflow_count = g.overflow_count,
            overflow_until = g.overflow_until
        WHERE x.policy_id = g.policy_id;
    END IF;
END
$$;

-- Ends every back-off of a policy.
CREATE OR REPLACE FUNCTION pgttl._retry_now(for_policy bigint)
RETURNS void LANGUAGE sql AS $$
    UPDATE pgttl._own_failures SET retry_at = clock_timestamp() WHERE policy_id = for_policy;
    UPDATE pgttl._own_progress
    SET last_work_at = NULL, saved_pass = NULL,
        retry_at = CASE WHEN retry_at IS NOT NULL THEN clock_timestamp() END,
        overflow_until = CASE WHEN overflow_rows > 0 THEN clock_timestamp() END
    WHERE policy_id = for_policy;
$$;
