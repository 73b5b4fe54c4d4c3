//! What happens to flows when an endpoint fails, leaves or comes.

use std::sync::{Arc, Mutex};

use fairlead_proto::Kind;
use fairlead_tests::{binary, eventually};
use tokio::io::AsyncReadExt;

use super::*;

/// Answers checks on port 10256 with a status and a weight that the test sets.
fn health_port(machine: &HostMachine, status: u16, weight: u32) -> Arc<Mutex<(u16, u32)>> {
    let (listener, answer) = (machine.listen(([0; 4], 10256).into()), Arc::new(Mutex::new((status, weight))));
    let current = answer.clone();
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            let mut request = Vec::with_capacity(1024);
            _ = stream.read_buf(&mut request).await;
            let (status, weight) =
                if request.starts_with(b"GET /healthz ") { *current.lock().unwrap() } else { (404, 1) };
            _ = stream
                .write_all(format!("HTTP/1.1 {status} X\r\nX-Pods: {weight}\r\nContent-Length: 0\r\n\r\n").as_bytes())
                .await;
        }
    });
    answer
}

fn checked(endpoints: &[&str]) -> String {
    let listeners = "[{port: 80, targetPort: 8080}, {protocol: UDP, port: 80, targetPort: 8080}]";
    let check =
        "{port: 10256, path: /healthz, weightHeader: x-pods, intervalMilliseconds: 100, timeoutMilliseconds: 5000}";
    let endpoints: Vec<_> = endpoints.iter().map(|address| format!("{{address: {address}}}")).collect();
    format!("listeners: {listeners}, healthCheck: {check}, endpoints: [{}]", endpoints.join(", "))
}

/// A TCP connection and a UDP flow with a fixed source port, both served by web-1.
async fn flows_to_web_1(client: &HostMachine, address: SocketAddr) -> (Connection, tokio::net::UdpSocket) {
    let socket = client.udp(([0; 4], 5353).into());
    socket.connect(address).await.unwrap();
    let mut connection = Connection::open(client, address).await;
    assert_eq!(connection.answerer().await, "web-1");
    flow_reaches(&socket, "web-1").await;
    (connection, socket)
}

