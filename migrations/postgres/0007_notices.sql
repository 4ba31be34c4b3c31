-- Signed statements about the log: an erasure, a restore, a month that was archived. `id` is the hash of `body`.
CREATE TABLE audit_notices (
    id        TEXT PRIMARY KEY,
    body      TEXT NOT NULL,
    key       TEXT NOT NULL,
    signature TEXT NOT NULL
);

-- Retention drops no month from a hold's on.
CREATE TABLE audit_holds (
    name  TEXT PRIMARY KEY,
    month TEXT COLLATE "C" NOT NULL
);

-- The database keeps to a hold itself, so that a gateway of an earlier release does too.
CREATE OR REPLACE FUNCTION audit_drop_before(first_kept TEXT) RETURNS void LANGUAGE plpgsql SECURITY DEFINER AS $$
BEGIN
    IF to_date(first_kept, 'YYYY-MM') > now() AT TIME ZONE 'UTC' THEN
        RAISE 'the months before % have not all ended by the database''s clock', first_kept;
    END IF;
    LOCK audit_holds IN SHARE MODE;
    IF EXISTS (SELECT FROM audit_holds WHERE month < first_kept) THEN
        RAISE 'a month before % is on hold', first_kept;
    END IF;
    PERFORM audit_drop_months(first_kept);
END $$;

CREATE OR REPLACE FUNCTION sandgate_grant(gateway TEXT, keep INTERVAL) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    name TEXT;
BEGIN
    IF pg_has_role(gateway, (SELECT relowner FROM pg_class WHERE oid = 'audit_records'::regclass), 'MEMBER') THEN
        RAISE '% owns the audit tables or is a superuser, so it cannot be limited', gateway;
    END IF;
    EXECUTE format('GRANT USAGE ON SCHEMA %I TO %I', current_schema(), gateway);
    FOR name IN SELECT tablename FROM pg_tables WHERE schemaname = current_schema() AND tableowner = current_user LOOP
        EXECUTE format('REVOKE ALL ON %I FROM %I', name, gateway);
        EXECUTE format('GRANT %s ON %I TO %I', CASE
            WHEN name IN ('audit_records', 'audit_terms', 'audit_checkpoints', 'audit_notices') THEN 'SELECT, INSERT'
            WHEN name = 'policy_versions' THEN 'SELECT, INSERT, UPDATE (serial)'
            WHEN name LIKE 'audit%' OR name = '_sqlx_migrations' THEN 'SELECT'
            ELSE 'SELECT, INSERT, UPDATE, DELETE' END, name, gateway);
    END LOOP;
    EXECUTE format('GRANT EXECUTE ON FUNCTION audit_open_month, audit_drop_before TO %I', gateway);
    DELETE FROM audit_retention;
    INSERT INTO audit_retention SELECT $2 WHERE $2 IS NOT NULL;
END $$;

-- A role that `sandgate audit grant` has limited goes on working with no new grant.
DO $$ DECLARE
    gateway TEXT;
BEGIN
    EXECUTE format('ALTER FUNCTION audit_drop_before SET search_path = %I, pg_temp', current_schema());
    FOR gateway IN SELECT DISTINCT grantee::regrole::text FROM pg_class, aclexplode(relacl)
        WHERE oid = 'agents'::regclass AND privilege_type = 'INSERT' AND grantee NOT IN (0, relowner)
    LOOP
        EXECUTE format('GRANT SELECT, INSERT ON audit_notices TO %s', gateway);
        EXECUTE format('GRANT SELECT ON audit_holds TO %s', gateway);
    END LOOP;
END $$;
