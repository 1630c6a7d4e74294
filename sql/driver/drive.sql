-- The loop behind pgttl.run and the pg_cron tick. It speaks the protocol and holds no private type,
-- so an upgrade can commit between two of its steps. A procedure that commits can have no SET clause
-- and no EXCEPTION block around the COMMIT, so it pins its path anew in each transaction.

-- The message of a COMMIT where none is allowed, in the server's language.
CREATE OR REPLACE FUNCTION pgttl._cannot_commit_message()
RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE 'DO ''BEGIN COMMIT; END''';
    RETURN NULL;
EXCEPTION WHEN invalid_transaction_termination THEN
    RETURN SQLERRM;
END
$$;

CREATE OR REPLACE PROCEDURE pgttl._new_transaction()
LANGUAGE plpgsql AS $$
BEGIN
    COMMIT;
    SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    SET LOCAL search_path = pg_catalog, pg_temp;
END
$$;

CREATE OR REPLACE PROCEDURE pgttl._first_transaction()
LANGUAGE plpgsql AS $$
BEGIN
    SET LOCAL search_path = pg_catalog, pg_temp;
    -- A COMMIT in this block always fails, but for another reason where one would be allowed.
    BEGIN
        COMMIT;
    EXCEPTION WHEN invalid_transaction_termination THEN
        PERFORM pgttl._refuse(SQLERRM = pgttl._cannot_commit_message(), '2D000',
            'pgttl.run commits each batch, so it cannot be called inside a transaction;'
            ' pgttl.settle can',
            'CALL it by itself with autocommit on, or use SELECT pgttl.settle(policy).');
    END;
    CALL pgttl._new_transaction();
END
$$;

-- Gives the policies a batch each in turn until every one has finished a pass, or until "stop_at".
-- A policy that finishes early is looked at again meanwhile, so a backlog delays no deadline.
-- A tick has "stay_until": pace decides when its passes begin, and it waits for those before then.
CREATE OR REPLACE PROCEDURE pgttl._drive(
    ids bigint[], stop_at timestamptz, stay_until timestamptz, INOUT settled bigint
)
LANGUAGE plpgsql AS $$
DECLARE
    tick boolean;
    look_every pg_catalog.float8;
    memos pg_catalog.jsonb[];
    ready pg_catalog.timestamptz[];
    awaited boolean[];
    i integer;
    step pg_catalog.jsonb;
    wait pg_catalog.float8;
    said pg_catalog.text[];
    problem pg_catalog.text;
BEGIN
    SET LOCAL search_path = pg_catalog, pg_temp;
    tick := stay_until IS NOT NULL;
    look_every := greatest(1, cardinality(ids) * 0.01);
    memos := array_fill(NULL::jsonb, ARRAY[cardinality(ids)]);
    ready := array_fill(clock_timestamp(), ARRAY[cardinality(ids)]);
    awaited := array_fill(true, ARRAY[cardinality(ids)]);
    WHILE true = ANY (awaited) AND (clock_timestamp() >= stop_at) IS NOT TRUE LOOP
        -- pg_cron does not stop a job that is running when it is unscheduled.
        EXIT WHEN tick AND NOT EXISTS (SELECT FROM pgttl._own_drivers AS d WHERE d.kind = 'pg_cron');
        SELECT r.place INTO i FROM unnest(ready) WITH ORDINALITY AS r (at, place)
        ORDER BY r.at, r.place LIMIT 1;
        wait := pgttl._seconds_until(least(ready[i], stop_at));
        IF wait > 0 THEN
            PERFORM pg_sleep(least(wait, 0.5));  -- a sleeping statement holds back vacuum
            CALL pgttl._new_transaction();
            CONTINUE;
        END IF;

        step := pgttl._v1_step(ids[i], coalesce(memos[i], '{}'),
                               CASE WHEN memos[i] IS NULL AND NOT tick THEN 'run' ELSE 'timer' END, false, false);
        CALL pgttl._new_transaction();
        memos[i] := step -> 'memo';
        settled := settled + coalesce((step ->> 'settled')::bigint, 0);
        wait := least((step ->> 'wait')::float8, CASE WHEN step -> 'needs_notify' = 'true' THEN look_every END);
        ready[i] := clock_timestamp() + make_interval(secs => least(wait, 86400));
        IF step ? 'dropped' THEN
            awaited[i] := false;
        ELSIF tick AND step ? 'status' THEN
            awaited[i] := coalesce((step ->> 'pass_in')::float8 <= pgttl._seconds_until(stay_until), false);
        ELSIF NOT tick AND step ->> 'finished' IS NOT NULL THEN
            awaited[i] := false;
            IF (pgttl._settings_of(ids[i])).max_rows_per_pass IS NOT NULL THEN
                ready[i] := 'infinity';
            END IF;
        END IF;

        problem := coalesce(step ->> 'error', step ->> 'delay', CASE
            WHEN (step #>> '{finished,failed}')::bigint > 0 THEN 'some rows failed; see pgttl.failures'
            WHEN (step #>> '{finished,locked}')::bigint > 0 AND NOT tick
                THEN 'locks kept some due rows for a later pass' END);
        IF problem IS NOT NULL AND problem IS DISTINCT FROM said[i] THEN
            RAISE WARNING 'pgttl: policy %: %',
                (SELECT quote_literal(r.name) FROM pgttl._roster AS r WHERE r.id = ids[i]), problem;
            said[i] := problem;
        END IF;
        -- The timer has fired and will not fire again, so this call must end.
        PERFORM pgttl._refuse(step -> 'timed_out' = 'true', '57014',
            'canceling pgttl.run due to statement timeout',
            'Finished batches are committed, and the next is smaller. Pass time_limit to stop in time.');
    END LOOP;
END
$$;

CREATE OR REPLACE PROCEDURE pgttl._trim_all(ids bigint[], stop_at timestamptz)
LANGUAGE plpgsql AS $$
DECLARE
    id bigint;
BEGIN
    SET LOCAL search_path = pg_catalog, pg_temp;
    FOREACH id IN ARRAY ids LOOP
        WHILE pgttl._trim(id) = '-infinity' AND (clock_timestamp() >= stop_at) IS NOT TRUE LOOP
            CALL pgttl._new_transaction();
        END LOOP;
    END LOOP;
END
$$;
