-- The brake, undo, holds and history. Nothing here rewrites a table.

ALTER TABLE pgttl._settings
ADD brake_above text CHECK (brake_above ~ '^([1-9][0-9]{0,14}|(?=.*[1-9])[0-9]{1,2}([.][0-9]{1,6})? ?%)$'),
ADD undo_for interval CHECK (undo_for BETWEEN '0' AND '1000 years');

-- NULL until the policy's objects have been brought up to date.
ALTER TABLE pgttl._policies ADD undoable boolean;

-- See engine/brake.sql.
ALTER TABLE pgttl._progress
ADD braked boolean NOT NULL DEFAULT FALSE,
ADD counted_until timestamptz,
ADD approved_rows bigint,
ADD approved_until timestamptz;

ALTER TABLE pgttl._batches ADD revision integer;

-- Rows of one table as they were before one batch. See engine/trash.sql.
CREATE TABLE pgttl._trash (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    policy_id bigint NOT NULL,
    batch bigint NOT NULL,
    settled_at timestamptz NOT NULL,
    kept_until timestamptz NOT NULL,
    table_name text[] NOT NULL,
    table_id oid NOT NULL,
    is_own boolean NOT NULL,    -- it was the policy's table
    is_update boolean NOT NULL, -- each image has the old values and then the new
    archive text[],
    column_names text[] NOT NULL,
    column_numbers smallint[] NOT NULL,
    column_types text[] NOT NULL,
    row_count integer NOT NULL,
    images text[] NOT NULL,
    error text                  -- why they could not go back
);
CREATE INDEX _trash_batch ON pgttl._trash (policy_id, batch);
CREATE INDEX _trash_age ON pgttl._trash (policy_id, kept_until);

DO $$
BEGIN
    ALTER TABLE pgttl._trash ALTER images SET COMPRESSION lz4;
EXCEPTION WHEN feature_not_supported THEN
    ALTER TABLE pgttl._trash ALTER images SET STORAGE EXTERNAL;
END
$$;

CREATE TABLE pgttl._holds (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    name text NOT NULL UNIQUE CHECK (octet_length(name) BETWEEN 1 AND 200),
    home text NOT NULL CHECK (home ~ '^pgttl_owner_[0-9]{1,9}$'),
    table_name text[] NOT NULL,
    -- Its condition, bound and anchored as a policy's "unless" is, in the columns of _policies.
    definition jsonb NOT NULL,
    reason text CHECK (octet_length(reason) <= 1000),
    placed_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    placed_by name NOT NULL DEFAULT coalesce(nullif(current_setting('role'), 'none')::name, session_user),
    held_until timestamptz NOT NULL
);

-- Each new hold updates its one row, by which a transaction can tell that its snapshot hides one.
CREATE TABLE pgttl._hold_stamp (
    only_row boolean PRIMARY KEY CHECK (only_row)
);
INSERT INTO pgttl._hold_stamp VALUES (TRUE);

CREATE TABLE pgttl._history (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    changed_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    changed_by name DEFAULT coalesce(nullif(current_setting('role'), 'none')::name, session_user),
    policy_id bigint,
    revision integer,
    home text,                  -- of a hold
    change text NOT NULL,
    detail jsonb NOT NULL
);
CREATE INDEX _history_policy ON pgttl._history (policy_id);

-- Who declared the policies that are there already, and when, is not known.
INSERT INTO pgttl._history (changed_by, policy_id, revision, change, detail)
SELECT
    NULL AS changed_by,
    p.id,
    p.revision,
    'upgrade' AS change,
    jsonb_build_object('to', jsonb_strip_nulls(jsonb_build_object(
        'relation', p.table_name, 'deadline', p.deadline, 'after', p.after, 'only_when', p.only_when,
        'unless', p.unless, 'action', p.action, 'changes', p.changes, 'archive_to', p.archive_to,
        'routine', p.routine, 'time_zone', p.time_zone, 'epoch_unit', p.epoch_unit, 'audit', p.audit,
        'capture', p.capture, 'wake', p.wake, 'index', p.index, 'paused', p.paused_until = 'infinity'
    ))) AS detail
FROM pgttl._policies AS p
WHERE p.dropped_at IS NULL;
