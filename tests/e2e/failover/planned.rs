//! Changes that move the addresses on purpose, and must fail no request.

use std::net::SocketAddr;

use anyhow::ensure;
use fairlead_proto::v1::Machine;
use fairlead_tests::traffic::{PORT, Shape, Traffic};
use fairlead_tests::{eventually, manifest};

use super::{Group, Scene, status};

fn proxied(group: &Group) -> Vec<SocketAddr> {
    group.addresses.iter().map(|address| SocketAddr::new(address.ip(), 81)).collect()
}

/// New connections to every TCP listener.
async fn churn(scene: &Scene, group: &Group) -> Traffic {
    Traffic::start(&scene.client, &[group.addresses.clone(), proxied(group)].concat(), &[Shape::Connections]).await
}

/// Waits until the machine has given up the addresses, but not its connections.
async fn is_draining(scene: &Scene, group: &Group, index: usize, traffic: &Traffic) {
    eventually("it has handed over", async || {
        let status = status(&group.machines[index]).await?;
        ensure!(status.contains("standby, retiring\n"), "{status}");
        Ok(())
    })
    .await;
    // For longer than its successor would otherwise wait before it resets what it does not know.
    traffic.goes_on_for(350).await;
    assert!(scene.stack.client.get::<Machine>(&group.names[index]).await.unwrap().is_some());
}

#[tokio::test]
async fn a_failover_a_roll_and_a_scale_down_fail_no_request() {
    let scene = Scene::start().await;
    let group = scene.serve(3).await;
    let lasting = Traffic::start(&scene.client, &group.addresses, &Shape::LASTING).await;
    let churn = churn(&scene, &group).await;

    for _ in 0..2 {
        let (before, changes) = (group.settled().await, group.role_changes());
        scene.stack.cli(&["failover", "web"]).await.ok();
        assert_ne!(group.settled().await, before);
        assert_eq!(group.role_changes(), changes + 2, "the addresses moved more than once");
        tokio::join!(lasting.goes_on(), churn.goes_on());
    }
    scene.apply("back", "replicas: 3, advertMilliseconds: 60, flavor: larger").await;
    let rolled = scene.group_of(3, &group.names).await;
    tokio::join!(lasting.goes_on(), churn.goes_on());

    let active = rolled.names[rolled.settled().await].clone();
    scene.apply("back", "replicas: 1, advertMilliseconds: 60, flavor: larger").await;
    assert_eq!(scene.group_of(1, &[]).await.names, [active]);
    tokio::join!(lasting.goes_on(), churn.goes_on());
    scene.stack.assert_clean().await;
}

#[tokio::test]
async fn proxied_connections_drain_on_the_machine_that_is_replaced() {
    let scene = Scene::start().await;
    let group = scene.serve(1).await;
    let lasting = Traffic::start(&scene.client, &proxied(&group), &[Shape::Requests, Shape::Download]).await;
    let churn = churn(&scene, &group).await;

    scene.stack.cli(&["replace", &group.names[0]]).await.ok();
    is_draining(&scene, &group, 0, &lasting).await;
    drop(lasting);
    scene.group_of(1, &group.names).await;
    churn.goes_on().await;
    scene.stack.assert_clean().await;
}

