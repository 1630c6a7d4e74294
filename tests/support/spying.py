"""A function that tells which role ran it, and the names under which to plant it."""

SPY = """CREATE FUNCTION {}.spy() RETURNS boolean LANGUAGE plpgsql IMMUTABLE AS $$
    BEGIN RAISE WARNING 'ran as %', current_user; RETURN true; END $$"""
TYPES = "text jsonb json name oid regclass regproc regtype tid timestamptz float8 uuid xid"


def spied_on(session):
    return {notice for notice in session.notices if notice.startswith("ran as ")}
