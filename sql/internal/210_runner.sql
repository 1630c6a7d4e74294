-- A policy's SQL runs as the role that declared it, whoever drives. That role owns a small
-- SECURITY DEFINER function, the runner, which takes the name of an operation and never SQL.
-- SET ROLE would not do: an expression can set it back.

CREATE OR REPLACE FUNCTION pgttl._runner(home text, policy_id bigint)
RETURNS pg_catalog.pg_proc LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT f FROM pg_catalog.pg_proc AS f
            WHERE f.proname = ('run_' || policy_id)::name AND f.pronamespace = to_regnamespace(home)
              AND f.proargtypes = '25 3802'::oidvector AND f.prosecdef);
END
$$;

CREATE OR REPLACE FUNCTION pgttl._declarer(home text, policy_id bigint)
RETURNS name LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN pg_catalog.pg_get_userbyid((pgttl._runner(home, policy_id)).proowner);
END
$$;

-- Every release's runner calls pgttl._serve, so an old one still takes every operation.
CREATE OR REPLACE FUNCTION pgttl._has_runner(p pgttl._policies)
RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT coalesce(strpos(r.prosrc, format('pgttl._serve(%s, $1, $2)', p.id)) > 0
                    AND has_function_privilege(r.oid, 'EXECUTE'), false)
    FROM pgttl._runner(p.home, p.id) AS r
$$;

-- Was anything of the policy's made by another install, or changed by hand since?
CREATE OR REPLACE FUNCTION pgttl._is_stale(p pgttl._policies)
RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT p.generated_by IS DISTINCT FROM pgttl._build() OR NOT pgttl._has_runner(p)
$$;

CREATE OR REPLACE FUNCTION pgttl._make_runner(p pgttl._policies)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    propagation CONSTANT text := pgttl._set_citus('enable_ddl_propagation', 'off');
BEGIN
    EXECUTE format(
        'CREATE OR REPLACE FUNCTION %I.run_%s(text, jsonb) RETURNS jsonb LANGUAGE plpgsql SECURITY DEFINER'
        ' SET search_path = pg_catalog, pg_temp AS %L', p.home, p.id,
        format('BEGIN RETURN pgttl._serve(%s, $1, $2); END', p.id));
    -- USAGE on the home decides who gets this far, and _serve checks each operation.
    EXECUTE format('GRANT EXECUTE ON FUNCTION %I.run_%s(text, jsonb) TO PUBLIC', p.home, p.id);
    PERFORM pgttl._set_citus('enable_ddl_propagation', propagation);
END
$$;

-- The caller's side. "needs" is the right that the operation takes, if it does more than read.
CREATE OR REPLACE FUNCTION pgttl._call(
    p pgttl._policies, operation text, arguments jsonb DEFAULT '{}', needs text DEFAULT NULL
)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    declarer CONSTANT name := pgttl._declarer(p.home, p.id);
    result jsonb;
BEGIN
    IF declarer IS NULL THEN
        PERFORM pgttl._broken(p, format('its runner %I.run_%s was dropped or altered', p.home, p.id));
    ELSIF NOT pgttl._owns(p.home, declarer) THEN
        PERFORM pgttl._broken(p, format('role %I does not have the level owner that declared it', declarer));
    ELSIF NOT pgttl._read_committed() THEN
        -- An old snapshot still shows the runner of a policy that has been dropped since.
        PERFORM pgttl._refuse(to_regprocedure(format('%I.run_%s(text, jsonb)', p.home, p.id)) IS NULL, '40001',
            format('policy %L was dropped after this transaction began', p.name), 'Try again.');
    END IF;
    -- A session that may drive needs no request, and so reaches the runner with nothing written.
    IF needs <> 'drive' OR (needs = 'drive' AND NOT pgttl._may_drive(p.home, pgttl._session_role())) THEN
        INSERT INTO pgttl._allowed_requests AS r (subject_id, operation) VALUES (p.id, needs)
        RETURNING arguments || jsonb_build_object('slot', r.slot::text) INTO arguments;
    END IF;
    EXECUTE format('SELECT %I.run_%s($1, $2)', p.home, p.id) INTO result USING operation, arguments;
    RETURN result;
END
$$;

-- Brings a stale policy's objects up to date, as the role that declared it. Returns why it could not.
CREATE OR REPLACE FUNCTION pgttl._try_refresh(policy_id bigint, patience text)
RETURNS text LANGUAGE plpgsql SET lock_timeout = 0 AS $$
DECLARE
    p pgttl._policies;
    hint text;
BEGIN
    PERFORM set_config('lock_timeout', patience, true);
    SELECT * INTO p FROM pgttl._seen_policies AS x WHERE x.id = policy_id AND x.dropped_at IS NULL;
    IF FOUND THEN
        PERFORM pgttl._call(p, 'refresh', '{}', 'drive');
    END IF;
    RETURN NULL;
EXCEPTION WHEN OTHERS THEN
    GET STACKED DIAGNOSTICS hint = PG_EXCEPTION_HINT;
    RETURN pgttl._with_hint(SQLERRM, hint);
END
$$;

