-- Nothing here rewrites a table: to a transaction that began earlier, it would look empty.

ALTER TABLE pgttl._policies
-- "unless" and "changes" as PostgreSQL renders them, with every name qualified and quoted.
ADD unless_sql text,
ADD changes_sql text,
-- The other tables and the routines that the policy names. NULL: its expressions are not bound yet.
ADD bindings jsonb,
-- The declarer's settings that decide how text, money and dates are spelled.
ADD locale jsonb,
-- The checksum of the install that last made the policy's objects, and a hash of its triggers.
ADD generated_by text,
ADD trigger_hash text,
-- When a wait was set tells whether the clock has been put back since.
ADD paused_at timestamptz;

ALTER TABLE pgttl._policies
ALTER deadline DROP NOT NULL,
ALTER deadline_sql DROP NOT NULL,
ADD per text,
ADD periods text,
ADD keep_last bigint,
ADD order_by text,
ADD due_when text,
ADD periods_sql text,
ADD due_when_sql text,
-- What rows are grouped and ordered by, and whether passes go group by group. See rules/groups.sql.
ADD terms jsonb,
ADD by_group boolean,
ADD children text[],
ADD set_null text[],
-- The foreign keys that those two follow. See table/links.sql.
ADD links jsonb;

ALTER TABLE pgttl._batches
-- The table's name at the time. NULL: the policy's table.
ADD relation text,
-- For children and cleared keys: the batch that settled their parents.
ADD part_of bigint;

-- Where costly looks have got to. See driver/floor.sql.
ALTER TABLE pgttl._progress
ADD floor bigint,
ADD walk_from bigint,
-- Status shows a slow look's last result, and does not make another.
ADD slow_look boolean NOT NULL DEFAULT FALSE,
ADD work_at timestamptz;

-- When the leader will act next.
ALTER SEQUENCE pgttl._promise RENAME TO _alarm;

ALTER TABLE pgttl._events ADD delayed_at timestamptz;

-- The column archive_to stays, since a dump of the extension at 0.1.0 is loaded into these tables.
-- It is read until the policy is bound, and is NULL from then on: a regclass fails the restore
-- of every policy where a dump leaves out one archive.
