-- Settling one row by its key: expire_if_due and expire_now.

-- The values are literals of no type, so each is read as its column's type without the column's
-- length or scale. A cast to varchar(3) would cut "abcd" down to another row's key.
CREATE OR REPLACE FUNCTION pgttl._key_sql(t pgttl._target, key jsonb)
RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    given text[] := '{}'::text[];
BEGIN
    PERFORM pgttl._refuse(t.key_columns IS NULL, '55000', format('%s has no key to find a row by', t.name),
        'Add a primary key, or a unique key on NOT NULL columns.');
    IF jsonb_typeof(key) = 'object' THEN
        given := ARRAY(SELECT jsonb_object_keys(key));
    END IF;
    PERFORM pgttl._refuse(
        NOT EXISTS (SELECT FROM pgttl._unique_keys(t.relation) AS k (names)
                    WHERE k.names @> given AND k.names <@ given),
        '22023', format('the key must be a JSON object with just the key columns of %s', t.name),
        format('Pass a key like {%s}.', (SELECT string_agg(to_json(c) || ': ...', ', ')
                                         FROM unnest(t.key_columns) AS c)));
    RETURN (SELECT string_agg(format('%I %s %L', e.key, pgttl._equals_sql(t.relation, e.key), e.value), ' AND ')
            FROM jsonb_each_text(key) AS e);
END
$$;

CREATE OR REPLACE FUNCTION pgttl._expire(p pgttl._policies, key jsonb, reason text)
RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    t pgttl._target;
    this_row text;
    moment timestamptz;
    judged record;
    change pgttl._change;
BEGIN
    PERFORM pgttl._refuse(p.action = 'drop_partition', '0A000',
        format('policy %L drops partitions, and never settles a single row', p.name),
        'Delete the row yourself.');
    PERFORM pgttl._check_session(p);
    t := pgttl._open(p, 'ROW EXCLUSIVE');
    t.ignore_deadline := reason IS NOT NULL;
    this_row := format('FROM %s WHERE %s', pgttl._from_sql(p, t, NULL), pgttl._key_sql(t, key));

    -- Lock, then read the clock, then judge under a new snapshot: the wait may have been long.
    PERFORM pgttl._query(format('SELECT 1 %s %s', this_row, pgttl._lock_strength(p)));
    moment := clock_timestamp();
    SELECT * INTO judged FROM pgttl._query(format(
        'SELECT %s AS leaf, %s AS place, %s AS locator, count(*) OVER () AS matches,'
        ' CASE WHEN %s IS NOT TRUE THEN ''out_of_scope'' WHEN (%s) IS NOT TRUE THEN ''not_due'''
        ' WHEN NOT (%s) THEN ''held'' END AS verdict %s',
        CASE WHEN t.distributed THEN 'NULL::oid' ELSE 'tableoid' END,
        CASE WHEN t.distributed THEN 'NULL::tid' ELSE 'ctid' END, pgttl._locator_sql(t),
        coalesce(p.scope_sql, 'true'), CASE WHEN t.ignore_deadline THEN 'true' ELSE pgttl._lapsed_sql(p) END,
        pgttl._free_sql(p), this_row
    ), moment)
        AS x (leaf oid, place tid, locator text, matches bigint, verdict text);
    PERFORM pgttl._refuse(judged.matches > 1, '21000',
        format('the key matches %s rows among %s and its inheritance children', judged.matches, t.name),
        'Declare a policy on the child that holds the row.');
    IF judged.matches IS NULL OR judged.verdict IS NOT NULL THEN
        RETURN coalesce(judged.verdict, 'missing');
    END IF;

    change := pgttl._apply(p, t, moment, judged.leaf, ARRAY[judged.place], ARRAY[judged.locator], true);
    IF change.settled = 0 THEN
        -- A hold arrived without locking the row, or the row is newer than the lock.
        PERFORM pgttl._refuse(change.missed > 0, '40001', 'the row changed while it was being expired',
                              'Try again.');
        RETURN 'held';
    END IF;
    PERFORM pgttl._record(p, t, change, coalesce(reason, 'ttl'), moment, moment);
    PERFORM FROM pgttl._own_failures AS f
    WHERE f.policy_id = p.id AND f.locator = judged.locator FOR UPDATE SKIP LOCKED;
    IF FOUND THEN
        DELETE FROM pgttl._own_failures AS f WHERE f.policy_id = p.id AND f.locator = judged.locator;
    END IF;
    RETURN 'settled';
END
$$;
