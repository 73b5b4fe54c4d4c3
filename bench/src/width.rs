//! Each interface on a large input and on a tenth of it. Ten times the size should cost about ten times as much.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fairlead_proto::v1::{AddressPool, Allocation, LoadBalancer, WatchRequest};
use fairlead_rpc::Watched;
use fairlead_tests::addresses::{batch, from_pool, pool};
use fairlead_tests::kube::KubeLab;
use fairlead_tests::{Stack, eventually_within, manifest};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};

use crate::report::{Target, figure, median, milliseconds, wanted};

const PATIENCE: Duration = Duration::from_secs(300);

/// Names, and milliseconds.
type Times = Vec<(&'static str, f64)>;

pub async fn run(only: Option<&str>) -> Result<()> {
    scale(only, "allocations", 100_000, list).await?;
    scale(only, "documents", 5000, apply).await?;
    scale(only, "watchers", 1000, watch).await?;
    scale(only, "endpoints", 5000, endpoints).await?;
    scale(only, "custom-resources", 1000, kubectl).await
}

async fn scale(
    only: Option<&str>,
    things: &str,
    size: usize,
    measure: impl AsyncFn(&Stack, usize) -> Result<Times>,
) -> Result<()> {
    if !wanted(only, things) {
        return Ok(());
    }
    let small = measure(&Stack::start().await, size / 10).await?;
    for ((name, large), (_, small)) in measure(&Stack::start().await, size).await?.into_iter().zip(small) {
        figure(&format!("{size} {things}: {name}"), large, "ms", Target::None);
        figure("  against a tenth of them", large / small, "x", Target::AtMost(12.0));
    }
    Ok(())
}

async fn time(work: impl Future<Output = Result<()>>) -> Result<f64> {
    let started = Instant::now();
    work.await.map(|()| milliseconds(started))
}

async fn median_time(rounds: usize, work: impl AsyncFn(usize) -> Result<()>) -> Result<f64> {
    let times: Vec<_> = stream::iter(0..rounds).then(|round| time(work(round))).try_collect().await?;
    Ok(median(&times))
}

async fn list(stack: &Stack, count: usize) -> Result<Times> {
    stack.client.apply(pool("wide", &[("10.0.0.0/8", 0)])).await?;
    for first in (0..count).step_by(1000) {
        batch(&stack.client, (first..first + 1000).map(|index| from_pool(format!("a-{index}"), "wide"))).await?;
    }
    let whole = |found: usize| (found == count).then_some(()).with_context(|| format!("{found} were listed"));
    let grpc = async |_| whole(stack.client.list::<Allocation>("").await?.len());
    let rest = async |_| {
        let (mut found, mut token) = (0, String::new());
        loop {
            let line = format!("GET /v1/projects/-/allocations?pageSize=5000&pageToken={token}");
            let page = stack.rest(&stack.token, &line, "").await;
            found += page.body.matches(r#""uid""#).count();
            match page.body.rsplit_once(r#""nextPageToken":""#).and_then(|(_, rest)| rest.split('"').next()) {
                Some(next) if !next.is_empty() => token = next.to_owned(),
                _ => return whole(found),
            }
        }
    };
    let cli = async |format, marker| {
        let printed = stack.cli(&["get", "allocations", "-o", format]).await.result()?;
        whole(printed.matches(marker).count())
    };
    Ok(vec![
        ("list over gRPC", median_time(3, grpc).await?),
        ("list over REST", median_time(3, rest).await?),
        ("fairlead get, as a table", median_time(3, async |_| cli("wide", "/32").await).await?),
        ("fairlead get -o json", median_time(3, async |_| cli("json", r#""uid""#).await).await?),
        ("fairlead get -o yaml", median_time(3, async |_| cli("yaml", "uid:").await).await?),
    ])
}

/// Half allocations, and half rules of one firewall.
fn documents(count: usize) -> String {
    let document = |index: usize| match index {
        0 => manifest("AddressPool", "wide", "{ipv4: {cidr: 10.0.0.0/8, hostBits: 4}}"),
        1 => manifest("Firewall", "busy", "{}"),
        _ if index.is_multiple_of(2) => manifest("Allocation", &format!("a-{index}"), "{pool: wide}"),
        _ => {
            let spec = format!("{{firewall: busy, allow: [{{protocol: TCP, port: {index}, sources: [10.0.0.0/8]}}]}}");
            manifest("FirewallRule", &format!("r-{index}"), &spec)
        }
    };
    (0..count).map(document).collect()
}

async fn apply(stack: &Stack, count: usize) -> Result<Times> {
    let file = documents(count);
    let cli = async |verb| stack.cli_with_input(&[verb, "-f", "-", "--wait"], &file).await.result().map(drop);
    Ok(vec![
        ("fairlead apply --wait", time(cli("apply")).await?),
        ("the same again", time(cli("apply")).await?),
        ("fairlead delete --wait", time(cli("delete")).await?),
    ])
}

async fn kubectl(stack: &Stack, count: usize) -> Result<Times> {
    let lab = KubeLab::api_server().await;
    lab.install_crds().await;
    let shim = lab.shim(stack, "--cluster-id bench").await;
    shim.says("at work").await;
    let applied = time(async { lab.try_apply(documents(count)).await.result().map(drop) }).await?;
    let ready = time(async {
        eventually_within(PATIENCE, "all are Ready", async || {
            let states = r#"jsonpath={.items[*].status.conditions[?(@.type=="Ready")].status}"#;
            let states = lab.kubectl(&format!("get fairlead -o {states}")).await.result()?;
            ensure!(states.matches("True").count() == count);
            Ok(())
        })
        .await;
        Ok(())
    });
    Ok(vec![("kubectl apply", applied), ("kubectl apply, until all are Ready", applied + ready.await?)])
}

async fn watch(stack: &Stack, count: usize) -> Result<Times> {
    let write = async |round: usize| {
        stack.client.apply(pool("wide", &[("10.0.0.0/8", 0)]).labelled("round", round.to_string())).await
    };
    write(0).await?;
    // A hundred to a connection.
    let clients: Vec<_> = (0..count / 100).map(|_| stack.dial("gateway", &stack.token)).collect();
    let (started, request) = (Instant::now(), WatchRequest::default());
    let mut watches =
        try_join_all(clients.iter().cycle().take(count).map(|it| it.watch::<AddressPool>(&request))).await?;
    let opened = milliseconds(started);
    let mut times = Vec::new();
    for round in 1..=20 {
        let (started, label) = (Instant::now(), round.to_string());
        write(round).await?;
        for watch in &mut watches {
            let is_it =
                |event| matches!(event, Watched::Put::<AddressPool>(it) if it.metadata.labels["round"] == label);
            while !is_it(watch.try_next().await?.context("a watch ended")?) {}
        }
        times.push(milliseconds(started));
    }
    Ok(vec![("opening all", opened), ("a write, until all have it", median(&times))])
}

/// One echo machine answers for all of the addresses.
async fn endpoints(stack: &Stack, count: usize) -> Result<Times> {
    let scene = [
        manifest("Network", "lan", "{cidrs: [198.18.0.0/16], exclude: [198.18.128.0/19]}"),
        manifest("Machine", "web", "{image: echo, ports: [{network: lan, portSecurity: false}]}"),
    ];
    stack.apply_ready(&scene.concat()).await;
    stack.machine("web").output("ip", &["route", "add", "local", "198.18.128.0/19", "dev", "lo"]).await?;
    let serve = async |count: usize| {
        let endpoint = |index| format!("{{address: 198.18.{}.{}}}", 128 + index / 250, 1 + index % 250);
        let endpoints: Vec<_> = (0..count).map(endpoint).collect();
        let listeners = "listeners: [{port: 80, targetPort: 8080}]";
        let spec = format!("{{defaultNetwork: {{network: lan}}, {listeners}, endpoints: [{}]}}", endpoints.join(","));
        stack.apply_ready(&manifest("LoadBalancer", "web", &spec)).await;
        let healthy = format!("{count}/{count}");
        stack.wait_until("web", "all are healthy", |it: &LoadBalancer| it.status.healthy == healthy).await;
        Ok(())
    };
    let describe = async |_| stack.cli(&["describe", "lb", "web"]).await.result().map(drop);
    Ok(vec![
        ("a new balancer, until all are healthy", time(serve(count)).await?),
        (
            "one more or less, with fairlead apply --wait",
            median_time(7, async |it| serve(count + 1 - it % 2).await).await?,
        ),
        ("fairlead describe", median_time(3, describe).await?),
    ])
}
