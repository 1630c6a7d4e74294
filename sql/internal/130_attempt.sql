-- Applying a policy's action to some rows: all of them, or an error and none.
-- Everything from here to the runner runs as the role that declared the policy.

-- Rows of one leaf table. Raises unless each row that it set out to change is changed and done with.
-- The user's triggers and routines run in here, and are planned in the usual way.
CREATE OR REPLACE FUNCTION pgttl._apply(
    p pgttl._policies, t pgttl._target, moment timestamptz, leaf oid, tids tid[], keys text[],
    locking boolean
)
RETURNS pgttl._change LANGUAGE plpgsql SET plan_cache_mode = auto AS $$
DECLARE
    offered CONSTANT integer := cardinality(tids);
    origin CONSTANT text := coalesce(current_setting('pgttl.origin', true), '');
    change pgttl._change := ROW(0, NULL, NULL, 0, NULL, NULL, NULL);
    before record;
    result record;
    unfinished bigint := 0;
BEGIN
    IF (locking OR pgttl._reads_first(p, t)) AND NOT t.distributed THEN
        SELECT * INTO result FROM pgttl._query(pgttl._lock_sql(p, t, leaf), moment, leaf, tids)
            AS x (tids tid[]);
        tids := result.tids;
        change.missed := offered - cardinality(tids);
    END IF;
    IF pgttl._reads_first(p, t) THEN
        SELECT * INTO before FROM pgttl._query(pgttl._read_sql(p, t, leaf), moment, leaf, tids)
            AS x (tids tid[], keys text, data text);
        tids := coalesce(before.tids, '{}');
    END IF;
    IF offered > 0 AND tids = '{}' THEN
        RETURN change;
    END IF;

    PERFORM set_config('pgttl.origin', 'ttl_expire', true);
    IF pgttl._only_counts(p, t) THEN
        change.settled := pgttl._row_count(pgttl._change_sql(p, t, leaf), moment, leaf, tids, keys);
    ELSE
        SELECT * INTO result FROM pgttl._query(pgttl._change_sql(p, t, leaf), moment, leaf, tids, keys)
            AS x (settled bigint, keys text, data text, unfinished bigint);
        change.settled := result.settled;
        change.keys := result.keys;
        change.data := result.data;
        unfinished := result.unfinished;
    END IF;
    PERFORM set_config('pgttl.origin', origin, true);

    IF t.distributed THEN
        change.missed := offered - change.settled;
    ELSIF change.settled > t.range_limit THEN
        RAISE program_limit_exceeded;  -- the range was denser than the last; a pick will follow
    ELSIF t.range_limit IS NULL AND change.settled <> cardinality(tids) THEN
        -- Without a lock this may be a concurrent write, and the careful attempt will tell.
        RAISE USING ERRCODE = '27000', MESSAGE = 'a trigger kept the row from being changed',
            HINT = 'Let the trigger pass when pgttl.origin is ttl_expire, or keep such rows out'
                   ' with only_when.';
    END IF;
    IF unfinished = 0 AND pgttl._verifies(p, t) THEN
        SELECT * INTO result FROM pgttl._query(pgttl._still_due_sql(p, t, leaf), moment, leaf, tids)
            AS x (unfinished bigint);
        unfinished := result.unfinished;
    END IF;
    IF unfinished > 0 AND p.action = 'archive' THEN
        RAISE USING ERRCODE = '27000', MESSAGE = 'a trigger on the archive discarded the row',
            HINT = 'A BEFORE INSERT trigger on the archive must return the row.';
    ELSIF unfinished > 0 THEN
        RAISE USING ERRCODE = '27000', MESSAGE = 'the row was still due after the policy''s action',
            HINT = 'The action must remove the row, take it out of only_when, or move its deadline'
                   ' into the future: count a new deadline from now().';
    END IF;
    IF pgttl._reads_first(p, t) THEN
        change.keys := before.keys;
        change.data := before.data;
    END IF;
    RETURN change;
END
$$;

