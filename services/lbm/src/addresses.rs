//! What lbm keeps in ipam: a pool for each host network, and the allocations of ports and networks.
//!
//! Every name ends in its owner's uid, so that it can be deleted without a record of its own.

use std::collections::HashSet;
use std::net::IpAddr;

use fairlead_proto::v1::{
    AddressPool, AddressPoolSpec, Allocation, AllocationSpec, ApplyBatchRequest, Finding, Network, PoolRange,
    allocation_service,
};
use fairlead_proto::{Kind, Result, fields};
use fairlead_rpc::Client;
use fairlead_store::Key;
use ipnet::IpNet;

use crate::context::{Context, OWNER};
use crate::restore::KEEPER;

/// On all that lbm keeps in ipam: the uid of the network that it belongs to, or `none`.
pub(crate) const NETWORK_LABEL: &str = "fairlead.dev/network";

/// The addresses of a subnet that no port may have: the network's, the router's and, in IPv4, the broadcast address.
pub(crate) fn reserved(cidr: IpNet) -> Vec<IpAddr> {
    let mut addresses = vec![cidr.network()];
    addresses.extend(cidr.hosts().find(|it| *it != cidr.network()));
    addresses.extend(cidr.addr().is_ipv4().then(|| cidr.broadcast()));
    addresses
}

fn pool_name(network: &Network) -> String {
    format!("network.{}", network.metadata.uid)
}

pub(crate) fn space(network: &Network) -> String {
    format!("fairlead:network/{}", network.metadata.uid)
}

/// Makes the pool that a host network's ports draw on.
pub(crate) async fn apply_pool(context: &Context, network: &Network, cidrs: &[IpNet]) -> Result<()> {
    let range = |ipv6| {
        let cidr = cidrs.iter().find(|it| it.addr().is_ipv6() == ipv6)?;
        Some(PoolRange { cidr: cidr.to_string(), host_bits: 0 })
    };
    let reserved = cidrs.iter().copied().flat_map(reserved).map(|it| it.to_string());
    let exclude = reserved.chain(network.spec.exclude.iter().cloned()).collect();
    let spec =
        AddressPoolSpec { space: space(network), ipv4: range(false), ipv6: range(true), exclude, selector: None };
    let pool =
        AddressPool::new(pool_name(network), spec).owned_by(OWNER).labelled(NETWORK_LABEL, &network.metadata.uid);
    context.ipam.in_project(network.project()).apply(pool).await.map(drop)
}

/// Deletes the pool of a network that has no ports left. Returns whether it is gone.
pub(crate) async fn delete_pool(context: &Context, network: &Network) -> Result<bool> {
    let ipam = context.ipam.in_project(network.project());
    // Ports that a restored database had forgotten leave their imports behind.
    if context.store.view().mode().epoch > 0 {
        for stray in ipam.list::<Allocation>(&format!("{NETWORK_LABEL}={}", network.metadata.uid)).await? {
            ipam.delete::<Allocation>(stray.name(), &stray.metadata.owner).await?;
        }
    }
    Ok(ipam.delete::<AddressPool>(&pool_name(network), OWNER).await?.gone)
}

/// The allocations of one slot of one resource: one from a user's pool, and a numbered run in a network's own space.
pub(crate) struct Holder {
    ipam: Client,
    suffix: String,
}

impl Holder {
    pub(crate) fn new(context: &Context, project: &str, owner_uid: &str, slot: &str) -> Self {
        Self { ipam: context.ipam.in_project(project), suffix: format!("{slot}.{owner_uid}") }
    }

    fn name(&self, part: impl std::fmt::Display) -> String {
        format!("{part}.{}", self.suffix)
    }

    /// One block of each family of a user's pool, or of the one family that `spec` names.
    pub(crate) async fn draw(&self, spec: AllocationSpec) -> Result<Vec<IpNet>> {
        let allocation = Allocation::new(self.name("pool"), spec).owned_by(OWNER).labelled(NETWORK_LABEL, "none");
        fields::cidrs("status.cidrs", &mut self.ipam.apply(allocation).await?.status.cidrs)
    }

