-- Storing, repairing and dropping a policy, with the objects that go with it.

-- Runs DDL for a policy. Writers queue behind a lock request, so each wait is short, and between
-- tries every lock that could hold them up is let go.
CREATE OR REPLACE FUNCTION pgttl._patiently(routine regproc, p pgttl._policies, relation regclass)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    own_timeout CONSTANT text := current_setting('lock_timeout');
    give_up_at CONSTANT timestamptz := clock_timestamp() + coalesce(nullif(own_timeout::interval, '0'), '1 min');
BEGIN
    IF pgttl._owns_table(relation) AND NOT pgttl._is_distributed(relation) THEN
        -- This lock holds up no writer, and only a long wait for it makes autovacuum yield.
        PERFORM pgttl._refuse(NOT pgttl._lock_table(relation, 'SHARE UPDATE EXCLUSIVE'), '40001',
                              'the table was renamed or dropped meanwhile', 'Try again.');
    END IF;
    LOOP
        BEGIN
            -- A refresh changes no rule, and writers who also call expire_* would starve it.
            PERFORM pgttl._seize(p.id) WHERE routine <> 'pgttl._refresh'::regproc;
            PERFORM set_config('lock_timeout', '100ms', true);
            EXECUTE format('SELECT %s($1, $2)', routine) USING p, relation;
            PERFORM set_config('lock_timeout', own_timeout, true);
            RETURN;
        EXCEPTION WHEN lock_not_available THEN
            PERFORM pgttl._refuse(clock_timestamp() >= give_up_at, '55P03',
                format('open transactions kept %s locked', coalesce(pgttl._name(relation), p.table_name)),
                'Nothing was changed. Try again when they have ended.');
        END;
        PERFORM pg_sleep(0.1);
    END LOOP;
END
$$;

CREATE OR REPLACE FUNCTION pgttl._release(p pgttl._policies, relation regclass)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE pgttl._droppable_policies AS x SET dropped_at = now() WHERE x.id = p.id;
    PERFORM pgttl._refuse(NOT FOUND, '42501', format('role %I may not drop policy %L', current_user, p.name),
                          'Use the role that declared it, or the table''s owner with the level owner.');
    PERFORM pgttl._refresh_live_views(relation);
    PERFORM pgttl._release_indexes(p, p.index_tags);
    PERFORM pgttl._clear_home(p.id);
    PERFORM pgttl._announce(p.id);
END
$$;

-- The declarer does the work while it owns the table, so that its expressions run as no one else.
CREATE OR REPLACE FUNCTION pgttl._drop(p pgttl._policies)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    relation CONSTANT regclass := pgttl._relation(p.home, p.id);
    declarer CONSTANT name := pgttl._declarer(p.home, p.id);
BEGIN
    PERFORM pgttl._allow_citus_ddl();
    IF pgttl._owns(p.home) AND pgttl._owns(p.home, declarer) AND pgttl._has_runner(p) AND EXISTS (
            SELECT FROM pg_catalog.pg_class AS c
            WHERE c.oid = relation AND pg_has_role(declarer, c.relowner, 'USAGE')) THEN
        PERFORM pgttl._call(p, 'release', '{}', 'own');
    ELSE
        PERFORM pgttl._patiently('pgttl._release', p, relation);
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION pgttl._stored(policy text)
RETURNS pgttl._policies LANGUAGE sql AS $$
    SELECT * FROM pgttl._seen_policies AS x WHERE x.name = policy AND x.dropped_at IS NULL
$$;

-- A stored policy with its deadline and scope spelled as this server would, if that can be done.
CREATE OR REPLACE FUNCTION pgttl._comparable(p pgttl._policies)
RETURNS pgttl._policies LANGUAGE plpgsql AS $$
DECLARE
    spelled pgttl._policies;
    rendered text[];
BEGIN
    IF p.id IS NULL THEN
        RETURN p;
    END IF;
    spelled := pgttl._bound(p);
    rendered := pgttl._render(spelled, pgttl._relation(p.home, p.id), '');
    spelled.deadline_sql := rendered[1];
    spelled.scope_sql := rendered[2];
    spelled.bindings := p.bindings;
    spelled.archive_to := p.archive_to;
    RETURN spelled;
EXCEPTION WHEN OTHERS THEN
    IF pgttl._is_conflict(SQLSTATE) THEN
        RAISE;
    END IF;
    RETURN p;
END
$$;

-- What makes two declarations the same. jsonb keeps "1 mon" apart from "30 days".
CREATE OR REPLACE FUNCTION pgttl._definition(p pgttl._policies)
RETURNS jsonb LANGUAGE sql STABLE AS $$
    SELECT jsonb_build_object(
        'deadline', p.deadline_sql, 'after', p.after, 'only_when', p.scope_sql, 'unless', p.unless,
        'action', p.action, 'changes', p.changes, 'archive_to', pgttl._name(pgttl._archive(p)),
        'routine', p.routine, 'time_zone', p.time_zone, 'epoch_unit', p.epoch_unit, 'audit', p.audit,
        'capture', p.capture, 'wake', p.wake, 'index', p.index)
