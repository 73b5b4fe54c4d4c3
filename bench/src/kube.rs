//! The shim on a real API server: Nodes beside kube-controller-manager, a burst of Services, and memory.

use std::collections::HashSet;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use fairlead_proto::v1::Allocation;
use fairlead_tests::kube::{KubeLab, node, service};
use fairlead_tests::usage::peak_mib;
use fairlead_tests::{Stack, eventually, samples};
use futures::{StreamExt, stream};
use reqwest::Method;
use serde_json::{Value, json};

use crate::report::{Target, figure, median, wanted};

const NODES: &str = "/api/v1/nodes";
const SERVICES: &str = "/api/v1/namespaces/default/services";
const ALLOCATING: &str = "--cluster-id bench --allocate-node-cidrs --cluster-cidr 10.128.0.0/9";
const NETWORK: &str =
    "{apiVersion: fairlead.dev/v1, kind: Network, metadata: {name: nodes}, spec: {cidrs: [198.18.0.0/16]}}";
const PATIENCE: Duration = Duration::from_secs(120);

pub async fn run(only: Option<&str>) -> anyhow::Result<()> {
    if wanted(only, "nodes") {
        nodes().await?;
    }
    if wanted(only, "services") {
        services().await?;
    }
    if wanted(only, "large") {
        large_cluster().await?;
    }
    Ok(())
}

/// Seconds from the first create until a watch has shown every object with something at `pointer`.
async fn create_and_await(lab: &KubeLab, path: &str, objects: &[Value], pointer: &str) -> anyhow::Result<f64> {
    let open =
        async || anyhow::Ok(lab.request(Method::GET, &format!("{path}?watch=true")).send().await?.error_for_status()?);
    let mut watch = open().await?;
    let mut waiting: HashSet<_> = objects.iter().filter_map(|it| it["metadata"]["name"].as_str()).collect();
    let started = Instant::now();
    let create = stream::iter(objects).for_each_concurrent(32, async |object| _ = lab.create(path, object).await);
    let served = async {
        let mut unread = Vec::new();
        while !waiting.is_empty() {
            // The API server drops a watcher that falls behind. A new watch starts with every object.
            let Some(chunk) = watch.chunk().await? else {
                (watch, unread) = (open().await?, Vec::new());
                continue;
            };
            unread.extend(chunk);
            let whole = unread.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
            for event in serde_json::Deserializer::from_slice(&unread[..whole]).into_iter::<Value>() {
                let object = &event?["object"];
                if let (Some(_), Some(name)) = (object.pointer(pointer), object["metadata"]["name"].as_str()) {
                    waiting.remove(name);
                }
            }
            unread.drain(..whole);
        }
        anyhow::Ok(started.elapsed().as_secs_f64())
    };
    tokio::time::timeout(PATIENCE, async { tokio::join!(create, served).1 }).await?
}

async fn nodes() -> anyhow::Result<()> {
    const ROUNDS: usize = 3;
    let (lab, stack) = tokio::join!(KubeLab::api_server(), Stack::start());
    let burst = async || {
        let nodes: Vec<_> = (0..=1000).map(|index| node(&format!("node-{index}"), json!({}), &[], &[])).collect();
        // The first shows that the allocator is at work.
        create_and_await(&lab, NODES, &nodes[..1], "/spec/podCIDR").await?;
        let seconds = create_and_await(&lab, NODES, &nodes[1..], "/spec/podCIDR").await?;
        let delete = async |index| lab.request(Method::DELETE, &format!("{NODES}/node-{index}")).send().await.map(drop);
        let deletions: Vec<_> = stream::iter(0..nodes.len()).map(delete).buffer_unordered(32).collect().await;
        deletions.into_iter().collect::<Result<(), _>>()?;
        anyhow::Ok(seconds)
    };
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        let mut peer = lab.tool("kube-controller-manager");
        peer.arg("--kubeconfig").arg(lab.kubeconfig()).args(["--leader-elect=false", "--secure-port=0"]);
        peer.args(["--controllers=node-ipam-controller", "--allocate-node-cidrs", "--cluster-cidr=10.128.0.0/9"]);
        let mut peer = peer.args(["--kube-api-qps=100000", "--kube-api-burst=100000"]).stderr(Stdio::null()).spawn()?;
        theirs.push(burst().await?);
        peer.kill().await?;

        let shim = lab.shim(&stack, ALLOCATING).await;
        ours.push(burst().await?);
        eventually("all is released", async || {
            ensure!(stack.client.list::<Allocation>("").await?.is_empty());
            Ok(())
        })
        .await;
        shim.stop().await;
    }
    figure("1,000 Nodes: kube-controller-manager, rate limit lifted", median(&theirs), "s", Target::None);
    figure("1,000 Nodes: the shim", median(&ours), "s", Target::None);
    figure("1,000 Nodes: the shim's time against it", median(&ours) / median(&theirs), "x", Target::AtMost(1.25));
    Ok(())
}

