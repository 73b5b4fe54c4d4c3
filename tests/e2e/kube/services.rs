//! The contract of Services, with made-up Nodes and EndpointSlices.

use std::collections::BTreeSet;

use anyhow::ensure;
use fairlead_proto::v1::{Allocation, LoadBalancer};
use fairlead_tests::kube::{KubeLab, node, service};
use fairlead_tests::{Stack, eventually, run};
use serde_json::json;

use super::{NODES, SERVICES, address, slice};

const FLAGS: &str = "--cluster-id one --network nodes --allow-network storage";
const WORLD: &str = r#"
{apiVersion: fairlead.dev/v1, kind: Network, metadata: {name: nodes}, spec: {cidrs: [198.18.1.0/24, "fd00:1::/64"]}}
---
{apiVersion: fairlead.dev/v1, kind: Network, metadata: {name: storage}, spec: {cidrs: [198.18.2.0/24]}}
---
{apiVersion: fairlead.dev/v1, kind: Firewall, metadata: {name: open}, spec: {allow: [{protocol: any, sources: [any]}]}}
---
apiVersion: fairlead.dev/v1
kind: Machine
metadata: {name: pod}
spec: {image: echo, firewalls: [open], ports: [{network: storage, addresses: [198.18.2.200]}]}
---
{apiVersion: fairlead.dev/v1, kind: Machine, metadata: {name: client}, spec: {image: idle, ports: [{network: nodes}]}}
"#;

async fn world() -> (KubeLab, Stack) {
    let (lab, stack) = tokio::join!(KubeLab::api_server(), Stack::start());
    stack.apply_ready(WORLD).await;
    (lab, stack)
}

async fn endpoints_become(stack: &Stack, service: &str, expected: &[&str]) -> LoadBalancer {
    let holds = |it: &LoadBalancer| it.spec.endpoints.iter().map(|it| it.address.as_str()).eq(expected.iter().copied());
    stack.wait_until(&format!("one.default.{service}"), &format!("has the endpoints {expected:?}"), holds).await
}

#[tokio::test]
#[ignore = "needs the Kubernetes lab"]
async fn a_balancer_follows_its_service_and_the_nodes() {
    let (lab, stack) = world().await;
    let excluded = |value| json!({"node.kubernetes.io/exclude-from-external-load-balancers": value});
    lab.create(NODES, &node("two-interfaces", json!({}), &[], &["10.9.0.1", "198.18.1.201", "fd00:1::201"])).await;
    lab.create(NODES, &node("not-excluded", excluded("false"), &[], &["198.18.1.202"])).await;
    lab.create(NODES, &node("excluded", excluded(""), &[], &["198.18.1.203"])).await;
    let _shim = lab.shim(&stack, FLAGS).await;

    let ports = json!([{"name": "t", "port": 53}, {"name": "u", "port": 53, "protocol": "UDP"}]);
    let spec = json!({"ports": ports, "ipFamilyPolicy": "RequireDualStack", "sessionAffinity": "ClientIP"});
    lab.apply(service("dual", json!({"yawol.stackit.cloud/logForward": "true"}), spec)).await;
    let local = json!({"externalTrafficPolicy": "Local", "loadBalancerIP": "198.18.1.77"});
    lab.apply(service("local", json!({"fairlead.dev/dedicated": "true"}), local)).await;

    // Both are published though no endpoint is healthy.
    assert_eq!(address(&lab, "local").await.to_string(), "198.18.1.77");
    let ingress = lab.field(&format!("{SERVICES}/dual"), "/status/loadBalancer/ingress/1").await;
    assert_eq!((&ingress["ipMode"], &ingress["ports"][1]), (&json!("Proxy"), &json!({"port": 53, "protocol": "UDP"})));
    assert!(lab.event("dual", "UnsupportedAnnotation").await.contains("logForward"));
    lab.event("dual", "EnsuringLoadBalancer").await;
    lab.event("dual", "EnsuredLoadBalancer").await;
    let dual = endpoints_become(&stack, "dual", &["198.18.1.201", "198.18.1.202", "fd00:1::201"]).await;
    assert_eq!(
        (&*dual.spec.affinity, &*dual.spec.share, dual.spec.health_check.unwrap().port),
        ("ClientIP", "one", 10256)
    );

    let pod = |node: &str, ready: bool| {
        let conditions = json!({"ready": ready, "serving": true, "terminating": !ready});
        json!({"addresses": ["10.244.0.1"], "nodeName": node, "conditions": conditions})
    };
    lab.apply(slice("local", json!([pod("two-interfaces", false), pod("not-excluded", true)]))).await;
    endpoints_become(&stack, "local", &["198.18.1.202"]).await;
    lab.apply(slice("local", json!([pod("two-interfaces", false)]))).await;
    let local = endpoints_become(&stack, "local", &["198.18.1.201"]).await;
    let health_port = lab.field(&format!("{SERVICES}/local"), "/spec/healthCheckNodePort").await;
    assert_eq!((json!(local.spec.health_check.unwrap().port), &*local.spec.share), (health_port, ""));

    // Traffic follows the Nodes even while an annotation is refused.
    lab.kubectl("annotate service dual fairlead.dev/additional-networks=management").await.ok();
    assert!(lab.event("dual", "SyncLoadBalancerFailed").await.contains("--allow-network"));
    lab.kubectl("taint node two-interfaces ToBeDeletedByClusterAutoscaler:NoSchedule").await.ok();
    assert_eq!(endpoints_become(&stack, "dual", &["198.18.1.202"]).await.spec.additional_networks, []);

    lab.kubectl("delete service dual local --timeout 45s").await.ok();
    lab.event("dual", "DeletedLoadBalancer").await;
    assert_eq!(stack.client.list::<LoadBalancer>("").await.unwrap(), []);
    stack.assert_clean().await;
}

