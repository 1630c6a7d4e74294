-- Takes every lock that the install needs before it changes anything, so that it later waits for
-- nobody. It locks no table of the user's. Sessions queue behind each request, so a try ends well
-- before any of them would look for a deadlock, and lets go of all that it got.

DO $$
DECLARE
    -- A call reads one of these first. Once they are locked, calls wait at the door holding nothing.
    doors CONSTANT name[] := '{_settings_in_force,_seen_policies,_claimable_subscriptions,_claimable_events}';
    own_timeout CONSTANT text := current_setting('lock_timeout');
    give_up_at CONSTANT timestamptz := clock_timestamp() + coalesce(nullif(own_timeout::interval, '0'), '1 min');
    longest_try CONSTANT interval := current_setting('deadlock_timeout')::interval / 2;
    this_try interval := least('100 ms', longest_try);
    try_ends_at timestamptz;
    command text;
BEGIN
    LOOP
        BEGIN
            try_ends_at := clock_timestamp() + this_try;
            FOR command IN
                -- LOCK on a view would lock the tables under it too, out of order.
                SELECT CASE c.relkind
                    WHEN 'v' THEN format('ALTER VIEW %s RESET (check_option)', c.oid::regclass)
                    ELSE format('LOCK TABLE %s', c.oid::regclass) END
                FROM pg_class AS c
                WHERE c.relnamespace = 'pgttl'::regnamespace AND c.relkind IN ('r', 'v')
                  AND c.relname NOT IN ('_installed', '_migrations')
                  AND (starts_with(c.relname, '_') OR c.relname = ANY (current_setting('pgttl.views')::name[]))
                ORDER BY starts_with(c.relname, '_'), array_position(doors, c.relname), c.relkind DESC, c.relname
            LOOP
                PERFORM set_config('lock_timeout', greatest(1, ceil(
                    1000 * date_part('epoch', try_ends_at - clock_timestamp())))::text, true);
                EXECUTE command;
            END LOOP;
            PERFORM set_config('lock_timeout', own_timeout, true);
            RETURN;
        EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
            IF clock_timestamp() >= give_up_at THEN
                RAISE lock_not_available USING MESSAGE = 'open transactions kept pgttl''s tables locked',
                    HINT = 'Nothing was changed. Try again when they have ended.';
            END IF;
        END;
        this_try := least(this_try * 1.2, longest_try);
        PERFORM pg_sleep_for(this_try * (0.5 + random()));
    END LOOP;
END
$$;
