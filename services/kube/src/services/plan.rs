//! From a Service to its balancer and back to its status. Nothing here does any I/O.

use fairlead_proto::balancing::{SERVING, unmet_stage};
use fairlead_proto::v1::{AdditionalNetwork, HealthCheck, Listener, LoadBalancer, LoadBalancerSpec};
use fairlead_proto::{Error, Kind, Result};
use serde_json::{Value, json};

use super::annotations::parse_bool;
use super::endpoints::Endpoints;
use super::options::{Options, ServiceArgs};
use crate::cache::Object;
use crate::custom::FINALIZER;
use crate::fairlead::ClusterId;
use crate::objects::{Service, ServicePort, ServiceSpec};

const CLASS: &str = "fairlead.dev/lb";
const KUBE_PROXY_PORT: u32 = 10256;
/// No packet comes from here. An empty list would admit everyone.
pub const NOBODY: &str = "0.0.0.0/32";

#[derive(Debug, PartialEq)]
pub enum Claim {
    Ours,
    /// It would be ours, but for this sign of another controller.
    Taken(String),
    NotOurs,
}

/// `built` says that a balancer exists for this very Service.
pub fn claim(args: &ServiceArgs, service: &Object<Service>, built: bool) -> Claim {
    let (meta, spec) = (&service.meta, &service.body.spec);
    let adopt = meta.annotations.get("fairlead.dev/adopt").map(|value| parse_bool(value.trim()));
    let held = built || meta.has_finalizer(FINALIZER);
    // A slip of the pen, or of the operator's flags, must not take a balancer away.
    let adopted = adopt.clone().is_some_and(|adopt| adopt.unwrap_or(held));
    let in_class = spec.load_balancer_class.as_deref().map_or(args.default_class || held, |class| class == CLASS);
    if meta.deleting || spec.r#type != "LoadBalancer" || !(adopted || in_class) {
        return Claim::NotOurs;
    }
    if adopted {
        return Claim::Ours;
    }
    let balances = |finalizer: &&String| {
        let known = ["load-balancer", "loadbalancer", "yawol"].iter().any(|word| finalizer.contains(word));
        *finalizer != FINALIZER && (known || spec.load_balancer_class.is_none())
    };
    match (meta.finalizers.iter().find(balances), service.body.status.load_balancer.ingress.first()) {
        (Some(_), _) if adopt == Some(Ok(false)) => Claim::NotOurs,
        _ if held => Claim::Ours,
        (Some(finalizer), _) => Claim::Taken(format!("the finalizer {finalizer}")),
        (None, Some(_)) => Claim::Taken("an address".to_owned()),
        (None, None) => Claim::Ours,
    }
}

/// The floating IP to take over from another controller, if there is one.
pub fn to_adopt(service: &Service, options: &Options, stored: Option<&LoadBalancer>) -> Result<Option<String>> {
    if let Some(stored) = stored {
        let adopted = stored.spec.default_network.as_ref().filter(|it| it.adopt_floating_ip && !options.internal);
        let kept = |ip: &String| options.network.floating_ip.is_empty() || *ip == options.network.floating_ip;
        return Ok(adopted.map(|it| it.floating_ip.clone()).filter(kept));
    }
    let ingress = &service.status.load_balancer.ingress;
    if !options.adopt || options.internal || ingress.is_empty() {
        return Ok(None);
    }
    let published = ingress.iter().filter_map(|it| it["ip"].as_str()).find(|ip| !ip.contains(':'));
    match published.unwrap_or(&options.network.floating_ip) {
        "" => Err(Error::blocked("NoAddress", "its status shows no IPv4 address: name it in fairlead.dev/floating-ip")),
        address => Ok(Some(address.to_owned())),
    }
}

pub fn is_supported(port: &ServicePort) -> bool {
    port.protocol != "SCTP"
}

pub fn spec(
    id: &ClusterId,
    args: &ServiceArgs,
    service: &Object<Service>,
    options: &Options,
    adopt: Option<String>,
    backends: &Endpoints,
) -> LoadBalancerSpec {
    let (given, mut spec, mut network) = (&service.body.spec, options.spec.clone(), options.network.clone());
    if let Some(address) = adopt {
        (network.floating_ip, network.adopt_floating_ip) = (address, true);
    }
    if options.internal {
        network.floating_ip.clear();
    }
    if options.internal || !network.floating_ip.is_empty() {
        network.floating_network.clear();
    }
    if given.ip_family_policy != "PreferDualStack" || given.ip_families.len() < 2 {
        network.families.clone_from(&given.ip_families);
    }
    let attached =
        |name: &String| *name == network.network || spec.additional_networks.iter().any(|it| it.network == *name);
    if let Some(nodes) = args.network.clone().filter(|name| !options.skip_cluster_network && !attached(name)) {
        spec.additional_networks.push(AdditionalNetwork { network: nodes, subnet: String::new() });
    }
    spec.additional_networks.retain(|it| it.network != network.network);
    spec.default_network = Some(network);

    spec.share = match spec.share.as_str() {
        _ if options.dedicated => String::new(),
        "" => id.to_string(),
        key => id.name(&[key]),
    };
    if !spec.shared_address.is_empty() {
        spec.shared_address = id.name(&[&service.meta.namespace, &spec.shared_address]);
    }
    if given.session_affinity == "ClientIP" {
        spec.affinity.clone_from(&given.session_affinity);
    }

    let to_nodes = uses_node_ports(given);
    let listener = |port: &ServicePort| {
        let tcp = port.protocol == "TCP";
        let proxied =
            tcp && (options.proxy_protocol_ports.is_empty() || options.proxy_protocol_ports.contains(&port.port));
        Listener {
            protocol: port.protocol.clone(),
            port: port.port,
            target_port: if to_nodes { port.node_port } else { 0 },
            proxy_protocol: if proxied { options.proxy_protocol.clone() } else { String::new() },
            idle_timeout_seconds: if tcp { options.tcp_idle_seconds } else { options.udp_idle_seconds },
            health_check: None,
            endpoints: if to_nodes { Vec::new() } else { backends.pods(given, options, port) },
        }
    };
    spec.listeners = given.ports.iter().filter(|port| is_supported(port)).map(listener).collect();
    if to_nodes {
        spec.endpoints = backends.nodes(service, options);
    }
    spec.health_check = Some(check(given, &options.check));
    spec
}

