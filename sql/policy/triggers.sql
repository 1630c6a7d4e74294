-- The two triggers that wake the supervisor.

CREATE OR REPLACE FUNCTION pgttl._triggers(policy pgttl._policies)
RETURNS SETOF pg_trigger LANGUAGE sql STABLE AS $$
    SELECT g.* FROM pg_trigger AS g
    WHERE g.tgrelid = ANY (ARRAY(SELECT x.member FROM pgttl._tree(pgttl._relation(policy.home, policy.id)) AS x))
      AND g.tgfoid = 'pgttl._notify'::regproc
      AND g.tgargs = convert_to(policy.id::text, 'UTF8') || '\x00'::bytea
$$;

CREATE OR REPLACE FUNCTION pgttl._triggers_work(policy pgttl._policies)
RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT count(*) FILTER (WHERE g.tgrelid = pgttl._relation(policy.home, policy.id))
               = CASE policy.wake WHEN 'notify' THEN 2 ELSE 0 END
       AND coalesce(bool_and(g.tgenabled = 'A'), true)
    FROM pgttl._triggers(policy) AS g
$$;

-- Their WHEN conditions. A writer who may not read the gate notifies instead.
CREATE OR REPLACE FUNCTION pgttl._trigger_conditions(context pgttl._context, OUT on_insert text, OUT on_update text)
LANGUAGE plpgsql AS $$
DECLARE
    policy CONSTANT pgttl._policies := context.policy;
    relation CONSTANT regclass := (context.target).relation;
    mark CONSTANT pgttl._rendering := pgttl._render(policy, relation, 'key', (context.due).mark);
    scope CONSTANT pgttl._rendering := pgttl._render(policy, relation, 'predicate', (context.due).scope);
    early CONSTANT text := pgttl._early_sql(policy, mark.on_new, format(
        'CASE WHEN has_sequence_privilege(%1$L::regclass, ''SELECT'') THEN pg_sequence_last_value(%1$L) ELSE %2$s END',
        pgttl._gate(policy), pgttl._gate_value(policy, NULL)));
BEGIN
    on_insert := concat_ws(' AND ', scope.on_new, early);
    on_update := concat_ws(' AND ', scope.on_new,
        format('(%s IS DISTINCT FROM %s%s)', mark.on_new, mark.on_old, ' OR ' || scope.on_old || ' IS NOT TRUE'),
        early);
END
$$;

-- Row triggers reach partitions and, with ENABLE ALWAYS, logical replication. They list no
-- columns, since a BEFORE trigger can change a column that the UPDATE does not name.
-- Triggers that are as they should be stay, and lock nothing. Returns their hash.
CREATE OR REPLACE FUNCTION pgttl._attach_triggers(context pgttl._context)
RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    policy CONSTANT pgttl._policies := context.policy;
    target CONSTANT pgttl._target := context.target;
    conditions record;
    hash text;
    trigger_name name;
    event text;
BEGIN
    IF policy.wake = 'notify' THEN
        SELECT * INTO conditions FROM pgttl._trigger_conditions(context);
        hash := md5(conditions::text);
    END IF;
    IF hash IS NOT DISTINCT FROM policy.trigger_hash AND pgttl._triggers_work(policy) THEN
        RETURN hash;
    END IF;
    FOR trigger_name IN
        SELECT g.tgname FROM pgttl._triggers(policy) AS g
        WHERE g.tgrelid = target.relation AND (hash IS NULL
            OR g.tgname !~ format('^pgttl_%s_(insert|update)$', policy.id))
    LOOP
        EXECUTE format('DROP TRIGGER %I ON %s', trigger_name, target.name);
    END LOOP;
    IF hash IS NULL THEN
        RETURN NULL;
    END IF;
    -- Unlike DROP, OR REPLACE holds up no reader.
    FOREACH event IN ARRAY ARRAY['insert', 'update'] LOOP
        EXECUTE format(
            'CREATE OR REPLACE TRIGGER pgttl_%1$s_%2$s AFTER %2$s ON %3$s FOR EACH ROW WHEN (%4$s)'
            ' EXECUTE FUNCTION pgttl._notify(%1$s)', policy.id, event, target.name,
            CASE event WHEN 'insert' THEN conditions.on_insert ELSE conditions.on_update END);
        EXECUTE format('ALTER TABLE %s ENABLE ALWAYS TRIGGER pgttl_%s_%s', target.name, policy.id, event);
    END LOOP;
    RETURN hash;
END
$$;