CREATE OR REPLACE FUNCTION pgttl._add(total pgttl._change, part pgttl._change)
RETURNS pgttl._change LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    total.settled := coalesce(total.settled, 0) + part.settled;
    total.missed := coalesce(total.missed, 0) + part.missed;
    total.keys := coalesce(total.keys || ',' || part.keys, total.keys, part.keys);
    total.data := coalesce(total.data || ',' || part.data, total.data, part.data);
    RETURN total;
END
$$;

-- Deferred constraints would fail at commit, past any EXCEPTION block. "fire" runs them now, as
-- the policy's role. "check" tries them and puts the caller's modes back. "leave" does neither.
CREATE OR REPLACE FUNCTION pgttl._run_deferred(p pgttl._policies, manner text)
RETURNS void LANGUAGE plpgsql SET plan_cache_mode = auto AS $$
DECLARE
    origin CONSTANT text := coalesce(current_setting('pgttl.origin', true), '');
BEGIN
    IF manner = 'leave' THEN
        RETURN;
    END IF;
    PERFORM set_config('pgttl.origin', 'ttl_expire', true);
    PERFORM pgttl._execute_as_written(p.search_path, 'SET CONSTRAINTS ALL IMMEDIATE');
    IF manner = 'check' THEN
        RAISE SQLSTATE 'TT000';
    END IF;
    SET CONSTRAINTS ALL DEFERRED;  -- the batch's next rows may rely on deferral too
    PERFORM set_config('pgttl.origin', origin, true);
EXCEPTION WHEN SQLSTATE 'TT000' THEN
    RETURN;
END
$$;

CREATE OR REPLACE FUNCTION pgttl._statement_timeout()
RETURNS interval LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN nullif(current_setting('statement_timeout')::interval, '0');
END
$$;

-- Settles the picked rows from "low" to "high" in a subtransaction, and returns its error if any.
-- With none, it tries the statements alone, which tells a table's fault from a row's.
CREATE OR REPLACE FUNCTION pgttl._attempt(
    p pgttl._policies, t pgttl._target, moment timestamptz, picked pgttl._picked, low integer,
    high integer, deferred text
)
RETURNS pgttl._change LANGUAGE plpgsql AS $$
DECLARE
    locking CONSTANT boolean := picked.locators IS NOT NULL;
    change pgttl._change;
    part record;
BEGIN
    IF high < low OR t.distributed OR t.range_limit IS NOT NULL OR NOT t.has_children THEN
        change := pgttl._apply(p, t, moment, coalesce(picked.leaves[low], t.relation),
                               picked.tids[low:high], picked.locators[low:high], locking);
    ELSE
        FOR part IN
            SELECT r.leaf, array_agg(r.tid) AS tids
            FROM unnest(picked.leaves[low:high], picked.tids[low:high]) AS r (leaf, tid)
            GROUP BY r.leaf
        LOOP
            -- A table that joined the tree after it was checked waits for the next batch.
            PERFORM pgttl._refuse(part.leaf <> ALL (t.leaves), '40001',
                format('%s gained a child', t.name), 'Try again.');
            change := pgttl._add(change, pgttl._apply(p, t, moment, part.leaf, part.tids, NULL, locking));
        END LOOP;
    END IF;
    IF high < low THEN
        RAISE SQLSTATE 'TT000';
    END IF;
    PERFORM pgttl._run_deferred(p, deferred);
    RETURN change;
EXCEPTION
    WHEN SQLSTATE 'TT000' THEN
        RETURN change;
    WHEN OTHERS OR query_canceled OR assert_failure THEN
        -- A cancel request is not ours to swallow. statement_timeout means the batch was too big.
        IF SQLSTATE = '57014' AND (clock_timestamp() - statement_timestamp()
                                   >= pgttl._statement_timeout()) IS NOT TRUE THEN
            RAISE;
        END IF;
        change := ROW(0, NULL, NULL, 0, SQLSTATE, SQLERRM, NULL);
        GET STACKED DIAGNOSTICS change.error_hint = PG_EXCEPTION_HINT;
        RETURN change;
END
$$;
