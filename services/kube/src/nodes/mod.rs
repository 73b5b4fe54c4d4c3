//! ClusterCIDRs become pools, and each Node gets an Allocation from them.
//!
//! ipam's side is done in rounds, because order matters: pools, releases, imports of what Nodes hold
//! already, and only then new blocks. Writing a block to its Node is separate, and waits for nobody.

mod plan;
mod pools;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use fairlead_proto::v1::{Allocation, ApplyBatchRequest, allocation_service};
use fairlead_proto::{Code, Error, Kind, Result};
use fairlead_rpc::Mirror;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use ipnet::IpNet;
use serde_json::json;

use self::plan::{Range, Step};
use self::pools::Pools;
use crate::Shim;
use crate::cache::Object;
use crate::fairlead::{UID, dns_label, named};
use crate::objects::{NODES, Node};
use crate::queue::Queue;

/// No Node has this name. It stands for a change of the pools.
const POOLS: &str = "/pools";
/// Small enough that the first Nodes are written while later ones are allocated.
const BATCH: usize = 100;
const CONCURRENCY: usize = 32;
/// The safety net under Nodes that could not be served.
const RESYNC: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
#[command(next_help_heading = "Nodes")]
pub struct NodeArgs {
    /// Set each Node's podCIDRs from the ClusterCIDRs
    #[arg(long, env = "FAIRLEAD_ALLOCATE_NODE_CIDRS")]
    allocate_node_cidrs: bool,
    /// A default pool, one CIDR a family. podCIDRs list the families in this order
    #[arg(long, env = "FAIRLEAD_CLUSTER_CIDR", value_delimiter = ',', requires = "allocate_node_cidrs")]
    cluster_cidr: Vec<IpNet>,
    /// The prefix length of the default pool's blocks, if it has one family
    #[arg(long, env = "FAIRLEAD_NODE_CIDR_MASK_SIZE", requires = "cluster_cidr")]
    node_cidr_mask_size: Option<u8>,
    #[arg(long, env = "FAIRLEAD_NODE_CIDR_MASK_SIZE_IPV4", default_value = "24")]
    node_cidr_mask_size_ipv4: u8,
    #[arg(long, env = "FAIRLEAD_NODE_CIDR_MASK_SIZE_IPV6", default_value = "64")]
    node_cidr_mask_size_ipv6: u8,
    /// Service ranges to keep clear of, beside those of ServiceCIDR objects
    #[arg(long, env = "FAIRLEAD_SERVICE_CLUSTER_IP_RANGE", value_delimiter = ',')]
    service_cluster_ip_range: Vec<IpNet>,
    /// Keep an Allocation for each Node from the ClusterCIDRs with this ipam.kubernetes.io/range-controller label
    #[arg(long, env = "FAIRLEAD_RANGE_CONTROLLER", value_name = "NAME", value_delimiter = ',', value_parser = dns_label)]
    range_controller: Vec<String>,
}

impl NodeArgs {
    pub fn check(&self) -> anyhow::Result<()> {
        let families: BTreeSet<_> = self.cluster_cidr.iter().map(IpNet::max_prefix_len).collect();
        ensure!(families.len() == self.cluster_cidr.len(), "--cluster-cidr takes one CIDR a family");
        ensure!(
            families.len() < 2 || self.node_cidr_mask_size.is_none(),
            "with two families, use --node-cidr-mask-size-ipv4 and --node-cidr-mask-size-ipv6"
        );
        for cidr in &self.cluster_cidr {
            let size = self.mask_size(cidr);
            ensure!((cidr.prefix_len()..=cidr.max_prefix_len()).contains(&size), "{cidr} cannot be cut into /{size}s");
        }
        Ok(())
    }

    fn mask_size(&self, cidr: &IpNet) -> u8 {
        let of_family =
            if cidr.addr().is_ipv4() { self.node_cidr_mask_size_ipv4 } else { self.node_cidr_mask_size_ipv6 };
        self.node_cidr_mask_size.unwrap_or(of_family)
    }
}

pub async fn run(shim: &Shim, args: &NodeArgs) {
    let secondary = args.range_controller.iter().cloned().map(Range::Secondary);
    let ranges: Vec<_> = args.allocate_node_cidrs.then_some(Range::Pods).into_iter().chain(secondary).collect();
    futures::future::join_all(ranges.iter().map(|range| serve(shim, args, range))).await;
}

