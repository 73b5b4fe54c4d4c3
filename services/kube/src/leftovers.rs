//! What a cluster has left in Fairlead, for `fairlead kube forget`.

use fairlead_proto::v1::LoadBalancer;
use fairlead_proto::{AnyResource, Kind, KindInfo, Result};
use fairlead_rpc::Client;

use crate::fairlead::{CLUSTER, ClusterId};

/// All that the cluster owns, users before what they use.
pub async fn leftovers(gateway: &Client, cluster: &str) -> anyhow::Result<Vec<(&'static KindInfo, AnyResource)>> {
    let id: ClusterId = cluster.parse().map_err(|rule| anyhow::anyhow!("{cluster:?} is not a cluster id: {rule}"))?;
    let mut kinds: Vec<_> = crate::crds::kinds().collect();
    kinds.sort_by_key(|kind| std::cmp::Reverse(kind.rank()));
    let mut found = Vec::new();
    for kind in kinds {
        let resources = gateway.list_any(kind, &format!("{CLUSTER}={id}")).await?;
        found.extend(resources.into_iter().filter(|it| it.metadata.owner == id.owner()).map(|it| (kind, it)));
    }
    Ok(found)
}

/// Makes sure that deleting the balancer leaves its floating IP in the cloud, and gives its address.
///
/// For a balancer whose Kubernetes object went without our seeing it: DNS may still point there.
pub async fn keep_floating_ip(gateway: &Client, balancer: &LoadBalancer) -> Result<Option<String>> {
    let mut kept = balancer.clone();
    let made = kept.spec.default_network.as_mut().filter(|it| !it.floating_network.is_empty());
    let Some(network) = made.filter(|_| !balancer.is_deleting()) else { return Ok(None) };
    if !std::mem::replace(&mut network.keep_floating_ip, true) {
        gateway.apply(kept).await?;
    }
    let status = &balancer.status;
    Ok(status.addresses.iter().find(|address| !status.frontend_addresses.contains(address)).cloned())
}
