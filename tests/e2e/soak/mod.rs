//! Two replicas of each service under random writes and faults, while traffic flows.
//!
//! `SOAK_SECONDS` sets the length, and `SOAK_SEED` the choices. Timing is not seeded, so a seed repeats the
//! order of the faults and each writer's wishes, but not how they interleave.

mod faults;
mod writes;

use std::cell::RefCell;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::ensure;
use fairlead_proto::v1::LoadBalancer;
use fairlead_proto::{KindInfo, READY};
use fairlead_tests::host_cloud::HostCloud;
use fairlead_tests::traffic::{Backend, PORT, Shape, Traffic};
use fairlead_tests::usage::{heap_mib, open_files};
use fairlead_tests::{PATIENCE, Stack, eventually_within, manifest};
use futures::future::join_all;
use rand::SeedableRng;
use rand::rngs::StdRng;

/// They carry the traffic. The writers' balancers share the first one's machines.
const STEADY: [&str; 3] = ["edge", "steady-1", "steady-2"];
/// They are frozen but never killed, so that a leak has the whole run to show.
const SURVIVORS: [&str; 4] = ["gateway-2", "ipam-2", "lbm-2", "firewall-2"];
const KINDS: [&str; 8] =
    ["LoadBalancer", "MachineGroup", "Machine", "FirewallRule", "Firewall", "Network", "Allocation", "AddressPool"];
/// Replacing a machine waits for up to 40 s after as many deaths as the faults cause.
const SETTLING: Duration = Duration::from_secs(120);

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

fn scene() -> String {
    let mut manifests = [
        manifest("Network", "front", "{cidrs: [198.18.0.0/22, 'fd00:1::/64']}"),
        manifest("Network", "back", "{cidrs: [198.19.0.0/22, 'fd00:2::/64']}"),
        manifest("AddressPool", "blocks", "{ipv4: {cidr: 10.0.0.0/18, hostBits: 8}}"),
        manifest("Firewall", "open", "{allow: [{protocol: any, sources: [any]}]}"),
        manifest("Firewall", "busy", "{}"),
        manifest("Machine", "client", "{image: idle, ports: [{network: front}]}"),
    ]
    .concat();
    for name in ["web-1", "web-2"] {
        let spec = "{image: idle, firewalls: [open, busy], ports: [{network: back}]}";
        manifests += &manifest("Machine", &format!("{name}, labels: {{app: web}}"), spec);
    }
    for name in STEADY {
        let listeners = format!("[{{port: 80, targetPort: {PORT}}}, {{protocol: UDP, port: 80, targetPort: {PORT}}}]");
        manifests += &manifest("LoadBalancer", name, &writes::balancer(name, &format!("listeners: {listeners}")));
    }
    manifests
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_is_lost_or_leaked_under_random_writes_and_faults() {
    let (seed, length) = (setting("SOAK_SEED", 1), Duration::from_secs(setting("SOAK_SECONDS", 30)));
    let stack = Stack::builder().replicas(2).start().await;
    stack.cli_with_input(&["apply", "-f", "-", "--wait=Serving"], scene()).await.ok();
    let _backends = ["web-1", "web-2"].map(|name| Backend::start(&stack.machine(name)));
    let mut frontends = Vec::new();
    for name in STEADY {
        let address = stack.ready::<LoadBalancer>(name).await.status.addresses.remove(0);
        frontends.push(SocketAddr::new(address.parse().unwrap(), 80));
    }
    let traffic = Traffic::start(&stack.machine("client"), &frontends, &Shape::LASTING).await;
    // Only flows older than 2 s are promised to survive.
    traffic.goes_on_for(200).await;

    let (end, usage) = (Instant::now() + length, RefCell::new(Vec::new()));
    let random = |stream: u64| StdRng::seed_from_u64(seed << 8 | stream);
    let writers = join_all((1..=4).map(|number| writes::run(&stack, number, random(number), end)));
    let after_each = async || {
        traffic.goes_on_for(200).await;
        let of = |pid| [heap_mib(pid).unwrap(), open_files(pid).unwrap() as f64];
        usage.borrow_mut().push(SURVIVORS.map(|name| of(stack.pid(name))));
    };
    let (ledgers, faults) = tokio::join!(writers, faults::run(&stack, random(0), end, after_each));
    let writes: u64 = ledgers.iter().map(|ledger| ledger.writes).sum();
    println!("seed {seed}: {writes} writes, and the faults {faults:?}");

    eventually_within(SETTLING, "every write is there, and all is Ready", async || {
        for kind in KINDS.map(|kind| KindInfo::find(kind).unwrap()) {
            let stored = stack.client.list_any(kind, "").await?;
            ledgers.iter().try_for_each(|ledger| ledger.check(kind.name(), &stored))?;
            for it in &stored {
                let ready = it.condition(READY).unwrap_or_default();
                let current = ready.is_true() && ready.observed_generation == it.metadata.generation;
                ensure!(current, "{}/{} is {ready:?}", kind.name(), it.metadata.name);
            }
        }
        Ok(())
    })
    .await;
    stack.assert_clean().await;
    traffic.goes_on().await;
    Traffic::start(&stack.machine("client"), &frontends, &[Shape::Connections]).await;
    assert_flat(&usage.borrow(), length);
    drop(traffic);
    nothing_is_left_after_deleting_all(&stack).await;
}

/// Compares the last third with the middle one. A short run is all warm-up, so there only a gross leak counts.
fn assert_flat(samples: &[[[f64; 2]; 4]], length: Duration) {
    let third = (samples.len() / 3).max(1);
    let growth = if length < Duration::from_secs(600) { 2.0 } else { 1.15 };
    for (process, name) in SURVIVORS.iter().enumerate() {
        for (measure, what) in ["MiB of heap", "open files"].iter().enumerate() {
            let mean = |part: &[[[f64; 2]; 4]]| part.iter().map(|it| it[process][measure]).sum::<f64>() / third as f64;
            let mut thirds = samples.rchunks_exact(third).map(mean);
            let (last, middle) = (thirds.next().unwrap(), thirds.next().unwrap());
            println!("{name}: {middle:.1} {what}, then {last:.1}");
            assert!(last <= middle * growth + 2.0, "{name} went from {middle} to {last} {what}");
        }
    }
}

async fn nothing_is_left_after_deleting_all(stack: &Stack) {
    let client = stack.client.patient(PATIENCE);
    eventually_within(SETTLING, "everything is gone", async || {
        let mut left = Vec::new();
        for kind in KINDS.map(|kind| KindInfo::find(kind).unwrap()) {
            for it in client.list_any(kind, "").await? {
                if kind.writable && it.metadata.owner.is_empty() && it.metadata.delete_time.is_none() {
                    writes::delete(&client, kind, &it.metadata.name).await;
                }
                left.push(format!("{}/{}: {:?}", kind.name(), it.metadata.name, it.conditions()));
            }
        }
        ensure!(left.is_empty(), "{left:#?}");
        Ok(())
    })
    .await;
    assert_eq!(HostCloud::of(stack).objects().await, []);
    stack.assert_clean().await;
}
