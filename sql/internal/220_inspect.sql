-- How a policy stands, as a driver or a monitor sees it: no key and no row's value.

CREATE OR REPLACE VIEW pgttl._health WITH (security_barrier) AS
SELECT
    p.id AS policy_id,
    g.retry_at,
    pgttl._if_past(g.last_pass_at) AS last_pass_at,
    pgttl._if_past(g.last_work_at) AS last_work_at,
    pgttl._shown_error(p.home, g.error_sqlstate, g.error_message) AS error,
    g.overflow_rows
    + (
        SELECT count(*) FROM pgttl._failures AS f
        WHERE f.policy_id = p.id
    ) AS failing_rows,
    (
        SELECT min(f.sqlstate) FROM pgttl._failures AS f
        WHERE f.policy_id = p.id
    ) AS row_sqlstate,
    (
        SELECT sum(y.settled) FROM pgttl._tallies AS y
        WHERE y.policy_id = p.id
    )::bigint AS settled,
    (
        SELECT max(b.settled_at) FROM pgttl._batches AS b
        WHERE b.policy_id = p.id AND b.settled_at <= (SELECT clock_timestamp())
    ) AS last_batch_at
FROM pgttl._policies AS p
LEFT JOIN pgttl._progress AS g ON p.id = g.policy_id
WHERE pgttl._may_watch(p.home);

-- The policies that the current role may drive, with dropped ones whose audit still needs trimming.
CREATE OR REPLACE VIEW pgttl._roster WITH (security_barrier) AS
SELECT
    p.id,
    p.name,
    p.dropped_at IS NOT NULL AS dropped,
    -- Changes with the policy, for a driver that cannot hear notifications.
    md5(concat(p.revision, p.paused_until, p.dropped_at, pgttl._settings_of(p.id))) AS stamp
FROM pgttl._policies AS p
WHERE
    pgttl._may_drive(p.home)
    AND (p.dropped_at IS NULL OR EXISTS (
        SELECT FROM pgttl._batches AS b
        WHERE b.policy_id = p.id
    ));

CREATE OR REPLACE FUNCTION pgttl._advisory_locks(purpose text)
RETURNS TABLE (pid integer, objid oid, mode text) LANGUAGE sql AS $$
    SELECT l.pid, l.objid, l.mode FROM pg_catalog.pg_locks AS l
    JOIN pg_catalog.pg_database AS d ON d.oid = l.database AND d.datname = current_database()
    WHERE l.locktype = 'advisory' AND l.classid = pgttl._lock_class(purpose)::oid
      AND l.objsubid = 2 AND l.granted
$$;

CREATE OR REPLACE FUNCTION pgttl._leader()
RETURNS integer LANGUAGE sql AS $$
    SELECT min(l.pid) FROM pgttl._advisory_locks('leader') AS l
    WHERE l.objid = 0 AND l.mode = 'ExclusiveLock'
$$;

-- By how many seconds the leader is late for what it promised to do next.
CREATE OR REPLACE FUNCTION pgttl._leader_lateness()
RETURNS double precision LANGUAGE sql AS $$
    SELECT date_part('epoch', clock_timestamp()) - pg_sequence_last_value('pgttl._promise')
$$;

CREATE OR REPLACE FUNCTION pgttl._driver()
RETURNS text LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT CASE WHEN pgttl._leader() IS NOT NULL AND (pgttl._leader_lateness() > 60) IS NOT TRUE
                THEN 'supervisor'
                ELSE (SELECT max(d.kind) FROM pgttl._drivers AS d
                      WHERE pgttl._seconds_until(d.alive_until) BETWEEN 0.001 AND 151) END
$$;

-- Never raises for the policy's sake, and does not wait for a table that is locked.
-- "work_at" is when a row is due; "next_deadline" is when a pass may then take it.
CREATE OR REPLACE FUNCTION pgttl._inspect(
    policy_id bigint, estimate boolean,
    OUT state text, OUT work_at timestamptz, OUT next_deadline timestamptz, OUT due_estimate bigint,
    OUT failing_rows bigint, OUT last_error text, OUT locked boolean
)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET lock_timeout = '20ms' AS $$
DECLARE
    p pgttl._policies;
    h record;
    seen jsonb;
    hint text;
BEGIN
    SELECT * INTO p FROM pgttl._seen_policies AS x WHERE x.id = policy_id;
    SELECT x.error, x.failing_rows, x.row_sqlstate INTO h
    FROM pgttl._health AS x WHERE x.policy_id = p.id;
    failing_rows := h.failing_rows;
    last_error := coalesce(h.error, CASE WHEN failing_rows > 0 THEN format(
        '%s failing (SQLSTATE %s); see pgttl.failures',
        CASE failing_rows WHEN 1 THEN '1 row is' ELSE failing_rows || ' rows are' END,
        h.row_sqlstate) END);
    state := CASE WHEN last_error IS NULL THEN 'ok' ELSE 'failing' END;
    locked := false;
    IF p.paused_until > clock_timestamp() THEN
        state := 'paused';
        next_deadline := nullif(p.paused_until, 'infinity');
        RETURN;
    END IF;

    BEGIN
        seen := pgttl._call(p, 'look', jsonb_build_object('estimate', estimate));
        RAISE SQLSTATE 'TT000';  -- lets go of the table's locks
    EXCEPTION
        WHEN SQLSTATE 'TT000' THEN
            NULL;
        WHEN OTHERS THEN
            GET STACKED DIAGNOSTICS hint = PG_EXCEPTION_HINT;
            locked := pgttl._is_conflict(SQLSTATE);
            state := CASE WHEN locked THEN state ELSE 'broken' END;
            last_error := CASE WHEN locked THEN 'another transaction has locked the table'
                ELSE pgttl._shown_error(p.home, SQLSTATE, pgttl._storable_error(p, SQLSTATE, SQLERRM, hint)) END;
            RETURN;
    END;
    IF seen ? 'needs_index' THEN
        state := 'needs_index';
        last_error := pgttl._needs_index_message(p);
        RETURN;
    END IF;
    work_at := (seen ->> 'next')::timestamptz;
    due_estimate := (seen ->> 'estimate')::bigint;
    next_deadline := pgttl._next_pass_at(p, work_at);
END
$$;

-- Work that is due inside run_window keeps its own time, so that it shows as overdue.
CREATE OR REPLACE FUNCTION pgttl._next_pass_at(p pgttl._policies, work_at timestamptz)
RETURNS timestamptz LANGUAGE plpgsql AS $$
DECLARE
    earliest CONSTANT timestamptz := greatest(work_at, clock_timestamp());
    opens CONSTANT timestamptz := pgttl._in_window((pgttl._settings_of(p.id)).run_window, earliest);
BEGIN
    RETURN CASE WHEN work_at IS NULL OR opens = earliest THEN work_at ELSE opens END;
END
$$;
