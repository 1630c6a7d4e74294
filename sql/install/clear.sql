-- Takes away the private views, types and triggers, so that a release may change any of them.
-- A public view stays, empty until it is defined again, so that users' views and grants stay too.

DO $$
DECLARE
    public_views CONSTANT name[] := current_setting('pgttl.views');
    command text;
BEGIN
    PERFORM set_config('pgttl.new_views', ARRAY(
        SELECT name FROM unnest(public_views) AS name WHERE to_regclass('pgttl.' || name) IS NULL)::text, true);
    FOR command IN
        SELECT format('CREATE OR REPLACE VIEW %s AS SELECT %s', c.oid::regclass, string_agg(
            format('CAST(NULL AS %s)%s AS %I', format_type(a.atttypid, a.atttypmod),
                   ' COLLATE ' || nullif(a.attcollation, 0)::regcollation, a.attname), ', ' ORDER BY a.attnum))
        FROM pg_class AS c JOIN pg_attribute AS a ON a.attrelid = c.oid
        WHERE c.relnamespace = 'pgttl'::regnamespace AND c.relname = ANY (public_views)
        GROUP BY c.oid
    LOOP
        EXECUTE command;
    END LOOP;

    FOR command IN
        -- The routines that take a private type go with it. They are all defined again.
        SELECT format(CASE c.relkind WHEN 'v' THEN 'DROP VIEW %s' ELSE 'DROP TYPE %s CASCADE' END,
                      string_agg(c.oid::regclass::text, ', '))
        FROM pg_class AS c
        WHERE c.relnamespace = 'pgttl'::regnamespace AND c.relkind IN ('v', 'c') AND starts_with(c.relname, '_')
        GROUP BY c.relkind
        UNION ALL
        SELECT format('DROP TRIGGER %I ON %s', g.tgname, g.tgrelid::regclass)
        FROM pg_trigger AS g JOIN pg_class AS c ON c.oid = g.tgrelid JOIN pg_proc AS f ON f.oid = g.tgfoid
        WHERE c.relnamespace = 'pgttl'::regnamespace AND starts_with(c.relname, '_')
          AND f.pronamespace = c.relnamespace
    LOOP
        EXECUTE command;
    END LOOP;
END
$$;
