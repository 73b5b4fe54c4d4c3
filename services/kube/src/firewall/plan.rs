//! Which ports of the Nodes must be open, and to whom. Nothing here does any I/O.

use std::collections::BTreeSet;

use fairlead_proto::v1::{Allow, FirewallSpec, FirewallTargets, LoadBalancer};
use ipnet::IpNet;

use crate::cache::{Object, Objects};
use crate::objects::{Ingress, Node, Service};

const CLASS_ANNOTATION: &str = "kubernetes.io/ingress.class";

/// It goes on the servers that the Nodes' provider ids name. A Node's name proves nothing.
pub fn firewall(cloud: &str, nodes: &Objects<Node>) -> FirewallSpec {
    let ids =
        nodes.values().filter_map(|node| node.body.spec.provider_id.strip_prefix("openstack://")?.split_once('/'));
    let servers: BTreeSet<_> = ids.map(|(_region, id)| id.to_owned()).filter(|id| !id.is_empty()).collect();
    FirewallSpec {
        cloud: cloud.to_owned(),
        // Groups add up, so one with open egress would undo the limits of a Node's others.
        limit_egress: true,
        targets: Some(FirewallTargets { servers: servers.into_iter().collect(), ports: Vec::new() }),
        allow: Vec::new(),
    }
}

/// Nothing for a balancer that reaches its pods directly, or that has no addresses yet.
pub fn for_balancer(LoadBalancer { spec, status, .. }: &LoadBalancer) -> Vec<Allow> {
    let own: Vec<_> =
        status.source_addresses.iter().filter(|it| !status.snat_addresses.contains(it)).cloned().collect();
    let check = spec.health_check.clone().unwrap_or_default();
    let (mut allow, mut checked) = (Vec::new(), BTreeSet::new());
    for listener in spec.listeners.iter().filter(|it| it.target_port != 0) {
        let sources = if listener.proxy_protocol.is_empty() { &status.snat_addresses } else { &own };
        allow.push(open(&listener.protocol, listener.target_port, sources, format!("port {}", listener.port)));
        match check.port {
            _ if check.protocol == "None" => {}
            0 if listener.protocol == "UDP" => {}
            0 => _ = checked.insert(listener.target_port),
            port => _ = checked.insert(port),
        }
    }
    allow.extend(checked.into_iter().map(|port| open("TCP", port, &own, "health checks".to_owned())));
    allow.retain(|it| !it.sources.is_empty());
    allow
}

pub fn class(ingress: &Object<Ingress>) -> &str {
    ingress.meta.annotations.get(CLASS_ANNOTATION).unwrap_or(&ingress.body.spec.ingress_class_name)
}

/// What to open, and why each other backend stays closed.
pub fn for_ingress(
    ingress: &Object<Ingress>,
    services: &Objects<Service>,
    sources: &[IpNet],
) -> (Vec<Allow>, Vec<String>) {
    let (mut ports, mut closed) = (BTreeSet::new(), Vec::new());
    for backend in ingress.body.backends().collect::<BTreeSet<_>>() {
        let Some(service) = services.get(&format!("{}/{}", ingress.meta.namespace, backend.name)) else {
            closed.push(format!("Service {} does not exist", backend.name));
            continue;
        };
        let spec = &service.body.spec;
        match spec.ports.iter().find(|port| backend.port.is(port)).filter(|port| port.node_port != 0) {
            Some(port) => ports.extend([port.node_port, spec.health_check_node_port]),
            None => closed.push(format!("Service {} has no node port for port {}", backend.name, backend.port)),
        }
    }
    ports.remove(&0);
    let sources: Vec<_> = sources.iter().map(IpNet::to_string).collect();
    let reason = format!("Ingress {:.200}", ingress.meta.name);
    (ports.into_iter().map(|port| open("TCP", port, &sources, reason.clone())).collect(), closed)
}

fn open(protocol: &str, port: u32, sources: &[String], description: String) -> Allow {
    Allow { protocol: protocol.to_owned(), port, sources: sources.to_vec(), description, ..Allow::default() }
}

#[cfg(test)]
mod tests {
    use fairlead_proto::v1::{HealthCheck, Listener, LoadBalancerSpec};

    use super::*;

    #[test]
    fn each_port_opens_only_to_the_addresses_that_will_use_it() {
        let listener = |protocol: &str, target_port, proxy: &str| Listener {
            protocol: protocol.into(),
            target_port,
            proxy_protocol: proxy.into(),
            ..Listener::default()
        };
        let listeners = vec![listener("TCP", 1, ""), listener("UDP", 2, ""), listener("TCP", 3, "v2")];
        let mut balancer = LoadBalancer::new("web", LoadBalancerSpec { listeners, ..LoadBalancerSpec::default() });
        assert_eq!(for_balancer(&balancer), []);

        balancer.status.source_addresses = vec!["snat".into(), "own".into()];
        balancer.status.snat_addresses = vec!["snat".into()];
        let traffic = "TCP 1 snat, UDP 2 snat, TCP 3 own";
        for (protocol, port, checks) in
            [("HTTP", 9, ", TCP 9 own"), ("TCP", 0, ", TCP 1 own, TCP 3 own"), ("None", 0, "")]
        {
            balancer.spec.health_check =
                Some(HealthCheck { protocol: protocol.into(), port, ..HealthCheck::default() });
            let rules = for_balancer(&balancer).into_iter();
            let rules: Vec<_> =
                rules.map(|it| format!("{} {} {}", it.protocol, it.port, it.sources.concat())).collect();
            assert_eq!(rules.join(", "), format!("{traffic}{checks}"));
        }
    }
}
