//! Networks, and the routers that they name.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use fairlead_proto::internal::CloudNetwork;
use fairlead_proto::{Error, Result, fields};
use ipnet::IpNet;

use super::Draft;
use super::draft::{free_number, new_id};

const DEFAULT_MTU: u32 = 1500;
const MAX_SUBNETS: usize = 8;

#[derive(Debug)]
pub(crate) struct Network {
    pub subnets: Vec<Subnet>,
    pub mtu: u32,
    router: String,
    pub host_bridge: Option<String>,
}

#[derive(Debug)]
pub(crate) struct Subnet {
    pub(super) id: String,
    pub cidr: IpNet,
    /// None without a router.
    pub gateway: Option<IpAddr>,
}

fn overlap(one: IpNet, other: IpNet) -> bool {
    one.contains(&other) || other.contains(&one)
}

/// The one after the network's own.
fn first_address(cidr: IpNet) -> IpAddr {
    match cidr.network() {
        IpAddr::V4(network) => Ipv4Addr::from_bits(network.to_bits() | 1).into(),
        IpAddr::V6(network) => Ipv6Addr::from_bits(network.to_bits() | 1).into(),
    }
}

impl Network {
    pub(super) fn parse(network: &CloudNetwork) -> Result<Self> {
        fields::at_most("subnets", network.subnets.len(), MAX_SUBNETS)?;
        fields::at_most("router", network.router.len(), 255)?;
        let mut subnets: Vec<Subnet> = Vec::new();
        for subnet in &network.subnets {
            let cidr = fields::cidr("subnets.cidr", &subnet.cidr)?;
            if let Some(other) = subnets.iter().find(|other| overlap(other.cidr, cidr)) {
                return Err(Error::invalid("subnets.cidr", format!("{cidr} overlaps {}", other.cidr)));
            }
            let gateway = (!network.router.is_empty()).then(|| first_address(cidr));
            if gateway.is_some() && cidr.max_prefix_len() - cidr.prefix_len() < 2 {
                return Err(Error::invalid("subnets.cidr", format!("{cidr} has no room for a router")));
            }
            subnets.push(Subnet { id: subnet.id.clone(), cidr, gateway });
        }
        let least = if subnets.iter().any(|subnet| subnet.cidr.addr().is_ipv6()) { 1280 } else { 576 };
        let mtu = fields::within("mtu", network.mtu, least..=65535)?;
        let host_bridge = Some(network.host_bridge.clone()).filter(|name| !name.is_empty());
        if host_bridge.is_some() && !network.router.is_empty() {
            return Err(Error::invalid("router", "a network on a host's bridge has the host's routers, and no other"));
        }
        Ok(Self { subnets, mtu, router: network.router.clone(), host_bridge })
    }

    pub(crate) fn subnet_of(&self, address: IpAddr) -> Option<&Subnet> {
        self.subnets.iter().find(|subnet| subnet.cidr.contains(&address))
    }
}

impl Draft {
    /// Gives the number of the network's router.
    pub(super) fn admit_network(&mut self, id: &str, network: &mut CloudNetwork) -> Result<u32> {
        network.subnets.iter_mut().for_each(|subnet| subnet.id = new_id());
        self.settle_network(id, network)
    }

    pub(super) fn change_network(&mut self, id: &str, network: &mut CloudNetwork, wanted: CloudNetwork) -> Result<u32> {
        if network.host_bridge.is_empty() {
            network.mtu = wanted.mtu;
        } else if ![0, network.mtu].contains(&wanted.mtu) {
            return Err(Error::invalid("mtu", format!("must stay {}, as on the host's bridge", network.mtu)));
        }
        network.router = wanted.router;
        self.settle_network(id, network)
    }

    fn settle_network(&mut self, id: &str, network: &mut CloudNetwork) -> Result<u32> {
        self.rewires = true;
        if network.mtu == 0 {
            network.mtu = DEFAULT_MTU;
        }
        let parsed = Network::parse(network)?;
        for (subnet, parsed) in network.subnets.iter_mut().zip(&parsed.subnets) {
            subnet.cidr = parsed.cidr.to_string();
            subnet.gateway = parsed.gateway.map(|gateway| gateway.to_string()).unwrap_or_default();
        }
        if parsed.router.is_empty() { Ok(0) } else { self.join_router(id, &parsed) }
    }

    fn join_router(&self, id: &str, network: &Network) -> Result<u32> {
        for port in self.world.ports.values().filter(|port| port.network == id) {
            if let Some(gateway) = network.subnets.iter().flat_map(|it| it.gateway).find(|it| port.fixed.contains(it)) {
                let message = format!("the router needs {gateway}, which port {:?} has", port.record.object.name);
                return Err(Error::conflict("AddressInUse", message));
            }
        }
        let mut number = None;
        let own = self.world.networks.values().filter(|other| other.record.object.project == self.project);
        for other in own.filter(|other| other.router == network.router) {
            number = Some(other.record.router_number);
            let mut pairs = network.subnets.iter().flat_map(|ours| other.subnets.iter().map(|it| (ours.cidr, it.cidr)));
            if let Some((ours, theirs)) = pairs.find(|&(ours, theirs)| other.id() != id && overlap(ours, theirs)) {
                let (name, router) = (&other.record.object.name, &network.router);
                let message = format!("{ours} overlaps {theirs} of network {name:?} on router {router:?}");
                return Err(Error::conflict("Overlap", message));
            }
        }
        number.map_or_else(|| free_number(self.world.networks.values().map(|it| it.record.router_number)), Ok)
    }
}
