-- What an auditor asks of a policy's table: is anything still there that should have gone? It reads every row
-- in scope, since a sample could miss the one that matters.

-- How long its own settings let a due row wait: a minute for the driver, and up to a day more.
CREATE OR REPLACE FUNCTION pgttl._allowed_wait(policy pgttl._policies, settings pgttl._settings)
RETURNS interval LANGUAGE sql STABLE AS $$
    SELECT justify_hours(interval '1 minute' + date_trunc('second', least(interval '1 day', CASE
        WHEN settings.run_window IS NULL THEN settings.min_interval + settings.notify_window
            + coalesce(pgttl._poll_every(policy, settings.poll_every, false), '0') END)))
$$;

CREATE OR REPLACE FUNCTION pgttl._survey(context pgttl._context)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    policy CONSTANT pgttl._policies := context.policy;
    settings CONSTANT pgttl._settings := pgttl._settings_of(policy.id);
    counts jsonb := pgttl._count_rows(context);
BEGIN
    IF (context.action).takes_partitions THEN
        counts := counts || jsonb_build_object(
            'oldest_due', (SELECT min(p.due_at) FROM pgttl._free_partitions(context) AS p
                           WHERE p.due_at <= context.moment AND (counts -> 'due')::bigint > 0),
            'stranded', ARRAY(SELECT f ->> 'problem' FROM pgttl._examine_default_partitions(context) AS f));
    END IF;
    RETURN counts || jsonb_build_object(
        'holds', ARRAY(SELECT -(h.rule).id FROM unnest((context.due).holds) AS h),
        -- A driver erases them on time; the hour is for one that is busy.
        'unerased', (SELECT coalesce(sum(t.row_count), 0) FROM pgttl._own_trash AS t
                     WHERE t.policy_id = policy.id AND least(t.kept_until, pgttl.plus(t.settled_at, settings.undo_for))
                         < context.moment - interval '1 hour'));
END
$$;

-- In sentences, what has outstayed its period. "is_working" says that a driver is at it, with no fault.
CREATE OR REPLACE FUNCTION pgttl._outstayed(policy pgttl._policies, survey jsonb, is_working boolean)
RETURNS SETOF text LANGUAGE sql STABLE AS $$
    SELECT format('%s due and still there%s.', pgttl._rows_in_words(x.due),
                  CASE WHEN is_timed THEN to_char(greatest(x.oldest_due, '0001-01-01'),
                                                  '", the first since" YYYY-MM-DD HH24:MI "UTC"') END)
    FROM jsonb_to_record(survey) AS x (due bigint, oldest_due timestamptz), pgttl._settings_of(policy.id) AS settings,
         CAST(num_nonnulls(policy.keep_last, policy.due_when) = 0 AS boolean) AS is_timed
    WHERE x.due > 0
      AND (policy.deadline IS NULL OR x.oldest_due < now() - pgttl._allowed_wait(policy, settings))
      -- Under these two rules nothing tells since when a row is due. One batch is what a working policy may lag by.
      AND (is_timed OR NOT is_working OR x.due > settings.batch_size)
    UNION ALL
    SELECT jsonb_array_elements_text(survey -> 'stranded') || '.'
    UNION ALL
    SELECT format('%s still kept for undo, past undo_for.',
                  pgttl._rows_in_words((survey -> 'unerased')::bigint))
    WHERE (survey -> 'unerased')::bigint > 0
$$;
