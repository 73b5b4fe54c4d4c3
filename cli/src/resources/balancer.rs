//! What `describe` adds for a balancer: the path that traffic takes, and where it first breaks.

use fairlead_proto::balancing::{SERVING, unmet_stage};
use fairlead_proto::v1::{ListenerStatus, LoadBalancer, Machine, Network};
use fairlead_proto::{Kind, READY};
use fairlead_rpc::Client;

use super::describe::Details;
use crate::output;

pub async fn details(client: &Client, balancer: &LoadBalancer) -> Details {
    Details {
        cause: if balancer.is_ready() { None } else { cause(client, balancer).await },
        sections: vec![("Path", path(balancer))],
        covers: &["addresses", "frontendAddresses", "sourceAddresses", "machines", "listeners", "healthy", "group"],
    }
}

/// The first break on the way: a network, the cloud resources, a machine, then the endpoints.
async fn cause(client: &Client, balancer: &LoadBalancer) -> Option<String> {
    let (spec, status) = (&balancer.spec, &balancer.status);
    let networks = spec.default_network.iter().map(|it| &it.network);
    for name in networks.chain(spec.additional_networks.iter().map(|it| &it.network)) {
        if let Some(cause) = trouble::<Network>(client, name).await {
            return Some(cause);
        }
    }
    for machine in status.machines.iter().filter(|_| !balancer.is(SERVING)) {
        if let Some(cause) = trouble::<Machine>(client, &machine.name).await {
            return Some(cause);
        }
    }
    if let Some(stage) = unmet_stage(balancer) {
        return Some(stage.message.clone());
    }
    let dead = status.listeners.iter().find(|it| !it.endpoints.iter().any(|it| it.healthy == Some(true)))?;
    let listener = format!("{} port {}", dead.protocol, dead.port);
    Some(match dead.endpoints.first() {
        Some(first) => {
            format!("{listener} has no healthy endpoint; {}: {}", socket(&first.address, first.port), first.reason)
        }
        None => format!("{listener} has no endpoint"),
    })
}

/// Why a resource is not Ready. One that cannot be read explains nothing.
async fn trouble<K: Kind>(client: &Client, name: &str) -> Option<String> {
    let resource = client.get::<K>(name).await.ok()??;
    let ready = resource.condition(READY).filter(|ready| !ready.is_true())?;
    Some(format!("{} {name:?} is not Ready: {}", K::KIND, ready.message))
}

fn path(balancer: &LoadBalancer) -> String {
    let (spec, status) = (&balancer.spec, &balancer.status);
    let or = |items: &[String], none: &str| if items.is_empty() { none.to_owned() } else { items.join(", ") };
    let network = spec.default_network.as_ref().map_or("", |it| &it.network);
    let mut rows = vec![vec!["clients".to_owned(), or(&spec.source_ranges, "everyone")]];
    let mut step = |name: &str, text: String| rows.push(vec![format!("→ {name}"), text]);
    if !status.frontend_addresses.is_empty() && status.addresses != status.frontend_addresses {
        step("public", or(&status.addresses, "no address yet"));
    }
    step("frontend", format!("{} on {network}", or(&status.frontend_addresses, "no address yet")));
    let machines = status.machines.iter().map(|machine| {
        let role = if machine.active == Some(true) { "active" } else { "standby" };
        format!("{} ({role}{})", machine.name, if machine.current { "" } else { ", not up to date" })
    });
    step("machines", or(&machines.collect::<Vec<_>>(), "none yet"));
    step("sent from", or(&status.source_addresses, "no address yet"));
    let listeners = status.listeners.iter().map(listener);
    [output::table(&rows)].into_iter().chain(listeners).collect::<Vec<_>>().join("\n")
}

fn listener(listener: &ListenerStatus) -> String {
    let ListenerStatus { protocol, port, connections, bytes_in, bytes_out, .. } = listener;
    let row = |it: &fairlead_proto::v1::EndpointStatus| {
        let health = if it.healthy == Some(true) { "healthy" } else { "unhealthy" };
        let name = format!("    → {}", socket(&it.address, it.port));
        vec![name, health.to_owned(), format!("weight {}", it.weight), it.reason.clone()]
    };
    let endpoints = match listener.endpoints.iter().map(row).collect::<Vec<_>>() {
        rows if rows.is_empty() => "    no endpoint".to_owned(),
        rows => output::table(&rows),
    };
    format!("→ {protocol} port {port}: {connections} connections, {bytes_in} bytes in, {bytes_out} out\n{endpoints}")
}

fn socket(address: &str, port: u32) -> String {
    if address.contains(':') { format!("[{address}]:{port}") } else { format!("{address}:{port}") }
}
