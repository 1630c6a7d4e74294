-- A context and a cursor go into a batch, and an outcome comes out.

-- Where a pass looks for its next rows. The driver carries it, so it is only ever a hint: it can
-- make no row due.
CREATE TYPE pgttl._cursor AS (
    size integer,           -- the rows to ask for
    careful boolean,        -- lock first, and be ready to isolate a row
    done boolean,
    -- The walk along the index: from this mark on, and at it only past this locator.
    mark text,
    locator text,
    is_final boolean,       -- this walk began at the very start, so its end is the end of the pass
    breaks timestamptz [],  -- due times at which the final walk rests, as it crosses dead entries
    -- The sweep through the heap: the block ranges still to read, and the place in the first.
    sweep_leaves oid [],
    sweep_starts bigint [],
    sweep_ends bigint [],
    sweep_tid tid,
    sweep_span integer,     -- the blocks that should hold a batch
    swept oid [],
    place bigint            -- of the walk through groups; "locator" then parts the rows that tie there
);

CREATE TYPE pgttl._pass AS (
    revision integer,       -- of the policy
    build text,             -- a pass that another install began is begun again
    began timestamptz,
    batches integer,
    settled bigint,
    failed bigint,
    locked bigint,
    conflicts integer,      -- batches in a row that gave way to a lock
    stretches int8range [], -- still to be walked. The cursor is in the first
    rewinds boolean,        -- that one is new, and the cursor must go to its start
    floor bigint,           -- the driver's, if it chose the stretches
    has_paused boolean,
    breaks timestamptz [],  -- the cursor's, kept for the driver
    cursor pgttl._cursor
);

-- Candidates for a batch. Only a careful pick has a mark and a locator for each row.
CREATE TYPE pgttl._picked AS (
    row_count integer,
    leaves oid [],
    tids tid [],
    marks text [],
    locators text [],
    last_mark text,
    oldest timestamptz,
    is_last boolean,        -- there is no candidate behind them
    paused_mark text,       -- the first row that there was no time to judge
    paused_tid tid,
    next_place bigint,      -- only from a walk through groups
    next_locator text
);

-- What was done to one table. keys and data are JSON values joined by commas.
CREATE TYPE pgttl._change AS (
    relation oid,
    settled bigint,
    keys text,
    data text,
    effect text,            -- delete or set_null, for dependents; or undo
    key_columns text []
);

-- What an attempt did, or the error that undid it.
CREATE TYPE pgttl._attempt AS (
    changes pgttl._change [],
    settled bigint,
    missed bigint,          -- rows that were locked, or had changed
    error_code text,
    error_message text,
    error_hint text
);

CREATE TYPE pgttl._outcome AS (
    changes pgttl._change [],
    key_columns text [],    -- what the keys in the changes are
    settled bigint,
    failed bigint,
    locked bigint,
    handled integer,        -- picked rows that were settled, failed or passed over
    oldest timestamptz,     -- when the first of them fell due
    timed_out boolean,
    -- Failing rows that there was no room to list, and the position behind the last of them.
    overflow_rows bigint,
    overflow_mark text,
    overflow_locator text,
    paused_at bigint,       -- the notch from which the rest of the stretch is still to be walked
    cursor pgttl._cursor    -- where the next batch goes on
);

-- An outcome in which nothing has happened yet.
CREATE OR REPLACE FUNCTION pgttl._no_outcome(
    context pgttl._context, cursor pgttl._cursor, OUT outcome pgttl._outcome
)
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    outcome.key_columns := (context.target).audited_key;
    outcome.settled := 0;
    outcome.failed := 0;
    outcome.locked := 0;
    outcome.handled := 0;
    outcome.timed_out := false;
    outcome.overflow_rows := 0;
    outcome.cursor := cursor;
END
$$;

CREATE OR REPLACE FUNCTION pgttl._count_in(outcome pgttl._outcome, attempt pgttl._attempt)
RETURNS pgttl._outcome LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    outcome.changes := outcome.changes || attempt.changes;
    outcome.settled := outcome.settled + attempt.settled;
    RETURN outcome;
END
$$;
