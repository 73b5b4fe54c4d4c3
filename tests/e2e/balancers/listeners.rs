//! What a listener does with each new flow.

use std::io::ErrorKind;

use fairlead_proto::{Kind, READY};
use fairlead_tests::eventually;

use super::*;

#[tokio::test]
async fn tcp_and_udp_share_a_port_in_both_families_and_are_counted() {
    let stack = Stack::start().await;
    let client = scene(&stack).await;
    let endpoints = "[{address: 198.18.2.11}, {address: 'fd00:2::12'}]";
    let listeners = "[{protocol: tcp, port: 53, targetPort: 8080}, {protocol: UDP, port: 53, targetPort: 8080}]";
    let dns = serve(&stack, "dns", &format!("listeners: {listeners}, endpoints: {endpoints}")).await;

    assert_eq!(dns.status.addresses.len(), 2);
    for (address, backend) in dns.status.addresses.iter().zip(["web-1", "web-2"]) {
        let address = SocketAddr::new(address.parse().unwrap(), 53);
        for reply in [client.get(address).await.unwrap(), client.ask(address).await.unwrap()] {
            assert_eq!(name_in(&reply), backend);
            assert!(dns.status.source_addresses.iter().any(|source| reply.contains(source)), "{reply}: {dns:?}");
        }
    }
    let counted = |it: &LoadBalancer| {
        it.status.listeners.iter().all(|it| it.connections == 2 && it.bytes_in > 0 && it.bytes_out > 0)
    };
    stack.wait_until("dns", "each listener has counted its two clients", counted).await;
    stack.assert_clean().await;
}

#[tokio::test]
async fn a_table_that_its_listeners_outgrow_is_replaced_with_flows_and_counts_kept() {
    let stack = Stack::start().await;
    let client = scene(&stack).await;
    let with_listeners = async |count: u16| {
        let listeners: Vec<_> = (1..=count).map(|port| format!("{{port: {port}, targetPort: 8080}}")).collect();
        serve(&stack, "web", &format!("listeners: [{}], endpoints: [{{address: {WEB_1}}}]", listeners.join(", "))).await
    };
    let mut connection = Connection::open(&client, at(&with_listeners(1).await, 1)).await;
    for count in [180, 200, 900] {
        let web = with_listeners(count).await;
        assert_eq!(name_in(&client.get(at(&web, count)).await.unwrap()), "web-1");
        assert_eq!(connection.answerer().await, "web-1");
    }
    let counted = |it: &LoadBalancer| {
        let used = it.status.listeners.iter().filter(|it| it.connections == 1 && it.bytes_in > 0 && it.bytes_out > 0);
        used.map(|it| it.port).eq([1, 180, 200, 900])
    };
    stack.wait_until("web", "has counted each connection", counted).await;
    stack.assert_clean().await;
}

#[tokio::test]
async fn weights_and_affinity_decide_who_answers() {
    let stack = Stack::start().await;
    let client = scene(&stack).await;
    let weighted = |one: u32, two: u32| {
        let endpoints = format!("[{{address: {WEB_1}, weight: {one}}}, {{address: {WEB_2}, weight: {two}}}]");
        format!("listeners: [{{port: 80, targetPort: 8080}}], endpoints: {endpoints}")
    };
    let address = at(&serve(&stack, "web", &weighted(3, 1)).await, 80);
    // 600 is expected, and these bounds are six standard deviations away.
    assert!((525..=675).contains(&spread(&client, address, 800).await["web-1"]));

    serve(&stack, "web", &weighted(0, 1)).await;
    assert_eq!(answerers(&client, address).await, ["web-2"]);

    let sticky = serve(&stack, "web", &format!("affinity: clientip, {}", weighted(1, 1))).await;
    assert_eq!(at(&sticky, 80), address);
    let chosen = answerers(&client, address).await;
    assert_eq!(chosen.len(), 1);
    stack.cli(&["failover", "web"]).await.ok();
    assert_eq!(answerers(&client, address).await, chosen);
    stack.assert_clean().await;
}

