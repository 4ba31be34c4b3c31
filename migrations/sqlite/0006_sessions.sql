-- People's sessions in the console. `id` is a hash of the cookie, and `credential` is sealed by the gateway.
CREATE TABLE sessions (
    id         TEXT PRIMARY KEY,
    person     TEXT NOT NULL,
    basis      TEXT NOT NULL,
    credential TEXT NOT NULL,
    expires    INTEGER NOT NULL
);
