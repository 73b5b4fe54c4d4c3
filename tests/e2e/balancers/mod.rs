//! Balancers on the host cloud, with real packets.

mod capacity;
mod controls;
mod health;
mod identity;
mod late;
mod listeners;
mod networks;
mod proxy;
mod sharing;

use std::collections::BTreeMap;
use std::net::SocketAddr;

use fairlead_proto::v1::{LoadBalancer, Machine};
use fairlead_tests::{HostMachine, Stack, manifest};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

const WEB_1: &str = "198.18.2.11";
const WEB_2: &str = "198.18.2.12";
const CLIENT: &str = "198.18.1.200";
const OPEN: &str = "{allow: [{protocol: any, sources: [any]}]}";

fn machine(name: &str, image: &str, network: &str, addresses: &str) -> String {
    let spec =
        format!("{{image: {image}, firewalls: [open], ports: [{{network: {network}, addresses: [{addresses}]}}]}}");
    manifest("Machine", name, &spec)
}

/// A balancer on `front` that also has `back`. `rest` is more of its spec.
fn balancer(name: &str, rest: &str) -> String {
    let spec = format!("{{defaultNetwork: {{network: front}}, additionalNetworks: [{{network: back}}], {rest}}}");
    manifest("LoadBalancer", name, &spec)
}

/// The part of a spec that sends TCP port 80 to these endpoints' echo.
fn web(endpoints: &[&str]) -> String {
    let endpoints: Vec<_> = endpoints.iter().map(|address| format!("{{address: '{address}'}}")).collect();
    format!("listeners: [{{port: 80, targetPort: 8080}}], endpoints: [{}]", endpoints.join(", "))
}

/// A client on the network `front`, and two echo machines on `back`, all dual stack.
async fn scene(stack: &Stack) -> HostMachine {
    let manifests = [
        manifest("Network", "front", "{cidrs: [198.18.1.0/24, 'fd00:1::/64']}"),
        manifest("Network", "back", "{cidrs: [198.18.2.0/24, 'fd00:2::/64']}"),
        manifest("Firewall", "open", OPEN),
        machine("client", "idle", "front", &format!("{CLIENT}, 'fd00:1::200'")),
        machine("web-1", "echo", "back", &format!("{WEB_1}, 'fd00:2::11'")),
        machine("web-2", "echo", "back", &format!("{WEB_2}, 'fd00:2::12'")),
    ];
    stack.apply_ready(&manifests.concat()).await;
    stack.machine("client")
}

/// Applies a balancer, and waits until every endpoint is healthy.
async fn serve(stack: &Stack, name: &str, rest: &str) -> LoadBalancer {
    stack.apply_ready(&balancer(name, rest)).await;
    all_healthy(stack, name).await
}

async fn all_healthy(stack: &Stack, name: &str) -> LoadBalancer {
    let healthy = |it: &LoadBalancer| it.status.listeners.iter().flat_map(|it| &it.endpoints).all(|it| it.healthy());
    stack.wait_until(name, "all endpoints are healthy", healthy).await
}

fn at(balancer: &LoadBalancer, port: u16) -> SocketAddr {
    SocketAddr::new(balancer.status.addresses[0].parse().unwrap(), port)
}

fn active(balancer: &LoadBalancer) -> &str {
    &balancer.status.machines.iter().find(|machine| machine.active()).expect("a machine is active").name
}

fn machines_of(balancer: &LoadBalancer) -> Vec<&str> {
    balancer.status.machines.iter().map(|machine| machine.name.as_str()).collect()
}

async fn machine_count(stack: &Stack) -> usize {
    stack.client.list::<Machine>("").await.unwrap().len()
}

/// The machine that an echo line names.
fn name_in(reply: &str) -> String {
    reply.split(' ').next().unwrap().to_owned()
}

/// How often each backend answers `count` new connections.
async fn spread(client: &HostMachine, address: SocketAddr, count: usize) -> BTreeMap<String, usize> {
    let mut answers = BTreeMap::new();
    for _ in 0..count {
        *answers.entry(name_in(&client.get(address).await.unwrap())).or_default() += 1;
    }
    answers
}

async fn answerers(client: &HostMachine, address: SocketAddr) -> Vec<String> {
    spread(client, address, 40).await.into_keys().collect()
}

/// A kept-alive connection to an echo machine.
struct Connection(BufReader<TcpStream>);

impl Connection {
    async fn open(client: &HostMachine, address: SocketAddr) -> Self {
        Self(BufReader::new(client.connect(address).await.unwrap()))
    }

    async fn answerer(&mut self) -> String {
        let exchange = async {
            self.0.write_all(b"GET / HTTP/1.1\r\nHost: test\r\n\r\n").await.unwrap();
            let mut lines = (&mut self.0).lines();
            while !lines.next_line().await.unwrap().expect("the connection is open").is_empty() {}
            name_in(&lines.next_line().await.unwrap().unwrap())
        };
        tokio::time::timeout(fairlead_tests::PATIENCE, exchange).await.expect("the connection is alive")
    }
}
