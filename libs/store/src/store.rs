//! Opening a service's store, and the handle through which it reads and writes.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use arc_swap::ArcSwap;
use backon::{ConstantBuilder, Retryable};
use fairlead_proto::internal::{Mode, store_service};
use fairlead_proto::v1::system_service;
use fairlead_proto::{Error, Kind, Result};
use fairlead_rpc::Router;
use fairlead_rpc::telemetry::trace::Cause;
use sqlx::PgPool;
use sqlx::postgres::{PgListener, PgPoolOptions};
use tokio::sync::{broadcast, mpsc, oneshot, watch};

use crate::job::{Job, Write};
use crate::lease::Shards;
use crate::record::Kinds;
use crate::writer::Writer;
use crate::{Change, Index, Key, Migration, Rules, StoreArgs, Stored, Tx, View, Waker, api, database, lease, mode};

/// Writes that may wait for the writer before callers have to.
const QUEUED_WRITES: usize = 4096;
/// Commits that a subscriber may fall behind before it is dropped.
const BACKLOG: usize = 1024;
const READERS: u32 = 4;
/// Notifications can be lost without an error, so silence makes a replica look for itself.
const POLL: Duration = Duration::from_secs(5);

/// One or more batches, as a replica took them in.
pub struct Commit {
    /// After the changes.
    pub view: View,
    pub changes: Vec<Change>,
    /// The view was read afresh, and anything may have changed unannounced.
    pub reloaded: bool,
}

impl Commit {
    /// After a reload, a pause or a resume, following the changes one by one is not enough.
    pub fn concerns_everything(&self) -> bool {
        self.reloaded || self.changes.iter().any(|change| change.key.kind() == Mode::KIND)
    }
}

pub(crate) struct Shared {
    service: &'static str,
    pub(crate) replica: i32,
    pub(crate) kinds: Kinds,
    view: ArcSwap<View>,
    commits: broadcast::Sender<Arc<Commit>>,
}

impl Shared {
    pub(crate) fn publish(&self, commit: Commit) {
        self.view.store(Arc::new(commit.view.clone()));
        _ = self.commits.send(Arc::new(commit));
    }
}

pub struct Builder {
    service: &'static str,
    kinds: Kinds,
    routes: Vec<fn(&Store, &mut Router)>,
    migrations: &'static [Migration],
    index: Option<Box<dyn Index>>,
}

impl Builder {
    /// A kind that the service keeps to itself.
    pub fn stores<S: Stored>(mut self) -> Self {
        self.kinds.add::<S>();
        self
    }

    /// A kind that clients may get, list and watch.
    pub fn shows<S: Stored>(mut self) -> Self {
        self.routes.push(api::route_reads::<S>);
        self.stores::<S>()
    }

    /// A kind with all five calls.
    pub fn serves<R: Rules>(mut self) -> Self {
        self.routes.push(api::route_writes::<R>);
        self.shows::<R>()
    }

    pub fn index(self, index: impl Index, migrations: &'static [Migration]) -> Self {
        Self { index: Some(Box::new(index)), migrations, ..self }
    }

    /// Waits for Postgres, migrates and loads. The router has the kinds' calls, SetPaused and NoticeRestore.
    pub async fn open(self, args: &StoreArgs) -> anyhow::Result<(Store, Router)> {
        let Self { service, kinds, routes, migrations, index } = self;
        let options = database::options(args, service).context("cannot read the database URL")?;
        let starting = |error: &sqlx::Error| match error {
            sqlx::Error::Database(error) => error.code().is_some_and(|state| state.starts_with("57")),
            error => matches!(error, sqlx::Error::Io(_)),
        };
        (|| database::migrate(&options, service, migrations))
            .retry(ConstantBuilder::new().with_delay(Duration::from_millis(500)).without_max_times())
            .when(starting)
            .notify(|error, _| tracing::warn!(%error, "waiting for the database"))
            .await
            .context("cannot prepare the database")?;

        let replica = rand::random_range(1..i32::MAX);
        let commits = broadcast::Sender::new(BACKLOG);
        let shared = Arc::new(Shared { service, replica, kinds, view: ArcSwap::default(), commits });
        let mut writer = Writer {
            shared: shared.clone(),
            options: options.clone(),
            index,
            connection: None,
            view: View::default(),
            uncommitted: Vec::new(),
            loaded_from: None,
        };
        writer.commit(&mut Vec::new(), None).await.context("cannot load the resources")?;

        let pool = PgPoolOptions::new()
            .max_connections(READERS + 1)
            .acquire_timeout(Duration::from_secs(5))
            .idle_timeout(Duration::from_secs(60))
            .connect_lazy_with(options.clone());
        let (jobs, queued) = mpsc::channel(QUEUED_WRITES);
        let (announce, announced) = watch::channel(0);
        let (lease, shards) = watch::channel(Shards::default());
        tokio::spawn(writer.run(queued, announced));
        tokio::spawn(listen(pool.clone(), service, announce));
        tokio::spawn(lease::keep(options, replica, lease));

        let store = Store { shared, pool, jobs, shards, waker: Waker::default() };
        crate::metrics::describe(&store);
        let mut router = Router::default();
        routes.iter().for_each(|route| route(&store, &mut router));
        router.unary(system_service::SET_PAUSED, &store, mode::set_paused);
        router.unary(store_service::NOTICE_RESTORE, &store, mode::notice_restore);
        Ok((store, router))
    }
}