pub fn uses_node_ports(service: &ServiceSpec) -> bool {
    service.ports.iter().all(|port| port.node_port != 0)
}

/// Nodes are checked by asking kube-proxy, unless annotations describe another check.
fn check(service: &ServiceSpec, asked: &HealthCheck) -> HealthCheck {
    let mut check = asked.clone();
    if uses_node_ports(service) && check.protocol.is_empty() && check.path.is_empty() {
        let local = service.health_check_node_port != 0;
        (check.protocol, check.path) = ("HTTP".to_owned(), "/healthz".to_owned());
        if check.port == 0 {
            check.port = if local { service.health_check_node_port } else { KUBE_PROXY_PORT };
        }
        if local && check.weight_header.is_empty() {
            "X-Load-Balancing-Endpoint-Weight".clone_into(&mut check.weight_header);
        }
    }
    check
}

/// The stored spec with only the restrictions of `wanted`. They must hold even when other edits are refused.
pub fn restricted(stored: &LoadBalancerSpec, wanted: &LoadBalancerSpec, options: &Options) -> LoadBalancerSpec {
    let mut spec = LoadBalancerSpec { source_ranges: wanted.source_ranges.clone(), ..stored.clone() };
    if let Some(network) = spec.default_network.as_mut().filter(|_| options.internal) {
        (network.floating_network, network.floating_ip, network.adopt_floating_ip) = Default::default();
    }
    spec
}

/// The same, and also the ports and endpoints, so that traffic follows the pods while options are refused.
pub fn rerouted(stored: &LoadBalancerSpec, wanted: &LoadBalancerSpec, options: &Options) -> LoadBalancerSpec {
    let mut spec = restricted(stored, wanted, options);
    (spec.listeners, spec.endpoints) = (wanted.listeners.clone(), wanted.endpoints.clone());
    for new in &mut spec.listeners {
        if let Some(old) = stored.listeners.iter().find(|old| (old.port, &old.protocol) == (new.port, &new.protocol)) {
            (new.proxy_protocol, new.idle_timeout_seconds) = (old.proxy_protocol.clone(), old.idle_timeout_seconds);
        }
    }
    if let Some((old, new)) = spec.health_check.as_mut().zip(wanted.health_check.as_ref()) {
        old.port = new.port;
    }
    spec
}

/// What `status.loadBalancer.ingress` should be.
pub fn ingress(service: &ServiceSpec, options: &Options, balancer: &LoadBalancer) -> Vec<Value> {
    let port = |port: &ServicePort| {
        let mut status = json!({"port": port.port, "protocol": port.protocol});
        if !balancer.spec.listeners.iter().any(|it| (it.port, &it.protocol) == (port.port, &port.protocol)) {
            status["error"] =
                json!(if is_supported(port) { "fairlead.dev/Refused" } else { "fairlead.dev/UnsupportedProtocol" });
        }
        status
    };
    let ports: Vec<_> = service.ports.iter().map(port).collect();
    if !options.hostname.is_empty() {
        return vec![json!({"hostname": options.hostname, "ports": ports})];
    }
    // Without `Proxy`, kube-proxy would answer for the address itself, and clients in the cluster bypass the balancer.
    balancer.status.addresses.iter().map(|ip| json!({"ip": ip, "ipMode": "Proxy", "ports": ports})).collect()
}

/// Once it serves. The address of a Service that is being adopted stays until the new one can stand in for it.
pub fn may_publish(service: &Service, options: &Options, balancer: &LoadBalancer) -> bool {
    let (status, published) = (&balancer.status, &service.status.load_balancer.ingress);
    let is_ours = |it: &Value| status.addresses.iter().any(|ip| it["ip"] == *ip) || it["hostname"] == options.hostname;
    let replaces = options.adopt && !published.iter().all(is_ours);
    balancer.is(SERVING) && !status.addresses.is_empty() && (!replaces || balancer.is_ready())
}

/// What keeps the balancer from serving, unless that is merely work under way.
pub fn trouble(balancer: &LoadBalancer) -> Option<&str> {
    const UNDER_WAY: [&str; 4] = ["Pending", "Waiting", "Unavailable", "AdoptionWaits"];
    let stage = unmet_stage(balancer)?;
    (!UNDER_WAY.contains(&stage.reason.as_str())).then_some(&stage.message)
}
