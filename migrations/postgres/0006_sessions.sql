-- People's sessions in the console. `id` is a hash of the cookie, and `credential` is sealed by the gateway.
CREATE TABLE sessions (
    id         TEXT PRIMARY KEY,
    person     TEXT NOT NULL,
    basis      TEXT NOT NULL,
    credential TEXT NOT NULL,
    expires    BIGINT NOT NULL
);

-- A role that `sandgate audit grant` has limited goes on working with no new grant.
DO $$ DECLARE
    gateway TEXT;
BEGIN
    FOR gateway IN SELECT DISTINCT grantee::regrole::text FROM pg_class, aclexplode(relacl)
        WHERE oid = 'agents'::regclass AND privilege_type = 'INSERT' AND grantee NOT IN (0, relowner)
    LOOP
        EXECUTE format('GRANT SELECT, INSERT, UPDATE, DELETE ON sessions TO %s', gateway);
    END LOOP;
END $$;
