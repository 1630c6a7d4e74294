-- The action drop_partition.

CREATE OR REPLACE FUNCTION pgttl._check_partitioning(p pgttl._policies, t pgttl._target)
RETURNS void LANGUAGE sql STABLE AS $$
    SELECT pgttl._refuse(NOT EXISTS (
        SELECT FROM pg_catalog.pg_partitioned_table AS k
        JOIN pg_catalog.pg_attribute AS a ON a.attrelid = k.partrelid AND a.attnum = k.partattrs[0]
        JOIN pg_catalog.pg_opclass AS o ON o.oid = k.partclass[0]
        WHERE k.partrelid = t.relation AND k.partstrat = 'r' AND k.partnatts = 1 AND o.opcdefault
          AND pgttl._quoted(a.attname) = p.deadline_sql),
        '55000', format('%s is not partitioned by range on %s alone', t.name, p.deadline),
        'drop_partition needs the deadline to be the partition key, and not text. Else use delete.')
$$;

-- When every value below an upper bound has fallen due.
CREATE OR REPLACE FUNCTION pgttl._bound_due_at(p pgttl._policies, upper_bound text)
RETURNS timestamptz LANGUAGE plpgsql STABLE AS $$
DECLARE
    last_instant timestamptz;
BEGIN
    IF p.deadline_type = 'timestamptz' THEN
        last_instant := upper_bound::timestamptz;
    ELSIF p.deadline_type = 'timestamp' THEN
        -- A time in a clock change's gap is read as later than the times just after the gap.
        last_instant := greatest(
            pgttl._from_local(upper_bound::timestamp, p.time_zone),
            pgttl.plus(pgttl._from_local(upper_bound::timestamp - interval '1 day', p.time_zone),
                       '24 hours'));
    ELSIF p.deadline_type = 'date' THEN
        last_instant := pgttl._from_date(upper_bound::date - 1, p.time_zone);
    ELSE
        last_instant := pgttl._from_epoch(upper_bound::numeric - (p.deadline_type = 'bigint')::integer,
                                          pgttl._per_second(p.epoch_unit));
    END IF;
    -- With months, the end of the 30th can fall due after the start of the 31st.
    RETURN greatest(pgttl.plus(last_instant, p.after), (
        SELECT max(pgttl.plus(date_trunc('day', last_instant, 'UTC') - back * interval '24 hours'
                                  - interval '1 microsecond', p.after))
        FROM generate_series(0, 2) AS back));
END
$$;

-- The partitions that will ever be dropped: not the default one, none without an upper bound, and
-- none that could hold an epoch of zero or below, which means never.
CREATE OR REPLACE FUNCTION pgttl._partitions(p pgttl._policies, t pgttl._target)
RETURNS TABLE (member oid, locator text, bounds text[], due_at timestamptz)
LANGUAGE sql STABLE AS $$
    SELECT * FROM (
        SELECT c.oid, 'partition-' || c.oid, b.bounds, CASE
            WHEN b.bounds[2] = 'MAXVALUE' THEN NULL
            WHEN NOT pgttl._is_epoch(p) THEN pgttl._bound_due_at(p, b.bounds[2])
            WHEN b.bounds[1] = 'MINVALUE' THEN NULL
            WHEN b.bounds[1]::numeric > 0 THEN pgttl._bound_due_at(p, b.bounds[2]) END
        FROM pg_catalog.pg_inherits AS i
        JOIN pg_catalog.pg_class AS c ON c.oid = i.inhrelid,
        regexp_match(pg_get_expr(c.relpartbound, 0),
                     '^FOR VALUES FROM \(''?([^'')]+)''?\) TO \(''?([^'')]+)''?\)$') AS b (bounds)
        WHERE i.inhparent = t.relation AND NOT i.inhdetachpending AND b.bounds IS NOT NULL
        OFFSET 0) AS x (member, locator, bounds, due_at)
    WHERE x.due_at < 'infinity'
$$;

CREATE OR REPLACE FUNCTION pgttl._drop_partition_sql(t pgttl._target, member oid)
RETURNS text LANGUAGE sql STABLE AS $$
    -- DETACH checks the foreign keys that point at the partition's rows.
    SELECT format('ALTER TABLE %1$s DETACH PARTITION %2$s; DROP TABLE %2$s', t.name, pgttl._name(member))
$$;

-- Drops the oldest due partition. Writers queue behind the lock request, so its wait is short.
CREATE OR REPLACE FUNCTION pgttl._partition_batch(
    p pgttl._policies, s pgttl._settings, t pgttl._target, moment timestamptz, pass pgttl._pass
)
RETURNS pgttl._pass LANGUAGE plpgsql SET lock_timeout = '50ms' AS $$
DECLARE
    began CONSTANT timestamptz := clock_timestamp();
    skip CONSTANT text[] := pgttl._failing(p, pass.began);
    change pgttl._change := ROW(1, NULL, NULL, 0, NULL, NULL, NULL);
    x record;
BEGIN
    SELECT c.*, pgttl._name(c.member) AS name, count(*) OVER () AS remaining INTO x
    FROM pgttl._partitions(p, t) AS c
    WHERE c.due_at <= moment AND c.locator <> ALL (skip) ORDER BY c.due_at LIMIT 1;
    pass.done := coalesce(x.remaining, 0) <= 1;
    IF FOUND THEN
        BEGIN
            EXECUTE pgttl._drop_partition_sql(t, x.member);
        EXCEPTION WHEN OTHERS THEN
            IF pgttl._is_conflict(SQLSTATE) THEN
                RAISE;
            END IF;
            change := ROW(0, NULL, NULL, 0, SQLSTATE, SQLERRM, NULL);
        END;
        IF change.settled = 0 THEN
            PERFORM pgttl._note_failure(p, s, x.locator, jsonb_build_object('partition', x.name), change);
            pass.failed := pass.failed + 1;
        ELSE
            p.audit := 'keys';
            t.key_columns := '{partition}';
            change.keys := to_json(x.name);
            change.data := jsonb_build_object('from', x.bounds[1], 'to', x.bounds[2]);
            PERFORM pgttl._record(p, t, change, 'ttl', moment, began);
            pass.settled := pass.settled + 1;
            pass.lag := least(date_part('epoch', moment) - date_part('epoch', x.due_at), 1e10);
        END IF;
    END IF;
    DELETE FROM pgttl._own_failures AS f
    WHERE f.policy_id = p.id
      AND f.locator NOT IN (SELECT c.locator FROM pgttl._partitions(p, t) AS c WHERE c.due_at <= moment);
    RETURN pass;
END
$$;
