//! Machines, agents and networks that fail without notice.

use anyhow::ensure;
use fairlead_proto::v1::LoadBalancer;
use fairlead_tests::eventually;
use fairlead_tests::traffic::{Shape, Traffic};

use super::{BACK, FRONT, Scene, is_active, status};

#[tokio::test]
async fn flows_outlive_two_of_three_machines_with_no_control_plane_and_the_dead_are_replaced() {
    let scene = Scene::start().await;
    let group = scene.serve(3).await;
    let traffic = scene.lasting_traffic(&group).await;
    scene.stop_control_plane().await;
    let mut dead = Vec::new();
    for _ in 0..2 {
        let active = group.settled().await;
        group.machines[active].power_off();
        dead.push(group.names[active].clone());
        traffic.goes_on_for(20).await;
        scene.new_connections_work(&group).await;
    }
    scene.stack.up().await;
    scene.group_of(3, &dead).await;
    traffic.goes_on().await;
    scene.stack.assert_clean().await;
}

async fn flows_outlive_each_network_of_the_active_machine(replicas: usize) {
    let scene = Scene::start().await;
    let group = scene.serve(replicas).await;
    let traffic = scene.lasting_traffic(&group).await;
    scene.stop_control_plane().await;
    for links in [&[FRONT][..], &[BACK], &[FRONT, BACK]] {
        let before = group.settled().await;
        links.iter().for_each(|link| group.machines[before].cut_link(*link));
        traffic.goes_on_for(20).await;
        scene.new_connections_work(&group).await;
        links.iter().for_each(|link| group.machines[before].mend_link(*link));
        assert_ne!(group.settled().await, before, "the addresses went back after {links:?} healed");
        traffic.goes_on().await;
        scene.new_connections_work(&group).await;
    }
    scene.stack.up().await;
    scene.stack.assert_clean().await;
}

#[tokio::test]
async fn flows_outlive_a_network_that_drops_packets_with_two_machines() {
    flows_outlive_each_network_of_the_active_machine(2).await;
}

#[tokio::test]
async fn flows_outlive_a_network_that_drops_packets_with_three_machines() {
    flows_outlive_each_network_of_the_active_machine(3).await;
}

#[tokio::test]
async fn a_standby_that_is_cut_off_and_comes_back_takes_nothing() {
    let scene = Scene::start().await;
    let group = scene.serve(2).await;
    let traffic = scene.lasting_traffic(&group).await;
    let active = group.settled().await;
    let standby = &group.machines[1 - active];

    standby.cut_link(FRONT);
    let degraded = |it: &LoadBalancer| it.status.conditions.iter().any(|it| it.reason == "NetworkDropsPackets");
    scene.stack.wait_until("web", "the network is named", degraded).await;
    assert!(!is_active(&status(standby).await.unwrap()));
    standby.cut_link(BACK);
    eventually("it believes itself alone", async || {
        status(standby).await.ok().filter(|it| is_active(it)).ok_or(anyhow::anyhow!("not yet"))
    })
    .await;
    traffic.goes_on_for(100).await;
    [FRONT, BACK].into_iter().for_each(|link| standby.mend_link(link));

    assert_eq!(group.settled().await, active);
    traffic.goes_on().await;
    assert_eq!(group.machines[active].console().matches("changed role").count(), 1);
    scene.stack.assert_clean().await;
}

#[tokio::test]
async fn an_agent_that_restarts_or_stalls_causes_no_failover_until_its_lease_ends() {
    let scene = Scene::start().await;
    let group = scene.serve(2).await;
    let traffic = scene.lasting_traffic(&group).await;
    let churn = Traffic::start(&scene.client, &group.addresses, &[Shape::Connections]).await;
    let (active, changes) = (group.settled().await, group.role_changes());
    scene.stop_control_plane().await;

    for machine in &group.machines {
        machine.kill_agent();
        assert_eq!(group.settled().await, active);
    }
    group.machines[active].freeze_agent(true);
    traffic.goes_on_for(50).await;
    group.machines[active].freeze_agent(false);
    assert_eq!((group.settled().await, group.role_changes()), (active, changes));
    churn.goes_on().await;
    drop(churn);

    group.machines[active].freeze_agent(true);
    eventually("the standby takes over", async || {
        ensure!(group.answers(1 - active).await?);
        Ok(())
    })
    .await;
    assert!(!group.answers(active).await.unwrap(), "two machines answer for the address");
    traffic.goes_on().await;
    group.machines[active].freeze_agent(false);
    assert_eq!(group.settled().await, 1 - active);
    traffic.goes_on().await;
    scene.stack.up().await;
    scene.stack.assert_clean().await;
}

#[tokio::test]
async fn agents_that_lose_the_gateway_are_not_replaced_and_still_repair_their_rules() {
    let scene = Scene::start().await;
    let group = scene.serve(3).await;
    let active = group.settled().await;
    let deaf = "table ip deaf { chain out { type filter hook output priority 0; ip daddr 127.0.0.1 drop; }; }";
    let standby = &group.machines[(active + 1) % 3];
    standby.output("nft", &["flush ruleset"]).await.unwrap();
    for machine in [&group.machines[active], standby] {
        machine.output("nft", &[deaf]).await.unwrap();
    }
    scene.apply("back", "replicas: 3, sourceRanges: [198.18.0.0/16, 'fd00::/16']").await;
    let one_follows = |it: &LoadBalancer| it.status.machines.iter().filter(|it| it.current).count() == 1;
    scene.stack.wait_until("web", "only one machine has the edit", one_follows).await;

    // This takes longer than a roll call does.
    eventually("the rules are back", async || {
        ensure!(standby.output("nft", &["list tables"]).await?.contains("fairlead"));
        Ok(())
    })
    .await;
    scene.new_connections_work(&group).await;
    for machine in [&group.machines[active], standby] {
        machine.output("nft", &["delete table ip deaf"]).await.unwrap();
    }
    assert_eq!(scene.group_of(3, &[]).await.names, group.names);
    scene.stack.assert_clean().await;
}
