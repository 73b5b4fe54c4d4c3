//! Counts the blocks of pools. A count is stored at intervals and when someone reads it, never for each allocation.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use fairlead_proto::v1::{
    AddressPool, AddressPoolStatus, GetRequest, ListRequest, Occupancy, OccupancyCell, PoolUsage, RangeOccupancy,
};
use fairlead_proto::{Error, Kind, ListResponse, Result};
use fairlead_rpc::Caller;
use fairlead_store::{Key, Store, Tx, api};

use crate::ledger::{Ledger, Taken};
use crate::pool::{self, Pool, Range, Usage};
use crate::spans::{Family, host_bits};

const INTERVAL: Duration = Duration::from_millis(500);
/// The interval grows by this many times what a census took, which bounds its share of the writer.
const RESTRAINT: u32 = 100;
/// A range is drawn in at most 2^8 cells.
const CELL_BITS: u8 = 8;

impl From<Usage> for PoolUsage {
    fn from(usage: Usage) -> Self {
        Self { used: usage.used.to_string(), total: usage.total.to_string() }
    }
}

/// Writes all of a status but its conditions.
pub fn count(pool: &Pool, taken: &Taken, status: &mut AddressPoolStatus) {
    let usage = |family| pool.ranges.iter().find(|it| it.family() == family).map(|it| it.usage(it.cidr, taken));
    let usages = Family::BOTH.map(usage);
    if let Some(scarcest) = usages.into_iter().flatten().min_by_key(|usage| usage.total - usage.used) {
        PoolUsage { used: status.used, total: status.total } = scarcest.into();
    }
    [status.ipv4, status.ipv6] = usages.map(|usage| usage.map(PoolUsage::from));
    status.allocations = pool.allocations;
}

#[derive(Clone)]
pub struct Census {
    store: Store,
    /// The ledger's clock at the last census of all projects.
    counted: Arc<AtomicU64>,
}

impl Census {
    /// Every replica counts. They agree, so the later of two finds nothing to write.
    pub fn start(store: Store) -> Self {
        let census = Self { store, counted: Arc::default() };
        tokio::spawn(census.clone().run());
        census
    }

    async fn run(self) {
        let mut revision = None;
        loop {
            let mut commits = self.store.subscribe();
            if revision == Some(self.store.view().revision()) {
                _ = commits.recv().await;
            }
            drop(commits);
            let (since, started) = (self.counted.load(Ordering::Relaxed), Instant::now());
            let census = move |tx: &mut Tx<'_>| {
                recount(tx, since, |_, _| true);
                Ok((tx.index::<Ledger>().clock(), tx.view().revision()))
            };
            let outcome = self.store.write(census).await;
            revision = outcome.as_ref().ok().map(|(_, revision)| *revision);
            let mut pause = INTERVAL;
            if let Ok((clock, _)) = outcome {
                self.counted.store(clock, Ordering::Relaxed);
                pause = (started.elapsed() * RESTRAINT).clamp(INTERVAL, INTERVAL * 10);
            }
            tokio::time::sleep(pause).await;
        }
    }

    /// Brings the pools that `wanted` picks by project and name up to date.
    async fn catch_up(&self, wanted: impl Fn(&str, &str) -> bool + Send + 'static) -> Result<()> {
        let since = self.counted.load(Ordering::Relaxed);
        let census = move |tx: &mut Tx<'_>| {
            recount(tx, since, &wanted);
            Ok(())
        };
        self.store.write(census).await
    }
}

fn recount(tx: &mut Tx<'_>, since: u64, wanted: impl Fn(&str, &str) -> bool) {
    let view = tx.view().clone();
    let mut stale = Vec::new();
    for (project, space) in tx.index::<Ledger>().changed(since) {
        for pool in space.pools().iter().filter(|pool| wanted(project, &pool.name)) {
            let Some(stored) = view.get::<AddressPool>(project, &pool.name) else { continue };
            let mut status = stored.status.clone();
            count(pool, &space.taken, &mut status);
            if status != stored.status {
                stale.push(AddressPool { status, ..AddressPool::clone(&stored) });
            }
        }
    }
    for pool in stale {
        tx.put(pool);
    }
}

pub async fn get(census: Census, caller: Caller, request: GetRequest) -> Result<AddressPool> {
    let key = Key::named::<AddressPool>(&caller, "name", &request.name)?;
    census.catch_up(move |project, name| name == key.name() && project == key.project()).await?;
    api::get(census.store, caller, request).await
}

pub async fn list(census: Census, caller: Caller, request: ListRequest) -> Result<ListResponse<AddressPool>> {
    if request.page_token.is_empty() {
        let listed = caller.project.clone();
        census.catch_up(move |project, _| listed.is_empty() || project == listed).await?;
    }
    api::list(census.store, caller, request).await
}

pub async fn occupancy(store: Store, caller: Caller, request: GetRequest) -> Result<Occupancy> {
    let key = Key::named::<AddressPool>(&caller, "name", &request.name)?;
    let survey = move |tx: &mut Tx<'_>| {
        let missing = || Error::not_found(AddressPool::KIND, key.name());
        let stored = tx.get::<AddressPool>(key.project(), key.name()).ok_or_else(missing)?;
        let space = tx.index::<Ledger>().space(pool::place(&stored));
        let ranges = &space.pool(key.name()).ok_or_else(missing)?.ranges;
        Ok(Occupancy { ranges: ranges.iter().map(|range| survey(range, &space.taken)).collect() })
    };
    store.write(survey).await
}

fn survey(range: &Range, taken: &Taken) -> RangeOccupancy {
    let cell_length = range.cidr.prefix_len() + CELL_BITS.min(host_bits(range.cidr) - range.host_bits);
    let cells = range.cidr.subnets(cell_length).into_iter().flatten();
    RangeOccupancy {
        cidr: range.cidr.to_string(),
        block_length: (range.family().width() - range.host_bits).into(),
        usage: Some(range.usage(range.cidr, taken).into()),
        cells: cells
            .map(|it| OccupancyCell { cidr: it.to_string(), usage: Some(range.usage(it, taken).into()) })
            .collect(),
    }
}
