//! Connecting to a service's schema, migrating it, and the statements on the store's own tables.

use std::borrow::Cow;
use std::collections::HashMap;
use std::time::Duration;

use fairlead_proto::Error;
use fairlead_proto::internal::{LogBatch, LogEntry};
use prost::Message;
use sqlx::migrate::{MigrationType, Migrator};
use sqlx::postgres::PgConnectOptions;
use sqlx::{ConnectOptions, Connection, PgConnection, PgExecutor, SqlSafeStr};

use crate::Key;

/// Long enough for any replica that is merely slow. One that falls further behind reloads.
const LOG_RETENTION: Duration = Duration::from_secs(120);

pub(crate) const LOG_PAGE: usize = 16;

/// Takes the lock that orders a schema's writes across replicas.
pub(crate) const BEGIN_LOCKED: &str =
    "BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock('log'::regclass::oid::bigint)";

#[derive(Clone, clap::Args)]
pub struct StoreArgs {
    /// A Postgres URL. Each service keeps to a schema of its own name
    #[arg(long, env = "FAIRLEAD_DATABASE", value_name = "URL", hide_env_values = true)]
    pub database: String,
}

/// A version, a description and the SQL. The store's own have versions below 100.
pub struct Migration(pub i64, pub &'static str, pub &'static str);

const STORE_MIGRATIONS: [Migration; 1] = [Migration(1, "store", include_str!("../migrations/0001_store.sql"))];

pub(crate) fn options(args: &StoreArgs, schema: &str) -> sqlx::Result<PgConnectOptions> {
    let settings = [
        ("search_path", schema),
        // A frozen replica must not keep the write lock.
        ("idle_in_transaction_session_timeout", "5s"),
        // Nor may one that has stopped reading a reply.
        ("tcp_user_timeout", "20s"),
        // Whatever the server's default is, a reply means that the write is on disk.
        ("synchronous_commit", "on"),
        // Statements take arrays of any length, and planning them anew for each costs more than it gains.
        ("plan_cache_mode", "force_generic_plan"),
        ("enable_seqscan", "off"),
        ("jit", "off"),
    ];
    let options = args.database.parse::<PgConnectOptions>()?.application_name(&format!("fairlead-{schema}"));
    Ok(options.options(settings).disable_statement_logging())
}

/// Safe when several replicas start together, and when a later release has migrated further.
pub(crate) async fn migrate(options: &PgConnectOptions, schema: &'static str, own: &[Migration]) -> sqlx::Result<()> {
    let migrations = STORE_MIGRATIONS.iter().chain(own).map(|Migration(version, description, sql)| {
        sqlx::migrate::Migration::new(
            *version,
            Cow::Borrowed(*description),
            MigrationType::Simple,
            sql.into_sql_str(),
            false,
        )
    });
    let mut migrator = Migrator::with_migrations(migrations.collect());
    migrator.set_ignore_missing(true).create_schema(schema);
    let mut database = options.connect().await?;
    migrator.run_direct(None, &mut database, false).await?;
    database.close().await
}

pub(crate) fn unavailable(error: sqlx::Error) -> Error {
    Error::unavailable(format!("the database did not answer: {error}"))
}

/// Differs once the data has been restored into another cluster or database. A copy of the cluster's files
/// looks the same, so whoever restores one changes the schema's comment.
pub(crate) async fn identity(database: &mut PgConnection) -> sqlx::Result<String> {
    sqlx::query_scalar(
        "SELECT concat_ws('/', system_identifier, 'log'::regclass::oid,
                          obj_description(current_schema()::regnamespace, 'pg_namespace'))
         FROM pg_control_system()",
    )
    .fetch_one(database)
    .await
}

pub(crate) async fn start_time(database: &mut PgConnection) -> sqlx::Result<String> {
    sqlx::query_scalar("SELECT extract(epoch FROM pg_postmaster_start_time())::text").fetch_one(database).await
}

pub(crate) async fn revision(database: impl PgExecutor<'_>) -> sqlx::Result<i64> {
    sqlx::query_scalar("SELECT coalesce(max(last_revision), 0) FROM log").fetch_one(database).await
}

