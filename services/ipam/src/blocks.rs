//! The statements on the `blocks` table.

use std::collections::{BTreeSet, HashMap};

use fairlead_proto::Kind;
use fairlead_proto::v1::Allocation;
use fairlead_store::{Change, Key};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use ipnet::IpNet;
use sqlx::{PgConnection, PgPool};

use crate::allocation::place;
use crate::slot::{Place, marked_by};
use crate::wish::held;

/// Makes the table follow a batch's changes.
pub async fn write(database: &mut PgConnection, changes: &[Change]) -> sqlx::Result<()> {
    let mut released = Vec::new();
    // By revision, for an allocation may come and go within one batch.
    let mut made: HashMap<&Key, (i64, &Allocation)> = HashMap::with_capacity(changes.len());
    for change in changes {
        match (change.before::<Allocation>(), change.after::<Allocation>()) {
            (None, Some(new)) => _ = made.insert(&change.key, (change.revision, new)),
            (Some(old), None) if made.remove(&change.key).is_none() => released.push(old),
            _ => {}
        }
    }
    let mut made: Vec<_> = made.into_values().collect();
    made.sort_unstable_by_key(|(revision, _)| *revision);
    delete(database, &released).await?;
    insert(database, &made.into_iter().map(|(_, allocation)| allocation).collect::<Vec<_>>()).await
}

fn markers<'a>(allocations: &[&'a Allocation]) -> BTreeSet<(Place<'a>, IpNet)> {
    allocations.iter().flat_map(|it| held(&it.status).filter_map(marked_by).map(|cidr| (place(it), cidr))).collect()
}

async fn delete(database: &mut PgConnection, allocations: &[&Allocation]) -> sqlx::Result<()> {
    let slots: Vec<_> = allocations.iter().flat_map(|it| held(&it.status).map(|cidr| place(it).slot(cidr))).collect();
    if !slots.is_empty() {
        sqlx::query("DELETE FROM blocks WHERE slot = ANY($1)").bind(slots).execute(&mut *database).await?;
    }
    let (slots, lanes): (Vec<_>, Vec<_>) =
        markers(allocations).into_iter().map(|(place, cidr)| (place.slot(cidr), place.lane(cidr))).unzip();
    if !slots.is_empty() {
        let statement = "DELETE FROM blocks WHERE allocation IS NULL AND slot = ANY(array(
            SELECT marker FROM unnest($1::inet[], $2::inet[]) AS emptied (marker, lane)
            WHERE (SELECT true FROM blocks WHERE slot << lane LIMIT 1) IS NULL))";
        sqlx::query(statement).bind(slots).bind(lanes).execute(database).await?;
    }
    Ok(())
}

#[derive(Default)]
struct Columns<'a> {
    slots: Vec<IpNet>,
    cidrs: Vec<IpNet>,
    projects: Vec<&'a str>,
    spaces: Vec<&'a str>,
    allocations: Vec<Option<&'a str>>,
    pools: Vec<Option<&'a str>>,
}

impl<'a> Columns<'a> {
    fn push(&mut self, place: Place<'a>, cidr: IpNet, allocation: Option<&'a str>, pool: Option<&'a str>) {
        self.slots.push(place.slot(cidr));
        self.cidrs.push(cidr);
        self.projects.push(place.project);
        self.spaces.push(place.space);
        self.allocations.push(allocation);
        self.pools.push(pool);
    }
}

async fn insert(database: &mut PgConnection, allocations: &[&Allocation]) -> sqlx::Result<()> {
    if allocations.is_empty() {
        return Ok(());
    }
    let mut rows = Columns::default();
    markers(allocations).into_iter().for_each(|(place, cidr)| rows.push(place, cidr, None, None));
    for allocation in allocations {
        let mut pool = Some(allocation.status.pool.as_str()).filter(|pool| !pool.is_empty());
        held(&allocation.status)
            .for_each(|cidr| rows.push(place(allocation), cidr, Some(allocation.name()), pool.take()));
    }
    sqlx::query(
        "INSERT INTO blocks (slot, cidr, project, space, allocation, pool)
         SELECT * FROM (SELECT unnest($1::inet[]) AS slot, unnest($2::inet[]), unnest($3::text[]), unnest($4::text[]),
                               unnest($5::text[]) AS allocation, unnest($6::text[])) AS new
         WHERE allocation IS NOT NULL
            OR (SELECT true FROM blocks WHERE slot = new.slot AND allocation IS NULL LIMIT 1) IS NULL",
    )
    .bind(rows.slots)
    .bind(rows.cidrs)
    .bind(rows.projects)
    .bind(rows.spaces)
    .bind(rows.allocations)
    .bind(rows.pools)
    .execute(database)
    .await
    .map(drop)
}

/// Some blocks that have the same space and the same `pool` column.
pub struct Group {
    pub project: String,
    pub space: String,
    pub pool: Option<String>,
    pub cidrs: Vec<IpNet>,
}

/// Every block. Arrays load several times faster than as many rows, and grouping 256 pages at a time keeps them short.
pub fn by_pool(database: &mut PgConnection) -> BoxStream<'_, sqlx::Result<Group>> {
    let statement = "
        SELECT groups.*
        FROM generate_series(0, pg_relation_size('blocks') / current_setting('block_size')::integer, 256) AS page,
             LATERAL (SELECT project, space, pool, array_agg(cidr::inet) FROM blocks
                      WHERE ctid >= format('(%s,0)', page)::tid AND ctid < format('(%s,0)', page + 256)::tid
                        AND allocation IS NOT NULL
                      GROUP BY 1, 2, 3) AS groups";
    let groups = sqlx::query_as(statement).fetch(database);
    groups.map_ok(|(project, space, pool, cidrs)| Group { project, space, pool, cidrs }).boxed()
}

/// The name and the block of an allocation that overlaps `cidr`.
pub async fn holder(database: &PgPool, place: Place<'_>, cidr: IpNet) -> sqlx::Result<Option<(String, IpNet)>> {
    let find = |slot: IpNet| {
        let statement = "SELECT allocation, cidr FROM blocks WHERE slot && $1 LIMIT 1";
        sqlx::query_as::<_, (Option<String>, IpNet)>(statement).bind(slot).fetch_optional(database)
    };
    let found = match find(place.slot(marked_by(cidr).unwrap_or(cidr))).await? {
        Some((None, _)) if marked_by(cidr).is_some() => find(place.slot(cidr)).await?,
        Some((None, marked)) => find(place.lane(marked)).await?,
        found => found,
    };
    Ok(found.and_then(|(name, cidr)| Some((name?, cidr))))
}

/// The names of a few allocations from a pool. No index helps, since only deleting a pool asks.
pub async fn some_from_pool(database: &PgPool, project: &str, pool: &str) -> sqlx::Result<Vec<String>> {
    let statement = "SELECT * FROM (SELECT allocation FROM blocks WHERE project = $1 AND pool = $2 LIMIT 10) AS few
                     ORDER BY allocation";
    sqlx::query_scalar(statement).bind(project).bind(pool).fetch_all(database).await
}