async fn services() -> anyhow::Result<()> {
    const COUNT: usize = 200;
    let (lab, stack) = tokio::join!(KubeLab::api_server(), Stack::start());
    stack.apply_ready(NETWORK).await;
    lab.create(NODES, &node("node", json!({}), &[], &["198.18.255.1"])).await;
    let shim = lab.shim(&stack, "--cluster-id bench --network nodes").await;
    shim.says("at work").await;
    let services: Vec<_> = (0..COUNT).map(|index| service(&format!("web-{index}"), json!({}), json!({}))).collect();
    let seconds = create_and_await(&lab, SERVICES, &services, "/status/loadBalancer/ingress/0/ip").await?;
    figure("200 Services: all serving after", seconds, "s", Target::None);

    eventually("their events are written", async || {
        let events = lab.get("/api/v1/events?fieldSelector=reason=EnsuredLoadBalancer").await?;
        ensure!(events["items"].as_array().map_or(0, Vec::len) >= COUNT);
        Ok(())
    })
    .await;
    let writes = async || {
        let page = lab.request(Method::GET, "/metrics").send().await?.text().await?;
        let has = |labels: &str, key: &str, values: &[&str]| {
            values.iter().any(|it| labels.contains(&format!(",{key}=\"{it}\"")))
        };
        let ours = |labels| {
            has(labels, "resource", &["services", "events", "nodes"]) && has(labels, "verb", &["POST", "PATCH", "PUT"])
        };
        let to_kubernetes: f64 =
            samples(&page).filter(|it| it.0 == "apiserver_request_total" && ours(it.1)).map(|it| it.2).sum();
        let to_gateway =
            stack.log("gateway").lines().filter(|line| line.contains(r#""token":"dev/shim-"#)).count() as f64;
        ensure!(to_kubernetes > COUNT as f64 && to_gateway >= COUNT as f64, "the counts miss writes that took place");
        anyhow::Ok((to_kubernetes, to_gateway))
    };
    let before = writes().await?;
    tokio::time::sleep(Duration::from_secs(10)).await;
    let after = writes().await?;
    figure("200 Services: writes to the gateway for each", before.1 / COUNT as f64, "", Target::None);
    figure("200 Services: writes to Kubernetes in the next 10 s", after.0 - before.0, "", Target::AtMost(0.0));
    figure("200 Services: writes to the gateway in the next 10 s", after.1 - before.1, "", Target::AtMost(0.0));
    Ok(())
}

/// With the labels and images that a cloud's Node has.
fn real_node(index: usize) -> Value {
    let name = format!("worker-{index}.cluster.example.com");
    let labels = json!({
        "kubernetes.io/hostname": name, "kubernetes.io/arch": "amd64", "kubernetes.io/os": "linux",
        "beta.kubernetes.io/arch": "amd64", "beta.kubernetes.io/os": "linux",
        "node.kubernetes.io/instance-type": "m1.large", "node-role.kubernetes.io/worker": "",
        "topology.kubernetes.io/region": "region-1", "topology.kubernetes.io/zone": format!("zone-{}", index % 3),
    });
    let mut node = node(&name, labels, &[], &[&format!("198.18.{}.{}", 100 + index / 250, 1 + index % 250)]);
    let image = |it| json!({"names": [format!("registry.example.com/app-{it}@sha256:{it:064}")], "sizeBytes": 1 << 27});
    node["status"]["images"] = (0..25).map(image).collect();
    node
}

async fn large_cluster() -> anyhow::Result<()> {
    let ((small, _), (large, peak)) = (serve_existing(500).await?, serve_existing(5000).await?);
    figure("5,000 Nodes: from the shim's start until all are served", large, "s", Target::None);
    figure("  against a tenth of them", large / small, "x", Target::AtMost(12.0));
    figure("5,000 Nodes: the shim's peak memory", peak, "MiB", Target::AtMost(60.0));
    Ok(())
}

/// Seconds until the Nodes have their ranges and a Service its balancer, and the shim's peak memory.
async fn serve_existing(count: usize) -> anyhow::Result<(f64, f64)> {
    let (lab, stack) = tokio::join!(KubeLab::api_server(), Stack::start());
    stack.apply_ready(NETWORK).await;
    lab.install_crds().await;
    let nodes: Vec<_> = (0..count).map(real_node).collect();
    stream::iter(&nodes).for_each_concurrent(32, async |node| _ = lab.create(NODES, node).await).await;
    let shim = lab.shim(&stack, &format!("{ALLOCATING} --network nodes")).await;
    let started = Instant::now();
    create_and_await(&lab, SERVICES, &[service("web", json!({}), json!({}))], "/status/loadBalancer/ingress").await?;
    // It joins the queue behind all the others.
    lab.create(NODES, &real_node(count)).await;
    lab.field(&format!("{NODES}/worker-{count}.cluster.example.com"), "/spec/podCIDR").await;
    let seconds = started.elapsed().as_secs_f64();
    ensure!(stack.client.list::<Allocation>("kube.fairlead.dev/cluster").await?.len() == count + 1);
    Ok((seconds, peak_mib(shim.process.id().context("the shim has ended")?)?))
}
