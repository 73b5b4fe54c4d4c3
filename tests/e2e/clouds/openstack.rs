//! Networks, machines and balancers in the OpenStack lab, as OpenStack's own API shows them.

use std::fs;

use fairlead_proto::v1::{LoadBalancer, Machine};
use fairlead_tests::openstack::{Project, text};
use fairlead_tests::repository;
use serde_json::json;

use super::delete_all;

#[tokio::test]
#[ignore = "needs the OpenStack lab"]
async fn the_example_does_what_its_comment_says() {
    let project = Project::new().await;
    project.route().await;
    let (stack, api) = (project.stack().start().await, &project.api);
    let yaml = fs::read_to_string(repository("examples/openstack.yaml")).unwrap();
    stack.apply(&yaml).await;
    let worker = stack.ready::<Machine>("worker").await.status;
    let balancer = stack.wait_for::<LoadBalancer>("api", "Provisioned").await.status;

    assert_eq!(api.list("trunks").await.len(), 2);
    for index in [0, 2] {
        assert_eq!(api.named("trunks", &format!("worker-{index}")).await["port_id"], worker.ports[index].id);
    }
    let plain = api.named("ports", "worker-1").await;
    assert!(text(&plain["description"]).starts_with("plain port [fairlead:"), "{plain}");
    assert_eq!(plain["device_id"], worker.id);

    let floating = api.list("floatingips").await;
    assert_eq!(floating.len(), 1);
    assert_eq!(json!([floating[0]["floating_ip_address"]]), json!(balancer.addresses));
    assert_eq!(floating[0]["port_id"], balancer.port_id);
    let group = &api.list("os-server-groups").await[0];
    assert_eq!(
        (text(&group["policy"]).as_str(), group["members"].as_array().unwrap().len()),
        ("soft-anti-affinity", 2)
    );
    for machine in &balancer.machines {
        assert_eq!(text(&api.named("servers", &machine.name).await["config_drive"]), "True");
        let port = api.named("ports", &format!("{}-0", machine.name)).await;
        assert!(port["allowed_address_pairs"].to_string().contains(&balancer.frontend_addresses[0]), "{port}");
        assert_eq!(port["security_groups"].as_array().unwrap().len(), 1);
    }
    stack.assert_clean().await;

    delete_all(&stack, &yaml).await;
    assert_eq!(project.marked().await, [""; 0]);
}
