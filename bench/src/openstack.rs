//! Provisioning in the OpenStack lab, beside a script that makes only the calls that it must.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fairlead_proto::v1::{LoadBalancer, Machine};
use fairlead_proto::{Kind, READY};
use fairlead_tests::openstack::{Project, text};
use fairlead_tests::{Stack, eventually_within, manifest};
use futures::future::join_all;
use serde_json::{Value, json};

use crate::report::{Target, figure, median, ratio, wanted};

const ROUNDS: usize = 5;
const IN_LAB: &str = "cloud: lab, image: tiny, flavor: tiny";
/// Longer than the time between two passes over a resource.
const RESYNC: Duration = Duration::from_secs(70);

pub async fn run(only: Option<&str>) -> Result<()> {
    if wanted(only, "provisioning") {
        provisioning().await?;
    }
    if wanted(only, "resync") {
        resync().await?;
    }
    Ok(())
}

/// With the defaults, unlike `Project::stack`.
async fn start() -> (Project, Stack) {
    let project = Project::new().await;
    project.set_compute_quota(json!({"instances": 100, "cores": 100, "server_groups": 100})).await;
    let stack = Stack::builder().clouds(project.clouds_file()).start().await;
    (project, stack)
}

async fn seconds(work: impl Future) -> f64 {
    let started = Instant::now();
    work.await;
    started.elapsed().as_secs_f64()
}

async fn provisioning() -> Result<()> {
    let (project, stack) = start().await;
    project.route().await;
    project.set_network_quota(json!({"security_group": 100})).await;
    let script = Script::new(&project).await;
    let group = project.api.create("security_group", json!({"name": "egress"})).await;
    let mut times: [Vec<f64>; 4] = Default::default();
    // The first round warms both up.
    for round in 0..=ROUNDS {
        let name = format!("round-{round}");
        let machine = manifest("Machine", &name, &format!("{{{IN_LAB}, ports: [{{network: private}}]}}"));
        let network = "defaultNetwork: {network: private, floatingNetwork: public}";
        let rest = "listeners: [{port: 80}], endpoints: [{address: 10.0.3.1}]";
        let balancer = manifest("LoadBalancer", &name, &format!("{{{IN_LAB}, {network}, {rest}}}"));
        let round_times = [
            seconds(script.machine(json!({"security_groups": [group]}), &script.server)).await,
            seconds(provision::<Machine>(&stack, &name, &machine, READY)).await,
            seconds(script.balancer()).await,
            seconds(provision::<LoadBalancer>(&stack, &name, &balancer, "Provisioned")).await,
        ];
        times.iter_mut().zip(round_times).for_each(|(times, time)| times.extend((round > 0).then_some(time)));
    }
    for (what, [bare, ours]) in ["a machine", "a balancer"].into_iter().zip(times.as_chunks().0) {
        figure(&format!("{what}: bare calls"), median(bare), "s", Target::None);
        figure(&format!("{what}: Fairlead"), median(ours), "s", Target::None);
        figure(&format!("{what}: Fairlead against bare calls"), ratio(ours, bare), "x", Target::AtMost(1.25));
    }
    Ok(())
}

async fn provision<K: Kind>(stack: &Stack, name: &str, yaml: &str, condition: &str) {
    stack.cli_with_input(&["apply", "-f", "-", &format!("--wait={condition}")], yaml).await.ok();
    stack.wait_for::<K>(name, condition).await;
}

/// Knows every id beforehand, and makes independent calls at once.
struct Script<'a> {
    project: &'a Project,
    server: Value,
    private: String,
    public: String,
}

impl<'a> Script<'a> {
    async fn new(project: &'a Project) -> Self {
        let id = async |name| text(&project.api.named("networks", name).await["id"]);
        Self { project, server: project.tiny_server().await, private: id("private").await, public: id("public").await }
    }

    async fn port(&self, mut fields: Value) -> Value {
        fields["network_id"] = json!(self.private);
        fields.as_object_mut().map(|fields| fields.entry("security_groups").or_insert(json!([])));
        self.project.api.post("ports", json!({"port": fields})).await["port"].take()
    }

    async fn machine(&self, port: Value, server: &Value) {
        self.project.boot(server, &text(&self.port(port).await["id"])).await;
    }

    async fn balancer(&self) {
        let api = &self.project.api;
        let (group, frontend, snat, _) = tokio::join!(
            api.create("security_group", json!({"name": "bare"})),
            self.port(json!({})),
            self.port(json!({})),
            api.post("os-server-groups", json!({"server_group": {"name": "bare", "policy": "soft-anti-affinity"}})),
        );
        let rule = |(protocol, port)| {
            json!({"security_group_id": group, "direction": "ingress", "protocol": protocol,
                "port_range_min": port, "port_range_max": port})
        };
        let rules = [("tcp", 80), ("tcp", 3780), ("udp", 3780), ("tcp", 4096)].map(rule);
        let pairs = [&frontend, &snat].map(|port| json!({"ip_address": port["fixed_ips"][0]["ip_address"]}));
        let port = json!({"security_groups": [group], "allowed_address_pairs": pairs});
        tokio::join!(
            api.post("security-group-rules", json!({"security_group_rules": rules})),
            api.create("floatingip", json!({"floating_network_id": self.public, "port_id": frontend["id"]})),
            self.machine(port.clone(), &self.server),
            self.machine(port, &self.server),
        );
    }
}

async fn resync() -> Result<()> {
    let mut sites = Vec::new();
    for count in [5, 50] {
        let (project, stack) = start().await;
        let spec = format!("{{{IN_LAB}, share: all, defaultNetwork: {{network: private}}, listeners: [{{port: 80}}]}}");
        let balancers = (0..count).map(|index| manifest("LoadBalancer", &format!("lb-{index}"), &spec));
        stack.apply(&balancers.collect::<String>()).await;
        eventually_within(Duration::from_secs(300), "all are provisioned", async || {
            let balancers = stack.client.list::<LoadBalancer>("").await?;
            balancers.iter().all(|it| it.is("Provisioned")).then_some(()).context("some are not")
        })
        .await;
        sites.push((count, project, stack));
    }
    join_all(sites.iter().map(|(_, _, stack)| stack.assert_clean())).await;
    sites.iter().for_each(|(_, project, _)| drop(project.proxy.take_calls()));
    tokio::time::sleep(RESYNC).await;
    let mut reads = Vec::new();
    for (count, project, _) in &sites {
        let calls = project.proxy.take_calls();
        let writes = calls.iter().filter(|call| call.is_write()).count();
        ensure!(!calls.is_empty(), "nothing was read");
        reads.push((calls.len() - writes) as f64);
        figure(&format!("{count} idle balancers: writes in 70 s"), writes as f64, "", Target::AtMost(0.0));
        figure(&format!("{count} idle balancers: reads in 70 s"), reads[reads.len() - 1], "", Target::None);
    }
    figure("reads for 50 against reads for 5", reads[1] / reads[0], "x", Target::AtMost(2.0));
    Ok(())
}
