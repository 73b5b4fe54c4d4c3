//! Failover on the host cloud, with real packets.

mod crashes;
mod idle;
mod image;
mod planned;

use std::net::SocketAddr;

use anyhow::ensure;
use fairlead_proto::v1::LoadBalancer;
use fairlead_tests::traffic::{Backend, PORT, Shape, Traffic};
use fairlead_tests::{HostMachine, Stack, binary, eventually, manifest};

const FRONT: usize = 0;
const BACK: usize = 1;

/// A client on `front`, two backends on `back` and one on `other`. No network has a router, and all are dual stack.
struct Scene {
    client: HostMachine,
    _backends: Vec<Backend>,
    stack: Stack,
}

impl Scene {
    async fn start() -> Self {
        let stack = Stack::start().await;
        let mut manifests = manifest("Firewall", "open", "{allow: [{protocol: any, sources: [any]}]}");
        for (number, name) in (1..).zip(["front", "back", "other"]) {
            manifests +=
                &manifest("Network", name, &format!("{{cidrs: [198.18.{number}.0/24, 'fd00:{number}::/64']}}"));
        }
        for (name, network) in [("client", "front"), ("web-1", "back"), ("web-2", "back"), ("web-3", "other")] {
            let name = format!("{name}, labels: {{network: {network}}}");
            let spec = format!("{{image: idle, firewalls: [open], ports: [{{network: {network}}}]}}");
            manifests += &manifest("Machine", &name, &spec);
        }
        stack.apply_ready(&manifests).await;
        let backends = ["web-1", "web-2", "web-3"].map(|name| Backend::start(&stack.machine(name)));
        Self { client: stack.machine("client"), _backends: backends.into(), stack }
    }

    /// TCP and UDP port 80 lead through the kernel to the backends on `network`, and TCP port 81 through the proxy.
    async fn apply(&self, network: &str, more: &str) {
        let spec = format!(
            "{{defaultNetwork: {{network: front}}, additionalNetworks: [{{network: {network}}}], \
            machineSelector: {{network: {network}}}, listeners: [{{port: 80, targetPort: {PORT}}}, \
            {{protocol: UDP, port: 80, targetPort: {PORT}}}, {{port: 81, targetPort: {PORT}, proxyProtocol: v1}}], {more}}}"
        );
        self.stack.apply(&manifest("LoadBalancer", "web", &spec)).await;
    }

    async fn serve(&self, replicas: usize) -> Group {
        self.apply("back", &format!("replicas: {replicas}")).await;
        self.group_of(replicas, &[]).await
    }

    /// Waits until the balancer has this many machines, all ready, and none of them in `without`.
    async fn group_of(&self, replicas: usize, without: &[String]) -> Group {
        let complete = |it: &LoadBalancer| {
            let machines = &it.status.machines;
            machines.len() == replicas && machines.iter().all(|it| it.current && !without.contains(&it.name))
        };
        self.stack.wait_until("web", "its machines are the wanted ones", complete).await;
        let status = self.stack.ready::<LoadBalancer>("web").await.status;
        let names: Vec<_> = status.machines.into_iter().map(|machine| machine.name).collect();
        let group = Group {
            machines: names.iter().map(|name| self.stack.machine(name)).collect(),
            names,
            addresses: status.addresses.iter().map(|it| SocketAddr::new(it.parse().unwrap(), 80)).collect(),
        };
        group.settled().await;
        group
    }

    /// Starts flows of every lasting shape in both families, and waits until every machine has them.
    async fn lasting_traffic(&self, group: &Group) -> Traffic {
        let traffic = Traffic::start(&self.client, &group.addresses, &Shape::LASTING).await;
        for machine in &group.machines {
            eventually("the flows are copied", async || {
                let table = machine.flows();
                let alive = table.lines().filter(|it| it.contains(" udp ") || it.contains(" ESTABLISHED "));
                let flows = alive.filter(|flow| flow.contains("dport=80 ")).count();
                ensure!(flows == group.addresses.len() * Shape::LASTING.len(), "{table}");
                Ok(())
            })
            .await;
        }
        traffic
    }

    async fn new_connections_work(&self, group: &Group) {
        Traffic::start(&self.client, &group.addresses, &[Shape::Connections]).await;
    }

    async fn stop_control_plane(&self) {
        for process in ["gateway", "ipam", "lbm", "firewall", "postgres"] {
            self.stack.kill(process);
        }
    }
}

struct Group {
    names: Vec<String>,
    machines: Vec<HostMachine>,
    addresses: Vec<SocketAddr>,
}

impl Group {
    /// Waits until, of the machines that run, exactly one is active, and all are ready and hear each other.
    /// Returns that one. It asks the agents, and so needs no control plane.
    async fn settled(&self) -> usize {
        eventually("exactly one machine is active", async || {
            let running: Vec<_> = (0..self.machines.len()).filter(|index| self.machines[*index].is_running()).collect();
            let mut active = Vec::new();
            for &index in &running {
                let status = status(&self.machines[index]).await?;
                let heard =
                    status.lines().filter(|line| line.starts_with("Peer:") && !line.ends_with("silent")).count();
                ensure!(
                    heard + 1 == running.len() && !status.contains("not ready") && !status.contains("Problem"),
                    "{status}"
                );
                ensure!(is_active(&status) == self.answers(index).await?, "the addresses do not follow: {status}");
                active.extend(is_active(&status).then_some(index));
            }
            ensure!(active.len() == 1, "active are {active:?}");
            Ok(active[0])
        })
        .await
    }

    /// Whether the machine's kernel answers for the frontend.
    async fn answers(&self, index: usize) -> anyhow::Result<bool> {
        let addresses = self.machines[index].output("ip", &["address", "show", "eth0"]).await?;
        Ok(addresses.contains(&format!(" {}/", self.addresses[0].ip())))
    }

    fn role_changes(&self) -> usize {
        self.machines.iter().map(|machine| machine.console().matches("changed role").count()).sum()
    }
}

async fn status(machine: &HostMachine) -> anyhow::Result<String> {
    machine.output(binary("fairlead-agent"), &["status"]).await
}

fn is_active(status: &str) -> bool {
    status.lines().any(|line| line.split_whitespace().take(2).eq(["Role:", "active"]))
}
