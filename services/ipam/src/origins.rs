//! The statements on the `origins` table.

use ipnet::IpNet;
use sqlx::PgConnection;

/// A project, a pool, and an address in one of its ranges.
pub type Origin = (String, String, IpNet);

pub async fn read(database: &mut PgConnection) -> sqlx::Result<Vec<Origin>> {
    sqlx::query_as("SELECT project, pool, origin FROM origins").fetch_all(database).await
}

pub async fn replace(database: &mut PgConnection, origins: Vec<Origin>) -> sqlx::Result<()> {
    let (projects, pools, addresses): (Vec<_>, Vec<_>, Vec<_>) = origins.into_iter().collect();
    let statement = "WITH old AS (DELETE FROM origins)
                     INSERT INTO origins SELECT * FROM unnest($1::text[], $2::text[], $3::inet[])";
    sqlx::query(statement).bind(projects).bind(pools).bind(addresses).execute(database).await.map(drop)
}