/// The first revision and the entries of each of the next `LOG_PAGE` batches after `revision`.
/// Fails if the log ends before it, as after a restore that left the connection open.
pub(crate) async fn log_after(database: &mut PgConnection, revision: i64) -> sqlx::Result<Vec<(i64, Vec<LogEntry>)>> {
    let rows: Vec<(i64, Option<Vec<u8>>)> = sqlx::query_as(
        "SELECT first_revision, CASE WHEN last_revision > $1 THEN entries END
         FROM log WHERE last_revision >= $1 ORDER BY last_revision LIMIT $2",
    )
    .bind(revision)
    .bind(LOG_PAGE as i64 + 1)
    .fetch_all(database)
    .await?;
    if rows.is_empty() && revision > 0 {
        return Err(sqlx::Error::Protocol("the log lacks writes that this replica has seen".to_owned()));
    }
    let rows = rows.into_iter().filter_map(|(first, entries)| Some((first, entries?)));
    let decode = |(first, entries): (i64, Vec<u8>)| Ok((first, LogBatch::decode(bytes::Bytes::from(entries))?.entries));
    rows.map(decode).collect::<Result<_, prost::DecodeError>>().map_err(sqlx::Error::decode)
}

pub(crate) async fn trim_log(database: &mut PgConnection) -> sqlx::Result<()> {
    let statement =
        "DELETE FROM log WHERE written < now() - $1 AND last_revision < (SELECT max(last_revision) FROM log)";
    sqlx::query(statement).bind(LOG_RETENTION).execute(database).await.map(drop)
}

pub(crate) async fn fetch(database: impl PgExecutor<'_>, keys: &[&str]) -> sqlx::Result<Vec<(String, Vec<u8>)>> {
    sqlx::query_as("SELECT key, body FROM resources WHERE key = ANY($1)").bind(keys).fetch_all(database).await
}

/// How many resources each `Kind/project/` has.
pub(crate) async fn counts(database: &mut PgConnection) -> sqlx::Result<Vec<(String, i64)>> {
    let statement =
        "SELECT split_part(key, '/', 1) || '/' || split_part(key, '/', 2) || '/', count(*) FROM resources GROUP BY 1";
    sqlx::query_as(statement).fetch_all(database).await
}

/// Up to `limit` rows whose keys start with `prefix` and sort after `after`.
pub(crate) async fn page(
    database: impl PgExecutor<'_>,
    prefix: &Key,
    after: &str,
    limit: usize,
) -> sqlx::Result<Vec<(String, Vec<u8>)>> {
    sqlx::query_as("SELECT key, body FROM resources WHERE key > $1 AND key < $2 ORDER BY key LIMIT $3")
        .bind(after.max(prefix.as_str()))
        // Keys are ASCII, so this sorts after all that have the prefix.
        .bind(format!("{prefix}\x7f"))
        .bind(i64::try_from(limit).unwrap_or(i64::MAX))
        .fetch_all(database)
        .await
}

/// Writes a batch's rows, its log row and its one notification. `existed` says, for each entry,
/// whether its key had a row just before it.
pub(crate) async fn write(
    database: &mut PgConnection,
    last_revision: i64,
    batch: &LogBatch,
    existed: impl Iterator<Item = bool>,
) -> sqlx::Result<()> {
    let mut outcomes: HashMap<&str, (bool, &[u8])> = HashMap::with_capacity(batch.entries.len());
    for (entry, existed) in batch.entries.iter().zip(existed) {
        outcomes.entry(&entry.key).or_insert((existed, &[])).1 = &entry.new;
    }
    let (mut created, mut updated, mut removed) = ((Vec::new(), Vec::new()), (Vec::new(), Vec::new()), Vec::new());
    for (key, outcome) in outcomes {
        match outcome {
            (_, []) => removed.push(key),
            (false, body) => created.extend([(key, body)]),
            (true, body) => updated.extend([(key, body)]),
        }
    }
    sqlx::query(
        "WITH created AS (INSERT INTO resources SELECT unnest($1::text[]), unnest($2::bytea[])),
              updated AS (INSERT INTO resources SELECT unnest($3::text[]), unnest($4::bytea[])
                          ON CONFLICT (key) DO UPDATE SET body = excluded.body),
              removed AS (DELETE FROM resources WHERE key = ANY($5)),
              logged AS (INSERT INTO log (last_revision, first_revision, entries) VALUES ($6, $7, $8))
         SELECT pg_notify(current_schema(), $6::text)",
    )
    .bind(created.0)
    .bind(created.1)
    .bind(updated.0)
    .bind(updated.1)
    .bind(removed)
    .bind(last_revision)
    .bind(last_revision + 1 - batch.entries.len() as i64)
    .bind(batch.encode_to_vec())
    .execute(database)
    .await
    .map(drop)
}