async fn flow_reaches(socket: &tokio::net::UdpSocket, backend: &str) {
    eventually(&format!("{backend} answers the UDP flow"), async || {
        let mut reply = Vec::with_capacity(256);
        socket.send(b"?").await?;
        tokio::time::timeout(std::time::Duration::from_secs(1), socket.recv_buf(&mut reply)).await??;
        anyhow::ensure!(reply.starts_with(backend.as_bytes()));
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn a_failed_endpoint_drains_its_connections_and_loses_its_flows() {
    let stack = Stack::start().await;
    let client = scene(&stack).await;
    let (one, two) = (health_port(&stack.machine("web-1"), 200, 4), health_port(&stack.machine("web-2"), 503, 1));
    let health = |it: &LoadBalancer| -> Vec<_> {
        it.status.listeners.iter().flat_map(|it| &it.endpoints).map(|it| it.healthy().then_some(it.weight)).collect()
    };
    stack.apply_ready(&balancer("web", &checked(&[WEB_1, WEB_2]))).await;
    let told = |it: &LoadBalancer| it.status.listeners[0].endpoints[1].reason.contains("503");
    let web = stack.wait_until("web", "web-2's status is the reason", told).await;
    assert_eq!(health(&web), [Some(4), None, Some(4), None]);
    let (mut connection, socket) = flows_to_web_1(&client, at(&web, 80)).await;

    (*two.lock().unwrap(), *one.lock().unwrap()) = ((200, 2), (500, 4));
    stack.wait_until("web", "they have swapped", |it| health(it) == [None, Some(2), None, Some(2)]).await;
    assert_eq!(answerers(&client, at(&web, 80)).await, ["web-2"]);
    assert_eq!(connection.answerer().await, "web-1");
    flow_reaches(&socket, "web-2").await;
    stack.assert_clean().await;
}

#[tokio::test]
async fn a_removed_endpoint_does_the_same_and_an_agent_restart_disturbs_nothing() {
    let stack = Stack::start().await;
    let client = scene(&stack).await;
    let _ports = ["web-1", "web-2"].map(|name| health_port(&stack.machine(name), 200, 1));
    let web = serve(&stack, "web", &checked(&[WEB_1])).await;
    let (mut connection, socket) = flows_to_web_1(&client, at(&web, 80)).await;

    // A connection as young as this one has not been copied, so only the same kernel can go on with it.
    stack.machine(active(&web)).kill_agent();
    assert_eq!(connection.answerer().await, "web-1");

    serve(&stack, "web", &checked(&[WEB_2])).await;
    assert_eq!(answerers(&client, at(&web, 80)).await, ["web-2"]);
    assert_eq!(connection.answerer().await, "web-1");
    flow_reaches(&socket, "web-2").await;
    stack.assert_clean().await;
}

#[tokio::test]
async fn a_standby_checks_a_sample_of_many_endpoints_and_still_learns_of_each_failure() {
    let stack = Stack::start().await;
    scene(&stack).await;
    let backend = stack.machine("web-1");
    let mut listeners: Vec<_> = (9000..9640).map(|port| backend.listen(([0; 4], port).into())).collect();
    let endpoints: Vec<_> = (9000..9640).map(|port| format!("{{address: {WEB_1}, port: {port}}}")).collect();
    serve(&stack, "web", &format!("listeners: [{{port: 80}}], endpoints: [{}]", endpoints.join(", "))).await;
    let paired = |it: &LoadBalancer| it.status.machines.len() == 2 && it.is_ready();
    let web = stack.wait_until("web", "has a standby", paired).await;
    let (leader, standby) = (active(&web), machines_of(&web).into_iter().find(|it| *it != active(&web)).unwrap());

    let checks = |name| {
        let counters = std::fs::read_to_string(format!("/proc/{}/net/snmp", stack.machine(name).pid())).unwrap();
        let tcp = counters.lines().rfind(|line| line.starts_with("Tcp:")).unwrap();
        tcp.split(' ').nth(5).unwrap().parse::<u32>().unwrap()
    };
    let since = std::cell::Cell::new([leader, standby].map(checks));
    eventually("the standby makes under half the checks of a round", async || {
        let (now, before) = ([leader, standby].map(checks), since.get());
        anyhow::ensure!(now[0] - before[0] >= 640);
        since.set(now);
        anyhow::ensure!(now[1] - before[1] < 320, "{before:?} to {now:?}");
        Ok(())
    })
    .await;

    listeners.truncate(637);
    eventually("the standby knows", async || {
        let status = stack.exec(standby, &[binary("fairlead-agent").to_str().unwrap(), "status"]).await.ok();
        anyhow::ensure!(status.matches("connection refused").count() == 3, "{status}");
        Ok(())
    })
    .await;
    stack.assert_clean().await;
}

#[tokio::test]
async fn selected_machines_come_and_go_as_endpoints() {
    let stack = Stack::start().await;
    let client = scene(&stack).await;
    let labelled = |name: &str, ports: &str| {
        let spec = format!("{{image: echo, firewalls: [open], ports: [{ports}]}}");
        manifest("Machine", &format!("{name}, labels: {{app: shop}}"), &spec)
    };
    // The second machine's first interface is on a network that the balancer lacks.
    let storage = manifest("Network", "storage", "{cidrs: [198.18.9.0/24]}");
    stack.apply_ready(&(storage + &labelled("shop-1", "{network: back}"))).await;
    let shop = serve(&stack, "shop", "listeners: [{port: 80, targetPort: 8080}], machineSelector: {app: shop}").await;
    assert_eq!(answerers(&client, at(&shop, 80)).await, ["shop-1"]);

    stack.apply_ready(&labelled("shop-2", "{network: storage}, {network: back}")).await;
    stack.wait_until("shop", "both are healthy", |it: &LoadBalancer| it.status.healthy == "4/4").await;
    assert_eq!(answerers(&client, at(&shop, 80)).await, ["shop-1", "shop-2"]);

    stack.cli(&["delete", "machine", "shop-1", "--wait"]).await.ok();
    stack.wait_until("shop", "one is left", |it: &LoadBalancer| it.status.healthy == "2/2").await;
    assert_eq!(answerers(&client, at(&shop, 80)).await, ["shop-2"]);
    stack.assert_clean().await;
}
