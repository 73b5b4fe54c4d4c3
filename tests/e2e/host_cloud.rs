//! The host cloud on real packets, driven through its own API.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, ensure};
use fairlead_proto::Code;
use fairlead_proto::internal::{AllowedAddress, ObjectType, SecurityRule, ServerState};
use fairlead_tests::host_cloud::{HostCloud, network, port, tcp};
use fairlead_tests::{HostMachine, PATIENCE, Stack, eventually};
use rustix::net::{
    AddressFamily, Protocol, SendFlags, SocketAddrAny, SocketFlags, SocketType, netdevice, sendto, socket_with,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::timeout;

const CIDRS: [&str; 2] = ["198.18.1.0/24", "fd00:1::/64"];
const CLIENT: [&str; 2] = ["198.18.1.10", "fd00:1::10"];
const WEB: [&str; 2] = ["198.18.1.20", "fd00:1::20"];
/// A packet crosses in microseconds, and every use is beside a like exchange that succeeds.
const DROPPED: Duration = Duration::from_millis(300);

fn echo(address: &str) -> SocketAddr {
    SocketAddr::new(address.parse().unwrap(), 8080)
}

async fn reaches(client: &HostMachine, address: &str) -> String {
    eventually(&format!("{address} answers"), async || Ok(client.get(echo(address)).await?)).await
}

async fn is_dropped<T>(exchange: impl Future<Output = T>) -> bool {
    timeout(DROPPED, exchange).await.is_err()
}

async fn request(connection: &mut TcpStream) -> std::io::Result<()> {
    connection.write_all(b"GET / HTTP/1.1\r\nHost: test\r\n\r\n").await?;
    let length = connection.read(&mut [0; 512]).await?;
    if length == 0 { Err(ErrorKind::UnexpectedEof.into()) } else { Ok(()) }
}

#[tokio::test]
async fn groups_admit_what_their_rules_say_and_a_removed_rule_cuts_its_connections() {
    let stack = Stack::start().await;
    let cloud = HostCloud::of(&stack);
    let net = cloud.create("net", network(&CIDRS, "")).await;
    let (clients, servers) = (cloud.group("clients").await, cloud.group("servers").await);
    cloud.machine("client", "idle", [port(&net, &CLIENT, Some(&[&clients]))]).await;
    cloud.machine("stranger", "idle", [port(&net, &["198.18.1.11", "fd00:1::11"], None)]).await;
    cloud.machine("web", "echo", [port(&net, &WEB, Some(&[&servers]))]).await;
    let (client, stranger) = (stack.machine("client"), stack.machine("stranger"));

    for (ipv6, (from, to)) in [false, true].into_iter().zip(CLIENT.into_iter().zip(WEB)) {
        assert!(is_dropped(client.connect(echo(to))).await);
        let from_clients = SecurityRule { ipv6, remote_group_id: clients.id.clone(), ..tcp(8080) };
        let udp = SecurityRule { ipv6, protocol: Some(17), remote_cidr: from.into(), ..tcp(8080) };
        let rules = cloud.add_rules(&servers, vec![from_clients, udp]).await.unwrap();
        assert_eq!(reaches(&client, to).await, format!("web {from}"));
        assert_eq!(client.ask(echo(to)).await.unwrap(), format!("web {from}"));
        assert!(is_dropped(stranger.connect(echo(to))).await);

        let mut connection = client.connect(echo(to)).await.unwrap();
        request(&mut connection).await.unwrap();
        cloud.remove_rules(&servers, &rules[1..]).await;
        assert!(is_dropped(client.ask(echo(to))).await);
        request(&mut connection).await.unwrap();
        cloud.remove_rules(&servers, &rules).await;
        assert!(is_dropped(request(&mut connection)).await);
    }
    stack.assert_clean().await;
}

#[tokio::test]
async fn a_port_sends_only_from_its_own_and_its_allowed_addresses() {
    let stack = Stack::start().await;
    let cloud = HostCloud::of(&stack);
    let (net, open) = (cloud.create("net", network(&CIDRS, "")).await, cloud.group("open").await);
    let ports = cloud.machine("client", "idle", [port(&net, &CLIENT, Some(&[&open]))]).await.1;
    cloud.machine("web", "echo", [port(&net, &WEB, None)]).await;
    let client = stack.machine("client");

    for (extra, to) in ["198.18.1.99", "fd00:1::99"].into_iter().zip(WEB) {
        reaches(&client, to).await;
        stack.exec("client", &["ip", "address", "add", extra, "dev", "eth0"]).await.ok();
        let dial = async || {
            let socket = client.tcp_socket(echo(to));
            socket.bind((extra.parse::<IpAddr>().unwrap(), 0).into())?;
            socket.connect(echo(to)).await
        };
        let passes = async || eventually("the address passes", async || Ok(dial().await?)).await;
        assert!(is_dropped(dial()).await);
        let pair = AllowedAddress { address: extra.into(), mac: String::new() };
        cloud.edit_port(&ports[0], |port| port.allowed_addresses = vec![pair]).await.unwrap();
        passes().await;
        cloud
            .edit_port(&ports[0], |port| (port.port_security, port.security_group_ids) = (false, vec![]))
            .await
            .unwrap();
        passes().await;
        cloud.edit_port(&ports[0], |_| {}).await.unwrap();
        assert!(is_dropped(dial()).await);
        stack.exec("client", &["ip", "address", "delete", extra, "dev", "eth0"]).await.ok();
    }
    cloud.edit_port(&ports[0], |port| port.security_group_ids.clear()).await.unwrap();
    assert!(is_dropped(client.connect(echo(WEB[0]))).await, "a port without a group sends nothing");
    stack.assert_clean().await;
}

/// An empty datagram to port 8080, in a broadcast frame with this many tags for VLAN 0, which Linux ignores.
fn send_tagged(machine: &HostMachine, tags: usize, [from, to]: [Ipv4Addr; 2]) {
    let mut ip = [[0x45, 0, 0, 28], [0; 4], [64, 17, 0, 0], from.octets(), to.octets()].concat();
    let sum: u32 = ip.chunks(2).map(|word| u32::from(word[0]) << 8 | u32::from(word[1])).sum();
    ip[10..12].copy_from_slice(&(!((sum % 0xffff) as u16)).to_be_bytes());
    let packet = [&[0, 0, 0x81, 0].repeat(tags - 1)[..], &[0, 0, 8, 0], &ip, &[4, 0, 0x1f, 0x90, 0, 8, 0, 0]].concat();

    let open = || socket_with(AddressFamily::PACKET, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
    let socket = machine.enter(open).unwrap();
    let (family, index) = (AddressFamily::PACKET.as_raw(), netdevice::name_to_index(&socket, "eth0").unwrap());
    let link = [&family.to_ne_bytes()[..], &[0x81, 0], &index.to_ne_bytes(), &[0, 0, 0, 6], &[0xff; 8]].concat();
    // SAFETY: these are the 20 bytes of a sockaddr_ll.
    let link = unsafe { SocketAddrAny::read(link.as_ptr().cast(), 20) };
    sendto(&socket, &packet, SendFlags::empty(), &link).unwrap();
}

#[tokio::test]
async fn a_vlan_tag_gets_no_packet_past_a_ports_groups() {
    let stack = Stack::start().await;
    let cloud = HostCloud::of(&stack);
    let net = cloud.create("net", network(&CIDRS[..1], "")).await;
    let address = |name: &str| Ipv4Addr::new(198, 18, 1, 10 + name.len() as u8);
    for (name, groups) in [("one", None), ("other", None), ("closed", Some(&[][..]))] {
        cloud.machine(name, "idle", [port(&net, &[&address(name).to_string()], groups)]).await;
    }
    for (from, to, passes) in [("one", "other", true), ("one", "closed", false), ("closed", "other", false)] {
        let receiver = stack.machine(to).udp((address(to), 8080).into());
        for tags in [1, 2] {
            send_tagged(&stack.machine(from), tags, [from, to].map(address));
            let patience = if passes { PATIENCE } else { DROPPED };
            assert_eq!(timeout(patience, receiver.recv(&mut [0])).await.is_ok(), passes, "{from} to {to}, {tags} tags");
        }
    }
    stack.assert_clean().await;
}

#[tokio::test]
async fn a_port_keeps_its_own_state_and_knows_protocols_by_number() {
    let stack = Stack::start().await;
    let cloud = HostCloud::of(&stack);
    let (net, pair) = (cloud.create("net", network(&CIDRS, "")).await, cloud.group("pair").await);
    let moving: SocketAddr = "198.18.1.99:5000".parse().unwrap();
    for (name, address) in [("active", "198.18.1.11"), ("standby", "198.18.1.12")] {
        let ports = cloud.machine(name, "idle", [port(&net, &[address], Some(&[&pair]))]).await.1;
        let allowed = AllowedAddress { address: moving.ip().to_string(), mac: String::new() };
        cloud.edit_port(&ports[0], |port| port.allowed_addresses = vec![allowed]).await.unwrap();
    }
    cloud.machine("backend", "idle", [port(&net, &WEB, None)]).await;
    let [active, standby, backend] = ["active", "standby", "backend"].map(|name| stack.machine(name));
    let address =
        async |machine, verb| stack.exec(machine, &["ip", "address", verb, "198.18.1.99", "dev", "eth0"]).await;
    let far = backend.udp(echo(WEB[0]));
    let arrives = async |near: &UdpSocket| {
        far.send_to(b"reply", moving).await.unwrap();
        !is_dropped(near.recv(&mut [0; 8])).await
    };

    address("active", "add").await.ok();
    let near = active.udp(moving);
    near.send_to(b"request", echo(WEB[0])).await.unwrap();
    far.recv(&mut [0; 8]).await.unwrap();
    eventually("the reply arrives", async || arrives(&near).await.then_some(()).context("it is lost")).await;
    address("active", "delete").await.ok();
    address("standby", "add").await.ok();
    stack.exec("backend", &["ip", "neighbour", "flush", "all"]).await.ok();
    let near = standby.udp(moving);
    assert!(!arrives(&near).await, "the standby's port has seen no request");
    cloud.add_rules(&pair, vec![SecurityRule { protocol: Some(17), ..tcp(5000) }]).await.unwrap();
    eventually("the reply arrives", async || arrives(&near).await.then_some(()).context("it is lost")).await;

    let vrrp = SecurityRule { protocol: Some(112), remote_group_id: pair.id.clone(), ..SecurityRule::default() };
    let echo_request = SecurityRule { protocol: Some(1), port_min: Some(8), ..SecurityRule::default() };
    // An echo request with no data, and its checksum.
    let packet = [8, 0, 0xf7, 0xff, 0, 0, 0, 0];
    for rule in [vrrp, echo_request] {
        let protocol = Protocol::from_raw(rule.protocol.unwrap().try_into().unwrap());
        let [sender, receiver] = [&active, &standby].map(|machine| {
            let raw = || socket_with(AddressFamily::INET, SocketType::RAW, SocketFlags::NONBLOCK, Some(protocol));
            UdpSocket::from_std(machine.enter(raw).unwrap().into()).unwrap()
        });
        let crosses = async || {
            sender.send_to(&packet, echo("198.18.1.12")).await.unwrap();
            (!is_dropped(receiver.recv(&mut [0; 64])).await).then_some(()).context("it is lost")
        };
        assert!(crosses().await.is_err());
        cloud.add_rules(&pair, vec![rule]).await.unwrap();
        eventually("the protocol passes", crosses).await;
    }
    stack.assert_clean().await;
}

#[tokio::test]
async fn a_large_group_changes_by_single_rules() {
    let stack = Stack::builder().env("FAIRLEAD_RULE_QUOTA", "2003").start().await;
    let cloud = HostCloud::of(&stack);
    let (net, large) = (cloud.create("net", network(&CIDRS, "")).await, cloud.group("large").await);
    cloud.machine("client", "idle", [port(&net, &CLIENT, None)]).await;
    cloud.machine("web", "echo", [port(&net, &WEB, Some(&[&large]))]).await;
    let client = stack.machine("client");

    let rules = cloud.add_rules(&large, (7000..9000).map(tcp).collect()).await.unwrap();
    reaches(&client, WEB[0]).await;
    assert_eq!(cloud.add_rules(&large, vec![tcp(1), tcp(8080)]).await.unwrap_err().code, Code::AlreadyExists);
    assert_eq!(cloud.add_rules(&large, vec![tcp(1), tcp(2)]).await.unwrap_err().reason, "OverQuota");
    cloud.remove_rules(&large, &rules[1080..=1080]).await;
    assert!(is_dropped(client.connect(echo(WEB[0]))).await);
    let beside = client.connect(SocketAddr::new(WEB[0].parse().unwrap(), 8081)).await;
    assert_eq!(beside.unwrap_err().kind(), ErrorKind::ConnectionRefused);
    assert_eq!(cloud.delete(ObjectType::SecurityGroup, &large).await.unwrap_err().reason, "InUse");
    assert_eq!(cloud.delete(ObjectType::Network, &net).await.unwrap_err().reason, "InUse");
    stack.assert_clean().await;
}

#[tokio::test]
async fn only_networks_on_one_router_reach_each_other() {
    let stack = Stack::start().await;
    let cloud = HostCloud::of(&stack);
    let near = cloud.create("near", network(&CIDRS, "core")).await;
    let (cidrs, far_addresses) = (["198.18.2.0/24", "fd00:2::/64"], ["198.18.2.20", "fd00:2::20"]);
    let far = cloud.create("far", network(&cidrs, "edge")).await;
    cloud.machine("client", "idle", [port(&near, &CLIENT, None)]).await;
    cloud.machine("web", "echo", [port(&far, &far_addresses, None)]).await;
    let client = stack.machine("client");
    assert!(client.get(echo(far_addresses[0])).await.is_err());

    cloud.update(&far, network(&cidrs, "core")).await.unwrap();
    for (from, to) in CLIENT.into_iter().zip(far_addresses) {
        assert_eq!(reaches(&client, to).await, format!("web {from}"));
    }
    let clash = cloud.try_create("clash", network(&["198.18.0.0/16"], "core")).await.unwrap_err();
    assert_eq!(clash.reason, "Overlap");

    cloud.update(&near, network(&CIDRS, "")).await.unwrap();
    for to in far_addresses {
        assert_eq!(client.get(echo(to)).await.unwrap_err().kind(), ErrorKind::NetworkUnreachable);
    }
    stack.assert_clean().await;
}

#[tokio::test]
async fn machines_outlive_the_service_and_come_back_after_down_and_up() {
    let stack = Stack::start().await;
    let cloud = HostCloud::of(&stack);
    let (net, web) = (cloud.create("net", network(&CIDRS, "core")).await, cloud.group("web").await);
    cloud.add_rules(&web, vec![tcp(8080)]).await.unwrap();
    cloud.machine("client", "idle", [port(&net, &CLIENT, None)]).await;
    let server = cloud.machine("web", "echo", [port(&net, &WEB, Some(&[&web]))]).await.0;
    let victim = cloud.machine("victim", "echo", [port(&net, &["198.18.1.30"], None)]).await.0;
    let (client, pid) = (stack.machine("client"), stack.machine("web").pid());
    std::fs::write(client.disk().join("note"), "kept").unwrap();

    reaches(&client, "198.18.1.30").await;
    stack.machine("victim").cut_link(0);
    assert!(is_dropped(client.connect(echo("198.18.1.30"))).await);
    stack.machine("victim").mend_link(0);
    reaches(&client, "198.18.1.30").await;
    stack.machine("victim").power_off();
    eventually("the server is stopped", async || {
        ensure!(cloud.state(&victim).await == ServerState::Stopped);
        Ok(())
    })
    .await;

    let mut connection = client.connect(echo(WEB[0])).await.unwrap();
    stack.kill("host");
    request(&mut connection).await.unwrap();
    stack.up().await;
    request(&mut connection).await.unwrap();
    assert_eq!(stack.machine("web").pid(), pid);
    assert_eq!(cloud.state(&victim).await, ServerState::Stopped);
    assert!(is_dropped(client.ask(echo(WEB[0]))).await);

    stack.cli(&["dev", "down"]).await.ok();
    assert!(!client.is_running());
    stack.up().await;
    assert_eq!(cloud.state(&victim).await, ServerState::Running);
    assert_eq!(reaches(&client, WEB[0]).await, "web 198.18.1.10");
    assert!(is_dropped(client.ask(echo(WEB[0]))).await);
    assert_eq!(std::fs::read_to_string(client.disk().join("note")).unwrap(), "kept");

    let disk = stack.machine("web").disk();
    assert!(stack.cli(&["dev", "discard", &server.id, "unknown"]).await.failed().contains("no object"));
    assert!(disk.exists());
    stack.cli(&["dev", "discard", &server.id]).await.ok();
    assert!(!disk.exists());
    stack.assert_clean().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restart_of_the_service_loses_no_packet() {
    let stack = Stack::start().await;
    let cloud = HostCloud::of(&stack);
    let (net, web) = (cloud.create("net", network(&CIDRS, "")).await, cloud.group("web").await);
    // Many rules make the kernel take its time over a change of tables.
    let rules = (1..2000).map(tcp).chain([SecurityRule { protocol: Some(17), ..tcp(8080) }]);
    cloud.add_rules(&web, rules.collect()).await.unwrap();
    cloud.machine("client", "idle", [port(&net, &CLIENT, None)]).await;
    cloud.machine("web", "echo", [port(&net, &WEB, Some(&[&web]))]).await;
    let client = stack.machine("client");
    eventually("it answers", async || Ok(client.ask(echo(WEB[0])).await?)).await;

    let socket = client.udp(([0; 4], 0).into());
    let questions = tokio::spawn(async move {
        loop {
            socket.send_to(b"?", echo(WEB[0])).await.unwrap();
            timeout(Duration::from_secs(3), socket.recv(&mut [0; 64])).await.expect("no packet is lost").unwrap();
        }
    });
    for _ in 0..5 {
        stack.restart("host").await;
    }
    assert!(timeout(Duration::from_secs(4), questions).await.is_err(), "a packet was lost");
}