/// Tells the writer of other replicas' commits. An unknown revision makes it look.
async fn listen(pool: PgPool, channel: &str, announce: watch::Sender<i64>) {
    const UNKNOWN: i64 = -1;
    let session = async || -> sqlx::Result<()> {
        let mut listener = PgListener::connect_with(&pool).await?;
        listener.listen(channel).await?;
        let mut revision = UNKNOWN;
        while announce.send(revision).is_ok() {
            let notification = tokio::time::timeout(POLL, listener.try_recv()).await.unwrap_or(Ok(None))?;
            revision = notification.and_then(|it| it.payload().parse().ok()).unwrap_or(UNKNOWN);
        }
        Ok(())
    };
    while let Err(error) = session().await {
        tracing::debug!(%error, "listening again");
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}

#[derive(Clone)]
pub struct Store {
    pub(crate) shared: Arc<Shared>,
    pool: PgPool,
    pub(crate) jobs: mpsc::Sender<Box<dyn Job>>,
    pub(crate) shards: watch::Receiver<Shards>,
    waker: Waker,
}

impl Store {
    /// `service` also names the schema.
    pub fn builder(service: &'static str) -> Builder {
        let builder = Builder { service, kinds: Kinds::default(), routes: Vec::new(), migrations: &[], index: None };
        builder.stores::<mode::Modes>()
    }

    pub fn service(&self) -> &'static str {
        self.shared.service
    }

    /// Has all of this replica's acknowledged writes. Another replica's arrive within milliseconds.
    pub fn view(&self) -> View {
        View::clone(&self.shared.view.load())
    }

    /// A view that has every write acknowledged by any replica so far.
    pub async fn latest_view(&self) -> Result<View> {
        self.write(|tx| Ok(tx.view().clone())).await
    }

    /// Commits from now on. A receiver that lags must start over from `view`.
    pub fn subscribe(&self) -> broadcast::Receiver<Arc<Commit>> {
        self.shared.commits.subscribe()
    }

    pub fn waker(&self) -> &Waker {
        &self.waker
    }

    /// For reading the service's own tables.
    pub fn pool(&self) -> &PgPool {
        &self.pool
    }

    /// Whether this replica is the one to do the work that `key` stands for.
    pub fn leases(&self, key: &Key) -> bool {
        self.shards.borrow().holds(key)
    }

    /// A function that says whether this replica's leases have changed since it was last called.
    pub fn leases_moved(&self) -> impl FnMut() -> bool + Send + use<> {
        let mut shards = self.shards.clone();
        move || shards.borrow_and_update().has_changed()
    }

    /// Reads from Postgres, so it works for uncached kinds too.
    pub async fn fetch<K: Kind>(&self, project: &str, name: &str) -> Result<Option<K>> {
        let key = Key::new::<K>(project, name);
        let rows = database::fetch(&self.pool, &[key.as_str()]).await.map_err(database::unavailable)?;
        rows.first().map(|(_, body)| K::decode(body.as_slice()).map_err(Error::internal)).transpose()
    }

    /// Runs `write` alone on the latest state, and returns once its changes are committed. An error undoes them.
    ///
    /// `write` holds up all other writes while it runs, and may run more than once.
    pub async fn write<T: Send + 'static>(
        &self,
        write: impl FnMut(&mut Tx<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.submit(Vec::new(), None, write).await
    }

    /// As `write`, with these resources of uncached kinds at hand.
    pub async fn write_keys<T: Send + 'static>(
        &self,
        keys: Vec<Key>,
        write: impl FnMut(&mut Tx<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.submit(keys, None, write).await
    }

    pub(crate) async fn submit<T: Send + 'static>(
        &self,
        keys: Vec<Key>,
        fence: Option<Key>,
        write: impl FnMut(&mut Tx<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let stopped = || Error::unavailable("the service is shutting down");
        let (caller, reply) = oneshot::channel();
        self.jobs
            .send(Box::new(Write { keys, fence, cause: Cause::current(), write, result: None, caller }))
            .await
            .map_err(|_| stopped())?;
        reply.await.map_err(|_| stopped())?
    }
}
