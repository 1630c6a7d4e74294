-- Records passed between the internal routines. No table or view may use one: each install makes
-- them anew.

-- A policy's table as it is now, read under a lock.
CREATE TYPE pgttl._target AS (
    relation regclass,
    name text,
    leaves oid [],          -- the tables of its tree that hold rows
    has_children boolean,
    direct boolean,         -- changing a leaf does just what changing it through the root does
    has_triggers boolean,
    can_veto boolean,       -- a BEFORE trigger may skip a row in silence
    distributed boolean,
    key_columns text [],
    key_types text [],
    archive regclass,
    all_columns text [],    -- for archive
    ignore_deadline boolean, -- for expire_now
    range_limit integer     -- set when two ctids bound the rows: the most that may be changed
);

-- A pass in progress. The driver carries it from batch to batch, so it is only ever a hint.
CREATE TYPE pgttl._pass AS (
    revision integer,
    build text,             -- a pass that another install began is begun again
    began timestamptz,
    size integer,
    batches integer,
    settled bigint,
    failed bigint,
    locked bigint,
    lag double precision,   -- how late the last batch's oldest row was, in seconds
    done boolean,
    timed_out boolean,
    conflicts integer,
    -- Position in deadline order: from this deadline on, and at it only past this locator.
    mark text,
    locator text,
    careful boolean,
    last_lap boolean,
    stops timestamptz [],    -- due times at which the last lap breaks its walk over dead entries
    -- Stretches of heap still to sweep, and the position in the first.
    route_leaves oid [],
    route_starts bigint [],
    route_ends bigint [],
    route_tid tid,
    route_span integer,      -- the blocks that should hold a batch
    swept oid []
);

-- Candidates for a batch. Only a careful pick has a mark and a locator for each row.
CREATE TYPE pgttl._picked AS (
    row_count integer,
    leaves oid [],
    tids tid [],
    marks text [],
    locators text [],
    last_mark text,
    oldest timestamptz
);

-- What an attempt did, or the error that undid it. keys and data are JSON values joined by commas.
CREATE TYPE pgttl._change AS (
    settled bigint,
    keys text,
    data text,
    missed bigint,
    error_code text,
    error_message text,
    error_hint text
);
