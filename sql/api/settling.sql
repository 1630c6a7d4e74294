-- Settling rows, and asking when there will be some.

CREATE OR REPLACE FUNCTION pgttl.settle(policy text)
RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    stored CONSTANT pgttl._policies := pgttl._find(policy, 'drive');
    settled bigint;
BEGIN
    PERFORM pgttl._correct_waits(stored.id) WHERE pgttl._read_committed();
    settled := pgttl._call(stored, 'settle', '{}', 'drive')::bigint;
    PERFORM pgttl._trim(stored.id) WHERE pgttl._read_committed();
    RETURN settled;
END
$$;

COMMENT ON FUNCTION pgttl.settle IS 'Settles one batch in the caller''s transaction, and returns its row count.';

CREATE OR REPLACE PROCEDURE pgttl.run(
    policy text DEFAULT NULL, time_limit interval DEFAULT NULL, INOUT settled bigint DEFAULT NULL
)
LANGUAGE plpgsql AS $$
DECLARE
    stop_at pg_catalog.timestamptz;
    ids bigint[];
BEGIN
    CALL pgttl._first_transaction();
    PERFORM pgttl._refuse(time_limit <= '0', '22023', format('time_limit cannot be %L', time_limit),
                          'Pass a positive period, or none to finish the pass.');
    stop_at := pgttl.plus(clock_timestamp(), time_limit);
    ids := ARRAY(SELECT p.id FROM pgttl._find_all(policy, 'drive') AS p);
    settled := 0;
    CALL pgttl._drive(ids, stop_at, NULL, settled);
    IF policy IS NULL THEN
        ids := ARRAY(SELECT r.id FROM pgttl._roster AS r);
    END IF;
    CALL pgttl._trim_all(ids, stop_at);
END
$$;

COMMENT ON PROCEDURE pgttl.run IS
'One pass over all that is due, policies in turn, with a commit per batch. Needs autocommit.';

CREATE OR REPLACE FUNCTION pgttl.next_deadline(policy text DEFAULT NULL)
RETURNS timestamptz LANGUAGE plpgsql AS $$
DECLARE
    stored pgttl._policies;
    seen pgttl._standing;
    earliest timestamptz;
BEGIN
    FOR stored IN SELECT * FROM pgttl._find_all(policy, 'watch') LOOP
        seen := pgttl._inspect(stored.id, false, '(,)', NULL);
        IF seen.locked THEN
            SELECT pgttl._next_pass_at(stored, least(x.due_at, x.retry_at)) INTO seen.next_deadline
            FROM jsonb_populate_record(NULL::pgttl._sight, pgttl._call(stored, 'look')) AS x;
        ELSIF seen.state = 'broken' AND policy IS NOT NULL THEN
            PERFORM pgttl._refuse(true, '55000', seen.last_error, 'pgttl.doctor() lists what is wrong.');
        ELSIF seen.state IN ('broken', 'needs_index') THEN
            RAISE WARNING 'pgttl: %', seen.last_error;
        END IF;
        earliest := least(earliest, seen.next_deadline);
    END LOOP;
    RETURN earliest;
END
$$;

COMMENT ON FUNCTION pgttl.next_deadline IS 'When there is work next, for one policy or any; NULL if never.';

CREATE OR REPLACE FUNCTION pgttl._expire_by_key(policy text, key jsonb, reason text)
RETURNS text LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    stored CONSTANT pgttl._policies := pgttl._find(policy, 'see');
BEGIN
    IF NOT pgttl._may_request(stored.id, 'expire') THEN
        PERFORM pgttl._refuse(true, '42501',
            format('role %I may not expire rows under policy %L', current_user, policy),
            'It needs the level user, and the right to make the same change to any row of the table.');
    END IF;
    RETURN pgttl._call(stored, 'expire', jsonb_build_object('key', key, 'reason', reason), 'expire') #>> '{}';
END
$$;

CREATE OR REPLACE FUNCTION pgttl.expire_if_due(policy text, key jsonb)
RETURNS text LANGUAGE sql
RETURN pgttl._expire_by_key(policy, key, NULL);

COMMENT ON FUNCTION pgttl.expire_if_due IS
'Settles one row if it is due. Returns settled, not_due, held, out_of_scope or missing.';

CREATE OR REPLACE FUNCTION pgttl.expire_now(policy text, key jsonb, reason text)
RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgttl._refuse((octet_length(reason) BETWEEN 1 AND 1000 AND reason <> 'ttl') IS NOT TRUE, '22023',
        'expire_now needs a reason of 1 to 1,000 bytes, other than ''ttl''',
        'Say why the row goes early, like ''cancelled''. The reason ttl is kept for deadlines.');
    RETURN pgttl._expire_by_key(policy, key, reason);
END
$$;

COMMENT ON FUNCTION pgttl.expire_now IS
'Settles one row whatever its deadline, under the given reason. only_when and unless still apply.';
