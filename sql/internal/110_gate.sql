-- Waking the supervisor without taxing writers. NOTIFY holds a cluster-wide lock through commit,
-- so a write notifies only if its deadline is before the one that the supervisor sleeps towards.
-- That one is "armed" in a sequence, the gate, which ignores snapshots: writers at every isolation
-- level see the newest value. A gate that reads NULL is disarmed, and nobody notifies.

CREATE OR REPLACE FUNCTION pgttl._gate(p pgttl._policies)
RETURNS regclass LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN to_regclass(format('%I.gate_%s', p.home, p.id));
END
$$;

-- The least value such that every row due before "moment" is below it, in the deadline's own
-- terms: microseconds or days from 2000, or the epoch's unit. NULL is the end of time.
CREATE OR REPLACE FUNCTION pgttl._gate_value(p pgttl._policies, moment timestamptz)
RETURNS bigint LANGUAGE plpgsql STABLE AS $$
DECLARE
    cutoff CONSTANT timestamptz := pgttl._cutoff(
        greatest(least(moment, '200000-01-01 00:00+00'), '1970-01-01 00:00+00')
            - interval '1 microsecond', p.after);
    clock CONSTANT timestamp := cutoff AT TIME ZONE
        CASE WHEN p.deadline_type IN ('timestamp', 'date') THEN p.time_zone ELSE 'UTC' END;
BEGIN
    RETURN least(9223372036854775807, 1 + CASE
        WHEN pgttl._is_epoch(p) THEN floor(pgttl._to_epoch(cutoff, pgttl._per_second(p.epoch_unit)))
        WHEN p.deadline_type = 'date' THEN clock::date - date '2000-01-01'
        ELSE (extract(epoch FROM clock) - 946684800) * 1e6 END);
END
$$;

-- The triggers' WHEN conditions. They run as the writer and must never raise, so nothing is added
-- to the row's value, and a writer who may not read the gate notifies instead. A sequence does not
-- roll back, so the gate may hold a value in another deadline's terms: it is cut to this one's range.
CREATE OR REPLACE FUNCTION pgttl._trigger_conditions(
    p pgttl._policies, new_row text[], old_row text[], OUT on_insert text, OUT on_update text
)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    armed CONSTANT text := format(
        'CASE WHEN has_sequence_privilege(%1$L::regclass, ''SELECT'')'
        ' THEN pg_sequence_last_value(%1$L) ELSE %2$s END',
        pgttl._name(pgttl._gate(p)), pgttl._gate_value(p, NULL));
    early CONSTANT text := format(CASE
        WHEN pgttl._is_epoch(p) THEN '%1$s > 0 AND %1$s < %2$s'
        WHEN p.deadline_type = 'date' THEN '%1$s < date ''2000-01-01'''
            ' + CAST(int8larger(-2451545, int8smaller(%2$s, 100000000)) AS integer)'
        ELSE '%1$s < %3$s ''2000-01-01 00:00+00'''
            ' + int8larger(-211800000000000000, int8smaller(%2$s, 9000000000000000000))'
            ' * interval ''1 microsecond''' END,
        new_row[1], armed, p.deadline_type);
BEGIN
    on_insert := concat_ws(' AND ', new_row[2], early);
    on_update := concat_ws(' AND ', new_row[2],
        format('(%s IS DISTINCT FROM %s%s)', new_row[1], old_row[1],
               ' OR ' || old_row[2] || ' IS NOT TRUE'),
        early);
END
$$;

-- Arms the gate, or with NULL disarms it. Returns what it held before.
CREATE OR REPLACE FUNCTION pgttl._set_gate(policy_id bigint, armed bigint)
RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    gate CONSTANT regclass := (SELECT pgttl._gate(p) FROM pgttl._policies AS p WHERE p.id = policy_id);
    before CONSTANT bigint := pg_sequence_last_value(gate);
BEGIN
    IF armed IS DISTINCT FROM before THEN
        PERFORM setval(gate, coalesce(armed, 0), armed IS NOT NULL);
    END IF;
    RETURN before;
END
$$;

CREATE OR REPLACE FUNCTION pgttl._notify()
RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    led boolean := true;
BEGIN
    -- Once per bulk write. The mark is rolled back with a savepoint, as the notification is.
    IF current_setting('pgttl.notified', true) = TG_ARGV[0] THEN
        RETURN NULL;
    END IF;
    PERFORM set_config('pgttl.notified', TG_ARGV[0], true);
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