#[tokio::test]
#[ignore = "needs the Kubernetes lab"]
async fn pods_are_reached_directly_and_a_restriction_that_cannot_be_read_closes() {
    let (lab, stack) = world().await;
    let _shim = lab.shim(&stack, FLAGS).await;
    let annotations = json!({"yawol.stackit.cloud/additionalNetworks": "storage"});
    lab.apply(service("web", annotations, json!({"allocateLoadBalancerNodePorts": false}))).await;
    lab.apply(slice("web", json!([{"addresses": ["198.18.2.200"]}]))).await;
    let (web, client) = ((address(&lab, "web").await, 80).into(), stack.machine("client"));
    assert!(eventually("it answers", async || Ok(client.get(web).await?)).await.starts_with("pod "));

    let key = "yawol.stackit.cloud/loadBalancerSourceRanges";
    lab.apply(service("never", json!({key: "everyone"}), json!({}))).await;
    lab.kubectl(&format!("annotate service web {key}=198.18.1.0/33")).await.ok();
    eventually("it is closed and unpublished", async || {
        ensure!(lab.get(&format!("{SERVICES}/web")).await?["status"]["loadBalancer"] == json!({}));
        ensure!(client.get(web).await.is_err());
        Ok(())
    })
    .await;
    assert!(lab.event("never", "SyncLoadBalancerFailed").await.contains(key));
    assert_eq!(stack.client.get::<LoadBalancer>("one.default.never").await.unwrap(), None);
    lab.kubectl(&format!("annotate --overwrite service web {key}=198.18.1.9/24")).await.ok();
    assert_eq!(address(&lab, "web").await, web.ip());
    client.get(web).await.unwrap();

    // Three ask at once for ports 80, 443 and 80 of one address.
    let sharer = |(name, port): (&str, u32)| {
        service(name, json!({"fairlead.dev/shared-address": "edge"}), json!({"ports": [{"port": port}]}))
    };
    let sharers = [("a", 80), ("b", 443), ("c", 80)].map(sharer);
    futures::future::join_all(sharers.iter().map(|it| lab.create(SERVICES, it))).await;
    let shared = address(&lab, "b").await;
    let (winner, loser) = eventually("a or c has port 80", async || {
        let balancers = stack.client.list::<LoadBalancer>("").await?;
        let has = |name: &str| balancers.iter().any(|it| it.metadata.name == format!("one.default.{name}"));
        ensure!(has("a") != has("c"));
        Ok(if has("a") { ("a", "c") } else { ("c", "a") })
    })
    .await;
    assert_eq!(address(&lab, winner).await, shared);
    assert!(lab.event(loser, "SyncLoadBalancerFailed").await.contains(&format!("one.default.{winner}")));
    lab.kubectl(&format!("delete service {winner}")).await.ok();
    assert_eq!(address(&lab, loser).await, shared);
    stack.assert_clean().await;
}

