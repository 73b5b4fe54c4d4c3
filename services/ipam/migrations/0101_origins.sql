-- Where each pool's range went on after the latest restore. No restart may begin its search before that,
-- since the blocks that the backup lacks lie there.
CREATE TABLE origins (
    project text COLLATE "C" NOT NULL,
    pool    text COLLATE "C" NOT NULL,
    origin  inet NOT NULL
);
