-- What a policy's triggers name. catalog/gates.sql tells how they keep writers silent.

CREATE OR REPLACE FUNCTION pgttl._notify()
RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    led boolean := true;
BEGIN
    -- Once for each policy in a transaction. The mark is rolled back with a savepoint, as the
    -- notification is.
    IF TG_ARGV[0] = ANY (string_to_array(current_setting('pgttl.notified', true), ' ')) THEN
        RETURN NULL;
    END IF;
    PERFORM set_config('pgttl.notified', concat(current_setting('pgttl.notified', true), ' ', TG_ARGV[0]), true);
    -- If the leader's lock is free, nobody is listening: disarm, so that later writes stay silent.
    -- A new leader cannot start while this holds the lock, and the rollback lets go of it. The
    -- leader's own session would always get it, when one policy's action feeds another's table.
    IF current_setting('pgttl.leading', true) IS DISTINCT FROM 'on' THEN
        BEGIN
            IF pg_try_advisory_xact_lock_shared(pgttl._lock_class('leader'), 0) THEN
                led := false;
                PERFORM pgttl._set_gate(TG_ARGV[0]::bigint, NULL);
                RAISE SQLSTATE 'TT000';
            END IF;
        EXCEPTION WHEN OTHERS THEN
            NULL;  -- nothing here may fail the write
        END;
    END IF;
    IF led THEN
        PERFORM pg_notify('pgttl', 'write ' || TG_ARGV[0]);
    END IF;
    RETURN NULL;
END
$$;