#[tokio::test]
#[ignore = "needs the Kubernetes lab"]
async fn another_controllers_service_is_left_alone_until_it_is_adopted() {
    let (lab, stack) = world().await;
    let mut yawol = service("yawol", json!({"yawol.stackit.cloud/imageId": "x"}), json!({"loadBalancerClass": null}));
    yawol["metadata"]["finalizers"] = json!(["stackit.cloud/loadbalancer"]);
    lab.create(SERVICES, &yawol).await;
    let direct = json!({"loadBalancerClass": "example.com/lb", "allocateLoadBalancerNodePorts": false});
    lab.create(SERVICES, &service("other", json!({"fairlead.dev/additional-networks": "storage"}), direct)).await;
    lab.create(SERVICES, &service("addressed", json!({}), json!({"loadBalancerClass": null}))).await;
    let status = json!({"status": {"loadBalancer": {"ingress": [{"ip": "203.0.113.9"}]}}});
    for name in ["other", "addressed"] {
        lab.patch(&format!("{SERVICES}/{name}/status"), status.clone()).await;
    }
    lab.create(SERVICES, &service("plain", json!({}), json!({"loadBalancerClass": null}))).await;

    let mut plan = stack.command();
    plan.args(["kube", "plan", "--network=nodes", "--allow-network=storage"]).env("KUBECONFIG", lab.kubeconfig());
    let plan = run(&mut plan, "").await.ok();
    for expected in ["203.0.113.9", "keeps its floating IP", "imageId: a yawol image", "4 servers, 13 ports"] {
        assert!(plan.contains(expected), "{plan}");
    }

    let _shim = lab.shim(&stack, &format!("{FLAGS} --default-class")).await;
    address(&lab, "plain").await;
    assert!(lab.event("yawol", "LeftAlone").await.contains("stackit.cloud/loadbalancer"));
    assert!(lab.event("addressed", "LeftAlone").await.contains("an address"));
    assert_eq!(stack.client.list::<LoadBalancer>("").await.unwrap().len(), 1);

    // The old address stays until the new one has somewhere to send traffic.
    lab.kubectl("annotate service other fairlead.dev/adopt=true").await.ok();
    let adopted = stack.wait_for::<LoadBalancer>("one.default.other", "Serving").await;
    assert_eq!(address(&lab, "other").await.to_string(), "203.0.113.9");
    lab.apply(slice("other", json!([{"addresses": ["198.18.2.200"]}]))).await;
    eventually("the new address is published", async || {
        ensure!(address(&lab, "other").await.to_string() == adopted.status.addresses[0]);
        Ok(())
    })
    .await;
    stack.assert_clean().await;
}

#[tokio::test]
#[ignore = "needs the Kubernetes lab"]
async fn clusters_and_replicas_share_a_fairlead_and_leave_nothing_behind() {
    let ((lab, stack), other) = tokio::join!(world(), KubeLab::api_server());
    let flags = |id| format!("--cluster-id {id} --network nodes --allocate-node-cidrs --cluster-cidr 10.8.0.0/16");
    let leader = lab.shim(&stack, &flags("one")).await;
    leader.says("at work").await;
    let (standby, destroyed) = (lab.shim(&stack, &flags("one")).await, other.shim(&stack, &flags("two")).await);
    let mut addresses = BTreeSet::new();
    for lab in [&lab, &other] {
        lab.create(NODES, &node("node", json!({}), &[], &[])).await;
        assert_eq!(lab.field(&format!("{NODES}/node"), "/spec/podCIDR").await, "10.8.0.0/24");
        for name in ["web", "vanishing", "reborn"] {
            lab.apply(service(name, json!({}), json!({}))).await;
            assert!(addresses.insert(address(lab, name).await));
        }
    }
    assert!(!standby.log().contains("at work"));
    drop(leader);
    lab.kubectl("delete service web --timeout 45s").await.ok();
    stack.wait_for::<LoadBalancer>("two.default.web", "Serving").await;

    standby.stop().await;
    for name in ["vanishing", "reborn"] {
        lab.patch(&format!("{SERVICES}/{name}"), json!({"metadata": {"finalizers": null}})).await;
    }
    lab.kubectl("delete service vanishing reborn").await.ok();
    lab.apply(service("reborn", json!({}), json!({}))).await;
    let old = stack.wait_for::<LoadBalancer>("one.default.reborn", "Serving").await;
    lab.shim(&stack, &flags("two")).await.says("another cluster has").await;
    let _shim = lab.shim(&stack, &flags("one")).await;
    stack.gone::<LoadBalancer>("one.default.vanishing").await;
    address(&lab, "reborn").await;
    assert_ne!(stack.wait_for::<LoadBalancer>("one.default.reborn", "Serving").await.metadata.uid, old.metadata.uid);

    drop((destroyed, other));
    stack.cli(&["kube", "forget", "two"]).await.ok();
    eventually("nothing of it is left", async || {
        let left = stack.cli(&["kube", "forget", "two", "--dry-run"]).await.result()?;
        ensure!(left.is_empty(), "{left}");
        Ok(())
    })
    .await;
    stack.ready::<Allocation>("one.pods.node").await;
    stack.assert_clean().await;
}
