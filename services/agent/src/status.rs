//! `fairlead-agent status`: the running agent describes itself on a socket that only its machine can reach.

use std::fmt::{self, Write};
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use anyhow::{Context, Result};
use fairlead_proto::v1::AgentReport;
use tokio::io::AsyncWriteExt;

use crate::config::Config;
use crate::failover::Standing;

/// Abstract names belong to the network namespace, so this one also keeps a second agent off the machine.
fn address() -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name("fairlead-agent")
}

pub fn print() -> Result<()> {
    let mut agent = UnixStream::connect_addr(&address()?).context("no agent runs on this machine")?;
    agent.set_read_timeout(Some(Duration::from_secs(10)))?;
    match io::copy(&mut agent, &mut io::stdout()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error).context("the agent does not answer"),
        _ => Ok(()),
    }
}

pub fn claim() -> Result<tokio::net::UnixListener> {
    let listener = UnixListener::bind_addr(&address()?).context("another agent runs on this machine")?;
    listener.set_nonblocking(true)?;
    Ok(tokio::net::UnixListener::from_std(listener)?)
}

pub async fn serve(listener: &tokio::net::UnixListener, describe: impl Fn() -> String) -> Result<()> {
    loop {
        match listener.accept().await {
            Ok((mut asker, _)) => {
                let text = describe();
                tokio::spawn(async move { asker.write_all(text.as_bytes()).await });
            }
            Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
        }
    }
}

pub fn describe(out: &mut String, config: &Config, standing: &Standing, report: &AgentReport) -> fmt::Result {
    let group = &config.group;
    let role = if standing.active { "active" } else { "standby" };
    let notes = [(!report.ready, ", not ready"), (group.retiring, ", retiring"), (report.drained, ", drained")];
    let notes: String = notes.iter().filter(|(applies, _)| *applies).map(|(_, note)| *note).collect();
    writeln!(out, "Machine:        {}\nRole:           {role}{notes}", group.machine)?;
    writeln!(out, "Generation:     {}\nTakeovers:      {}", report.generation, report.takeovers)?;
    for peer in &group.peers {
        let state = match standing.peers.iter().find(|path| path.machine == peer.machine) {
            None => "silent",
            Some(_) if standing.leader.as_ref() == Some(&peer.machine) => "active",
            Some(path) if path.draining => "draining",
            Some(_) => "standby",
        };
        writeln!(out, "Peer:           {}, {state}", peer.machine)?;
    }
    for problem in &report.problems {
        writeln!(
            out,
            "Problem:        {}: {}",
            [&*problem.reason, &problem.balancer].join(" ").trim(),
            problem.message
        )?;
    }
    for (balancer, reported) in config.balancers.iter().zip(&report.balancers) {
        let addresses: Vec<_> = balancer.addresses.iter().map(ToString::to_string).collect();
        writeln!(out, "\n{} on {}", balancer.name, addresses.join(", "))?;
        for listener in &reported.listeners {
            let fairlead_proto::v1::ListenerStatus { protocol, port, connections, bytes_in, bytes_out, .. } = listener;
            writeln!(
                out,
                "  {protocol} {port}: {connections} connections, {bytes_in} bytes in, {bytes_out} bytes out"
            )?;
            for endpoint in &listener.endpoints {
                let healthy = format!("healthy, weight {}", endpoint.weight);
                let state = if endpoint.healthy() { &healthy } else { &endpoint.reason };
                writeln!(out, "    {} port {}: {state}", endpoint.address, endpoint.port)?;
            }
        }
    }
    Ok(())
}
