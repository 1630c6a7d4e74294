-- Time arithmetic that is immutable and never raises. Users' indexes, triggers and live views name
-- these, so their signatures never change, and a change to a result needs the indexes rebuilt.

CREATE OR REPLACE FUNCTION pgttl._plus_far(moment timestamptz, span interval)
RETURNS timestamptz LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE AS $$
DECLARE
    -- Seconds from 1970, five weeks inside each end of what a timestamp can hold.
    latest CONSTANT numeric := 9224315000000;
    earliest CONSTANT numeric := -210863700000;
    steps numeric[];
    step numeric;
    reached numeric;
    too_early boolean := false;
BEGIN
    IF moment = 'infinity' OR (NOT isfinite(span) AND span > '0') THEN
        RETURN timestamptz 'infinity';
    ELSIF moment = '-infinity' OR NOT isfinite(span) THEN
        RETURN timestamptz '-infinity';
    END IF;
    -- PostgreSQL adds the months, then the days, then the time, and each step can overflow.
    steps := ARRAY[(extract(year FROM span) * 12 + extract(month FROM span)) * 2629746,
                   extract(day FROM span) * 86400,
                   extract(hour FROM span) * 3600 + extract(minute FROM span) * 60
                       + extract(second FROM span)];
    reached := extract(epoch FROM moment AT TIME ZONE 'UTC');
    FOREACH step IN ARRAY steps LOOP
        reached := reached + step;
        IF reached > latest THEN
            RETURN timestamptz 'infinity';
        END IF;
        too_early := too_early OR (reached < earliest AND step < 0);
    END LOOP;
    IF too_early THEN
        RETURN CASE WHEN reached < earliest THEN timestamptz '-infinity' ELSE 'infinity' END;
    END IF;
    RETURN (moment AT TIME ZONE 'UTC' + span) AT TIME ZONE 'UTC';
END
$$;

CREATE OR REPLACE FUNCTION pgttl.plus(moment timestamptz, span interval)
RETURNS timestamptz LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN CASE
    WHEN
        moment BETWEEN '1000-01-01 00:00+00' AND '10000-01-01 00:00+00'
        AND abs(date_part('year', span)) < 1000
        AND abs(date_part('day', span)) < 365000
        AND abs(date_part('hour', span)) < 8760000
        THEN timezone('UTC', timezone('UTC', moment) + span)
    ELSE pgttl._plus_far(moment, span)
END;

COMMENT ON FUNCTION pgttl.plus(timestamptz, interval) IS
'Adds in UTC. Immutable, so it can be a deadline; a sum out of range is infinite, not an error.';

-- PostgreSQL reads an ambiguous local time as the later instant.
CREATE OR REPLACE FUNCTION pgttl._from_local(clock timestamp, zone_name text)
RETURNS timestamptz LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN CASE
    WHEN clock > '294276-12-01' THEN timestamptz 'infinity'
    WHEN clock < '4713-01-01 BC' THEN timestamptz '-infinity'
    ELSE timezone(zone_name, clock)
END;

CREATE OR REPLACE FUNCTION pgttl._from_date(due_day date, zone_name text)
RETURNS timestamptz LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN pgttl._from_local(
    CASE WHEN due_day > '294276-12-01' THEN timestamp 'infinity' ELSE due_day::timestamp END,
    zone_name
);

CREATE OR REPLACE FUNCTION pgttl._per_second(unit text)
RETURNS numeric LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN CASE unit WHEN 's' THEN 1 WHEN 'ms' THEN 1e3 WHEN 'us' THEN 1e6 WHEN 'ns' THEN 1e9 END;

-- Rounds up to the microsecond. Days are split off, since an interval is multiplied as a float.
CREATE OR REPLACE FUNCTION pgttl._from_epoch(amount numeric, per_second numeric)
RETURNS timestamptz LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE AS $$
DECLARE
    micros numeric;
BEGIN
    IF amount <= 0 OR amount > 9224315000000 * per_second THEN
        RETURN timestamptz 'infinity';
    END IF;
    micros := ceil(amount * (1e6 / per_second));
    RETURN (timestamp 'epoch' + make_interval(days => div(micros, 86400e6)::integer)
            + mod(micros, 86400e6)::double precision * interval '1 microsecond') AT TIME ZONE 'UTC';
END
$$;

CREATE OR REPLACE FUNCTION pgttl._to_epoch(moment timestamptz, per_second numeric)
RETURNS numeric LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN greatest(
    0, least(extract(EPOCH FROM timezone('UTC', moment)) * per_second, 9223372036854775807)
);

-- The latest instant x for which plus(x, span) <= moment. Without months, exactly the instants up
-- to it are due. Months fold the 28th to the 31st onto one day, so there it only bounds them.
CREATE OR REPLACE FUNCTION pgttl._cutoff(moment timestamptz, span interval)
RETURNS timestamptz LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE AS $$
DECLARE
    months CONSTANT interval := date_trunc('month', span);
    landed CONSTANT timestamp := pgttl.plus(moment, months - span) AT TIME ZONE 'UTC';
    started timestamp;
    next_month timestamp;
