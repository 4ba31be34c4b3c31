-- How many migrations a binary must know to run on this schema. A migration that older binaries cannot live with raises it.
CREATE TABLE schema_needs (migrations INTEGER NOT NULL);
INSERT INTO schema_needs VALUES (4);

-- A chain is drained once its writer is gone and all of it is forwarded. A sign of life changes `alive_until`, and so undoes that.
ALTER TABLE chain_progress ADD COLUMN drained_at INTEGER NOT NULL DEFAULT -1;
ALTER TABLE chain_progress ADD COLUMN leased_by TEXT;
CREATE INDEX chains_to_forward ON chain_progress (leased_until, chain) WHERE drained_at <> alive_until;

-- A row with no provider is one day's total of the leases that have ended.
CREATE INDEX usage_ended ON usage (ends) WHERE NOT live AND provider <> '';

CREATE INDEX notes_by_value ON notes (value);
