//! ClusterCIDRs and Nodes.

use fairlead_proto::v1::{AddressPool, Allocation};
use fairlead_tests::Stack;
use fairlead_tests::kube::{KubeLab, node};
use serde_json::{Value, json};

use super::NODES;

const FLAGS: &str = "--cluster-id one --allocate-node-cidrs";

fn cluster_cidr(name: &str, ipv4: &str, labels: Value) -> Value {
    json!({
        "apiVersion": "networking.x-k8s.io/v1", "kind": "ClusterCIDR", "metadata": {"name": name, "labels": labels},
        "spec": {"perNodeHostBits": 8, "ipv4": ipv4},
    })
}

async fn add(lab: &KubeLab, name: &str, cidrs: &[&str]) {
    lab.create(NODES, &node(name, json!({}), cidrs, &[])).await;
}

async fn cidrs(lab: &KubeLab, name: &str) -> Value {
    lab.field(&format!("{NODES}/{name}"), "/spec/podCIDRs").await
}

#[tokio::test]
#[ignore = "needs the Kubernetes lab"]
async fn a_block_that_a_node_holds_is_never_handed_out_again() {
    let (lab, stack) = tokio::join!(KubeLab::api_server(), Stack::start());
    lab.install_crds().await;
    lab.apply(cluster_cidr("small", "10.1.0.0/22", json!({}))).await;
    add(&lab, "a-unassigned", &[]).await;
    add(&lab, "holder", &["10.1.0.0/24"]).await;
    add(&lab, "outside", &["10.200.0.0/24"]).await;
    add(&lab, "twin-1", &["10.1.1.0/24"]).await;
    add(&lab, "twin-2", &["10.1.1.0/24"]).await;

    let shim = lab.shim(&stack, FLAGS).await;
    assert_eq!(cidrs(&lab, "a-unassigned").await, json!(["10.1.2.0/24"]));
    assert!(lab.event("outside", "CIDRAssignmentFailed").await.contains("outside every ClusterCIDR"));
    assert!(lab.event("twin-1", "CIDRAssignmentFailed").await.contains("twin-2"));
    assert!(lab.event("twin-2", "CIDRAssignmentFailed").await.contains("twin-1"));

    // A restart imports nothing twice, and a Node that cannot be written keeps its block.
    let before = stack.client.list::<Allocation>("").await.unwrap();
    shim.stop().await;
    lab.grant(&[]).await;
    let shim = lab.shim(&stack, FLAGS).await;
    add(&lab, "refused", &[]).await;
    assert!(lab.event("refused", "CIDRAssignmentFailed").await.contains("forbidden"));
    add(&lab, "waiting", &[]).await;
    lab.event("waiting", "CIDRNotAvailable").await;
    lab.grant(&["kube.allocateNodeCidrs=true"]).await;
    assert_eq!(cidrs(&lab, "refused").await, json!(["10.1.3.0/24"]));
    let after = stack.client.list::<Allocation>("").await.unwrap();
    assert!(before.iter().all(|allocation| after.contains(allocation)), "{before:?}\n{after:?}");

    // Neither a Node that is on its way out nor one of two twins frees a block.
    lab.patch(&format!("{NODES}/holder"), json!({"metadata": {"finalizers": ["example.com/hold"]}})).await;
    lab.kubectl("delete node holder twin-1 --wait=false").await.ok();
    assert_eq!(stack.ready::<Allocation>("one.pods.twin-2").await.status.cidrs, ["10.1.1.0/24"]);
    assert_eq!(lab.get(&format!("{NODES}/waiting")).await.unwrap()["spec"]["podCIDRs"], Value::Null);
    lab.patch(&format!("{NODES}/holder"), json!({"metadata": {"finalizers": null}})).await;
    assert_eq!(cidrs(&lab, "waiting").await, json!(["10.1.0.0/24"]));

    // What vanished while the shim was down is released, and a ClusterCIDR goes with its last Node.
    shim.stop().await;
    lab.kubectl("delete node refused").await.ok();
    lab.kubectl("delete clustercidr small --wait=false").await.ok();
    let _shim = lab.shim(&stack, FLAGS).await;
    stack.gone::<Allocation>("one.pods.refused").await;
    add(&lab, "late", &[]).await;
    lab.event("late", "CIDRNotAvailable").await;
    lab.kubectl("get clustercidr small").await.ok();
    lab.kubectl("delete node --all").await.ok();
    lab.gone("/apis/networking.x-k8s.io/v1/clustercidrs/small").await;
    stack.gone::<AddressPool>("one.pods.small").await;
    stack.assert_clean().await;
}

#[tokio::test]
#[ignore = "needs the Kubernetes lab"]
async fn nodes_are_served_from_the_right_pool_and_never_from_a_service_range() {
    let (lab, stack) = tokio::join!(KubeLab::api_server(), Stack::start());
    lab.install_crds().await;
    let shim = lab.shim(&stack, &format!("{FLAGS} --range-controller storage")).await;
    add(&lab, "early", &[]).await;
    lab.event("early", "CIDRNotAvailable").await;

    let secondary = |name| json!({"ipam.kubernetes.io/range-controller": name});
    lab.apply(cluster_cidr("storage", "10.97.0.0/24", secondary("storage"))).await;
    lab.apply(cluster_cidr("others", "10.5.0.0/24", secondary("others"))).await;
    assert_eq!(stack.ready::<Allocation>("one.range-storage.early").await.status.cidrs, ["10.97.0.0/24"]);
    // The lab's Services have 10.96.0.0/16.
    lab.apply(cluster_cidr("wide", "10.96.0.0/15", json!({}))).await;
    assert_eq!(cidrs(&lab, "early").await, json!(["10.97.0.0/24"]));
    assert_eq!(
        lab.get("/apis/networking.x-k8s.io/v1/clustercidrs/others").await.unwrap()["metadata"]["finalizers"],
        Value::Null
    );

    for (ipv4, name, complaint) in
        [("10.98.0.0/15", "wide", "immutable"), ("10.0.0.0/25", "new", "room"), ("fd00::/64", "new", "IPv4 CIDR")]
    {
        assert!(lab.try_apply(cluster_cidr(name, ipv4, json!({}))).await.failed().contains(complaint), "{ipv4}");
    }

    shim.stop().await;
    lab.kubectl("delete clustercidr wide --wait=false").await.ok();
    let _shim = lab.shim(&stack, &format!("{FLAGS} --cluster-cidr 10.8.0.0/16 --node-cidr-mask-size 26")).await;
    add(&lab, "default", &[]).await;
    assert_eq!(cidrs(&lab, "default").await, json!(["10.8.0.0/26"]));
    stack.assert_clean().await;
}
