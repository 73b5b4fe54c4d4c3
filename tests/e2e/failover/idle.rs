//! Connections that are silent through a handover, and whose next packet ends them.

use std::io::ErrorKind;
use std::net::{Ipv6Addr, SocketAddr};

use anyhow::ensure;
use fairlead_tests::{PATIENCE, eventually, manifest};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::{Scene, is_active, status};

/// How a connection's end sees it close.
async fn ending(end: &mut TcpStream) -> Result<usize, ErrorKind> {
    timeout(PATIENCE, end.read(&mut [0])).await.expect("the close arrives").map_err(|error| error.kind())
}

async fn either_end_closes_after_a_roll(listener: &str, tracked: bool) {
    let scene = Scene::start().await;
    let backend = scene.stack.machine("web-3").listen((Ipv6Addr::UNSPECIFIED, 80).into());
    let spec = format!(
        "{{replicas: 1, defaultNetwork: {{network: front}}, additionalNetworks: [{{network: other}}], \
        machineSelector: {{network: other}}, listeners: [{listener}]}}"
    );
    scene.stack.apply(&manifest("LoadBalancer", "web", &spec)).await;
    let group = scene.group_of(1, &[]).await;
    let old = &group.machines[0];
    old.until_tracking(tracked).await;

    let connect = async |frontend: SocketAddr| {
        let mut client = scene.client.connect(frontend).await.unwrap();
        client.write_all(b"!").await.unwrap();
        let (mut server, _) = backend.accept().await.unwrap();
        while server.read_u8().await.unwrap() != b'!' {}
        server.write_all(b"!").await.unwrap();
        client.read_u8().await.unwrap();
        [client, server]
    };
    // In each pair the first end closes: once the server, and once the client.
    let mut pairs = Vec::new();
    for &frontend in &group.addresses {
        let [client, server] = connect(frontend).await;
        pairs.extend([[server, client], connect(frontend).await]);
    }
    let lasting = if tracked { Some(connect(group.addresses[0]).await) } else { None };
    // A delayed ACK would tell the successor's firewall of its connection.
    eventually("the connections are silent", async || {
        for machine in [old, &scene.stack.machine("web-3")] {
            let sockets = machine.output("ss", &["-Htno", "state", "established", "sport = :80"]).await?;
            ensure!(!sockets.contains("timer:"), "{sockets}");
        }
        Ok(())
    })
    .await;

    scene.stack.cli(&["replace", &group.names[0]]).await.ok();
    eventually("it has handed over", async || {
        ensure!(!old.is_running() || !is_active(&status(old).await?) && !group.answers(0).await?);
        Ok(())
    })
    .await;
    for [first, second] in &mut pairs {
        first.shutdown().await.unwrap();
        assert_eq!(ending(second).await, Ok(0));
    }
    // Only now, since a reset that comes before the nudge is not sent again.
    for [mut first, second] in pairs {
        second.set_zero_linger().unwrap();
        drop(second);
        assert_eq!(ending(&mut first).await, Err(ErrorKind::ConnectionReset));
    }
    scene.group_of(1, &group.names).await;
    // No machine is left to nudge it again, so the ports on both its legs must remember it for its idle hour.
    for port in lasting.iter().flat_map(|[client, server]| [client.local_addr(), server.peer_addr()]) {
        let (table, port) = (scene.client.cloud_flows(), format!("port={} ", port.unwrap().port()));
        let entries = table.lines().filter(|it| it.contains(&port) && it.contains(" ESTABLISHED "));
        let seconds: Vec<u32> = entries.map(|it| it.split_whitespace().nth(4).unwrap().parse().unwrap()).collect();
        assert!(seconds.len() >= 2 && seconds.iter().all(|left| *left > 3600), "{port}in {table}");
    }
    scene.stack.assert_clean().await;
}

#[tokio::test]
async fn either_end_closes_an_idle_translated_connection_after_a_roll() {
    either_end_closes_after_a_roll("{port: 80}", true).await;
}

#[tokio::test]
async fn either_end_closes_an_idle_proxied_connection_after_a_roll_and_ends_the_drain() {
    either_end_closes_after_a_roll("{port: 80, proxyProtocol: v1}", false).await;
}
