//! How soon a change to a balancer shows in real packets, among few balancers and among many.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use fairlead_proto::Kind;
use fairlead_proto::v1::{
    AdditionalNetwork, DefaultNetwork, Endpoint, Listener, LoadBalancer, LoadBalancerSpec, WatchRequest,
};
use fairlead_rpc::Watched;
use fairlead_tests::usage::{cpu_time, resident_mib};
use fairlead_tests::{HostMachine, PATIENCE, Stack, eventually_within};
use futures::{StreamExt, TryStreamExt};

use crate::report::{Target, figure, median, milliseconds, percentile, wanted};

const BACKENDS: [(&str, &str); 2] = [("web-1", "198.19.0.11"), ("web-2", "198.19.0.12")];
/// How many single-stack balancers fit a group.
const GROUP: usize = 9;

const SCENE: &str = "
{apiVersion: fairlead.dev/v1, kind: Network, metadata: {name: front}, spec: {cidrs: [198.18.0.0/16]}}
---
{apiVersion: fairlead.dev/v1, kind: Network, metadata: {name: back}, spec: {cidrs: [198.19.0.0/16]}}
---
{apiVersion: fairlead.dev/v1, kind: Firewall, metadata: {name: web}, spec: {allow: [{protocol: TCP, port: 8080, sources: [any]}]}}
---
{apiVersion: fairlead.dev/v1, kind: Machine, metadata: {name: client}, spec: {image: idle, ports: [{network: front}]}}
---
{apiVersion: fairlead.dev/v1, kind: Machine, metadata: {name: web-1},
 spec: {image: echo, firewalls: [web], ports: [{network: back, addresses: [198.19.0.11]}]}}
---
{apiVersion: fairlead.dev/v1, kind: Machine, metadata: {name: web-2},
 spec: {image: echo, firewalls: [web], ports: [{network: back, addresses: [198.19.0.12]}]}}
";

pub async fn run(only: Option<&str>) -> anyhow::Result<()> {
    if wanted(only, "changes") {
        changes(&Scene::start().await).await?;
    }
    if wanted(only, "idle") {
        idle(&Scene::start().await).await?;
    }
    if wanted(only, "width") {
        width(&Scene::start().await).await?;
    }
    Ok(())
}

async fn changes(scene: &Scene) -> anyhow::Result<()> {
    let dedicated = scene.create("first").await?;
    figure("a balancer on new machines, until it serves", dedicated, "ms", Target::None);
    scene.stack.ready::<LoadBalancer>("first").await;

    let changes = scene.swap_endpoints("first", 300).await?;
    figure("an endpoint change in force, median", median(&changes), "ms", Target::None);
    figure("an endpoint change in force, p99", percentile(&changes, 0.99), "ms", Target::AtMost(100.0));

    let mut creations = Vec::new();
    for round in 0..4 {
        let names: Vec<_> = (1..GROUP).map(|index| format!("lb-{round}-{index}")).collect();
        for name in &names {
            creations.push(scene.create(name).await?);
            scene.stack.ready::<LoadBalancer>(name).await;
        }
        for name in &names {
            scene.stack.client.delete::<LoadBalancer>(name, "").await?;
            scene.stack.gone::<LoadBalancer>(name).await;
        }
    }
    figure("a new shared balancer serving, median", median(&creations), "ms", Target::AtMost(250.0));
    figure("a new shared balancer serving, slowest", percentile(&creations, 1.0), "ms", Target::None);
    Ok(())
}

async fn idle(scene: &Scene) -> anyhow::Result<()> {
    const SPAN: Duration = Duration::from_secs(15);
    scene.create("web").await?;
    scene.stack.ready::<LoadBalancer>("web").await;
    let services: Vec<_> = scene.stack.processes().into_iter().filter(|name| *name != "postgres").collect();
    let mut pids: Vec<u32> = scene.stack.processes().iter().map(|name| scene.stack.pid(name)).collect();
    let postgres = scene.stack.pid("postgres");
    let backends = std::fs::read_to_string(format!("/proc/{postgres}/task/{postgres}/children"))?;
    pids.extend(backends.split_whitespace().filter_map(|pid| pid.parse::<u32>().ok()));

    let busy = || pids.iter().filter_map(|pid| cpu_time(*pid).ok()).sum::<Duration>();
    let before = busy();
    tokio::time::sleep(SPAN).await;
    let share = 100.0 * busy().saturating_sub(before).as_secs_f64() / SPAN.as_secs_f64();
    figure("the services and Postgres, idle", share, "% core", Target::AtMost(2.0));
    for service in services {
        figure(&format!("{service}, resident"), resident_mib(scene.stack.pid(service))?, "MiB", Target::AtMost(30.0));
    }
    Ok(())
}

