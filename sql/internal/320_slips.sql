-- Declarations that are valid, but that the table's data says are probably slips.

CREATE OR REPLACE FUNCTION pgttl._check_forgotten_after(p pgttl._policies, t pgttl._target)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    fix CONSTANT text := 'Say how long rows are kept, like after => ''90 days''. If they are meant to go'
        ' now, pass after => ''0'', or paused => true to preview first.';
    seen record;
BEGIN
    PERFORM pgttl._refuse(true, '22023',
        format('%I defaults to the current time and after is left out, so every new row would be due at once',
               a.attname), fix)
    FROM pg_catalog.pg_attribute AS a
    JOIN pg_catalog.pg_type AS y ON y.oid = a.atttypid
    LEFT JOIN pg_catalog.pg_attrdef AS d ON d.adrelid = a.attrelid AND d.adnum = a.attnum,
    coalesce(pg_get_expr(d.adbin, d.adrelid), y.typdefault) AS default_sql
    WHERE a.attrelid = t.relation AND (a.attname::text = p.deadline OR pgttl._quoted(a.attname) = p.deadline_sql)
      AND default_sql ~* '\m(now\(|(clock|statement|transaction|current)_timestamp|localtimestamp|current_date)'
      AND default_sql !~* ' \+ |\m(plus|date_add)\(';

    SELECT * INTO seen FROM pgttl._query(format(
        'SELECT CASE WHEN EXISTS (SELECT FROM %1$s WHERE %2$s AND (%3$s) IS NOT TRUE) THEN false'
        ' ELSE EXISTS (SELECT FROM %1$s WHERE %2$s OFFSET 100) END AS all_due',
        pgttl._from_sql(p, t, NULL), coalesce(p.scope_sql, 'true'), pgttl._lapsed_sql(p)
    ), clock_timestamp())
        AS x (all_due boolean);
    PERFORM pgttl._refuse(seen.all_due, '22023',
        format('after is left out, and every row of %s in scope is due already', t.name), fix);
END
$$;

-- A value fits a unit if it is then between 1980 and 2500. No value fits two.
CREATE OR REPLACE FUNCTION pgttl._check_epoch_unit(p pgttl._policies, t pgttl._target)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    best record;
BEGIN
    SELECT * INTO best FROM pgttl._query(format($sql$
        SELECT unit FROM (SELECT %s FROM %s WHERE %s LIMIT 10000) AS sample (amount),
                         unnest('{s,ms,us,ns}'::text[]) AS unit
        WHERE amount BETWEEN 3.2e8 * pgttl._per_second(unit) AND 1.7e10 * pgttl._per_second(unit)
          AND amount < 9e18
        GROUP BY unit ORDER BY count(*) DESC, unit = %L DESC LIMIT 1$sql$,
        p.deadline_sql, pgttl._from_sql(p, t, NULL), pgttl._pending_sql(p), p.epoch_unit))
        AS x (unit text);
    PERFORM pgttl._refuse(best.unit <> p.epoch_unit, '22023',
        format('the values of %s fit the unit %L, not %L', p.deadline, best.unit, p.epoch_unit),
        format('Pass epoch_unit => %L.', best.unit));
END
$$;

CREATE OR REPLACE FUNCTION pgttl._check_slips(p pgttl._policies, t pgttl._target, meant boolean)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF pgttl._is_epoch(p) THEN
        PERFORM pgttl._check_epoch_unit(p, t);
    END IF;
    IF NOT meant THEN
        PERFORM pgttl._check_forgotten_after(p, t);
    END IF;
END
$$;
