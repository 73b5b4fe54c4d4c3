//! A client and a backend on two networks, and three kinds of machine between them: a router, a proxy and a balancer's.
//! Each of those has the cloud's stateful firewall on both ports.

use std::net::{Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;

use anyhow::{Context, Result, ensure};
use fairlead_proto::Kind;
use fairlead_proto::v1::{AdditionalNetwork, DefaultNetwork, Endpoint, Listener, LoadBalancer, LoadBalancerSpec};
use fairlead_tests::usage::resident_mib;
use fairlead_tests::{HostMachine, Stack, eventually, manifest};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::process::Child;
use tokio::sync::watch;

use super::{backend, proxies};

pub const PROXY_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 3);
const FRONTEND: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 4);
/// The backend has all of this /24.
const BACKEND: Ipv4Addr = Ipv4Addr::new(198, 19, 1, 0);

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub listeners: u16,
    pub endpoints: u16,
    /// With PROXY protocol v1.
    pub proxied: bool,
    /// With a source range, for which a machine that only proxies tracks connections too.
    pub guarded: bool,
}

impl Shape {
    pub fn ports(self) -> RangeInclusive<u16> {
        80..=79 + self.listeners
    }

    /// With their weights, which differ once there are many.
    pub fn endpoints(self) -> impl Iterator<Item = (SocketAddr, u32)> {
        (0..self.endpoints).map(move |index| {
            let address = Ipv4Addr::from_bits(BACKEND.to_bits() + 1 + u32::from(index % 250));
            let weight = if self.endpoints > 100 { 1 + u32::from(index) * 7 % 10 } else { 1 };
            ((address, backend::FIRST_PORT + index / 250).into(), weight)
        })
    }

    fn balancer(self) -> LoadBalancer {
        let proxy_protocol = if self.proxied { "v1" } else { "" }.to_owned();
        let listener =
            |port: u16| Listener { port: port.into(), proxy_protocol: proxy_protocol.clone(), ..Listener::default() };
        let endpoint = |(address, weight): (SocketAddr, u32)| Endpoint {
            address: address.ip().to_string(),
            port: address.port().into(),
            weight: Some(weight),
            network: String::new(),
        };
        let (network, addresses) = ("front".to_owned(), vec![FRONTEND.to_string()]);
        let spec = LoadBalancerSpec {
            default_network: Some(DefaultNetwork { network, addresses, ..DefaultNetwork::default() }),
            additional_networks: vec![AdditionalNetwork { network: "back".to_owned(), subnet: String::new() }],
            listeners: self.ports().map(listener).collect(),
            endpoints: self.endpoints().map(endpoint).collect(),
            source_ranges: Vec::from_iter(self.guarded.then(|| "198.18.0.0/16".to_owned())),
            ..LoadBalancerSpec::default()
        };
        LoadBalancer::new("web", spec)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    Routing,
    HAProxy,
    Envoy,
    Fairlead,
}

impl Way {
    /// Envoy is in no distribution, so it takes part only if it is on PATH.
    pub fn available() -> Vec<Self> {
        let has_envoy = std::process::Command::new("envoy").arg("--version").output().is_ok();
        let all = [Self::Routing, Self::HAProxy, Self::Envoy, Self::Fairlead];
        all.into_iter().filter(|way| has_envoy || *way != Self::Envoy).collect()
    }
}

/// While it lives, only one way's programs run, so each pays for its own checks.
pub struct Turn {
    pub address: SocketAddr,
    pub for_bulk: SocketAddr,
    _proxy: Option<Child>,
}

pub struct Scene {
    pub shape: Shape,
    pub client: HostMachine,
    _backend: watch::Sender<()>,
    pub stack: Stack,
}

impl Scene {
    pub async fn start(shape: Shape) -> Result<Self> {
        let stack = Stack::start().await;
        let end = |name, network, address| {
            let port = format!("{{network: {network}, addresses: [{address}], portSecurity: false}}");
            manifest("Machine", name, &format!("{{image: idle, ports: [{port}]}}"))
        };
        let middle = |name, last: u8, more| {
            let port = |network, second| format!("{{network: {network}, addresses: [198.{second}.0.{last}], {more}}}");
            let ports = [port("front", 18), port("back", 19)].join(", ");
            manifest("Machine", name, &format!("{{image: idle, firewalls: [open], ports: [{ports}]}}"))
        };
        let manifests = [
            manifest("Network", "front", "{cidrs: [198.18.0.0/16]}"),
            manifest("Network", "back", &format!("{{cidrs: [198.19.0.0/16], exclude: [{BACKEND}/24]}}")),
            manifest("Firewall", "open", "{allow: [{protocol: any, sources: [any]}]}"),
            end("client", "front", "198.18.0.10"),
            end("backend", "back", "198.19.0.10"),
            middle("router", 2, "allowedAddressPairs: [{address: 198.18.0.0/15}]"),
            middle("proxy", 3, ""),
        ];
        stack.apply_ready(&manifests.concat()).await;
        for (machine, line) in [
            ("client", "ip route add 198.19.0.0/16 via 198.18.0.2".to_owned()),
            ("backend", format!("ip route add 198.18.0.0/16 via 198.19.0.2; ip route add local {BACKEND}/24 dev lo")),
            // The congestion control that Fairlead's proxy uses. In bulk it gives the peers a tenth more than BBR does.
            ("proxy", "ip route | while read -r route; do ip route change $route congctl cubic; done".to_owned()),
            ("router", "echo 1 >/proc/sys/net/ipv4/ip_forward".to_owned()),
        ] {
            stack.machine(machine).output("sh", &["-ec", &line]).await?;
        }
        for machine in ["client", "proxy"] {
            let ports = "cd /proc/sys/net/ipv4; echo 1 >tcp_tw_reuse; echo 4096 65535 >ip_local_port_range";
            stack.machine(machine).output("sh", &["-ec", ports]).await?;
        }
        let scene = Self {
            shape,
            client: stack.machine("client"),
            _backend: backend::start(&stack.machine("backend"))?,
            stack,
        };
        scene.stack.client.apply(shape.balancer()).await?;
        scene.settled().await;
        Ok(scene)
    }