-- The open transactions that have read the gate: each keeps a lock on it until it ends.
CREATE OR REPLACE FUNCTION pgttl._gate_readers(p pgttl._policies)
RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    gate CONSTANT regclass := pgttl._gate(p);
BEGIN
    RETURN ARRAY(
        SELECT DISTINCT l.virtualtransaction FROM pg_catalog.pg_locks AS l
        WHERE l.relation = gate AND l.mode = 'RowExclusiveLock'
          AND l.pid IS DISTINCT FROM pg_backend_pid()
          AND l.database = (SELECT d.oid FROM pg_catalog.pg_database AS d
                            WHERE d.datname = current_database()));
END
$$;

CREATE OR REPLACE FUNCTION pgttl._triggers(p pgttl._policies)
RETURNS SETOF pg_catalog.pg_trigger LANGUAGE sql STABLE AS $$
    SELECT g.* FROM pg_catalog.pg_trigger AS g
    WHERE g.tgrelid IN (SELECT x.member FROM pgttl._tree(pgttl._relation(p.home, p.id)) AS x)
      AND g.tgfoid = 'pgttl._notify'::regproc
      AND g.tgargs = convert_to(p.id::text, 'UTF8') || '\x00'::bytea
$$;

CREATE OR REPLACE FUNCTION pgttl._triggers_work(p pgttl._policies)
RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT count(*) FILTER (WHERE g.tgrelid = pgttl._relation(p.home, p.id))
               = CASE p.wake WHEN 'notify' THEN 2 ELSE 0 END
       AND coalesce(bool_and(g.tgenabled = 'A'), true)
    FROM pgttl._triggers(p) AS g
$$;

-- Creates the gate if it is missing and changes nothing else, so anyone may call it.
CREATE OR REPLACE FUNCTION pgttl._make_gate(policy_id bigint)
RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    p pgttl._policies;
BEGIN
    SELECT * INTO STRICT p FROM pgttl._policies AS x WHERE x.id = policy_id AND x.dropped_at IS NULL;
    IF pgttl._gate(p) IS NULL THEN
        EXECUTE format('CREATE SEQUENCE %I.gate_%s MINVALUE -9223372036854775808 START 0', p.home, p.id);
        PERFORM pgttl._strip_grants('SEQUENCE ' || pgttl._gate(p), c.relacl, c.relowner)
        FROM pg_class AS c WHERE c.oid = pgttl._gate(p);
    END IF;
    IF NOT has_sequence_privilege('public', pgttl._gate(p), 'SELECT') THEN
        EXECUTE format('GRANT SELECT ON SEQUENCE %s TO PUBLIC', pgttl._gate(p));
    END IF;
END
$$;

-- Row triggers reach partitions and, with ENABLE ALWAYS, logical replication. They list no
-- columns, since a BEFORE trigger can change a column that the UPDATE does not name.
-- Triggers that are as they should be stay, and lock nothing. Returns their hash.
CREATE OR REPLACE FUNCTION pgttl._attach_triggers(
    p pgttl._policies, t pgttl._target, new_row text[], old_row text[]
)
RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    conditions record;
    hash text;
    trigger_name name;
    event text;
BEGIN
    IF p.wake = 'notify' THEN
        SELECT * INTO conditions FROM pgttl._trigger_conditions(p, new_row, old_row);
        hash := md5(conditions::text);
    END IF;
    IF hash IS NOT DISTINCT FROM p.trigger_hash AND pgttl._triggers_work(p) THEN
        RETURN hash;
    END IF;
    FOR trigger_name IN
        SELECT g.tgname FROM pgttl._triggers(p) AS g
        WHERE g.tgrelid = t.relation AND (hash IS NULL OR g.tgname !~ format('^pgttl_%s_(insert|update)$', p.id))
    LOOP
        EXECUTE format('DROP TRIGGER %I ON %s', trigger_name, t.name);
    END LOOP;
    IF hash IS NULL THEN
        RETURN NULL;
    END IF;
    -- Unlike DROP, OR REPLACE holds up no reader.
    FOREACH event IN ARRAY ARRAY['insert', 'update'] LOOP
        EXECUTE format(
            'CREATE OR REPLACE TRIGGER pgttl_%1$s_%2$s AFTER %2$s ON %3$s FOR EACH ROW WHEN (%4$s)'
            ' EXECUTE FUNCTION pgttl._notify(%1$s)', p.id, event, t.name,
            CASE event WHEN 'insert' THEN conditions.on_insert ELSE conditions.on_update END);
        EXECUTE format('ALTER TABLE %s ENABLE ALWAYS TRIGGER pgttl_%s_%s', t.name, p.id, event);
    END LOOP;
    RETURN hash;
END
$$;