    /// Takes each given address, and the next free one of each subnet in `any_of`. All or nothing.
    pub(crate) async fn take(&self, network: &Network, given: &[IpAddr], any_of: &[IpNet]) -> Result<Vec<IpAddr>> {
        let import = |address: &IpAddr| AllocationSpec {
            space: space(network),
            cidrs: vec![address.to_string()],
            ..AllocationSpec::default()
        };
        let next = |subnet: &IpNet| AllocationSpec {
            pool: pool_name(network),
            family: family(subnet.addr()).to_owned(),
            ..AllocationSpec::default()
        };
        let specs = given.iter().map(import).chain(any_of.iter().map(next)).enumerate();
        let allocation = |(index, spec): (usize, AllocationSpec)| {
            Allocation::new(self.name(index), spec).owned_by(OWNER).labelled(NETWORK_LABEL, &network.metadata.uid)
        };
        let request = ApplyBatchRequest { resources: specs.map(allocation).collect(), validate_only: false };
        let reply = self.ipam.call(allocation_service::APPLY_BATCH, &request).await.map_err(|error| error.at(""))?;
        let cidrs = reply.resources.iter().flat_map(|it| &it.status.cidrs);
        cidrs.map(|cidr| fields::cidr("status.cidrs", cidr).map(|it| it.addr())).collect()
    }

    pub(crate) async fn release(&self) -> Result<()> {
        let mut count = 1;
        while self.ipam.get::<Allocation>(&self.name(count)).await?.is_some() {
            count += 1;
        }
        // From the end, so that the run has no gap if this is cut short.
        for name in (0..count).rev().map(|index| self.name(index)).chain([self.name("pool")]) {
            self.ipam.delete::<Allocation>(&name, OWNER).await?;
        }
        Ok(())
    }
}

pub(crate) fn family(address: IpAddr) -> &'static str {
    if address.is_ipv6() { "IPv6" } else { "IPv4" }
}

/// Of the resource that lbm keeps this pool or allocation for.
pub(crate) fn owner_uid(child: &impl Kind) -> Option<&str> {
    child.name().rsplit('.').next().filter(|_| child.metadata().owner == OWNER)
}

/// Pools and allocations whose owner is gone.
pub(crate) async fn findings(context: &Context) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    match tokio::try_join!(orphans::<Allocation>(context), orphans::<AddressPool>(context)) {
        Ok((allocations, pools)) => findings.extend(allocations.into_iter().chain(pools)),
        // The gateway reports a service that does not answer.
        Err(error) if error.is_transient() => {}
        Err(error) => return Err(error),
    }
    Ok(findings)
}

async fn orphans<K: Kind>(context: &Context) -> Result<Vec<Finding>> {
    let children = context.ipam.list::<K>(NETWORK_LABEL).await?;
    let view = context.store.latest_view().await?;
    let uids: HashSet<_> = view.records().map(|it| it.metadata().uid.as_str()).collect();
    let mut findings = Vec::new();
    for keeper in children.iter().filter(|it| it.name().starts_with(KEEPER)) {
        findings.push(Finding {
            subject: Key::of(keeper).to_string(),
            problem: "it keeps an address of a cloud object that a restored database had forgotten".to_owned(),
            remedy: "delete it once the object with that id is gone".to_owned(),
        });
    }
    for child in children.iter().filter(|it| owner_uid(*it).is_some_and(|uid| !uids.contains(uid))) {
        // It may have gone, with its owner, since it was listed.
        if context.ipam.in_project(child.project()).get::<K>(child.name()).await?.is_some() {
            findings.push(Finding {
                subject: format!("{}/{}/{}", K::KIND, child.project(), child.name()),
                problem: "lbm holds it for an owner that its database does not know".to_owned(),
                remedy: "it keeps addresses that may be in use from being handed out, and goes with its Network"
                    .to_owned(),
            });
        }
    }
    Ok(findings)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_network_router_and_broadcast_addresses_are_reserved() {
        let reserved = |cidr: &str| reserved(cidr.parse().unwrap()).iter().map(IpAddr::to_string).collect::<Vec<_>>();
        assert_eq!(reserved("10.1.0.0/24"), ["10.1.0.0", "10.1.0.1", "10.1.0.255"]);
        assert_eq!(reserved("fd00::/64"), ["fd00::", "fd00::1"]);
    }
}
