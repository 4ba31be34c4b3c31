-- Records that alerted, in groups. `grouping_key` is set while a group takes more, and `due` until it has been sent.
CREATE TABLE alerts (
    id              TEXT PRIMARY KEY,
    grouping_key    TEXT UNIQUE,
    occurrences     INTEGER NOT NULL,
    last_seen       INTEGER NOT NULL,
    first           TEXT NOT NULL,
    latest          TEXT NOT NULL,
    acknowledgement TEXT,
    due             INTEGER,
    tries           INTEGER NOT NULL
);
CREATE INDEX alerts_open ON alerts (id) WHERE acknowledgement IS NULL;
CREATE INDEX alerts_unsent ON alerts (due) WHERE due IS NOT NULL;

-- What an administrator has asked to be done to a sandbox. A running gateway takes it, and leaves the result.
CREATE TABLE sandbox_orders (
    id       TEXT PRIMARY KEY,
    given    INTEGER NOT NULL,
    request  TEXT NOT NULL,
    is_taken BOOLEAN NOT NULL,
    result   TEXT
);
