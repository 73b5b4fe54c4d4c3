//! Allocations through the gateway, beside a bare INSERT on the same Postgres and beside our own rate when empty.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::Context;
use fairlead_proto::v1::{Allocation, LabelRequirement, PoolSelector, PoolSelectorTerm};
use fairlead_rpc::tls::Dialer;
use fairlead_rpc::{Channel, Client};
use fairlead_tests::addresses::{batch, from_pool, import, pool};
use fairlead_tests::{PATIENCE, Stack, run as execute};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::process::Command;

use crate::report::{Target, figure, median, ratio, wanted};

const CLIENTS: usize = 64;
const BATCH: usize = 100;
const ROUNDS: usize = 5;
const SLICE: Duration = Duration::from_secs(1);
const MILLION: u32 = 1_000_000;
const POOLS: u64 = 1000;

pub async fn run(only: Option<&str>) -> anyhow::Result<()> {
    if wanted(only, "insert") {
        beside_insert().await?;
    }
    if wanted(only, "replicas") {
        let two = Site::start(2).await?;
        beside_empty("two replicas", &two, |name, _| from_pool(name, "wide")).await?;
    }
    if wanted(only, "pools") {
        many_pools().await?;
    }
    if wanted(only, "million") {
        million().await?;
    }
    Ok(())
}

/// Makes an allocation from a name and a number that no other has.
type Make = fn(String, u64) -> Allocation;

/// A stack with the pool `wide`, and clients that each have a TLS connection of their own.
struct Site {
    stack: Stack,
    clients: Vec<Client>,
    serial: Arc<AtomicU64>,
}

impl Site {
    async fn start(replicas: u16) -> anyhow::Result<Self> {
        let stack = Stack::builder().replicas(replicas).start().await;
        stack.client.apply(pool("wide", &[("10.0.0.0/8", 0)])).await?;
        let gateways: Vec<_> = stack.processes().into_iter().filter(|name| name.starts_with("gateway")).collect();
        let mut clients = Vec::new();
        for gateway in gateways.iter().cycle().take(CLIENTS) {
            let dialer = Dialer::trusting(stack.secrets().ca_pem()?.into_bytes(), None)?;
            let client = Client::new(Channel::new(&stack.address(gateway), dialer)).with_token(&stack.token)?;
            client.patient(PATIENCE).get::<Allocation>("connect").await?;
            clients.push(client);
        }
        Ok(Self { stack, clients, serial: Arc::default() })
    }

    /// Allocations a second, when every client sends `size` at a time for one slice.
    async fn rate(&self, size: usize, make: Make) -> anyhow::Result<f64> {
        let (started, before) = (Instant::now(), self.serial.load(Ordering::Relaxed));
        let work = self.clients.iter().cloned().enumerate().map(|(index, client)| {
            let serial = self.serial.clone();
            let next = move || {
                let number = serial.fetch_add(1, Ordering::Relaxed);
                make(format!("client-{index}-{number}"), number)
            };
            tokio::spawn(async move {
                while started.elapsed() < SLICE {
                    match size {
                        1 => _ = client.apply(next()).await?,
                        _ => _ = batch(&client, std::iter::repeat_with(&next).take(size)).await?,
                    }
                }
                anyhow::Ok(())
            })
        });
        try_join_all(work).await?.into_iter().collect::<anyhow::Result<()>>()?;
        Ok((self.serial.load(Ordering::Relaxed) - before) as f64 / started.elapsed().as_secs_f64())
    }

    async fn insert_rate(&self) -> anyhow::Result<f64> {
        let mut pgbench = Command::new("pgbench");
        pgbench.args(["--no-vacuum", "--protocol=prepared", "--jobs=2", "--file=-"]);
        pgbench.args([format!("--client={CLIENTS}"), format!("--time={}", 2 * SLICE.as_secs())]);
        let script = "INSERT INTO bare (name) VALUES ('client-' || :client_id);";
        let report = execute(pgbench.arg(self.stack.database_url()), script).await.result()?;
        let rate = report.lines().find_map(|line| line.strip_prefix("tps = ")?.split(' ').next()?.parse().ok());
        rate.context("pgbench printed no rate")
    }

    fn resident_mib(&self) -> anyhow::Result<f64> {
        fairlead_tests::usage::resident_mib(self.stack.pid("ipam"))
    }
}

async fn beside_insert() -> anyhow::Result<()> {
    let site = Site::start(1).await?;
    site.stack.sql("CREATE TABLE bare (id bigserial PRIMARY KEY, name text)").await.result()?;
    let (mut inserts, mut singles, mut batches) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        inserts.push(site.insert_rate().await?);
        singles.push(site.rate(1, |name, _| from_pool(name, "wide")).await?);
        batches.push(site.rate(BATCH, |name, _| from_pool(name, "wide")).await?);
    }
    figure("pgbench, one-row INSERT, 64 clients", median(&inserts), "/s", Target::None);
    figure("single allocations, 64 clients", median(&singles), "/s", Target::None);
    figure("allocations in batches of 100, 64 clients", median(&batches), "/s", Target::None);
    figure("single allocations against INSERT", ratio(&singles, &inserts), "x", Target::AtLeast(0.3));
    figure("batched allocations against INSERT", ratio(&batches, &inserts), "x", Target::AtLeast(1.0));
    Ok(())
}

