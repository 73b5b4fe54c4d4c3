//! Clients and endpoints on several networks, and behind routers.

use fairlead_proto::{Kind, READY};
use tokio::io::AsyncReadExt;

use super::*;

#[tokio::test]
async fn clients_are_served_from_wherever_they_are() {
    let stack = Stack::start().await;
    let listener = "listeners: [{port: 80, targetPort: 8080}, {protocol: UDP, port: 80, targetPort: 8080}]";
    let manifests = [
        manifest("Network", "front", "{cidrs: [198.18.1.0/24], router: core}"),
        manifest("Network", "back", "{cidrs: [198.18.2.0/24], router: core}"),
        manifest("Network", "office", "{cidrs: [198.18.3.0/24], router: core}"),
        manifest("Firewall", "open", OPEN),
        machine("remote", "idle", "office", ""),
        machine("neighbour", "idle", "back", ""),
        machine("web-1", "echo", "back", WEB_1),
        balancer("two", &format!("{listener}, endpoints: [{{address: {WEB_1}}}]")),
        manifest(
            "LoadBalancer",
            "one",
            &format!("{{defaultNetwork: {{network: back}}, {listener}, endpoints: [{{address: {WEB_1}}}]}}"),
        ),
    ];
    stack.apply_ready(&manifests.concat()).await;
    for balancer in ["one", "two"] {
        let address = at(&stack.ready(balancer).await, 80);
        for client in ["remote", "neighbour", "web-1"] {
            let machine = stack.machine(client);
            for reply in [machine.get(address).await, machine.ask(address).await] {
                assert_eq!(name_in(&reply.unwrap_or_else(|error| panic!("{client} to {balancer}: {error}"))), "web-1");
            }
        }
    }
    stack.assert_clean().await;
}

#[tokio::test]
async fn endpoints_are_reached_behind_the_router_of_any_network() {
    let stack = Stack::start().await;
    let endpoints = "[{address: 198.18.3.10}, {address: 198.18.4.10, network: back}]";
    let manifests = [
        manifest("Network", "front", "{cidrs: [198.18.1.0/24], router: outer}"),
        manifest("Network", "near", "{cidrs: [198.18.3.0/24], router: outer}"),
        manifest("Network", "back", "{cidrs: [198.18.2.0/24], router: inner}"),
        manifest("Network", "far", "{cidrs: [198.18.4.0/24], router: inner}"),
        manifest("Firewall", "open", OPEN),
        machine("client", "idle", "front", ""),
        machine("near", "echo", "near", "198.18.3.10"),
        machine("far", "echo", "far", "198.18.4.10"),
        balancer("web", &format!("listeners: [{{port: 80, targetPort: 8080}}], endpoints: {endpoints}")),
    ];
    stack.apply_ready(&manifests.concat()).await;
    let web = all_healthy(&stack, "web").await;
    assert_eq!(answerers(&stack.machine("client"), at(&web, 80)).await, ["far", "near"]);
    stack.assert_clean().await;
}

#[tokio::test]
async fn overlapping_networks_are_named_when_applied_or_once_they_are_known() {
    let stack = Stack::start().await;
    let overlap = r#"198.18.0.0/16 on network "front" overlaps 198.18.2.0/24 on network "back""#;
    stack.apply_ready(&manifest("Network", "front", "{cidrs: [198.18.0.0/16]}")).await;
    stack.apply(&balancer("early", &web(&[]))).await;
    let says =
        |text: &'static str| move |it: &LoadBalancer| it.condition(READY).is_some_and(|it| it.message.contains(text));
    stack.wait_until("early", "it names the missing network", says("\"back\"")).await;

    stack.apply_ready(&manifest("Network", "back", "{cidrs: [198.18.2.0/24]}")).await;
    stack.wait_until("early", "it names both", says(overlap)).await;
    assert!(stack.cli_with_input(&["apply", "-f", "-"], balancer("late", &web(&[]))).await.failed().contains(overlap));
    assert_eq!(machine_count(&stack).await, 0);
    stack.assert_clean().await;
}

