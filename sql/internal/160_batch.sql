-- One batch of rows: pick, attempt, isolate what fails, record.

-- Raises an attempt's error if it is about the table or the server, and not about a row.
CREATE OR REPLACE FUNCTION pgttl._stop_on_table_fault(
    p pgttl._policies, t pgttl._target, moment timestamptz, picked pgttl._picked, place integer,
    failed pgttl._change
)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    -- A cascade's missing replica identity shows only with rows, but is the same for all of them.
    IF left(failed.error_code, 2) NOT IN ('08', '25', '53', '57', '58')
            AND failed.error_hint NOT LIKE '%REPLICA IDENTITY%' THEN
        failed := pgttl._attempt(p, t, moment, picked, place, 0, 'leave');
    END IF;
    PERFORM pgttl._refuse(failed.error_code IS NOT NULL, failed.error_code, failed.error_message,
                          coalesce(failed.error_hint, ''));
END
$$;

-- Works through a careful pick from the left, halving a slice that fails until a row stands alone.
-- It stops after a quarter of deadlock_timeout: a writer who waits longer for one of these rows
-- would run the deadlock check, and could be its victim.
CREATE OR REPLACE FUNCTION pgttl._sift(
    p pgttl._policies, s pgttl._settings, t pgttl._target, moment timestamptz, picked pgttl._picked,
    deferred text, INOUT pass pgttl._pass, INOUT g pgttl._progress,
    OUT total pgttl._change, OUT handled integer
)
LANGUAGE plpgsql AS $$
DECLARE
    stop_at CONSTANT timestamptz := clock_timestamp() + current_setting('deadlock_timeout')::interval / 4;
    listed text[] := pgttl._failing(p, '-infinity');
    width integer := picked.row_count;
    subtransactions integer := 0;
    probed boolean := false;
    began timestamptz;
    part pgttl._change;
BEGIN
    handled := 0;
    pass.careful := t.distributed;
    -- More than 64 subtransactions that wrote would slow every other session's snapshots.
    WHILE handled < picked.row_count AND subtransactions < 20
          AND (handled = 0 OR clock_timestamp() < stop_at) LOOP
        width := least(width, picked.row_count - handled);
        began := clock_timestamp();
        part := pgttl._attempt(p, t, moment, picked, handled + 1, handled + width, deferred);
        pass.careful := pass.careful OR part.error_code IS NOT NULL OR part.missed > 0;
        IF part.error_code IS NULL THEN
            total := pgttl._add(total, part);
            handled := handled + width;
            subtransactions := subtransactions + (part.settled > 0)::integer;
            width := width * 2;
            CONTINUE;
        ELSIF part.error_code = '57014' THEN
            pass.timed_out := true;
            EXIT WHEN width > 1 OR clock_timestamp() - began < pgttl._statement_timeout() / 2;
        ELSIF NOT probed THEN
            PERFORM pgttl._stop_on_table_fault(p, t, moment, picked, handled + 1, part);
            probed := true;
        END IF;
        IF width > 1 THEN
            width := width / 2;
            CONTINUE;
        END IF;

        handled := handled + 1;
        IF pgttl._is_conflict(part.error_code) THEN
            pass.locked := pass.locked + 1;
        ELSIF cardinality(listed) < pgttl._failure_cap() OR picked.locators[handled] = ANY (listed) THEN
            PERFORM pgttl._note_failure(p, s, picked.locators[handled],
                                        pgttl._key_of(p, t, picked, handled), part);
            listed := array_remove(listed, picked.locators[handled]) || picked.locators[handled];
            pass.failed := pass.failed + 1;
        ELSIF pass.route_leaves[1] IS NOT NULL AND p.index <> 'none' THEN
            pass.swept := t.leaves;  -- only a position in deadline order can pass over so many
            pass.route_leaves := NULL;
            pass.route_tid := NULL;
            handled := 0;
            EXIT;
        ELSE
            pass.failed := pass.failed + 1;
            g.overflow_rows := g.overflow_rows + 1;
            IF p.index <> 'none' THEN
                g.overflow_mark := picked.marks[handled];
                g.overflow_locator := picked.locators[handled];
            END IF;
        END IF;
        EXIT WHEN pass.timed_out;
    END LOOP;
END
$$;

-- Aims at 50 ms a batch.
CREATE OR REPLACE FUNCTION pgttl._next_size(
    size integer, handled integer, took interval, was_full boolean
)
RETURNS integer LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    fits CONSTANT float8 := floor(handled * 0.05 / greatest(date_part('epoch', took), 1e-4));
BEGIN
    RETURN CASE WHEN took > '75 ms' THEN greatest(1, least(size, fits))
                WHEN was_full THEN greatest(size, least(size * 8, fits, 1000000))
                ELSE size END;
END
$$;

-- In a dense stretch of heap, changes a range of blocks with no pick before it. Returns NULL,
-- having changed nothing, if that meets a lock, a failing row, or more rows than a batch may have.
CREATE OR REPLACE FUNCTION pgttl._range_batch(
    p pgttl._policies, t pgttl._target, moment timestamptz, deferred text, pass pgttl._pass, most integer
)
RETURNS pgttl._pass LANGUAGE plpgsql AS $$
DECLARE
    began CONSTANT timestamptz := clock_timestamp();
    stop CONSTANT bigint := pgttl._block(pass.route_tid) + pass.route_span;
    bounds pgttl._picked;
    total pgttl._change;