/// Single allocations on `site`, in turns with a fresh stack of one replica and one pool.
async fn beside_empty(what: &str, site: &Site, make: Make) -> anyhow::Result<()> {
    let empty = Site::start(1).await?;
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        theirs.push(empty.rate(1, |name, _| from_pool(name, "wide")).await?);
        ours.push(site.rate(1, make).await?);
    }
    figure(&format!("single allocations, {what}"), median(&ours), "/s", Target::None);
    figure("  against one empty replica", ratio(&ours, &theirs), "x", Target::AtLeast(0.8));
    Ok(())
}

/// Labels choose among the pools, and the load is spread over all of them.
async fn many_pools() -> anyhow::Result<()> {
    let site = Site::start(1).await?;
    let pools = (0..POOLS).map(|index| {
        let mut pool = pool(&format!("rack-{index}"), &[(&format!("{}.{}.0.0/16", 20 + index / 256, index % 256), 0)]);
        let rack = LabelRequirement { key: "rack".into(), operator: "In".into(), values: vec![index.to_string()] };
        pool.spec.selector = Some(PoolSelector { terms: vec![PoolSelectorTerm { match_expressions: vec![rack] }] });
        site.stack.client.apply(pool)
    });
    try_join_all(pools).await?;
    beside_empty("1,000 pools", &site, |name, number| {
        from_pool(name, "").labelled("rack", (number % POOLS).to_string())
    })
    .await
}

async fn million() -> anyhow::Result<()> {
    let site = Site::start(1).await?;
    // A /12 with one address in about a hundred left free, at uneven distances.
    site.stack.client.apply(pool("holes", &[("172.16.0.0/12", 0)])).await?;
    let is_hole = |offset: &u32| offset.wrapping_mul(2_654_435_761) < u32::MAX / 100;
    let (holes, taken): (Vec<u32>, Vec<u32>) = (0..1 << 20).partition(is_hole);
    anyhow::ensure!(taken.len() >= MILLION as usize);
    let held = |offset: &u32| {
        let address = std::net::Ipv4Addr::from_bits(0xac10_0000 + offset).to_string();
        import(format!("held-{offset}"), &[&address])
    };
    let batches = stream::iter(taken.chunks(1000)).map(|offsets| batch(&site.stack.client, offsets.iter().map(held)));
    batches.buffer_unordered(4).try_for_each(async |_| Ok(())).await?;
    figure("ipam resident, after making a million allocations", site.resident_mib()?, "MiB", Target::AtMost(150.0));

    site.stack.kill("ipam");
    let killed = Instant::now();
    site.stack.start_process("ipam").await;
    site.stack.client.patient(PATIENCE).apply(from_pool("first", "wide")).await?;
    figure("from a restart to the first allocation", killed.elapsed().as_secs_f64(), "s", Target::AtMost(3.0));
    figure("ipam resident, after the restart", site.resident_mib()?, "MiB", Target::AtMost(150.0));

    // The fill's writes would else be flushed and vacuumed during the rounds.
    site.stack.sql("VACUUM ANALYZE; CHECKPOINT").await.result()?;
    beside_empty("a million held", &site, |name, _| from_pool(name, "wide")).await?;
    fragmented(&site, holes.len()).await
}

/// The free blocks would not last a slice, so each round takes most of them and gives them back untimed.
async fn fragmented(site: &Site, free: usize) -> anyhow::Result<()> {
    let empty = Site::start(1).await?;
    let each = free * 9 / 10 / CLIENTS;
    let round = async |site: &Site, pool: &'static str| {
        let mut rate = 0.0;
        for allocate in [true, false] {
            let started = Instant::now();
            let work = site.clients.iter().cloned().enumerate().map(|(index, client)| {
                tokio::spawn(async move {
                    for name in (0..each).map(|number| format!("hole-{index}-{number}")) {
                        match allocate {
                            true => _ = client.apply(from_pool(name, pool)).await?,
                            false => _ = client.delete::<Allocation>(&name, "").await?,
                        }
                    }
                    anyhow::Ok(())
                })
            });
            try_join_all(work).await?.into_iter().collect::<anyhow::Result<()>>()?;
            if allocate {
                rate = (each * CLIENTS) as f64 / started.elapsed().as_secs_f64();
            }
        }
        anyhow::Ok(rate)
    };
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        theirs.push(round(&empty, "wide").await?);
        ours.push(round(site, "holes").await?);
    }
    figure("single allocations, a 99% full fragmented pool", median(&ours), "/s", Target::None);
    figure("  against one empty replica", ratio(&ours, &theirs), "x", Target::AtLeast(0.8));
    Ok(())
}
