-- Each push of a signed bundle, and each rollback. The row with the highest number is in force.
CREATE TABLE policy_releases (
    number   INTEGER PRIMARY KEY,
    version  TEXT NOT NULL,
    serial   INTEGER NOT NULL,
    previous INTEGER,
    restores INTEGER,
    person   TEXT NOT NULL,
    reason   TEXT,
    time     INTEGER NOT NULL,
    bundle   TEXT NOT NULL
);

-- What each running gateway says that it has loaded.
CREATE TABLE policy_replicas (
    id      TEXT PRIMARY KEY,
    name    TEXT NOT NULL,
    version TEXT NOT NULL,
    release INTEGER,
    problem TEXT,
    seen    INTEGER NOT NULL
);
