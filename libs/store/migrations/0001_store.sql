-- Every service's schema starts with these tables.

CREATE TABLE resources (
    key  text COLLATE "C" PRIMARY KEY, -- Kind/project/name
    body bytea NOT NULL                -- the resource's protobuf message
);

-- One row for each committed batch. Replicas and watches follow it. Old rows are trimmed, the last never.
CREATE TABLE log (
    last_revision  bigint PRIMARY KEY,
    first_revision bigint NOT NULL,
    written        timestamptz NOT NULL DEFAULT now(),
    entries        bytea NOT NULL -- a LogBatch message
);
ALTER TABLE log ALTER entries SET STORAGE EXTERNAL;

-- Resources are hashed into shards, and only a shard's holder reconciles them.
CREATE TABLE leases (
    shard  integer PRIMARY KEY,
    holder integer NOT NULL DEFAULT 0
);
INSERT INTO leases (shard) SELECT generate_series(0, 63);

CREATE UNLOGGED TABLE replicas (
    id   integer PRIMARY KEY,
    seen timestamptz NOT NULL
);
