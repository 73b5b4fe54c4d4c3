//! Shares the work among replicas.
//!
//! Resources are hashed into 64 shards. Live replicas take equal parts, and a holder hands a shard
//! over itself, unless it is dead. Leases change only under the write lock, and a reconciler's
//! writes are checked under the same lock, so that a former holder's are refused.

use std::convert::Infallible;
use std::time::Duration;

use sqlx::postgres::PgConnectOptions;
use sqlx::{ConnectOptions, PgConnection};
use tokio::sync::watch;

use crate::{Key, database};

const HEARTBEAT: Duration = Duration::from_secs(1);
/// A replica is dead once its session is, or after this much silence.
const SILENCE: Duration = Duration::from_secs(10);
const BEATS_PER_TRIM: u32 = 30;

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Shards(u64);

impl Shards {
    pub(crate) fn holds(self, key: &Key) -> bool {
        // FNV-1a, because replicas of different releases must agree.
        let hash =
            key.as_str().bytes().fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193));
        self.0 >> (hash % u64::BITS) & 1 == 1
    }

    fn of(replica: i32, holders: &[i32]) -> Self {
        Self(holders.iter().rev().fold(0, |bits, holder| bits << 1 | u64::from(*holder == replica)))
    }
}

pub(crate) async fn held(database: &mut PgConnection, replica: i32) -> sqlx::Result<Shards> {
    let holders: Vec<i32> =
        sqlx::query_scalar("SELECT array_agg(holder ORDER BY shard) FROM leases").fetch_one(database).await?;
    Ok(Shards::of(replica, &holders))
}

/// Keeps `shards` equal to what this replica holds, and empty while it cannot know.
pub(crate) async fn keep(options: PgConnectOptions, replica: i32, shards: watch::Sender<Shards>) {
    loop {
        let Err(error) = session(&options, replica, &shards).await;
        tracing::debug!(%error, "giving up all leases");
        shards.send_if_modified(|shards| std::mem::take(shards) != Shards::default());
        tokio::time::sleep(HEARTBEAT / 4).await;
    }
}

async fn session(
    options: &PgConnectOptions,
    replica: i32,
    shards: &watch::Sender<Shards>,
) -> anyhow::Result<Infallible> {
    let mut database = tokio::time::timeout(SILENCE, options.connect()).await??;
    // Postgres drops this lock with the session, which tells of a crash at once.
    sqlx::query("SELECT pg_advisory_lock_shared(0, $1)").bind(replica).execute(&mut database).await?;
    loop {
        for _ in 0..BEATS_PER_TRIM {
            let held = tokio::time::timeout(SILENCE, beat(&mut database, replica)).await??;
            shards.send_if_modified(|shards| std::mem::replace(shards, held) != held);
            tokio::time::sleep(HEARTBEAT).await;
        }
        tokio::time::timeout(SILENCE, database::trim_log(&mut database)).await??;
    }
}

async fn beat(database: &mut PgConnection, replica: i32) -> sqlx::Result<Shards> {
    let (holders, live) = census(database, replica).await?;
    if reassign(replica, &holders, &live) == holders {
        return Ok(Shards::of(replica, &holders));
    }
    sqlx::raw_sql(database::BEGIN_LOCKED).execute(&mut *database).await?;
    let (holders, live) = census(database, replica).await?;
    let holders = reassign(replica, &holders, &live);
    sqlx::query(
        "WITH forgotten AS (DELETE FROM replicas WHERE seen < now() - interval '1 hour')
         UPDATE leases SET holder = ($1::integer[])[shard + 1]",
    )
    .bind(&holders)
    .execute(&mut *database)
    .await?;
    sqlx::raw_sql("COMMIT").execute(database).await?;
    Ok(Shards::of(replica, &holders))
}

/// Says that this replica lives. Returns each shard's holder, and the live replicas in order.
async fn census(database: &mut PgConnection, replica: i32) -> sqlx::Result<(Vec<i32>, Vec<i32>)> {
    sqlx::query_as(
        "WITH beat AS (INSERT INTO replicas VALUES ($1, now()) ON CONFLICT (id) DO UPDATE SET seen = now())
         SELECT array(SELECT holder FROM leases ORDER BY shard),
                array(SELECT $1 UNION
                      SELECT id FROM replicas
                      WHERE id <> $1 AND seen > now() - $2 AND NOT pg_try_advisory_xact_lock(0, id)
                      ORDER BY 1)",
    )
    .bind(replica)
    .bind(SILENCE)
    .fetch_one(database)
    .await
}

/// The holders after `replica` has moved the shards that it may: its own, and the dead's.
fn reassign(replica: i32, holders: &[i32], live: &[i32]) -> Vec<i32> {
    let moved = |(holder, due): (&i32, &i32)| if *holder == replica || !live.contains(holder) { *due } else { *holder };
    holders.iter().zip(live.iter().cycle()).map(moved).collect()
}

#[cfg(test)]
mod tests {
    use super::reassign;

    #[test]
    fn a_newcomer_waits_to_be_handed_its_part() {
        assert_eq!(reassign(7, &[5, 5, 5, 5], &[5, 7]), [5, 5, 5, 5]);
        assert_eq!(reassign(5, &[5, 5, 5, 5], &[5, 7]), [5, 7, 5, 7]);
    }

    #[test]
    fn the_shards_of_a_dead_replica_are_taken() {
        assert_eq!(reassign(7, &[5, 7, 5, 7], &[7]), [7, 7, 7, 7]);
    }
}
