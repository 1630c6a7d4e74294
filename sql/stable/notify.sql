-- What a policy's triggers name. catalog/gates.sql tells how they keep writers silent.

-- Is there a leader to tell? If its lock is free, nobody is listening: disarm, so that later writes
-- stay silent. That does no harm at any time, so anyone may call this.
CREATE OR REPLACE FUNCTION pgttl._is_led(policy_id bigint)
RETURNS boolean LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    led boolean := true;
BEGIN
    -- A new leader cannot start while this holds the lock, and the rollback lets go of it. The
    -- leader's own session would always get it, when one policy's action feeds another's table.
    IF current_setting('pgttl.leading', true) IS DISTINCT FROM 'on'
            AND pg_try_advisory_xact_lock_shared(pgttl._lock_class('leader'), 0) THEN
        PERFORM pgttl._set_gate(policy_id, NULL);
        led := false;
        RAISE SQLSTATE 'TT000';
    END IF;
    RETURN led;
EXCEPTION WHEN OTHERS THEN
    RETURN led;  -- nothing here may fail the write
END
$$;

-- Says that a row may be anywhere, once for each policy in a transaction. The mark is rolled back
-- with a savepoint, as the notification is.
CREATE OR REPLACE FUNCTION pgttl._notify_anywhere(policy_id bigint)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF policy_id::text = ANY (string_to_array(current_setting('pgttl.notified', true), ' ')) THEN
        RETURN;
    END IF;
    PERFORM set_config('pgttl.notified', concat(current_setting('pgttl.notified', true), ' ', policy_id), true);
    IF pgttl._is_led(policy_id) THEN
        PERFORM pg_notify('pgttl', 'write ' || policy_id);
    END IF;
END
$$;

-- The triggers of release 0.1.0 call this, until their policy is refreshed.
CREATE OR REPLACE FUNCTION pgttl._notify()
RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- A load comes here for each row, and is spared the call.
    IF (TG_ARGV[0] = ANY (string_to_array(current_setting('pgttl.notified', true), ' '))) IS NOT TRUE THEN
        PERFORM pgttl._notify_anywhere(TG_ARGV[0]::bigint);
    END IF;
    RETURN NULL;
END
$$;
