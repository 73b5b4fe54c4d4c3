//! Fairlead's own kinds, through kubectl.

use fairlead_proto::v1::{Allocation, LoadBalancer, Network};
use fairlead_tests::kube::{KubeLab, node};
use fairlead_tests::{Stack, repository};
use serde_json::json;

use super::NODES;

const API: &str = "/apis/fairlead.dev/v1";

#[tokio::test]
#[ignore = "needs the Kubernetes lab"]
async fn the_examples_work_through_kubectl() {
    let (lab, stack) = tokio::join!(KubeLab::api_server(), Stack::start());
    // The CRDs may come after the shim.
    let _shim = lab.shim(&stack, "--cluster-id one --allocate-node-cidrs").await;
    lab.install_crds().await;
    let files = ["shared-machines", "quickstart", "pools"];
    let files = files.map(|name| format!("-f {}", repository(&format!("examples/{name}.yaml")).display())).join(" ");
    lab.kubectl(&format!("apply {files}")).await.ok();
    lab.kubectl("wait fairlead --all --for condition=Ready --timeout 60s").await.ok();

    for (name, port) in [("web", 80), ("shop", 80), ("dns", 53)] {
        let address = lab.field(&format!("{API}/loadbalancers/{name}"), "/status/addresses/0").await;
        let address = address.as_str().unwrap();
        stack.machine("client").get((address.parse::<std::net::IpAddr>().unwrap(), port).into()).await.unwrap();
        assert!(lab.kubectl("get lb").await.ok().contains(address));
    }
    assert_eq!(lab.field(&format!("{API}/allocations/team-a"), "/status/cidrs/0").await, "10.64.1.0/24");
    for (name, expected) in [
        ("one", json!(["172.20.0.0/25", "fd00:1000::/121"])),
        ("two", json!(["172.20.0.128/25", "fd00:1000::80/121"])),
        ("three", json!(["fc00:2000::/112"])),
    ] {
        lab.create(NODES, &node(name, json!({"wantIPv4": "true"}), &[], &[])).await;
        assert_eq!(lab.field(&format!("{NODES}/{name}"), "/spec/podCIDRs").await, expected);
    }

    // A refusal shows in the status, and leaves what runs alone.
    lab.patch(&format!("{API}/loadbalancers/web"), json!({"spec": {"sourceRanges": ["10.0.0.0/33"]}})).await;
    lab.kubectl("wait lb/web --for condition=Ready=false").await.ok();
    assert!(lab.event("web", "ApplyFailed").await.contains("spec.sourceRanges[0]"));
    assert_eq!(stack.ready::<LoadBalancer>("web").await.metadata.generation, 1);
    assert!(stack.cli(&["delete", "lb", "web"]).await.failed().contains("kube:one"));

    lab.kubectl("delete node --all").await.ok();
    lab.kubectl(&format!("delete {files} --timeout 60s")).await.ok();
    assert_eq!(stack.client.list::<Network>("").await.unwrap(), []);
    assert_eq!(stack.client.list::<Allocation>("").await.unwrap(), []);
    stack.assert_clean().await;
}
