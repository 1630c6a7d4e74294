-- Every table has a primary key, so that a publication FOR ALL TABLES can carry its deletes.
-- There are no foreign keys: each check would lock a policy's row in every batch.

-- Holds no rows. A role has a level when it has REFERENCES on the column of that name, so
-- membership, DROP OWNED and pg_dump treat levels like any other privilege.
CREATE TABLE pgttl._levels (
    owner boolean PRIMARY KEY,
    driver boolean,
    "user" boolean, -- noqa: RF06
    monitor boolean
);

-- A dropped policy keeps its row, which names and guards its audit.
CREATE TABLE pgttl._policies (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    name text NOT NULL CHECK (octet_length(name) BETWEEN 1 AND 200),
    -- The schema of the declaring role's objects. CREATE on it is what owning the policy means.
    home text NOT NULL CHECK (home ~ '^pgttl_owner_[0-9]{1,9}$'),
    revision integer NOT NULL DEFAULT 1,
    paused_until timestamptz,
    dropped_at timestamptz,

    -- As declared.
    table_name text NOT NULL,
    row_name text NOT NULL,
    search_path text NOT NULL,
    deadline text NOT NULL,
    after interval NOT NULL,
    only_when text,
    unless text,
    action text NOT NULL,
    changes text,
    archive_to regclass,
    routine text,
    time_zone text,
    epoch_unit text,
    audit text NOT NULL,
    capture text[] NOT NULL,
    wake text NOT NULL,
    index text NOT NULL,

    -- As compiled. The two expressions are PostgreSQL's own schema-qualified rendering.
    deadline_sql text NOT NULL,
    deadline_type text NOT NULL,
    scope_sql text,
    used_columns text[] NOT NULL,
    used_types text[] NOT NULL,
    assigned_columns text[] NOT NULL,
    -- Indexes that pgttl made carry one of these in their names. The first is the current one.
    index_tags text[] NOT NULL
);
CREATE UNIQUE INDEX _policies_name ON pgttl._policies (name) WHERE dropped_at IS NULL;

-- Policy 0 holds the database's defaults. NULL means "not set here".
CREATE TABLE pgttl._settings (
    policy_id bigint PRIMARY KEY,
    batch_size integer CHECK (batch_size BETWEEN 1 AND 1000000),
    max_rows_per_pass bigint CHECK (max_rows_per_pass > 0),
    min_interval interval CHECK (min_interval BETWEEN '0' AND '1 year'),
    notify_window interval CHECK (notify_window BETWEEN '0' AND '1 day'),
    poll_every interval CHECK (poll_every BETWEEN '10 ms' AND '1 year'),
    retry_after interval CHECK (retry_after BETWEEN '1 ms' AND '1 year'),
    max_rows_per_second double precision CHECK (max_rows_per_second BETWEEN 0.001 AND 1e12),
    max_replica_lag interval CHECK (max_replica_lag BETWEEN '0' AND '1 year'),
    run_window text CHECK (length(run_window) <= 100),
    audit_keep interval CHECK (audit_keep BETWEEN '0' AND '1000 years')
);

-- What one pass leaves for the next. All of it is about pace; none of it makes a row due.
CREATE TABLE pgttl._progress (
    policy_id bigint PRIMARY KEY,
    last_pass_at timestamptz,
    last_work_at timestamptz,
    slow_batch_size integer,
    saved_pass jsonb,
    error_sqlstate text,
    error_message text,
    error_count integer NOT NULL DEFAULT 0,
    retry_at timestamptz,
    -- Failing rows past the cap on _failures: how many, and the position behind the last one.
    overflow_rows bigint NOT NULL DEFAULT 0,
    overflow_mark text,
    overflow_locator text,
    overflow_count integer NOT NULL DEFAULT 0,
    overflow_until timestamptz
);

-- The audit, a row per batch. "keys" and "data" are arrays in step with each other.
-- A key of one column is a bare value, and a composite key is an array.
CREATE TABLE pgttl._batches (
    batch bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    policy_id bigint NOT NULL,
    settled_at timestamptz NOT NULL,
    duration interval NOT NULL,
    row_count integer NOT NULL CHECK (row_count BETWEEN 1 AND 1000000),
    action text NOT NULL,
    reason text NOT NULL,
    key_columns text[],
    keys json CHECK (json_typeof(keys) = 'array'),
    data json CHECK (json_typeof(data) = 'array')
);
CREATE INDEX _batches_age ON pgttl._batches (policy_id, settled_at);

-- pglz would take a fifth of a batch's time to compress the keys; lz4 takes next to none.
DO $$
BEGIN
    ALTER TABLE pgttl._batches ALTER keys SET COMPRESSION lz4, ALTER data SET COMPRESSION lz4;
EXCEPTION WHEN feature_not_supported THEN
    ALTER TABLE pgttl._batches ALTER keys SET STORAGE EXTERNAL;
END
$$;

-- Summed for settled_total. Only ever appended to by a batch, so batches share no counter.
CREATE TABLE pgttl._tallies (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    policy_id bigint NOT NULL,
    settled bigint NOT NULL
);
CREATE INDEX _tallies_policy ON pgttl._tallies (policy_id);

CREATE TABLE pgttl._failures (
    policy_id bigint NOT NULL,
    locator text NOT NULL,
    key jsonb,
    sqlstate text NOT NULL,
    message text NOT NULL,
    attempts integer NOT NULL,
    retry_at timestamptz NOT NULL,
    PRIMARY KEY (policy_id, locator)
);

CREATE TABLE pgttl._subscriptions (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    name text NOT NULL UNIQUE CHECK (octet_length(name) BETWEEN 1 AND 200),
    -- Whose policies it hears; NULL, for the installer alone, is everyone's.
    home text CHECK (home ~ '^pgttl_owner_[0-9]{1,9}$'),
    policy text,
    emit_deletes boolean NOT NULL
);

CREATE TABLE pgttl._events (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    subscription_id bigint NOT NULL,
    policy_id bigint NOT NULL,
    policy text NOT NULL,
    key jsonb,
    data jsonb,
    action text NOT NULL,
    reason text NOT NULL,
    settled_at timestamptz NOT NULL,
    available_at timestamptz NOT NULL,
    attempts integer NOT NULL DEFAULT 0,
    receipt uuid,
    last_error text
);
CREATE INDEX _events_available ON pgttl._events (subscription_id, available_at);
CREATE INDEX _events_receipt ON pgttl._events (receipt) WHERE receipt IS NOT NULL;

-- Drivers that cannot hold the leader's lock say here until when they count as alive.
CREATE TABLE pgttl._drivers (
    kind text PRIMARY KEY,
    alive_until timestamptz NOT NULL
);

-- A SECURITY DEFINER routine cannot see who called it. The caller proves a right by adding a row
-- here, through a view that checks it, and the routine takes it out in the same transaction.
CREATE UNLOGGED TABLE pgttl._requests (
    subject_id bigint NOT NULL,  -- a policy or, for a claim, a subscription
    operation text NOT NULL,
    xact xid8 NOT NULL DEFAULT pg_current_xact_id()
);

-- When the leading supervisor will act next, in seconds since 1970. Followers watch it.
CREATE SEQUENCE pgttl._promise MINVALUE 0;