#[tokio::test]
async fn a_listener_without_a_healthy_endpoint_refuses_and_says_why() {
    let stack = Stack::start().await;
    let client = scene(&stack).await;
    let listeners = "[{port: 80, targetPort: 9}, {port: 81, targetPort: 9, proxyProtocol: v2}]";
    stack.apply(&balancer("web", &format!("listeners: {listeners}, endpoints: [{{address: {WEB_1}}}]"))).await;
    let explained = |it: &LoadBalancer| it.condition(READY).is_some_and(|it| it.message.contains("refused"));
    let web = stack.wait_until("web", "Ready names the failed check", explained).await;

    assert_eq!(web.condition(READY).unwrap().reason, "NoHealthyEndpoint");
    assert!(web.is("Serving") && web.is("Provisioned"));
    assert_eq!(web.status.healthy, "0/2");
    for port in [80, 81] {
        assert_eq!(client.get(at(&web, port)).await.unwrap_err().kind(), ErrorKind::ConnectionRefused, "{port}");
    }
    stack.assert_clean().await;
}

#[tokio::test]
async fn idle_flows_last_an_hour_or_a_minute_unless_the_listener_says_otherwise() {
    let stack = Stack::start().await;
    let client = scene(&stack).await;
    let listeners = "[{port: 80, targetPort: 8080}, {port: 81, targetPort: 8080, idleTimeoutSeconds: 7200},
        {protocol: UDP, port: 82, targetPort: 8080}, {protocol: UDP, port: 83, targetPort: 8080, idleTimeoutSeconds: 500}]";
    let web = serve(&stack, "web", &format!("listeners: {listeners}, endpoints: [{{address: {WEB_1}}}]")).await;
    let mut connections =
        [Connection::open(&client, at(&web, 80)).await, Connection::open(&client, at(&web, 81)).await];
    for (connection, udp_port) in connections.iter_mut().zip([82, 83]) {
        connection.answerer().await;
        client.ask(at(&web, udp_port)).await.unwrap();
    }

    let machine = stack.machine(active(&web));
    eventually("each flow has its listener's timeout", async || {
        let table = machine.flows();
        for (port, timeout) in [(80, 3600), (81, 7200), (82, 60), (83, 500)] {
            let flow = table.lines().find(|line| line.contains(&format!("dport={port} "))).unwrap_or_default();
            let left: u32 = flow.split_whitespace().nth(4).unwrap_or_default().parse()?;
            anyhow::ensure!((timeout - 25..=timeout).contains(&left), "{flow}");
        }
        Ok(())
    })
    .await;
    stack.assert_clean().await;
}

#[tokio::test]
async fn bad_specs_are_refused_with_their_field() {
    let stack = Stack::start().await;
    for (rest, complaint) in [
        (web(&["127.0.0.1"]), "spec.endpoints[0].address: 127.0.0.1 is a loopback address"),
        (web(&["224.0.0.5"]), "is a multicast address"),
        (web(&["fe80::1"]), "is a link-local address"),
        (web(&[WEB_1, WEB_1]), "spec.endpoints[1]: 198.18.2.11 is also spec.endpoints[0]"),
        ("listeners: []".into(), "spec.listeners: at least one is required"),
        ("listeners: [{port: 80}, {port: 80, protocol: tcp}]".into(), "TCP port 80 is also spec.listeners[0]"),
        ("listeners: [{port: 53, protocol: UDP, proxyProtocol: v2}]".into(), "works with TCP only"),
        (format!("sourceRanges: [10.0.0.0/33], {}", web(&[])), "spec.sourceRanges[0]"),
        (format!("sourceRanges: [''], {}", web(&[])), "spec.sourceRanges[0]"),
        (format!("healthCheck: {{path: \"/a\\r\\nb\"}}, {}", web(&[])), "spec.healthCheck.path"),
        (format!("zones: [a], {}", web(&[])), "the host cloud has no zones"),
    ] {
        let refusal = stack.cli_with_input(&["apply", "-f", "-"], balancer("web", &rest)).await.failed();
        assert!(refusal.contains(complaint), "{refusal}");
    }
    assert_eq!(stack.client.list::<LoadBalancer>("").await.unwrap(), []);
    stack.assert_clean().await;
}
