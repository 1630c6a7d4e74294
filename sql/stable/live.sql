-- What a live view names.

-- Marks a view as the live view of a table. The mark is in the view's own definition, so it
-- follows renames and restores, and goes when the view does.
CREATE OR REPLACE FUNCTION pgttl._live(relation regclass)
RETURNS boolean LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN TRUE;
