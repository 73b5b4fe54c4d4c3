//! What runs out shows in the status.

use fairlead_proto::Kind;

use super::*;

#[tokio::test]
async fn exhausted_snat_ports_degrade_the_balancer_until_the_flows_end() {
    let stack = Stack::start().await;
    let client = scene(&stack).await;
    let udp = |port| {
        format!(
            "replicas: 1, listeners: [{{protocol: UDP, port: {port}, targetPort: 8080}}], endpoints: [{{address: {WEB_1}}}]"
        )
    };
    let frontend = at(&serve(&stack, "dns", &udp(53)).await, 53);
    client.ask(frontend).await.unwrap();

    client.enter(|| {
        for socket in (4000..62_000).filter_map(|port| std::net::UdpSocket::bind(("0.0.0.0", port)).ok()) {
            socket.send_to(b"?", frontend).unwrap();
        }
    });
    let degraded = stack.wait_for::<LoadBalancer>("dns", "Degraded").await.condition("Degraded").cloned().unwrap();
    assert_eq!(degraded.reason, "SnatPortsExhausted");
    assert!(degraded.message.contains(&format!("towards {WEB_1}:8080")), "{degraded:?}");

    serve(&stack, "dns", &udp(54)).await;
    stack.wait_until("dns", "has ports again", |it: &LoadBalancer| !it.is("Degraded")).await;
    stack.assert_clean().await;
}
