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
    month TEXT NOT NULL
);
