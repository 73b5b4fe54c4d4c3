//! The one task in a replica that changes its view: it commits queued writes in batches, and
//! follows what other replicas commit.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use fairlead_proto::internal::{LogBatch, LogEntry};
use fairlead_proto::{Code, Error, Result};
use fairlead_rpc::telemetry::probes;
use fairlead_rpc::telemetry::trace::Cause;
use sqlx::postgres::PgConnectOptions;
use sqlx::{ConnectOptions, PgConnection};
use tokio::sync::watch;

use crate::job::{self, Job, Jobs};
use crate::lease::{self, Shards};
use crate::store::Shared;
use crate::{Change, Commit, Index, Key, Record, Tx, View, database, mode};

/// A batch that takes longer has lost its connection without a word.
const STALL: Duration = Duration::from_secs(20);
const LOAD: Duration = Duration::from_secs(300);
const RECONNECT: Duration = Duration::from_millis(250);

pub(crate) struct Writer {
    pub(crate) shared: Arc<Shared>,
    pub(crate) options: PgConnectOptions,
    pub(crate) index: Option<Box<dyn Index>>,
    /// None after a failure. A new connection starts with `open`.
    pub(crate) connection: Option<PgConnection>,
    /// The published view. Between batches, the index is at the same revision.
    pub(crate) view: View,
    /// Changes that the index has seen, but that are not known to be committed.
    pub(crate) uncommitted: Vec<Change>,
    /// The identity of the database that view and index were loaded from. None makes them load again.
    pub(crate) loaded_from: Option<String>,
}

impl Writer {
    /// `announced` carries the latest revision that any replica has notified.
    pub(crate) async fn run(mut self, mut waiting: Jobs, mut announced: watch::Receiver<i64>) {
        loop {
            let mut batch = Vec::new();
            tokio::select! {
                biased;
                count = waiting.recv_many(&mut batch, 1) => if count == 0 { return },
                Ok(()) = announced.changed() => if *announced.borrow_and_update() == self.view.revision { continue },
                () = tokio::time::sleep(RECONNECT), if self.connection.is_none() => {}
            }
            job::fill(&mut batch, &mut waiting);
            match self.commit(&mut batch, Some(&mut waiting)).await {
                // One write's refusal must fail no other.
                Err(error) if !error.is_transient() && batch.len() > 1 => {
                    for job in batch {
                        let mut alone = vec![job];
                        let committed = self.commit(&mut alone, None).await;
                        alone.into_iter().for_each(|job| job.reply(committed.clone()));
                    }
                }
                committed => batch.into_iter().for_each(|job| job.reply(committed.clone())),
            }
        }
    }

    /// With no jobs, only catches up. Those that join from `waiting` are added to `jobs`.
    pub(crate) async fn commit(&mut self, jobs: &mut Vec<Box<dyn Job>>, mut waiting: Option<&mut Jobs>) -> Result<()> {
        let was_connected = self.connection.is_some();
        let mut outcome = self.try_commit(jobs, waiting.as_deref_mut()).await;
        if was_connected && outcome.is_err() && self.uncommitted.is_empty() {
            // Nothing was written, and the connection may simply date from before a restart.
            outcome = self.try_commit(jobs, waiting).await;
        }
        probes::report("database", self.connection.is_some());
        let Err(error) = outcome else { return Ok(()) };
        // If the commit did land, the log brings these changes back.
        for change in std::mem::take(&mut self.uncommitted).into_iter().rev() {
            self.index.iter_mut().for_each(|index| index.undo(&change));
        }
        // Classes 22 and 23 are refusals of the data. Anything else is a failure of the database.
        let state = error.as_database_error().and_then(|error| error.code()).unwrap_or_default();
        if state.starts_with("22") || state.starts_with("23") {
            tracing::error!(%error, "Postgres refused a write that the service had accepted");
            self.loaded_from = None;
            return Err(Error::new(Code::Aborted, "Refused", format!("the database refused the write: {error}")));
        }
        if was_connected {
            tracing::warn!(%error, "lost the database");
        }
        Err(database::unavailable(error))
    }

