-- Undoing one batch: every row that can go back does, and the rest stay kept, each with the reason.
-- A row never goes back before one that it refers to, whose key another row may have taken meanwhile.

CREATE TYPE pgttl._undoing AS (
    changes pgttl._change [],
    restored bigint,        -- rows of the policy's own table
    failed pgttl._trash [],
    error_code text,        -- these two are of the last try
    error text
);

CREATE OR REPLACE FUNCTION pgttl._try_restore(context pgttl._context, undoing pgttl._undoing, parts pgttl._trash[])
RETURNS pgttl._undoing LANGUAGE plpgsql AS $$
DECLARE
    hint text;
BEGIN
    undoing.changes := undoing.changes || pgttl._restore(context, parts);
    undoing.restored := undoing.restored + (
        SELECT coalesce(sum(cardinality(p.images)), 0)::bigint FROM unnest(parts) AS p
        WHERE p.is_own AND (NOT p.is_update OR NOT EXISTS (
            SELECT FROM pgttl._own_trash AS t
            WHERE t.policy_id = p.policy_id AND t.batch = p.batch AND NOT t.is_update)));
    undoing.error_code := NULL;
    RETURN undoing;
EXCEPTION WHEN OTHERS OR assert_failure THEN
    GET STACKED DIAGNOSTICS hint = PG_EXCEPTION_HINT;
    undoing.error_code := SQLSTATE;
    -- The text of any other error may quote a kept value, and this goes to the server's log.
    undoing.error := CASE WHEN left(SQLSTATE, 2) IN ('23', '27') OR NOT pgttl._is_about_a_value(SQLSTATE)
                          THEN pgttl._with_hint(SQLERRM, hint)
                          ELSE format('a value does not fit its column, or a trigger raised (SQLSTATE %s)',
                              SQLSTATE) END;
    RETURN undoing;
END
$$;

CREATE OR REPLACE FUNCTION pgttl._stays_kept(undoing pgttl._undoing, kept pgttl._trash, error text)
RETURNS pgttl._undoing LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    place CONSTANT integer := (SELECT f.ordinality FROM unnest(undoing.failed) WITH ORDINALITY AS f
                               WHERE f.id = kept.id AND f.error = _stays_kept.error);
BEGIN
    kept.error := error;
    kept.images := (undoing.failed[place]).images || kept.images;
    undoing.failed[coalesce(place, cardinality(undoing.failed) + 1)] := kept;
    RETURN undoing;
END
$$;

-- Halves the rows until those that fail stand alone.
CREATE OR REPLACE FUNCTION pgttl._sift_back(context pgttl._context, undoing pgttl._undoing, kept pgttl._trash)
RETURNS pgttl._undoing LANGUAGE plpgsql AS $$
DECLARE
    images CONSTANT text[] := kept.images;
BEGIN
    undoing := pgttl._try_restore(context, undoing, ARRAY[kept]);
    IF undoing.error_code IS NULL THEN
        RETURN undoing;
    ELSIF cardinality(images) = 1 OR NOT pgttl._is_about_a_value(undoing.error_code) THEN
        RETURN pgttl._stays_kept(undoing, kept, undoing.error);
    END IF;
    kept.images := images[:cardinality(images) / 2];
    undoing := pgttl._sift_back(context, undoing, kept);
    kept.images := images[cardinality(images) / 2 + 1:];
    RETURN pgttl._sift_back(context, undoing, kept);
END
$$;

-- Each image with its old values in these columns, unless one is NULL. Case is folded, as a key's type may.
CREATE OR REPLACE FUNCTION pgttl._kept_values(kept pgttl._trash, columns text[])
RETURNS TABLE (image text, key_values text[]) LANGUAGE sql STABLE ROWS 1000 AS $$
    SELECT * FROM (
        SELECT x.image, ARRAY(SELECT lower(x.parsed[array_position(kept.column_names, c)]) FROM unnest(columns) AS c)
        FROM (SELECT i, i::text[] FROM unnest(kept.images) AS i OFFSET 0) AS x (image, parsed)) AS y (image, found)
    WHERE array_position(y.found, NULL) IS NULL
$$;

-- Parts the rows into those that refer to a deleted row among "absent", and the others.
CREATE OR REPLACE FUNCTION pgttl._part_referrers(
    policy pgttl._policies, kept pgttl._trash, absent pgttl._trash[], OUT referring pgttl._trash, OUT free pgttl._trash
)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    found_images CONSTANT text[] := ARRAY(
        SELECT x.image
        FROM unnest(pgttl._ancestors(pgttl._destination(policy, kept))) AS member, pgttl._foreign_keys(member) AS k,
             unnest(absent) AS gone, LATERAL (
                 SELECT c.image FROM pgttl._kept_values(kept, k.columns) AS c
                 WHERE c.key_values IN (SELECT p.key_values FROM pgttl._kept_values(gone, k.parent_columns) AS p)) AS x
        WHERE NOT gone.is_update AND k.parent = ANY (pgttl._ancestors(pgttl._destination(policy, gone))));
BEGIN
    referring := kept;
    free := kept;
    SELECT coalesce(array_agg(i) FILTER (WHERE f IS NOT NULL), '{}'),
        coalesce(array_agg(i) FILTER (WHERE f IS NULL), '{}')
    INTO referring.images, free.images
    FROM unnest(kept.images) AS i LEFT JOIN (SELECT DISTINCT unnest(found_images)) AS x (f) ON f = i;
