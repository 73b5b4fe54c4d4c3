//! What a group holds in the cloud besides its machines: a SNAT port on each network, and a server group.

use fairlead_cloud::{ProjectCloud, object};
use fairlead_proto::internal::object::Body;
use fairlead_proto::internal::{ObjectType, ServerGroup};
use fairlead_proto::v1::{AdditionalNetwork, GroupNetwork, GroupSubnet, MachineGroup, PortSpec};
use fairlead_proto::{Kind, Result};
use fairlead_store::Task;
use futures::future::{join_all, try_join_all};

use crate::balancing::config;
use crate::balancing::topology::{self, Crew};
use crate::context::Context;
use crate::network;
use crate::ports::{self, PortRequest};

pub struct Equipment<'a> {
    pub context: &'a Context,
    pub task: &'a Task<MachineGroup>,
    pub cloud: &'a ProjectCloud,
}

/// The networks of a new machine's ports, in order.
pub fn attachments(group: &MachineGroup) -> Vec<AdditionalNetwork> {
    let mut networks: Vec<_> = group.spec.infrastructure.iter().flat_map(|it| it.networks.clone()).collect();
    let control = &group.spec.control_network;
    if !control.is_empty() && networks.iter().all(|it| it.network != *control) {
        networks.push(AdditionalNetwork { network: control.clone(), subnet: String::new() });
    }
    networks
}

fn snat_slot(network: &GroupNetwork) -> String {
    let named = AdditionalNetwork { network: network.network.clone(), subnet: network.subnet.clone() };
    format!("snat-{:016x}", config::fingerprint(&named))
}

fn is_same(one: &GroupNetwork, other: &GroupNetwork) -> bool {
    topology::names(one, &other.network, &other.subnet)
}

impl Equipment<'_> {
    pub async fn ensure(&self, policy: &str) -> Result<()> {
        let (networks, servers) = tokio::join!(self.ensure_networks(), self.ensure_server_group(policy));
        networks.and(servers)
    }

    async fn ensure_networks(&self) -> Result<()> {
        let (group, view) = (&*self.task.resource, self.task.view());
        let describe = async |AdditionalNetwork { network, subnet }| {
            let found = network::resolve(&view, self.cloud, group.project(), &network).await?;
            let subnets =
                found.subnets.into_iter().map(|it| GroupSubnet { cidr: it.cidr, gateway: it.gateway }).collect();
            let known = group.status.networks.iter().find(|it| topology::names(it, &network, &subnet));
            let snat_addresses = known.map(|it| it.snat_addresses.clone()).unwrap_or_default();
            let control = network == group.spec.control_network;
            Result::<_>::Ok(GroupNetwork {
                network,
                subnet,
                id: found.id,
                subnets,
                mtu: found.mtu,
                control,
                snat_addresses,
            })
        };
        let mut networks = try_join_all(attachments(group).into_iter().map(describe).collect::<Vec<_>>()).await?;
        // The record comes first, so that each port is released whatever happens next.
        self.record(&networks).await?;
        let balanced = group.spec.infrastructure.as_ref().map_or(0, |it| it.networks.len());
        let ports: Vec<_> = networks[..balanced].iter_mut().map(|network| self.ensure_snat(network)).collect();
        let made = join_all(ports).await;
        self.record(&networks).await?;
        made.into_iter().collect()
    }

    async fn record(&self, wanted: &[GroupNetwork]) -> Result<()> {
        let wanted = wanted.to_vec();
        let write = self.task.update_status(move |status, _| {
            status.networks.retain(|old| !wanted.iter().any(|new| is_same(new, old)));
            status.networks.splice(..0, wanted.clone());
        });
        write.await
    }

    async fn ensure_snat(&self, network: &mut GroupNetwork) -> Result<()> {
        // If someone deletes the port, its successor has the same addresses. On host, ipam sees to that.
        let addresses = if self.cloud.is_host() { Vec::new() } else { network.snat_addresses.clone() };
        let spec = PortSpec {
            network: network.network.clone(),
            subnet: network.subnet.clone(),
            addresses,
            ..PortSpec::default()
        };
        let (slot, name) = (snat_slot(network), format!("{}-snat", self.task.resource.name()));
        let request = PortRequest { slot: &slot, name: &name, spec: &spec, families: &[], security_group_ids: &[] };
        network.snat_addresses =
            ports::status(&*ports::ensure(self.context, self.task, self.cloud, request).await?).addresses;
        Ok(())
    }

    async fn ensure_server_group(&self, policy: &str) -> Result<()> {
        let mut id = String::new();
        if policy != "none" {
            let wanted =
                object(self.task.resource.name(), Body::ServerGroup(ServerGroup { policy: policy.to_owned() }));
            id.clone_from(&self.cloud.ensure(self.task, policy, &wanted).await?.id);
        }
        self.task.update_status(move |status, _| status.server_group_id.clone_from(&id)).await
    }

    /// Releases what neither the spec nor any machine still has.
    pub async fn shed(&self, crew: &Crew<'_>) -> Result<()> {
        let (status, wanted) = (&crew.group.status, attachments(crew.group));
        let ports = || crew.seats.iter().flat_map(|seat| &seat.machine.spec.ports);
        let needed = |it: &GroupNetwork| {
            wanted.iter().any(|named| topology::names(it, &named.network, &named.subnet))
                || ports().any(|port| topology::names(it, &port.network, &port.subnet))
        };
        for network in status.networks.iter().filter(|network| !needed(network)) {
            self.release(network).await?;
        }
        if crew.seats.iter().all(|seat| seat.machine.spec.server_group == status.server_group_id) {
            for (slot, kind) in self.cloud.slots(self.task) {
                if kind == ObjectType::ServerGroup && slot != crew.infrastructure.server_group_policy {
                    self.cloud.release(self.task, &slot).await?;
                }
            }
        }
        Ok(())
    }

    async fn release(&self, network: &GroupNetwork) -> Result<()> {
        ports::release(self.context, self.task, self.cloud, &snat_slot(network)).await?;
        let released = network.clone();
        self.task.update_status(move |status, _| status.networks.retain(|it| !is_same(it, &released))).await
    }

    pub async fn release_all(&self) -> Result<()> {
        self.cloud.release_where(self.task, |_| true).await?;
        try_join_all(self.task.resource.status.networks.iter().map(|it| self.release(it)).collect::<Vec<_>>())
            .await
            .map(drop)
    }
}
