//! What the gateway costs beside calling a service directly, and how it behaves when offered too much.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::ensure;
use fairlead_proto::v1::{AddressPool, ProjectSpec};
use fairlead_rpc::Client;
use fairlead_tests::Stack;
use fairlead_tests::addresses::{from_pool, pool};
use fairlead_tests::usage::resident_mib;
use futures::future::try_join_all;
use tokio::task::JoinSet;

use crate::report::{Target, figure, median, percentile, wanted};

const CALLERS: usize = 64;
const ROUNDS: usize = 7;
const SLICE: Duration = Duration::from_millis(700);
/// The gateway's limit for one project.
const IN_FLIGHT: usize = 2048;
const OVERLOAD: Duration = Duration::from_secs(9);

pub async fn run(only: Option<&str>) -> anyhow::Result<()> {
    if wanted(only, "rate") {
        beside_direct().await?;
    }
    if wanted(only, "overload") {
        past_the_rate().await?;
        past_the_calls_in_flight().await?;
    }
    Ok(())
}

/// A stack with a pool, and an editor's token.
async fn start() -> anyhow::Result<(Stack, String)> {
    let stack = Stack::start().await;
    stack.client.apply(pool("wide", &[("10.0.0.0/8", 0)])).await?;
    let token = stack.issue("dev", "editor").await;
    Ok((stack, token))
}

#[derive(Clone, Copy, Debug)]
enum Call {
    Get,
    Apply,
}

impl Call {
    async fn make(self, client: &Client) -> fairlead_proto::Result<()> {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        match self {
            Self::Get => client.get::<AddressPool>("wide").await.map(drop),
            Self::Apply => {
                let name = format!("a{}", SERIAL.fetch_add(1, Ordering::Relaxed));
                client.apply(from_pool(name, "wide")).await.map(drop)
            }
        }
    }

    async fn rate(self, client: &Client) -> anyhow::Result<f64> {
        let started = Instant::now();
        let callers = (0..CALLERS).map(|_| client.clone()).map(|client| {
            tokio::spawn(async move {
                let mut calls = 0;
                while started.elapsed() < SLICE {
                    self.make(&client).await?;
                    calls += 1;
                }
                anyhow::Ok(calls)
            })
        });
        let calls: anyhow::Result<u32> = try_join_all(callers).await?.into_iter().sum();
        Ok(f64::from(calls?) / started.elapsed().as_secs_f64())
    }
}

async fn beside_direct() -> anyhow::Result<()> {
    let (stack, token) = start().await?;
    figure("gateway, idle", resident_mib(stack.pid("gateway"))?, "MiB", Target::AtMost(30.0));
    let (direct, through) = (stack.direct("ipam").in_project("dev"), stack.dial("gateway", &token));
    for call in [Call::Get, Call::Apply] {
        call.rate(&through).await?;
        let mut rounds = Vec::new();
        for _ in 0..ROUNDS {
            rounds.push((call.rate(&direct).await?, call.rate(&through).await?));
        }
        let middle = |pick: fn(&(f64, f64)) -> f64| median(&Vec::from_iter(rounds.iter().map(pick)));
        figure(&format!("{call:?}, directly"), middle(|it| it.0), "/s", Target::None);
        figure(&format!("{call:?}, through the gateway"), middle(|it| it.1), "/s", Target::None);
        figure(&format!("{call:?}, gateway against direct"), middle(|it| it.1 / it.0), "x", Target::AtLeast(0.6));
    }
    Ok(())
}

/// Sends calls on a schedule, however they are answered, and prints what came of them.
async fn offer(title: &str, stack: &Stack, client: Client, per_second: f64) -> anyhow::Result<f64> {
    let (started, client, mut calls) = (Instant::now(), Arc::new(client), JoinSet::new());
    let (mut sent, mut served, mut refusals, mut memory) = (0, 0, Vec::new(), Vec::new());
    while started.elapsed() < OVERLOAD {
        while f64::from(sent) < started.elapsed().as_secs_f64() * per_second {
            // Time counts from when the call was due, so that falling behind shows.
            let (client, due) = (client.clone(), started + Duration::from_secs_f64(f64::from(sent) / per_second));
            calls.spawn(async move { (Call::Get.make(&client).await, due.elapsed()) });
            sent += 1;
        }
        while let Some(call) = calls.try_join_next() {
            match call? {
                (Ok(()), _) => served += 1,
                (Err(error), time) => {
                    ensure!(["RateLimited", "Overloaded"].contains(&error.reason.as_str()), "{error}");
                    refusals.push(time.as_secs_f64() * 1e3);
                }
            }
        }
        if started.elapsed().as_secs() > memory.len() as u64 {
            memory.push(resident_mib(stack.pid("gateway"))?);
        }
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    let last = resident_mib(stack.pid("gateway"))?;
    figure(&format!("{title}: refused"), refusals.len() as f64 / OVERLOAD.as_secs_f64(), "/s", Target::None);
    figure(&format!("{title}: refusal, median"), median(&refusals), "ms", Target::None);
    figure(&format!("{title}: refusal, 99th percentile"), percentile(&refusals, 0.99), "ms", Target::AtMost(50.0));
    figure(&format!("{title}: memory at the end"), last, "MiB", Target::None);
    figure(&format!("{title}: that against a third of the way in"), last / memory[2], "x", Target::AtMost(1.2));
    Ok(f64::from(served) / OVERLOAD.as_secs_f64())
}

async fn past_the_rate() -> anyhow::Result<()> {
    const LIMIT: u32 = 2000;
    let (stack, token) = start().await?;
    Call::Get.rate(&stack.client).await?;
    stack.project("dev", ProjectSpec { requests_per_second: LIMIT, ..ProjectSpec::default() }).await;
    let served = offer("10x the rate limit", &stack, stack.dial("gateway", &token), f64::from(10 * LIMIT)).await?;
    figure("10x the rate limit: served", served, "/s", Target::AtLeast(0.95 * f64::from(LIMIT)));
    Ok(())
}

/// The worst case for memory: nothing that is let in ever leaves.
async fn past_the_calls_in_flight() -> anyhow::Result<()> {
    let (stack, token) = start().await?;
    stack.freeze("ipam");
    let outcome =
        offer("10x the calls in flight, each second", &stack, stack.dial("gateway", &token), 10.0 * IN_FLIGHT as f64)
            .await;
    stack.thaw("ipam");
    outcome.map(drop)
}
