-- The action archive, with its argument archive_to.

-- Archiving must lose nothing: no column, no precision, and no child row.
CREATE OR REPLACE FUNCTION pgttl._archive_columns(target pgttl._target, archive regclass)
RETURNS text[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    lost text;
BEGIN
    PERFORM pgttl._refuse(
        NOT EXISTS (SELECT FROM pg_class AS c WHERE c.oid = archive
                    AND c.relkind IN ('r', 'p') AND c.relpersistence <> 't'),
        '55000', format('the archive of %s is gone, or is not a lasting table', target.name),
        'Declare the policy with an ordinary or partitioned table as archive_to.');
    PERFORM pgttl._refuse(
        archive IN (SELECT x.member FROM pgttl._tree(target.relation) AS x)
            OR target.relation IN (SELECT x.member FROM pgttl._tree(archive) AS x
                              JOIN pg_class AS c ON c.oid = x.member
                              WHERE c.relispartition),
        '55000', format('rows archived to %s would stay in %s', archive, target.name),
        'Archive to a separate table.');
    lost := nullif(array_to_string(pgttl._cascades(target.relation), ', '), '');
    PERFORM pgttl._refuse(lost IS NOT NULL, '55000',
        format('archiving %s would lose the rows that ON DELETE CASCADE removes: %s', target.name, lost),
        'Use action => ''call'' with a function that archives the children too.');

    SELECT string_agg(DISTINCT format('%I %s', a.attname, format_type(a.atttypid, a.atttypmod)), ', ')
    INTO lost
    FROM pg_attribute AS a
    WHERE a.attrelid = ANY (target.leaves || target.relation::oid) AND a.attnum > 0 AND NOT a.attisdropped
      AND NOT EXISTS (
        SELECT FROM pg_attribute AS place, pg_attribute AS root,
             pgttl._base_type(a.atttypid) AS source, pgttl._base_type(place.atttypid) AS kept,
             pgttl._base_typmod(place.atttypid, place.atttypmod) AS kept_typmod
        WHERE place.attrelid = archive AND place.attname = a.attname
          AND root.attrelid = target.relation AND root.attname = a.attname
          AND (place.attgenerated = '' OR a.attgenerated <> '')
          AND (kept = 'text'::regtype
               OR (kept = source AND kept_typmod IN (-1, pgttl._base_typmod(a.atttypid, a.atttypmod)))
               OR (kept = 'varchar'::regtype AND source IN ('text'::regtype, 'varchar'::regtype))
               OR (kept_typmod = -1 AND array_position(ARRAY['int2', 'int4', 'int8', 'numeric']::regtype[], source)
                   < array_position(ARRAY['int2', 'int4', 'int8', 'numeric']::regtype[], kept))));
    PERFORM pgttl._refuse(lost IS NOT NULL, '55000',
        format('%s has no place for these columns of %s: %s', archive, target.name, lost),
        'Add them to the archive with the same names and types. A column that only an inheritance'
        ' child has needs a policy on that child.');

    RETURN ARRAY(SELECT a.attname::text FROM pg_attribute AS a
                 JOIN pg_attribute AS place
                   ON place.attrelid = archive AND place.attname = a.attname
                 WHERE a.attrelid = target.relation AND a.attnum > 0 AND NOT a.attisdropped
                   AND place.attgenerated = '' ORDER BY a.attnum);
END
$$;

-- The archive becomes a binding, which a dump without that table can still restore.
CREATE OR REPLACE FUNCTION pgttl._compile_archive(draft pgttl._draft)
RETURNS pgttl._draft LANGUAGE plpgsql STABLE AS $$
DECLARE
    binding pgttl._binding;
BEGIN
    binding.kind := 'archive';
    binding.name := pgttl._name_parts((draft.policy).archive_to);
    draft.bindings := draft.bindings || binding;
    draft.policy.archive_to := NULL;
    RETURN draft;
END
$$;

CREATE OR REPLACE FUNCTION pgttl._prepare_archive(context pgttl._context)
RETURNS pgttl._context LANGUAGE plpgsql STABLE AS $$
DECLARE
    archive CONSTANT regclass := pgttl._archive(context.policy);
    columns CONSTANT text[] := pgttl._archive_columns(context.target, archive);
BEGIN
    context.action.holds_rows := true;
    context.action.returned := columns;
    context.action.parts := jsonb_build_object('archive', archive::text, 'columns', pgttl._list(columns, '%I'));
    context.action.statement := $sql$WITH _pgttl_changed AS (
    DELETE FROM {table}{using_path}
    WHERE {picked}
      AND {due}
    RETURNING {returned}),
_pgttl_kept AS (
    INSERT INTO {archive} ({columns}) OVERRIDING SYSTEM VALUE SELECT {columns} FROM _pgttl_changed RETURNING 1)
SELECT count(*) AS settled, {audit}, count(*) - (SELECT count(*) FROM _pgttl_kept) AS unfinished
FROM _pgttl_changed$sql$;
    context.action.unfinished_error := 'a trigger on the archive discarded the row';
    context.action.unfinished_hint := 'A BEFORE INSERT trigger on the archive must return the row.';
    RETURN context;
END
$$;

CREATE OR REPLACE FUNCTION pgttl._action_archive(OUT action pgttl._action)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    action.argument := 'archive_to';
    action.in_words := 'moved to {archive_to}';
    action.privileges := '{DELETE}';
    action.rewritten_by := '4';
    action.removes_rows := true;
    action.hides_rows := true;
    action.keeps_rows := false;
    action.may_cascade := false;  -- it is refused where a cascade would lose rows
    action.takes_partitions := false;
    action.runs_on_citus := false;
    action.can_be_undone := true;
    action.compile := 'pgttl._compile_archive';
    action.prepare := 'pgttl._prepare_archive';
END
$$;
