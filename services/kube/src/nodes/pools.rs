//! Keeps one range's pools equal to its ClusterCIDRs, less the Service ranges.

use std::collections::BTreeSet;

use fairlead_proto::cluster_cidr::{RANGE_CONTROLLER, to_pool};
use fairlead_proto::v1::{AddressPool, AddressPoolSpec, PoolRange};
use fairlead_proto::{Error, Kind, Result};
use fairlead_rpc::Mirror;
use ipnet::IpNet;
use serde_json::json;

use super::plan::Range;
use super::{NodeArgs, POOLS};
use crate::Shim;
use crate::cache::{Cache, Object};
use crate::fairlead::named;
use crate::objects::{CLUSTER_CIDRS, Custom, SERVICE_CIDRS, ServiceCidr};
use crate::queue::Queue;

/// node-ipam-controller's own, so that either can finish what the other began.
const FINALIZER: &str = "networking.x-k8s.io/cluster-cidr-finalizer";
/// The ClusterCIDR that node-ipam-controller makes of its flags has this name too.
const DEFAULT: &str = "default-cluster-cidr";

pub struct Pools<'a> {
    shim: &'a Shim,
    args: &'a NodeArgs,
    range: &'a Range,
    cluster_cidrs: Cache<Custom>,
    service_cidrs: Cache<ServiceCidr>,
    stored: Mirror<AddressPool>,
    label_keys: BTreeSet<String>,
    /// Why no block may be handed out, as of the last sync.
    obstacle: Option<Error>,
}

impl<'a> Pools<'a> {
    pub async fn start(shim: &'a Shim, args: &'a NodeArgs, range: &'a Range, dirty: &Queue) -> Self {
        let wake = || {
            let dirty = dirty.clone();
            move || dirty.wake(POOLS)
        };
        let (cluster_cidrs, service_cidrs) =
            (Cache::watch(&shim.cluster, &CLUSTER_CIDRS), Cache::watch(&shim.cluster, &SERVICE_CIDRS));
        let (a, b, c) = (wake(), wake(), wake());
        cluster_cidrs.on_change(move |_| a());
        service_cidrs.on_change(move |_| b());
        let selector = shim.fairlead.selector(&range.role());
        let stored = Mirror::start(shim.fairlead.gateway.clone(), &selector, move |_| c());
        tokio::join!(cluster_cidrs.settled(), service_cidrs.settled(), stored.synced());
        Self { shim, args, range, cluster_cidrs, service_cidrs, stored, label_keys: BTreeSet::new(), obstacle: None }
    }

    /// The Node labels that some pool selects on.
    pub fn label_keys(&self) -> &BTreeSet<String> {
        &self.label_keys
    }

    pub fn obstacle(&self) -> Option<Error> {
        self.obstacle.clone()
    }

