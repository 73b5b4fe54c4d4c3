//! One Firewall with 5,000 FirewallRules that cannot be merged, on the host cloud, through the gateway.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use fairlead_cloud::{Cloud, HostCloud, ObjectExt};
use fairlead_proto::Kind;
use fairlead_proto::internal::{Object, ObjectType};
use fairlead_proto::v1::{Allow, Firewall, FirewallRule, FirewallRuleSpec, Machine, WatchRequest};
use fairlead_rpc::{Replies, Watched};
use fairlead_tests::{PATIENCE, Stack, eventually};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::timeout;

use crate::report::{Target, figure, median, percentile, wanted};

const RULES: u16 = 5000;
const CHANGES: u16 = 200;
const BURST: u16 = 1000;
const CLIENTS: usize = 64;
const PROBE_INTERVAL: Duration = Duration::from_millis(1);

const WORLD: &str = "
{apiVersion: fairlead.dev/v1, kind: Network, metadata: {name: net}, spec: {cidrs: [198.18.7.0/24]}}
---
{apiVersion: fairlead.dev/v1, kind: Firewall, metadata: {name: web}, spec: {}}
---
{apiVersion: fairlead.dev/v1, kind: Machine, metadata: {name: client}, spec: {image: idle, ports: [{network: net}]}}
---
{apiVersion: fairlead.dev/v1, kind: Machine, metadata: {name: server},
 spec: {image: idle, firewalls: [web], ports: [{network: net}]}}
";

struct Bench {
    stack: Stack,
    group: String,
    events: Replies<Watched<FirewallRule>>,
}

pub async fn run(only: Option<&str>) -> anyhow::Result<()> {
    let stack = Stack::start().await;
    stack.apply_ready(WORLD).await;
    let group = stack.ready::<Firewall>("web").await.status.id;
    let events = stack.client.watch(&WatchRequest::default()).await?;
    let mut bench = Bench { stack, group, events };

    let began = Instant::now();
    bench.change(0..RULES, 10_000).await?;
    figure("5,000 new FirewallRules, all Ready", began.elapsed().as_secs_f64(), "s", Target::None);
    ensure!(bench.look().await?.security_group().rules.len() > RULES.into(), "the rules were merged");
    if wanted(only, "change") {
        bench.single_changes().await?;
    }
    if wanted(only, "burst") {
        bench.burst().await?;
    }
    if wanted(only, "resync") {
        bench.resync().await?;
    }
    if wanted(only, "drift") {
        bench.drift().await?;
    }
    Ok(())
}

/// Leaves a gap after each port.
fn port(index: u16, base: u16) -> u16 {
    base + 2 * index
}

impl Bench {
    async fn look(&self) -> anyhow::Result<Object> {
        let cloud = HostCloud(self.stack.direct("host"));
        cloud.get("dev", ObjectType::SecurityGroup, &self.group).await?.context("the group is gone")
    }

    /// Gives these rules new ports, and returns when all are Ready.
    async fn change(&mut self, indexes: std::ops::Range<u16>, base: u16) -> anyhow::Result<()> {
        let (client, events, mut left) = (&self.stack.client, &mut self.events, indexes.len());
        let apply = |index| {
            let (protocol, sources) = ("UDP".to_owned(), vec!["198.18.7.0/24".to_owned()]);
            let allow = vec![Allow { protocol, port: port(index, base).into(), sources, ..Allow::default() }];
            client.apply(FirewallRule::new(format!("rule-{index}"), FirewallRuleSpec { firewall: "web".into(), allow }))
        };
        let applied = stream::iter(indexes).map(apply).buffer_unordered(CLIENTS).try_for_each(async |_| Ok(()));
        let ready = async {
            while left > 0 {
                let event = events.try_next().await?;
                left -= usize::from(matches!(event, Some(Watched::Put(rule)) if rule.is_ready()));
            }
            Ok(())
        };
        timeout(PATIENCE, async { tokio::try_join!(applied, ready) }).await??;
        Ok(())
    }

