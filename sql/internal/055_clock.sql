-- A clock that was ahead leaves waits that end too far in the future. None may stop work once the
-- clock has been put right.

-- When a wait ends, counted from now if it was set at a time that has not come yet.
CREATE OR REPLACE FUNCTION pgttl._wait_ends(set_at timestamptz, ends_at timestamptz)
RETURNS timestamptz LANGUAGE sql
RETURN CASE
    WHEN set_at > clock_timestamp() AND isfinite(ends_at) THEN clock_timestamp() - (set_at - ends_at)
    ELSE ends_at
END;

-- NULL for a time that is recorded as past, and is not.
CREATE OR REPLACE FUNCTION pgttl._if_past(moment timestamptz)
RETURNS timestamptz LANGUAGE sql
RETURN CASE WHEN moment <= clock_timestamp() THEN moment END;

-- Ends the back-offs that last longer than any could have been set to, and restarts a timed pause
-- that has not begun yet. It changes nothing else, so anyone may call it. Was there any?
CREATE OR REPLACE FUNCTION pgttl._correct_waits(for_policy bigint)
RETURNS boolean LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    moment CONSTANT timestamptz := clock_timestamp();
    -- The minute is for a wait that another session sets while this runs.
    latest CONSTANT timestamptz := moment + interval '1 minute'
        + greatest((pgttl._settings_of(for_policy)).retry_after, '1 hour');
    corrected boolean;
BEGIN
    WITH failures AS (
        UPDATE pgttl._failures AS f SET retry_at = moment
        WHERE f.policy_id = for_policy AND f.retry_at > latest RETURNING 1),
    progress AS (
        UPDATE pgttl._progress AS g
        SET retry_at = CASE WHEN g.retry_at > latest THEN moment ELSE g.retry_at END,
            overflow_until = CASE WHEN g.overflow_until > latest THEN moment ELSE g.overflow_until END
        WHERE g.policy_id = for_policy AND greatest(g.retry_at, g.overflow_until) > latest RETURNING 1),
    pause AS (
        UPDATE pgttl._policies AS p
        SET paused_until = pgttl._wait_ends(p.paused_at, p.paused_until), paused_at = moment
        WHERE p.id = for_policy AND p.paused_at > clock_timestamp() AND isfinite(p.paused_until) RETURNING 1)
    SELECT EXISTS (TABLE failures UNION ALL TABLE progress UNION ALL TABLE pause) INTO corrected;
    RETURN corrected;
END
$$;