#[tokio::test]
async fn a_megabyte_crosses_a_narrow_hop_both_ways() {
    let stack = Stack::start().await;
    // The client's own network is wide, so its MSS hides nothing: only ICMP tells of the narrow one.
    let manifests = [
        manifest("Network", "office", "{cidrs: [198.18.3.0/24], router: core}"),
        manifest("Network", "front", "{cidrs: [198.18.1.0/24], router: core, mtu: 1280}"),
        manifest("Network", "back", "{cidrs: [198.18.2.0/24]}"),
        manifest("Firewall", "open", OPEN),
        machine("client", "idle", "office", ""),
        machine("web-1", "echo", "back", WEB_1),
        balancer(
            "web",
            &format!("listeners: [{{port: 9000}}], healthCheck: {{port: 8080}}, endpoints: [{{address: {WEB_1}}}]"),
        ),
    ];
    stack.apply_ready(&manifests.concat()).await;
    let backend = stack.machine("web-1").listen(([0; 4], 9000).into());
    let mut client = stack.machine("client").connect(at(&stack.ready("web").await, 9000)).await.unwrap();
    let (mut server, _) = backend.accept().await.unwrap();

    let sent: Vec<u8> = (0..1 << 20).map(|index: u32| (index % 251) as u8).collect();
    let pass = async |from: &mut TcpStream, to: &mut TcpStream| {
        let mut received = vec![0; sent.len()];
        let both = async { tokio::try_join!(from.write_all(&sent), to.read_exact(&mut received)) };
        tokio::time::timeout(fairlead_tests::PATIENCE, both).await.expect("it all arrives").unwrap();
        assert!(received == sent);
    };
    pass(&mut server, &mut client).await;
    pass(&mut client, &mut server).await;
    stack.assert_clean().await;
}

#[tokio::test]
async fn a_balancer_gets_the_address_it_asks_for_and_keeps_it() {
    let stack = Stack::start().await;
    let client = scene(&stack).await;
    let on = |name: &str, default: &str, rest: &str| {
        let networks =
            format!("defaultNetwork: {{network: front, {default}}}, additionalNetworks: [{{network: back}}]");
        manifest("LoadBalancer", name, &format!("{{share: edge, {networks}, {rest}}}"))
    };
    let manifests = [
        manifest("AddressPool", "public", "{ipv4: {cidr: 198.18.1.96/28, hostBits: 0}}"),
        on("given", "addresses: [198.18.1.80]", &web(&[WEB_1])),
        on("pooled", "pool: public", &web(&[WEB_2])),
        on("six", "families: [ipv6]", &web(&["fd00:2::11"])),
    ];
    stack.apply_ready(&manifests.concat()).await;
    for (name, prefix, backend) in
        [("given", "198.18.1.80", "web-1"), ("pooled", "198.18.1.96", "web-2"), ("six", "fd00:1::", "web-1")]
    {
        let balancer: LoadBalancer = stack.ready(name).await;
        assert!(matches!(&balancer.status.addresses[..], [only] if only.starts_with(prefix)), "{balancer:?}");
        assert_eq!(name_in(&client.get(at(&balancer, 80)).await.unwrap()), backend);
    }

    let moved = on("given", "addresses: [198.18.1.81]", &web(&[WEB_1]));
    assert!(
        stack.cli_with_input(&["apply", "-f", "-"], moved).await.failed().contains("spec.defaultNetwork.addresses")
    );
    stack.apply(&on("greedy", &format!("addresses: [{CLIENT}]"), &web(&[WEB_1]))).await;
    let refused = |it: &LoadBalancer| it.condition(READY).is_some_and(|it| it.message.contains(CLIENT));
    stack.wait_until("greedy", "it names the taken address", refused).await;
    stack.assert_clean().await;
}