    /// From before the Apply call until a datagram first arrives at the new port.
    async fn single_changes(&mut self) -> anyhow::Result<()> {
        let address: IpAddr = self.stack.ready::<Machine>("server").await.status.ports[0].addresses[0].parse()?;
        let (server, sender) = (self.stack.machine("server"), self.stack.machine("client").udp(([0; 4], 0).into()));
        let (mut open, mut ready) = (Vec::new(), Vec::new());
        for index in 0..CHANGES {
            let target = SocketAddr::new(address, port(index, 22_000));
            let (receiver, began) = (server.udp(target), Instant::now());
            let milliseconds = || began.elapsed().as_secs_f64() * 1e3;
            let probe = async {
                while timeout(PROBE_INTERVAL, receiver.recv(&mut [0])).await.is_err() {
                    ensure!(began.elapsed() < PATIENCE, "{target} never opened");
                    sender.send_to(b"?", target).await?;
                }
                open.push(milliseconds());
                Ok(())
            };
            let change = async { self.change(index..index + 1, 22_000).await.map(|()| ready.push(milliseconds())) };
            tokio::try_join!(probe, change)?;
        }
        figure("One change among 5,000: first packet on the new port, median", median(&open), "ms", Target::None);
        figure("  p99", percentile(&open, 0.99), "ms", Target::AtMost(100.0));
        figure("  old port closed too, and Ready seen, median", median(&ready), "ms", Target::None);
        figure("  p99", percentile(&ready, 0.99), "ms", Target::AtMost(100.0));
        Ok(())
    }

    async fn burst(&mut self) -> anyhow::Result<()> {
        let (before, began) = (self.look().await?.revision, Instant::now());
        self.change(RULES - BURST..RULES, 20_000).await?;
        figure("A burst of 1,000 changes, all Ready", began.elapsed().as_secs_f64() * 1e3, "ms", Target::None);
        figure("  writes to the cloud", (self.look().await?.revision - before) as f64, "", Target::AtMost(100.0));
        Ok(())
    }

    /// A new process remembers nothing, so its first pass is a full resync.
    async fn resync(&self) -> anyhow::Result<()> {
        let revisions = async || {
            let client = self.stack.client.patient(PATIENCE);
            let mut all: Vec<_> =
                client.list::<FirewallRule>("").await?.iter().map(|it| it.metadata.revision).collect();
            all.extend(client.list::<Firewall>("").await?.iter().map(|it| it.metadata.revision));
            anyhow::Ok((self.look().await?.revision, all))
        };
        let (group, resources) = revisions().await?;
        self.stack.restart("firewall").await;
        let metrics = format!("http://{}/metrics", self.stack.admin_address("firewall"));
        eventually("both Firewalls have had a pass", async || {
            let text = reqwest::get(&metrics).await?.text().await?;
            let counts = text.lines().filter(|line| line.starts_with("fairlead_reconcile_duration_seconds_count"));
            let passes: u64 = counts.filter_map(|line| line.rsplit(' ').next()?.parse::<u64>().ok()).sum();
            ensure!(passes >= 2 && text.contains("fairlead_queue_depth{kind=\"Firewall\"} 0"), "{passes} passes");
            Ok(())
        })
        .await;
        let (group_after, resources_after) = revisions().await?;
        let rewritten = resources.iter().zip(resources_after).filter(|(before, after)| *before != after).count();
        figure(
            "A resync with nothing to do: writes to the cloud",
            (group_after - group) as f64,
            "",
            Target::AtMost(0.0),
        );
        figure("  writes to the database", rewritten as f64, "", Target::AtMost(0.0));
        Ok(())
    }

    async fn drift(&self) -> anyhow::Result<()> {
        let (cloud, mut seconds) = (HostCloud(self.stack.direct("host")), Vec::new());
        for _ in 0..5 {
            let rules = self.look().await?.security_group().rules.clone();
            let began = Instant::now();
            cloud.remove_rules("dev", &self.group, &[rules[rules.len() / 2].id.clone()]).await?;
            let whole = async || {
                ensure!(self.look().await?.security_group().rules.len() == rules.len());
                Ok(())
            };
            eventually("the rule is back", whole).await;
            seconds.push(began.elapsed().as_secs_f64());
        }
        figure("A rule deleted in the cloud is back, worst of 5", percentile(&seconds, 1.0), "s", Target::None);
        Ok(())
    }
}
