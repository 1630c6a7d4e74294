-- Expiry on use: one row, by its key.

CREATE OR REPLACE FUNCTION pgttl._expire_by_key(policy text, key jsonb, reason text)
RETURNS text LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    stored CONSTANT pgttl._policies := pgttl._find(policy, 'see');
BEGIN
    IF NOT pgttl._may_request(stored.id, 'expire') THEN
        PERFORM pgttl._refuse(true, '42501',
            format('role %I may not expire rows under policy %L', current_user, policy),
            'It needs the level user, and the right to make the same change to any row of the table.');
    END IF;
    RETURN pgttl._call(stored, 'expire', jsonb_build_object('key', key, 'reason', reason), 'expire') #>> '{}';
END
$$;

CREATE OR REPLACE FUNCTION pgttl.expire_if_due(policy text, key jsonb)
RETURNS text LANGUAGE sql
RETURN pgttl._expire_by_key(policy, key, NULL);

COMMENT ON FUNCTION pgttl.expire_if_due IS
'Settles one row if it is due. Returns settled, not_due, held, out_of_scope or missing.';

CREATE OR REPLACE FUNCTION pgttl.expire_now(policy text, key jsonb, reason text)
RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgttl._refuse((octet_length(reason) BETWEEN 1 AND 1000 AND reason <> 'ttl') IS NOT TRUE, '22023',
        'expire_now needs a reason of 1 to 1,000 bytes, other than ''ttl''',
        'Say why the row goes early, like ''cancelled''. The reason ttl is kept for deadlines.');
    RETURN pgttl._expire_by_key(policy, key, reason);
END
$$;

COMMENT ON FUNCTION pgttl.expire_now IS
'Settles one row whatever its deadline, under the given reason. only_when and unless still apply.';