    async fn try_commit(&mut self, jobs: &mut Vec<Box<dyn Job>>, waiting: Option<&mut Jobs>) -> sqlx::Result<()> {
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => tokio::time::timeout(LOAD, self.open()).await.map_err(std::io::Error::from)??,
        };
        let work = async {
            match jobs.as_slice() {
                [] => self.catch_up(&mut connection).await,
                _ => self.write_batch(&mut connection, jobs, waiting).await,
            }
        };
        tokio::time::timeout(STALL, work).await.map_err(std::io::Error::from)??;
        self.connection = Some(connection);
        Ok(())
    }

    /// Connects, and loads everything unless this is the database that was loaded, no older than before.
    async fn open(&mut self) -> sqlx::Result<PgConnection> {
        let mut connection =
            tokio::time::timeout(STALL, self.options.connect()).await.map_err(std::io::Error::from)??;
        let identity = database::identity(&mut connection).await?;
        let rewound = database::revision(&mut connection).await? < self.view.revision;
        if rewound || self.loaded_from.as_ref() != Some(&identity) {
            self.loaded_from = None;
            let view = self.load(&mut connection).await?;
            let started = database::start_time(&mut connection).await?;
            let mut settle = vec![mode::settle(identity.clone(), started, rewound, &self.view)];
            // A restored database must be paused before anything acts on it.
            let published = std::mem::replace(&mut self.view, view);
            if let Err(error) = self.write_batch(&mut connection, &mut settle, None).await {
                self.view = published;
                return Err(error);
            }
            self.loaded_from = Some(identity);
            self.shared.publish(Commit { view: self.view.clone(), changes: Vec::new(), reloaded: true });
        }
        Ok(connection)
    }

    async fn load(&mut self, connection: &mut PgConnection) -> sqlx::Result<View> {
        let begin = "BEGIN ISOLATION LEVEL REPEATABLE READ; SET LOCAL idle_in_transaction_session_timeout = '5min'";
        sqlx::raw_sql(begin).execute(&mut *connection).await?;
        let mut view = View::default();
        view.revision = database::revision(&mut *connection).await?;
        view.counts = database::counts(connection).await?.into_iter().collect();
        for kind in self.shared.kinds.cached() {
            for (key, body) in
                database::page(&mut *connection, &Key::from_text(&format!("{kind}/")), "", usize::MAX).await?
            {
                let key = Key::from_text(&key);
                view.apply(&Change {
                    new: self.shared.kinds.decode(&key, &body)?,
                    key,
                    revision: 0,
                    old: None,
                    cause: Cause::default(),
                });
            }
        }
        if let Some(index) = &mut self.index {
            index.load(connection, &view).await?;
        }
        sqlx::raw_sql("COMMIT").execute(connection).await?;
        Ok(view)
    }

    async fn catch_up(&mut self, connection: &mut PgConnection) -> sqlx::Result<()> {
        loop {
            let batches = database::log_after(connection, self.view.revision).await?;
            let last = batches.len() < database::LOG_PAGE;
            self.follow(batches)?;
            if last {
                return Ok(());
            }
        }
    }

    fn follow(&mut self, batches: Vec<(i64, Vec<LogEntry>)>) -> sqlx::Result<()> {
        let kinds = &self.shared.kinds;
        let (mut view, mut changes) = (self.view.clone(), Vec::new());
        for (first_revision, entries) in batches {
            if first_revision != view.revision + 1 {
                self.loaded_from = None;
                return Err(sqlx::Error::Protocol("this replica fell behind the log".to_owned()));
            }
            for entry in entries {
                view.revision += 1;
                let key = Key::from_text(&entry.key);
                let cached = kinds.is_cached(&key);
                let old = if cached { view.record(&key).cloned() } else { kinds.decode(&key, &entry.old)? };
                let (new, cause) = (kinds.decode(&key, &entry.new)?, Cause::from_text(&entry.traceparent));
                let change = Change { old, new, key, revision: view.revision, cause };
                view.count(&change);
                if cached {
                    view.apply(&change);
                }
                changes.push(change);
            }
        }
        if let Some(index) = &mut self.index {
            changes.iter().for_each(|change| index.observe(change));
        }
        self.publish(view, changes);
        Ok(())
    }

    async fn write_batch(
        &mut self,
        connection: &mut PgConnection,
        jobs: &mut Vec<Box<dyn Job>>,
        waiting: Option<&mut Jobs>,
    ) -> sqlx::Result<()> {
        sqlx::raw_sql(database::BEGIN_LOCKED).execute(&mut *connection).await?;
        self.catch_up(connection).await?;
        // Whatever came while another replica had the lock need not wait for it again.
        waiting.into_iter().for_each(|waiting| job::fill(jobs, waiting));
        let fenced = jobs.iter().any(|job| job.fence().is_some());
        let leased = if fenced { lease::held(connection, self.shared.replica).await? } else { Shards::default() };
        let fetched = self.fetch(connection, jobs).await?;

        let kinds = &self.shared.kinds;
        let mut tx = Tx::new(kinds, self.index.as_deref_mut().map(|index| index as _), self.view.clone(), fetched);
        jobs.iter_mut().for_each(|job| job.run(&mut tx, leased));
        let view;
        (view, self.uncommitted) = tx.finish();

        let changes = &self.uncommitted;
        if !changes.is_empty() {
            let entry = |Change { key, old, new, cause, .. }: &Change| LogEntry {
                traceparent: cause.as_str().to_owned(),
                key: key.as_str().to_owned(),
                old: kinds.encode(key, old.as_deref().filter(|_| !kinds.is_cached(key))),
                new: kinds.encode(key, new.as_deref()),
            };
            let batch = LogBatch { entries: changes.iter().map(entry).collect() };
            database::write(connection, view.revision, &batch, changes.iter().map(|it| it.old.is_some())).await?;
            if let Some(index) = &mut self.index {
                index.write(connection, changes).await?;
            }
        }
        sqlx::raw_sql("COMMIT").execute(connection).await?;
        let changes = std::mem::take(&mut self.uncommitted);
        self.publish(view, changes);
        Ok(())
    }

    async fn fetch(
        &mut self,
        connection: &mut PgConnection,
        jobs: &mut [Box<dyn Job>],
    ) -> sqlx::Result<HashMap<Key, Option<Arc<Record>>>> {
        let kinds = &self.shared.kinds;
        let keys = jobs.iter().flat_map(|job| job.keys()).filter(|key| !kinds.is_cached(key));
        let mut fetched: HashMap<_, _> = keys.map(|key| (key.clone(), None)).collect();
        if !fetched.is_empty() {
            let keys: Vec<_> = fetched.keys().map(Key::as_str).collect();
            for (key, body) in database::fetch(connection, &keys).await? {
                let key = Key::from_text(&key);
                let record = kinds.decode(&key, &body)?;
                fetched.insert(key, record);
            }
        }
        Ok(fetched)
    }

    fn publish(&mut self, view: View, changes: Vec<Change>) {
        self.view = view;
        if !changes.is_empty() && self.loaded_from.is_some() {
            self.shared.publish(Commit { view: self.view.clone(), changes, reloaded: false });
        }
    }
}