async fn serve(shim: &Shim, args: &NodeArgs, range: &Range) {
    let (dirty, unwritten) = (Queue::default(), Queue::default());
    let wake = {
        let (dirty, unwritten, pods) = (dirty.clone(), unwritten.clone(), *range == Range::Pods);
        move |node: &str| {
            dirty.wake(node);
            if pods {
                unwritten.wake(node);
            }
        }
    };
    let allocations = Mirror::start(shim.fairlead.gateway.clone(), &shim.fairlead.selector(&range.role()), {
        let wake = wake.clone();
        move |allocation: &Allocation| wake(&plan::node_of(allocation))
    });
    let pools = Pools::start(shim, args, range, &dirty).await;
    shim.nodes().synced().await;
    allocations.synced().await;
    shim.nodes().on_change(move |node| wake(&node.meta.name));

    let allocator = &Allocator { shim, args, range, allocations };
    let write = |node: String| async move { allocator.write(&node).await }.boxed_local();
    tokio::join!(allocator.rounds(pools, &dirty), unwritten.run("Node", &write));
}

struct Allocator<'a> {
    shim: &'a Shim,
    args: &'a NodeArgs,
    range: &'a Range,
    allocations: Mirror<Allocation>,
}

/// The Nodes that could not be served, and wait for a release or a change of the pools.
#[derive(Default)]
struct Stuck {
    unserved: BTreeSet<String>,
    /// What these hold cannot be imported. The pools exclude it instead, so that nobody else gets a part of it.
    unimported: BTreeMap<String, Vec<String>>,
}

