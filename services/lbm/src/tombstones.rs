//! Removes what lands in ipam or firewall after its owner has gone: a call that timed out, or that a frozen replica sends
//! on waking. Only an owner with a tombstone counts as gone. One that is merely unknown may have been lost in a restore.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use fairlead_proto::internal::{Tombstone, TombstoneSpec};
use fairlead_proto::v1::{AddressPool, Allocation, Firewall, FirewallRule, MachineGroup};
use fairlead_proto::{Kind, Result};
use fairlead_rpc::Client;
use fairlead_store::{Key, Stored, Tx, View};

use crate::addresses::{NETWORK_LABEL, owner_uid};
use crate::balancing::{WRITTEN, group_of_owner};
use crate::context::Context;

/// What lands later than this is only reported.
const KEPT: Duration = Duration::from_secs(3600);
const LEAST_PAUSE: Duration = Duration::from_secs(5);

pub(crate) struct Tombstones;

impl Stored for Tombstones {
    type Kind = Tombstone;
}

pub(crate) fn leave<K: Kind>(tx: &mut Tx<'_>, owner: &K) {
    let spec = TombstoneSpec { owner_key: Key::of(owner).as_str().to_owned() };
    tx.put(Tombstone::new(&owner.metadata().uid, spec));
}

fn age(tombstone: &Tombstone) -> Duration {
    fairlead_proto::age(tombstone.metadata.create_time).unwrap_or_default()
}

/// Looks less often as the youngest tombstone ages, and never for more than a hundredth of the time.
pub(crate) async fn tend(context: Context) {
    let (duty, mut swept, mut cost) = (Key::new::<Tombstone>("", "sweep"), Instant::now(), Duration::ZERO);
    loop {
        tokio::time::sleep(LEAST_PAUSE).await;
        let youngest = context.store.view().list::<Tombstone>("").map(age).min();
        let due = youngest.is_some_and(|youngest| swept.elapsed() > (youngest / 4).max(cost * 100));
        if due && context.store.leases(&duty) {
            let started = Instant::now();
            match sweep(&context).await {
                Ok(()) => (swept, cost) = (Instant::now(), started.elapsed().min(KEPT / 1000)),
                Err(error) => tracing::debug!(%error, "cannot look for what came after its owner had gone"),
            }
        }
    }
}

async fn sweep(context: &Context) -> Result<()> {
    let view = context.store.latest_view().await?;
    if view.is_paused() {
        return Ok(());
    }
    let buried: HashSet<_> = view.list::<Tombstone>("").map(|it| it.spec.owner_key.as_str()).collect();
    let group_is_gone = |project: &str, owner: &str| {
        let group = group_of_owner(owner).map(|group| Key::new::<MachineGroup>(project, group));
        group.is_some_and(|group| buried.contains(group.as_str()) && context.store.view().record(&group).is_none())
    };
    let Context { ipam, firewall, .. } = context;
    remove(firewall, WRITTEN, |it: &FirewallRule| group_is_gone(it.project(), &it.metadata.owner)).await?;
    remove(firewall, WRITTEN, |it: &Firewall| group_is_gone(it.project(), &it.metadata.owner)).await?;
    remove(ipam, NETWORK_LABEL, |it: &Allocation| holder_is_gone(&view, it)).await?;
    remove(ipam, NETWORK_LABEL, |it: &AddressPool| holder_is_gone(&view, it)).await?;

    let expired: Vec<_> = view.list::<Tombstone>("").filter(|it| age(it) > KEPT).map(Key::of).collect();
    if !expired.is_empty() {
        let forget = move |tx: &mut Tx<'_>| {
            expired.iter().for_each(|key| tx.remove(key));
            Ok(())
        };
        context.store.write(forget).await?;
    }
    Ok(())
}

fn holder_is_gone(view: &View, child: &impl Kind) -> bool {
    owner_uid(child).is_some_and(|uid| view.find::<Tombstone>("", uid).is_some())
}

async fn remove<K: Kind>(service: &Client, selector: &str, is_late: impl Fn(&K) -> bool) -> Result<()> {
    let mut late = service.list::<K>(selector).await?;
    late.retain(|child| !child.is_deleting() && is_late(child));
    for child in late {
        service.in_project(child.project()).delete::<K>(child.name(), &child.metadata().owner).await?;
        tracing::info!(child = %Key::of(&child), "deleted what came after its owner had gone");
    }
    Ok(())
}