async fn width(scene: &Scene) -> anyhow::Result<()> {
    let mut medians = Vec::new();
    for (from, count) in [(0, 10), (10, 100), (100, 1000)] {
        let started = Instant::now();
        let applies = futures::stream::iter(from..count)
            .map(|index| scene.stack.client.apply(balancer(&format!("lb-{index}"), 0)));
        applies.buffer_unordered(16).try_for_each(async |_| Ok(())).await?;
        eventually_within(Duration::from_secs(300), "all are Ready", async || {
            let balancers = scene.stack.client.list::<LoadBalancer>("").await?;
            let waiting = balancers.iter().find(|it| !it.is_ready());
            waiting.map_or(Ok(()), |it| Err(anyhow::anyhow!("{}: {:?}", it.name(), it.condition("Ready"))))
        })
        .await;
        let each = milliseconds(started) / f64::from(count - from);
        figure(&format!("growing to {count} balancers, for each"), each, "ms", Target::None);
        medians.push(median(&scene.swap_endpoints("lb-0", 60).await?));
        figure(&format!("an endpoint change among {count}, median"), medians[medians.len() - 1], "ms", Target::None);
    }
    figure("one change among 1,000, against among 10", medians[2] / medians[0], "×", Target::AtMost(1.5));
    let quiet = scene.alone("lb-0").await?;
    figure("  with the other groups' agents frozen", quiet / medians[0], "×", Target::AtMost(1.5));
    figure("lbm with 1,000 balancers, resident", resident_mib(scene.stack.pid("lbm"))?, "MiB", Target::None);
    Ok(())
}

struct Scene {
    stack: Stack,
    client: HostMachine,
}

impl Scene {
    async fn start() -> Self {
        let stack = Stack::start().await;
        stack.apply_ready(SCENE).await;
        Self { client: stack.machine("client"), stack }
    }

    /// Milliseconds from the Apply call to the first answer through the new address.
    async fn create(&self, name: &str) -> anyhow::Result<f64> {
        let request = WatchRequest { name: name.to_owned(), ..WatchRequest::default() };
        let mut events = self.stack.client.watch::<LoadBalancer>(&request).await?;
        let started = Instant::now();
        self.stack.client.apply(balancer(name, 0)).await?;
        loop {
            let event = tokio::time::timeout(PATIENCE, events.next()).await?.context("the watch ended")??;
            if let Watched::Put(balancer) = event
                && balancer.is("Serving")
            {
                self.until_answered_by(address(&balancer)?, BACKENDS[0].0).await?;
                return Ok(milliseconds(started));
            }
        }
    }

    /// Milliseconds from each Apply call to the first answer of the new, only endpoint. Its first check is included.
    async fn swap_endpoints(&self, name: &str, count: usize) -> anyhow::Result<Vec<f64>> {
        let mut samples = Vec::new();
        for round in 1..=count {
            let started = Instant::now();
            let applied = self.stack.client.apply(balancer(name, round % 2)).await?;
            self.until_answered_by(address(&applied)?, BACKENDS[round % 2].0).await?;
            samples.push(milliseconds(started));
            self.stack.ready::<LoadBalancer>(name).await;
        }
        Ok(samples)
    }

    /// The median change, when no other group's machines take the cores. On a real cloud they have their own.
    async fn alone(&self, name: &str) -> anyhow::Result<f64> {
        let own = self.stack.ready::<LoadBalancer>(name).await.status.group;
        let mut others = self.stack.client.list::<LoadBalancer>("").await?;
        others.retain(|it| it.status.group != own);
        let others: BTreeSet<_> = others.iter().flat_map(|it| &it.status.machines).map(|it| &it.name).collect();
        others.into_iter().for_each(|machine| self.stack.machine(machine).freeze_agent(true));
        Ok(median(&self.swap_endpoints(name, 60).await?))
    }

    async fn until_answered_by(&self, address: SocketAddr, backend: &str) -> anyhow::Result<()> {
        let started = Instant::now();
        while !self.client.get(address).await.is_ok_and(|reply| reply.starts_with(backend)) {
            ensure!(started.elapsed() < PATIENCE, "{backend} does not answer at {address}");
            tokio::time::sleep(Duration::from_micros(500)).await;
        }
        Ok(())
    }
}

fn balancer(name: &str, backend: usize) -> LoadBalancer {
    let spec = LoadBalancerSpec {
        share: "edge".to_owned(),
        default_network: Some(DefaultNetwork { network: "front".to_owned(), ..DefaultNetwork::default() }),
        additional_networks: vec![AdditionalNetwork { network: "back".to_owned(), ..AdditionalNetwork::default() }],
        listeners: vec![Listener { port: 80, target_port: 8080, ..Listener::default() }],
        endpoints: vec![Endpoint { address: BACKENDS[backend].1.to_owned(), ..Endpoint::default() }],
        ..LoadBalancerSpec::default()
    };
    LoadBalancer::new(name, spec)
}

fn address(balancer: &LoadBalancer) -> anyhow::Result<SocketAddr> {
    Ok(SocketAddr::new(balancer.status.addresses.first().context("it has no address")?.parse()?, 80))
}
