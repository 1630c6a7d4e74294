-- Runs first, in every install and upgrade.

CREATE TABLE IF NOT EXISTS pgttl._migrations (
    name text PRIMARY KEY,
    applied_at timestamptz NOT NULL DEFAULT now()
);

-- One row: which release's routines are installed, and a hash of their source.
CREATE TABLE IF NOT EXISTS pgttl._installed (
    single boolean PRIMARY KEY DEFAULT TRUE CHECK (single),
    release text NOT NULL,
    checksum text NOT NULL
);
