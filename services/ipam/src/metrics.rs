//! What ipam tells Prometheus.

use std::collections::BTreeMap;

use fairlead_proto::Kind;
use fairlead_proto::v1::{AddressPool, Allocation, PoolUsage};
use fairlead_rpc::telemetry::metrics::{Counter, Label, gauge};
use fairlead_store::{Change, Store};

use crate::spans::Family;

static ALLOCATIONS: Counter = Counter::new("fairlead_pool_allocations", "Allocations that this replica made");
static RELEASES: Counter = Counter::new("fairlead_pool_releases", "Allocations that this replica released");
pub static TRIES: Counter = Counter::new("fairlead_pool_tries", "Pools that were asked for those allocations");

fn labels(project: &str, pool: &str) -> Vec<Label> {
    vec![Label::new("project", project.to_owned()), Label::new("pool", pool.to_owned())]
}

pub fn describe(store: &Store) {
    let usage = |name, help, count: fn(&PoolUsage) -> &str| {
        let store = store.clone();
        gauge(name, help, move |out| {
            for pool in store.view().list::<AddressPool>("") {
                for (family, usage) in Family::NAMES.into_iter().zip([&pool.status.ipv4, &pool.status.ipv6]) {
                    let Some(blocks) = usage.as_ref().and_then(|usage| count(usage).parse().ok()) else { continue };
                    let mut labels = labels(pool.project(), pool.name());
                    labels.push(Label::new("family", family));
                    out.observe(blocks, &labels);
                }
            }
        });
    };
    usage("fairlead_pool_used", "Blocks of a pool that are taken", |usage| &usage.used);
    usage("fairlead_pool_size", "Blocks that a pool has", |usage| &usage.total);
}

/// Counts a batch of this replica's own.
pub fn count(changes: &[Change]) {
    let mut pools = BTreeMap::<_, [u64; 2]>::new();
    for change in changes {
        let (allocation, column): (&Allocation, _) = match (change.before(), change.after()) {
            (None, Some(made)) => (made, 0),
            (Some(released), None) => (released, 1),
            _ => continue,
        };
        pools.entry((allocation.project(), &allocation.status.pool)).or_default()[column] += 1;
    }
    for ((project, pool), [made, released]) in pools {
        let labels = labels(project, pool);
        ALLOCATIONS.add(made, &labels);
        RELEASES.add(released, &labels);
    }
}