BEGIN
    IF (stop < pass.route_ends[1]) IS NOT TRUE OR pass.careful OR NOT t.direct OR t.can_veto
            OR pgttl._reads_first(p, t) OR pgttl._verifies(p, t) OR pgttl._failing(p, pass.began) <> '{}' THEN
        RETURN NULL;
    END IF;
    bounds.leaves := pass.route_leaves;
    bounds.tids := ARRAY[pass.route_tid, format('(%s,0)', stop)::tid];
    t.range_limit := most;
    total := pgttl._attempt(p, t, moment, bounds, 1, 2, deferred);
    IF total.error_code = '57014' THEN
        pass.timed_out := true;
        pass.size := greatest(1, most / 4);
        pass.route_span := NULL;
        RETURN pass;
    ELSIF total.error_code IS NOT NULL THEN
        RETURN NULL;
    ELSIF total.settled > 0 THEN
        PERFORM pgttl._record(p, t, total, 'ttl', moment, began);
    END IF;
    -- A crash may undo this batch, with its audit, until the commit that ends the pass has waited
    -- for the disk. A synchronous standby keeps its say in every batch.
    IF deferred = 'fire' AND current_setting('synchronous_standby_names') = '' THEN
        PERFORM set_config('synchronous_commit', 'off', true);
    END IF;
    pass.settled := pass.settled + total.settled;
    pass.size := pgttl._next_size(pass.size, total.settled::integer, clock_timestamp() - began, false);
    pass.route_tid := bounds.tids[2];
    pass.route_span := CASE WHEN total.settled > most / 4 AND pass.size >= 5000
        THEN least(4096, pass.route_span * 0.93 * least(pass.size, most) / total.settled) END;
    RETURN pass;
END
$$;

CREATE OR REPLACE FUNCTION pgttl._batch(
    p pgttl._policies, s pgttl._settings, t pgttl._target, moment timestamptz, deferred text,
    INOUT pass pgttl._pass, INOUT g pgttl._progress
)
LANGUAGE plpgsql AS $$
DECLARE
    most CONSTANT integer := least(pass.size, s.batch_size, s.max_rows_per_pass - pass.settled,
                                   ceil(s.max_rows_per_second / 10));
    opened CONSTANT timestamptz := clock_timestamp();
    began timestamptz;
    picked pgttl._picked;
    total pgttl._change;
    handled integer := 0;
    sifted record;
    ranged pgttl._pass;
BEGIN
    -- The route comes from the driver, and a child may have left the tree since it was made.
    WHILE pass.route_leaves[1] IS NOT NULL AND pass.route_leaves[1] <> ALL (t.leaves) LOOP
        pass := pgttl._next_stretch(pass);
    END LOOP;
    IF p.index = 'none' AND pass.route_leaves[1] IS NULL THEN
        pass.done := true;
        RETURN;
    END IF;

    IF pass.route_span > 0 THEN
        ranged := pgttl._range_batch(p, t, moment, deferred, pass, most);
        IF ranged.revision IS NOT NULL THEN
            pass := ranged;
            RETURN;
        END IF;
    END IF;

    -- Most batches meet no lock and no failing row, and go twice as fast without locking first.
    pass.careful := pass.careful OR t.distributed OR most = 1;
    IF NOT pass.careful THEN
        picked := pgttl._pick(p, t, pass, moment, most);
        began := clock_timestamp();
        IF picked.row_count > 0 THEN
            total := pgttl._attempt(p, t, moment, picked, 1, picked.row_count, deferred);
            pass.timed_out := coalesce(total.error_code = '57014', false);
            pass.careful := total.error_code IS NOT NULL OR total.missed > 0;
            handled := CASE WHEN pass.careful THEN 0 ELSE picked.row_count END;
        END IF;
    END IF;
    IF pass.careful AND NOT pass.timed_out AND coalesce(total.settled, 0) = 0 THEN
        picked := pgttl._pick(p, t, pass, moment, most);
        began := clock_timestamp();
        sifted := pgttl._sift(p, s, t, moment, picked, deferred, pass, g);
        pass := sifted.pass;
        g := sifted.g;
        total := sifted.total;
        handled := sifted.handled;
        pass.locked := pass.locked + coalesce(total.missed, 0);
    END IF;

    IF total.settled > 0 THEN
        PERFORM pgttl._record(p, t, total, 'ttl', moment, opened);
        IF (pass.settled + total.settled) / 30000 > pass.settled / 30000 AND pass.route_leaves[1] IS NULL
                AND NOT pass.last_lap THEN
            pass.stops := pass.stops || picked.oldest;
        END IF;
        pass.settled := pass.settled + total.settled;
        pass.lag := least(date_part('epoch', moment) - date_part('epoch', picked.oldest), 1e10);
    END IF;
    pass.size := CASE WHEN pass.timed_out THEN greatest(1, picked.row_count / 4)
                      ELSE pgttl._next_size(pass.size, greatest(handled, total.settled::integer),
                                            clock_timestamp() - began, handled = pass.size) END;
    pass.size := least(pass.size, greatest(s.batch_size, 100));
    pass := pgttl._move_on(p, t, g, pass, picked, handled,
                           handled = picked.row_count AND picked.row_count < most);
    IF pass.settled >= 5000 AND handled = most AND pass.route_leaves[1] IS NULL AND t.direct
            AND NOT t.distributed AND g.overflow_mark IS NULL AND p.index <> 'none'
            AND s.max_rows_per_pass IS NULL AND s.max_rows_per_second IS NULL THEN
        pass := pgttl._plan_sweep(p, t, pass, picked, moment);
    END IF;
END
$$;
