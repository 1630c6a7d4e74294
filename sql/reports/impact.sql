-- What a declaration would do to the rows that are there, and what protection it would take away.

CREATE TYPE pgttl._impact AS (
    newly_due bigint,       -- due under the new definition, and not under the old
    warnings text [],
    drastic text            -- why it needs to be confirmed, or NULL
);

CREATE OR REPLACE FUNCTION pgttl._earlier_due_sql(declaration pgttl._declaration)
RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    earlier CONSTANT pgttl._policies := declaration.earlier;
    relation CONSTANT regclass := (declaration.context).target.relation;
BEGIN
    RETURN CASE WHEN pgttl._is_anchored(earlier, relation) AND pgttl._binding_fault(earlier) IS NULL
                     AND earlier.row_name = (declaration.context).policy.row_name
                THEN pgttl._sampled_due_sql(pgttl._make_context(earlier, relation)) ELSE 'false' END;
EXCEPTION WHEN object_not_in_prerequisite_state THEN
    RETURN 'false';  -- under a broken policy nothing was due
END
$$;

CREATE OR REPLACE FUNCTION pgttl._impact_of(declaration pgttl._declaration, OUT impact pgttl._impact)
LANGUAGE plpgsql AS $$
DECLARE
    context CONSTANT pgttl._context := declaration.context;
    policy CONSTANT pgttl._policies := context.policy;
    earlier CONSTANT pgttl._policies := declaration.earlier;
    is_due CONSTANT text := pgttl._sampled_due_sql(context);
    counts CONSTANT jsonb := pgttl._estimate(context, jsonb_build_object(
        'due', is_due, 'newly', format('%s AND (%s) IS NOT TRUE', is_due, pgttl._earlier_due_sql(declaration))));
    hedge CONSTANT text := CASE WHEN pgttl._is_harmless((context.due).guard) THEN '' ELSE 'up to ' END;
    lost CONSTANT text[] := ARRAY(
        SELECT name FROM unnest('{unless,due_when,periods,keep_last,archive_to,only_when}'::text[]) AS name
        WHERE declaration.changed -> name -> 1 = 'null');
BEGIN
    impact.newly_due := coalesce((counts ->> 'newly')::bigint, 0);
    impact.warnings := ARRAY(SELECT format('policy %L no longer has its %s', policy.name, name)
        FROM unnest(lost) AS name);
    IF (counts ->> 'due')::bigint > greatest(100, (counts ->> 'rows')::bigint / 2) THEN
        impact.warnings := impact.warnings
            || format('policy %L%s: %s%s of the %s rows of %s are due at once', policy.name,
            CASE WHEN policy.deadline IS NOT NULL THEN format(
                ' keeps rows for %s from %s', pgttl._period_in_words(policy.after), policy.deadline) END,
            hedge, pgttl._count_in_words(counts, 'due'), replace(pgttl._count_in_words(counts, 'rows'), 'about ', ''),
            (context.target).name);
    END IF;
    impact.drastic := nullif(concat_ws(', and ',
        CASE WHEN impact.newly_due > greatest(100, (counts ->> 'rows')::bigint / CASE WHEN earlier.id IS NULL THEN 2
            ELSE 10 END)
             THEN format('makes %s%s rows newly due', hedge, pgttl._count_in_words(counts, 'newly')) END,
        'takes away its ' || nullif(array_to_string(array_remove(lost, 'only_when'), ' and '), '')), '');
END
$$;

CREATE OR REPLACE FUNCTION pgttl._give_warnings(context pgttl._context, impact pgttl._impact)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    warning text;
    finding jsonb;
BEGIN
    FOREACH warning IN ARRAY coalesce(impact.warnings, '{}') LOOP
        RAISE WARNING USING MESSAGE = warning,
            HINT = 'If that is not meant, roll back or pause the policy. pgttl.alter_policy keeps what you leave out.';
    END LOOP;
    FOR finding IN SELECT pgttl._examine_mistakes(context, both_ways => true) LOOP
        IF finding ->> 'severity' = 'info' THEN
            RAISE NOTICE USING MESSAGE = finding ->> 'problem', HINT = finding ->> 'remedy';
        ELSE
            RAISE WARNING USING MESSAGE = finding ->> 'problem', HINT = finding ->> 'remedy';
        END IF;
    END LOOP;
END
$$;
