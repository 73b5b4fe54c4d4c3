//! Which endpoints a balancer has, and through which of its networks each is reached.

use std::collections::BTreeMap;
use std::net::IpAddr;

use fairlead_proto::internal::Frontend;
use fairlead_proto::v1::{
    AdditionalNetwork, Endpoint, GroupNetwork, Listener, LoadBalancer, LoadBalancerSpec, Machine,
};
use fairlead_proto::{Error, Kind, Result, SERVICE_OWNER};
use ipnet::IpNet;

use super::spec::{self, or};
use super::topology::{self, Crew, in_force};

#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub address: IpAddr,
    /// 0 until a listener supplies it.
    pub port: u32,
    pub weight: u32,
    /// None if the group does not have the network yet.
    pub network: Option<&'a GroupNetwork>,
}

/// A balancer's endpoints, as one group would reach them.
pub struct Routes<'a> {
    pub spec: &'a LoadBalancerSpec,
    /// In the order of `spec::networks`.
    networks: Vec<Attached<'a>>,
    own_addresses: Vec<IpAddr>,
    /// Those that all listeners have.
    shared: Vec<Target<'a>>,
}

struct Attached<'a> {
    name: String,
    /// None if the group does not have it yet.
    network: Option<&'a GroupNetwork>,
    cidrs: Vec<IpNet>,
}

impl<'a> Routes<'a> {
    pub fn new(crew: &Crew<'a>, frontend: &Frontend, balancer: &'a LoadBalancer) -> Self {
        let spec = in_force(crew.view, balancer);
        let attach = |AdditionalNetwork { network: name, subnet }| {
            let network = crew.group.status.networks.iter().find(|network| topology::names(network, &name, &subnet));
            Attached { name, network, cidrs: network.map(cidrs).unwrap_or_default() }
        };
        let mut routes = Self {
            spec,
            networks: spec::networks(spec).into_iter().map(attach).collect(),
            own_addresses: frontend.status.addresses.iter().filter_map(|it| it.parse().ok()).collect(),
            shared: Vec::new(),
        };
        let machines = (!spec.machine_selector.is_empty()).then(|| crew.view.list::<Machine>(balancer.project()));
        let selected = machines.into_iter().flatten().filter(|machine| selects(spec, machine));
        let selected: Vec<Endpoint> = selected.flat_map(|machine| routes.endpoints_of(machine)).collect();
        routes.shared = selected.iter().chain(&spec.endpoints).filter_map(|it| routes.route(it)).collect();
        routes
    }

    /// The balancer's networks, each as far as the group has it.
    pub fn networks(&self) -> impl Iterator<Item = Option<&'a GroupNetwork>> {
        self.networks.iter().map(|attached| attached.network)
    }

    /// The addresses of the machine's first port on one of the balancer's networks, else of its first port.
    fn endpoints_of(&self, machine: &Machine) -> Vec<Endpoint> {
        let ports = &machine.status.ports;
        let attached = ports.iter().find(|port| self.networks().flatten().any(|it| it.id == port.network_id));
        let addresses = attached.or(ports.first()).into_iter().flat_map(|port| &port.addresses);
        addresses.map(|address| Endpoint { address: address.clone(), ..Endpoint::default() }).collect()
    }

    /// None for an endpoint of a family that the frontend lacks, and for the frontend itself.
    fn route(&self, endpoint: &Endpoint) -> Option<Target<'a>> {
        let address: IpAddr = endpoint.address.parse().ok()?;
        let same_family = self.own_addresses.iter().any(|own| own.is_ipv4() == address.is_ipv4());
        if !same_family || self.own_addresses.contains(&address) {
            return None;
        }
        let on_link = self.networks.iter().find(|it| it.cidrs.iter().any(|cidr| cidr.contains(&address)));
        let named = || self.networks.iter().find(|it| it.name == endpoint.network);
        // While a network's ranges are unknown, the address may well be in them.
        let default = || self.networks.first().filter(|_| self.networks().all(|network| network.is_some()));
        let network = on_link.or_else(named).or_else(default).and_then(|attached| attached.network);
        Some(Target { address, port: endpoint.port, weight: endpoint.weight.unwrap_or(1), network })
    }

    /// By address and port. Where the same is named twice, the more particular naming wins.
    pub fn targets(&self, listener: &Listener) -> Vec<Target<'a>> {
        let own = listener.endpoints.iter().filter_map(|endpoint| self.route(endpoint));
        let with_port = |target: Target<'a>| {
            let port = or(target.port, or(listener.target_port, listener.port));
            ((target.address, port), Target { port, ..target })
        };
        self.shared.iter().copied().chain(own).map(with_port).collect::<BTreeMap<_, _>>().into_values().collect()
    }

    /// The first endpoint that the spec names in vain.
    pub fn ignored(&self) -> Option<&'a str> {
        let own = self.spec.listeners.iter().flat_map(|listener| &listener.endpoints);
        let mut named = self.spec.endpoints.iter().chain(own).filter(|_| !self.own_addresses.is_empty());
        named.find(|endpoint| self.route(endpoint).is_none()).map(|endpoint| endpoint.address.as_str())
    }

    /// Every endpoint once, without its listeners' ports.
    pub fn all(&self) -> impl Iterator<Item = Target<'a>> {
        let own = self.spec.listeners.iter().flat_map(|listener| &listener.endpoints);
        self.shared.iter().copied().chain(own.filter_map(|endpoint| self.route(endpoint)))
    }
}

fn selects(spec: &LoadBalancerSpec, machine: &Machine) -> bool {
    spec.machine_selector.iter().all(|(key, value)| machine.metadata.labels.get(key) == Some(value))
        && machine.spec.cloud == spec.cloud
        && machine.status.state == "Running"
        && !machine.is_deleting()
        && !machine.metadata.owner.starts_with(SERVICE_OWNER)
}

pub fn cidrs(network: &GroupNetwork) -> Vec<IpNet> {
    network.subnets.iter().filter_map(|subnet| subnet.cidr.parse().ok()).collect()
}

/// An endpoint's address must say which network it is on.
pub fn refuse_overlap(networks: &[(&str, Vec<IpNet>)]) -> Result<()> {
    let ranges: Vec<_> =
        networks.iter().flat_map(|(name, cidrs)| cidrs.iter().map(move |cidr| (*name, cidr))).collect();
    for (index, (one, a)) in ranges.iter().enumerate() {
        let overlaps = |(other, b): &&(&str, &IpNet)| other != one && (a.contains(*b) || b.contains(*a));
        if let Some((other, b)) = ranges[index + 1..].iter().find(overlaps) {
            let message = format!("{a} on network {one:?} overlaps {b} on network {other:?}");
            return Err(
                Error::new(fairlead_proto::Code::InvalidArgument, "Overlap", message).at("spec.additionalNetworks")
            );
        }
    }
    Ok(())
}
