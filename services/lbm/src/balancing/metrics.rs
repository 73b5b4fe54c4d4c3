//! Balancers' health and traffic, read from their status. Each replica shows those that it leases.

use fairlead_proto::Kind;
use fairlead_proto::v1::{ListenerStatus, LoadBalancer};
use fairlead_rpc::telemetry::metrics::{Counter, Label, Readings, gauge, total};
use fairlead_store::{Key, Store};

pub static FAILOVERS: Counter = Counter::new("fairlead_failovers", "Changes of a group's active machine");

pub fn register(store: &Store) {
    let each = |read: fn(&LoadBalancer, Readings<'_>, &[Label])| {
        let store = store.clone();
        move |out: Readings<'_>| {
            for balancer in store.view().list::<LoadBalancer>("").filter(|it| store.leases(&Key::of(*it))) {
                let (project, name) = (balancer.project().to_owned(), balancer.name().to_owned());
                read(balancer, out, &[Label::new("project", project), Label::new("balancer", name)]);
            }
        }
    };
    let ready = each(|balancer, out, labels| out.observe(u8::from(balancer.is_ready()).into(), labels));
    gauge("fairlead_balancer_ready", "1 while the balancer is Ready", ready);
    let endpoints = each(|balancer, out, labels| {
        for (health, healthy) in [("healthy", true), ("unhealthy", false)] {
            let count = sum(balancer, |it| it.endpoints.iter().filter(|it| it.healthy() == healthy).count() as u64);
            out.observe(count, &[labels, &[Label::new("health", health)]].concat());
        }
    });
    gauge("fairlead_endpoints", "Endpoints, counted for each listener", endpoints);
    let connections = each(|balancer, out, labels| out.observe(sum(balancer, |it| it.connections), labels));
    total("fairlead_balancer_connections", "Connections and flows accepted", connections);
    let bytes =
        each(|balancer, out, labels| out.observe(sum(balancer, |it| it.bytes_in.saturating_add(it.bytes_out)), labels));
    total("fairlead_balancer_bytes", "Bytes carried, in both directions", bytes);
}

fn sum(balancer: &LoadBalancer, value: impl Fn(&ListenerStatus) -> u64) -> f64 {
    balancer.status.listeners.iter().map(|listener| value(listener) as f64).sum()
}
