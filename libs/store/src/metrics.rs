//! What the store and its work queues tell Prometheus.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, Once};
use std::time::{Duration, Instant};

use fairlead_rpc::telemetry::metrics::{Label, Timer, gauge};

use crate::queue::Finish;
use crate::{Key, Store};

static WAITS: Timer = Timer::new("fairlead_queue_wait_seconds", "From when a pass was due until it began");
static PASSES: Timer = Timer::new("fairlead_reconcile_duration_seconds", "Passes of reconcilers");

pub(crate) fn describe(store: &Store) {
    let (counted, paused, queued) = (store.clone(), store.clone(), store.clone());
    gauge("fairlead_resources", "Stored resources. Every replica counts all of them", move |out| {
        let view = counted.view();
        let mut kinds = BTreeMap::<&str, i64>::new();
        for (scope, count) in &view.counts {
            *kinds.entry(scope.split('/').next().unwrap_or_default()).or_default() += count;
        }
        kinds.into_iter().for_each(|(kind, count)| out.observe(count as f64, &[Label::new("kind", kind.to_owned())]));
    });
    gauge("fairlead_paused", "1 while reconciling is paused", move |out| {
        out.observe(paused.view().is_paused().into(), &[])
    });
    gauge("fairlead_write_queue_depth", "Writes that wait for the next batch", move |out| {
        out.observe((queued.jobs.max_capacity() - queued.jobs.capacity()) as f64, &[]);
    });
}

/// One kind's resources that are being worked on, or wait to be tried again.
#[derive(Clone)]
pub(crate) struct Passes {
    kind: &'static str,
    unsettled: Arc<Mutex<HashMap<Key, Unsettled>>>,
}

#[derive(Clone, Copy)]
struct Unsettled {
    /// When the first pass since the last good one was due.
    since: Instant,
    pass_began: Instant,
}

static KINDS: Mutex<Vec<Passes>> = Mutex::new(Vec::new());

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("counting does not panic")
}

fn gauge_of_kinds(name: &'static str, help: &'static str, read: fn(&HashMap<Key, Unsettled>) -> f64) {
    gauge(name, help, move |out| {
        lock(&KINDS).iter().for_each(|it| out.observe(read(&lock(&it.unsettled)), &[Label::new("kind", it.kind)]));
    });
}

impl Passes {
    pub(crate) fn new(kind: &'static str) -> Self {
        static DESCRIBED: Once = Once::new();
        DESCRIBED.call_once(|| {
            gauge_of_kinds("fairlead_queue_depth", "Resources in a pass, or waiting for a retry", |all| {
                all.len() as f64
            });
            gauge_of_kinds("fairlead_queue_age_seconds", "How long the oldest of them has been", |all| {
                all.values().map(|it| it.since.elapsed().as_secs_f64()).fold(0.0, f64::max)
            });
        });
        let passes = Self { kind, unsettled: Arc::default() };
        lock(&KINDS).push(passes.clone());
        passes
    }

    pub(crate) fn started(&self, key: &Key, waited: Duration) {
        WAITS.record(waited, &[Label::new("kind", self.kind)]);
        let now = Instant::now();
        lock(&self.unsettled)
            .entry(key.clone())
            .or_insert(Unsettled { since: now - waited, pass_began: now })
            .pass_began = now;
    }

    pub(crate) fn ended(&self, key: &Key, finish: &Finish) {
        let mut unsettled = lock(&self.unsettled);
        let (entry, result) = match finish {
            Finish::Failed { .. } => (unsettled.get(key).copied(), "failed"),
            Finish::Again(_) | Finish::Gone => (unsettled.remove(key), "ok"),
        };
        if let Some(entry) = entry.filter(|_| !matches!(finish, Finish::Gone)) {
            PASSES.record(entry.pass_began.elapsed(), &[Label::new("kind", self.kind), Label::new("result", result)]);
        }
    }
}
