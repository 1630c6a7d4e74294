-- Moving a policy's gate, which only the leader does.
--
-- A writer may have read the old value, stayed silent, and not yet committed. So when the gate moves
-- later or leaves the disarmed state, note who has read it, and only then read the deadline again;
-- and look once more as each ends. A silent row is never before the gate that its writer read, which
-- says how much of what lies below the floor has to be read again.

CREATE OR REPLACE FUNCTION pgttl._arm(
    policy pgttl._policies, INOUT memo pgttl._memo, armed bigint, OUT must_look boolean
)
LANGUAGE plpgsql AS $$
DECLARE
    lowest CONSTANT bigint := -9223372036854775807;
    before CONSTANT bigint := coalesce(pgttl._set_gate(policy.id, armed), lowest);
    readers text[];
    silent_from bigint;
BEGIN
    memo.gate := armed;
    must_look := armed IS NOT NULL AND (armed > before OR memo.writers IS NOT NULL);
    IF NOT must_look THEN
        memo.writers := NULL;
        RETURN;
    END IF;
    readers := pgttl._gate_readers(policy);
    SELECT min(w.gate::bigint) INTO silent_from FROM jsonb_each_text(memo.writers) AS w (writer, gate)
    WHERE w.writer <> ALL (readers);
    silent_from := least(silent_from, CASE WHEN armed > before THEN before END);
    IF silent_from IS NOT NULL THEN
        memo := pgttl._add_unread(memo, multirange(int8range(nullif(silent_from, lowest), NULL)));
    END IF;
    SELECT jsonb_object_agg(writer, least((memo.writers ->> writer)::bigint, CASE WHEN armed > before THEN before END))
    INTO memo.writers FROM unnest(readers) AS writer WHERE armed > before OR memo.writers ? writer;
END
$$;

-- Quiets the writers until the next look. A row below the floor still notifies, or all that lies there
-- would have to be read again; but not in a stream of them, which "written" then has the last of.
CREATE OR REPLACE FUNCTION pgttl._disarm(policy pgttl._policies, memo pgttl._memo, written int8multirange)
RETURNS pgttl._memo LANGUAGE plpgsql AS $$
BEGIN
    memo.gate := CASE WHEN memo.floor IS NOT NULL AND memo.gate IS NOT NULL AND lower_inf(written) IS NOT TRUE
                      THEN least(memo.gate, memo.floor, lower(written)) END;
    PERFORM pgttl._set_gate(policy.id, memo.gate);
    RETURN memo;
END
$$;

CREATE OR REPLACE FUNCTION pgttl._writers_remain(policy pgttl._policies, memo pgttl._memo)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN memo.writers IS NOT NULL AND ARRAY(SELECT jsonb_object_keys(memo.writers)) <@ pgttl._gate_readers(policy);
END
$$;
