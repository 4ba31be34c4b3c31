-- How many migrations a binary must know to run on this schema. A migration that older binaries cannot live with raises it.
CREATE TABLE schema_needs (migrations BIGINT NOT NULL);
INSERT INTO schema_needs VALUES (4);

-- A chain is drained once its writer is gone and all of it is forwarded. A sign of life changes `alive_until`, and so undoes that.
ALTER TABLE chain_progress ADD COLUMN drained_at BIGINT NOT NULL DEFAULT -1;
ALTER TABLE chain_progress ADD COLUMN leased_by TEXT;
CREATE INDEX chains_to_forward ON chain_progress (leased_until, chain) WHERE drained_at <> alive_until;

-- A row with no provider is one day's total of the leases that have ended.
CREATE INDEX usage_ended ON usage (ends) WHERE NOT live AND provider <> '';

-- A hash, since a value may be too long for an ordinary index.
CREATE INDEX notes_by_value ON notes USING hash (value);

-- No role may drop a month that has not ended by the database's own clock.
ALTER FUNCTION audit_drop_before RENAME TO audit_drop_months;
CREATE FUNCTION audit_drop_before(first_kept TEXT) RETURNS void LANGUAGE plpgsql SECURITY DEFINER AS $$
BEGIN
    IF to_date(first_kept, 'YYYY-MM') > now() AT TIME ZONE 'UTC' THEN
        RAISE 'the months before % have not all ended by the database''s clock', first_kept;
    END IF;
    PERFORM audit_drop_months(first_kept);
END $$;
REVOKE ALL ON FUNCTION audit_drop_before FROM PUBLIC;

-- A role that `sandgate audit grant` has limited goes on working with no new grant.
DO $$ DECLARE
    gateway TEXT;
BEGIN
    EXECUTE format('ALTER FUNCTION audit_drop_before SET search_path = %I, pg_temp', current_schema());
    FOR gateway IN SELECT DISTINCT grantee::regrole::text FROM pg_class, aclexplode(relacl)
        WHERE oid = 'agents'::regclass AND privilege_type = 'INSERT' AND grantee NOT IN (0, relowner)
    LOOP
        EXECUTE format('GRANT SELECT ON schema_needs TO %s', gateway);
        EXECUTE format('GRANT EXECUTE ON FUNCTION audit_drop_before TO %s', gateway);
        EXECUTE format('REVOKE ALL ON FUNCTION audit_drop_months FROM %s', gateway);
    END LOOP;
END $$;
