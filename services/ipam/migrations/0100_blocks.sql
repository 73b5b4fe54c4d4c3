-- One row for each block of each Allocation, so that Postgres itself refuses an overlap.
--
-- SP-GiST checks this many times faster than GiST, but takes one column. So `slot` folds the project,
-- the space and the CIDR into one value: `src/slot.rs` says how.
CREATE TABLE blocks (
    slot       inet NOT NULL,
    cidr       cidr NOT NULL,
    project    text COLLATE "C" NOT NULL,
    space      text COLLATE "C" NOT NULL,
    allocation text COLLATE "C", -- NULL on a marker, which stands for an IPv6 /64 that has smaller blocks in it
    pool       text COLLATE "C", -- on an allocation's first block only, so that counting rows counts allocations
    CONSTRAINT blocks_never_overlap EXCLUDE USING spgist (slot WITH &&)
);
