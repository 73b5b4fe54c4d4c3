//! What the control plane is told of the balancers.

use fairlead_proto::v1::{BalancerReport, EndpointStatus, ListenerStatus};

use crate::config::{Balancer, Endpoint, Group, Listener};
use crate::decision::{Decision, obstacle, weigh};
use crate::health::{Health, Verdict};
use crate::rules::Counters;

pub fn balancers(decision: &Decision, health: &Health, counters: &Counters) -> Vec<BalancerReport> {
    let listener = |balancer: &Balancer, listener: &Listener| {
        let counts = || balancer.addresses.iter().filter_map(|address| counters.get(&listener.on(*address)));
        ListenerStatus {
            protocol: listener.protocol.to_string().to_uppercase(),
            port: listener.port.into(),
            endpoints: listener
                .endpoints
                .iter()
                .map(|it| endpoint(&decision.config.group, listener, it, health))
                .collect(),
            connections: counts().map(|counts| counts.connections).sum(),
            bytes_in: counts().map(|counts| counts.bytes_in).sum(),
            bytes_out: counts().map(|counts| counts.bytes_out).sum(),
        }
    };
    let balancer = |balancer: &Balancer| BalancerReport {
        name: balancer.name.clone(),
        digest: if decision.frontends(balancer).any(|(.., choice)| choice.waiting) { 0 } else { balancer.digest },
        listeners: balancer.listeners.iter().map(|it| listener(balancer, it)).collect(),
    };
    decision.config.balancers.iter().map(balancer).collect()
}

fn endpoint(group: &Group, listener: &Listener, endpoint: &Endpoint, health: &Health) -> EndpointStatus {
    let Endpoint { target, weight } = *endpoint;
    let (healthy, reason, weight) =
        match (obstacle(group, listener, target), health.verdict(target, listener.check.as_ref())) {
            (Some(obstacle), _) => (Some(false), obstacle.to_owned(), 0),
            (None, Verdict::Unknown) => (None, "not checked yet".to_owned(), 0),
            (None, Verdict::Failed(failure)) => (Some(false), failure.reason, 0),
            (None, Verdict::Healthy(asked)) => (Some(true), String::new(), weigh(weight, asked)),
        };
    EndpointStatus {
        address: target.address.ip().to_string(),
        port: target.address.port().into(),
        healthy,
        reason,
        weight,
    }
}