END
$$;

-- "stuck" are rows of later batches that could not go back.
CREATE OR REPLACE FUNCTION pgttl._restore_in_turn(
    context pgttl._context, undoing pgttl._undoing, waiting pgttl._trash[], stuck pgttl._trash[]
)
RETURNS pgttl._undoing LANGUAGE plpgsql AS $$
DECLARE
    parted record;
    got_on boolean := true;
    kept pgttl._trash;
BEGIN
    WHILE got_on LOOP
        got_on := false;
        FOR place IN 1..cardinality(waiting) LOOP
            parted := pgttl._part_referrers(context.policy, waiting[place], undoing.failed || stuck);
            IF (parted.referring).images <> '{}' THEN
                undoing := pgttl._stays_kept(undoing, parted.referring, 'it refers to a row that could not go back');
                got_on := true;
            END IF;
            waiting[place] := parted.free;
            parted := pgttl._part_referrers(context.policy, waiting[place], waiting || undoing.failed);
            IF (parted.free).images <> '{}' THEN
                undoing := pgttl._sift_back(context, undoing, parted.free);
                got_on := true;
            END IF;
            waiting[place] := parted.referring;
        END LOOP;
    END LOOP;
    -- What is left are cycles, and the rows that refer to them.
    waiting := ARRAY(SELECT w FROM unnest(waiting) AS w WHERE w.images <> '{}');
    IF cardinality(waiting) > 0 THEN
        undoing := pgttl._try_restore(context, undoing, waiting);
        FOREACH kept IN ARRAY CASE WHEN undoing.error_code IS NULL THEN '{}' ELSE waiting END LOOP
            undoing := pgttl._stays_kept(undoing, kept, 'it is in or under a cycle of rows that cannot go back: '
                || undoing.error);
        END LOOP;
    END IF;
    RETURN undoing;
END
$$;

-- The trash of a policy, and of those that had its name before it.
CREATE OR REPLACE FUNCTION pgttl._lineage(policy pgttl._policies)
RETURNS bigint[] LANGUAGE sql STABLE AS $$
    SELECT ARRAY(SELECT p.id FROM pgttl._own_policies AS p WHERE p.name = policy.name AND p.home = policy.home)
$$;

-- Returns {restored, failed: [{relation, rows, error}]}. It needs none of the policy's rules, so a broken one will do.
CREATE OR REPLACE FUNCTION pgttl._undo_batch(policy pgttl._policies, undone bigint)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    lineage CONSTANT bigint[] := pgttl._lineage(policy);
    context pgttl._context;
    parts pgttl._trash[];
    stuck pgttl._trash[];
    undoing pgttl._undoing := ROW('{}', 0, '{}', NULL, NULL);
    kept pgttl._trash;
BEGIN
    PERFORM pgttl._refuse((policy.paused_until > clock_timestamp()) IS NOT TRUE, '55000',
        format('policy %L was resumed while it was being undone', policy.name), 'Call pgttl.undo again.');
    context.policy := policy;
    context.target := pgttl._describe(policy, pgttl._relation(policy.home, policy.id), NULL);
    context.due.lapsed := 'false';
    context.moment := clock_timestamp();
    PERFORM pgttl._check_session(context);
    PERFORM pgttl._keep_holds_out((context.target).relation);
    PERFORM pgttl._keep_holds_out(pgttl._archive(policy)) WHERE pgttl._archive(policy) IS NOT NULL;
    context := pgttl._number_batch(context);
    parts := ARRAY(SELECT ROW(t.*)::pgttl._trash FROM pgttl._own_trash AS t
                   WHERE t.policy_id = ANY (lineage) AND t.batch = undone ORDER BY t.id FOR UPDATE);
    stuck := ARRAY(SELECT ROW(t.*)::pgttl._trash FROM pgttl._own_trash AS t
                   WHERE t.policy_id = ANY (lineage) AND t.batch > undone AND t.error IS NOT NULL AND NOT t.is_update);
    PERFORM set_config('pgttl.origin', 'ttl_undo', true);
    IF cardinality(parts) > 0 AND cardinality(stuck) = 0 THEN
        undoing := pgttl._try_restore(context, undoing, parts);
    END IF;
    IF cardinality(undoing.changes) = 0 THEN
        undoing := pgttl._restore_in_turn(context, undoing, parts, stuck);
    END IF;
    DELETE FROM pgttl._own_trash AS t
    WHERE t.policy_id = ANY (lineage) AND t.id IN (SELECT p.id FROM unnest(parts) AS p);
    FOREACH kept IN ARRAY undoing.failed LOOP
        PERFORM pgttl._put_in_trash(kept);
    END LOOP;
    PERFORM pgttl._audit_other_changes(context, undoing.changes, 'undo');
    RETURN jsonb_build_object('restored', undoing.restored, 'failed', ARRAY(
        SELECT jsonb_build_object('relation', pgttl._list(f.table_name, '%I', '.'), 'rows', cardinality(f.images),
                                  'error', f.error) FROM unnest(undoing.failed) AS f));
END
$$;
