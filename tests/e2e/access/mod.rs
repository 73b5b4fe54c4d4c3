//! The gateway, and what every service tells about itself.

mod clients;
mod inputs;
mod limits;
mod operations;
mod roles;
mod telemetry;
mod tokens;

use fairlead_proto::v1::{AddressPool, AddressPoolSpec, Allocation, AllocationSpec, PoolRange, WatchRequest};
use fairlead_proto::{DESCRIPTORS, Error, Kind};
use fairlead_rpc::{Client, Replies, Watched};
use fairlead_tests::{PATIENCE, Stack};
use futures::StreamExt;
use prost_reflect::MethodDescriptor;
use serde_json::Value;

fn pool(name: &str) -> AddressPool {
    let ipv4 = Some(PoolRange { cidr: "10.0.0.0/8".to_owned(), host_bits: 0 });
    AddressPool::new(name, AddressPoolSpec { ipv4, ..AddressPoolSpec::default() })
}

fn allocation(name: &str, pool: &str) -> Allocation {
    Allocation::new(name, AllocationSpec { pool: pool.to_owned(), ..AllocationSpec::default() })
}

fn methods(package: &str) -> Vec<MethodDescriptor> {
    let services = DESCRIPTORS.services().filter(|service| service.package_name() == package);
    services.flat_map(|service| Vec::from_iter(service.methods())).collect()
}

fn path(method: &MethodDescriptor) -> http::uri::PathAndQuery {
    format!("/{}/{}", method.parent_service().full_name(), method.name()).parse().unwrap()
}

/// A watch that is past its snapshot.
async fn synced_watch<K: Kind>(client: &Client) -> Replies<Watched<K>> {
    let mut watch = client.watch::<K>(&WatchRequest::default()).await.unwrap();
    while !matches!(watch.next().await.unwrap().unwrap(), Watched::Synced) {}
    watch
}

/// The error that a watch ends with.
async fn end_of<K>(watch: Replies<Watched<K>>) -> Error {
    let mut errors = watch.filter_map(|event| std::future::ready(event.err()));
    tokio::time::timeout(PATIENCE, errors.next()).await.expect("the watch ends").expect("with an error")
}

fn audit_log(stack: &Stack) -> Vec<Value> {
    let log = stack.log("gateway");
    log.lines()
        .filter_map(|line| serde_json::from_str(line).ok())
        .filter(|line: &Value| line["audit"].is_string())
        .collect()
}