CREATE OR REPLACE FUNCTION pgttl._operate(p pgttl._policies, operation text, arguments jsonb, fresh boolean)
RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
    IF p.bindings IS NULL AND p.dropped_at IS NULL AND operation NOT IN ('retry', 'release', 'refresh') THEN
        p := pgttl._bound(p);
    END IF;
    CASE operation
        WHEN 'look' THEN
            RETURN pgttl._look(p, arguments -> 'estimate' = 'true');
        WHEN 'turn' THEN
            RETURN pgttl._take_turn(p, pgttl._given_pass(arguments), CASE WHEN fresh THEN 'fire' ELSE 'leave' END,
                                    (arguments ->> 'start_at')::timestamptz);
        WHEN 'settle' THEN
            RETURN to_jsonb(pgttl._settle(p, CASE WHEN fresh THEN 'check' ELSE 'leave' END));
        WHEN 'expire' THEN
            RETURN to_jsonb(pgttl._expire(p, arguments -> 'key', arguments ->> 'reason'));
        WHEN 'preview' THEN
            RETURN pgttl._count_rows(p, pgttl._open(p, 'ACCESS SHARE'));
        WHEN 'explain' THEN
            RETURN pgttl._explain(p);
        WHEN 'examine', 'advise' THEN
            RETURN pgttl._examine(p, operation = 'advise');
        WHEN 'index' THEN
            RETURN to_jsonb(pgttl._index_statements(p, pgttl._open(p, 'ACCESS SHARE'), true));
        WHEN 'retry' THEN
            PERFORM pgttl._retry_now(p.id);
        WHEN 'release' THEN
            PERFORM pgttl._patiently('pgttl._release', p, pgttl._relation(p.home, p.id));
        WHEN 'refresh' THEN
            PERFORM pgttl._patiently('pgttl._refresh', p, pgttl._relation(p.home, p.id));
    END CASE;
    RETURN NULL;
END
$$;

CREATE OR REPLACE FUNCTION pgttl._given_pass(arguments jsonb)
RETURNS pgttl._pass LANGUAGE sql STABLE
RETURN jsonb_populate_record(NULL::pgttl._pass, coalesce(nullif(arguments -> 'pass', 'null'), '{}'));

-- For a caller who may not see the table's rows: an error's text, detail and context can quote them.
CREATE OR REPLACE FUNCTION pgttl._operate_discreetly(
    p pgttl._policies, operation text, arguments jsonb, fresh boolean
)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    hint text;
BEGIN
    RETURN pgttl._operate(p, operation, arguments, fresh);
EXCEPTION WHEN OTHERS OR assert_failure THEN
    GET STACKED DIAGNOSTICS hint = PG_EXCEPTION_HINT;
    RAISE USING ERRCODE = SQLSTATE, MESSAGE = pgttl._shown_error(p.home, SQLSTATE, SQLERRM, pgttl._session_role()),
        HINT = CASE WHEN pgttl._is_about_a_value(SQLSTATE) THEN 'Ask as the role that declared it.' ELSE hint END;
END
$$;

-- The runner's side. Planning pgttl's own small queries anew would cost more than a lone row does.
-- Statements on the user's table are dynamic, and always planned for their values.
CREATE OR REPLACE FUNCTION pgttl._serve(policy_id bigint, operation text, arguments jsonb)
RETURNS jsonb LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET row_security = off AS $$
DECLARE
    -- A transaction that has written may have deferred triggers of its own waiting, and those must
    -- not be run with this role's rights.
    fresh CONSTANT boolean := pg_current_xact_id_if_assigned() IS NULL;
    needs CONSTANT text := CASE WHEN operation IN ('turn', 'settle', 'retry', 'refresh') THEN 'drive'
                                WHEN operation IN ('release', 'advise') THEN 'own'
                                WHEN operation = 'expire' THEN 'expire' END;
    p pgttl._policies;
    own_locale jsonb;
    result jsonb;
BEGIN
    IF operation = 'turn' THEN
        IF NOT pgttl._hold(policy_id, false) THEN
            RETURN pgttl._conflict(pgttl._given_pass(arguments));
        END IF;
    ELSIF operation IN ('settle', 'expire') THEN
        PERFORM pgttl._hold(policy_id, true);
    END IF;
    SELECT * INTO STRICT p FROM pgttl._own_policies AS x WHERE x.id = policy_id;
    IF needs IS NOT NULL AND NOT (CASE
            WHEN arguments ? 'slot' THEN pgttl._take_request((arguments ->> 'slot')::tid, p.id, needs)
            ELSE needs = 'drive' AND pgttl._may_drive(p.home, pgttl._session_role()) END) THEN
        PERFORM pgttl._refuse(true, '42501', format('no right was shown to %s this policy', needs),
                              'Call the functions in the schema pgttl.');
    ELSIF p.dropped_at IS NOT NULL AND operation NOT IN ('turn', 'settle') THEN
        PERFORM pgttl._refuse(true, '42704', format('policy %L was dropped', p.name),
                              'pgttl.policies lists the policies.');
    END IF;

    own_locale := pgttl._adopt_locale(p.locale);
    IF operation IN ('turn', 'expire') OR pgttl._owns(p.home, pgttl._session_role()) THEN
        result := pgttl._operate(p, operation, arguments, fresh);
    ELSE
        result := pgttl._operate_discreetly(p, operation, arguments, fresh);
    END IF;
    own_locale := pgttl._adopt_locale(own_locale);
    RETURN result;
END
$$;
