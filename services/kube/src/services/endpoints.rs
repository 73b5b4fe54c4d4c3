//! Chooses a Service's endpoints: Nodes, or pods where there are no node ports.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use fairlead_proto::v1::Endpoint;

use super::annotations::parse_bool;
use super::options::Options;
use crate::cache::{Object, Objects};
use crate::fairlead::stable_hash;
use crate::objects::{EndpointSlice, Node, Service, ServicePort, ServiceSpec, SliceEndpoint};

const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
const DOOMED: &str = "ToBeDeletedByClusterAutoscaler";
/// Under policy Cluster any Node will do, and each costs every machine a health check.
const MAX_NODES: usize = 250;

pub struct Endpoints<'a> {
    pub nodes: &'a Objects<Node>,
    /// The Service's own.
    pub slices: Vec<Arc<Object<EndpointSlice>>>,
    /// The balancer's addresses on its networks. Empty until it has some.
    pub near: Vec<IpAddr>,
}

impl Endpoints<'_> {
    /// The ready endpoints or, if there are none, those that still serve while they stop, as kube-proxy has it.
    fn usable(&self) -> Vec<(&EndpointSlice, &SliceEndpoint)> {
        let all = self.slices.iter().flat_map(|slice| slice.body.endpoints.iter().map(|it| (&slice.body, it)));
        let (ready, others): (Vec<_>, Vec<_>) = all.partition(|(_, it)| it.conditions.ready != Some(false));
        let stopping =
            |it: &SliceEndpoint| it.conditions.serving != Some(false) && it.conditions.terminating == Some(true);
        if ready.is_empty() { others.into_iter().filter(|(_, it)| stopping(it)).collect() } else { ready }
    }

    pub fn pods(&self, service: &ServiceSpec, options: &Options, port: &ServicePort) -> Vec<Endpoint> {
        let socket = |(slice, endpoint): (&EndpointSlice, &SliceEndpoint)| {
            let port = slice.ports.iter().find(|it| it.name == port.name)?.port;
            Some((endpoint.addresses.first()?.parse::<IpAddr>().ok()?, port))
        };
        let sockets: BTreeSet<_> = self.usable().into_iter().filter_map(socket).collect();
        let wanted = sockets.into_iter().filter(|(address, _)| service.ip_families.iter().any(|it| is_of(address, it)));
        wanted.map(|(address, port)| endpoint(address, port, options)).collect()
    }

    pub fn nodes(&self, service: &Object<Service>, options: &Options) -> Vec<Endpoint> {
        let spec = &service.body.spec;
        let mut nodes: Vec<_> = if spec.external_traffic_policy == "Local" {
            let names: BTreeSet<_> = self.usable().into_iter().map(|(_, it)| &it.node_name).collect();
            names.into_iter().filter_map(|name| self.nodes.get(name)).collect()
        } else {
            self.nodes.values().collect()
        };
        nodes.retain(|node| is_eligible(node) && options.node_selector.matches(&node.meta.labels));
        if spec.external_traffic_policy != "Local" && nodes.len() > MAX_NODES {
            // Each Service has its own ranking, and a Node that comes or goes changes one member at most.
            let seed = stable_hash(&service.meta.uid);
            nodes.select_nth_unstable_by_key(MAX_NODES, |node| {
                (stable_hash(&node.meta.uid) ^ seed).wrapping_mul(seed | 1)
            });
            nodes.truncate(MAX_NODES);
        }
        let addresses =
            nodes.iter().flat_map(|node| spec.ip_families.iter().filter_map(|it| self.address(&node.body, it)));
        addresses.collect::<BTreeSet<_>>().into_iter().map(|address| endpoint(address, 0, options)).collect()
    }

    /// The Node's address on one of the balancer's networks, which is the one most like the balancer's own. Else its first.
    fn address(&self, node: &Node, family: &str) -> Option<IpAddr> {
        let likeness =
            |address: &IpAddr| self.near.iter().map(|near| shared_bits(near, address)).filter(|bits| *bits >= 8).max();
        node.addresses()
            .filter(|address| is_of(address, family))
            .min_by_key(|address| std::cmp::Reverse(likeness(address)))
    }
}

fn is_eligible(node: &Object<Node>) -> bool {
    let excluded = node.meta.labels.get(EXCLUDED).is_some_and(|value| parse_bool(value) != Ok(false));
    !(excluded || node.meta.deleting || node.body.spec.taints.iter().any(|taint| taint.key == DOOMED))
}

fn is_of(address: &IpAddr, family: &str) -> bool {
    address.is_ipv4() == (family == "IPv4")
}

fn shared_bits(a: &IpAddr, b: &IpAddr) -> u32 {
    match (a, b) {
        (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        _ => 0,
    }
}

fn endpoint(address: IpAddr, port: u32, options: &Options) -> Endpoint {
    Endpoint { address: address.to_string(), weight: None, network: options.endpoint_network.clone(), port }
}