$$;

CREATE OR REPLACE FUNCTION pgttl._is_anchored(p pgttl._policies, relation regclass)
RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT coalesce(CASE WHEN pgttl._relation(p.home, p.id) = relation
                         THEN pgttl._column_fault(p, relation) IS NULL END, false)
$$;

CREATE OR REPLACE FUNCTION pgttl._make_anchor(p pgttl._policies, anchor text, relation regclass, columns text[])
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format('CREATE STATISTICS %I.%I ON (%s) FROM %s', p.home, anchor, pgttl._anchor_sql(columns), relation);
    EXECUTE format('ALTER STATISTICS %I.%I SET STATISTICS 0', p.home, anchor);
END
$$;

-- Makes all of the policy's anchors anew. Returns its bindings, each tied to its table.
CREATE OR REPLACE FUNCTION pgttl._anchor(p pgttl._policies, relation regclass)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    propagation CONSTANT text := pgttl._set_citus('enable_ddl_propagation', 'off');
    binding pgttl._binding;
    other regclass;
    tied jsonb := '[]'::jsonb;
BEGIN
    PERFORM pgttl._drop_anchors(p.home, p.id);
    PERFORM pgttl._make_anchor(p, 'table_' || p.id, relation, NULL);
    PERFORM pgttl._make_anchor(p, 'columns_' || p.id, relation, p.used_columns);
    FOR binding IN SELECT * FROM pgttl._bindings(p) LOOP
        other := (SELECT c.oid FROM pg_class AS c
                  WHERE binding.kind <> 'routine' AND c.oid = pgttl._table_named(binding.name)
                    AND c.relkind IN ('r', 'p') AND c.oid >= 16384);
        IF pgttl._owns_table(other) AND NOT EXISTS (
                SELECT FROM pg_attribute AS a
                WHERE a.attrelid = other AND a.attname = ANY (binding.columns) AND a.attgenerated = 'v') THEN
            binding.anchor := format('other_%s_%s', p.id, jsonb_array_length(tied) + 1);
            PERFORM pgttl._make_anchor(p, binding.anchor, other, binding.columns);
        ELSIF other IS NOT NULL THEN
            binding.id := other;
            binding.numbers := pgttl._column_numbers(other, binding.columns);
            binding.witness := pgttl._witness(p);
        END IF;
        tied := tied || jsonb_strip_nulls(to_jsonb(binding));
    END LOOP;
    PERFORM pgttl._set_citus('enable_ddl_propagation', propagation);
    RETURN tied;
END
$$;

-- Do both name the same tables and routines, and does "old" still find them?
CREATE OR REPLACE FUNCTION pgttl._same_bindings(old pgttl._policies, p pgttl._policies)
RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT coalesce(old.bindings @> p.bindings AND jsonb_array_length(old.bindings) = jsonb_array_length(p.bindings)
        AND pgttl._binding_fault(old) IS NULL AND pgttl._archive(old) IS NOT DISTINCT FROM pgttl._archive(p)
        -- After a restore, a table that is known by its OID must be tied again.
        AND NOT EXISTS (SELECT FROM pgttl._bindings(old) AS b WHERE b.witness <> pgttl._witness(old)), false)
$$;

-- Makes the runner, the gate and the triggers as this install would, and stores that it did.
CREATE OR REPLACE FUNCTION pgttl._generate(p pgttl._policies, t pgttl._target)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgttl._make_runner(p);
    IF p.wake = 'notify' THEN
        PERFORM pgttl._make_gate(p.id);
        p.trigger_hash := pgttl._attach_triggers(
            p, t, pgttl._render(p, t.relation, 'NEW.'), pgttl._render(p, t.relation, 'OLD.'));
    ELSE
        p.trigger_hash := pgttl._attach_triggers(p, t, NULL, NULL);
    END IF;
    p.generated_by := pgttl._build();
    PERFORM pgttl._store(p);
END
$$;

-- Brings a policy's objects up to date, and leaves its definition and its progress as they are.
CREATE OR REPLACE FUNCTION pgttl._refresh(seen pgttl._policies, relation regclass)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    p pgttl._policies;
BEGIN
    SELECT * INTO p FROM pgttl._own_policies AS x WHERE x.id = seen.id AND x.dropped_at IS NULL FOR UPDATE;
    IF NOT FOUND OR NOT pgttl._is_stale(p) THEN
        RETURN;
    END IF;
    PERFORM pgttl._allow_citus_ddl();
    IF p.bindings IS NULL THEN
        p := pgttl._bound(p);
        p.bindings := pgttl._anchor(p, relation);
        p.locale := pgttl._current_locale();
    END IF;
    PERFORM pgttl._generate(p, pgttl._open(p, 'ACCESS SHARE'));
    PERFORM pgttl._refresh_live_views(relation);
    PERFORM pgttl._announce(p.id);