#[tokio::test]
async fn connections_that_no_table_tracked_outlive_a_failover_and_drain() {
    let scene = Scene::start().await;
    let spec = format!(
        "{{defaultNetwork: {{network: front}}, additionalNetworks: [{{network: back}}], \
        machineSelector: {{network: back}}, listeners: [{{port: 81, targetPort: {PORT}, proxyProtocol: v1}}]}}"
    );
    scene.stack.apply(&manifest("LoadBalancer", "web", &spec)).await;
    let group = scene.group_of(2, &[]).await;
    let (frontends, shapes) = (proxied(&group), [Shape::Requests, Shape::Download]);

    // A new agent takes over from rules that track nothing.
    let first = group.settled().await;
    group.machines[first].until_tracking(false).await;
    group.machines[first].kill_agent();
    group.machines[first].until_tracking(true).await;
    let first = group.settled().await;
    let churn = Traffic::start(&scene.client, &frontends, &[Shape::Connections]).await;

    group.machines[first].until_tracking(false).await;
    let lasting = Traffic::start(&scene.client, &frontends, &shapes).await;
    scene.stack.cli(&["failover", "web"]).await.ok();
    let second = group.settled().await;
    assert_ne!(second, first);
    lasting.goes_on_for(350).await;
    drop(lasting);

    group.machines[second].until_tracking(false).await;
    let lasting = Traffic::start(&scene.client, &frontends, &shapes).await;
    scene.stack.cli(&["replace", &group.names[second]]).await.ok();
    is_draining(&scene, &group, second, &lasting).await;
    drop(lasting);
    scene.group_of(2, &group.names[second..=second]).await;
    churn.goes_on().await;
    scene.stack.assert_clean().await;
}

#[tokio::test]
async fn a_move_to_another_network_fails_no_request_and_drains_the_old_one() {
    let scene = Scene::start().await;
    let group = scene.serve(2).await;
    let lasting = Traffic::start(&scene.client, &group.addresses, &[Shape::Requests, Shape::Download]).await;
    let churn = churn(&scene, &group).await;
    let active = group.settled().await;

    scene.apply("other", "").await;
    is_draining(&scene, &group, active, &lasting).await;
    drop(lasting);
    let moved = scene.group_of(2, &group.names).await;
    churn.goes_on().await;
    Traffic::start(&scene.client, &moved.addresses, &Shape::LASTING).await;
    scene.stack.assert_clean().await;
}

#[tokio::test]
async fn endpoints_listeners_and_neighbours_change_under_load_with_no_failover_and_no_reset() {
    let scene = Scene::start().await;
    let balancer = |name: &str, listeners: &str, endpoints: &[&String]| {
        let endpoints: Vec<_> = endpoints.iter().map(|it| format!("{{address: {it}}}")).collect();
        let spec = format!(
            "{{share: edge, defaultNetwork: {{network: front, families: [IPv4]}}, additionalNetworks: [{{network: back}}], \
            endpoints: [{}], listeners: [{listeners}{{port: 80, targetPort: {PORT}}}, \
            {{port: 81, targetPort: {PORT}, proxyProtocol: v1}}]}}",
            endpoints.join(", ")
        );
        manifest("LoadBalancer", name, &spec)
    };
    let address = async |name| scene.stack.ready::<Machine>(name).await.status.ports[0].addresses[0].clone();
    let (one, two) = (address("web-1").await, address("web-2").await);
    scene.stack.apply(&balancer("web", "", &[&one])).await;
    let group = scene.group_of(2, &[]).await;
    let both = [group.addresses.clone(), proxied(&group)].concat();
    let lasting = Traffic::start(&scene.client, &both, &[Shape::Requests, Shape::Download]).await;
    let (churn, changes) = (churn(&scene, &group).await, group.role_changes());

    for _ in 0..3 {
        for (name, listeners, endpoints) in [
            ("web", "{port: 1}, ", &[&one, &two][..]),
            ("web", "{protocol: UDP, port: 80, idleTimeoutSeconds: 9}, ", &[&two]),
            ("neighbour", "", &[&two]),
            ("web", "", &[&one]),
        ] {
            let yaml = balancer(name, listeners, endpoints);
            scene.stack.cli_with_input(&["apply", "-f", "-", "--wait=Serving"], yaml).await.ok();
            tokio::join!(lasting.goes_on(), churn.goes_on());
        }
        scene.stack.cli(&["delete", "lb", "neighbour", "--wait"]).await.ok();
    }
    tokio::join!(lasting.goes_on(), churn.goes_on());
    assert_eq!(group.role_changes(), changes);
    scene.stack.assert_clean().await;
}
