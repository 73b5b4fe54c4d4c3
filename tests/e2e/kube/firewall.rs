//! The node firewall, as Neutron holds it.

use std::collections::BTreeSet;

use anyhow::ensure;
use fairlead_proto::Kind;
use fairlead_proto::v1::{Firewall, FirewallRule, LoadBalancer};
use fairlead_tests::eventually;
use fairlead_tests::kube::{KubeLab, node, service};
use fairlead_tests::openstack::{Project, text};
use ipnet::IpNet;
use serde_json::{Value, json};

use super::{NODES, SERVICES};

const FLAGS: &str = "--cluster-id one --network private --ingress-class edge --ingress-source-range 192.0.2.0/31 \
    --default cloud=lab --default image=tiny --default flavor=tiny --default replicas=1";

fn ingress(name: &str, class: &str, service: &str, port: Value) -> Value {
    let path = json!({"path": "/", "pathType": "Prefix", "backend": {"service": {"name": service, "port": port}}});
    json!({
        "apiVersion": "networking.k8s.io/v1", "kind": "Ingress", "metadata": {"name": name},
        "spec": {"ingressClassName": class, "rules": [{"host": "empty.example.com"}, {"http": {"paths": [path]}}]},
    })
}

/// Waits until the group admits exactly these sources on these TCP ports.
async fn admits(project: &Project, group: &str, wanted: &[(&str, u64)]) {
    let wanted: BTreeSet<_> = wanted.iter().map(|(source, port)| (source.to_string(), *port)).collect();
    eventually("Neutron has the rules", async || {
        let mut open = BTreeSet::new();
        for rule in project.api.list(&format!("security-group-rules?security_group_id={group}")).await {
            ensure!(rule["direction"] == "ingress" && rule["protocol"] == "tcp", "{rule}");
            let ports = rule["port_range_min"].as_u64().unwrap()..=rule["port_range_max"].as_u64().unwrap();
            for source in text(&rule["remote_ip_prefix"]).parse::<IpNet>()?.subnets(32)? {
                open.extend(ports.clone().map(|port| (source.addr().to_string(), port)));
            }
        }
        ensure!(open == wanted, "{open:?} is not {wanted:?}");
        Ok(())
    })
    .await;
}

#[tokio::test]
#[ignore = "needs the Kubernetes and OpenStack labs"]
async fn nodes_open_exactly_the_ports_of_their_services_and_ingresses() {
    let (lab, project) = tokio::join!(KubeLab::api_server(), Project::new());
    let (stack, api) = (project.stack().start().await, &project.api);
    let port = api.create("port", json!({"network_id": api.named("networks", "private").await["id"]})).await;
    let server = project.boot(&project.tiny_server().await, &port).await;
    let mut worker = node("worker", json!({}), &[], &["10.0.3.1"]);
    worker["spec"]["providerID"] = json!(format!("openstack:///{server}"));
    lab.create(NODES, &worker).await;
    let shim = lab.shim(&stack, FLAGS).await;
    let firewall = stack
        .wait_until("one.nodes", "is on the Node", |it: &Firewall| it.is_ready() && it.status.ports == [&*port])
        .await;
    let group = &firewall.status.id;

    lab.create(SERVICES, &service("web", json!({}), json!({"ports": [{"port": 80, "nodePort": 30080}]}))).await;
    let balancer = stack.wait_for::<LoadBalancer>("one.default.web", "Provisioned").await.status;
    let snat = &balancer.snat_addresses[0];
    let machine = balancer.source_addresses.iter().find(|it| *it != snat).unwrap();
    let for_service = [(snat.as_str(), 30080), (machine.as_str(), 10256)];
    admits(&project, group, &for_service).await;
    let groups = api.get(&format!("ports/{port}")).await["port"]["security_groups"].take();
    assert!(groups.as_array().unwrap().len() == 2 && groups.to_string().contains(group), "{groups}");

    lab.apply(ingress("by-name", "edge", "shop", json!({"name": "http"}))).await;
    lab.apply(ingress("by-number", "edge", "shop", json!({"number": 80}))).await;
    lab.apply(ingress("foreign", "other", "shop", json!({"number": 81}))).await;
    assert!(lab.event("by-name", "NoNodePort").await.contains("Service shop does not exist"));
    assert_eq!(stack.client.get::<FirewallRule>("one.ingresses-default").await.unwrap(), None);
    let ports = json!([{"name": "http", "port": 80, "nodePort": 31000}, {"name": "b", "port": 81, "nodePort": 31500}]);
    let spec = json!({"type": "NodePort", "loadBalancerClass": null, "ports": ports});
    lab.create(SERVICES, &service("shop", json!({}), spec)).await;
    let for_ingresses = [("192.0.2.0", 31000), ("192.0.2.1", 31000)];
    admits(&project, group, &[for_service, for_ingresses].concat()).await;

    lab.kubectl("delete ingress/by-name service/web --timeout 90s").await.ok();
    admits(&project, group, &for_ingresses).await;
    shim.stop().await;
    lab.kubectl("delete ingress/by-number").await.ok();
    assert!(stack.client.get::<FirewallRule>("one.ingresses-default").await.unwrap().is_some());
    let _shim = lab.shim(&stack, FLAGS).await;
    admits(&project, group, &[]).await;
    stack.assert_clean().await;
}