    /// The balancer's machines, the active one first, once all is well.
    pub async fn settled(&self) -> Vec<HostMachine> {
        let well = |it: &LoadBalancer| {
            let (healthy, all) = it.status.healthy.split_once('/').unwrap_or_default();
            let active = it.status.machines.iter().filter(|machine| machine.active()).count();
            it.is_ready() && it.status.machines.len() == 2 && healthy == all && active == 1 && !it.is("Degraded")
        };
        let mut machines = self.stack.wait_until("web", "is well", well).await.status.machines;
        machines.sort_by_key(|machine| !machine.active());
        machines.iter().map(|machine| self.stack.machine(&machine.name)).collect()
    }

    pub fn frontend(&self) -> SocketAddr {
        (FRONTEND, *self.shape.ports().end()).into()
    }

    pub async fn turn(&self, way: Way) -> Result<Turn> {
        let balancer = self.stack.client.get::<LoadBalancer>("web").await?.context("the balancer is gone")?;
        let machines: Vec<_> = balancer.status.machines.iter().map(|it| self.stack.machine(&it.name)).collect();
        machines.iter().for_each(|machine| machine.freeze_agent(way != Way::Fairlead));
        // When an address goes, the kernel may sweep its connection table. A lease must not run out in another's load.
        for machine in machines.iter().filter(|_| way != Way::Fairlead) {
            machine.output("ip", &["-4", "address", "flush", "dynamic"]).await?;
        }
        let (folder, at_proxy) = (self.stack.scratch(), (PROXY_ADDRESS, self.frontend().port()).into());
        let (address, command) = match way {
            Way::Routing => (self.shape.endpoints().next().context("there are no endpoints")?.0, None),
            Way::HAProxy => (at_proxy, Some(proxies::haproxy(folder, self.shape)?)),
            Way::Envoy => (at_proxy, Some(proxies::envoy(folder, self.shape)?)),
            Way::Fairlead => (self.frontend(), None),
        };
        let _proxy = command.map(|mut command| self.stack.machine("proxy").spawn(&mut command)).transpose()?;
        // Agents that wake up hold an election, and a proxy that starts checks every endpoint.
        let mut pace = tokio::time::interval(std::time::Duration::from_millis(10));
        eventually(&format!("{way:?} serves steadily"), async || {
            for _ in 0..100 {
                pace.tick().await;
                ensure!(self.client.get(address).await? == "ok");
            }
            Ok(())
        })
        .await;
        let for_bulk = if way == Way::HAProxy { (PROXY_ADDRESS, proxies::SPLICED_PORT).into() } else { address };
        Ok(Turn { address, for_bulk, _proxy })
    }

    pub async fn set_last_endpoint(&self, way: Way, present: bool) -> Result<()> {
        let last = self.shape.endpoints - 1;
        if way == Way::Fairlead {
            let shape = Shape { endpoints: last + u16::from(present), ..self.shape };
            return Ok(self.stack.client.apply(shape.balancer()).await.map(drop)?);
        }
        let mut socket = UnixStream::connect(self.stack.scratch().join(proxies::HAPROXY_SOCKET)).await?;
        let order = format!("set server web/s{last} state {}\n", if present { "ready" } else { "maint" });
        Ok(socket.write_all(order.as_bytes()).await?)
    }

    pub async fn agent_mib(&self) -> Result<f64> {
        resident_mib(self.settled().await[0].processes("fairlead-agent")[0].pid())
    }
}