impl Allocator<'_> {
    fn allocation(&self, node: &str) -> Result<Option<Arc<Allocation>>> {
        named(&self.allocations, &self.range.name(&self.shim.fairlead.id, node))
    }

    async fn rounds(&self, mut pools: Pools<'_>, dirty: &Queue) {
        let (mut stuck, mut names) = (Stuck::default(), BTreeSet::from([POOLS.to_owned()]));
        let mut resync = tokio::time::interval(RESYNC);
        loop {
            tokio::select! {
                keys = dirty.take() => names.extend(keys),
                _ = resync.tick() => names.extend([POOLS.to_owned()]),
                () = std::future::ready(()), if !names.is_empty() => {}
            }
            // Whatever else has changed joins this round: an import must not be overtaken.
            names.extend(dirty.take().now_or_never().unwrap_or_default());
            match self.round(&mut pools, &mut stuck, &mut names).await {
                Ok(()) => names.clear(),
                Err(error) => {
                    if error.code != Code::Aborted {
                        tracing::warn!(%error, "cannot serve Nodes");
                    }
                    tokio::time::sleep(Duration::from_millis(250)).await;
                }
            }
        }
    }

    async fn round(&self, pools: &mut Pools<'_>, stuck: &mut Stuck, names: &mut BTreeSet<String>) -> Result<()> {
        let held = |stuck: &Stuck| stuck.unimported.values().flatten().cloned().collect::<BTreeSet<_>>();
        let (excluded, mut room) = (held(stuck), names.contains(POOLS));
        if room {
            pools.sync(&excluded).await?;
        }

        let step = |name: &String| {
            let (node, allocation) = (self.shim.nodes().get(name), self.allocation(name)?);
            Ok((name.clone(), plan::step(self.range, node, allocation)))
        };
        let steps =
            |names: &BTreeSet<String>| names.iter().filter(|it| *it != POOLS).map(step).collect::<Result<Vec<_>>>();
        let releases: Vec<_> =
            steps(names)?.into_iter().filter_map(|(name, step)| step.release().map(|it| (name, it))).collect();
        room |= !releases.is_empty();
        let release =
            |(name, allocation): (String, Arc<Allocation>)| async move { self.release(&name, &allocation).await };
        stream::iter(releases).map(Ok).try_for_each_concurrent(CONCURRENCY, release).await?;
        if room {
            names.extend(stuck.unserved.iter().chain(stuck.unimported.keys()).cloned());
        }

        let (mut imports, mut requests) = (Vec::new(), Vec::new());
        for (name, step) in steps(names)? {
            stuck.unserved.remove(&name);
            match step {
                Step::Import(node) => imports.push(node),
                Step::Allocate(node) => requests.push(node),
                // The mirror still shows what was just released, and the Node's own blocks cannot wait for it.
                Step::Release(_) => {
                    if let Step::Import(node) = plan::step(self.range, self.shim.nodes().get(&name), None) {
                        imports.push(node);
                    }
                }
                Step::Nothing => _ = stuck.unimported.remove(&name),
            }
        }
        for nodes in imports.chunks(BATCH) {
            for (node, outcome) in nodes.iter().zip(self.apply(nodes, pools).await?) {
                self.imported(node, outcome, stuck);
            }
        }
        if held(stuck) != excluded {
            // If this fails, the next round must not skip it.
            names.insert(POOLS.to_owned());
            pools.sync(&held(stuck)).await?;
        }
        for nodes in requests.chunks(BATCH) {
            let outcomes = match pools.obstacle() {
                Some(obstacle) => vec![Err(obstacle); nodes.len()],
                None => self.apply(nodes, pools).await?,
            };
            for (node, error) in nodes.iter().zip(outcomes).filter_map(|(node, it)| Some((node, it.err()?))) {
                self.shim.events.warning(&NODES, &node.meta, "CIDRNotAvailable", error);
                stuck.unserved.insert(node.meta.name.clone());
            }
        }
        Ok(())
    }

    fn imported(&self, node: &Object<Node>, outcome: Result<Allocation>, stuck: &mut Stuck) {
        let (events, cidrs) = (&self.shim.events, node.body.spec.pod_cidrs.join(" and "));
        let error = match outcome {
            Err(error) => error,
            Ok(allocation) => {
                stuck.unimported.remove(&node.meta.name);
                if allocation.status.pool.is_empty() {
                    let message = format!("{cidrs} lies outside every ClusterCIDR. The Node keeps it");
                    events.warning(&NODES, &node.meta, "CIDRAssignmentFailed", message);
                }
                return;
            }
        };
        let own = node.body.pod_cidrs();
        stuck.unimported.insert(node.meta.name.clone(), own.iter().map(IpNet::to_string).collect());
        events.warning(&NODES, &node.meta, "CIDRAssignmentFailed", format!("cannot reserve {cidrs}: {error}"));
        let overlaps = |other: &IpNet| own.iter().any(|it| it.contains(other) || other.contains(it));
        for other in self.shim.nodes().all().values().filter(|other| other.meta.uid != node.meta.uid) {
            if error.code == Code::AlreadyExists && other.body.pod_cidrs().iter().any(overlaps) {
                let message = format!("its podCIDRs overlap {cidrs} of Node {}", node.meta.name);
                events.warning(&NODES, &other.meta, "CIDRAssignmentFailed", message);
            }
        }
    }

    /// Each Node's allocation or refusal. The outer error means that ipam gave no verdict.
    async fn apply(&self, nodes: &[Arc<Object<Node>>], pools: &Pools<'_>) -> Result<Vec<Result<Allocation>>> {
        let (fairlead, gateway) = (&self.shim.fairlead, &self.shim.fairlead.gateway);
        let wanted = nodes.iter().map(|node| {
            let mut allocation = plan::allocation(&fairlead.id, self.range, node, pools.label_keys());
            fairlead.mark(&mut allocation.metadata, &self.range.role());
            allocation
        });
        let batch = ApplyBatchRequest { resources: wanted.collect(), validate_only: false };
        match gateway.call(allocation_service::APPLY_BATCH, &batch).await {
            Ok(reply) => return Ok(reply.resources.into_iter().map(Ok).collect()),
            Err(error) if error.is_transient() => return Err(error),
            Err(_) => {}
        }
        // A batch is all or nothing, and one Node must not fail the others.
        let outcomes: Vec<_> =
            stream::iter(batch.resources).map(|it| gateway.apply(it)).buffered(CONCURRENCY).collect().await;
        let silence = outcomes.iter().filter_map(|it| it.as_ref().err()).find(|it| it.is_transient()).cloned();
        silence.map_or(Ok(outcomes), Err)
    }

    async fn release(&self, name: &str, allocation: &Allocation) -> Result<()> {
        let live = self.shim.cluster.get(&NODES, "", name).await?.map(serde_json::from_value).transpose();
        let live = live.and_then(|live| live.map(Object::read).transpose()).map_err(Error::internal)?;
        if plan::is_stale(self.range, live.as_ref(), allocation) {
            self.shim.fairlead.delete(Allocation::KIND, allocation.name(), &allocation.metadata.uid).await?;
        }
        Ok(())
    }

    async fn write(&self, name: &str) -> Result<()> {
        let Some(node) = self.shim.nodes().get(name).filter(|node| node.body.spec.pod_cidrs.is_empty()) else {
            return Ok(());
        };
        let reserved = self.allocation(name)?.filter(|it| it.metadata.labels.get(UID) == Some(&node.meta.uid));
        let Some(mut cidrs) = reserved.map(|it| it.status.cidrs.clone()) else { return Ok(()) };
        if self.args.cluster_cidr.first().is_some_and(|first| first.addr().is_ipv6()) {
            cidrs.reverse();
        }
        let patch = json!({"spec": {"podCIDR": cidrs.first(), "podCIDRs": cidrs}});
        let outcome = self.shim.cluster.patch(&NODES, &node.meta, patch).await;
        outcome.inspect_err(|error| self.shim.events.warning(&NODES, &node.meta, "CIDRAssignmentFailed", error))
    }
}
