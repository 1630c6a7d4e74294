-- The views and reports. The order of their columns is public, so no linter may sort it.
-- sqlfluff:exclude_rules:ST06

CREATE OR REPLACE VIEW pgttl.policies AS
SELECT
    p.name AS policy,
    pgttl._relation(p.home, p.id) AS relation,
    pgttl._declarer(p.home, p.id) AS owner,
    p.deadline,
    p.after,
    p.only_when,
    p.unless,
    p.action,
    p.changes,
    pgttl._archive(row(p.*)) AS archive_to,
    p.routine,
    p.time_zone,
    p.epoch_unit,
    p.audit,
    p.capture,
    p.wake,
    p.index,
    coalesce(p.paused_until > clock_timestamp(), FALSE) AS paused,
    CASE
        WHEN p.paused_until > clock_timestamp() THEN nullif(p.paused_until, 'infinity')
    END AS paused_until,
    s.batch_size,
    s.max_rows_per_pass,
    s.min_interval,
    s.notify_window,
    pgttl._poll_every(row(p.*), s.poll_every, FALSE) AS poll_every,
    s.retry_after,
    s.max_rows_per_second,
    s.max_replica_lag,
    s.run_window,
    s.audit_keep
FROM pgttl._seen_policies AS p
INNER JOIN pgttl._settings_in_force AS s ON p.id = s.policy_id
WHERE p.dropped_at IS NULL AND pgttl._may_watch(p.home);

COMMENT ON VIEW pgttl.policies IS 'Each policy''s definition, and the settings in force.';

-- Has a row fallen due with no trigger firing, as in a rewrite of the table, while the leader sleeps
-- past it and will not poll?
CREATE OR REPLACE FUNCTION pgttl._is_overslept(for_policy bigint, work_at timestamptz)
RETURNS boolean LANGUAGE sql AS $$
    SELECT CASE WHEN -pgttl._leader_lateness() > 2 + coalesce(date_part('epoch',
                         pgttl._poll_every(ROW(p.*), (pgttl._settings_of(p.id)).poll_every, false)), 0)
                THEN pg_sequence_last_value(pgttl._gate(ROW(p.*))) > pgttl._gate_value(ROW(p.*), work_at) END
    FROM pgttl._seen_policies AS p WHERE p.id = for_policy AND p.wake = 'notify'
$$;

CREATE OR REPLACE FUNCTION pgttl._status(
    for_policy bigint, driver text,
    OUT state text, OUT next_deadline timestamptz, OUT overdue_by interval, OUT due_estimate bigint,
    OUT failing_rows bigint, OUT last_error text
)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    max_lag CONSTANT interval := (pgttl._settings_of(for_policy)).max_replica_lag;
BEGIN
    SELECT x.state, x.next_deadline, x.due_estimate, x.failing_rows, x.last_error
    INTO state, next_deadline, due_estimate, failing_rows, last_error
    FROM pgttl._inspect(for_policy, true) AS x;
    IF next_deadline <= clock_timestamp() AND state <> 'paused' THEN
        overdue_by := clock_timestamp() - greatest(next_deadline, '0001-01-01 00:00+00');
        IF state = 'ok' AND driver IS NULL THEN
            state := 'stalled';
        ELSIF state = 'ok' AND driver = 'supervisor' AND pgttl._is_overslept(for_policy, next_deadline) THEN
            PERFORM pg_sleep(0.2);  -- a notification may be on its way
            IF pgttl._is_overslept(for_policy, next_deadline)
                    AND (pgttl._inspect(for_policy, false)).next_deadline <= next_deadline THEN
                state := 'stalled';
                last_error := 'rows fell due with no write to announce them, and the supervisor is asleep.'
                    ' Call pgttl.wake';
            END IF;
        ELSIF max_lag IS NOT NULL THEN
            last_error := coalesce(last_error, pgttl._replica_delay(max_lag));
        END IF;
    END IF;
END
$$;

CREATE OR REPLACE VIEW pgttl.status AS
SELECT
    p.name AS policy,
    x.state,
    x.next_deadline,
    x.overdue_by,
    x.due_estimate,
    x.failing_rows,
    coalesce(h.settled, 0) AS settled_total,
    h.last_pass_at,
    x.last_error,
    d.driver
FROM pgttl._seen_policies AS p
INNER JOIN pgttl._health AS h ON p.id = h.policy_id
CROSS JOIN pgttl._driver() AS d (driver)
CROSS JOIN LATERAL pgttl._status(h.policy_id, d.driver) AS x
WHERE p.dropped_at IS NULL;

COMMENT ON VIEW pgttl.status IS
'How each policy stands now: ok, failing, paused, needs_index, broken or stalled.';

CREATE OR REPLACE VIEW pgttl.batches WITH (security_barrier) AS
SELECT
    b.batch,
    p.name AS policy,
    b.row_count,
    b.settled_at,
    b.duration,
    b.action,
    b.reason
FROM pgttl._batches AS b
INNER JOIN pgttl._policies AS p ON b.policy_id = p.id
WHERE pgttl._may_watch(p.home);

COMMENT ON VIEW pgttl.batches IS 'A row per batch, kept for audit_keep.';

CREATE OR REPLACE VIEW pgttl.audit WITH (security_barrier) AS
SELECT
    p.name AS policy,
    r.key,
    r.data,
    b.action,
    b.reason,
    b.settled_at,
    b.batch
FROM pgttl._batches AS b
INNER JOIN pgttl._own_policies AS p ON b.policy_id = p.id
CROSS JOIN LATERAL pgttl._batch_rows(b.row_count, b.key_columns, b.keys, b.data) AS r;

COMMENT ON VIEW pgttl.audit IS 'A row per settled row, kept for audit_keep.';

CREATE OR REPLACE VIEW pgttl.failures WITH (security_barrier) AS
SELECT
    p.name AS policy,
    f.key,
    f.sqlstate,
    f.message,
    f.attempts,
    f.retry_at
FROM pgttl._failures AS f
INNER JOIN pgttl._own_policies AS p ON f.policy_id = p.id;

COMMENT ON VIEW pgttl.failures IS 'Due rows that could not be settled, up to 1,000 a policy.';

CREATE OR REPLACE FUNCTION pgttl.preview(policy text)
RETURNS TABLE (
    due bigint, held bigint, in_scope bigint, no_deadline bigint, oldest_due timestamptz,
    cascades text[]
)
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT * FROM jsonb_to_record(pgttl._call(pgttl._find(policy, 'watch'), 'preview')) AS x (
        due bigint, held bigint, in_scope bigint, no_deadline bigint, oldest_due timestamptz, cascades text[])
$$;

COMMENT ON FUNCTION pgttl.preview IS 'Counts the rows that a policy would settle now, and changes nothing.';

CREATE OR REPLACE FUNCTION pgttl.explain(policy text)
RETURNS TABLE (purpose text, statement text, plan text, buffers bigint)
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT * FROM jsonb_to_recordset(pgttl._call(pgttl._find(policy, 'watch'), 'explain'))
        AS x (purpose text, statement text, plan text, buffers bigint)
$$;

COMMENT ON FUNCTION pgttl.explain IS
'Each statement that a policy runs, with its plan. The reads are run, and show their buffers.';