    /// No pool hands out a part of `held`.
    pub async fn sync(&mut self, held: &BTreeSet<String>) -> Result<()> {
        let Shim { cluster, fairlead, events, .. } = self.shim;
        let mut exclude = self.service_ranges();
        let unknown = "the cluster's Service ranges are unknown: give the shim --service-cluster-ip-range";
        self.obstacle = exclude.is_empty().then(|| Error::blocked("NoServiceRanges", unknown));
        exclude.extend(held.iter().cloned());
        self.label_keys.clear();

        let ours = |object: &Object<Custom>| {
            object.meta.labels.get(RANGE_CONTROLLER).cloned().map_or(Range::Pods, Range::Secondary) == *self.range
        };
        let objects: Vec<_> = self.cluster_cidrs.all().values().filter(|it| ours(it)).cloned().collect();
        let mut wanted = BTreeSet::new();
        for object in &objects {
            let name = self.range.name(&fairlead.id, &object.meta.name);
            wanted.insert(name.clone());
            if object.meta.deleting {
                let going = named(&self.stored, &name)?.is_some_and(|pool| pool.is_deleting());
                if !going && fairlead.delete(AddressPool::KIND, &name, "").await? {
                    cluster.set_finalizer(&CLUSTER_CIDRS, &object.meta, FINALIZER, false).await?;
                }
                continue;
            }
            cluster.set_finalizer(&CLUSTER_CIDRS, &object.meta, FINALIZER, true).await?;
            let outcome = match to_pool(json!({"metadata": {"name": name}, "spec": object.body.spec})) {
                Ok(pool) => self.ensure(pool, &exclude).await?,
                Err(error) => Err(error),
            };
            if let Err(error) = outcome {
                events.warning(&CLUSTER_CIDRS, &object.meta, "InvalidClusterCIDR", error);
            }
        }
        if let Some(pool) = self.default_pool().filter(|pool| wanted.insert(pool.metadata.name.clone()))
            && let Err(error) = self.ensure(pool, &exclude).await?
        {
            tracing::warn!(%error, "cannot make the pool of --cluster-cidr");
        }

        for pool in self.stored.all()?.values().filter(|it| !wanted.contains(it.name()) && !it.is_deleting()) {
            let name = pool.name().splitn(3, '.').last().unwrap_or_default();
            // Without its CRD, no ClusterCIDR exists.
            let live = cluster.get(&CLUSTER_CIDRS, "", name).await.or_else(|error| match error.code {
                fairlead_proto::Code::NotFound if name == DEFAULT => Ok(None),
                _ => Err(error),
            });
            let relabelled = self.cluster_cidrs.get(name).is_some_and(|it| !ours(&it));
            if relabelled || live.is_ok_and(|live| live.is_none()) {
                fairlead.delete(AddressPool::KIND, pool.name(), &pool.metadata.uid).await?;
            }
        }
        Ok(())
    }

    /// The inner error is ipam's refusal of this pool.
    async fn ensure(&mut self, mut pool: AddressPool, exclude: &BTreeSet<String>) -> Result<Result<()>> {
        let fairlead = &self.shim.fairlead;
        (pool.spec.space, pool.spec.exclude) = (self.range.space(&fairlead.id), exclude.iter().cloned().collect());
        fairlead.mark(&mut pool.metadata, &self.range.role());
        let terms = pool.spec.selector.iter().flat_map(|selector| &selector.terms);
        self.label_keys.extend(terms.flat_map(|term| &term.match_expressions).map(|it| it.key.clone()));
        let stored = named(&self.stored, pool.name())?;
        match fairlead.ensure(&pool, stored.as_deref()).await {
            Err(error) if error.is_transient() => Err(error),
            Err(error) => {
                // It goes on handing out blocks, and may now lack an exclusion.
                if stored
                    .is_some_and(|it| !it.is_deleting() && exclude.iter().any(|cidr| !it.spec.exclude.contains(cidr)))
                {
                    self.obstacle = Some(error.clone());
                }
                Ok(Err(error))
            }
            Ok(_) => Ok(Ok(())),
        }
    }

    fn service_ranges(&self) -> BTreeSet<String> {
        let objects = self.service_cidrs.all();
        let announced = objects.values().flat_map(|it| &it.body.spec.cidrs).filter_map(|cidr| cidr.parse().ok());
        let all = announced.chain(self.args.service_cluster_ip_range.iter().copied());
        all.map(|cidr: IpNet| cidr.trunc().to_string()).collect()
    }

    fn default_pool(&self) -> Option<AddressPool> {
        let range = |ipv4| {
            let cidr = self.args.cluster_cidr.iter().find(|cidr| cidr.addr().is_ipv4() == ipv4)?;
            let host_bits = (cidr.max_prefix_len() - self.args.mask_size(cidr)).into();
            Some(PoolRange { cidr: cidr.trunc().to_string(), host_bits })
        };
        let spec = AddressPoolSpec { ipv4: range(true), ipv6: range(false), ..AddressPoolSpec::default() };
        let wanted = *self.range == Range::Pods && !self.args.cluster_cidr.is_empty();
        wanted.then(|| AddressPool::new(self.range.name(&self.shim.fairlead.id, DEFAULT), spec))
    }
}
