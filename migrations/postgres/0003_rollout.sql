-- Each push of a signed bundle, and each rollback. The row with the highest number is in force.
CREATE TABLE policy_releases (
    number   BIGINT PRIMARY KEY,
    version  TEXT NOT NULL,
    serial   BIGINT NOT NULL,
    previous BIGINT,
    restores BIGINT,
    person   TEXT NOT NULL,
    reason   TEXT,
    time     BIGINT NOT NULL,
    bundle   TEXT NOT NULL
);

-- What each running gateway says that it has loaded.
CREATE TABLE policy_replicas (
    id      TEXT PRIMARY KEY,
    name    TEXT NOT NULL,
    version TEXT NOT NULL,
    release BIGINT,
    problem TEXT,
    seen    BIGINT NOT NULL
);

-- A role that `sandgate audit grant` has limited goes on working with no new grant.
DO $$ DECLARE
    gateway TEXT;
BEGIN
    FOR gateway IN SELECT DISTINCT grantee::regrole::text FROM pg_class, aclexplode(relacl)
        WHERE oid = 'agents'::regclass AND privilege_type = 'INSERT' AND grantee NOT IN (0, relowner)
    LOOP
        EXECUTE format('GRANT SELECT, INSERT, UPDATE, DELETE ON policy_releases, policy_replicas TO %s', gateway);
    END LOOP;
END $$;
