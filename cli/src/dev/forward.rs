//! `dev forward`: relays a port of this host to a balancer.
//!
//! The connections come from a small machine on the balancer's network, which exists for as long as
//! the command runs. So they pass the same firewalls and source ranges as any client's.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::str::FromStr;
use std::time::Duration;

use anyhow::Context;
use fairlead_host::Sandbox;
use fairlead_proto::v1::{LoadBalancer, Machine, MachineSpec, PortSpec};
use fairlead_proto::{Kind, READY};
use fairlead_rpc::{Client, shutdown_signal};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep};

use super::exec;
use super::folder::{Folder, HOST};
use crate::output;

const OWNER: &str = "dev-forward";
const BOOT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub struct Ports {
    /// None is the balancer's own if that can be had. 0 is any.
    local: Option<u16>,
    remote: u16,
}

impl FromStr for Ports {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Ok(match text.split_once(':') {
            None => Self { local: None, remote: text.parse()? },
            Some(("", remote)) => Self { local: Some(0), remote: remote.parse()? },
            Some((local, remote)) => Self { local: Some(local.parse()?), remote: remote.parse()? },
        })
    }
}

impl Ports {
    async fn listen(self) -> anyhow::Result<TcpListener> {
        let bind = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port));
        match (self.local, bind(self.local.unwrap_or(self.remote)).await) {
            (None, Err(_)) => Ok(bind(0).await?),
            (_, bound) => bound.context("cannot listen on the local port"),
        }
    }
}

pub async fn run(folder: &Folder, client: &Client, name: &str, ports: Ports) -> anyhow::Result<()> {
    let balancer = client.get::<LoadBalancer>(name).await?.with_context(|| format!("no LoadBalancer {name:?}"))?;
    let target = target(&balancer, ports.remote)?;
    let listener = ports.listen().await?;

    // The port makes the name unique, and the next forward from it removes what a killed one left.
    let machine_name = format!("forward-{}", listener.local_addr()?.port());
    let network = balancer.spec.default_network.clone().unwrap_or_default();
    let port = PortSpec { network: network.network, subnet: network.subnet, ..PortSpec::default() };
    let spec = MachineSpec { cloud: HOST.into(), image: "idle".into(), ports: vec![port], ..MachineSpec::default() };
    let forward = async {
        remove(client, &machine_name).await?;
        boot(client, Machine::new(&machine_name, spec).owned_by(OWNER)).await?;
        serve(&listener, &exec::find(folder, balancer.project(), &machine_name)?, target).await
    };
    let mut hang_up = signal(SignalKind::hangup())?;
    let outcome = tokio::select! {
        biased;
        () = shutdown_signal() => Ok(()),
        _ = hang_up.recv() => Ok(()),
        outcome = forward => outcome,
    };
    outcome.and(remove(client, &machine_name).await)
}

fn target(balancer: &LoadBalancer, port: u16) -> anyhow::Result<SocketAddr> {
    let name = balancer.name();
    anyhow::ensure!(balancer.spec.cloud == HOST, "{name:?} is not on the host cloud");
    let listeners = balancer.spec.listeners.iter().filter(|listener| listener.protocol != "UDP");
    let ports: Vec<_> = listeners.map(|listener| listener.port).collect();
    anyhow::ensure!(ports.contains(&port.into()), "{name:?} has no TCP listener on {port}, only on {ports:?}");
    let address = balancer.status.addresses.first().with_context(|| format!("{name:?} has no address yet"))?;
    Ok((address.parse::<IpAddr>()?, port).into())
}

async fn boot(client: &Client, machine: Machine) -> anyhow::Result<()> {
    let (mut machine, deadline) = (client.apply(machine).await?, Instant::now() + BOOT);
    while !machine.is_ready() {
        let why = machine.condition(READY).map(|it| it.message.as_str()).unwrap_or_default();
        anyhow::ensure!(Instant::now() < deadline, "the Machine {:?} is not ready: {why}", machine.name());
        sleep(Duration::from_millis(20)).await;
        machine = client.get(machine.name()).await?.context("the Machine was deleted")?;
    }
    Ok(())
}

async fn remove(client: &Client, name: &str) -> anyhow::Result<()> {
    let deadline = Instant::now() + BOOT;
    while !client.delete::<Machine>(name, OWNER).await?.gone {
        anyhow::ensure!(Instant::now() < deadline, "the Machine {name:?} is still being deleted");
        sleep(Duration::from_millis(20)).await;
    }
    Ok(())
}

async fn serve(listener: &TcpListener, machine: &Sandbox, target: SocketAddr) -> anyhow::Result<()> {
    output::print(format_args!("Forwarding from {} -> {}", listener.local_addr()?, target.port()))?;
    loop {
        let (local, _) = listener.accept().await?;
        let socket = machine.in_network(if target.is_ipv4() { TcpSocket::new_v4 } else { TcpSocket::new_v6 })??;
        tokio::spawn(async move {
            if let Err(error) = relay(local, socket, target).await {
                output::warn(format_args!("a connection to {target} failed: {error}"));
            }
        });
    }
}

async fn relay(mut local: TcpStream, socket: TcpSocket, target: SocketAddr) -> std::io::Result<()> {
    let mut remote = tokio::time::timeout(Duration::from_secs(10), socket.connect(target)).await??;
    local.set_nodelay(true).and_then(|()| remote.set_nodelay(true))?;
    tokio::io::copy_bidirectional(&mut local, &mut remote).await.map(drop)
}