BEGIN
    IF months = '0' THEN
        RETURN landed AT TIME ZONE 'UTC';
    END IF;
    started := pgttl.plus(landed AT TIME ZONE 'UTC', -months) AT TIME ZONE 'UTC';
    IF isfinite(started) THEN
        next_month := date_trunc('month', started) + interval '1 month';
        IF date_part('day', started) < date_part('day', landed) THEN
            started := next_month - interval '1 microsecond';
        ELSIF date_part('day', landed + interval '1 day') = 1 THEN
            started := (next_month - interval '1 day')::date + landed::time;
        END IF;
    END IF;
    RETURN started AT TIME ZONE 'UTC';
END
$$;

-- Reads ISO 8601, or returns NULL. A cast would take "yesterday", follow DateStyle, and raise.
-- Indexes store its results: a change to what it returns needs a migration that rebuilds them.
CREATE OR REPLACE FUNCTION pgttl._from_iso(written text, zone_name text)
RETURNS timestamptz LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE AS $$
DECLARE
    rest text COLLATE "C" := written;
    first_day date;
    day_number integer;
    clock timestamp;
    shift text;
    hours integer;
    seconds numeric;
BEGIN
    IF octet_length(rest) > 100 THEN
        RETURN NULL;
    END IF;
    IF substr(rest, 9, 1) = 'T' THEN
        rest := regexp_replace(rest, '^([0-9]{4})([0-9]{2})([0-9]{2})T([0-9]{2})([0-9]{2})([0-9]{2})',
                               '\1-\2-\3T\4:\5:\6');
    END IF;
    IF rest !~ '(?x)^(?!0000)[0-9]{4}-(?:0[1-9]|1[0-2])-[0-3][0-9]
                (?:[Tt\ ][0-2][0-9]:[0-5][0-9](?::(?:[0-5][0-9]|60)(?:[.,][0-9]+)?)?
                   (?:[Zz]|[+-](?:[01][0-9]|2[0-3])(?::?[0-5][0-9])?)?)?$' THEN
        RETURN NULL;
    END IF;
    first_day := make_date(substr(rest, 1, 4)::integer, substr(rest, 6, 2)::integer, 1);
    day_number := substr(rest, 9, 2)::integer;
    clock := first_day + (day_number - 1);
    IF date_part('day', clock) <> day_number THEN
        RETURN NULL;
    ELSIF length(rest) = 10 THEN
        RETURN clock AT TIME ZONE zone_name;
    END IF;

    shift := ltrim(substr(rest, 17), '0123456789:.,');
    hours := substr(rest, 12, 2)::integer;
    seconds := substr(rest, 15, 2)::integer * 60
        + ('0' || translate(substr(left(rest, length(rest) - length(shift)), 18), ',', '.'))::numeric;
    IF hours > 24 OR (hours = 24 AND seconds > 0) THEN
        RETURN NULL;
    END IF;
    clock := clock + ceil((hours * 3600 + seconds) * 1e6)::double precision * interval '1 microsecond';
    IF shift = '' THEN
        RETURN clock AT TIME ZONE zone_name;
    ELSIF length(shift) > 1 THEN
        clock := clock - make_interval(
            hours => left(shift, 3)::integer,
            mins => CASE WHEN length(shift) > 3 THEN (left(shift, 1) || right(shift, 2))::integer
                         ELSE 0 END);
    END IF;
    RETURN clock AT TIME ZONE 'UTC';
END
$$;

-- Subtracting infinite timestamps raises before PostgreSQL 17, so waits are taken in seconds.
-- The Consumer of release 0.1.0 calls this.
CREATE OR REPLACE FUNCTION pgttl._seconds_until(moment timestamptz)
RETURNS double precision LANGUAGE plpgsql AS $$
BEGIN
    RETURN CASE WHEN moment < 'infinity' THEN
        greatest(0, date_part('epoch', moment) - date_part('epoch', clock_timestamp())) END;
END
$$;

-- The first 48 bits of a version 7 UUID are milliseconds since 1970. Any other UUID gives NULL.
CREATE OR REPLACE FUNCTION pgttl._from_uuid(id uuid)
RETURNS timestamptz LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN CASE
    WHEN get_byte(uuid_send(id), 6) >> 4 = 7 AND get_byte(uuid_send(id), 8) >> 6 = 2 THEN timezone(
        'UTC',
        -- Seconds are split off, since an interval is multiplied as a float.
        timestamp 'epoch'
        + ('x' || encode(substr(uuid_send(id), 1, 6), 'hex'))::bit(48)::bigint / 1000 * interval '1 s'
        + ('x' || encode(substr(uuid_send(id), 1, 6), 'hex'))::bit(48)::bigint % 1000 * interval '1 ms'
    )
END;

-- Does a group's period let rows go? One that is NULL, not positive in every field, or very long keeps them.
CREATE OR REPLACE FUNCTION pgttl._is_period(span interval)
RETURNS boolean LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN (span > '0' AND span <= '5000 years' AND least(
    date_part('year', span), date_part('month', span), date_part('day', span),
    date_part('hour', span), date_part('minute', span), date_part('second', span)
) >= 0) IS TRUE;

-- Which of two periods is the longer can depend on the month that they begin in.
CREATE OR REPLACE FUNCTION pgttl._plus_longest(moment timestamptz, spans interval[])
RETURNS timestamptz LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE AS $$
DECLARE
    span interval;
    latest timestamptz;
BEGIN
    FOREACH span IN ARRAY spans LOOP
        latest := greatest(latest, pgttl.plus(moment, span));
    END LOOP;
    RETURN latest;
END
$$;
