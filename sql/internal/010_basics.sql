-- Small helpers that everything else uses.

CREATE OR REPLACE FUNCTION pgttl._refuse(wrong boolean, code text, problem text, fix text)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF wrong THEN
        RAISE USING ERRCODE = code, MESSAGE = problem, HINT = fix;
    END IF;
END
$$;

-- Schema-qualified and quoted, whatever the caller's search_path.
CREATE OR REPLACE FUNCTION pgttl._name(relation regclass)
RETURNS text LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN relation::text;
END
$$;

-- Applies a format() template to each name: _list('{a,b}', '%I') is "a, b".
CREATE OR REPLACE FUNCTION pgttl._list(names text[], template text, glue text DEFAULT ', ')
RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT string_agg(format(template, n.name), glue ORDER BY n.place)
            FROM unnest(names) WITH ORDINALITY AS n (name, place));
END
$$;

-- Always in quotes, unlike %I, so that it still is a name when a later PostgreSQL makes it a keyword.
CREATE OR REPLACE FUNCTION pgttl._quoted(name text)
RETURNS text LANGUAGE sql IMMUTABLE
RETURN '"' || replace(name, '"', '""') || '"';

-- The first half of pgttl's advisory lock keys. The second half is 0 for the leader, a policy's
-- id, a hash of a policy's name, or a supervisor's rank.
CREATE OR REPLACE FUNCTION pgttl._lock_class(purpose text)
RETURNS integer LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE purpose WHEN 'leader' THEN 1886680064 WHEN 'policy' THEN 1886680065
                        WHEN 'name' THEN 1886680066 WHEN 'member' THEN 1886680067 END
$$;

CREATE OR REPLACE FUNCTION pgttl._read_committed()
RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT pg_catalog.current_setting('transaction_isolation') LIKE 'read %'
$$;

CREATE OR REPLACE FUNCTION pgttl._back_off(first_wait interval, attempts integer)
RETURNS interval LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN greatest(first_wait, least(least(first_wait, '1 hour') * 2 ^ least(attempts - 1, 22),
                                      '1 hour'));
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

-- An error as one line for pgttl.status and the logs.
CREATE OR REPLACE FUNCTION pgttl._with_hint(message text, hint text)
RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT left(message, 1000) || CASE WHEN hint <> '' THEN '. ' || left(hint, 1000) ELSE '' END
$$;

-- Errors that say "not now", and nothing about the row or the policy.
CREATE OR REPLACE FUNCTION pgttl._is_conflict(code text)
RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT code IN ('55P03', '40001', '40P01')
$$;

-- Errors that come from a value, and so may quote one: bad data, a subquery's rows, or RAISE.
CREATE OR REPLACE FUNCTION pgttl._is_about_a_value(code text)
RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT left(code, 2) NOT IN ('0A', '25', '3F', '40', '42', '53', '54', '55', '57', '58', 'XX')
$$;

-- Tells the supervisor to look again at one policy, or at all of them.
CREATE OR REPLACE FUNCTION pgttl._announce(policy_id bigint)
RETURNS void LANGUAGE sql AS $$
    SELECT pg_catalog.pg_notify('pgttl', pg_catalog.concat('change ', policy_id))
$$;

CREATE OR REPLACE FUNCTION pgttl._block(place tid)
RETURNS bigint LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN (place::text::point)[0]::bigint;
END
$$;

-- Which install this is. What was made by another is stale.
CREATE OR REPLACE FUNCTION pgttl._build()
RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT left(i.checksum, 16) FROM pgttl._installed AS i);
END
$$;
