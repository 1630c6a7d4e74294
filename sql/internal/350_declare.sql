-- create_policy from end to end.

CREATE OR REPLACE FUNCTION pgttl._give_notices(p pgttl._policies, t pgttl._target)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    statements CONSTANT text := array_to_string(pgttl._index_statements(p, t, true), E';\n') || ';';
    cascades CONSTANT text := array_to_string(pgttl._cascades(t.relation), ', ');
BEGIN
    IF pgttl._needs_index(p, t) THEN
        RAISE NOTICE E'policy % waits in state needs_index. Run, outside a transaction:\n%',
            quote_literal(p.name), statements
            USING HINT = 'It starts within poll_every of the index being valid, or on pgttl.wake().';
    ELSIF statements <> ';' AND p.index = 'auto' THEN
        RAISE NOTICE E'policy % will read rows that are out of its scope. For an exact index, run:\n%',
            quote_literal(p.name), statements;
    END IF;
    IF cascades <> '' AND p.action = 'delete' THEN
        RAISE NOTICE 'deleting from % also deletes, unaudited, through ON DELETE CASCADE: %', t.name, cascades;
    END IF;
END
$$;

-- "given" holds the arguments by name; paused and replace are its two switches. With "rehearse"
-- it changes nothing, and counts the rows that the definition makes due.
CREATE OR REPLACE FUNCTION pgttl._declare(relation regclass, given jsonb, path text, rehearse boolean)
RETURNS jsonb LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET row_security = off AS $$
DECLARE
    paused CONSTANT boolean := coalesce((given ->> 'paused')::boolean, false);
    replacing CONSTANT boolean := coalesce((given ->> 'replace')::boolean, false);
    p pgttl._policies;
    old pgttl._policies;
    t pgttl._target;
    changed jsonb;
    anchored boolean;
    outcome text;