END
$$;

CREATE OR REPLACE FUNCTION pgttl._store(p pgttl._policies)
RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    stored_columns CONSTANT text := pgttl._list(ARRAY(
        SELECT jsonb_object_keys(to_jsonb(p) - '{id,home,dropped_at}'::text[])), '%I');
    policy_id bigint := p.id;
BEGIN
    IF p.id IS NULL THEN
        EXECUTE format('INSERT INTO pgttl._own_policies (home, %1$s) SELECT home, %1$s FROM (SELECT ($1).*) AS p'
                       ' RETURNING id', stored_columns) INTO policy_id USING p;
    ELSE
        EXECUTE format('UPDATE pgttl._own_policies SET (%1$s) = (SELECT %1$s FROM (SELECT ($1).*) AS p)'
                       ' WHERE id = ($1).id', stored_columns) USING p;
    END IF;
    RETURN policy_id;
EXCEPTION WHEN unique_violation THEN
    PERFORM pgttl._refuse(true, '42710', format('the name %L is taken by another role''s policy', p.name),
                          'Pass another name.');
    RETURN NULL;
END
$$;

-- Makes the stored policy and its objects match p, and touches only what differs.
CREATE OR REPLACE FUNCTION pgttl._save(p pgttl._policies, relation regclass)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    old CONSTANT pgttl._policies := pgttl._comparable(pgttl._stored(p.name));
    anchored CONSTANT boolean := pgttl._is_anchored(old, relation);
    same_order CONSTANT boolean := anchored
        AND (old.deadline_sql, old.scope_sql) IS NOT DISTINCT FROM (p.deadline_sql, p.scope_sql);
    stale_tags text[] := '{}'::text[];
    t pgttl._target;
    statement text;
BEGIN
    PERFORM pgttl._refuse(old.id IS DISTINCT FROM p.id AND p.id IS NOT NULL, '40001',
                          format('policy %L was dropped meanwhile', p.name), 'Try again.');
    p.revision := coalesce(old.revision + 1, 1);
    p.paused_until := greatest(p.paused_until, old.paused_until);
    p.paused_at := old.paused_at;
    p.index_tags := old.index_tags;
    IF NOT same_order OR (p.index = 'none' AND old.index <> 'none') THEN
        stale_tags := coalesce(old.index_tags, '{}');
        p.index_tags := ARRAY[left(gen_random_uuid()::text, 8)];
    END IF;
    p.trigger_hash := CASE WHEN anchored THEN old.trigger_hash END;
    p.id := pgttl._store(p);
    DELETE FROM pgttl._own_failures AS f WHERE f.policy_id = p.id;
    DELETE FROM pgttl._own_progress AS g WHERE g.policy_id = p.id;
    INSERT INTO pgttl._own_progress (policy_id) VALUES (p.id);

    p.bindings := CASE WHEN anchored AND old.used_columns = p.used_columns AND pgttl._same_bindings(old, p)
                       THEN old.bindings ELSE pgttl._anchor(p, relation) END;
    t := pgttl._describe(p, relation);
    PERFORM pgttl._generate(p, t);
    IF p.index = 'auto' AND pgttl._is_small(t, t.leaves) THEN
        FOREACH statement IN ARRAY pgttl._index_statements(p, t, false) LOOP
            PERFORM pgttl._execute_index_ddl(p.search_path, statement);
        END LOOP;
    END IF;
    PERFORM pgttl._release_indexes(p, stale_tags);
    PERFORM pgttl._refresh_live_views(relation);
    PERFORM pgttl._announce(p.id);
END
$$;

-- Is there nothing for a repeated declaration to repair?
CREATE OR REPLACE FUNCTION pgttl._is_whole(p pgttl._policies, t pgttl._target)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    declarer CONSTANT name := pgttl._declarer(p.home, p.id);
BEGIN
    RETURN coalesce(
        pgttl._owns(p.home, declarer) AND NOT pgttl._is_stale(p)
        AND pg_has_role(declarer, (SELECT c.relowner FROM pg_catalog.pg_class AS c WHERE c.oid = t.relation), 'USAGE')
        AND pgttl._triggers_work(p)
        AND (p.wake = 'poll' OR has_sequence_privilege('public', pgttl._gate(p), 'SELECT'))
        AND NOT (p.index = 'auto' AND pgttl._is_small(t, t.leaves) AND pgttl._unindexed(p, t, true) <> '{}'),
        false);
END
$$;
