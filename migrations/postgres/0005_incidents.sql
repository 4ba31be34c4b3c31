-- Records that alerted, in groups. `grouping_key` is set while a group takes more, and `due` until it has been sent.
CREATE TABLE alerts (
    id              TEXT COLLATE "C" PRIMARY KEY,
    grouping_key    TEXT UNIQUE,
    occurrences     BIGINT NOT NULL,
    last_seen       BIGINT NOT NULL,
    first           TEXT NOT NULL,
    latest          TEXT NOT NULL,
    acknowledgement TEXT,
    due             BIGINT,
    tries           BIGINT NOT NULL
);
CREATE INDEX alerts_open ON alerts (id) WHERE acknowledgement IS NULL;
CREATE INDEX alerts_unsent ON alerts (due) WHERE due IS NOT NULL;

-- What an administrator has asked to be done to a sandbox. A running gateway takes it, and leaves the result.
CREATE TABLE sandbox_orders (
    id       TEXT PRIMARY KEY,
    given    BIGINT NOT NULL,
    request  TEXT NOT NULL,
    is_taken BOOLEAN NOT NULL,
    result   TEXT
);

-- A role that `sandgate audit grant` has limited goes on working with no new grant.
DO $$ DECLARE
    gateway TEXT;
BEGIN
    FOR gateway IN SELECT DISTINCT grantee::regrole::text FROM pg_class, aclexplode(relacl)
        WHERE oid = 'agents'::regclass AND privilege_type = 'INSERT' AND grantee NOT IN (0, relowner)
    LOOP
        EXECUTE format('GRANT SELECT, INSERT, UPDATE, DELETE ON alerts, sandbox_orders TO %s', gateway);
    END LOOP;
END $$;