BEGIN
    PERFORM pgttl._require_level('owner', 'declare policies');
    PERFORM pgttl._check_table(relation);
    PERFORM pgttl._check_readable(relation);
    SELECT c.relname INTO p.row_name FROM pg_class AS c WHERE c.oid = relation;
    p := jsonb_populate_record(p, given);
    PERFORM pgttl._refuse(replacing AND p.name IS NULL AND p.only_when IS NOT NULL, '22023',
        'replace with only_when needs a name, or it could replace the policy for the whole table',
        format('Pass name => %L to replace that one, or another name to add a policy.', p.row_name));
    p.name := coalesce(p.name, p.row_name);
    p.after := coalesce(p.after, '0');
    p.capture := coalesce(p.capture, '{}');
    p.paused_until := CASE WHEN paused THEN timestamptz 'infinity' END;
    p.search_path := path;
    p.locale := pgttl._current_locale();
    PERFORM pgttl._check_arguments(p);

    PERFORM pgttl._allow_citus_ddl();
    IF pgttl._is_distributed(relation) THEN
        PERFORM pgttl._send_functions() WHERE pgttl._workers_lack_functions();
    END IF;
    PERFORM pg_advisory_xact_lock(pgttl._lock_class('name'), hashtext(p.name));
    p.home := pgttl._make_home(current_user);
    PERFORM pgttl._refuse(NOT pgttl._lock_table(relation, 'ACCESS SHARE'), '40001',
                          'the table was renamed or dropped meanwhile', 'Try again.');
    p.table_name := pgttl._name(relation);
    old := pgttl._comparable(pgttl._stored(p.name));
    anchored := pgttl._is_anchored(old, relation);
    p := pgttl._compile(p, relation,
                        CASE WHEN anchored AND pgttl._same_names(old, p) AND pgttl._binding_fault(old) IS NULL THEN old END);
    t := pgttl._describe(p, relation);
    IF p.action = 'drop_partition' THEN
        PERFORM pgttl._check_partitioning(p, t);
    ELSE
        PERFORM pgttl._check_statements(p, t);
    END IF;

    IF old.id IS NOT NULL THEN
        PERFORM pgttl._refuse(pgttl._relation(old.home, old.id) <> relation, '42710',
            format('policy %L is on another table, %s', p.name, pgttl._name(pgttl._relation(old.home, old.id))),
            'Pass another name, or drop that policy first.');
        SELECT jsonb_object_agg(n.key, jsonb_build_array(o.value, n.value)) INTO changed
        FROM jsonb_each(pgttl._definition(p)) AS n JOIN jsonb_each(pgttl._definition(old)) AS o USING (key)
        WHERE n.value <> o.value
          -- Words that are declared again are no change, though a broken policy has them spelled otherwise.
          AND NOT (n.key = 'deadline' AND p.deadline = old.deadline AND p.deadline_type = old.deadline_type
                   AND old.bindings IS NULL)
          AND NOT (n.key = 'only_when' AND p.only_when IS NOT DISTINCT FROM old.only_when AND old.bindings IS NULL)
          AND NOT (n.key = 'archive_to' AND p.action = old.action AND pgttl._name_parts(pgttl._archive(old)) IS NULL);
        PERFORM pgttl._check_same_columns(old, p, relation);
        PERFORM pgttl._refuse(changed IS NOT NULL AND NOT replacing, '42710',
            format('policy %L exists, with another %s', p.name,
                   (SELECT string_agg(k, ', ') FROM jsonb_object_keys(changed) AS k)),
            'Pass replace => true to change it, or another name to add a policy.');
    END IF;
    outcome := CASE
        WHEN old.id IS NULL THEN 'create'
        WHEN changed IS NOT NULL THEN 'replace'
        WHEN NOT anchored THEN 'repair'
        WHEN pgttl._is_whole(old, t) AND pgttl._same_bindings(old, p)
             AND (num_nonnulls(p.unless, p.changes) = 0 OR pgttl._same_names(old, p)) THEN 'unchanged'
        ELSE 'repair' END;
    IF changed IS NOT NULL OR NOT anchored THEN
        -- A rule that was accepted with no "after" stays accepted when something else changes.
        PERFORM pgttl._check_slips(p, t, paused OR given ->> 'after' IS NOT NULL
            OR (anchored AND NOT changed ?| '{deadline,after,only_when,time_zone,epoch_unit}'));
    END IF;

    IF rehearse THEN
        RETURN jsonb_build_object('policy', p.name, 'outcome', outcome, 'changed', changed,
                                  'due', pgttl._count_rows(p, t) -> 'due');
    ELSIF outcome <> 'unchanged' THEN
        IF old.home <> p.home THEN
            -- Another role's policy is succeeded, not edited, so that each keeps its own audit.
            p.paused_until := greatest(p.paused_until, old.paused_until);
            PERFORM pgttl._drop(old);
        ELSE
            p.id := old.id;
        END IF;
        PERFORM pgttl._patiently('pgttl._save', p, relation);
        PERFORM pgttl._inherit_settings((pgttl._stored(p.name)).id) WHERE old.home <> p.home;
    END IF;
    PERFORM pgttl._give_notices(pgttl._stored(p.name), t);
    RETURN jsonb_build_object('policy', p.name, 'outcome', outcome, 'changed', changed);
END
$$;

-- Are the same words read in the same surroundings?
CREATE OR REPLACE FUNCTION pgttl._same_names(old pgttl._policies, p pgttl._policies)
RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT (old.search_path, old.row_name) = (p.search_path, p.row_name)
$$;

-- A broken policy is bound anew when it is declared again. If its guard has then lost sight of a
-- column of the row, another table's column has taken the name, and held rows would go.
CREATE OR REPLACE FUNCTION pgttl._check_same_columns(old pgttl._policies, p pgttl._policies, relation regclass)
RETURNS void LANGUAGE sql AS $$
    SELECT pgttl._refuse(true, '42702',
        format('%I in policy %L named a column of the row when it was declared, and now names another', c, p.name),
        format('Qualify it, like %I.%I, and pass replace => true.', p.row_name, c))
    FROM unnest(old.used_columns) AS c
    WHERE c <> ALL (p.used_columns || old.capture) AND pgttl._has_column(relation, c)
      AND (old.unless, old.changes, old.deadline, old.only_when)
          IS NOT DISTINCT FROM (p.unless, p.changes, p.deadline, p.only_when)
$$;
